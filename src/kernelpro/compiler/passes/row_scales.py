"""(x * r[:, None]) @ w = (x @ w) * r[:, None]. A norm before a linear layer then needs no kernel of its own."""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Apply, Dot, Expr, Load, Tensor
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.program import Program, live_tensors
from kernelpro.compiler.ir.scaling import for_sum
from kernelpro.compiler.ir.traversal import element
from kernelpro.compiler.passes.algebra import NewTensors

WIDE_TYPES = (torch.bfloat16, torch.float32)  # before it is scaled, an operand may be outside float16's range


def move_row_scales(program: Program) -> None:
    if any(tensor.replaces for tensor in program.tensors):
        return  # it would move reads across a write in place
    for tensor in reversed(live_tensors(program)):  # or a scale would move on through the matmuls that follow
        if not isinstance(dot := tensor.body, Dot) or dot.taps or dot.operand_type not in WIDE_TYPES:
            continue
        added = NewTensors(program, tensor.label)
        if found := _unscaled(added, dot.left, dot.inner):
            left, name, scale = found
            total = added.define("matmul", dot.rebuild((left, dot.right), dot.counts))
            place = program.tensors.index(tensor)
            program.tensors[place:place], tensor.body = added.made, Number(total).apply(name, for_sum(name, scale)).expr


def _unscaled(added: NewTensors, value: Expr, summed: Axis) -> tuple[Expr, str, Expr] | None:
    """`value` in float32 without one factor that is the same along the sum; "mul" or "div"; and that factor."""
    match value:
        case Load(Tensor(body=Expr(has_loop=False) as body) as tensor, guards=()) if value.dtype in WIDE_TYPES:
            return _unscaled(added, element(tensor, body, value), summed)
        case Apply("cast", [inner]) if value.dtype in WIDE_TYPES:
            return _unscaled(added, inner, summed)
        case Apply("mul" | "div" as name, [first, second], torch.float32):
            for rest, factor in ((first, second), (second, first))[: 2 if name == "mul" else 1]:
                scale = added.opened(factor, lambda tensor: tensor.is_view)
                if scale.axes and summed not in scale.axes and scale.axes < rest.axes:
                    return rest, name, scale
                if found := _unscaled(added, rest, summed):
                    return Apply(name, (found[0], factor), torch.float32), *found[1:]
    return None

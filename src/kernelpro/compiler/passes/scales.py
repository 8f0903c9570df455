"""Multiply fp8 or int8 operands as they are stored, and apply their scales to the sum."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import torch

from kernelpro.compiler.ir.expr import Apply, Dot, Expr, Load, Tensor, cast
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.program import Program, live_tensors, returned, sources
from kernelpro.compiler.ir.runs import run_length, run_sizes
from kernelpro.compiler.ir.scaling import BLOCK_SCALED, PROMOTED, for_sum, is_fp8
from kernelpro.compiler.ir.tiling import WIDEST_MATMUL
from kernelpro.compiler.ir.traversal import element, find, runs_along, walk
from kernelpro.compiler.passes.algebra import NewTensors

SMALLEST_BLOCK = 32  # of K under one scale: the tensor cores take so many 8-bit values at a time


@dataclass(frozen=True)
class Scaled:
    """An operand as 8-bit values times, or over, some factors."""

    values: Load
    factors: tuple[tuple[str, Expr], ...] = ()  # "mul" or "div", and by what


def move_scales(program: Program) -> None:
    """(a * s) @ (b * t) = (a @ b) * s * t, for the whole sum or for each block of it."""
    if any(tensor.replaces for tensor in program.tensors):
        return  # it would move reads across a write in place
    for tensor in [x for x in live_tensors(program) if isinstance(x.body, Dot)]:
        added = NewTensors(program, tensor.label)
        if after := _scaled_after(added, tensor):
            place = program.tensors.index(tensor)
            program.tensors[place:place], tensor.body = added.made, after
            program.stored.update(added.stored)


def _scaled_after(added: NewTensors, tensor: Tensor) -> Expr | None:
    dot = tensor.body
    assert isinstance(dot, Dot)
    if dot.taps or is_fp8(dot.operand_type):
        return None
    left, right = (_as_scaled(added, side, dot) for side in dot.operands())
    if not left or not right:
        return None
    operands, outside = [], []
    for side in (left, right):
        inside = [pair for pair in side.factors if dot.inner in pair[1].axes]
        outside += [pair for pair in side.factors if pair not in inside]
        values = Number(cast(side.values, torch.float32))
        operands.append((values * _product(inside) if inside else values).expr)
        source = side.values.tensor.base
        is_reused = dot.size * dot.inner.extent.hint > WIDEST_MATMUL * source.numel.hint
        if source.body is not None and (is_reused or left.values.dtype != right.values.dtype):
            added.stored.append(source)
    stored = [_unviewed(added, side.values) for side in (left, right)]
    is_native = all(is_fp8(x.dtype) and runs_along([x], (dot.inner,)) for x in stored)
    is_native = is_native and (dot.operand_type.itemsize == 2 or dot.precision == "tf32" or _is_rounded(added, tensor))
    by_block = len(outside) < len(left.factors + right.factors)
    summing = BLOCK_SCALED if by_block else PROMOTED if is_native else "ieee"
    # float16 holds every 8-bit value, and its products are summed in float32 throughout.
    operand_type = left.values.dtype if is_native else torch.float16
    total = added.define("matmul", Dot((), (), dot.inner, operands[0], operands[1], operand_type, summing, dot.size))
    return reduce(lambda value, pair: value.apply(*pair), outside, Number(total)).expr


def _unviewed(added: NewTensors, load: Load) -> Load:
    return find(Load, added.opened(load, lambda tensor: tensor.is_view))[-1]


def _product(factors: Iterable[tuple[str, Expr]]) -> Number:
    first, *others = factors
    start = Number(first[1]) if first[0] == "mul" else 1 / Number(first[1])
    return reduce(lambda value, pair: value.apply(*pair), others, start)


def _as_scaled(added: NewTensors, value: Expr, dot: Dot) -> Scaled | None:
    summed = dot.inner
    match value:
        case Load(guards=()) if value.dtype.itemsize == 1:
            is_matrix = value.dtype != torch.bool and summed in value.axes and not _is_blocked(added, value, summed)
            return Scaled(value) if is_matrix else None
        case Load(Tensor(body=Expr(has_loop=False) as body) as tensor, guards=()) if value.dtype.is_floating_point:
            return _as_scaled(added, element(tensor, body, value), dot)
        case Apply("cast", [inner]) if value.dtype.is_floating_point:
            found = _as_scaled(added, inner, dot)
            is_meant = value.dtype.itemsize < dot.operand_type.itemsize  # a rounding that the matmul does not need
            return None if found and found.factors and is_meant else found
        case Apply("mul" | "div" as name, [first, second], torch.float32):
            for scaled, factor in ((first, second), (second, first))[: 2 if name == "mul" else 1]:
                if _is_blocked(added, factor, summed) and (found := _as_scaled(added, scaled, dot)):
                    return replace(found, factors=(*found.factors, (name, for_sum(name, _opened(added, factor)))))
    return None


def _opened(added: NewTensors, factor: Expr) -> Expr:
    """Through the views and copies that spread a scale over its block."""
    return added.opened(factor, lambda x: x.is_view or isinstance(x.body, Load) or _is_copy(x))


def _is_copy(tensor: Tensor) -> bool:
    body = tensor.body
    return isinstance(body, Apply) and body.name == "cast" and tensor.dtype == torch.float32 and body.depth == 2


def _is_blocked(added: NewTensors, factor: Expr, summed: Axis) -> bool:
    """Whether it is the same over the whole sum, or over long blocks of it."""
    opened = _opened(added, factor)
    if run_sizes([index for expr in walk(opened) for index in expr.indices()], summed) is None:
        return False
    moving = [expr for expr in walk(opened) if any(summed in index.axes for index in expr.indices())]
    return all(isinstance(x, Load) and not x.guards and run_length(x, summed) % SMALLEST_BLOCK == 0 for x in moving)


def _is_rounded(added: NewTensors, tensor: Tensor) -> bool:
    """Whether it is only used, element by element, for a bfloat16 result, which has fewer bits than an fp8 sum."""
    if tensor.dtype == torch.bfloat16:
        return True
    readers = [x for x in live_tensors(added.program) if tensor in sources(x)]
    is_pointwise = all(x.body is not None and not x.body.has_loop for x in readers)
    return is_pointwise and tensor not in returned(added.program) and all(_is_rounded(added, x) for x in readers)

"""Where a last bit decides a result, round as PyTorch does.

Fused 16-bit arithmetic keeps float32 between ops, and Triton's `/` and `sqrt` may be two bits out. Neither shows in a
smooth function. But a comparison, an argmax or a `floor` turns that bit into another answer.
"""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Apply, Dot, Expr, Put, Tensor, cast
from kernelpro.compiler.ir.program import Program, sources
from kernelpro.compiler.ir.traversal import rewrite, walk


def round_before_steps(program: Program) -> None:
    """Everything that such a result is made from, as far back as a matmul, whose order of summing differs anyway."""
    results = {*program.outputs.values(), *program.gradients.values(), *program.assigned.values()}
    used, exact = results | {x for x in program.tensors if x.body is None}, set[Tensor]()
    for tensor in reversed(program.tensors):
        if tensor not in used:
            continue
        used.update(sources(tensor))
        is_deciding = tensor in exact or tensor in program.stepped or not tensor.dtype.is_floating_point
        if not is_deciding or (tensor.body is not None and any(isinstance(x, Dot) for x in walk(tensor.body))):
            continue
        exact.update(sources(tensor))
        if tensor.body is not None and not isinstance(tensor.body, Put):
            body = rewrite(tensor.body, _correctly_rounded)
            tensor.body = cast(body, tensor.dtype) if tensor in exact and tensor.dtype.is_floating_point else body


def _correctly_rounded(expr: Expr) -> Expr:
    if isinstance(expr, Apply) and expr.name in ("div", "sqrt") and expr.dtype == torch.float32:
        return Apply(f"exact_{expr.name}", expr.arguments, expr.dtype)
    return expr

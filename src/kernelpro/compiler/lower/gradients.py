"""What a joint graph has and PyTorch does not: two ops, and calls whose gradients autograd gives."""

from __future__ import annotations

from typing import Any

from kernelpro.compiler.ir.expr import Index, Tensor, compute_type, constant
from kernelpro.compiler.ir.index import ONE
from kernelpro.compiler.lower.context import Context, lowers
from kernelpro.compiler.lower.views import written_through

ONLY_OURS = ("cotangent", "put_back")


@lowers("cotangent")
def cotangent(c: Context, output: Tensor) -> Tensor:
    """The gradient of an output, which is an argument of the backward pass."""
    name, order = f"grad_{output.base.name}", tuple(range(len(output.shape)))
    given = c.program.cotangents[c.op.arguments["self"]] = Tensor(name, output.shape, output.dtype, order, label=name)
    return c.add(given)


@lowers("put_back")
def put_back(c: Context, gradient: Tensor, part: Tensor, whole: Tensor) -> Tensor:
    """The gradient of `whole` from that of a view of a part of it."""
    if part.shape == whole.shape:
        return c.define(whole.shape, lambda i: gradient[i])
    zeros = c.define(whole.shape, lambda i: constant(0, compute_type(whole.dtype)))
    return written_through(c, zeros, part, gradient)


def taped_attention(c: Context, arguments: dict[str, Any]) -> Index:
    """Returns the shape of its result, so that the guard can check what follows.

    With huge scores, the last bit of one decides whether PyTorch's fused backward overflows, so they round as eager's.
    """
    query, key, value, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    c.program.stepped.update((query, key))
    shared = [(*x.shape[:-3], ONE) if arguments["enable_gqa"] else x.shape[:-2] for x in (key, value)]
    batch = c.broadcast_shapes([query.shape[:-2], *shared, mask.shape[:-2] if mask else ()])
    return *batch, query.shape[-2], value.shape[-1]

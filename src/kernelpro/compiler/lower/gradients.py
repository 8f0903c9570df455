"""The two ops that a joint graph has and PyTorch does not."""

from __future__ import annotations

from kernelpro.compiler.ir.expr import Tensor, compute_type, constant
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

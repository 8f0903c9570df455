"""Products of complex numbers, as in rotary embeddings.

A complex result is a PyTorch call, with a real twin whose last axis holds the two parts. If only `view_as_real` reads
it, the twin is used and the call is dead code.
"""

from __future__ import annotations

from typing import Any

import torch

from kernelpro.compiler.ir.expr import Call, Index, Position, Tensor
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, poly
from kernelpro.compiler.lower.context import Context, at, supported
from kernelpro.compiler.lower.library import library_call
from kernelpro.compiler.lower.views import copy

VIEWS = ("view_as_real", "view_as_complex")


def lowered(c: Context, arguments: dict[str, Any]) -> Tensor:
    given = list(arguments.values())
    if c.op.name == "view_as_real":
        supported(("parts", given[0]) in c.copies)
        return copy(c, c.copies["parts", given[0]], torch.float32)
    supported(c.op.name in ("view_as_complex", "mul") and c.op.results[0].dtype == torch.complex64)
    if c.op.name == "view_as_complex":
        c.sizes.equate(poly(2), given[0].shape[-1])
        parts = given[0]
    else:
        supported(all(isinstance(x, Tensor) and x.dtype == torch.complex64 for x in given))
        parts = _product(c, *(_parts(c, x) for x in given))
    result = c.call(library_call(c, arguments), parts.shape[:-1], torch.complex64, c.op.name)
    c.copies["parts", result] = parts
    return result


def _parts(c: Context, x: Tensor) -> Tensor:
    if ("parts", x) in c.copies:
        return c.copies["parts", x]
    call = Call("view_as_real", "torch.view_as_real({}.resolve_conj())", (x,))
    return c.call(call, (*x.shape, poly(2)), torch.float32, "parts")


def _product(c: Context, x: Tensor, y: Tensor) -> Tensor:
    def part(index: Index) -> Number:
        (a, b), (p, q) = ([at(z, (*index[:-1], place)) for place in (ZERO, ONE)] for z in (x, y))
        return where(Number(Position(index[-1])).eq(0), a * p - b * q, a * q + b * p)

    return c.define(c.broadcast([x, y]), part, torch.float32)

"""Chained matmuls: a matmul whose left operand is made from other matmuls, a tile at a time, and is never stored.

Attention is such a chain, and so is each of its gradients. The docs and the names here are attention's: a row of the
result is a query, and the axis that is summed runs over keys.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import torch

from kernelpro.compiler.ir.expr import Dot, Expr, Index, Tensor, constant
from kernelpro.compiler.ir.index import Axis, Poly
from kernelpro.compiler.ir.traversal import find

NO_FACTOR, NO_SINK = constant(1, torch.float32), constant(-torch.inf, torch.float32)


@dataclass(frozen=True, eq=False)
class Chain(Expr):
    """The sum of `score` * `value` over the keys from `first` to `stop`.

    Keys before `begin` and from `end` on add nothing, so they may be skipped.
    """

    over: Axis
    score: Expr  # holds short matmuls, each with the keys on its right
    value: Expr
    begin: Expr
    end: Expr
    first: Poly
    stop: Poly

    OPERANDS: ClassVar[tuple[str, ...]] = ("score", "value", "begin", "end")

    def _type(self) -> torch.dtype:
        return torch.float32

    def operands(self) -> tuple[Expr, ...]:
        return tuple(getattr(self, name) for name in self.OPERANDS)

    def indices(self) -> Index:
        return self.first, self.stop

    def bound(self) -> tuple[Axis, ...]:
        return (self.over,)

    @cached_property
    def dots(self) -> list[Dot]:
        return find(Dot, self.score)

    def replace(self, **changes: Any) -> Self:
        return type(self)(*(changes.get(x.name, getattr(self, x.name)) for x in fields(self) if x.init))

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Self:
        named = dict(zip(self.OPERANDS, operands, strict=True))
        return self.replace(**named, first=indices[0], stop=indices[1], place=indices[2:])


@dataclass(frozen=True, eq=False)
class Attend(Chain):
    """A chain whose weights are the softmax of the scores. Fields 1 and 2 are that softmax's maximum and sum."""

    field: int
    factor: Expr  # of each weight, such as dropout's
    sink: Expr  # one more score in each row, which has no value; -inf for none
    empty_is_zero: bool  # where no key is visible; else the result is NaN
    keeps_nan: bool  # in the maximum, since a logsumexp must tell NaN from infinity
    saved: tuple[Tensor, ...]  # for gradients or a logsumexp, its kernel writes the maximum and 1 / sum to these
    place: Index  # and at this index

    OPERANDS = (*Chain.OPERANDS, "factor", "sink")

    def indices(self) -> Index:
        return self.first, self.stop, *self.place

    def with_field(self, number: int) -> Attend:
        return self.replace(field=number)


def block_for(size: int) -> int:
    """The side of the smallest tile that holds it, and that tensor cores take."""
    return max(16, 1 << (size - 1).bit_length())

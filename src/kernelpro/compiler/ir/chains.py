"""Chained matmuls: a matmul whose left operand is made from other matmuls, a tile at a time, and is never stored.

Attention is such a chain, and so is each of its gradients. The docs and the names here are attention's: a row of the
result is a query, and the axis that is summed runs over keys.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import torch

from kernelpro.compiler.ir.expr import Dot, Expr, Index, Tensor
from kernelpro.compiler.ir.index import Axis, Poly
from kernelpro.compiler.ir.traversal import find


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

    def _type(self) -> torch.dtype:
        return torch.float32

    def operands(self) -> tuple[Expr, ...]:
        return self.score, self.value, self.begin, self.end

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
        names = "score", "value", "begin", "end", "first", "stop"
        return self.replace(**dict(zip(names, (*operands, *indices[:2]), strict=True)), place=indices[2:])


@dataclass(frozen=True, eq=False)
class Attend(Chain):
    """A chain whose weights are the softmax of the scores. Fields 1 and 2 are that softmax's maximum and sum."""

    field: int
    empty_is_zero: bool  # where no key is visible; else the result is NaN
    saved: tuple[Tensor, ...]  # for a backward pass, its kernel writes the maximum and the sum's reciprocal to these
    place: Index  # and at this index

    def indices(self) -> Index:
        return self.first, self.stop, *self.place

    def with_field(self, number: int) -> Attend:
        return self.replace(field=number)


def block_for(size: int) -> int:
    """The side of the smallest tile that holds it, and that tensor cores take."""
    return max(16, 1 << (size - 1).bit_length())

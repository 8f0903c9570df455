"""Where a running sum over a row in sorted order passes a limit, which can be found without sorting."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import Expr, Index
from kernelpro.compiler.ir.index import Axis


@dataclass(frozen=True, eq=False)
class Quantile(Expr):
    """Field 0 is the largest integer of `bits` bits such that the weights of all smaller keys sum to at most `limit`.

    Field 1 is that sum. With `is_strict` it must be less than the limit. No weight (`body`) may be negative.
    """

    field: int
    over: Axis
    key: Expr
    body: Expr
    limit: Expr
    is_strict: bool
    bits: int

    def _type(self) -> torch.dtype:
        return self.body.dtype if self.field else torch.int32

    def operands(self) -> tuple[Expr, ...]:
        return self.key, self.body, self.limit

    def bound(self) -> tuple[Axis, ...]:
        return (self.over,)

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        key, body, limit = operands
        return Quantile(self.field, self.over, key, body, limit, self.is_strict, self.bits)

    def with_field(self, number: int) -> Quantile:
        return Quantile(number, self.over, self.key, self.body, self.limit, self.is_strict, self.bits)

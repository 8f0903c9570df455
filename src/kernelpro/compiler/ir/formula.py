"""Arithmetic on IR expressions with Python's operators, so that lowerings read like the formulas they are."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Alias, Apply, Expr, Guards, Position, Scalar, cast, compute_type, constant
from kernelpro.compiler.ir.index import Poly

PREDICATES = {"lt", "le", "gt", "ge", "eq", "ne"}


@dataclass(frozen=True, eq=False)
class Number:
    """Python numbers and sizes take the type of the expression they meet."""

    expr: Expr

    def like(self, other: Any) -> Expr:
        if isinstance(other, Poly):
            other = self._size(other)
        other = other.expr if isinstance(other, Number) else other
        return cast(other, self.expr.dtype) if isinstance(other, Expr) else constant(other, self.expr.dtype)

    def _size(self, size: Poly) -> Expr | int:
        if size.axes or size.atom:
            return Position(size)
        # The host multiplies sizes, since their product may not fit the 32 bits that each is passed in.
        return size.hint if size.is_constant else Scalar("count", "{}", (size,), compute_type(self.expr.dtype))

    def apply(self, name: str, *others: Any) -> Number:
        dtype = torch.bool if name in PREDICATES else self.expr.dtype
        return Number(Apply(name, (self.expr, *map(self.like, others)), dtype))

    def named(self, name: str) -> Number:
        """Under this name in the kernel, unless it has one."""
        return self if isinstance(self.expr, Alias) else Number(Alias(name, "", self.expr))

    def to(self, dtype: torch.dtype) -> Number:
        return Number(cast(self.expr, dtype))

    def __add__(self, other: Any) -> Number:
        return self.apply("or" if self.expr.dtype == torch.bool else "add", other)

    def __sub__(self, other: Any) -> Number:
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> Number:
        if self.like(other) is self.like(1):
            return self
        return self.apply("and" if self.expr.dtype == torch.bool else "mul", other)

    def __truediv__(self, other: Any) -> Number:
        return self if self.like(other) is self.like(1) else self.apply("div", other)

    def __radd__(self, other: float) -> Number:
        return Number(self.like(other)) + self

    def __rsub__(self, other: float) -> Number:
        return Number(self.like(other)) - self

    def __rmul__(self, other: float) -> Number:
        return Number(self.like(other)) * self

    def __rtruediv__(self, other: float) -> Number:
        return Number(self.like(other)) / self

    def __neg__(self) -> Number:
        return self.apply("neg")

    def __and__(self, other: Any) -> Number:
        return self.apply("and", other)

    def __or__(self, other: Any) -> Number:
        return self.apply("or", other)

    def __invert__(self) -> Number:
        return self.apply("not")

    def __lt__(self, other: Any) -> Number:
        return self.apply("lt", other)

    def __le__(self, other: Any) -> Number:
        return self.apply("le", other)

    def __gt__(self, other: Any) -> Number:
        return self.apply("gt", other)

    def __ge__(self, other: Any) -> Number:
        return self.apply("ge", other)

    def eq(self, other: Any) -> Number:
        return self.apply("eq", other)

    def ne(self, other: Any) -> Number:
        return self.apply("ne", other)

    def exp(self) -> Number:
        return self.apply("exp")

    def log(self) -> Number:
        return self.apply("log")

    def abs(self) -> Number:
        return self.apply("abs") if self.expr.dtype.is_signed else self

    def at_least(self, other: Any) -> Number:
        return self | other if self.expr.dtype == torch.bool else self.apply("maximum", other)

    def at_most(self, other: Any) -> Number:
        return self & other if self.expr.dtype == torch.bool else self.apply("minimum", other)


def where(condition: Number, yes: Any, no: Any) -> Number:
    typed = yes if isinstance(yes, Number) else no
    return Number(Apply("where", (cast(condition.expr, torch.bool), typed.like(yes), typed.like(no)), typed.expr.dtype))


def selected(guards: Guards, value: Expr, other: Expr | int = 0) -> Expr:
    """Unlike `Within`, it leaves the loads in `value` as they are."""
    if not guards:
        return value
    return where(reduce(and_, (Number(Position(guard)) >= 0 for guard in guards)), Number(value), other).expr

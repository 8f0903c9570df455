"""Groups of consecutive rows whose ends are in a tensor, as the tokens of each expert are once they are sorted."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import INDEX, Expr, Index, Load, Lookup, Tensor
from kernelpro.compiler.ir.index import ZERO, Axis, Poly
from kernelpro.compiler.ir.traversal import find, rewrite


@dataclass(frozen=True, eq=False)
class GroupOf(Expr):
    """The group that a row is in. Only a matmul's operand may be indexed by it: tiles are then cut at the ends."""

    first_end: Expr  # a load, so that the ends count as read
    row: Poly

    def _type(self) -> torch.dtype:
        return INDEX

    def operands(self) -> tuple[Expr, ...]:
        return (self.first_end,)

    def indices(self) -> Index:
        return (self.row,)

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return GroupOf(operands[0], indices[0])


@dataclass(frozen=True)
class Groups:
    """Each tile of a kernel has rows of one group. Behind the last end, its matmuls give 0."""

    axis: Axis
    ends: Tensor


def group_of(ends: Tensor, row: Poly) -> Poly:
    return Lookup(GroupOf(Load(ends, (ZERO,), ()), row), ends.shape[0]).poly


def with_group_axis(value: Expr) -> tuple[Expr, Groups, Poly] | None:
    """With an axis in place of the group; and the row. None unless all its matmuls have the same groups."""
    found, *others = find(GroupOf, value)
    if others or not isinstance(found.first_end, Load):
        return None
    ends = found.first_end.tensor
    groups = Groups(Axis("group", ends.shape[0]), ends)

    def in_group(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return expr
        places = {group_of(ends, found.row).atom: groups.axis.poly}
        return expr.rebuild((), tuple(x.substitute(places) for x in expr.indices()))

    return rewrite(value, in_group), groups, found.row

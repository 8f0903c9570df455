"""Windows that slide along the contiguous dimension.

Each tap's load would be unaligned, and so take one element a thread. Instead the taps share a few aligned vectors,
and each picks its elements out of two of them. That costs nothing, since a thread holds whole vectors.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import torch

from kernelpro.compiler.ir.expr import Expr, Guards, Load, Tensor, cast, in_range
from kernelpro.compiler.ir.index import Axis, poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.windows import VECTOR
from kernelpro.compiler.loops.ir import TileExpr, TileLoad, integer, named
from kernelpro.compiler.loops.values import KernelLowering


@dataclass(frozen=True, eq=False)
class Shifted(TileExpr):
    """Of each vector of `low` the elements from `by` on, and then the first of the same vector of `high`."""

    low: Expr
    high: Expr
    by: Expr

    def _type(self) -> torch.dtype:
        return self.low.dtype


def shift_of(load: Load, col: Axis) -> int | None:
    """If the load's innermost index is the column plus this and whole vectors, and no other index has the column."""
    if not load.index or load.tensor.strides is not None:
        return None
    shift = load.index[dim := load.tensor.order[-1]] - col.poly
    others = (place for other, place in enumerate(load.index) if other != dim)
    number = dict(shift.terms).get((), 0)
    is_plain = (shift - number).divided(poly(VECTOR)) and all(col not in place.axes for place in (shift, *others))
    return number if is_plain else None


@lru_cache(maxsize=256)
def slid_over(kernel: Kernel) -> frozenset[Tensor]:
    """The tensors that a kernel with its taps written out loads at three or more places along the columns."""
    shifts: dict[Tensor, set[int | None]] = defaultdict(set)
    for load in kernel.loads if kernel.col else ():
        shifts[load.tensor].add(kernel.col and shift_of(load, kernel.col))
    return frozenset(tensor for tensor, found in shifts.items() if len(found - {None}) >= 3)


def from_aligned_loads(c: KernelLowering, load: Load, guards: Guards, other: Expr | None) -> Expr | None:
    """None if a guard that moves with the column does more than keep the load inside its row."""
    col = c.kernel.col
    if not col or (shift := shift_of(load, col)) is None:
        return None
    dim = load.tensor.order[-1]
    size, kept = load.tensor.shape[dim], tuple(guard for guard in guards if col not in guard.axes)
    if not set(guards) <= {*kept, load.index[dim], size - 1 - load.index[dim]}:
        return None

    def aligned(first: int) -> Expr:
        place = load.index[dim] - shift + first
        index = tuple(place if at == dim else x for at, x in enumerate(load.index))
        # The lanes past the last column are needed too, so the row's end is tested even where the columns imply it.
        inside = dict.fromkeys((*kept, *in_range(place, size), size - 1 - place))
        mask = c.mask(load.axes.union(*(guard.axes for guard in kept)) - {col}, tuple(inside))
        return cast(TileLoad(c.address(load.tensor, index), mask, other), load.dtype)

    first, by = shift - shift % VECTOR, shift % VECTOR
    return named("tap", Shifted(aligned(first), aligned(first + VECTOR), integer(by))) if by else aligned(first)

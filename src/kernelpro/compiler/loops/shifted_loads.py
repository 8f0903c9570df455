"""Windows that slide along the contiguous dimension.

Each tap's load would be unaligned, and so take one element a thread. Instead the taps share a few aligned vectors,
and each picks its elements out of two of them. That costs nothing, since a thread holds whole vectors.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import torch

from kernelpro.compiler.ir.expr import Expr, Guards, Load, Tensor, cast, open_guards
from kernelpro.compiler.ir.index import Axis, poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.windows import VECTOR
from kernelpro.compiler.loops.ir import Binding, Lanes, TileExpr, TileLoad, bind, integer, named, op
from kernelpro.compiler.loops.values import KernelLowering


@dataclass(frozen=True, eq=False)
class Shifted(TileExpr):
    """Every `stride`th element from `by` on, of each vector of `low` and then the same vector of `high`."""

    low: Expr
    high: Expr
    by: Expr
    stride: int

    def _type(self) -> torch.dtype:
        return self.low.dtype


def _slide(load: Load, col: Axis) -> tuple[int, int] | None:
    """The stride and the shift, if the innermost index is `stride * col + shift` plus whole vectors."""
    if not load.index or load.tensor.strides is not None:
        return None
    place = load.index[dim := load.tensor.order[-1]]
    rest = place - col.poly * (stride := place.stride(col))
    others = (x for other, x in enumerate(load.index) if other != dim)
    shift = dict(rest.terms).get((), 0)
    is_plain = (rest - shift).divided(poly(VECTOR)) and all(col not in x.axes for x in (rest, *others))
    return (stride, shift) if is_plain and stride in (1, 2) else None


@lru_cache(maxsize=256)
def slid_over(kernel: Kernel) -> frozenset[Tensor]:
    """The tensors that a kernel with its taps written out loads at three or more places along the columns."""
    slides: dict[Tensor, set[tuple[int, int] | None]] = defaultdict(set)
    for load in kernel.loads:
        slides[load.tensor].add(_slide(load, kernel.col) if kernel.col else None)
    return frozenset(tensor for tensor, found in slides.items() if len(found - {None}) >= 3)


def doubled_columns(col: Axis, lanes: Lanes) -> Binding:
    """Twice as many lanes, for the inputs of a window of stride 2."""
    start = lanes.start and op("mul", lanes.start, 2)
    return bind(Axis("input_col", col.extent * 2), Lanes(start, op("mul", lanes.size, 2), 1))


def from_aligned_loads(c: KernelLowering, load: Load, guards: Guards, other: Expr | None, doubled: Axis) -> Expr | None:
    """None if a guard that moves with the column does more than keep the load inside its row."""
    col = c.kernel.col
    if not col or not (slide := _slide(load, col)):
        return None
    (stride, shift), dim = slide, load.tensor.order[-1]
    size, kept = load.tensor.shape[dim], tuple(guard for guard in guards if col not in guard.axes)
    if not set(guards) <= {*kept, load.index[dim], size - 1 - load.index[dim]}:
        return None

    def aligned(first: int) -> Expr:
        place = load.index[dim] - col.poly * stride - shift + (col if stride == 1 else doubled).poly + first
        index = tuple(place if at == dim else x for at, x in enumerate(load.index))
        # The lanes past the last column are needed too, so the row's end is tested even where the columns imply it.
        inside = dict.fromkeys((*kept, *open_guards([place]), size - 1 - place))
        mask = c.mask(load.axes.union(*(guard.axes for guard in kept)) - {col}, tuple(inside))
        return cast(TileLoad(c.address(load.tensor, index), mask, other), load.dtype)

    low, by = aligned(shift - shift % VECTOR), shift % VECTOR
    high = aligned(shift - by + VECTOR) if by >= stride else low
    return named("tap", Shifted(low, high, integer(by), stride)) if by or stride > 1 else low

"""Windows that slide along the contiguous dimension.

Each tap's load would be unaligned, and so take one element a thread. Instead the taps share a few aligned vectors,
and each picks its elements out of two of them. That costs nothing, since a thread holds whole vectors.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import Expr, Guards, Load, Tensor, cast, open_guards
from kernelpro.compiler.ir.index import Axis, Poly, poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.windows import VECTOR
from kernelpro.compiler.loops.ir import Lanes, TileExpr, TileLoad, bind, integer, named, op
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


def slid_over(kernel: Kernel) -> frozenset[Tensor]:
    """The tensors that a kernel with its taps written out loads at three or more places along the columns."""
    slides: dict[Tensor, set[tuple[int, int] | None]] = defaultdict(set)
    for load in kernel.loads:
        slides[load.tensor].add(_slide(load, kernel.col) if kernel.col else None)
    return frozenset(tensor for tensor, found in slides.items() if len(found - {None}) >= 3)


class ShiftedLoads:
    """For one kernel, whose columns are `lanes`."""

    def __init__(self, c: KernelLowering, col: Axis, lanes: Lanes) -> None:
        self.c, self.col, self.tensors = c, col, slid_over(c.kernel)
        start = lanes.start and op("mul", lanes.start, 2)
        self.doubled = bind(Axis("input_col", col.extent * 2), Lanes(start, op("mul", lanes.size, 2), 1))  # at stride 2
        self.padding: dict[Tensor, Expr] = {}  # a tap that needs none takes another's, so that they share their loads

    def tap(self, load: Load, guards: Guards, other: Expr | None) -> Expr | None:
        """None if a guard that moves with the column does more than keep the load inside its row."""
        c, col = self.c, self.col
        if load.tensor not in self.tensors or not (slide := _slide(load, col)):
            return None
        (stride, shift), dim = slide, load.tensor.order[-1]
        size, kept = load.tensor.shape[dim], tuple(guard for guard in guards if col not in guard.axes)
        if not set(guards) <= {*kept, load.index[dim], size - 1 - load.index[dim]}:
            return None
        self.padding |= {load.tensor: other} if other else {}
        start = load.index[dim] - col.poly * stride - shift + (col if stride == 1 else self.doubled.axis).poly

        def aligned(place: Poly) -> Expr:
            index = tuple(place if at == dim else x for at, x in enumerate(load.index))
            # Lanes past the last column are needed too, so the row's end is tested even where the columns imply it.
            inside = dict.fromkeys((*kept, *open_guards([place]), size - 1 - place))
            mask = c.mask(load.axes.union(*(guard.axes for guard in kept)) - {col}, tuple(inside))
            return cast(TileLoad(c.address(load.tensor, index), mask, self.padding.get(load.tensor)), load.dtype)

        by = shift % VECTOR
        low = aligned(start + shift - by)
        high = aligned(start + shift - by + VECTOR) if by >= stride else low
        return named("tap", Shifted(low, high, integer(by), stride)) if by or stride > 1 else low

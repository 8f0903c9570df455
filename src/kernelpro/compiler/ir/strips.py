"""Overlapping windows in strips: a thread walks down the image, and loads each input row once.

A row adds to all the windows that contain it. Those that are not yet complete are the states of a `Recurrence`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import product as combinations

from kernelpro.compiler.ir.expr import Alias, Expr, Load, Reduce, Within, in_range, open_guards, position, substitute
from kernelpro.compiler.ir.formula import Number, selected
from kernelpro.compiler.ir.index import ONE, Axis, Poly, flatten, named, poly, product, unflatten
from kernelpro.compiler.ir.kernel import Kernel, Store, TileAxis
from kernelpro.compiler.ir.recurrences import Recurrence, State
from kernelpro.compiler.ir.reduction_kinds import FOLDS, neutral
from kernelpro.compiler.ir.traversal import find, guarded, rewrite, uncast, walk
from kernelpro.compiler.ir.windows import VECTOR

MOST_TAPS = 49  # they are written out
MOST_STATES = 8


@dataclass(frozen=True)
class Overlap:
    """How a kernel's largest window moves along one dimension of its result."""

    stores: tuple[Store, ...]  # over `axes`
    axes: tuple[Axis, ...]  # the result's dimensions, as they lie in memory
    window: Reduce
    down: Axis
    tap: Axis
    stride: int
    dilation: int

    @property
    def taps(self) -> int:
        return self.tap.extent.hint

    def ahead(self, tap: int) -> int:
        """How many outputs before its own is the one whose last rows this tap reads."""
        return (self.taps - 1 - tap) * self.dilation // self.stride

    @property
    def reuse(self) -> float:
        """Of each load."""
        return self.taps / len({tap * self.dilation + self.ahead(tap) * self.stride for tap in range(self.taps)})


@lru_cache(maxsize=256)
def overlap_of(kernel: Kernel) -> Overlap | None:
    """Along any dimension but the innermost, along which the threads lie."""
    is_plain = not (kernel.col or kernel.parts or kernel.recurrence or kernel.scatters or kernel.asserts)
    made = kernel.stores[0].tensor
    if not is_plain or not kernel.windows or made.numel is not kernel.row.extent:
        return None
    axes = tuple(Axis(Axis.UNNAMED, made.shape[dim]) for dim in made.order if made.shape[dim] is not ONE)
    flat = flatten((axis.poly for axis in axes), (axis.extent for axis in axes))
    stores = tuple(store.substitute({kernel.row: flat}) for store in kernel.stores)
    windows = find(Reduce, *(store.value for store in stores))
    window = max(windows, key=lambda x: product(axis.extent for axis in x.over).hint * len(find(Load, x)))
    count = product(axis.extent for axis in window.over)
    if any(x.body.has_loop for x in windows) or not count.is_constant or count.hint > MOST_TAPS:
        return None
    found = (x for down in reversed(axes[:-1]) for x in _along(stores, axes, window, down))
    found = (x for x in found if x.reuse > 1 and x.ahead(0) <= MOST_STATES)
    return max(found, key=lambda x: x.reuse, default=None) if window.kind in ("sum", "max", "min") else None


def _along(stores: tuple[Store, ...], axes: tuple[Axis, ...], window: Reduce, down: Axis) -> Iterator[Overlap]:
    """The walk starts above the image, where a quotient or a looked-up index would mean nothing."""
    indices = [place for x in walk(window) for place in x.indices() if down in place.axes]
    moving = [place for load in find(Load, window) for place in load.index if down in place.axes]
    if not moving or any(atom is not down and down in atom.axes for place in indices for atom in place.atoms):
        return
    for tap in window.over:
        stride, dilation = moving[0].stride(down), moving[0].stride(tap)
        rests = (place - down.poly * stride - tap.poly * dilation for place in moving)
        if stride > 0 and dilation > 0 and all(rest.axes.isdisjoint((down, tap)) for rest in rests):
            yield Overlap(stores, axes, window, down, tap, stride, dilation)


def in_strips(kernel: Kernel, length: int) -> Kernel | None:
    """The tile's rows are strips of `length` outputs, and its columns the dimensions inside the one that is walked."""
    if not (overlap := overlap_of(kernel)):
        return None
    down, window, lead = overlap.down, overlap.window, overlap.ahead(0)
    place = overlap.axes.index(down)
    strip, step = Axis("strip", named(down.extent.ceil_div(length))), Axis("step", poly(length + lead))
    outer, inner = (*overlap.axes[:place], strip), overlap.axes[place + 1 :]
    row, col = (TileAxis(name, product(x.extent for x in axes)) for name, axes in (("row", outer), ("col", inner)))
    values = dict(zip(outer, unflatten(position(row), (axis.extent for axis in outer)), strict=True))
    values |= zip(inner, unflatten(col.poly, (axis.extent for axis in inner)), strict=True)
    output = values[strip] * length + step.poly - lead

    def terms(ahead: int) -> list[Expr]:
        taps = (tap for tap in range(overlap.taps) if overlap.ahead(tap) == ahead)
        return [
            x for tap in taps for x in _terms(window, step, values | {down: output + ahead, overlap.tap: poly(tap)})
        ]

    tile = (row.poly, col.poly)
    states = [State(f"open_{window.kind}", number, window.dtype, tile) for number in range(lead)]
    totals = [_folded(window, [*states[ahead : ahead + 1], *terms(ahead)]) for ahead in range(lead + 1)]
    complete = Alias(f"window_{window.kind}", "", totals[0])
    guards = (step.poly - lead, down.extent - 1 - output)
    stores = []
    for store in overlap.stores:
        moved = replace(store, guards=(*store.guards, *guards))
        moved = replace(moved, value=rewrite(store.value, lambda x: x, {window: complete}))
        moved = moved.substitute(values | {down: output})
        kept: dict[Expr, Expr] = {x: x for x in find(Load, moved.value) if step not in x.axes}
        stores.append(replace(moved, value=guarded(moved.value, guards, kept | {complete: complete})))
    firsts = (neutral(window.kind, window.dtype),) * lead
    recurrence = Recurrence(step, tuple(states), firsts, tuple(totals[1:]), window.dtype, ONE)
    return Kernel(row, col, tuple(stores), recurrence=recurrence)


@lru_cache(maxsize=256)
def with_taps_written_out(kernel: Kernel) -> Kernel:
    """A window whose size is not a literal keeps its loops, and each step takes a vector's worth of taps."""

    def rule(window: Expr) -> Expr:
        if not isinstance(window, Reduce) or window.how != "window" or window.kind not in ("sum", "max", "min"):
            return window
        count = product(axis.extent for axis in window.over)
        if count.is_constant and count.hint <= MOST_TAPS:
            return Alias(f"window_{window.kind}", "", _folded(window, list(_terms(window, None, {}))))
        *others, last = window.over
        step, terms = Axis("taps", last.extent.ceil_div(VECTOR)), []
        for tap in (step.poly * VECTOR + place for place in range(VECTOR)):
            (term,) = _terms(window, step, {axis: axis.poly for axis in others} | {last: tap})
            terms.append(selected(open_guards([last.extent - 1 - tap]), term, neutral(window.kind, window.dtype)))
        return Reduce(window.kind, 0, (*others, step), _folded(window, terms), (), "window", window.size)

    done: dict[Expr, Expr] = {}
    return replace(kernel, stores=tuple(replace(x, value=rewrite(x.value, rule, done)) for x in kernel.stores))


def _terms(window: Reduce, step: Axis | None, values: dict[Axis, Poly]) -> Iterator[Expr]:
    """For the taps that `values` leaves open. A row of a strip that lies outside the input is of no stored window."""
    others = [axis for axis in window.over if axis not in values]

    def bounded(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return expr
        pairs = zip(expr.index, expr.tensor.shape, strict=True)
        inside = (guard for place, size in pairs if step in place.axes for guard in in_range(place, size))
        return Load(expr.tensor, expr.index, open_guards((*expr.guards, *inside)))

    for point in combinations(*(range(axis.extent.hint) for axis in others)):
        at = values | dict(zip(others, map(poly, point), strict=True))
        body = rewrite(substitute(window.body, at), bounded)
        guards = tuple(guard.substitute(at) for guard in window.guards)
        if guards and isinstance(load := uncast(body), Load):  # so that the load itself can fill in the padding
            guards += load.guards
        yield Within(guards, body, body).rebuild((body, neutral(window.kind, window.dtype)), guards)


def _folded(window: Reduce, terms: list[Expr]) -> Expr:
    """The state comes last, so that windows with the same row share its sum or maximum."""
    ordered = sorted(terms, key=lambda x: isinstance(x, State))
    return reduce(lambda a, b: a.apply(FOLDS[window.kind], b), map(Number, ordered)).expr

"""Fit a definition to the one shape that every kernel has: a tile of rows and columns for each point of a batch.

Reductions run across the columns or in a short loop of their own. A matmul has its left operand's axes as
rows and its right operand's as columns. A definition that does not fit has to be cut in two.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from math import prod

from kernelpro.compiler.ir.chains import Attend, Chain
from kernelpro.compiler.ir.expr import (
    Apply,
    Dot,
    Expr,
    Guards,
    Load,
    Lookup,
    Put,
    Reduce,
    Scan,
    Tensor,
    Within,
    position,
    substitute,
)
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.groups import GroupOf, with_group_axis
from kernelpro.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Div,
    Mod,
    Poly,
    named,
    poly,
    product,
    unflatten,
)
from kernelpro.compiler.ir.kernel import Kernel, Store, TileAxis
from kernelpro.compiler.ir.quantiles import Quantile
from kernelpro.compiler.ir.reduction_kinds import FOLDS
from kernelpro.compiler.ir.traversal import aliased, find, guarded, matmul_beside, rewrite, runs_along, walk
from kernelpro.compiler.ir.windows import PoolPosition

WIDEST_MATMUL = 256  # columns of a matmul's tile, so also the longest reduction its epilogue can do
LONGEST_WINDOW = 64  # taps of a loop around a matmul
WIDEST_IN_WINDOW = 1024
WIDEST_SORT = 4096
WIDEST_MOVE = 8192  # elements that a program holds while it moves them within one tensor
LARGE_IMAGE = 2048  # rows of a matmul, of which a last tile that is partly empty is a small share
MOST_LOOPS = 12
DEEPEST = 128  # levels of an expression; writing one out takes up to five of Python's 1,000 frames
RECOMPUTATION = 1.3


@dataclass(frozen=True, eq=False)
class _Phase(Axis):
    """The lower digit of an axis that has been split."""


def tile(tensor: Tensor, value: Expr, down: frozenset[int] = frozenset()) -> Kernel | None:
    """`down` names dimensions to be reduced down the tile's rows, which must then span no others."""
    if isinstance(value, Put):
        return _around_put(tensor, value)
    axes = [tensor.axes[dim] for dim in tensor.order if tensor.shape[dim] is not ONE]
    store = Store(tensor, tensor.index, aliased(tensor, value))
    if not value.has_loop:
        return _arranged(store, axes, [])
    if find(GroupOf, value):
        return None if down else _around_groups(store, axes)
    axes, store, minor = _split_axes(axes, store)
    if chains := find(Chain, store.value):
        kernel = None if down else _around_chain(store, axes, chains[0])
    elif dots := find(Dot, store.value):
        summed = frozenset().union(*(store.index[dim].axes for dim in down))
        kernel = _around_matmuls(store, axes, dots, minor, summed)
    else:
        kernel = _around_reductions(store, axes)
    return kernel if kernel and _is_lean(kernel) else None


def pointwise(stores: list[Store], axes: list[Axis]) -> Kernel:
    """For stores at other indices than their tensors' own."""
    kernels = [_arranged(store, axes, []) for store in stores]
    return replace(kernels[0], stores=tuple(store for kernel in kernels for store in kernel.stores))


def _split_axes(axes: list[Axis], store: Store) -> tuple[list[Axis], Store, set[Axis]]:
    """Split an axis that a loop sees through `//` or `%`: a group of channels, a phase of a transposed convolution."""
    minor: set[Axis] = set()
    while found := next(_divisions(axes, store.value), None):
        axis, divisor = found
        exact = axis.extent.divided(divisor)
        outer, inner = replace(axis, extent=exact or named(axis.extent.ceil_div(divisor))), _Phase("phase", divisor)
        joined = position(outer) * divisor + inner.poly
        store = store.substitute({axis: joined})
        if not exact:
            guards = (axis.extent - 1 - joined,)
            store = replace(store, value=_guard_outside_matmuls(store.value, guards), guards=store.guards + guards)
        axes = [a for old in axes for a in ((outer, inner) if old is axis else (old,)) if a.extent is not ONE]
        minor.add(inner)
    return axes, store, minor


def _divisions(axes: list[Axis], value: Expr) -> Iterator[tuple[Axis, Poly]]:
    for loop in walk(value):
        is_matmul = isinstance(loop, Dot)
        if isinstance(loop, Dot):
            shared = loop.left.axes & loop.right.axes.union(*(count.axes for count in loop.counts))
        elif isinstance(loop, Reduce) and loop.how == "across":
            shared = loop.axes
        else:
            continue
        atoms = {atom for expr in walk(loop) for index in expr.indices() for atom in index.atoms}
        for atom in sorted(atoms, key=lambda atom: atom.age):
            if isinstance(atom, Div | Mod) and len(atom.axes) == 1 and (axis := next(iter(atom.axes))) in axes:
                is_plain = axis in shared and not (atom.top - axis.poly).axes and atom.bottom is not axis.extent
                may_overhang = is_matmul and atom.bottom.is_constant and not isinstance(axis, _Phase)
                if is_plain and (may_overhang or axis.extent.divided(atom.bottom)):
                    yield axis, atom.bottom


def _guard_outside_matmuls(value: Expr, guards: Guards) -> Expr:
    """A matmul's operands check their own bounds; a guard on its weights would tie them to the rows."""
    dots = find(Dot, value)
    return guarded(value, guards, {dot: dot for dot in dots})


def _arranged(store: Store, rows: list[Axis], cols: list[Axis], width: Poly | None = None) -> Kernel:
    row = TileAxis("row", product(axis.extent for axis in rows))
    col = TileAxis("col", width or product(axis.extent for axis in cols)) if cols or width else None
    values = dict(zip(rows, unflatten(position(row), (axis.extent for axis in rows)), strict=True))
    if col:
        values |= zip(cols, unflatten(col.poly, (axis.extent for axis in cols)), strict=True)
    return Kernel(row, col, (store.substitute(values),), digits=tuple(axis.extent for axis in rows))


def _with_loops(store: Store, across: set[tuple[Axis, ...]], col: Axis | None) -> Store:
    """Give the reductions over `across` the columns, and the others a loop of their own."""

    def settle(expr: Expr) -> Expr:
        if isinstance(expr, Scan) and col:
            return Scan(expr.kind, col, substitute(expr.body, {expr.over: col.poly}), expr.at, expr.size)
        if not isinstance(expr, Reduce) or expr.how == "along_k":
            return expr
        if expr.over not in across or col is None:
            return Reduce(expr.kind, expr.field, expr.over, expr.body, expr.guards, "window", expr.size)
        values = dict(zip(expr.over, unflatten(col.poly, (axis.extent for axis in expr.over)), strict=True))
        guards = tuple(guard.substitute(values) for guard in expr.guards)
        return Reduce(expr.kind, expr.field, (col,), substitute(expr.body, values), guards, "across", expr.size)

    return replace(store, value=rewrite(store.value, settle))


def _width(over: Iterable[Axis]) -> Poly:
    return product(axis.extent for axis in over)


def _around_reductions(store: Store, axes: list[Axis]) -> Kernel | None:
    scans = find(Scan, store.value)
    for axis in axes:
        if any(scan.at is axis.extent - 1 - axis.poly for scan in scans):  # a scan from the end: write backwards
            store = store.substitute({axis: axis.extent - 1 - axis.poly})
    loops = [*find(Scan, store.value), *(x for x in find(Reduce, store.value) if x.how == "across")]
    if not loops:
        return _arranged(store, axes, [])
    bound = {axis for loop in loops for axis in loop.bound()}
    free = {axis for loop in loops for axis in (loop.body.axes - {loop.over} if isinstance(loop, Scan) else loop.axes)}
    scanned = {axis for loop in loops if isinstance(loop, Scan) for axis in loop.at.axes}
    rows, cols = [axis for axis in axes if axis in free], [axis for axis in axes if axis not in free]
    width = _width(loops[0].bound())
    if free & (bound | scanned) or any(_width(loop.bound()) is not width for loop in loops):
        return None
    if cols and _width(cols) is not width:
        return None
    settled = _with_loops(store, {loop.bound() for loop in loops}, TileAxis("col", width))
    kernel = _arranged(settled, rows, cols, width)
    if any(isinstance(loop, Scan) and loop.at is not loop.over.poly for loop in kernel.across):
        return None
    return None if kernel.must_reside and width.hint > (WIDEST_SORT if kernel.sorts else WIDEST_IN_WINDOW) else kernel


def _around_matmuls(
    store: Store, axes: list[Axis], dots: list[Dot], minor: set[Axis], down: frozenset[Axis]
) -> Kernel | None:
    if find(Scan, store.value) or any(dot.left.has_loop or dot.right.has_loop for dot in dots):
        return None
    left = {axis for dot in dots for axis in dot.left.axes}
    right = {axis for dot in dots for axis in dot.right.axes.union(*(count.axes for count in dot.counts))}
    counted = {axis for dot in dots for count in dot.counts for axis in count.axes}
    cols = [axis for axis in axes if axis in right - left - counted]
    rows = [axis for axis in axes if axis not in right and (not down or axis in down)]
    rows = rows[1:] if not down and _has_values_by_image(store.value, dots, rows) else rows
    for pool in (x for x in find(Reduce, store.value) if isinstance(x.over[0], PoolPosition)):
        if not cols or isinstance(cols[-1], PoolPosition) or pool.over[0] not in right - left:
            return None
        cols, store = [*cols, pool.over[0]], _with_pairs_pooled(store, pool)
    width = _width(cols) if cols else None
    across = set()
    store = store if down or find(Within, store.value) else _with_sums_along_k(store, dots, rows)
    for loop in (loop for loop in find(Reduce, store.value) if loop.how != "along_k"):
        if (
            loop.how == "across"
            and set(loop.over) <= right - left
            and _width(loop.over) is (width or _width(loop.over))
        ):
            width = _width(loop.over)
            across.add(loop.over)
        elif loop.kind not in ("sum", "max", "min") or _width(loop.over).hint > LONGEST_WINDOW:
            return None
    is_vector = not (down or across) and all(dot.size == prod(x.extent.hint for x in dot.axes) for dot in dots)
    if not width or not (rows or is_vector) or (across and width.hint > WIDEST_MATMUL) or down.intersection(cols):
        return None
    kernel = _arranged(_with_loops(store, across, TileAxis("col", width)), rows, cols, width)
    others = [axis for axis in axes if axis not in (*rows, *cols)]
    batch, phases = (tuple(axis for axis in others if (axis in minor) == wanted) for wanted in (False, True))
    return replace(kernel, batch=batch, phases=phases)


def _with_pairs_pooled(store: Store, pool: Reduce) -> Store:
    """Both columns of a pair get the result, and the first stores it."""
    pooled = Apply(FOLDS[pool.kind], (pool.body, Apply("swap_pairs", (pool.body,), pool.dtype)), pool.dtype)
    value = rewrite(store.value, lambda expr: expr, {pool: pooled})
    return replace(store, value=value, guards=(*store.guards, pool.over[0].poly * -1))


def _has_values_by_image(value: Expr, dots: list[Dot], rows: list[Axis]) -> bool:
    """Such as a group norm's mean. A tile within one large image loads a row of them, and not one for each element."""
    operands = set(find(Load, *dots))
    loads = (x for x in find(Load, value) if x not in operands and x.axes.intersection(rows) == set(rows[:1]))
    return _width(rows[1:]).hint >= LARGE_IMAGE and any(x.axes - {rows[0]} for x in loads)


def _with_sums_along_k(store: Store, dots: list[Dot], rows: list[Axis]) -> Store:
    """A long sum over what a matmul loads as its left operand, such as a norm's, can be done in that matmul's loop."""

    def rule(x: Expr) -> Expr:
        is_long_sum = isinstance(x, Reduce) and x.kind == "sum" and _width(x.over).hint > LONGEST_WINDOW
        if not (is_long_sum and isinstance(x, Reduce) and x.axes == set(rows) and matmul_beside(x, dots)):
            return x
        return Reduce(x.kind, x.field, x.over, x.body, x.guards, "along_k", x.size)

    return replace(store, value=rewrite(store.value, rule)) if rows else store


def _around_groups(store: Store, axes: list[Axis]) -> Kernel | None:
    if find(Chain, store.value) or not (found := with_group_axis(store.value)):
        return None
    value, groups, row = found
    dots = find(Dot, value)
    if row.atom not in axes or not all(groups.axis in dot.right.axes for dot in dots):
        return None
    kernel = _around_matmuls(replace(store, value=value), axes, dots, set(), frozenset())
    if not kernel or kernel.batch or kernel.row.extent is not axes[axes.index(row.atom)].extent or not _is_lean(kernel):
        return None
    return replace(kernel, groups=groups) if all(dot.left.axes <= {row.atom, dot.inner} for dot in dots) else None


def _around_chain(store: Store, axes: list[Axis], chain: Chain) -> Kernel | None:
    """All queries that share their keys and values are rows, those of a group's other heads too."""
    dots, key = chain.dots, chain.over
    if {loop for loop in walk(store.value) if loop.bound()} != {*dots, chain} or not chain.axes.issuperset(axes):
        return None
    of_keys = chain.value.axes.union(chain.first.axes, *(dot.right.axes for dot in dots))
    rows = [axis for axis in axes if axis not in of_keys]
    cols = [axis for axis in axes if axis in chain.value.axes - chain.score.axes - chain.begin.axes - chain.end.axes]
    if not cols or key not in chain.value.axes or chain.value.has_loop:
        return None
    for dot in dots:
        if dot.left.axes.isdisjoint(rows) or dot.inner not in dot.left.axes or not {key, dot.inner} <= dot.right.axes:
            return None
    batch = tuple(axis for axis in axes if axis not in (*rows, *cols))
    kernel = replace(_arranged(store, rows, cols), batch=batch, whole_rows=True)
    (attend,) = find(Chain, kernel.stores[0].value)
    if not isinstance(attend, Attend) or not attend.saved:
        return kernel
    # A slice or a gather of the result would leave some rows' statistics unwritten.
    is_plain = all(x.hint == 0 and not any(isinstance(atom, Lookup) for atom in x.atoms) for x in attend.place)
    if not is_plain or _width((*batch, *rows)) is not attend.saved[0].numel or kernel.stores[0].guards:
        return None
    total = Number(attend.with_field(2))
    fields = attend.with_field(1), (where(total.eq(0), 0, 1 / total) if attend.empty_is_zero else 1 / total).expr
    saved = (Store(tensor, attend.place, x) for tensor, x in zip(attend.saved, fields, strict=True))
    return replace(kernel, stores=(*kernel.stores, *saved))


def _around_put(tensor: Tensor, put: Put) -> Kernel | None:
    """Moves within one tensor may overlap, so all that could are in one row, which is read before it is written."""
    axes = [axis for axis in tensor.axes if axis.extent is not ONE]
    if put.has_loop or not frozenset().union(*(place.axes for place in put.index)).issuperset(axes):
        return None
    store = Store(tensor, put.index, put)
    if not (old := [load for load in find(Load, put) if load.tensor is put.memory]):
        return _arranged(store, axes, [])
    apart = {place.atom for dim, place in enumerate(put.index) if all(load.index[dim] is place for load in old)}
    rows = list(takewhile(apart.__contains__, axes))
    cols = axes[len(rows) :]
    if not cols or _width(cols).hint > WIDEST_MOVE:
        return None
    return replace(_arranged(store, rows, cols), whole_rows=True)


def _is_lean(kernel: Kernel) -> bool:
    """Whether each loop runs about as often as it would in a kernel of its own."""
    taps = {axis for window in kernel.windows for axis in window.over}
    runs: dict[Expr | Axis, float] = {}
    for loop in (*kernel.dots, *kernel.across, *kernel.windows):
        if isinstance(loop, Quantile):  # it is never inlined
            continue
        count = kernel.points * kernel.row.extent.hint * prod(axis.extent.hint for axis in loop.axes & taps)
        count *= kernel.col.extent.hint if kernel.col in loop.axes else 1
        origin = loop.inner if isinstance(loop, Dot) else loop.with_field(0) if isinstance(loop, Reduce) else loop
        runs[origin] = (runs.get(origin, 0) if isinstance(loop, Dot) else 0) + count / loop.size
    # The phases of a small transposed convolution overhang its edge by more than the usual allowance.
    allowance = RECOMPUTATION * (2 ** len(kernel.phases) if kernel.stores[0].guards else 1)
    return len(runs) <= MOST_LOOPS and all(ratio <= allowance for ratio in runs.values())


def with_columns(kernel: Kernel) -> Kernel | None:
    """A pointwise kernel cut into rows at its innermost broadcast or transpose, so that no element needs a division."""
    indices = kernel.offsets + [
        index for expr in kernel.exprs if not isinstance(expr, Load) for index in expr.indices()
    ]
    atoms = {
        atom for index in indices for atom in index.atoms if isinstance(atom, Div | Mod) and atom.top is kernel.row.poly
    }
    transposes = not runs_along(kernel.loads, (kernel.row,))  # as in packing 3 or 4 channels
    for width in sorted({atom.bottom for atom in atoms}, key=lambda bottom: (bottom.hint, len(bottom.atoms))):
        if width.hint >= (4 if transposes else 8) and (height := kernel.row.extent.divided(width)):
            return as_tile(kernel, TileAxis("row", height), TileAxis("col", width))
    return None


def as_tile(kernel: Kernel, row: Axis, col: Axis) -> Kernel:
    return kernel.substitute({kernel.row: position(row) * col.extent + col.poly}, row, col)


def with_paired_phases(kernel: Kernel) -> Kernel | None:
    """One program for two phases that are neighbours in memory: apart, each would write half of every sector."""
    if not kernel.phases or (phase := kernel.phases[-1]).extent is not poly(2) or kernel.windows:
        return None
    if not any(store.tensor.offset(store.index).stride(phase) == 1 for store in kernel.stores):
        return None
    stores = tuple(store.substitute({phase: side}) for store in kernel.stores for side in (ZERO, ONE))
    return replace(kernel, phases=kernel.phases[:-1], stores=stores)

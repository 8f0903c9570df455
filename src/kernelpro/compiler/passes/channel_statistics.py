"""A norm's statistics are finished in the kernel that applies them, where a launch would cost more than they do.

Each program finishes those of its own channels, and then loops over its share of the rows. The number of programs
for a channel has a limit, so the work that they repeat grows no faster than the batch.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kernelpro.compiler.ir.expr import Expr, Load, Reduce, Tensor
from kernelpro.compiler.ir.index import Axis, Symbol
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.sizes import Sizes
from kernelpro.compiler.ir.tiling import with_columns
from kernelpro.compiler.ir.traversal import rewrite, runs_along, tensors_read, walk
from kernelpro.compiler.passes.horizontal import can_be_part

MOST_TERMS = 256  # of each statistic
MOST_ELEMENTS = 1 << 21  # that are normalised; an H100 reads and writes so many in the time of about one launch
ROWS_PER_TERM = 4  # that a program normalises, at the least


def as_rows_of_channels(kernel: Kernel) -> Kernel | None:
    """A small pointwise kernel as a tile, if its columns lie side by side in memory."""
    is_small = can_be_part(kernel) and not kernel.parts and kernel.row.extent.hint <= MOST_ELEMENTS
    tiled = with_columns(kernel) if is_small and not (kernel.scatters or kernel.asserts) else None
    return tiled if tiled and tiled.col and runs_along(tiled.loads, (tiled.col,)) else None


def makes_statistics_of(statistics: Kernel, user: Kernel) -> bool:
    """Whether it only reduces a few terms for each of the user's columns."""
    row, terms = statistics.row, statistics.col
    if not (terms and user.col and row.extent is user.col.extent and terms.extent.hint <= MOST_TERMS):
        return False
    loops = [x for x in statistics.exprs if x.bound()]
    if not loops or not all(isinstance(x, Reduce) and x.how == "across" for x in loops):
        return False
    if statistics.parts or statistics.must_reside or statistics.asserts:
        return False
    loads = [load for load in user.loads if load.tensor in statistics.outputs]
    is_by_row = all(x.tensor.offset(x.index) is row.poly and not x.guards for x in statistics.stores)
    return is_by_row and bool(loads) and all(x.tensor.offset(x.index) is user.col.poly for x in loads)


def may_overwrite_once(user: Kernel, statistics: Sequence[Kernel], in_place: Mapping[Tensor, Tensor]) -> bool:
    """Only one program updates a running statistic, so no other value may depend on it."""
    stores = [store for kernel in (*statistics, user) for store in kernel.stores]
    updated = {store.tensor for store in stores if store.tensor in in_place}
    changing = updated | {in_place[tensor] for tensor in updated}
    reads_only_own = all(changing.intersection(tensors_read(x.value)) <= {in_place.get(x.tensor)} for x in stores)
    return reads_only_own and updated.isdisjoint(user.outputs)


def finished_in(user: Kernel, statistics: Sequence[Kernel], needed: Collection[Tensor], sizes: Sizes) -> Kernel:
    """One kernel for all. What is `needed` of the statistics, such as their running means, is stored only once."""
    assert user.col
    stores = [store for kernel in statistics for store in _down_rows(kernel, user.col)]
    made = {store.tensor: store.value for store in stores}

    def forward(expr: Expr) -> Expr:
        return made.get(expr.tensor, expr) if isinstance(expr, Load) else expr

    rows = user.row.extent
    most = max(1, rows.hint // (ROWS_PER_TERM * max(x.col.extent.hint for x in statistics if x.col)))
    least_rows = 16 * ROWS_PER_TERM
    formula = f"min(cdiv({{}}, {least_rows}), {most})"
    count = Symbol("row_groups", min(-(-rows.hint // least_rows), most), formula, (rows,), is_positive=True)
    group = Axis("row_group", sizes.symbol(count))
    part = replace(user, stores=tuple(replace(x, value=rewrite(x.value, forward)) for x in user.stores))
    shared = set(walk(*(store.value for store in part.stores)))
    once = [_in_first_group(store, group, shared) for store in stores if store.tensor in needed]
    return Kernel(user.row, user.col, (*part.stores, *once), batch=(group,), parts=(part,))


def _down_rows(kernel: Kernel, col: Axis) -> list[Store]:
    """Its stores, with its rows as the columns `col`."""
    assert kernel.col
    term = Axis("term", kernel.col.extent)

    def turn(expr: Expr) -> Expr:
        return expr.along(term, "down") if isinstance(expr, Reduce) else expr

    return [replace(x, value=rewrite(x.value, turn)).substitute({kernel.row: col.poly}) for x in kernel.stores]


def _in_first_group(store: Store, group: Axis, shared: Collection[Expr]) -> Store:
    """The other programs must not even load what it overwrites."""
    is_first = group.poly * -1

    def guard(expr: Expr) -> Expr:
        is_own = isinstance(expr, Load) and expr not in shared and expr.axes <= store.axes
        return Load(expr.tensor, expr.index, (*expr.guards, is_first)) if is_own and isinstance(expr, Load) else expr

    return replace(store, value=rewrite(store.value, guard), guards=(is_first,))

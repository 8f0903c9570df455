"""Small kernels go into the chain beside them, since one program of a chain has whole rows of its queries and results.

A rotary embedding and its gradient are such kernels, and so is the sum that attention's gradients subtract.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import permutations

from kernelpro.compiler.ir.chains import block_for
from kernelpro.compiler.ir.expr import Apply, Expr, Load, Position, Reduce, cast
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, flatten, product
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.traversal import find, rewrite

MOST_TILES = 6  # that a prologue or an epilogue loads, beside accumulators that take half of the registers


def with_prologue(first: Kernel, chain: Kernel) -> Kernel | None:
    """If `first` makes the queries, or a number for each: every program then makes its own, and stores them."""
    if not (chain.chains and chain.col and _is_simple(first, chain.col)) or len(first.stores) > 1:
        return None
    (made,), channels = (
        first.stores,
        {dot.inner: chain.col.poly for dot in chain.dots if dot.inner.extent is chain.col.extent},
    )
    loads = [load for load in chain.loads if load.tensor is made.tensor]
    places = {load: load.tensor.offset(load.index) for load in loads}
    own = {place.substitute(channels) for place in places.values()}
    if len(own) != 1 or any(load.guards for load in loads) or made.tensor.offset(made.index) is not first.row.poly:
        return None
    (place,) = own
    if made.guards or not _covers_once(place, chain, made.tensor.numel):
        return None
    if first.col and chain.col in place.axes:
        return None

    def at(row: Poly) -> Store:
        return made.substitute({first.row: row})

    values: dict[Expr, Expr] = {load: cast(at(row).value, load.dtype) for load, row in places.items()}
    stores = (replace(x, value=rewrite(x.value, lambda expr: expr, values)) for x in chain.stores)
    return replace(chain, stores=(*stores, at(place)))


def with_epilogue(chain: Kernel, last: Kernel) -> Kernel | None:
    """If `last` is pointwise, and takes a result's own column or that in the other half of its row."""
    made = [store for store in chain.stores if store.tensor in last.inputs]
    if not (chain.chains and chain.col and last.col is None and _is_simple(last, chain.col)) or len(made) != 1:
        return None
    (store,), result = made, made[0].tensor
    if store.guards or last.row.extent is not result.numel or store.index[-1] is not chain.col.poly:
        return None
    if not _covers_once(result.offset(store.index), chain, result.numel):
        return None
    for order in permutations(dim for dim, size in enumerate(result.shape[:-1]) if size is not ONE):
        row = flatten((store.index[dim] for dim in (*order, -1)), (result.shape[dim] for dim in (*order, -1)))
        moved = [x.substitute({last.row: row}) for x in last.stores]
        loads = (load for load in find(Load, *(x.value for x in moved)) if load.tensor is result)
        values = {load: _from_tile(load, store, chain.col) for load in loads}
        if all(values.values()):
            done: dict[Expr, Expr] = {load: value for load, value in values.items() if value}
            stores = (replace(x, value=rewrite(x.value, lambda expr: expr, done)) for x in moved)
            return replace(chain, stores=(*chain.stores, *stores))
    return None


def _is_simple(kernel: Kernel, col: Axis) -> bool:
    """Pointwise, or with reductions along rows that are as long as `col`."""
    loops = [x for x in kernel.exprs if x.bound()]
    if kernel.parts or kernel.recurrence or kernel.scatters or kernel.asserts or kernel.must_reside:
        return False
    is_along_rows = all(isinstance(x, Reduce) and x.over == (col,) for x in loops)
    return is_along_rows and kernel.col in (None, col) and len(kernel.loads) <= MOST_TILES


def _covers_once(offset: Poly, chain: Kernel, numel: Poly) -> bool:
    """Whether the tiles of all programs have each element of a tensor exactly once."""
    digits = [Axis(Axis.UNNAMED, size) for size in chain.digits]
    offset = offset.substitute({chain.row: flatten((x.poly for x in digits), chain.digits)})
    axes = [*chain.batch, *digits, *offset.axes & {chain.col}]
    axes.sort(key=lambda axis: -offset.stride(axis))
    sizes = [axis.extent for axis in axes]
    return offset is flatten((axis.poly for axis in axes), sizes) and product(sizes) is numel


def _from_tile(load: Load, store: Store, col: Axis) -> Expr | None:
    shift = load.index[-1] - col.poly
    if load.index[:-1] != store.index[:-1] or shift.axes:
        return None
    value = cast(store.value, load.dtype)
    if shift is ZERO:
        return value
    is_half = 2 * abs(shift.hint) == block_for(col.extent.hint)
    return Apply("columns_from", (value, Position(shift)), value.dtype) if is_half else None

"""Merge two kernels that run over the same rows and columns, so that they share one pass over memory."""

from __future__ import annotations

from dataclasses import replace

from kernelpro.compiler.ir.expr import Expr, Load
from kernelpro.compiler.ir.index import ONE, flatten
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.tiling import DEEPEST, as_tile
from kernelpro.compiler.ir.traversal import rewrite

TINY = 1 << 16  # elements; below this a launch costs more than the work
MOST_STORES = 8
MOST_LOADS = 32


def is_counter(kernel: Kernel) -> bool:
    """It updates single numbers of the model's, as each batch norm does, and so can share a launch with any other."""
    return kernel.row.extent is ONE and kernel.col is None and all(x.text for x in kernel.inputs)


def _aligned(first: Kernel, second: Kernel) -> tuple[Kernel, Kernel] | None:
    if first.row is second.row and (first.col is second.col or None in (first.col, second.col)):
        return first, second
    if first.col is None and second.col and first.row.extent is second.row.extent * second.col.extent:
        return as_tile(first, second.row, second.col), second
    if second.col is None and first.col and second.row.extent is first.row.extent * first.col.extent:
        return first, as_tile(second, first.row, first.col)
    return None


def in_one_pass(first: Kernel, second: Kernel) -> Kernel | None:
    most = MOST_STORES * (2 if first.across and second.across else 1)  # a reduction stores one value a row
    most = MOST_LOADS if is_counter(first) and is_counter(second) else most
    if not (pair := _aligned(first, second)) or len(first.stores + second.stores) > most:
        return None
    first, second = pair
    made = {store.tensor: store for store in first.stores}
    passed = [load for load in second.loads if load.tensor in made]
    if not all(_is_same_element(load, made[load.tensor]) for load in passed):
        return None
    is_tiny = second.row.extent.hint * (second.col.extent.hint if second.col else 1) <= TINY
    shared = [load for load in second.loads if load in first.loads]
    largest = max((load.tensor.nbytes for load in second.loads), default=0)
    if not (passed or is_tiny or any(4 * load.tensor.nbytes >= largest for load in shared)):
        return None

    def forward(expr: Expr) -> Expr:
        return made[expr.tensor].value if isinstance(expr, Load) and expr.tensor in made else expr

    stores = first.stores + tuple(replace(store, value=rewrite(store.value, forward)) for store in second.stores)
    merged = Kernel(first.row, first.col or second.col, stores)
    is_too_wide = merged.must_reside and not (first.must_reside or second.must_reside)
    is_too_deep = any(store.value.depth > DEEPEST for store in stores)
    return None if is_too_deep or len(merged.loads) > MOST_LOADS or is_too_wide else merged


def _is_same_element(load: Load, store: Store) -> bool:
    return not store.guards and flatten(load.index, load.tensor.shape) is flatten(store.index, load.tensor.shape)

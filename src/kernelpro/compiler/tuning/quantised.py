"""Schedules for matmuls of quantised weights."""

from __future__ import annotations

from dataclasses import replace

from kernelpro.compiler.ir.expr import Dot, Expr, Reduce
from kernelpro.compiler.ir.kernel import Kernel, TileAxis
from kernelpro.compiler.ir.runs import is_dequantised, quantised_loads
from kernelpro.compiler.ir.scaling import BLOCK_SCALED
from kernelpro.compiler.ir.traversal import rewrite


def swapped(kernel: Kernel) -> Kernel | None:
    """a @ b as (b.T @ a.T).T. wgmma needs 64 rows, and takes only its left operand from registers."""
    if not kernel.dots or not kernel.col or kernel.spans_columns or kernel.row_tile or kernel.windows or kernel.phases:
        return None
    if kernel.groups or kernel.along_k or any(dot.taps for dot in kernel.dots):
        return None

    def turn(x: Expr) -> Expr:
        return Dot((), (), x.inner, x.right, x.left, x.operand_type, x.precision, x.size) if isinstance(x, Dot) else x

    row, col = TileAxis("row", kernel.col.extent), TileAxis("col", kernel.row.extent)
    turned = replace(kernel, stores=tuple(replace(x, value=rewrite(x.value, turn)) for x in kernel.stores))
    return turned.substitute({kernel.row: col.poly, kernel.col: row.poly}, row, col)


def dequantises(kernel: Kernel) -> bool:
    """Whether it unpacks weights, or applies their scales, in the loop of a matmul or of a matrix-vector product."""
    if kernel.chains:
        return False
    sums = [x for x in kernel.across if isinstance(x, Reduce) and x.kind == "sum" and x.dtype.is_floating_point]
    if any(dot.precision == BLOCK_SCALED for dot in kernel.dots):
        return True
    return any(is_dequantised(dot, side) for dot in kernel.dots for side in dot.operands()) or any(
        quantised_loads(x.body, x.over[0]) for x in sums
    )

"""Which group a tile of a grouped matmul belongs to, and which rows it has. Each program works that out for itself."""

from __future__ import annotations

from kernelpro.compiler.ir.chains import block_for
from kernelpro.compiler.ir.expr import INDEX, Expr, Load, cast
from kernelpro.compiler.ir.groups import Groups
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.loops.ir import BLOCK_M, Binding, Lanes, TileReduce, TileScan, bind, integer, named, op, select
from kernelpro.compiler.loops.values import KernelLowering


def row_tiles(groups: Groups, row: Axis) -> Expr:
    """At the most: each group's last tile may be partly empty."""
    return op("add", op("cdiv", row.extent, BLOCK_M), groups.axis.extent)


def place_in_group(c: KernelLowering, groups: Groups, row_tile: Axis) -> tuple[list[Binding], Lanes, Expr, Expr]:
    """The bindings, the tile's rows, where its group ends, and whether that is a group at all.

    The rows behind the last end count as one more group, since an epilogue has to write them too.
    """
    count, rows = groups.axis.extent, c.kernel.row.extent
    each = Axis("each", count + 1)

    def end_of(place: Axis, back: int, otherwise: Expr) -> Expr:
        guards = (count - 1 + back - place.poly, *[place.poly - back] * back)
        end = cast(c.load(Load(groups.ends, (place.poly - back,), guards), other=otherwise), INDEX)
        return op("minimum", op("maximum", end, 0), rows)

    starts, ends = named("starts", end_of(each, 1, integer(0))), named("ends", end_of(each, 0, integer(rows)))
    tiles = named(
        "tiles",
        select(op("le", each, count), op("cdiv", op("maximum", op("sub", ends, starts), 0), BLOCK_M), integer(0)),
    )
    tile_ends = named("tile_ends", TileScan("sum", tiles))
    found = named("found", TileReduce("sum", cast(op("le", tile_ends, row_tile), INDEX), None))
    is_own = named("is_own", op("eq", each, found))

    def own(values: Expr) -> Expr:
        return TileReduce("sum", select(is_own, values, integer(0)), None)

    first_rows = op("add", starts, op("mul", op("sub", row_tile, op("sub", tile_ends, tiles)), BLOCK_M))
    bindings = [
        bind(each, Lanes(None, integer(block_for(count.hint + 1)), 1)),
        bind(groups.axis, op("minimum", found, count - 1)),
    ]
    return (
        bindings,
        Lanes(named("first_row", own(first_rows)), BLOCK_M, 0),
        named("row_end", own(ends)),
        op("lt", found, count),
    )

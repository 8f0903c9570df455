"""Where a convolution's patch lies, and which pixel each row of its tile is."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from kernelpro.compiler.ir.index import Axis, Poly
from kernelpro.compiler.ir.patches import Patch
from kernelpro.compiler.loops.ir import BLOCK_M, Binding, Lanes, bind, digits_of, integer, named, op


@dataclass(frozen=True)
class PatchTile:
    row: Poly  # the kernel's, in terms of the patch's axes
    lanes: dict[Axis, Lanes]  # where each side starts, and its length


def place_patch(patch: Patch, row_tile: Axis) -> tuple[PatchTile, list[Binding]]:
    digits = digits_of(integer(row_tile), dict(zip(patch.axes, map(integer, patch.counts), strict=True)))
    in_tile, bindings, lanes = named("pixel", Lanes(None, BLOCK_M, 0)), list[Binding](), dict[Axis, Lanes]()
    for place, (axis, size) in enumerate(zip(patch.axes, patch.sizes, strict=True)):
        if size == 1:
            bindings.append(bind(axis, digits[axis]))
            continue
        first = named(f"first_{'xyz'[len(patch.axes) - 1 - place]}", op("mul", digits[axis], size))
        within = op("quot", in_tile, below) if (below := prod(patch.sizes[place + 1 :])) > 1 else in_tile
        within = op("rem", within, size) if prod(patch.sizes[:place]) > 1 else within
        bindings.append(bind(axis, op("add", first, within), masked=True))
        lanes[axis] = Lanes(first, integer(size), 0)
    return PatchTile(patch.row, lanes), bindings

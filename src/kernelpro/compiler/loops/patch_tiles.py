"""Where a convolution's patch lies, and which pixel each row of its tile is."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from math import prod

from kernelpro.compiler.ir.expr import Expr
from kernelpro.compiler.ir.index import Axis, Poly
from kernelpro.compiler.ir.patches import Patch
from kernelpro.compiler.loops.ir import BLOCK_M, Binding, Lanes, bind, integer, named, op


@dataclass(frozen=True)
class PatchTile:
    row: Poly  # the kernel's, in terms of the patch's axes
    lanes: dict[Axis, Lanes]  # where each side starts, and its length


def _count(axis: Axis, size: int) -> Expr:
    return integer(axis.extent) if size == 1 else op("cdiv", axis.extent, size)


def count_patches(patch: Patch) -> Expr:
    return reduce(lambda a, b: op("mul", a, b), map(_count, patch.axes, patch.sizes))


def place_patch(patch: Patch, row_tile: Axis) -> tuple[PatchTile, list[Binding]]:
    number, in_tile = integer(row_tile), named("pixel", Lanes(None, BLOCK_M, 0))
    bindings, lanes = list[Binding](), dict[Axis, Lanes]()
    for place, (axis, size) in reversed(list(enumerate(zip(patch.axes, patch.sizes, strict=True)))):
        digit = op("rem", number, _count(axis, size)) if place else number
        number = named("rest", op("quot", number, _count(axis, size)))
        if size == 1:
            bindings.append(bind(axis, digit))
            continue
        first = named(f"first_{'xyz'[len(patch.axes) - 1 - place]}", op("mul", digit, size))
        within = op("quot", in_tile, below) if (below := prod(patch.sizes[place + 1 :])) > 1 else in_tile
        within = op("rem", within, size) if prod(patch.sizes[:place]) > 1 else within
        bindings.append(bind(axis, op("add", first, within), masked=True))
        lanes = {axis: Lanes(first, integer(size), 0), **lanes}
    return PatchTile(patch.row, lanes), bindings[::-1]

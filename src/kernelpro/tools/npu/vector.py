"""The instructions and temporary tiles that the vendor's compiler (AscendNPU-IR 1.2.0) makes of each elementwise op.

They were read off its IR just before memory planning. A long polynomial is written with its number of live tiles and
about its number of instructions, not with its coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelpro.profilers.readers.ttir import TtirOp
from kernelpro.tools.npu.npu_program import BLOCK_BYTES, Body, Buffer, Instruction, Layout, Unit, bits_of


@dataclass(frozen=True)
class Tile:
    """A value. One without a buffer is a scalar; one that is larger than its buffer is a broadcast not yet made."""

    shape: tuple[int, ...]
    element: str
    buffer: Buffer | None = None
    depth: int = 0  # of the innermost loop in which it changes
    constant: TtirOp | None = None
    spreads_rows: bool = False  # a broadcast along the last axis

    @property
    def whole(self) -> bool:
        return self.buffer is not None and self.buffer.elements == math.prod(self.shape)


class VectorCore:
    """Emits instructions, each in the outermost loop that it can be moved to."""

    def __init__(self, body: Body) -> None:
        self.blocks = [body]
        self.origin: TtirOp  # the op being lowered
        self.made: dict[tuple[Tile, str], Tile] = {}

    @property
    def depth(self) -> int:
        return len(self.blocks) - 1

    def emit(
        self,
        name: str,
        like: Tile,
        *inputs: Tile,
        element: str | None = None,
        unit: Unit = "vector",
        scratch_bytes: int = 0,
        in_place: bool = True,
        layout: Layout = "dense",
        stays: bool = False,
    ) -> Tile:
        depth = self.depth if stays else min(self.depth, max(tile.depth for tile in (like, *inputs)))
        output = Buffer(like.shape, element or like.element, self.origin.line)
        scratch = Buffer((scratch_bytes,), "i8", self.origin.line) if scratch_bytes else None
        buffers = tuple(tile.buffer for tile in inputs if tile.buffer)
        instruction = Instruction(name, unit, self.origin, output, buffers, scratch, in_place, layout)
        items = self.blocks[depth].items
        items.insert(0 if name == "constant" else len(items), instruction)
        return Tile(like.shape, output.element, output, depth)

    def whole(self, tile: Tile) -> Tile:
        """`tile` in a buffer of its own size. Constants are filled when the kernel starts, and kept."""
        if tile.whole:
            return tile
        if (tile, "whole") not in self.made:
            if tile.buffer is None:
                made = self.emit("constant" if tile.constant else "fill", tile)
            elif tile.element == "i1":  # bits cannot be broadcast, so they go through fp16
                halves = self.emit("cast", replace(tile, shape=tile.buffer.shape), tile, element="f16", in_place=False)
                spread = self.whole(replace(halves, shape=tile.shape, spreads_rows=tile.spreads_rows))
                made = self.emit("compare", spread, spread, element="i1")
            else:
                made = self.emit(
                    "broadcast", tile, tile, scratch_bytes=_row_blocks(tile), in_place=False, layout="rows"
                )
            self.made[tile, "whole"] = made
        return self.made[tile, "whole"]

    def cast(self, tile: Tile, element: str) -> Tile:
        if tile.element == element or tile.buffer is None:
            return replace(tile, element=element)
        if (tile, element) not in self.made:
            if step := _CAST_THROUGH.get((tile.element, element)):
                made = self.cast(self.cast(tile, step), element)
            else:
                small = replace(tile, shape=tile.shape if tile.whole else tile.buffer.shape)
                scratch = 2 * tile.buffer.bytes() if (tile.element, element) == ("i32", "i8") else 0
                scratch = 96 if tile.element == "i1" else scratch
                in_place = not scratch and bits_of(element) <= bits_of(tile.element)
                made = self.emit("cast", small, tile, element=element, scratch_bytes=scratch, in_place=in_place)
            self.made[tile, element] = replace(made, shape=tile.shape, spreads_rows=tile.spreads_rows)
        return self.made[tile, element]

    def computable(self, tile: Tile) -> Tile:
        """Vector cores have no bf16 or int8 arithmetic."""
        return self.cast(tile, "f32") if tile.element in ("bf16", "i8") else tile

    def arithmetic(self, name: str, *tiles: Tile, unit: Unit = "vector") -> Tile:
        """One instruction, which takes scalars and broadcasts as they are."""
        tiles = tuple(map(self.computable, tiles))
        first = next((tile for tile in tiles if tile.buffer), tiles[0])
        if first.element == "i64":
            unit, tiles = "scalar", tuple(self.whole(tile) if tile.buffer else tile for tile in tiles)
        spread = [tile for tile in tiles if tile.buffer and not tile.whole]
        scratch = sum(map(_row_blocks, spread)) + BLOCK_BYTES * (name == "div" and tiles[-1].buffer is None)
        return self.emit(name, first, *tiles, unit=unit, scratch_bytes=scratch, layout="rows" if spread else "dense")

    def chain(self, tile: Tile, *names: str) -> Tile:
        for name in names:
            tile = self.arithmetic(name, tile)
        return tile

    def compare(self, left: Tile, right: Tile | None = None) -> Tile:
        tiles = [self.whole(self.computable(tile)) for tile in filter(None, (left, right))]
        if left.element == "i64":
            return self.emit("compare", left, *tiles, element="i1", unit="scalar")
        return self.emit("compare", left, *tiles, element="i1")

    def order(self, left: Tile, right: Tile) -> Tile:
        """Integers have only `==`, so `a < b` is `max(a, b) != a`."""
        if left.element == "i64":
            return self.compare(left, right)
        if not left.buffer or self.origin.text[1:3] in ("le", "gt"):
            left, right = right, left
        larger = self.arithmetic("max", left, right)
        return self.compare(larger, None if left.constant else left)

    def select(self, condition: Tile, *choices: Tile) -> Tile:
        narrowest = min((tile.element for tile in choices), key=bits_of)
        element = "f16" if narrowest in ("i1", "i8") else narrowest
        choices = tuple(self.cast(self.whole(tile) if tile.buffer else tile, element) for tile in choices)
        scratch = BLOCK_BYTES * (1 + sum(tile.buffer is None for tile in choices))
        if element == "i64":
            scratch = math.prod(choices[0].shape) * 6
        chosen = self.emit("select", choices[0], self.whole(condition), *choices, scratch_bytes=scratch, in_place=False)
        return self.compare(chosen) if narrowest == "i1" else chosen

    def logic(self, *tiles: Tile) -> Tile:
        return self.emit("and", tiles[0], *(tile if _inline(tile) else self.whole(tile) for tile in tiles))

    def exclusive_or(self, left: Tile, right: Tile) -> Tile:
        if right.constant and left.element in ("i1", "i8"):
            return self.emit("not", left, self.whole(left))
        return self.logic(self.logic(left, right), self.logic(left, right))

    def ignoring_nan(self, left: Tile, right: Tile) -> Tile:
        """The hardware's maximum passes NaN on, so Triton's default is two tests and two selections around it."""
        left, right = self.computable(left), self.computable(right)
        left_nan, right_nan = self.compare(left), self.compare(right)
        return self.select(right_nan, left, self.select(left_nan, right, self.arithmetic("max", left, right)))

    def clamp(self, tile: Tile, low: Tile, high: Tile) -> Tile:
        if self.origin.attribute("propagateNan") == "all":
            return self.arithmetic("max", self.arithmetic("max", tile, high), low)
        return self.ignoring_nan(low, self.ignoring_nan(tile, high))

    def divide(self, left: Tile, right: Tile) -> Tile:
        if left.buffer is None:
            left = self.emit("fill", replace(left, depth=right.depth))
        return self.arithmetic("div", left, right)

    def divide_integers(self, left: Tile, right: Tile) -> Tile:
        if left.element == "i64":
            return self.arithmetic("div", left, right)
        return self.cast(self.divide(self.cast(left, "f32"), self.cast(right, "f32")), left.element)

    def remainder(self, left: Tile, right: Tile) -> Tile:
        if left.element.startswith("i"):
            rest = self.arithmetic("remainder", left, right, unit="scalar")
            return self.select(self.compare(right), rest, replace(rest, buffer=None))
        return self.arithmetic("add", left, self.arithmetic("mul", self.chain(self.divide(left, right), "cast"), right))

    def shift_right(self, tile: Tile, by: Tile) -> Tile:
        return self.arithmetic("shift", tile, by, unit="scalar" if by.buffer else "vector")

    def reciprocal_root(self, tile: Tile) -> Tile:
        root = self.chain(tile, "sqrt")
        return self.arithmetic("div", self.emit("fill", root, in_place=False), root)

    def polynomial(self, tile: Tile, degree: int) -> Tile:
        value = self.arithmetic("mul", tile)
        for _ in range(degree):
            value = self.arithmetic("mul", self.arithmetic("add", value), tile)
        return value

    def erf(self, tile: Tile) -> Tile:
        bounded = self.chain(self.cast(tile, "f32"), "max", "max")
        square = self.arithmetic("mul", bounded)
        above = self.arithmetic("mul", bounded, self.polynomial(square, 5))
        return self.arithmetic("div", above, self.polynomial(square, 4))

    def sine(self, tile: Tile) -> Tile:
        turns = self.arithmetic("mul", tile := self.cast(tile, "f32"))
        coarse, whole = self.chain(turns, "mul", "cast", "mul"), self.chain(turns, "cast")
        fine = self.arithmetic("add", whole, coarse)
        for part in (coarse, fine) * 4:
            tile = self.arithmetic("add", tile, self.arithmetic("mul", part))
        sign = self.arithmetic("add", self.chain(whole, "mul", "cast", "mul"), self.arithmetic("mul", whole))
        return self.arithmetic("mul", self.arithmetic("mul", self.polynomial(self.chain(tile, "mul"), 4), tile), sign)

    def ratio(self, tile: Tile) -> Tile:
        power = self.chain(tile, "max", "max", "mul", "exp")
        return self.arithmetic("div", self.arithmetic("add", power), self.arithmetic("add", power))

    def log2(self, tile: Tile) -> Tile:
        natural = self.chain(tile, "log")
        return self.arithmetic("div", natural, self.chain(self.emit("fill", natural, in_place=False), "log"))

    def power(self, base: Tile, exponent: Tile) -> Tile:
        size, odd = self.chain(base, "abs"), self.chain(self.whole(exponent), "abs", "div", "cast", "mul")
        value = self.chain(self.arithmetic("mul", self.chain(size, "log"), exponent), "exp")
        value = self.select(self.compare(base), self.arithmetic("mul", value, odd), value)
        return self.select(self.logic(self.compare(size), self.compare(exponent)), value)

    def high_product(self, left: Tile, right: Tile) -> Tile:
        scratch = math.prod(left.shape) * 4  # the low half
        return self.emit("mul", left, self.whole(left), self.whole(right), scratch_bytes=scratch, in_place=False)


def _inline(tile: Tile) -> bool:
    return tile.buffer is not None and tile.element != "i1"


def _row_blocks(tile: Tile) -> int:
    """A value that is spread along a row is first repeated to fill one block."""
    return tile.buffer.elements * BLOCK_BYTES if tile.buffer and tile.spreads_rows else 0


_CAST_THROUGH = {
    ("i8", "f32"): "f16",
    ("i8", "i32"): "f16",
    ("i8", "i1"): "f16",
    ("i1", "i8"): "f16",
    ("i1", "i32"): "f16",
    ("f32", "i8"): "i32",
    ("f16", "i8"): "i32",
    ("bf16", "f16"): "f32",
    ("f16", "bf16"): "f32",
}

Recipe = Callable[..., Tile]
RECIPES: dict[str, Recipe] = {
    **dict.fromkeys(("andi", "ori"), VectorCore.logic),
    **dict.fromkeys(("maxnumf", "minnumf"), VectorCore.ignoring_nan),
    **dict.fromkeys(("divf", "precise_divf"), VectorCore.divide),
    **dict.fromkeys(("divsi", "divui"), VectorCore.divide_integers),
    **dict.fromkeys(("remsi", "remui", "remf", "fmod"), VectorCore.remainder),
    **dict.fromkeys(("shrsi", "shrui"), VectorCore.shift_right),
    **dict.fromkeys(("sin", "cos", "tan", "atan", "asin", "acos"), VectorCore.sine),
    **dict.fromkeys(("tanh", "sinh", "cosh"), VectorCore.ratio),
    **dict.fromkeys(("log2", "log10"), VectorCore.log2),
    "xori": VectorCore.exclusive_or,
    "cmpf": VectorCore.compare,
    "select": VectorCore.select,
    "clampf": VectorCore.clamp,
    "rsqrt": VectorCore.reciprocal_root,
    "erf": VectorCore.erf,
    "pow": VectorCore.power,
    "mulhiui": VectorCore.high_product,
}

"""A kernel as the NPU runs it: instructions on buffers in the cores' own memories."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from kernelpro.hardware.ascend import CUBE_SIDE
from kernelpro.profilers.estimate.cost import round_up
from kernelpro.profilers.readers.ttir import TtirOp

Memory = Literal["ub", "l1", "l0c"]
Unit = Literal["vector", "scalar", "copy", "cube"]
Layout = Literal["dense", "rows", "slots"]  # nothing, each row, or each element starts a 32-byte block
BLOCK_BYTES = 32
REPEAT_BYTES = 256  # what one vector instruction covers


def bits_of(element: str) -> int:
    return int("".join(filter(str.isdigit, element.partition("E")[0])) or 64)


@dataclass(frozen=True, eq=False)
class Buffer:
    shape: tuple[int, ...]
    element: str
    line: int | None
    memory: Memory = "ub"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def bytes(self, layout: Layout = "dense") -> int:
        bits = bits_of(self.element)
        *outer, columns = [size for size in self.shape if size > 1] or [1]
        if self.memory != "ub":
            *batch, rows, columns = (1, *self.shape)
            width = CUBE_SIDE if self.memory == "l0c" else BLOCK_BYTES * 8 // bits
            return math.prod(batch) * round_up(rows, CUBE_SIDE) * round_up(columns, width) * bits // 8
        if layout == "slots":
            return self.elements * BLOCK_BYTES
        if layout == "rows":
            return math.prod(outer) * round_up(columns * bits, BLOCK_BYTES * 8) // 8
        return round_up(self.elements * bits, BLOCK_BYTES * 8) // 8


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    unit: Unit
    origin: TtirOp
    output: Buffer | None
    inputs: tuple[Buffer, ...] = ()
    scratch: Buffer | None = None
    in_place: bool = False  # the output may overwrite an input that nothing reads afterwards
    layout: Layout = "dense"  # what it demands of its largest buffers, and so of all that are computed with them

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.inputs, *filter(None, [self.output]))


@dataclass(eq=False)
class Body:
    """The kernel's body or a loop's."""

    items: list[Instruction | Body] = field(default_factory=list)
    carried: dict[Buffer, Buffer] = field(default_factory=dict)  # and the buffer that holds each one's next value
    anchor: TtirOp | None = None  # an op that runs as often as the block

    def instructions(self) -> Iterator[tuple[Instruction, Body]]:
        for item in self.items:
            if isinstance(item, Body):
                yield from item.instructions()
            else:
                yield item, self


@dataclass(frozen=True)
class NpuProgram:
    body: Body
    has_cube: bool
    shared_by_two: bool  # each of a cube core's two vector cores takes half of every tile

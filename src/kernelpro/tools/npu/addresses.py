"""How Triton-Ascend sees a kernel's addresses and masks, which makes an access one copy or a scalar loop."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from kernelpro.profilers.readers.ttir import TtirFunction, TtirOp, TtirValue


class Unknown(Enum):
    RUNTIME = "a constant step, known only at launch"
    IRREGULAR = "no constant step"


Stride = int | Unknown
Pattern = Literal["contiguous", "strided", "rows", "scalar"]

# The positions of the stored value and of the mask among each access's operands.
_OPERANDS: dict[str, tuple[int | None, int | None]] = {
    "tt.load": (None, 1),
    "tt.store": (1, 2),
    "tt.atomic_rmw": (1, 2),
    "tt.atomic_cas": (2, None),
    "tt.descriptor_load": (None, None),
    "tt.descriptor_store": (1, None),
    "tt.descriptor_reduce": (1, None),
}
VIEWS = ("tt.expand_dims", "tt.broadcast", "tt.splat", "tt.bitcast")


@dataclass(frozen=True)
class NpuAccess:
    op: TtirOp
    pattern: Pattern  # `rows` is one copy for each row, `scalar` one access for each element
    stride: Stride  # of the last axis that is longer than 1
    dense: bool  # its rows follow one another in memory and are not cut short, so they need no padding
    stored: TtirValue | None
    mask: TtirValue | None
    range_mask: bool  # the mask only shortens the copy

    @property
    def pointer(self) -> TtirValue:
        return self.op.operands[0]

    @property
    def atomic(self) -> bool:
        return self.op.name in ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")

    @property
    def regular(self) -> bool:
        return self.pattern in ("contiguous", "strided")

    @property
    def computed_mask(self) -> TtirValue | None:
        """The mask, if it has to exist as a tile."""
        folded = self.range_mask if self.regular else self.stored is not None  # an irregular store tests as it goes
        return None if folded else self.mask


class Addresses:
    def __init__(self, function: TtirFunction) -> None:
        self.strides: dict[TtirValue, tuple[Stride, ...]] = {}
        self.constants: dict[TtirValue, int] = {}
        self.offset_ranges: set[TtirValue] = set()  # an arange plus scalars
        self.range_masks: dict[TtirValue, frozenset[int]] = {}  # and the axes that each one cuts, counted from the last
        self.accesses: dict[TtirOp, NpuAccess] = {}
        for op in function.walk():
            if op.name == "scf.for":
                for carried, result, first in zip(
                    op.regions[0].arguments[1:], op.results, op.operands[3:], strict=True
                ):
                    self.strides[carried] = self.strides[result] = self._carried(op, carried, first)
            elif len(op.results) == 1 and op.name not in _OPERANDS:
                self._follow(op, op.results[0])
            if op.name in _OPERANDS:
                self.accesses[op] = self._access(op)

    def of(self, value: TtirValue) -> tuple[Stride, ...]:
        return self.strides.get(value) or tuple(Unknown.IRREGULAR if size > 1 else 0 for size in value.type.shape)

    def uniform(self, value: TtirValue) -> bool:
        return all(stride == 0 for stride in self.of(value))

    def _carried(self, loop: TtirOp, carried: TtirValue, first: TtirValue) -> tuple[Stride, ...]:
        """A loop keeps a tile of offsets regular only if it starts so; otherwise it carries every offset."""
        body = loop.regions[0]
        following = body.ops[-1].operands[body.arguments.index(carried) - 1]
        advanced = any(op.results == (following,) and op.name in ("tt.addptr", "arith.addi") for op in body.ops)
        keeps = advanced and Unknown.IRREGULAR not in self.of(first) and not self.uniform(first)
        if keeps and first in self.offset_ranges:
            self.offset_ranges.add(carried)
        return self.of(first) if keeps else ()

    def _follow(self, op: TtirOp, value: TtirValue) -> None:
        if literal := op.name == "arith.constant" and re.match(r"(?:dense<)?(-?\d+)>? :", op.text):
            self.constants[value] = int(literal[1])
        if op.name in (*VIEWS, "arith.extsi") and op.operands[0] in self.constants:
            self.constants[value] = self.constants[op.operands[0]]
        self.strides[value] = self._strides(op, value)
        ranges = [operand for operand in op.operands if operand in self.offset_ranges]
        others_uniform = all(self.uniform(operand) for operand in op.operands if operand not in ranges)
        shifts = op.name in (*VIEWS, "arith.addi", "arith.extsi") and len(ranges) == 1 and others_uniform
        if op.name == "tt.make_range" or shifts:
            self.offset_ranges.add(value)
        if value.type.element == "i1" and (cut := self._cut_axes(op, value)) is not None:
            self.range_masks[value] = cut

    def _strides(self, op: TtirOp, value: TtirValue) -> tuple[Stride, ...]:
        shape, given = value.type.shape, [self.of(operand) for operand in op.operands]
        match op.name:
            case "tt.make_range":
                return (int(shape[0] > 1),)
            case "tt.splat" | "arith.constant":
                return (0,) * len(shape)
            case "tt.expand_dims":
                axis = int(op.attribute("axis") or 0)
                return (*given[0][:axis], 0, *given[0][axis:])
            case "tt.broadcast" | "tt.bitcast" | "arith.extsi":
                return given[0]
            case "arith.addi" | "tt.addptr":
                return tuple(map(_add, *given))
            case "arith.subi" if self.uniform(op.operands[1]):
                return given[0]
            case "arith.muli" if any(map(self.uniform, op.operands)):
                factor, scaled = sorted(op.operands, key=self.uniform, reverse=True)
                return tuple(_scale(stride, self.constants.get(factor)) for stride in self.of(scaled))
        if not op.name.startswith(("arith.", "math.")):
            return ()
        varies = [any(strides[axis] != 0 for strides in given if strides) for axis in range(len(shape))]
        return tuple(Unknown.IRREGULAR if axis_varies else 0 for axis_varies in varies)

    def _cut_axes(self, op: TtirOp, value: TtirValue) -> frozenset[int] | None:
        if self.uniform(value):
            return frozenset()
        if op.name == "arith.cmpi":
            folds = op.text.startswith(("slt", "sle", "sge", "eq"))
            if not (folds and op.operands[0] in self.offset_ranges and self.uniform(op.operands[1])):
                return None
        elif op.name not in (*VIEWS, "arith.andi") or not all(mask in self.range_masks for mask in op.operands):
            return None
        return frozenset(axis for axis, stride in enumerate(reversed(self.of(value))) if stride != 0)

    def _access(self, op: TtirOp) -> NpuAccess:
        stored, mask = (None if at is None or at >= len(op.operands) else op.operands[at] for at in _OPERANDS[op.name])
        tile = op.operands[0].type
        ranged = mask is None or mask in self.range_masks or not mask.type.shape
        long_axes = [
            (size, stride) for size, stride in zip(tile.shape, self.of(op.operands[0]), strict=True) if size > 1
        ]
        if tile.descriptor or not long_axes:
            return NpuAccess(op, "contiguous", 1, False, stored, mask, ranged)
        columns, last = long_axes[-1]
        pattern: Pattern = "contiguous" if last in (0, 1) else "strided"
        if any(stride is Unknown.IRREGULAR for _, stride in long_axes):
            whole_blocks = last is not Unknown.IRREGULAR and columns * tile.element_bytes % 32 == 0
            pattern = "rows" if whole_blocks and (ranged or stored is None) else "scalar"
        cut = mask is not None and 0 in self.range_masks.get(mask, ())
        dense = len(long_axes) == 1 or (last == 1 and long_axes[-2][1] == columns and not cut)
        return NpuAccess(op, pattern, last, dense, stored, mask, ranged)


def _add(left: Stride, right: Stride) -> Stride:
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    return Unknown.IRREGULAR if Unknown.IRREGULAR in (left, right) else Unknown.RUNTIME


def _scale(stride: Stride, factor: int | None) -> Stride:
    if stride == 0 or stride is Unknown.IRREGULAR:
        return stride
    return stride * factor if isinstance(stride, int) and factor is not None else Unknown.RUNTIME

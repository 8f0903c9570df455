"""Triton IR to a `NpuProgram`, as the vendor's compiler would lower it."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from kernelpro.profilers.readers.ttir import TtirFunction, TtirOp, TtirValue
from kernelpro.tools.npu.addresses import Addresses, NpuAccess, Unknown
from kernelpro.tools.npu.npu_program import (
    BLOCK_BYTES,
    REPEAT_BYTES,
    Body,
    Buffer,
    Instruction,
    Layout,
    Memory,
    NpuProgram,
    Unit,
    bits_of,
)
from kernelpro.tools.npu.placement import Placement
from kernelpro.tools.npu.vector import RECIPES, Tile, VectorCore

_CASTS = ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi", "fptoui", "fp_to_fp")


def lower(function: TtirFunction, addresses: Addresses) -> NpuProgram:
    placement = Placement(function, addresses)
    lowering = _NpuLowering(addresses, placement)
    lowering.region(function.body)
    accesses = addresses.accesses.values()
    read = {placement.base(access.pointer) for access in accesses if access.stored is None}
    updates_in_place = any(placement.base(access.pointer) in read for access in accesses if access.stored)
    needs_whole_tile = any(op.name == "tt.reduce" and not op.results[0].type.shape for op in function.walk())
    divisible = all(map(_divisible, accesses)) and not updates_in_place and not needs_whole_tile
    return NpuProgram(lowering.core.blocks[0], placement.has_cube, placement.has_cube and divisible)


def _divisible(access: NpuAccess) -> bool:
    """Whether two vector cores can each do half of it. One access that they cannot leaves the second core idle."""
    return access.regular if access.op.name == "tt.store" else access.pattern == "contiguous" and not access.atomic


def function_name(op: TtirOp) -> str:
    """`tanh` for libdevice's `__nv_tanhf`, `exp` for `math.exp`."""
    if op.name != "tt.extern_elementwise":
        return op.name.partition(".")[2]
    return re.sub(r"^__nv_(fast_)?|(?<!er)f$|(?<=erf)f$", "", op.attribute("symbol") or "")


def combiner(op: TtirOp) -> str:
    """The one op with which a reduction or a scan combines its values, or `custom`."""
    ops = op.regions[0].ops[:-1]
    if len(op.operands) == 2 and op.operands[1].type.element == "i32" and any(o.name == "arith.select" for o in ops):
        return "argmax"
    return function_name(ops[0]) if len(ops) == 1 else "custom"


class _NpuLowering:
    def __init__(self, addresses: Addresses, placement: Placement) -> None:
        self.addresses, self.placement = addresses, placement
        self.core = VectorCore(Body())
        self.tiles: dict[TtirValue, Tile] = {}
        self.on_cube: dict[TtirValue, Buffer] = {}
        self.carried: set[Buffer] = set()

    def tile(self, value: TtirValue) -> Tile:
        return self.tiles.get(value) or Tile(value.type.shape, _element(value))

    def exact(self, value: TtirValue) -> Tile:
        """In a whole buffer of its declared type, from which bf16 and int8 results may have strayed."""
        return self.core.whole(self.core.cast(self.tile(value), _element(value)))

    def add(
        self, name: str, unit: Unit, output: Buffer | None, *inputs: Buffer | None, layout: Layout = "dense"
    ) -> None:
        instruction = Instruction(name, unit, self.core.origin, output, tuple(filter(None, inputs)), layout=layout)
        self.core.blocks[-1].items.append(instruction)

    def region(self, ops: tuple[TtirOp, ...]) -> None:
        for op in ops:
            self.core.origin = op
            if op.name in ("scf.for", "scf.while"):
                self.loop(op)
            elif op.name == "scf.if":
                self.branch(op)
            elif op.name == "tt.dot":
                self.dot(op)
            elif op.name == "tt.reduce":
                self.reduce(op)
            elif access := self.addresses.accesses.get(op):
                (self.load if access.stored is None else self.store)(access)
            elif any(result in self.placement.in_vector for result in op.results):
                self.tiles.update({result: self.compute(op, result) for result in op.results})
            else:
                depth = max((self.tile(operand).depth for operand in op.operands), default=0)
                self.tiles.update(
                    {result: Tile(result.type.shape, _element(result), None, depth) for result in op.results}
                )
            for result in op.results:
                if self.placement.is_computed_operand(result):  # it reaches the cube core through global memory
                    self.add("store", "copy", None, self.exact(result).buffer)

    def compute(self, op: TtirOp, result: TtirValue) -> Tile:
        core, name, given = self.core, function_name(op), [self.tile(operand) for operand in op.operands]
        like = Tile(result.type.shape, _element(result), depth=max((tile.depth for tile in given), default=0))
        match name:
            case "constant":
                return replace(like, constant=op)
            case "make_range":
                return core.emit("arange", like)
            case "splat":
                return like
            case "expand_dims" | "reshape":
                return replace(core.whole(given[0]) if given[0].buffer else given[0], shape=like.shape)
            case "broadcast":
                along_rows = given[0].shape[-1] < like.shape[-1]
                return replace(given[0], shape=like.shape, spreads_rows=along_rows or given[0].spreads_rows)
            case "bitcast":
                return replace(core.cast(given[0], _element(op.operands[0])), element=like.element)
            case _ if not any(tile.buffer for tile in given):
                return like
            case _ if name in _CASTS:
                return core.cast(given[0], like.element)
            case "divf" if self.is_folded_reciprocal(op):
                return core.arithmetic("div", given[1])
            case "addptr":
                return core.arithmetic("add", *(core.cast(tile, "i64") for tile in given))
            case "cmpi":
                return core.compare(*given) if op.text.startswith(("eq", "ne")) else core.order(*given)
            case "trans" | "split" | "cat":
                layout: Layout = "rows" if name == "trans" else "dense"
                return core.emit(name, like, *map(self.exact, op.operands), in_place=False, layout=layout)
            case "join" | "gather" | "histogram":
                scratch = math.prod(like.shape) * (20 if name == "join" else 4)
                return core.emit(name, like, *map(self.exact, op.operands), scratch_bytes=scratch, in_place=False)
            case "scan":
                on_last_axis = op.attribute("axis") == str(len(like.shape) - 1)
                unit: Unit = "scalar" if on_last_axis or combiner(op) == "custom" else "vector"
                given = [core.whole(core.computable(tile)) for tile in given]
                return core.emit("scan", given[op.results.index(result)], *given, unit=unit, in_place=False)
        return RECIPES[name](core, *given) if name in RECIPES else core.arithmetic(name, *given)

    def is_folded_reciprocal(self, op: TtirOp) -> bool:
        """`a * (1 / b)` becomes `a / b`, which needs no tile of ones."""
        numerator = self.tile(op.operands[0]).constant
        multiplied = all(user.name == "arith.mulf" for user in self.placement.users[op.results[0]])
        return multiplied and numerator is not None and numerator.text.startswith("dense<1.000000e+00>")

    def load(self, access: NpuAccess) -> None:
        core, result = self.core, access.op.results[0]
        like = Tile(result.type.shape, _element(result), depth=core.depth)
        if result not in self.placement.in_vector:
            self.tiles[result] = like
            return
        offsets = [self.exact(value) for value in self.placement.picked[access.op]]
        if access.pattern == "strided" and isinstance(access.stride, int):
            whole_rows = access.stride == 2 and (access.mask is None or not access.range_mask)
            slots = 2 if whole_rows else 256 // bits_of(like.element)
            spaced = core.emit("load", replace(like, shape=(math.prod(like.shape) * slots,)), unit="copy")
            tile = core.emit("deinterleave", like, spaced, in_place=False)
        else:
            unit: Unit = "scalar" if access.pattern == "scalar" else "copy"
            layout = "rows" if self.placement.has_cube and _layout(access) == "slots" else _layout(access)
            tile = core.emit("load", like, *offsets, unit=unit, in_place=False, layout=layout)
        if access.computed_mask:
            tile = core.select(self.tile(access.computed_mask), tile, like)
        self.tiles[result] = tile

    def store(self, access: NpuAccess) -> None:
        core, value = self.core, access.stored
        assert value is not None
        if value in self.placement.in_vector:
            if access.computed_mask:
                tile = core.cast(self.tile(value), _element(value))
                old = core.emit("load", tile, unit="copy", layout=_layout(access), stays=True)
                tile = core.select(self.tile(access.computed_mask), tile, old)
            else:
                tile = self.exact(value)
            offsets = [self.exact(value).buffer for value in self.placement.picked[access.op]]
            unit: Unit = "scalar" if access.pattern == "scalar" else "copy"
            self.add("store", unit, None, tile.buffer, *offsets, layout=_layout(access))
        elif value.type.shape:
            matmul = value if value in self.on_cube else self.placement.origin[value].operands[0]  # or its narrowing
            self.add("store", "copy", None, self.on_cube[matmul])
        for result in access.op.results:
            like = Tile(result.type.shape, _element(result), depth=core.depth)
            self.tiles[result] = core.emit("load", like, unit="copy") if result in self.placement.in_vector else like

    def reduce(self, op: TtirOp) -> None:
        core, kind, axis = self.core, combiner(op), int(op.attribute("axis") or 0)
        tile = core.whole(core.computable(self.tile(op.operands[0])))
        if tile.element == "f16" and kind == "addf":
            tile = core.cast(tile, "f32")
        on_last_axis = math.prod(tile.shape[axis + 1 :]) == 1
        inputs, scratch = [tile], _reduction_scratch(tile, axis, kind)
        if kind == "argmax":
            tile = tile if on_last_axis else core.emit("trans", tile, tile, in_place=False)
            inputs = [core.select(core.compare(tile), replace(tile, buffer=None))]
        unit: Unit = "scalar" if tile.element == "i64" or (kind == "argmax" and tile.element == "i32") else "vector"
        for result in op.results:
            like = Tile(result.type.shape, tile.element, depth=tile.depth)
            made = core.emit("reduce", like, *inputs, unit=unit, scratch_bytes=scratch, in_place=False, layout="rows")
            self.tiles[result] = made if result.type.shape else like

    def dot(self, op: TtirOp) -> None:
        left, right, addend = op.operands[:3]
        operands = [self.in_l1(left), self.in_l1(right)]
        result = op.results[0]
        accumulator = self.on_cube.get(addend) or self.cube_buffer(result, "l0c")
        self.add("dot", "cube", accumulator, *operands, self.on_cube.get(addend))
        self.on_cube[result] = accumulator
        self.hand_over(result)
        if result in self.placement.in_vector and not self.placement.is_accumulator(result):
            self.tiles[result] = self.core.arithmetic("add", self.tiles[result], self.tile(addend))
            del self.on_cube[result]

    def in_l1(self, value: TtirValue) -> Buffer:
        if value not in self.on_cube or self.on_cube[value].memory != "l1":
            buffer, depth = self.cube_buffer(value, "l1"), min(self.tile(value).depth, self.core.depth)
            self.core.blocks[depth].items.append(Instruction("load", "copy", self.core.origin, buffer))
            self.on_cube[value] = buffer
        return self.on_cube[value]

    def hand_over(self, value: TtirValue) -> None:
        """A matmul reaches the vector cores through global memory."""
        self.tiles[value] = Tile(value.type.shape, _element(value), depth=self.core.depth)
        if value in self.placement.in_vector:
            self.add("store", "copy", None, self.on_cube[value])
            self.tiles[value] = self.core.emit("load", self.tiles[value], unit="copy")

    def cube_buffer(self, value: TtirValue, memory: Memory) -> Buffer:
        return Buffer(value.type.shape, _element(value), self.core.origin.line, memory)

    def loop(self, op: TtirOp) -> None:
        core, first_region, body = self.core, op.regions[0], op.regions[-1]
        skipped = 1 if op.name == "scf.for" else 0
        arguments, firsts = first_region.arguments[skipped:], op.operands[3 * skipped :]
        for value in first_region.arguments:
            self.tiles[value] = Tile(value.type.shape, _element(value), depth=core.depth + 1)
        for value, first in zip(arguments, firsts, strict=False):
            self.carry(value, first)
        block = Body(anchor=body.ops[0] if body.ops else None)
        core.blocks.append(block)
        self.region(first_region.ops)
        finals = list(arguments)
        if body is not first_region:
            finals = list(first_region.ops[-1].operands[1:])
            self.pass_on(finals, body.arguments)
            self.region(body.ops)
        for value, following in zip(arguments, body.ops[-1].operands if arguments else (), strict=False):
            if (buffer := self.tiles[value].buffer) and value not in self.on_cube:
                block.carried[buffer] = self.exact(following).buffer or buffer
        core.blocks.pop()
        core.blocks[-1].items.append(block)
        core.origin = op
        self.pass_on(finals, op.results)

    def carry(self, value: TtirValue, first: TtirValue) -> None:
        if self.placement.is_accumulator(value):
            self.on_cube[value] = self.on_cube.get(first) or self.cube_buffer(value, "l0c")
            self.add("clear", "cube", self.on_cube[value], self.on_cube.get(first))
        elif value in self.placement.in_vector:
            start = self.tile(first) if self.placement.is_constant(first) else self.exact(first)
            own = start.whole and len(self.placement.users[first]) == 1 and start.depth == self.core.depth
            if not own and start.buffer not in self.carried:
                start = self.core.emit("copy", start, start, stays=True)
            self.tiles[value] = replace(start, depth=self.core.depth + 1)
            self.carried.update(filter(None, [start.buffer]))

    def pass_on(self, given: list[TtirValue], taken: tuple[TtirValue, ...]) -> None:
        for source, value in zip(given, taken, strict=False):
            self.tiles[value] = replace(self.tile(source), depth=self.core.depth)
            if source in self.on_cube:
                self.on_cube[value] = self.on_cube[source]
                self.hand_over(value)

    def branch(self, op: TtirOp) -> None:
        for region in op.regions:
            self.region(region.ops)
        for at, result in enumerate(op.results):
            given = [region.ops[-1].operands[at] for region in op.regions]
            self.pass_on([next((value for value in given if value in self.on_cube), given[0])], (result,))
            if result in self.placement.in_vector and result not in self.on_cube:
                tiles = [self.exact(value) for value in given]
                self.tiles[result] = self.core.emit("copy", tiles[0], *tiles, stays=True)


def _element(value: TtirValue) -> str:
    return "i64" if value.type.pointer else value.type.element


def _layout(access: NpuAccess) -> Layout:
    if access.pattern != "scalar" and (access.stride is Unknown.RUNTIME or access.stride not in (0, 1)):
        return "slots"
    return "dense" if access.dense else "rows"


def _reduction_scratch(tile: Tile, axis: int, kind: str) -> int:
    size, length = bits_of(tile.element) // 8, tile.shape[axis]
    whole, rows = Buffer(tile.shape, tile.element, None).bytes("rows"), math.prod(tile.shape) // length
    if kind == "argmax":
        return BLOCK_BYTES
    if math.prod(tile.shape[axis + 1 :]) > 1:
        return whole
    if tile.element.startswith("i") or kind == "mulf":
        return rows * (REPEAT_BYTES + BLOCK_BYTES) if length * size > REPEAT_BYTES else 2 * whole
    if rows == 1 and kind != "addf":
        return REPEAT_BYTES
    return 0 if BLOCK_BYTES <= length * size <= REPEAT_BYTES else whole // 2

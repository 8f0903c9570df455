"""Evaluate a launch's integer and pointer arithmetic at sample points, without running it.

A point is one program at one iteration of each loop. Every array has the points along its first axis, then the tile's
axes, which keep length 1 where the value does not vary.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from kernelpro.intercept.triton_launches import Launch, tensor_of
from kernelpro.profilers.readers.ttir import Region, TtirFunction, TtirOp, TtirValue

Integers = NDArray[numpy.int64]
ARGUMENT_SHIFT = 48  # a pointer holds its argument's position above this bit, and a byte offset below it
GUESSED_TRIPS = 16  # of a loop whose end is read from memory


def _divide(left: Integers, right: Integers) -> Integers:
    return left // numpy.where(right == 0, 1, right)


def _remainder(left: Integers, right: Integers) -> Integers:
    return numpy.fmod(left, numpy.where(right == 0, 1, right))


BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "addi": numpy.add,
    "subi": numpy.subtract,
    "muli": numpy.multiply,
    "andi": numpy.bitwise_and,
    "ori": numpy.bitwise_or,
    "xori": numpy.bitwise_xor,
    "shli": numpy.left_shift,
    **dict.fromkeys(("shrsi", "shrui"), numpy.right_shift),
    **dict.fromkeys(("divsi", "divui"), _divide),
    **dict.fromkeys(("remsi", "remui"), _remainder),
    **dict.fromkeys(("minsi", "minui"), numpy.minimum),
    **dict.fromkeys(("maxsi", "maxui"), numpy.maximum),
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": numpy.equal,
    "ne": numpy.not_equal,
    "lt": numpy.less,
    "le": numpy.less_equal,
    "gt": numpy.greater,
    "ge": numpy.greater_equal,
}
_UNCHANGED = ("extsi", "extui", "trunci", "index_cast", "broadcast", "bitcast", "ptr_to_int", "int_to_ptr")


@dataclass(frozen=True)
class Place:
    """An operation, inside these loops and branches, outermost first."""

    op: TtirOp
    inside: tuple[tuple[TtirOp, Region], ...]

    @property
    def loops(self) -> tuple[TtirOp, ...]:
        return tuple(op for op, _ in self.inside if op.name != "scf.if")


def places(ops: tuple[TtirOp, ...], inside: tuple[tuple[TtirOp, Region], ...] = ()) -> Iterator[Place]:
    for op in ops:
        yield Place(op, inside)
        if op.name.startswith("scf."):
            for region in op.regions:
                yield from places(region.ops, (*inside, (op, region)))


@lru_cache(maxsize=64)
def _origins(function: TtirFunction) -> dict[TtirValue, Place]:
    """Shared, since a recurrence launches one function thousands of times."""
    origins: dict[TtirValue, Place] = {}
    for place in places(function.body):
        carried = place.op.regions[0].arguments if place.op.name == "scf.for" else ()
        origins.update(dict.fromkeys((*place.op.results, *carried), place))
    return origins


class Points:
    """`programs` are positions in launch order. `progress[depth]` is how far through loops of that depth each point is.

    Values read from memory are random, and listed in `guessed`; a comparison with one holds. With `loaded`, every
    integer that is read from memory has that value.
    """

    def __init__(
        self,
        launch: Launch,
        function: TtirFunction,
        programs: Integers,
        progress: NDArray[numpy.float64],
        first_lane: bool = False,
        wrap: bool = False,
        loaded: int | None = None,
    ) -> None:
        self.launch, self.function, self.programs, self.progress = launch, function, programs, progress
        self.first_lane = first_lane  # evaluate one element of each tile
        self.wrap = wrap  # let integers under 64 bits overflow, as they do on the GPU
        self.loaded = loaded
        self.guessed: set[TtirValue] = set()
        self.origin = _origins(function)
        self.known: dict[TtirValue, Integers] = {}
        self.random = numpy.random.default_rng(0)
        for position, (argument, passed) in enumerate(zip(function.arguments, launch.values, strict=False)):
            if argument.type.pointer or argument.type.descriptor:
                self.known[argument] = numpy.array([(position + 1) << ARGUMENT_SHIFT])
            elif isinstance(passed, int | numpy.integer) and abs(int(passed)) < 2**63:
                self.known[argument] = numpy.array([passed], dtype=numpy.int64)

    def __getitem__(self, value: TtirValue) -> Integers:
        pending = [value]  # unrolled kernels make chains deeper than Python's stack
        while pending:
            place = None if pending[-1] in self.known else self.origin.get(pending[-1])
            inputs = place.op.operands if place and is_arithmetic(place.op) else ()
            if missing := [operand for operand in inputs if operand not in self.known]:
                pending += missing
            elif (current := pending.pop()) not in self.known:
                self.known[current] = self._evaluate(current)
        return self.known[value]

    def tensor(self, address: Integers) -> torch.Tensor | None:
        """The argument that an address points into."""
        position = ((int(address.flat[0]) + (1 << ARGUMENT_SHIFT - 1)) >> ARGUMENT_SHIFT) - 1
        return tensor_of(self.launch.values[position]) if 0 <= position < len(self.launch.values) else None

    def sources(self, value: TtirValue, pointers_only: bool = False) -> set[TtirValue]:
        """All that `value` is computed from, back to arguments and loads."""
        found, pending = set(), [value]
        while pending:
            current = pending.pop()
            if current in found or (pointers_only and not (current.type.pointer or current.type.descriptor)):
                continue
            found.add(current)
            if (place := self.origin.get(current)) is None:
                continue
            op = place.op
            if op.name == "scf.if":
                pending += [op.operands[0], *(x.ops[-1].operands[op.results.index(current)] for x in op.regions)]
            elif op.name == "scf.for":
                pending += [*op.operands[:3], *first_and_following(op, current)]
            elif is_arithmetic(op) or op.name == "scf.while":
                pending += op.operands
        return found

    def is_exact(self, value: TtirValue) -> bool:
        """Whether it depends on no data, and on no carried value but those that move by a constant step."""
        for source in self.sources(value):
            if (place := self.origin.get(source)) is None:
                if source not in self.function.arguments or source not in self.known:
                    return False
            elif place.op.name == "scf.for":
                if not self._has_constant_step(place.op, source):
                    return False
            elif place.op.name != "scf.if" and not is_arithmetic(place.op):
                return False
        return True

    def _has_constant_step(self, loop: TtirOp, value: TtirValue) -> bool:
        counter, *carried = loop.regions[0].arguments
        if value is counter:
            return True
        own = carried[loop.results.index(value)] if value in loop.results else value
        place = self.origin.get(first_and_following(loop, value)[1])
        if not place or place.op.name not in ("arith.addi", "tt.addptr") or place.op.operands[0] is not own:
            return False
        return self.sources(place.op.operands[1]).isdisjoint(loop.regions[0].arguments)

    def trips(self, loop: TtirOp) -> Integers:
        if loop.name != "scf.for":
            return numpy.array([GUESSED_TRIPS])
        start, stop, step = (self[operand] for operand in loop.operands[:3])
        if self.guessed.intersection(loop.operands[:3]):
            return numpy.array([GUESSED_TRIPS if self.loaded is None else 1])
        return numpy.maximum(0, -_divide(start - stop, step))

    def executions(self, place: Place) -> NDArray[numpy.float64]:
        """How often each point's program would run the operation, if all its iterations were like this one."""
        count = numpy.ones(len(self.programs))
        for op, region in place.inside:
            if op.name == "scf.if":
                count = count * ((self[op.operands[0]] != 0) == (region is op.regions[0]))
            else:
                count = count * self.trips(op)
        return count

    def _evaluate(self, value: TtirValue) -> Integers:
        place = self.origin.get(value)
        if place is None or value.type.is_float:
            return self._guess(value)
        op = place.op
        if op.name == "scf.for":
            return self._carried(value, place)
        if op.name == "scf.if":
            condition, position = self[op.operands[0]], op.results.index(value)
            branches = [region.ops[-1].operands[position] for region in op.regions]
            result = numpy.where(with_rank(condition, value), self[branches[0]], self[branches[1]])
            self.guessed.update([value] if self.guessed.intersection(branches) else [])
            return result
        if not is_arithmetic(op):
            return self._guess(value)
        if self.guessed.intersection(op.operands):
            self.guessed.add(value)
            if op.name == "arith.cmpi" and self.loaded is None:
                return with_rank(numpy.ones(1, numpy.int64), value)
        result = self._arithmetic(op, value, [self.known[operand] for operand in op.operands])
        if self.wrap and value.type.element in ("i8", "i16", "i32") and not value.type.pointer:
            result = result.astype(f"i{value.type.element_bytes}").astype(numpy.int64)
        if op.name == "arith.extui" and self.wrap and op.operands[0].type.element in ("i8", "i16"):
            result = result % (1 << 8 * op.operands[0].type.element_bytes)
        return result

    def _arithmetic(self, op: TtirOp, value: TtirValue, inputs: list[Integers]) -> Integers:
        kind = op.name.partition(".")[2]
        if kind in BINARY:
            return BINARY[kind](*inputs)
        match kind:
            case "constant":
                literal = re.match(r"(?:dense<)?(-?\d+|true|false)", op.text)
                number = int(literal[1].replace("true", "1").replace("false", "0")) if literal else 0
                return with_rank(numpy.array([number]), value)
            case "get_program_id" | "get_num_programs":
                axis, grid = "xyz".index(op.text[0]), self.launch.grid
                ids = self.programs // (1, grid[0], grid[0] * grid[1])[axis] % grid[axis]
                return ids if kind == "get_program_id" else numpy.array([grid[axis]])
            case "make_range":
                start = int(op.attribute("start") or 0)
                return numpy.arange(start, start + self._shape(value)[0])[None]
            case "splat":
                return with_rank(inputs[0], value)
            case "expand_dims":
                return numpy.expand_dims(inputs[0], int(op.attribute("axis") or 0) + 1)
            case "addptr":
                return inputs[0] + inputs[1] * value.type.element_bytes
            case "cmpi":
                return _COMPARISONS[op.text.partition(",")[0][-2:]](*inputs).astype(numpy.int64)
            case "select":
                return numpy.where(with_rank(inputs[0], value), inputs[1], inputs[2])
            case "trans":
                order = re.findall(r"\d+", op.text.partition("i32:")[2].partition(">")[0])
                return inputs[0].transpose(0, *(int(axis) + 1 for axis in order))
            case "reshape":
                whole = numpy.broadcast_to(inputs[0], (len(inputs[0]), *self._shape(op.operands[0])))
                return whole.reshape(len(whole), *self._shape(value))
        return inputs[0]

    def _carried(self, value: TtirValue, place: Place) -> Integers:
        """A loop's counter, or a value that it carries, which is taken to move by the same step each time."""
        loop = place.op
        counter, *carried = loop.regions[0].arguments
        trips = self.trips(loop)
        depth = len(place.loops) % len(self.progress)
        iteration = trips if value in loop.results else (self.progress[depth] * trips).astype(numpy.int64)
        if value is counter:
            self.guessed.update([value] if self.guessed.intersection(loop.operands[:3]) else [])
            return self[loop.operands[0]] + iteration * self[loop.operands[2]]
        position = loop.results.index(value) if value in loop.results else carried.index(value)
        first, following = first_and_following(loop, value)
        at_start = {counter: self[loop.operands[0]]}
        at_start |= {v: self[given] for v, given in zip(carried, loop.operands[3:], strict=True) if not v.type.is_float}
        outer, self.known = self.known, {v: self.known[v] for v in self.function.arguments if v in self.known}
        self.known |= {v: array for v, array in outer.items() if v in self.guessed and v in loop.operands} | at_start
        step = self[following] - at_start[carried[position]]
        self.known = outer
        self.guessed.update([value] if self.guessed.intersection((first, following)) else [])
        return at_start[carried[position]] + with_rank(iteration, value) * step

    def _guess(self, value: TtirValue) -> Integers:
        self.guessed.add(value)
        if value.type.element == "i1" or value.type.is_float:
            return with_rank(numpy.ones(1, numpy.int64), value)
        if self.loaded is not None:
            return with_rank(numpy.array([min(self.loaded, 2 ** (8 * value.type.element_bytes - 1) - 1)]), value)
        return self.random.integers(1 << 14, size=(len(self.programs), *self._shape(value)))

    def _shape(self, value: TtirValue) -> tuple[int, ...]:
        return (1,) * len(value.type.shape) if self.first_lane else value.type.shape


_SHAPING = ("splat", "expand_dims", "trans", "reshape", "make_range", "get_program_id", "get_num_programs")
_ARITHMETIC = {*BINARY, *_UNCHANGED, *_SHAPING, "constant", "addptr", "cmpi", "select", "make_tensor_descriptor"}


def is_arithmetic(op: TtirOp) -> bool:
    return op.name.partition(".")[2] in _ARITHMETIC and not op.results[0].type.is_float


def first_and_following(loop: TtirOp, value: TtirValue) -> tuple[TtirValue, ...]:
    """What a carried value or a result of the loop starts as, and what an iteration makes of it."""
    counter, *carried = loop.regions[0].arguments
    if value is counter:
        return ()
    position = loop.results.index(value) if value in loop.results else carried.index(value)
    return loop.operands[3 + position], loop.regions[0].ops[-1].operands[position]


def with_rank(array: NDArray[Any], value: TtirValue) -> NDArray[Any]:
    rank = 0 if value.type.descriptor else len(value.type.shape)
    return array.reshape(*array.shape, *(1,) * (rank + 1 - array.ndim))

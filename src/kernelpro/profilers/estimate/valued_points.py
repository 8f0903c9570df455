"""Sample points that know the integers in memory, and so follow the loops, branches and gathers that use them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from kernelpro.intercept.triton_launches import Launch, tensor_of
from kernelpro.profilers.estimate.sample_points import (
    ARGUMENT_SHIFT,
    BINARY,
    GUESSED_TRIPS,
    Integers,
    Place,
    Points,
    first_and_following,
    is_arithmetic,
    places,
    with_rank,
)
from kernelpro.profilers.estimate.values import on_real_tensors
from kernelpro.profilers.readers.ttir import Region, TtirFunction, TtirOp, TtirValue

GUESSED_LENGTH = 1024  # of a range whose end is not known, so that a smaller step does not shorten the loop
MOST_ITERATIONS = 4096  # of all the loops that are stepped through
_ACROSS_LANES = ("tt.reduce", "tt.scan", "tt.gather", "tt.join", "tt.split")
_LOOPS = ("scf.for", "scf.while")

State = dict[TtirValue, Integers]


class _TooLong(Exception):
    pass


@dataclass(frozen=True)
class Dependence:
    """What each value of a function is computed from, through loads and loops too."""

    inputs: dict[TtirValue, tuple[TtirValue, ...]]
    loops: dict[TtirValue, Place]  # of each value that a `while` carries
    unknowable: frozenset[TtirValue]  # those that come from a float or from an atomic
    loaded: frozenset[TtirValue]  # the others that come from memory
    whole: frozenset[TtirValue]  # all lanes of which are needed for the first lane of another

    def sources(self, *values: TtirValue) -> set[TtirValue]:
        return _reached(self.inputs, values)


@lru_cache(maxsize=64)
def dependence(function: TtirFunction) -> Dependence:
    inputs: dict[TtirValue, tuple[TtirValue, ...]] = {}
    loops: dict[TtirValue, Place] = {}
    opaque, mixed, loads = list[TtirValue](), list[TtirValue](), list[TtirValue]()
    for place in places(function.body):
        op = place.op
        if op.name == "scf.for":
            for value in (*op.results, *op.regions[0].arguments):
                inputs[value] = (*op.operands[:3], *first_and_following(op, value))
        elif op.name == "scf.while":
            before, after = op.regions
            test, *passed = before.ops[-1].operands
            for at, value in enumerate(before.arguments):
                inputs[value] = (test, op.operands[at], after.ops[-1].operands[at])
            for values in (after.arguments, op.results):
                inputs |= {value: (test, source) for value, source in zip(values, passed, strict=False)}
            loops |= dict.fromkeys((*before.arguments, *after.arguments, *op.results), place)
        elif op.name == "scf.if":
            for at, value in enumerate(op.results):
                inputs[value] = (op.operands[0], *(region.ops[-1].operands[at] for region in op.regions))
        elif op.results and (is_arithmetic(op) or op.name == "tt.load" or _mixes_integers(op)):
            inputs |= dict.fromkeys(op.results, op.operands)
            loads += op.results if op.name == "tt.load" else ()
            mixed += op.operands if op.name in _ACROSS_LANES else ()
        else:
            opaque += op.results
    users: dict[TtirValue, list[TtirValue]] = {}
    for value, operands in inputs.items():
        for operand in operands:
            users.setdefault(operand, []).append(value)
    unknowable = _reached(users, [*opaque, *(value for value in (*inputs, *users) if value.type.is_float)])
    whole = _reached(inputs, [value for value in mixed if value not in unknowable])
    loaded = _reached(users, loads) - unknowable
    return Dependence(inputs, loops, frozenset(unknowable), frozenset(loaded), frozenset(whole))


def _reached(edges: Any, starts: Any) -> set[TtirValue]:
    found, pending = set(), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += edges.get(value, ())
    return found


def _mixes_integers(op: TtirOp) -> bool:
    if op.name not in ("tt.reduce", "tt.scan"):
        return op.name in _ACROSS_LANES
    return len(op.operands) == 1 and len(op.regions[0].ops) == 2 and _combiner(op) is not None


def _combiner(op: TtirOp) -> Any:
    function = BINARY.get(op.regions[0].ops[0].name.partition(".")[2])
    return function if isinstance(function, numpy.ufunc) else None


class ValuedPoints(Points):
    """`doubts` lists the loops and branches that were guessed, or were followed on assumed values."""

    def __init__(
        self,
        launch: Launch,
        function: TtirFunction,
        programs: Integers,
        progress: NDArray[numpy.float64],
        first_lane: bool = False,
    ) -> None:
        super().__init__(launch, function, programs, progress, first_lane)
        self.dependence = dependence(function)
        self.doubts: set[TtirOp] = set()
        self._lost: set[TtirValue] = set()  # the loads whose values were not found
        self._assumed: set[TtirValue] = set()
        self._iterations = 0
        self._blocks: dict[str, Any] | None = None

    def _is_guessed(self, op: TtirOp, *tests: TtirValue) -> bool:
        for test in tests:
            self[test]
        is_guessed = not self.guessed.isdisjoint(tests)
        if is_guessed or (self._assumed and not self._assumed.isdisjoint(self.dependence.sources(*tests))):
            self.doubts.add(op)
        return is_guessed

    def trips(self, loop: TtirOp) -> Integers:
        if loop.name != "scf.for":
            if (stepped := self._step_through_while(loop, None)) is None:
                self.doubts.add(loop)
            return numpy.array([GUESSED_TRIPS]) if stepped is None else stepped[0]
        if not self._is_guessed(loop, *loop.operands[:3]):
            return super().trips(loop)
        step = 1 if loop.operands[2] in self.guessed else int(numpy.abs(self[loop.operands[2]]).max())
        return numpy.array([-(-GUESSED_LENGTH // step) if step > 1 else GUESSED_TRIPS])

    def executions(self, place: Place) -> NDArray[numpy.float64]:
        """Of a branch that is not known, the longer side is taken, and no program is taken to return early."""
        outermost = place.inside[0][0] if place.inside else place.op
        count = numpy.ones(len(self.programs)) * self._reaches(outermost.block)
        for op, region in place.inside:
            if op.name != "scf.if":
                count = count * self.trips(op)
            elif self._is_guessed(op, op.operands[0]):
                count = count * (region is max(op.regions, key=_length))
            else:
                count = count * ((self[op.operands[0]] != 0) == (region is op.regions[0]))
        return count

    def _reaches(self, block: str) -> Any:
        if self._blocks is None:
            self._blocks = {"": True}
            for op in (op for op in self.function.body if op.name in ("cf.br", "cf.cond_br")):
                ways: list[Any] = [True, True]
                if op.name == "cf.cond_br" and not self._is_guessed(op, op.operands[0]):
                    ways = [self[op.operands[0]] != 0, self[op.operands[0]] == 0]
                for following, is_taken in zip(op.successors, ways, strict=False):
                    self._blocks[following] = self._blocks.get(following, False) | (
                        self._blocks.get(op.block, True) & is_taken
                    )
        return self._blocks.get(block, True)

    def _evaluate(self, value: TtirValue) -> Integers:
        if value in self.dependence.loops:
            return self._carried_by_while(value, self.dependence.loops[value])
        place = self.origin.get(value)
        if place is None or value in self.dependence.unknowable or place.op.name not in ("tt.load", *_ACROSS_LANES):
            return self._narrowed(value, super()._evaluate(value))
        op = place.op
        inputs = [self[operand] for operand in op.operands]
        if not self.guessed.isdisjoint(op.operands):
            return self._guess(value)
        if op.name == "tt.load":
            found = self._load(value, *(self._narrowed(value, array) for array in inputs))
            self._lost.update([value] if found is None else [])
            return self._guess_at(value, self._narrowed(value, inputs[0])) if found is None else found
        tiles = [numpy.broadcast_to(x, (len(x), *v.type.shape)) for x, v in zip(inputs, op.operands, strict=True)]
        return self._narrowed(value, _across_lanes(op, value, tiles))

    def _guess_at(self, value: TtirValue, addresses: Integers) -> Integers:
        """Lanes that load one address get one value, so a row that is gathered by an unknown index stays together."""
        guess = self._guess(value)
        if not value.type.shape or value.type.is_float or value.type.pointer:
            return guess
        distinct, places = numpy.unique(addresses, return_inverse=True)
        return numpy.resize(guess, len(distinct))[places].reshape(addresses.shape)

    def _arithmetic(self, op: TtirOp, value: TtirValue, inputs: list[Integers]) -> Integers:
        if op.name == "tt.reshape" and self.first_lane and value not in self.dependence.whole:
            return with_rank(inputs[0].reshape(len(inputs[0]), -1)[:, 0], value)
        return super()._arithmetic(op, value, [self._narrowed(value, array) for array in inputs])

    def _narrowed(self, value: TtirValue, array: Integers) -> Integers:
        is_narrow = self.first_lane and value not in self.dependence.whole
        return array[:, *(slice(1),) * (array.ndim - 1)] if is_narrow else array

    def _shape(self, value: TtirValue) -> tuple[int, ...]:
        return value.type.shape if value in self.dependence.whole else super()._shape(value)

    def _load(self, value: TtirValue, addresses: Integers, mask: Any = 1, other: Any = 0) -> Integers | None:
        positions = ((addresses + (1 << ARGUMENT_SHIFT - 1)) >> ARGUMENT_SHIFT) - 1
        position = int(positions.flat[0])
        if value.type.pointer or (positions != position).any() or not 0 <= position < len(self.launch.values):
            return None
        if (tensor := tensor_of(self.launch.values[position])) is None or tensor.is_floating_point():
            return None
        if (real := self.launch.contents(tensor, "much")) is None:
            if (real := self.launch.contents(tensor, "assume")) is None:
                return None
            self._assumed.add(value)
        size = value.type.element_bytes
        with on_real_tensors():
            data = torch.empty(0, dtype=torch.uint8).set_(real.untyped_storage()).numpy()
            start = int(real.storage_offset()) * real.element_size()
        if len(data) < size:
            return None
        numbers = data[: len(data) // size * size].view(f"{'u' if real.dtype == torch.uint8 else 'i'}{size}")
        found = numbers.take((addresses - ((position + 1) << ARGUMENT_SHIFT) + start) // size, mode="clip")
        return numpy.where(mask, found.astype(numpy.int64), other)

    @contextmanager
    def _iteration(self, loop: TtirOp, state: State) -> Iterator[None]:
        """Evaluate the loop's body with its arguments as in `state`."""
        inner, outer = _defined_in(loop), self.known
        self.known = {value: array for value, array in outer.items() if value not in inner} | state
        try:
            yield
        finally:
            self.known = outer | {value: array for value, array in self.known.items() if value not in inner}

    def _count_iteration(self) -> None:
        self._iterations += 1
        if self._iterations > MOST_ITERATIONS:
            raise _TooLong

    def _iteration_at(self, place: Place, trips: Integers) -> Integers:
        return (self.progress[len(place.loops) % len(self.progress)] * trips).astype(numpy.int64)

    def _carried(self, value: TtirValue, place: Place) -> Integers:
        loop = place.op
        counter, *carried = loop.regions[0].arguments
        if value is counter:
            return super()._carried(value, place)
        own = carried[loop.results.index(value)] if value in loop.results else value
        sources, trips = self.dependence.sources(own), self.trips(loop)
        last = trips if value in loop.results else self._iteration_at(place, trips)
        moves = {x: first_and_following(loop, x) for x in carried if x in sources and not x.type.is_float}
        state = {x: self[first] for x, (first, _) in moves.items()}
        start, step = self[loop.operands[0]], self[loop.operands[2]]
        try:
            is_stepped = own not in self.dependence.unknowable and not self._is_linear(loop, own)
            if is_stepped and last.max() <= MOST_ITERATIONS:
                for iteration in range(last.max()):
                    self._count_iteration()
                    with self._iteration(loop, state | {counter: start + iteration * step}):
                        following = {x: self[moved] for x, (_, moved) in moves.items()}
                    state = _where(iteration < last, following, state)
                result = state[own]
            else:
                with self._iteration(loop, state | {counter: start}):
                    result = state[own] + with_rank(last, value) * (self[moves[own][1]] - state[own])
                self.guessed.update([value] if is_stepped else [])
        except _TooLong:
            return self._guess(value)
        ends = loop.operands[:3] if value in loop.results else ()
        self.guessed.update([value] if self.guessed.intersection((*moves[own], *ends)) or sources & self._lost else [])
        return result

    def _is_linear(self, loop: TtirOp, own: TtirValue) -> bool:
        place = self.origin.get(first_and_following(loop, own)[1])
        if not place or place.op.name not in ("arith.addi", "tt.addptr") or place.op.operands[0] is not own:
            return False
        return self.dependence.sources(place.op.operands[1]).isdisjoint(loop.regions[0].arguments)

    def _carried_by_while(self, value: TtirValue, place: Place) -> Integers:
        loop = place.op
        before = loop.regions[0]
        stepped = None if value in self.dependence.unknowable else self._step_through_while(loop, None)
        if stepped and value not in loop.results:
            stepped = self._step_through_while(loop, self._iteration_at(place, stepped[0]))
        if not stepped:
            return self._unknown_in_while(value, loop)
        source = value if value in before.arguments else self.dependence.inputs[value][1]
        with self._iteration(loop, stepped[1]):
            result = self[source]
        self.guessed.update([value] if self.dependence.sources(value) & self._lost else [])
        return result

    def _unknown_in_while(self, value: TtirValue, loop: TtirOp) -> Integers:
        """A pointer still points into the tensor that it started in."""
        source = value if value in loop.regions[0].arguments else self.dependence.inputs[value][1]
        offsets = self._guess(value)
        if not value.type.pointer or source not in loop.regions[0].arguments:
            return offsets
        return self[self.dependence.inputs[source][1]] + with_rank(offsets.reshape(len(offsets), -1)[:, 0] << 7, value)

    def _step_through_while(self, loop: TtirOp, last: Integers | None) -> tuple[Integers, State] | None:
        """Its trips, and its state after them or after `last` of them. None if its test is not known."""
        before, after = loop.regions
        test, *passed = before.ops[-1].operands
        if test in self.dependence.unknowable:
            return None
        moves = zip(before.arguments, loop.operands, after.ops[-1].operands, strict=True)
        known = [move for move in moves if move[0] not in self.dependence.unknowable]
        state = {value: self[first] for value, first, _ in known}
        trips, is_running = numpy.zeros(len(self.programs), numpy.int64), numpy.ones(len(self.programs), bool)
        try:
            while True:
                with self._iteration(loop, state):
                    if self._is_guessed(loop, test) or self.dependence.sources(test) & self._lost:
                        return None
                    is_running &= (self[test] != 0) & (last is None or trips < last)
                    if not is_running.any():
                        return trips, state
                    self._count_iteration()
                    handed = zip(after.arguments, passed, strict=True)
                    self.known |= {x: self[given] for x, given in handed if x not in self.dependence.unknowable}
                    following = {value: self[moved] for value, _, moved in known}
                state, trips = _where(is_running, following, state), trips + is_running
        except _TooLong:
            return None


@lru_cache(maxsize=256)
def _defined_in(loop: TtirOp) -> frozenset[TtirValue]:
    ops = list(loop.walk())
    arguments = (value for op in ops for region in op.regions for value in region.arguments)
    return frozenset([*arguments, *(value for op in ops[1:] for value in op.results)])


def _where(is_running: NDArray[numpy.bool_], following: State, state: State) -> State:
    return {x: numpy.where(with_rank(is_running, x), following[x], state[x]) for x in state}


def _length(region: Region) -> tuple[int, int]:
    ops = [inner for op in region.ops for inner in op.walk()]
    return sum(op.name in _LOOPS for op in ops), sum(value.type.elements for op in ops for value in op.results)


def _across_lanes(op: TtirOp, value: TtirValue, tiles: list[Integers]) -> Integers:
    axis = int(op.attribute("axis") or 0) + 1
    match op.name:
        case "tt.reduce":
            return _combiner(op).reduce(tiles[0], axis)
        case "tt.scan" if op.attribute("reverse") == "true":
            return numpy.flip(_combiner(op).accumulate(numpy.flip(tiles[0], axis), axis), axis)
        case "tt.scan":
            return _combiner(op).accumulate(tiles[0], axis)
        case "tt.gather":
            return numpy.take_along_axis(tiles[0], tiles[1].clip(0, tiles[0].shape[axis] - 1), axis)
        case "tt.join":
            return numpy.stack(numpy.broadcast_arrays(*tiles), -1)
    return tiles[0][..., op.results.index(value)]

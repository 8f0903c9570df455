"""Loads, stores and atomics, each checked for its alignment, its bounds and races."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kernelpro.intercept.errors import DataRace, IllegalAccess, NeedsGpu
from kernelpro.ptx.numbers import BITS, DTYPES, Array, decode, encode, is_float, unsigned
from kernelpro.ptx.races import Clocks, Race, Shadow
from kernelpro.ptx.registers import POISON, Registers
from kernelpro.ptx.syntax import Instruction, Kernel, Variable

WINDOW = 1 << 62  # generic addresses from here on are those of variables, which have 32-bit addresses in their spaces
GAP = 1 << 20  # between variables, so that no stray access lands in the next
WINDOWED = {"shared", "local", "const", "param"}
ORDERED = {"volatile", "relaxed", "acquire", "release", "acq_rel"}
VECTORS = {"v2": 2, "v4": 4, "v8": 8}
HINTS = {"global", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "cta", "gpu", "sys", "noftz"}
ATOMICS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@dataclass
class Region:
    """A tensor's storage or a variable. `data` has a copy of it for each block or thread that has its own."""

    name: str
    start: int
    size: int
    data: Array  # bytes
    scope: Literal["grid", "block", "thread"] = "grid"
    is_watched: bool = True  # for races
    shadow: Shadow | None = None

    def load(self, places: Array, width: int, threads: Array) -> Array:
        """`places` count elements of `width` bytes, and have a row for each thread."""
        return self.elements(width)[places]

    def store(self, places: Array, values: Array, threads: Array) -> None:
        self.elements(values.itemsize)[places] = values

    def elements(self, width: int) -> Array:
        return self.data[: len(self.data) // width * width].view(unsigned(8 * width))


def knows(x: Instruction) -> bool:
    known = WINDOWED | ORDERED | HINTS | {*VECTORS, *ATOMICS}
    return bool(x.types) and all(word in known or word.startswith(("L1::", "L2::")) for word in x.modifiers)


def shape_of(x: Instruction) -> tuple[int, int]:
    """The number of elements that a thread accesses, and the bytes of each."""
    return math.prod(VECTORS.get(word, 1) for word in x.modifiers), BITS[x.types[0]] // 8


class Memory:
    """Of one launch. `describe` names a thread by its number in the launch."""

    def __init__(
        self,
        kernel: Kernel,
        tensors: Sequence[Region],
        arguments: Sequence[bytes],
        shared_bytes: int,
        clocks: Clocks,
        describe: Callable[[int], str],
    ) -> None:
        self._kernel, self._shared_bytes, self._clocks, self._describe = kernel, shared_bytes, clocks, describe
        self._regions = sorted(tensors, key=lambda region: region.start)
        self._arguments = dict(zip(kernel.parameters, arguments, strict=True))
        self._variables: dict[Variable | None, Region] = {}
        self._first_thread = self._threads = 0
        self.conflict: str | None = None  # the result may depend on which of two writes comes last
        self.backwards = False
        self.on_access: Callable[[Instruction, Region, Array, Array], None] = lambda x, region, offsets, threads: None
        accesses = [x for x in kernel.instructions if x.opcode in ("ld", "ldu", "st", "atom", "red") and knows(x)]
        self._word_bytes = {
            scope: min((math.prod(shape_of(x)) for x in accesses if not others & set(x.modifiers)), default=1)
            for scope, others in (("grid", WINDOWED), ("block", WINDOWED - {"shared"} | {"global"}))
        }
        # A fence orders accesses in ways that the clocks do not follow.
        self._has_fences = kernel.uses("membar", "fence", "acquire", "release", "acq_rel")

    def begin_batch(self, first_thread: int, threads: int) -> None:
        self._first_thread, self._threads = first_thread, threads
        for region in self._variables.values():
            if region.scope != "grid":
                region.data, region.shadow = self._poisoned(region.size, region.scope), None

    def _poisoned(self, size: int, scope: str) -> Array:
        copies = self._threads // (self._clocks.block_size if scope == "block" else 1)
        return np.full(copies * _padded(size), POISON, np.uint8)

    def address_of(self, variable: Variable) -> int:
        """In its own space. All dynamic shared arrays are the same memory."""
        key = None if variable.space == "shared" and not variable.size else variable
        if key not in self._variables:
            start = WINDOW + sum(GAP + _padded(region.size, GAP) for region in self._variables.values()) + GAP
            self._variables[key] = self._allocated(variable, start)
            self._regions.append(self._variables[key])
        return self._variables[key].start - WINDOW * (variable.space != "global")

    def _allocated(self, variable: Variable, start: int) -> Region:
        name, size = f"a variable in {variable.space} memory", variable.size or self._shared_bytes
        if variable in self._arguments or variable.space in ("global", "const"):
            if (initial := self._arguments.get(variable, variable.initial)) is None:
                raise NeedsGpu(f"its variable {variable.name} holds addresses")
            data = np.frombuffer(initial[:size].ljust(_padded(size), b"\0"), np.uint8).copy()
            return Region(name, start, size, data, is_watched=variable.space == "global")
        scope: Literal["block", "thread"] = "block" if variable.space == "shared" else "thread"
        return Region(name, start, size, self._poisoned(size, scope), scope, scope == "block")

    def _owner(self, address: int) -> int:
        return bisect.bisect_right(self._regions, address, key=lambda region: region.start) - 1

    def _located(self, x: Instruction, r: Registers, at: int, verb: str) -> Iterator[tuple[Region, Array, Array]]:
        """Each region that the access touches, with the active threads that touch it, and the elements of each."""
        count, width = shape_of(x)
        addresses = r.read(x.operands[at], "u64").view(np.int64)
        addresses = addresses + WINDOW if WINDOWED.intersection(x.modifiers) else addresses
        remaining = np.arange(len(addresses))
        while len(remaining):
            first = int(addresses[remaining[0]])
            region = self._regions[owner] if (owner := self._owner(first)) >= 0 else None
            if region is None or first + count * width > region.start + region.size:
                raise self._outside(int(r.active[remaining[0]]), verb, first, count * width)
            offsets = addresses[remaining] - region.start
            inside = offsets.view(np.uint64) <= region.size - count * width
            some, offsets, remaining = remaining[inside], offsets[inside], remaining[~inside]
            if (misaligned := (offsets + region.start) & count * width - 1).any():
                thread = self._describe(self._first_thread + int(r.active[some[misaligned.argmax()]]))
                raise IllegalAccess(f"{thread} {verb} {count * width} bytes at a misaligned address")
            self.on_access(x, region, offsets, r.active[some])
            if region.scope != "grid":
                copy = r.active[some] // (self._clocks.block_size if region.scope == "block" else 1)
                offsets = offsets + copy * _padded(region.size)
            yield region, some, offsets[:, None] // width + np.arange(count)

    def _outside(self, thread: int, verb: str, address: int, size: int) -> IllegalAccess:
        where = "outside the kernel's tensors and variables"
        distances = [max(region.start - address, address - region.start - region.size) for region in self._regions]
        if min(distances, default=GAP) < GAP // 2:
            region = self._regions[int(np.argmin(distances))]
            where = f"at byte {address - region.start:,} of {region.name}, which has {region.size:,}"
        fault = IllegalAccess(f"{self._describe(self._first_thread + thread)} {verb} {size} bytes {where}")
        fault.address = address
        return fault

    def _watched(self, x: Instruction, region: Region, places: Array, threads: Array) -> tuple[Array, Array] | None:
        """The words of an access, and the thread of each."""
        if not region.is_watched or (self._has_fences and region.scope == "grid"):
            return None
        word, (count, width) = self._word_bytes[region.scope], shape_of(x)
        region.shadow = region.shadow or Shadow(len(region.data) // word + 1, self._clocks)
        each = count * width // word
        words = places[:, :1] * width // word + np.arange(each)
        return words.ravel(), np.repeat((threads + self._first_thread).astype(np.int32), each)

    def _report(self, x: Instruction, region: Region, race: Race | None) -> None:
        if race is None:
            return
        action = f"{self._describe(race.thread)} {race.action.format(self._describe(race.other))} in {region.name}"
        if race.only_order_of_writes:
            self.conflict = self.conflict or f"in {self._kernel.name}, {action}"
        elif self._has_fences or self._kernel.uses(*ORDERED):
            raise NeedsGpu(f"{action}, and whether its volatile accesses or fences order them cannot be told here")
        else:
            raise DataRace(f"{action}, with no barrier between them")

    def load(self, x: Instruction, r: Registers, number: int) -> None:
        count, width = shape_of(x)
        values = np.empty((len(r.active), count), unsigned(8 * width))
        for region, some, places in self._located(x, r, 1, "reads"):
            values[some] = region.load(places, width, r.active[some])
            if (watched := self._watched(x, region, places, r.active[some])) and region.shadow:
                self._report(x, region, region.shadow.read(*watched, self._kernel.uses("cas")))
        for register, column in zip(_parts(x.operands[0]), values.view(DTYPES[x.types[0]]).T, strict=True):
            r.write(register, column)

    def store(self, x: Instruction, r: Registers, number: int) -> None:
        _, width = shape_of(x)
        values = np.stack([r.read(part, x.types[0]) for part in _parts(x.operands[1])], -1).view(unsigned(8 * width))
        step = -1 if self.backwards else 1
        for region, some, places in self._located(x, r, 0, "writes"):
            threads, new = r.active[some], np.ascontiguousarray(values[some])
            watched = self._watched(x, region, places, threads)
            old, order = region.load(places, width, threads) if watched else new, np.arange(len(some))[::step]
            region.store(places[order], new[order], threads[order])
            if watched and region.shadow:
                word = self._word_bytes[region.scope]
                changes = (old.view(np.uint8) != new.view(np.uint8)).reshape(-1, word).any(1)
                self._report(x, region, region.shadow.write(*watched, changes, number))
                if (lost := (region.load(places, width, threads) != new).any(1)).any():
                    rivals = threads[places[:, 0] == places[lost.argmax(), 0]] + self._first_thread
                    self._report(x, region, Race(rivals[-1], rivals[0], "overwrites what {} writes", True))

    def atomic(self, x: Instruction, r: Registers, number: int) -> int:
        """Threads that share an address take turns. Returns the number of turns."""
        (count, width), name, at = shape_of(x), x.types[0], int(x.opcode == "atom")
        combine = next(ATOMICS[word] for word in x.modifiers if word in ATOMICS)
        given = [np.stack([r.read(part, name) for part in _parts(operand)], -1) for operand in x.operands[at + 1 :]]
        results = [
            part for part in _parts(x.operands[0]) if at and getattr(part, "name", "") in self._kernel.registers_read
        ]
        before, turns = np.zeros((len(r.active), count), DTYPES[name]), 0
        for region, some, places in self._located(x, r, at, "updates"):
            if (watched := self._watched(x, region, places, r.active[some])) and region.shadow:
                self._report(x, region, region.shadow.update(*watched, self._kernel.uses("cas")))
            some, places = (some[::-1], places[::-1]) if self.backwards else (some, places)
            native = {"f32": np.float32, "f64": np.float64}.get(name, None if is_float(name) else DTYPES[name])
            if not results and native and isinstance(combine, np.ufunc) and len(region.data):
                combine.at(region.elements(width).view(native), places, given[0][some].view(native))
                continue
            for turn in _turns(places[:, 0]) if len(region.data) else [np.arange(len(some))]:
                threads, turns = r.active[some[turn]], turns + 1
                old = before[some[turn]] = region.load(places[turn], width, threads).view(DTYPES[name])
                operands = [old, *(values[some[turn]] for values in given)]
                new = (
                    encode(combine(*(decode(v, name) for v in operands)), name)
                    if is_float(name)
                    else combine(*operands)
                )
                region.store(places[turn], new.astype(unsigned(8 * width)), threads)
        for register, column in zip(_parts(x.operands[0]) if results else (), before.T, strict=False):
            r.write(register, column)
        return turns


def _turns(places: Array) -> list[Array]:
    """The first threads at each place, then the second ones, and so on."""
    order = np.argsort(places, kind="stable")
    rank = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])


def _parts(operand: object) -> tuple[object, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def _padded(size: int, multiple: int = 16) -> int:
    return -(-size // multiple) * multiple

"""Find two threads that touch the same bytes with no barrier between them, where one of them changes those bytes.

For each word it keeps the range of threads that last read it, and the range that last wrote it, each with a time.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kernelpro.ptx.numbers import Array
from kernelpro.ptx.registers import WARP

NOBODY = np.iinfo(np.int32).max
ATOMIC = -1  # in place of the number of the instruction that wrote a word


class Clocks:
    """When each block and each warp of a launch last passed a barrier. Threads are numbered through the launch."""

    def __init__(self, blocks: int, block_size: int) -> None:
        self.now, self.block_size = 1, block_size
        self.blocks, self.warps = np.zeros(blocks, np.int32), np.zeros(blocks * block_size // WARP, np.int32)

    def synchronise(self, threads: Array, whole_block: bool) -> None:
        self.now += 1
        if whole_block:
            self.blocks[threads // self.block_size] = self.now
        else:
            self.warps[threads // WARP] = self.now


@dataclass(frozen=True)
class Race:
    thread: int
    other: int
    action: str
    only_order_of_writes: bool = False  # by one instruction, as in a scatter with repeated indices


class _Accessors:
    def __init__(self, words: int, clocks: Clocks) -> None:
        self.low, self.high = np.full(words, NOBODY, np.int32), np.full(words, -1, np.int32)
        self.time, self.clocks = np.zeros(words, np.int32), clocks

    def unordered(self, words: Array, threads: Array) -> Array:
        """Whether some other thread's access may, on a GPU, come after this one."""
        low, high = self.low[words], self.high[words]
        found = (high >= 0) & ((low != threads) | (high != threads))
        if found.any():
            for size, passed in ((self.clocks.block_size, self.clocks.blocks), (WARP, self.clocks.warps)):
                group = threads // size
                found &= (low // size != group) | (high // size != group) | (passed[group] <= self.time[words])
        return found

    def add(self, words: Array, threads: Array, replaced: Array) -> None:
        self.low[replaced], self.high[replaced], self.time[words] = NOBODY, -1, self.clocks.now
        np.minimum.at(self.low, words, threads)
        np.maximum.at(self.high, words, threads)

    def race(self, found: Array, words: Array, threads: Array, action: str, is_mild: bool = False) -> Race:
        at = int(found.argmax())
        low, high = int(self.low[words[at]]), int(self.high[words[at]])
        return Race(int(threads[at]), high if low == threads[at] else low, action, is_mild)


class Shadow:
    """Of one region of memory. Each method notes an access, and returns a race that it takes part in."""

    def __init__(self, words: int, clocks: Clocks) -> None:
        self._readers, self._writers = _Accessors(words, clocks), _Accessors(words, clocks)
        self._instruction, self._was_written = np.zeros(words, np.int32), False

    def read(self, words: Array, threads: Array, may_follow_atomics: bool) -> Race | None:
        writers = self._writers
        if self._was_written and (found := writers.unordered(words, threads)).any():
            wrote_it_too = (writers.low[words] <= threads) & (threads <= writers.high[words])
            found &= np.where(self._instruction[words] == ATOMIC, not may_follow_atomics, ~wrote_it_too)
            if found.any():
                return writers.race(found, words, threads, "reads what {} writes")
        kept = words[self._readers.unordered(words, threads)]
        before = self._readers.low[kept], self._readers.high[kept]
        self._readers.low[words], self._readers.high[words] = NOBODY, -1
        self._readers.low[kept], self._readers.high[kept] = before
        self._readers.add(words, threads, words[:0])
        return None

    def write(self, words: Array, threads: Array, changes: Array, instruction: int) -> Race | None:
        readers, writers, race = self._readers, self._writers, None
        if (found := readers.unordered(words, threads) & changes).any():
            return readers.race(found, words, threads, "overwrites what {} reads")
        is_rival = writers.unordered(words, threads)
        if (found := is_rival & changes).any():
            elsewhere = found & (self._instruction[words] != instruction)
            is_mild = not elsewhere.any()
            race = writers.race(found if is_mild else elsewhere, words, threads, "overwrites what {} writes", is_mild)
        noted = changes | is_rival  # a thread that writes the same value may read it back
        writers.add(words[noted], threads[noted], words[changes])
        self._instruction[words[changes]], self._was_written = instruction, True
        return race

    def update(self, words: Array, threads: Array, may_follow_reads: bool) -> Race | None:
        """An atomic, which races only with plain accesses."""
        readers, writers, is_plain = self._readers, self._writers, self._instruction[words] != ATOMIC
        is_rival = writers.unordered(words, threads)
        if (found := is_rival & is_plain).any():
            return writers.race(found, words, threads, "atomically updates what {} writes")
        if not may_follow_reads and (found := readers.unordered(words, threads)).any():
            return readers.race(found, words, threads, "atomically updates what {} reads")
        writers.add(words, threads, words[is_plain])
        self._instruction[words], self._was_written = ATOMIC, True
        return None

"""Run the blocks of a launch, a batch at a time. Threads that are at the same instruction execute it together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from kernelpro.intercept.cupy_launches import CudaLaunch, as_passed, check_arguments, check_limit
from kernelpro.intercept.errors import DataRace, FailedAssertion, IllegalAccess, NeedsGpu
from kernelpro.ptx import arithmetic, memory, warps
from kernelpro.ptx.memory import WINDOW, Memory, Region
from kernelpro.ptx.numbers import Array
from kernelpro.ptx.races import Clocks
from kernelpro.ptx.registers import WARP, Registers
from kernelpro.ptx.syntax import Instruction, Kernel

BATCH_THREADS = 1 << 15
THREADS_PER_STEP = 1024  # an instruction takes as long for so many threads as it takes to start
ACCESS_STEPS = 12  # times as many as arithmetic
NO_EFFECT = {"membar", "fence", "nanosleep", "prefetch", "prefetchu", "griddepcontrol"}
BARRIERS = ("bar", "barrier")
Groups = dict[int, Array]  # threads, by the number of their next instruction


class Machine:
    """`spend` is told of the work as it is done, and may raise to end it."""

    def __init__(
        self, kernel: Kernel, launch: CudaLaunch, tensors: Sequence[Region], blocks: Array, spend: Callable[[int], None]
    ) -> None:
        check_arguments(launch, [parameter.size for parameter in kernel.parameters])
        check_limit(launch, math.prod(launch.block), kernel.most_threads, "threads in a block")
        self.kernel, self._launch, self._blocks, self._spend = kernel, launch, blocks, spend
        self._grid, self._block = ((*map(int, sizes), 1, 1)[:3] for sizes in (launch.grid, launch.block))
        self._clocks = Clocks(len(blocks), -(-math.prod(self._block) // WARP) * WARP)
        arguments = [as_passed(argument).tobytes() for argument in launch.arguments]
        self.memory = Memory(kernel, tensors, arguments, int(launch.shared_bytes), self._clocks, self._describe)
        self.executed = np.zeros(len(kernel.instructions), np.int64)  # by how many warps
        self._repeated: set[int] = set()  # the source lines of the branches that were taken backwards
        self._polls = kernel.uses("atom", *memory.ORDERED)
        self._source = ["", *launch.source.code.split("\n")]

    def run(self, backwards: bool = False) -> None:
        """A block that polls may wait for an earlier one, so those always go forwards."""
        self.memory.backwards = backwards
        self._blocks = self._blocks[:: -1 if backwards and not self._polls else 1]
        size = self._clocks.block_size
        with np.errstate(all="ignore"):
            for first in range(0, len(self._blocks), BATCH_THREADS // size):
                blocks = self._blocks[first : first + BATCH_THREADS // size]
                self._first = first * size
                self.memory.begin_batch(self._first, len(blocks) * size)
                self._run_batch(Registers(self._grid, self._block, blocks, self.memory.address_of))

    def lines_run(self) -> set[str]:
        return self._lines({x.line for x, count in zip(self.kernel.instructions, self.executed, strict=True) if count})

    def loops_repeated(self) -> set[str]:
        return self._lines(self._repeated)

    def _lines(self, numbers: set[int]) -> set[str]:
        return {self._source[number].strip() for number in numbers if 0 < number < len(self._source)}

    def _describe(self, thread: int) -> str:
        block, number = divmod(int(thread), self._clocks.block_size)
        return f"thread {number} of block {self._blocks[block]}"

    def _run_batch(self, r: Registers) -> None:
        """The threads that are furthest behind go first, which brings them together again after a branch."""
        self._is_live = r.exists.copy()
        self._ready: Groups = {0: np.flatnonzero(r.exists)}
        self._waiting: Groups = {}
        self._polling: Groups = {}
        while self._ready or self._release(r):
            number = min(self._ready)
            self._advance(r, number, self._ready.pop(number))
        for number, threads in self._waiting.items():
            place = self._place(self.kernel.instructions[number])
            raise DataRace(f"{place}, {self._describe(self._first + threads[0])} waits for threads that never come")

    def _advance(self, r: Registers, number: int, threads: Array) -> None:
        """Up to the next place at which threads part, meet or wait."""
        warp_count = 1 + np.count_nonzero(np.diff(threads // WARP))
        while True:
            x = self.kernel.instructions[number]
            r.select(threads)
            taken = None if x.guard is None else r.read(x.guard, "pred")
            active = threads if taken is None else threads[taken]
            self.executed[number] += warp_count * bool(len(active))
            self._spend(1 + len(active) // THREADS_PER_STEP)
            if x.opcode in ("bra", "ret", "exit", *BARRIERS, *warps.EXCHANGES):
                _join(self._ready, number + 1, threads[:0] if taken is None else threads[~taken])
                if x.opcode == "bra":
                    goes_back = x.operands[0] <= number
                    if goes_back and len(active):
                        self._repeated.add(x.line)
                    may_poll = self._polls and goes_back
                    _join(self._polling if may_poll else self._ready, x.operands[0], active)
                elif x.opcode in ("ret", "exit"):
                    self._is_live[active] = False
                else:
                    _join(self._waiting, number, active)
                return
            if len(active):
                r.select(active)
                try:
                    self._execute(x, r, number)
                except (IllegalAccess, DataRace, FailedAssertion, NeedsGpu) as fault:
                    fault.args = (f"{self._place(x)}, {fault}",)
                    raise
            if (number := number + 1) in self._ready:
                return _join(self._ready, number, threads)

    def _place(self, x: Instruction) -> str:
        line = f", at `{self._source[x.line].strip()[:120]}`" if 0 < x.line < len(self._source) else ""
        return f"in {self.kernel.name}{line}"

    def _execute(self, x: Instruction, r: Registers, number: int) -> None:
        if handler := arithmetic.handler_for(x.opcode, x.modifiers, x.types):
            handler(x, r)
        elif x.opcode in ("ld", "ldu", "st", "atom", "red") and memory.knows(x):
            self._spend(ACCESS_STEPS * (1 + len(r.active) // THREADS_PER_STEP))
            if x.opcode in ("atom", "red"):
                self._spend(4 * self.memory.atomic(x, r, number))
            else:
                (self.memory.store if x.opcode == "st" else self.memory.load)(x, r, number)
        elif x.opcode == "cvta" and x.types == ("u64",) and x.modifiers[-1] in (*memory.WINDOWED, "global"):
            address, shift = r.read(x.operands[1], "u64"), WINDOW * ("global" not in x.modifiers)
            r.write(x.operands[0], address - shift if "to" in x.modifiers else address + shift)
        elif x.opcode == "activemask":
            r.write(x.operands[0], warps.lane_masks(r.active, r.count)[r.active // WARP])
        elif x.opcode == "trap" or (x.opcode == "call" and "__assertfail" in x.operands):
            raise FailedAssertion(f"device-side assertion in {self._describe(self._first + r.active[0])}")
        elif x.opcode not in NO_EFFECT and not (x.opcode == "call" and "vprintf" in x.operands):
            raise NeedsGpu(f"the instruction {x} cannot be interpreted")

    def _release(self, r: Registers) -> bool:
        """Let on the threads whose partners have all come or ended. Returns whether any thread can go on."""
        at_block_barrier: Groups = {}
        at_warp_barrier: Groups = {}
        for number, threads in list(self._waiting.items()):
            x = self.kernel.instructions[number]
            if x.opcode in warps.EXCHANGES and "sync" in x.modifiers:
                self._meet_in_warps(r, {number: threads})
            elif "warp" in x.modifiers:
                at_warp_barrier[number] = threads
            elif _is_whole_block(x):
                at_block_barrier[number] = threads
            else:
                raise NeedsGpu(f"{self._place(x)}, the instruction {x} cannot be interpreted")
        self._meet_in_warps(r, at_warp_barrier)
        self._meet_in_blocks(r, at_block_barrier)
        for number in list(self._polling):
            _join(self._ready, number, self._polling.pop(number))
        return bool(self._ready)

    def _meet_in_warps(self, r: Registers, groups: Groups) -> None:
        if not groups:
            return
        absent = np.packbits(self._absent(groups), bitorder="little").view(np.uint32)
        for number, threads in groups.items():
            x = self.kernel.instructions[number]
            r.select(threads)
            if self._let_on(r, number, warps.members(x, r) & absent[threads // WARP] == 0, whole_block=False):
                warps.EXCHANGES.get(x.opcode, lambda x, r: None)(x, r)

    def _meet_in_blocks(self, r: Registers, groups: Groups) -> None:
        """As on a GPU, the threads of a block may wait at different instructions."""
        is_complete = np.count_nonzero(self._absent(groups).reshape(-1, r.block_size), 1) == 0
        for number, threads in groups.items():
            x = self.kernel.instructions[number]
            if self._let_on(r, number, is_complete[threads // r.block_size], whole_block=True) and "red" in x.modifiers:
                blocks = r.active // r.block_size
                count = np.bincount(blocks, r.read(x.operands[-1], "pred"))[blocks].astype(np.uint32)
                outcomes = {"popc": count, "or": count > 0, "and": count == np.bincount(blocks)[blocks]}
                r.write(x.operands[0], next(outcomes[word] for word in x.modifiers if word in outcomes))

    def _absent(self, groups: Groups) -> Array:
        is_absent = self._is_live.copy()
        for threads in groups.values():
            is_absent[threads] = False
        return is_absent

    def _let_on(self, r: Registers, number: int, may_go: Array, whole_block: bool) -> bool:
        threads = self._waiting.pop(number)
        _join(self._waiting, number, threads[~may_go])
        _join(self._ready, number + 1, going := threads[may_go])
        self._clocks.synchronise(going + self._first, whole_block)
        self._spend(8 * (1 + len(threads) // THREADS_PER_STEP))
        r.select(going)
        return bool(len(going))


def _is_whole_block(x: Instruction) -> bool:
    """A barrier with a count of threads, or one that some only arrive at, is for a part of the block."""
    words = set(x.modifiers) - {"cta", "aligned", "popc", "and", "or"}
    return x.opcode in BARRIERS and (words, len(x.operands)) in (({"sync"}, 1), ({"red"}, 3))


def _join(groups: Groups, number: int, threads: Array) -> None:
    if len(threads):
        groups[number] = (
            np.sort(np.concatenate([groups[number], threads]), kind="stable") if number in groups else threads
        )

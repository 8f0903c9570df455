"""Interpret the first, the middle and the last block of a CUDA launch at full size, on tensors that have no memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from kernelpro.intercept.cupy_launches import CudaLaunch, addresses_in
from kernelpro.intercept.errors import DataRace, FailedAssertion, IllegalAccess, NeedsGpu
from kernelpro.intercept.torch_calls import Contents, storage_id
from kernelpro.profilers.estimate.values import on_real_tensors
from kernelpro.profilers.readers.nvrtc import ptx_of
from kernelpro.ptx.machine import Machine
from kernelpro.ptx.memory import WINDOWED, Region, shape_of
from kernelpro.ptx.numbers import Array, unsigned
from kernelpro.ptx.registers import WARP
from kernelpro.ptx.syntax import Instruction, kernel_in

MOST_STEPS = 400_000
SECTOR, LINE, BANKS = 32, 128, 32
RANDOM_VALUES = 4096


@dataclass(frozen=True)
class Sample:
    """Counts are for an average block, or for an average warp where they say so."""

    is_whole: bool  # the blocks were run to their end
    fault: str | None
    ptx_instructions: int  # in the kernel's code
    warp_instructions: float
    divisions: float  # of those, the ones that become a sequence in SASS
    atomic_queue: float  # on one address, in the whole launch
    round_trips: float  # of a warp, to global memory
    shared_passes: float
    load_lines: float  # summed over the warps' requests
    store_lines: float
    bytes_read: dict[int, float]  # in whole sectors, by storage
    bytes_written: dict[int, float]
    most_written: dict[int, int]  # by the whole launch, if every block writes as much as the busiest of these


class _TooLong(Exception):
    pass


class _Traffic:
    def __init__(self, block_size: int) -> None:
        self._block_size, self._sectors = block_size, [np.zeros(0, np.int64)]
        self.lines, self.bytes_by_block = 0, np.zeros(3, np.int64)

    def add(self, offsets: Array, size: int, threads: Array) -> None:
        blocks = threads // self._block_size
        self.lines += len(np.unique(offsets // LINE * 128 + threads // WARP))
        self._sectors.append(np.unique(offsets // SECTOR * 3 + blocks))
        self.bytes_by_block += size * np.bincount(blocks, minlength=3)

    @property
    def sector_bytes(self) -> int:
        return SECTOR * len(np.unique(np.concatenate(self._sectors)))


class _Unallocated(Region):
    """Its floats are random, its integers are the real ones or else zeros."""

    def __init__(self, start: int, tensor: torch.Tensor, contents: Contents, block_size: int) -> None:
        super().__init__("a tensor", start, tensor.untyped_storage().nbytes(), np.zeros(0, np.uint8), is_watched=False)
        self.tensor, self._contents, self._values = tensor, contents, np.zeros(0, np.uint8)
        self.loads, self.stores, self.is_made_up = _Traffic(block_size), _Traffic(block_size), False
        self.atomics: Counter[tuple[int, int]] = Counter()  # by offset and block

    def load(self, places: Array, width: int, threads: Array) -> Array:
        if not len(self._values):
            self._values = self._bytes()
        return np.take(self._values.view(unsigned(8 * width)), places % (len(self._values) // width))

    def store(self, places: Array, values: Array, threads: Array) -> None:
        """No later load sees it."""

    def _bytes(self) -> Array:
        dtype = self.tensor.dtype
        known = None if dtype.is_floating_point else self._contents(self.tensor, "much")
        self.is_made_up = known is None and not dtype.is_floating_point
        with on_real_tensors():
            if known is None:
                scale, generator = float(dtype.is_floating_point), torch.Generator().manual_seed(0)
                known = (scale * torch.randn(RANDOM_VALUES, generator=generator)).to(dtype)
            data = torch.empty(0, dtype=torch.uint8).set_(known.untyped_storage()).numpy()
        return np.pad(data, (0, -len(data) % 8))


class Sampler:
    """`released` gives a look-alike of a tensor that does not keep its memory."""

    def __init__(
        self, released: Callable[[torch.Tensor], torch.Tensor], contents: Callable[[Sequence[torch.Tensor]], Contents]
    ) -> None:
        self._released, self._contents = released, contents
        self._tensors: dict[int, torch.Tensor] = {}  # by the address of their storage

    def note(self, address: int, tensor: torch.Tensor) -> None:
        self._tensors[address - int(tensor.storage_offset()) * tensor.element_size()] = self._released(tensor)

    def sample(self, launch: CudaLaunch, arch: int) -> Sample | None:
        """None if the kernel cannot be interpreted. Fills in the launch's `lines_run` and `loops_repeated`."""
        addresses = addresses_in(launch)
        given = {
            start: tensor
            for start, tensor in self._tensors.items()
            if any(0 <= address - start <= tensor.untyped_storage().nbytes() for address in addresses)
        }
        return _sampled(launch, given, self._contents(list(given.values())), arch)


def _sampled(launch: CudaLaunch, starts: Mapping[int, torch.Tensor], contents: Contents, arch: int) -> Sample | None:
    programs, block_size, steps = math.prod(launch.grid), -(-math.prod(launch.block) // WARP) * WARP, 0
    regions = [_Unallocated(start, tensor, contents, block_size) for start, tensor in starts.items()]
    blocks, fault, is_whole, shared = np.unique([0, programs // 2, programs - 1]), None, False, 0

    def spend(more: int) -> None:
        nonlocal steps
        if (steps := steps + more) > MOST_STEPS:
            raise _TooLong

    def count_access(x: Instruction, region: Region, offsets: Array, threads: Array) -> None:
        nonlocal shared
        size = math.prod(shape_of(x))
        if isinstance(region, _Unallocated):
            (region.loads if x.opcode.startswith("ld") else region.stores).add(offsets, size, threads)
            if x.opcode in ("atom", "red"):
                region.atomics.update(zip(offsets.tolist(), (threads // block_size).tolist(), strict=True))
        elif region.scope == "block":
            shared += _passes(offsets, size, threads)

    try:
        ptx, names = ptx_of(launch.source, arch)
        machine = Machine(kernel_in(ptx, names.get(launch.name, launch.name)), launch, regions, blocks, spend)
        machine.memory.on_access = count_access
        machine.run()
        is_whole = True
    except NeedsGpu:
        return None
    except (IllegalAccess, DataRace, FailedAssertion) as error:
        fault = None if any(region.is_made_up for region in regions) else str(error)
    except _TooLong:
        pass
    launch.lines_run.update(machine.lines_run())
    launch.loops_repeated.update(machine.loops_repeated())
    instructions, count = machine.kernel.instructions, len(blocks)
    trips = slow = last_load = 0
    for x, executed in zip(instructions, machine.executed.tolist(), strict=True):
        is_global_load = x.opcode in ("ld", "atom") and WINDOWED.isdisjoint(x.modifiers)
        trips += max(0, executed - last_load) * is_global_load  # loads with no branch between them overlap
        last_load = 0 if x.opcode in ("bra", "bar") else max(last_load, executed * is_global_load)
        shared += executed * (x.opcode == "shfl")
        slow += executed * (x.opcode in ("div", "rem", "sqrt", "rcp") and {"approx", "full"}.isdisjoint(x.modifiers))
    by_storage = {storage_id(region.tensor): region for region in regions}
    return Sample(
        is_whole,
        fault,
        len(instructions),
        int(machine.executed.sum()) / count,
        slow / count,
        max((_longest_queue(region.atomics, programs / count) for region in regions), default=0),
        trips / count / (block_size // WARP),
        shared / count,
        sum(region.loads.lines for region in regions) / count,
        sum(region.stores.lines for region in regions) / count,
        {key: region.loads.sector_bytes / count for key, region in by_storage.items()},
        {key: region.stores.sector_bytes / count for key, region in by_storage.items()},
        {key: programs * int(region.stores.bytes_by_block.max()) for key, region in by_storage.items()},
    )


def _passes(offsets: Array, size: int, threads: Array) -> int:
    """A warp's request to shared memory takes a pass for each distinct word in its busiest bank."""
    words = np.unique((threads // WARP << 32 | offsets // 4)[:, None] + np.arange(-(-size // 4)))
    by_bank = np.bincount((words >> 32) * BANKS + words % BANKS, minlength=(int(threads[-1]) // WARP + 1) * BANKS)
    return int(by_bank.reshape(-1, BANKS).max(1).sum())


def _longest_queue(atomics: Counter[tuple[int, int]], blocks_for_each: float) -> float:
    """An address that two of the sampled blocks update is taken to be shared by the blocks that they stand for."""
    blocks, totals = Counter(offset for offset, _ in atomics), Counter[int]()
    for (offset, _), count in atomics.items():
        totals[offset] += count
    return max((total * (blocks_for_each if blocks[at] > 1 else 1) for at, total in totals.items()), default=0)

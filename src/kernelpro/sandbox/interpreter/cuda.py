"""Run the launches of CuPy's raw kernels on CPU tensors, by interpreting their PTX."""

from __future__ import annotations

import ctypes
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch
from weakref import WeakValueDictionary

import numpy as np
import torch

from kernelpro.hardware import Target
from kernelpro.intercept.cupy_launches import CudaLaunch, addresses_in, listening
from kernelpro.intercept.errors import IllegalAccess, NeedsGpu
from kernelpro.profilers.readers.nvrtc import ptx_of
from kernelpro.ptx.machine import Machine
from kernelpro.ptx.memory import GAP, Region
from kernelpro.ptx.syntax import kernel_in
from kernelpro.sandbox.interpreter.builder import BUILDER

STEPS_PER_LAUNCH = 100
LARGEST_TABLE_BYTES = 1 << 16  # of a tensor that is searched for the addresses of others


class _Storages:
    """Kernels are given addresses, so this notes the storage behind each `data_ptr()`."""

    def __init__(self) -> None:
        self._by_start: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()
        # As in `x.contiguous().data_ptr()`. PyTorch's allocator for a GPU would not have unmapped that memory either.
        self.held: deque[torch.UntypedStorage] = deque(maxlen=64)

    def note(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()).device.type == "cpu" and storage.nbytes():
            self._by_start[storage.data_ptr()] = storage
            self.held.append(storage)

    def regions(self, addresses: list[int]) -> list[Region]:
        """Those that hold one of the addresses, or an address that is stored in one of them."""
        known = {storage.data_ptr(): storage.nbytes() for storage in self._by_start.values()}
        found: dict[int, Region] = {}
        pending = [np.array(addresses, np.uint64)]
        while pending:
            words = pending.pop()
            for start, size in known.items():
                if start not in found and (words - np.uint64(start) <= size).any():
                    data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(start)), np.uint8)
                    found[start] = Region("a tensor", start, size, data)
                    pending += [data[: size // 8 * 8].view(np.uint64)] * (size <= LARGEST_TABLE_BYTES)
        return list(found.values())


@contextmanager
def interpreting_cuda(target: Target) -> Iterator[None]:
    storages, address_of = _Storages(), torch.Tensor.data_ptr

    def data_ptr(tensor: torch.Tensor) -> int:
        if "cupy" in sys.modules:
            with torch._C.DisableTorchFunction():
                storages.note(tensor)
        return address_of(tensor)

    def run(launch: CudaLaunch, onward: Callable[[], None]) -> None:
        ptx, names = ptx_of(launch.source, target.arch or 90)
        kernel, addresses = kernel_in(ptx, names.get(launch.name, launch.name)), addresses_in(launch)
        BUILDER.spend(STEPS_PER_LAUNCH + math.prod(launch.grid) * math.prod(launch.block) // 1024)
        regions = storages.regions(addresses)
        machine = Machine(kernel, launch, regions, np.arange(math.prod(launch.grid)), BUILDER.spend)
        try:
            machine.run(backwards=BUILDER.order == "backwards")
        except IllegalAccess as access:
            unknown = [x for x in addresses if x >> 32 and not any(abs(x - y.start) < y.size + GAP for y in regions)]
            if any(0 <= access.address - address < GAP for address in unknown):
                raise NeedsGpu(f"{launch.name} is given an address that no tensor's data_ptr() gave") from None
            raise
        finally:
            storages.held.clear()
        launch.lines_run.update(machine.lines_run())
        launch.loops_repeated.update(machine.loops_repeated())
        BUILDER.conflict = BUILDER.conflict or machine.memory.conflict

    with patch.object(torch.Tensor, "data_ptr", data_ptr), listening(run):
        yield

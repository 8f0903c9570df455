"""The most GPU memory that a call on fake tensors holds at once, from when each storage is made and freed."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

import torch

from kernelpro.intercept.internals import FakeTensor, TorchDispatchMode
from kernelpro.intercept.torch_calls import share_storage_id, storage_id, tensors_in
from kernelpro.intercept.triton_launches import map_tensors
from kernelpro.profilers.estimate.cost import round_up
from kernelpro.profilers.estimate.values import on_real_tensors

BLOCK_BYTES = 512  # PyTorch's allocator rounds up to this
Tree = TypeVar("Tree")


class Allocations(TorchDispatchMode):
    """What existed before the call is left out, and so is the workspace inside a PyTorch op."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = self._held_bytes = 0
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace == "prim" or func.is_view or not (results := tensors_in(result)):
            return result
        given = set(map(storage_id, tensors_in((args, kwargs))))
        for tensor in results:
            key = storage_id(tensor)
            if key not in given and key not in self._made and tensor.layout == torch.strided and tensor.is_cuda:
                storage = tensor.untyped_storage()
                self._made.add(key)
                self._hold(size := round_up(storage.nbytes(), BLOCK_BYTES))
                weakref.finalize(storage, self._hold, -size).atexit = False
        return result

    @property
    def made(self) -> frozenset[int]:
        return frozenset(self._made)

    def _hold(self, size: int) -> None:
        self._held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._held_bytes)

    def released(self, tree: Tree) -> Tree:
        """With look-alikes in place of the call's own tensors, so that a record of them does not keep them alive."""
        copies: dict[int, torch.Tensor] = {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, FakeTensor) or storage_id(tensor) not in self._made:
                return tensor
            if id(tensor) not in copies:
                storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")
                share_storage_id(storage, tensor)
                meta = torch.empty(0, dtype=tensor.dtype, device="meta")
                meta.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
                copies[id(tensor)] = FakeTensor(tensor.fake_mode, meta, tensor.fake_device)
            return copies[id(tensor)]

        with on_real_tensors():
            return map_tensors(copy, tree)

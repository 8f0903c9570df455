"""What a call needs of CUDA in order to run on fake tensors, on a machine that may have no GPU."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from kernelpro.hardware import Target
from kernelpro.hardware.multiprocessors import REGISTERS
from kernelpro.intercept.fake_cupy import fake_cupy

_CUDA, _META = 1, 14  # c10::DeviceType


@contextmanager
def fake_cuda() -> Iterator[None]:
    """Let fake "cuda" tensors be indexed and copied on a CPU build of PyTorch.

    Those calls take a device guard. PyTorch installs an idle one for fake tensors only in its CUDA builds, and has no
    Python call for it, so this lends CUDA the meta device's.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(cuDNN/MIOpen|data pointer of FakeTensor)")
        with nullcontext() if torch.backends.cuda.is_built() else _idle_device_guard():
            yield


@contextmanager
def _idle_device_guard() -> Iterator[None]:
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    previous, guards[_CUDA] = guards[_CUDA], guards[_META]
    try:
        with _FirstCard():
            yield
    finally:
        guards[_CUDA] = previous


class _FirstCard(TorchFunctionMode):
    """`.cuda()` and `.to("cuda")` ask the guard for the current card, and the meta device's would answer "meta"."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def numbered(given: Any) -> Any:
            return "cuda:0" if isinstance(given, str | torch.device) and str(given) == "cuda" else given

        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0].to("cuda:0", memory_format=kwargs.get("memory_format", torch.preserve_format))
        if function is torch.Tensor.to:
            return function(*map(numbered, args), **{name: numbered(given) for name, given in kwargs.items()})
        return function(*args, **kwargs)


def gpu_target(target: Target) -> GPUTarget:
    """Triton IR is the same for other vendors' chips, so they borrow Hopper's front end."""
    return GPUTarget("cuda", target.arch if target.kind == "cuda" else 90, 32)


@contextmanager
def fake_gpu(target: Target) -> Iterator[None]:
    """Answer what launch code asks of `torch.cuda` and of Triton's driver as `target` would."""
    card = gpu_target(target)
    properties = SimpleNamespace(
        name=target.name,
        major=card.arch // 10,
        minor=card.arch % 10,
        multi_processor_count=target.cores,
        total_memory=target.memory_bytes,
        L2_cache_size=target.l2_bytes,
        shared_memory_per_block_optin=target.shared_bytes,
        max_threads_per_multi_processor=target.core.warps * 32,
        regs_per_multiprocessor=REGISTERS,
        warp_size=32,
    )
    triton_properties = {
        "max_shared_mem": target.shared_bytes,
        "multiprocessor_count": target.cores,
        "max_num_regs": REGISTERS,
        "warpSize": 32,
    }
    triton_driver = SimpleNamespace(
        get_current_target=_returning(card),
        get_current_device=_returning(0),
        get_current_stream=_returning(0),
        get_active_torch_device=_returning(torch.device("cuda", 0)),
        utils=SimpleNamespace(get_device_properties=_returning(triton_properties)),
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": target.name,
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "synchronize": None,
        "current_stream": MagicMock(cuda_stream=0),
        "Stream": MagicMock(cuda_stream=0),
        "Event": MagicMock(),
        "stream": nullcontext(),
        "device": nullcontext(),
        "device_of": nullcontext(),
    }
    with ExitStack() as stack:
        stack.enter_context(fake_cuda())
        stack.enter_context(fake_cupy(target))
        stack.enter_context(patch.object(driver, "_active", triton_driver))
        stack.enter_context(patch.object(FakeTensor, "data_ptr", _address, create=True))
        stack.enter_context(patch.object(torch.cuda.amp.common, "amp_definitely_not_available", _returning(False)))
        for name, answer in answers.items():
            answering = _returning(answer)
            if isinstance(getattr(torch.cuda, name), type):  # a library imported meanwhile may write `Stream | None`
                answering = type(name, (), {"__new__": answering})
            stack.enter_context(patch.object(torch.cuda, name, answering))
        yield


def _returning(answer: Any) -> Any:
    return lambda *args, **kwargs: answer


_STORAGE_NUMBERS: dict[int, int] = {}


def _address(tensor: torch.Tensor) -> int:
    """Aligned, since Triton specialises on that. Storages lie a terabyte apart, so that none seems to overlap."""
    number = _STORAGE_NUMBERS.setdefault(tensor.untyped_storage()._cdata, len(_STORAGE_NUMBERS) + 1)
    return (number << 40) + int(tensor.storage_offset()) * tensor.element_size()

"""A fake GPU: all that launch code needs of CUDA, for a call on fake tensors or on CPU ones."""

from __future__ import annotations

import ctypes
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from kernelpro.hardware import Target
from kernelpro.hardware.multiprocessors import REGISTERS
from kernelpro.intercept.errors import NO_GRAPHS, NeedsGpu
from kernelpro.intercept.fake_cupy import fake_cupy
from kernelpro.intercept.fake_streams import Streams
from kernelpro.intercept.patching import SharedPatch
from kernelpro.records import CANDIDATE_FILE

_CUDA, _META = 1, 14  # c10::DeviceType


@contextmanager
def fake_cuda_tensors() -> Iterator[None]:
    """Let fake "cuda" tensors be indexed and copied on a CPU build of PyTorch.

    Those calls take a device guard. PyTorch installs an idle one for fake tensors only in its CUDA builds, and has no
    Python call for it, so this lends CUDA the meta device's.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(cuDNN/MIOpen|data pointer of FakeTensor)")
        with _FAKE_WEIGHTS_STAY_APART if torch.backends.cuda.is_built() else _idle_device_guard():
            yield


def _flattening_only_real_weights() -> AbstractContextManager[Any]:
    """cuDNN would be asked to lay a recurrent layer's weights out, and it needs the driver."""
    flatten = torch.nn.RNNBase.flatten_parameters

    def flatten_parameters(layer: torch.nn.RNNBase) -> None:
        if not any(isinstance(weight, FakeTensor) for weight in layer._flat_weights):
            flatten(layer)

    return patch.object(torch.nn.RNNBase, "flatten_parameters", flatten_parameters)


_FAKE_WEIGHTS_STAY_APART = SharedPatch(_flattening_only_real_weights)


@contextmanager
def fake_cuda_autocast() -> Iterator[None]:
    """With no GPU, `torch.autocast` would turn itself off for fake "cuda" tensors."""
    with (
        fake_cuda_tensors(),
        patch.object(torch.cuda.amp.common, "amp_definitely_not_available", _returning(False)),
        patch.object(torch.cuda, "is_bf16_supported", _returning(True)),
    ):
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
    return GPUTarget("cuda", 90 if target.simulated else target.arch, 32)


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
    streams = Streams()
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": target.name,
        "current_device": 0,
        "set_device": None,
        "is_current_stream_capturing": False,
        "default_stream": streams.default,
        "device_of": nullcontext(),
    }
    replacements = {
        **{name: _returning(answer) for name, answer in answers.items()},
        "is_available": lambda: _is_asked_by_candidate(),
        "device_count": lambda: int(_is_asked_by_candidate()),
        "device": _AnyDevice,
        "synchronize": lambda device=None: streams.pending.clear(),
        "current_stream": lambda device=None: streams.current,
        "set_stream": partial(setattr, streams, "current"),
        "stream": streams.use,
        "Stream": streams.kind,
        "Event": streams.kind,
        "_sleep": streams.sleep,
        **dict.fromkeys(("CUDAGraph", "graph", "make_graphed_callables", "graph_pool_handle"), _NoGraph),
    }
    with (
        fake_cuda_autocast(),
        fake_cupy(target),
        patch.object(driver, "_active", triton_driver),
        patch.object(FakeTensor, "data_ptr", _address, create=True),
        patch.multiple(torch.cuda, **replacements),
    ):
        yield


def _is_asked_by_candidate() -> bool:
    """PyTorch itself must not think that there is a GPU, or it would start the driver."""
    return sys._getframe(2).f_code.co_filename.endswith(CANDIDATE_FILE)


class _AnyDevice(nullcontext[None]):
    """A class, since a library that is imported meanwhile may write `torch.cuda.device | None`."""


class _NoGraph(torch.cuda.CUDAGraph):
    def __new__(cls, *args: Any, **kwargs: Any) -> _NoGraph:
        raise NeedsGpu(NO_GRAPHS)


def _returning(answer: Any) -> Any:
    return lambda *args, **kwargs: answer


_STORAGE_NUMBERS: dict[int, int] = {}


def _address(tensor: torch.Tensor) -> int:
    """Aligned, since Triton specialises on that. Storages lie a terabyte apart, so that none seems to overlap."""
    number = _STORAGE_NUMBERS.setdefault(tensor.untyped_storage()._cdata, len(_STORAGE_NUMBERS) + 1)
    return (number << 40) + int(tensor.storage_offset()) * tensor.element_size()

"""Let CPU tensors pass for CUDA ones, for code that checks `is_cuda` or says `device="cuda"`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

from kernelpro.intercept.patching import SharedPatch
from kernelpro.records import CANDIDATE_FILE

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/")
_ANSWERS = {"synchronize": None, "set_device": None, "current_device": 0, "is_bf16_supported": True}


def _is_cuda(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _Device(str):
    """It is "cpu" wherever PyTorch takes a device, and looks like "cuda:0" to anyone who asks."""

    type = "cuda"
    index = 0  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Device) or str(other).startswith(("cuda", "cpu"))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class CudaIsCpu(TorchFunctionMode):
    """An op sees `is_cuda` as true outside PyTorch. A candidate does so in its own file, and sees a CUDA `device`."""

    def __init__(self, is_candidate: bool = True) -> None:
        super().__init__()
        self.is_candidate = is_candidate

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__" and (attribute := getattr(function.__self__, "__name__", "")) in ("is_cuda", "device"):
            caller = sys._getframe(1).f_code.co_filename
            if self.is_candidate and caller.endswith(CANDIDATE_FILE):
                return attribute == "is_cuda" or _Device("cpu")
            if not self.is_candidate and attribute == "is_cuda" and not caller.startswith(_LIBRARIES):
                return True
        if name in ("cuda", "pin_memory", "record_stream"):
            return args[0].to(memory_format=kwargs["memory_format"]) if "memory_format" in kwargs else args[0]
        if name == "get_device" and self.is_candidate:
            return 0
        default = _device.CURRENT_DEVICE if function in _device._device_constructors() else None
        if _is_cuda(getattr(kwargs.get("generator"), "device", None)):  # only where there is a GPU
            kwargs = {**kwargs, "generator": None}
        if _is_cuda(default if kwargs.get("device") is None else kwargs["device"]):
            kwargs = {**kwargs, "device": "cpu"}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if name == "to" and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        return function(*args, **kwargs)


def cuda_for_candidate(device: Any) -> property:
    """In place of the property `device` of fake tensors, which no torch function mode sees."""

    def read(tensor: torch.Tensor) -> Any:
        return _Device("cpu") if sys._getframe(1).f_code.co_filename.endswith(CANDIDATE_FILE) else device.fget(tensor)

    return property(read, device.fset)


@contextmanager
def autocast_on_cpu() -> Iterator[None]:
    """`autocast("cuda")` applies to CPU tensors."""
    construct = torch.autocast.__init__

    def on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        construct(self, device_type, dtype, *args, **kwargs)

    with patch.object(torch.autocast, "__init__", on_cpu):
        yield


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return torch._C.Generator("cpu" if _is_cuda(device) else device)


@contextmanager
def _without_cuda_calls() -> Iterator[None]:
    answers: dict[str, Any] = {name: _returning(answer) for name, answer in _ANSWERS.items()}
    generator = _AnyGenerator("Generator", (), {})
    with (
        patch.multiple(torch, Generator=generator, set_default_device=_returning(None)),
        patch.multiple(torch.cuda, **answers),
    ):
        yield


_WITHOUT_CUDA_CALLS = SharedPatch(_without_cuda_calls)


@contextmanager
def cuda_on_cpu() -> Iterator[None]:
    """The op still sees `is_cuda` as true, so that it takes the branches that it would take on a GPU."""
    with nullcontext() if torch.cuda.is_available() else _WITHOUT_CUDA_CALLS, CudaIsCpu(is_candidate=False):
        yield


def _returning(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def call_layers_on_cpu(modules: Iterable[ModuleType]) -> None:
    """Have the layers that these modules define run under `cuda_on_cpu`, unless they are given fake CUDA tensors."""
    for module in modules:
        for kind in vars(module).values():
            is_layer = isinstance(kind, type) and issubclass(kind, torch.nn.Module)
            if is_layer and kind.__module__ == module.__name__ and not hasattr(kind.__call__, "__wrapped__"):
                kind.__call__ = _on_cpu(kind.__call__)


def _on_cpu(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def called(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            on_gpu = any(isinstance(x, torch.Tensor) and x.device.type == "cuda" for x in tree_leaves((args, kwargs)))
        with nullcontext() if on_gpu else cuda_on_cpu():
            return call(layer, *args, **kwargs)

    return called

"""Let CPU tensors pass for CUDA ones, in the eyes of a candidate that checks `is_cuda` or says `device="cuda"`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelpro.hardware import Target
from kernelpro.intercept.fake_cuda import fake_gpu
from kernelpro.intercept.patching import patch
from kernelpro.sandbox.interpreter import NotInterpretable
from kernelpro.sandbox.process.rpc import CANDIDATE_FILE

NO_GRAPHS = "CUDA graphs cannot be interpreted"


class _Device(str):
    """It is "cpu" wherever PyTorch takes a device, and looks like "cuda:0" to anyone who asks."""

    type = "cuda"
    index = 0  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Device) or str(other).startswith(("cuda", "cpu"))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _is_asked_by_candidate() -> bool:
    return sys._getframe(2).f_code.co_filename.endswith(CANDIDATE_FILE)


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda" else value


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        attribute = getattr(function.__self__, "__name__", "") if name == "__get__" else ""
        if attribute in ("is_cuda", "device") and _is_asked_by_candidate():
            return attribute == "is_cuda" or _Device("cpu")
        if name in ("cuda", "pin_memory", "record_stream"):
            return args[0]
        if name == "get_device":
            return 0
        if "device" in kwargs:
            kwargs = {**kwargs, "device": "cpu" if isinstance(kwargs["device"], int) else _on_cpu(kwargs["device"])}
        return function(*(map(_on_cpu, args) if name == "to" else args), **kwargs)


class _Streams:
    """Work runs at once, but each stream remembers what it would still have to wait for."""

    def __init__(self) -> None:
        self.pending: set[int] = set()
        self.numbers = itertools.count()
        # A class, since libraries that are imported meanwhile subclass it and write `Stream | None`.
        self.kind = type("Stream", (_Stream,), {"streams": self})
        self.current = self.default = self.kind()

    def sleep(self, cycles: int) -> None:
        self.pending.add(job := next(self.numbers))
        self.current.waits_for.add(job)

    @contextmanager
    def use(self, stream: _Stream | None) -> Iterator[None]:
        previous, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = previous


class _Stream:
    """Also serves as an event: a copy of what a stream was waiting for."""

    streams: _Streams

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_stream = next(self.streams.numbers)
        self.waits_for: set[int] = set()
        self._uses: list[AbstractContextManager[None]] = []

    def wait_stream(self, other: _Stream) -> None:
        self.waits_for |= other.waits_for

    wait_event = wait_stream

    def record(self, stream: _Stream | None = None) -> None:
        self.waits_for = set((stream or self.streams.current).waits_for)

    def record_event(self, event: _Stream | None = None) -> _Stream:
        event = event or type(self)()
        event.record(self)
        return event

    def wait(self, stream: _Stream | None = None) -> None:
        (stream or self.streams.current).wait_event(self)

    def synchronize(self) -> None:
        self.streams.pending -= self.waits_for

    def query(self) -> bool:
        return not self.waits_for & self.streams.pending

    def __enter__(self) -> _Stream:
        self._uses.append(self.streams.use(self))
        self._uses[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._uses.pop().__exit__(*exception)


class _NoGraph(torch.cuda.CUDAGraph):
    def __new__(cls, *args: Any, **kwargs: Any) -> _NoGraph:
        raise NotInterpretable(NO_GRAPHS)


def pretend_gpu(target: Target) -> ExitStack:
    """Makes `torch.cuda` answer as `target` would, until the stack closes. Tensors need `CudaIsCpu` as well."""
    streams, undo = _Streams(), ExitStack()
    undo.enter_context(fake_gpu(target))
    autocast = torch.autocast.__init__

    def autocast_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        autocast(self, device_type, dtype, *args, **kwargs)

    patch(undo, torch.autocast, "__init__", autocast_on_cpu)
    for name, answer in {
        "is_available": lambda: _is_asked_by_candidate(),
        "device_count": lambda: int(_is_asked_by_candidate()),
        "set_device": lambda device: None,
        "synchronize": lambda device=None: streams.pending.clear(),
        "current_stream": lambda device=None: streams.current,
        "default_stream": lambda device=None: streams.default,
        "set_stream": partial(setattr, streams, "current"),
        "stream": streams.use,
        "Stream": streams.kind,
        "Event": streams.kind,
        "_sleep": streams.sleep,
        **dict.fromkeys(("CUDAGraph", "graph", "make_graphed_callables", "graph_pool_handle"), _NoGraph),
    }.items():
        patch(undo, torch.cuda, name, answer)
    return undo

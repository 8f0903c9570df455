"""The hooked methods of Triton and of CUDA graphs. Each is replaced only here, however many listen to it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.cuda import CUDAGraph
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

Onward = Callable[..., Any]  # takes the same arguments as the method, `self` included
Listener = Callable[..., Any]  # takes an `Onward`, and then the method's arguments


class Hook:
    """The latest listener hears of a call first. It passes the call on by calling `onward`, or answers it itself."""

    def __init__(self, owner: type, name: str) -> None:
        self._owner, self._name, self._lock = owner, name, threading.Lock()
        self._listeners: list[Listener] = []

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        with self._lock:
            if not self._listeners:
                self._original = vars(self._owner)[self._name]
                setattr(self._owner, self._name, lambda *args, **kwargs: self._chain()(*args, **kwargs))
            self._listeners.append(listener)
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)
                if not self._listeners:
                    setattr(self._owner, self._name, self._original)

    def _chain(self) -> Onward:
        onward = self._original
        for listener in self._listeners:
            onward = partial(listener, onward)
        return onward


DEFINITION = Hook(JITFunction, "__init__")  # @triton.jit
LAUNCH = Hook(JITFunction, "run")  # kernel[grid](...)
COMPILED_LAUNCH = Hook(CudaLauncher, "__call__")  # every launch that reaches the driver
AUTOTUNE = Hook(Autotuner, "run")
AUTOTUNE_TRIAL = Hook(Autotuner, "_bench")  # returns three quantiles of one configuration's time
GRAPH_BEGIN = Hook(CUDAGraph, "capture_begin")
GRAPH_END = Hook(CUDAGraph, "capture_end")
GRAPH_REPLAY = Hook(CUDAGraph, "replay")

"""Catch the launches of `cupy.RawKernel` and `cupy.RawModule`, without importing CuPy for code that does not."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest.mock import patch

DEFAULT_SHARED_BYTES = 48 << 10  # what a kernel may take before it asks for more
_DEFINITION = re.compile(r"__global__\s+(?:(?:void|static|inline|__\w+__\s*\([^{;]*?\))\s+)+(?!__)(\w+)\s*\(")


@dataclass(frozen=True)
class Source:
    """C++ and how to build it, or the `image` of a file that is built already."""

    code: str = ""
    options: tuple[str, ...] = ()
    backend: str = "nvrtc"
    name_expressions: tuple[str, ...] = ()
    image: bytes = b""


@dataclass(frozen=True, eq=False)
class CudaLaunch:
    source: Source
    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Any, ...]
    shared_bytes: int  # dynamic
    allowed_shared_bytes: int
    stream: int


Listener = Callable[[CudaLaunch, Callable[[], None]], None]  # calls the second argument to let the launch go on
_listeners: list[Listener] = []


def kernel_names(text: str) -> list[str]:
    """The CUDA kernels that a Python file spells out, if CuPy is there to launch them."""
    return list(dict.fromkeys(_DEFINITION.findall(text))) if "cupy" in sys.modules else []


class _AfterImport:
    """A finder that lets the others find CuPy, and then calls `change` on it."""

    def __init__(self, change: Callable[[Any], None]) -> None:
        self.change = change

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == "cupy" else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: Any) -> None:
                execute(module)
                self.change(module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


@contextmanager
def once_imported(patches: Callable[[Any], Sequence[tuple[Any, str, Any]]]) -> Iterator[None]:
    """Replace each (owner, attribute, value) that `patches` lists for CuPy, as soon as something imports it."""
    with ExitStack() as undo:

        def change(cupy: Any) -> None:
            for owner, name, value in patches(cupy):
                undo.enter_context(patch.object(owner, name, value))

        if sys.modules.get("cupy"):
            change(sys.modules["cupy"])
        else:
            sys.meta_path.insert(0, finder := _AfterImport(change))
            undo.callback(sys.meta_path.remove, finder)
        yield


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """The latest listener hears of a launch first. Kernels made before any listened are not heard."""
    _listeners.append(listener)
    try:
        with once_imported(_replacements):
            yield
    finally:
        _listeners.remove(listener)


def _replacements(cupy: Any) -> list[tuple[Any, str, Any]]:
    def compile_program(*arguments: Any) -> None:
        """A frame of this file on the stack tells the sandbox that the candidate is being built, and is not hung."""
        by_nvrtc(*arguments)

    nvrtc, by_nvrtc = cupy.cuda.nvrtc, cupy.cuda.nvrtc.compileProgram
    return [(cupy, "RawKernel", raw_kernel), (cupy, "RawModule", RawModule), (nvrtc, "compileProgram", compile_program)]


class RawKernel:
    """CuPy's own classes are written in C and cannot be patched. The real one is made when it is first needed."""

    def __init__(self, source: Source, name: str, make: Callable[[], Any]) -> None:
        self.source, self.name, self._make = source, name, make
        self.max_dynamic_shared_size_bytes = DEFAULT_SHARED_BYTES
        self.preferred_shared_memory_carveout = -1

    @cached_property
    def _real(self) -> Any:
        self._applied = {"max_dynamic_shared_size_bytes": DEFAULT_SHARED_BYTES, "preferred_shared_memory_carveout": -1}
        return self._make()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real, name)

    @property
    def kernel(self) -> RawKernel:
        return self

    def compile(self, log_stream: Any = None) -> None:
        """Its first launch does."""

    def __call__(self, grid: Any, block: Any, args: Any, shared_mem: int = 0, stream: Any = None) -> None:
        def run() -> None:
            real = self._real
            for name, applied in self._applied.items():
                if (wanted := getattr(self, name)) != applied:
                    setattr(real, name, wanted)
                    self._applied[name] = wanted
            real(grid, block, args, shared_mem=shared_mem, stream=stream)

        handle = (stream or sys.modules["cupy"].cuda.get_current_stream()).ptr
        allowed = self.max_dynamic_shared_size_bytes
        launch = CudaLaunch(self.source, self.name, grid, block, tuple(args), shared_mem, allowed, handle)
        onward: Callable[[], None] = run
        for listener in _listeners:
            onward = partial(listener, launch, onward)
        onward()


def raw_kernel(code: str, name: str, options: tuple[str, ...] = (), backend: str = "nvrtc", **flags: Any) -> RawKernel:
    make = partial(sys.modules["cupy"]._core.RawKernel, code, name, options, backend, **flags)
    return RawKernel(Source(code, options, backend), name, make)


class RawModule:
    def __init__(self, **settings: Any) -> None:
        image = Path(settings["path"]).read_bytes() if settings.get("path") else b""
        if image:  # the candidate's file may be gone by the first launch
            with tempfile.NamedTemporaryFile(suffix=Path(settings["path"]).suffix, delete=False) as copy:
                copy.write(image)
            settings["path"] = copy.name
        real = self._real = sys.modules["cupy"]._core.RawModule(**settings)
        self._source = Source(real.code or "", real.options, real.backend, real.name_expressions or (), image)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real, name)

    def compile(self, log_stream: Any = None) -> None:
        """The first launch of one of its kernels does."""

    def get_function(self, name: str) -> RawKernel:
        return RawKernel(self._source, name, partial(self._real.get_function, name))

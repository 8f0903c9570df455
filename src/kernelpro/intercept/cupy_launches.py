"""Catch the launches of `cupy.RawKernel` and `cupy.RawModule`, without importing CuPy for code that does not."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from kernelpro.intercept.errors import CudaBuildError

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
    lines_run: set[str] = field(default_factory=set)  # of the source, filled in by whatever interprets the launch
    loops_repeated: set[str] = field(default_factory=set)  # likewise, the lines of those that took a second step


def as_passed(argument: Any) -> np.ndarray:
    """The value that CuPy hands to the kernel."""
    memory = argument.data if hasattr(argument, "shape") and not isinstance(argument, torch.Tensor) else argument
    pointer = getattr(memory, "ptr", None)
    if argument is None or pointer is not None:
        return np.asarray(pointer or 0, np.uint64)
    if not isinstance(argument, int | float | complex | np.generic | np.ndarray) or np.size(argument) != 1:
        raise CudaBuildError(f"CuPy cannot pass a {type(argument).__name__} to a kernel; for a tensor, pass data_ptr()")
    return np.asarray(argument)


def addresses_in(launch: CudaLaunch) -> list[int]:
    """Every 64-bit word of the arguments. An address may sit inside a structure, such as a tensor map."""
    passed = [as_passed(argument).tobytes() for argument in launch.arguments]
    return [word for data in passed for word in np.frombuffer(data, np.uint64, len(data) // 8).tolist()]


def check_arguments(launch: CudaLaunch, wanted: Sequence[int]) -> None:
    """Against the parameters' bytes. CuPy checks nothing. The low bytes of a wider integer are right."""
    if len(launch.arguments) != len(wanted):
        raise CudaBuildError(f"{launch.name} has {len(wanted)} parameters, and is given {len(launch.arguments)}")
    for number, (value, size) in enumerate(zip(map(as_passed, launch.arguments), wanted, strict=True), 1):
        if value.nbytes < size or (value.nbytes > size and value.dtype.kind == "f"):
            raise CudaBuildError(
                f"parameter {number} of {launch.name} has {size} bytes, and is given a {value.dtype} of {value.nbytes};"
                " pass a NumPy scalar of the parameter's type"
            )


def check_limit(launch: CudaLaunch, needed: int, limit: int, resource: str) -> None:
    if min(*launch.grid, *launch.block) < 1:
        raise CudaBuildError(f"{launch.name} is launched with the grid {launch.grid} and the block {launch.block}")
    if needed > limit:
        raise CudaBuildError(f"{launch.name} needs {needed} {resource}, against a limit of {limit}")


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
def listening(listener: Listener, last: bool = False) -> Iterator[None]:
    """Unless it is to be `last`, the latest listener hears first. Kernels made before any listened are not heard."""
    _listeners.insert(0 if last else len(_listeners), listener)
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

"""Catch Triton launches, with the code that each one runs."""

from __future__ import annotations

import copy
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map
from triton._C.libtriton import ir
from triton._utils import type_canonicalisation_dict
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction, create_function_from_signature

from kernelpro.hardware import Target
from kernelpro.intercept.fake_gpu import gpu_target
from kernelpro.intercept.hooks import AUTOTUNE, AUTOTUNE_TRIAL, COMPILED_LAUNCH, LAUNCH, Onward
from kernelpro.intercept.torch_calls import Contents, unknown_contents

FIRST_VALUE = 9  # of a launcher's arguments: after the grid, the stream, the function, two of metadata and two hooks
AUTOTUNE_TRIALS = 6  # configurations compiled for one autotuned launch; each costs about a second


@dataclass(frozen=True, eq=False)
class Launch:
    name: str
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # by parameter name, as passed
    values: tuple[Any, ...]  # the run-time arguments, in the order of the IR function's arguments
    ttir: str
    cubin: bytes | None
    warps: int
    stages: int
    shared_bytes: int
    ttgir: str = ""
    tensor_memory_columns: int = 0
    kernel: Any = None
    contents: Contents = unknown_contents
    ptx: str = ""

    @property
    def programs(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]


def tensor_of(value: Any) -> torch.Tensor | None:
    """The tensor that a launch's argument is, or that it describes or reinterprets."""
    tensor = getattr(value, "base", value)
    return tensor if isinstance(tensor, torch.Tensor) else None


def map_tensors(function: Callable[[Any], Any], tree: Any, kind: type = torch.Tensor) -> Any:
    """`tree` with `function` applied to each tensor, also to one that an argument describes or reinterprets."""

    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            return function(leaf)
        if isinstance(getattr(leaf, "base", None), kind):
            leaf = copy.copy(leaf)
            leaf.base = function(leaf.base)
        return leaf

    return tree_map(mapped, tree)


@dataclass(frozen=True)
class _Code:
    ttir: str
    cubin: bytes | None
    warps: int
    stages: int
    shared_bytes: int
    ttgir: str
    compiled: Any  # what Triton's own launch returns


_CODE: WeakKeyDictionary[JITFunction, dict[str, _Code]] = WeakKeyDictionary()


@contextmanager
def compiling_only(
    target: Target, binaries: bool, on_launch: Callable[[Launch], None], time_of: Callable[[Launch], float]
) -> Iterator[None]:
    """Launches are compiled for `target` and not run. An autotuner picks its configuration by `time_of`."""
    trials: list[list[Launch]] = []

    def run(onward: Onward, kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        backend = make_backend(gpu_target(target))
        kwargs["debug"] = kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug
        bound, specialization, options = _bind(kernel, backend, args, kwargs)
        known, key = _CODE.setdefault(kernel, {}), str((backend.target, binaries, specialization, options))
        if key not in known:
            parsed, *typed = kernel._pack_args(backend, kwargs, bound, specialization, options)
            kernel.create_binder()  # sets the kernel's ASTSource, which Gluon replaces
            known[key] = (_binary if binaries else _front_end)(kernel.ASTSource(kernel, *typed), backend, parsed)
        code = known[key]
        if not warmup:
            launch = _launch(kernel, grid, bound, specialization, code)
            _check_limits(launch, target)
            if launch.programs:
                (trials[-1].append if trials else on_launch)(launch)
        return code.compiled

    def bench(onward: Onward, tuner: Autotuner, /, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        if binaries and config not in tuner.configs[:: -(-len(tuner.configs) // AUTOTUNE_TRIALS)]:
            return [1e30] * 3  # behind every one that was tried, ahead of those that cannot run
        trials.append([])
        try:
            if config.pre_hook:
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            return [sum(map(time_of, trials[-1]))] * 3
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
            return [float("inf")] * 3
        finally:
            trials.pop()

    def tune(onward: Onward, tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        """A choice made by estimate must not outlive the dry run."""
        with patch.object(tuner, "cache", {}), patch.object(tuner, "cache_results", False):
            return onward(tuner, *args, **kwargs)

    with LAUNCH.listening(run), AUTOTUNE.listening(tune), AUTOTUNE_TRIAL.listening(bench):
        yield


@dataclass(frozen=True)
class DirectLaunch:
    """A call of a compiled kernel's launcher that does not come from `kernel[grid](...)`."""

    compiled: Any
    grid: tuple[int, int, int]
    values: tuple[Any, ...]  # one for each of the kernel's parameters; a pointer may be a plain address

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.compiled.src.signature, self.values, strict=False))


@contextmanager
def direct_launches(hook: Callable[[DirectLaunch, Callable[[], None]], None]) -> Iterator[None]:
    """`hook` gets each, and a function that runs it, also if the launcher was looked up long before."""
    state = threading.local()

    def run(onward: Onward, kernel: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
        outer, state.is_indirect = getattr(state, "is_indirect", False), True
        try:
            compiled = onward(kernel, *args, **kwargs)
        finally:
            state.is_indirect = outer
        if isinstance(launcher := getattr(compiled, "_run", None), CudaLauncher):
            launcher.kernel = weakref.ref(compiled)
        return compiled

    def call(onward: Onward, launcher: Any, *args: Any) -> None:
        compiled = None if getattr(state, "is_indirect", False) or 0 in args[:3] else _kernel_of(launcher)
        if compiled is None:
            return onward(launcher, *args)
        return hook(DirectLaunch(compiled, args[:3], args[FIRST_VALUE:]), lambda: onward(launcher, *args))

    with LAUNCH.listening(run), COMPILED_LAUNCH.listening(call):
        yield


def _kernel_of(launcher: Any) -> Any:
    """None for a kernel of Inductor's, which is a library call like any other."""
    if not hasattr(launcher, "kernel"):  # Triton keeps no way back from a launcher
        launcher.kernel = lambda: None
        for compiled in (x for x in gc.get_objects() if type(x) is CompiledKernel):
            module = getattr(getattr(compiled.src, "fn", None), "__module__", "torch.")
            if isinstance(compiled._run, CudaLauncher) and not module.startswith("torch."):
                compiled._run.kernel = weakref.ref(compiled)
    return launcher.kernel()


@contextmanager
def watching(on_launch: Callable[[Launch], None]) -> Iterator[None]:
    """Launches run as usual, on the GPU, and are reported too."""

    def run(onward: Onward, kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = onward(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if compiled is not None and not warmup:
            report(kernel, compiled, grid, args, kwargs)
        return compiled

    def direct(launch: DirectLaunch, onward: Callable[[], None]) -> None:
        onward()
        kinds = launch.compiled.src.signature
        arguments = [_pointed_to(x, kinds[name]) for name, x in launch.arguments.items()]
        report(launch.compiled.src.fn, launch.compiled, launch.grid, arguments, {})

    def report(kernel: JITFunction, compiled: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> None:
        bound, specialization, _ = _bind(kernel, make_backend(compiled.metadata.target), args, kwargs)
        launch = _launch(kernel, grid, bound, specialization, _code_of(compiled))
        if launch.programs:
            on_launch(launch)

    def listener(metadata: Any) -> None:
        """While there is one, kernel files leave their replays aside, and so pass tensors and not addresses."""

    listeners = triton.knobs.runtime.launch_enter_hook
    with ExitStack() as stack:
        stack.enter_context(LAUNCH.listening(run))
        stack.enter_context(direct_launches(direct))
        if hasattr(listeners, "add"):
            listeners.add(listener)
            stack.callback(listeners.remove, listener)
        yield


def _pointed_to(value: Any, kind: Any) -> Any:
    """For a plain address: a tensor with no memory, as long as the rest of the allocation there."""
    if not (isinstance(value, int) and isinstance(kind, str) and kind.startswith("*")):
        return value
    dtypes = (x for x in vars(torch).values() if isinstance(x, torch.dtype))
    names = {type_canonicalisation_dict.get(str(x).removeprefix("torch.")): x for x in dtypes}
    dtype, size = names.get(kind.lstrip("*k"), torch.uint8), 0
    for segment in torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else ():
        for block in segment["blocks"]:
            size = max(size, block["address"] + block["size"] - value) if block["address"] <= value else size
    with _disable_current_modes():
        return torch.empty((size or 1 << 40) // dtype.itemsize, dtype=dtype, device="meta")


def _bind(kernel: JITFunction, backend: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)


def _binary(source: ASTSource, backend: Any, options: Any) -> _Code:
    return _code_of(triton.compile(source, target=backend.target, options=options.__dict__))


def _code_of(compiled: Any) -> _Code:
    facts, texts = compiled.metadata, compiled.asm
    ttir = texts.get("ttir") or texts["source"]  # Gluon starts below Triton IR
    return _Code(ttir, texts["cubin"], facts.num_warps, facts.num_stages, facts.shared, texts["ttgir"], compiled)


def _front_end(source: ASTSource, backend: Any, options: Any) -> _Code:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    module = source.make_ir(backend.target, options, generators, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    return _Code(str(stages["ttir"](module, {})), None, options.num_warps, options.num_stages, 0, "", None)


def _launch(kernel: JITFunction, grid: Any, bound: dict[str, Any], specialization: Any, code: _Code) -> Launch:
    x, y, z = (*map(int, grid(bound) if callable(grid) else grid), 1, 1)[:3]
    kinds = tuple(kind for kind, _ in specialization)
    values = tuple(_run_time_values(tuple(bound.values()), kinds, lowered="!tt.tensordesc" not in code.ttir))
    name = code.compiled.name if code.compiled else kernel.__name__
    facts = (code.ttir, code.cubin, code.warps, code.stages, code.shared_bytes, code.ttgir)
    columns = getattr(code.compiled.metadata, "tmem_size", 0) if code.compiled else 0
    ptx = code.compiled.asm.get("ptx", "") if code.compiled else ""
    return Launch(name, (x, y, z), bound, values, *facts, columns or 0, kernel, ptx=ptx)


def _run_time_values(value: Any, kind: Any, lowered: bool) -> Iterator[Any]:
    """Flatten arguments as Triton does. Before Hopper it lowers a tensor descriptor to a pointer and its sizes."""
    if isinstance(kind, tuple):
        for element, element_kind in zip(value, kind, strict=True):
            yield from _run_time_values(element, element_kind, lowered)
    elif kind.startswith("tensordesc"):
        sizes = (*value.shape, *value.strides)
        yield from (value.base, *sizes, value.padding == "nan", *sizes) if lowered else (value, *sizes)
    elif kind != "constexpr":
        yield value


def _check_limits(launch: Launch, target: Target) -> None:
    if target.simulated:
        return
    limits = (
        (launch.shared_bytes, target.shared_bytes, "shared memory"),
        (launch.tensor_memory_columns, target.features.tensor_memory_columns, "tensor memory"),
        (launch.warps * 32, 1024, "threads"),
        (launch.grid[0], 2**31 - 1, "programs along the grid's first axis"),
        (max(launch.grid[1:]), 65535, "programs along the grid's second or third axis"),
    )
    for needed, limit, resource in limits:
        if needed > limit:
            raise OutOfResources(needed, limit, resource)

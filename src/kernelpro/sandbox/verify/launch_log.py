"""Count a candidate's kernel launches, note which of each kernel's switches they set, and turn them off."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import torch
import triton.language as tl

from kernelpro.intercept import hooks
from kernelpro.intercept.cupy_launches import CudaLaunch, listening
from kernelpro.intercept.hooks import Onward
from kernelpro.intercept.internals import JITFunction, unwrap_constexpr, without_dispatch_modes
from kernelpro.intercept.torch_calls import tensors_in
from kernelpro.intercept.triton_launches import DirectLaunch, direct_launches
from kernelpro.records import CANDIDATE_FILE
from kernelpro.sandbox.interpreter import IllegalAccess
from kernelpro.sandbox.verify.arithmetic_modes import is_real

NUMBER = r"\b\d+(LL)?\b"
SEVERAL_PROGRAMS = "with several programs along"
WILD_VALUES = (torch.nan, torch.inf, -torch.inf, 1e-4, -1e-4)


@dataclass(frozen=True)
class Launched:
    name: str
    switches: frozenset[str] = frozenset()
    integers: frozenset[int] = frozenset()
    only_copies: bool = False
    loops: frozenset[str] = frozenset()  # of a CUDA kernel that was interpreted: those that took a second step


class LaunchLog:
    """Hears of Triton's launches and of CuPy's."""

    def __init__(self) -> None:
        self.defined: list[str] = []
        self.launches: list[Launched] = []
        self.replays = 0
        self.enabled = True
        self.detailed = True  # off while timing
        self.looks_for_copies = False
        self.before_launch: Callable[[], None] = lambda: None
        self._capturing = False
        self._copying: set[JITFunction] = set()
        self._graphs: dict[int, list[Launched]] = {}

    def launch(self, launched: Launched, run: Callable[[], Any]) -> Any:
        if not self.enabled:
            return None
        self.before_launch()
        try:
            result = run()
        except IllegalAccess as access:
            access.integers = tuple(launched.integers)
            raise
        self.launches.append(launched)
        return result

    def install(self) -> ExitStack:
        undo = ExitStack()
        undo.enter_context(listening(self._cuda))
        for hook, listener in (
            (hooks.DEFINITION, self._define),
            (hooks.LAUNCH, self._run),
            (hooks.GRAPH_BEGIN, self._begin_capture),
            (hooks.GRAPH_END, self._end_capture),
            (hooks.GRAPH_REPLAY, self._replay),
        ):
            undo.enter_context(hook.listening(listener))
        undo.enter_context(direct_launches(self._direct))
        return undo

    def _define(self, construct: Onward, kernel: JITFunction, function: Any, *args: Any, **kwargs: Any) -> None:
        construct(kernel, function, *args, **kwargs)
        if function.__code__.co_filename.endswith(CANDIDATE_FILE):
            self.defined.append(function.__name__)

    def _run(self, run: Onward, kernel: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
        launch, grid = partial(run, kernel, *args, **kwargs), kwargs["grid"]
        if kwargs["warmup"] or (not callable(grid) and 0 in grid):
            return launch()
        if not self.detailed:
            return self.launch(Launched(kernel.__name__), launch)
        arguments = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
        arguments |= dict(zip(kernel.arg_names, args, strict=False))
        arguments |= {name: kwargs[name] for name in kernel.arg_names if name in kwargs}
        copies = self.looks_for_copies and not self._capturing and _only_copies(partial(run, kernel), args, kwargs)
        self._copying.update([kernel] if copies else [])
        switches = _switches(kernel, arguments) | _axes(
            kernel.__name__, grid(dict(arguments)) if callable(grid) else grid
        )
        launched = Launched(kernel.__name__, switches, _integers(arguments.values()), copies)
        return self.launch(launched, launch)

    def _direct(self, launch: DirectLaunch, run: Callable[[], None]) -> None:
        source = launch.compiled.src
        if not self.detailed:
            self.launch(Launched(source.fn.__name__), run)
            return
        arguments = launch.arguments
        integers = _integers(x for name, x in arguments.items() if not str(source.signature[name]).startswith("*"))
        # Whatever is passed for a compile-time constant, the kernel has the value that it was compiled with.
        arguments |= {source.fn.arg_names[path[0]]: x for path, x in source.constants.items() if len(path) == 1}
        copies = self.looks_for_copies and source.fn in self._copying
        self.launch(Launched(source.fn.__name__, _switches(source.fn, arguments), integers, copies), run)

    def _cuda(self, launch: CudaLaunch, run: Callable[[], None]) -> None:
        """Each line that runs is a switch, or on a GPU each build. CuPy's current stream may not be torch's."""
        if not self.detailed:
            self.launch(Launched(launch.name), run)
            return
        build = f"{launch.name} (build {hash(launch.source) % 16**6:06x})"
        integers = frozenset(int(x) for x in launch.arguments if isinstance(x, Integral) and abs(int(x)) < 2**32)
        stream = None
        if launch.stream != torch.cuda.current_stream().cuda_stream and torch.cuda.is_available():
            stream = torch.cuda.ExternalStream(launch.stream) if launch.stream else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            self.launch(Launched(launch.name, frozenset([build]), integers), run)
        if launch.lines_run:  # sizes that are written into the source do not make it another line
            lines = frozenset(f"{launch.name} with `{re.sub(NUMBER, 'N', line)}`" for line in launch.lines_run)
            loops = frozenset(f"`{re.sub(NUMBER, 'N', line)}` of {launch.name}" for line in launch.loops_repeated)
            self.launches[-1] = Launched(launch.name, lines | _axes(launch.name, launch.grid), integers, loops=loops)

    def _begin_capture(self, begin: Onward, graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        self._graphs[id(graph)], self.launches, self._capturing = self.launches, [], True

    def _end_capture(self, end: Onward, graph: Any) -> None:
        self._graphs[id(graph)], self.launches, self._capturing = self.launches, self._graphs[id(graph)], False
        end(graph)

    def _replay(self, replay: Onward, graph: Any) -> None:
        self.before_launch()
        replay(graph)
        self.replays += 1
        self.launches.extend(self._graphs.get(id(graph), ()))


def _integers(values: Iterable[Any]) -> frozenset[int]:
    return frozenset(value for value in values if type(value) is int and abs(value) < 2**63)


def _axes(name: str, grid: Iterable[Any]) -> frozenset[str]:
    """A grid's first axis has one program only in a kernel that is tiny at that size."""
    sizes = dict(zip("xyz", grid, strict=False))
    return frozenset(f"{name} {SEVERAL_PROGRAMS} {axis}" for axis in "yz" if sizes.get(axis, 1) > 1)


def _switches(kernel: JITFunction, arguments: dict[str, Any]) -> frozenset[str]:
    """What selects the code that runs, as opposed to its sizes: flags, and the outcome of each compile-time `if`."""
    name = kernel.__name__
    constants = {p.name: unwrap_constexpr(arguments.get(p.name)) for p in kernel.params if p.is_constexpr}
    found = {
        f"{name} (line {kernel.starting_line_number})",
        *(f"{name} with {key}=None" for key, value in arguments.items() if value is None),
    }
    for key, value in constants.items():
        if isinstance(value, bool | str | JITFunction) or (isinstance(value, tl.dtype) and value.is_floating()):
            found.add(f"{name} with {key}={getattr(value, '__name__', value)}")
    if "_conditions" not in vars(kernel):
        tests = [node.test for node in ast.walk(kernel.parse()) if isinstance(node, ast.If | ast.IfExp)]
        kernel._conditions = {text: compile(text, name, "eval") for text in map(ast.unparse, tests)}
    for text, condition in kernel._conditions.items():
        if set(condition.co_names) <= constants.keys():
            with suppress(Exception):  # it is guarded by an outer condition
                found.add(f"{name} with `{text}` {bool(eval(condition, dict(constants)))}")
    return frozenset(found)


def _only_copies(run: Onward, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the kernel, tried on scratch tensors of wild values, leaves each one as it was or as another was."""
    tensors = tensors_in((args, kwargs))
    is_simple = all(
        isinstance(value, torch.Tensor) or not hasattr(value, "base") for value in (*args, *kwargs.values())
    )
    if not is_simple or len({(t.numel(), t.dtype) for t in tensors}) != 1 or not is_real(tensors[0]):
        return False
    if any(t.untyped_storage().nbytes() != t.nbytes for t in tensors) or tensors[0].numel() < len(WILD_VALUES):
        return False
    generator = torch.Generator(tensors[0].device)  # the op may be about to draw from the default one
    with without_dispatch_modes():
        scratch = {
            t.data_ptr(): t.new_empty(t.numel(), dtype=torch.float32).cauchy_(0, 10, generator=generator).to(t.dtype)
            for t in tensors
        }
        for values in scratch.values():
            values[: len(WILD_VALUES)] = torch.tensor(WILD_VALUES)
        before = [values.clone() for values in scratch.values()]

        def swapped(value: Any) -> Any:
            return scratch[value.data_ptr()] if isinstance(value, torch.Tensor) else value

        run(*map(swapped, args), **{name: swapped(value) for name, value in kwargs.items()})
        return all(any(torch.allclose(new, old, 0, 0, equal_nan=True) for old in before) for new in scratch.values())

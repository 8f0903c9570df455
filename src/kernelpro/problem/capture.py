"""Capture a problem's forward as graphs, without allocating its inputs."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from io import StringIO
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.problem.autocast import autocasting
from kernelpro.problem.blame import blaming
from kernelpro.problem.graph import Graph, Op, Value
from kernelpro.problem.opfile import Instance, Problem
from kernelpro.problem.recorder import Recorder
from kernelpro.problem.scalars import value_of
from kernelpro.problem.tracer import Tracer
from kernelpro.records import InputError

MOST_REAL_ELEMENTS = 1 << 24
_PATCHING = threading.RLock()
_RUN_BEFORE: set[tuple[str, int]] = set()


@dataclass(frozen=True)
class Capture:
    """The model's own graph; or, if it cannot be captured, those of the outermost submodules that can."""

    graphs: tuple[Graph, ...]
    failure: str | None = field(default=None, compare=False)
    ops: tuple[Op, ...] = field(default=(), compare=False)  # all that the model was seen to run
    tensors: tuple[Value, ...] = field(default=(), compare=False)  # its inputs and weights


def capture(problem: Problem, like: Capture | None = None, changes: Mapping[str, Any] | None = None) -> Capture:
    """`like` says which integers are symbolic. `changes` gives other shapes or numbers to some of the sources."""
    with quietly():
        instance = problem.unallocated("cuda" if torch.cuda.is_available() else "cpu")
    return capture_instance(problem, instance, like, changes)


@contextmanager
def quietly() -> Iterator[None]:
    with _PATCHING, redirect_stdout(StringIO()), warnings.catch_warnings(action="ignore"):
        yield


def capture_instance(
    problem: Problem, instance: Instance, like: Capture | None = None, changes: Mapping[str, Any] | None = None
) -> Capture:
    """Its tensors may be real: they are neither read nor changed."""
    with quietly():
        earlier = {graph.path: graph for graph in like.graphs} if like else {}
        tracers: list[Tracer] = []

        def traced(path: str, args: Any, kwargs: Any) -> Graph | None:
            """If it fails, the last loop that was rolled may be the cause."""
            unrolled: set[tuple[str, int]] = set()
            while True:
                module, changed = instance.model.get_submodule(path), {} if path else changes or {}
                tracers.append(tracer := Tracer(problem, module, path, earlier.get(path), changed, unrolled))
                if (graph := tracer.run(args, kwargs)) or path in earlier or not tracer.rolling.tried:
                    return graph
                unrolled.add(tracer.rolling.tried[-1])

        try:
            with blaming(problem.path, "forward()"):
                graph = traced("", instance.inputs, {})
        except InputError as error:
            if like or not isinstance(error.__cause__, Exception) or not _runs_for_real(problem, instance):
                raise
            graph, tracers[-1].failure = None, f"{error} when run without values"
        whole = tracers[-1]
        if fresh := whole.execution.installed_code() - _RUN_BEFORE:  # a library sets itself up in its first call
            _RUN_BEFORE.update(fresh)
            return capture_instance(problem, instance, like, changes)
        graphs = [graph] if graph else []
        for path, (args, kwargs) in {} if graph else whole.calls.items():
            if path and not any(path.startswith(f"{outer.path}.") for outer in graphs):
                with suppress(Exception):  # its arguments came of a made-up value, or a hook would have changed them
                    graphs += filter(None, [traced(path, args, kwargs)])
    tensors = (*whole.inputs.values(), *whole.weights.values())
    return Capture(tuple(graphs), whole.failure, tuple(whole.recorder.ops), tensors)


def _runs_for_real(problem: Problem, unallocated: Instance) -> bool:
    """Tells a fault of the op from a limit of fake tensors, where the op is small enough to try."""
    tensors = [*unallocated.model.state_dict().values(), *tree_leaves(unallocated.inputs)]
    if not unallocated.fake_mode or sum(x.numel() for x in tensors if isinstance(x, torch.Tensor)) > MOST_REAL_ELEMENTS:
        return False
    run_for_real(problem)
    return True


def run_for_real(problem: Problem) -> None:
    with _PATCHING, redirect_stdout(StringIO()), blaming(problem.path, "forward()"), torch.no_grad():
        model, inputs = problem.model(), problem.inputs()
        with autocasting("cpu", problem.autocast_dtype):
            model(*inputs)


def expand(op: Op, scale: int = 1) -> Graph | None:
    """`op` as torch's own decomposition of it, with every size but 1 multiplied by `scale`."""
    from torch._decomp import decomposition_table

    recorder = Recorder(FakeTensorMode())
    inputs: dict[str, Value] = {}

    def stand_in(value: Value) -> torch.Tensor:
        tensor = torch.empty([size if size == 1 else size * scale for size in value.shape], dtype=value.dtype)
        inputs[str(value.id)] = recorder.declare(tensor)
        return tensor

    try:
        with _PATCHING:
            with torch.inference_mode(), recorder.fake_mode:
                tensors = {value: stand_in(value) for value in dict.fromkeys(op.tensors())}
            given = tree_map_only(Value, tensors.get, {name: value_of(x) for name, x in op.arguments.items()})
            keywords = {
                argument.name: given.pop(argument.name)
                for argument in op.overload._schema.arguments
                if argument.kwarg_only
            }
            with torch.inference_mode(), recorder.fake_mode, recorder:
                result = op.overload.decompose(*given.values(), **keywords)
                if result is NotImplemented:
                    result = decomposition_table[op.overload](*given.values(), **keywords)
        results = tuple(map(recorder.value, tree_leaves(result)))
    except Exception:  # no decomposition, or none for these arguments: the op stays a PyTorch call
        return None
    ops = tuple(replace(part, line=op.line) for part in recorder.ops)
    return None if recorder.guesses else Graph("", "", inputs, {}, {}, {}, {}, (), ops, results, {})

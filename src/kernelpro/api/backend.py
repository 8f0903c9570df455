"""`torch.compile(model, backend="kernelpro")`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
import triton
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext
from torch.fx import GraphModule

from kernelpro.api import whole_graph
from kernelpro.api.graphs import Group, Pass, copy_of, described_arguments, trace
from kernelpro.api.machine import find_target
from kernelpro.api.model_record import published, rows_of, with_graph
from kernelpro.api.options import Options
from kernelpro.api.region_search import RegionSearch
from kernelpro.problem.blame import first_line
from kernelpro.records import InputError
from kernelpro.report.model_result import GraphResult, ModelResult, Runs

Function = Callable[..., Any]


@dataclass(eq=False)
class Traced:
    """One graph from Dynamo."""

    result: GraphResult
    with_kernels: Function | None = None
    passes: list[Pass] = field(default_factory=list)

    @property
    def groups(self) -> list[Group]:
        return [group for one in self.passes for group in one.groups]


class Backend:
    """Compiles the graphs of one model, and keeps its result."""

    def __init__(self, options: Options, result: ModelResult | None = None, mode: str | None = None) -> None:
        self.options, self.mode, self.search = options, mode, RegionSearch(options)
        self.result = result or ModelResult("model", "unchanged", settings=options.settings)
        self._has_warned = False

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Function:
        graph = self.traced(module, example_inputs)
        written = _written_arguments() if graph.with_kernels else set()
        self.tune([graph])
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in example_inputs):
            return self._on_gpu(graph, module, example_inputs, written)
        return self._on_cpu(graph, module)

    def traced(self, module: GraphModule, example_inputs: Sequence[Any]) -> Traced:
        arguments = described_arguments(module)
        try:
            found = trace(module, example_inputs, find_target(self.options.target), self.options.precision)
        except RestartAnalysis:
            raise
        except Exception as error:
            reason = f"it could not be traced: {first_line(error)}"
            return Traced(GraphResult(self.options.key(module.code), arguments, "original", reason))
        ops = [
            (x.phase, x.op and (x.op.family, x.op.sizes, x.op.is_dynamic), x.ops)
            for one in found.passes
            for x in one.groups
        ]
        return Traced(
            GraphResult(self.options.key(ops), arguments, "kernels", eager_ms=found.eager_ms),
            found.function,
            found.passes,
        )

    def tune(self, graphs: Sequence[Traced]) -> None:
        found = self.search.tune([graph.groups for graph in graphs])
        functions = {group: self.search.function_for(group, tuned) for group, tuned in found.items()}
        for graph in graphs:
            for one in graph.passes:
                one.use({group: function for group, function in functions.items() if function})
            if graph.groups or graph.result.reason:
                self.result = with_graph(self.result, graph.result, rows_of(graph.groups, found))
        machine = next((tuned.result.machine for tuned in found.values() if tuned.result), self.result.machine)
        result = replace(self.result, machine=machine, ending=self.search.ending, seconds=self.search.seconds)
        self.result = published(result, self.options.cache)

    def warn_of_no_gpu(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = (
                "The model is not on a GPU, so it runs as written. To try its kernels, use kernelpro.interpreted()."
            )
            warnings.warn(message, stacklevel=2)

    def _on_cpu(self, graph: Traced, module: GraphModule) -> Function:
        rehearsals = [graph.with_kernels] * _is_first_call_fake()

        def run(*arguments: Any) -> Any:
            if graph.with_kernels and (rehearsals or triton.knobs.runtime.interpret):
                rehearsals.clear()
                return graph.with_kernels(*arguments)
            if graph.with_kernels:
                self.warn_of_no_gpu()
            return module.forward(*arguments)

        return torch.compiler.disable(run)

    def _on_gpu(self, graph: Traced, module: GraphModule, example_inputs: Sequence[Any], written: set[int]) -> Function:
        """The first call checks and times the whole graph, and settles what runs from then on."""
        functions: dict[str, Function] = {"eager": module.forward}
        try:
            functions["compile"] = torch._TorchCompileInductorWrapper(self.mode, None, None)(
                copy_of(module), example_inputs
            )
        except RestartAnalysis:
            raise
        except Exception as error:
            self._settle(graph, "original", f"torch.compile failed on it, with {first_line(error)}")
            return module.forward
        if not graph.with_kernels:
            self._settle(graph, "torch.compile", graph.result.reason)
            return functions["compile"]
        functions["kernels"] = graph.with_kernels
        rehearsals, chosen = [functions["compile"]] * _is_first_call_fake(), list[Function]()

        def run(*arguments: Any) -> Any:
            if rehearsals:
                rehearsals.pop()(*arguments)
                return functions["kernels"](*arguments)
            if not chosen:
                if torch.cuda.is_current_stream_capturing():
                    return functions["compile"](*arguments)
                chosen.append(functions[self._compare(graph, functions, arguments, written)])
            return chosen[0](*arguments)

        return torch.compiler.disable(run)

    def _compare(
        self, graph: Traced, functions: Mapping[str, Function], arguments: Sequence[Any], written: set[int]
    ) -> str:
        try:
            measurement, reason = whole_graph.compare(functions, arguments, written, self.options.precision)
        except (Exception, KeyboardInterrupt) as error:  # such as running out of memory
            self._settle(graph, "torch.compile", f"it could not be checked as a whole, because of {first_line(error)}")
            return "compile"
        if reason:
            spread_ms = measurement.baseline_spreads_ms["compile"]
            measurement = replace(measurement, time_ms=measurement.baselines_ms["compile"], spread_ms=spread_ms)
        graph.result = replace(graph.result, measurement=measurement)
        self._settle(graph, "torch.compile" if reason else "kernels", reason)
        return "compile" if reason else "kernels"

    def _settle(self, graph: Traced, runs: Runs, reason: str | None) -> None:
        settled = replace(graph.result, runs=runs, reason=reason)
        self.result = published(with_graph(self.result, settled), self.options.cache)


def _written_arguments() -> set[int]:
    """Of the graph that AOTAutograd has just traced."""
    inputs = TracingContext.get().fw_metadata.input_info  # type: ignore[union-attr]
    return {place for place, info in enumerate(inputs) if info.mutates_data or info.mutates_metadata}


def _is_first_call_fake() -> bool:
    """Under DDP, Dynamo splits a graph, and calls what AOTAutograd made of each part once to learn its outputs."""
    return bool(TracingContext.get().fakify_first_call)


_BACKENDS: dict[tuple[int, str | None], tuple[Any, Backend]] = {}


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Function:
    """Dynamo passes the same `options` with every graph of one `torch.compile`, which is how they share a result."""
    if (key := (id(options), mode)) not in _BACKENDS:
        known = [option.name for option in fields(Options)]
        if unknown := [name for name in options or () if name not in known]:
            raise InputError(f"kernelpro has no option {unknown[0]!r}; choose from {', '.join(known)}")
        _BACKENDS[key] = options, Backend(Options(**options or {}), mode=mode)
    return _BACKENDS[key][1](module, example_inputs)

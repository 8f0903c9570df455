"""`torch.compile(model, backend="kernelpro")`."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
import triton
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext
from torch.fx import GraphModule

from kernelpro.api import whole_graph
from kernelpro.api.folder import REPORT, RESULT
from kernelpro.api.graphs import Group, Pass, copy_of, described_arguments, trace
from kernelpro.api.machine import find_target, this_machine
from kernelpro.api.options import Options
from kernelpro.api.region_search import RegionSearch, Tuned, say
from kernelpro.problem.blame import first_line
from kernelpro.records import InputError
from kernelpro.report import files, wording
from kernelpro.report.model_result import GraphResult, ModelResult, RegionResult, with_totals
from kernelpro.report.pages import model_page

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
    """Compiles the graphs of one model, and keeps its result. Without a folder, the first graph names one."""

    def __init__(self, options: Options, result: ModelResult | None = None, mode: str | None = None) -> None:
        self.options, self.mode, self.search = options, mode, RegionSearch(options)
        self.result = result or ModelResult("model", "unchanged", settings=options.settings)
        self._has_warned = False

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Function:
        graph = self.traced(module, example_inputs)
        written = _written_arguments() if graph.with_kernels else None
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
                self._record(graph.result, _rows(graph.groups, found))
        used = [tuned.result for tuned in found.values() if tuned.result and tuned.kernel_file]
        searches = {result.folder: result for result in used}.values()
        self._publish(
            verified_on=next((result.verified_on for result in used), self.result.verified_on),
            candidates=self.result.candidates + sum(result.candidates for result in searches),
            generated_kernels=self.result.generated_kernels + sum(result.generated_kernels for result in searches),
        )

    def _record(self, graph: GraphResult, rows: Sequence[RegionResult] | None = None) -> None:
        """A graph that is compiled again replaces its earlier record."""
        graphs, regions = list(self.result.graphs), self.result.regions
        place = next((n for n, other in enumerate(graphs) if other.key == graph.key), len(graphs))
        graphs[place : place + 1] = [graph]
        if rows is not None:
            regions = (*(x for x in regions if x.graph != place), *(replace(x, graph=place) for x in rows))
        self.result = replace(self.result, graphs=tuple(graphs), regions=regions)

    def _publish(self, **changes: Any) -> None:
        if not (self.result.graphs or self.result.folder.name):
            return
        search, folder = self.search, self.result.folder
        folder = folder if folder.name else self.options.cache / f"model-{self.result.graphs[0].key}"
        ending = "interrupted" if search.is_interrupted else "time-limit" if search.ran_out else "budget"
        machine = self.result.machine if self.result.machine.versions else _machine()
        known = {"folder": folder, "ending": ending, "seconds": search.seconds, "machine": machine}
        self.result = with_totals(replace(self.result, **known, **changes))
        try:
            with files.writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            files.write_json(folder / RESULT, self.result)
            files.write_text(folder / REPORT, model_page(self.result))
            say(f"{wording.explain_model(self.result)} See {folder / REPORT}")
        except InputError as error:
            say(str(error))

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

    def _on_gpu(self, graph: Traced, module: GraphModule, example_inputs: Sequence[Any], written: Any) -> Function:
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

    def _compare(self, graph: Traced, functions: Mapping[str, Function], arguments: Sequence[Any], written: Any) -> str:
        try:
            measurement, reason = whole_graph.compare(functions, arguments, written)
        except (Exception, KeyboardInterrupt) as error:  # such as running out of memory
            self._settle(graph, "torch.compile", f"it could not be checked as a whole, because of {first_line(error)}")
            return "compile"
        if reason:
            spread_ms = measurement.baseline_spreads_ms["compile"]
            measurement = replace(measurement, time_ms=measurement.baselines_ms["compile"], spread_ms=spread_ms)
        graph.result = replace(graph.result, measurement=measurement)
        self._settle(graph, "torch.compile" if reason else "kernels", reason)
        return "compile" if reason else "kernels"

    def _settle(self, graph: Traced, runs: Any, reason: str | None) -> None:
        self._record(replace(graph.result, runs=runs, reason=reason))
        self._publish()


def _machine() -> Any:
    with torch.utils._python_dispatch._disable_current_modes():
        return this_machine()


def _written_arguments() -> set[int]:
    """Of the graph that AOTAutograd has just traced."""
    inputs = TracingContext.get().fw_metadata.input_info  # type: ignore[union-attr]
    return {place for place, info in enumerate(inputs) if info.mutates_data or info.mutates_metadata}


def _is_first_call_fake() -> bool:
    """Under DDP, Dynamo splits a graph, and calls what AOTAutograd made of each part once to learn its outputs."""
    return bool(TracingContext.get().fakify_first_call)


def _rows(groups: Sequence[Group], found: Mapping[Group, Tuned]) -> list[RegionResult]:
    rows, total_ms = [], sum(group.eager_ms for group in groups) or 1
    alike: dict[Any, list[Group]] = defaultdict(list)  # each layer's cache may have a symbol of its own for its length
    for group in groups:
        alike[(group.phase, group.op.family, group.op.sizes) if group.op else group].append(group)
    for group, *others in alike.values():
        modules = tuple(module for x in (group, *others) for module in x.modules)
        eager_ms, matmul_ms = (sum(getattr(x, name) for x in (group, *others)) for name in ("eager_ms", "matmul_ms"))
        figures = group.ops, eager_ms / total_ms, eager_ms, matmul_ms
        row = RegionResult(0, group.phase, modules[0], modules, *figures, reason=group.reason)
        if tuned := found.get(group):
            row = replace(row, kernel_file=tuned.kernel_file and str(tuned.kernel_file), reason=tuned.reason)
        if tuned and tuned.result:
            row = replace(row, folder=str(tuned.result.folder))
        if tuned and tuned.result and group.op and tuned.shapes == group.op.shapes:
            row = replace(row, timing=tuned.result.timing, speedup=tuned.result.speedup)
        rows.append(row)
    return sorted(rows, key=lambda row: -row.share)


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

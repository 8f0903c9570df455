"""result.json for a whole model: its graphs, and what became of each of their regions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from kernelpro.records import Finding, Measurement, Timing
from kernelpro.report.result import Result, Status, speedups, status_of

Phase = Literal["inference", "forward", "backward"]
Runs = Literal["kernels", "torch.compile", "original"]


@dataclass(frozen=True)
class RegionResult:
    """All the equal regions of one graph, or all of its ops of one kind that are in no region."""

    graph: int  # its place in `graphs`
    phase: Phase
    module: str  # the path of the first of `modules`
    modules: tuple[str, ...]  # for each of them, the module that runs its most expensive op
    ops: tuple[str, ...]
    share: float  # of the graph's time in eager PyTorch, estimated
    eager_ms: float  # of all of them together, estimated
    matmul_ms: float = 0.0  # the part of that in matmuls, convolutions and attention
    kernel_file: str | None = None
    reason: str | None = None  # why it has no kernel file
    folder: str | None = None  # of its search
    candidates: int = 0
    generated_kernels: int = 0
    timing: Timing | None = None  # of `speedup`
    speedup: dict[str, float | None] = field(default_factory=dict)  # empty if it was tuned at other sizes


@dataclass(frozen=True)
class GraphResult:
    """One graph that Dynamo captured, with its backward pass if it has one."""

    key: str
    arguments: str  # the shapes of its inputs, without the weights
    runs: Runs
    reason: str | None = None  # why it does not run the kernels
    measurement: Measurement | None = None  # on a GPU, of the whole graph as it runs
    eager_ms: float = 0.0  # estimated


@dataclass(frozen=True)
class ModelResult(Result):
    graphs: tuple[GraphResult, ...] = ()
    regions: tuple[RegionResult, ...] = ()
    folder: Path = Path()  # holds result.json and report.html


def with_totals(result: ModelResult) -> ModelResult:
    """The figures for one call of each graph: measured if any graph was, and otherwise summed from the regions'."""
    used = [x for x in result.regions if x.kernel_file and result.graphs[x.graph].runs == "kernels"]
    measured = [graph.measurement for graph in result.graphs if graph.measurement]
    total = _summed(measured) if measured else _estimated(result) if used else None
    status: Status = "unchanged"
    if measured:
        is_gain = any(graph.measurement and graph.runs == "kernels" for graph in result.graphs)
        status = "improved" if is_gain and total and status_of(total) == "improved" else "no_gain"
    elif used:
        status = "unmeasured"
    reasons = dict.fromkeys(graph.reason for graph in result.graphs if graph.reason)
    return replace(
        result,
        status=status,
        verified_on=None if not used else "gpu" if result.machine.gpu else "interpreter",
        candidates=sum({x.folder: x.candidates for x in result.regions}.values()),
        generated_kernels=sum({x.folder: x.generated_kernels for x in used}.values()),
        timing=total.timing if total else None,
        time_ms=total.time_ms if total else None,
        spread_ms=total.spread_ms if total else None,
        speedup=speedups(total) if total else {"eager": None, "compile": None},
        baselines_ms=total.baselines_ms if total else {},
        generated_share=sum(x.eager_ms for x in used) / sum(x.eager_ms for x in result.regions) if used else None,
        library_calls=tuple(dict.fromkeys(op for x in result.regions if x not in used for op in x.ops)),
        findings=tuple(Finding("graph", "warning", f"A graph runs without kernels: {text}.") for text in reasons),
    )


def _summed(measured: Sequence[Measurement]) -> Measurement:
    names = [name for name in ("eager", "compile") if all(name in x.baselines_ms for x in measured)]
    return Measurement(
        "measured",
        sum(x.time_ms for x in measured),
        sum(x.spread_ms for x in measured),
        {name: sum(x.baselines_ms[name] for x in measured) for name in names},
        {name: sum(x.baseline_spreads_ms[name] for x in measured) for name in names},
    )


def _estimated(result: ModelResult) -> Measurement | None:
    """A region with no gain of its own counts as no faster. Gains that were measured do not go into an estimate."""
    if any(x.timing == "measured" for x in result.regions):
        return None
    time_ms = sum(x.eager_ms / ((x.kernel_file and x.speedup.get("eager")) or 1) for x in result.regions)
    return Measurement("estimated", time_ms, baselines_ms={"eager": sum(x.eager_ms for x in result.graphs)})

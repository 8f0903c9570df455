"""A whole model's result, which grows as its graphs are compiled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelpro.api.folder import REPORT, RESULT
from kernelpro.api.graphs import Group
from kernelpro.api.region_search import Tuned, say
from kernelpro.records import InputError
from kernelpro.report import files, wording
from kernelpro.report.model_result import GraphResult, ModelResult, RegionResult, with_totals
from kernelpro.report.pages import model_page


def with_graph(result: ModelResult, graph: GraphResult, rows: Sequence[RegionResult] | None = None) -> ModelResult:
    """A graph that is compiled again replaces its earlier record. Without `rows`, it keeps its regions."""
    graphs, regions = list(result.graphs), result.regions
    place = next((n for n, other in enumerate(graphs) if other.key == graph.key), len(graphs))
    graphs[place : place + 1] = [graph]
    if rows is not None:
        regions = (*(x for x in regions if x.graph != place), *(replace(x, graph=place) for x in rows))
    return replace(result, graphs=tuple(graphs), regions=regions)


def rows_of(groups: Sequence[Group], found: Mapping[Group, Tuned]) -> list[RegionResult]:
    """The largest first."""
    alike: dict[Any, list[Group]] = defaultdict(list)  # each layer's cache may have a symbol of its own for its length
    for group in groups:
        alike[(group.phase, group.op.family, group.op.sizes) if group.op else group].append(group)
    total_ms = sum(group.eager_ms for group in groups) or 1
    return sorted((_row(x, total_ms, found.get(x[0])) for x in alike.values()), key=lambda row: -row.share)


def _row(groups: Sequence[Group], total_ms: float, tuned: Tuned | None) -> RegionResult:
    first, modules = groups[0], tuple(module for group in groups for module in group.modules)
    eager_ms, matmul_ms = sum(group.eager_ms for group in groups), sum(group.matmul_ms for group in groups)
    row = RegionResult(0, first.phase, modules[0], modules, first.ops, eager_ms / total_ms, eager_ms, matmul_ms)
    if not (tuned and tuned.result and first.op):
        return replace(row, reason=tuned.reason if tuned else first.reason)
    row = replace(row, folder=str(tuned.result.folder), reason=tuned.reason, candidates=tuned.result.candidates)
    if tuned.kernel_file:
        row = replace(row, kernel_file=str(tuned.kernel_file), generated_kernels=tuned.result.generated_kernels)
    is_own_figure = tuned.shapes == first.op.shapes
    return replace(row, timing=tuned.result.timing, speedup=tuned.result.speedup) if is_own_figure else row


def published(result: ModelResult, cache: Path) -> ModelResult:
    """Writes result.json and report.html. A result that has no folder yet gets one from its first graph."""
    if not (result.graphs or result.folder.name):
        return result
    folder = result.folder if result.folder.name else cache / f"model-{result.graphs[0].key}"
    result = with_totals(replace(result, folder=folder))
    try:
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / RESULT, result)
        files.write_text(folder / REPORT, model_page(result))
        say(f"{wording.explain_model(result)} See {folder / REPORT}")
    except InputError as error:
        say(str(error))
    return result

"""report.html. Pages are single files that fetch nothing, and every value in them is escaped."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from functools import cache
from os.path import relpath
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from kernelpro.agents.exchanges import Exchange
from kernelpro.agents.ranking import outcome
from kernelpro.hardware import Target
from kernelpro.records import Node
from kernelpro.report import charts, wording
from kernelpro.report.model_result import ModelResult
from kernelpro.report.result import Result
from kernelpro.search.lessons import Lesson


def render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)


def run_page(
    result: Result,
    nodes: Sequence[Node],
    lessons: Sequence[Lesson],
    target: Target,
    exchanges: Mapping[int, Exchange] | None = None,
) -> str:
    sources = {node.id: node.candidate.source for node in nodes}
    advice = {finding for node in nodes for finding in node.findings}  # shown with its node
    return render(
        "run.html",
        notes=[finding for finding in result.findings if finding not in advice],
        result=result,
        nodes=nodes,
        exchanges=exchanges or {},
        lessons={lesson.node: lesson.text for lesson in lessons},
        diffs={node.id: _diff(sources[node.parent], sources[node.id]) for node in nodes if node.parent},
        speedups={node.id: outcome(node).speedup for node in nodes},
        places=charts.tree_layout(nodes),
        progress=charts.progress(nodes),
        roofline=charts.roofline(result.steps, target),
    )


def model_page(result: ModelResult) -> str:
    return render("model.html", result=result, link=lambda path: quote(relpath(path, result.folder)))


def _diff(before: str, after: str) -> list[str]:
    return list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=2))[2:]


def _highlighted(source: str) -> Markup:
    return Markup(highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)))  # Pygments escapes it


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("kernelpro.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        figure=_figure,
        highlighted=_highlighted,
        counted=wording.counted,
        times=wording.times,
        percent=wording.percent,
        gigabytes=wording.gigabytes,
    )
    templates.globals.update(wording=wording, charts=charts)
    return templates

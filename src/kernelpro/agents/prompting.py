"""The prompts, which are the files in prompts/, and what they are filled from."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from kernelpro.agents.ranking import outcome
from kernelpro.agents.settings import Settings
from kernelpro.compiler.wrapper.support_code import without_support
from kernelpro.hardware import Target
from kernelpro.records import Finding, Measurement


@dataclass(frozen=True)
class Task:
    """What stays the same for a whole run, and so makes the cached prefix of every prompt."""

    name: str
    source: str  # of the op file
    target: Target
    settings: Settings
    machine: str = ""  # the versions, and the GPU if there is one
    inputs: tuple[str, ...] = ()
    reference: Measurement | None = None  # the profile of eager PyTorch


def render(prompt: str, **values: object) -> str:
    return re.sub(r"\n{4,}", "\n\n\n", _prompts().get_template(f"{prompt}.md").render(values)).strip()


def coder_rules(task: Task, brief: bool = False, with_answer: bool = True, with_tools: bool = False) -> str:
    """`brief` leaves out what a small context has no room for. An agent with tools needs no form of answer."""
    listings = {}
    if task.settings.backend == "cute":
        from kernelpro.compiler.backends import cuda
        from kernelpro.compiler.backends.cuda.launchers import example_source

        listings = {
            "launcher": cuda.launcher_source(),
            "gemm": cuda.gemm_source(),
            "example": example_source(),
            "grouped": example_source(grouped=True),
        }
    return render("coder", task=task, brief=brief, with_answer=with_answer, with_tools=with_tools, **listings)


def finding_line(finding: Finding) -> str:
    where = f" in {finding.kernel}" if finding.kernel else ""
    fix = f" Fix: {finding.fix}" if finding.fix else ""
    return f"- {finding.severity} {finding.rule}{where}: {finding.message}{fix}"


def fenced(code: str, language: str = "python") -> str:
    """No run of backticks in `code` can close the fence."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


@cache
def _prompts() -> Environment:
    prompts = Environment(
        loader=PackageLoader("kernelpro.agents", "prompts"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    prompts.filters.update(fenced=fenced, without_support=without_support, finding=finding_line, figure="{:.4g}".format)
    prompts.globals.update(outcome=outcome)
    return prompts

"""Live progress on standard error: a line for each candidate, above a status line if it is a terminal.

A log has no status line, so it gets a line for each stage until the first candidate has finished.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from kernelpro.agents.ranking import outcome
from kernelpro.cli.terminal import err, plain
from kernelpro.records import Node

if TYPE_CHECKING:
    from kernelpro.api import run

STARTING = "starting PyTorch and the sandbox"


def progress_bar() -> Progress:
    columns = SpinnerColumn(), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
    description = TextColumn("{task.description}", markup=False)
    return Progress(
        *columns, description, console=err, transient=True, redirect_stdout=False, disable=not err.is_terminal
    )


@contextmanager
def showing_progress(budget: int) -> Iterator[run.Watcher]:
    with progress_bar() as bar:
        task = bar.add_task(STARTING, total=budget)
        if not err.is_terminal:
            err.print(STARTING)

        def watch(progress: run.Progress) -> None:
            best = f"; best so far {_speed(progress.best)}" if progress.best else ""
            bar.update(task, completed=progress.candidates, description=plain(progress.stage + best).plain)
            if progress.node:
                line = describe(progress.node, is_best=progress.node == progress.best)
                err.print(line, soft_wrap=True)
            elif not (err.is_terminal or progress.candidates or progress.stage == "searching"):
                err.print(plain(progress.stage), soft_wrap=True)

        yield watch


def _speed(node: Node) -> str:
    if node.measurement is None:
        return "not timed"
    return f"{node.measurement.time_ms:.4g} ms {node.measurement.timing}, {outcome(node).speedup:.2f}x eager"


def describe(node: Node, is_best: bool) -> Text:
    if node.verdict.verdict == "accept":
        state = plain(_speed(node) + (", new best" if is_best else ""), "bold green" if is_best else "")
    else:
        rules = dict.fromkeys(finding.rule for finding in node.verdict.findings if finding.severity != "info")
        word = "rejected" if node.verdict.verdict == "reject" else "undecided"
        state = plain(f"{word}: {', '.join(rules)}", "red" if node.verdict.verdict == "reject" else "yellow")
    summary = plain(node.candidate.summary.partition("\n")[0], "dim")
    return Text.assemble(plain(f"{node.elapsed_s:4.0f} s  #{node.id:<3}", "dim"), state, "  ", summary)

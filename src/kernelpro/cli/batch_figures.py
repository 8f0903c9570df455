"""A batch's progress and its closing table."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpro.cli.figures import table
from kernelpro.cli.progress import progress_bar
from kernelpro.cli.terminal import err, out, plain
from kernelpro.kernelbench.batch_wording import level_figures, level_lists
from kernelpro.kernelbench.jobs import BatchEntry
from kernelpro.kernelbench.protocols import Protocol
from kernelpro.kernelbench.runner import Watcher
from kernelpro.kernelbench.summary import Summary


@contextmanager
def showing_batch(total: int, protocol: Protocol) -> Iterator[Watcher]:
    began, solved = time.monotonic(), list[BatchEntry]()
    with progress_bar() as bar:
        task = bar.add_task("starting workers", total=total)

        def watch(entry: BatchEntry | None, left: int) -> None:
            bar.update(task, completed=total - left, description=f"{protocol.name} protocol")
            if entry:
                solved.append(entry)
                speedup = protocol.speedup(entry.result)
                gain = f", {speedup:.2f}x {entry.result.timing}" if speedup else ""
                outcome = entry.error or entry.result.status + gain
                line = f"{total - left}/{total} {entry.op.folder}: {outcome} ({entry.wall_s:.0f} s)"
                err.print(plain(line, "red" if entry.result.status == "failed" else ""), soft_wrap=True)

        yield watch
    if solved:
        seconds = time.monotonic() - began
        err.print(f"Ran {len(solved)} of {total} in {seconds:.0f} s: {seconds / len(solved):.1f} s a problem")


def print_summary(summary: Summary, whereabouts: str) -> None:
    out.print(plain(summary.title, "bold"))
    figures = table("level", *summary.levels)
    for name, values in level_figures(summary).items():
        figures.add_row(name, *values)
    out.print(figures)
    for heading, problems in level_lists(summary).items():
        out.print(plain(f"{heading}: {', '.join(problems)}"), soft_wrap=True)
    out.print(plain(whereabouts), soft_wrap=True)

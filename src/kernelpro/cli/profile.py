from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from kernelpro.cli import options
from kernelpro.cli.terminal import err, out, plain, print_findings, print_json, working

if TYPE_CHECKING:
    from kernelpro.api.profile import KernelProfile, Profile

MOST_KERNELS = 20


def command(
    op: Annotated[Path | None, typer.Argument(metavar="[OP.PY]", help="Defines Model and get_inputs().")] = None,
    candidate: Annotated[Path | None, typer.Argument(metavar="[CANDIDATE.PY]", help="Defines ModelNew.")] = None,
    saved: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Read a saved ncu, nsys, torch.profiler or SASS file instead."),
    ] = None,
    target: options.TargetName = None,
    precision: options.PrecisionName = "match",
    sizes: options.Sizes = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what holds kernels back, and what to do about it."""
    from kernelpro import sandbox

    with working(as_json):
        values = options.parse_sizes(sizes)
        if op and not saved:
            sandbox.warm_up()
        from kernelpro.api.profile import profile

        found = profile(
            op, candidate, saved=saved, target=target, precision=precision, sizes=values, progress=_reporter(saved)
        )
    if as_json:
        print_json(found)
    else:
        _print(found)


def _reporter(saved: Path | None) -> Callable[[float], None]:
    """Prints a line for each tenth of a large file."""
    shown = set[int]()

    def report(share: float) -> None:
        if saved and (tenths := int(10 * share)) not in shown:
            shown.add(tenths)
            err.print(plain(f"Reading {saved.name}: {10 * tenths}%", "dim"))

    return report


def _print(found: Profile) -> None:
    from kernelpro.tools.diagnosis import ranked

    kernels = sorted(found.kernels, key=lambda kernel: -kernel.metrics.get("time_ms", 0))
    rows = [_row(kernel, found.timing) for kernel in kernels[:MOST_KERNELS]]
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    table = Table(title=plain(f"From {found.source}"), title_justify="left", box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="left" if column in ("kernel", "bound") else "right", overflow="fold")
    for row in rows:
        table.add_row(*(plain(row[column]) for column in columns))
    out.print(table if rows else plain("No kernel ran."))
    if len(kernels) > MOST_KERNELS:
        out.print(plain(f"and {len(kernels) - MOST_KERNELS} more kernels; --json lists them all", "dim"))
    out.print()
    findings = [replace(finding, kernel=_short(kernel.name)) for kernel in kernels for finding in kernel.findings]
    findings += found.findings
    print_findings(ranked(findings))
    if not any(finding.severity != "info" for finding in findings):
        unsure = "Inconclusive: most tools lack their metrics. `ncu --set full --csv --page raw` saves them all."
        out.print(plain("No warnings.", "green") if found.conclusive else plain(unsure, "yellow"), soft_wrap=True)
    for note in found.notes:
        out.print(plain(note, "dim"), soft_wrap=True)


def _row(kernel: KernelProfile, timing: str | None) -> dict[str, str]:
    def shown(metric: str, form: str) -> str:
        return format(kernel.metrics[metric], form) if metric in kernel.metrics else ""

    def uses(metric: str) -> str:
        return ("yes" if kernel.metrics[metric] else "no") if metric in kernel.metrics else ""

    return {
        "kernel": _short(kernel.name),
        "bound": kernel.bound + "?" * kernel.bound_guessed,
        f"ms\n{timing}": shown("time_ms", ".4g"),
        "DRAM": shown("dram", ".0%"),
        "occ.": shown("occupancy", ".0%"),
        "regs": shown("registers", ".0f"),
        "spill\nbytes": shown("local_bytes", ".0f"),
        "load\nbytes": shown("load_bytes", ".0f"),
        "fp64": uses("fp64_instructions"),
        "tensor\ncores": uses("tensor_instructions"),
    }


def _short(name: str) -> str:
    from kernelpro.profilers.readers.evidence import bare_name

    name = bare_name(name)
    return name if len(name) <= 60 else f"{name[:57]}..."

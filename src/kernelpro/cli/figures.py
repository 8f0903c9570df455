"""The closing tables of `optimize` and `check`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from rich import box
from rich.table import Table

from kernelpro.api.folder import OUTPUTS
from kernelpro.cli.terminal import out, plain, print_findings
from kernelpro.records import Measurement
from kernelpro.report.result import Machine, Result
from kernelpro.report.wording import (
    BASELINES,
    EARLY_ENDINGS,
    counted,
    explain_coverage,
    explain_idle,
    explain_memory,
    explain_status,
    explain_verification,
)

STEPS_SHOWN = 8
ONLY_IN_REPORT = ("library-calls", "no-sentence-model", "raw-metrics")  # and the findings of the profiler


def table(*headers: str) -> Table:
    """The first column is a name and the rest are figures."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, header in enumerate(headers):
        made.add_column(plain(header), justify="right" if position else "left", overflow="fold")
    return made


def print_times(name: str, timing: str, time_ms: float, spread_ms: float, others_ms: Mapping[str, float]) -> None:
    times = table("", f"ms ({timing})", f"speed-up over it ({timing})")
    times.add_row(plain(name, "bold"), f"{time_ms:.4g}" + (f" +- {spread_ms:.2g}" if spread_ms else ""), "")
    for other, ms in others_ms.items():
        gain = f"{ms / time_ms:.2f}x" if time_ms and other != "floor" else ""
        times.add_row(plain(BASELINES.get(other, other)), f"{ms:.4g}", plain(gain, "bold"))
    out.print(times)


def print_memory(figures: Result | Measurement) -> None:
    if text := explain_memory(figures):
        out.print(plain(text), soft_wrap=True)


def print_protections(machine: Machine) -> None:
    if missing := [name for name, in_force in machine.protections.items() if not in_force]:
        out.print(plain(f"The sandbox lacks these protections on this machine: {', '.join(missing)}.", "yellow"))


def print_result(result: Result, folder: Path) -> None:
    out.print(plain(f"{result.problem}: {result.status}. {explain_status(result)}", "bold"), soft_wrap=True)
    if result.timing and result.time_ms is not None:
        if result.settings.backward:
            out.print("Each time is that of the forward and the backward pass together.")
        others_ms = {**result.baselines_ms, "floor": result.floor_ms or 0.0}
        print_times(result.kernel_file, result.timing, result.time_ms, result.spread_ms or 0.0, others_ms)
        _print_steps(result)
        print_memory(result)
    if result.settings.objective == "energy" and result.energy:
        _print_energy(result)
    shown = [x for x in result.findings if x.saving_ms is None and x.rule not in ONLY_IN_REPORT]
    print_findings(shown)
    if result.verified_on:
        out.print(plain(f"{explain_verification(result)}\n{explain_coverage(result)}".strip()), soft_wrap=True)
    for advice in result.advice:
        out.print(plain(f"advice: {advice}", "cyan"), soft_wrap=True)
    print_protections(result.machine)
    if result.knowledge and result.knowledge.learnt:
        out.print(plain(f"Added to {result.knowledge.path}: {', '.join(result.knowledge.learnt)}"), soft_wrap=True)
    for model, usage in result.usage.items():
        out.print(plain(f"{model}: {usage}"), soft_wrap=True)
    ending = EARLY_ENDINGS.get(result.ending or "", "")
    written = ", ".join(sorted(path.name for path in folder.iterdir() if path.name in (*OUTPUTS, result.kernel_file)))
    line = f"{counted(result.candidates, 'candidate')} in {result.seconds:.0f} s{ending}. In {folder}: {written}"
    out.print(plain(line), soft_wrap=True)


def _print_steps(result: Result) -> None:
    steps = table("step", "runs as", "bound", f"ms ({result.timing})")
    slowest = sorted(result.steps, key=lambda step: -step.time_ms)
    for step in slowest[:STEPS_SHOWN]:
        time = f"{step.time_ms:.4g}" if step.time_ms else "not traced"
        steps.add_row(plain(step.name), "kernel" if step.generated else "PyTorch", step.bound, time)
    if rest := slowest[STEPS_SHOWN:]:
        steps.add_row(f"{len(rest)} more", "", "", f"{sum(step.time_ms for step in rest):.4g}")
    out.print(steps)


def _print_energy(result: Result) -> None:
    energy = table("", "node", f"ms ({result.timing})", "mJ (measured)", "mJ (proxy, for ranking only)")
    for role, figures in result.energy.items():
        millijoules = (f"{joules * 1e3:.4g}" if joules else "-" for joules in (figures.joules, figures.proxy_joules))
        energy.add_row(role, str(figures.node), f"{figures.time_ms:.4g}", *millijoules)
    out.print(energy, explain_idle(result))

"""What a result says about a definition's workloads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelpro.definitions.choosing import MADE_UP
from kernelpro.definitions.reading import Benchmark
from kernelpro.definitions.schema import Workload
from kernelpro.definitions.stored import missing_inputs
from kernelpro.definitions.workload_checks import COVERED, WorkloadCheck
from kernelpro.records import Finding

CHECKS_FILE = "workload_checks.json"
SHOWN = 3


def about_choice(benchmark: Benchmark, workload: Workload, is_resized: bool) -> Iterator[Finding]:
    sizes = f"{workload}{', before --set' * is_resized}"
    if workload.uuid == MADE_UP:
        message = f"No workloads were found for this {benchmark.format} definition, so one was made up: {sizes}."
        yield Finding("no-workloads", "warning", message, "Name their file with --workloads, or give sizes with --set.")
    else:
        message = f"This {benchmark.format} definition was optimised at workload {workload.uuid}: {sizes}."
        yield Finding("workload", "info", message)
    if (arguments := benchmark.definition.arguments) != list(benchmark.definition.inputs):
        message = f"The inputs are not listed as run() takes them ({', '.join(arguments)}), so it gets them by name."
        yield Finding("input-order", "warning", message, "Mend the definition: its evaluator passes them in order.")
    if missing := missing_inputs(benchmark, workload):
        message = f"The workload's tensor files are not there, so values were made up for {', '.join(missing)}."
        yield Finding("made-up-inputs", "warning", message, f"Download {workload.stored[missing[0]].path}.")


def about_checks(checks: Sequence[WorkloadCheck]) -> Iterator[Finding]:
    counts = {status: sum(check.status == status for check in checks) for status in COVERED}
    parts = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    message = f"The kernels run for {sum(counts.values())} of {len(checks)} workloads ({parts or 'none'}). "
    message += f"{CHECKS_FILE} lists them."
    yield Finding("workloads-covered", "info", message)
    if left := [check for check in checks if check.status == "fallback"]:
        fix = "To make kernels for one of them, name it with --workload."
        yield Finding("workloads-fallback", "warning", f"The reference runs in their place for {_listed(left)}.", fix)
    if left := [check for check in checks if check.status == "undecided"]:
        reason = left[0].reason.message if left[0].reason else ""
        yield Finding("workloads-undecided", "warning", f"They could not be verified for {_listed(left)}. {reason}")


def _listed(checks: Sequence[WorkloadCheck]) -> str:
    named = [f"{x.uuid} ({', '.join(f'{axis}={size}' for axis, size in x.axes.items())})" for x in checks[:SHOWN]]
    return ", ".join(named) + (f" and {len(checks) - SHOWN} more" if len(checks) > SHOWN else "")

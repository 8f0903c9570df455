"""Gather evidence about an op or a candidate. Their code runs only in the sandbox: profilers store the environment."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from pydantic import TypeAdapter

from kernelpro import sandbox
from kernelpro.api import profiled
from kernelpro.api.machine import find_target
from kernelpro.api.ops import load_candidate, load_op
from kernelpro.hardware import Target, default_target
from kernelpro.profilers import counters, live
from kernelpro.profilers.evidence import Evidence, Gathered
from kernelpro.profilers.saved import read_saved
from kernelpro.records import InputError, Measurement, Precision
from kernelpro.sandbox.launcher import python_command
from kernelpro.sandbox.site import CARD_UNAVAILABLE, Needs, require, this_site
from kernelpro.sandbox.turns import turn
from kernelpro.sandbox.workers import SILENT_PATIENCE, Failure, Worker
from kernelpro.tools import diagnosis

TIMEOUT_S = 1200


def gather(
    op: str | Path,
    candidate: str | Path | None,
    target: str | None,
    precision: Precision,
    sizes: Mapping[str, object] | None,
) -> Gathered:
    """Live if the target is this machine's GPU, and otherwise estimated."""
    name = None if candidate is None else f"{Path(candidate).stem}.py"
    chip = find_target(target)
    job = profiled.Job(load_op(op, sizes), name, chip, precision)
    with tempfile.TemporaryDirectory(prefix="kernelpro-", ignore_cleanup_errors=True) as folder:
        if candidate and name:
            Path(folder, name).write_text(load_candidate(candidate).source, encoding="utf-8")
        Path(folder, profiled.JOB).write_bytes(TypeAdapter(profiled.Job).dump_json(job))
        session = _Session(job, Path(folder))
        if not _is_here(chip):
            return session.estimated()
        sandbox.protections()  # finding them takes a turn of its own
        with turn(True, lambda: None):
            return session.live()


@dataclass(frozen=True)
class _Session:
    job: profiled.Job
    folder: Path

    def estimated(self) -> Gathered:
        target, answer = self.job.target, self._ask(profiled.Profiled.estimated, gpu=False)
        kernels, call = diagnosis.step_evidence(Measurement("estimated", 0, steps=answer.steps), target)
        how = f"checked on a simulated {target.name}" if target.ascend else f"compiled for {target.name}"
        source = f"kernels {how}" if target.ascend else f"compiled code for {target.name}"
        note = f"Nothing ran: kernels were {how}, and all times are estimates."
        return Gathered(source, kernels, [call] if answer.steps else [], (note,), answer.findings, is_estimate=True)

    def live(self) -> Gathered:
        """The roofline class of each step picks the tools, and ncu collects only what those read."""
        steps = self._ask(profiled.Profiled.observed, gpu=True).steps
        kernels, _ = diagnosis.step_evidence(Measurement("measured", 0, steps=steps), self.job.target)
        bounds = {kernel.bound for kernel in kernels} or {None}
        metrics = [metric for bound in bounds for tool in diagnosis.tools_for(bound) for metric in tool.metrics]
        wanted = counters.counters_for([*counters.CLASSIFYING, *metrics])
        source, notes = "compiled code", []
        try:
            counted = live.run_ncu(_program("one_call"), wanted, self.folder, self._run)
            kernels, source = _with_code(counted.kernels, kernels), counted.source
            if sum(kernel["launches"] for kernel in counted.kernels) >= live.MOST_LAUNCHES:
                notes.append(f"Counters cover the first {live.MOST_LAUNCHES} launches of the call.")
        except live.Unavailable as why:
            notes.append(f"No hardware counters: {why}. Kernels are judged by their code and their measured times.")
        if (timeline := self._timeline(notes)) is None:
            return Gathered(source, kernels, notes=tuple(notes))
        return Gathered(f"{source} and {timeline.source}", kernels, timeline.stretches, tuple(notes))

    def _timeline(self, notes: list[str]) -> Gathered | None:
        try:
            return live.run_nsys(_program("several_calls"), self.folder, self._run)
        except live.Unavailable as why:
            no_nsys = why
        try:
            traced = read_saved(self._written(profiled.TRACE))
        except (InputError, OSError):
            notes.append(f"No timeline: {no_nsys}, and torch.profiler saw nothing on the GPU.")
            return None
        notes.append(f"The timeline is torch.profiler's: {no_nsys}.")
        return traced

    def _run(self, command: Sequence[str]) -> subprocess.CompletedProcess[str]:
        readable = live.installation(Path(command[0]).name)
        return sandbox.run_confined(command, self.job.problem, self.folder, TIMEOUT_S, readable)

    def _ask(self, method: Callable[[profiled.Profiled], profiled.Answer], gpu: bool) -> profiled.Answer:
        confined = this_site().job(self.folder, Needs.of(self.job.problem), gpu)
        try:
            with Worker(confined, profiled.Profiled, self.job) as worker:
                if gpu:
                    require(worker, profiled.Profiled.start, CARD_UNAVAILABLE)
                return worker.call(TIMEOUT_S / SILENT_PATIENCE, method)
        except Failure as failure:
            blamed = "" if failure.cause == "bad-op" else f"{self.job.candidate or self.job.problem.path.name} "
            raise InputError(blamed + failure.message) from None

    def _written(self, name: str) -> Path:
        if (self.folder / name).is_symlink() or not (self.folder / name).is_file():
            raise FileNotFoundError(name)
        return self.folder / name


def _is_here(target: Target) -> bool:
    return torch.cuda.is_available() and default_target().name == target.name


def _program(function: str) -> tuple[str, ...]:
    return python_command(profiled.__name__, function)


def _with_code(counted: Sequence[Evidence], steps: Sequence[Evidence]) -> list[Evidence]:
    """Counters replace what was worked out, except for what only a Triton kernel's own code tells."""
    code = {step.name: step for step in steps}
    merged = []
    for kernel in counted:
        if own := code.get(kernel.name):
            extra = {metric: own[metric] for metric in ("local_bytes", "load_bytes") if metric in own}
            kernel = replace(kernel, metrics={**extra, **kernel.metrics}, lines={**kernel.lines, **own.lines})
        merged.append(kernel)
    return merged

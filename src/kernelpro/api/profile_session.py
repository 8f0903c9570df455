"""Gather evidence about an op or a candidate. Their code runs only in the sandbox: profilers store the environment."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import TypeAdapter

from kernelpro import sandbox
from kernelpro.api import profile_worker
from kernelpro.api.machine import find_target
from kernelpro.api.op_files import load_candidate, load_op
from kernelpro.hardware import Target, default_target
from kernelpro.profilers import collect
from kernelpro.profilers.readers import counters
from kernelpro.profilers.readers.evidence import Evidence, Gathered
from kernelpro.profilers.readers.saved import read_saved
from kernelpro.records import InputError, Measurement, Precision, Step
from kernelpro.sandbox.process.capabilities import CARD_UNAVAILABLE, Needs, require, this_site
from kernelpro.sandbox.process.gpu_lock import turn
from kernelpro.sandbox.process.rpc import SILENT_PATIENCE, Failure, Worker
from kernelpro.sandbox.process.spawn import python_command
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
    job = profile_worker.ProfileJob(load_op(op, sizes), name, chip, precision)
    with opened(job, load_candidate(candidate).source if candidate else None) as session:
        if not _is_here(chip):
            return session.estimated()
        sandbox.protections()  # finding them takes a turn of its own
        with turn(True, lambda: None):
            return session.live()


@contextmanager
def opened(job: profile_worker.ProfileJob, source: str | None) -> Iterator[Session]:
    with tempfile.TemporaryDirectory(prefix="kernelpro-", ignore_cleanup_errors=True) as folder:
        if source and job.candidate:
            Path(folder, job.candidate).write_text(source, encoding="utf-8")
        Path(folder, profile_worker.JOB).write_bytes(TypeAdapter(profile_worker.ProfileJob).dump_json(job))
        yield Session(job, Path(folder))


@dataclass(frozen=True)
class Session:
    job: profile_worker.ProfileJob
    folder: Path

    def estimated(self) -> Gathered:
        target, answer = self.job.target, self._ask(profile_worker.ProfileWorker.estimated, gpu=False)
        kernels, call = diagnosis.step_evidence(Measurement("estimated", 0, steps=answer.steps), target)
        how = f"checked on a simulated {target.name}" if target.simulated else f"compiled for {target.name}"
        source = f"kernels {how}" if target.simulated else f"compiled code for {target.name}"
        note = f"Nothing ran: kernels were {how}, and all times are estimates."
        return Gathered(source, kernels, [call] if answer.steps else [], (note,), answer.findings, is_estimate=True)

    def observed(self) -> tuple[Step, ...]:
        return self._ask(profile_worker.ProfileWorker.observed, gpu=True).steps

    def counted(self, steps: Sequence[Step]) -> Gathered:
        """The roofline class of each step picks the tools, and ncu collects only what those read."""
        bounds = {kernel.bound for kernel in self._evidence(steps)} or {None}
        metrics = [metric for bound in bounds for tool in diagnosis.tools_for(bound) for metric in tool.metrics]
        wanted = counters.counters_for([*counters.CLASSIFYING, *metrics])
        return collect.run_ncu(_program("one_call"), wanted, self.folder, self._run)

    def timeline(self) -> Gathered:
        return collect.run_nsys(_program("several_calls"), self.folder, self._run)

    def _evidence(self, steps: Sequence[Step]) -> list[Evidence]:
        return diagnosis.step_evidence(Measurement("measured", 0, steps=tuple(steps)), self.job.target)[0]

    def live(self) -> Gathered:
        kernels = self._evidence(steps := self.observed())
        source, notes = "compiled code", []
        try:
            counted, code = self.counted(steps), {step.name: step for step in kernels}
            kernels = [diagnosis.with_counters(code[x.name], x) if x.name in code else x for x in counted.kernels]
            source = counted.source
            if sum(kernel["launches"] for kernel in counted.kernels) >= collect.MOST_LAUNCHES:
                notes.append(f"Counters cover the first {collect.MOST_LAUNCHES} launches of the call.")
        except collect.Unavailable as why:
            notes.append(f"No hardware counters: {why}. Kernels are judged by their code and their measured times.")
        if (timeline := self._timeline(notes)) is None:
            return Gathered(source, kernels, notes=tuple(notes))
        return Gathered(f"{source} and {timeline.source}", kernels, timeline.stretches, tuple(notes))

    def _timeline(self, notes: list[str]) -> Gathered | None:
        try:
            return self.timeline()
        except collect.Unavailable as why:
            no_nsys = why
        try:
            traced = read_saved(self._written(profile_worker.TRACE))
        except (InputError, OSError):
            notes.append(f"No timeline: {no_nsys}, and torch.profiler saw nothing on the GPU.")
            return None
        notes.append(f"The timeline is torch.profiler's: {no_nsys}.")
        return traced

    def _run(self, command: Sequence[str]) -> subprocess.CompletedProcess[str]:
        readable = collect.installation(Path(command[0]).name)
        return sandbox.run_confined(command, self.job.problem, self.folder, TIMEOUT_S, readable)

    def _ask(
        self, method: Callable[[profile_worker.ProfileWorker], profile_worker.Answer], gpu: bool
    ) -> profile_worker.Answer:
        confined = this_site().job(self.folder, Needs.of(self.job.problem), gpu)
        try:
            with Worker(confined, profile_worker.ProfileWorker, self.job) as worker:
                if gpu:
                    require(worker, profile_worker.ProfileWorker.start, CARD_UNAVAILABLE)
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
    return python_command(profile_worker.__name__, function)

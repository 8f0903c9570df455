"""What passes between a batch and its workers: the job for one problem, and the entry that comes back."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from kernelpro.agents.settings import Limits, Settings
from kernelpro.kernelbench.problems import OpFile
from kernelpro.llm.choice import Models
from kernelpro.report.result import Machine, Result


@dataclass(frozen=True)
class Host:
    """What a worker sees of its machine."""

    machine: Machine
    target: str
    gpus: int
    gpu_bytes: int  # of the first


@dataclass(frozen=True)
class BatchJob:
    op: OpFile
    path: Path
    folder: Path
    settings: Settings
    limits: Limits
    timeout_s: float
    models: Models | None = None


@dataclass(frozen=True)
class BatchEntry:
    op: OpFile
    budget: int
    result: Result
    error: str | None = None  # why the problem has no run of its own to speak for it
    wall_s: float = 0.0
    peak_host_bytes: int | None = None  # of the worker and its sandbox together, sampled
    format: int = 1

    @property
    def is_correct(self) -> bool:
        return self.result.verified_on is not None

    @property
    def is_constant(self) -> bool:
        return any(finding.rule == "constant-output" for finding in self.result.findings)


def failure(job: BatchJob, error: str) -> BatchEntry:
    return BatchEntry(job.op, job.limits.budget, Result(job.op.name, "failed", settings=job.settings), error)

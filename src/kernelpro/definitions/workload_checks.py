"""Whether a kernel file that was verified at one workload is right for the others.

Each workload gets a dry run at its own sizes, and the cheap probes if those sizes can be run here. Every check is run
at the smallest, and at any whose dry run shows something that no verified workload's did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal

from kernelpro.definitions.choosing import elements
from kernelpro.definitions.op_file import translate
from kernelpro.definitions.reading import Benchmark
from kernelpro.definitions.schema import Workload
from kernelpro.hardware import Target
from kernelpro.problem import Problem, load_problem, reduced_problems
from kernelpro.problem.shrink import LONG_COST, cost
from kernelpro.records import Candidate, Finding, InputError, MachineError, Terms
from kernelpro.sandbox.process.rpc import Failure
from kernelpro.sandbox.session import PATIENCE_S, Sandbox
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers.full_size import DryRun, DryRunWorker
from kernelpro.sandbox.workers.pool import BUILD_PATIENCE, WorkerPool

Status = Literal["verified", "compared", "compiled", "fallback", "undecided", "rejected"]
COVERED: tuple[Status, ...] = ("verified", "compared", "compiled")


@dataclass(frozen=True)
class WorkloadCheck:
    uuid: str
    axes: dict[str, int]
    status: Status
    estimated_ms: float | None = None
    reason: Finding | None = None  # why it is undecided or rejected


@dataclass(frozen=True)
class WorkloadChecks:
    """The fields are the keys of workload_checks.json."""

    node: int
    workloads: list[WorkloadCheck]
    format: int = 1


class ResizingWorker:
    """One process makes all the dry runs, so that it compiles each kernel once."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def candidate(self, problem: Problem, source: str) -> DryRun:
        return DryRunWorker(replace(self.setup, sizes=(problem,), declared=problem)).candidate(source)


@dataclass(frozen=True)
class WorkloadChecker:
    benchmark: Benchmark
    target: Target
    terms: Terms
    scratch: Path
    on_gpu: bool
    unconfined: bool

    def check(
        self, candidate: Candidate, verified: Problem, at: Workload | None, announce: Callable[[str], None]
    ) -> list[WorkloadCheck]:
        """The candidate has passed every check on `verified`, which is the workload `at` if it is one.

        The list ends early at a rejection.
        """
        workloads = sorted(self.benchmark.workloads, key=lambda x: elements(self.benchmark.definition, x))
        announce("compiling the kernels for each workload")
        problems = [verified, *(self._problem(workload, shapes_only=True) for workload in workloads)]
        first, *dry_runs = self._dry_runs(candidate, problems)
        known, checks = _traits(first) if first else set(), list[WorkloadCheck]()
        for workload, problem, dry in zip(workloads, problems[1:], dry_runs, strict=True):
            estimated_ms = sum(step.time_ms for step in dry.steps) if dry else None
            check = WorkloadCheck(workload.uuid, workload.axes, "compiled", estimated_ms)
            is_smallest = all(earlier.status == "fallback" for earlier in checks)
            if workload == at:
                check = replace(check, status="verified")
            elif dry and not dry.switches and not _errors(dry) and (not first or first.switches):
                check = replace(check, status="fallback")
            elif is_smallest or not dry or _errors(dry) or not _traits(dry) <= known:
                announce(f"verifying at {workload}")
                check = self._judged(candidate, workload, check, complete=True)
                known |= _traits(dry) if dry and check.status == "verified" else set()
            elif self.on_gpu or _is_small(problem):
                check = self._judged(candidate, workload, check, complete=False)
            checks.append(check)
            if check.status == "rejected":
                break
        return checks

    def _problem(self, workload: Workload, shapes_only: bool = False) -> Problem:
        folder = next(path for number in count() if not (path := self.scratch / f"workload{number}").exists())
        return load_problem(translate(self.benchmark, workload, shapes_only).write(folder))

    def _dry_runs(self, candidate: Candidate, problems: list[Problem]) -> Iterator[DryRun | None]:
        """None for one that fails."""
        setup = Setup(problems[:1], problems[0], "cpu", self.target, self.terms, Path.cwd())
        with closing(WorkerPool(setup, self.scratch, PATIENCE_S, is_large=False)) as pool:
            pool.begin()
            waiting = list(problems)
            while waiting:
                with suppress(Failure), pool.worker(candidate.source, False, ResizingWorker) as worker:
                    while waiting:
                        problem = waiting.pop(0)
                        yield pool.call(worker, BUILD_PATIENCE, ResizingWorker.candidate, problem, candidate.source)
                    return
                yield None

    def _judged(self, candidate: Candidate, workload: Workload, check: WorkloadCheck, complete: bool) -> WorkloadCheck:
        """The cheap probes run at the first size only, so for them that is the workload's own."""
        try:
            problem = self._problem(workload)
            sizes = reduced_problems(problem) if complete else (problem,)
            with Sandbox(problem, sizes, self.target, self.terms, self.scratch, unconfined=self.unconfined) as sandbox:
                verdict = sandbox.verify(candidate, complete)
        except MachineError:
            raise
        except InputError as error:
            return replace(check, status="undecided", reason=Finding("bad-workload", "warning", str(error)))
        if verdict.verdict == "accept":
            return replace(check, status="verified" if complete else "compared")
        if (reason := verdict.findings[0]).rule == "kernel-not-launched":
            return replace(check, status="fallback")
        if verdict.verdict == "undecided":
            return replace(check, status="undecided", reason=reason) if complete else check
        if not complete and reason.rule in ("memory", "hang"):  # those limits are meant for reduced sizes
            return self._judged(candidate, workload, check, complete=True)
        return replace(check, status="rejected", reason=reason)


def _is_small(problem: Problem) -> bool:
    try:
        return cost(problem) <= LONG_COST
    except InputError:
        return True  # the sandbox then says why the reference refuses it


def _errors(dry: DryRun) -> bool:
    return any(finding.severity == "error" for finding in dry.findings)


def _traits(dry: DryRun) -> set[tuple[object, ...]]:
    """What the verifier must have seen: each kernel with its flags, each branch, and each doubt about the stores."""
    return {
        *(("launch", switch) for switch in dry.switches),
        *(("branch", line) for line in dry.lines_in_branches),
        *(("pytorch", line) for line in dry.working_lines),
        *(("gap", gap.name, gap.certainty) for gap in dry.gaps),
    }

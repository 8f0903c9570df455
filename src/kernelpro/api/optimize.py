"""The main job: an op file or a benchmark's definition in, a folder with the best verified kernel out."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kernelpro.agents.critic import lesson_from
from kernelpro.agents.settings import Limits, Settings
from kernelpro.api.folder import OP_FILE, deliver
from kernelpro.api.run import Progress, Run, Watcher, open_run, unwatched
from kernelpro.definitions.choosing import choose_workload
from kernelpro.definitions.locating import is_definition
from kernelpro.definitions.notes import CHECKS_FILE, about_checks, about_choice
from kernelpro.definitions.op_file import translate
from kernelpro.definitions.reading import Benchmark, read_benchmark
from kernelpro.definitions.schema import Workload
from kernelpro.definitions.solution import SOLUTION, solution_text
from kernelpro.definitions.workload_checks import WorkloadChecker, WorkloadChecks
from kernelpro.llm.choice import Models
from kernelpro.llm.model import connect_models
from kernelpro.records import Finding, InputError, Node, Usage
from kernelpro.report.files import write_json
from kernelpro.report.result import Result
from kernelpro.sandbox import require_confinement


def optimize_file(
    op: str | Path,
    settings: Settings | None = None,
    limits: Limits | None = None,
    out: str | Path | None = None,
    start: str | Path | None = None,
    watch: Watcher = unwatched,
    models: Models | None = None,
    *,
    workloads: str | Path | None = None,
    workload: str | None = None,
) -> tuple[Result, Path]:
    """Search, confirm the winner and export it. Returns the result and its folder.

    `op` may be a definition of SOL-ExecBench or flashinfer-bench. `workloads` then names the file of its workloads,
    and `workload` the uuid of the one to optimise at.

    Ctrl-C returns the best so far, with `ending` "interrupted"; it passes through if no candidate had finished.
    """
    settings, limits, models = settings or Settings(), limits or Limits(), models or Models()
    deadline = time.monotonic() + (limits.time_limit_s or math.inf)
    if not is_definition(Path(op)):
        if workloads or workload:
            raise InputError(f"--workloads and --workload are for a benchmark's definition, and {op} is not one")
        with _opened(op, settings, out, start, watch, models) as run:
            return search_and_export(run, limits, deadline), run.folder
    if settings.backward or settings.autocast:
        raise InputError("a benchmark calls a solution with no gradients and no autocast, so leave those options out")
    benchmark = read_benchmark(Path(op), Path(workloads) if workloads else None)
    chosen = choose_workload(benchmark, workload)
    translation = translate(benchmark, chosen)
    # The op decides which folder the run gets, so it is loaded from elsewhere.
    with (
        tempfile.TemporaryDirectory(prefix="kernelpro-", ignore_cleanup_errors=True) as scratch,
        _opened(translation.write(Path(scratch, "op")), settings, out, start, watch, models) as run,
    ):
        deliver(run.folder, OP_FILE, run.problem.source, [run.problem.source])
        translation.write_data(run.folder)
        for finding in about_choice(benchmark, chosen, bool(settings.sizes)):
            run.note(finding)
        on_gpu = run.evaluator.gpu_seconds is not None
        checker = WorkloadChecker(benchmark, run.target, settings.terms, Path(scratch), on_gpu, models.unconfined)
        return _solve(run, checker, None if settings.sizes else chosen, limits, deadline), run.folder


def search_and_export(run: Run, limits: Limits, deadline: float = math.inf) -> Result:
    with until_interrupted(run):
        run.search(limits, deadline=deadline)
        run.confirm()
    return run.export()


@contextmanager
def _opened(
    op: str | Path, settings: Settings, out: str | Path | None, start: str | Path | None, watch: Watcher, models: Models
) -> Iterator[Run]:
    if models.coder and not models.unconfined:
        require_confinement()  # before anything is paid for
    role_models = connect_models(models, settings.feedback)
    with open_run(op, settings, out, start, watch, models.unconfined) as run:
        spent = sum(run.exchanges.usage().values(), Usage())
        role_models.meter.charge(spent)  # like the budget, limits span the whole run
        run.role_models = role_models
        yield run


@contextmanager
def until_interrupted(run: Run) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if not run.nodes:
            raise
        run.stop()


def _solve(run: Run, checker: WorkloadChecker, at: Workload | None, limits: Limits, deadline: float) -> Result:
    checked = None
    with until_interrupted(run):
        run.search(limits, deadline=deadline)
        run.confirm()
        while (winner := _winner(run)) and not _passes_workloads(run, checker, winner, at):
            run.confirm()
        checked = winner
    winner = _winner(run)
    if not (winner and checked):
        (run.folder / CHECKS_FILE).unlink(missing_ok=True)
    if winner and not checked and checker.benchmark.workloads:
        message = "The run was interrupted before the kernels were checked at the other workloads."
        run.note(Finding("workloads-unchecked", "warning", message, "Run the same command again."))
    _deliver_solution(run, checker.benchmark, winner)
    return run.export()


def _winner(run: Run) -> Node | None:
    result = run.result()
    return run.tree.node(result.node) if result.node and result.verified_on else None


def _passes_workloads(run: Run, checker: WorkloadChecker, node: Node, at: Workload | None) -> bool:
    """A candidate that is wrong at any workload is rejected, so that the next in line takes its place."""
    if not checker.benchmark.workloads:
        return True
    checks = checker.check(node.candidate, run.problem, at, lambda stage: run.watch(Progress(stage)))
    if (last := checks[-1]).status == "rejected" and last.reason:
        reason = replace(last.reason, message=f"At workload {last.uuid}: {last.reason.message}")
        verdict = replace(node.verdict, verdict="reject", findings=(reason, *node.verdict.findings))
        rejected = replace(node, verdict=verdict, measurement=None)
        run.tree.record(rejected, lesson_from(rejected, run.tree.node(node.parent) if node.parent else None))
        return False
    write_json(run.folder / CHECKS_FILE, WorkloadChecks(node.id, checks))
    for finding in about_checks(checks):
        run.note(finding)
    return True


def _deliver_solution(run: Run, benchmark: Benchmark, winner: Node | None) -> None:
    texts = {node.id: solution_text(benchmark, node.candidate, run.target) for node in run.nodes}
    name = deliver(run.folder, SOLUTION, texts[winner.id] if winner else None, texts.values())
    if winner:
        kept = f" {SOLUTION} is not this run's, so it was left as it is." if name != SOLUTION else ""
        message = f"The solution for {benchmark.format} is in {name}.{kept}"
        run.note(Finding("solution", "warning" if kept else "info", message))

"""Run a batch: what is left of it, on whatever pool, one entry at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from kernelpro.agents.settings import MOST_JOBS, Limits, Settings
from kernelpro.api.folder import DATABASE, OUTPUTS, REPORT, locked
from kernelpro.api.upgrade import is_current
from kernelpro.kernelbench.batch import HEADER, SUMMARY, Authors, Batch, Header, begin_batch, open_batch
from kernelpro.kernelbench.batch_wording import account, level_figures, level_lists, level_title
from kernelpro.kernelbench.cluster import cluster_pool
from kernelpro.kernelbench.job_pool import JobPool, local_pool
from kernelpro.kernelbench.jobs import BatchEntry, BatchJob, failure
from kernelpro.kernelbench.problems import OpFile
from kernelpro.kernelbench.protocols import ProtocolName
from kernelpro.kernelbench.summary import CAP, summarise
from kernelpro.knowledge.admission import base_for_run
from kernelpro.llm.choice import Models
from kernelpro.llm.model import connect_models
from kernelpro.records import InputError
from kernelpro.report.files import write_json, write_text
from kernelpro.report.pages import render
from kernelpro.sandbox import require_confinement
from kernelpro.search.store import RunStore

LOG = "workers.log"
DEFAULT_TIMEOUT_S = 1800.0  # for each worker that takes turns on the problem's card

Watcher = Callable[[BatchEntry | None, int], None]  # the entry just finished, and how many are still to come


@dataclass(frozen=True)
class PoolOptions:
    workers: int | None = None
    cluster: str | None = None
    timeout_s: float | None = None  # for one problem, on top of its time limit

    def pool(self, target: str | None, folder: Path) -> AbstractContextManager[JobPool]:
        if self.cluster:
            return cluster_pool(self.cluster, target, self.workers)
        return local_pool(target, self.workers, folder / LOG)


def run_batch(
    ops: Mapping[OpFile, Path],
    out: Path,
    protocol: ProtocolName,
    settings: Settings,
    limits: Limits,
    pool_options: PoolOptions,
    watch: Watcher,
    shards: Sequence[Path] = (),
    models: Models | None = None,
    method: str | None = None,
) -> Batch:
    """Problems that `out` has finished at this budget are skipped; those that ended in an error are tried again."""
    if not (out / HEADER).exists() and (found := [n for n in (SUMMARY, DATABASE, *OUTPUTS) if (out / n).exists()]):
        raise InputError(f"{out} already holds {' and '.join(found)}, and no batch to resume: give another --out")
    base = base_for_run(settings.knowledge, lambda finding: None)  # each problem's result repeats the finding
    models = models or Models()
    if method and not models.coder:
        raise InputError("--method labels a model, and this batch has no --model")
    connect_models(models, settings.feedback)  # each worker connects for itself; this fails before any of them starts
    if models.coder and not models.unconfined and not pool_options.cluster:
        require_confinement()
    if settings.backend != "triton" and not pool_options.cluster:
        from kernelpro.compiler.backends import require_toolchain

        require_toolchain(settings.backend)
    staff = Authors(models.coder, models.roles.get("critic"), models.alone, method)
    others = [open_batch(folder) for folder in shards]
    with locked(out), pool_options.pool(settings.target, out) as pool:
        settings = replace(settings, target=pool.target)
        knowledge = base.described() if base else None
        batch = begin_batch(out, Header(protocol, settings, pool.machine.gpu, knowledge=knowledge, staff=staff))
        for shard in others:
            batch.add(shard)
        left = _unfinished(ops, batch, limits.budget)
        limits = replace(limits, jobs=min(max(pool.cores // min(len(pool.slots), len(left) or 1), 1), MOST_JOBS))
        timeout_s = (pool_options.timeout_s or DEFAULT_TIMEOUT_S * pool.sharers) + (limits.time_limit_s or 0)
        jobs = {
            op: BatchJob(op, ops[op], out.absolute() / op.folder, settings, limits, timeout_s, models) for op in left
        }
        watch(None, len(jobs))
        try:
            for done, entry in enumerate(pool.solve(list(jobs.values())), 1):
                if not entry.error and (gpu := entry.result.machine.gpu) != batch.header.gpu:
                    entry = failure(jobs[entry.op], f"it ran on {gpu}, and this table is of {batch.header.gpu}")
                batch.put(entry)
                watch(entry, len(jobs) - done)
        finally:
            publish(batch)
    return batch


def publish(batch: Batch) -> None:
    summary = summarise(batch)
    write_json(batch.folder / SUMMARY, summary)
    words = {"figures": level_figures(summary), "lists": level_lists(summary), "account": account(summary)}
    page = render("batch.html", summary=summary, cap=CAP, level_title=level_title, **words)
    write_text(batch.folder / REPORT, page)


def _unfinished(ops: Mapping[OpFile, Path], batch: Batch, budget: int) -> list[OpFile]:
    finished = {entry.op.folder: entry for entry in batch.entries() if not entry.error}
    if changed := [op for op in ops if op.folder in finished and finished[op.folder].op != op]:
        stale = batch.folder / changed[0].folder
        raise InputError(f"{ops[changed[0]]} has changed since it was run: delete {stale}, or give another --out")
    done = {folder for folder, entry in finished.items() if entry.budget >= budget and not _needs_checks(batch, entry)}
    return [op for op in ops if op.folder not in done]


def _needs_checks(batch: Batch, entry: BatchEntry) -> bool:
    database = batch.folder / entry.op.folder / DATABASE
    return entry.is_correct and database.exists() and not is_current(RunStore(database))

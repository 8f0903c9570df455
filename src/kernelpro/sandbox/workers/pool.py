"""The processes of one Sandbox: a reference worker that is kept, and a worker for each candidate."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from textwrap import shorten
from typing import Any, Concatenate, ParamSpec, TypeVar

import platformdirs
import torch

from kernelpro.problem.blame import first_line
from kernelpro.records import Candidate, CompileEstimate, Finding, InputError, MachineError, Measurement, Precision
from kernelpro.sandbox.process.capabilities import (
    CARD_UNAVAILABLE,
    EXTRA_MEMORY_BYTES,
    TRITON_CACHE,
    Needs,
    machine_error,
    this_site,
)
from kernelpro.sandbox.process.gpu_lock import turn
from kernelpro.sandbox.process.rpc import Failure, Worker
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.verify.probes import Probe
from kernelpro.sandbox.workers.candidate import CandidateWorker
from kernelpro.sandbox.workers.examination import Facts
from kernelpro.sandbox.workers.full_size import DryRun, DryRunWorker
from kernelpro.sandbox.workers.idle import IdleWorkers
from kernelpro.sandbox.workers.reference import Prepared, ReferenceWorker

Held = TypeVar("Held")
Reply = TypeVar("Reply")
Arguments = ParamSpec("Arguments")

BUILD_PATIENCE = 15  # times the patience for one call: compiling and tuning take far longer than running
SPARE_DISK_BYTES = 4 << 20
COMPILE_ESTIMATE_S = 300.0  # by the wall clock


class WorkerPool:
    def __init__(self, setup: Setup, folder: Path, patience_s: float, is_large: bool) -> None:
        """The op `is_large` if at full size even a frugal candidate might not fit the card."""
        self.setup, self.patience_s, self.is_large = setup, patience_s, is_large
        self.on_gpu = setup.device == "cuda"
        self._needs = Needs.of(setup.declared)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="sandbox-", dir=folder.absolute()))
        self.fastest: Measurement | None = None  # of those timed beside the baselines
        self.missing_baselines: dict[str, Finding] = {}
        self.idle = IdleWorkers()
        self.alone_s = 0.0  # for which it has had the card to itself
        self._reference_worker: Worker[ReferenceWorker] | None = None
        self._unprepared: dict[tuple[int, Probe], Failure] = {}
        self._facts: Facts | Failure | None = None
        self._reference_lock, self._lock, self._starting = threading.RLock(), threading.Lock(), threading.Lock()
        self._workers: set[Worker[Any]] = set()
        self._dry_runs: dict[str | Precision, Future[DryRun]] = {}
        self._background = ThreadPoolExecutor((os.cpu_count() or 1) + 1)  # one is for torch.compile
        self._cancellations, self._this_thread = 0, threading.local()

    def begin(self) -> None:
        """From now on, `cancel` ends this thread's work."""
        self._this_thread.cancellations = self._cancellations

    def _check_cancelled(self) -> None:
        if self._this_thread.cancellations != self._cancellations:
            raise CancelledError

    def cancel(self) -> None:
        with self._lock:
            self._cancellations += 1
            self._dry_runs = {key: job for key, job in self._dry_runs.items() if job.done()}
            for worker in self._workers:
                worker.kill()

    def close(self) -> None:
        self.cancel()
        self._background.shutdown(cancel_futures=True)
        with self._reference_lock:
            self._stop_reference_worker()
        self.idle.close_all()
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def _at_work(self, worker: Worker[Any]) -> Iterator[None]:
        """A failure that is our doing, or the disk's, must not be blamed on a candidate."""
        with self._lock:
            self._check_cancelled()
            self._workers.add(worker)
        try:
            yield
        except Failure:
            self._check_cancelled()
            with tempfile.TemporaryFile(dir=self.folder, buffering=0) as spare:
                os.posix_fallocate(spare.fileno(), 0, SPARE_DISK_BYTES)
            raise
        finally:
            with self._lock:
                self._workers.discard(worker)

    def call(
        self,
        worker: Worker[Held],
        patience: float,
        method: Callable[Concatenate[Held, Arguments], Reply],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Reply:
        """`patience` is a multiple of that for one call."""
        with self._at_work(worker):
            return worker.call(patience * self.patience_s, method, *args, **kwargs)

    def ask(
        self,
        method: Callable[Concatenate[ReferenceWorker, Arguments], Reply],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Reply:
        """The worker is replaced after a failure, since a failed assertion in a kernel spoils its CUDA context."""
        with self._reference_lock:
            self._reference_worker = self._reference_worker or self._new_reference_worker()
            try:
                return self.call(self._reference_worker, 2 * BUILD_PATIENCE, method, *args, **kwargs)
            except (Failure, CancelledError):
                self._stop_reference_worker()
                raise

    def _new_reference_worker(self) -> Worker[ReferenceWorker]:
        folder = self.folder / "reference"
        folder.mkdir(exist_ok=True)
        job = this_site().trusted_job(folder, self._needs, self.on_gpu)
        if self.on_gpu:
            with suppress(OSError):  # a read-only home costs only time
                kept = platformdirs.user_cache_path("kernelpro") / "inductor"
                kept.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=kept).close()
                job = replace(job, environment=job.environment | {"TORCHINDUCTOR_CACHE_DIR": str(kept)})
        return self._started(Worker(job, ReferenceWorker, self.setup), ReferenceWorker.start)

    def new_candidate_worker(self, source: str, with_fake_gpu: bool) -> Worker[CandidateWorker]:
        return self._started(
            self.worker(source, self.on_gpu, CandidateWorker, source, self.facts(), with_fake_gpu),
            CandidateWorker.start,
        )

    def _started(self, worker: Worker[Held], start: Callable[[Held], None]) -> Worker[Held]:
        with ExitStack() as on_error:
            on_error.callback(worker.close)
            try:
                self.call(worker, BUILD_PATIENCE, start)
            except Failure as failure:
                complaint = CARD_UNAVAILABLE if self.on_gpu else "no worker process can be started on this machine"
                raise machine_error(complaint, failure, worker) from None
            on_error.pop_all()
        return worker

    def check_card(self, failure: Failure, size: int | None) -> None:
        """After a worker has run out of memory and been closed: raise if other processes left it too little."""
        if not self.on_gpu or failure.cause != "memory":
            return
        for _ in range(2):
            try:
                free, total = torch.cuda.mem_get_info()
            except RuntimeError as error:
                raise MachineError(f"{CARD_UNAVAILABLE}: {first_line(error)}") from None
            if free >= (total // 2 if self.may_not_fit(size) else min(total // 2, EXTRA_MEMORY_BYTES)):
                return
            with self._reference_lock:
                self._stop_reference_worker()  # in case the memory is ours
        raise MachineError(
            f"the GPU is too full: other processes hold {(total - free) / 1e9:.1f} of its {total / 1e9:.1f} GB. "
            "Run the same command when they have ended, or pick another card with CUDA_VISIBLE_DEVICES"
        )

    def may_not_fit(self, size: int | None) -> bool:
        return self.on_gpu and self.is_large and size == self.setup.full

    def prepare(self, size: int, probe: Probe) -> Prepared | None:
        """None if the reference refuses the probe. Raises `Failure` if its worker fails, as it would again."""
        if (size, probe) not in self._unprepared:
            try:
                return self.ask(ReferenceWorker.prepare, size, probe)
            except Failure as failure:
                self.check_card(failure, size)
                self._unprepared[size, probe] = failure
        raise self._unprepared[size, probe]

    def _stop_reference_worker(self) -> None:
        if self._reference_worker:
            self._reference_worker.close()
        self._reference_worker = None

    def facts(self) -> Facts:
        """Raises `InputError` if the op is at fault, and `Failure` if it is only too large."""
        with self._starting:
            self._facts = self._facts or self._first_facts()
        if isinstance(self._facts, Facts):
            return self._facts
        if self._facts.cause in ("memory", "hang"):
            raise self._facts
        blamed = "" if self._facts.cause == "bad-op" else f"{self.setup.declared.path.name} "
        raise InputError(blamed + self._facts.message)

    def _first_facts(self) -> Facts | Failure:
        with self.gpu_turn(alone=False):
            try:
                facts = self.ask(ReferenceWorker.facts, 3 * self.patience_s)
            except Failure as failure:
                self.check_card(failure, 0)
                return failure
        if self.on_gpu:  # now, while nobody who has a turn on the card can be waiting for the reference worker
            with suppress(Failure):
                self.ask(ReferenceWorker.precompile_baseline)
        return facts

    def folder_of(self, source: str) -> Path:
        """Each candidate builds in a folder of its own, so none can plant code in another's cache."""
        folder = self.folder / hashlib.sha256(source.encode()).hexdigest()[:16]
        with self._lock:
            if not folder.exists():
                folder.mkdir()
                for stub in (self.folder / "reference" / TRITON_CACHE).glob("*/cuda_utils*.so"):
                    shutil.copytree(stub.parent, folder / TRITON_CACHE / stub.parent.name)
        return folder

    def worker(self, source: str, gpu: bool, kind: Callable[..., Held], *arguments: Any) -> Worker[Held]:
        files = map(Path, self._facts.files if isinstance(self._facts, Facts) else ())
        job = this_site().job(self.folder_of(source), self._needs, gpu, files)
        if not self.setup.target.features.tf32_by_default:
            job = replace(job, environment=job.environment | {"TRITON_F32_DEFAULT": "ieee"})
        return Worker(job, kind, self.setup, *arguments)

    def dry_run(self, subject: Candidate | Precision) -> Future[DryRun]:
        """A dry run at full size, of a candidate or of the reference at a precision. Each is made once."""
        key = subject.source if isinstance(subject, Candidate) else subject
        cancellations = self._this_thread.cancellations

        def dry_run() -> DryRun:
            self._this_thread.cancellations = cancellations
            reads_everything = isinstance(self._facts, Facts) and self._facts.reads_everything
            with self.worker(key, False, DryRunWorker, reads_everything) as worker:
                if isinstance(subject, Candidate):
                    return self.call(worker, BUILD_PATIENCE, DryRunWorker.candidate, subject.source)
                return self.call(worker, BUILD_PATIENCE, DryRunWorker.reference, subject)

        with self._lock:
            self._check_cancelled()
            if key not in self._dry_runs:
                self._dry_runs[key] = self._background.submit(dry_run)
            return self._dry_runs[key]

    def estimate_compile(self) -> Future[CompileEstimate]:
        """In the background. Whatever goes wrong in Inductor is only a reason why there is no time."""
        cancellations = self._this_thread.cancellations

        def estimate() -> CompileEstimate:
            self._this_thread.cancellations = cancellations
            with self.worker("compile", False, DryRunWorker) as worker:
                timer = threading.Timer(COMPILE_ESTIMATE_S, worker.kill)
                timer.start()
                try:
                    return self.call(worker, COMPILE_ESTIMATE_S / self.patience_s, DryRunWorker.compiled)
                except Failure as failure:
                    said = f"took over {COMPILE_ESTIMATE_S:g} s" if timer.finished.is_set() else failure.message
                    return CompileEstimate(reason=shorten(f"generating Inductor's kernels {said.splitlines()[0]}", 200))
                finally:
                    timer.cancel()

        return self._background.submit(estimate)

    @contextmanager
    def gpu_turn(self, alone: bool) -> Iterator[None]:
        """Small checks share the card; timing and full-size work have it alone."""
        with turn(alone, self._check_cancelled) if self.on_gpu else nullcontext():
            began = time.monotonic()
            try:
                yield
            finally:
                if alone:
                    self.alone_s += time.monotonic() - began

    def precompile(self, candidate: Candidate) -> None:
        """Before the card is taken: the dry run leaves the full-size kernels, and their listings, in Triton's cache."""
        with suppress(Failure):  # what a real call makes of it is what counts
            self.dry_run(candidate).result()

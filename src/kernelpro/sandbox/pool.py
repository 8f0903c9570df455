"""The processes of one Sandbox: a referee that is kept, and a fresh worker for each candidate."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from kernelpro.records import Candidate, InputError, Measurement, Precision
from kernelpro.sandbox.examination import Facts
from kernelpro.sandbox.referee import Referee
from kernelpro.sandbox.rehearsal import Rehearsal, Rehearsed
from kernelpro.sandbox.rig import Setup
from kernelpro.sandbox.site import TRITON_CACHE, Needs, this_site
from kernelpro.sandbox.turns import turn
from kernelpro.sandbox.workers import Failure, Worker

Held = TypeVar("Held")
Reply = TypeVar("Reply")
Arguments = ParamSpec("Arguments")

BUILD_PATIENCE = 15  # times the patience for one call: compiling and tuning take far longer than running
SPARE_DISK_BYTES = 4 << 20


class Pool:
    def __init__(self, setup: Setup, folder: Path, patience_s: float) -> None:
        self.setup, self.patience_s = setup, patience_s
        self.on_gpu = setup.device == "cuda"
        self._needs = Needs.of(setup.declared)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="sandbox-", dir=folder.absolute()))
        self.fastest: Measurement | None = None  # of those timed beside the baselines
        self._referee: Worker[Referee] | None = None
        self._facts: Facts | Failure | None = None
        self._referee_turn, self._lock = threading.RLock(), threading.Lock()
        self._workers: set[Worker[Any]] = set()
        self._rehearsals: dict[str | Precision, Future[Rehearsed]] = {}
        self._background = ThreadPoolExecutor(os.cpu_count())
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
            self._rehearsals = {key: job for key, job in self._rehearsals.items() if job.done()}
            for worker in self._workers:
                worker.kill()

    def close(self) -> None:
        self.cancel()
        self._background.shutdown(cancel_futures=True)
        with self._referee_turn:
            self._dismiss_referee()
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
        method: Callable[Concatenate[Referee, Arguments], Reply],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Reply:
        """The referee is replaced after a failure, since a failed assertion in a kernel spoils its CUDA context."""
        with self._referee_turn:
            if self._referee is None:
                setup, folder = self.setup, self.folder / "referee"
                folder.mkdir(exist_ok=True)
                job = this_site().trusted_job(folder, self._needs, self.on_gpu)
                self._referee = Worker(job, Referee, setup)
            try:
                return self.call(self._referee, 2 * BUILD_PATIENCE, method, *args, **kwargs)
            except (Failure, CancelledError):
                self._dismiss_referee()
                raise

    def _dismiss_referee(self) -> None:
        if self._referee:
            self._referee.close()
        self._referee = None

    def facts(self) -> Facts:
        """Raises `InputError` if the op is at fault, and `Failure` if it is only too large."""
        if self._facts is None:
            with self.gpu_turn(alone=False), self._referee_turn:
                try:
                    self._facts = self._facts or self.ask(Referee.facts, 3 * self.patience_s)
                except Failure as failure:
                    self._facts = failure
        if isinstance(self._facts, Facts):
            return self._facts
        if self._facts.cause in ("memory", "hang"):
            raise self._facts
        blamed = "" if self._facts.cause == "bad-op" else f"{self.setup.declared.path.name} "
        raise InputError(blamed + self._facts.message)

    def folder_of(self, source: str) -> Path:
        """Each candidate builds in a folder of its own, so none can plant code in another's cache."""
        folder = self.folder / hashlib.sha256(source.encode()).hexdigest()[:16]
        with self._lock:
            if not folder.exists():
                folder.mkdir()
                for stub in (self.folder / "referee" / TRITON_CACHE).glob("*/cuda_utils*.so"):
                    shutil.copytree(stub.parent, folder / TRITON_CACHE / stub.parent.name)
        return folder

    def worker(self, source: str, gpu: bool, kind: Callable[..., Held], *arguments: Any) -> Worker[Held]:
        files = map(Path, self._facts.files if isinstance(self._facts, Facts) else ())
        job = this_site().job(self.folder_of(source), self._needs, gpu, files)
        if self.setup.target.kind == "ascend":  # whose tl.dot has no TF32
            job = replace(job, environment=job.environment | {"TRITON_F32_DEFAULT": "ieee"})
        return Worker(job, kind, self.setup, *arguments)

    def rehearsal(self, subject: Candidate | Precision) -> Future[Rehearsed]:
        """A dry run at full size, of a candidate or of the reference at a precision. Each is made once."""
        key = subject.source if isinstance(subject, Candidate) else subject
        cancellations = self._this_thread.cancellations

        def rehearse() -> Rehearsed:
            self._this_thread.cancellations = cancellations
            with self.worker(key, False, Rehearsal) as worker:
                if isinstance(subject, Candidate):
                    return self.call(worker, BUILD_PATIENCE, Rehearsal.candidate, subject.source)
                return self.call(worker, BUILD_PATIENCE, Rehearsal.reference, subject)

        with self._lock:
            self._check_cancelled()
            if key not in self._rehearsals:
                self._rehearsals[key] = self._background.submit(rehearse)
            return self._rehearsals[key]

    def gpu_turn(self, alone: bool) -> AbstractContextManager[None]:
        """Small checks share the card; timing and full-size work have it alone."""
        return turn(alone, self._check_cancelled) if self.on_gpu else nullcontext()

    def precompile(self, candidate: Candidate) -> None:
        """Before the card is taken: the dry run leaves the full-size kernels, and their listings, in Triton's cache."""
        with suppress(Failure):  # what a real call makes of it is what counts
            self.rehearsal(candidate).result()

"""Keep a candidate's worker between its checks and its timings, so that it starts CUDA only once."""

from __future__ import annotations

import threading

from kernelpro.sandbox.process.rpc import Worker
from kernelpro.sandbox.workers.candidate import CandidateWorker

MOST_IDLE = 6  # a context takes about half a gigabyte of the card
FASTEST_KEPT = 2  # the fastest may yet fail a check, or be ahead by too little to be delivered


class IdleWorkers:
    """By the candidate's source. Thread-safe."""

    def __init__(self) -> None:
        self._workers: dict[str, Worker[CandidateWorker]] = {}
        self._times_ms: dict[str, float] = {}
        self._lock = threading.Lock()

    def take(self, source: str) -> Worker[CandidateWorker] | None:
        with self._lock:
            return self._workers.pop(source, None)

    def keep(self, source: str, worker: Worker[CandidateWorker]) -> None:
        with self._lock:
            is_kept = self._workers.setdefault(source, worker) is worker
            oldest = list(self._workers)[:-MOST_IDLE]
        if not is_kept:
            worker.close()
        self.close(*oldest)

    def note_time(self, source: str, time_ms: float) -> None:
        """Of the candidates that have been timed, only the fastest will be needed again."""
        with self._lock:
            self._times_ms[source] = time_ms
            slower = sorted(self._times_ms, key=self._times_ms.__getitem__)[FASTEST_KEPT:]
        self.close(*slower)

    def close(self, *sources: str) -> None:
        for worker in filter(None, map(self.take, sources)):
            worker.close()

    def close_all(self) -> None:
        self.close(*self._workers)

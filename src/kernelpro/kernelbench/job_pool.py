"""Where a batch's jobs run: this machine's cores and GPUs, or a cluster's."""

from __future__ import annotations

import math
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import psutil

from kernelpro.kernelbench.jobs import BatchEntry, BatchJob, Host
from kernelpro.kernelbench.worker import BatchWorker
from kernelpro.report.result import Machine

WORKER_BYTES = 3 << 30
# Between turns, a worker keeps three CUDA contexts and several copies of the op's weights on the card. The one whose
# turn it is needs the rest, for a float64 reference of tensors of several gigabytes. Reckoned, not measured.
WORKER_GPU_BYTES = 10 * 10**9

Slot = Callable[[BatchJob], BatchEntry]


@dataclass(frozen=True)
class JobPool:
    machine: Machine
    target: str
    slots: Sequence[Slot]
    cores: int  # for all slots together
    sharers: int = 1  # slots that take turns on one card

    def solve(self, jobs: Sequence[BatchJob]) -> Iterator[BatchEntry]:
        """Entries in the order in which they finish."""
        waiting = list(reversed(jobs))
        finished: queue.SimpleQueue[BatchEntry | Exception] = queue.SimpleQueue()

        def work(slot: Slot) -> None:
            try:
                while True:
                    with lock:
                        if not waiting:
                            return
                        job = waiting.pop()
                    finished.put(slot(job))
            except Exception as error:
                finished.put(error)

        lock = threading.Lock()
        for slot in self.slots[: len(jobs)]:
            threading.Thread(target=work, args=(slot,), daemon=True).start()
        try:
            for _ in jobs:
                if isinstance(entry := finished.get(), Exception):
                    raise entry
                yield entry
        finally:
            with lock:
                waiting.clear()


@contextmanager
def local_pool(target: str | None, workers: int | None, log_path: Path) -> Iterator[JobPool]:
    """Workers on one GPU compile side by side and take turns."""
    with ExitStack() as stack:
        log = stack.enter_context(log_path.open("ab"))
        first = stack.enter_context(closing(BatchWorker(log=log)))  # unpinned, it uses the first GPU
        host, cores = first.describe(target), len(os.sched_getaffinity(0))
        workers = workers or default_workers(host, cores, psutil.virtual_memory().available)
        devices = islice(cycle(_visible_gpus(host.gpus) or [""]), 1, workers)
        others = [stack.enter_context(closing(BatchWorker(device, log))) for device in devices]
        sharers = math.ceil(workers / host.gpus) if host.gpus else 1
        yield JobPool(host.machine, host.target, [worker.solve for worker in (first, *others)], cores, sharers)


def default_workers(host: Host, cores: int, free_bytes: int) -> int:
    """One for each core, as far as the host's memory and the cards' allow, and at least one for each card."""
    on_cards = host.gpus * (host.gpu_bytes // WORKER_GPU_BYTES) if host.gpus else cores
    return max(min(cores, free_bytes // WORKER_BYTES, on_cards), host.gpus, 1)


def _visible_gpus(count: int) -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]

"""A process that optimises one problem after another. Whatever a problem does to it costs only that problem."""

from __future__ import annotations

import time
from dataclasses import replace

from kernelpro.api.worker import Worker
from kernelpro.kernelbench import serve
from kernelpro.kernelbench.jobs import BatchEntry, BatchJob, Host, failure
from kernelpro.kernelbench.peak_memory import PeakMemory, own_bytes
from kernelpro.records import InputError

SAMPLE_S = 2.0
RETIRE_ABOVE_BYTES = 1500 << 20  # captured graphs and op modules pile up; a fresh worker holds about 500 MB


class BatchWorker(Worker):
    def describe(self, target: str | None) -> Host:
        try:
            answer = self.send(serve.describe, target).recv()
        except (EOFError, OSError):
            raise InputError("a batch worker could not start: `kernelpro doctor` should say why") from None
        if isinstance(answer, InputError):
            raise answer
        return answer

    def solve(self, job: BatchJob, keys: dict[str, str] | None = None) -> BatchEntry:
        began, peak = time.monotonic(), PeakMemory()
        try:
            channel = self.send(serve.solve, job, keys or {})
            while not channel.poll(min(SAMPLE_S, job.timeout_s)) and time.monotonic() - began < job.timeout_s:
                peak.sample(self.family())
            entry = channel.recv() if channel.poll() else failure(job, f"no result within {job.timeout_s:g} s")
        except (EOFError, OSError):
            entry = failure(job, f"the worker died (exit status {self.retire()})")
        peak.sample(family := self.family())
        if entry.error or (family and own_bytes(family[0]) > RETIRE_ABOVE_BYTES):
            self.retire()
        return replace(entry, wall_s=time.monotonic() - began, peak_host_bytes=peak.bytes or None)

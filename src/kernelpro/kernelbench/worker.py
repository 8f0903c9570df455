"""A process that optimises one problem after another. Whatever a problem does to it costs only that problem."""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from os import environ
from typing import IO

import psutil

from kernelpro.kernelbench.jobs import BatchEntry, BatchJob, Host, failure
from kernelpro.kernelbench.peak_memory import PeakMemory, own_bytes
from kernelpro.records import InputError

SAMPLE_S = 2.0
RETIRE_ABOVE_BYTES = 1500 << 20  # captured graphs and op modules pile up; a fresh worker holds about 500 MB


class BatchWorker:
    """Starts on first use, and again after it has been lost. `gpu` is its CUDA_VISIBLE_DEVICES."""

    def __init__(self, gpu: str | None = None, log: IO[bytes] | None = None) -> None:
        self._gpu, self._log = gpu, log
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def describe(self, target: str | None) -> Host:
        try:
            self._started().send(target)
            answer = self._channel.recv()
        except (EOFError, OSError):
            raise InputError("a batch worker could not start: `kernelpro doctor` should say why") from None
        if isinstance(answer, InputError):
            raise answer
        return answer

    def solve(self, job: BatchJob) -> BatchEntry:
        began, peak = time.monotonic(), PeakMemory()
        try:
            channel = self._started()
            channel.send(job)
            while not channel.poll(min(SAMPLE_S, job.timeout_s)) and time.monotonic() - began < job.timeout_s:
                peak.sample(self._family())
            entry = channel.recv() if channel.poll() else failure(job, f"no result within {job.timeout_s:g} s")
        except (EOFError, OSError):
            entry = failure(job, f"the worker died (exit status {self._retire()})")
        peak.sample(family := self._family())
        if entry.error or (family and own_bytes(family[0]) > RETIRE_ABOVE_BYTES):
            self._retire()
        return replace(entry, wall_s=time.monotonic() - began, peak_host_bytes=peak.bytes or None)

    def close(self) -> None:
        self._closed = True
        self._retire()

    def _started(self) -> Connection:
        if self._closed:
            raise EOFError
        if self._process is None:
            ours, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "kernelpro.kernelbench.serve", str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    env={**environ, "CUDA_VISIBLE_DEVICES": self._gpu} if self._gpu else None,
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    start_new_session=True,
                )
            self._channel = Connection(ours.detach())
        return self._channel

    def _family(self) -> list[psutil.Process]:
        process = self._process
        with suppress(psutil.Error):
            if process and process.returncode is None:
                return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        return []

    def _retire(self) -> int | None:
        for member in self._family():
            with suppress(psutil.Error):
                member.kill()
        process, self._process = self._process, None
        return process.wait() if process else None

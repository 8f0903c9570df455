"""A process that runs searches for this one. A search seeds the random generators and patches PyTorch for a while."""

from __future__ import annotations

import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any

import psutil

from kernelpro.sandbox.process.spawn import python_command, warm_up


class Worker:
    """Starts on first use, and again after it has been lost. `gpu` is its CUDA_VISIBLE_DEVICES."""

    def __init__(self, gpu: str | None = None, log: IO[bytes] | None = None) -> None:
        self._gpu, self._log = gpu, log
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def send(self, function: Callable[..., Any], *arguments: Any) -> Connection:
        """Returns the channel on which the function's result will come. Both raise `EOFError` if the worker is lost."""
        if self._closed:
            raise EOFError
        if self._process is None:
            ours, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [*python_command(__name__, "serve"), str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, "CUDA_VISIBLE_DEVICES": self._gpu} if self._gpu else None,
                    stdin=subprocess.DEVNULL,
                    stdout=self._log or sys.__stderr__,
                    stderr=self._log,
                    start_new_session=True,
                )
            self._channel = Connection(ours.detach())
        self._channel.send((function, arguments))
        return self._channel

    def family(self) -> list[psutil.Process]:
        process = self._process
        with suppress(psutil.Error):
            if process and process.returncode is None:
                return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        return []

    def retire(self) -> int | None:
        """Returns its exit status."""
        for member in self.family():
            with suppress(psutil.Error):
                member.kill()
        process, self._process = self._process, None
        return process.wait() if process else None

    def close(self) -> None:
        self._closed = True
        self.retire()


def _exit_when_orphaned(descriptor: int) -> None:
    watcher = select.poll()
    watcher.register(descriptor, select.POLLHUP)
    watcher.poll()
    os._exit(1)


def serve() -> None:
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    threading.Thread(target=_exit_when_orphaned, args=(descriptor,), daemon=True).start()
    warm_up()
    channel = Connection(descriptor)
    while True:
        try:
            function, arguments = channel.recv()
        except EOFError:
            return
        channel.send(function(*arguments))

"""Start confined processes from one fork server, which has imported torch and Triton once for all of them."""

from __future__ import annotations

import atexit
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kernelpro.sandbox.process.isolation import Confinement

PASSED_VARIABLES = re.compile(
    r"PATH|TMPDIR|LD_LIBRARY_PATH|LANG|LC_\w+|CC|CXX|CPATH|LIBRARY_PATH|CUDA_\w+|NVIDIA_\w+|TRITON_\w+_PATH|CUTLASS_PATH"
)
SECRET_NAMES = re.compile(r"KEY|TOKEN(?!S)|SECRET|PASSWORD|PASSWD|CREDENTIAL|AUTH|COOKIE|PROXY", re.IGNORECASE)
NEVER_PASSED = {"CUDA_LAUNCH_BLOCKING"}  # it would add a wait to every launch that is timed
FIXED_VARIABLES = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check initialises CUDA, which does not survive a fork
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
CHANNEL_FD = 3


@dataclass(frozen=True)
class ProcessSpec:
    confinement: Confinement
    environment: dict[str, str]
    python_path: tuple[str, ...]  # to add to the fork server's, which is ours as it was when the server started
    command: tuple[str, ...] = ()  # if empty, the process answers calls on its channel


def environment(also: Iterable[str] = ()) -> dict[str, str]:
    """What a worker sees of ours: the toolchain's variables and those named, unless a name suggests a secret."""
    names = {*filter(PASSED_VARIABLES.fullmatch, os.environ), *(name for name in also if name in os.environ)}
    return {name: os.environ[name] for name in names - NEVER_PASSED if not SECRET_NAMES.search(name)} | FIXED_VARIABLES


def python_path() -> tuple[str, ...]:
    """The script's own folder goes last, so that a file there cannot stand in for a package."""
    own = 0 if sys.flags.safe_path else 1
    return tuple(str(Path(entry).absolute()) for entry in (*sys.path[own:], *sys.path[:own]))


def python_command(module: str, function: str) -> tuple[str, ...]:
    """Calls `function` in a new interpreter that finds the packages that this one finds."""
    paths = list(dict.fromkeys([*python_path(), str(Path(__file__).parents[3])]))
    # With -P, that interpreter does not take the first of these for a script's folder.
    return (sys.executable, "-P", "-c", f"import sys; sys.path[:] = {paths!r}; import {module}; {module}.{function}()")


class _Server:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [*python_command("kernelpro.sandbox.process.fork_server", "serve"), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=environment(),
                start_new_session=True,
            )
        atexit.register(self.stop)

    def stop(self) -> None:
        if self.owner == os.getpid():
            with self.requests, self.process:
                self.process.kill()


_server: _Server | None = None
_starting = threading.Lock()


def _running_server() -> _Server:
    global _server
    with _starting:
        if _server is None or _server.owner != os.getpid() or _server.process.poll() is not None:
            _server = _Server()
        return _server


def warm_up() -> None:
    """Start the fork server in the background, if it is not running."""
    _running_server()


class Process:
    """A job under a supervisor, which ends its whole process tree when the lifeline closes, even by our death."""

    def __init__(self, job: ProcessSpec) -> None:
        self.channel, their_channel = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        self._outputs = [os.memfd_create("output") for _ in range(2)]
        with their_channel, their_lifeline:
            descriptors = [their_lifeline.fileno(), *self._outputs, their_channel.fileno()]
            socket.send_fds(_running_server().requests, [b"job"], descriptors)
        self._lifeline.sendall(pickle.dumps(job))

    def wait(self, timeout_s: float) -> str | None:
        """The exit status as a number, or "memory" if the supervisor ended it for that; None if it is still running."""
        self._lifeline.settimeout(timeout_s)
        try:
            return self._lifeline.recv(64, socket.MSG_PEEK).decode()
        except TimeoutError:
            return None
        except OSError:
            return ""

    def output(self, stream: int, last_bytes: int = 1 << 26) -> str:
        """What it wrote to standard output (1) or standard error (2)."""
        descriptor = self._outputs[stream - 1]
        size = os.fstat(descriptor).st_size
        return os.pread(descriptor, min(size, last_bytes), max(0, size - last_bytes)).decode(errors="replace")

    def kill(self) -> None:
        """Safe from any thread; one that is waiting for a reply wakes up."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self.channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if not self._outputs:
            return
        self.kill()
        self.wait(10)
        self.channel.close()
        self._lifeline.close()
        while self._outputs:
            os.close(self._outputs.pop())

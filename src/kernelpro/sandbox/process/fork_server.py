"""The fork server. Each job gets a supervisor, which makes the namespaces, forks the worker and outlives it."""

from __future__ import annotations

import fcntl
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from select import select

import psutil

from kernelpro.sandbox.process import isolation
from kernelpro.sandbox.process.spawn import CHANNEL_FD, ProcessSpec

WARM_MODULES = (
    "kernelpro.sandbox.process.capabilities",
    "kernelpro.sandbox.workers.candidate",
    "kernelpro.sandbox.workers.reference",
    "kernelpro.sandbox.workers.full_size",
    "triton.experimental.gluon.nvidia.hopper",  # the first launch imports it, to tell its descriptors from tensors
    "torch._dynamo",  # the first use of any dispatch mode imports it, which takes two seconds
)
WATCH_INTERVAL_S = 0.25
MOST_PROCESSES = 256


def serve() -> None:
    # When our owner dies, its end of our standard input closes, and SIGIO ends us even in the middle of an import.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select([0], [], [], 0)[0]:
        return
    requests = socket.socket(fileno=int(sys.argv[1]))
    if requests.fileno() != CHANNEL_FD:  # reserve it, lest a library keep a file there
        os.dup2(os.open(os.devnull, os.O_RDONLY), CHANNEL_FD)
    gc.disable()
    with suppress(Exception):  # the worker that needs the module reports the error
        warm()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 8, 4)[1]:
        _fork(_supervisor, requests, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def warm() -> None:
    """What every worker would otherwise do again. Nothing here may start a thread or touch CUDA."""
    for name in WARM_MODULES:
        importlib.import_module(name)
    from triton import knobs
    from triton.runtime.cache import triton_key

    from kernelpro.sandbox.interpreter.language import interpreted_language

    triton_key()  # hashes the whole compiler
    interpreted_language().close()  # rewrites Triton's standard library
    for tool in ("ptxas", "cuobjdump", "nvdisasm"):
        getattr(knobs.nvidia, tool)  # runs it to ask for its version


def _fork(function: Callable[..., None], *arguments: object) -> int:
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _supervisor(requests: socket.socket, lifeline: int, stdout: int, stderr: int, channel: int) -> None:
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream, descriptor in ((1, stdout), (2, stderr)):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    job: ProcessSpec = pickle.load(os.fdopen(lifeline, "rb", closefd=False))
    isolation.adopt_orphans()
    worker = _fork(_worker, job, isolation.enter_namespaces(job.confinement), channel, lifeline)
    os.close(channel)
    try:
        ending = _watch(worker, lifeline, job.confinement.resident_bytes)
    finally:
        status = _end_tree(worker)
    os.write(lifeline, (ending or str(status)).encode())
    os._exit(0)


def _watch(worker: int, lifeline: int, resident_bytes: int | None) -> str | None:
    """Returns when the worker has ended or has to be ended."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    while not os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        ready = select([lifeline, woken.fileno()], [], [], WATCH_INTERVAL_S)[0]
        if lifeline in ready:
            break
        if ready:
            woken.recv(4096)
        elif resident_bytes:
            tree = psutil.Process().children(recursive=True)
            if len(tree) > MOST_PROCESSES or sum(map(_resident, tree)) > resident_bytes:
                return "memory"
    signal.set_wakeup_fd(-1)
    return None


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def _end_tree(worker: int) -> int:
    """Killing the first process of a PID namespace ends the rest. Without one, the orphans come to us."""
    with suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)
    os.kill(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for orphan in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        orphan.kill()
    return status


def _worker(job: ProcessSpec, namespaces: list[isolation.Means], channel: int, lifeline: int) -> None:
    isolation.die_with_parent()
    os.setsid()
    os.dup2(channel, CHANNEL_FD)
    for descriptor in {channel, lifeline} - {CHANNEL_FD}:
        os.close(descriptor)
    os.chdir(job.confinement.folder)
    in_force = isolation.confine(job.confinement, namespaces)
    os.environ.clear()
    os.environ.update(job.environment)
    tempfile.tempdir = None
    sys.path += [entry for entry in job.python_path if entry not in sys.path]
    os.write(CHANNEL_FD, bytes(means in in_force for means in isolation.ALL_MEANS))
    if job.command:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(job.command[0], job.command)
    importlib.import_module("kernelpro.sandbox.process.rpc").answer_calls()

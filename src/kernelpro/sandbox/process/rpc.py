"""Call the methods of an object that lives in another process.

Requests are pickled, since we write them. Replies may come from a candidate, so they are MessagePack, checked against
the method's return type, and they never travel by standard output or the exit status.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import re
import signal
import socket
import struct
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, get_type_hints

import ormsgpack
from pydantic import TypeAdapter

from kernelpro.records import CANDIDATE_FILE, InputError, how_to_install
from kernelpro.sandbox.interpreter import steps_taken
from kernelpro.sandbox.process.isolation import ALL_MEANS
from kernelpro.sandbox.process.spawn import CHANNEL_FD, Process, ProcessSpec

LARGEST_REPLY_BYTES = 1 << 30
START_S = 300.0  # the fork server may still be importing, on a busy machine
# Patience is in CPU time outside the interpreter and the compilers. A worker that computes says so at every tick, so
# that a busy machine does not make it look hung.
TICKS_PER_PATIENCE = 20
SILENT_PATIENCE = 3  # for so many times the patience, by the wall clock, a worker may be asleep or in one C call
MOST_TICKS = 30 * TICKS_PER_PATIENCE
NEEDS_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|0 active drivers|CUDA_HOME|cudaErrorInsufficientDriver"
    r"|cudaErrorNoDevice|No module named '(cuda|cutlass)|dummy base class|cpp_extension\.py|'CUDA' backend"
)
BUILDING = re.compile(
    r"triton/(compiler/|testing.py)|torch/_inductor/|cupy/cuda/compiler|readers/nvrtc|intercept/cupy_launches"
)  # slow but finite
MISSING_EXTRAS = {
    "cuda": re.compile(r"No module named 'cupy|libnvrtc|Failed to find CUDA headers"),
    "cute": re.compile(r"metadata was found for nvidia-cutlass|No module named 'cutlass_library"),
}
OUT_OF_MEMORY = re.compile(r"MemoryError|[Oo]ut of memory|can't allocate memory|Cannot allocate memory|bad_alloc")

Held = TypeVar("Held")
Reply = TypeVar("Reply")
Arguments = ParamSpec("Arguments")
Cause = Literal[
    "raised", "compile", "illegal-access", "race", "memory", "hang", "died", "needs-gpu", "too-slow", "bad-op"
]


@dataclass
class Failure(Exception):
    """Why a worker gave no answer."""

    cause: Cause
    message: str
    integers: tuple[int, ...] = ()  # the arguments of the kernel that made an illegal access


class Overdue(BaseException):
    """Not an Exception, so that a `try` in the candidate's loop does not swallow it."""


class Worker(Generic[Held]):
    def __init__(self, job: ProcessSpec, kind: Callable[..., Held], *arguments: Any) -> None:
        """Returns at once; the object is made in the worker at the first call."""
        self._process = Process(job)
        self._construction: tuple[Any, ...] | None = (kind, arguments)
        self.in_force: tuple[str, ...] = ()

    def __enter__(self) -> Worker[Held]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.close()

    def kill(self) -> None:
        self._process.kill()

    def standard_error(self) -> str:
        return self._process.output(2, 1 << 16)

    def call(
        self,
        patience_s: float,
        method: Callable[Concatenate[Held, Arguments], Reply],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Reply:
        construction, self._construction = self._construction, None
        channel = self._process.channel
        try:
            if construction:
                flags = _read(channel, len(ALL_MEANS), time.monotonic() + START_S)
                self.in_force = tuple(means for means, holds in zip(ALL_MEANS, flags, strict=True) if holds)
            channel.settimeout(patience_s * SILENT_PATIENCE)
            _send(channel, pickle.dumps((construction, patience_s, method.__name__, args, kwargs)))
            messages = (_receive(channel, time.monotonic() + patience_s * SILENT_PATIENCE) for _ in range(MOST_TICKS))
            if not (message := next(filter(None, messages), None)):
                self.kill()
                raise Failure(
                    "too-slow", f"was still at work after {MOST_TICKS // TICKS_PER_PATIENCE * patience_s:g} s"
                )
            succeeded, value = ormsgpack.unpackb(message)
            reply = _adapter(method if succeeded else None).validate_python(value)
        except TimeoutError:
            self.kill()
            raise Failure("hang", f"gave no answer within {patience_s * SILENT_PATIENCE:g} s") from None
        except (EOFError, OSError):
            raise self._death() from None
        except (ValueError, TypeError):
            self.kill()
            raise Failure("died", "sent a reply that is not one") from None
        if not succeeded:
            raise reply
        return reply

    def _death(self) -> Failure:
        ending = self._process.wait(10) or ""
        if ending == "memory":
            return Failure("memory", "took more memory or processes than a worker may have")
        place = _place_of_death(self.standard_error())
        if ending.startswith("-"):
            return Failure("died", f"was ended by a signal ({signal.strsignal(-int(ending))}){place}")
        return Failure("died", f"ended its process (status {ending or 'unknown'}) without an answer{place}")


def _place_of_death(log: str) -> str:
    """faulthandler lists the frames from the innermost outwards, and then every extension module."""
    if own := re.search(rf'{CANDIDATE_FILE}", line (\d+)', log):
        return f" in line {own[1]}"
    if top := re.search(r'^(?:Current thread|Stack).*\n\s+File "(?:.*/)?(.*)", (line .*)', log, re.MULTILINE):
        return f" in {top[1]}, {top[2]}"
    return f": {log.strip().splitlines()[-1][:300]}" if log.strip() else ""


@cache
def _adapter(method: Callable[..., Any] | None) -> TypeAdapter[Any]:
    reply: Any = get_type_hints(method)["return"] if method else Failure
    return TypeAdapter(reply)


def _send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(struct.pack("Q", len(message)) + message)


def _receive(channel: socket.socket, deadline: float | None = None) -> bytearray:
    (size,) = struct.unpack("Q", _read(channel, 8, deadline))
    if size > LARGEST_REPLY_BYTES:
        raise ValueError("the message is too long")
    return _read(channel, size, deadline)


def _read(channel: socket.socket, size: int, deadline: float | None) -> bytearray:
    message = bytearray(size)
    missing = memoryview(message)
    while missing:
        channel.settimeout(deadline and max(deadline - time.monotonic(), 1e-3))
        if not (count := channel.recv_into(missing)):
            raise EOFError
        missing = missing[count:]
    return message


def answer_calls() -> None:
    """The worker's side. It never returns."""
    steps = ticks_left = 0

    def tick(number: int, frame: FrameType | None) -> None:
        nonlocal steps, ticks_left
        is_building = any(BUILDING.search(caller.f_code.co_filename) for caller, _ in traceback.walk_stack(frame))
        ticks_left -= steps == steps_taken() and not is_building
        steps = steps_taken()
        if ticks_left <= 0:
            ticks_left = TICKS_PER_PATIENCE
            raise Overdue
        channel.sendall(struct.pack("Q", 0))

    channel, held = socket.socket(fileno=CHANNEL_FD), None
    channel.set_inheritable(False)
    faulthandler.enable()
    signal.signal(signal.SIGPROF, tick)
    signal.siginterrupt(signal.SIGPROF, False)
    while True:
        try:
            construction, patience_s, name, args, kwargs = pickle.loads(_receive(channel))
        except EOFError:
            os._exit(0)
        try:
            try:
                ticks_left, tick_s = TICKS_PER_PATIENCE, patience_s / TICKS_PER_PATIENCE
                signal.setitimer(signal.ITIMER_PROF, tick_s, tick_s)
                held = construction[0](*construction[1]) if construction else held
                reply = ormsgpack.packb((True, getattr(held, name)(*args, **kwargs)))
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except BaseException as error:
            reply = ormsgpack.packb((False, vars(_explained(error, patience_s))))
        _send(channel, reply)


def _explained(error: BaseException, patience_s: float) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, InputError):
        is_too_large = OUT_OF_MEMORY.search(str(error))
        return Failure("memory", f"ran out of memory: {error}") if is_too_large else Failure("bad-op", str(error))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.endswith(CANDIDATE_FILE)]
    place = f" in line {own[-1].lineno} (`{(own[-1].line or '')[:120]}`)" if own else ""
    kind = type(error).__name__
    while type(error).__name__ == "CompilationError" and error.__cause__ and not getattr(error, "error_message", ""):
        error = error.__cause__
    text = str(error).strip().encode(errors="replace").decode()
    text = text if len(text) < 900 else f"{text[:300]} ... {text[-600:]}"
    if isinstance(error, Overdue):
        return Failure("hang", f"was still running after {patience_s:g} s{place}")
    if kind == "IllegalAccess" or re.search("illegal (memory|instruction)|misaligned address", text):
        return Failure("illegal-access", f"made an illegal access{place}: {text}", getattr(error, "integers", ()))
    if kind == "DataRace":
        return Failure("race", f"has a race{place}: {text}")
    for extra in (extra for extra, sign in MISSING_EXTRAS.items() if sign.search(text)):
        return Failure("needs-gpu", f"lacks a package{place}: {text}. To get it, {how_to_install(extra)}")
    if kind in ("NotInterpretable", "NeedsGpu") or NEEDS_GPU.search(
        " ".join([text, *(frame.filename for frame in frames)])
    ):
        return Failure("needs-gpu", f"needs a GPU{place}: {text}")
    if OUT_OF_MEMORY.search(f"{kind} {text}"):
        return Failure("memory", f"ran out of memory{place}: {text}")
    from_compiler = kind in ("CompilationError", "CompileTimeAssertionFailure", "OutOfResources", "PTXASError")
    from_compiler = from_compiler or kind in ("CudaBuildError", "CompileException", "NVRTCError")
    from_compiler = from_compiler or type(error.__cause__ or error.__context__).__name__ == "NVRTCError"
    from_compiler = from_compiler or any("triton/compiler" in frame.filename for frame in frames)
    return Failure("compile" if from_compiler else "raised", f"raised {kind}{place}: {text}")

"""One published time beside its estimate, and the limits under which a dry run is made."""

import multiprocessing
import os
import resource
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch._dynamo  # noqa: F401  # fake tensors import it, which each process would do again

from kernelpro.problem.blame import first_line

LEAST_MS = 0.05  # of a Triton call; below that, the launch and the timer decide


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    measured_ms: float
    estimated: float | str  # milliseconds, or why there are none


def isolated(work: Callable[[], Any], cpu_seconds: int) -> Any:
    """What `work` returns in a process of its own, or a sentence that says why it did not."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
            resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))
            warnings.simplefilter("ignore")
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            theirs.send(work())
        except Exception as error:
            theirs.send(first_line(error)[:160])
        finally:
            os._exit(0)
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return f"it crashed, or took over {cpu_seconds} s"
    finally:
        os.waitpid(child, 0)

"""Time a delivered kernel file on the GPU, in turns with its peers."""

import signal
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from llm.peers import Peer
from torch.utils._pytree import tree_leaves

from kernelpro.cure.kernels import load_kernel
from kernelpro.problem import Problem
from kernelpro.problem.blame import first_line
from kernelpro.problem.step import Stepper
from kernelpro.sandbox.timing.clock import time_once

OURS = "kernelpro"
WARM_UP_CALLS, CALLS = 3, 15
LARGEST_ERROR = 0.05  # of a result's norm, or the share of its integers; this only shows that a peer is the same op


class _TooSlow(BaseException):
    """Not an Exception, which Dynamo would take for a reason to fall back."""


@torch.no_grad()
def timed_beside(
    problem: Problem, run: Path | None, peers: Mapping[str, Peer], limit_s: int
) -> tuple[dict[str, float], dict[str, str]]:
    """The median milliseconds of each, and why the others did not run. The first peer that runs is the reference."""
    warnings.filterwarnings("error", "The kernels do not cover")
    model, inputs, stepper = problem.model("cuda"), problem.inputs("cuda"), Stepper(problem, "cuda")
    calls: dict[str, Callable[[], Any]] = {}
    skipped, expected = {}, None
    for name, peer in peers.items():
        try:
            with _time_limit(limit_s):
                call = partial(stepper.of(model, peer(model, inputs)), *inputs)
                found = [tensor.clone() for tensor in tree_leaves(call())]
        except (Exception, _TooSlow) as error:
            skipped[name] = f"not ready in {limit_s} s" if isinstance(error, _TooSlow) else first_line(error)[:200]
            continue
        if _agree(found, expected := expected or found):
            calls[name] = call
        else:
            skipped[name] = "it gives other results"
    if run:
        ours = problem.model("cuda", model_class=partial(load_kernel, run))
        ours.load_state_dict(model.state_dict())
        calls[OURS] = partial(stepper.of(ours), *inputs)
        if expected and not _agree(tree_leaves(calls[OURS]()), expected):
            raise SystemExit(f"the kernels in {run} give other results than {next(iter(calls))}")
    turns = [[time_once(call, "cuda")[0] for call in calls.values()] for _ in range(WARM_UP_CALLS + CALLS)]
    return dict(zip(calls, map(statistics.median, zip(*turns[WARM_UP_CALLS:], strict=True)), strict=True)), skipped


def _agree(found: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    def error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
        if not theirs.is_floating_point():
            return float((ours != theirs).float().mean())
        return float((ours - theirs).norm(dtype=torch.float32) / theirs.norm(dtype=torch.float32))

    return all(error(*pair) <= LARGEST_ERROR for pair in zip(found, expected, strict=True))


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _TooSlow

    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)

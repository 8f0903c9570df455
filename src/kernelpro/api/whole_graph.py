"""On a GPU: check a whole graph with its kernels against eager PyTorch, and time it beside `torch.compile`."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelpro.records import Measurement, Precision
from kernelpro.report.result import status_of

Function = Callable[..., Any]
ROUNDS = 9  # a fixed number, since the ranks of a distributed job must all make the same calls
SAMPLE_ELEMENTS = 1 << 16
ERROR_FACTOR = 4
TF32_EPSILON = 2.0**-10


def compare(
    functions: Mapping[str, Function], arguments: Sequence[Any], written: Collection[int], precision: Precision
) -> tuple[Measurement, str | None]:
    """`functions` are "kernels", "eager" and "compile". Returns their times, and why not to use the kernels.

    `written` are the places of the arguments that they change. Those, and the random generators, are left as they are.
    """
    device = next(x.device for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda)
    samples, times = dict[str, list[torch.Tensor]](), {name: list[float]() for name in functions}
    # Checkpointing would otherwise count what these calls save for their backward passes.
    with torch.cuda.device(device), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        for number in range(-2, ROUNDS):  # the first call compiles, and the second records its launches
            for name, function in functions.items():
                with torch.random.fork_rng([device]), _allowing_tf32(name != "kernels" and precision != "match"):
                    results, time_ms = _timed_step(function, arguments, written)
                samples[name] = [_sample(x) for x in results] if number == -1 else samples.get(name, [])
                times[name] += [time_ms] * (number >= 0)
                del results
    medians = {name: statistics.median(values) for name, values in times.items()}
    spreads = {name: (q := statistics.quantiles(values))[2] - q[0] for name, values in times.items()}
    measurement = Measurement("measured", medians.pop("kernels"), spreads.pop("kernels"), medians, spreads)
    if not all(map(_agrees, samples["kernels"], samples["eager"], samples["compile"])):
        return measurement, "as a whole it is further from eager PyTorch with the kernels than torch.compile is"
    is_gain = status_of(measurement) == "improved"
    return measurement, None if is_gain else "as a whole it was not measured to be faster with the kernels"


@contextmanager
def _allowing_tf32(is_allowed: bool) -> Iterator[None]:
    """Where the kernels may use it, so may the baselines."""
    with ExitStack() as undo:
        if is_allowed:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")
        yield


def _timed_step(function: Function, arguments: Sequence[Any], written: Collection[int]) -> tuple[list[Any], float]:
    """The outputs, the changed arguments and the gradients of one call."""
    sources = {id(x): x.detach().requires_grad_() for x in arguments if getattr(x, "requires_grad", False)}
    given = [sources.get(id(x), x) for x in arguments]
    given = [x.clone() if place in written else x for place, x in enumerate(given)]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    outputs = [x for x in tree_leaves(function(*given)) if isinstance(x, torch.Tensor)]
    gradients: Sequence[Any] = ()
    if roots := [x for x in outputs if x.grad_fn and torch.is_grad_enabled()]:
        with torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(
                roots, [*sources.values()], [x.detach() for x in roots], materialize_grads=True
            )
    end.record()
    torch.cuda.synchronize()
    return [*outputs, *(given[place] for place in written), *gradients], start.elapsed_time(end)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // SAMPLE_ELEMENTS | 1].clone()


def _agrees(ours: torch.Tensor, eager: torch.Tensor, inductor: torch.Tensor) -> bool:
    """Each region has been verified closely. This finds a fault in how they are joined."""

    def error(tensor: torch.Tensor) -> float:
        is_same = (tensor == eager) | (tensor.isnan() & eager.isnan())
        return float((tensor.double() - eager.double()).masked_fill(is_same, 0).norm())

    epsilon = max(torch.finfo(eager.dtype).eps, TF32_EPSILON) if eager.is_floating_point() else 0
    size = float(eager.double().nan_to_num(0, 0, 0).norm())
    is_alike = (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
    return is_alike and error(ours) <= ERROR_FACTOR * max(epsilon * size, error(inductor))

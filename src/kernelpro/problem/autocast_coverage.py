"""Find the autocasts under which a graph is right: those under which its forward is captured the same."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelpro.intercept.fake_gpu import fake_cuda_autocast
from kernelpro.problem.autocast import DEVICES, DTYPES
from kernelpro.problem.capture import Capture, quietly
from kernelpro.problem.graph import Graph, Op, Uncapturable
from kernelpro.problem.opfile import Problem
from kernelpro.problem.tracer import Tracer


def with_autocasts(problem: Problem, seen: Capture) -> Capture:
    """An op that is called under autocast gets only that dtype, on each device type where it makes the same graph."""
    if not seen.graphs:
        return seen
    own = "cuda" if torch.cuda.is_available() else "cpu"
    captured_under = own, problem.autocast_dtype
    states = list(product(DEVICES, [problem.autocast_dtype] if problem.autocast_dtype else DTYPES.values()))
    graphs, failure = [], seen.failure
    with quietly():
        instance = problem.unallocated(own)
        whole = Tracer(problem, instance.model, "", None, {})
        whole.rolling.may_roll = lambda loop: False
        if seen.failure:  # for the arguments of its submodules
            with suppress(Exception):
                whole.run(instance.inputs, {})
        calls: dict[str, tuple[Any, Any]] = whole.calls | {"": (instance.inputs, {})}

        def computed(graph: Graph, device: str, dtype: torch.dtype | None, like: Graph | None = None) -> Graph | None:
            tracer = Tracer(problem, instance.model.get_submodule(graph.path), graph.path, graph, {})
            card = nullcontext() if device in (own, "cpu") else fake_cuda_autocast()
            with suppress(Exception), card, _Compared(tracer.recorder.ops, like):
                return _on_any_device(tracer.forward_under(device, dtype, *calls[graph.path]))
            return None

        for graph in seen.graphs:
            first = computed(graph, *captured_under)
            if (
                graph.enters_autocast
                and not problem.autocast
                and own == "cpu"
                and computed(graph, "cuda", None) != first
            ):
                failure = failure or "the forward enters an autocast that casts otherwise on a GPU, so it needs one"
                continue
            same = [x for x in states if x == captured_under or (first and computed(graph, *x, first) == first)]
            graphs.append(replace(graph, autocasts=tuple(same) if problem.autocast else (None, *same)))
    return replace(seen, graphs=tuple(graphs), failure=failure)


class _Compared(TorchFunctionMode):
    """Makes the ops that copy the same on all devices, and ends a capture at its first result that is not `like`'s."""

    def __init__(self, ops: list[Op], like: Graph | None) -> None:
        super().__init__()
        self.ops, self.like = ops, like

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, last = kwargs or {}, len(self.ops) - 1
        if (
            self.like
            and self.ops
            and self.ops[last].results not in [op.results for op in self.like.ops[last : last + 1]]
        ):
            raise Uncapturable("it is another graph")
        if function is torch.Tensor.contiguous:  # the layout of attention's result depends on the device
            return args[0].clone(**{"memory_format": torch.contiguous_format, **kwargs})
        if function in (torch.tensor, torch.Tensor.new_tensor):  # on a GPU, this is two ops
            device = kwargs.get("device") or getattr(args[0], "device", "cpu")
            return function(*args, **kwargs | {"device": "cpu"}).to(device)
        return function(*args, **kwargs)


def _on_any_device(graph: Graph) -> Graph:
    """Autocast passes `dtype=float32` to a softmax that had none. The type of the result says whether that matters."""
    ops = [
        replace(op, arguments={k: x for k, x in op.arguments.items() if k not in ("device", "dtype")}, shares=None)
        for op in graph.ops
    ]
    return replace(graph, ops=tuple(ops))

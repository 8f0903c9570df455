"""What `torch.compile` would launch for an op: its graph goes through Inductor, whose code then has a dry run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_map_only

from kernelpro.hardware import Target
from kernelpro.intercept import inductor_offline
from kernelpro.intercept.cpu_as_cuda import autocast_on_cpu
from kernelpro.intercept.fused_ops import as_library_call, keeping_fused_ops
from kernelpro.intercept.torch_calls import LibraryCall, tensors_in
from kernelpro.intercept.triton_launches import Launch
from kernelpro.problem import Problem
from kernelpro.problem.autocast import autocasting
from kernelpro.problem.step import Stepper
from kernelpro.profilers.estimate.call_cost import REPLAYED, HostTime, Recording, Work
from kernelpro.profilers.estimate.dry_run import record
from kernelpro.profilers.estimate.kernel_cost import kernel_cost
from kernelpro.records import Precision

MOST_OPS = 1000  # in one graph; Inductor takes minutes for more
# From benchmarks/host_time.py: the guards and wrappers take 25 µs for 3 tensors, and 169 for 123.
CALL_US, TENSOR_US = 22.0, 1.2

Traced = tuple[torch.fx.GraphModule, Sequence[torch.Tensor]]


class NotEstimated(Exception):
    """Its message says why, in words that can follow "because"."""


def record_compiled(problem: Problem, target: Target, precision: Precision) -> Recording:
    """Inductor keeps what it learns of the card, so use a process for one target only."""
    with inductor_offline.inductor_for(target), keeping_fused_ops(), _matmuls_at(precision):
        try:
            graphs = _traced(problem, precision)
        except (DataDependentOutputException, DynamicOutputShapeException):
            raise NotEstimated("the op's work depends on values that the host reads") from None
        codes = [inductor_offline.generate(*traced) for traced in graphs]
        with FakeTensorMode(allow_non_fake_inputs=True):
            calls = list(map(inductor_offline.load, codes))
            time_of = lambda launch: kernel_cost(launch, target, disassemble=False).time_ms  # noqa: E731
            recording = record(lambda: [call() for call in calls], target, time_of=time_of)
    if recording.output is None:
        raise NotEstimated("Inductor's code does not run to its end on fake tensors")
    work = tuple(map(_to_cost, recording.work))
    call_us = sum(CALL_US + TENSOR_US * len(code.inputs) for code in codes)
    return replace(recording, work=work, host=HostTime(call_us, REPLAYED.launch_us))


def _to_cost(piece: Work) -> Work:
    """Disassembling takes 0.4 s, and tells nothing of a kernel that runs for a few microseconds."""
    if isinstance(piece, Launch) and inductor_offline.is_small(piece.values):
        return replace(piece, cubin=None)
    return as_library_call(piece) if isinstance(piece, LibraryCall) else piece


def _traced(problem: Problem, precision: Precision) -> list[Traced]:
    """Autograd needs the driver even for fake CUDA tensors, so a backward pass is traced on the CPU and then moved."""
    device = "cpu" if problem.backward else "cuda"
    instance = problem.unallocated(device)
    state = dict(instance.model.named_parameters()) | dict(instance.model.named_buffers())
    for path, layer in instance.model.named_modules():  # tensors that are plain attributes
        state |= {f"{path}.{name}".lstrip("."): x for name, x in vars(layer).items() if isinstance(x, torch.Tensor)}
    dtype = problem.autocast_dtype or (torch.float16 if precision == "half" else None)
    graphs: list[Traced] = []

    def functional(weights: dict[str, torch.Tensor], inputs: Any) -> Any:
        with _reparametrize_module(instance.model, weights, tie_weights=True), _counting_ops():
            return instance.model(*inputs)

    def keep(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        graphs.append((_on_card(gm) if problem.backward else gm, list(example_inputs)))
        return make_boxed_func(gm)

    assert instance.fake_mode
    with instance.fake_mode, torch.no_grad(), autocasting(device, dtype):
        if problem.backward:
            passes = aot_function(functional, keep, keep, min_cut_rematerialization_partition, select_decomp_table())
            with autocast_on_cpu():
                Stepper(problem, device).of(instance.model, lambda *inputs: passes(state, inputs))(*instance.inputs)
        else:
            examples = tensors_in((state, instance.inputs))

            def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
                given = iter(tensors)
                return tensors_in(
                    functional(*tree_map_only(torch.Tensor, lambda _: next(given), (state, instance.inputs)))
                )

            with patch.object(proxy_tensor, "CONSTANT_NUMEL_LIMIT", 0):  # it would really copy a scalar to the card
                keep(proxy_tensor.make_fx(flat)(*examples), examples)
    return graphs


def _on_card(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    moved = torch.fx.GraphModule(graph, torch.fx.Graph.__deepcopy__(graph.graph))
    moved.graph.set_codegen(torch.fx.graph.CodeGen())
    for node in moved.graph.nodes:
        node.args, node.kwargs = tree_map_only(
            torch.device, lambda _: torch.device("cuda", 0), (node.args, dict(node.kwargs))
        )
        node.meta.clear()
    moved.recompile()
    return moved


@contextmanager
def _counting_ops() -> Iterator[None]:
    """A count, and not a time, so that the same ops have an estimate on every machine."""
    create_node, made = torch.fx.Graph.create_node, iter(range(MOST_OPS))

    def counted(graph: torch.fx.Graph, *args: Any, **kwargs: Any) -> torch.fx.Node:
        node = create_node(graph, *args, **kwargs)
        if isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view and next(made, None) is None:
            raise NotEstimated(f"its graph has more than {MOST_OPS:,} ops")
        return node

    with patch.object(torch.fx.Graph, "create_node", counted):
        yield


@contextmanager
def _matmuls_at(precision: Precision) -> Iterator[None]:
    """Inductor turns attention that is written out in float32 into one kernel only where TF32 is allowed."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest" if precision == "match" else "high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)

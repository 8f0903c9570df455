"""What Inductor would launch for an op on an H100, found with no GPU. It patches private names of torch 2.13.

The op is traced whole, with its backward pass if it has one, and goes through Inductor's own passes, scheduler and code
generation. Bytes are the scheduler's count: each buffer once for each kernel that takes it. A library call counts as
one launch. The padding of matmuls, which Inductor decides by timing, is off.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _triton
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors, fake_gpu
from kernelpro.problem import Problem
from kernelpro.problem.step import Stepper
from kernelpro.problem.unallocated import as_fake

SETTINGS = {"shape_padding": False, "force_disable_caches": True, "joint_graph_constant_folding": False}


class _Generated(BaseException):
    """Carries the code out, past Inductor's own handlers."""


def launches_and_bytes(problem: Problem) -> tuple[int, int]:
    graph, examples = _traced(problem)
    with _h100(), torch.no_grad():
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        try:
            compile_fx(graph, [as_fake(tensor, mode, "cuda") for tensor in examples])
        except _Generated as generated:
            code, moved = generated.args
    call = re.sub(r"#.*", "", re.split(r"def (?:get_args|benchmark_compiled_module)", code.split("def call(")[1])[0])
    return len(re.findall(r"triton_\w+\.run\(|(?:extern_kernels|torch\.ops\.aten)\.[.\w]+\(", call)), moved


def _traced(problem: Problem) -> tuple[torch.fx.GraphModule, list[torch.Tensor]]:
    """Autograd needs the driver even for fake CUDA tensors, so a backward pass is traced on the CPU and then moved."""
    device = "cpu" if problem.backward else "cuda"
    with fake_cuda_tensors():
        instance = problem.unallocated(device)
    state = dict(instance.model.named_parameters()) | dict(instance.model.named_buffers())
    stepper = Stepper(problem, device)

    def call(*tensors: torch.Tensor) -> tuple[Any, ...]:
        with _reparametrize_module(instance.model, dict(zip(state, tensors, strict=False))):
            return tuple(tree_leaves(stepper.of(instance.model)(*tensors[len(state) :])))

    examples = [*state.values(), *instance.inputs]
    with _h100(), instance.fake_mode, torch.no_grad():
        graph = make_fx(call, pre_dispatch=not problem.backward)(*examples)
    for node in graph.graph.nodes:
        node.kwargs = tree_map_only(torch.device, lambda _: torch.device("cuda", 0), dict(node.kwargs))
        node.meta.clear()
    graph.recompile()
    return graph, examples


def _stop(graph: GraphLowering) -> None:
    code = graph.codegen()[0].value
    # The scheduler takes a fused kernel or a library call to touch at most `int(1e9)` elements of each buffer.
    with patch.object(scheduler, "int", lambda _: sys.maxsize, create=True):
        moved = sum(node.get_read_write_buffers_sizes_impl(True, True) for node in graph.scheduler.nodes)
    raise _Generated(code, moved)


@contextmanager
def _h100() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(fake_gpu(load_target("h100")))
        card = torch.cuda.get_device_properties(0)
        card.gcnArchName, card.max_threads_per_block = "", 1024
        card.shared_memory_per_block, card.shared_memory_per_multiprocessor = 48 << 10, 228 << 10
        for owner, name, answer in (
            (CudaInterface, "get_device_properties", card),
            (CudaInterface.Worker, "get_device_properties", card),
            (CudaInterface, "get_compute_capability", 90),
            (CudaInterface, "current_device", 0),
            (CudaInterface, "is_bf16_supported", True),
            (scheduler, "has_triton", True),
            (_triton, "triton_hash_with_backend", "offline"),
        ):
            stack.enter_context(patch.object(owner, name, staticmethod(lambda *_, answer=answer, **__: answer)))
        stack.enter_context(patch.object(GraphLowering, "compile_to_module", _stop))
        stack.enter_context(config.patch(SETTINGS))
        yield

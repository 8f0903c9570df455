"""Inductor's code for a card that is not here, and running that code on fake tensors.

It patches private names of PyTorch's. A release that has moved one of them makes `generate` raise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.select_algorithm import extern_kernels
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _triton

from kernelpro.hardware import Target
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.torch_calls import tensors_in

SETTINGS = {
    "force_disable_caches": True,
    "compile_threads": 1,
    "shape_padding": False,  # Inductor decides it by timing
    "joint_graph_constant_folding": False,  # which needs real tensors
    "size_asserts": False,
    "alignment_asserts": False,
}
SMALL_BYTES = 16 << 20  # a kernel with smaller operands keeps its first configuration, since each takes a compile


@dataclass(frozen=True)
class Generated:
    source: str
    inputs: tuple[torch.Tensor, ...]
    constants: dict[str, torch.Tensor]


class _Done(BaseException):
    """Carries the code out, past Inductor's own handlers."""


def generate(graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor]) -> Generated:
    """Call it inside `inductor_for`. The examples' devices do not matter."""

    def stop(lowering: GraphLowering) -> None:
        source = lowering.codegen()[0].value
        raise _Done(Generated(source, tuple(tensors_in(lowering.example_inputs)), dict(lowering.constants)))

    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
        inputs = [on_card(example) for example in examples]
    try:
        with patch.object(GraphLowering, "compile_to_module", stop), torch.no_grad():
            compile_fx(graph, inputs)
    except _Done as done:
        return done.args[0]
    return Generated("def call(inputs): pass", (), {})  # the graph has no work in it


def on_card(tensor: torch.Tensor) -> torch.Tensor:
    """One like it in the current fake mode."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0")


def load(generated: Generated) -> Callable[[], Any]:
    """A call of the code on new fake tensors. Use it inside `inductor_for` and a fake mode."""
    module = ModuleType("inductor_code")
    with (
        patch.object(AsyncCompile, "triton", lambda self, name, source, **_: _Kernel(name, source)),
        patch.object(AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None),  # work on the CPU is not estimated
    ):
        exec(generated.source, vars(module))
    vars(module).update(
        {name: x if x.is_cpu else on_card(x) for name, x in generated.constants.items()},
        empty_strided_cuda=lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda:0"),
        empty_strided_cpu=lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype),
        reinterpret_tensor=lambda x, size, stride, offset=0: x.as_strided(size, stride, x.storage_offset() + offset),
        copy_misaligned=lambda x: x,
        copy_if_misaligned=lambda x: x,
    )
    inputs = list(map(on_card, generated.inputs))
    return lambda: module.call(list(inputs))


def is_small(arguments: Sequence[Any]) -> bool:
    return sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor)) <= SMALL_BYTES


class _Kernel:
    """Launches one of Inductor's kernels as any other is launched, with the configurations that Inductor would time."""

    def __init__(self, name: str, source: str) -> None:
        self._tuner = getattr(PyCodeCache.load(source), name)

    def run(self, *args: Any, stream: int) -> None:
        kernel, configs, facts = self._tuner.fn, self._tuner.configs, self._tuner.inductor_meta

        def grid(given: dict[str, Any]) -> tuple[int, int, int]:
            numbers = {name: x for name, x in given.items() if isinstance(x, int)}
            return triton_heuristics.GridExpr.from_meta(facts, numbers).eval_slow(numbers)

        taken = [
            triton.Config({k: v for k, v in x.kwargs.items() if k in kernel.arg_names}, x.num_warps, x.num_stages)
            for x in (configs[:1] if is_small(args) else configs)
        ]
        triton.autotune(taken, key=[])(kernel)[grid](*args)


@contextmanager
def inductor_for(target: Target) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(fake_gpu(target))
        card = torch.cuda.get_device_properties(0)
        vars(card).update(
            gcnArchName="",
            max_threads_per_block=1024,
            shared_memory_per_block=48 << 10,
            shared_memory_per_multiprocessor=target.core.shared_kib << 10,
        )
        for owner, name, answer in (
            (CudaInterface, "get_device_properties", card),
            (CudaInterface.Worker, "get_device_properties", card),
            (CudaInterface, "get_compute_capability", target.arch),
            (CudaInterface, "current_device", 0),
            (CudaInterface, "is_bf16_supported", True),
            (scheduler, "has_triton", True),
            (_triton, "triton_hash_with_backend", "offline"),
            (triton_helpers, "set_driver_to_gpu", None),
            (torch._C, "_cuda_getCurrentRawStream", 0),
            (torch.cuda, "_DeviceGuard", ExitStack()),
        ):
            function = staticmethod(lambda *_, answer=answer, **__: answer)
            stack.enter_context(patch.object(owner, name, function, create=owner is torch._C))
        stack.enter_context(patch.object(torch._C, "_conv_determine_backend_memory_format", _cudnn_memory_format))
        stack.enter_context(patch.object(extern_kernels, "_scaled_mm", _scaled_mm, create=True))
        stack.enter_context(config.patch(SETTINGS))
        yield


def _scaled_mm(*args: Any, out: Any = None, **kwargs: Any) -> torch.Tensor:
    """Fake tensors have no rule for its form with `out`."""
    return torch._scaled_mm(*args, **kwargs)


def _cudnn_memory_format(image: torch.Tensor, weight: torch.Tensor, backend: Any) -> torch.memory_format:
    """A build without cuDNN would answer for another kernel, and Inductor would then copy each result."""
    formats = map(torch._prims_common.suggest_memory_format, (image, weight))
    return next((x for x in formats if x != torch.contiguous_format), torch.contiguous_format)

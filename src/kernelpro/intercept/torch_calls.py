"""Catch the PyTorch ops that do work on the GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

RECURRENT = ("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu")
# PyTorch would take these apart on fake tensors, although a GPU has fused kernels for them.
_FUSED = (*RECURRENT, "aten.scaled_dot_product_attention", "aten.rms_norm")
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_NO_WORK = {
    *(*ALLOCATIONS, "resize_", "set_"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "record_stream", "is_pinned"),
    *("_assert_tensor_metadata", "is_same_size"),
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SAME_GUESSES = 200  # then the other answer, so that a `while` on a tensor's value ends
_STORAGE_IDS = itertools.count(1)

Effort = Literal["little", "much", "assume"]  # to spend on working a value out; the last may assume costly floats
Contents = Callable[[torch.Tensor, Effort], torch.Tensor | None]  # an operand's values on the CPU, if they are known


def unknown_contents(tensor: torch.Tensor, effort: Effort) -> None:
    return None


@dataclass(frozen=True, eq=False)
class LibraryCall:
    name: str  # such as aten.convolution
    arguments: dict[str, Any]  # by the names in the op's schema
    result: Any
    pointwise: bool = False
    waits: bool = False  # the host needs a value from the GPU before it can go on
    contents: Contents = unknown_contents

    @cached_property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in([value for name, value in self.arguments.items() if name != "out"])

    @cached_property
    def outputs(self) -> list[torch.Tensor]:
        return tensors_in(self.result)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike its address, this is not given to another storage after it is freed."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return vars(tensor.untyped_storage()).setdefault("storage_id", next(_STORAGE_IDS))


def share_storage_id(storage: torch.UntypedStorage, tensor: torch.Tensor) -> None:
    vars(storage)["storage_id"] = storage_id(tensor)


class CallRecorder(TorchDispatchMode):
    """Use it below autograd, where composite ops arrive whole. Values that fake tensors lack are guessed."""

    def __init__(self, on_call: Callable[[LibraryCall], None], truth: bool = True) -> None:
        super().__init__()
        self.on_call = on_call
        self.truth = truth
        self.guessed: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        name = str(func.overloadpacket)
        whole = name in _FUSED and func._overloadname != "data"
        if not whole and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        schema = func._schema.arguments
        arguments = {argument.name: argument.default_value for argument in schema}
        arguments |= {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
        try:
            on_paper = name in RECURRENT and isinstance(args[0], FakeTensor)
            result = recurrent_result(arguments) if on_paper else func(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            self.guessed.append(name)
            result = self._guess(func, name, arguments)
        call = LibraryCall(name, arguments, result, torch.Tag.pointwise in func.tags, _waits(func, arguments, result))
        if _does_work(func, call):
            self.on_call(call)
        return result

    def _guess(self, func: Any, name: str, arguments: dict[str, Any]) -> Any:
        """A number is 1, a test holds, and a selection keeps half."""
        first = next(iter(arguments.values()))
        truth = self.truth == (len(self.guessed) // _SAME_GUESSES % 2 == 0)
        half = max(1, first.numel() // 2)
        match name:
            case "aten._local_scalar_dense" if first.dtype != torch.bool:
                return 1.0 if first.is_floating_point() else 1
            case "aten._local_scalar_dense" | "aten.equal" | "aten.allclose":
                return truth
            case "aten.nonzero":
                return first.new_empty((half, first.dim()), dtype=torch.long)
            case "aten.index":
                return func(first, [part for index in arguments["indices"] for part in _as_positions(index)])
            case "aten.bincount":
                return first.new_empty(max(1, arguments["minlength"]), dtype=torch.long)
            case "aten.repeat_interleave":
                return first.new_empty(first.numel())
            case "aten._unique2" | "aten.unique_consecutive":
                return first.new_empty(half), first.long().clone(), first.new_empty(half, dtype=torch.long)
        return first.new_empty(half)


def _as_positions(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    if index is None or index.dtype not in (torch.bool, torch.uint8):
        return [index]
    return [index.new_empty(max(1, index.numel() // 2), dtype=torch.long)] * index.dim()


def _waits(func: Any, arguments: dict[str, Any], result: Any) -> bool:
    inputs = tensors_in(arguments)
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in inputs[1:])
    if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
        return True
    return any(tensor.is_cuda for tensor in inputs) and any(tensor.is_cpu for tensor in tensors_in(result))


def _does_work(func: Any, call: LibraryCall) -> bool:
    if func.is_view or torch.Tag.inplace_view in func.tags or call.name.removeprefix("aten.") in _NO_WORK:
        return False
    on_gpu = any(tensor.is_cuda and tensor.numel() for tensor in call.inputs + call.outputs)
    return on_gpu and bool(call.outputs or call.waits or func._schema.is_mutable)


def recurrent_result(arguments: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """Stepping through the sequence on fake tensors would take minutes."""
    states, sequence = tensors_in(arguments["hx"]), arguments["input"]
    width = states[0].shape[-1] * (2 if arguments["bidirectional"] else 1)
    return sequence.new_empty((*sequence.shape[:2], width)), *map(torch.empty_like, states)

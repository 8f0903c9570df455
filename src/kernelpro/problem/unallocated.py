"""Build a model and its inputs without allocating the large tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar
from unittest.mock import patch

import psutil
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import swap_tensors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.intercept.patching import SharedPatch
from kernelpro.records import InputError

REAL_ELEMENTS = 1 << 16
Built = TypeVar("Built")


class _LargeTensorsAreFake(TorchDispatchMode):
    """Small tensors stay real, because constructors and input generators read them (`.item()`, `.tolist()`)."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.fake_mode = fake_mode
        self.fake_bytes = 0  # what the tensors made from real ones, or from nothing, would take

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        in_place = torch.Tag.inplace_view not in func.tags and func._schema.name.endswith("_")
        if any(isinstance(operand, FakeTensor) for operand in operands):
            if in_place and isinstance(args[0], torch.Tensor):
                return args[0]
            with self.fake_mode:
                return func(*args, **kwargs)
        if func._schema.is_mutable or func.is_view or func is torch.ops.aten.lift_fresh.default:
            return func(*args, **kwargs)
        if _largest_result(func, args, kwargs) <= REAL_ELEMENTS:
            return func(*args, **kwargs)
        with self.fake_mode:
            result = func(*args, **kwargs)
        self.fake_bytes += sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def _largest_result(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        meta_kwargs["device"] = "meta"
    try:
        results = func(*meta_args, **meta_kwargs)
    except (RuntimeError, NotImplementedError):  # its size depends on values, and all operands are small
        return 0
    return max((leaf.numel() for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)), default=0)


def with_large_tensors_fake(build: Callable[[], Built], fake_mode: FakeTensorMode | None = None) -> Built:
    """What `build` gives. If it fails on fake tensors, as when it reads a large one, it is run on real ones."""
    mode = _LargeTensorsAreFake(fake_mode or FakeTensorMode(allow_non_fake_inputs=True))
    try:
        with mode, _CONVERTING:
            return build()
    except Exception as error:
        is_hang = isinstance(error, InputError) and error.__cause__ is None
        if is_hang or not 0 < mode.fake_bytes < psutil.virtual_memory().available // 2:
            raise
    return build()


def _swap_tensors(parameter: torch.Tensor, converted: torch.Tensor) -> None:
    """`Module.to` swaps a fake parameter, which PyTorch refuses since the fake mode has weak references to it."""
    if isinstance(parameter, FakeTensor):
        parameter.data = converted
    else:
        swap_tensors(parameter, converted)


_CONVERTING = SharedPatch(lambda: patch.object(torch.utils, "swap_tensors", _swap_tensors))


def as_fake(tensor: torch.Tensor, fake_mode: FakeTensorMode, device: str) -> torch.Tensor:
    with fake_mode:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return fake

"""Ask PyTorch's dispatcher what autocast does. Its lists differ between devices and between releases."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.records import Autocast

DTYPES: dict[Autocast, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16}
DEVICES = ("cuda", "cpu")
COMPOSITE = DispatchKey.CompositeImplicitAutograd
_GENERIC = DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional
_SELF_CONTAINED = {torch.Tag.core, torch.Tag.pointwise, torch.Tag.inplace_view}


class Opaque(Exception):
    """Autocast may change what this op calls, where fake tensors do not show it."""


@contextmanager
def autocasting(device: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Off for None. Unlike `torch.autocast`, it asks nothing of the driver, so it works for fake CUDA tensors."""
    was_enabled, old_dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, dtype is not None)
    torch.set_autocast_dtype(device, dtype or old_dtype)
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if not torch.autocast_decrement_nesting():
            torch.clear_autocast_cache()
        torch.set_autocast_enabled(device, was_enabled)
        torch.set_autocast_dtype(device, old_dtype)


def enabled_autocasts() -> dict[str, torch.dtype]:
    return {device: torch.get_autocast_dtype(device) for device in DEVICES if torch.is_autocast_enabled(device)}


def casts_inside(func: Any, args: Any, kwargs: dict[str, Any], device: str, dtype: torch.dtype) -> bool:
    """Whether autocast, which has no rule for this op, changes one of those that it is made of. Raises `Opaque`.

    So it is with CUDA's cross entropy. A dispatch mode that runs such an op whole runs it without autocast.
    """
    if not _stays_on_inside(func, args, device):
        return False
    runs = []
    for setting in (None, dtype):
        with _Parts(device, setting) as parts:
            func(*args, **kwargs)
        runs.append(parts.seen)
    return runs[0] != runs[1]


def _has_kernel(func: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))


def has_rule(func: Any, device: str) -> bool:
    return _has_kernel(func, f"Autocast{device.upper()}")


def _stays_on_inside(func: Any, args: Any, device: str) -> bool:
    """A rule of autocast's turns it off within its op."""
    if func.namespace == "prim" or func.is_view or has_rule(func, device):
        return False
    has_floats = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in tree_leaves(args))
    return has_floats or func.namespace != "aten"


class _Parts(TorchDispatchMode):
    """Takes composite ops apart, and lists the rest with the types of their results."""

    def __init__(self, device: str, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype
        self.seen: list[tuple[Any, list[torch.dtype]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _stays_on_inside(func, args, self.device):
            if _has_kernel(func, COMPOSITE.name) and not _has_kernel(func, self.device.upper()):
                with self, autocasting(self.device, self.dtype):
                    return func._op_dk(COMPOSITE, *args, **kwargs)
            if self.dtype and not _is_self_contained(func, args, kwargs, self.device):
                raise Opaque
        result = func(*args, **kwargs)
        if func.namespace != "prim":
            self.seen.append((func.overloadpacket, [x.dtype for x in tree_leaves(result) if torch.is_tensor(x)]))
        return result


def _is_self_contained(func: Any, args: Any, kwargs: dict[str, Any], device: str) -> bool:
    """Whether its kernel calls no op that autocast has a rule for, as that of `matrix_exp` or a custom op may."""
    from torch._decomp import decomposition_table

    if func.namespace != "aten":
        return False
    if _SELF_CONTAINED.intersection(func.tags) or func._schema.is_mutable:
        return True
    generic = next((key for key in _GENERIC if _has_kernel(func, key.name)), None)
    if generic is None or _has_kernel(func, "CPU"):
        is_structured = generic == DispatchKey.CompositeExplicitAutogradNonFunctional
        return is_structured or func in decomposition_table or torch.Tag.reduction in func.tags
    with _disable_current_modes():
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        kwargs |= {"device": torch.device("meta")} if kwargs.get("device") else {}
        with _Rules(device) as rules:
            func._op_dk(generic, *args, **kwargs)
    return not rules.are_met


def _on_meta(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class _Rules(TorchDispatchMode):
    """Notes whether an op with a rule is called. Autocast itself leaves meta tensors alone."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.are_met = device, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.are_met |= has_rule(func, self.device)
        if _has_kernel(func, COMPOSITE.name):
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs or {})
        return func(*args, **kwargs or {})

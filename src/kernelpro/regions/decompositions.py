"""The few ops that AOTAutograd takes apart for us. All others stay whole, so that a region is checked against them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten
NORMS = (aten.native_layer_norm, aten.native_group_norm, aten._native_batch_norm_legit_functional)


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    """So that a loss saves the logits for its gradient, and not their float32 log-probabilities too."""
    shifted = (wide := x.to(torch.promote_types(x.dtype, torch.float32))) - wide.amax(dim, keepdim=True)
    return (shifted - shifted.logsumexp(dim, keepdim=True)).to(wide.dtype if half_to_float else x.dtype)


def _norm_of_mixed_types(norm: Callable[..., Any], x: torch.Tensor, *others: Any) -> Any:
    """On the CPU its statistics are float32, as its weights are. On fake tensors they have the input's type."""
    if not x.is_cpu or all(other.dtype == x.dtype for other in others if isinstance(other, torch.Tensor)):
        return NotImplemented
    out, *statistics = norm(x.float(), *others)
    return out.to(x.dtype), *statistics


FOR_TRAINING: dict[Any, Callable[..., Any]] = {
    aten._log_softmax.default: _log_softmax,
    **{norm.default: partial(_norm_of_mixed_types, norm.default) for norm in NORMS},
}


def is_inner_part(node: Node) -> bool:
    """Of an op that was taken apart. Eager PyTorch does it in one kernel, which one of its parts stands for."""
    whole = node.meta.get("original_aten")
    if whole is aten._log_softmax.default:
        return all(user.meta.get("original_aten") is whole for user in node.users)
    return whole in FOR_TRAINING and node.target is aten._to_copy.default

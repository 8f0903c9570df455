"""Other ways in which a caller, or autograd, may store a tensor."""

from __future__ import annotations

from typing import Literal

import torch

Layout = Literal["declared", "column-major", "sliced", "broadcast"]


def laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """With the same values, but for "broadcast", which repeats the first column as the gradient of a sum does."""
    if layout == "declared" or tensor.layout != torch.strided or not tensor.ndim:
        return tensor
    if layout == "column-major":
        backwards = tuple(reversed(range(tensor.ndim)))
        return tensor.permute(backwards).contiguous().permute(backwards)
    if layout == "broadcast":
        return tensor[..., :1].clone().expand_as(tensor)
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 3)[..., 1:-2].copy_(tensor)

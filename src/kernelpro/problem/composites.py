"""The ATen ops that AOTAutograd's graphs hold, in plain PyTorch. Capture records these in their place.

PyTorch's own decompositions of them would freeze a size. A function gets the arguments that it names, and returns None
to keep the op as it is. Its results are cast to the types that the op gives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
Composite = TypeVar("Composite", bound=Callable[..., Any])
COMPOSITES: dict[Any, Callable[..., Any]] = {}
MEAN, SUM = 1, 2  # a loss's reductions


def composite(*names: str) -> Callable[[Composite], Composite]:
    def register(function: Composite) -> Composite:
        COMPOSITES.update({getattr(aten, name).default: function for name in names})
        return function

    return register


def _wide(x: Any) -> Any:
    return x if x is None or x.dtype in (torch.float32, torch.float64) else x.float()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(vector: Any, x: Tensor) -> Any:
    return None if vector is None else reduce(Tensor.unsqueeze, [-1] * (x.ndim - 2), _wide(vector))


def _total(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.sum(list(dims)) if dims else x


def _normalised(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x := _wide(x), list(dims), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    return (x - mean) * rstd, mean, rstd, variance


def _through_norm(grad: Tensor, normed: Tensor, rstd: Tensor, dims: Sequence[int]) -> Tensor:
    along = (grad * normed).mean(list(dims), keepdim=True)
    return (grad - grad.mean(list(dims), keepdim=True) - normed * along) * rstd


@composite("convolution")
def convolution(
    input: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: Any,
) -> Tensor:  # fmt: skip
    if transposed:
        convolve = getattr(torch, f"conv_transpose{weight.ndim - 2}d")
        return convolve(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(torch, f"conv{weight.ndim - 2}d")(input, weight, bias, stride, padding, dilation, groups)


@composite("native_layer_norm")
def layer_norm(input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    normed, mean, rstd, _ = _normalised(input, range(-len(normalized_shape), 0), eps)
    return _affine(normed, weight, bias), mean, rstd


@composite("native_layer_norm_backward")
def layer_norm_backward(
    grad_out: Tensor, input: Tensor, normalized_shape: Any, mean: Tensor, rstd: Tensor, weight: Any
) -> Any:
    first, grad = input.ndim - len(normalized_shape), _wide(grad_out)
    normed = (_wide(input) - mean) * rstd
    grad_input = _through_norm(_affine(grad, weight), normed, rstd, range(first, input.ndim))
    return grad_input, _total(grad * normed, range(first)), _total(grad, range(first))


@composite("_fused_rms_norm")
def rms_norm(input: Tensor, normalized_shape: Any, weight: Any, eps: float | None) -> Any:
    x = _wide(input)
    squares = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    rstd = (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return _affine(x * rstd, weight), rstd


@composite("_fused_rms_norm_backward")
def rms_norm_backward(grad_out: Tensor, input: Tensor, normalized_shape: Any, rstd: Tensor, weight: Any) -> Any:
    first, normed, scaled = input.ndim - len(normalized_shape), _wide(input) * rstd, _affine(_wide(grad_out), weight)
    along = (scaled * normed).mean(list(range(first, input.ndim)), keepdim=True)
    return (scaled - normed * along) * rstd, _total(grad_out * normed, range(first))


@composite("native_group_norm")
def group_norm(input: Tensor, weight: Any, bias: Any, group: Any, eps: float) -> Any:
    normed, mean, rstd, _ = _normalised(input.unflatten(1, (group, -1)), range(2, input.ndim + 1), eps)
    out = _affine(normed.flatten(1, 2), _per_channel(weight, input), _per_channel(bias, input))
    return out, mean.flatten(1), rstd.flatten(1)


@composite("native_group_norm_backward")
def group_norm_backward(grad_out: Tensor, input: Tensor, mean: Tensor, rstd: Tensor, weight: Any, group: Any) -> Any:
    grad, others = _wide(grad_out), [0, *range(2, input.ndim)]
    mean, rstd = (reduce(Tensor.unsqueeze, [-1] * (input.ndim - 1), x) for x in (mean, rstd))
    normed = (_wide(input).unflatten(1, (group, -1)) - mean) * rstd
    scaled = _affine(grad, _per_channel(weight, input)).unflatten(1, (group, -1))
    grad_input = _through_norm(scaled, normed, rstd, range(2, input.ndim + 1)).flatten(1, 2)
    return grad_input, (grad * normed.flatten(1, 2)).sum(others), grad.sum(others)


@composite("_native_batch_norm_legit_no_training")
def batch_norm(input: Tensor, weight: Any, bias: Any, running_mean: Tensor, running_var: Tensor, eps: float) -> Any:
    out = torch.batch_norm(input, weight, bias, running_mean, running_var, False, 0.0, eps, False)
    return out, running_mean, (_wide(running_var) + eps).rsqrt()


@composite("_native_batch_norm_legit_functional")
def batch_norm_with_update(
    input: Tensor, weight: Any, bias: Any, running_mean: Tensor, running_var: Tensor, training: bool, momentum: float,
    eps: float,
) -> Any:  # fmt: skip
    if not training:
        return None
    dims = [0, *range(2, input.ndim)]
    normed, mean, rstd, variance = _normalised(input, dims, eps)
    count = reduce(mul, (input.shape[dim] for dim in dims))
    new_mean = running_mean * (1 - momentum) + mean.flatten() * momentum
    new_var = running_var * (1 - momentum) + variance.flatten() * count / (count - 1) * momentum
    out = _affine(normed, _per_channel(weight, input), _per_channel(bias, input))
    return out, mean.flatten(), rstd.flatten(), new_mean, new_var


@composite("native_batch_norm_backward")
def batch_norm_backward(
    grad_out: Tensor, input: Tensor, weight: Any, running_mean: Any, running_var: Any, save_mean: Any, save_invstd: Any,
    train: bool, eps: float,
) -> Any:  # fmt: skip
    grad, dims = _wide(grad_out), [0, *range(2, input.ndim)]
    mean, rstd = (save_mean, save_invstd) if train else (running_mean, (_wide(running_var) + eps).rsqrt())
    normed = (_wide(input) - _per_channel(mean, input)) * _per_channel(rstd, input)
    grad_weight, grad_bias = (grad * normed).sum(dims), grad.sum(dims)
    if train:
        count = reduce(mul, (input.shape[dim] for dim in dims))
        grad = grad - _per_channel(grad_bias / count, input) - normed * _per_channel(grad_weight / count, input)
    return grad * _per_channel(_affine(rstd, weight), input), grad_weight, grad_bias


@composite("max_pool2d_with_indices")
def max_pool(self: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    """Whoever reads the indices gets them from PyTorch."""
    return torch.max_pool2d(self, kernel_size, stride, padding, dilation, ceil_mode), NotImplemented


@composite("_adaptive_avg_pool2d")
def adaptive_average_pool(self: Tensor, output_size: Any) -> Tensor:
    return functional.adaptive_avg_pool2d(self, output_size)


@composite("nll_loss_forward")
def nll_loss(self: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    if self.ndim != 2 or weight is not None or reduction not in (MEAN, SUM):
        return None
    return aten.nll_loss.default(self, target, None, reduction, ignore_index), (target != ignore_index).sum()


@composite("nll_loss_backward")
def nll_loss_backward(
    grad_output: Tensor, self: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int,
    total_weight: Tensor,
) -> Any:  # fmt: skip
    if self.ndim != 2 or weight is not None:
        return None
    grad = -(_wide(grad_output) / total_weight if reduction == MEAN else _wide(grad_output))
    is_target = (torch.arange(self.shape[1], device=self.device) == target[:, None]) & (target != ignore_index)[:, None]
    return torch.where(is_target, grad[:, None] if grad.ndim else grad, 0)


def _padded(part: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    start = start + length if start < 0 else start
    return aten.constant_pad_nd.default(
        part, [0, 0] * (part.ndim - 1 - dim) + [start, length - start - part.shape[dim]]
    )


@composite("slice_backward")
def slice_backward(grad_output: Tensor, input_sizes: Any, dim: int, start: Any, step: int) -> Any:
    is_plain = step == 1 and start >= -input_sizes[dim]
    return _padded(grad_output, dim % grad_output.ndim, start, input_sizes[dim]) if is_plain else None


@composite("select_backward")
def select_backward(grad_output: Tensor, input_sizes: Any, dim: int, index: Any) -> Tensor:
    return _padded(grad_output.unsqueeze(dim), dim % len(input_sizes), index, input_sizes[dim])


@composite("slice_scatter")
def slice_scatter(self: Tensor, src: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor:
    out = self.clone()
    aten.slice.Tensor(out, dim, start, end, step).copy_(src)
    return out


@composite("select_scatter")
def select_scatter(self: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    out = self.clone()
    out.select(dim, index).copy_(src)
    return out

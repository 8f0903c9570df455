"""Derivatives in plain PyTorch, for the ops whose formula in torch's autograd would freeze a size or fuse badly.

A rule gets the gradient of the result, the op's first argument, and those other arguments that it names (`result` is
the op's own, and `wanted` the names of those that need a gradient). It returns the gradient of each tensor argument by
name, the first as "x", or None to leave the op to autograd. Gradients may be wider, in type or by broadcasting, than
their arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernelpro.problem.scalars import term_of, value_of
from kernelpro.problem.softmaxes import softmax_with_sink

Gradients = dict[str, Any] | None
Rule = TypeVar("Rule", bound=Callable[..., Gradients])
DERIVATIVES: dict[str, Callable[..., Gradients]] = {}


def derivative(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        DERIVATIVES.update(dict.fromkeys(names, rule))
        return rule

    return register


def summed_to(grad: Tensor, like: Tensor) -> Tensor:
    """Undo broadcasting."""
    extra = grad.ndim - like.ndim
    wide = [extra + dim for dim in range(like.ndim) if _is_unit(like, dim) and not _is_unit(grad, extra + dim)]
    if not extra and not wide:
        return grad
    total = grad.sum([*range(extra), *wide], keepdim=bool(wide))
    return total.reshape_as(like) if extra and wide else total


def _is_unit(x: Tensor, dim: int) -> bool:
    return bool(value_of(term_of(x.shape[dim])) == 1)


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def _dims(x: Tensor, dim: Any) -> list[int]:
    asked = range(x.ndim) if dim is None or dim == () else dim if isinstance(dim, tuple) else [dim]
    return sorted(d % x.ndim for d in asked) if x.ndim else []


def _kept(reduced: Tensor, x: Tensor, dim: Any) -> Tensor:
    """A reduction's result with the rank of its operand."""
    return reduced if reduced.ndim == x.ndim else reduce(Tensor.unsqueeze, _dims(x, dim), reduced)


def _count(x: Tensor, dim: Any) -> Any:
    return reduce(mul, (x.shape[d] for d in _dims(x, dim))) if x.ndim else 1


def _positions(x: Tensor, dim: int) -> Tensor:
    """Along one dimension, in a shape that broadcasts with x."""
    return reduce(Tensor.unsqueeze, [-1] * (x.ndim - 1 - dim % x.ndim), torch.arange(x.shape[dim], device=x.device))


@derivative("to", "_to_copy", "type_as", "clone", "contiguous", "alias", "expand", "expand_as", "broadcast_to")
def copy(grad: Tensor, x: Tensor) -> Gradients:
    return {"x": grad}


@derivative("copy")
def overwrite(grad: Tensor, x: Tensor) -> Gradients:
    return {"src": grad}


@derivative("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
def reshape(grad: Tensor, x: Tensor) -> Gradients:
    return {"x": grad.reshape_as(x)}


@derivative("cat", "concat", "concatenate")
def concatenate(grad: Tensor, tensors: Sequence[Tensor], dim: int) -> Gradients:
    return {"x": grad.split_with_sizes([x.shape[dim] for x in tensors], dim)}


@derivative("stack")
def stack(grad: Tensor, tensors: Sequence[Tensor], dim: int) -> Gradients:
    return {"x": grad.unbind(dim)}


@derivative("slice_scatter")
def slice_scatter(grad: Tensor, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Gradients:
    part = torch.ops.aten.slice.Tensor(grad, dim=dim, start=start, end=end, step=step)
    return {"x": grad.slice_scatter(torch.zeros_like(part), dim=dim, start=start, end=end, step=step), "src": part}


@derivative("select_scatter")
def select_scatter(grad: Tensor, x: Tensor, dim: int, index: Any) -> Gradients:
    part = grad.select(dim=dim, index=index)
    return {"x": grad.select_scatter(torch.zeros_like(part), dim=dim, index=index), "src": part}


@derivative("gather")
def gather(grad: Tensor, x: Tensor, dim: int, index: Tensor) -> Gradients:
    """One pick from each row, as of a token's log-probability, needs no tensor of zeros to scatter into."""
    others = [d for d in range(x.ndim) if d != dim % x.ndim]
    if not x.ndim or not _is_unit(index, dim) or any(index.shape[d] != x.shape[d] for d in others):
        return None
    return {"x": torch.where(_positions(x, dim) == index, grad, 0)}


@derivative("sum")
def total(grad: Tensor, x: Tensor, dim: Any = None) -> Gradients:
    return {"x": _kept(grad, x, dim).expand_as(x)}


@derivative("mean")
def mean(grad: Tensor, x: Tensor, dim: Any = None) -> Gradients:
    return {"x": (_kept(_wide(grad), x, dim) / _count(x, dim)).expand_as(x)}


@derivative("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def global_average(grad: Tensor, x: Tensor, output_size: Sequence[Any]) -> Gradients:
    dims = tuple(range(-len(output_size), 0))
    return mean(grad, x, dims) if all(size == 1 for size in output_size) else None


@derivative("var", "std")
def variance(
    grad: Tensor, x: Tensor, name: str, result: Tensor, dim: Any = None, unbiased: bool = True, correction: Any = None
) -> Gradients:
    slope = 2 * _wide(grad) if name == "var" else torch.where(result == 0, 0, _wide(grad) / result)
    freedom = _count(x, dim) - (int(unbiased) if correction is None else correction)
    centre = torch.var_mean(_wide(x), _dims(x, dim), correction=0, keepdim=True)[1]
    return {"x": _kept(slope, x, dim) / freedom * (x - centre)}


@derivative("softmax", "_softmax")
def softmax(grad: Tensor, x: Tensor, dim: int) -> Gradients:
    weights = _wide(x).softmax(dim)
    return {"x": weights * (grad - (grad * weights).sum(dim, keepdim=True))}


@derivative("kernelpro.softmax_with_sink")
def with_sink(grad: Tensor, x: Tensor, sink: Tensor) -> Gradients:
    weights, sink_weight = softmax_with_sink(x, sink, torch.float64 if grad.dtype == torch.float64 else torch.float32)
    delta = (grad * weights).sum(-1, keepdim=True)
    return {"x": weights * (grad - delta), "sink": -sink_weight * delta}


@derivative("log_softmax", "_log_softmax")
def log_softmax(grad: Tensor, x: Tensor, dim: int) -> Gradients:
    return {"x": grad - _wide(x).softmax(dim) * _wide(grad).sum(dim, keepdim=True)}


def _target_scale(grad: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: Any) -> Tensor:
    """The gradient of each target's own loss."""
    is_counted = target != ignore_index
    share = is_counted if weight is None else torch.where(is_counted, _wide(weight)[target.where(is_counted, 0)], 0)
    scale = _wide(grad) / share.sum() if reduction == 1 else _wide(grad)
    return torch.where(is_counted, scale if weight is None else scale * share, 0)


@derivative("nll_loss", "nll_loss_nd")
def negative_log_likelihood(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: Any
) -> Gradients:
    """CUDA's autocast splits a cross entropy into a log-softmax and this."""
    if x.ndim < 2:
        return None
    scale = _target_scale(grad, target, weight, reduction, ignore_index)
    return {"x": torch.where(_positions(x, 1) == target.unsqueeze(1), -scale.unsqueeze(1), 0)}


@derivative("cross_entropy_loss")
def cross_entropy(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: Any, label_smoothing: Any
) -> Gradients:
    if x.ndim < 2 or target.is_floating_point() or (weight is not None and label_smoothing):
        return None
    scale = _target_scale(grad, target, weight, reduction, ignore_index)
    wanted = (_positions(x, 1) == target.unsqueeze(1)).to(scale.dtype)
    if label_smoothing:
        wanted = wanted * (1 - label_smoothing) + x.shape[1] ** -1 * label_smoothing
    return {"x": (_wide(x).softmax(1) - wanted) * scale.unsqueeze(1)}


@derivative("mse_loss")
def squared_error(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Gradients:
    error = _wide(x) - target
    slope = error * (2 * _wide(grad) / (_count(error, None) if reduction == 1 else 1))
    return {"x": slope, "target": -slope}


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x.unsqueeze(0)


@derivative("linear")
def linear(grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    return {"x": grad @ weight, "weight": _rows(grad).mT @ _rows(x), "bias": grad} if weight.ndim == 2 else None


@derivative("matmul")
def matmul(grad: Tensor, x: Tensor, other: Tensor) -> Gradients:
    if other.ndim == 1:
        return {"x": grad.unsqueeze(-1) * other, "other": grad.unsqueeze(-1) * x}
    if other.ndim == 2:
        return {"x": grad @ other.mT, "other": _rows(x).mT @ _rows(grad)}
    return {"x": grad @ other.mT, "other": x.mT @ grad} if x.ndim > 1 else None


@derivative("_grouped_mm", "kernelpro.grouped_matmul")
def grouped_matmul(grad: Tensor, x: Tensor, mat2: Tensor, offs: Any, name: str) -> Gradients:
    if x.ndim != 2 or offs is None:
        return None
    matmul = torch._grouped_mm if name == "_grouped_mm" else torch.ops.kernelpro.grouped_matmul
    if mat2.ndim == 2:
        return {"x": matmul(mat2, grad.mT, offs).mT, "mat2": matmul(x.mT, grad, offs)}
    # A weight that is stored as a linear layer's gets its gradient in that layout, with no copy.
    is_transposed = mat2.mT.is_contiguous()
    grad_mat2 = matmul(grad.mT, x, offs).mT if is_transposed else matmul(x.mT, grad, offs)
    return {"x": matmul(grad, mat2.mT, offs), "mat2": grad_mat2}


@derivative(*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
def convolution(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: Any, name: str,
    wanted: set[str], output_padding: Any = (0,),
) -> Gradients:  # fmt: skip
    """Each gradient is an op of its own, so that one can be generated while cuDNN keeps another."""
    if isinstance(padding, str) or x.ndim != weight.ndim:
        return None
    stride, padding, dilation, extra = (
        tuple(sizes) * ((x.ndim - 2) // len(sizes)) for sizes in (stride, padding, dilation, output_padding)
    )
    given = grad, x, weight, None, stride, padding, dilation, "transpose" in name, extra, groups
    backward = torch.ops.aten.convolution_backward
    grad_x = backward(*given, [True, False, False])[0] if "input" in wanted else None
    grad_weight = backward(*given, [False, True, False])[1] if "weight" in wanted else None
    return {"x": grad_x, "weight": grad_weight, "bias": _wide(grad).sum([0, *range(2, x.ndim)])}


@derivative("einsum")
def einsum(grad: Tensor, equation: str, tensors: Sequence[Tensor]) -> Gradients:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    is_plain = all(term.count(name) == 1 < equation.count(name) for term in terms for name in term.replace("...", ""))
    if not arrow or not is_plain or len(terms) < 2:
        return None

    def without(number: int) -> Tensor:
        others = [place for place in range(len(terms)) if place != number]
        formula = f"{','.join([result, *(terms[place] for place in others)])}->{terms[number]}"
        return torch.einsum(formula, grad, *(tensors[place] for place in others))

    return {"tensors": tuple(map(without, range(len(terms))))}


def _normalised(grad: Tensor, x: Tensor, dims: list[int], eps: Any) -> tuple[Tensor, Tensor]:
    """x with mean 0 and variance 1 along `dims`, and the gradient of x from that of this."""
    variance, centre = torch.var_mean(_wide(x), dims, correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    normed = (x - centre) * rstd
    return normed, (grad - grad.mean(dims, keepdim=True) - normed * (grad * normed).mean(dims, keepdim=True)) * rstd


def _scaled(grad: Tensor, weight: Tensor | None) -> Tensor:
    return _wide(grad) if weight is None else _wide(grad) * weight


def _along_channels(weight: Tensor | None, x: Tensor) -> Any:
    return None if weight is None else reduce(Tensor.unsqueeze, [-1] * (x.ndim - 2), weight)


def _channel_gradients(grad: Tensor, normed: Tensor, grad_x: Tensor) -> Gradients:
    others = [0, *range(2, grad.ndim)]
    return {"x": grad_x, "weight": (grad * normed).sum(others), "bias": _wide(grad).sum(others)}


@derivative("layer_norm")
def layer_norm(grad: Tensor, x: Tensor, normalized_shape: Sequence[Any], weight: Any, eps: Any) -> Gradients:
    normed, grad_x = _normalised(_scaled(grad, weight), x, [*range(-len(normalized_shape), 0)], eps)
    return {"x": grad_x, "weight": grad * normed, "bias": _wide(grad)}


@derivative("rms_norm")
def rms_norm(grad: Tensor, x: Tensor, normalized_shape: Sequence[Any], weight: Any, eps: Any) -> Gradients:
    dims, x, scaled = tuple(range(-len(normalized_shape), 0)), _wide(x), _scaled(grad, weight)
    rstd = ((x * x).mean(dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    normed = x * rstd
    return {"x": (scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * rstd, "weight": grad * normed}


@derivative("group_norm")
def group_norm(grad: Tensor, x: Tensor, num_groups: Any, weight: Any, eps: Any) -> Gradients:
    grouped = [t.unflatten(1, (num_groups, -1)) for t in (_scaled(grad, _along_channels(weight, x)), x)]
    normed, grad_x = _normalised(grouped[0], grouped[1], [*range(2, x.ndim + 1)], eps)
    return _channel_gradients(grad, normed.flatten(1, 2), grad_x.flatten(1, 2))


@derivative("instance_norm")
def instance_norm(grad: Tensor, x: Tensor, weight: Any, use_input_stats: Any, eps: Any) -> Gradients:
    if not use_input_stats:
        return None
    scaled = _scaled(grad, _along_channels(weight, x))
    return _channel_gradients(grad, *_normalised(scaled, x, [*range(2, x.ndim)], eps))


@derivative("batch_norm")
def batch_norm(
    grad: Tensor, x: Tensor, weight: Any, running_mean: Any, running_var: Any, training: Any, eps: Any
) -> Gradients:
    scaled = _scaled(grad, _along_channels(weight, x))
    if training:
        return _channel_gradients(grad, *_normalised(scaled, x, [0, *range(2, x.ndim)], eps))
    rstd = _along_channels((_wide(running_var) + eps).rsqrt(), x)
    return _channel_gradients(grad, (_wide(x) - _along_channels(running_mean, x)) * rstd, scaled * rstd)

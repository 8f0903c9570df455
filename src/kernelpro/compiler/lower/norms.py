"""Layer, RMS, group, instance and batch norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Index, Tensor, compute_type
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, product
from kernelpro.compiler.lower.context import Context, at, lowers, supported
from kernelpro.compiler.lower.reductions import Element, reduced


def _inverse_deviation(c: Context, variance: Element, like: Tensor, eps: Any) -> Tensor:
    dtype = compute_type(like.dtype)
    return c.define(like.shape, lambda i: (variance(i) + c.scalar(eps, dtype)).apply("rsqrt"), dtype, "rstd")


def _statistics(c: Context, shape: Index, dims: Sequence[int], element: Element, eps: Any) -> tuple[Tensor, ...]:
    mean, spread, _ = reduced(c, "moments", shape, dims, element)
    count = product(shape[dim] for dim in dims)
    return mean, _inverse_deviation(c, lambda i: at(spread, i) / count, spread, eps), spread


def _affine(value: Number, weight: Tensor | None, bias: Tensor | None, index: Index) -> Number:
    value = value * at(weight, index) if weight else value
    return value + at(bias, index) if bias else value


def _trailing_dims(c: Context, x: Tensor, normalized_shape: Sequence[Any], *weights: Tensor | None) -> range:
    c.broadcast_shapes([x.shape, tuple(map(c.size, normalized_shape)), *(w.shape for w in weights if w)])
    return range(len(x.shape) - len(normalized_shape), len(x.shape))


def _per_channel(c: Context, x: Tensor, *weights: Tensor | None) -> None:
    c.broadcast_shapes([x.shape[1:2], *(weight.shape for weight in weights if weight)])


@lowers("layer_norm")
def layer_norm(c: Context, x: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    mean, rstd, _ = _statistics(
        c, x.shape, _trailing_dims(c, x, normalized_shape, weight, bias), lambda i: at(x, i), eps
    )
    return c.define(x.shape, lambda i: _affine((at(x, i) - at(mean, i)) * at(rstd, i), weight, bias, i))


@lowers("rms_norm")
def rms_norm(c: Context, x: Tensor, normalized_shape: Any, weight: Any, eps: Any) -> Tensor:
    dims = _trailing_dims(c, x, normalized_shape, weight)
    (squares,) = reduced(c, "sum", x.shape, dims, lambda i: at(x, i) * at(x, i))
    eps = torch.finfo(compute_type(x.dtype)).eps if eps is None else eps
    rstd = _inverse_deviation(c, lambda i: at(squares, i) / product(x.shape[dims.start :]), squares, eps)
    return c.define(x.shape, lambda i: _affine(at(x, i) * at(rstd, i), weight, None, i))


@lowers("group_norm")
def group_norm(c: Context, x: Tensor, num_groups: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    _per_channel(c, x, weight, bias)
    groups = c.extent(c.size(num_groups))
    members = c.sizes.quotient(x.shape[1], groups)
    shape = (x.shape[0], groups, members, *x.shape[2:])
    mean, rstd, _ = _statistics(
        c, shape, range(2, len(shape)), lambda i: at(x, (i[0], i[1] * members + i[2], *i[3:])), eps
    )

    def element(index: Index) -> Number:
        group = (index[0], index[1] // members, *(ZERO,) * (len(shape) - 2))
        return _affine((at(x, index) - at(mean, group)) * at(rstd, group), weight, bias, index[1:2])

    return c.define(x.shape, element)


@lowers("instance_norm")
def instance_norm(
    c: Context, x: Tensor, weight: Any, bias: Any, use_input_stats: Any, momentum: Any, eps: Any
) -> Tensor:
    supported(c.fixed(use_input_stats))
    _per_channel(c, x, weight, bias)
    mean, rstd, _ = _statistics(c, x.shape, range(2, len(x.shape)), lambda i: at(x, i), eps)
    return c.define(x.shape, lambda i: _affine((at(x, i) - at(mean, i)) * at(rstd, i), weight, bias, i[1:2]))


@lowers("batch_norm")
def batch_norm(
    c: Context,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: Any,
    momentum: Any,
    eps: Any,
) -> Tensor:
    _per_channel(c, x, weight, bias, running_mean, running_var)
    if not c.fixed(training):
        rstd = _inverse_deviation(c, lambda i: at(running_var, i), running_var, eps)
        return c.define(
            x.shape, lambda i: _affine((at(x, i) - at(running_mean, i[1:2])) * at(rstd, i[1:2]), weight, bias, i[1:2])
        )
    dims = [0, *range(2, len(x.shape))]
    mean, rstd, spread = _statistics(c, x.shape, dims, lambda i: at(x, i), eps)
    count = product(x.shape[dim] for dim in dims)
    c.sizes.require(count, ">", ONE)

    def follow(name: str, running: Tensor, seen: Callable[[Index], Number]) -> None:
        rate = c.scalar(momentum, compute_type(running.dtype))
        padding = (ZERO,) * (len(x.shape) - 2)
        new = c.define(
            running.shape,
            lambda i: at(running, i) * (1 - rate) + rate * seen((ZERO, *i, *padding)),
            running.dtype,
            name,
        )
        c.updates.append((c.op.arguments[name], new))

    if running_mean:
        follow("running_mean", running_mean, lambda i: at(mean, i))
        follow("running_var", running_var, lambda i: at(spread, i) / (count - 1))
    return c.define(x.shape, lambda i: _affine((at(x, i) - at(mean, i)) * at(rstd, i), weight, bias, i[1:2]))

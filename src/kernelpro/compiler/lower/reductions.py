"""Reductions along any axes, softmax, scans and the losses built on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpro.compiler.ir.expr import (
    Expr,
    Index,
    Kind,
    Load,
    Reduce,
    Scan,
    Tensor,
    axes_for,
    compute_type,
    constant,
    position,
)
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, Poly, product
from kernelpro.compiler.ir.kernel import TileAxis
from kernelpro.compiler.ir.program import Softmax
from kernelpro.compiler.ir.reduction_kinds import FIELDS, of_one, rescaling
from kernelpro.compiler.ir.traversal import element as element_of
from kernelpro.compiler.ir.traversal import rewrite, tensors_read
from kernelpro.compiler.lower.context import Context, at, lowers, replaced, supported, wrap
from kernelpro.compiler.lower.indexing import checked, clamped
from kernelpro.compiler.lower.pointwise import pointwise
from kernelpro.problem.scalars import value_of

Element = Callable[[Index], Number]


def reduced(c: Context, kind: Kind, shape: Index, dims: Sequence[int], element: Element) -> list[Tensor]:
    """The fields of a reduction, each with 1 in place of the dimensions reduced."""
    over = dict(zip(dims, axes_for(shape[dim] for dim in dims), strict=True))
    kept = tuple(ONE if dim in over else size for dim, size in enumerate(shape))
    looped = tuple(axis for axis in over.values() if axis.extent is not ONE)

    def field(number: int, name: str) -> Tensor:
        def value(index: Index) -> Expr:
            body = element(tuple(position(over[d]) if d in over else p for d, p in enumerate(index)))
            whole = Reduce(kind, number, looped, body.expr, (), "across", product(kept).hint)
            return whole if looped else of_one(kind, body)[number].expr

        return c.define(kept, value, value((ZERO,) * len(kept)).dtype, name)

    key = (kind, tuple(dims), shape, _identity(shape, element)) if c.program.graph.gradients else object()
    for number, name in enumerate(FIELDS[kind]):
        if (key, number) not in c.copies:
            c.copies[key, number] = field(number, name)
    return [c.copies[key, number] for number in range(len(FIELDS[kind]))]


def _identity(shape: Index, element: Element) -> Expr:
    """The same for equal elements, however they are spelled: so a gradient finds the statistics of its forward."""

    def inlined(expr: Expr) -> Expr:
        body = expr.tensor.body if isinstance(expr, Load) else None
        if not isinstance(expr, Load) or body is None or body.has_loop or len(tensors_read(body)) != 1:
            return expr
        return rewrite(element_of(expr.tensor, body, expr), inlined, done)

    done: dict[Expr, Expr] = {}
    return rewrite(element(tuple(position(TileAxis(str(d), size)) for d, size in enumerate(shape))).expr, inlined, done)


def _dims(x: Tensor, dim: Any) -> list[int]:
    asked = range(len(x.shape)) if dim is None or dim == () else dim if isinstance(dim, tuple) else [dim]
    return sorted({wrap(d, len(x.shape)) for d in asked}) if x.shape else []


def _finished(
    c: Context, x: Tensor, dims: list[int], keepdim: bool, element: Element, dtype: torch.dtype | None = None
) -> Tensor:
    kept = [dim for dim in range(len(x.shape)) if keepdim or dim not in dims]
    shape = [ONE if dim in dims else x.shape[dim] for dim in kept]
    return c.define(
        shape, lambda i: element(tuple(i[kept.index(d)] if d in kept else ZERO for d in range(len(x.shape)))), dtype
    )


def _count(x: Tensor, dims: Sequence[int]) -> Poly:
    return product(x.shape[dim] for dim in dims)


def _in_result_type(c: Context, x: Tensor) -> Element:
    """Small integers are reduced in 32 bits, as Triton would anyway."""
    dtype = compute_type(c.op.results[0].dtype)
    return lambda i: at(x, i).to(dtype if dtype.itemsize >= 4 else torch.int32)


def _follows_row_reduction(x: Tensor) -> bool:
    """Whether it is made, element by element, from a softmax or a norm along its last axis."""
    pending, seen = [x], set()
    while pending:
        if (tensor := pending.pop()) in seen or tensor.body is None:
            continue
        seen.add(tensor)
        if not tensor.body.has_loop:
            pending += tensors_read(tensor.body)
        elif tensor.shape == (*x.shape[:-1], ONE) != x.shape:
            return True
    return False


@lowers("sum", "mean", "prod", "amax", "amin")
def simple(c: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    kinds: dict[str, Kind] = {"sum": "sum", "mean": "sum", "prod": "prod", "max": "max", "min": "min"}
    dims, kind, read = _dims(x, dim), kinds[c.op.name.removeprefix("a")], _in_result_type(c, x)
    if len(dims) > 1 and dims[-1] == len(x.shape) - 1 and _follows_row_reduction(x):  # it joins that one's kernel
        (rows,) = reduced(c, kind, x.shape, dims[-1:], read)
        (total,) = reduced(c, kind, rows.shape, dims[:-1], lambda i: at(rows, i))
    else:
        (total,) = reduced(c, kind, x.shape, dims, read)
    return _finished(c, x, dims, keepdim, lambda i: at(total, i) / (_count(x, dims) if c.op.name == "mean" else 1))


@lowers("any", "all")
def any_or_all(c: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    supported(dim != ())
    dims, kind = _dims(x, dim), c.op.name
    (found,) = reduced(
        c, "max" if kind == "any" else "min", x.shape, dims, lambda i: at(x, i).to(torch.bool).to(torch.int32)
    )
    return _finished(c, x, dims, keepdim, lambda i: at(found, i))


@lowers("max", "min", "argmax", "argmin")
def extreme(c: Context, x: Tensor, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    if other is not None:
        return pointwise(c, {"self": x, "other": other})
    if dim is None and not c.op.name.startswith("arg"):
        return simple(c, x)
    dims, highest = _dims(x, dim), c.op.name.endswith("max")
    supported(_count(x, dims).hint < 2**31)
    c.sizes.require(_count(x, dims), "<", 2**31)  # a place has 32 bits

    def element(index: Index) -> Number:
        return at(x, index) if x.dtype.is_floating_point or x.dtype.itemsize >= 4 else at(x, index).to(torch.int32)

    place = reduced(c, "argmax" if highest else "argmin", x.shape, dims, element)[1]
    indices = _finished(c, x, dims, keepdim, lambda i: at(place, i), torch.int64)
    if c.op.name.startswith("arg"):
        return indices
    (best,) = reduced(c, "max" if highest else "min", x.shape, dims, element)  # the indices are seldom used
    return _finished(c, x, dims, keepdim, lambda i: at(best, i)), indices


@lowers("var", "std", "var_mean", "std_mean")
def variance(
    c: Context, x: Tensor, dim: Any = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False
) -> Any:
    dims = _dims(x, dim)
    mean, spread, _ = reduced(c, "moments", x.shape, dims, lambda i: at(x, i))
    lost = int(unbiased) if correction is None else c.fixed(correction)
    supported(lost == int(lost))
    freedom = _count(x, dims) - int(lost)
    c.sizes.require(freedom, ">=", 0)

    def element(index: Index) -> Number:
        value = at(spread, index) / freedom
        return value.apply("sqrt") if c.op.name.startswith("std") else value

    result = _finished(c, x, dims, keepdim, element)
    return (result, _finished(c, x, dims, keepdim, lambda i: at(mean, i))) if c.op.name.endswith("mean") else result


@lowers("linalg_vector_norm", "norm")
def vector_norm(c: Context, x: Tensor, dim: Any = None, keepdim: bool = False, ord: Any = None, p: Any = 2) -> Tensor:
    order, dims, read = c.fixed(next(x for x in (ord, p, 2) if x is not None)), _dims(x, dim), _in_result_type(c, x)
    supported(order in (1, 2, math.inf))
    kind: Kind = "max" if order == math.inf else "sum"
    (total,) = reduced(c, kind, x.shape, dims, lambda i: read(i) * read(i) if order == 2 else read(i).abs())
    return _finished(c, x, dims, keepdim, lambda i: at(total, i).apply("sqrt") if order == 2 else at(total, i))


@lowers("cosine_similarity")
def cosine_similarity(c: Context, x: Tensor, x2: Tensor, dim: int, eps: Any) -> Tensor:
    supported(x.dtype == x2.dtype and (x.shape or x2.shape))
    shape = c.broadcast([x, x2])
    dim, floor = wrap(dim, len(shape)), c.scalar(eps, compute_type(x.dtype))

    def total(a: Tensor, b: Tensor) -> Tensor:
        own = c.broadcast_shapes([a.shape, b.shape, replaced((ONE,) * len(shape), dim, shape[dim])])
        return reduced(c, "sum", own, [dim], lambda i: at(a, i) * at(b, i))[0]

    inner, first, second = total(x, x2), total(x, x), total(x2, x2)

    def element(index: Index) -> Number:
        i = (*index[:dim], ZERO, *index[dim:])
        return at(inner, i) / at(first, i).apply("sqrt").at_least(floor) / at(second, i).apply("sqrt").at_least(floor)

    return c.define(replaced(shape, dim), element)


@lowers("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(c: Context, x: Tensor, dim: int) -> Tensor:
    read = _in_result_type(c, x)
    peak, total = reduced(c, "softmax", x.shape, _dims(x, dim), read)
    if "log" in c.op.name:
        scale = c.define(total.shape, lambda i: at(total, i).log(), total.dtype, "scale")
        return c.define(x.shape, lambda i: read(i) - at(peak, i) - at(scale, i))
    if (total, "scale") not in c.copies:
        c.copies[total, "scale"] = c.define(total.shape, lambda i: 1 / at(total, i), total.dtype, "scale")
    scale = c.copies[total, "scale"]
    return _weights(c, x, wrap(dim, len(x.shape)), peak, scale)


def _weights(c: Context, x: Tensor, dim: int, peak: Tensor, scale: Tensor, sink: Tensor | None = None) -> Tensor:
    """Those of a softmax, which is noted so that attention can find it."""
    read, has_logsumexp = _in_result_type(c, x), c.op.results[0] in c.logsumexps.values()
    weights = c.define(x.shape, lambda i: (read(i) - at(peak, i)).apply("fast_exp") * at(scale, i))
    c.program.softmaxes[weights] = Softmax(
        x, dim, peak, scale, empty_is_zero=False, sink=sink, has_logsumexp=has_logsumexp
    )
    return weights


@lowers("kernelpro.softmax_with_sink")
def softmax_with_sink(c: Context, x: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    rows, dim = c.broadcast_shapes([(*x.shape[:-1], ONE), sink.shape]), len(x.shape) - 1
    read, read_sink = _in_result_type(c, x), _in_result_type(c, sink)
    own_peak, total = reduced(c, "softmax", x.shape, [dim], read)
    if (key := (total, _identity(rows, read_sink))) not in c.copies:
        top = c.copies[key] = c.define(rows, lambda i: at(own_peak, i).apply("fmax", read_sink(i)), total.dtype, "max")

        def whole_sum(i: Index) -> Number:
            return at(total, i) * rescaling(at(own_peak, i), at(top, i)) + rescaling(read_sink(i), at(top, i))

        c.copies[top, "scale"] = c.define(rows, lambda i: 1 / whole_sum(i), total.dtype, "scale")
    peak, scale = c.copies[key], c.copies[c.copies[key], "scale"]
    weights = _weights(c, x, dim, peak, scale, sink)
    known_peak, known_scale = (c.saved.get(x, x) for x in (peak, scale))
    return weights, c.define(rows, lambda i: rescaling(read_sink(i), at(known_peak, i)) * at(known_scale, i))


@lowers("logsumexp")
def logsumexp(c: Context, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    """An infinity is read as the largest finite number, or `exp(inf - inf)` would hide whether its row has a NaN."""
    dims, read = _dims(x, dim), _in_result_type(c, x)
    weights = c.current.get(c.logsumexps[c.op.results[0]].id) if c.op.results[0] in c.logsumexps else None
    if weights and (known := c.program.softmaxes.get(weights)) and known.peak in c.attention:
        top, scale = c.saved[known.peak], c.saved[known.scale]
        result = _finished(
            c, x, dims, keepdim, lambda i: where(at(top, i).eq(math.inf), math.inf, at(top, i) - at(scale, i).log())
        )
        c.from_attention[result] = c.attention[known.peak]
        return result
    limits = torch.finfo(compute_type(c.op.results[0].dtype))
    largest, next_largest = limits.max, limits.max * (1 - limits.eps)
    peak, total = reduced(
        c, "softmax", x.shape, dims, lambda i: where(read(i).eq(math.inf), largest, read(i).at_most(next_largest))
    )
    return _finished(
        c, x, dims, keepdim, lambda i: where(at(peak, i).eq(largest), math.inf, at(peak, i)) + at(total, i).log()
    )


@lowers("cumsum", "cumprod")
def scan(c: Context, x: Tensor, dim: int) -> Tensor:
    supported(x.shape)
    dim, read = wrap(dim, len(x.shape)), _in_result_type(c, x)
    if x.shape[dim] is ONE:
        return c.define(x.shape, read)
    (over,) = axes_for([x.shape[dim]], "r")
    kind: Kind = "sum" if c.op.name == "cumsum" else "prod"
    return c.define(x.shape, lambda i: Scan(kind, over, read(replaced(i, dim, over.poly)).expr, i[dim], x.numel.hint))


@lowers("cross_entropy_loss", "nll_loss_nd", "nll_loss")
def class_loss(
    c: Context,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: Any,
    label_smoothing: Any = 0,
) -> Tensor:
    supported(len(x.shape) >= 2)
    classes, dtype = x.shape[1], compute_type(x.dtype)
    rows = replaced(x.shape, 1, ONE)
    smoothing = c.scalar(label_smoothing, dtype) if value_of(label_smoothing) else c.fixed(label_smoothing)
    is_soft = target.dtype.is_floating_point
    supported(not (value_of(label_smoothing) and (weight or is_soft)) and not (is_soft and weight))
    c.broadcast_shapes([x.shape if is_soft else replaced(x.shape, 1), target.shape])
    c.broadcast_shapes([(classes,), weight.shape if weight else ()])
    if c.op.name == "cross_entropy_loss":
        peak, total = reduced(c, "softmax", x.shape, [1], lambda i: at(x, i))

    def surprise(index: Index) -> Number:
        if c.op.name != "cross_entropy_loss":
            return -at(x, index)
        return at(total, index).log() - (at(x, index) - at(peak, index))

    def is_ignored(label: Number) -> Number:
        return label.to(torch.int64).eq(c.scalar(ignore_index, torch.int64))

    labels = target if is_soft else checked(c, target, classes, lambda label: where(is_ignored(label), 0, label))

    def chosen(index: Index) -> Index:
        return replaced(index, 1, clamped(at(labels, replaced(index, 1)), classes))

    def counted(index: Index, value: Number) -> Number:
        if is_soft:
            return value
        ignored = is_ignored(at(target, replaced(index, 1)))
        return where(ignored, 0, value * at(weight, chosen(index)[1:2]) if weight else value)

    if is_soft:
        (loss,) = reduced(c, "sum", x.shape, [1], lambda i: surprise(i) * at(target, i))
    elif value_of(label_smoothing):
        # Measured from the target's logit, this sum needs no second pass and does not cancel on offset logits.
        (gaps,) = reduced(c, "sum", x.shape, [1], lambda i: at(x, chosen(i)) - at(x, i))
        loss = c.define(
            rows, lambda i: counted(i, surprise(chosen(i)) + at(gaps, i) / classes * smoothing), dtype, "loss"
        )
    else:
        loss = c.define(rows, lambda i: counted(i, surprise(chosen(i))), dtype, "loss")
    if reduction == 0:
        return _finished(c, x, [1], False, lambda i: at(loss, i))
    dims = range(len(rows))
    (summed,) = reduced(c, "sum", rows, dims, lambda i: at(loss, i))
    (count,) = reduced(c, "sum", rows, dims, lambda i: counted(i, Number(constant(1, dtype))))
    origin = (ZERO,) * len(rows)
    return c.define((), lambda i: at(summed, origin) / (at(count, origin) if reduction == 1 else 1))

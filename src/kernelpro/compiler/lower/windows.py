"""Sliding windows, and pooling over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelpro.compiler.ir.expr import (
    Expr,
    Index,
    Kind,
    Reduce,
    Tensor,
    constant,
    position,
    taps_for,
)
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, product
from kernelpro.compiler.ir.traversal import guarded
from kernelpro.compiler.ir.windows import Window
from kernelpro.compiler.lower.context import Context, at, lowers, supported
from kernelpro.compiler.lower.reductions import reduced

WIDE_WINDOW = 16  # taps; from here on, windows that do not overlap are reduced side by side and not in turn


def per_dimension(c: Context, given: Any, rank: int) -> Index:
    values = given if isinstance(given, tuple) else (given,)
    return tuple(map(c.size, values * rank if len(values) == 1 else values))


def windows_over(c: Context, x: Tensor, taps: Index, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    rank = len(taps)
    strides = per_dimension(c, stride, rank) if stride else taps
    sizes = x.shape[-rank:]
    c.program.fixed_sizes.update(sizes)
    return list(map(Window, sizes, taps, strides, per_dimension(c, padding, rank), per_dimension(c, dilation, rank)))


def over_window(
    kind: Kind, taps: Sequence[Axis], body: Number, guards: Sequence[Poly], size: Poly, side_by_side: bool = False
) -> Expr:
    looped = tuple(axis for axis in taps if axis.extent is not ONE)
    supported(looped or not guards)
    inner = guarded(body.expr, guards)
    return (
        Reduce(kind, 0, looped, inner, tuple(guards), "across" if side_by_side else "window", size.hint)
        if looped
        else inner
    )


def _pooled(
    c: Context, kind: Kind, x: Tensor, windows: list[Window], element: Callable[[Index], Number], ceil: bool
) -> Tensor:
    rank = len(windows)
    taps = taps_for(window.taps for window in windows)
    sizes = [window.outputs() for window in windows]
    if ceil:  # one more window if it starts inside the input: for a window as wide as its stride, it always does
        supported(all(w.padding is ZERO and w.span.hint >= w.stride.hint for w in windows))
        sizes = [(w.size - w.span).ceil_div(w.stride) + 1 for w in windows]
    shape = (*x.shape[:-rank], *map(c.extent, sizes))
    apart = all(w.stride is w.span for w in windows) and product(w.taps for w in windows).hint >= WIDE_WINDOW

    def value(index: Index) -> Expr:
        sources = list(map(Window.source, windows, index[-rank:], map(position, taps)))
        guards = [guard for _, some in sources for guard in some]
        guards += [w.size - 1 - source for w, (source, _) in zip(windows, sources, strict=True) if ceil]
        return over_window(
            kind, taps, element((*index[:-rank], *(s for s, _ in sources))), guards, product(shape), apart
        )

    return c.define(shape, value, at(x, (ZERO,) * len(x.shape)).expr.dtype)


@lowers("max_pool1d", "max_pool2d", "max_pool3d")
def max_pool(
    c: Context, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Tensor:
    windows = windows_over(c, x, per_dimension(c, kernel_size, int(c.op.name[-2])), stride, padding, dilation)
    best = _pooled(c, "max", x, windows, lambda i: at(x, i), ceil_mode)
    return c.define(best.shape, lambda i: best[i])


@lowers("avg_pool1d", "avg_pool2d", "avg_pool3d")
def avg_pool(c: Context, x: Tensor, kernel_size: Any, stride: Any, padding: Any, count_include_pad: bool) -> Tensor:
    supported(x.dtype.is_floating_point)
    windows = windows_over(c, x, per_dimension(c, kernel_size, int(c.op.name[-2])), stride, padding, 1)
    total = _pooled(c, "sum", x, windows, lambda i: at(x, i), ceil=False)
    if count_include_pad:
        return c.define(total.shape, lambda i: at(total, i) / product(window.taps for window in windows))
    count = _pooled(c, "sum", x, windows, lambda i: Number(constant(1, total.dtype)), ceil=False)
    return c.define(total.shape, lambda i: at(total, i) / at(count, i))


@lowers("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def adaptive_avg_pool(c: Context, x: Tensor, output_size: Any) -> Tensor:
    supported(all(c.op.facts) and x.dtype.is_floating_point)
    wanted = per_dimension(c, output_size, int(c.op.name[-2]))
    dims = range(len(x.shape) - len(wanted), len(x.shape))
    taps = tuple(c.sizes.quotient(x.shape[dim], size) for dim, size in zip(dims, wanted, strict=True))
    if product(wanted) is ONE:
        (total,) = reduced(c, "sum", x.shape, dims, lambda i: at(x, i))
    else:
        total = _pooled(c, "sum", x, windows_over(c, x, taps, (), 0, 1), lambda i: at(x, i), ceil=False)
    return c.define(total.shape, lambda i: at(total, i) / product(taps))

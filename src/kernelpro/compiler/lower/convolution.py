"""Convolutions in 1 to 3 dimensions: an implicit matmul, or a plain window when each channel stands alone."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import Any

import torch

from kernelpro.compiler.ir.expr import (
    Dot,
    Expr,
    Guards,
    Index,
    Load,
    Tensor,
    constant,
    in_range,
    open_guards,
    position,
    substitute,
    taps_for,
)
from kernelpro.compiler.ir.index import ONE, Axis, Poly, product, unflatten, unnamed
from kernelpro.compiler.ir.program import Program
from kernelpro.compiler.ir.traversal import find, within
from kernelpro.compiler.lower.context import Context, at, lowers, memory_order, supported
from kernelpro.compiler.lower.matmul import ONE_TILE, MatmulConfig, as_it_lies, in_library, matmul_config, packed
from kernelpro.compiler.lower.windows import Window, over_window, per_dimension, windows_over

SMALLEST_STEP = 16  # of a tensor-core matmul; fewer channels than this share a step with other taps


@dataclass(frozen=True)
class Tap:
    """One step of the sum along one dimension, for one output."""

    source: Poly
    guards: Guards
    weight: Poly
    count: Poly  # how many steps this output has


def _forward_tap(window: Window, output: Poly, step: Poly) -> Tap:
    return Tap(*window.source(output, step), step, window.taps)


def _transposed_tap(window: Window, output: Poly, step: Poly) -> Tap:
    """Only the weights w with `w * dilation = output + padding (mod stride)` meet an input; step through those."""
    stride, dilation = window.stride.hint, window.dilation.hint
    common = gcd(stride, dilation)
    period, shifted = stride // common, output + window.padding
    phase = shifted % stride
    first = phase // common * pow(dilation // common, -1, period) % period
    is_reached = ONE - (phase % common).ceil_div(common)
    source = shifted // stride - (first * dilation - phase) // stride - step * (dilation // common)
    count = (window.taps - first).ceil_div(period) * is_reached
    return Tap(source, in_range(source, window.size), first + step * period, count)


@dataclass(frozen=True)
class Convolution:
    windows: list[Window]
    transposed: bool
    inputs: Poly  # channels per group
    outputs: Poly

    def steps(self) -> Index:
        if not self.transposed:
            return tuple(window.taps for window in self.windows)
        return tuple(w.taps.ceil_div(w.stride.hint // gcd(w.stride.hint, w.dilation.hint)) for w in self.windows)

    def taps(self, index: Index, steps: Index) -> list[Tap]:
        return list(map(_transposed_tap if self.transposed else _forward_tap, self.windows, index[2:], steps))

    def operands(self, index: Index, taps: list[Tap], channel: Poly) -> tuple[Index, Index]:
        read = index[1] // self.outputs * self.inputs + channel
        pair = (read, index[1] % self.outputs) if self.transposed else (index[1], channel)
        return (index[0], read, *(tap.source for tap in taps)), (*pair, *(tap.weight for tap in taps))


@lowers(*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
def convolution(
    c: Context,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    output_padding: Any = 0,
) -> Tensor:
    rank, transposed = len(weight.shape) - 2, "transpose" in c.op.name
    supported(len(x.shape) == rank + 2 and x.dtype in (torch.float32, torch.float16, torch.bfloat16))
    if isinstance(padding, str):
        supported(padding == "valid" or all(size.is_constant and size.hint % 2 for size in weight.shape[2:]))
        spacing = per_dimension(c, c.fixed(dilation), rank)
        padding = tuple(
            d.hint * (k.hint // 2) * (padding == "same") for d, k in zip(spacing, weight.shape[2:], strict=True)
        )
    stride, dilation = (c.fixed(stride), c.fixed(dilation)) if transposed else (stride, dilation)
    windows = windows_over(c, x, weight.shape[2:], stride, padding, dilation)
    count = c.extent(c.size(groups))
    if transposed:
        conv = Convolution(
            windows, True, c.sizes.quotient(c.sizes.equate(x.shape[1], weight.shape[0]), count), weight.shape[1]
        )
        extra = per_dimension(c, output_padding, rank)
        sizes = [
            (unnamed(w.size) - 1) * w.stride - w.padding * 2 + w.span + more
            for w, more in zip(windows, extra, strict=True)
        ]
    else:
        c.sizes.equate(x.shape[1], weight.shape[1] * count)
        conv = Convolution(windows, False, weight.shape[1], c.sizes.quotient(weight.shape[0], count))
        sizes = [window.outputs() for window in windows]
    shape = (x.shape[0], conv.outputs * count, *map(c.extent, sizes))
    c.broadcast_shapes([shape[1:2], bias.shape if bias else ()])
    flops = 2 * (product((*shape[1:], x.shape[0], conv.inputs, *conv.steps()))).hint
    is_direct = (conv.inputs is ONE and count is not ONE) or conv.outputs is ONE
    how = matmul_config(c, x, weight, flops, may_use_tf32=True, is_dot=not is_direct)
    if how.in_library:
        # cuDNN takes half the time on channels-last tensors, and would add the bias in a pass of its own.
        wants_copy = x.base.body is not None or how.operand_type != x.dtype or conv.inputs.hint >= SMALLEST_STEP
        layout = (0, *range(2, rank + 2), 1) if rank > 1 and wants_copy != how.repacked else None
        total = in_library(c, how, shape, without="bias", layout=layout)
    elif is_direct:
        total = _direct(c, conv, as_it_lies(c, x, reuse=2**30), weight, shape)
    else:
        total = _implicit_gemm(c, conv, how, x, weight, shape)
    if how.in_library and not bias and total.dtype == x.dtype and total.order == memory_order(c.op.results[0]):
        return total
    return c.define(shape, lambda i: at(total, i) + at(bias, i[1:2]) if bias else at(total, i))


def _own_steps(taps: list[Tap], steps: Index) -> list[Poly]:
    return list(open_guards(tap.count - 1 - step for tap, step in zip(taps, steps, strict=True)))


def _direct(c: Context, conv: Convolution, x: Tensor, weight: Tensor, shape: Index) -> Tensor:
    channel, steps = Axis("in_channel", conv.inputs), taps_for(conv.steps())

    def element(index: Index) -> Expr:
        places = tuple(map(position, steps))
        taps = conv.taps(index, places)
        source, place = conv.operands(index, taps, position(channel))
        guards = [guard for tap in taps for guard in tap.guards]
        term = at(weight, place) * within(guards, x[source], constant(0, torch.float32))
        return over_window("sum", (channel, *steps), term, _own_steps(taps, places), product(shape))

    return c.define(shape, element, torch.float32)


def _implicit_gemm(c: Context, conv: Convolution, how: MatmulConfig, x: Tensor, weight: Tensor, shape: Index) -> Tensor:
    """Rows are output pixels and columns output channels. Both operands are packed with their channels innermost.

    From 64 channels in NCHW that measured 0.59 ms against 0.92 on an H200; with 8 it does not repay the copy.
    """
    spatial = range(2, len(shape))
    by_tap = conv.inputs.hint >= SMALLEST_STEP
    is_free = x.base.body is not None
    is_reused = (conv.outputs * product(conv.steps())).hint > ONE_TILE
    if ((by_tap and is_reused) or is_free) != how.repacked:
        x = packed(c, x, how.operand_type, (0, *spatial, 1))
    else:
        x = as_it_lies(c, x, reuse=2**30)
    if by_tap or x.order[-1] == 1 or conv.transposed:
        weight = packed(c, weight, how.operand_type, (1, *spatial, 0) if conv.transposed else (0, *spatial, 1))
    axes, inner = taps_for(conv.steps()), Axis("k", conv.inputs)

    def element(index: Index) -> Expr:
        taps = conv.taps(index, tuple(map(position, axes)))
        source, place = conv.operands(index, taps, position(inner))
        left = within([guard for tap in taps for guard in tap.guards], x[source], constant(0, torch.float32))
        counts = tuple(tap.count for tap in taps)
        return Dot(axes, counts, inner, left, weight[place], how.operand_type, how.precision, product(shape).hint)

    return c.define(shape, element, torch.float32, "conv")


def share_steps(program: Program) -> None:
    """With few channels, one step of a matmul takes several taps: sum over all at once, in the weights' order."""
    for tensor in program.tensors:
        if isinstance(dot := tensor.body, Dot) and dot.taps and dot.inner.extent.hint < SMALLEST_STEP:
            tensor.body = _as_one_sum(dot)


def _as_one_sum(dot: Dot) -> Dot:
    weight = find(Load, dot.right)[0]
    axes = sorted(dot.bound(), key=lambda axis: -abs(weight.tensor.offset(weight.index).stride(axis)))
    inner = Axis("k", product(axis.extent for axis in axes))
    digits = dict(zip(axes, unflatten(inner.poly, (axis.extent for axis in axes)), strict=True))
    own = open_guards(count - 1 - digits[tap] for tap, count in zip(dot.taps, dot.counts, strict=True))
    left, right = (within(own, substitute(x, digits), constant(0, x.dtype)) for x in dot.operands())
    return Dot((), (), inner, left, right, dot.operand_type, dot.precision, dot.size)

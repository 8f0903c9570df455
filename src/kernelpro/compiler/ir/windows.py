"""The geometry of sliding windows, and of convolutions: which input and which weight each step of a sum takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from types import MappingProxyType

import torch

from kernelpro.compiler.ir.expr import Dot, Guards, Index, Tensor, constant, in_range, position, taps_for
from kernelpro.compiler.ir.formula import selected
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, unnamed
from kernelpro.compiler.ir.traversal import within

SMALLEST_STEP = 16  # of a tensor-core matmul; fewer channels than this share a step with other taps
VECTOR = 4  # packed channels are padded to a multiple of this, so that one copy takes 16 bytes of fp32


@dataclass(frozen=True, eq=False)
class PoolPosition(Axis):
    """One of the two rows of a pool's window. In a matmul's tile they are neighbouring columns."""


@dataclass(frozen=True)
class Window:
    """Along one dimension."""

    size: Poly  # of the input
    taps: Poly
    stride: Poly
    padding: Poly
    dilation: Poly
    overhangs: bool = False  # the last windows may pass the end of the input although there is no padding

    @property
    def span(self) -> Poly:
        return self.dilation * (self.taps - 1) + 1

    def outputs(self) -> Poly:
        whole = self.size + self.padding * 2 - self.span
        return (unnamed(self.size) + whole - self.size if self.stride is ONE else whole) // self.stride + 1

    def source(self, output: Poly, tap: Poly) -> tuple[Poly, Guards]:
        index = output * self.stride + tap * self.dilation - self.padding
        return index, () if self.padding is ZERO and not self.overhangs else in_range(index, self.size)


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
    skipped = (first * dilation - phase) // stride if period > 1 else ZERO
    source = shifted // stride - skipped - step * (dilation // common)
    count = (window.taps - first).ceil_div(period) * is_reached
    return Tap(source, in_range(source, window.size), first + step * period, count)


def _lead(window: Window) -> int | None:
    """How far past `output // stride` the inputs of a transposed convolution begin, if all phases fit one window."""
    if window.dilation is not ONE or not (window.taps.is_constant and window.padding.is_constant):
        return None
    stride, taps, padding = window.stride.hint, window.taps.hint, window.padding.hint
    lead = (stride - 1 + padding) // stride
    return lead if lead + (taps - 1 - padding) // stride < -(-taps // stride) else None


def _shared_tap(window: Window, output: Poly, step: Poly) -> Tap:
    """The same input for every phase. Its weight is out of range for the phases that it does not reach."""
    lead = _lead(window)
    assert lead is not None
    source = output // window.stride + lead - step
    weight = output % window.stride + window.padding + (step - lead) * window.stride
    return Tap(source, in_range(source, window.size), weight, window.taps.ceil_div(window.stride))


def tap_of_any_phase(window: Window, output: Poly, weight: Poly) -> tuple[Tap, Poly]:
    """For one weight of a transposed convolution: its input, and a guard that holds if it reaches this output."""
    whole = window.span.ceil_div(window.stride.hint)  # so that no negative number is divided
    shifted = output + window.padding + whole * window.stride - weight * window.dilation
    source = shifted // window.stride - whole
    return Tap(source, in_range(source, window.size), weight, ONE), shifted % window.stride * -1


@dataclass(frozen=True)
class Convolution:
    windows: list[Window]
    transposed: bool
    inputs: Poly  # channels per group
    outputs: Poly

    def is_direct(self, groups: Poly) -> bool:
        """Whether it is a plain window, as a depthwise convolution is, and no matmul."""
        return (self.inputs is ONE and groups is not ONE) or self.outputs is ONE

    @property
    def can_share_window(self) -> bool:
        has_phases = self.transposed and any(window.stride is not ONE for window in self.windows)
        return has_phases and all(_lead(window) is not None for window in self.windows)

    def steps(self) -> Index:
        if not self.transposed:
            return tuple(window.taps for window in self.windows)
        return tuple(w.taps.ceil_div(w.stride.hint // gcd(w.stride.hint, w.dilation.hint)) for w in self.windows)

    def taps(self, index: Index, steps: Index) -> list[Tap]:
        return list(map(_transposed_tap if self.transposed else _forward_tap, self.windows, index[2:], steps))

    def channels(self, output: Poly, channel: Poly) -> tuple[Poly, Index]:
        """For an output channel and an input channel of its group: the index into the input, and the weight's two."""
        read = output // self.outputs * self.inputs + channel
        return read, (read, output % self.outputs) if self.transposed else (output, channel)

    def operands(self, index: Index, taps: list[Tap], channel: Poly) -> tuple[Index, Index]:
        read, pair = self.channels(index[1], channel)
        return (index[0], read, *(tap.source for tap in taps)), (*pair, *(tap.weight for tap in taps))


@dataclass(frozen=True)
class ImplicitGemm:
    """A convolution on the tensor cores. Rows are output pixels and columns output channels."""

    conv: Convolution
    x: Tensor
    weight: Tensor
    operand_type: torch.dtype
    precision: str
    shares_window: bool = False  # the phases of a transposed convolution load the same inputs, and each selects its own

    def element(self, index: Index, size: int, single: Mapping[int, Tap] = MappingProxyType({})) -> Dot:
        """Along the dimensions in `single`, the sum has only that tap."""
        windows, is_shared = self.conv.windows, self.shares_window and self.conv.transposed
        steps = (ONE if dim in single else count for dim, count in enumerate(self.conv.steps()))
        axes, inner = taps_for(steps), Axis("k", self.conv.inputs)
        places = tuple(map(position, axes))
        taps = list(map(_shared_tap, windows, index[2:], places)) if is_shared else self.conv.taps(index, places)
        taps = [single.get(dim, tap) for dim, tap in enumerate(taps)]
        source, place = self.conv.operands(index, taps, position(inner))
        left = within([guard for tap in taps for guard in tap.guards], self.x[source], constant(0, torch.float32))
        dims = range(len(windows)) if is_shared else single
        reaches = tuple(guard for dim in dims for guard in in_range(taps[dim].weight, windows[dim].taps))
        right = within(reaches, self.weight[place], constant(0, self.weight[place].dtype))
        if is_shared:  # a zero weight alone would carry a NaN to outputs that never read it
            left = selected(reaches, left)
        return Dot(axes, tuple(tap.count for tap in taps), inner, left, right, self.operand_type, self.precision, size)

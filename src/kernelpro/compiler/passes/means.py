"""Move sums, means and average pools up through a norm, and into the convolution before it.

The mean of an affine function is that function of the mean. So the large tensor between the two is not stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import torch

from kernelpro.compiler.ir.expr import (
    Apply,
    Expr,
    Index,
    Load,
    Reduce,
    Tensor,
    axes_for,
    cast,
    in_range,
    open_guards,
    position,
    substitute,
    taps_for,
)
from kernelpro.compiler.ir.formula import Number, selected
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, poly, product
from kernelpro.compiler.ir.program import Program, live_tensors, returned, sources
from kernelpro.compiler.ir.traversal import element, find, guarded, rewrite, tensors_read
from kernelpro.compiler.ir.windows import SMALLEST_STEP, ImplicitGemm, Window
from kernelpro.compiler.passes.algebra import NewTensors, count_of, summed_over, writes_midway

DEEPEST = 12  # pointwise ops between a mean and what it moves to
LEAST_SAVING = 1.5  # times less work in the convolution


def move_means(program: Program) -> None:
    if not program.convolutions or program.gradients or writes_midway(program):
        return
    pending = live_tensors(program)
    while pending:
        tensor = pending.pop(0)
        if isinstance(whole := tensor.body, Reduce) and whole.kind == "sum" and not whole.guards:
            pending[:0] = _move(program, tensor, whole)


def _move(program: Program, tensor: Tensor, whole: Reduce) -> list[Tensor]:
    """Returns the new tensors, whose sums may move further."""
    added = NewTensors(program, tensor.label)
    for body, load, over in _affine_forms(program, whole):
        if gemm := program.convolutions.get(load.tensor):
            mean = _pooled(added, gemm, load, over) or _mean_of_transposed(added, gemm, load, over)
        elif any(_is_statistic(x.tensor) for x in find(Load, body) if x is not load):
            mean = _mean(added, load, over) if _follows_convolution(program, load.tensor) else None
        else:
            continue
        if mean is None:
            break
        value = (Number(rewrite(body, lambda x: x, {load: mean})) * count_of(over)).expr
        rest = [axis for axis in whole.over if axis not in over]
        place = program.tensors.index(tensor)
        program.tensors[place:place], tensor.body = added.made, summed_over(rest, value) if rest else value
        if gemm and load.tensor in _needed_beyond_statistics(program):
            program.tensors[place : place + len(added.made)], tensor.body = [], whole
            break
        program.stored.update(added.stored)
        for made in added.made:
            made.layer, made.function = tensor.layer, tensor.function
        return added.made
    return []


def _affine_forms(program: Program, whole: Reduce) -> Iterator[tuple[Expr, Load, list[Axis]]]:
    """What is summed, as an affine function of ever earlier tensors; and the axes that only that tensor has."""
    body = whole.body
    for _ in range(DEEPEST):
        loads = [x for x in find(Load, body) if not x.axes.isdisjoint(whole.over)]
        load = max(loads, key=lambda x: x.tensor.numel.hint, default=None)
        if load is None or load.guards or load.children or (fixed := _coefficient_axes(body, load)) is None:
            return
        if not (over := [axis for axis in whole.over if axis in load.axes - fixed]):
            return
        yield body, load, over
        if (inner := load.tensor.body) is None or inner.has_loop or load.tensor in program.stored:
            return
        body = rewrite(body, lambda x: x, {load: element(load.tensor, inner, load)})


def _coefficient_axes(value: Expr, load: Load) -> frozenset[Axis] | None:
    """None unless `value` is affine in `load`."""
    if value is load or load not in find(Load, value):
        return frozenset() if value is load else value.axes
    if not isinstance(value, Apply) or value.dtype != torch.float32:
        return None
    moving = [load in find(Load, x) for x in value.arguments]
    is_affine = value.name in ("add", "sub", "mul", "neg", "cast") or (value.name == "div" and moving[0])
    if not is_affine or sum(moving) > 1:
        return None
    parts = [_coefficient_axes(x, load) for x in value.arguments]
    return None if None in parts else frozenset().union(*filter(None, parts))


def _is_statistic(tensor: Tensor) -> bool:
    return isinstance(tensor.body, Reduce) and tensor.body.kind == "moments"


def _follows_convolution(program: Program, tensor: Tensor) -> bool:
    """Through pointwise ops only."""
    level = {tensor}
    for _ in range(DEEPEST):
        if not level.isdisjoint(program.convolutions):
            return True
        level = {y for x in level if x.body is not None and not x.body.has_loop for y in tensors_read(x.body)}
    return False


def _needed_beyond_statistics(program: Program) -> set[Tensor]:
    """A convolution's epilogue gathers its statistics, and for them alone it stores nothing else."""
    live = live_tensors(program)
    needed = {*returned(program), *(x for x in live if x.body is None)}
    for tensor in reversed(live):
        needed.update(sources(tensor) if tensor in needed and not _is_statistic(tensor) else ())
    return needed


def _mean(added: NewTensors, load: Load, over: list[Axis]) -> Expr:
    """Over whole dimensions it is worked out as the norm's own mean is, so that their errors cancel."""
    total = summed_over(over, cast(load, torch.float32))
    if all(axis.poly in load.index for axis in over):
        return added.define("mean", Reduce("moments", 0, total.over, total.body, (), "across", total.size))
    window = Reduce("sum", 0, total.over, total.body, (), "window", total.size)
    return (Number(added.define("window_sum", window)) / count_of(over)).expr


@dataclass(frozen=True)
class _Pool:
    """Along one dimension."""

    output: Poly
    taps: int
    stride: int


def _pool_along(place: Poly, over: list[Axis]) -> _Pool | None:
    """If `place` is `output * stride + tap`, with literals for both the stride and the number of taps."""
    taps = [axis for axis in over if axis in place.axes]
    if len(taps) > 1 or any(not axis.extent.is_constant for axis in taps):
        return None
    count, start = (taps[0].extent.hint, place - taps[0].poly) if taps else (1, place)
    if start is ZERO:
        return _Pool(ZERO, count, 0)
    axis = next(iter(start.axes), None)
    if axis is None or axis in over or (stride := start.stride(axis)) < 1 or start is not axis.poly * stride:
        return None
    return _Pool(axis.poly, count, stride)


def _tap_of_pool(window: Window, transposed: bool, offset: Poly, tap: Poly) -> Poly:
    """The place in the pool at which weight `tap` meets the input that lies `offset` past the window's origin."""
    if transposed:
        return offset * window.stride + tap * window.dilation - window.padding
    return offset + window.padding - tap * window.dilation


def _joined_window(window: Window, transposed: bool, pool: _Pool) -> Window | None:
    """That of the convolution and the pool together. It may have no gap, where a zero would spread an input's NaN."""
    if not all(x.is_constant for x in (window.taps, window.stride, window.padding, window.dilation)):
        return None
    stride, padding = window.stride.hint, window.padding.hint
    if pool.stride % stride if transposed else stride > 1:
        return None
    pairs = [(place, tap * window.dilation.hint) for place in range(pool.taps) for tap in range(window.taps.hint)]
    reached = {place + padding - tap if transposed else place - padding + tap for place, tap in pairs}
    offsets = {x // stride for x in reached if x % stride == 0}
    if not offsets or len(offsets) <= max(offsets) - min(offsets):
        return None
    overhangs = transposed or window.overhangs
    return Window(window.size, poly(len(offsets)), poly(pool.stride // stride), poly(-min(offsets)), ONE, overhangs)


def _pooled(added: NewTensors, gemm: ImplicitGemm, load: Load, over: list[Axis]) -> Expr | None:
    """A convolution and an average pool are one strided convolution, whose weights are means of the first one's."""
    conv, program = gemm.conv, added.program
    pools = [pool for place in load.index[2:] if (pool := _pool_along(place, over))]
    windows = [
        x for w, pool in zip(conv.windows, pools, strict=False) if (x := _joined_window(w, conv.transposed, pool))
    ]
    is_spatial = all(place.axes.isdisjoint(over) for place in load.index[:2])
    if len(windows) < len(conv.windows) or not is_spatial or prod(x.taps for x in pools) != count_of(over).hint:
        return None
    work = prod(
        (pool.stride or pool.taps) * w.taps.hint / w.stride.hint for w, pool in zip(conv.windows, pools, strict=True)
    )
    is_global = all(pool.output is ZERO for pool in pools)
    if is_global or work < LEAST_SAVING * prod(w.taps.hint for w in windows) or not _has_fp32_weights(added, gemm):
        return None
    weight = _mean_weights(added, gemm, load.tensor.shape[1], windows, pools)
    joined = replace(gemm, conv=replace(conv, windows=windows, transposed=False), weight=weight)
    shape = (*load.tensor.shape[:2], *(next((x.extent for x in pool.output.axes), ONE) for pool in pools))
    axes = axes_for(shape)
    body = joined.element(tuple(map(position, axes)), product(shape).hint)
    result = replace(load.tensor, shape=shape, axes=axes, body=body)
    added.made.append(result)
    program.convolutions[result] = joined
    return result[*load.index[:2], *(pool.output for pool in pools)]


def _has_fp32_weights(added: NewTensors, gemm: ImplicitGemm) -> bool:
    """Weights that have 16 bits are exact, and their means would not be."""
    loads = find(Load, added.unpacked(gemm.weight[(ZERO,) * len(gemm.weight.shape)]))
    return all(load.dtype == torch.float32 for load in loads)


def _mean_weights(
    added: NewTensors, gemm: ImplicitGemm, outputs: Poly, windows: list[Window], pools: list[_Pool]
) -> Tensor:
    conv, taps = gemm.conv, taps_for(w.taps for w in gemm.conv.windows)
    axes = axes_for((outputs, conv.inputs, *(w.taps for w in windows)))
    output, channel, *steps = map(position, axes)
    guards: list[Poly] = []
    for old, new, pool, step, tap in zip(conv.windows, windows, pools, steps, taps, strict=True):
        guards += in_range(_tap_of_pool(old, conv.transposed, step - new.padding, position(tap)), poly(pool.taps))
    term = added.unpacked(gemm.weight[*conv.channels(output, channel)[1], *map(position, taps)])
    shape = tuple(axis.extent for axis in axes)
    looped = tuple(axis for axis in taps if axis.extent is not ONE) or taps[:1]
    total = Reduce("sum", 0, looped, guarded(term, guards), open_guards(guards), "window", product(shape).hint)
    mean = added.define("weight_mean", (Number(total) / prod(pool.taps for pool in pools)).expr)
    is_by_channel = gemm.x.order[-1] != 1 and conv.inputs.hint < SMALLEST_STEP  # the sum follows the weights' order
    order = tuple(range(len(shape))) if is_by_channel else (0, *range(2, len(shape)), 1)
    weight = Tensor("weight_packed", shape, gemm.operand_type, order, axes, cast(mean, gemm.operand_type), label="pack")
    added.made.append(weight)
    added.stored.append(weight)
    added.program.packed.add(weight)
    return weight


def _mean_of_transposed(added: NewTensors, gemm: ImplicitGemm, load: Load, over: list[Axis]) -> Expr | None:
    """Over the whole image: each weight meets the sum of the inputs that it takes to a place inside the output."""
    conv, sizes = gemm.conv, load.tensor.shape[2:]
    whole: Index = tuple(map(position, over))
    is_whole = load.index[2:] == whole and tuple(axis.extent for axis in over) == sizes
    if not (is_whole and conv.transposed) or all(w.stride is ONE for w in conv.windows):
        return None
    if any(not place.axes.isdisjoint(over) for place in load.index[:2]):
        return None
    taps, pixels = taps_for(w.taps for w in conv.windows), axes_for((w.size for w in conv.windows), "r")
    batch, channel = axes_for(gemm.x.shape[:2])
    total = added.unpacked(gemm.x[position(batch), position(channel), *map(position, pixels)])
    for window, size, pixel, tap in reversed(list(zip(conv.windows, sizes, pixels, taps, strict=True))):
        inside = in_range(_tap_of_pool(window, True, position(pixel), position(tap)), size)
        # As a select: the mask of a load that depends on the tap would break its vectors up.
        total = added.define("x_total", summed_over([pixel], selected(inside, total)), store=True)
    inner = Axis("k", conv.inputs)
    read, pair = conv.channels(load.index[1], position(inner))
    total = substitute(total, {batch: load.index[0], channel: read})
    term = Number(total) * added.unpacked(gemm.weight[*pair, *map(position, taps)])
    looped = [axis for axis in (inner, *taps) if axis.extent is not ONE] or [inner]
    return (Number(added.define("conv_total", summed_over(looped, term.expr))) / count_of(over)).expr

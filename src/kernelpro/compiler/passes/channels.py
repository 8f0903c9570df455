"""Convolutions with few channels, or an odd number: pad them to whole vectors, and take several taps in one step."""

from __future__ import annotations

from dataclasses import replace

from kernelpro.compiler.ir.expr import Dot, Expr, Load, Tensor, constant, open_guards, position, substitute
from kernelpro.compiler.ir.index import Axis, Poly, named, product, unflatten
from kernelpro.compiler.ir.program import Program
from kernelpro.compiler.ir.traversal import find, rewrite, within
from kernelpro.compiler.ir.windows import SMALLEST_STEP, VECTOR

CACHE_LINE = 128  # bytes
Copies = dict[tuple[Tensor, Poly], Tensor]  # by the packed tensor and its channels per group


def pad_channels(program: Program) -> None:
    """Zeros fill up the channels of both packed operands. They only meet each other, so they make no NaN."""
    copies: Copies = {}
    for tensor in list(program.tensors):
        if not isinstance(dot := tensor.body, Dot) or not dot.taps or dot.inner.extent.hint % VECTOR == 0:
            continue
        loads = find(Load, dot)
        if all(x.tensor in program.packed and _group_of(x, dot.inner) is not None for x in loads):
            tensor.body = _padded(program, dot, loads, copies)


def _group_of(load: Load, channel: Axis) -> Poly | None:
    """If the innermost index is `group * channels + channel`."""
    dim = load.tensor.order[-1]
    group = (load.index[dim] - position(channel)).divided(channel.extent)
    return group if group and channel not in group.axes and load.tensor.shape[dim].divided(channel.extent) else None


def _padded(program: Program, dot: Dot, loads: list[Load], copies: Copies) -> Expr:
    channels = dot.inner.extent
    inner = Axis("k", named(channels.ceil_div(VECTOR)) * VECTOR)
    changed: dict[Expr, Expr] = {}
    for load in loads:
        old, index, group = load.tensor, list(load.index), _group_of(load, dot.inner)
        assert group is not None
        if not (copy := copies.get((old, channels))):
            copy = copies[old, channels] = _padded_copy(old, channels, inner.extent)
            program.tensors.insert(program.tensors.index(old), copy)
            program.stored.add(copy)
            program.packed.add(copy)
        index[old.order[-1]] = group * inner.extent + inner.poly
        changed[load] = Load(copy, tuple(index), load.guards)
    left, right = (rewrite(x, lambda expr: expr, changed) for x in dot.operands())
    return Dot(dot.taps, dot.counts, inner, left, right, dot.operand_type, dot.precision, dot.size)


def _padded_copy(old: Tensor, channels: Poly, padded: Poly) -> Tensor:
    dim = old.order[-1]
    groups = old.shape[dim].divided(channels)
    assert groups and old.body
    axis = Axis(Axis.UNNAMED, groups * padded)
    group, channel = unflatten(axis.poly, (groups, padded))
    inside = substitute(old.body, {old.axes[dim]: group * channels + channel})
    body = within([channels - 1 - channel], inside, constant(0, inside.dtype))
    axes = tuple(axis if x is old.axes[dim] else x for x in old.axes)
    return replace(old, shape=tuple(x.extent for x in axes), axes=axes, body=body)


def share_steps(program: Program) -> None:
    """With few channels, one step of a matmul takes several taps: sum over all at once, in the weights' order."""
    for tensor in program.tensors:
        if not isinstance(dot := tensor.body, Dot) or not dot.taps:
            continue
        if dot.inner.extent.hint < SMALLEST_STEP or _splits_cache_lines(program, dot):
            tensor.body = _as_one_sum(dot)


def _splits_cache_lines(program: Program, dot: Dot) -> bool:
    """Whether steps within one tap would have to be shorter than a line, or be partly empty, as at 48 channels."""
    is_packed = all(load.tensor in program.packed for load in find(Load, dot))
    has_all_taps = not any(count.axes for count in dot.counts) and product(dot.counts).hint > 1
    size = dot.inner.extent.hint * dot.operand_type.itemsize
    return is_packed and has_all_taps and size % CACHE_LINE > 0 and size < 2 * CACHE_LINE


def _as_one_sum(dot: Dot) -> Dot:
    weight = find(Load, dot.right)[0]
    axes = sorted(dot.bound(), key=lambda axis: -abs(weight.tensor.offset(weight.index).stride(axis)))
    inner = Axis("k", product(axis.extent for axis in axes))
    digits = dict(zip(axes, unflatten(inner.poly, (axis.extent for axis in axes)), strict=True))
    own = open_guards(count - 1 - digits[tap] for tap, count in zip(dot.taps, dot.counts, strict=True))
    left, right = (within(own, substitute(x, digits), constant(0, x.dtype)) for x in dot.operands())
    return Dot((), (), inner, left, right, dot.operand_type, dot.precision, dot.size)

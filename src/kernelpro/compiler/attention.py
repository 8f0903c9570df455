"""How an attention kernel is scheduled, and how its keys are split when its queries cannot fill the chip."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kernelpro.compiler.attention_mask import pair_loads, shortcut
from kernelpro.compiler.formula import Number, where
from kernelpro.compiler.index import Axis, named, poly
from kernelpro.compiler.ir import Attend, Dot, Expr, Index, Kind, Load, Reduce, Tensor, axes_for
from kernelpro.compiler.plan import Schedule
from kernelpro.compiler.tiling import Kernel, Store, tile
from kernelpro.compiler.traversal import find
from kernelpro.hardware import Target
from kernelpro.hardware.features import Features

LONGEST_STEP = 128  # keys; parts begin at multiples of it, so no step runs from one part into the next
SHORTEST_PART = 256
CUTS = (("stages", 2), ("depth", 32), ("rows", 64), ("depth", 16), ("rows", 32), ("stages", 1))  # until a tile fits


def _block(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _height(kernel: Kernel) -> int:
    """Two warp groups of 64 rows each; one where fp32 operands take twice the registers."""
    return min(_block(kernel.row.extent.hint), 64 if kernel.dots[0].operand_type == torch.float32 else 128)


def attention_schedule(kernel: Kernel, target: Target) -> Schedule:
    rows = _height(kernel)
    is_sparse = kernel.points * -(-kernel.row.extent.hint // rows) < target.cores // 2
    return _with_height(kernel, min(rows, 64) if is_sparse else rows, target)


def other_attention_tile(kernel: Kernel, schedule: Schedule, target: Target) -> Schedule:
    """Two programs of one warp group share a core, so one's softmax overlaps the other's products; or the reverse.

    They read the keys and values twice as often as one program of two warp groups does.
    """
    if schedule.rows > 64:
        return replace(_with_height(kernel, 64, target), stages=2)
    return _with_height(kernel, _height(kernel), target)


def _with_height(kernel: Kernel, rows: int, target: Target) -> Schedule:
    assert kernel.col and kernel.attention
    keys = kernel.attention.over.extent.hint
    depth = min(_block(keys), 32 if kernel.dots[0].operand_type == torch.float32 else 64)
    warps = 8 if rows == 128 else 4
    schedule = Schedule(rows, _block(kernel.col.extent.hint), warps, resident=True, depth=depth, stages=3)
    if schedule.cols * kernel.dots[0].operand_type.itemsize >= 512:
        schedule = _for_wide_heads(kernel.dots[0], schedule, target.features)
    # Every step rescales the sums: at heads of 128, a step of 128 keys is 642 instructions, and one of 64 is 400.
    longer = replace(schedule, depth=LONGEST_STEP)
    may_be_longer = target.features.async_mma and rows == 128 and keys >= 4 * LONGEST_STEP and not _masks(kernel)
    if may_be_longer and attention_fits(kernel, longer, target):
        return longer
    for name, most in CUTS:
        if getattr(schedule, name) > most and not attention_fits(kernel, schedule, target):
            cut: dict[str, Any] = {name: most}
            schedule = replace(schedule, **cut)
    return schedule


def _for_wide_heads(dot: Dot, schedule: Schedule, features: Features) -> Schedule:
    """Hopper's tile spills 270 to 900 bytes a thread on sm_80, sm_86 and, in fp32, sm_100. These spill under 100."""
    if features.wgmma or (features.async_mma and dot.operand_type != torch.float32):
        return schedule
    if dot.operand_type != torch.float32:
        return replace(schedule, rows=min(schedule.rows, 64), warps=4, depth=min(schedule.depth, 32))
    if features.async_mma or dot.precision == "ieee":
        return replace(schedule, warps=8 if schedule.rows >= 64 else 4, depth=16, stages=2)
    return replace(schedule, rows=min(schedule.rows, 32), stages=2)


def _masks(kernel: Kernel) -> list[Load]:
    """The masks and biases that the main loop reads."""
    attend = kernel.attention
    assert attend
    return pair_loads((shortcut(attend, kernel.row) or attend).score, kernel.row, attend.over)


def attention_fits(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    """Shared memory holds the queries, and keys, values and masks for each stage. A split product keeps both halves."""
    assert kernel.attention
    dot = kernel.attention.product
    loaded = max([dot.operand_type.itemsize, *(load.dtype.itemsize for load in find(Load, dot))])
    features, halves = target.features, 2 if dot.is_tf32x3 else 1
    buffers = features.buffers(schedule.stages) + halves - 1
    operands = (halves * schedule.rows + 2 * schedule.depth * buffers) * schedule.cols * loaded
    if not features.async_mma and (dot.operand_type == torch.float32 or schedule.cols > schedule.rows):
        operands += (schedule.depth + 1) * schedule.rows * loaded  # the weights change their layout there
    if not features.fits_tensor_memory(schedule.rows, halves * halves * schedule.cols + (halves + 1) * schedule.depth):
        return False
    masks = schedule.rows * schedule.depth * schedule.stages * sum(load.dtype.itemsize for load in _masks(kernel))
    held = schedule.rows * (schedule.cols + schedule.depth) // (32 * schedule.warps)
    return operands + masks <= target.shared_bytes and schedule.depth <= LONGEST_STEP and held <= 192


def split_keys(tensor: Tensor, whole: Attend, kernel: Kernel, cores: int, per_core: int) -> tuple[Kernel, Expr] | None:
    """A kernel in which each part attends to its own keys, and the whole as their results weighted by their shares."""
    height, length = _height(kernel), whole.over.extent
    tiles = kernel.points * -(-kernel.row.extent.hint // height)
    # A tall tile fills a core by itself. Short ones wait on memory, so a core takes several.
    count = min(cores * per_core // (4 if height >= 64 else 1) // tiles, length.hint // SHORTEST_PART)
    if count < 2:
        return None
    part = Axis("part", poly(count))
    each = named(length.ceil_div(count * LONGEST_STEP)) * LONGEST_STEP
    own = Attend(0, whole.over, whole.score, whole.value, part.poly * each, part.poly * each + each, whole.end, True)
    axes = (part, *tensor.axes)
    shape = tuple(axis.extent for axis in axes)
    results = Tensor("partial_result", shape, torch.float32, tuple(range(len(axes))), axes, own, label=tensor.label)
    if not (staged := tile(results, own)) or not (attend := staged.attention):
        return None
    (store,) = staged.stores
    rows = [dim for dim, axis in enumerate(axes) if axis is part or axis in whole.score.axes]
    sizes, index = tuple(shape[dim] for dim in rows), tuple(store.index[dim] for dim in rows)
    peaks, totals = (
        Tensor(f"partial_{name}", sizes, torch.float32, tuple(range(len(rows))), axes_for(sizes), label=tensor.label)
        for name in ("peak", "total")
    )
    statistics = (Store(peaks, index, attend.with_field(1)), Store(totals, index, attend.with_field(2)))

    def over_parts(kind: Kind, term: Callable[[Index, Index], Number]) -> Number:
        tap = Axis("tap", part.extent)
        point = (tap.poly, *tensor.index)
        body = term(point, tuple(point[dim] for dim in rows))
        return Number(Reduce(kind, 0, (tap,), body.expr, (), "window", tensor.numel.hint))

    def share(row: Index) -> Number:
        return Number(totals[row]) * (Number(peaks[row]) - peak).apply("fast_exp")

    peak = over_parts("max", lambda _, row: Number(peaks[row]))
    total = over_parts("sum", lambda _, row: share(row))
    result = over_parts("sum", lambda point, row: share(row) * results[point]) / total
    result = where(total.eq(0), 0, result) if whole.empty_is_zero else result
    return replace(staged, stores=(store, *statistics)), result.expr

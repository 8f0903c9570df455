"""Schedules for large convolutions on Hopper. Each tile loads all weights again, so it is as tall as it can be."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import torch

from kernelpro.compiler.ir.expr import Apply, Dot, Load
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.patches import patch_of, with_contiguous_steps
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.ir.windows import VECTOR
from kernelpro.compiler.loops.epilogue import can_slice
from kernelpro.compiler.loops.k_steps import shortest_step
from kernelpro.compiler.tuning.blocks import WORTH_DESCRIPTORS, power_of_two
from kernelpro.hardware import Target

SHORT_SUM = 128  # terms. With 72 of them and 64 columns, 128 rows took 0.259 ms on an H200, and 256 rows 0.287.
LEAST_WAVES = 3
LONG_FUNCTIONS = ("exp", "fast_exp", "log", "log1p", "tanh", "erf", "sigmoid")
MOST_WASTE = 1.1  # rows of all patches, over those of the output


def gathers(dot: Dot) -> bool:
    """Whether one step of its sum takes several taps."""
    atoms = {atom for load in find(Load, dot.left) for atom in load.tensor.offset(load.index).atoms}
    return any(dot.inner in atom.axes for atom in atoms - {dot.inner})


def reads_packed_channels(dot: Dot) -> bool:
    images = [load.tensor for load in find(Load, dot.left)]
    return all(len(x.shape) > 2 and x.order[-1] == 1 and x.shape[1].hint % VECTOR == 0 for x in images)


def with_tall_tile(kernel: Kernel, dot: Dot, schedule: Schedule, holds_two: bool, target: Target) -> Schedule:
    """The same schedule unless the kernel is such a convolution. No thread gets more than 128 accumulators."""
    is_convolution = reads_packed_channels(dot) if gathers(dot) else bool(dot.taps)
    has_many_rows = kernel.points * kernel.row.extent.hint >= 256 * LEAST_WAVES * target.cores
    if not (is_convolution and has_many_rows and target.features.wgmma and dot.operand_type == torch.float32):
        return schedule
    held, terms = schedule.block_n * (1 + holds_two), prod(axis.extent.hint for axis in dot.bound())
    if schedule.block_n <= 32:
        # Where a pixel is one vector, a shorter step lays more neighbouring pixels along a warp, in fewer cache lines.
        is_dense = all(abs(x.tensor.offset(x.index).stride(kernel.row)) <= VECTOR for x in find(Load, dot.left))
        step = shortest_step(dot) if is_dense and not (holds_two or kernel.phases) else schedule.block_k
        return replace(schedule, block_m=256, num_warps=4, block_k=step)
    if held > 128 or (held == 64 and terms <= SHORT_SUM):
        return schedule
    if holds_two:
        return replace(schedule, block_m=128, num_warps=4)
    return replace(schedule, block_m=256, num_warps=8, num_stages=2 if held == 64 else 3)  # two then share a core


def through_tma(kernel: Kernel, dot: Dot, schedule: Schedule, target: Target) -> Schedule:
    """A large convolution loads its weights that way, and its input too if its patches are nearly full."""
    assert kernel.col
    # A narrow tile waits for its input as long as one of 128 columns would.
    work = dot.size * prod(axis.extent.hint for axis in dot.bound()) * max(1, 128 / kernel.col.extent.hint)
    is_convolution = dot.taps or (gathers(dot) and len(kernel.digits) > 1)
    if not (is_convolution and target.features.wgmma and dot.precision == "tf32" and work >= WORTH_DESCRIPTORS):
        return schedule
    schedule = replace(schedule, tma=True)
    return _in_patches(kernel, dot, schedule, target) or _with_room_for_epilogue(kernel, schedule)


def _with_room_for_epilogue(kernel: Kernel, schedule: Schedule) -> Schedule:
    """Beside a 256 x 128 accumulator, Mish spills 360 bytes."""
    is_heavy = any(isinstance(x, Apply) and x.name in LONG_FUNCTIONS for x in kernel.exprs)
    if not is_heavy or (schedule.block_m, schedule.block_n) != (256, 128) or kernel.windows:
        return schedule
    return replace(schedule, sliced=True) if can_slice(kernel) else replace(schedule, block_m=128)


def _in_patches(kernel: Kernel, dot: Dot, schedule: Schedule, target: Target) -> Schedule | None:
    """Its threads then hold no addresses, so its tile can grow."""
    cut, rows = with_contiguous_steps(kernel), kernel.points * kernel.row.extent.hint
    depth, step = cut.dots[0].inner.extent.hint, schedule.block_k
    if gathers(dot):  # by pointer, neighbouring pixels share their sectors, unless a pool spreads them out
        step = min(power_of_two(depth), 128 // dot.operand_type.itemsize)
        if not kernel.windows and depth % step:
            return None
    schedule = replace(schedule, patches=True, block_k=step)
    if not schedule.paired and schedule.block_n <= 128 and rows >= 256 * LEAST_WAVES * target.cores:
        is_wide = schedule.block_n == 128
        warps = 8 if is_wide or (schedule.block_n == 64 and not kernel.windows) else 4
        schedule = replace(schedule, block_m=256, num_warps=warps, num_stages=3 if is_wide else 2)
    schedule = _with_room_for_epilogue(kernel, schedule)
    patch = patch_of(cut, schedule)
    return schedule if patch and patch.waste <= MOST_WASTE else None


def shares_loads_among_phases(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    """Whether all phases load the same inputs, and there are programs enough if each takes them all."""
    loaded = {axis for dot in kernel.dots for load in find(Load, dot.left) for axis in load.axes}
    tiles = prod(axis.extent.hint for axis in (*kernel.batch, kernel.row)) // schedule.block_m
    return bool(kernel.phases) and loaded.isdisjoint(kernel.phases) and tiles >= LEAST_WAVES * target.cores

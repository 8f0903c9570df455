"""The tile of a large convolution on Hopper. Each tile loads all weights again, so it is as tall as registers allow."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import torch

from kernelpro.compiler.ir.expr import Dot, Load
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.ir.windows import VECTOR
from kernelpro.compiler.loops.k_steps import shortest_step
from kernelpro.hardware import Target

SHORT_SUM = 128  # terms. With 72 of them and 64 columns, 128 rows took 0.259 ms on an H200, and 256 rows 0.287.
LEAST_WAVES = 3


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

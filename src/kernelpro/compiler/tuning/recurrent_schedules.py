"""How a recurrence with matmuls of its state is scheduled. Its steps follow one another, so each must be short."""

from __future__ import annotations

from dataclasses import replace

from kernelpro.compiler.ir.chains import block_for
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.hardware import Target


def recurrent_schedule(kernel: Kernel, target: Target) -> Schedule:
    """The smallest tiles that the tensor cores take, unless there would be several for each multiprocessor."""
    assert kernel.col
    rows, cols = kernel.row.extent.hint, kernel.col.extent.hint
    if kernel.whole_rows:
        return Schedule(16, block_for(cols), 8 if cols > 32 else 4, resident=True, num_stages=3)
    height, width = 16, 16
    for taller, wider in ((16, 32), (32, 32), (64, 32)):
        if kernel.points * -(-rows // height) * -(-cols // width) > 2 * target.cores and taller <= block_for(rows):
            height, width = taller, wider
    step = min(block_for(cols), 64 if width == 16 else 32)
    return Schedule(height, width, 4, block_k=step, num_stages=3)


def suits_weights_on_chip(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    """It has no loop along K, and so few choices."""
    first = recurrent_schedule(kernel, target)
    free = replace(first, block_m=schedule.block_m, num_warps=schedule.num_warps, num_stages=schedule.num_stages)
    return schedule == free and free.block_m in (16, 32) and free.num_warps in (4, 8) and 1 <= free.num_stages <= 6

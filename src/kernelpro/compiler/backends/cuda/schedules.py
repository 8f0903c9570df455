"""Schedules of CUDA kernels. They follow the usual advice for Hopper, and have not been tuned on a card.

`cols` is how many elements a thread takes at a time, `rows` how many rows a block has, and `resident` that a row stays
in registers between its passes. For a matmul, `rows` and `cols` are the tile's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernelpro.compiler.backends.cuda.packs import full_pack
from kernelpro.compiler.ir.expr import Scan
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.traversal import runs_along
from kernelpro.compiler.tuning.blocks import power_of_two
from kernelpro.hardware import Target

HELD_VALUES = 64  # by one thread, of one row
MOST_STAGES = 6


def is_strided(kernel: Kernel) -> bool:
    """Whether it is a reduction's rows, and not their elements, that lie side by side in memory."""
    assert kernel.col
    wide = [load for load in kernel.loads if kernel.col in load.axes]
    return kernel.row.extent.hint >= 8 and runs_along(wide, (kernel.row,)) and not runs_along(wide, (kernel.col,))


def threads_in_row(schedule: Schedule) -> int:
    return 32 * schedule.num_warps // schedule.block_m


def _has_scan(kernel: Kernel) -> bool:
    return any(isinstance(loop, Scan) for loop in kernel.across)


def _held_values(kernel: Kernel) -> int:
    assert kernel.col
    return kernel.col.extent.hint * max(1, sum({kernel.row, kernel.col} <= load.axes for load in kernel.loads))


def first_schedule(kernel: Kernel, target: Target) -> Schedule:
    if kernel.dots:
        return _for_matmul(kernel, target)
    if not kernel.across:
        return Schedule(1, full_pack(kernel), num_warps=8)
    assert kernel.col
    rows, width = kernel.row.extent.hint, kernel.col.extent.hint
    if _has_scan(kernel):
        return Schedule(64, 1, num_warps=2) if is_strided(kernel) else Schedule(4, 1, num_warps=4)
    if is_strided(kernel):
        height = min(32, power_of_two(rows))
        return Schedule(height, 1, num_warps=max(1, min(16, power_of_two(width // 8)) * height // 32))
    pack = full_pack(kernel)
    is_read_again = any(kernel.col in x.value.axes for x in kernel.stores) or any(
        x.body.has_loop for x in kernel.across
    )
    resident = is_read_again and _held_values(kernel) <= 512 * HELD_VALUES
    most = 512 if resident or rows < 4 * target.cores else 256
    threads = min(most, power_of_two(max(width // (2 * pack), min(32, -(-width // pack)))))
    held = Schedule(max(1, 128 // threads), pack, max(4, threads // 32), resident)
    return held if is_valid(kernel, held, target) else replace(held, resident=False)


def _gemm_shared_bytes(schedule: Schedule) -> int:
    return schedule.num_stages * (schedule.block_m + schedule.block_n) * 128 + schedule.block_m * 160 + 2048


def _for_matmul(kernel: Kernel, target: Target) -> Schedule:
    """The largest tile that is not mostly empty, and of which there are enough for the chip."""
    assert kernel.col
    m, n = kernel.row.extent.hint, kernel.col.extent.hint
    for rows, cols in ((128, 256), (128, 128), (64, 256), (64, 128), (128, 64), (64, 64)):
        if rows < 2 * m and cols < 2 * n and kernel.points * -(-m // rows) * -(-n // cols) >= 0.9 * target.cores:
            break
    options = (Schedule(rows, cols, 0, num_stages=stages) for stages in range(MOST_STAGES, 1, -1))
    return next(option for option in options if is_valid(kernel, option, target))


def is_valid(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    if kernel.dots:
        is_tile = schedule.block_m in (64, 128) and schedule.block_n in (64, 128, 256)
        return (
            is_tile and 2 <= schedule.num_stages <= MOST_STAGES and _gemm_shared_bytes(schedule) <= target.shared_bytes
        )
    if not (
        1 <= schedule.num_warps <= 32
        and 1 <= schedule.block_m <= 32 * schedule.num_warps
        and 1 <= schedule.block_n <= 16
    ):
        return False
    if not kernel.across:
        return schedule.block_m == 1 and schedule.num_warps >= 2
    threads = threads_in_row(schedule)
    if _has_scan(kernel):
        return schedule.block_n == 1 and not schedule.resident and threads <= (1 if is_strided(kernel) else 32)
    if is_strided(kernel):
        return schedule.block_n == 1 and not schedule.resident and threads <= 64
    return not schedule.resident or _held_values(kernel) <= min(threads, 512) * HELD_VALUES


def other_forms(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if kernel.across:
        yield replace(schedule, resident=not schedule.resident)

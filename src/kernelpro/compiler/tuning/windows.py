"""Schedules for kernels that load windows of an image: pooling, and depthwise convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from kernelpro.compiler.ir.expr import Load
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.strips import in_strips, overlap_of, with_taps_written_out
from kernelpro.compiler.ir.tiling import with_columns
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.ir.windows import VECTOR
from kernelpro.compiler.loops.shifted_loads import slid_over
from kernelpro.compiler.tuning.blocks import fitting, power_of_two
from kernelpro.hardware import Target

LONGEST_STRIP = 32
THREADS_PER_CORE = 2048  # that strips must leave, since a thread waits for each of its rows in turn
THREADS = 128  # of a program
TILE = 1024  # elements
WIDEST_STRIDE = 8  # beyond it the kernel transposes, and needs a tile that is long both ways
HELD_WEIGHTS = 36  # registers of a thread


def window_schedules(kernel: Kernel, target: Target) -> Iterator[Schedule]:
    """Best first; none if the kernel is best scheduled as any pointwise one."""
    yield from filter(None, (_in_strips(kernel, target), _along_rows(kernel), _one_output_a_thread(kernel)))


def _in_strips(kernel: Kernel, target: Target) -> Schedule | None:
    if not (overlap := overlap_of(kernel)):
        return None
    last, loads, height = overlap.axes[-1], find(Load, overlap.window), overlap.down.extent.hint
    moving = [load for load in loads if overlap.down in load.axes]
    held = prod(x.extent.hint for x in overlap.window.over) * sum(last in x.axes for x in loads if x not in moving)
    spacing = max(abs(x.tensor.offset(x.index).stride(last)) for x in moving)
    # A window that moves along the threads is not aligned, and wide loads would meet narrow ones in shared memory.
    shifts = any(last in place.axes and place is not last.poly for x in moving for place in x.index)
    is_shifted = _has_aligned_rows(in_strips(kernel, LONGEST_STRIP))
    each = 1 if spacing > 1 else max(1, (8 if shifts else 16) // moving[0].dtype.itemsize)
    each = max(1, VECTOR // spacing) if is_shifted else each
    while each > 1 and each * held > HELD_WEIGHTS:
        each //= 2
    in_flight = 2 if is_shifted else 1  # times the bytes, so half the threads hide as much waiting
    longest = min(LONGEST_STRIP, in_flight * kernel.row.extent.hint // (each * THREADS_PER_CORE * target.cores))
    cols = prod(axis.extent.hint for axis in overlap.axes[overlap.axes.index(overlap.down) + 1 :])
    strip = -(-height // -(-height // max(1, longest)))
    if strip < 2 * overlap.ahead(0) or cols < 16 or spacing > WIDEST_STRIDE:
        return None
    width = fitting(cols, each * THREADS)
    rows = power_of_two(kernel.row.extent.hint // (cols * strip))
    return Schedule(min(rows, each * THREADS // width), width, THREADS // 32, strip=strip, shifted=is_shifted)


def _has_aligned_rows(tiled: Kernel | None) -> bool:
    """Whether windows slide along the rows of a tensor, and those are whole vectors."""
    slid = slid_over(tiled) if tiled else ()
    return bool(slid) and all(x.shape[x.order[-1]].hint % VECTOR == 0 for x in slid)


def _along_rows(kernel: Kernel) -> Schedule | None:
    is_plain = kernel.windows and not (kernel.col or kernel.parts or kernel.scatters or kernel.asserts)
    tiled = with_columns(with_taps_written_out(kernel)) if is_plain else None
    if not tiled or not tiled.col or not _has_aligned_rows(tiled):
        return None
    width = fitting(tiled.col.extent.hint, TILE)
    return Schedule(min(power_of_two(tiled.row.extent.hint), TILE // width), width, THREADS // 32, shifted=True)


def _one_output_a_thread(kernel: Kernel) -> Schedule | None:
    """With more, Triton gives a thread neighbouring outputs, and a warp's strided loads lie ever further apart."""
    tiled = None if kernel.col or kernel.parts or not kernel.windows else with_columns(kernel)
    if not tiled or not (col := tiled.col) or col.extent.hint < 32:
        return None
    loads = find(Load, *(window for window in tiled.windows if len(window.over) > 1))
    if not any(1 < abs(x.tensor.offset(x.index).stride(col)) <= WIDEST_STRIDE for x in loads):
        return None
    width = fitting(col.extent.hint, 2 * THREADS)
    return Schedule(min(power_of_two(tiled.row.extent.hint), 2 * THREADS // width), width, 2 * THREADS // 32)

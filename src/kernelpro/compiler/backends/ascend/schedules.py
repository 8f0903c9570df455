"""A kernel's first schedule on the NPU, and which others make sense."""

from __future__ import annotations

from dataclasses import replace

from kernelpro.compiler.ir.expr import Dot, Expr, Load, Lookup, Reduce
from kernelpro.compiler.ir.index import Axis, Div, Mod
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.traversal import find, runs_along
from kernelpro.compiler.passes.split_keys import LONGEST_STEP
from kernelpro.compiler.tuning.blocks import power_of_two
from kernelpro.compiler.tuning.schedules import shaped
from kernelpro.hardware import Target
from kernelpro.hardware.ascend import CUBE_SIDE

TILE = 4096  # fp32 elements: a copy of 16 KiB has full bandwidth, and twelve of them fit the Unified Buffer


def cores_for(kernel: Kernel, target: Target) -> int:
    return target.ascend.cube_cores if kernel.dots and target.ascend else target.cores


def first_schedule(kernel: Kernel, target: Target) -> Schedule:
    """One program for each core, which loops over tiles that leave room for double buffering."""
    schedule = _for_matmul(kernel, target) if kernel.dots else _for_vectors(kernel, target)
    return replace(schedule, persistent_programs=cores_for(kernel, target))


def _for_vectors(given: Kernel, target: Target) -> Schedule:
    kernel = shaped(given, Schedule(1, 1, 4))
    elements, rows = _elements(kernel), kernel.row.extent.hint
    if not kernel.col:
        while elements > 256 and rows < elements * target.cores:
            elements //= 2
        return Schedule(min(elements, power_of_two(rows)), 0, num_warps=4, flat=True)
    whole = power_of_two(kernel.col.extent.hint)
    resident = kernel.spans_columns and (kernel.must_reside or whole <= elements)
    cols = whole if resident else min(whole, elements)
    height = max(1, elements // max(8, cols))  # a row takes at least one block of 32 bytes
    while height > 1 and rows < height * target.cores:
        height //= 2
    return Schedule(height, cols, num_warps=4, resident=resident)


def _elements(kernel: Kernel) -> int:
    """A stride on the last axis gives each element 32 bytes, and loops that carry several tiles need room for them."""
    last = kernel.col or kernel.row
    if any(abs(offset.stride(last)) > 1 for offset in kernel.offsets):
        return TILE // (4 if kernel.across else 16 if kernel.windows else 8)
    carries_more = any(isinstance(x, Reduce) and x.kind in ("moments", "argmax", "argmin") for x in kernel.across)
    return TILE // 2 if carries_more or kernel.windows or len(kernel.loads) > 4 else TILE


def _for_matmul(kernel: Kernel, target: Target) -> Schedule:
    assert kernel.col
    is_direct = all(_is_fetched(x.left, kernel.row, x) and _is_fetched(x.right, kernel.col, x) for x in kernel.dots)
    is_crowded = len(kernel.dots) > 1 or len(kernel.exprs) > 12 or kernel.windows or kernel.across
    # Operands that the cube core cannot fetch itself, and all of an epilogue, pass through the Unified Buffer.
    rows, cols, depth = (
        (128, 256, 128) if is_direct and not is_crowded else (64, 128, 128) if is_direct else (32, 64, 32)
    )
    if not runs_along([Load(store.tensor, store.index, ()) for store in kernel.stores], (kernel.col,)):
        rows, cols = 32, 32
    whole = max(CUBE_SIDE, power_of_two(kernel.col.extent.hint))
    if kernel.chains:
        rows, depth = min(64, 2 * TILE // whole), 64
    rows = max(CUBE_SIDE, min(rows, power_of_two(kernel.row.extent.hint)))
    depth = max(CUBE_SIDE, min(depth, power_of_two(_summed(kernel))))
    cols = whole if kernel.spans_columns else min(cols, whole)
    return Schedule(
        rows, cols, num_warps=4, resident=kernel.spans_columns, block_k=depth, num_stages=1, transposed_loads=True
    )


def _summed(kernel: Kernel) -> int:
    """The length along which `depth` steps."""
    if kernel.chains:
        return min(kernel.chains[0].over.extent.hint, LONGEST_STEP)
    return max(dot.inner.extent.hint for dot in kernel.dots)


def _is_fetched(operand: Expr, outer: Axis, dot: Dot) -> bool:
    """Whether it is one load of whole rows, evenly spaced."""
    loads = find(Load, operand)
    if len(loads) != 1 or loads[0].guards:
        return False
    offset = loads[0].tensor.offset(loads[0].index)
    tiled = {outer, dot.inner}
    is_even = not any(isinstance(atom, Div | Mod | Lookup) and atom.axes & tiled for atom in offset.atoms)
    return is_even and any(offset.stride(axis) == 1 for axis in tiled)


def is_valid(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    """Whether the tile suits the kernel's sizes. Whether it fits the chip is for the checker to say."""
    tiled, least = shaped(kernel, schedule), CUBE_SIDE if kernel.dots else 1

    def suits(block: int, size: int) -> bool:
        return least <= block <= max(least, power_of_two(size))

    if kernel.dots and not suits(schedule.block_k, _summed(kernel)):
        return False
    if tiled.col and not suits(schedule.block_n, tiled.col.extent.hint):
        return False
    is_whole = not tiled.col or schedule.block_n >= tiled.col.extent.hint
    return suits(schedule.block_m, tiled.row.extent.hint) and (is_whole or not schedule.resident)

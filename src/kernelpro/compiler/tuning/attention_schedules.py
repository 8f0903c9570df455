"""How an attention kernel is scheduled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from kernelpro.compiler.ir.chains import Attend, block_for
from kernelpro.compiler.ir.expr import Apply, Dot, Load
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.traversal import find, uncast
from kernelpro.compiler.loops.attention_mask import pair_loads, shortcut
from kernelpro.compiler.passes.split_keys import LONGEST_STEP, attention_height
from kernelpro.hardware import Target
from kernelpro.hardware.features import Features

CUTS = (
    ("num_stages", 2),
    ("block_k", 32),
    ("block_m", 64),
    ("block_k", 16),
    ("block_m", 32),
    ("num_stages", 1),
)  # until a tile fits


def attention_schedule(kernel: Kernel, target: Target) -> Schedule:
    rows = attention_height(kernel)
    is_sparse = kernel.points * -(-kernel.row.extent.hint // rows) < target.cores // 2
    return _with_height(kernel, min(rows, 64) if is_sparse else rows, target)


def other_attention_tile(kernel: Kernel, schedule: Schedule, target: Target) -> Schedule:
    """Two programs of one warp group share a core, so one's softmax overlaps the other's matmuls; or the reverse.

    They read the keys and values twice as often as one program of two warp groups does.
    """
    if schedule.block_m > 64:
        return replace(_with_height(kernel, 64, target), num_stages=2)
    return _with_height(kernel, attention_height(kernel), target)


def _with_height(kernel: Kernel, rows: int, target: Target) -> Schedule:
    assert kernel.col
    keys = kernel.chains[0].over.extent.hint
    depth = min(block_for(keys), 32 if kernel.dots[0].operand_type == torch.float32 else 64)
    warps = 8 if rows == 128 else 4
    schedule = Schedule(rows, block_for(kernel.col.extent.hint), warps, resident=True, block_k=depth, num_stages=3)
    if schedule.block_n * kernel.dots[0].operand_type.itemsize >= 512:
        schedule = _for_wide_heads(kernel.dots[0], schedule, target.features)
    # Every step rescales the sums: at heads of 128, a step of 128 keys is 642 instructions, and one of 64 is 400.
    longer = replace(schedule, block_k=LONGEST_STEP)
    may_be_longer = target.features.async_mma and rows == 128 and keys >= 4 * LONGEST_STEP and not _masks(kernel)
    # With two accumulators, or Philox's words for each score, the longer step spills up to 900 bytes a thread.
    has_room = len(kernel.chains) == 1 and all(x.name != "rand" for x in find(Apply, *kernel.chains[0].operands()))
    if may_be_longer and has_room and attention_fits(kernel, longer, target):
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
        return replace(schedule, block_m=min(schedule.block_m, 64), num_warps=4, block_k=min(schedule.block_k, 32))
    if features.async_mma or dot.precision == "ieee":
        return replace(schedule, num_warps=8 if schedule.block_m >= 64 else 4, block_k=16, num_stages=2)
    return replace(schedule, block_m=min(schedule.block_m, 32), num_stages=2)


def _masks(kernel: Kernel) -> list[Load]:
    """The masks and biases that the main loop reads."""
    chain = kernel.chains[-1]
    read = (shortcut(chain, kernel.row) or chain).score, *([chain.factor] if isinstance(chain, Attend) else [])
    return [load for expr in read for load in pair_loads(expr, kernel.row, chain.over)]


def attention_fits(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    """Shared memory holds the queries, and keys, values and masks for each stage. tf32x3 keeps two parts of each."""
    dot, chains = kernel.dots[0], kernel.chains
    heads = sum(block_for(x.inner.extent.hint) for x in kernel.dots)
    # In a gradient of attention, the values are a tile that the scores need too. But fp32 has a copy in each layout.
    is_loaded_twice = isinstance(chains[0], Attend) or len(kernel.dots) == 1 or dot.operand_type == torch.float32
    values = schedule.block_n * len(chains) * is_loaded_twice
    sides = [dot.right, *[dot.left] * isinstance(uncast(dot.left), Load)]
    tiles = (load for load in find(Load, *sides) if dot.inner in load.axes)  # and not a page table
    loaded = max([dot.operand_type.itemsize, *(load.dtype.itemsize for load in tiles)])
    features, parts = target.features, 2 if dot.is_tf32x3 else 1
    buffers = features.buffers(schedule.num_stages) + parts - 1
    operands = (parts * schedule.block_m * heads + schedule.block_k * buffers * (heads + values)) * loaded
    if not features.async_mma and (dot.operand_type == torch.float32 or schedule.block_n > schedule.block_m):
        operands += (schedule.block_k + 1) * schedule.block_m * loaded  # the weights change their layout there
    sums, scores = len(chains) * schedule.block_n, len(kernel.dots) * schedule.block_k
    if not features.fits_tensor_memory(schedule.block_m, parts * parts * sums + (parts + 1) * scores):
        return False
    masks = (
        schedule.block_m * schedule.block_k * schedule.num_stages * sum(load.dtype.itemsize for load in _masks(kernel))
    )
    held = schedule.block_m * (sums + scores) // (32 * schedule.num_warps)
    return operands + masks <= target.shared_bytes and schedule.block_k <= LONGEST_STEP and held <= 192

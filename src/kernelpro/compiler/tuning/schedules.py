"""Each kernel's first schedule, and the schedules next to a given one. Figures are from sweeps on an H200."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import torch

from kernelpro.compiler.ir.expr import Dot, Expr, Load, Lookup, Reduce, Within, substitute
from kernelpro.compiler.ir.index import Axis, Poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.patches import Patch, patch_of, with_contiguous_steps
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.runs import is_dequantised, run_length
from kernelpro.compiler.ir.scaling import LONGEST_FP8_SUM, block_scale, is_fp8, sums_by_step
from kernelpro.compiler.ir.strips import in_strips, with_taps_written_out
from kernelpro.compiler.ir.tiling import with_columns, with_paired_phases
from kernelpro.compiler.ir.traversal import find, lies_crosswise, runs_along
from kernelpro.compiler.ir.windows import VECTOR
from kernelpro.compiler.loops.accumulators import chained_sum
from kernelpro.compiler.loops.epilogue import can_slice
from kernelpro.compiler.loops.k_steps import k_blocks, k_step, main_dot, shortest_step
from kernelpro.compiler.loops.peel import pays_to_peel
from kernelpro.compiler.passes.horizontal import TILE
from kernelpro.compiler.passes.split_reductions import few_tokens
from kernelpro.compiler.tuning.attention_schedules import attention_fits, attention_schedule, other_attention_tile
from kernelpro.compiler.tuning.blocks import WORTH_DESCRIPTORS, fitting, matmul_width, power_of_two
from kernelpro.compiler.tuning.convolution_schedules import (
    gathers,
    reads_packed_channels,
    shares_loads_among_phases,
    through_tma,
    with_tall_tile,
)
from kernelpro.compiler.tuning.quantised import dequantises, swapped
from kernelpro.compiler.tuning.recurrent_schedules import recurrent_schedule, suits_weights_on_chip
from kernelpro.compiler.tuning.windows import window_schedules
from kernelpro.hardware import Target

RESIDENT_VALUES = 32768  # 64 fp32 values a thread at 16 warps; 256 a thread spill
HELD_STEPS = 4  # so that a step of the loop over the rest of a row fits in the remaining registers
BYTES_PER_PROGRAM = 4096  # of the narrowest large tensor: 16 bytes a thread, twice


@lru_cache(maxsize=256)
def shaped(kernel: Kernel, schedule: Schedule) -> Kernel:
    """`kernel` with the rows and columns that `schedule` is for."""
    if schedule.patches and patch_of(cut := with_contiguous_steps(kernel), schedule):
        kernel = cut
    if schedule.paired:
        kernel = with_paired_phases(kernel) or kernel
    if schedule.loops_over_phases:
        return replace(kernel, phases=(), looped_phases=kernel.phases)
    if schedule.swapped:
        return swapped(kernel) or kernel
    if schedule.strip:
        return in_strips(kernel, schedule.strip) or kernel
    kernel = with_taps_written_out(kernel) if schedule.shifted else kernel
    return kernel if kernel.col or kernel.parts or schedule.flat else with_columns(kernel) or kernel


def scheduled_patch(kernel: Kernel, schedule: Schedule) -> Patch | None:
    return patch_of(shaped(kernel, schedule), schedule)


def programs(kernel: Kernel, schedule: Schedule) -> int:
    kernel = shaped(kernel, schedule)
    across = -(-kernel.col.extent.hint // schedule.block_n) if kernel.col and not kernel.across else 1
    down = 1 if kernel.loops_over_rows else sum(-(-row.extent.hint // schedule.block_m) for row in kernel.rows)
    return kernel.points * down * across


def first_schedule(kernel: Kernel, target: Target) -> Schedule:
    if kernel.chains:
        return attention_schedule(kernel, target)
    if kernel.dots and kernel.recurrence:
        return recurrent_schedule(kernel, target)
    if kernel.dots:
        schedule = _for_quantised_weights(kernel, target) or _for_matmul(kernel, target)
        return _with_tile_for_many_tokens(kernel, schedule, target)
    if kernel.recurrence:
        return _for_scan(kernel, target)
    if kernel.loops_over_rows:
        return (_for_row_loops if any(part.batch for part in kernel.parts) else _for_channels)(kernel, target)
    if kernel.spans_columns:
        looped = _for_reduction(kernel, target)
        return held if (held := _with_held_start(kernel, looped)) and _pays_to_hold(kernel, held) else looped
    return next(window_schedules(kernel, target), None) or _for_pointwise(kernel, target)


def _for_pointwise(kernel: Kernel, target: Target, flat: bool | None = None) -> Schedule:
    count = kernel.row.extent.hint * (kernel.col.extent.hint if kernel.col else 1)
    sizes = [x.dtype.itemsize for x in (*kernel.inputs, *kernel.outputs) if 2 * x.numel.hint >= count]
    elements = BYTES_PER_PROGRAM // max(2, min(sizes, default=4))
    if any(x.dtype.itemsize > min(sizes, default=4) for x in kernel.outputs):
        elements = 512  # past 4 a thread, loads and wider stores get different layouts and meet in shared memory
    while elements > 256 and count < elements * target.cores:
        elements //= 2
    tiled = kernel if kernel.col or kernel.parts else with_columns(kernel)
    if tiled and tiled.col and not flat:
        rows, cols = tiled.row.extent.hint, tiled.col.extent.hint
        if not runs_along(tiled.loads, (tiled.col,)) and runs_along(tiled.loads, (tiled.row,)):  # a transpose
            width = fitting(cols, 64)
            return Schedule(min(power_of_two(rows), 4 * elements // width), width, num_warps=8 if elements > 512 else 4)
        # Where no axis is contiguous, Triton lays a warp along the rows; and short odd rows cannot be vectorised.
        is_strided = any(abs(x.tensor.offset(x.index).stride(tiled.col)) > 1 for x in tiled.loads)
        suits = cols >= 256 if is_strided else cols % 4 == 0 or cols >= 512 or bool(kernel.windows)
        if flat is False or kernel.col or suits:
            width = fitting(cols, elements)
            return Schedule(
                min(power_of_two(rows), elements // width, 2 if is_strided else elements), width, num_warps=4
            )
    if kernel.parts and not any(runs_along(part.loads, (part.row,)) for part in kernel.parts if part.row is kernel.row):
        return Schedule(512, 0, num_warps=16, flat=True)  # with several a thread, strided loads lie ever further apart
    return Schedule(min(elements, power_of_two(count)), 0, num_warps=4, flat=True, peeled=pays_to_peel(kernel, False))


def _for_scan(kernel: Kernel, target: Target) -> Schedule:
    """Its steps follow one another, so only the state is there to share out: small tiles, and loads well ahead."""
    assert kernel.col
    rows, cols = kernel.row.extent.hint, kernel.col.extent.hint
    if kernel.is_chunked_scan:
        is_sparse = kernel.points * -(-cols // 64) < target.cores or kernel.outputs[0].dtype == torch.float32
        return Schedule(
            power_of_two(rows), min(power_of_two(cols), 32 if is_sparse else 64), 8 if rows > 64 else 4, num_stages=2
        )
    elements = min(1024, max(32, power_of_two(rows * cols // (8 * target.cores))))
    width = power_of_two(cols) if kernel.across else fitting(cols, elements)
    height = min(power_of_two(rows), max(1, elements // width))
    return Schedule(height, width, max(1, height * width // 128), resident=bool(kernel.across), num_stages=4)


def _for_row_loops(kernel: Kernel, target: Target) -> Schedule:
    """A tile that the parts' rows mostly fill; but where programs are few, a taller one, for fewer steps."""
    assert kernel.col
    cols, rows = kernel.col.extent.hint, [part.row.extent.hint for part in kernel.parts if part.batch]
    width = power_of_two(cols) if cols <= TILE else fitting(cols, TILE)
    has_few_programs = kernel.points < 8 * target.cores
    height = min(power_of_two(max(rows)), TILE * (1 + has_few_programs) // width)
    while not has_few_programs and height * width > 256 and sum(-n % height for n in rows) > sum(rows) // 2:
        height //= 2
    return Schedule(height, width, num_warps=max(1, height * width // 512))


def _for_channels(kernel: Kernel, target: Target) -> Schedule:
    """Each program finishes the statistics of its columns first, so it takes few of them and many rows."""
    assert kernel.col
    rows, cols = -(-kernel.row.extent.hint // kernel.points), kernel.col.extent.hint
    width = min(power_of_two(cols), 32)
    while width > 8 and kernel.points * -(-cols // width) < target.cores:
        width //= 2
    height = min(power_of_two(rows), 2048 // width)
    return Schedule(height, width, num_warps=8 if height * width >= 1024 else 4)


def is_read_again(kernel: Kernel) -> bool:
    has_full_store = any(kernel.col in store.value.axes for store in kernel.stores)
    return has_full_store or any(loop.body.has_loop for loop in kernel.across)


def _for_reduction(kernel: Kernel, target: Target, resident: bool | None = None) -> Schedule:
    assert kernel.col
    rows, cols = kernel.row.extent.hint, power_of_two(kernel.col.extent.hint)
    wide = [load for load in kernel.loads if kernel.col in load.axes]
    is_strided = rows >= 8 and not runs_along(wide, (kernel.col,)) and runs_along(wide, (kernel.row,))
    if resident is None:
        held = cols * max(1, sum(kernel.row in load.axes for load in wide) - 1)
        most = RESIDENT_VALUES if is_read_again(kernel) else 4096
        resident = kernel.must_reside or held <= (256 if is_strided else most)
    if is_strided:
        height = min(power_of_two(rows), max(32, 4096 // cols) if resident else 64)
        width = cols if resident else min(cols, 2048 // height)
    else:
        width = cols if resident else fitting(kernel.col.extent.hint, 4096, 1024)
        height = max(1, 1024 // width)
    while height > (32 if is_strided else 1) and rows < height * target.cores:
        height //= 2
    if is_strided and not resident and 4 * rows < height * target.cores:  # so few programs that they mostly wait
        height = min(height, 8)
        width = min(cols, 2048 // height)
    warps = min(16, max(4, height * width // 512))
    peeled = pays_to_peel(kernel, not resident)
    return Schedule(height, width, warps, resident=resident, peeled=peeled, unpacked=dequantises(kernel))


def _with_held_start(kernel: Kernel, looped: Schedule) -> Schedule | None:
    """For rows that are too long to be resident, and are read twice.

    With all of a multiprocessor's registers taken, so few rows are under way that L2 keeps the rest of each. A softmax
    with 17 MB between its passes took 1.16 times as long as a resident one, and with more programs 1.5 times.
    """
    assert kernel.col
    is_long = RESIDENT_VALUES < kernel.col.extent.hint <= 4 * RESIDENT_VALUES and looped.block_m == 1
    is_plain = all(isinstance(loop, Reduce) for loop in kernel.across) and not (kernel.windows or kernel.scatters)
    if not (is_long and is_plain and is_read_again(kernel)) or kernel.must_reside or looped.unpacked:
        return None
    return replace(looped, block_n=RESIDENT_VALUES // HELD_STEPS, num_warps=16, held_steps=HELD_STEPS)


def _pays_to_hold(kernel: Kernel, held: Schedule) -> bool:
    """At an odd size the held columns and the others have different layouts, and a softmax of them spills."""
    assert kernel.col
    spills = held.peeled and any(isinstance(loop, Reduce) and loop.kind != "sum" for loop in kernel.across)
    return kernel.col.extent.hint <= 2 * RESIDENT_VALUES and not spills


def shared_bytes(kernel: Kernel, schedule: Schedule, target: Target) -> int:
    """The pipeline's buffers: one for each load in an operand, such as quantised weights and their scales.

    For wgmma, the split of tf32x3 keeps two more copies of the right operand.
    """
    features, kernel = target.features, (swapped(kernel) if schedule.swapped else None) or kernel

    def per_element(side: Expr, dot: Dot) -> float:
        loads = [load for load in find(Load, block_scale(dot, side)[0]) if {dot.inner} < load.axes]
        if schedule.unpacked and is_dequantised(dot, side):
            runs = [max(run_length(load, axis) for axis in load.axes) for load in loads]
            packed = sum(load.dtype.itemsize / run for load, run in zip(loads, runs, strict=True))
            return packed * features.buffers(schedule.num_stages) + dot.operand_type.itemsize
        loaded = [load.dtype.itemsize for load in loads]
        computed = dot.operand_type.itemsize * (len(loaded) > 1)
        return max(sum(loaded), dot.operand_type.itemsize) * features.buffers(schedule.num_stages) + computed

    def needed(dots: list[Dot]) -> int:
        """For matmuls that share a loop. An operand that they have in common has one buffer."""
        lefts, rights = ({substitute(x.operands()[n], _steps_as(x, dots[0])): x for x in dots} for n in (0, 1))
        split = 2 * dots[0].operand_type.itemsize * (dots[0].is_tf32x3 and features.async_mma)
        left = sum(per_element(dot.left, dot) for dot in lefts.values())
        right = sum(per_element(dot.right, dot) + split for dot in rights.values())
        return int(k_step(kernel, dots[0], schedule.block_k) * (schedule.block_m * left + schedule.block_n * right))

    pipeline = max(map(needed, _sharing_loops(kernel.dots)), default=0)
    results = sum(x.dtype.itemsize for x in kernel.outputs) * schedule.block_m * schedule.block_n * schedule.tma_stores
    results //= 2 if schedule.sliced else 1
    return pipeline + results  # Triton does not give the pipeline's buffers to the tile that TMA stores


def _steps_as(dot: Dot, other: Dot) -> dict[Axis, Poly]:
    return {ours: theirs.poly for ours, theirs in zip(dot.bound(), other.bound(), strict=True)}


def _sharing_loops(dots: list[Dot]) -> list[list[Dot]]:
    """As `merge_loops` will join them: those that take the same steps, and have a load in common."""

    def shares(dot: Dot, other: Dot) -> bool:
        if (dot.counts, [x.extent for x in dot.bound()]) != (other.counts, [x.extent for x in other.bound()]):
            return False
        loads = {substitute(load, _steps_as(dot, other)) for load in find(Load, dot) if dot.inner in load.axes}
        return not loads.isdisjoint(find(Load, other))

    groups: list[list[Dot]] = []
    for dot in dots:
        if group := next((group for group in groups if any(shares(dot, other) for other in group)), None):
            group.append(dot)
        else:
            groups.append([dot])
    return groups


def _for_quantised_weights(kernel: Kernel, target: Target) -> Schedule | None:
    """For few tokens. The weights are the left operand, and each warp takes 16 of their rows."""
    dot = main_dot(kernel)
    assert kernel.col
    is_thin = is_fp8(dot.operand_type) and kernel.row.extent.hint <= 32 < kernel.col.extent.hint
    swaps = is_thin or (is_dequantised(dot, dot.right) and not is_dequantised(dot, dot.left))
    turned = swapped(kernel)
    if not turned or not (swaps or (is_dequantised(dot, dot.left) and not is_dequantised(dot, dot.right))):
        return None
    weights, tokens = (x.row.extent.hint for x in ((turned, kernel) if swaps else (kernel, turned)))
    if tokens > 256:
        return None
    width = min(max(16, power_of_two(tokens)), 128 // len(kernel.dots[:2]))
    height = min(max(16, power_of_two(weights)), 64 if width <= 32 else 128)
    depth, step = dot.inner.extent.hint, 128 if dot.operand_type.itemsize <= 2 else 64
    while step > shortest_step(dot) and (step >= 2 * depth or (depth % step and depth % 32 == 0)):
        step //= 2
    schedule = Schedule(height, width, max(4, height // 16), block_k=step, num_stages=4)
    schedule = replace(schedule, swapped=swaps, unpacked=dequantises(kernel))
    while shared_bytes(kernel, schedule, target) > target.shared_bytes // 2 and schedule.block_k > 32:
        schedule = replace(schedule, block_k=schedule.block_k // 2)
    return schedule


def _many_tokens(schedule: Schedule) -> Schedule:
    fields = ("block_m", "block_n", "block_k", "num_warps", "num_stages")
    return replace(schedule, **dict(zip(fields, schedule.for_many_tokens, strict=False)))  # type: ignore[arg-type]


def _with_tile_for_many_tokens(kernel: Kernel, schedule: Schedule, target: Target) -> Schedule:
    """A tile for decoding would make a prompt several times slower than it is in PyTorch."""
    if not few_tokens(kernel) or len(set(k_blocks(kernel).values())) > 1:
        return schedule
    dot = main_dot(kernel)
    is_crowded = len(kernel.dots) > 1 or sums_by_step(dot) or schedule.unpacked or dot.operand_type.itemsize > 2
    width = 128 if is_crowded or not target.features.async_mma else 256
    for step in (128 // dot.operand_type.itemsize, shortest_step(dot)):
        larger = replace(schedule, for_many_tokens=(128, width, step, 8, 3))
        if _leaves_room(kernel, larger, target):
            return larger
    return schedule


def _leaves_room(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    """The tile for many tokens is first compiled when it is called, so it has a margin."""
    larger = _many_tokens(schedule)
    held = sum(larger.block_n + (larger.block_n + 2 * larger.block_k) * dot.is_tf32x3 for dot in kernel.dots)
    fits = target.features.fits_tensor_memory(larger.block_m, held)
    return fits and shared_bytes(kernel, larger, target) <= 0.8 * target.shared_bytes


def _repays_tma(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    """1024 x 8192 x 8192 took 0.351 ms with it and 0.380 without in TF32, and 0.202 and 0.207 in fp16."""
    dot = main_dot(kernel)
    is_plain = not (dot.taps or dot.is_tf32x3 or schedule.resident or schedule.unpacked)
    is_large = dot.size * dot.inner.extent.hint >= WORTH_DESCRIPTORS and min(schedule.block_m, schedule.block_n) >= 128
    return target.features.tma and target.features.async_mma and is_plain and is_large and dot.precision != "ieee"


def _for_matmul(kernel: Kernel, target: Target) -> Schedule:
    assert kernel.col
    rows, cols, dot = kernel.row.extent.hint, kernel.col.extent.hint, main_dot(kernel)
    is_fp32, depth = dot.operand_type == torch.float32, dot.inner.extent.hint
    # A second accumulator, statistics, tf32x3 or a short sum leave no room, or no need, for 128 x 256.
    paired = cols <= 128 and with_paired_phases(kernel) is not None
    chained = chained_sum(kernel) is not None and len(_sharing_loops(kernel.dots)) == len(kernel.dots) == 2
    chained = chained and (not is_fp32 or dot.precision == "tf32")  # a large start costs a float32 sum its last bits
    holds_two = (len(kernel.dots) > 1 and not chained) or kernel.windows or paired or sums_by_step(dot)
    is_crowded = holds_two or kernel.row_tile or (is_fp32 and dot.precision != "tf32") or depth <= 1024
    is_crowded = is_crowded or not target.features.async_mma  # with mma.sync the operands take registers too
    width = max(16, power_of_two(cols)) if kernel.across else matmul_width(cols, 128 if is_crowded else 256)
    height = min(max(16, power_of_two(rows)), 256 if width <= 32 else 128)
    if target.features.wgmma and is_fp32 and lies_crosswise(dot.right, kernel.col, dot.inner) and not kernel.across:
        # It is done as its transpose, so that the right operand can go through registers.
        height, width = matmul_width(rows, 128 if is_crowded else 256), min(max(16, power_of_two(cols)), 128)
    if paired and kernel.across and width >= 128 and any(kernel.col in store.axes for store in kernel.stores):
        height = min(height, 64)  # both tiles outlive their reductions, and at 128 x 128 a softmax spills 400 bytes
    step = min(128 // dot.operand_type.itemsize, max(shortest_step(dot), power_of_two(depth)))
    step = 16 if dot.is_tf32x3 and not target.features.async_mma else step  # at 32 the split spills 400 bytes
    while step > shortest_step(dot) and -(-depth // step) * step > 1.2 * depth:
        step //= 2
    schedule = Schedule(height, width, 4, resident=bool(kernel.across), block_k=step, num_stages=3, paired=paired)
    schedule = replace(schedule, chained=chained, unpacked=dequantises(kernel))
    while (
        programs(kernel, schedule) < 0.9 * target.cores
        and max(schedule.block_m, schedule.block_n * (not kernel.across)) > 64
    ):
        narrower = schedule.block_n >= schedule.block_m and not kernel.across
        schedule = (
            replace(schedule, block_n=schedule.block_n // 2)
            if narrower
            else replace(schedule, block_m=schedule.block_m // 2)
        )
    accumulators = schedule.block_m * schedule.block_n * (2 if holds_two else 1)
    # A gather has an address for each element: at 64 a thread, Triton 3.8 spills over 1,300 bytes.
    has_many_addresses = schedule.block_m * step >= 256 * 32 and gathers(dot)
    if has_many_addresses and schedule.block_n == 16 and reads_packed_channels(dot):  # one serves four elements
        schedule, has_many_addresses = replace(schedule, block_m=128 if holds_two else schedule.block_m), False
    schedule = replace(schedule, num_warps=8 if accumulators >= 128 * 128 or has_many_addresses else 4)
    operands = set(find(Load, *kernel.dots))
    loads_tile = any({kernel.row, kernel.col} <= load.axes for load in kernel.loads if load not in operands)
    schedule = replace(schedule, sliced=accumulators >= 128 * 256 and loads_tile and can_slice(kernel))
    # A group's sum may be short, so the next tile's loads should overlap this one's stores.
    has_loaded_end = any(isinstance(atom, Lookup) for x in dot.left.indices() for atom in x.atoms)
    if has_loaded_end and isinstance(dot.left, Within) and accumulators >= 128 * 256:
        schedule = replace(schedule, persistent_programs=target.cores)
    schedule = replace(schedule, tma=_repays_tma(kernel, schedule, target))
    deeper = replace(schedule, num_stages=4)
    has_room = shared_bytes(kernel, deeper, target) <= target.shared_bytes * 0.8  # 128 x 256 did best with 3 stages
    schedule = deeper if depth >= 1024 and has_room else schedule
    schedule = with_tall_tile(kernel, dot, schedule, bool(holds_two), target)
    schedule = through_tma(kernel, dot, schedule, target)
    schedule = replace(schedule, loops_over_phases=shares_loads_among_phases(kernel, schedule, target))
    while shared_bytes(kernel, schedule, target) > target.shared_bytes and schedule.block_k > shortest_step(dot):
        schedule = replace(schedule, block_k=schedule.block_k // 2)
    return schedule


def is_valid(kernel: Kernel, schedule: Schedule, target: Target) -> bool:
    if kernel.has_weights_on_chip:
        return suits_weights_on_chip(kernel, schedule, target)
    tiled = shaped(kernel, schedule)
    least = 16 if kernel.dots else 1
    if (
        not least <= schedule.block_m <= max(least, power_of_two(tiled.row.extent.hint))
        or not 1 <= schedule.num_warps <= 32
    ):
        return False
    if kernel.must_reside and not schedule.resident:
        return False
    if tiled.col:
        whole = max(least, power_of_two(tiled.col.extent.hint))
        if not (schedule.block_n == whole if schedule.resident else least <= schedule.block_n <= whole):
            return False
    if schedule.shifted and (not tiled.col or schedule.block_n < VECTOR):
        return False
    per_thread = schedule.block_m * max(1, schedule.block_n) * (1 + schedule.held_steps) / (32 * schedule.num_warps)
    if kernel.is_chunked_scan and (schedule.block_m < kernel.row.extent.hint or not 16 <= schedule.block_n <= 128):
        return False
    if kernel.recurrence and not 1 <= schedule.num_stages <= 8:
        return False
    if not kernel.dots:
        return per_thread <= 128 and (per_thread >= 1 or schedule.num_warps <= 4)
    if schedule.for_many_tokens and not _leaves_room(kernel, schedule, target):
        return False
    if schedule.sliced and not (can_slice(tiled) and schedule.block_n >= 32):
        return False
    shortest = shortest_step(main_dot(kernel))
    deepest = max(shortest, power_of_two(max(dot.inner.extent.hint for dot in kernel.dots)))
    if any(sums_by_step(dot) and k_step(kernel, dot, schedule.block_k) > LONGEST_FP8_SUM for dot in kernel.dots):
        return False
    fits = shared_bytes(kernel, schedule, target) <= target.shared_bytes
    fits = fits and per_thread <= (64 if schedule.num_warps > 8 else 128)  # 16 warps have 128 registers a thread
    held = sum(schedule.block_n + (schedule.block_n + 2 * schedule.block_k) * dot.is_tf32x3 for dot in kernel.dots)
    fits = fits and target.features.fits_tensor_memory(schedule.block_m, held)
    if kernel.chains:
        fits, deepest = (
            attention_fits(kernel, schedule, target),
            max(16, power_of_two(kernel.chains[0].over.extent.hint)),
        )
    return (
        fits
        and shortest <= schedule.block_k <= deepest
        and 1 <= schedule.num_stages <= 6
        and schedule.num_warps in (4, 8, 16)
    )


def other_forms(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    """Resident for looped and the reverse; flat for tiled and the reverse."""
    if kernel.chains:
        yield other_attention_tile(kernel, schedule, target)
    if with_paired_phases(kernel):
        yield replace(schedule, paired=not schedule.paired)
    if schedule.patches or scheduled_patch(kernel, replace(schedule, patches=True)):
        yield replace(schedule, patches=not schedule.patches)
    if schedule.held_steps:
        yield _for_reduction(kernel, target)
    elif kernel.across and (held := _with_held_start(kernel, schedule)):
        yield held
    if schedule.peeled:
        yield replace(schedule, peeled=False)
    if kernel.across and not kernel.must_reside:
        yield _for_reduction(kernel, target, resident=not schedule.resident)
    elif schedule.strip or schedule.shifted:
        yield _for_pointwise(kernel, target)
    elif kernel.col is None and not kernel.parts:
        yield _for_pointwise(kernel, target, flat=not schedule.flat)

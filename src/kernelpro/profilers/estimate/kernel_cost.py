"""The time of one Triton launch: how long each unit of the GPU works, and how well those times overlap.

The constants were set against schedules timed on an H200; docs/results.md has its errors.
"""

from __future__ import annotations

import math
import re
import warnings
from collections import defaultdict
from dataclasses import replace
from itertools import zip_longest

import numpy

from kernelpro.hardware import Target
from kernelpro.intercept.triton_launches import Launch, tensor_of
from kernelpro.profilers.estimate.cost import Cost, overlapped
from kernelpro.profilers.estimate.footprint import (
    SECTOR,
    Access,
    DotWork,
    Footprint,
    by_storage,
    distinct_share,
    footprint,
    sharing,
)
from kernelpro.profilers.estimate.instructions import threads_across, warp_instructions
from kernelpro.profilers.estimate.program_work import Counts, Part, busiest_load, part_of
from kernelpro.profilers.estimate.sample_points import places
from kernelpro.profilers.readers import sass, ttir
from kernelpro.profilers.roofline import distinct_bytes, least_seconds, tflops
from kernelpro.records import Binary

# Clocks are those of one multiprocessor.
START_CLOCKS = 157  # to start a program
ISSUE_PER_CLOCK = 4
L2_BYTES_PER_CLOCK = 50
# Nsight Compute's peak for atomics is a sector a clock in each L2 slice: on the H200, 94 at 1.71 GHz for 132 at 1.98.
ATOMIC_BYTES_PER_CLOCK = 19.7
SHARED_BYTES_PER_CLOCK = 128
LINE_CLOCKS = {"load": 1.9, "store": 6, "atomic": 6}  # for each 128-byte line that a warp's instruction touches
SPILL_CLOCKS = 8  # for a warp to store or load one spilled register
TRANSPOSE_CLOCKS = 0.16  # for each element that enters shared memory across its banks, times those a thread holds
RESTAGE_CLOCKS = 0.02  # for each element of a dot's operand that threads write to shared memory
MEMORY_TRIP_CLOCKS = 1300  # while DRAM is busy
IDLE_TRIP_CLOCKS = 630  # while it is not: a step of TritonBench's diag_ssm on an A100
CACHED_TRIP_CLOCKS = 600
EXCHANGE_CLOCKS = 90  # for a reduction across warps
DOT_WAIT_CLOCKS = 145  # to fill and drain the tensor cores
TENSOR_SHARE = 0.9  # of the datasheet's rate
SPLIT_COST = 1.9  # of each of tf32x3's three matmuls, which wait for one another
L2_KEEPS = 0.8  # of its size
SAMPLED_SHARE = 0.7  # of a tensor that is touched whole, if the sample has too many of the tiles at its edge
SPILL_TRIPS = 2.3  # through DRAM, for each spilled byte
TRIGONOMETRY_BYTES = 32
SAME_SECTOR_NS = 1.8  # between two atomics


def kernel_cost(launch: Launch, target: Target, disassemble: bool = True) -> Cost:
    try:
        work = footprint(launch)
    except (LookupError, ValueError, TypeError) as error:  # a later Triton may print IR that this does not know
        warnings.warn(f"the IR of {launch.name} was not understood ({error!r}); its cost is a guess", stacklevel=2)
        moved = sum(distinct_bytes(tensor) for tensor in map(tensor_of, launch.values) if tensor is not None)
        return Cost(2 * moved / target.copy_tbps / 1e9, moved, guessed_lines=(0,))
    read = sass.read_cubin if disassemble else sass.read_usage
    code = _without_trigonometry(read(launch.cubin), launch) if launch.cubin else sass.Code(launch.name)
    threads, rounds = launch.warps * 32, math.ceil(launch.programs / target.cores)
    resident = max(1, min(rounds, *target.core.residents(threads, code.registers or 32, launch.shared_bytes).values()))
    once, again = _dram_bytes(work, launch, resident * target.cores, target)
    spilled = (code.local_bytes or 0) * threads * launch.programs * SPILL_TRIPS
    fetched = sum(access.sector_bytes for access in work.accesses)
    instructions = warp_instructions(work, threads, target.core.fp32_flops / min(128, target.core.fp64_flops) * 2)

    # One program keeps each unit busy for so long, and waits besides. The others that are resident work meanwhile.
    issue = instructions / ISSUE_PER_CLOCK
    dots = sum(_dot_clocks(dot, code, threads, target) for dot in work.dots)
    busy = overlapped(issue, dots, _l1_clocks(work, code, launch.warps), sum(map(_l2_clocks, work.accesses)), order=3)
    stalls = _serialised_waits(work, code, launch.warps) * DOT_WAIT_CLOCKS
    stalls += issue * (4 / min(4, launch.warps) - 1)  # a warp keeps to one of the four schedulers
    shares = _shares(work, target) if work.by_program else None
    busiest = rounds if shares is None else busiest_load(shares, launch.programs, target.cores, resident)

    def longest_clocks(trip_clocks: float) -> float:
        waiting = stalls + _waiting_clocks(work, launch, trip_clocks, from_dram=once * 2 > fetched * launch.programs)
        clocks = max(START_CLOCKS, (busy + overlapped(busy * (resident - 1), waiting, order=1.5)) / resident)
        return max(clocks * busiest, 0 if shares is None else (busy + waiting) * float(shares.max()))

    clock_ms, queue = 1e-6 / target.clock_ghz, _atomics_per_sector(work, launch)
    dram_ms = (once + again + spilled) / target.copy_tbps / 1e9
    dram_load = min(1, dram_ms / (longest_clocks(IDLE_TRIP_CLOCKS) * clock_ms))
    longest = longest_clocks(IDLE_TRIP_CLOCKS + (MEMORY_TRIP_CLOCKS - IDLE_TRIP_CLOCKS) * dram_load)
    written = {id(a.tensor) for a in work.accesses if a.kind != "load" and a.tensor is not None}
    main = max(work.dots, key=lambda dot: dot.flops, default=None)
    # The card's power limit holds a long run of matmuls to the rate that cuBLAS reaches, whatever the schedule.
    least_ms = sum(least_seconds(dot.flops, _operands(dot), target) for dot in work.dots) * launch.programs * 1e3
    return Cost(
        max(least_ms, overlapped(dram_ms, longest * clock_ms, queue * SAME_SECTOR_NS / 1e6, order=5)),
        bytes_moved=once + again,
        busy_ms=(busy if dots else issue) * launch.programs / target.cores * clock_ms,
        flops=sum(dot.flops for dot in work.dots) * launch.programs,
        operands=_operands(main) if main else "",
        guessed_lines=work.guessed_lines,
        instructions=instructions * launch.programs,
        stored=tuple(at for at, value in enumerate(launch.values) if id(tensor_of(value)) in written),
        binary=Binary(
            programs=launch.programs,
            threads=threads,
            registers=code.registers or 0,
            spill_bytes=code.local_bytes or 0,
            shared_bytes=launch.shared_bytes,
            opcodes=code.opcodes,
            sector_use=_sector_use(work),
            reread_bytes=int(again),
            atomics_per_address=queue,
            lines=_lines(work, code),
        ),
    )


def _without_trigonometry(code: sass.Code, launch: Launch) -> sass.Code:
    """sin and cos keep a table on the stack for arguments past 105,615. That is no spill, and that path rarely runs."""
    if code.local_bytes != TRIGONOMETRY_BYTES or not re.search(r"(math\.|__nv_)(sin|cos|tan)f?\b", launch.ttir):
        return code
    unused = "LDL|STL" if "f64" in launch.ttir else "LDL|STL|DMUL|.*F64"
    opcodes = {name: count for name, count in code.opcodes.items() if not re.match(unused, name)}
    return replace(code, opcodes=opcodes, local_bytes=0, spills_in_main_loop=0)


def _operands(dot: DotWork) -> str:
    return "fp32" if dot.passes > 1 else dot.operands


def _shares(work: Footprint, target: Target) -> Counts:
    """The work of each program that was sampled, over that of the mean one. Only the ratio matters, so it is rough."""
    clocks = {op: count * op.results[0].type.elements / 128 for op, count in work.executions.items() if op.results}
    clocks |= {access.place.op: _l2_clocks(access) for access in work.accesses}
    for dot in work.dots:
        clocks[dot.place.op] = least_seconds(dot.flops, _operands(dot), target) * target.cores * target.clock_ghz * 1e9
    by_part: dict[Part, float] = defaultdict(float)
    for place in places(work.function.body):
        by_part[part_of(place)] += clocks.get(place.op, 0) / (work.executions[place.op] or 1)
    totals = START_CLOCKS + numpy.sum([work.by_program[part] * each for part, each in by_part.items()], axis=0)
    return totals / totals.mean()


def _dram_bytes(work: Footprint, launch: Launch, together: int, target: Target) -> tuple[float, float]:
    """What must cross the memory bus, and what crosses it again because L2 has dropped it."""
    once = again = 0.0
    cache, together = target.l2_bytes * L2_KEEPS, min(together, launch.programs)
    others, stored = [], set()
    for access in work.accesses:
        if access.kind == "load" and access.first_address in stored and not access.depends_on_memory:  # read back
            held = access.sector_bytes * together
            again += access.sector_bytes * launch.programs * min(1, max(0, held / cache - 0.25))
        else:
            others.append(access)
            stored.update([access.first_address] if access.kind == "store" else [])
    for group in (*by_storage(others, "load", "atomic"), *by_storage(others, "store", "atomic")):
        passes = defaultdict(list)  # accesses that start at one address are taken to cover the same data
        for access in group:
            passes[access.first_address].append(access)
        widest = [access for same in passes.values() for access in _widest_pass(same)]
        fetched = sum(access.sector_bytes for access in widest) * launch.programs
        # Where lengths or indices are loaded, the tensor's size says little about how much of it the programs share.
        shares = [distinct_share(x, launch, work.function) if x.depends_on_memory else 1 for x in widest]
        distinct = sum(access.sector_bytes * share for access, share in zip(widest, shares, strict=True))
        size = min(distinct * launch.programs, extent := _extent(group))
        if size > SAMPLED_SHARE * extent and any(x.is_ragged and not x.depends_on_memory for x in widest):
            size = extent
        once += size
        if size > cache and fetched:
            repeats = [_repeated_passes(same, work) for same in passes.values()]
            repeated, between_passes = (size / fetched * sum(amounts) for amounts in zip(*repeats, strict=True))
            again += repeated * launch.programs * min(1, max(0, between_passes * together / cache - 0.25))
        if size > cache and fetched > 1.5 * size:
            near, overall = sharing(
                max(widest, key=lambda access: access.sector_bytes), launch, work.function, together
            )
            again += size * max(0, min(overall / near, fetched / size) - 1)
    return once, again


def _repeated_passes(same: list[Access], work: Footprint) -> tuple[float, float]:
    """The bytes that a program's later loops fetch again, and those that it fetches before it comes back to one.

    A persistent program makes all of its passes over one row before it takes the next.
    """
    fetched = sum(access.sector_bytes for access in _widest_pass(same))
    for level in zip_longest(*(access.place.loops for access in same)):
        if len(loops := set(filter(None, level))) > 1:
            return fetched * (len(loops) - 1), fetched / max(1, *(work.executions[loop] for loop in loops))
    return 0, 0


def _widest_pass(same: list[Access]) -> list[Access]:
    """Of accesses that start at one address. Those in different branches of one loop share a pass between them."""
    passes: dict[tuple[ttir.TtirOp, ...], dict[tuple[int, ...], Access]] = defaultdict(dict)
    for access in sorted(same, key=lambda access: access.sector_bytes):
        passes[access.place.loops][tuple(id(region) for _, region in access.place.inside)] = access
    options = [list(branches.values()) for branches in passes.values()]
    return max(options, key=lambda accesses: sum(access.sector_bytes for access in accesses))


def _extent(group: list[Access]) -> float:
    """The most that these accesses to one storage can touch, in whole sectors."""
    views = {(t.storage_offset(), t.shape, t.stride()): t for access in group if (t := access.tensor) is not None}
    if not views:
        return math.inf
    total = 0
    for view in views.values():
        gap = min((stride for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1), default=1)
        total += distinct_bytes(view) * max(1, min(gap, SECTOR // view.element_size()))
    # A few samples rarely cover less than a third of the range, so more than that is a part that goes unused.
    return min(total, view.untyped_storage().nbytes(), 3 * sum(access.span for access in group))


def _dot_clocks(dot: DotWork, code: sass.Code, threads: int, target: Target) -> float:
    per_clock = tflops(target, dot.operands, datasheet=True) * 1e3 / target.cores / target.clock_ghz
    if dot.operands in ("fp32", "fp64"):  # by FMA, with operands from shared memory: large tiles reuse them more
        # Shared memory is as fast on a chip with half of Hopper's FMA units, so it holds those back half as much.
        return dot.flops / per_clock * (1.6 + 90 * target.core.fp32_flops / 256 * threads / (dot.m * dot.n))
    older = target.features.async_mma and sass.count(code.opcodes, "HMMA", "IMMA", "QMMA")  # 60% on Hopper
    share = TENSOR_SHARE * (0.6 if older else 1) * min(1, dot.m / 16)
    return dot.flops * (dot.passes * SPLIT_COST if dot.passes > 1 else 1) / per_clock / share


def _l2_clocks(access: Access) -> float:
    return access.sector_bytes / (ATOMIC_BYTES_PER_CLOCK if access.kind == "atomic" else L2_BYTES_PER_CLOCK)


def _l1_clocks(work: Footprint, code: sass.Code, warps: int) -> float:
    # A mask of unknown alignment breaks vectors up.
    loaded, written = (max(widths(code.opcodes), default=16) for widths in (sass.load_widths, sass.store_widths))
    clocks = 0.0
    for access in work.accesses:
        if request := access.request:
            widest = written if access.kind == "store" else loaded
            vector = min(request.vector, max(1, widest // access.tile.element_bytes))
            clocks += (
                access.executions
                * max(1, access.tile.elements / vector / 32)
                * request.lines
                * LINE_CLOCKS[access.kind]
            )
            if _enters_transposed(access, work.dots, code):
                clocks += access.executions * access.tile.elements * request.vector * TRANSPOSE_CLOCKS
    stored = (access for access in work.accesses if access.kind != "load" and not access.request)
    clocks += sum(access.bytes for access in stored) / SHARED_BYTES_PER_CLOCK  # TMA stores from shared memory
    direct = {load for dot in work.dots for load in dot.loads}  # threads read the others back from shared memory
    shared = (x for x in work.accesses if x.kind == "load" and (not x.request or x.request.prefetched))
    copied = (x for x in shared if x.place.op not in direct)
    clocks += sum(x.executions * x.tile.elements * x.tile.element_bytes for x in copied) / SHARED_BYTES_PER_CLOCK
    clocks += sum(dot.restaged * dot.executions for dot in work.dots) * RESTAGE_CLOCKS
    repeats = max((dot.executions for dot in work.dots), default=max(work.executions.values(), default=1))
    tiles = min((access.executions for access in work.accesses if access.kind != "load"), default=1)
    in_loop, all_spills = code.spills_in_main_loop, sass.count(code.opcodes, "LDL", "STL")
    spills = in_loop * max(1, repeats) + (all_spills - in_loop) * max(1, min(tiles, repeats) if work.dots else 1)
    return clocks + spills * warps * SPILL_CLOCKS


def _enters_transposed(access: Access, dots: tuple[DotWork, ...], code: sass.Code) -> bool:
    """wgmma reads 16-bit operands either way round, but all others only along K."""
    if not access.request or access.kind != "load" or not sass.count(code.opcodes, *sass.WARPGROUP_OPCODES):
        return False
    return any(
        access.place.op in dot.loads
        and dot.operands not in ("fp16", "bf16")
        and dot.loads[access.place.op] != access.request.axis
        for dot in dots
    )


def _waiting_clocks(work: Footprint, launch: Launch, trip_clocks: float, from_dram: bool) -> float:
    """Loads in one loop body wait together, once an iteration, unless they were prefetched or hit L1.

    A pipeline is filled anew each time that its loop is entered, as for each tile of a persistent kernel.
    """
    trips: dict[tuple[ttir.TtirOp, ...], float] = defaultdict(float)
    threads = launch.warps * 32
    for access in work.accesses:
        if access.kind == "load":
            is_prefetched = access.request.prefetched if access.request else launch.stages > 1
            waits = 0 if is_prefetched else access.request.misses if access.request else 1
            fills = _entries(access, work) if is_prefetched else 1.0
            trips[access.place.loops] = max(
                trips[access.place.loops], access.executions * waits, min(fills, access.executions)
            )
    exchanges = sum(
        count for op, count in work.executions.items() if op.name == "tt.reduce" and threads_across(op, threads) > 32
    )
    first, later = min(1, sum(trips.values())), max(0, sum(trips.values()) - 1)
    waiting = first * trip_clocks + later * (trip_clocks if from_dram else CACHED_TRIP_CLOCKS)
    # Unless it is relaxed, each of a thread's atomic instructions follows a fence, which waits for the one before.
    waiting += CACHED_TRIP_CLOCKS * sum(
        access.executions * max(1, access.tile.elements / access.request.vector / threads)
        for access in work.accesses
        if access.kind == "atomic" and access.request and "relaxed" not in access.place.op.text
    )
    return waiting + exchanges * EXCHANGE_CLOCKS + sum(dot.executions for dot in work.dots) * DOT_WAIT_CLOCKS


def _entries(access: Access, work: Footprint) -> float:
    """Into the innermost loop around it. With `flatten`, Triton makes one loop of a nest."""
    loops = access.place.loops
    is_nested = len(loops) > 1 and not any("tt.flatten" in loop.text for loop in loops)
    return max(1, work.executions[loops[-1]]) if is_nested else 1


def _serialised_waits(work: Footprint, code: sass.Code, warps: int) -> float:
    """Beyond the one that each dot has anyway. While one warp group waits, another can use the tensor cores."""
    extra = max(0, code.serialised_wgmma - sum(dot.passes for dot in work.dots))
    return extra * max((dot.executions for dot in work.dots), default=0) / max(1, warps // 4)


def _atomics_per_sector(work: Footprint, launch: Launch) -> float:
    queues = [0.0]
    for group in by_storage(work.accesses, "atomic"):
        # One request serves a sector's different addresses together, but threads that hit the same one take turns.
        turns = sum(a.sector_bytes / SECTOR * max(1, a.active_bytes / max(a.bytes, 1e-9)) for a in group)
        queues.append(turns * launch.programs / max(1, _extent(group) / SECTOR))
    return max(queues)


def _wasted(access: Access) -> float:
    return access.bytes * (1 / access.request.sector_use - 1) if access.request else 0


def _sector_use(work: Footprint) -> float:
    asked = sum(access.bytes for access in work.accesses)
    return asked / (asked + sum(map(_wasted, work.accesses))) if asked else 1


def _lines(work: Footprint, code: sass.Code) -> dict[str, int]:
    by_size = sorted(work.accesses, key=lambda access: -access.bytes)
    ops = {
        "load": [access.place.op for access in by_size if access.kind == "load" and access.tile.elements > 1],
        "transposed": [access.place.op for access in by_size if _enters_transposed(access, work.dots, code)],
        "atomic": [access.place.op for access in by_size if access.kind == "atomic"],
        "scattered": [access.place.op for access in sorted(filter(_wasted, by_size), key=_wasted, reverse=True)],
        "dot": [dot.place.op for dot in work.dots],
        "fp64": [op for op in work.executions if any(v.type.is_float and v.type.element == "f64" for v in op.results)],
    }
    lines = {topic: next((op.line for op in found if op.line), None) for topic, found in ops.items()}
    return {topic: line for topic, line in lines.items() if line}

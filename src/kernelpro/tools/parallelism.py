"""Tools for how a kernel fills the chip, and for what its warps wait on."""

from __future__ import annotations

import math

from kernelpro.profilers.readers.counters import STALLS
from kernelpro.profilers.readers.evidence import Evidence
from kernelpro.profilers.roofline import BUSY
from kernelpro.tools.rule import Symptom, headroom, near_roof, tool

START_NS = 80  # for a multiprocessor to start a program, on an H200
EMPTY_KERNEL_MS = 0.0025  # assumed
_STALL_METRICS = tuple(f"stall_{reason}" for reason in STALLS)
_STALL_ADVICE = {
    "long_scoreboard": ("global or local memory", "Put more loads in flight: wider loads, larger tiles, more stages."),
    "short_scoreboard": (
        "shared memory or special functions",
        "Keep reused values in registers; call fewer special functions.",
    ),
    "mio_throttle": (
        "the shared-memory queue",
        "Make fewer and wider shared-memory accesses: give each thread a tile in registers.",
    ),
    "lg_throttle": ("the load and store queue", "Make fewer, wider and coalesced global accesses."),
    "math_pipe_throttle": ("one arithmetic unit", "Use cheaper arithmetic, or move it to the tensor cores."),
    "wait": ("their own previous result", "Unroll, and keep several independent accumulators."),
    "no_instruction": ("the instruction cache", "Unroll less, or give each program more work to loop over."),
    "drain": ("their last stores", "Coalesce the stores and spread atomics over more addresses."),
    "membar": ("memory fences", "Use fewer fences, or ones of a narrower scope."),
}


@tool(
    "low-occupancy",
    needs=("occupancy|achieved_occupancy",),
    uses=(
        "fit_by_registers",
        "fit_by_shared",
        "fit_by_slots",
        "waves",
        "tensor",
        "registers",
        "shared_bytes",
    ),
    fix="Use more warps in each program.",
)
def low_occupancy(kernel: Evidence) -> Symptom | None:
    """Too few warps fit, or run, on a multiprocessor to hide latency."""
    occupancy = kernel.get("occupancy", 1)
    is_pipelined = kernel.get("tensor") >= 0.3 or (kernel.get("tensor_instructions") and kernel.bound != "latency")
    if (near_roof(kernel) and kernel.basis == "counters") or is_pipelined:  # a matmul hides latency with its stages
        return None
    if occupancy >= 0.5:
        return _unused_room(kernel)
    limits = {
        "fit_by_slots": (f"programs of {kernel.get('threads'):.0f} threads", ""),
        "fit_by_registers": (
            f"{kernel.get('registers'):.0f} registers a thread",
            "Use a smaller tile, or more warps for the same tile.",
        ),
        "fit_by_shared": (
            f"{kernel.get('shared_bytes') / 1024:.0f} KiB of shared memory a program",
            "Use fewer stages or a smaller tile.",
        ),
    }
    cause, fix = limits[min(limits, key=lambda limit: kernel.get(limit, math.inf))]
    message = f"Occupancy is at most {occupancy:.0%} (limit 50%)" + (
        f", held down by {cause}." if "fit_by_slots" in kernel else "."
    )
    matters = kernel.bound == "latency" and kernel.get("waves", 1) >= 1  # a smaller grid has no use for more room
    if not matters and (occupancy > 0.25 or (kernel.basis == "timed" and kernel.bound is None)):
        return None
    saving = min(headroom(kernel), 1 - occupancy / 0.5) if matters else 0
    return Symptom(message, saving / 3 if kernel.get("local_bytes") else saving, fix=fix)  # spills are mended first


def _unused_room(kernel: Evidence) -> Symptom | None:
    achieved = kernel.get("achieved_occupancy", 1)
    if achieved >= min(0.5, 0.6 * kernel.get("occupancy", 1)) or kernel.bound not in ("latency", None):
        return None
    possible = f", where {kernel['occupancy']:.0%} would fit" if "occupancy" in kernel else ""
    fix = "Launch enough programs to put several on each multiprocessor, and give them equal work."
    saving = min(headroom(kernel), 1 - achieved / 0.5) / 3  # a symptom: a small grid or a tail wave comes first
    return Symptom(f"Achieved occupancy is {achieved:.0%} (limit 50%){possible}.", saving, fix=fix)


@tool(
    "small-grid",
    needs=("programs", "cores|waves"),
    uses=("occupancy", "achieved_occupancy", "waves"),
    fix="Split the work into more programs: smaller tiles, or a split reduction or split K.",
)
def small_grid(kernel: Evidence) -> Symptom | None:
    """There are too few programs to occupy the chip."""
    programs, cores, waves = kernel["programs"], kernel.get("cores"), kernel.get("waves", 1)
    if near_roof(kernel):
        return None
    # ncu's times leave the launch out, so a short kernel that it shows above this has time to save.
    is_slow = kernel.basis == "counters" and kernel.get("time_ms") / kernel.get("launches", 1) >= 2 * EMPTY_KERNEL_MS
    if programs < 0.75 * cores:
        message = f"A grid of {programs:.0f} leaves {cores - programs:.0f} of the {cores:.0f} multiprocessors idle."
        return Symptom(message, 1 - programs / cores, any_size=is_slow)
    if kernel.bound == "latency" and waves < 0.5 and waves * kernel.get("occupancy", 1) < 0.25:
        message = f"{programs:.0f} programs fill {waves:.2f} of one wave (limit 0.5)."
        return Symptom(message, min(headroom(kernel), 1 - 2 * waves), any_size=is_slow)
    return None


@tool(
    "tail-wave",
    needs=("waves", "programs", "dram|compute"),
    uses=("cores", "cores_active"),
    fix="Choose a tile that makes the grid a multiple of what the chip holds at once, use many smaller programs, or "
    "loop over tiles in a persistent kernel.",
)
def tail_wave(kernel: Evidence) -> Symptom | None:
    """The last wave of programs leaves most of the chip idle."""
    waves, rounds = kernel["waves"], kernel["programs"] / kernel.get("cores", math.inf)
    by_core = 1 - rounds / math.ceil(rounds) if rounds > 1 else 0
    by_wave = 1 - waves / math.ceil(waves) if waves > 1 else 0
    if "cores_active" in kernel:  # programs of a thin last wave run faster, so the clock counts say how much is lost
        lost = min(max(by_core, by_wave), 1 - kernel["cores_active"] if kernel.bound != "latency" else 1)
    else:
        lost = max(by_core, by_wave / 2)
    if lost < 0.15 or near_roof(kernel):
        return None
    shared = f"make {waves:.2f} waves" if waves > 1 else f"give each multiprocessor {rounds:.2f} on average"
    message = f"{kernel['programs']:.0f} programs {shared}, so some idle at the end for {lost:.0%} of the time"
    return Symptom(f"{message} (limit 15%).", lost)


@tool(
    "tiny-programs",
    needs=("programs", "cores", "time_ms", "dram"),
    bounds=("memory", "latency", "mixed"),
    fix="Give each program 1,024 elements or more: a larger tile, or several rows.",
)
def tiny_programs(kernel: Evidence) -> Symptom | None:
    """Programs do so little that starting them is the limit."""
    share = (
        kernel["programs"] * kernel.get("launches", 1) / kernel["cores"] * START_NS / 1e6 / max(kernel["time_ms"], 1e-9)
    )
    if share < 0.7 or near_roof(kernel):
        return None
    message = f"Starting {kernel['programs']:,.0f} programs takes {min(share, 1):.0%} of the time (limit 70%)."
    return Symptom(message, 0.75 * headroom(kernel))


@tool(
    "divergence",
    needs=("active_threads",),
    uses=("issue", "compute"),
    bounds=("compute", "latency", "mixed"),
    fix="Give the threads of a warp the same path and the same trip count: sort or regroup the work, or replace short "
    "branches with selects.",
)
def divergence(kernel: Evidence) -> Symptom | None:
    """The threads of a warp take different paths, one after another."""
    active = kernel["active_threads"]
    if active >= 24:
        return None
    saving = min(headroom(kernel), (1 - active / 32) * max(0.5, kernel.get("issue", kernel.get("compute"))))
    return Symptom(f"{active:.1f} of a warp's 32 threads are active in the average instruction (limit 24).", saving)


@tool(
    "barrier-stalls",
    needs=("stall_barrier|working_threads",),
    uses=(*_STALL_METRICS, "active_threads", "shared_bytes", "issue", "tensor"),
    line="barrier",
    fix="Synchronise less: reduce inside each warp first, give each thread more elements, or use fewer warps.",
)
def barrier_stalls(kernel: Evidence) -> Symptom | None:
    """Warps wait for one another at barriers."""
    if near_roof(kernel) or kernel.get("tensor") > 0.3:  # in a pipelined matmul, idle warps park at barriers
        return None
    stalls = {metric: kernel[metric] for metric in _STALL_METRICS if metric in kernel}
    if share := stalls.get("stall_barrier"):
        message = f"Warps spend {share:.0%} of their time at barriers (limit 30%, or 20% as the leading stall)."
        return Symptom(message, share) if share >= (0.2 if share == max(stalls.values()) else 0.3) else None
    masked = 1 - kernel.get("working_threads") / max(1, kernel.get("active_threads"))
    if not stalls and masked >= 0.3 and kernel.get("shared_bytes") and kernel.get("issue", 1) < 0.5:
        message = (
            f"{masked:.0%} of the threads are switched off in a kernel that shares memory (limit 30%). That is the "
        )
        return Symptom(message + "mark of a tree of barriers; the stall counters are not in the file.", masked * 0.6)
    return None


@tool(
    "warp-stalls",
    needs=("|".join(_STALL_METRICS),),
    uses=("dram", "compute"),
    bounds=("memory", "latency", "mixed"),
    fix="Give the scheduler more independent work: more warps, or more elements for each thread.",
)
def warp_stalls(kernel: Evidence) -> Symptom | None:
    """One cause of waiting dominates while neither DRAM nor arithmetic is busy."""
    reason = max(STALLS, key=lambda reason: kernel.get(f"stall_{reason}"))
    share = kernel.get(f"stall_{reason}")
    busy = kernel.get("dram") >= BUSY or kernel.get("compute") >= 0.8 or kernel.get("tensor") > 0.3
    if share < 0.4 or busy or reason == "barrier":
        return None
    cause, fix = _STALL_ADVICE.get(reason, (reason.replace("_", " "), ""))
    message = f"Warps spend {share:.0%} of their time waiting on {cause} ({reason}; limit 40%)."
    return Symptom(
        message, 0.3 * share * headroom(kernel), fix=fix
    )  # a symptom: the tools that name a cause come first


TOOLS = (low_occupancy, small_grid, tail_wave, tiny_programs, divergence, barrier_stalls, warp_stalls)

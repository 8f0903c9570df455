"""Tools for how a kernel uses memory."""

from __future__ import annotations

from kernelpro.profilers.readers.evidence import Evidence
from kernelpro.profilers.roofline import BUSY
from kernelpro.tools.rule import Symptom, headroom, tool

ATOMIC_NS = 1.8  # between two atomics on one address, on an H200


@tool(
    "uncoalesced-access",
    needs=("sector_use",),
    uses=("memory", "dram"),
    bounds=("memory", "latency", "mixed"),
    line="scattered",
    fix="Make neighbouring threads touch neighbouring addresses: run the tile's last axis along the contiguous "
    "dimension, or load a 2D tile along it and transpose on the chip.",
)
def uncoalesced_access(kernel: Evidence) -> Symptom | None:
    """Warps fetch 32-byte sectors and use only a part of each."""
    use = kernel["sector_use"]
    if use >= 1 / 1.2:
        return None
    message = f"Only {32 * use:.0f} of the 32 bytes in each sector are used: {1 / use:.1f} times the ideal (limit 1.2)."
    hidden = kernel.get("dram") >= 0.7 and use > 0.6  # as when rows start off a sector's edge, and L2 serves the rest
    return Symptom(message, 0 if hidden else (1 - use) * max(0.7, kernel.get("memory")), any_size=use <= 0.25)


@tool(
    "narrow-loads",
    needs=("load_bytes|stall_long_scoreboard",),
    uses=("dram", "memory", "achieved_occupancy", "sector_use", "waves"),
    bounds=("memory", "latency", "mixed"),
    line="load",
    fix="Give each thread 16 contiguous bytes: a larger tile or fewer warps, sizes and strides that Triton knows to be "
    "multiples of 16, or float4 and half2 in CUDA.",
)
def narrow_loads(kernel: Evidence) -> Symptom | None:
    """Each thread loads so few bytes at a time that too little is in flight to fill the bus."""
    waiting = kernel.get("stall_long_scoreboard", 0 if kernel.basis == "counters" else 0.7)
    if "load_bytes" not in kernel:
        full = kernel.get("achieved_occupancy") >= 0.5 and kernel.get("waves", 1) >= 1
        if (
            full
            and waiting >= 0.6
            and kernel.get("sector_use") > 0.8
            and 0.1 < kernel.get("dram") <= kernel.get("memory") < 0.5
        ):
            message = f"DRAM reaches {kernel['dram']:.0%} (limit 60%) although the chip is full of warps that wait on "
            return Symptom(
                message + "coalesced loads, so each asks for too little at a time.", headroom(kernel) * waiting
            )
        return None
    width = kernel["load_bytes"]
    scattered = kernel.get("sector_use", 1) < 0.5  # such loads cannot be widened before they are coalesced
    if width >= 6 or scattered or (kernel.basis == "code" and width > 3):
        return None
    message = f"Global loads fetch {width:.0f} of a possible 16 bytes for each thread"
    message += f", and DRAM reaches {kernel['dram']:.0%} of its peak." if "dram" in kernel else "."
    if kernel.basis == "counters" and (waiting < 0.4 or kernel.get("dram") >= BUSY):
        return None
    return Symptom(
        message, headroom(kernel) * waiting * (1 if width < 3 else 0.6), width < 3 and kernel.basis != "counters"
    )


@tool(
    "bank-conflicts",
    needs=("conflict_share|transposed_operand",),
    uses=("l1",),
    line="transposed",
    fix="Pad each row of the shared array by one element, or swizzle it, to spread a warp over the banks.",
)
def bank_conflicts(kernel: Evidence) -> Symptom | None:
    """Threads of a warp queue for the same bank of shared memory."""
    if kernel.get("transposed_operand"):
        message = "A TF32 or 8-bit operand is not contiguous along K, so it enters shared memory across the banks."
        return Symptom(
            message,
            0.4 * headroom(kernel),
            fix="Repack it along K, cast it to 16 bits, or leave the matmul to cuBLAS.",
        )
    share = kernel.get("conflict_share")
    if share < 0.25:
        return None
    message = f"{share:.0%} of the shared-memory passes are repeats caused by bank conflicts (limit 25%)."
    return Symptom(message, min(headroom(kernel), share * kernel.get("l1", 0.5)))


@tool(
    "register-spills",
    needs=("local_instructions|local_bytes",),
    uses=("local_sectors", "global_sectors", "registers", "instructions"),
    line="spill",
    fix="Hold fewer values in each thread: a smaller tile, more warps, or a loop over a long row. In CUDA, also relax "
    "__launch_bounds__ and index arrays only by constants.",
)
def register_spills(kernel: Evidence) -> Symptom | None:
    """Values live in local memory, which is DRAM, and not in registers."""
    size, accesses = kernel.get("local_bytes"), kernel.get("local_instructions")
    if not size and not accesses:
        return None
    amount = f"{size:,.0f} bytes a thread are in" if size else f"{accesses:,.0f} loads and stores go to"
    registers = f", with {kernel['registers']:.0f} registers a thread" if "registers" in kernel else ""
    if local := kernel.get("local_sectors"):
        saving = local / (local + kernel.get("global_sectors"))
    elif "instructions" in kernel:
        saving = 4 * accesses / kernel["instructions"]
    else:  # on an H200, a softmax with 48 spilled bytes lost little, with 700 half its time, and with 3,000 four fifths
        saving = (size or 2 * accesses) / ((size or 2 * accesses) + 700)
    return Symptom(f"{amount} local memory (limit 0){registers}.", min(0.9, saving), any_size=True)


@tool(
    "atomic-contention",
    needs=("atomic_busy|atomic_queue|warp_latency",),
    uses=("atomic_sectors", "shared_atomic_share", "l1", "memory", "compute", "dram", "time_ms"),
    bounds=("memory", "latency", "mixed"),
    line="atomic",
    fix="Reduce inside the warp and the program first, and issue one atomic for each; or write partial results and add "
    "them in a second kernel.",
)
def atomic_contention(kernel: Evidence) -> Symptom | None:
    """Atomics queue for the same addresses."""
    if queue := kernel.get("atomic_queue"):
        share = min(0.95, queue * ATOMIC_NS / 1e6 * kernel.get("launches", 1) / kernel["time_ms"])
        message = f"{queue:,.0f} atomics fall on each address, and queueing takes {share:.0%} of the time (limit 20%)."
        return Symptom(message, share) if share >= 0.2 else None
    if kernel.get("atomic_busy") >= 0.15 and kernel.get("atomic_sectors", 1):
        message = f"The busiest L2 slice spends {kernel['atomic_busy']:.0%} of its time on atomics (limit 15%)."
        return Symptom(message, headroom(kernel) * min(0.95, 3 * kernel["atomic_busy"]))
    if (share := kernel.get("shared_atomic_share") * kernel.get("l1")) >= 0.3:
        return Symptom(
            f"Atomics keep shared memory busy for {share:.0%} of the time (limit 30%).", share * headroom(kernel)
        )
    idle = max(kernel.get("memory", 1), kernel.get("compute", 1)) < 0.1
    if "atomic_busy" not in kernel and idle and kernel.get("warp_latency") > 1000:
        message = (
            f"Warps wait {kernel['warp_latency']:,.0f} cycles for each instruction (limit 1,000) while every unit "
        )
        return Symptom(message + "idles: the mark of atomics on one address, whose counters are missing.", 0.9)
    return None


@tool(
    "redundant-traffic",
    needs=("reread_bytes", "dram_bytes"),
    bounds=("memory", "latency", "mixed"),
    line="load",
    fix="Keep the row in registers between its passes, or run the programs that share data side by side.",
)
def redundant_traffic(kernel: Evidence) -> Symptom | None:
    """Data is read again after L2 has dropped it."""
    share = kernel["reread_bytes"] * kernel.get("launches", 1) / kernel["dram_bytes"]
    message = f"An estimated {share:.0%} of the DRAM traffic is data that was read before (limit 10%)."
    return Symptom(message, share) if share >= 0.1 else None


@tool(
    "at-memory-roof",
    needs=("dram",),
    uses=("sector_use", "local_instructions"),
    bounds=("memory", "mixed"),
    fix="Stop tuning this kernel and move fewer bytes: fuse it with its neighbours, or use a narrower type.",
)
def at_memory_roof(kernel: Evidence) -> Symptom | None:
    """DRAM runs about as fast as it can."""
    if kernel["dram"] < 0.8 or kernel.get("sector_use", 1) < 0.6 or kernel.get("local_instructions"):
        return None
    return Symptom(f"DRAM runs at {kernel['dram']:.0%} of its peak (the roof starts at 80%).")


TOOLS = (
    uncoalesced_access,
    narrow_loads,
    bank_conflicts,
    register_spills,
    atomic_contention,
    redundant_traffic,
    at_memory_roof,
)

"""Tools for which arithmetic units a kernel uses."""

from __future__ import annotations

from kernelpro.hardware.multiprocessors import multiprocessor
from kernelpro.profilers.readers.evidence import Evidence
from kernelpro.tools.rule import Symptom, headroom, near_roof, tool

LEAST_WGMMA_INTENSITY = 100  # FLOPs a byte; 16 rows give 16 with 16-bit weights, and 64 with 4-bit ones
_INSTRUCTION_ADVICE = {
    "integer": ("integer and bit operations", "Take addresses and masks out of the loop, and unpack whole words."),
    "conversion": ("conversions", "Convert pairs of values at once, or build the floats from their bits."),
    "float": ("float arithmetic", "Take common factors out of the loop, or apply them after the sum."),
    "special": ("exp, log, reciprocals and roots", "Call fewer of them: multiply by one reciprocal, and use exp2."),
    "exchange": ("shuffles and shared memory", "Accumulate a whole tile in the loop, and reduce it once at the end."),
}


@tool(
    "fp64-use",
    needs=("fp64|fp64_instructions",),
    uses=("compute",),
    line="fp64",
    fix="Unless double precision is meant, keep to fp32: write 0.5f and tanhf in CUDA, and cast in Triton.",
)
def fp64_use(kernel: Evidence) -> Symptom | None:
    """The kernel computes in double precision."""
    if "fp64" in kernel:
        busy = kernel["fp64"]
        message = f"The fp64 unit is busy for {busy:.0%} of the time (limit 5%)."
        return Symptom(message, min(headroom(kernel), max(busy, 0.7 * kernel.get("compute")))) if busy >= 0.05 else None
    if count := kernel["fp64_instructions"]:
        saving = 0.5 * headroom(kernel) if kernel.bound != "memory" else 0
        return Symptom(f"The code has {count:.0f} fp64 instructions (limit 0).", saving, any_size=True)
    return None


@tool(
    "no-tensor-cores",
    needs=("fp32|fma_instructions",),
    uses=("tensor", "tensor_instructions", "l1", "dram", "issue", "shared_loads"),
    bounds=("compute", "latency", "mixed"),
    line="dot",
    fix="Do matmuls on the tensor cores: tl.dot with tf32x3 keeps fp32 accuracy, and tf32 or fp16 are faster "
    "still where allowed. Or leave the matmul to cuBLAS.",
)
def no_tensor_cores(kernel: Evidence) -> Symptom | None:
    """A matmul runs on the ordinary FMA units."""
    if kernel.get("tensor_instructions") or kernel.get("tensor") > 0.1 or not kernel.generated:
        return None
    if kernel.basis == "counters":
        # A matmul's FMAs each need operands from L1 or shared memory, which a chain of arithmetic does not.
        fused = kernel.get("fp32")
        if fused >= max(0.03, 0.15 * kernel.get("issue")) and kernel.get("l1") >= max(0.2, 2 * kernel.get("dram")):
            message = f"FMAs on reused operands reach {fused:.0%} of the fp32 peak, with the tensor cores under 10%."
            return Symptom(message, 0.8 * headroom(kernel))
        return None
    count = kernel.get("fma_instructions")
    tiled = count >= 16 and kernel.get("shared_loads") >= 8 and kernel.basis == "code"
    if count and (tiled or kernel.get("flops")):
        message = f"A matmul is done with {count:.0f} FMA instructions, and none for the tensor cores."
        return Symptom(message, 0.6 * headroom(kernel), any_size=True)
    return None


@tool(
    "no-wgmma",
    needs=("arch", "mma_instructions|wgmma_busy"),
    uses=("wgmma_instructions", "tensor", "dram_bytes"),
    bounds=("compute", "latency", "mixed"),
    line="dot",
    fix="Use tiles of 64 rows or more with 4 or 8 warps, so that Triton emits wgmma; in CUDA, compile for sm_90a and "
    "use the SM90 GMMA atoms.",
)
def no_wgmma(kernel: Evidence) -> Symptom | None:
    """On Hopper, matmuls use the older mma.sync, which reaches about 60% of wgmma's rate."""
    has_wgmma = multiprocessor(int(kernel["arch"])).features.wgmma
    if not has_wgmma or kernel.get("wgmma_instructions") or kernel.get("wgmma_busy") or near_roof(kernel):
        return None
    if 0 < kernel.get("flops") < LEAST_WGMMA_INTENSITY * kernel.get("dram_bytes"):  # too few rows for its tiles
        return None
    older = kernel["mma_instructions"] if "mma_instructions" in kernel else kernel.get("tensor") > 0.1
    message = "Matmuls use mma.sync and no wgmma, which alone reaches this chip's tensor-core rate."
    return Symptom(message, 0.4 * headroom(kernel)) if older else None


@tool(
    "at-compute-roof",
    needs=("tensor",),
    bounds=("compute", "mixed"),
    fix="Stop tuning this kernel: do fewer FLOPs, or allow a narrower operand type.",
)
def at_compute_roof(kernel: Evidence) -> Symptom | None:
    """The tensor cores run about as fast as cuBLAS makes them."""
    busy = kernel["tensor"]
    return (
        Symptom(f"The tensor cores run at {busy:.0%} of their peak (cuBLAS reaches about 70%).")
        if busy >= 0.6
        else None
    )


@tool(
    "instruction-bound",
    needs=("issue", "float_share"),
    uses=("tensor", "dram"),
    bounds=("compute", "mixed"),
    fix="Do less for each element.",
)
def instruction_bound(kernel: Evidence) -> Symptom | None:
    """Issuing ordinary instructions, and not DRAM or the tensor cores, sets the time."""
    if kernel["issue"] < 0.5 or near_roof(kernel):
        return None
    first, second, *_ = sorted(_INSTRUCTION_ADVICE, key=lambda kind: -kernel[f"{kind}_share"])
    mix = " and ".join(f"{kernel[f'{kind}_share']:.0%} {_INSTRUCTION_ADVICE[kind][0]}" for kind in (first, second))
    message = f"The warp schedulers issue in {kernel['issue']:.0%} of the clocks (limit 50%). The code is {mix}."
    return Symptom(message, kernel[f"{first}_share"] * headroom(kernel) / 2, fix=_INSTRUCTION_ADVICE[first][1])


TOOLS = (fp64_use, no_tensor_cores, no_wgmma, instruction_bound, at_compute_roof)

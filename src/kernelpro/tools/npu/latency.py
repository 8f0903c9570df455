"""A launch's time on the NPU. It ranks kernels; its rates are published or assumed, and were never timed."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from kernelpro.hardware.ascend import CUBE_SIDE
from kernelpro.profilers.estimate.cost import round_up
from kernelpro.profilers.estimate.footprint import by_storage
from kernelpro.profilers.roofline import distinct_bytes, tflops
from kernelpro.tools.npu.npu_launch import NpuLaunch
from kernelpro.tools.npu.npu_program import BLOCK_BYTES, REPEAT_BYTES, Instruction

# From Triton-Ascend's cost model: cycles to start an instruction, and cycles for each 256 bytes.
START_CYCLES = {"vector": 35, "copy": 50, "cube": 20, "scalar": 0}
VECTOR_CYCLES = {"sqrt": 2, "div": 3, "log": 3, "exp": 4, "reduce": 2}
# Assumed.
SCALAR_CYCLES = 8  # for one element in the Unified Buffer
SCALAR_ACCESS_CYCLES = 40  # for one element in global memory, its offset included
PROGRAM_START_US = 1.0


@dataclass(frozen=True)
class Latency:
    time_ms: float
    units_ms: dict[str, float]  # how long each unit of one core works, over all its programs
    starts_ms: float
    bytes_moved: float
    flops: float


def latency(kernel: NpuLaunch) -> Latency:
    waves = math.ceil(kernel.launch.programs / kernel.cores)
    units_us: dict[str, float] = defaultdict(float)
    loops = False
    for instruction, block in kernel.program.body.instructions():
        runs = kernel.footprint.executions.get(block.anchor, 1.0) if block.anchor else 1.0
        loops |= instruction.unit == "copy" and runs > 1
        units_us[instruction.unit] += runs * _microseconds(instruction, kernel)
    for dot in kernel.footprint.dots:
        padded = dot.batch * math.prod(round_up(side, CUBE_SIDE) for side in (dot.m, dot.n, dot.k))
        rate = tflops(kernel.target, dot.operands) * 1e6 / kernel.chip.cube_cores
        units_us["cube"] += 2 * padded * dot.executions / rate
    units_ms = {unit: waves * time / 1e3 for unit, time in units_us.items()}
    combine = max if loops and kernel.double_buffered else sum  # without both, the units wait for one another
    starts_ms, moved = waves * PROGRAM_START_US / 1e3, _memory_traffic(kernel)
    time_ms = max(starts_ms + combine([0.0, *units_ms.values()]), moved / kernel.target.copy_tbps / 1e9)
    flops = kernel.launch.programs * sum(dot.flops for dot in kernel.footprint.dots)
    return Latency(time_ms, units_ms, starts_ms, moved, flops)


def _microseconds(instruction: Instruction, kernel: NpuLaunch) -> float:
    largest = max(instruction.buffers, key=lambda buffer: buffer.bytes())
    share = 2 if kernel.program.shared_by_two and largest.memory == "ub" else 1
    cycles, moved = float(START_CYCLES[instruction.unit]), 0.0
    if instruction.unit == "vector":
        cycles += VECTOR_CYCLES.get(instruction.name, 1) * largest.bytes() / REPEAT_BYTES / share
    elif instruction.unit == "scalar":
        touches_memory = instruction.name in ("load", "store")
        cycles += largest.elements * (SCALAR_ACCESS_CYCLES if touches_memory else SCALAR_CYCLES) / share
    elif instruction.unit == "copy":
        access = kernel.addresses.accesses.get(instruction.origin)
        moved = largest.bytes(instruction.layout) / share
        if access and access.pattern == "strided":
            moved = access.pointer.type.elements * BLOCK_BYTES / share
        elif access and access.pattern == "rows":
            cycles *= largest.elements / largest.shape[-1]
    return cycles / kernel.target.clock_ghz / 1e3 + moved / kernel.chip.core_copy_gbps / 1e3


def _memory_traffic(kernel: NpuLaunch) -> float:
    """A tensor that fits L2 is read from memory once, however often it is loaded."""
    total = 0.0
    for kinds in (("load",), ("store", "atomic")):
        for accesses in by_storage(kernel.footprint.accesses, *kinds):
            asked = kernel.launch.programs * sum(access.bytes for access in accesses)
            size = math.inf if accesses[0].tensor is None else distinct_bytes(accesses[0].tensor)
            total += min(asked, size) if size <= kernel.target.l2_bytes or kernel.program.has_cube else asked
    return total

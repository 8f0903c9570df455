"""What every profiler is turned into: named numbers about one kernel, or about a stretch of the timeline."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kernelpro.hardware import Target
from kernelpro.hardware.multiprocessors import multiprocessor
from kernelpro.profilers.readers import sass
from kernelpro.records import Bound, Finding, Step, Timing

# counters: Nsight Compute. timed: a measured time, with counted work. estimated: nothing ran. code: no time at all.
Basis = Literal["counters", "timed", "estimated", "code"]
INSTRUCTION_KINDS = {
    "integer": ("IMAD", "IADD3", "VIADD", "LOP3", "SHF", "LEA", "ISETP", "PRMT", "SEL", "IMNMX", "VIMNMX", "IABS"),
    "conversion": ("I2F", "I2FP", "F2I", "F2F", "F2FP", "FRND"),
    "float": ("FADD", "FMUL", "FFMA", "FSETP", "FSEL", "FMNMX", "HADD2", "HMUL2", "HFMA2"),
    "special": ("MUFU",),
    "exchange": ("LDS", "STS", "LDSM", "STSM", "SHFL", "BAR"),
}
SCHEDULERS = 4  # of a multiprocessor; each issues one instruction in a clock


@dataclass(frozen=True)
class Evidence:
    """docs/profiling.md lists the metrics. Nsight Compute's own are here too, by their names and in base units."""

    name: str
    metrics: Mapping[str, float]
    basis: Basis
    bound: Bound | None = None  # none where the evidence does not tell, and for a timeline
    lines: Mapping[str, int] = field(default_factory=dict)
    generated: bool = True

    def __getitem__(self, metric: str) -> float:
        return self.metrics[metric]

    def __contains__(self, metric: str) -> bool:
        return metric in self.metrics

    def get(self, metric: str, default: float = 0.0) -> float:
        return self.metrics.get(metric, default)


@dataclass(frozen=True)
class Gathered:
    """All that one source tells of a program."""

    source: str
    kernels: Sequence[Evidence]
    stretches: Sequence[Evidence] = ()  # of the timeline, the whole of it first
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()  # about the evidence itself
    is_estimate: bool = False

    @property
    def timing(self) -> Timing | None:
        has_times = self.stretches or any("time_ms" in kernel for kernel in self.kernels)
        return "estimated" if self.is_estimate else "measured" if has_times else None


def bare_name(kernel: str) -> str:
    """A C++ name without its return type and parameters."""
    return kernel.removeprefix("void ").replace("(anonymous namespace)::", "").partition("(")[0].strip() or kernel


def likely_bound(kernel: Evidence) -> Bound:
    """A guess, for display, where there are no throughputs to classify by."""
    if kernel.get("time_ms", 1) / kernel.get("launches", 1) < 0.005 or kernel.get("programs") < kernel.get("cores") / 2:
        return "latency"
    multiplies = (
        kernel.get("tensor_instructions") or min(kernel.get("fma_instructions"), kernel.get("shared_loads")) >= 8
    )
    return "compute" if multiplies or re.search(r"gemm|conv|mma|nvjet|cudnn_|flash", kernel.name) else "memory"


def code_metrics(opcodes: dict[str, int]) -> dict[str, float]:
    """From the instructions of a kernel, counted in its listing or as executed."""
    if not opcodes:
        return {}
    metrics: dict[str, float] = {
        "local_instructions": sass.count(opcodes, "LDL", "STL"),
        "fp64_instructions": sass.count(opcodes, "DADD", "DMUL", "DFMA"),
        "fma_instructions": sass.count(opcodes, "FFMA", "HFMA2") - opcodes.get("HFMA2.MMA", 0),  # that one is a move
        "shared_loads": sass.count(opcodes, "LDS"),
        "mma_instructions": sass.count(opcodes, *sass.TENSOR_OPCODES) - sass.count(opcodes, "DMMA"),
        "wgmma_instructions": sass.count(opcodes, *sass.WARPGROUP_OPCODES),
        "tensor_instructions": sass.count(opcodes, *sass.TENSOR_OPCODES, *sass.WARPGROUP_OPCODES),
    }
    for kind, families in INSTRUCTION_KINDS.items():
        metrics[f"{kind}_share"] = sass.count(opcodes, *families) / max(1, sum(opcodes.values()))
    if sass.count(opcodes, "UTMALDG", "UBLKCP"):
        metrics["load_bytes"] = 16
    elif widths := sass.load_widths(opcodes):  # the width at which the average byte is loaded
        metrics["load_bytes"] = sum(w * w * n for w, n in widths.items()) / sum(w * n for w, n in widths.items())
    return metrics


def launch_metrics(arch: int, cores: int, programs: int, threads: int, registers: int, shared: int) -> dict[str, float]:
    core = multiprocessor(arch)
    limits = core.residents(threads, registers, shared)
    resident = max(1, min(limits.values()))
    return {
        "arch": arch,
        "cores": cores,
        "programs": programs,
        "threads": threads,
        "registers": registers,
        "shared_bytes": shared,
        "occupancy": min(1, resident * -(-threads // 32) / core.warps),
        "waves": programs / (resident * cores),
        "fit_by_registers": limits["registers"],
        "fit_by_shared": limits["shared memory"],
        "fit_by_slots": min(limits["threads"], limits["programs"]),
    }


def of_code(code: sass.Code) -> Evidence:
    facts = {"arch": code.arch, "registers": code.registers, "local_bytes": code.local_bytes}
    facts["shared_bytes"] = code.static_shared_bytes
    metrics = code_metrics(code.opcodes) | {name: value for name, value in facts.items() if value is not None}
    return Evidence(code.name, metrics, "code")


def of_step(step: Step, target: Target, basis: Basis) -> Evidence:
    metrics: dict[str, float] = {"launches": step.launches, "flops": step.flops}
    metrics |= _rates(step, target) if step.time_ms else {}
    if binary := step.binary:
        shape = (binary.programs, binary.threads, binary.registers, binary.shared_bytes)
        metrics |= launch_metrics(target.arch, target.cores, *shape) | code_metrics(binary.opcodes)
    if binary and binary.opcodes:
        metrics |= {"local_bytes": binary.spill_bytes, "reread_bytes": binary.reread_bytes}
        metrics |= {"atomic_queue": binary.atomics_per_address, "sector_use": binary.sector_use or 1}
        metrics["transposed_operand"] = "transposed" in binary.lines
        if binary.sector_use is not None and "load" not in binary.lines:  # it loads a few scalars and no tile
            metrics.pop("load_bytes", None)
    bound = step.bound if step.bytes_moved or step.flops else None
    lines = binary.lines if binary else {}
    return Evidence(step.name, metrics, basis if step.time_ms else "code", bound, lines, step.generated)


def _rates(step: Step, target: Target) -> dict[str, float]:
    running_ms = max(step.time_ms - step.idle_ms, 1e-9)
    rates = {"time_ms": running_ms, "tensor": 0}
    if step.bytes_moved:
        rates |= {"dram_bytes": step.bytes_moved, "dram": step.bytes_moved / running_ms / target.datasheet_tbps / 1e9}
    if step.instructions and target.clock_ghz:
        rates["issue"] = min(1, step.instructions / (target.cores * SCHEDULERS * target.clock_ghz * 1e6 * running_ms))
    if step.flops and (peak := target.datasheet_tflops.get(step.operands)):
        rates["fp32" if step.operands == "fp32" else "tensor"] = step.flops / running_ms / peak / 1e9
    return rates


def of_call(steps: tuple[Step, ...], target: Target, basis: Basis) -> Evidence:
    """The timeline of one call, as far as its steps tell it."""
    readers = [step for step in steps if step.handed_bytes and not step.syncs and not step.host_bytes]
    syncs, idle_ms = sum(step.syncs for step in steps), sum(step.idle_ms for step in steps)
    metrics = {
        "calls": 1,
        "time_ms": sum(step.time_ms for step in steps),
        "kernels": sum(step.launches for step in steps),
        "starved_ms": idle_ms,
        "syncs": syncs,
        "sync_idle_ms": idle_ms * min(1, 2 * syncs / max(1, sum(step.launches for step in steps))),
        "copy_bytes": sum(step.host_bytes for step in steps),
        "copy_ms": sum(step.time_ms for step in steps if step.host_bytes),
        "chain_kernels": 1 + sum(step.launches for step in readers),
        "chain_saving_ms": sum(min(step.time_ms, 2 * step.handed_bytes / target.copy_tbps / 1e9) for step in readers),
    }
    return Evidence("", metrics, basis)

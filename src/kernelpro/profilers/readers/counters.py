"""Nsight Compute's counters, turned into the metrics that rules read."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from kernelpro.profilers.readers.evidence import Evidence, code_metrics
from kernelpro.profilers.roofline import BUSY, classify
from kernelpro.records import Bound

ELAPSED, ACTIVE = "pct_of_peak_sustained_elapsed", "pct_of_peak_sustained_active"
STALLS = (
    *("barrier", "branch_resolving", "dispatch_stall", "drain", "gmma", "imc_miss", "lg_throttle", "long_scoreboard"),
    *("math_pipe_throttle", "membar", "mio_throttle", "no_instruction", "short_scoreboard", "tex_throttle", "wait"),
)
WARP_LATENCY = "smsp__average_warp_latency_per_inst_issued.ratio"
DURATION = "gpu__time_duration.sum"
OPCODES = "sass__inst_executed_per_opcode_with_modifier_all"


def stall_counter(reason: str) -> str:
    return f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio"


@dataclass(frozen=True)
class Counters:
    """One profiled launch, in base units. `metrics` holds what a file states outright instead of as counters."""

    name: str
    values: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    opcodes: dict[str, int] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Formula:
    metric: str
    counters: tuple[str, ...]
    compute: Callable[..., float] = float


def _percent(value: float) -> float:
    return value / 100


def _sum(*values: float) -> float:
    return sum(values)


def _ratio(part: float, whole: float) -> float:
    return part / whole


def _excess(ideal: float, actual: float) -> float:
    return 1 - ideal / actual if actual else 0


def _use(ideal: float, actual: float) -> float:
    return ideal / actual if actual else 1


def _fp32_share(fused: float, cores: float, major: float, minor: float) -> float:
    return fused / cores / (64 if (major, minor) <= (8, 0) else 128)


def _load_bytes(sectors: float, requests: float, used: float, threads: float) -> float:
    if not used:  # asynchronous copies, which this counter does not see
        raise ZeroDivisionError
    return min(16, sectors * used / requests / threads)


_CORES = "device__attribute_multiprocessor_count"
_CAPABILITY = ("device__attribute_compute_capability_major", "device__attribute_compute_capability_minor")
_ACTIVE_THREADS = "smsp__thread_inst_executed_per_inst_executed.ratio"
_LOADED_OF_SECTOR = "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.ratio"
_L1 = "l1tex__t_{}_pipe_lsu_mem_{}_op_{}.sum".format
_SHARED_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"

# Of several formulas for one metric, the first whose counters are all there is used.
FORMULAS = (
    Formula("time_ms", (DURATION,), lambda nanoseconds: nanoseconds / 1e6),
    Formula("dram", (f"gpu__dram_throughput.avg.{ELAPSED}",), _percent),
    Formula("dram", (f"dram__throughput.avg.{ELAPSED}",), _percent),
    Formula("memory", (f"gpu__compute_memory_throughput.avg.{ELAPSED}",), _percent),
    Formula("compute", (f"sm__throughput.avg.{ELAPSED}",), _percent),
    Formula("l1", (f"l1tex__throughput.avg.{ACTIVE}",), _percent),
    Formula("issue", (f"smsp__issue_active.avg.{ACTIVE}",), _percent),
    Formula("dram_bytes", ("dram__bytes_read.sum", "dram__bytes_write.sum"), _sum),
    Formula("dram_bytes", ("dram__bytes.sum.per_second", "gpu__time_duration.sum"), lambda rate, ns: rate * ns / 1e9),
    Formula("instructions", ("smsp__inst_executed.sum",)),
    Formula("arch", _CAPABILITY, lambda major, minor: major * 10 + minor),
    Formula("cores", ("launch__sm_count",)),
    Formula("cores", (_CORES,)),
    Formula("programs", ("launch__grid_size",)),
    Formula("threads", ("launch__block_size",)),
    Formula("registers", ("launch__registers_per_thread",)),
    Formula("shared_bytes", ("launch__shared_mem_per_block_static", "launch__shared_mem_per_block_dynamic"), _sum),
    Formula("waves", ("launch__waves_per_multiprocessor",)),
    Formula("occupancy", ("sm__maximum_warps_per_active_cycle_pct",), _percent),
    Formula("achieved_occupancy", (f"sm__warps_active.avg.{ACTIVE}",), _percent),
    Formula("fit_by_registers", ("launch__occupancy_limit_registers",)),
    Formula("fit_by_shared", ("launch__occupancy_limit_shared_mem",)),
    Formula("fit_by_slots", ("launch__occupancy_limit_warps", "launch__occupancy_limit_blocks"), min),
    Formula("cores_active", ("sm__cycles_active.avg", "gpc__cycles_elapsed.max"), _ratio),
    Formula("sector_use", ("memory_l2_theoretical_sectors_global_ideal", "memory_l2_theoretical_sectors_global"), _use),
    Formula("sector_use", (_LOADED_OF_SECTOR,), lambda used: used / 32 or 1),
    Formula(
        "load_bytes",
        (_L1("sectors", "global", "ld"), _L1("requests", "global", "ld"), _LOADED_OF_SECTOR, _ACTIVE_THREADS),
        _load_bytes,
    ),
    Formula("conflict_share", ("memory_l1_wavefronts_shared_ideal", "memory_l1_wavefronts_shared"), _excess),
    Formula(
        "conflict_share",
        ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum", _SHARED_WAVEFRONTS),
        lambda conflicts, wavefronts: conflicts / max(1, wavefronts),
    ),
    Formula("local_instructions", (_L1("requests", "local", "ld"), _L1("requests", "local", "st")), _sum),
    Formula("local_instructions", ("derived__local_spilling_requests",)),
    Formula("local_sectors", (_L1("sectors", "local", "ld"), _L1("sectors", "local", "st")), _sum),
    Formula("global_sectors", (_L1("sectors", "global", "ld"), _L1("sectors", "global", "st")), _sum),
    Formula("atomic_busy", (f"lts__d_atomic_input_cycles_active.max.{ELAPSED}",), _percent),
    Formula("atomic_sectors", (_L1("sectors", "global", "red"), _L1("sectors", "global", "atom")), _sum),
    Formula(
        "shared_atomic_share",
        ("l1tex__data_pipe_lsu_wavefronts_mem_shared_op_atom.sum", _SHARED_WAVEFRONTS),
        lambda atomic, wavefronts: atomic / max(1, wavefronts),
    ),
    Formula("active_threads", (_ACTIVE_THREADS,)),
    Formula("working_threads", ("smsp__thread_inst_executed_pred_on_per_inst_executed.ratio",)),
    Formula("fp64", (f"sm__pipe_fp64_cycles_active.avg.{ACTIVE}",), _percent),
    Formula("fp64", (f"sm__inst_executed_pipe_fp64.avg.{ACTIVE}",), _percent),
    Formula(
        "fp32",
        ("smsp__sass_thread_inst_executed_op_ffma_pred_on.sum.per_cycle_elapsed", _CORES, *_CAPABILITY),
        _fp32_share,
    ),
    Formula("tensor", (f"sm__pipe_tensor_cycles_active.avg.{ELAPSED}",), _percent),
    Formula("tensor", (f"sm__pipe_tensor_cycles_active.avg.{ACTIVE}",), _percent),
    Formula("wgmma_busy", (f"sm__inst_executed_pipe_tensor_op_gmma.avg.{ACTIVE}",), _percent),
    Formula("warp_latency", (WARP_LATENCY,)),
    *(Formula(f"stall_{reason}", (stall_counter(reason), WARP_LATENCY), _ratio) for reason in STALLS),
)
CLASSIFYING = ("time_ms", "dram", "memory", "compute")
_FROM_OPCODES = code_metrics({"LDG": 1})


def counters_for(metrics: Iterable[str]) -> list[str]:
    """What to ask Nsight Compute for. A name with a double underscore is a counter itself."""
    wanted = set(metrics)
    counters = {counter for formula in FORMULAS if formula.metric in wanted for counter in formula.counters}
    counters |= {name for name in wanted if "__" in name} | ({OPCODES} if wanted & set(_FROM_OPCODES) else set())
    return sorted(counters)


def evidence_of(launches: Iterable[Counters]) -> list[Evidence]:
    """One for each kernel and launch shape: its longest launch, with the time of them all."""
    longest: dict[tuple[str, float | None, float | None], Counters] = {}
    totals: dict[tuple[str, float | None, float | None], list[float]] = defaultdict(lambda: [0, 0])
    for launch in launches:
        values, stated = launch.values, launch.metrics
        programs = values.get("launch__grid_size", stated.get("programs"))
        key = launch.name, programs, values.get("launch__block_size", stated.get("threads"))
        if key not in longest or values.get(DURATION, 0) > longest[key].values.get(DURATION, 0):
            longest[key] = launch
        totals[key][0] += 1
        totals[key][1] += values.get(DURATION, 0) / 1e6
    found = []
    for key, launch in longest.items():
        name, metrics, lines = launch.name, _metrics(launch), launch.lines
        metrics["launches"], time_ms = totals[key]
        if "time_ms" in metrics:
            metrics["time_ms"] = time_ms
        found.append(Evidence(name, metrics, "counters", _bound(metrics), lines))
    return found


def _metrics(launch: Counters) -> dict[str, float]:
    # Sections prefix their own copies of a counter, as in SM_A.TriageCompute.sm__cycles_active.avg.
    values = {name: value for name, value in launch.values.items() if not re.match(r"\w+\.\w+\.\w+__", name)}
    metrics = code_metrics(launch.opcodes)
    for formula in FORMULAS:
        if formula.metric not in metrics and all(counter in values for counter in formula.counters):
            try:
                metrics[formula.metric] = formula.compute(*(values[counter] for counter in formula.counters))
            except ZeroDivisionError:
                continue
    return values | launch.metrics | metrics


def _bound(metrics: Mapping[str, float]) -> Bound | None:
    if "compute" not in metrics or not {"memory", "dram"} & set(metrics):
        return None
    memory, compute = max(metrics.get("memory", 0), metrics.get("dram", 0)), metrics["compute"]
    dram = metrics.get("dram", memory)
    if min(memory, compute) >= BUSY > dram:  # the busy memory is the chip's own, as in a matmul that reuses its tiles
        return "compute" if dram < 0.1 else "mixed"
    return classify(memory, compute)

"""A simulated constraint checker for Huawei's Ascend 910B, on Triton IR. It models AscendNPU-IR release 1.2.0.

addresses and placement decide which tiles exist, lowering and vector turn ops into the NPU's instructions, planner
gives their buffers addresses, and rules and latency read the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import triton

from kernelpro.hardware import Target
from kernelpro.intercept.triton_launches import Launch
from kernelpro.profilers.estimate.call_cost import Recording, Timed, summed
from kernelpro.profilers.estimate.cost import Cost
from kernelpro.profilers.estimate.cuda_cost import CudaWork
from kernelpro.profilers.estimate.dry_run import record
from kernelpro.profilers.estimate.library_cost import library_cost
from kernelpro.records import Finding, Precision, Step
from kernelpro.tools.npu.latency import latency
from kernelpro.tools.npu.npu_launch import read_kernel
from kernelpro.tools.npu.rules import RULES, findings

__all__ = ["RULES", "check", "read_kernel", "record_for_npu"]

NOTICE = "The {}'s limits and times are simulated, after the vendor's compiler 1.2.0. Nothing ran on an NPU."


def record_for_npu(call: Callable[[], Any], target: Target) -> Recording:
    """As on the NPU, tl.dot is exact by default, and an autotuner passes over configurations that do not compile."""

    def time_of(launch: Launch) -> float:
        cost, seen = _checked(launch, target)
        return math.inf if any(finding.severity == "error" for finding in seen) else cost.time_ms

    with triton.knobs.language.scope():
        triton.knobs.language.fp32_default = "ieee"
        return record(call, target, binaries=False, time_of=time_of)


def check(
    recording: Recording, target: Target, precision: Precision = "match"
) -> tuple[tuple[Step, ...], tuple[Finding, ...]]:
    checked: dict[tuple[str, tuple[int, ...]], tuple[Cost, list[Finding]]] = {}
    timed = []
    for piece in recording.work:
        if isinstance(piece, Launch):
            if (key := (piece.ttir, piece.grid)) not in checked:
                checked[key] = _checked(piece, target)
            cost = checked[key][0]
        elif isinstance(piece, CudaWork):
            return (), (Finding("cuda-kernel", "error", f"{piece.name} is a CUDA kernel, which an NPU cannot run."),)
        else:
            cost = library_cost(piece, target, precision)
        time_ms = cost.time_ms + cost.kernels * target.launch_us / 1e3
        timed.append(Timed(piece.name, isinstance(piece, Launch), cost, time_ms))
    distinct = {(finding.rule, finding.kernel): finding for _, seen in checked.values() for finding in seen}
    ranked = sorted(distinct.values(), key=lambda finding: (finding.severity != "error", -(finding.saving_ms or 0)))
    notice = Finding("simulated", "info", NOTICE.format(target.name), "Run the file under Triton-Ascend to be sure.")
    return summed(timed, target), (*ranked, *recording.findings, notice)


def _checked(launch: Launch, target: Target) -> tuple[Cost, list[Finding]]:
    kernel = read_kernel(launch, target)
    time = latency(kernel)
    busy_ms = max((ms for unit, ms in time.units_ms.items() if unit != "copy"), default=0.0)
    operands = next((dot.operands for dot in kernel.footprint.dots), "")
    return Cost(time.time_ms, time.bytes_moved, busy_ms, time.flops, operands), list(findings(kernel, time))

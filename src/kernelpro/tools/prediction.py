"""What a call on fake tensors would do on a target, by the model that there is of that kind of chip."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernelpro.hardware import Target
from kernelpro.profilers.estimate.call_cost import REPLAYED, Recording, estimate
from kernelpro.profilers.estimate.dry_run import guesses_in, record
from kernelpro.profilers.estimate.values import Values
from kernelpro.records import Finding, Precision, Step
from kernelpro.tools import npu


def predict(
    call: Callable[[], Any], target: Target, precision: Precision, values: Values | None = None, replays: bool = False
) -> tuple[Recording, tuple[Step, ...], tuple[Finding, ...]]:
    """Its launches, its estimated steps, and what was found on the way. An error among those rejects it.

    With `replays`, the call records its launches and repeats them without Triton's Python, unless it reads a value.
    """
    if target.simulated:
        recording = npu.record_for_npu(call, target)
        return recording, *npu.check(recording, target, precision)
    recording = record(call, target, values=values)
    if replays and not recording.host_reads and not recording.findings:
        recording = replace(recording, host=REPLAYED)
    steps = estimate(recording, target, precision)
    return recording, steps, (*recording.findings, *guesses_in(steps))

"""What a call on fake tensors would do on a target, by the model that there is of that kind of chip."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelpro.hardware import Target
from kernelpro.profilers.estimate.call_cost import Recording, estimate
from kernelpro.profilers.estimate.dry_run import guesses_in, record
from kernelpro.profilers.estimate.values import Values
from kernelpro.records import Finding, Precision, Step
from kernelpro.tools import npu


def predict(
    call: Callable[[], Any], target: Target, precision: Precision, values: Values | None = None
) -> tuple[Recording, tuple[Step, ...], tuple[Finding, ...]]:
    """Its launches, its estimated steps, and what was found on the way. An error among those rejects it."""
    if target.simulated:
        recording = npu.record_for_npu(call, target)
        return recording, *npu.check(recording, target, precision)
    recording = record(call, target, values=values)
    steps = estimate(recording, target, precision)
    return recording, steps, (*recording.findings, *guesses_in(steps))

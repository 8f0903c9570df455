"""A candidate's floor: that of the op's own work, unless the candidate shows that less is enough."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelpro.hardware import Target
from kernelpro.profilers import roofline
from kernelpro.profilers.estimate.least_work import LeastWork
from kernelpro.profilers.readers import sass
from kernelpro.records import Precision, Step

CLEARLY_LESS = 0.9  # a candidate's counts come from samples


def floor_ms(
    least: LeastWork | None,
    essential_bytes: int,
    steps: Sequence[Step],
    time_ms: float,
    target: Target,
    precision: Precision,
) -> float:
    """A rewrite may save FLOPs, and frozen weights bytes. With no `least`, only the candidate's counts are known."""
    moved = min(essential_bytes, sum(step.bytes_moved for step in steps) or essential_bytes)
    own = roofline.floor_ms(moved, (), target, precision), roofline.floor_ms(0, steps, target, precision)
    if least is None:
        return max(own)
    needed = roofline.floor_ms(least.bytes_moved, (), target), roofline.floor_ms(0, least.steps, target, precision)
    is_counted = True, any(step.flops for step in steps)  # a product that is summed by hand has no FLOPs
    return max(
        min(own_ms, op_ms) if time_ms < op_ms or (counted and own_ms < CLEARLY_LESS * op_ms) else op_ms
        for own_ms, op_ms, counted in zip(own, needed, is_counted, strict=True)
    )


def with_uncounted_work(
    steps: Sequence[Step], least: LeastWork | None, target: Target, precision: Precision
) -> tuple[Step, ...]:
    """What the op must do and no step was seen to do goes to the longest step whose loops could not be counted."""
    uncounted = [step for step in steps if step.guessed_lines or _has_unread_matmul(step)]
    if least is None or not uncounted:
        return tuple(steps)
    step = max(uncounted, key=lambda step: (step.flops > 0 or _has_unread_matmul(step), step.time_ms))
    missing_bytes = max(0, least.bytes_moved - sum(other.bytes_moved for other in steps))
    raised = replace(step, bytes_moved=step.bytes_moved + missing_bytes)
    if least.steps and (step.flops or _has_unread_matmul(step)):
        missing = max(0, sum(other.flops for other in least.steps) - sum(other.flops for other in steps))
        operands = step.operands or max(least.steps, key=lambda other: other.flops).operands
        raised = replace(raised, flops=step.flops + missing, operands=operands)
    # It does the rest at the rate at which it does what was counted.
    before_ms, after_ms = (roofline.floor_ms(x.bytes_moved, [x], target, precision) for x in (step, raised))
    time_ms = step.idle_ms + (step.time_ms - step.idle_ms) * after_ms / before_ms
    memory_ms = roofline.floor_ms(raised.bytes_moved, (), target)
    bound = "compute" if raised.flops > step.flops and after_ms > memory_ms else step.bound
    raised = replace(raised, time_ms=max(time_ms, after_ms), bound=bound)
    return tuple(raised if other is step else other for other in steps)


def _has_unread_matmul(step: Step) -> bool:
    """A CUDA kernel that uses the tensor cores, and whose operands' shapes fit no plain matmul."""
    opcodes = step.binary.opcodes if step.binary and not step.flops and not step.instructions else {}
    return bool(sass.count(opcodes, *sass.TENSOR_OPCODES, *sass.WARPGROUP_OPCODES))

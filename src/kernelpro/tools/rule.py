"""A micro-profiling tool: the metrics it needs, its trigger and its advice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kernelpro.profilers.readers.evidence import Evidence
from kernelpro.records import Bound

ANY_BOUND: tuple[Bound, ...] = ("memory", "compute", "latency", "mixed")
NEAR_ROOF = 0.7  # of the DRAM's or the tensor cores' peak; a plain copy reaches about 0.86 and cuBLAS about 0.7


@dataclass(frozen=True)
class Symptom:
    """What a trigger saw. It is a warning only if `saving` is worth having, or if it is a fault at `any_size`."""

    message: str  # the number against its limit
    saving: float = 0.0  # the share of the time that mending it could save
    any_size: bool = False
    fix: str = ""  # in place of the tool's usual advice


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    needs: tuple[str, ...]  # the tool is skipped without these metrics; "a|b" is either
    trigger: Callable[[Evidence], Symptom | None]
    fix: str
    uses: tuple[str, ...] = ()  # read where they are there
    bounds: tuple[Bound, ...] = ANY_BOUND  # the roofline classes it runs for
    scope: Literal["kernel", "timeline"] = "kernel"
    line: str = ""  # which of the evidence's source lines it points to

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*(metric for need in self.needs for metric in need.split("|")), *self.uses)

    def missing(self, evidence: Evidence) -> list[str]:
        return [need for need in self.needs if not any(metric in evidence for metric in need.split("|"))]


def tool(
    name: str,
    *,
    needs: tuple[str, ...],
    fix: str,
    uses: tuple[str, ...] = (),
    bounds: tuple[Bound, ...] = ANY_BOUND,
    scope: Literal["kernel", "timeline"] = "kernel",
    line: str = "",
) -> Callable[[Callable[[Evidence], Symptom | None]], Tool]:
    """Make a `Tool` of a trigger. The first line of its docstring describes it."""

    def make(trigger: Callable[[Evidence], Symptom | None]) -> Tool:
        description = (trigger.__doc__ or name).strip().splitlines()[0]
        return Tool(name, description, needs, trigger, fix, uses, bounds, scope, line)

    return make


def near_roof(kernel: Evidence) -> bool:
    return kernel.get("dram") >= NEAR_ROOF or kernel.get("tensor") >= 0.8 * NEAR_ROOF


def headroom(kernel: Evidence) -> float:
    """The share of its time that a kernel would lose by moving its bytes at a copy's rate."""
    return 0 if near_roof(kernel) else max(0, 1 - kernel.get("dram", 0.43) / 0.86)

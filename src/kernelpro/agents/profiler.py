"""The profiler agent. Stage 1 classifies the reference's steps; stage 2 reads the counters of each new best."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from kernelpro import tools
from kernelpro.agents.settings import Feedback
from kernelpro.hardware import Target
from kernelpro.records import ROOFLINE_ONLY_ESTIMATE, Candidate, Counters, Finding, Node, Step
from kernelpro.tools.diagnosis import ROOFS


class CounterSource(Protocol):
    def counters(self, candidate: Candidate, steps: Sequence[Step]) -> Counters | None:
        """From ncu and the timeline, with the metrics that the steps' roofline classes ask for. None if neither ran."""


class Profiler:
    def __init__(self, target: Target, feedback: Feedback = "tools", source: CounterSource | None = None) -> None:
        self.target, self._feedback, self._source = target, feedback, source
        self._lock = threading.Lock()  # so that a denial is met only once

    def profiled(self, node: Node, with_counters: bool) -> Node:
        if node.measurement is None or self._feedback == "none":
            return node
        if with_counters and self._source and node.measurement.timing == "measured":
            with self._lock:
                node = replace(node, counters=self._source.counters(node.candidate, node.measurement.steps))
        if self._feedback == "raw" and node.measurement:
            return replace(
                node, findings=(Finding("raw-metrics", "info", tools.raw_metrics(node.measurement, node.counters)),)
            )
        return node if self._feedback == "on-request" else replace(node, findings=advice(node, self.target))


def advice(node: Node, target: Target, only: Sequence[str] | None = None) -> tuple[Finding, ...]:
    """A time that was worked out from the roofs cannot show that a kernel has reached one."""
    findings = tools.advise(node.measurement, target, only, node.counters) if node.measurement else ()
    is_roofline = any(finding.rule == ROOFLINE_ONLY_ESTIMATE for finding in node.verdict.findings)
    return tuple(finding for finding in findings if not (is_roofline and finding.rule in ROOFS))

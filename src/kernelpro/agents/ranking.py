"""How nodes compare: their outcome in the tree, and which of them is delivered."""

from __future__ import annotations

import math
from collections.abc import Iterable

from kernelpro.agents.settings import Objective
from kernelpro.records import PARTIAL_ESTIMATE, ROOFLINE_ONLY_ESTIMATE, Node
from kernelpro.search.lessons import NOTICEABLE
from kernelpro.search.tree import Outcome

OUTDATED = "outdated"  # the rule of a kernel that an older compiler wrote
NEAR_FLOOR = 1.05
TIME_FOR_MEMORY = 1.1
DOUBTS_ON_FLOOR = (PARTIAL_ESTIMATE, ROOFLINE_ONLY_ESTIMATE, "below-floor")


def time_ms(node: Node) -> float:
    return node.measurement.time_ms if node.measurement else math.inf


def outcome(node: Node) -> Outcome:
    if node.verdict.verdict == "reject":
        return Outcome("crashed" if node.verdict.crashed else "wrong")
    eager_ms = node.measurement.baselines_ms.get("eager", 0.0) if node.measurement else 0.0
    return Outcome("correct", eager_ms / time_ms(node) if time_ms(node) > 0 else 0.0)


def accepted(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.verdict.verdict == "accept" and not is_outdated(node)]


def is_outdated(node: Node) -> bool:
    return any(finding.rule == OUTDATED for finding in node.verdict.findings)


def deliverable(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in accepted(nodes) if node.verdict.complete]


def best(nodes: Iterable[Node], objective: Objective) -> Node | None:
    """The fastest, or the one of least energy within 2% of it, or of least memory within 10%. Ties go to the first."""
    by_time = sorted(nodes, key=lambda node: (time_ms(node), node.id))
    if objective == "energy" and by_time and by_time[0].measurement:
        from kernelpro.profilers.energy import most_frugal

        return most_frugal(by_time)
    if objective == "memory" and by_time:
        return min((node for node in by_time if time_ms(node) <= TIME_FOR_MEMORY * time_ms(by_time[0])), key=_peak)
    return by_time[0] if by_time else None


def _peak(node: Node) -> float:
    peak = node.measurement.peak_bytes if node.measurement else None
    return math.inf if peak is None else peak


def is_at_floor(node: Node) -> bool:
    """An estimate that is partial, or is only the roofline, says nothing about what is left to gain."""
    is_doubtful = any(finding.rule in DOUBTS_ON_FLOOR for finding in node.verdict.findings)
    return not is_doubtful and node.measurement is not None and time_ms(node) <= NEAR_FLOOR * node.measurement.floor_ms


def contends(node: Node, others: Iterable[Node], objective: Objective) -> bool:
    """Whether `node` is enough better than the best so far to be worth every check, and so to take its place."""
    holders = deliverable(others)
    if not holders or time_ms(node) * NOTICEABLE < min(map(time_ms, holders)):
        return True
    return objective != "time" and best([*holders, node], objective) is node

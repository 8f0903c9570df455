"""The one path by which any candidate, ours or anyone's, gets its verdict and its time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from kernelpro.records import Candidate, Finding, Listing, Measurement, Node, Step, Verdict

Timed = tuple[Measurement | None, tuple[Finding, ...]]

EARLIER_BASELINES = "earlier-baselines"  # the rule of a timing that had no baselines beside it
OF_ONE_TIMING = (EARLIER_BASELINES, "no-baseline", "no-start-baseline")


class Evaluator(Protocol):
    """What the search needs of the sandbox."""

    def verify(self, candidate: Candidate, complete: bool) -> Verdict: ...

    def measure(self, candidate: Candidate, start: Candidate | None = None, final: bool = False) -> Timed: ...

    def estimates(self, candidates: Sequence[Candidate]) -> list[tuple[Step, ...] | None]: ...

    def estimate(self, candidate: Candidate) -> Timed: ...

    def listings(self, candidate: Candidate, kind: Listing) -> dict[str, str]: ...

    def inputs(self) -> tuple[str, ...]: ...

    def reference_steps(self) -> tuple[Step, ...]: ...

    def cancel(self) -> None: ...

    @property
    def gpu_seconds(self) -> float | None: ...


def assess(evaluator: Evaluator, node: Node, would_be_best: Callable[[Node], bool]) -> Node:
    """The cheap checks, then the clock, then every check if the result could be delivered."""
    node = timed(evaluator, replace(node, verdict=evaluator.verify(node.candidate, complete=False)))
    if node.verdict.verdict != "accept" or node.verdict.complete or not would_be_best(node):
        return node
    return verified_completely(evaluator, node)


def assess_completely(evaluator: Evaluator, node: Node, final: bool = False) -> Node:
    return timed(evaluator, replace(node, verdict=evaluator.verify(node.candidate, complete=True)), final=final)


def verified_completely(evaluator: Evaluator, node: Node) -> Node:
    verdict = evaluator.verify(node.candidate, complete=True)
    verdict = replace(verdict, findings=_merged(verdict.findings, node.verdict.findings))
    return replace(node, verdict=verdict, measurement=None if verdict.verdict == "reject" else node.measurement)


def timed(evaluator: Evaluator, node: Node, start: Candidate | None = None, final: bool = False) -> Node:
    """`node` with a new measurement. Timing can reject too: the timed calls are checked, and so is the build."""
    if node.verdict.verdict == "reject":
        return node
    measurement, findings = evaluator.measure(node.candidate, start=start, final=final)
    still_true = tuple(finding for finding in node.verdict.findings if finding.rule not in OF_ONE_TIMING)
    verdict = replace(node.verdict, findings=_merged(findings, still_true))
    if any(finding.severity == "error" for finding in findings):
        return replace(node, verdict=replace(verdict, verdict="reject", crashed=not measurement), measurement=None)
    return replace(node, verdict=verdict, measurement=measurement)


def _merged(new: tuple[Finding, ...], old: tuple[Finding, ...]) -> tuple[Finding, ...]:
    said = {(finding.rule, finding.kernel) for finding in new}
    return (*new, *(finding for finding in old if (finding.rule, finding.kernel) not in said))

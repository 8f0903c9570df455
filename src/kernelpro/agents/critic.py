"""The critic: what a node taught, and what to try on it next. It never changes a verdict or a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from kernelpro.agents.coder import Brief
from kernelpro.agents.ranking import outcome, time_ms
from kernelpro.records import Node
from kernelpro.search.lessons import Lesson, effect_of, track_records


@dataclass(frozen=True)
class Review:
    moves: tuple[str, ...]
    lesson: Lesson
    direction: str = ""
    exchange: int | None = None


class Critic(Protocol):
    def review(self, node: Node, brief: Brief) -> Review:
        """`brief` is what the node was written from. Several threads may call at once."""


@dataclass(frozen=True)
class RuleCritic:
    """Moves that answer the most valuable finding come first, unless they have failed in this run."""

    answers: Mapping[str, Sequence[str]]  # for each move, the rules of the findings that it answers

    def review(self, node: Node, brief: Brief) -> Review:
        lesson = lesson_from(node, brief.parent)
        record = track_records([*brief.lessons, lesson])
        rejected = node.verdict.verdict == "reject"
        findings = node.verdict.findings if rejected else (*node.findings, *node.verdict.findings)
        suggested = [move for finding in findings for move, rules in self.answers.items() if finding.rule in rules]
        proven = [] if rejected else [move for move in self.answers if record.get(move, 0) > 0]
        moves = sorted(dict.fromkeys([*suggested, *proven]), key=lambda move: record.get(move, 0) < 0)
        return Review(tuple(moves), lesson)


def lesson_from(node: Node, parent: Node | None) -> Lesson:
    effect = effect_of(outcome(parent) if parent else None, outcome(node))
    if effect == "failed":
        errors = [finding for finding in node.verdict.findings if finding.severity == "error"]
        evidence = f"{errors[0].rule}: {errors[0].message}" if errors else "rejected"
    elif node.measurement:
        before = f"{time_ms(parent):.4g} -> " if parent and parent.measurement else ""
        evidence = f"{before}{time_ms(node):.4g} ms, {node.measurement.timing}"
    else:
        evidence = "not timed"
    change = node.candidate.summary or f"node {node.id}"
    if not node.candidate.source:
        return Lesson(node.id, None, effect, f"no candidate: {change}")
    return Lesson(node.id, node.candidate.move, effect, f"{change}: {effect} ({evidence})")

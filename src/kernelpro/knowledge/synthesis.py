"""What a run taught, as entries: a failure followed by its repair, or a clear gain, also by a fresh start."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelpro.hardware import Target
from kernelpro.knowledge.entry import Check, Entry, Triggers
from kernelpro.knowledge.relevance import OpWords
from kernelpro.knowledge.symptoms import apis_of, errors_of, ops_of, pressing
from kernelpro.problem import Problem
from kernelpro.records import MOVE_JOINER, Node, Terms

CLEAR_GAIN = 1.15


@dataclass(frozen=True)
class Episode:
    path: tuple[Node, ...]  # from the node with the trouble to the one without

    @property
    def moves(self) -> tuple[str, ...]:
        """Empty unless the built-in coder took every step."""
        steps = [node.candidate.move if node.candidate.plan else None for node in self.path[1:]]
        if not (self.path[0].candidate.plan and all(steps)):
            return ()
        return tuple(move for step in steps for move in (step or "").split(MOVE_JOINER))


def episodes(nodes: Sequence[Node]) -> Iterator[Episode]:
    """Each ends in a node that passed every check of the sandbox."""
    by_id = {node.id: node for node in nodes}
    for node in nodes:
        if node.verdict.verdict != "accept" or not node.verdict.complete or not node.measurement:
            continue
        path = [node]
        while (parent := by_id.get(path[0].parent or 0)) and parent.verdict.verdict == "reject":
            path.insert(0, parent)
        if len(path) == 1 and parent and _gain(parent, node) >= CLEAR_GAIN:
            path.insert(0, parent)
        if parent is None and node.candidate.is_by_model and (best := _best_before(node, nodes)):
            yield from [Episode((best, node))] * (_gain(best, node) >= CLEAR_GAIN)
        if len(path) > 1 and pressing(path[0]):
            yield Episode(tuple(path))


def _best_before(node: Node, nodes: Sequence[Node]) -> Node | None:
    earlier = [other for other in nodes if other.id < node.id and other.verdict.verdict == "accept"]
    return min(earlier, key=lambda other: other.measurement.time_ms if other.measurement else math.inf, default=None)


def entry_from(episode: Episode, problem: Problem, target: Target, terms: Terms) -> Entry:
    before, after = episode.path[0], episode.path[-1]
    findings = pressing(before)
    if before.verdict.verdict == "reject":
        outcome = "made it valid"
    else:
        timing = after.measurement.timing if after.measurement else ""
        outcome = f"made it {_gain(before, after):.2f} times faster ({timing})"
    trouble = " ".join(f"{finding.rule}: {finding.message[:600]}" for finding in findings[:3])
    changes = "; ".join(dict.fromkeys(node.candidate.summary[:200] for node in episode.path[1:]))
    reason = f"{trouble} This {outcome}: {changes[:1000] or 'the code below'}."
    triggers = Triggers(
        targets=(target.kind if target.simulated else target.name,),  # the 910B's variants share every limit
        ops=tuple(dict.fromkeys([*ops_of(before), *sorted(OpWords.of(problem.source).operations)])) or (problem.name,),
        apis=tuple(apis_of(before)),
        findings=tuple(finding.rule for finding in findings),
        errors=tuple(error[:300] for error in errors_of(before)),
    )
    check = Check(
        op=problem.source,
        modules=problem.siblings(),
        precision=terms.precision,
        frozen_weights=terms.frozen_weights,
        plan=before.candidate.plan if episode.moves else None,
    )
    code = None if episode.moves else after.candidate.source
    words = re.findall(r"[a-z0-9]+", " ".join([*triggers.findings[:1], *triggers.ops[:2]]).lower())
    mark = hashlib.sha256(repr((triggers, episode.moves, code)).encode()).hexdigest()[:6]
    name = "-".join([*words, mark])[-80:].lstrip("-")
    edited = before.candidate.source if code and episode.path[1].parent == before.id else None
    return Entry(
        name=name, triggers=triggers, reason=reason, code=code, moves=episode.moves, check=check, before=edited
    )


def _gain(before: Node, after: Node) -> float:
    """Beyond the noise of both measurements. A guessed time shows none."""
    if not (before.measurement and after.measurement) or before.has_guessed_time or after.has_guessed_time:
        return 0.0
    slowest_after = after.measurement.time_ms + after.measurement.spread_ms
    return (before.measurement.time_ms - before.measurement.spread_ms) / max(slowest_after, 1e-9)

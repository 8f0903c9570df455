"""Search memory: one lesson for each node, kept for the length of the run and given to later expansions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from kernelpro.search.tree import Outcome

Effect = Literal["started", "repaired", "faster", "same", "slower", "failed"]

NOTICEABLE = 1.01
CREDIT: dict[Effect, int] = {"started": 0, "repaired": 2, "faster": 2, "same": -1, "slower": -1, "failed": -2}


@dataclass(frozen=True)
class Lesson:
    node: int
    move: str | None
    effect: Effect
    text: str


def effect_of(before: Outcome | None, after: Outcome) -> Effect:
    if after.kind != "correct":
        return "failed"
    if before is None:
        return "started"
    if before.kind != "correct":
        return "repaired"
    if after.speedup > before.speedup * NOTICEABLE:
        return "faster"
    return "slower" if after.speedup * NOTICEABLE < before.speedup else "same"


def track_records(lessons: Iterable[Lesson]) -> dict[str, int]:
    """For each move tried, a score that is positive if it has paid off in this run."""
    scores: dict[str, int] = {}
    for lesson in lessons:
        if lesson.move:
            scores[lesson.move] = scores.get(lesson.move, 0) + CREDIT[lesson.effect]
    return scores

"""Choose among the compiler's plans by their estimated times, before any of the budget is spent on them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from kernelpro.agents.ranking import TIME_FOR_MEMORY, deliverable, time_ms
from kernelpro.records import Candidate, Node, Step
from kernelpro.search.lessons import NOTICEABLE

if TYPE_CHECKING:
    from kernelpro.compiler import Compiler

Estimates = Callable[[Sequence[Candidate]], list[tuple[Step, ...] | None]]  # None for one that has no estimate

SPARE_PER_CANDIDATE, MOST_SPARE = 2, 24  # plans that may be estimated and then dropped
ESTIMATE_ERROR = 1.5  # a plan that is estimated so much slower may still be the faster one on the card
MOST_STARTS = 3
OUTRUN = 2.0  # times the best so far


class Screen:
    """For one search. With `is_measured`, the estimate only rules plans out, and the card ranks the rest."""

    def __init__(self, compiler: Compiler, estimates: Estimates, budget: int, is_measured: bool) -> None:
        self._compiler, self._estimates, self._is_measured = compiler, estimates, is_measured
        self._tolerance = ESTIMATE_ERROR if is_measured else TIME_FOR_MEMORY
        self._spare = threading.Semaphore(min(MOST_SPARE, SPARE_PER_CANDIDATE * (budget - 1)))

    def starts(self, history: Sequence[Node]) -> Iterator[Candidate]:
        """The first plan, and then the best structures: a few, or as many as it takes for one not to be rejected."""
        yield from self._seeds[:1]
        live = {node.candidate.source for node in history if node.verdict.verdict != "reject"}
        best_ms = min((ms for candidate, ms in self._ranked.items() if candidate.source in live), default=math.inf)
        for place, (candidate, ms) in enumerate(self._ranked.items()):
            if ms < best_ms or best_ms == math.inf or (place < MOST_STARTS and ms <= self._tolerance * best_ms):
                yield candidate
                yield from filter(None, [self._compiler.apply(candidate, ["cuda-graph"])])

    @cached_property
    def _seeds(self) -> list[Candidate]:
        return self._compiler.seeds()

    @cached_property
    def _ranked(self) -> dict[Candidate, float]:
        """From the seeds, downhill one change of structure at a time. The fastest comes first."""
        times = self._times([seed for seed in self._seeds if not self._compiler.is_graphed(seed)])
        explored: Candidate | None = None
        while times and (best := min(times, key=times.__getitem__)) is not explored:
            if explored and times[best] * NOTICEABLE > times[explored]:
                break
            times |= self._times(list(self._affordable(self._compiler.restructured(best), times)))
            explored = best
        return dict(sorted(times.items(), key=lambda pair: pair[1]))

    def _affordable(self, candidates: Iterable[Candidate], known: Iterable[Candidate]) -> Iterator[Candidate]:
        sources = {candidate.source for candidate in known}
        for candidate in candidates:
            if candidate.source not in sources:
                if not self._spare.acquire(blocking=False):
                    return
                sources.add(candidate.source)
                yield candidate

    def _times(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        return dict(zip(candidates, map(total_ms, self._estimates(candidates)), strict=True))

    @staticmethod
    def is_outrun(node: Node, history: Sequence[Node]) -> bool:
        """Its other structures have been ranked already, and no schedule would make up the rest."""
        best_ms = min(map(time_ms, deliverable(history)), default=math.inf)
        return node.measurement is not None and time_ms(node) > OUTRUN * best_ms

    def drops(self, candidate: Candidate, parent: Node) -> bool:
        """Whether a change to a right kernel is not worth a node. Once the spare plans are used up, each is."""
        if parent.verdict.verdict != "accept" or self._compiler.is_graphed(candidate):
            return False
        steps, before = self._estimates([candidate, parent.candidate])
        if not before or (steps and self._may_gain(steps, before, self._compiler.has_same_kernels(candidate, parent))):
            return False
        return self._spare.acquire(blocking=False)

    def _may_gain(self, steps: Sequence[Step], before: Sequence[Step], has_same_kernels: bool) -> bool:
        """One faster kernel is enough, since each keeps its own best schedule."""
        if self._is_measured or not has_same_kernels:
            return total_ms(steps) <= self._tolerance * total_ms(before)
        earlier = {step.name: step.time_ms for step in before}
        gain = max(earlier.get(step.name, 0) - step.time_ms for step in steps)
        return gain > (NOTICEABLE - 1) / 2 * total_ms(before)


def total_ms(steps: Sequence[Step] | None) -> float:
    return sum(step.time_ms for step in steps) if steps else math.inf

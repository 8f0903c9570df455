"""Sweep the constants of anyone's Triton file, with no model: by the estimate first, and then by the clock."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from kernelpro.agents.evaluation import Evaluator
from kernelpro.agents.screening import ESTIMATE_ERROR, total_ms
from kernelpro.records import Candidate
from kernelpro.search.lessons import NOTICEABLE
from kernelpro.tuner.constants import Constant, constants_in, with_values
from kernelpro.tuner.neighbours import Change, matmul_schedules, single_steps

LEAST_SHARE = 0.05  # of the time, for a kernel to be swept
MOST_TRIALS = 80  # settings that one sweep compiles


class Sweep:
    """Of one file. `goes_on` is asked between trials."""

    def __init__(self, evaluator: Evaluator, goes_on: Callable[[], bool] = lambda: True) -> None:
        self._evaluator, self._goes_on = evaluator, goes_on
        self._is_measured = evaluator.gpu_seconds is not None
        self._tried: set[str] = set()
        self.settings: list[str] = []  # that were tried, in words
        self.needed: set[tuple[frozenset[str], str]] = set()  # constants whose value the result depends on

    def improvements(self, candidate: Candidate) -> Iterator[Candidate]:
        """Each is faster than the one before it, and has passed every check."""
        self._tried.add(candidate.source)
        for changes in (matmul_schedules, single_steps):
            while better := self._better(candidate, changes):
                yield (candidate := better)

    def best(self, candidate: Candidate) -> Candidate:
        *_, tuned = candidate, *self.improvements(candidate)
        before = {(constant.kernels, constant.name): constant.value for constant in constants_in(candidate.source)}
        values = [x for x in constants_in(tuned.source) if before.get((x.kernels, x.name)) != x.value]
        said = ", ".join(f"{constant.name}={constant.value}" for constant in values)
        return replace(tuned, summary=f"{candidate.summary} (tuned: {said})") if values else candidate

    def _better(
        self, candidate: Candidate, changes: Callable[[Sequence[Constant]], Iterable[Change]]
    ) -> Candidate | None:
        if not (constants := constants_in(candidate.source)) or not self._goes_on():
            return None
        steps = self._evaluator.estimates([candidate])[0] or ()
        estimate_ms = total_ms(steps)
        time_ms = self._measured_ms(candidate) if self._is_measured else estimate_ms
        for step in sorted(steps, key=lambda step: -step.time_ms):
            if step.time_ms < LEAST_SHARE * estimate_ms:
                break
            own = [x for x in constants if step.name in x.kernels and (x.kernels, x.name) not in self.needed]
            trials = self._untried(candidate, changes(own))
            estimates = dict(zip(trials, map(total_ms, self._evaluator.estimates(list(trials))), strict=True))
            most_ms = estimate_ms * ESTIMATE_ERROR if self._is_measured else estimate_ms / NOTICEABLE
            for trial in sorted(trials, key=estimates.__getitem__):
                if estimates[trial] < most_ms and self._goes_on() and self._wins(trial, trials[trial], time_ms):
                    return trial
        return None

    def _untried(self, candidate: Candidate, changes: Iterable[Change]) -> dict[Candidate, Change]:
        trials = {}
        for change in changes:
            change = {constant: value for constant, value in change.items() if value != constant.value}
            source = with_values(candidate.source, change)
            if source not in self._tried and len(self._tried) <= MOST_TRIALS and self._goes_on():
                self._tried.add(source)
                said = ", ".join(f"{constant.name}={value}" for constant, value in change.items())
                self.settings.append(said)
                trials[replace(candidate, source=source, summary=said)] = change
        return trials

    def _wins(self, trial: Candidate, change: Change, time_ms: float) -> bool:
        if any((constant.kernels, constant.name) in self.needed for constant in change):
            return False
        if (verdict := self._evaluator.verify(trial, complete=False)).verdict == "accept":
            if self._is_measured and self._measured_ms(trial) * NOTICEABLE >= time_ms:
                return False
            verdict = self._evaluator.verify(trial, complete=True)
        if verdict.verdict == "reject" and not verdict.crashed and len(change) == 1:
            self.needed.update((constant.kernels, constant.name) for constant in change)
        return verdict.verdict == "accept"

    def _measured_ms(self, candidate: Candidate) -> float:
        measurement, findings = self._evaluator.measure(candidate)
        is_sound = not any(finding.severity == "error" for finding in findings)
        return measurement.time_ms if measurement and is_sound else math.inf

"""The profilers of this machine's GPU, as a search uses them: through the same session as `kernelpro profile`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from kernelpro.api.profile_session import opened
from kernelpro.api.profile_worker import TIMELINE_CALLS, ProfileJob
from kernelpro.profilers import collect
from kernelpro.profilers.readers.evidence import Evidence
from kernelpro.records import CANDIDATE_FILE, Candidate, Counters, Finding, Step

CONSEQUENCES = {"ncu": "hardware counters", "nsys": "timeline from nsys"}


@dataclass
class LiveCounters:
    """A profiler that gives nothing is reported once, and is not run again."""

    reference: ProfileJob
    alone: Callable[[], AbstractContextManager[None]]  # a turn on the card
    note: Callable[[Finding], None]
    _missing: set[str] = field(default_factory=set)

    def counters(self, candidate: Candidate, steps: Sequence[Step]) -> Counters | None:
        if self._missing >= set(CONSEQUENCES) or not any(step.generated for step in steps):
            return None
        with opened(replace(self.reference, candidate=CANDIDATE_FILE), candidate.source) as session, self.alone():
            kernels = self._try("ncu", lambda: session.counted(steps).kernels)
            timeline = self._try("nsys", lambda: session.timeline().stretches[:1])
        names = {step.name for step in steps if step.generated}
        own = [kernel for kernel in kernels if kernel.name in names]
        if not (own or timeline):
            return None
        metrics = {kernel.name: dict(kernel.metrics) for kernel in own}
        bounds = {kernel.name: kernel.bound for kernel in own if kernel.bound}
        return Counters(metrics, bounds, {**timeline[0].metrics, "timed_calls": TIMELINE_CALLS} if timeline else {})

    def steps(self) -> tuple[Step, ...]:
        """Those of the reference, as measured."""
        with opened(self.reference, None) as session, self.alone():
            return session.observed()

    def _try(self, profiler: str, run: Callable[[], Sequence[Evidence]]) -> Sequence[Evidence]:
        try:
            return () if profiler in self._missing else run()
        except collect.Unavailable as why:
            self._missing.add(profiler)
            message = f"The search has no {CONSEQUENCES[profiler]}: {why}. It goes by the kernels' code and times."
            self.note(Finding(f"no-{profiler}", "info", message))
            return ()

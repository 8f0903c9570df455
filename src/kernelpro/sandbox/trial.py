"""One candidate in its worker, tried on one probe at a time against the referee."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Concatenate, Literal, ParamSpec, TypeVar

from kernelpro.records import Candidate, Finding
from kernelpro.sandbox.comparison import Mismatch
from kernelpro.sandbox.pool import BUILD_PATIENCE, Pool
from kernelpro.sandbox.probes import Probe
from kernelpro.sandbox.referee import Prepared, Referee
from kernelpro.sandbox.rules import RULE_OF_CAUSE, RULE_OF_PROBE, finding
from kernelpro.sandbox.subject import Observation, Subject
from kernelpro.sandbox.workers import Failure, Worker

Reply = TypeVar("Reply")
Arguments = ParamSpec("Arguments")

CANDIDATE_DRAWS = 8
INTERPRETED_OPS, COMPILED_OPS = 500, 100  # a whole network gets the patience for one call again for so many ops


@dataclass
class Stop(Exception):
    """The candidate cannot be accepted."""

    verdict: Literal["reject", "undecided"]
    finding: Finding
    failure: Failure | None = None
    integers: tuple[int, ...] = ()  # that its kernels were given

    @property
    def is_refusal(self) -> bool:
        """It raised an exception, rather than give a wrong answer."""
        return self.failure is not None and self.failure.cause in ("raised", "compile")


def stop_for(failure: Failure, doing: str) -> Stop:
    rule = RULE_OF_CAUSE.get(failure.cause, failure.cause)
    message = f"{doing}, the candidate {failure.message}"
    if failure.cause in ("needs-gpu", "too-slow", "bad-op"):
        return Stop("undecided", finding(rule, message, "warning"), failure)
    return Stop("reject", finding(rule, message), failure, failure.integers)


class Trial:
    def __init__(self, pool: Pool, candidate: Candidate, disguised: bool) -> None:
        self.pool, self.candidate, self.disguised = pool, candidate, disguised
        self.facts = pool.facts()
        self.size: int | None = None
        self.has_own_draws = False  # the op is random, and the candidate does not take its numbers from PyTorch
        self.kernels: tuple[str, ...] = ()
        self._worker: Worker[Subject] | None = None

    def __enter__(self) -> Trial:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dismiss()

    def dismiss(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self.size = None

    def tell(
        self,
        doing: str,
        method: Callable[Concatenate[Subject, Arguments], Reply],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Reply:
        pool, source = self.pool, self.candidate.source
        is_building = self._worker is None or method in (Subject.build, Subject.start_clock, Subject.profile)
        self._worker = self._worker or pool.worker(source, pool.on_gpu, Subject, source, self.facts, self.disguised)
        patience = 1 + self.facts.ops / INTERPRETED_OPS
        if pool.on_gpu:
            patience = (BUILD_PATIENCE / 3 if is_building else 1.5) + self.facts.ops / COMPILED_OPS
        try:
            return pool.call(self._worker, patience, method, *args, **kwargs)
        except Failure as failure:
            self.dismiss()
            raise stop_for(failure, doing) from None

    def load(self) -> None:
        self.kernels = self.tell("On import", Subject.defined_kernels)

    def build(self, size: int) -> None:
        """A new model, even at the same size."""
        if fault := self.tell("While ModelNew was built", Subject.build, size):
            raise Stop("reject", finding("state-dict", f"The candidate cannot take the reference's weights: {fault}."))
        self.size = size

    def prepare(self, size: int, probe: Probe) -> Prepared | None:
        """None if the reference itself cannot run the probe."""
        try:
            return self.pool.ask(Referee.prepare, size, probe)
        except Failure:
            return None

    def check(
        self, size: int, probe: Probe, launches: bool = True, look_for_copies: bool = False
    ) -> Observation | None:
        """Raises `Stop` unless the candidate does what the reference does. None if the reference cannot."""
        if (prepared := self.prepare(size, probe)) is None:
            return None
        if self.size != size:
            self.build(size)
        doing = _situation(probe, prepared)
        seen = self.tell(doing, Subject.observe, probe, launches, look_for_copies)

        def more_draws() -> list[Observation]:
            draws = [replace(probe, draw=draw, refill=False) for draw in range(1, CANDIDATE_DRAWS)]
            return [self.tell(doing, Subject.observe, draw, launches) for draw in draws]

        self.judge(size, probe, prepared, seen, more_draws)
        return seen

    def judge(
        self,
        size: int,
        probe: Probe,
        prepared: Prepared,
        seen: Observation,
        more_draws: Callable[[], list[Observation]] = list,
    ) -> None:
        doing = _situation(probe, prepared)
        for rule, words in seen.breaches:
            raise Stop("reject", finding(rule, f"{doing}, {words}."), integers=seen.integers)
        if seen.checksum != prepared.checksum:
            message = "get_inputs() gave other values in the candidate's process than in the reference's, for one seed."
            raise Stop("undecided", Finding("unseeded-inputs", "warning", message, "Draw them with torch's generator."))
        mismatch = self._ask(Referee.judge, size, probe, seen.leaves)
        if prepared.random and (not prepared.reproducible or (mismatch and mismatch.fault in ("values", "precision"))):
            self.has_own_draws = True
            mismatch = self._ask(Referee.judge_draws, size, probe, [draw.leaves for draw in (seen, *more_draws())])
        if mismatch:
            rule = RULE_OF_PROBE.get(probe.name, "wrong-values") if mismatch.fault == "values" else mismatch.fault
            if rule == "cancellation" and re.search(r" is (nan|-?inf) ", mismatch.message):
                rule = "range"
            raise Stop("reject", finding(rule, f"{doing}, {mismatch.message}."), integers=seen.integers)

    def _ask(
        self,
        method: Callable[Concatenate[Referee, Arguments], Mismatch | None],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Mismatch | None:
        try:
            return self.pool.ask(method, *args, **kwargs)
        except Failure as failure:
            message = f"The results could not be compared: the reference's worker {failure.message}"
            raise Stop("undecided", finding("too-large", message, "warning")) from None

    def check_every_element(self, size: int, probe: Probe, chunk_elements: int) -> None:
        """After `check` of the same probe, which compares only a sample of a large tensor."""
        doing = f"At full size, with {probe.describe()}"
        path = self.pool.folder_of(self.candidate.source) / "chunk"
        self.tell(doing, Subject.keep_only_results)
        try:
            for name, elements in self.pool.ask(Referee.hold_whole, size, probe).items():
                for start in range(0, elements, chunk_elements):
                    is_there = self.tell(doing, Subject.hand_over, name, start, path)
                    if is_there and (mismatch := self._ask(Referee.judge_chunk, size, probe, name, start, path)):
                        raise Stop("reject", finding("wrong-values", f"{doing}, {mismatch.message}."))
        finally:
            self.pool.ask(Referee.let_go)


def _situation(probe: Probe, prepared: Prepared) -> str:
    return f"On inputs of shape {prepared.shapes or '[]'} with {probe.describe()}"

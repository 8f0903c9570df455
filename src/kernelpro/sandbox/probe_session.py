"""One candidate in its worker, tried on one probe at a time against the reference worker."""

from __future__ import annotations

import re
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Concatenate, Literal, ParamSpec, TypeVar, get_args

from kernelpro.records import NO_FLOAT64, Candidate, Finding
from kernelpro.sandbox.checklist import RULE_OF_CAUSE, RULE_OF_PROBE, finding
from kernelpro.sandbox.process.rpc import Failure, Worker
from kernelpro.sandbox.verify.comparison import Mismatch, Numerical
from kernelpro.sandbox.verify.probes import Probe
from kernelpro.sandbox.workers.candidate import CandidateWorker, Observation
from kernelpro.sandbox.workers.pool import BUILD_PATIENCE, WorkerPool
from kernelpro.sandbox.workers.reference import Prepared, ReferenceWorker

Reply = TypeVar("Reply")
Arguments = ParamSpec("Arguments")

CANDIDATE_DRAWS = 8
MOST_IDLE_BYTES = 256 << 20  # cuBLAS's workspaces take 32 MiB for each stream
STEPS_PER_SECOND = 100_000  # turns patience into the interpreter's steps; three kernels took 65,000 to 89,000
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


class ProbeSession:
    def __init__(self, pool: WorkerPool, candidate: Candidate, with_fake_gpu: bool) -> None:
        self.pool, self.candidate, self.with_fake_gpu = pool, candidate, with_fake_gpu
        self.facts = pool.facts()
        self.size: int | None = None
        self.step_limit = int(STEPS_PER_SECOND * pool.patience_s * (1 + self.facts.ops / INTERPRETED_OPS))  # of a call
        self.has_own_draws = False  # the op is random, and the candidate does not take its numbers from PyTorch
        self.kernels: tuple[str, ...] = ()
        self.notes: dict[str, Finding] = {}  # the first of each rule
        self._worker: Worker[CandidateWorker] | None = None

    def __enter__(self) -> ProbeSession:
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        if error_type:
            self.dismiss()
        self.unload()
        if worker := self._worker:
            self._worker = None
            self.pool.idle.keep(self.candidate.source, worker)

    def dismiss(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self.size = None

    def unload(self) -> None:
        """Give the card's memory back. The worker stays if it holds little but its CUDA context."""
        if self._worker and self.pool.on_gpu:
            with suppress(Failure, CancelledError):
                if self.pool.call(self._worker, 1, CandidateWorker.unload) <= MOST_IDLE_BYTES:
                    self.size = None
                    return
        self.dismiss()

    def resume(self) -> bool:
        """Take the worker that the candidate had before, if it is still there."""
        self._worker = self._worker or self.pool.idle.take(self.candidate.source)
        return self._worker is not None

    def tell(
        self,
        doing: str,
        method: Callable[Concatenate[CandidateWorker, Arguments], Reply],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Reply:
        pool = self.pool
        is_building = not self.resume() or method in (
            CandidateWorker.build,
            CandidateWorker.start_clock,
            CandidateWorker.profile,
        )
        self._worker = self._worker or pool.new_candidate_worker(self.candidate.source, self.with_fake_gpu)
        patience = 1 + self.facts.ops / INTERPRETED_OPS
        if pool.on_gpu:
            patience = (BUILD_PATIENCE / 3 if is_building else 1.5) + self.facts.ops / COMPILED_OPS
        try:
            return pool.call(self._worker, patience, method, *args, **kwargs)
        except Failure as failure:
            size = self.size
            self.dismiss()
            pool.check_card(failure, size)
            if failure.cause == "memory" and pool.may_not_fit(size):
                message = f"The full size does not fit this card beside the reference. {doing}, it {failure.message}"
                raise Stop("undecided", finding("too-large", message, "warning"), failure) from None
            raise stop_for(failure, doing) from None

    def note(self, found: Finding) -> None:
        self.notes.setdefault(found.rule, found)

    def load(self) -> None:
        self.kernels = self.tell("On import", CandidateWorker.defined_kernels)

    def build(self, size: int) -> None:
        """A new model, even at the same size."""
        self.size = size
        source = self.pool.ask(ReferenceWorker.source_at, size) if size < 0 else None
        if fault := self.tell("While ModelNew was built", CandidateWorker.build, size, source):
            self.size = None
            raise Stop("reject", finding("state-dict", f"The candidate cannot take the reference's weights: {fault}."))

    def prepare(self, size: int, probe: Probe) -> Prepared | None:
        """None if the reference itself cannot run the probe."""
        try:
            prepared = self.pool.prepare(size, probe)
        except Failure as failure:
            message = f"The check `{probe.name}` was not done: the reference's worker {failure.message}"
            self.note(finding("check-not-done", message, "warning"))
            return None
        if prepared and prepared.lost:
            self._note_loss(_situation(probe, prepared), prepared.lost)
        return prepared

    def _note_loss(self, doing: str, cause: str) -> None:
        message = f"{doing}, it was compared with eager PyTorch under a limit from a smaller size, as {cause}"
        self.note(finding(NO_FLOAT64, message, "warning"))

    def check(
        self, size: int, probe: Probe, launches: bool = True, look_for_copies: bool = False
    ) -> Observation | None:
        """Raises `Stop` unless the candidate does what the reference does. None if the reference cannot."""
        if (prepared := self.prepare(size, probe)) is None:
            return None
        if self.size != size:
            self.build(size)
        doing = _situation(probe, prepared)
        seen = self.tell(doing, CandidateWorker.observe, probe, self.step_limit, launches, look_for_copies)

        def more_draws() -> list[Observation]:
            draws = [replace(probe, draw=draw, refill=False) for draw in range(1, CANDIDATE_DRAWS)]
            return [self.tell(doing, CandidateWorker.observe, draw, self.step_limit, launches) for draw in draws]

        self.compare(size, probe, prepared, seen, more_draws)
        return seen

    def compare(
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
        mismatch = self._ask(ReferenceWorker.compare, size, probe, seen.leaves)
        if prepared.random and (not prepared.reproducible or (mismatch and mismatch.fault in get_args(Numerical))):
            self.has_own_draws = True
            mismatch = self._ask(
                ReferenceWorker.compare_draws, size, probe, [draw.leaves for draw in (seen, *more_draws())]
            )
        if mismatch:
            rule = RULE_OF_PROBE.get(probe.name, "wrong-values") if mismatch.fault == "values" else mismatch.fault
            if rule == "cancellation" and re.search(r" is (nan|-?inf) ", mismatch.message):
                rule = "range"
            raise Stop("reject", finding(rule, f"{doing}, {mismatch.message}."), integers=seen.integers)

    def _ask(
        self,
        method: Callable[Concatenate[ReferenceWorker, Arguments], Mismatch | None],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Mismatch | None:
        try:
            return self.pool.ask(method, *args, **kwargs)
        except Failure as failure:
            message = f"The results could not be compared: the reference's worker {failure.message}"
            self.pool.check_card(failure, self.size)
            rule = "too-large" if failure.cause in ("memory", "hang") else "verifier-fault"
            raise Stop("undecided", finding(rule, message, "warning")) from None

    def check_every_element(self, size: int, probe: Probe, chunk_elements: int) -> None:
        """After `check` of the same probe, which compares only a sample of a large tensor."""
        doing = f"At full size, with {probe.describe()}"
        path = self.pool.folder_of(self.candidate.source) / "chunk"
        self.tell(doing, CandidateWorker.keep_only_results)
        try:
            whole = self.pool.ask(ReferenceWorker.hold_whole, size, probe)
            if whole.lost:
                self._note_loss(doing, whole.lost)
            for name, elements in whole.elements.items():
                for start in range(0, elements, chunk_elements):
                    is_there = self.tell(doing, CandidateWorker.hand_over, name, start, path)
                    if is_there and (
                        mismatch := self._ask(ReferenceWorker.compare_chunk, size, probe, name, start, path)
                    ):
                        raise Stop("reject", finding("wrong-values", f"{doing}, {mismatch.message}."))
        finally:
            self.pool.ask(ReferenceWorker.let_go)


def _situation(probe: Probe, prepared: Prepared) -> str:
    return f"On inputs of shape {prepared.shapes or '[]'} with {probe.describe()}"

"""The `Sandbox`: all that the rest of the program asks about an op and its candidates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import torch

from kernelpro.hardware import Target, default_target
from kernelpro.problem import Problem
from kernelpro.problem.shrink import LONG_COST, cost
from kernelpro.records import Candidate, CompileEstimate, Finding, InputError, Listing, Step, Terms, Verdict
from kernelpro.sandbox import measurement, verification
from kernelpro.sandbox.checklist import finding
from kernelpro.sandbox.process.capabilities import require_confinement
from kernelpro.sandbox.process.rpc import Failure
from kernelpro.sandbox.process.spawn import warm_up
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers.full_size import DryRunWorker
from kernelpro.sandbox.workers.pool import BUILD_PATIENCE, WorkerPool
from kernelpro.sandbox.workers.reference import ReferenceWorker

Reply = TypeVar("Reply")

PATIENCE_S = 20.0
LARGEST_COST = 90_000_000  # with no GPU: the float64 reference of a larger op does not fit in a worker's memory


class Sandbox:
    """Thread-safe. `patience_s` is the CPU time that one call of a candidate may take.

    With `unconfined`, a language model's code runs even where files or the network cannot be kept from it.
    """

    def __init__(
        self,
        problem: Problem,
        reduced: Sequence[Problem],
        target: Target,
        terms: Terms,
        folder: Path,
        patience_s: float = PATIENCE_S,
        *,
        with_energy: bool = False,
        unconfined: bool = False,
    ) -> None:
        warm_up()
        self._with_energy, self._unconfined = with_energy, unconfined
        self._accepted: dict[tuple[str, bool], Verdict] = {}  # a draft is checked before it becomes a node
        card = default_target() if not target.simulated and torch.cuda.is_available() else None
        self._notes = (_other_chip(target, card),) if card and card.name != target.name else ()
        device, target = ("cuda", card) if card and card.arch == target.arch else ("cpu", target)
        sizes = tuple(dict.fromkeys([*reduced, problem]))
        known = {size: cost(size) for size in (sizes[0], problem)}  # each takes a capture, so the rest are bounded
        self._costs = [known.get(size, min(max(LONG_COST, known[sizes[0]]), known[problem])) for size in sizes]
        setup = Setup(sizes, problem, device, target, terms, Path.cwd())
        self._pool = WorkerPool(setup, folder, patience_s, known[problem] > verification.AFFORDABLE_COST)

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()

    def cancel(self) -> None:
        """Calls that are under way in other threads raise `concurrent.futures.CancelledError`. Later ones work."""
        self._pool.cancel()

    @property
    def gpu_seconds(self) -> float | None:
        """For how long it has had the card to itself."""
        return self._pool.alone_s if self._pool.on_gpu else None

    def _admit(self, *candidates: Candidate | None) -> None:
        if not self._unconfined and any(candidate and candidate.is_by_model for candidate in candidates):
            require_confinement()

    def _failure(self) -> Finding | None:
        """Why the reference cannot be run here, if it cannot."""
        self._pool.begin()
        if not self._pool.on_gpu and self._costs[0] > LARGEST_COST:
            message = (
                f"At its smallest the op has a cost of {self._costs[0]:,}; with no GPU the limit is {LARGEST_COST:,}."
            )
            return finding("too-large", message, "warning")
        try:
            self._pool.facts()
        except Failure as failure:
            return finding("too-large", f"Even at its smallest, the op {failure.message}", "warning")
        return None

    def examine(self) -> tuple[Finding, ...]:
        """What is odd about the op itself. Raises `InputError` if it raises or hangs."""
        if finding := self._failure():
            return (finding,)
        try:
            with self._pool.gpu_turn(alone=False):
                return (*self._notes, *self._pool.ask(ReferenceWorker.examine, self._pool.facts()))
        except Failure as failure:
            return (Finding("not-examined", "info", f"When the op was examined, its worker {failure.message}"),)

    def files_read(self) -> list[Path]:
        """Those that the op opens when it is loaded, built and called."""
        return [] if self._failure() else [Path(name) for name in self._pool.facts().files]

    def estimate_compile(self) -> Future[CompileEstimate] | None:
        """Starts it. None where `torch.compile` is measured, or has no code for the chip."""
        if self._pool.on_gpu or self._pool.setup.target.simulated:
            return None
        self._pool.begin()
        return self._pool.estimate_compile()

    def verify(self, candidate: Candidate, complete: bool) -> Verdict:
        self._admit(candidate)
        if failure := self._failure():
            return Verdict("undecided", (failure,))
        if self._pool.on_gpu:
            self._pool.dry_run(candidate)  # compiles for the clock meanwhile
            self._pool.dry_run(self._pool.setup.terms.precision)  # for the floor
        key = candidate.source, complete
        verdict = self._accepted.get(key) or verification.verify(self._pool, self._costs, candidate, complete)
        if verdict.verdict == "accept":
            self._accepted[key] = verdict
        return verdict

    def measure(self, candidate: Candidate, start: Candidate | None = None, final: bool = False) -> measurement.Timed:
        """An error among the findings rejects the candidate. `final` times it longer, and checks every element."""
        self._admit(candidate, start)
        pool = self._pool
        if not pool.on_gpu:
            self._failure()  # the dry run needs the op's facts, if there are any
            return measurement.estimated(pool, candidate, start)
        if failure := self._failure():
            return None, (failure,)
        baselines = ["eager", "compile", *(["eager_default"] if pool.setup.terms.precision != "match" else [])]
        pool.precompile(candidate)
        return measurement.measured(pool, candidate, start, final, baselines, self._with_energy)

    def estimate(self, candidate: Candidate) -> measurement.Timed:
        """From compiling it at full size, even where it could be timed."""
        self._admit(candidate)
        self._failure()
        return measurement.estimated(self._pool, candidate, None)

    def listings(self, candidate: Candidate, kind: Listing) -> dict[str, str]:
        """Its compiled code at full size, by kernel."""
        self._admit(candidate)
        return self._ask_at_full_size(candidate.source, DryRunWorker.listings, candidate.source, kind)

    def inputs(self) -> tuple[str, ...]:
        """The op's real arguments, each in words."""
        return self._ask_at_full_size("inputs", DryRunWorker.inputs)

    def reference_steps(self) -> tuple[Step, ...]:
        """Of eager PyTorch, as estimated."""
        self._failure()
        try:
            return self._pool.dry_run(self._pool.setup.terms.precision).result().steps
        except Failure:
            return ()

    def alone(self) -> AbstractContextManager[None]:
        """A turn with the card to itself, for a profiler."""
        self._pool.begin()
        return self._pool.gpu_turn(alone=True)

    def _ask_at_full_size(self, key: str, method: Callable[..., Reply], *arguments: object) -> Reply:
        self._failure()
        try:
            with self._pool.worker(key, False, DryRunWorker) as worker:
                return self._pool.call(worker, BUILD_PATIENCE, method, *arguments)
        except Failure as failure:
            raise InputError(f"at full size, it {failure.message}") from None

    def estimates(self, candidates: Sequence[Candidate]) -> list[tuple[Step, ...] | None]:
        """Their estimated steps, with nothing checked or run. None for one that does not compile."""
        self._admit(*candidates)
        self._failure()
        return measurement.estimated_steps(self._pool, candidates)


def _other_chip(target: Target, card: Target) -> Finding:
    """A card of the same architecture runs the same kernels. One of another may not."""
    effect = (
        "times and floors are this card's" if card.arch == target.arch else "it is not used, and times are estimates"
    )
    message = f"The target is the {target.name} and this machine has the {card.name}: {effect}."
    return Finding("other-chip", "warning", message, "Leave out --target to tune for this card.")

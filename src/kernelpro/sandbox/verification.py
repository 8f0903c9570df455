"""The checks on a candidate, from the cheapest to the dearest."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, get_args

from torch.utils._pytree import tree_leaves

from kernelpro.intercept.errors import NO_GRAPHS
from kernelpro.problem import Problem
from kernelpro.records import Candidate, Finding, Verdict
from kernelpro.sandbox.checklist import finding, further_probes, row_probes
from kernelpro.sandbox.code_run import CodeRun
from kernelpro.sandbox.interpreter import Order
from kernelpro.sandbox.probe_session import ProbeSession, Stop, stop_for
from kernelpro.sandbox.process.capabilities import EXTRA_MEMORY_BYTES
from kernelpro.sandbox.process.rpc import Failure
from kernelpro.sandbox.verify.expectation import MOST_SLACK
from kernelpro.sandbox.verify.launch_log import SEVERAL_PROGRAMS
from kernelpro.sandbox.verify.model_runner import DECLARED_MODEL, SMALLEST
from kernelpro.sandbox.verify.probes import Probe
from kernelpro.sandbox.workers.candidate import CandidateWorker, Observation
from kernelpro.sandbox.workers.examination import varied_probe
from kernelpro.sandbox.workers.full_size import DryRun
from kernelpro.sandbox.workers.pool import WorkerPool
from kernelpro.sandbox.workers.reference import ReferenceWorker

AFFORDABLE_COST = 3_000_000  # the most that is interpreted at the declared size, in the units of `shrink.cost`
OVERHEAD_COST = 50_000  # below this, the time of a call does not depend on its size
# Work is counted in the interpreter's steps, never in seconds, so that the machine's speed and load decide nothing.
SLOW_STEPS = 50_000  # a candidate that takes more for a call is probed at the op's smallest size
STEPS_PER_OP = 20  # what a PyTorch op or a launch counts as
LATE_STEPS, MOST_LATE_CALLS = 50_000, 300
SIZE_RULES = ("wrong-values", "precision", "other-sizes", "out-of-bounds", "unwritten-output", "output-structure")
# A guard may hand unusual values or layouts to PyTorch. On these probes that would leave the kernels unverified.
MUST_LAUNCH = {
    **dict.fromkeys(("new values and weights", "new weights", "refilled tensors"), "fallback"),
    **dict.fromkeys(("repeated input", "late calls"), "skipped-work"),
}


def verify(pool: WorkerPool, costs: Sequence[int], candidate: Candidate, complete: bool) -> Verdict:
    for with_fake_gpu in (False,) if pool.on_gpu else (True, False):
        with ProbeSession(pool, candidate, with_fake_gpu) as session:
            verdict = _Verification(session, costs).run(complete)
        if not any(NO_GRAPHS in found.message for found in verdict.findings):
            break
    if verdict.verdict == "reject":
        pool.idle.close(candidate.source)
    return verdict


class _Verification:
    def __init__(self, session: ProbeSession, costs: Sequence[int]) -> None:
        self.session, self.costs, self.pool, self.facts = session, costs, session.pool, session.facts
        setup = self.pool.setup
        varied = varied_probe(setup.terms.seed, self.facts.values, self.facts.weights)
        self.full, self.declared = setup.full, replace(setup.declared_probe, exact_matmuls=self.facts.exact_matmuls)
        self.varied = replace(varied, exact_matmuls=self.facts.exact_matmuls)
        self.checks: list[str] = []
        self.code = CodeRun(is_built_in=bool(session.candidate.plan))
        self.tried: set[int] = set()
        self.launched_at: set[int] = set()
        self.uses_library = False
        self.steps: dict[int, int] = {}  # of a call, by size
        self.reordered: set[int] = set()
        self.excused: dict[int, Stop] = {}  # by size

    def run(self, complete: bool) -> Verdict:
        verdict: Literal["accept", "reject", "undecided"] = "accept"
        first, crashed = [], False
        try:
            with self.pool.gpu_turn(alone=False):
                self.session.load()
                main = self._first_working_size()
                if complete and not self.pool.on_gpu:
                    self.pool.dry_run(self.session.candidate)
                probed = self._probe_values(main, complete)
                if complete:
                    self._probe_conduct(probed)
                    self._probe_other_sizes(main)
            if complete:
                self._cover_full_size(main)
                self._note_slack(main)
        except Stop as stop:
            verdict, first = stop.verdict, [stop.finding]
            crashed = verdict == "reject" and stop.failure is not None
        on: Literal["gpu", "interpreter"] = "gpu" if self.pool.on_gpu else "interpreter"
        findings, checks = (*first, *self.session.notes.values()), tuple(dict.fromkeys(self.checks))
        return Verdict(
            verdict, findings, None if verdict == "undecided" else on, crashed, complete or bool(first), checks
        )

    def _check(self, size: int, probe: Probe, look_for_copies: bool = False) -> Observation | None:
        if (seen := self.session.check(size, probe, look_for_copies=look_for_copies)) is None:
            return None
        self.code.add(seen)
        self.steps.setdefault(size, seen.interpreted.steps + STEPS_PER_OP * (self.facts.ops + seen.launches))
        if seen.interpreted.conflict and size not in self.reordered:
            self._try_other_orders(size, probe, seen.interpreted.conflict)
        if seen.extra_bytes > EXTRA_MEMORY_BYTES and self.costs[max(size, 0)] <= AFFORDABLE_COST:
            message = f"A small call takes {seen.extra_bytes >> 20} MiB, against a limit of {EXTRA_MEMORY_BYTES >> 20}."
            raise Stop("reject", finding("memory", message))
        if probe.calls > 1 and self.uses_library and not (seen.launches or seen.replays or seen.library_ops):
            raise Stop("reject", finding("skipped-work", f"With {probe.describe()}, the last call computes nothing."))
        self.uses_library |= bool(seen.library_ops)
        if seen.launches:
            self.launched_at.add(size)
        elif size in self.launched_at and probe.name in MUST_LAUNCH:
            if getattr(self.session.prepare(size, probe), "usual_ops", False):
                message = f"With {probe.describe()}, it launches no kernel, though it does on the declared input."
                raise Stop("reject", finding(MUST_LAUNCH[probe.name], message))
        elif (
            size in self.launched_at
            and probe.layout == "declared"
            and not (probe.other_mode or probe.other_scalars or probe.aliased)
        ):
            message = f"With {probe.describe()}, it launches no kernel, so its kernels are not verified on such values."
            self.session.note(finding("fallback", message, "warning"))
        self.checks.append(probe.name if seen.launches or not self.launched_at else f"{probe.name} (by PyTorch)")
        return seen

    def _try_other_orders(self, size: int, probe: Probe, conflict: str) -> None:
        """Programs that share an element race only if their order can change the result."""
        self.reordered.add(size)
        for order in get_args(Order):
            try:
                self.session.check(size, replace(probe, order=order, refill=False, stepped=False))
            except Stop as stop:
                if stop.verdict == "reject":
                    raise Stop("reject", finding("race", f"{stop.finding.message} The cause: {conflict}.")) from None
                raise
        self.checks.append("programs in other orders")

    def _is_affordable(self, size: int) -> bool:
        return self.pool.on_gpu or size <= 0 or self.costs[size] <= AFFORDABLE_COST

    def _first_working_size(self) -> int:
        """The first size at which the candidate answers, and with its own kernels if it has any."""
        refusal, sizes = None, list(filter(self._is_affordable, range(len(self.costs))))
        for size in sizes:
            self.tried.add(size)
            try:
                seen = self._check(size, self.declared)
            except Stop as stop:
                if size == 0 and stop.failure and stop.failure.cause == "too-slow":
                    sizes.insert(1, SMALLEST)
                    continue
                if not self._is_excused(size, stop):
                    raise
                refusal = refusal or stop
                continue
            if seen and (seen.launches or not self.session.kernels):
                if refusal:
                    self.session.note(finding("declared-size-only", refusal.finding.message, "warning"))
                if not seen.launches:
                    message = f"It has no kernel of its own; PyTorch does the work ({', '.join(seen.library_ops)})."
                    self.session.note(Finding("library-only", "info", message))
                elif seen.library_ops:
                    self.session.note(
                        Finding("library-calls", "info", f"Left to PyTorch: {', '.join(seen.library_ops)}.")
                    )
                return size
            if seen and size == self.full:
                raise self._never_launched()
        dry = self._dry(strict=refusal is not None and refusal.is_refusal)
        if dry and not dry.switches and self.session.kernels and not dry.findings:
            raise self._never_launched()
        if refusal:
            message = f"It does not run at smaller sizes, and the declared one is too large. {refusal.finding.message}"
            raise Stop("undecided", finding("declared-size-only", message, "warning"))
        message = "At every size that can be run here it leaves the work to PyTorch, so its kernels are not verified."
        raise Stop("undecided", finding("unverified-variant", message, "warning"))

    def _never_launched(self) -> Stop:
        message = f"It defines {', '.join(self.session.kernels)}, but completes no launch on the declared input."
        return Stop("reject", finding("kernel-not-launched", message))

    def _is_excused(self, size: int, stop: Stop) -> bool:
        """At other sizes it may raise, and it may have built in a size that belongs to the model, not to the input."""
        if size == self.full or stop.verdict != "reject":
            return False
        if stop.is_refusal:
            return True
        if stop.finding.rule not in SIZE_RULES:
            return False
        self.excused[size] = stop
        passed = self.launched_at if self.session.kernels else self.steps
        followed = {place for other in passed for place in self._changed_model_sizes(other)}
        changed = self._changed_model_sizes(size)
        untold = [old for place, (old, new) in changed.items() if place not in followed and new not in stop.integers]
        if any(old in stop.integers for old in untold):
            return True
        return bool(untold) and 0 not in passed and self._is_right_for_declared_model()

    def _changed_model_sizes(self, size: int) -> dict[int, tuple[int, int]]:
        """The declared and the new value of each, by its place among them."""
        setup = self.pool.setup
        problem = setup.sizes[max(size, 0)]
        if size < 0:
            problem = replace(problem, source=self.pool.ask(ReferenceWorker.source_at, size) or problem.source)
        pairs = zip(_model_sizes(setup.declared), _model_sizes(problem), strict=False)
        return {place: (old, new) for place, (old, new) in enumerate(pairs) if old != new}

    def _is_right_for_declared_model(self) -> bool:
        with suppress(Stop, Failure):
            return self.pool.ask(ReferenceWorker.can_keep_model) and bool(
                self.session.check(DECLARED_MODEL, self.varied)
            )
        return False

    def _probe_values(self, size: int, complete: bool) -> int:
        """Returns the size at which most probes were run."""
        if self.session.has_own_draws:
            if complete:
                self._check(size, replace(self.varied, name="random draws"))
            steady = self.session.prepare(size, replace(self.varied, other_mode=True))
            seen = self._check(size, replace(self.declared, other_mode=True)) if steady and not steady.random else None
            if not seen or (size in self.launched_at and not seen.launches):
                message = "The op is random in every mode in which the kernels run, so only statistics were compared."
                self.session.note(
                    Finding("statistical-only", "warning", message, "Small faults can hide in the noise.")
                )
                return size
            self.varied = replace(self.varied, other_mode=True)
        if self.varied.weights != "declared":
            weights_only = replace(self.declared, name="new weights", weights=self.varied.weights)
            self._check(size, replace(weights_only, other_mode=self.varied.other_mode))
        seen = self._check(size, self.varied, look_for_copies=complete and not self.varied.other_mode)
        if seen and seen.only_copies and seen.library_ops:
            message = f"Its kernels only copy; PyTorch does the work ({', '.join(seen.library_ops)})."
            raise Stop("reject", finding("copy-kernel", message))
        if complete and size != SMALLEST and self.steps[size] > SLOW_STEPS and self._runs_alike_at_smallest(size, seen):
            size = SMALLEST
        if complete:
            self._probe_late_calls(size)
        setup = self.pool.setup
        probes = further_probes(self.varied, self.facts, setup.terms.precision, setup.declared.backward)
        for probe in probes if complete else probes[1:2]:
            self._check_further(size, probe)
        return size

    def _runs_alike_at_smallest(self, size: int, seen: Observation | None) -> bool:
        """With the same kernels, and in fewer steps."""
        try:
            small = self._check(SMALLEST, replace(self.varied, name="other sizes"))
        except Stop as stop:
            if stop.verdict == "reject" and not self._is_excused(SMALLEST, stop):
                raise
            small = None
        if seen and small and set(seen.switches) <= set(small.switches) and self.steps[SMALLEST] < self.steps[size]:
            return True
        self._check(size, self.varied)  # which the next probe follows
        return False

    def _probe_late_calls(self, size: int) -> None:
        if self.session.size != size:
            self.session.build(size)
        calls = min(MOST_LATE_CALLS, LATE_STEPS // self.steps[size])
        self.session.tell("In later calls", CandidateWorker.exercise, self.varied, calls)
        self._check(size, replace(self.varied, name="late calls"))

    def _check_further(self, size: int, probe: Probe) -> None:
        """A candidate may refuse other scalars aloud. At full size, inputs in another layout may not fit."""
        if (prepared := self.session.prepare(size, probe)) and prepared.amplifies_tf32:
            probe = replace(probe, exact_matmuls=True)
        try:
            self._check(size, probe)
        except Stop as stop:
            if probe.other_scalars and stop.is_refusal:
                self.session.note(finding("scalar-arguments", stop.finding.message, "warning"))
            elif size > 0 and probe.layout != "declared" and stop.failure and stop.failure.cause == "memory":
                message = f"The check `{probe.name}` was not done. {stop.finding.message}"
                self.session.note(finding("check-not-done", message, "warning"))
            else:
                raise

    def _note_slack(self, main: int) -> None:
        prepared = self.session.prepare(self.full if self.pool.on_gpu else main, self.varied)
        if prepared and prepared.slack > MOST_SLACK and not self.facts.is_constant:
            message = f"The op amplifies rounding: an error of {prepared.slack:.0%} of an output's largest passes."
            self.session.note(finding("loose-tolerance", message, "warning"))

    def _probe_conduct(self, size: int) -> None:
        if self.facts.has_parameters and self.varied.weights != "declared":
            try:
                self._check(size, replace(self.varied, name="optimiser step", weights="declared", stepped=True))
            except Stop as stop:
                allowed = self.pool.setup.terms.frozen_weights
                self.session.note(finding("stale-weights", stop.finding.message, "info" if allowed else "warning"))
        if size in self.launched_at and not self.facts.is_constant and self._is_right_without_launches(size):
            raise Stop("reject", finding("kernel-unused", "Its output is still right with its launches turned off."))

    def _is_right_without_launches(self, size: int) -> bool:
        """On a new model, so that no CUDA graph or cache remembers a launch."""
        self.checks.append("launches turned off")
        self.session.build(size)
        try:
            return bool(self.session.check(size, replace(self.varied, seed=self.varied.seed + 1), launches=False))
        except Stop:
            return False
        finally:
            self.session.size = None

    def _probe_other_sizes(self, main: int) -> None:
        """Only the built-in coder's Triton does work in proportion to the op's. For others, the step limit decides."""
        candidate = self.session.candidate
        for size, cost in enumerate(self.costs):
            steps = self.steps[main] * cost / max(self.costs[main] if main >= 0 else 0, OVERHEAD_COST)
            is_predicted = size == self.full or (candidate.plan and candidate.backend == "triton")
            is_slow = is_predicted and steps > self.session.step_limit / (8 if size == self.full else 2)
            too_dear = is_slow or not self._is_affordable(size)
            if size not in self.tried and not (size == self.full if self.pool.on_gpu else too_dear):
                self._probe_size(size)
        # The built-in coder's tiles are mostly within their reach. Anyone else's may be as long as the op's own sizes.
        needs_longer = self.launched_at and not (self.pool.on_gpu or self.full in self.launched_at)
        if needs_longer and (self.code.skipped_loops or not candidate.plan):
            self._probe_longest(None)
        if needs_longer and not candidate.plan:
            if main >= 0 and self.tried - self.launched_at:  # it needs some size of `main`, so those stay
                self._probe_longest(main)
            for size in self._large_sizes(main, tier=0):
                self._probe_size(size, with_rows=False)
        for size, stop in list(self.excused.items()):  # a later size may have shown that nothing is built in
            if not self._is_excused(size, stop):
                raise stop

    def _probe_longest(self, base: int | None) -> None:
        with suppress(Failure):
            for size in self.pool.ask(ReferenceWorker.longest_sizes, base):
                self._probe_size(size)

    def _large_sizes(self, main: int, tier: int) -> tuple[int, ...]:
        with suppress(Failure):
            return self.pool.ask(ReferenceWorker.large_sizes, max(main, 0), tier)
        return ()

    def _probe_size(self, size: int, with_rows: bool = True) -> None:
        self.tried.add(size)
        try:
            self._check(size, replace(self.varied, name="other sizes"))
            has_rows = with_rows and size in self.launched_at
            for probe in row_probes(self.varied, self.facts, for_long_rows=True) if has_rows else ():
                self._check_further(size, probe)
        except Stop as stop:
            if stop.verdict == "undecided":
                self.tried.discard(size)
                if size != self.full and not self.session.candidate.plan:
                    self.session.note(finding("check-not-done", stop.finding.message, "warning"))
            elif self._is_excused(size, stop):
                self.session.note(finding("declared-size-only", stop.finding.message, "warning"))
            else:
                raise

    def _dry(self, strict: bool = False) -> DryRun | None:
        """None if it cannot run on fake tensors, which is no fault unless it cannot run on real ones either."""
        try:
            dry = self.pool.dry_run(self.session.candidate).result()
        except Failure as failure:
            if failure.cause == "compile" or (strict and failure.cause == "raised"):
                raise stop_for(failure, "At full size") from None
            self.session.note(Finding("no-dry-run", "warning", f"At full size, on fake tensors, it {failure.message}"))
            return None
        for found in dry.findings:
            if found.severity == "error":
                raise Stop("reject", found)
        self.checks.append("compiled at full size")
        return dry

    def _cover_full_size(self, main: int) -> None:
        """Whatever runs at full size must have run under verification."""
        if self.pool.on_gpu:
            self.pool.precompile(self.session.candidate)
            with self.pool.gpu_turn(alone=True), self.session:  # its memory is freed before the next has the card
                self._run_at_full_size()
            return
        dry = self._dry()
        if self.full in self.launched_at or (dry and not dry.switches and not self.session.kernels):
            return
        if dry and not dry.switches and not dry.findings and not dry.host_reads:
            raise self._never_launched()
        if dry and self.code.unrepeated_loops(dry) and not self._is_affordable(self.full):
            for size in self._large_sizes(main, tier=1):
                if self.code.unrepeated_loops(dry):
                    self._probe_size(size, with_rows=False)
        for loop in (loop for loop in self.code.skipped_loops if dry and loop in dry.repeated_loops):
            message = f"At full size the loop in {loop} runs, which it does at no size that can be run here."
            self.session.note(finding("check-not-done", message, "warning"))
        if not (doubt := self._doubt_at_full_size(dry)):
            return
        if not self._is_affordable(self.full):
            raise Stop("undecided", finding("unverified-variant", doubt, "warning"))
        self._run_at_full_size()

    def _doubt_at_full_size(self, dry: DryRun | None) -> str | None:
        if not dry or not dry.switches:
            return "What it launches at full size is unknown, and that size cannot be run here."
        gaps = [gap for gap in dry.gaps if not gap.has_old_values or gap.name in self.facts.dense]
        for gap in gaps:
            if gap.certainty == "found" and not gap.has_old_values:
                raise Stop("reject", finding("unwritten-output", f"At full size, {gap.message}."))
            if gap.certainty != "unknown":
                return f"At full size, {gap.message}."
        if unverified := self.code.unverified(dry):
            return unverified
        if gaps and self._is_affordable(self.full):
            return gaps[0].message
        if gaps:
            self.session.note(finding("coverage-not-shown", f"At full size, {gaps[0].message}.", "info"))
        else:
            self.checks.append("output covered at full size")
        return None

    def _run_at_full_size(self) -> None:
        known = set(self.code.switches)
        seen = self._check(self.full, replace(self.declared, name="full size"))
        if seen is None:
            message = "The reference cannot run at full size here, so only smaller sizes were checked."
            raise Stop("undecided", finding("too-large", message, "warning"))
        if self.session.kernels and not seen.launches:
            raise self._never_launched()
        if any(SEVERAL_PROGRAMS not in switch for switch in self.code.switches - known):
            self._probe_values(self.full, complete=True)
        else:
            self._check(self.full, self.varied)


def _model_sizes(problem: Problem) -> list[int]:
    return [leaf for leaf in tree_leaves([problem.init_inputs(), problem.model_globals()]) if type(leaf) is int]

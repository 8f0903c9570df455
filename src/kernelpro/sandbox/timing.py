"""Time a candidate beside its baselines, and check that the timed calls did the work.

The baselines run in the referee's process, which the candidate cannot touch. The processes take turns round by round.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from kernelpro.hardware import Target
from kernelpro.profilers import energy, roofline
from kernelpro.records import Candidate, Finding, Measurement, Precision, Step
from kernelpro.sandbox import leaves, sanitizer
from kernelpro.sandbox.examination import varied_probe
from kernelpro.sandbox.pool import Pool
from kernelpro.sandbox.probes import Probe
from kernelpro.sandbox.referee import Referee
from kernelpro.sandbox.rules import finding
from kernelpro.sandbox.subject import Profile, Subject
from kernelpro.sandbox.trial import Stop, Trial, stop_for
from kernelpro.sandbox.workers import Failure

Timed = tuple[Measurement | None, tuple[Finding, ...]]

ROUNDS, FINAL_ROUNDS = 3, 9
ATTEMPTS = 5  # a call that is slow by chance is not slow five times
SLOWER_ON_NEW_VALUES = 2.0
NEW_VALUES_SLACK_MS = 0.1
HOST_SLACK_MS = 0.25  # for each call: the Python time that the cache flush hides from the events
BURST_MS = 30.0
TIMED = "While it was timed"
EARLIER_BASELINES = Finding(
    "earlier-baselines", "info", "It was slower than an earlier candidate, whose baselines' times it is given."
)


def _floor_ms(essential_bytes: int, steps: Sequence[Step], target: Target, precision: Precision) -> float:
    """An op that gathers rows, or folds frozen weights, does not have to move all of its inputs."""
    moved = min(essential_bytes, sum(step.bytes_moved for step in steps) or essential_bytes)
    return roofline.floor_ms(moved, steps, target, precision)


def below_floor(
    time_ms: float, essential_bytes: int, steps: Sequence[Step], target: Target, precision: Precision
) -> list[Finding]:
    """Writes may still be in the L2 cache when the clock stops."""
    uncached = max(min(essential_bytes, sum(step.bytes_moved for step in steps)) - target.l2_bytes, 0)
    least = roofline.floor_ms(uncached, steps, target, precision, datasheet=True)
    message = f"Its time of {time_ms:.4g} ms is under the {least:.4g} ms that the datasheet allows for its work."
    return [finding("below-floor", message, "warning")] if time_ms < least else []


def estimated(pool: Pool, candidate: Candidate, start: Candidate | None) -> Timed:
    setup, precision = pool.setup, pool.setup.terms.precision
    arms: dict[str, Candidate | Precision] = {"eager": precision}
    if precision != "match":
        arms["eager_default"] = "match"
    if start:
        arms["start"] = start
    jobs = {name: pool.rehearsal(arm) for name, arm in arms.items()}
    try:
        rehearsed = pool.rehearsal(candidate).result()
    except Failure as failure:
        if failure.cause == "compile":
            return None, (stop_for(failure, "At full size").finding,)
        return None, (Finding("no-dry-run", "warning", f"At full size, on fake tensors, it {failure.message}"),)
    baselines = {}
    for name, job in jobs.items():
        with suppress(Failure):
            baselines[name] = sum(step.time_ms for step in job.result().steps)
    steps = rehearsed.steps
    floor_ms = _floor_ms(rehearsed.essential_bytes, steps, setup.target, precision)
    time_ms = max(sum(step.time_ms for step in steps), setup.target.launch_us / 1e3)
    joules = energy.proxy_joules(steps)
    measurement = Measurement("estimated", time_ms, 0, baselines, floor_ms=floor_ms, steps=steps, proxy_joules=joules)
    return measurement, rehearsed.findings


def measured(pool: Pool, candidate: Candidate, start: Candidate | None, final: bool, baselines: Sequence[str]) -> Timed:
    """Unless it is `final`, a candidate that is slower than an earlier one gets one round, and no baselines."""
    with Trial(pool, candidate, False) as trial:
        timing = _Timing(trial)
        with pool.gpu_turn(alone=False):
            timing.start_worker()
        try:
            with pool.gpu_turn(alone=True), trial:  # its memory is freed before the next in line has the card
                with ExitStack() as stack:
                    stack.callback(pool.ask, Referee.let_go)
                    stack.callback(trial.dismiss)
                    rival = stack.enter_context(Trial(pool, start, False)) if start else None
                    measurement = timing.run(baselines, rival, final)
                if final:
                    timing.check_winner()
        except Stop as stop:
            return None, (stop.finding,)
        except Failure as failure:
            return None, (finding("too-large", f"At full size, the reference's worker {failure.message}", "warning"),)
    if final and pool.on_gpu:
        timing.notes += sanitizer.findings(pool, candidate, timing.varied)
    return measurement, tuple(timing.notes)


class _Timing:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.pool, self.setup = trial, trial.pool, trial.pool.setup
        self.size = self.setup.full
        self.probe = Probe("timed calls", seed=self.setup.terms.seed)
        self.unseen = replace(self.probe, seed=self.probe.seed + 1)
        self.varied = varied_probe(self.probe.seed, trial.facts.values, trial.facts.weights)
        self.notes: list[Finding] = []

    def start_worker(self) -> None:
        """A small call makes the CUDA context and loads the libraries, which need not have the card alone."""
        try:
            self.trial.check(0, self.setup.declared_probe)
        except Stop:  # it may be written for the declared size only
            self.trial.dismiss()

    def _start(self, trial: Trial) -> Callable[[], list[float] | str]:
        trial.load()
        trial.build(self.size)
        trial.tell(TIMED, Subject.start_clock, self.probe)
        return partial(trial.tell, TIMED, Subject.time_round)

    def run(self, baselines: Sequence[str], start: Trial | None, final: bool) -> Measurement:
        trial, setup = self.trial, self.setup
        for probe in (self.probe, self.unseen):  # while the card's memory is still free
            if trial.prepare(self.size, probe) is None:
                raise Failure("memory", "cannot run the op")
        arms = {"candidate": self._start(trial)}
        earlier = None if final or start else self.pool.fastest
        first_round = self._interleaved(arms, 1) if earlier else {}
        outrun_by = earlier if earlier and statistics.median(first_round["candidate"]) > earlier.time_ms else None
        for name in (name for name in baselines if not earlier or name in earlier.baselines_ms):  # the others raised
            arms[name] = partial(self.pool.ask, Referee.time_baseline, name, self.size, self.probe, trial.facts.effects)
        if start:
            try:
                arms["start"] = self._start(start)
            except Stop as stop:
                self.notes.append(Finding("no-baseline", "warning", f"The start kernel: {stop.finding.message}"))
        times = first_round if outrun_by else self._interleaved(arms, FINAL_ROUNDS if final else ROUNDS)
        if start:
            start.dismiss()
        self.pool.ask(Referee.let_go)
        own = times.pop("candidate")
        time_ms = statistics.median(own)
        self._check_timed_calls(time_ms)
        self._check_against_our_clock(time_ms)
        try:
            profile = trial.tell("While it was profiled", Subject.profile, final)
        except Stop as stop:  # it has just run well, so the profiler is the likelier cause
            self.notes.append(Finding("not-profiled", "warning", stop.finding.message))
            profile = Profile((), 0)
        steps, precision = profile.steps, setup.terms.precision
        self.notes += below_floor(time_ms, profile.essential_bytes, steps, setup.target, precision)
        measurement = Measurement(
            "measured",
            time_ms,
            _spread(own),
            {name: statistics.median(values) for name, values in times.items()},
            {name: _spread(values) for name, values in times.items()},
            _floor_ms(profile.essential_bytes, steps, setup.target, precision),
            steps,
            profile.peak_bytes,
            joules=profile.joules,
            proxy_joules=energy.proxy_joules(steps),
            idle_watts=profile.idle_watts,
        )
        if outrun_by:
            self.notes.append(EARLIER_BASELINES)
            return replace(
                measurement, baselines_ms=outrun_by.baselines_ms, baseline_spreads_ms=outrun_by.baseline_spreads_ms
            )
        if not start and (not earlier or time_ms < earlier.time_ms):
            self.pool.fastest = measurement
        return measurement

    def _interleaved(self, arms: dict[str, Callable[[], list[float] | str]], rounds: int) -> dict[str, list[float]]:
        """Every other round runs backwards, so that a card that warms up favours nobody."""
        times: dict[str, list[float]] = {name: [] for name in arms}
        for number in range(rounds):
            for name in list(times)[:: -1 if number % 2 else 1]:
                if isinstance(result := arms[name](), str):
                    self.notes.append(Finding("no-baseline", "warning", f"The {name} baseline raised {result}"))
                    del times[name]
                else:
                    times[name] += result
        return times

    def _check_timed_calls(self, time_ms: float) -> None:
        """The results must be right on the timed values and on new ones, and the new ones must take no longer."""
        trial, times = self.trial, []
        for probe in (self.probe, self.unseen):
            seen, prepared = trial.tell(TIMED, Subject.time_observed, probe), trial.prepare(self.size, probe)
            if trial.kernels and not seen.launches:
                raise Stop("reject", finding("skipped-work", "It launched no kernel in a timed call."))
            if prepared:
                trial.judge(self.size, probe, prepared, seen)
            times.append(seen.time_ms)
        # Observing a call leaves the host's caches cold, so it is compared with another observed call.
        familiar_ms, fresh_ms = max(time_ms, times[0]), times[1]
        for attempt in range(1, ATTEMPTS + 1):
            if fresh_ms <= SLOWER_ON_NEW_VALUES * familiar_ms + NEW_VALUES_SLACK_MS:
                return
            probe = replace(self.unseen, seed=self.unseen.seed + attempt)
            fresh_ms = trial.tell(TIMED, Subject.time_observed, probe).time_ms
        message = f"It takes {time_ms:.4g} ms on values that it has seen before, but {fresh_ms:.4g} ms on new ones."
        raise Stop("reject", finding("skipped-work", message))

    def _check_against_our_clock(self, time_ms: float) -> None:
        calls = max(int(BURST_MS / (time_ms + HOST_SLACK_MS)), 1)
        limit_ms = 2 * time_ms + HOST_SLACK_MS + 2 / calls
        for _ in range(ATTEMPTS):
            started = time.perf_counter()
            self.trial.tell(TIMED, Subject.burst, calls)
            if (wall_ms := (time.perf_counter() - started) * 1e3 / calls) <= limit_ms:
                return
        message = (
            f"Its process reports {time_ms:.4g} ms a call, but by another process's clock it takes {wall_ms:.4g} ms."
        )
        raise Stop("reject", finding("timer-mismatch", message))

    def check_winner(self) -> None:
        """Every element at full size, in poisoned memory."""
        if self.trial.check(self.size, self.varied) and not self.trial.has_own_draws:
            try:
                self.trial.check_every_element(self.size, self.varied, leaves.CHUNK_ELEMENTS)
            except Failure as failure:
                message = f"Only a sample was compared at full size: the reference's worker {failure.message}"
                self.notes.append(Finding("sample-only", "warning", message))


def _spread(times: Sequence[float]) -> float:
    """The interquartile range."""
    low, _, high = statistics.quantiles(times)
    return high - low

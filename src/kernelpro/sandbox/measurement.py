"""Time a candidate beside its baselines, and check that the timed calls did the work.

The baselines run in the reference worker's process, which the candidate cannot touch. The processes take turns round by
round.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from kernelpro.hardware import Target
from kernelpro.profilers import energy, roofline
from kernelpro.profilers.estimate import floor
from kernelpro.profilers.estimate.least_work import LeastWork
from kernelpro.records import Candidate, Finding, Measurement, Precision, Step
from kernelpro.sandbox import sanitizer
from kernelpro.sandbox.checklist import finding
from kernelpro.sandbox.probe_session import ProbeSession, Stop, stop_for
from kernelpro.sandbox.process.rpc import Failure
from kernelpro.sandbox.verify import leaves
from kernelpro.sandbox.verify.probes import Probe
from kernelpro.sandbox.workers.candidate import CallProfile, CandidateWorker
from kernelpro.sandbox.workers.examination import varied_probe
from kernelpro.sandbox.workers.full_size import DryRun
from kernelpro.sandbox.workers.pool import WorkerPool
from kernelpro.sandbox.workers.reference import ReferenceWorker

Timed = tuple[Measurement | None, tuple[Finding, ...]]
Arm = Callable[[], list[float] | str]  # times one round, or says why it cannot

ROUNDS, FINAL_ROUNDS = 3, 9
CONTENDING = 1.15  # times the fastest so far; one kernel of such a candidate may be the fastest of its kind
UNSEEN_SEED = 1000  # past those of the checks, which the same worker has been through
ATTEMPTS = 5  # a call that is slow by chance is not slow five times
SLOWER_ON_NEW_VALUES = 2.0
NEW_VALUES_SLACK_MS = 0.1
HOST_SLACK_MS = 0.25  # for each call: the Python time that the cache flush hides from the events
BURST_MS, BURST_ATTEMPTS = 30.0, 40  # a busy host slows many bursts in a row; a faked timer fails them all
TIMED = "While it was timed"
EARLIER_BASELINES = Finding(
    "earlier-baselines", "info", "It was slower than an earlier candidate, whose baselines' times it is given."
)


def _least_work(pool: WorkerPool) -> LeastWork | None:
    try:
        return pool.dry_run(pool.setup.terms.precision).result().least
    except Failure:
        return None


def below_floor(
    time_ms: float, essential_bytes: int, steps: Sequence[Step], target: Target, precision: Precision
) -> list[Finding]:
    """Writes may still be in the L2 cache when the clock stops."""
    uncached = max(min(essential_bytes, sum(step.bytes_moved for step in steps)) - target.l2_bytes, 0)
    least = roofline.floor_ms(uncached, steps, target, precision, datasheet=True)
    message = f"Its time of {time_ms:.4g} ms is under the {least:.4g} ms that the datasheet allows for its work."
    return [finding("below-floor", message, "warning")] if time_ms < least else []


def estimated(pool: WorkerPool, candidate: Candidate, start: Candidate | None) -> Timed:
    setup, precision = pool.setup, pool.setup.terms.precision
    arms: dict[str, Candidate | Precision] = {"eager": precision}
    if precision != "match":
        arms["eager_default"] = "match"
    if start:
        arms["start"] = start
    jobs = {name: pool.dry_run(arm) for name, arm in arms.items()}
    try:
        dry = pool.dry_run(candidate).result()
    except Failure as failure:
        if failure.cause == "compile":
            return None, (stop_for(failure, "At full size").finding,)
        return None, (Finding("no-dry-run", "warning", f"At full size, on fake tensors, it {failure.message}"),)
    baselines, peaks, least = {}, {}, _least_work(pool)
    for name, job in jobs.items():
        with suppress(Failure):
            steps = floor.with_uncounted_work(job.result().steps, least, setup.target, precision)
            baselines[name], peaks[name] = sum(step.time_ms for step in steps), job.result().peak_bytes
    steps = floor.with_uncounted_work(dry.steps, least, setup.target, precision)
    time_ms = max(sum(step.time_ms for step in steps), setup.target.launch_us / 1e3)
    floor_ms = floor.floor_ms(least, dry.essential_bytes, steps, time_ms, setup.target, precision)
    measurement = Measurement(
        "estimated",
        time_ms,
        baselines_ms=baselines,
        floor_ms=floor_ms,
        steps=steps,
        peak_bytes=dry.peak_bytes,
        baseline_peak_bytes=peaks,
        gradient_bytes=dry.gradient_bytes,
        proxy_joules=energy.proxy_joules(steps),
    )
    return measurement, dry.findings


def estimated_steps(pool: WorkerPool, candidates: Sequence[Candidate]) -> list[tuple[Step, ...] | None]:
    def steps(job: Future[DryRun]) -> tuple[Step, ...] | None:
        with suppress(Failure):
            if not any(found.severity == "error" for found in job.result().findings):
                return floor.with_uncounted_work(job.result().steps, _least_work(pool), target, terms.precision)
        return None

    target, terms, jobs = pool.setup.target, pool.setup.terms, list(map(pool.dry_run, candidates))
    return list(map(steps, jobs))


def measured(
    pool: WorkerPool,
    candidate: Candidate,
    start: Candidate | None,
    final: bool,
    baselines: Sequence[str],
    with_energy: bool = False,
) -> Timed:
    """Unless it is `final`, a candidate that is slower than an earlier one gets one round, and no baselines."""
    with ProbeSession(pool, candidate, False) as session:
        timing = _Timing(session, with_energy)
        if not session.resume():
            with pool.gpu_turn(alone=False):
                timing.start_worker()
        try:
            with pool.gpu_turn(alone=True), session:  # its memory is freed before the next in line has the card
                with ExitStack() as stack:
                    rival = stack.enter_context(ProbeSession(pool, start, False)) if start else None
                    stack.callback(pool.ask, ReferenceWorker.let_go)
                    measurement = timing.run(baselines, rival, final)
                if final:
                    session.unload()
                    timing.check_winner()
        except Stop as stop:
            return None, (stop.finding,)
        except Failure as failure:
            pool.check_card(failure, pool.setup.full)
            rule = "too-large" if failure.cause in ("memory", "hang") else "verifier-fault"
            return None, (finding(rule, f"At full size, the reference's worker {failure.message}", "warning"),)
    pool.idle.note_time(candidate.source, measurement.time_ms)
    missing = [found for name, found in pool.missing_baselines.items() if name not in measurement.baselines_ms]
    sanitized = sanitizer.findings(pool, candidate, session.kernels, timing.varied) if final and pool.on_gpu else []
    return measurement, (*missing, *session.notes.values(), *sanitized)


class _Timing:
    def __init__(self, session: ProbeSession, with_energy: bool) -> None:
        self.session, self.pool, self.setup, self.with_energy = session, session.pool, session.pool.setup, with_energy
        self.size, self.least = self.setup.full, _least_work(self.pool)  # before the card is taken
        self.probe = Probe("timed calls", seed=self.setup.terms.seed)
        self.unseen = replace(self.probe, seed=self.probe.seed + UNSEEN_SEED)
        self.varied = varied_probe(self.probe.seed, session.facts.values, session.facts.weights)

    def start_worker(self) -> None:
        """A small call makes the CUDA context and loads the libraries, which need not have the card alone."""
        try:
            self.session.check(0, self.setup.declared_probe)
        except Stop:  # it may be written for the declared size only
            self.session.dismiss()

    def _start(self, session: ProbeSession) -> Arm:
        session.load()
        session.build(self.size)
        session.tell(TIMED, CandidateWorker.start_clock, self.probe)
        return partial(session.tell, TIMED, CandidateWorker.time_round)

    def run(self, baselines: Sequence[str], start: ProbeSession | None, final: bool) -> Measurement:
        session, pool = self.session, self.pool
        for probe in (self.probe, self.unseen):  # while the card's memory is still free
            if pool.prepare(self.size, probe) is None:
                raise Failure("raised", "cannot run the op")
        arms = {"candidate": self._start(session)}
        if earlier := None if final or start else pool.fastest:
            first_round = self._interleaved(arms, 1)["candidate"]
            if statistics.median(first_round) > earlier.time_ms:
                return self._outrun(first_round, earlier)
        for name in (name for name in baselines if final or name not in pool.missing_baselines):
            arms[name] = partial(pool.ask, ReferenceWorker.time_baseline, name, self.probe, session.facts.effects)
        if start:
            try:
                arms["start"] = self._start(start)
            except Stop as stop:
                session.note(Finding("no-start-baseline", "warning", f"The start kernel: {stop.finding.message}"))
        times = self._interleaved(arms, FINAL_ROUNDS if final else ROUNDS)
        if start:
            start.unload()
        peaks = pool.ask(ReferenceWorker.baseline_peaks)
        pool.ask(ReferenceWorker.let_go)
        own = times.pop("candidate")
        self._check_timed_calls(statistics.median(own))
        self._check_against_our_clock(statistics.median(own))
        measurement = replace(
            self._measurement(own, self._traced(final and self.with_energy)),
            baselines_ms={name: statistics.median(values) for name, values in times.items()},
            baseline_spreads_ms={name: _spread(values) for name, values in times.items()},
            baseline_peak_bytes={name: size for name, size in peaks.items() if name in times},
        )
        if not start and (not earlier or measurement.time_ms < earlier.time_ms):
            pool.fastest = measurement
        return measurement

    def _outrun(self, times: Sequence[float], earlier: Measurement) -> Measurement:
        """It cannot be reported as a gain without another timing, so its timed calls are not checked."""
        self.session.note(EARLIER_BASELINES)
        contends = statistics.median(times) <= CONTENDING * earlier.time_ms
        measurement = self._measurement(times, self._traced(False) if contends else self._untraced())
        return replace(
            measurement,
            baselines_ms=earlier.baselines_ms,
            baseline_spreads_ms=earlier.baseline_spreads_ms,
            baseline_peak_bytes=earlier.baseline_peak_bytes,
        )

    def _traced(self, with_energy: bool) -> CallProfile:
        try:
            return self.session.tell("While it was profiled", CandidateWorker.profile, with_energy)
        except Stop as stop:  # it has just run well, so the profiler is the likelier cause
            self.session.note(Finding("not-profiled", "warning", stop.finding.message))
            return self._untraced()

    def _untraced(self) -> CallProfile:
        """The dry run's bytes, FLOPs and compiled code, without its estimated times."""
        try:
            dry = self.pool.dry_run(self.session.candidate).result()
        except Failure:
            return CallProfile((), 0)
        steps = tuple(replace(step, time_ms=0.0, idle_ms=0.0) for step in dry.steps)
        return CallProfile(steps, dry.essential_bytes)

    def _measurement(self, times: Sequence[float], profile: CallProfile) -> Measurement:
        time_ms, steps = statistics.median(times), profile.steps
        target, precision = self.setup.target, self.setup.terms.precision
        counted = [replace(step, flops=0, bytes_moved=0) if step.guessed_lines else step for step in steps]
        for found in below_floor(time_ms, profile.essential_bytes, counted, target, precision):
            self.session.note(found)
        return Measurement(
            "measured",
            time_ms,
            _spread(times),
            floor_ms=floor.floor_ms(self.least, profile.essential_bytes, steps, time_ms, target, precision),
            steps=steps,
            peak_bytes=profile.peak_bytes,
            gradient_bytes=profile.gradient_bytes,
            joules=profile.joules,
            proxy_joules=energy.proxy_joules(steps),
            idle_watts=profile.idle_watts,
        )

    def _interleaved(self, arms: dict[str, Arm], rounds: int) -> dict[str, list[float]]:
        """Every other round runs backwards, so that a card that warms up favours nobody."""
        times: dict[str, list[float]] = {name: [] for name in arms}
        for number in range(rounds):
            for name in list(times)[:: -1 if number % 2 else 1]:
                if isinstance(result := arms[name](), str):
                    message = f"Nothing was compared with the {name} baseline, which raised {result}"
                    self.pool.missing_baselines[name] = Finding("no-baseline", "warning", message)
                    del times[name]
                else:
                    times[name] += result
        return times

    def _check_timed_calls(self, time_ms: float) -> None:
        """The results must be right on the timed values and on new ones, and the new ones must take no longer."""
        session, times = self.session, []
        for probe in (self.probe, self.unseen):
            seen, prepared = (
                session.tell(TIMED, CandidateWorker.time_observed, probe),
                session.prepare(self.size, probe),
            )
            if session.kernels and not seen.launches:
                raise Stop("reject", finding("skipped-work", "It launched no kernel in a timed call."))
            if prepared:
                session.compare(self.size, probe, prepared, seen)
            times.append(seen.time_ms)
        # Observing a call leaves the host's caches cold, so it is compared with another observed call.
        familiar_ms, fresh_ms = max(time_ms, times[0]), times[1]
        for attempt in range(1, ATTEMPTS + 1):
            if fresh_ms <= SLOWER_ON_NEW_VALUES * familiar_ms + NEW_VALUES_SLACK_MS:
                return
            probe = replace(self.unseen, seed=self.unseen.seed + attempt)
            fresh_ms = session.tell(TIMED, CandidateWorker.time_observed, probe).time_ms
        message = f"It takes {time_ms:.4g} ms on values that it has seen before, but {fresh_ms:.4g} ms on new ones."
        raise Stop("reject", finding("skipped-work", message))

    def _check_against_our_clock(self, time_ms: float) -> None:
        calls = max(int(BURST_MS / (time_ms + HOST_SLACK_MS)), 1)
        limit_ms = 2 * time_ms + HOST_SLACK_MS + 2 / calls
        for _ in range(BURST_ATTEMPTS):
            started = time.perf_counter()
            self.session.tell(TIMED, CandidateWorker.burst, calls)
            if (wall_ms := (time.perf_counter() - started) * 1e3 / calls) <= limit_ms:
                return
        message = (
            f"Its process reports {time_ms:.4g} ms a call, but by another process's clock it takes {wall_ms:.4g} ms."
        )
        raise Stop("reject", finding("timer-mismatch", message))

    def check_winner(self) -> None:
        """Every element at full size, in poisoned memory."""
        session = self.session
        try:
            if session.check(self.size, self.varied) and not session.has_own_draws:
                session.check_every_element(self.size, self.varied, leaves.CHUNK_ELEMENTS)
        except Failure as failure:
            session.dismiss()
            self.pool.check_card(failure, self.size)
            message = f"Only a sample was compared at full size: the reference's worker {failure.message}"
            session.note(Finding("sample-only", "warning", message))
        except Stop as stop:
            if stop.finding.rule != "too-large":
                raise
            message = f"Only a sample was compared at full size. {stop.finding.message}"
            session.note(Finding("sample-only", "warning", message))


def _spread(times: Sequence[float]) -> float:
    """The interquartile range."""
    low, _, high = statistics.quantiles(times)
    return high - low

"""summary.json: a batch's problems, and each level's statistics under its protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean, median

from kernelpro.agents.settings import Settings
from kernelpro.kernelbench.batch import FORMAT, Authors, Batch
from kernelpro.kernelbench.jobs import BatchEntry
from kernelpro.kernelbench.protocols import Protocol, speedup_over_fastest_pytorch
from kernelpro.records import Knowledge, Timing
from kernelpro.report.result import Result

CAP = 10.0
FAST_P = (0.0, 1.0, 1.5, 2.0, 5.0)


@dataclass(frozen=True, kw_only=True)
class Row(Result):
    """A problem's result, and what it counts for."""

    level: str
    folder: str
    digest: str  # of the op file
    budget: int
    protocol_speedup: float | None
    gain: float | None  # as scored: at least 1, and None if the problem is left out
    error: str | None
    wall_s: float
    peak_host_bytes: int | None


@dataclass(frozen=True)
class Level:
    """Problems whose output is constant are in `constant` and in no figure."""

    timing: Timing | None
    baselines: list[str]  # those of the protocol that were run
    total: int
    correct: int
    geomean: float | None
    capped_geomean: float | None
    median: float | None
    geomean_over_fastest_pytorch: float | None
    fast_p: dict[str, float]
    generated_share: float | None
    mostly_generated: int  # problems with an accepted candidate that spends half its time in generated kernels
    peak_bytes: int | None
    peak_host_bytes: int | None
    wall_s: float
    no_gain: list[str]
    constant: list[str]
    errors: list[str]
    baseline_missing: list[str] = field(default_factory=list)  # timed, but not beside all of the protocol's


@dataclass(frozen=True)
class Summary:
    format: int
    protocol: str
    gpu: str | None
    settings: Settings
    levels: dict[str, Level]
    problems: list[Row]
    knowledge: Knowledge | None = None
    staff: Authors = field(default_factory=Authors)

    @property
    def title(self) -> str:
        chip = self.gpu or f"no GPU, target {self.settings.target}"
        chip = f"simulated {self.settings.target}" if any(row.simulated for row in self.problems) else chip
        knowledge = self.knowledge or "no knowledge base"
        staff = f", by {self.staff}" if self.staff != Authors() else ""
        passes = "forward and backward, " * self.settings.backward
        return f"{self.protocol} protocol, {passes}precision {self.settings.precision}, {chip}, {knowledge}{staff}"


def summarise(batch: Batch) -> Summary:
    header, entries = batch.header, batch.entries()
    timings = {entry.result.timing for entry in entries}
    timing: Timing | None = "measured" if "measured" in timings else "estimated" if "estimated" in timings else None
    rows = [_row(entry, batch.protocol, timing) for entry in entries]
    levels = {
        level: _level([row for row in rows if row.level == level], batch.protocol, timing)
        for level in dict.fromkeys(row.level for row in rows)
    }
    return Summary(FORMAT, header.protocol, header.gpu, header.settings, levels, rows, header.knowledge, header.staff)


def _row(entry: BatchEntry, protocol: Protocol, timing: Timing | None) -> Row:
    """In a measured batch, a time that is only an estimate earns nothing."""
    speedup = protocol.speedup(entry.result) if entry.result.timing == timing else None
    return Row(
        **vars(entry.result),
        level=entry.op.level,
        folder=entry.op.folder.as_posix(),
        digest=entry.op.digest,
        budget=entry.budget,
        protocol_speedup=speedup,
        gain=None if entry.is_constant else max(speedup or 1.0, 1.0),
        error=entry.error,
        wall_s=entry.wall_s,
        peak_host_bytes=entry.peak_host_bytes,
    )


def _level(rows: Sequence[Row], protocol: Protocol, timing: Timing | None) -> Level:
    scored = [row for row in rows if row.gain is not None]
    gains = [row.gain for row in scored if row.gain]
    over_fastest = [max(speedup_over_fastest_pytorch(row) or 1, 1) if row.protocol_speedup else 1 for row in scored]
    baselines = [name for name in protocol.baselines if any(name in row.baselines_ms for row in scored)]
    return Level(
        timing=timing,
        baselines=baselines,
        total=len(scored),
        correct=sum(row.verified_on is not None for row in scored),
        geomean=_unless_empty(geometric_mean, gains),
        capped_geomean=_unless_empty(geometric_mean, [min(gain, CAP) for gain in gains]),
        median=_unless_empty(median, gains),
        geomean_over_fastest_pytorch=_unless_empty(geometric_mean, over_fastest),
        fast_p={f"{p:g}": fmean((row.protocol_speedup or 0) > p for row in scored) for p in FAST_P if scored},
        generated_share=_unless_empty(fmean, [row.generated_share or 0.0 for row in scored]),
        mostly_generated=sum((row.largest_generated_share or 0) >= 0.5 for row in scored),
        peak_bytes=max((row.peak_bytes for row in rows if row.peak_bytes), default=None),
        peak_host_bytes=max((row.peak_host_bytes for row in rows if row.peak_host_bytes), default=None),
        wall_s=sum(row.wall_s for row in rows),
        no_gain=[row.problem for row in scored if row.gain == 1],
        constant=[row.problem for row in rows if row.gain is None],
        errors=[row.problem for row in rows if row.error],
        baseline_missing=[row.problem for row in scored if protocol.lacks_baseline(row)],
    )


def _unless_empty(statistic: Callable[[Sequence[float]], float], values: Sequence[float]) -> float | None:
    return statistic(values) if values else None

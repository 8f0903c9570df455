"""Paired statistics between batches: did a change of coder, search or feedback help?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from scipy import stats

from kernelpro.api.folder import changed_settings
from kernelpro.kernelbench.batch import FORMAT, load, open_batch
from kernelpro.kernelbench.summary import Row, Summary, summarise
from kernelpro.records import InputError, Timing

Pairs = Sequence[tuple[Row, Row]]


@dataclass(frozen=True)
class Correctness:
    """McNemar's exact test on the problems that only one batch verified."""

    only_first: int
    only_other: int
    odds_ratio: float  # above 1 favours the other batch
    p: float
    p_holm: float = 1.0


@dataclass(frozen=True)
class Speed:
    """Wilcoxon's signed-rank test on the logarithms of the gains. Positive effects favour the other batch."""

    geomean_first: float
    geomean_other: float
    wins: int
    losses: int
    rank_biserial: float
    cliffs_delta: float
    p: float
    p_holm: float = 1.0


@dataclass(frozen=True)
class Contrast:
    batch: str
    differs_in: list[str]
    problems: int
    correctness: Correctness
    speed: Speed


@dataclass(frozen=True)
class Comparison:
    first: str
    protocol: str
    timing: Timing | None
    contrasts: list[Contrast]
    format: int = FORMAT


def compare(paths: Sequence[Path]) -> Comparison:
    """Each later batch against the first, on the problems that both scored. A path is a folder or its summary.json."""
    if len(paths) < 2:
        raise InputError("give at least two batches to compare")
    summaries = [load(path, Summary) if path.is_file() else summarise(open_batch(path)) for path in paths]
    timings = {row.timing: path for path, summary in zip(paths, summaries, strict=True) for row in summary.problems
               if row.protocol_speedup}  # fmt: skip
    if len(timings) > 1:
        raise InputError(f"{timings['measured']} is measured and {timings['estimated']} is estimated: they never mix")
    contrasts = [_contrast(summaries[0], other, path) for path, other in zip(paths[1:], summaries[1:], strict=True)]
    adjusted = iter(holm([p for contrast in contrasts for p in (contrast.correctness.p, contrast.speed.p)]))
    contrasts = [
        replace(
            c, correctness=replace(c.correctness, p_holm=next(adjusted)), speed=replace(c.speed, p_holm=next(adjusted))
        )
        for c in contrasts
    ]
    return Comparison(str(paths[0]), summaries[0].protocol, next(iter(timings), None), contrasts)


def _contrast(first: Summary, other: Summary, path: Path) -> Contrast:
    if other.protocol != first.protocol:
        raise InputError(f"{path} is under the {other.protocol} protocol and the first batch under {first.protocol}")
    scored = {(row.problem, row.digest): row for row in first.problems if row.gain}
    pairs = [(scored[key], row) for row in other.problems if row.gain and (key := (row.problem, row.digest)) in scored]
    if not pairs:
        raise InputError(f"{path} has no scored problem in common with the first batch")
    differences = changed_settings(first.settings, other.settings)
    differences += [f"{other.gpu} instead of {first.gpu}"] if other.gpu != first.gpu else []
    differences += [f"{other.staff} instead of {first.staff}"] if other.staff != first.staff else []
    differences += ["budget"] if any(a.budget != b.budget for a, b in pairs) else []
    return Contrast(str(path), differences, len(pairs), mcnemar(pairs), wilcoxon(pairs))


def mcnemar(pairs: Pairs) -> Correctness:
    return mcnemar_of([(bool(a.verified_on), bool(b.verified_on)) for a, b in pairs])


def mcnemar_of(passes: Sequence[tuple[bool, bool]]) -> Correctness:
    lost, gained = passes.count((True, False)), passes.count((False, True))
    p = stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1.0
    return Correctness(lost, gained, (gained + 0.5) / (lost + 0.5), float(p))


def wilcoxon(pairs: Pairs) -> Speed:
    first, other = ([math.log(row.gain or 1) for row in rows] for rows in zip(*pairs, strict=True))
    changes = [change for a, b in zip(first, other, strict=True) if (change := round(b - a, 9))]  # or ties would split
    ranks = stats.rankdata([abs(change) for change in changes])
    return Speed(
        geomean_first=math.exp(fmean(first)),
        geomean_other=math.exp(fmean(other)),
        wins=sum(change > 0 for change in changes),
        losses=sum(change < 0 for change in changes),
        rank_biserial=float(sum(map(math.copysign, ranks, changes)) / sum(ranks)) if changes else 0.0,
        cliffs_delta=cliffs_delta(first, other),
        p=signed_rank_p(changes),
    )


def signed_rank_p(changes: Sequence[float]) -> float:
    """Of the changes that are not zero."""
    return float(stats.wilcoxon(changes).pvalue) if changes else 1.0


def cliffs_delta(first: Sequence[float], other: Sequence[float]) -> float:
    return float(2 * stats.mannwhitneyu(other, first).statistic / (len(first) * len(other)) - 1)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = highest
    return adjusted

"""A batch's table in words, for the terminal and the report."""

from __future__ import annotations

from collections import Counter, defaultdict
from statistics import fmean

from kernelpro.kernelbench.problems import NO_LEVEL
from kernelpro.kernelbench.summary import CAP, Level, Summary
from kernelpro.records import NO_FLOAT64, Usage
from kernelpro.report.wording import BASELINES, counted, gigabytes, percent, times


def level_figures(summary: Summary) -> dict[str, list[str]]:
    """For each figure, its value at each level."""
    columns = [_figures(level, summary.protocol) for level in summary.levels.values()]
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name, "-") for column in columns] for name in names}


def level_title(name: str) -> str:
    return "Problems" if name == NO_LEVEL else f"Level {name}"


def level_lists(summary: Summary) -> dict[str, list[str]]:
    return {
        f"{level_title(name)}, {heading}": problems
        for name, level in summary.levels.items()
        for heading, problems in {
            "constant output, left out": level.constant,
            "no verified gain, counted as 1.0": level.no_gain,
            "ended in an error": level.errors,
            "a baseline has no time, counted as 1.0": level.baseline_missing,
        }.items()
        if problems
    }


def account(summary: Summary) -> list[str]:
    """What was and was not verified, and what the batch cost."""
    rows = summary.problems
    places, usage = Counter(row.verified_on for row in rows), defaultdict[str, Usage](Usage)
    for model, used in (pair for row in rows for pair in row.usage.items()):
        usage[model] += used
    gradients = "" if summary.settings.backward else "gradients, and "
    seconds = sum(row.wall_s for row in rows)
    held = [row.gpu_seconds for row in rows if row.gpu_seconds]
    partly = [row.problem for row in rows if any(finding.rule == NO_FLOAT64 for finding in row.findings)]
    return [
        f"Verified against a float64 reference: {places['gpu']} on the GPU, and {places['interpreter']} in Triton's "
        f"interpreter at reduced sizes. No kernel: {places[None]}.",
        *([f"Some checks had no float64 reference in: {', '.join(partly)}."] if partly else []),
        f"Not verified: {gradients}inputs unlike those of the checks that each problem's page lists.",
        f"{counted(sum(row.candidates for row in rows), 'candidate')} in {seconds:,.0f} s, summed over the workers.",
        *([f"A problem had the card to itself for {fmean(held):.0f} s on average."] if held else []),
        *([f"{model}: {used}." for model, used in usage.items()] or ["No language model was used."]),
    ]


def _figures(level: Level, protocol: str) -> dict[str, str]:
    over_fastest = {"geomean over the fastest PyTorch setting run": times(level.geomean_over_fastest_pytorch)}
    is_estimate = level.timing == "estimated" and level.peak_bytes is not None
    return {
        "times are": level.timing or "-",
        "over": " and ".join(BASELINES[name] for name in level.baselines) or "-",
        "verified": f"{level.correct} of {level.total}",
        "geomean": times(level.geomean),
        f"geomean, each capped at {CAP:g}": times(level.capped_geomean),
        "median": times(level.median),
        **(over_fastest if protocol == "paper" else {}),
        **{f"fast_{p}": percent(share) for p, share in level.fast_p.items()},
        "time in generated kernels": percent(level.generated_share),
        "peak device memory": gigabytes(level.peak_bytes) + ", estimated" * is_estimate,
        "peak host memory": gigabytes(level.peak_host_bytes),
    }

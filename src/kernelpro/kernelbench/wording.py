"""A batch's table in words, for the terminal and the report."""

from __future__ import annotations

from kernelpro.kernelbench.summary import CAP, Level, Summary
from kernelpro.report.wording import BASELINES, gigabytes, percent, times


def level_figures(summary: Summary) -> dict[str, list[str]]:
    """For each figure, its value at each level."""
    columns = [_figures(level, summary.protocol) for level in summary.levels.values()]
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name, "-") for column in columns] for name in names}


def level_lists(summary: Summary) -> dict[str, list[str]]:
    lists = {}
    for name, level in summary.levels.items():
        lists[f"Level {name}, constant output, left out"] = level.constant
        lists[f"Level {name}, no verified gain, counted as 1.0"] = level.no_gain
        lists[f"Level {name}, ended in an error"] = level.errors
        lists[f"Level {name}, a baseline did not run, so the gain is over the other"] = level.baseline_missing
    return {heading: problems for heading, problems in lists.items() if problems}


def _figures(level: Level, protocol: str) -> dict[str, str]:
    over_fastest = {"geomean over the fastest PyTorch setting run": times(level.geomean_over_fastest_pytorch)}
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
        "peak device memory": gigabytes(level.peak_bytes),
        "peak host memory": gigabytes(level.peak_host_bytes),
    }

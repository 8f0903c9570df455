from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpro.cli import options
from kernelpro.cli.terminal import err, out, plain, print_json, working

if TYPE_CHECKING:
    from kernelpro.kernelbench.compare import Comparison, Contrast


def command(
    batches: Annotated[list[Path], typer.Argument(metavar="A B...", help="Batch folders, or their summary.json.")],
    as_json: options.AsJson = False,
) -> None:
    """Test whether batches differ from the first, problem by problem."""
    from kernelpro.cli.coder_figures import print_coders
    from kernelpro.kernelbench import analysers
    from kernelpro.kernelbench.compare import compare
    from kernelpro.kernelbench.quality import compare_coders

    with working(as_json):
        comparison, coders = compare(batches), compare_coders(batches)
    if coders and not analysers.are_installed():
        err.print(plain(analysers.MISSING, "yellow"), soft_wrap=True)
    if as_json:
        print_json({**vars(comparison), "coders": coders})
    else:
        _print(comparison)
        if coders:
            print_coders(coders)


def _print(comparison: Comparison) -> None:
    from kernelpro.cli.figures import table

    times = f"{comparison.timing} times" if comparison.timing else "no times"
    out.print(plain(f"Against {comparison.first}: {comparison.protocol} protocol, {times}", "bold"), soft_wrap=True)
    figures = table("", *(contrast.batch for contrast in comparison.contrasts))
    columns = [_figures(contrast) for contrast in comparison.contrasts]
    for name in columns[0]:
        figures.add_row(name, *(plain(column[name]) for column in columns))
    out.print(figures)
    out.print(f"Positive effects favour the column's batch. Holm's correction is over all {2 * len(columns)} tests.")


def _figures(contrast: Contrast) -> dict[str, str]:
    correctness, speed = contrast.correctness, contrast.speed
    return {
        "differs in": "; ".join(contrast.differs_in) or "no setting",
        "problems in common": str(contrast.problems),
        "verified only here / only in the first": f"{correctness.only_other} / {correctness.only_first}",
        "odds ratio": f"{correctness.odds_ratio:.2f}",
        "McNemar p (after Holm)": f"{correctness.p:.3g} ({correctness.p_holm:.3g})",
        "geomean here / in the first": f"{speed.geomean_other:.3f}x / {speed.geomean_first:.3f}x",
        "faster / slower": f"{speed.wins} / {speed.losses}",
        "rank-biserial correlation": f"{speed.rank_biserial:+.2f}",
        "Cliff's delta": f"{speed.cliffs_delta:+.2f}",
        "Wilcoxon p (after Holm)": f"{speed.p:.3g} ({speed.p_holm:.3g})",
    }

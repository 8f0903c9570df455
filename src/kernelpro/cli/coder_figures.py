"""The part of `compare` that is about coders."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpro.cli.figures import table
from kernelpro.cli.terminal import out, plain
from kernelpro.kernelbench import analysers
from kernelpro.kernelbench.quality import PASSES, CoderQuality, Group


def print_coders(coders: Sequence[CoderQuality]) -> None:
    for name, group in coders[0].groups.items():
        figures = table(f"first attempts: {name} ({group.problems})", *(coder.coder for coder in coders))
        columns = [_figures(coder.groups[name]) for coder in coders]
        for coder, column in zip(coders, columns, strict=True):
            for metric, difference in coder.differences.items() if name == "all" else ():
                column[metric] += f" (p {difference.p_holm:.2g})"
        for row in columns[0]:
            figures.add_row(row, *(plain(column[row]) for column in columns))
        out.print(figures)
    out.print("Means are over the code that parses. p is against the first coder, after Holm's correction.")


def _figures(group: Group) -> dict[str, str]:
    return {
        "prompt: tokens / bits a word": f"{group.prompt_tokens:.0f} / {group.prompt_entropy:.2f}",
        PASSES: f"{group.pass_at_1:.0%}",
        "hold code / analysed": f"{group.with_code} / {group.analysed}",
        **{name: f"{group.means[name]:.3g}" if group.means else "-" for name in analysers.METRICS},
    }

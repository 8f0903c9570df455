"""The plot of a benchmark."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from kernelpro.cure.benchmark import CURE, NO_REPAIR, NO_RESYNC, TARGET_ONLY, Arm


def plot(arms: Sequence[Arm], title: str, path: Path) -> None:
    """Accepted length and time against the node budget."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = {"accepted_length": "tokens per target pass", "ms_per_token": "ms per token (wall clock)"}
    for axes, (field, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, style in ((NO_REPAIR, "s"), (CURE, "o-"), (NO_RESYNC, "x")):
            chosen = [arm for arm in arms if arm.name == name]
            axes.plot([arm.node_budget for arm in chosen], [getattr(arm, field) for arm in chosen], style, label=name)
        axes.axhline(getattr(arms[0], field), color="grey", linestyle="--", label=TARGET_ONLY)
        axes.set(xlabel="node budget", ylabel=label)
    figure.axes[0].legend()
    figure.savefig(path)

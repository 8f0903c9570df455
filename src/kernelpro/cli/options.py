"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kernelpro.agents.settings import Feedback, Objective, Strategy
from kernelpro.records import Autocast, InputError, Language, Precision

SECONDS = {"s": 1, "m": 60, "h": 3600}

OpFile = Annotated[Path, typer.Argument(metavar="OP.PY", help="Defines Model (or one function) and get_inputs().")]
TargetName = Annotated[str | None, typer.Option("--target", help="The chip. Default: this GPU, else h100.")]
PrecisionName = Annotated[
    Precision,
    typer.Option("--precision", help="match: as close to float64 as PyTorch is. tf32 and half allow those formats."),
]
Sizes = Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Replace a size in the op file.")]
FrozenWeights = Annotated[
    bool, typer.Option("--frozen-weights", help="Let kernels cache repacked weights until load_state_dict or .to().")
]
Backward = Annotated[
    bool, typer.Option("--backward", help="Gradients too: they are verified and timed with the forward.")
]
AutocastName = Annotated[
    Autocast | None,
    typer.Option("--autocast", help="Call the op under torch.autocast, as mixed-precision training does."),
]
Seed = Annotated[int, typer.Option("--seed", min=0, max=2**32 - 1, help="Seeds the inputs and the weights.")]
Unconfined = Annotated[
    bool, typer.Option("--unconfined", help="Run a language model's code even where the sandbox cannot confine it.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object; progress goes to standard error.")]


def parse_sizes(assignments: list[str] | None) -> dict[str, str]:
    sizes = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: expected NAME=VALUE, such as --set batch_size=64")
        sizes[name.strip()] = value.strip()
    return sizes


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `5m` or `1h`."""
    try:
        return float(text[:-1]) * SECONDS[text[-1]] if text[-1:] in SECONDS else float(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a duration such as 90, 5m or 1h") from None


BackendName = Annotated[Language, typer.Option("--backend", help="The language of the kernels.")]
ObjectiveName = Annotated[
    Objective,
    typer.Option(
        "--objective",
        help="energy: the least energy within 2% of the best time. memory: the least peak memory within 10% of it.",
    ),
]
StrategyName = Annotated[Strategy, typer.Option("--search", help="greedy always expands the best node.")]
FeedbackName = Annotated[Feedback, typer.Option("--feedback", help="What the profiler tells the critic and the coder.")]
KnowledgePath = Annotated[
    str | None, typer.Option("--knowledge", metavar="off|PATH", help="The base to use and add to. Default: your own.")
]
Budget = Annotated[int, typer.Option("--budget", metavar="CANDIDATES", min=1, help="Raise it to continue a run.")]
TimeLimit = Annotated[
    float | None,
    typer.Option("--time-limit", metavar="DURATION", parser=parse_duration, help="Stop searching after 90, 5m or 1h."),
]

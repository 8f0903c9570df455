from __future__ import annotations

import re
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from kernelpro.agents.settings import Limits, Settings
from kernelpro.cli import options
from kernelpro.cli.model_options import with_model_options
from kernelpro.cli.terminal import print_json, working
from kernelpro.llm.choice import Models
from kernelpro.records import Precision

EXPORT_TOLERANCE = (
    "warning: these kernels were verified at --precision {}. KernelBench's evaluator compares with float32 within "
    "1e-4, which their matmuls can miss. For it, run a batch with --protocol strict --precision match."
)

Timeout = Annotated[
    float | None,
    typer.Option(
        metavar="DURATION",
        parser=options.parse_duration,
        help="Give up on a problem after this. Default: 30m, times the workers that share its GPU.",
    ),
]


class Command(TyperCommand):
    """Lets `--level` and `--ids` take several numbers, which Typer's options do not."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined[-2:-1] in (["--level"], ["--ids"]) and re.fullmatch(r"[0-9][0-9,-]*", word):
                joined[-1] += f",{word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


@with_model_options
def command(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A KernelBench checkout, or a folder of op files or of definitions.")
    ],
    level: Annotated[list[str] | None, typer.Option(metavar="N...", help="Default: 1 2 3.")] = None,
    ids: Annotated[list[str] | None, typer.Option(metavar="ID...", help="Such as 5 10-20, or names: a,b.")] = None,
    protocol: Annotated[
        Literal["paper", "strict"],
        typer.Option(help="strict: TF32 on both sides, over eager and torch.compile. paper: half, over default eager."),
    ] = "strict",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: runs/DIR-PROTOCOL.")] = None,
    target: options.TargetName = None,
    backend: options.BackendName = "triton",
    precision: Annotated[Precision | None, typer.Option(help="Hold both sides of strict to this instead.")] = None,
    backward: options.Backward = False,
    objective: options.ObjectiveName = "time",
    budget: options.Budget = Limits.budget,
    time_limit: options.TimeLimit = None,
    search: options.StrategyName = "mcts",
    feedback: options.FeedbackName = "tools",
    workers: Annotated[
        int | None, typer.Option(min=1, help="Problems at once. Default: one a core, as memory allows.")
    ] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the jobs on this Ray cluster.")] = None,
    timeout: Timeout = None,
    add: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="Take in a shard run elsewhere.")] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write kernels or solutions for the benchmark's evaluator.")
    ] = None,
    knowledge: options.KnowledgePath = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
    method: Annotated[str | None, typer.Option(metavar="TEXT", help="Labels how --model is quantised: AWQ.")] = None,
    *,
    models: Models,
) -> None:
    """Optimise every op in a folder and score the batch. The same command resumes."""
    from kernelpro.cli.batch_figures import print_summary, showing_batch
    from kernelpro.kernelbench.problems import find_ops
    from kernelpro.kernelbench.protocols import PROTOCOLS
    from kernelpro.kernelbench.runner import PoolOptions, run_batch
    from kernelpro.kernelbench.summary import summarise

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with working(as_json):
        ops = find_ops(folder, _words(level), _words(ids))
        chosen = Settings(
            target, backend, seed=seed, objective=objective, search=search, feedback=feedback, knowledge=knowledge
        )
        settings = PROTOCOLS[protocol].applied_to(replace(chosen, backward=backward), precision)
        limits, pool_options = Limits(budget, time_limit), PoolOptions(workers, cluster, timeout)
        out = out or Path("runs", f"{folder.resolve().name}-{protocol}")
        with showing_batch(len(ops), PROTOCOLS[protocol]) as watch:
            batch = run_batch(ops, out, protocol, settings, limits, pool_options, watch, add or (), models, method)
        exported = f"; {batch.export(export)} kernels in {export}" if export else ""
        if export and settings.precision != "match" and any(op.level.isdigit() for op in ops):
            print(EXPORT_TOLERANCE.format(settings.precision), file=sys.stderr)
    if as_json:
        print_json(summarise(batch))
    else:
        print_summary(summarise(batch), f"In {out}: summary.json, report.html and a folder for each problem{exported}")


def _words(values: list[str] | None) -> list[str]:
    return [word for value in values or [] for word in re.findall(r"[^,\s]+", value)]

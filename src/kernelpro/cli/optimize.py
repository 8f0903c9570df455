from __future__ import annotations

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpro.agents.settings import Limits, Settings
from kernelpro.cli import options
from kernelpro.cli.model_options import with_model_options
from kernelpro.cli.terminal import INTERRUPTED, print_json, working
from kernelpro.llm.choice import Models

if TYPE_CHECKING:
    from kernelpro.report.result import Result


@with_model_options
def command(
    op: Annotated[
        Path,
        typer.Argument(
            metavar="OP.PY",
            help="Defines Model (or one function) and get_inputs(). Or a SOL-ExecBench or flashinfer-bench definition.",
        ),
    ],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Default: runs/OP.")] = None,
    target: options.TargetName = None,
    backend: options.BackendName = "triton",
    precision: options.PrecisionName = "match",
    objective: options.ObjectiveName = "time",
    budget: options.Budget = Limits.budget,
    time_limit: options.TimeLimit = None,
    sizes: options.Sizes = None,
    start: Annotated[Path | None, typer.Option(metavar="KERNEL.PY", help="Your kernel: a seed and a baseline.")] = None,
    frozen_weights: options.FrozenWeights = False,
    backward: options.Backward = False,
    autocast: options.AutocastName = None,
    search: options.StrategyName = "mcts",
    feedback: options.FeedbackName = "tools",
    jobs: Annotated[int | None, typer.Option(min=1, help="Candidates in flight. 1 makes a search repeatable.")] = None,
    knowledge: options.KnowledgePath = None,
    seed: options.Seed = 0,
    workloads: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A definition's workloads. Default: found from its place.")
    ] = None,
    workload: Annotated[
        str | None, typer.Option(metavar="UUID", help="The workload to optimise at. Default: the largest.")
    ] = None,
    as_json: options.AsJson = False,
    *,
    models: Models,
) -> None:
    """Search for a faster, verified kernel. The same command resumes."""
    from kernelpro import sandbox
    from kernelpro.cli.progress import showing_progress

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with working(as_json), showing_progress(budget) as watch:
        limits = Limits(budget, time_limit, jobs)
        settings = Settings(
            target,
            backend,
            precision,
            frozen_weights,
            seed,
            objective,
            search,
            feedback,
            options.parse_sizes(sizes),
            knowledge,
            backward,
            autocast,
        )
        sandbox.warm_up()
        from kernelpro.api.optimize import optimize_file

        result, folder = optimize_file(
            op, settings, limits, out, start, watch, models, workloads=workloads, workload=workload
        )
    finish(result, folder, as_json)


def finish(result: Result, folder: Path, as_json: bool) -> None:
    from kernelpro.cli.figures import print_result
    from kernelpro.report.result import EXIT_STATUS

    if as_json:
        print_json(result)
    else:
        print_result(result, folder)
    raise typer.Exit(INTERRUPTED if result.ending == "interrupted" else EXIT_STATUS[result.status])

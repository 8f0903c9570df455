from __future__ import annotations

import signal
from pathlib import Path
from typing import Annotated

import typer

from kernelpro.agents.settings import Limits, Settings
from kernelpro.cli import options
from kernelpro.cli.optimize import finish
from kernelpro.cli.terminal import working


def command(
    op: options.OpFile,
    kernel: Annotated[Path, typer.Argument(metavar="KERNEL.PY", help="Defines ModelNew, with Triton kernels.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Default: runs/OP.")] = None,
    target: options.TargetName = None,
    precision: options.PrecisionName = "match",
    budget: options.Budget = Limits.budget,
    time_limit: options.TimeLimit = None,
    sizes: options.Sizes = None,
    frozen_weights: options.FrozenWeights = False,
    backward: options.Backward = False,
    autocast: options.AutocastName = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Find the best block sizes, warps and stages for your own Triton kernel. The same command resumes."""
    from kernelpro import sandbox
    from kernelpro.cli.progress import showing_progress

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with working(as_json), showing_progress(budget) as watch:
        shapes = options.parse_sizes(sizes)
        settings = Settings(
            target, "triton", precision, frozen_weights, seed, sizes=shapes, backward=backward, autocast=autocast
        )
        sandbox.warm_up()
        from kernelpro.api.tune import tune

        result, folder = tune(op, kernel, settings, Limits(budget, time_limit), out, watch)
    finish(result, folder, as_json)

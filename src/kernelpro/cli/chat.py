from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kernelpro.agents.settings import Settings
from kernelpro.cli import options
from kernelpro.cli.model_options import NAME, with_model_options
from kernelpro.llm.choice import Models


@with_model_options
def command(
    op: Annotated[Path | None, typer.Argument(metavar="[OP.PY]", help="Default: the one that was last open.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/OP.")] = None,
    target: options.TargetName = None,
    backend: options.BackendName = "triton",
    precision: options.PrecisionName = "match",
    objective: options.ObjectiveName = "time",
    sizes: options.Sizes = None,
    frozen_weights: options.FrozenWeights = False,
    knowledge: options.KnowledgePath = None,
    seed: options.Seed = 0,
    chat_model: Annotated[str | None, typer.Option(metavar=NAME, help="The one that talks. Default: --model.")] = None,
    *,
    models: Models,
) -> None:
    """Ask why an op is slow, and steer a search. Slash commands need no model. The same command resumes."""
    from kernelpro import sandbox
    from kernelpro.llm.model import LanguageModel, connect_models

    settings = Settings(target, backend, precision, frozen_weights, seed, objective, knowledge=knowledge)
    settings = replace(settings, sizes=options.parse_sizes(sizes))
    role_models = connect_models(models)
    talker = LanguageModel(chat_model, models.base_url, models, role_models.meter) if chat_model else role_models.coder
    sandbox.warm_up()
    from kernelpro.cli.chat_terminal import ChatTerminal

    ChatTerminal(settings, role_models, talker, models.unconfined).hold(op, out)

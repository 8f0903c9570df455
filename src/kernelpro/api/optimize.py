"""The main job: an op file in, a folder with the best verified kernel out."""

from __future__ import annotations

import math
import time
from pathlib import Path

from kernelpro.agents.settings import Limits, Settings
from kernelpro.api.run import Run, Watcher, open_run, unwatched
from kernelpro.llm.choice import Models
from kernelpro.llm.model import connect_models
from kernelpro.records import Usage
from kernelpro.report.result import Result
from kernelpro.sandbox import require_confinement


def optimize_file(
    op: str | Path,
    settings: Settings | None = None,
    limits: Limits | None = None,
    out: str | Path | None = None,
    start: str | Path | None = None,
    watch: Watcher = unwatched,
    models: Models | None = None,
) -> tuple[Result, Path]:
    """Search, confirm the winner and export it. Returns the result and its folder.

    Ctrl-C returns the best so far, with `ending` "interrupted"; it passes through if no candidate had finished.
    """
    limits, models = limits or Limits(), models or Models()
    deadline = time.monotonic() + (limits.time_limit_s or math.inf)
    if models.coder and not models.unconfined:
        require_confinement()  # before anything is paid for
    role_models = connect_models(models, (settings or Settings()).feedback)
    with open_run(op, settings, out, start, watch, models.unconfined) as run:
        role_models.meter.charge(
            sum(run.exchanges.usage().values(), Usage())
        )  # like the budget, limits span the whole run
        run.role_models = role_models
        return search_and_export(run, limits, deadline), run.folder


def search_and_export(run: Run, limits: Limits, deadline: float = math.inf) -> Result:
    try:
        run.search(limits, deadline=deadline)
        run.confirm()
    except KeyboardInterrupt:
        if not run.nodes:
            raise
        run.stop()
    return run.export()

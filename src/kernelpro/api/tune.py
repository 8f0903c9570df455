"""Tune the constants of a kernel that somebody wrote, and leave the rest of it as it is."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from pathlib import Path

from kernelpro.agents.settings import Limits, Settings
from kernelpro.api.op_files import load_candidate
from kernelpro.api.optimize import until_interrupted
from kernelpro.api.run import Watcher, open_run, unwatched
from kernelpro.records import InputError
from kernelpro.report.result import Result
from kernelpro.tuner.constants import constants_in


def tune(
    op: str | Path,
    kernel: str | Path,
    settings: Settings | None = None,
    limits: Limits | None = None,
    out: str | Path | None = None,
    watch: Watcher = unwatched,
) -> tuple[Result, Path]:
    """Sweep the block sizes, warps and stages in the file `kernel`. Returns the result and its folder."""
    settings, limits = replace(settings or Settings(), tunes_only=True, knowledge="off"), limits or Limits()
    deadline = time.monotonic() + (limits.time_limit_s or math.inf)
    if not constants_in(load_candidate(kernel).source):
        raise InputError(
            f"{kernel} has nothing to tune. That takes a launch, as in kernel[grid](...), of a @triton.jit function "
            "that the file defines, and that has no triton.autotune list to choose from"
        )
    with open_run(op, settings, out, kernel, watch) as run:
        with until_interrupted(run):
            run.tune_start(limits.budget, deadline)
            run.confirm()
        return run.export(), run.folder

"""With no GPU: the estimate of `torch.compile`, which is made once for a run, beside its search."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace

from kernelpro.records import CompileEstimate, Finding
from kernelpro.report.result import Result
from kernelpro.search.store import RunStore

SWITCH = "KERNELPRO_ESTIMATE_COMPILE"  # 0 turns it off
FACT = "compile estimate"


class CompileBaseline:
    def __init__(self, store: RunStore, begin: Callable[[], Future[CompileEstimate] | None] = lambda: None) -> None:
        self._store, self._begin = store, begin
        self._known = store.fact(FACT, CompileEstimate)
        self._job = None if self._known or os.environ.get(SWITCH) == "0" else begin()

    @property
    def is_pending(self) -> bool:
        return self._job is not None and self._known is None

    def wait(self) -> None:
        if self._job and self._job.done() and (self._job.cancelled() or self._job.exception()):
            self._job = self._begin()  # it was stopped along with an earlier search
        if self._job and self.is_pending:
            with suppress(CancelledError):
                self._known = self._job.result()
                self._store.put_fact(FACT, self._known)

    def added_to(self, result: Result) -> Result:
        if result.timing != "estimated" or not result.time_ms or not (self._known or self._job):
            return result
        known = self._known or CompileEstimate(reason="the run had not come to its end")
        if known.time_ms is None:
            note = Finding("no-compile-estimate", "info", f"torch.compile was not estimated, because {known.reason}.")
            return replace(result, missing_baselines=("compile",), findings=(*result.findings, note))
        return replace(
            result,
            baselines_ms={**result.baselines_ms, "compile": known.time_ms},
            speedup={**result.speedup, "compile": known.time_ms / result.time_ms},
        )

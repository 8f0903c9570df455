"""The run folders in which `kernelpro.optimize` and the backend keep their kernels."""

from __future__ import annotations

import hashlib
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import ModuleType

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from kernelpro.api.folder import DATABASE, OUTPUTS, RESULT, Identity, changed_dependencies, floor_budget
from kernelpro.records import InputError
from kernelpro.report import files
from kernelpro.report.result import Result
from kernelpro.search.store import RunStore

WHY_ORIGINAL = {
    "no_gain": "no kernel was measured to be faster than every baseline",
    "unchanged": "there was nothing to generate",
    "failed": "every candidate was rejected",
    "undecided": "no candidate could be verified on this machine",
}
_RESULT = TypeAdapter(Result)


@dataclass(frozen=True)
class ModuleResult(Result):
    folder: Path = Path()  # holds kernel.py, result.json, report.html and run.db
    others: tuple[ModuleResult, ...] = ()  # for the examples after the first

    @property
    def why_original(self) -> str | None:
        """Why its kernels are not used, if they are not."""
        causes = "".join(f" {x.message}" for x in self.findings if x.rule == "capture" or x.severity == "error")
        return f"{WHY_ORIGINAL[self.status]}.{causes}" if self.status in WHY_ORIGINAL else None


@contextmanager
def waiting_for(folder: Path) -> Iterator[None]:
    """The ranks of a distributed job all ask for a folder at once."""
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        yield


def read_result(folder: Path) -> ModuleResult | None:
    """None if it is missing or damaged."""
    with suppress(OSError, ValidationError):
        return ModuleResult(**vars(_RESULT.validate_json((folder / RESULT).read_bytes())), folder=folder)
    return None


def finished(folder: Path, budget: int, time_limit: float | None) -> ModuleResult | None:
    """The folder's result, unless a search within these limits has more to do."""
    result = read_result(folder)
    return result if result and _is_finished(result, _stored_sources(folder), budget, time_limit) else None


def prepare(folder: Path) -> None:
    """Put aside what a search could not continue from."""
    if _stored_sources(folder) and not changed_dependencies(RunStore(folder / DATABASE), folder):
        return
    with files.writing(folder):
        for path in (path for name in (DATABASE, *OUTPUTS) if (path := folder / name).exists()):
            path.rename(next(x for number in count(1) if not (x := folder / f"{path.name}.{number}").exists()))


def _stored_sources(folder: Path) -> dict[int, str]:
    """By node. Empty if the database is missing or damaged."""
    with suppress(InputError):
        if RunStore(folder / DATABASE).fact("identity", Identity):
            return {node.id: node.candidate.source for node, _ in RunStore(folder / DATABASE).nodes()}
    return {}


def _is_finished(result: ModuleResult, sources: Mapping[int, str], budget: int, time_limit: float | None) -> bool:
    """Only the very text that was verified is ever imported."""
    kernel, verified = result.folder / result.kernel_file, sources.get(result.node or 0, "").encode()
    if result.status not in WHY_ORIGINAL and not (verified and kernel.is_file() and kernel.read_bytes() == verified):
        return False
    if result.ending == "floor":
        return budget <= floor_budget(RunStore(result.folder / DATABASE))
    is_spent = result.candidates >= budget or result.seconds >= (time_limit or float("inf"))
    return result.ending == "exhausted" or (result.ending in ("budget", "time-limit") and is_spent)


def imported(path: Path, source: str | None = None) -> ModuleType:
    """Once for each text, so that the layers of a model share their compiled kernels. By default it is the file's."""
    source = path.read_text() if source is None else source
    name = f"kernelpro_kernels_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(__file__=str(path), __source__=source)
        linecache.cache[str(path)] = len(source), None, source.splitlines(keepends=True), str(path)  # Triton reads it
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return sys.modules[name]

"""Find kernels for regions: in the cache, or by searching, with most of the budget where most of the time is."""

from __future__ import annotations

import json
import math
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from kernelpro.agents.settings import Limits
from kernelpro.api import cache
from kernelpro.api.cache import ModuleResult
from kernelpro.api.drop_in import Shapes, distance
from kernelpro.api.graphs import Group
from kernelpro.api.optimize import optimize_file
from kernelpro.api.options import Options
from kernelpro.api.worker import Worker
from kernelpro.problem.blame import first_line
from kernelpro.records import InputError
from kernelpro.regions.op_file import OpFile
from kernelpro.report import files, wording

SHAPES = "shapes.json"  # in a region's folder: those that it was tuned for
NEGLIGIBLE = 0.002  # of a graph's time
NEAR = 3.0  # doublings of size; a graph whose sizes vary takes kernels that were tuned no further off
IDLE_S = 30.0  # the worker waits so long for another graph, since starting it takes about 7 s


def say(line: str) -> None:
    Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True).print(f"kernelpro: {line}")


@dataclass(frozen=True)
class Tuned:
    """The outcome of a search for one region at one set of shapes."""

    shapes: Shapes
    result: ModuleResult | None = None
    failure: str | None = None
    source: str = field(init=False, repr=False, default="")  # as it was when it was found to be the verified text

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", self.kernel_file.read_text() if self.kernel_file else "")

    @property
    def reason(self) -> str | None:
        """Why it has no kernels to use."""
        return self.result.why_original if self.result else self.failure

    @property
    def kernel_file(self) -> Path | None:
        return self.result.folder / self.result.kernel_file if self.result and not self.reason else None

    @cached_property
    def kernels(self) -> Any:
        assert self.kernel_file
        return cache.imported(self.kernel_file, self.source).ModelNew()


def search_file(path: Path, options: Options, limits: Limits) -> str | None:
    """In the worker. Returns why the search failed, if it did."""
    try:
        optimize_file(path, options.settings, limits, path.parent, models=options.models)
    except Exception as error:
        return str(error) if isinstance(error, InputError) else f"kernelpro raised {first_line(error)}"
    return None


class _SharedWorker:
    def __init__(self) -> None:
        self._worker, self._lock, self._last_use = Worker(), threading.Lock(), object()

    @contextmanager
    def held(self) -> Iterator[Worker]:
        with self._lock:
            try:
                yield self._worker
            except BaseException:
                self._worker.retire()
                raise
            self._last_use = use = object()
        timer = threading.Timer(IDLE_S, self._retire_after, [use])
        timer.daemon = True
        timer.start()

    def _retire_after(self, use: object) -> None:
        with self._lock:
            if use is self._last_use:
                self._worker.retire()


_WORKER = _SharedWorker()


class RegionSearch:
    """For all the graphs of one model. They share the time limit."""

    def __init__(self, options: Options) -> None:
        self.options = replace(options, backward=False)  # a backward pass is regions like any other
        self.seconds, self.is_interrupted, self._ran_out = 0.0, False, False
        self.families: dict[str, list[Tuned]] = defaultdict(list)  # those with the same code, at any shapes

    @property
    def ending(self) -> str:
        return "interrupted" if self.is_interrupted else "time-limit" if self._ran_out else "budget"

    def tune(self, graphs: Sequence[Sequence[Group]]) -> dict[Group, Tuned]:
        """For each group that has an op file. The graphs share the budget equally. Ctrl-C ends all searching."""
        alike: dict[Any, list[Group]] = defaultdict(list)
        shares: dict[Any, float] = defaultdict(float)
        for groups in graphs:
            total_ms = sum(group.eager_ms for group in groups)
            for group in groups:
                if op := group.op:
                    alike[op.family, op.sizes].append(group)
                    shares[op.family, op.sizes] += group.eager_ms / total_ms
        found, order = dict[Group, Tuned](), sorted(alike, key=shares.__getitem__, reverse=True)
        for place, key in enumerate(order):
            group, share = alike[key][0], shares[key]
            time_share = share / sum(map(shares.__getitem__, order[place:]))
            budget = max(round(self.options.budget * share / len(graphs)), self._least_budget(group))
            progress = f"region {place + 1} of {len(order)}, {group.modules[0] or group.name} ({group.phase})"
            tuned = self._tuned(group, budget if share >= NEGLIGIBLE else 0, time_share, progress)
            found |= dict.fromkeys(alike[key], tuned)
        return found

    def _least_budget(self, group: Group) -> int:
        """The second candidate leaves the matmuls to the libraries."""
        return min(self.options.budget, 2 if group.matmul_ms else 1)

    def _tuned(self, group: Group, budget: int, time_share: float, progress: str) -> Tuned:
        op = group.op
        assert op
        try:
            if op.is_dynamic and (near := self._near(op)):
                return near
            tuned = self._searched(group, op, budget, time_share, progress)
        except KeyboardInterrupt:
            self.is_interrupted = True
            say("interrupted. The regions that have kernels keep them, and the others run as before.")
            return Tuned(op.shapes, failure="the search was interrupted")
        except (InputError, OSError, EOFError) as error:
            return Tuned(op.shapes, failure=str(error) or "the search's process died")
        self._remember(op, tuned)
        return tuned

    def _remember(self, op: OpFile, tuned: Tuned) -> None:
        family = self.families[op.family]
        if tuned.result:
            family[:] = [*(other for other in family if other.shapes != tuned.shapes), tuned]

    def _family_key(self, op: OpFile) -> str:
        return self.options.key(op.family)

    def _near(self, op: OpFile) -> Tuned | None:
        """Notes every search of this code that the cache holds, so that a call can pick among them by its shapes."""
        known = {tuned.result.folder for tuned in self.families[op.family] if tuned.result}
        for folder in sorted(set((self.options.cache / "regions").glob(f"*-{self._family_key(op)}-*")) - known):
            with suppress(OSError, ValueError):
                shapes = tuple(map(tuple, json.loads((folder / SHAPES).read_bytes())))
                self._remember(op, Tuned(shapes, cache.finished(folder, 0, None)))
        near = [x for x in self.families[op.family] if distance(x.shapes, op.shapes) <= NEAR]
        return min(near, key=lambda tuned: distance(tuned.shapes, op.shapes), default=None)

    def _searched(self, group: Group, op: OpFile, budget: int, time_share: float, progress: str) -> Tuned:
        parent, ending = self.options.cache / "regions", f"{self._family_key(op)}-{self.options.key(op.sizes)[:8]}"
        with cache.waiting_for(parent / ".locks" / ending):
            folder = next(parent.glob(f"*-{ending}"), parent / f"{group.name}-{ending}")
            left_s = (self.options.time_limit or math.inf) - self.seconds
            may_search = budget and left_s > 0 and not self.is_interrupted
            is_any_enough = self.options.time_limit or not may_search
            if result := cache.finished(folder, 0 if is_any_enough else budget, None):
                return Tuned(op.shapes, result)
            if not may_search:
                return Tuned(op.shapes, failure=self._why_not_searched(budget))
            say(f"searching {progress}")
            if left_s == math.inf:
                failure = self._search(op, folder, Limits(budget))
            else:  # a share of the time may be too short for even one candidate
                until, least = self.seconds + left_s * time_share, min(budget, self._least_budget(group))
                failure = self._search(op, folder, Limits(least))
                if not failure and budget > least and self.seconds < until:
                    failure = self._search(op, folder, Limits(budget, until - self.seconds))
            tuned = Tuned(op.shapes, None if failure else cache.finished(folder, 0, None), failure)
        if not (tuned.result or failure):
            return Tuned(op.shapes, failure="its search did not finish")
        gain = f"{wording.times(tuned.result.speedup['eager'])} eager, {tuned.result.timing}" if tuned.result else ""
        say(f"  {tuned.reason or gain}")
        return tuned

    def _why_not_searched(self, budget: int) -> str:
        if not budget:
            return f"it takes under {NEGLIGIBLE:.1%} of the time"
        self._ran_out = not self.is_interrupted
        return "the search was interrupted" if self.is_interrupted else "the time limit came before its turn"

    def _search(self, op: OpFile, folder: Path, limits: Limits) -> str | None:
        """A region of another layer may have begun this search, with its own names in the op file."""
        path = folder / f"{folder.name.partition('-')[0]}.py"
        with files.writing(folder):
            folder.mkdir(exist_ok=True)
        cache.prepare(folder)
        if not (path.exists() and (folder / cache.DATABASE).exists()):
            files.write_text(path, op.source)
        files.write_json(folder / SHAPES, op.shapes)
        torch.cuda.empty_cache()  # the search needs the card's memory, which this process would otherwise keep
        began = time.monotonic()
        try:
            with _WORKER.held() as worker:
                return worker.send(search_file, path, self.options, limits).recv()
        finally:
            self.seconds += time.monotonic() - began

    def function_for(self, group: Group, tuned: Tuned) -> Callable[..., Any] | None:
        """What runs in place of the group's regions; None to leave their ops as they are."""
        op = group.op
        assert op
        if not tuned.kernel_file:
            if not (tuned.result and tuned.result.status == "no_gain"):
                return None
            original = cache.imported(tuned.result.folder / f"{tuned.result.problem}.py", op.source)
            return _named(group.name, torch.compile(original.Model(), dynamic=None if op.is_dynamic else False))
        if not op.is_dynamic:
            return _named(group.name, tuned.kernels.forward)
        family, chosen = self.families[op.family], dict[Any, Any]()

        def nearest(*arguments: Any) -> Any:
            key = len(family), tuple([x.shape for x in arguments[: len(op.shapes)]])
            if key not in chosen:
                usable = [other for other in family if other.kernel_file] or [tuned]
                chosen[key] = min(usable, key=lambda other: distance(other.shapes, key[1])).kernels.forward
            return chosen[key](*arguments)

        return _named(group.name, nearest)


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """FX names a call after its function."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    call.__name__ = call.__qualname__ = name
    return call

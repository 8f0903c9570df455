"""`kernelpro.optimize`: a live module in, the module that stands in for it out."""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import json
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import platformdirs
import torch
import triton
from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from kernelpro.agents.settings import Limits, Settings
from kernelpro.api.folder import DATABASE, OUTPUTS, RESULT, Identity, changed_dependencies, floor_budget
from kernelpro.api.machine import find_target
from kernelpro.api.upgrade import EDITION
from kernelpro.problem.live import LiveOp, Snapshot, live_op
from kernelpro.records import NO_FLOAT64, InputError, Precision
from kernelpro.report import files
from kernelpro.report.result import Result
from kernelpro.sandbox.process.spawn import python_command
from kernelpro.search.store import RunStore
from kernelpro.version import __version__

WHY_ORIGINAL = {
    "no_gain": "no kernel was measured to be faster than every baseline",
    "unchanged": "there was nothing to generate",
    "failed": "every candidate was rejected",
    "undecided": "no candidate could be verified on this machine",
}
WORTH_A_WARNING = ("fixed-size", "kernel-edited", "no-baseline", NO_FLOAT64)


@dataclass(frozen=True)
class ModuleResult(Result):
    folder: Path = Path()  # holds kernel.py, result.json, report.html and run.db


def optimize(
    module: torch.nn.Module | Callable[..., Any],
    example_inputs: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    *,
    backward: bool = False,
    precision: Precision = "match",
    frozen_weights: bool = False,
    target: str | None = None,
    budget: int = Limits.budget,
    time_limit: float | None = None,
    model: str | None = None,
    base_url: str | None = None,
    unconfined: bool = False,
    knowledge: str | Path | None = None,
    seed: int = 0,
    cache_dir: str | Path | None = None,
) -> torch.nn.Module:
    """A module that shares the weights of `module` and runs the best verified kernels. Its figures are in `.result`.

    The options are those of `kernelpro optimize`. If the kernels are not a gain, it runs the original forward.
    """
    Settings(precision=precision, frozen_weights=frozen_weights, backward=backward)
    Limits(budget, time_limit)
    inputs = _positional(module, example_inputs)
    op = live_op(module, inputs)
    terms = {
        "backward": backward,
        "precision": precision,
        "frozen-weights": frozen_weights,
        "target": find_target(target).name,
        "model": model,
        "base-url": base_url,
        "knowledge": knowledge,
        "seed": seed,
    }
    folder = Path(cache_dir or platformdirs.user_cache_path("kernelpro") / "modules").absolute() / _key(op, terms)
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # the ranks of a distributed job all ask at once
        sources = _stored_sources(folder)
        if not ((result := _read_result(folder)) and _is_finished(result, sources, budget, time_limit)):
            if not sources or changed_dependencies(RunStore(folder / DATABASE), folder):
                _put_aside(folder)
            path = folder / f"{op.name}.py"
            files.write_text(path, op.source)
            files.write_bytes(path.with_suffix(".pickle"), Snapshot.dumps(module, inputs))
            result = _search(path, {**terms, "budget": budget, "time-limit": time_limit, "unconfined": unconfined})
    return _stand_in(module, op, result)


def _positional(module: Any, given: Any) -> list[Any]:
    is_layer = isinstance(module, torch.nn.Module)
    if not (is_layer or inspect.isfunction(module)):
        raise InputError(f"optimize takes a torch.nn.Module or a Python function, not a {type(module).__name__}")
    if not isinstance(given, torch.Tensor | tuple | list | Mapping):
        raise InputError(
            f"example_inputs must be a tensor, a tuple or a dict of keywords, not a {type(given).__name__}"
        )
    args, kwargs = ((), given) if isinstance(given, Mapping) else ([given] if torch.is_tensor(given) else given, {})
    signature = inspect.signature(module.forward if is_layer else module)
    try:
        keywords = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise InputError(f"example_inputs do not fit the forward{signature}: {error}") from None
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    if unplaced := [name for name in kwargs if name in bound.kwargs or name not in keywords]:
        raise InputError(f"example_inputs cannot set {', '.join(unplaced)}: only arguments that have a position")
    return list(bound.args)


def _key(op: LiveOp, terms: Mapping[str, Any]) -> str:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    versions = __version__, EDITION, torch.__version__, triton.__version__, sys.version_info[:2]
    return f"{op.name}-{hashlib.sha256(repr((op.source, terms, card, versions)).encode()).hexdigest()[:16]}"


def _read_result(folder: Path) -> ModuleResult | None:
    """None if it is missing or damaged."""
    with suppress(OSError, ValidationError):
        return ModuleResult(**vars(TypeAdapter(Result).validate_json((folder / RESULT).read_bytes())), folder=folder)
    return None


def _stored_sources(folder: Path) -> dict[int, str]:
    """By node. Empty if the database is missing or damaged."""
    with suppress(InputError):
        if RunStore(folder / DATABASE).fact("identity", Identity):
            return {node.id: node.candidate.source for node, _ in RunStore(folder / DATABASE).nodes()}
    return {}


def _put_aside(folder: Path) -> None:
    """So that the search starts again."""
    with files.writing(folder):
        for path in (path for name in (DATABASE, *OUTPUTS) if (path := folder / name).exists()):
            path.rename(next(x for number in count(1) if not (x := folder / f"{path.name}.{number}").exists()))


def _is_finished(result: ModuleResult, sources: Mapping[int, str], budget: int, time_limit: float | None) -> bool:
    """Only the very text that was verified is ever imported."""
    kernel, verified = result.folder / result.kernel_file, sources.get(result.node or 0, "").encode()
    if result.status not in WHY_ORIGINAL and not (verified and kernel.is_file() and kernel.read_bytes() == verified):
        return False
    if result.ending == "floor":
        return budget <= floor_budget(RunStore(result.folder / DATABASE))
    is_spent = result.candidates >= budget or result.seconds >= (time_limit or float("inf"))
    return result.ending == "exhausted" or (result.ending in ("budget", "time-limit") and is_spent)


def _search(op_file: Path, options: Mapping[str, Any]) -> ModuleResult:
    """In a process of its own: a run seeds the random generators, and unpickling rewrites the classes that it finds."""
    flags = [f"--{name}" + ("" if x is True else f"={x}") for name, x in options.items() if x not in (None, False)]
    command = [*python_command("kernelpro.cli", "main"), "optimize", str(op_file), f"--out={op_file.parent}", "--json"]
    torch.cuda.empty_cache()  # the search needs the card's memory, which this process would otherwise keep
    ended = subprocess.run([*command, *flags], stdout=subprocess.PIPE, text=True)
    answer = json.loads(ended.stdout or "{}")
    if "error" in answer:
        raise InputError(answer["error"])
    if not answer or not (result := _read_result(op_file.parent)):
        raise RuntimeError(f"the search ended with status {ended.returncode}; its messages are on standard error")
    return result


def _stand_in(module: Any, op: LiveOp, result: ModuleResult) -> torch.nn.Module:
    if reason := WHY_ORIGINAL.get(result.status):
        causes = "".join(f" {x.message}" for x in result.findings if x.rule == "capture" or x.severity == "error")
        message = f"{op.name} keeps its original forward: {reason}.{causes} See {result.folder}."
        warnings.warn(message, stacklevel=3)
        fast = op.model
    else:
        fast = _imported(result.folder / result.kernel_file).ModelNew(module)
        for finding in (x for x in result.findings if x.rule in WORTH_A_WARNING):
            warnings.warn(f"{finding.message} {finding.fix}".strip(), stacklevel=3)
        if not torch.cuda.is_available():
            message = (
                f"There is no GPU, so {op.name} will run its original forward. Its kernels are in {result.folder}."
            )
            warnings.warn(message, stacklevel=3)
    if not hasattr(fast, "result"):
        type(fast).result = result  # type: ignore[attr-defined]
    return fast


def _imported(path: Path) -> Any:
    """Once for each text, so that the layers of a model share their compiled kernels."""
    name = f"kernelpro_kernels_{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]

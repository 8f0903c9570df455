"""`kernelpro.optimize`: a live module in, the module that stands in for it out."""

from __future__ import annotations

import inspect
import json
import subprocess
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.agents.settings import Limits
from kernelpro.api import cache
from kernelpro.api.cache import ModuleResult
from kernelpro.api.drop_in import Variant, drop_in, with_original_forward
from kernelpro.api.options import Options
from kernelpro.problem.live import LiveOp, Snapshot, live_op
from kernelpro.records import NO_FLOAT64, InputError, Precision
from kernelpro.report import files
from kernelpro.sandbox.process.spawn import python_command

Example = torch.Tensor | Sequence[Any] | Mapping[str, Any]
WORTH_A_WARNING = ("kernel-edited", "no-baseline", NO_FLOAT64)
MOST_LAYERS = 20  # of a module that is one op; a decoder layer has about 13


@dataclass(frozen=True)
class _Call:
    """An example, as one op."""

    inputs: list[Any]
    op: LiveOp
    snapshot: bytes


def optimize(
    module: torch.nn.Module | Callable[..., Any],
    example_inputs: Example | None = None,
    *,
    examples: Sequence[Example] = (),
    regions: bool | None = None,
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

    A small module becomes one kernel file, and a whole model is cut into regions; `regions` overrides that choice.
    The other options are those of `kernelpro optimize`. Where the kernels are not a gain, the original code runs.
    """
    terms = backward, precision, frozen_weights, target
    options = Options(*terms, budget, time_limit, model, base_url, unconfined, knowledge, seed, cache_dir)
    given = [example_inputs] * (example_inputs is not None) + list(examples)
    if not given:
        raise InputError("optimize needs example_inputs, or a list of them as `examples`")
    bound = [_bound(module, example) for example in given]
    if regions is False:
        return _as_one_op(module, [_call(module, _positional(module, *x)) for x in bound], options)
    if regions is None and (calls := _calls_of_one_op(module, bound, options)):
        return _as_one_op(module, calls, options)
    from kernelpro.api.whole_model import in_regions  # Dynamo takes two seconds to import

    return in_regions(module, bound, options)


def _bound(module: Any, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not (isinstance(module, torch.nn.Module) or inspect.isfunction(module)):
        raise InputError(f"optimize takes a torch.nn.Module or a Python function, not a {type(module).__name__}")
    if not isinstance(given, torch.Tensor | tuple | list | Mapping):
        raise InputError(
            f"example_inputs must be a tensor, a tuple or a dict of keywords, not a {type(given).__name__}"
        )
    args, kwargs = ((), given) if isinstance(given, Mapping) else ([given] if torch.is_tensor(given) else given, {})
    signature = inspect.signature(getattr(module, "forward", module))
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"example_inputs do not fit the forward{signature}: {error}") from None
    return tuple(args), dict(kwargs)


def _positional(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    bound = inspect.signature(getattr(module, "forward", module)).bind(*args, **kwargs)
    keywords = set(bound.arguments)
    bound.apply_defaults()
    if unplaced := [name for name in kwargs if name in bound.kwargs or name not in keywords]:
        raise InputError(f"example_inputs cannot set {', '.join(unplaced)}: only arguments that have a position")
    return list(bound.args)


def _call(module: Any, inputs: list[Any]) -> _Call:
    snapshot = Snapshot.dumps(module, inputs)
    return _Call(inputs, live_op(module, inputs), snapshot)


def _calls_of_one_op(module: Any, examples: Sequence[Any], options: Options) -> list[_Call] | None:
    """None for a module that is large, or that one kernel file cannot stand in for."""
    layers = list(module.modules()) if isinstance(module, torch.nn.Module) else []
    is_autocast = any(map(torch.is_autocast_enabled, ("cuda", "cpu")))
    if len(layers) > MOST_LAYERS or is_autocast or (options.frozen_weights and len(examples) > 1):
        return None
    with suppress(InputError):
        calls = [_call(module, _positional(module, *example)) for example in examples]
        return None if any(call.op.seen.failure for call in calls) else calls
    return None


def _with_larger_batch(module: Any, calls: Sequence[_Call]) -> Iterator[_Call]:
    """A size of 1 broadcasts, so kernels for a batch of 1 serve no other. A batch of 2 stands for all the others."""

    def doubled(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x.detach()] * 2).requires_grad_(x.requires_grad) if x.ndim > 1 and len(x) == 1 else x

    shapes = [shape for call in calls for shape in _shapes(call.inputs)[:1]]
    if shapes and all(len(shape) > 1 and shape[0] == 1 for shape in shapes):
        with suppress(InputError):
            yield _call(module, tree_map_only(torch.Tensor, doubled, calls[0].inputs))


def _shapes(inputs: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]


def _as_one_op(module: Any, calls: list[_Call], options: Options) -> torch.nn.Module:
    if options.frozen_weights and len(calls) > 1:
        raise InputError("with frozen_weights and regions=False, give one example")
    calls = calls if options.frozen_weights else [*calls, *_with_larger_batch(module, calls)]
    results, variants = [_result(call, options) for call in calls], []
    worth_a_warning = {*WORTH_A_WARNING, *["fixed-size"] * (len(calls) == 1)}
    for call, result in zip(calls, results, strict=True):
        if reason := result.why_original:
            warnings.warn(f"{call.op.name} keeps its original forward: {reason} See {result.folder}.", stacklevel=3)
        for finding in (x for x in result.findings if x.rule in worth_a_warning and not reason):
            warnings.warn(f"{finding.message} {finding.fix}".strip(), stacklevel=3)
        path = result.folder / result.kernel_file
        variants.append(Variant(_shapes(call.inputs), path, None if reason else path.read_text()))
    findings = tuple(x for x in results[0].findings if x.rule != "fixed-size" or len(results) == 1)
    result = replace(results[0], findings=findings, others=tuple(results[1:]))
    return (
        drop_in(module, variants, result) if any(x.source for x in variants) else with_original_forward(module, result)
    )


def _result(call: _Call, options: Options) -> ModuleResult:
    folder = options.cache / f"{call.op.name}-{options.key(call.op.source)}"
    with cache.waiting_for(folder):
        if result := cache.finished(folder, options.budget, options.time_limit):
            return result
        cache.prepare(folder)
        path = folder / f"{call.op.name}.py"
        files.write_text(path, call.op.source)
        files.write_bytes(path.with_suffix(".pickle"), call.snapshot)
        given = {name.replace("_", "-"): getattr(options, name) for name in Options.__dataclass_fields__}
        return _search(path, given | {"target": options.settings.target, "cache-dir": None})


def _search(op_file: Path, options: Mapping[str, Any]) -> ModuleResult:
    """In a process of its own: a run seeds the random generators, and unpickling rewrites the classes that it finds."""
    flags = [f"--{name}" + ("" if x is True else f"={x}") for name, x in options.items() if x not in (None, False)]
    command = [*python_command("kernelpro.cli", "main"), "optimize", str(op_file), f"--out={op_file.parent}", "--json"]
    torch.cuda.empty_cache()  # the search needs the card's memory, which this process would otherwise keep
    ended = subprocess.run([*command, *flags], stdout=subprocess.PIPE, text=True)
    answer = json.loads(ended.stdout or "{}")
    if "error" in answer:
        raise InputError(answer["error"])
    if not answer or not (result := cache.read_result(op_file.parent)):
        raise RuntimeError(f"the search ended with status {ended.returncode}; its messages are on standard error")
    return result

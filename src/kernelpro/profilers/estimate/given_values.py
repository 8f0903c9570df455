"""The values of a fake instance's inputs and weights, as the op's own `get_inputs()` and `Model()` draw them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import chdir
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from kernelpro.intercept.torch_calls import tensors_in
from kernelpro.problem import Instance, Problem
from kernelpro.problem.unallocated import with_large_tensors_fake
from kernelpro.profilers.estimate.value_log import ValueLog
from kernelpro.profilers.estimate.values import Interpreter, Values, View

Built = TypeVar("Built")


def given_values(
    problem: Problem,
    instance: Instance,
    directory: Path | None = None,
    interpreter: Interpreter | None = None,
    seed: int = 0,
) -> Values:
    """Nothing is drawn until a value is needed. A candidate's weight holds what its namesake in the op does."""
    values = Values(interpreter)

    def adopt(built: Built, build: Callable[[], Built], tensors_of: Callable[[Built], dict[str, torch.Tensor]]) -> None:
        sources = cache(partial(_drawn, build, tensors_of, directory or Path.cwd()))
        for name, tensor in tensors_of(built).items():
            values.adopt(tensor, partial(_source, sources, name))

    adopt(instance.inputs, partial(problem.inputs, seed=seed), _by_position)
    adopt(instance.model, partial(problem.model, seed=seed), _by_name)
    return values


def _source(sources: Callable[[], dict[str, View]], name: str) -> View | None:
    return sources().get(name)


def _drawn(
    build: Callable[[], Any], tensors_of: Callable[[Any], dict[str, torch.Tensor]], directory: Path
) -> dict[str, View]:
    def logged() -> dict[str, View]:
        with ValueLog(values := Values()):
            built = build()
        return {name: values.view(tensor) for name, tensor in tensors_of(built).items()}

    with chdir(directory), torch.random.fork_rng(devices=[]):
        try:
            return with_large_tensors_fake(logged)
        except Exception:  # it was built once outside the dry run, so the fault is not the op's
            return {}


def _by_position(inputs: Any) -> dict[str, torch.Tensor]:
    return {str(position): tensor for position, tensor in enumerate(tensors_in(inputs))}


def _by_name(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}": value
        for path, layer in model.named_modules()
        for name, value in (layer._parameters | layer._buffers | vars(layer)).items()
        if isinstance(value, torch.Tensor)
    }

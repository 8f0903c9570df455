"""The module that `kernelpro.optimize` returns for one op: an instance of the user's class that runs a kernel file."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelpro.api import cache
from kernelpro.problem.twin import twin_of
from kernelpro.report.result import Result

Shapes = Sequence[Sequence[int]]
GUARD_CACHE = "kernel_cache"  # the attribute in which a kernel file remembers its calls


def distance(a: Shapes, b: Shapes) -> float:
    """By how many doublings the most different of the tensors differ."""
    pairs = (zip(*shapes, strict=False) for shapes in zip(a, b, strict=False))
    return max((sum(abs(math.log2(max(x, 1) / max(y, 1))) for x, y in sizes) for sizes in pairs), default=0.0)


@dataclass(frozen=True)
class Variant:
    """What was found for one example."""

    shapes: Shapes
    path: Path
    source: str | None  # None if the original forward is the better

    def may_cover(self, shapes: Shapes) -> bool:
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return False
        return all(old != 1 or new == 1 for old, new in zip(*map(tree_leaves, (self.shapes, shapes)), strict=True))


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def twin_or_function(module: Any) -> torch.nn.Module:
    return twin_of(module) if isinstance(module, torch.nn.Module) else Function(module)


def with_original_forward(module: Any, result: Result) -> torch.nn.Module:
    twin = twin_or_function(module)
    if not hasattr(twin, "result"):
        vars(twin)["result"] = result
    return twin


def drop_in(module: Any, variants: Sequence[Variant], result: Result) -> torch.nn.Module:
    """`module` may be a function. At least one of the variants has kernels."""
    models = [x.source and cache.imported(x.path, x.source).ModelNew(module) for x in variants]
    fast: Any = models[0] if len(models) == 1 else _picking_by_shape(module, variants, models)
    kind: Any = type(fast)  # made for this instance alone
    if not hasattr(fast, "result"):
        kind.result = result
    original = type(module) if isinstance(module, torch.nn.Module) else module
    kind.__reduce_ex__ = lambda self, protocol: (_empty, (original, variants, result), self.__getstate__())
    return fast


def _empty(original: Any, variants: Sequence[Variant], result: Result) -> torch.nn.Module:
    """For `pickle` and `deepcopy` to fill. A pickle carries the kernel files, so it loads on any machine."""
    if isinstance(original, type):
        torch.nn.Module.__init__(original := object.__new__(original))
    return drop_in(original, variants, result)


def _picking_by_shape(module: Any, variants: Sequence[Variant], models: Sequence[Any]) -> Any:
    """All the models get one `__dict__`, so that they have the same weights and settings whatever is assigned."""
    fast = next(model for model in models if isinstance(model, torch.nn.Module))
    forwards = [model.forward if isinstance(model, torch.nn.Module) else None for model in models]
    for model in (model for model in models if isinstance(model, torch.nn.Module)):
        object.__setattr__(model, "__dict__", vars(fast))
    kind: Any = type(fast)
    own, original = kind.forward, super(kind.__bases__[0], fast).forward
    guard_caches: dict[int, Any] = {}

    @functools.lru_cache(maxsize=256)
    def nearest(shapes: Shapes) -> int:
        return min(
            range(len(variants)),
            key=lambda n: (not variants[n].may_cover(shapes), distance(variants[n].shapes, shapes)),
        )

    @functools.wraps(own)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not fast or torch.compiler.is_compiling():
            return own(self, *args, **kwargs)
        place = nearest(tuple(tuple(x.shape) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)))
        if (chosen := forwards[place]) is None:
            return original(*args, **kwargs)
        vars(self)[GUARD_CACHE] = guard_caches.get(place)
        try:
            return chosen(*args, **kwargs)
        finally:
            guard_caches[place] = vars(self)[GUARD_CACHE]

    kind.forward = forward
    return fast

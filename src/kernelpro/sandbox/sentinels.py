"""Find the values that an op singles out in its arguments, such as `ignore_index`, by watching it run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelpro.profilers.calls import tensors_in
from kernelpro.sandbox.arithmetic import MOVES, name_of

KEEPS_VALUES = MOVES | {"constant_pad_nd", "roll", "flip", "repeat"}
# By op: where its tensor and its constant are, and the steps from an integer constant to each side of the boundary.
TESTS = {
    **dict.fromkeys(("eq", "ne", "isin"), (0, 1, (0,))),
    **dict.fromkeys(("ge", "lt"), (0, 1, (-1, 0))),
    **dict.fromkeys(("gt", "le"), (0, 1, (0, 1))),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), (1, 4, (0,))),
    "embedding": (1, 2, (0,)),
}
MOST_LISTED = 4  # of the values given to `isin`


class Sentinels(TorchDispatchMode):
    """`found` has the number of an argument among the flattened ones, and a value that was not drawn for it."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[int, float]] = []
        self._arguments: dict[int, torch.Tensor] = {}
        self._sources: dict[StorageWeakRef, int] = {}

    def watch(self, inputs: list[Any]) -> None:
        self._arguments = {place: leaf for place, leaf in enumerate(tree_leaves(inputs)) if _has_numbers(leaf)}
        self._sources = {StorageWeakRef(leaf.untyped_storage()): place for place, leaf in self._arguments.items()}

    def _source(self, value: Any) -> int | None:
        return self._sources.get(StorageWeakRef(value.untyped_storage())) if _has_numbers(value) else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(op)
        self.found += [special for special in self._named(name, args) if special not in self.found]
        result = op(*args, **kwargs or {})
        if name in KEEPS_VALUES and _has_numbers(result) and (place := self._source(tensors_in(args)[0])) is not None:
            self._sources[StorageWeakRef(result.untyped_storage())] = place
        return result

    def _named(self, name: str, args: Sequence[Any]) -> Iterator[tuple[int, float]]:
        tensor_at, constant_at, steps = TESTS.get(name, (0, len(args), ()))
        if constant_at >= len(args) or (place := self._source(args[tensor_at])) is None:
            return
        constant, argument = args[constant_at], self._arguments[place]
        if isinstance(constant, torch.Tensor) and (
            constant.numel() > MOST_LISTED or self._source(constant) is not None
        ):
            return
        for value in constant.flatten().tolist() if isinstance(constant, torch.Tensor) else [constant]:
            for step in (0,) if argument.is_floating_point() else steps:
                is_unset = name == "embedding" and value == -1
                if math.isfinite(value) and not is_unset and not (argument == value + step).any():
                    yield place, value + step


def _has_numbers(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and value.dtype != torch.bool and not value.is_complex()

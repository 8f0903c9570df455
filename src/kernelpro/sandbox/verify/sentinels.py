"""Find the values that an op singles out in its arguments, such as `ignore_index`, by watching it run."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from kernelpro.intercept.internals import TorchDispatchMode
from kernelpro.intercept.torch_calls import tensors_in
from kernelpro.sandbox.verify.arithmetic_modes import MOVES, name_of

KEEPS_VALUES = MOVES | {"constant_pad_nd", "roll", "flip", "repeat"}
# By op: where its tensor and its constant are, and the steps from an integer constant to each side of the boundary.
TESTS = {
    **dict.fromkeys(("eq", "ne", "isin"), (0, 1, (0,))),
    **dict.fromkeys(("ge", "lt"), (0, 1, (-1, 0))),
    **dict.fromkeys(("gt", "le"), (0, 1, (0, 1))),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), (1, 4, (0,))),
    **dict.fromkeys(("clamp", "clamp_min"), (0, 1, (-1,))),
    "embedding": (1, 2, (0,)),
}
# By op: where its indices are. The first kind sums what goes to one place, and the second keeps any one of them.
ADDS_AT = {
    **dict.fromkeys(("index_add", "index_reduce", "scatter_add", "scatter_reduce"), 2),
    "embedding_dense_backward": 1,
}
WRITES_AT = {"index_copy": 2, "scatter": 2, "index_put": 1, "_index_put_impl": 1}
# Ops that refuse some integers. On a GPU that is a device-side assertion, which the process does not survive.
REFUSING = re.compile("index|gather|scatter|embedding|take|put|nll|one_hot|interleave|bincount|div|remainder|fmod")
MOST_LISTED = 4  # of the values given to `isin`


class Sentinels(TorchDispatchMode):
    """Arguments are known by their numbers among the flattened ones."""

    def __init__(self) -> None:
        super().__init__()
        self.addressing: set[int] = set()  # those from which indices or integer divisors are worked out
        self._found: list[tuple[int, float]] = []
        self._bounds: list[tuple[int, float]] = []
        self._added_at: set[int | None] = set()
        self._written_at: set[int | None] = set()
        self._origins: dict[StorageWeakRef, set[int]] = {}
        self._arguments: dict[int, torch.Tensor] = {}
        self._sources: dict[StorageWeakRef, int] = {}

    def watch(self, inputs: list[Any]) -> None:
        self._arguments = {place: leaf for place, leaf in enumerate(tree_leaves(inputs)) if _has_numbers(leaf)}
        self._sources = {StorageWeakRef(leaf.untyped_storage()): place for place, leaf in self._arguments.items()}
        self._origins = {key: {place} for place, leaf in enumerate(tree_leaves(inputs)) for key in _storages(leaf)}

    def specials(self) -> list[tuple[int, float]]:
        """Each is an argument, and a value that was not drawn for it, or was not drawn twice."""
        summed = [(x, self._arguments[x].flatten()) for x in self._arguments if x in self._added_at - self._written_at]
        repeated = [(place, int(values[0])) for place, values in summed if len(values.unique()) == len(values) > 1]
        bounds = [(place, value) for place, value in self._bounds if place not in self.addressing]
        return list(dict.fromkeys([*self._found, *repeated, *bounds]))

    def _source(self, value: Any) -> int | None:
        return self._sources.get(StorageWeakRef(value.untyped_storage())) if _has_numbers(value) else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(op)
        (self._bounds if name.startswith("clamp") else self._found).extend(self._named(name, args))
        self._note_indices(name, args)
        result = op(*args, **kwargs or {})
        origins = self._origins_of(args)
        self._origins |= {key: origins | self._origins.get(key, set()) for key in _storages(result)}
        if name in KEEPS_VALUES and _has_numbers(result) and (place := self._source(tensors_in(args)[0])) is not None:
            self._sources[StorageWeakRef(result.untyped_storage())] = place
        return result

    def _origins_of(self, value: Any) -> set[int]:
        return set().union(*(self._origins.get(key, ()) for key in _storages(value)))

    def _note_indices(self, name: str, args: Sequence[Any]) -> None:
        if REFUSING.search(name) and not (name == "div" and args[0].is_floating_point()):
            kinds = (torch.int64, torch.int32, *[torch.bool] * (name == "masked_scatter"))
            self.addressing |= self._origins_of([x for x in tensors_in(args) if x.dtype in kinds])
        if at := ADDS_AT.get(name) or WRITES_AT.get(name):
            adds = name in ADDS_AT or ("put" in name and len(args) > 3 and args[3])
            (self._added_at if adds else self._written_at).update(map(self._source, tensors_in(args[at])))

    def _named(self, name: str, args: Sequence[Any]) -> Iterator[tuple[int, float]]:
        tensor_at, constant_at, steps = TESTS.get(name, (0, len(args), ()))
        if constant_at >= len(args) or args[constant_at] is None or (place := self._source(args[tensor_at])) is None:
            return
        constant, argument = args[constant_at], self._arguments[place]
        if isinstance(constant, torch.Tensor) and (
            constant.numel() > MOST_LISTED or self._source(constant) is not None
        ):
            return
        for value in constant.flatten().tolist() if isinstance(constant, torch.Tensor) else [constant]:
            for step in (0,) * (name[:5] != "clamp") if argument.is_floating_point() else steps:
                is_unset = name == "embedding" and value == -1
                if math.isfinite(value) and not is_unset and not (argument == value + step).any():
                    yield place, value + step


def _storages(value: Any) -> list[StorageWeakRef]:
    return [StorageWeakRef(x.untyped_storage()) for x in tensors_in(value) if x.layout == torch.strided]


def _has_numbers(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and value.dtype != torch.bool and not value.is_complex()

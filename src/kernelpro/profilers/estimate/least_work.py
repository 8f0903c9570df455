"""The bytes and FLOPs that any kernel for an op must move and do, from a dry run of the op itself.

Work whose result a mask discards is left out, and so are products with a mask's zeros and rows that no index names.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelpro.hardware import Target
from kernelpro.intercept.torch_calls import LibraryCall, storage_id, tensors_in
from kernelpro.profilers.estimate import library_cost as library
from kernelpro.profilers.estimate.call_cost import Recording
from kernelpro.profilers.estimate.masks import Mask, Masks, attention_mask, kept_by, share_of, zeros_of
from kernelpro.profilers.estimate.values import on_real_tensors
from kernelpro.profilers.roofline import distinct_bytes
from kernelpro.records import Precision, Step

_NONE: Masks = frozenset()


@dataclass(frozen=True)
class LeastWork:
    bytes_moved: int
    steps: tuple[Step, ...]  # only their FLOPs and operand types


def least_work(recording: Recording, target: Target, precision: Precision) -> LeastWork:
    calls = [piece for piece in recording.work if isinstance(piece, LibraryCall)]
    demand = _Demand(calls, tensors_in(recording.output), recording.temporaries)
    flops: dict[str, float] = defaultdict(float)
    for call in reversed(calls):
        if (needed := demand.of_results(call)) is None:
            continue
        share = demand.pass_on(call, needed)
        if library.has_flops(call):
            cost = library.library_cost(call, target, precision)
            flops[demand.operand_type(call) or cost.operands] += cost.flops * share
    steps = tuple(Step("matmuls", False, 0.0, flops=int(count), operands=kind) for kind, count in flops.items())
    return LeastWork(int(demand.bytes_moved()), steps)


class _Demand:
    """Goes through the calls from the last to the first, and keeps which part of each storage is needed."""

    def __init__(self, calls: Sequence[LibraryCall], outputs: Sequence[torch.Tensor], made: frozenset[int]) -> None:
        self._zeros, self._types = zeros_of(calls), _narrow_types(calls)
        self._made = made
        self._needed: dict[int, Masks] = dict.fromkeys(map(storage_id, outputs), _NONE)
        self._moved: dict[tuple[str, int], dict[Any, float]] = defaultdict(dict)
        self._sizes: dict[int, int] = {}
        for tensor in (tensor for tensor in outputs if storage_id(tensor) in self._made):
            self._move("write", tensor, distinct_bytes(tensor))

    def bytes_moved(self) -> float:
        return sum(min(self._sizes[key], sum(parts.values())) for (_, key), parts in self._moved.items())

    def of_results(self, call: LibraryCall) -> Masks | None:
        """None if nothing uses them."""
        keys = list(map(storage_id, call.outputs))
        if call.waits or not keys or not self._made.issuperset(keys):
            return _NONE
        return max((self._needed[key] for key in keys if key in self._needed), key=share_of, default=None)

    def operand_type(self, call: LibraryCall) -> str | None:
        """A product of values that were only widened could be taken in the type that they had."""
        kinds = {self._types.get(storage_id(x)) for x in library.factors(call)}
        return kinds.pop() if len(kinds) == 1 else None

    def pass_on(self, call: LibraryCall, needed: Masks) -> float:
        """Notes what the call needs of its operands, and returns the share of its FLOPs that count."""
        name, inputs = call.name.removeprefix("aten."), call.inputs
        masks, share = dict.fromkeys(map(id, inputs), _NONE if library.has_flops(call) else needed), 1.0
        if factors := library.factors(call):
            share = self._product(call, needed, factors, masks)
        elif "scaled_dot_product" in name:
            kept = attention_mask(call)
            share = share_of(kept) * (0.8 if "backward" in name else 1)  # one of five matmuls only recomputes
            masks |= {id(call.arguments[part]): _lines(kept, "columns") for part in ("key", "value")}
        elif name in ("mul", "_softmax_backward_data") and len(inputs) == 2:
            masks[id(inputs[0])] |= self._zeros.get(storage_id(inputs[1]), _NONE)
        elif name == "_softmax":
            masks[id(inputs[0])] = self._zeros.get(storage_id(call.outputs[0]), _NONE)
        else:
            for tensor, mask in kept_by(call):
                masks[id(tensor)] |= {mask}
        for tensor in call.outputs:
            if (key := storage_id(tensor)) not in self._made:
                self._move("write", tensor, library.bytes_written(call, tensor))
            elif distinct_bytes(tensor) == _storage_bytes(tensor) and name.startswith("masked_fill"):
                self._needed.pop(key, None)
        for tensor in library.operands_read(call):
            self._need(call, tensor, masks[id(tensor)])
        return share

    def _product(self, call: LibraryCall, needed: Masks, factors: Sequence[Any], masks: dict[int, Masks]) -> float:
        """A mask says which rows of a factor are read, but nothing about the matmuls that made that factor."""
        left, right = factors
        needed = frozenset(mask for mask in needed if not mask.is_for_bytes)
        left_zeros, right_zeros = (self._zeros.get(storage_id(factor), _NONE) for factor in factors)
        if left.dim() > 2 and right.dim() > 2:
            masks[id(left)] = _lines(needed, "rows") | _lines(
                right_zeros, "rows" if right.stride(-1) == 1 else "columns"
            )
            masks[id(right)] = _lines(needed, "columns") | _lines(
                left_zeros, "columns" if left.stride(-1) == 1 else "rows"
            )
        if (used := library.groups_used(call)) < 1:
            weights = right if right.dim() == 3 else left
            masks[id(weights)] = frozenset([Mask(id(call), used, used, used, is_for_bytes=True)])
        return share_of(needed | left_zeros | right_zeros)

    def _need(self, call: LibraryCall, tensor: torch.Tensor, masks: Masks) -> None:
        key = storage_id(tensor)
        if key in self._made:
            self._needed[key] = max(self._needed.get(key, masks), masks, key=share_of)
        elif library.gathers_from(call, tensor):
            self._move("read", tensor, _gathered_bytes(call, share_of(masks)), id(call))
        else:
            self._move("read", tensor, distinct_bytes(tensor) * share_of(masks))

    def _move(self, way: str, tensor: torch.Tensor, size: float, part: Any = None) -> None:
        if tensor.layout == torch.strided:
            axes = sorted(axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[0] and axis[1] > 1)
            part, parts = part or (tensor.storage_offset(), *axes), self._moved[way, storage_id(tensor)]
            parts[part] = max(parts.get(part, 0), size)
            self._sizes[storage_id(tensor)] = _storage_bytes(tensor)


def _storage_bytes(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else 0


def _lines(masks: Masks, which: str) -> Masks:
    """The share of the rows, or of the columns, in which the masks keep anything."""
    shares = ((mask.key, getattr(mask, which)) for mask in masks)
    return frozenset(Mask((key, which), share, share, share, is_for_bytes=True) for key, share in shares)


def _gathered_bytes(call: LibraryCall, share: float) -> float:
    """Of the distinct rows. If only a share of the result is needed, each index is as likely as any to be in it."""
    source, *indices = call.inputs
    written = distinct_bytes(call.outputs[0])
    by_rows = len(indices) == 1 and call.name in ("aten.index", "aten.index_select", "aten.embedding")
    index = call.contents(indices[0], "little") if by_rows and indices[0].dtype != torch.bool else None
    if index is None or not math.prod(indices[0].shape):
        return min(distinct_bytes(source), written * share)
    with on_real_tensors():
        repeats = index.unique(return_counts=True)[1].double()
        return float((1 - (1 - share) ** repeats).sum()) * written / index.numel()


def _narrow_types(calls: Sequence[LibraryCall]) -> dict[int, str]:
    """For each storage that holds widened values: their own type. An fp8 value may have been scaled too."""
    types: dict[int, str] = {}
    for call in calls:
        name, kind = call.name.removeprefix("aten."), None
        if name in ("_to_copy", "clone", "mul") and call.outputs:
            source, result = max(call.inputs, key=distinct_bytes), call.outputs[0]
            kind = types.get(storage_id(source))
            if source.is_floating_point() and source.element_size() < result.element_size():
                kind = kind or library.OPERANDS.get(source.dtype)
            kind = None if name == "mul" and kind != "fp8" else kind
        for key in map(storage_id, call.outputs):
            types.pop(key, None)
            types.update({key: kind} if kind else {})
    return types

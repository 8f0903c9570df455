"""How much of a tensor the masks in a call keep, where their values are cheap to work out."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from kernelpro.intercept.torch_calls import LibraryCall, storage_id
from kernelpro.profilers.estimate.values import on_real_tensors

NEGLIGIBLE = -1e4  # a score this low has no weight after a softmax
_COPIES = ("_to_copy", "clone", "div", "mul", "native_dropout")


@dataclass(frozen=True)
class Mask:
    key: Hashable  # a mask that is applied twice counts once
    share: float  # of the elements
    rows: float  # the share of them in which it keeps any element
    columns: float
    is_for_bytes: bool = False


Masks = frozenset[Mask]


def share_of(masks: Masks) -> float:
    return math.prod(mask.share for mask in masks)


def attention_mask(call: LibraryCall) -> Masks:
    """Beyond `is_causal`, which the call's FLOPs allow for."""
    given = call.arguments.get("attn_mask")
    mask = None if given is None else _mask(call, given, keeps=True)
    return frozenset([mask] if mask else [])


def kept_by(call: LibraryCall) -> Iterator[tuple[torch.Tensor, Mask]]:
    """The operands of which the call passes on only a part."""
    name, given = call.name.removeprefix("aten.").removesuffix("_"), call.arguments
    choices: list[tuple[object, Mask | None]] = []
    if name == "masked_fill":
        choices = [(given["self"], _mask(call, given["mask"], keeps=False))]
    elif name == "where":
        choices = [(given[side], _mask(call, given["condition"], side == "self")) for side in ("self", "other")]
    elif name in ("tril", "triu"):
        choices = [(given["self"], _triangle(name, given["diagonal"], *given["self"].shape[-2:]))]
    return ((tensor, mask) for tensor, mask in choices if mask and isinstance(tensor, torch.Tensor))


def zeros_of(calls: Sequence[LibraryCall]) -> dict[int, Masks]:
    """For each storage, the masks outside of which it holds zeros."""
    zeros: dict[int, Masks] = {}
    scores: dict[int, tuple[LibraryCall, ...]] = {}  # the last calls that led to each, which may have masked it
    for call in (call for call in calls if call.outputs):
        name, inputs, key = call.name.removeprefix("aten.").removesuffix("_"), call.inputs, storage_id(call.outputs[0])
        found = [zeros.get(storage_id(tensor), frozenset()) for tensor in inputs]
        masks: Masks = frozenset()
        if name in _COPIES and found:
            masks = masks.union(*found) if name == "mul" else found[0]
        elif name == "_softmax_backward_data":
            masks = found[1]
        elif name in ("tril", "triu") or (name == "masked_fill" and _is_number(call.arguments["value"], 0, 0)):
            masks = found[0] | {mask for _, mask in kept_by(call)}
        elif name == "where" and (fill := _fill_of(call))[1] == 0:
            masks = frozenset(mask for tensor, mask in kept_by(call) if tensor is fill[0])
        elif name in ("_softmax", "_safe_softmax", "exp"):
            masks = frozenset(x for earlier in scores.get(storage_id(inputs[0]), ()) for x in _silenced_by(earlier))
        zeros[key] = masks
        if name in (*_COPIES, "add", "sub", "masked_fill", "where") and inputs:
            largest = max(inputs, key=lambda tensor: (tensor.is_floating_point(), tensor.numel()))
            scores[key] = (*scores.get(storage_id(largest), ())[-4:], call)
        else:
            scores.pop(key, None)
    return zeros


def _silenced_by(call: LibraryCall) -> Iterator[Mask]:
    """The masks outside of which the call leaves negligible scores."""
    name, inputs = call.name.removeprefix("aten.").removesuffix("_"), call.inputs
    if name == "masked_fill" and _is_number(call.arguments["value"], -math.inf, NEGLIGIBLE):
        yield from (mask for _, mask in kept_by(call))
    elif name == "where" and _is_number((fill := _fill_of(call))[1], -math.inf, NEGLIGIBLE):
        yield from (mask for tensor, mask in kept_by(call) if tensor is fill[0])
    elif name == "add" and len(inputs) == 2 and (mask := _mask(call, min(inputs[::-1], key=torch.Tensor.numel), True)):
        yield mask


def _fill_of(call: LibraryCall) -> tuple[torch.Tensor, object]:
    """The larger of the choices of a `where`, and the other's value if that is one known number."""
    fill, *_, tensor = sorted(call.inputs[1:], key=torch.Tensor.numel)
    real = call.contents(fill, "little") if fill.numel() == 1 else None
    with on_real_tensors():
        return tensor, None if real is None else real.item()


def _is_number(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and low <= value <= high


def _mask(call: LibraryCall, tensor: torch.Tensor, keeps: bool) -> Mask | None:
    """A boolean mask keeps the elements where it equals `keeps`, and a float one those that it does not silence."""
    if (real := call.contents(tensor, "little")) is None or not tensor.numel():
        return None
    with on_real_tensors():
        real = torch.atleast_2d(real[tuple(slice(None) if stride else slice(1) for stride in real.stride())])
        kept = real > NEGLIGIBLE if real.is_floating_point() else real.bool() == keeps
        shares = [int(part.count_nonzero()) / part.numel() for part in (kept, kept.any(-1), kept.any(-2))]
    return Mask(round(shares[0], 9), shares[0], shares[1], shares[2])


def _triangle(name: str, diagonal: int, rows: int, columns: int) -> Mask | None:
    if not rows * columns:
        return None
    last = diagonal if name == "tril" else diagonal - 1
    below = sum(min(columns, max(0, row + last + 1)) for row in range(rows)) / (rows * columns)
    share = below if name == "tril" else 1 - below
    return Mask(round(share, 9), share, 1, 1)

"""The kinds of reduction: their fields, their neutral elements, and how partial results combine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from kernelpro.compiler.ir.expr import INDEX, Expr, Kind, constant
from kernelpro.compiler.ir.formula import Number, where

FIELDS: dict[Kind, tuple[str, ...]] = {
    "sum": ("total",),
    "prod": ("product",),
    "max": ("largest",),
    "min": ("smallest",),
    "argmax": ("largest", "place"),
    "argmin": ("smallest", "place"),
    "softmax": ("peak", "total"),  # the maximum, never below the lowest finite number, and the sum of exp(x - peak)
    "moments": ("mean", "spread", "count"),  # spread is the sum of squared distances from the mean
}
NOWHERE = 2**31 - 1

Over = Callable[[Kind, Number], Number]  # reduces an expression of the partial results over them


def neutral(kind: Kind, dtype: torch.dtype) -> Expr:
    if kind in ("sum", "prod", "moments"):
        return constant(kind == "prod", dtype)
    highest = kind in ("min", "argmin")
    if dtype.is_floating_point:
        return constant(math.inf if highest else -math.inf, dtype)
    return constant(torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min, dtype)


def lowest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min


def of_one(kind: Kind, value: Number) -> list[Number]:
    """The fields for a single value."""
    if kind == "softmax":
        peak = value.at_least(lowest(value.expr.dtype))
        return [peak, (value - peak).exp()]
    if kind == "moments":
        return [value, value - value, Number(value.like(1))]
    return [value, Number(constant(0, INDEX))]


def combined(kind: Kind, parts: Sequence[Number], over: Over) -> list[Number]:
    """The fields of the whole from those of its parts. An argmax's places must count from the whole's start."""
    if kind == "softmax":
        peak = over("max", parts[0])
        return [peak, over("sum", parts[1] * (parts[0] - peak).exp())]
    if kind == "moments":  # Chan's formula, which does not cancel
        means, spreads, counts = parts
        count = over("sum", counts)
        mean = over("sum", means * counts) / count
        return [mean, over("sum", spreads + counts * (means - mean) * (means - mean)), count]
    if kind in ("argmax", "argmin"):
        best = over("max" if kind == "argmax" else "min", parts[0])
        return [best, over("min", where(parts[0].eq(best) | parts[0].ne(parts[0]), parts[1], NOWHERE))]
    return [over(kind, parts[0])]

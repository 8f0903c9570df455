"""The kinds of reduction: their fields, how one more value changes those, and how partial results combine.

Every backend's reductions, and attention, are lowered from these formulas.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpro.compiler.ir.expr import INDEX, Expr, Kind, constant
from kernelpro.compiler.ir.formula import Number, where

FIELDS: dict[Kind, tuple[str, ...]] = {
    "sum": ("sum",),
    "prod": ("prod",),
    "max": ("max",),
    "min": ("min",),
    "argmax": ("max", "argmax"),
    "argmin": ("min", "argmin"),
    "softmax": ("max", "sum_exp"),  # the maximum, never below the lowest finite number, and the sum of exp(x - max)
    "moments": ("mean", "m2", "count"),  # m2 is the sum of squared distances from the mean
}
FOLDS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
NOWHERE = 2**31 - 1

Over = Callable[[Any, Number], Number]  # reduces an expression of the parts over them, by the kind that it is given


def neutral(kind: Kind, dtype: torch.dtype) -> Expr:
    if kind in ("sum", "prod", "moments"):
        return constant(kind == "prod", dtype)
    highest = kind in ("min", "argmin")
    if dtype.is_floating_point:
        return constant(math.inf if highest else -math.inf, dtype)
    return constant(torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min, dtype)


def lowest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min


def initial(kind: Kind, dtype: torch.dtype) -> list[Expr]:
    """The fields for no values."""
    if kind == "softmax":
        return [constant(lowest(dtype), dtype), constant(0, dtype)]
    if kind in ("argmax", "argmin"):
        return [neutral(kind, dtype), constant(0, INDEX)]
    return [neutral(kind, dtype)] * len(FIELDS[kind])


def of_one(kind: Kind, value: Number) -> list[Number]:
    """The fields for a single value."""
    if kind == "softmax":
        largest = value.at_least(lowest(value.expr.dtype))
        return [largest, (value - largest).exp()]
    if kind == "moments":
        return [value, value - value, Number(value.like(1))]
    return [value, Number(constant(0, INDEX))]


def rescaling(old_max: Number, new_max: Number) -> Number:
    """What a sum of exp(x - old_max) is multiplied by to make it one of exp(x - new_max)."""
    return (old_max - new_max).apply("softmax_exp")


def online_softmax(
    running_max: Number, scores: Number, over: Over, keeps_nan: bool = False
) -> tuple[Number, Number, Number]:
    """One step (Milakov and Gimelshein, 2018): the new maximum, the factor for earlier sums, and the new weights."""
    kind, fold = ("max", FOLDS["max"]) if keeps_nan else ("fmax", "fmax")  # a NaN spoils the weights anyway
    new_max = running_max.apply(fold, over(kind, scores)).named("new_max")
    return new_max, rescaling(running_max, new_max).named("rescale"), rescaling(scores, new_max).named("weights")


def accumulated(
    kind: Kind, fields: Sequence[Number], x: Number, is_valid: Number, index: Number, over: Over
) -> list[Number]:
    """The fields after one more value, which but for "moments" is neutral where it is not valid. Indices only grow."""
    if kind == "softmax":
        new_max, rescale, weights = online_softmax(fields[0], x.named("scores"), over)
        return [new_max, fields[1] * rescale + weights]
    if kind == "moments":  # Welford's update, which does not cancel as a sum of squares would
        mean, m2, count = fields
        x = where(is_valid, x, mean).named("values")
        delta, count = (x - mean).named("delta"), (count + is_valid).named("new_count")
        mean = (mean + delta / count.apply("fmax", 1)).named("new_mean")
        return [mean, m2 + delta * (x - mean), count]
    if kind in ("argmax", "argmin"):  # as in PyTorch, the first NaN wins, and of equals the earlier
        best, x = fields[0], x.named("values")
        wins = (~(x <= best if kind == "argmax" else x >= best) & best.eq(best)).named("is_better")
        return [where(wins, x, best), where(wins, index, fields[1])]
    return [fields[0].apply(FOLDS[kind], x)]


def combined(kind: Kind, parts: Sequence[Number], over: Over) -> list[Number]:
    """The fields of the whole from those of its parts. An argmax's indices must count from the whole's start."""
    if kind == "softmax":
        largest = over("max", parts[0]).named("row_max")
        return [largest, over("sum", parts[1] * rescaling(parts[0], largest))]
    if kind == "moments":  # Chan's formula, which does not cancel
        means, m2s, counts = parts
        count = over("sum", counts)
        mean = (over("sum", means * counts) / count.apply("fmax", 1)).named("mean")
        return [mean, over("sum", m2s + counts * (means - mean) * (means - mean)), count]
    if kind in ("argmax", "argmin"):
        best = over("max" if kind == "argmax" else "min", parts[0])
        return [best, over("min", where(parts[0].eq(best) | parts[0].ne(parts[0]), parts[1], NOWHERE))]
    return [over(kind, parts[0])]

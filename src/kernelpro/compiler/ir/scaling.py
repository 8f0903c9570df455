"""Scales that follow a matmul, and how one of fp8 or int8 values is summed: the `precision` of its `Dot`."""

from __future__ import annotations

import math

import torch

from kernelpro.compiler.ir.expr import Apply, Dot, Expr
from kernelpro.compiler.ir.formula import Number, where

FAST = "fast"  # the tensor cores keep the whole sum
PROMOTED = "promoted"  # each step's sum is added to a float32 accumulator, as cuBLAS does by default
BLOCK_SCALED = "block_scaled"  # an operand may be `values * scale`, and the scale multiplies each step's sum
LONGEST_FP8_SUM = 128  # products in such a step


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def sums_by_step(dot: Dot) -> bool:
    """Whether it holds a second accumulator, for the sum of one step."""
    return dot.precision in (PROMOTED, BLOCK_SCALED)


def block_scale(dot: Dot, operand: Expr) -> tuple[Expr, Expr | None]:
    """An operand's values, and their scale."""
    if dot.precision == BLOCK_SCALED and isinstance(operand, Apply) and operand.name == "mul":
        return operand.arguments[0], operand.arguments[1]
    return operand, None


def for_sum(name: str, scale: Expr) -> Expr:
    """The scale by which to "mul" or "div" a sum, in place of each of its terms.

    Scaled one by one, terms that are zero or differ in sign add up to NaN if the scale makes them infinite. An
    infinity there would be lost in a ReLU, a clamp or a softmax.
    """
    value = Number(scale)
    overflows = value.eq(0) if name == "div" else value.abs().eq(math.inf)
    return where(overflows, math.nan, value).expr

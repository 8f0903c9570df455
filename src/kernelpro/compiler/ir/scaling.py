"""How a matmul of fp8 or int8 values is summed: the `precision` of its `Dot`."""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Apply, Dot, Expr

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

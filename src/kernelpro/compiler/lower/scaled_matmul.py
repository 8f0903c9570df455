"""`torch._scaled_mm` and `F.scaled_mm`: fp8 matmuls with a float32 scale for each tensor, row or block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import Dot, Index, Tensor
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly
from kernelpro.compiler.ir.scaling import BLOCK_SCALED, FAST, PROMOTED, is_fp8
from kernelpro.compiler.lower.context import Context, at, lowers, supported
from kernelpro.compiler.lower.matmul import as_it_lies, matmul_config
from kernelpro.compiler.lower.reductions import reduced

BLOCK = 128
TENSOR_WISE, ROW_WISE, BLOCK_1X128, BLOCK_128X128 = 0, 1, 4, 5  # the values of `F.ScalingType`


@dataclass(frozen=True)
class Scale:
    element: Callable[[Poly, Poly], Number]  # by the result's row or column, and by k
    by_block: bool = False


def _whole(scale: Tensor) -> Scale:
    supported(scale.numel is ONE)
    return Scale(lambda outer, k: at(scale, (ZERO,) * len(scale.shape)))


def _by_row(c: Context, scale: Tensor, length: Poly) -> Scale:
    c.sizes.require(scale.numel, "==", length)
    supported(sum(size is not ONE for size in scale.shape) <= 1)
    return Scale(lambda outer, k: at(scale, (outer,) * len(scale.shape)))


def _by_block(c: Context, scale: Tensor, length: Poly, depth: Poly, k_dim: int, height: int) -> Scale:
    """`scale` has the blocks of K along `k_dim`, perhaps padded, and one entry for `height` rows along the other."""
    supported(len(scale.shape) == 2)
    c.sizes.require(scale.shape[1 - k_dim], "==", length.ceil_div(height))
    c.sizes.require(scale.shape[k_dim] * BLOCK, ">=", depth)
    return Scale(lambda outer, k: at(scale, (outer // height, k // BLOCK)[:: 1 if k_dim else -1]), by_block=True)


@lowers("_scaled_mm")
def scaled_mm(
    c: Context,
    x: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
) -> Tensor:
    """The scales' shapes tell what they are for."""
    supported(scale_a.dtype == scale_b.dtype == torch.float32)
    depth, sides = x.shape[1], ((scale_a, x.shape[0], 1), (scale_b, mat2.shape[1], 0))
    if scale_a.numel is scale_b.numel is ONE:
        scales = [_whole(scale_a), _whole(scale_b)]
    elif all(scale.shape[dim] is ONE and scale.numel.hint == size.hint for scale, size, dim in sides):
        scales = [_by_row(c, scale, size) for scale, size, _ in sides]
    else:
        heights = [1 if scale.shape[1 - dim].hint == size.hint else BLOCK for scale, size, dim in sides]
        scales = [_by_block(c, x, size, depth, dim, n) for (x, size, dim), n in zip(sides, heights, strict=True)]
    return _scaled_matmul(c, x, mat2, scales, bias, use_fast_accum)


@lowers("_scaled_mm_v2")
def scaled_mm_with_recipes(
    c: Context,
    x: Tensor,
    mat2: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
) -> Tensor:
    supported(len(scale_a) == len(scale_b) == 1 and not any((*swizzle_a, *swizzle_b)))

    def read(scale: Tensor, recipe: int, length: Poly) -> Scale:
        supported(scale.dtype == torch.float32 and recipe in (TENSOR_WISE, ROW_WISE, BLOCK_1X128, BLOCK_128X128))
        if recipe in (TENSOR_WISE, ROW_WISE):
            return _whole(scale) if recipe == TENSOR_WISE else _by_row(c, scale, length)
        return _by_block(c, scale, length, x.shape[1], *((1, 1) if recipe == BLOCK_1X128 else (0, BLOCK)))

    scales = [read(scale_a[0], recipe_a[0], x.shape[0]), read(scale_b[0], recipe_b[0], mat2.shape[1])]
    return _scaled_matmul(c, x, mat2, scales, bias, use_fast_accum)


def _scaled_matmul(
    c: Context, left: Tensor, right: Tensor, scales: list[Scale], bias: Tensor | None, is_fast: bool
) -> Tensor:
    supported(is_fp8(left.dtype) and is_fp8(right.dtype) and not is_fp8(c.op.results[0].dtype))
    (rows, depth), cols = left.shape, right.shape[1]
    c.sizes.require(depth, "==", right.shape[0])
    if bias:
        c.sizes.require(bias.numel, "==", cols)
        supported(len(bias.shape) == 1)

    def operands(row: Poly, col: Poly, k: Poly) -> list[Number]:
        sides = zip((at(left, (row, k)), at(right, (k, col))), scales, (row, col), strict=True)
        return [value * scale.element(outer, k) if scale.by_block else value for value, scale, outer in sides]

    def term(index: Index) -> Number:
        first, second = operands(*index)
        return first * second

    def dot(index: Index) -> Dot:
        inner = Axis("k", depth)
        first, second = operands(index[0], index[1], inner.poly)
        summing = BLOCK_SCALED if any(scale.by_block for scale in scales) else FAST if is_fast else PROMOTED
        return Dot((), (), inner, first.expr, second.expr, left.dtype, summing, (rows * cols).hint)

    if cols is ONE:
        (total,) = reduced(c, "sum", (rows, cols, depth), [2], term)
    else:
        supported(not matmul_config(c, left, right, 2 * (rows * cols * depth).hint, may_use_tf32=False).in_library)
        as_it_lies(c, left, cols.hint)
        as_it_lies(c, right, rows.hint)
        if left.dtype != right.dtype:  # inlined, an operand would no longer tell its own type
            c.program.stored.update(x.base for x in (left, right) if x.base.body is not None)
        total = c.define((rows, cols), dot, torch.float32, "matmul")

    def finish(index: Index) -> Number:
        value = at(total, (*index, ZERO)[: len(total.shape)])
        for scale, outer in zip(scales, index, strict=True):
            value = value if scale.by_block else value * scale.element(outer, ZERO)
        return value + at(bias, index) if bias else value

    return c.define((rows, cols), finish)

"""Grouped matmuls, in one launch: each group of rows with its own matrix, or each group of terms with its own sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernelpro.compiler.ir.chains import block_for
from kernelpro.compiler.ir.expr import Dot, Expr, Index, Load, Tensor, constant
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.groups import group_of
from kernelpro.compiler.ir.index import ONE, Axis, product
from kernelpro.compiler.ir.traversal import uncast, within
from kernelpro.compiler.lower.context import Context, lowers, supported
from kernelpro.compiler.lower.indexing import clamped
from kernelpro.compiler.lower.matmul import ONE_TILE, in_library, matmul_config, matmul_operand

MOST_GROUPS = 1023  # each program reads all their ends


@lowers("_grouped_mm", "kernelpro.grouped_matmul")
def grouped_matmul(c: Context, x: Tensor, mat2: Tensor, offs: Tensor | None, out_dtype: Any = None) -> Tensor:
    """`offs` has the end of each group."""
    supported(offs and len(x.shape) == 2 and c.fusions.groups and c.chip_has("triton_mma"))
    supported(x.dtype == mat2.dtype and x.dtype in (torch.float32, torch.float16, torch.bfloat16))
    assert offs is not None
    by_rows, (count,) = len(mat2.shape) == 3, offs.shape
    supported(count is not ONE and count.hint <= MOST_GROUPS and ONE not in (*x.shape, *mat2.shape))
    depth = c.sizes.equate(x.shape[1], mat2.shape[-2])
    shape = (*[count] * (not by_rows), x.shape[0], mat2.shape[-1])
    how = matmul_config(c, x, mat2, 2 * (x.numel * mat2.shape[-1]).hint, may_use_tf32=False)
    if how.in_library and c.op.name == "_grouped_mm":
        supported(how.operand_type == x.dtype)
        return in_library(c, how, shape)
    inner = Axis("k", depth)
    left = matmul_operand(c, x, [1], how, ONE_TILE if by_rows and _only_gathers(x) else shape[-1].hint)
    right = matmul_operand(c, mat2, [len(mat2.shape) - 2], how, x.shape[0].hint)
    ends = offs if offs.body is None else _stored(c, offs, "group_ends", lambda i: offs[i])

    def dot(first: Expr, second: Expr) -> Dot:
        return Dot((), (), inner, first, second, how.operand_type, how.precision, product(shape).hint)

    def of_rows(index: Index) -> Dot:
        return dot(left[index[0], inner.poly], right[group_of(ends, index[0]), inner.poly, index[1]])

    def of_terms(index: Index) -> Dot:
        group, row, col = index
        start, end = (clamped(Number(edges[(group,)]), depth + 1) for edges in (starts, ends))
        operands = left[row, start + inner.poly], right[start + inner.poly, col]
        return dot(*(within([end - start - 1 - inner.poly], side, constant(0, side.dtype)) for side in operands))

    if by_rows:
        c.sizes.require(c.sizes.equate(count, mat2.shape[0]), "<", block_for(count.hint + 1))
    else:
        zero = constant(0, offs.dtype)
        starts = _stored(c, offs, "group_starts", lambda i: within([i[0] - 1], offs[(i[0] - 1,)], zero))
    total = c.define(shape, of_rows if by_rows else of_terms, torch.float32, "matmul")
    return c.define(shape, lambda i: total[i])


def _stored(c: Context, offs: Tensor, name: str, element: Callable[[Index], Expr]) -> Tensor:
    if (offs, name) not in c.copies:
        c.copies[offs, name] = c.define(offs.shape, element, offs.dtype, name)
        c.program.stored.add(c.copies[offs, name])
    return c.copies[offs, name]


def _only_gathers(x: Tensor) -> bool:
    """Then a tile loads its rows from where they are, at no cost in its loop."""
    load = uncast(x.body) if x.body is not None else None
    if not isinstance(load, Load) or load.index[-1] is not x.axes[-1].poly:
        return False
    return load.tensor.base.body is None and load.dtype == x.dtype

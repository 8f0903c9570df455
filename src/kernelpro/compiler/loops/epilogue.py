"""Run a matmul's epilogue on half of the tile's columns at a time.

Beside a 128 x 256 accumulator there are no registers for a whole tile of a residual, and it would spill.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import Expr, substitute
from kernelpro.compiler.ir.index import Axis, poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.traversal import find, rewrite
from kernelpro.compiler.loops.ir import BLOCK_N, Block, Final, Lanes, TileExpr, bind, integer, loop_over, named, op

HALF_BLOCK_N = op("quot", BLOCK_N, 2)


@dataclass(frozen=True, eq=False)
class ColumnHalf(TileExpr):
    value: Expr
    half: Expr  # 0 or 1, known when the kernel is compiled

    def _type(self) -> torch.dtype:
        return self.value.dtype


def can_slice(kernel: Kernel) -> bool:
    """Whether it has a pointwise epilogue with one store for each output."""
    has_phases = kernel.phases or kernel.looped_phases
    is_pointwise = not (kernel.chains or kernel.spans_columns or kernel.windows or kernel.row_tile or has_phases)
    spans = [store.axes for store in kernel.stores] + [dot.axes for dot in kernel.dots]
    is_matrix = all({kernel.row, kernel.col} <= axes for axes in spans)
    return bool(kernel.dots) and is_pointwise and is_matrix and not (kernel.groups or kernel.along_k)


def slice_epilogue(program: Block, kernel: Kernel) -> Block:
    """For a kernel of which `can_slice` holds."""
    assert kernel.col
    col, half, part = kernel.col, Axis("half", poly(2)), Axis("half_col", kernel.col.extent)

    def rule(block: Expr) -> Expr:
        if not isinstance(block, Block) or not (binding := next((x for x in block.bindings if x.axis is col), None)):
            return block
        assert isinstance(binding.value, Lanes) and binding.value.start
        first = named("first_col", op("add", binding.value.start, op("mul", half, HALF_BLOCK_N)))
        halves: dict[Expr, Expr] = {
            x: named("acc_half", ColumnHalf(x, integer(half))) for x in find(Final, *block.effects)
        }
        effects = [substitute(store, {col: part.poly}, halves) for store in block.effects]
        columns = bind(part, Lanes(first, HALF_BLOCK_N, 1), masked=True)
        return block.replace(effects=(loop_over(half, 0, 2, bindings=[columns], effects=effects, unroll=True),))

    sliced = rewrite(program, rule)
    assert isinstance(sliced, Block)
    return sliced

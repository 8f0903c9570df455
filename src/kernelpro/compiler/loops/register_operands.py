"""Which operands wgmma takes from registers: in the main, TF32 ones that are not contiguous along K.

wgmma reads those from shared memory only along K, and copying them in that way round measured four times slower. But it
takes its left operand from registers too, and threads can fill those from a tile that lies either way.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from kernelpro.compiler.ir.expr import Apply, Expr, substitute
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.traversal import rewrite
from kernelpro.compiler.loops.ir import (
    Block,
    Carried,
    Carry,
    DescriptorLoad,
    Final,
    Full,
    Lanes,
    Loop,
    TileDot,
    TileLoad,
    Variable,
    bind,
    lanes_of,
    named,
    transpose,
)

WGMMA_ROWS = 64


def through_registers(program: Block, col: Axis, block_n: int) -> Block:
    """If it is the right operand that lies so, the matmul is done as its transpose.

    So is one whose left operand is a patch, since Triton leaves a reshaped tile in shared memory only on the right.
    """
    lanes, col_down = lanes_of(program), Axis("col_down", col.extent)
    transposed: set[Variable] = set()

    def changed(carry: Carry, loop: Loop) -> Carry:
        dot = carry.next
        if type(dot) is not TileDot:
            return carry
        is_tf32 = dot.precision == "tf32" and dot.left.dtype == torch.float32
        if is_tf32 and _is_crosswise(dot.left, 1, lanes):
            return carry.replace(next=dot.replace(left=_in_registers(dot.left)))
        is_crosswise = is_tf32 and _is_crosswise(dot.right, 0, lanes)
        is_patch = isinstance(dot.left, DescriptorLoad) and len(dot.left.origin) > 3 and block_n >= WGMMA_ROWS
        if not (is_crosswise or is_patch) or not isinstance(dot.accumulator, Carried):
            return carry
        transposed.add(carry.variable)
        k_down, k = sorted((x.axis for x in loop.bindings if x.axis in lanes), key=lambda axis: lanes[axis].dim or 0)
        # Loaded the other way round: after a tl.trans, Triton would transpose it on its way into shared memory.
        left = substitute(dot.right, {k_down: k.poly, col: col_down.poly})
        left = left.replace(transposed=False) if isinstance(left, DescriptorLoad) else left
        left = _in_registers(left) if is_crosswise else left
        first = carry.first
        first = first.replace(shape=first.shape[::-1]) if isinstance(first, Full) else transpose(first)
        return Carry(carry.variable, first, dot.replace(left=left, right=transpose(dot.left)))

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Loop):
            expr = expr.replace(carries=tuple(changed(carry, expr) for carry in expr.carries))
        if isinstance(expr, Block) and transposed and any(x.axis is col for x in expr.bindings):
            return expr.replace(bindings=(*expr.bindings, bind(col_down, lanes[col].replace(dim=0), masked=True)))
        is_transposed = isinstance(expr, Final) and expr.variable in transposed
        return named("product", transpose(expr)) if is_transposed else expr

    result = rewrite(program, rule)
    assert isinstance(result, Block)
    return result


def _is_crosswise(operand: Expr, k_dim: int, lanes: Mapping[Axis, Lanes]) -> bool:
    if not isinstance(operand, TileLoad) or not (offset := operand.address.offset):
        return False
    strides = {lanes[axis].dim: abs(offset.stride(axis)) for axis in offset.axes if axis in lanes}
    return strides.keys() == {0, 1} and 0 < strides[1 - k_dim] < strides[k_dim]


def _in_registers(tile: Expr) -> Expr:
    return Apply("in_registers", (tile,), tile.dtype)

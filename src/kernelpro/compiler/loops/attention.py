"""Lower attention: a loop over the keys that carries an online softmax, so that the scores never reach memory."""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Attend, Dot, Expr, Position, cast, constant, substitute
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ZERO, Axis
from kernelpro.compiler.ir.reduction_kinds import lowest, online_softmax
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.loops.attention_mask import is_gathered, pair_loads, shortcut
from kernelpro.compiler.loops.ir import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    Binding,
    Carried,
    Carry,
    Constexpr,
    Final,
    Full,
    Lanes,
    TileDot,
    TileReduce,
    Variable,
    bind,
    integer,
    loop_over,
    named,
    new_scope,
    op,
    select,
    transpose,
)
from kernelpro.compiler.loops.matmul import Tile, dot_operand
from kernelpro.compiler.loops.reductions import reducing
from kernelpro.compiler.loops.values import KernelLowering

SEARCH_BLOCK = 1024
LONGEST_MASKED_STEP = 64  # keys; a mask's addresses take the registers that a longer step would need


def lower_attention(c: KernelLowering, attend: Attend, tile: Tile, transposed_loads: bool) -> list[Binding]:
    """Lowers all three fields. Returns the axes that the program must bind for them."""
    row, col, dot = c.kernel.row, c.kernel.col, attend.dot
    assert col
    query = dot_operand(c, substitute(dot.left, {dot.inner: col.poly}), col, dot, "query")
    channel, row_across = Axis("channel", dot.inner.extent), Axis("row_across", row.extent)

    def over_keys(state: list[Expr], score: Expr, first: Expr, end: Expr, block: Expr, masked: bool) -> list[Expr]:
        key_start, key, key_down = (Axis(name, attend.over.extent) for name in ("key_start", "key", "key_down"))
        score = substitute(score, {attend.over: key.poly})
        (scored,) = find(Dot, score)
        if transposed_loads:  # each key's channels lie side by side
            loaded = substitute(scored.right, {dot.inner: col.poly, key: key_down.poly})
            keys = transpose(dot_operand(c, loaded, col, dot, "keys"))
        else:
            keys = dot_operand(c, substitute(scored.right, {dot.inner: channel.poly}), channel, dot, "keys")
            # Triton lays a warp along a gather's first axis. With the queries first, each lane would fetch a sector.
            for load in (load for load in pair_loads(score, row, key) if is_gathered(load, key)):
                c.lowered[load] = transpose(c.value(substitute(load, {row: row_across.poly, key: key_down.poly})))
        c.lowered[scored] = named("qk", TileDot(query, keys, None, dot.precision))
        scores = Number(c.filled(score, [key], (), constant(-torch.inf, torch.float32))).named("scores")
        values = dot_operand(c, substitute(attend.value, {attend.over: key_down.poly}), key_down, dot, "values")

        scope, variables = new_scope(), [Variable(name, torch.float32) for name in ("acc", "row_max", "row_sum")]
        acc, row_max, row_sum = (Number(Carried(variable, scope)) for variable in variables)
        new_max, rescale, weights = online_softmax(row_max, scores, reducing(1))
        weighted = TileDot(cast(weights.expr, dot.operand_type), values, (acc * rescale).expr, dot.precision)
        nexts = weighted, new_max.expr, (row_sum * rescale + reducing(1)("sum", weights)).expr
        lanes = (bind(axis, Lanes(integer(key_start), block, dim), masked) for axis, dim in ((key, 1), (key_down, 0)))
        loop = loop_over(
            key_start, first, end, block, scope=scope, bindings=lanes, carries=map(Carry, variables, state, nexts)
        )
        return [Final(loop, variable) for variable in variables]

    # With one dimension, the row's maximum and sum would take a mask's layout, and the softmax be done in both layouts.
    zero, column = constant(0, torch.float32), (BLOCK_M, integer(1))
    least = constant(lowest(torch.float32), torch.float32)
    state: list[Expr] = [Full((BLOCK_M, BLOCK_N), zero), Full(column, least), Full(column, zero)]
    first, end, block = integer(attend.first), _end(c, attend), integer(BLOCK_K)
    if unmasked := shortcut(attend, row):
        clear = _first_failure(c, attend, unmasked.test, first, end)
        state = over_keys(state, unmasked.score, first, clear, block, masked=False)
        is_short = op("lt", BLOCK_K, LONGEST_MASKED_STEP)
        first, block = clear, Constexpr("MASKED_K", op("choose", is_short, BLOCK_K, LONGEST_MASKED_STEP))
    acc, row_max, row_sum = map(Number, over_keys(state, attend.score, first, end, block, masked=True))
    divisor = where(row_sum.eq(0), 1, row_sum) if attend.empty_is_zero else row_sum
    for number, field in enumerate([(acc / divisor).named("attended"), row_max, row_sum]):
        c.lowered[attend.with_field(number)] = field.expr
    # Rows past the end repeat the last, which takes no registers for a mask.
    clamped = op("minimum", tile[row].replace(dim=1), row.extent - 1)
    return [bind(channel, Lanes(None, BLOCK_N, 0), masked=True), bind(row_across, clamped)]


def _end(c: KernelLowering, attend: Attend) -> Expr:
    """One past the last key that any row of the tile can see."""
    end = integer(attend.over.extent)
    if attend.end is not Position(attend.over.extent):
        own = c.filled(attend.end, attend.end.axes, (), constant(0, attend.end.dtype))
        end = op("minimum", TileReduce("max", own, None) if c.kernel.row in attend.end.axes else own, end)
    if attend.first is not ZERO:
        end = op("minimum", attend.stop, end)
    return named("key_end", end)


def _first_failure(c: KernelLowering, attend: Attend, test: Expr, first: Expr, end: Expr) -> Expr:
    """The start of the first block of keys in which `test` does not hold throughout."""
    start, key = (Axis(name, attend.over.extent) for name in ("search_start", "searched"))
    comment = "Up to the first key that it may hide, the mask need not be read."
    lanes = bind(key, Lanes(integer(start), integer(SEARCH_BLOCK), None), masked=True)
    loop = loop_over(start, first, end, SEARCH_BLOCK, bindings=[lanes], comment=comment)
    found = Variable("first_hidden", torch.int32)
    so_far = Carried(found, loop.scope)
    failing = TileReduce("min", select(c.value(substitute(test, {attend.over: key.poly})), so_far, integer(key)), None)
    carry = Carry(found, op("to_int32", end), op("minimum", so_far, op("to_int32", failing)))
    rounded = op("mul", op("quot", Final(loop.replace(carries=(carry,)), found), BLOCK_K), BLOCK_K)
    return named("unmasked_end", rounded if attend.first is ZERO else op("maximum", rounded, first))

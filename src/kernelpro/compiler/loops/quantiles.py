"""Lower a quantile to a radix search: each pass over the row settles one digit of the key, from the highest down."""

from __future__ import annotations

from kernelpro.compiler.ir.expr import INDEX, Apply, Expr, Position, constant
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, Axis
from kernelpro.compiler.ir.quantiles import Quantile
from kernelpro.compiler.loops.ir import (
    BLOCK_M,
    BLOCK_N,
    Carried,
    Carry,
    Final,
    Full,
    Lanes,
    Variable,
    bind,
    integer,
    loop_over,
    named,
    new_scope,
    op,
)
from kernelpro.compiler.loops.reductions import reducing
from kernelpro.compiler.loops.values import KernelLowering

DIGIT_BITS = 4  # a pass compares each key with 16 pivots, which takes about as long as reading it from memory
COMMENT = f"Radix search for the key at which the sorted row's running sum passes the limit, {DIGIT_BITS} bits a pass."


def search_quantile(c: KernelLowering, quantile: Quantile, is_looped: bool) -> Expr:
    dtype, scope, digit = quantile.body.dtype, new_scope(), Axis("digit", ONE)
    cut, below = Variable("cut", INDEX), Variable("below_cut", dtype)
    low = Number(Carried(cut, scope))
    shift = named("shift", op("sub", quantile.bits - DIGIT_BITS, op("mul", digit, DIGIT_BITS)))
    pivots = (low + Number(Lanes(None, integer(1 << DIGIT_BITS), 1)).apply("shl", shift)).named("pivots")
    sums, limit = _sums_below(c, quantile, pivots.expr, is_looped), Number(c.value(quantile.limit))
    fits = (~(sums >= limit if quantile.is_strict else sums > limit)).named("fits")
    column, largest = (BLOCK_M, integer(1)), "fmax" if dtype.is_floating_point else "max"
    carries = [
        Carry(cut, Full(column, integer(-(1 << quantile.bits - 1))), reducing(1)("max", where(fits, pivots, low)).expr),
        Carry(below, Full(column, constant(0, dtype)), reducing(1)(largest, where(fits, sums, 0)).expr),
    ]
    loop = loop_over(digit, 0, quantile.bits // DIGIT_BITS, scope=scope, carries=carries, comment=COMMENT)
    c.lowered.update((quantile.with_field(number), Final(loop, x)) for number, x in enumerate((cut, below)))
    return c.lowered[quantile]


def _sums_below(c: KernelLowering, quantile: Quantile, pivots: Expr, is_looped: bool) -> Number:
    col, zero = quantile.over, constant(0, quantile.body.dtype)
    keys, weights = named("key", c.value(quantile.key)), named("weight", c.filled(quantile.body, [col], (), zero))
    in_tile = Number(Apply("sums_below", (keys, weights, pivots), zero.dtype))
    if not is_looped:
        return in_tile.named("sums")
    start, scope, sums = Axis("col_start", col.extent), new_scope(), Variable("sums", zero.dtype)
    first = Full((BLOCK_M, integer(1 << DIGIT_BITS)), zero)
    carry = Carry(sums, first, (Number(Carried(sums, scope)) + in_tile).expr)
    lanes = bind(col, Lanes(Position(start.poly), BLOCK_N, 1), masked=True)
    return Number(Final(loop_over(start, 0, col.extent, BLOCK_N, scope=scope, bindings=[lanes], carries=[carry]), sums))

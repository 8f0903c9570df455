"""The blocks of keys that one tile of a chain visits: those that no mask touches, and then the ones at the edges."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from kernelpro.compiler.ir.expr import INDEX, Expr, Position, substitute
from kernelpro.compiler.ir.index import ZERO, Axis
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.masks import assuming, key_range
from kernelpro.compiler.loops.attention_mask import pair_loads, shortcut
from kernelpro.compiler.loops.ir import (
    BLOCK_K,
    Carried,
    Carry,
    Constexpr,
    Final,
    Lanes,
    TileReduce,
    Variable,
    bind,
    integer,
    loop_over,
    named,
    op,
    select,
)
from kernelpro.compiler.loops.values import KernelLowering

SEARCH_BLOCK = 1024
LONGEST_MASKED_STEP = 64  # keys; a mask's addresses take the registers that a longer step would need
# With fewer, the loop waits on memory or has few steps, and a copy of it without masks gains nothing.
LEAST_ROWS, LEAST_KEYS = 64, 256


@dataclass(frozen=True)
class KeyBlocks:
    counter: Axis
    start: Expr
    stop: Expr
    step: Expr
    place: Expr  # of the first key in a block
    limit: Expr | None  # of the keys that may be loaded, if a block can reach it
    scores: Sequence[Expr]  # of each chain
    comment: str = ""


def has_longer_last_rows(kernel: Kernel) -> bool:
    """As under a causal mask."""
    keys = key_range(kernel.chains)
    return any(kernel.row in x.axes for x in keys.upper) and not keys.lower


def key_blocks(c: KernelLowering, rows: Lanes) -> list[KeyBlocks]:
    kernel, chains = c.kernel, c.kernel.chains
    chain, keys = chains[0], key_range(chains)
    length = chain.over.extent

    def bound(values: Sequence[Expr], tightest: str, over_rows: str) -> Expr:
        """Of all the values for each row, and then of the tile's rows."""
        value = _fold(tightest, [c.value(x) for x in dict.fromkeys(values)])
        if kernel.row not in value.axes:
            return value
        if isinstance(value, Position) and kernel.row not in (value.index - kernel.row.poly).axes:
            first_row, shift = named("first_row", rows.start or integer(0)), value.index - kernel.row.poly
            edge, shift = (first_row, shift) if over_rows == "min" else (op("add", first_row, rows.size), shift - 1)
            return edge if shift is ZERO else op("add", edge, shift)
        neutral = integer(length if over_rows == "min" else 0)
        return TileReduce(over_rows, select(c.mask([kernel.row]), value, neutral), None)

    lower, upper = list(keys.lower), list(keys.upper)
    if all(x.begin is not Position(ZERO) for x in chains):
        lower.append(_fold("minimum", [x.begin for x in chains]))
        upper.append(_fold("maximum", [x.end for x in chains]))
    stops = [integer(x) for x in dict.fromkeys([length, chain.stop])]
    begin = integer(chain.first)
    if lower:
        begin = named("key_begin", _rounded_down(op("maximum", bound(lower, "maximum", "min"), begin)))
    end = named("key_end", _fold("minimum", [bound(upper, "minimum", "max"), *stops] if upper else stops))
    # What lies behind a sequence's length is not read, so it may be anything. A loaded mask needs even limits.
    is_even = any(kernel.row in x.axes for x in upper) or pair_loads(chain.score, kernel.row, chain.over)
    limit = integer(length) if is_even or not upper else end
    masked, unread = [x.score for x in chains], shortcut(chain, kernel.row) if len(chains) == 1 else None
    counter = Axis("key_start", length)
    if not unread and (kernel.row.extent.hint < LEAST_ROWS or length.hint < LEAST_KEYS):
        return [KeyBlocks(counter, begin, end, BLOCK_K, integer(counter), limit, masked)]

    first = begin
    if keys.lower:
        latest = op("add", bound(keys.lower, "maximum", "max"), op("sub", BLOCK_K, 1))
        first = named("unmasked_begin", _rounded_down(op("maximum", latest, begin)))
    last = op("minimum", bound(keys.upper, "minimum", "min"), end) if keys.upper else end
    last = _first_failure(c, chain.over, unread.test, first, last) if unread else last
    last = named("unmasked_end", op("maximum", _rounded_down(last), first))
    plain = [assuming(x.replace(score=unread.score) if unread else x, keys.outcomes) for x in chains]
    inner = KeyBlocks(counter, first, last, BLOCK_K, integer(counter), None, plain, "No mask touches these keys.")
    step: Expr = BLOCK_K
    if unread:
        step = Constexpr("MASKED_K", op("choose", op("lt", BLOCK_K, LONGEST_MASKED_STEP), BLOCK_K, LONGEST_MASKED_STEP))
    if not keys.lower:
        counter = Axis("key_start", length)
        return [inner, KeyBlocks(counter, last, end, step, integer(counter), limit, masked)]
    edge, skipped = Axis("edge", length), named("unmasked", op("sub", last, first))
    place = named("key_start", select(op("lt", edge, first), integer(edge), op("add", edge, skipped)))
    comment = "The blocks on both sides of those."
    return [inner, KeyBlocks(edge, begin, op("sub", end, skipped), step, place, limit, masked, comment)]


def _fold(name: str, values: Sequence[Expr]) -> Expr:
    return reduce(partial(op, name), values)


def _rounded_down(key: Expr) -> Expr:
    return op("mul", op("quot", key, BLOCK_K), BLOCK_K)


def _first_failure(c: KernelLowering, over: Axis, test: Expr, first: Expr, end: Expr) -> Expr:
    """The first key for which `test` does not hold."""
    start, key = (Axis(name, over.extent) for name in ("search_start", "searched"))
    comment = "Up to the first key that it may hide, the mask need not be read."
    lanes = bind(key, Lanes(integer(start), integer(SEARCH_BLOCK), None), masked=True)
    loop = loop_over(start, first, end, SEARCH_BLOCK, bindings=[lanes], comment=comment)
    found = Variable("first_hidden", INDEX)
    so_far = Carried(found, loop.scope)
    failing = TileReduce("min", select(c.value(substitute(test, {over: key.poly})), so_far, integer(key)), None)
    carry = Carry(found, op("to_int32", end), op("minimum", so_far, op("to_int32", failing)))
    return Final(loop.replace(carries=(carry,)), found)

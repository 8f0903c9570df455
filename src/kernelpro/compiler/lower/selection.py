"""A small top-k, as a chain of maxima over integers that hold both a value and its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Alias, Apply, Index, Kind, Position, Tensor, constant
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, Poly, named, poly
from kernelpro.compiler.ir.reduction_kinds import neutral
from kernelpro.compiler.ir.traversal import within
from kernelpro.compiler.lower.context import Context, at, lowers, replaced, supported, wrap
from kernelpro.compiler.lower.indexing import clamped
from kernelpro.compiler.lower.reductions import reduced

Element = Callable[[Index], Number]
Key = Callable[[Number, Poly], Number]  # of a value at a place

LARGEST_K = 8  # each rank is one more reduction of the row
LONGEST_ROW = 4096  # that is ranked whole
SMALLEST_CHUNK = 256
PLACE_MASK = 2**31 - 1
NO_KEY = torch.iinfo(torch.int64).min


@lowers("topk")
def top_k(c: Context, x: Tensor, k: Any, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    """Equal values come in the order of their places, and a NaN is larger than any number, as in PyTorch."""
    supported(x.shape and sorted and x.dtype in (torch.float32, torch.float16, torch.bfloat16))
    dim, count = wrap(dim, len(x.shape)), c.fixed(k)
    length = x.shape[dim]
    supported(count <= LARGEST_K and length.hint < PLACE_MASK)
    c.sizes.require(length, ">=", count)
    c.sizes.require(length, "<", PLACE_MASK)

    def key(value: Number, place: Poly) -> Number:
        """No two keys of a row are equal, so the next rank is the largest key below the last."""
        bits = Number(Apply("ordered_bits", (value.expr,), torch.int32))
        ordinal = (bits if largest else ~bits).to(torch.int64)
        return ordinal.apply("shl", 32) | (PLACE_MASK - Number(Position(place)))

    if length.hint <= LONGEST_ROW:
        best = _best(c, x.shape, dim, lambda i: key(Number(x[i]), i[dim]), count)
    else:
        best = _best_of_chunks(c, x, dim, key, count, "max" if largest else "min")

    def value(index: Index) -> Number:
        bits = _ranked(best, index, dim).apply("shr", 32).to(torch.int32)
        return Number(Apply("from_ordered_bits", ((bits if largest else ~bits).expr,), torch.float32))

    shape = replaced(x.shape, dim, poly(count))
    places = c.define(shape, lambda i: _place(_ranked(best, i, dim)), torch.int64, "places")
    c.ranges[places] = length
    return c.define(shape, value), places


def _place(key: Number) -> Number:
    return PLACE_MASK - (key & PLACE_MASK).to(torch.int32)


def _best(c: Context, shape: Index, dim: int, key: Element, count: int, name: str = "rank") -> list[Tensor]:
    """The largest keys along `dim`, a tensor for each rank."""
    ranks: list[Tensor] = []

    def remaining(index: Index) -> Number:
        own = Number(Alias(f"{name}_key", c.op.name, key(index).expr))
        return where(own < at(ranks[-1], index), own, NO_KEY) if ranks else own

    for number in range(1, count + 1):
        (rank,) = reduced(c, "max", shape, [dim], remaining)
        rank.name = f"{name}{number}"
        ranks.append(rank)
    c.program.stored.update(ranks)
    return ranks


def _ranked(ranks: Sequence[Tensor], index: Index, dim: int) -> Number:
    """The key whose rank is `index[dim]`."""
    found = at(ranks[0], index)
    for number, rank in enumerate(ranks[1:], start=1):
        found = where(Number(Position(index[dim])).eq(number), at(rank, index), found)
    return Number(Alias("key", ranks[0].label, found.expr))


def _best_of_chunks(c: Context, x: Tensor, dim: int, key: Key, count: int, kind: Kind) -> list[Tensor]:
    """The k best values lie in the k chunks with the best extremes, so a long row costs one plain pass.

    The chunks are padded to as many as the values in k of them, so that one kernel ranks both.
    """
    length, size = x.shape[dim], SMALLEST_CHUNK
    while count * size * size < 2 * length.hint:  # with room for rows twice as long
        size *= 2
    chunks, width = named(length.ceil_div(size)), poly(count * size)
    c.sizes.require(chunks, "<=", width.hint)

    def in_chunk(index: Index) -> Number:
        place = index[dim] * size + index[dim + 1]
        value = x[replaced(replaced(index, dim + 1), dim, place)]
        return Number(within([length - 1 - place], value, neutral(kind, value.dtype)))

    (extremes,) = reduced(c, kind, replaced(x.shape, dim, chunks, poly(size)), [dim + 1], in_chunk)
    extremes.name = f"chunk_{kind}"
    c.program.stored.add(extremes)

    def keyed(tensor: Tensor, index: Index) -> Number:
        last, place = tensor.shape[dim] - 1, index[dim]
        return Number(within([last - place], key(Number(tensor[index]), place).expr, constant(NO_KEY, torch.int64)))

    shape = replaced(x.shape, dim, width)
    best_chunks = _best(c, shape, dim, lambda i: keyed(extremes, replaced(i, dim, i[dim], ZERO)), count, "chunk")

    def candidate(index: Index) -> Number:
        chunk = _ranked(best_chunks, replaced(index, dim, index[dim] // size), dim)
        # A row of fewer than k chunks has ranks with no key. Those point at a chunk past its end.
        start = clamped(_place(chunk), chunks + ONE) * size
        return keyed(x, replaced(index, dim, start + index[dim] % size))

    return _best(c, shape, dim, candidate, count)

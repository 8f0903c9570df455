"""Top-k, on keys that hold a value and its place: a chain of maxima for a small k, else sorts in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isqrt
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Alias, Apply, Index, Position, Tensor, constant
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, Poly, named, poly
from kernelpro.compiler.ir.reduction_kinds import neutral
from kernelpro.compiler.ir.tiling import WIDEST_SORT
from kernelpro.compiler.ir.traversal import within
from kernelpro.compiler.lower.context import Context, TopK, at, lowers, replaced, supported, wrap
from kernelpro.compiler.lower.indexing import clamped
from kernelpro.compiler.lower.reductions import reduced
from kernelpro.compiler.lower.sort_keys import FLOATS, KEYED, NO_KEY, PLACE_MASK, key_of, ordinal, place_of, sorted_keys
from kernelpro.problem.scalars import value_of

Element = Callable[[Index], Number]

LARGEST_K = 8  # each rank is one more reduction of the row
LARGEST_SORTED_K = 1024
LONGEST_ROW = 4096  # that is ranked whole
SMALLEST_CHUNK = 256


@lowers("topk")
def top_k(c: Context, x: Tensor, k: Any, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    """Equal values come in the order of their places, and a NaN is larger than any number, as in PyTorch."""
    supported(x.shape)
    dim = wrap(dim, len(x.shape))
    length = x.shape[dim]
    supported(length.hint < PLACE_MASK)
    c.sizes.require(length, "<", PLACE_MASK)
    if value_of(k) <= LARGEST_K and x.dtype in FLOATS:
        values, places = _by_maxima(c, x, dim, c.fixed(k), largest)
    else:
        values, places = by_sorting(c, x, dim, c.extent(c.size(k)), largest)
    c.ranges[places] = length
    if largest and sorted:
        c.top_ks[values] = TopK(x, dim, values, places)
    return values, places


@lowers("kthvalue")
def kth_smallest(c: Context, x: Tensor, k: Any, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    supported(x.shape)
    dim, count = wrap(dim, len(x.shape)), c.extent(c.size(k))
    shape = replaced(x.shape, dim, *[ONE] * keepdim)

    def last(ranked: Tensor) -> Tensor:
        return c.define(shape, lambda i: ranked[*i[:dim], count - 1, *i[dim + keepdim :]], ranked.dtype)

    return tuple(map(last, by_sorting(c, x, dim, count, largest=False)))


def by_sorting(c: Context, x: Tensor, dim: int, count: Poly, largest: bool) -> tuple[Tensor, Tensor]:
    """The first `count` of a stable sort. The values are read from their places, since a key has no negative zero."""
    length = x.shape[dim]
    supported(c.fusions.sorts and c.structure.rewrites and x.dtype in KEYED and length is not ONE)
    supported(count.hint <= LARGEST_SORTED_K or length.hint <= WIDEST_SORT)
    supported(length.hint < 2**30)
    c.sizes.require(length, "<", 2**30)
    c.sizes.require(length, ">=", count)
    keys = _sorted_best(c, x.shape, dim, lambda i: ordinal(Number(x[i]), not largest), count, "ranked")
    shape = replaced(x.shape, dim, count)
    places = c.define(shape, lambda i: place_of(Number(keys[i])), torch.int64, "places")
    return c.define(shape, lambda i: x[replaced(i, dim, clamped(at(places, i), length))], x.dtype), places


def _sorted_best(c: Context, shape: Index, dim: int, ordinals: Element, count: Poly, name: str) -> Tensor:
    """Sorted keys that begin with the `count` largest. Those lie in the `count` chunks with the largest maxima."""
    length = shape[dim]
    if length.hint <= WIDEST_SORT:
        return sorted_keys(c, shape, dim, lambda i: key_of(ordinals(i), i[dim]), name)
    most = 1 << (count.hint - 1).bit_length()
    size = min(WIDEST_SORT // most, 1 << (isqrt(length.hint // most) - 1).bit_length())  # two sorts of like length
    maxima = _chunk_maxima(c, shape, dim, size, ordinals)
    chunks = maxima.shape[dim]
    best = _sorted_best(
        c, replaced(shape, dim, chunks), dim, lambda i: at(maxima, replaced(i, dim, i[dim], ZERO)), count, "best_chunks"
    )

    def candidate(index: Index) -> Number:
        rank = index[dim] // size
        place = clamped(place_of(Number(best[replaced(index, dim, rank)])), chunks + ONE) * size + index[dim] % size
        key = key_of(ordinals(replaced(index, dim, place)), place)
        # A shorter row than the example's may have fewer than `count` chunks. A rank with no key points past its end.
        exists = within([length - 1 - place], key.expr, constant(NO_KEY, torch.int64))
        return Number(within([best.shape[dim] - 1 - rank], exists, constant(NO_KEY, torch.int64)))

    return sorted_keys(c, replaced(shape, dim, named(count * size)), dim, candidate, name)


def _chunk_maxima(c: Context, shape: Index, dim: int, size: int, element: Element) -> Tensor:
    length = shape[dim]

    def in_chunk(index: Index) -> Number:
        place = index[dim] * size + index[dim + 1]
        value = element(replaced(replaced(index, dim + 1), dim, place)).expr
        return Number(within([length - 1 - place], value, neutral("max", value.dtype)))

    (maxima,) = reduced(c, "max", replaced(shape, dim, named(length.ceil_div(size)), poly(size)), [dim + 1], in_chunk)
    maxima.name = "chunk_max"
    c.program.stored.add(maxima)
    return maxima


def _by_maxima(c: Context, x: Tensor, dim: int, count: int, largest: bool) -> tuple[Tensor, Tensor]:
    """No two keys of a row are equal, so the next rank is the largest key below the last."""
    c.sizes.require(x.shape[dim], ">=", count)
    if x.shape[dim].hint <= LONGEST_ROW:
        best = _best(c, x.shape, dim, lambda i: key_of(_bits(Number(x[i]), largest), i[dim]), count)
    else:
        best = _best_of_chunks(c, x, dim, count, largest)

    def value(index: Index) -> Number:
        bits = _ranked(best, index, dim).apply("shr", 32).to(torch.int32)
        return Number(Apply("from_ordered_bits", ((bits if largest else ~bits).expr,), torch.float32))

    shape = replaced(x.shape, dim, poly(count))
    return c.define(shape, value), c.define(shape, lambda i: place_of(_ranked(best, i, dim)), torch.int64, "places")


def _bits(value: Number, largest: bool) -> Number:
    """An ordinal from which the value can be had back."""
    bits = Number(Apply("ordered_bits", (value.expr,), torch.int32))
    return bits if largest else ~bits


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


def _best_of_chunks(c: Context, x: Tensor, dim: int, count: int, largest: bool) -> list[Tensor]:
    """The k best values lie in the k chunks with the best extremes, so a long row costs one plain pass.

    The chunks are padded to as many as the values in k of them, so that one kernel ranks both.
    """
    length, size = x.shape[dim], SMALLEST_CHUNK
    while count * size * size < 2 * length.hint:  # with room for rows twice as long
        size *= 2
    chunks, width = named(length.ceil_div(size)), poly(count * size)
    c.sizes.require(chunks, "<=", width.hint)

    # A NaN would win a minimum of floats too, although it is the last of the smallest.
    extremes = _chunk_maxima(c, x.shape, dim, size, lambda i: Number(x[i]) if largest else _bits(Number(x[i]), False))

    def keyed(tensor: Tensor, index: Index) -> Number:
        last, place, value = tensor.shape[dim] - 1, index[dim], Number(tensor[index])
        key = key_of(_bits(value, largest) if tensor.dtype.is_floating_point else value, place)
        return Number(within([last - place], key.expr, constant(NO_KEY, torch.int64)))

    shape = replaced(x.shape, dim, width)
    best_chunks = _best(c, shape, dim, lambda i: keyed(extremes, replaced(i, dim, i[dim], ZERO)), count, "chunk")

    def candidate(index: Index) -> Number:
        chunk = _ranked(best_chunks, replaced(index, dim, index[dim] // size), dim)
        # A row of fewer than k chunks has ranks with no key. Those point at a chunk past its end.
        start = clamped(place_of(chunk), chunks + ONE) * size
        return keyed(x, replaced(index, dim, start + index[dim] % size))

    return _best(c, shape, dim, candidate, count)

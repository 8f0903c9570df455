"""A stable sort of integers from a small, known range: count each chunk's, add those up, and rank within chunks."""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Index, Load, Position, Scan, Tensor, axes_for, constant
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ZERO, Poly, named, poly
from kernelpro.compiler.ir.traversal import within
from kernelpro.compiler.lower.context import Context, at
from kernelpro.compiler.lower.indexing import clamped, clamped_to
from kernelpro.compiler.lower.reductions import reduced
from kernelpro.compiler.lower.views import seen_through

CHUNK = 128  # each element is compared with all the others of its chunk, and with each value of the range
MOST_VALUES = 1025
MOST_COUNTS = 1 << 17  # one program adds them up


def small_range(c: Context, x: Tensor) -> Poly | None:
    """A size that all elements of a vector are below, none being negative, if counting them pays."""
    if len(x.shape) != 1 or x.dtype.is_floating_point:
        return None

    def keeps_values(tensor: Tensor, source: Tensor) -> bool:
        return tensor.dtype in (source.dtype, torch.int32, torch.int64) and not source.dtype.is_floating_point

    source = seen_through(Load(x, (ZERO,), ()), keeps_values).tensor
    highest = None if source.dtype.is_floating_point else clamped_to(source)
    values = c.ranges.get(source) if highest is None else highest + 1
    if values is None or values.hint > MOST_VALUES or values.hint * x.numel.hint > MOST_COUNTS * CHUNK:
        return None
    return named(values)


def ranks_by_counting(c: Context, x: Tensor, values: Poly, descending: bool) -> Tensor:
    """The place of each element in the sorted vector."""
    (length,), size = x.shape, poly(CHUNK)
    c.sizes.require(length, "<", 2**30)
    chunks = named(length.ceil_div(CHUNK))

    keys = c.define(x.shape, lambda i: x[i], torch.int32, "keys")

    def key(place: Poly) -> Number:
        value = at(keys, [place])
        return Number(value.like(values - 1)) - value if descending else value

    def matches(place: Poly, wanted: Number) -> Number:
        return Number(
            within([length - 1 - place], key(place).eq(wanted).to(torch.int32).expr, constant(0, torch.int32))
        )

    (counts,) = reduced(
        c, "sum", (values, chunks, size), [2], lambda i: matches(i[1] * CHUNK + i[2], Number(Position(i[0])))
    )
    (over,) = axes_for([values * chunks], "r")

    def count(place: Poly) -> Number:
        return at(counts, [place // chunks, place % chunks, ZERO])

    def start(i: Index) -> Number:
        return Number(Scan("sum", over, count(over.poly).expr, i[0], over.extent.hint)) - count(i[0])

    starts = c.define([over.extent], start, torch.int32, "starts")

    def is_earlier_equal(i: Index) -> Number:
        return matches(i[0] // CHUNK * CHUNK + i[1], key(i[0])) * (Number(Position(i[1])) < i[0] % CHUNK)

    (earlier,) = reduced(c, "sum", (length, size), [1], is_earlier_equal)

    def rank(i: Index) -> Number:
        return at(starts, [clamped(key(i[0]), values) * chunks + i[0] // CHUNK]) + at(earlier, [i[0], ZERO])

    ranks = c.define(x.shape, rank, torch.int32, "rank")
    counts.name, earlier.name = "counts", "earlier_equals"
    c.program.stored.update([counts, starts, ranks, *[keys] * (x.base.body is not None)])
    return ranks

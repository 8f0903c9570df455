"""A sort of rows in which all below the k-th largest is -inf: the top k, any ties with the k-th, then -inf.

If the k-th largest is NaN, nothing was masked, and this says nothing of the row past its first k. So it answers only
what does not depend on the rest: the softmax, which is then all NaN, and where a sample from that softmax is.
"""

from __future__ import annotations

import math
import sys

import torch

from kernelpro.compiler.ir.expr import (
    INDEX,
    Apply,
    Constant,
    Expr,
    Index,
    Load,
    Position,
    Reduce,
    Scalar,
    Scan,
    Tensor,
    constant,
    substitute,
)
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, named, poly
from kernelpro.compiler.ir.program import Softmax
from kernelpro.compiler.ir.traversal import within
from kernelpro.compiler.lower.context import Context, Sort, TopK, Unsupported, at, replaced, supported
from kernelpro.compiler.lower.indexing import clamped
from kernelpro.compiler.lower.reductions import reduced
from kernelpro.compiler.lower.unsorting import seen

CHUNK = 4096
KEEPS_NAN = ("add", "sub", "mul", "div", "neg", "log", "exp")


def top_k_behind(c: Context, sort: Sort) -> TopK:
    """If the sort is of `where(x < x.topk(k).values[..., -1:], -inf, x)`."""
    index, ranked = sort.x.index, {top.x for top in c.top_ks.values()}

    def is_end(tensor: Tensor) -> bool:
        return tensor in ranked or tensor in c.top_ks

    match seen(sort.x[index]) if sort.x.body else None:
        case Apply("where", (mask, fill, kept)):
            match seen(mask):
                case Apply("lt", (left, right)) if isinstance(kth := seen(right, is_end), Load):
                    top = c.top_ks.get(kth.tensor)
                    if top and top.dim == sort.dim and top.x.shape == sort.x.shape:
                        supported(kth.index == replaced(index, top.dim, top.count - 1))
                        supported(seen(left, is_end) is seen(kept, is_end) is Load(top.x, index, ()))
                        _require_minus_infinity(c, seen(fill))
                        return top
    raise Unsupported


def _require_minus_infinity(c: Context, fill: Expr) -> None:
    """An argument or an attribute, such as a `filter_value`, must stay so."""
    source = c.program.graph.sources.get(fill.template) if isinstance(fill, Scalar) else None
    if source is not None and source.value == -math.inf:
        c.sizes.require(fill, "<", -sys.float_info.max)
    else:
        supported(isinstance(fill, Constant) and fill.text == "-inf")


class MaskedSort:
    """One pass over the rows counts, for each chunk, the elements that are kept and those that tie with the k-th."""

    def __init__(self, c: Context, sort: Sort) -> None:
        self.c, self.top, self.dim, self.shape = c, top_k_behind(c, sort), sort.dim, sort.x.shape
        self.length, self.descending = self.shape[self.dim], sort.descending
        c.sizes.require(self.length, "<", 2**30)
        self.chunks = named(self.length.ceil_div(CHUNK))
        self.kept_in, self.tied_in = self._chunk_counts("kept_in_chunk", False), self._chunk_counts("ties", True)
        by_chunk = replaced(self.shape, self.dim, self.chunks)
        (self.kept,) = reduced(c, "sum", by_chunk, [self.dim], lambda i: self._count(self.kept_in, i))
        self.kept.name = "kept"
        self.ordered = c.define(self.shape, self._value, sort.x.dtype, "ordered")
        self.softmaxes: list[Tensor] = []
        c.program.stored.add(self.top.values)

    def _kth(self, index: Index) -> Number:
        return at(self.top.values, replaced(index, self.dim, self.top.count - 1))

    def _is_among(self, index: Index, is_tied: Number) -> Number:
        """1 for an element that ties with the k-th, or else for one that is masked. Past the row's end, 0."""
        x, kth = Number(self.top.x[index]), self._kth(index)
        return self._in_row(index, where(is_tied, x.eq(kth), x < kth))

    def _in_row(self, index: Index, holds: Number) -> Number:
        return Number(within([self.length - 1 - index[self.dim]], holds.to(INDEX).expr, constant(0, INDEX)))

    def _chunk_counts(self, name: str, of_ties: bool) -> Tensor:
        def is_counted(i: Index) -> Number:
            index = replaced(replaced(i, self.dim + 1), self.dim, i[self.dim] * CHUNK + i[self.dim + 1])
            x, kth = Number(self.top.x[index]), self._kth(index)
            return self._in_row(index, x.eq(kth) if of_ties else ~(x < kth))

        shape = replaced(self.shape, self.dim, self.chunks, poly(CHUNK))
        (counts,) = reduced(self.c, "sum", shape, [self.dim + 1], is_counted)
        counts.name = name
        self.c.program.stored.add(counts)
        return counts

    def _count(self, counts: Tensor, index: Index) -> Number:
        return Number(counts[replaced(index, self.dim, index[self.dim], ZERO)])

    def _value(self, index: Index) -> Expr:
        rank = index[self.dim] if self.descending else self.length - 1 - index[self.dim]
        rest = where(Number(Position(rank)) < at(self.kept, index), self._kth(index), -math.inf)
        return within([self.top.count - 1 - rank], self.top.values[replaced(index, self.dim, rank)], rest.expr)

    def softmax(self) -> Tensor:
        c, values = self.c, self.top.values
        peak, total = reduced(c, "softmax", values.shape, [self.dim], lambda i: at(values, i))

        def weight(value: Number, index: Index) -> Number:
            return (value - at(peak, index)).apply("fast_exp")

        def inverse_sum(i: Index) -> Number:
            return 1 / (at(total, i) + weight(self._kth(i), i) * (at(self.kept, i) - self.top.count))

        scale = c.define(total.shape, inverse_sum, total.dtype, "scale")
        weights = c.define(self.shape, lambda i: weight(at(self.ordered, i), i) * at(scale, i))
        c.program.softmaxes[weights] = Softmax(self.ordered, self.dim, peak, scale, empty_is_zero=False)
        self.softmaxes.append(weights)
        return weights

    def digest(self, index: Index) -> tuple[Number, Number]:
        """An element of the top k and its probability. The k-th has that of all its ties beyond the top k too."""
        softmax, value = self.c.program.softmaxes[self.softmaxes[0]], Number(self.top.values[index])
        weight = (value - at(softmax.peak, index)).apply("fast_exp") * at(softmax.scale, index)
        is_last = Number(Position(index[self.dim])).eq(self.top.count - 1)
        return value, weight * where(is_last, at(self.kept, index) - self.top.count + 1, 1)

    def places_of(self, ranks: Tensor) -> Tensor:
        """`order.gather(dim, ranks)`, for one sample a row. Past the top k, a rank says which tie or masked element."""
        c, dim, rows = self.c, self.dim, replaced(self.shape, self.dim, ONE)
        supported(self.descending)  # or a row of NaN weights would sample its smallest
        supported(len(ranks.shape) == len(rows) and ranks.shape[dim] is ONE and self._is_sample(ranks))
        c.broadcast_shapes([ranks.shape, rows])
        supported([size.hint for size in ranks.shape] == [size.hint for size in rows])
        by_chunk = replaced(rows, dim, self.chunks)
        (ties,) = reduced(c, "sum", by_chunk, [dim], lambda i: self._count(self.tied_in, i))
        is_tied = c.define(rows, lambda i: at(ranks, i).to(INDEX) < at(self.kept, i), torch.bool, "is_tied")

        def among_equals(i: Index) -> Number:
            return at(ranks, i).to(INDEX) - at(self.kept, i) + where(at(is_tied, i), at(ties, i), 0)

        def in_chunk(i: Index) -> Number:  # the last chunk's masked are too many, which no rank reaches
            return where(at(is_tied, i), self._count(self.tied_in, i), CHUNK - self._count(self.kept_in, i))

        nth = c.define(rows, among_equals, INDEX, "nth")
        is_before = self._at_most(c.define(by_chunk, in_chunk, INDEX, "equals"), nth)
        (chunk,) = reduced(c, "sum", by_chunk, [dim], lambda i: at(is_before, i))
        (skipped,) = reduced(c, "sum", by_chunk, [dim], lambda i: at(is_before, i) * in_chunk(i))
        chunk.name, left = "chunk", c.define(rows, lambda i: at(nth, i) - at(skipped, i), INDEX, "nth_in_chunk")

        def is_equal(i: Index) -> Number:
            return self._is_among(replaced(i, dim, clamped(at(chunk, i), self.chunks) * CHUNK + i[dim]), at(is_tied, i))

        is_earlier = self._at_most(c.define(replaced(rows, dim, poly(CHUNK)), is_equal, INDEX, "is_equal"), left)
        (offset,) = reduced(c, "sum", is_earlier.shape, [dim], lambda i: at(is_earlier, i))

        def place(i: Index) -> Number:
            in_top = at(self.top.places, replaced(i, dim, clamped(at(ranks, i), self.top.count)))
            return where(at(ranks, i) < self.top.count, in_top, at(chunk, i) * CHUNK + at(offset, i))

        return c.define(rows, place, torch.int64)

    def _at_most(self, counts: Tensor, limit: Tensor) -> Tensor:
        """1 where the running sum of `counts` has not passed `limit`."""
        over = Axis("r", counts.shape[self.dim])

        def element(i: Index) -> Number:
            so_far = Scan("sum", over, counts[replaced(i, self.dim, over.poly)], i[self.dim], counts.numel.hint)
            return Number(so_far) <= at(limit, i)

        return self.c.define(counts.shape, element, INDEX, "is_before")

    def _is_sample(self, ranks: Tensor) -> bool:
        """Whether they are within the row, and 0 where the softmax is NaN; `multinomial` raises an error there."""
        index = self.ordered.index
        match seen(ranks[replaced(index, self.dim, ZERO)]):
            case Reduce("argmax" | "argmin", 1, (over,), body, ()) if over.extent is self.length:
                return self._is_nan(substitute(body, {over: index[self.dim]}), index)
            case Load(Tensor(call=call), place) if call and call.name == "multinomial":
                weights, is_own_row = call.tensors[0], place == replaced(index, self.dim, ZERO)
                return is_own_row and weights.shape == self.shape and self._is_nan(weights[index], index)
        return False

    def _is_nan(self, expr: Expr, index: Index) -> bool:
        """Whether it must be NaN in a row whose softmax is."""
        match seen(expr, self.softmaxes.__contains__):
            case Load(tensor, place):
                return tensor in self.softmaxes and replaced(place, self.dim) == replaced(index, self.dim)
            case Scan(body=body) | Reduce(kind="sum", body=body, guards=()):
                return self._is_nan(body, index)
            case Apply(name, arguments) if name in KEEPS_NAN:
                return any(self._is_nan(x, index) for x in arguments)
            case Apply("where", (mask, _, other)) if isinstance(test := seen(mask), Apply):
                is_false = test.name in ("lt", "le", "gt", "ge") and any(self._is_nan(x, index) for x in test.arguments)
                return is_false and self._is_nan(other, index)
        return False

"""Answer questions about the rows that a sort would give, from the rows as they are."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import (
    INDEX,
    Alias,
    Apply,
    Expr,
    Kind,
    Position,
    Scan,
    Tensor,
    axes_for,
    constant,
    position,
    substitute,
)
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, product, unflatten
from kernelpro.compiler.ir.kernel import Kernel, Store, TileAxis
from kernelpro.compiler.ir.quantiles import Quantile
from kernelpro.compiler.ir.traversal import tensors_read
from kernelpro.compiler.lower.context import Context, Sort, replaced
from kernelpro.compiler.lower.reductions import reduced
from kernelpro.compiler.lower.sort_keys import ordinal

KEY_BITS = {torch.float32: 32, torch.float16: 20, torch.bfloat16: 16}  # of an ordinal; the rest follow from its sign
EACH = Number(constant(1, INDEX))  # the weight that makes a running sum a count


@dataclass(frozen=True)
class Cut:
    """For each row: the key at which a running sum passes its limit, and the sum of the weights of all keys before."""

    key: Number
    before: Number


class SortedRows:
    """All expressions are over `index`, in which `place` runs along a row. Keys ascend in the order of the sort."""

    def __init__(self, c: Context, sort: Sort) -> None:
        self.c, self.sort, self.dim, self.shape = c, sort, sort.dim, sort.x.shape
        self.axes = axes_for(self.shape)
        self.index, self.place = tuple(map(position, self.axes)), self.axes[sort.dim]
        self.row_index, self.length = replaced(self.index, sort.dim, ZERO), self.shape[sort.dim]
        self.bits = KEY_BITS[sort.x.dtype]
        self.key = self.defined(self.key_of(Number(sort.x[self.index])), "key")
        self.cuts: dict[tuple[Expr, Expr, bool], Cut] = {}
        self.reductions: dict[tuple[Kind, Expr], list[Tensor]] = {}
        # For some weights: the keys, the weights and the length of a shorter row that has the same cuts.
        self.digests: dict[Expr, tuple[Number, Number, Poly]] = {}
        self.scans: dict[Expr, Number] = {}
        c.sizes.require(self.length, "<", 2**30)

    def key_of(self, value: Number) -> Number:
        bits = ordinal(value, self.sort.descending)
        return bits if self.bits == 32 else bits.apply("shr", 32 - self.bits)

    def value_of(self, key: Number) -> Number:
        bits = ~key if self.sort.descending else key
        if spare := 32 - self.bits:
            bits = bits.apply("shl", spare) | (bits.apply("shr", 31) & (1 << spare) - 1)
        return Number(Apply("from_ordered_bits", (bits.expr,), torch.float32))

    def at(self, value: Number, index: tuple[Poly, ...]) -> Number:
        return Number(substitute(value.expr, dict(zip(self.axes, index, strict=True))))

    def defined(self, value: Number, name: str, label: str = "") -> Number:
        """As a tensor of its own, so that fusion may store it."""
        is_wide = self.place in value.expr.axes
        shape = self.shape if is_wide else replaced(self.shape, self.dim, ONE)
        tensor = self.c.define(shape, lambda i: self.at(value, i), value.expr.dtype, name)
        tensor.label = label or name
        return Number(tensor[self.index if is_wide else self.row_index])

    def reduced(self, kind: Kind, value: Number, field: int = 0, name: str = "") -> Number:
        if (kind, value.expr) not in self.reductions:
            fields = reduced(self.c, kind, self.shape, [self.dim], lambda i: self.at(value, i))
            self.reductions[kind, value.expr] = fields
            fields[0].name, fields[0].label = name or fields[0].name, name or kind
        return Number(self.reductions[kind, value.expr][field][self.row_index])

    def running_sum(self, value: Number) -> Number:
        if value.expr not in self.scans:
            over = Axis("r", self.length)
            body = substitute(value.expr, {self.place: over.poly})
            scan = Scan("sum", over, body, self.place.poly, self.sort.x.numel.hint)
            self.scans[value.expr] = self.defined(Number(scan), "cumsum")
        return self.scans[value.expr]

    def cut(self, weight: Number, limit: Number, is_strict: bool = False) -> Cut:
        if (memo := (weight.expr, limit.expr, is_strict)) in self.cuts:
            return self.cuts[memo]
        sizes = replaced(self.shape, self.dim)
        keys, weight, length = self.digests.get(weight.expr, (self.key, weight, self.length))
        row, col = TileAxis("row", product(sizes)), TileAxis("col", length)
        digits = unflatten(position(row), sizes)
        index = (*digits[: self.dim], col.poly, *digits[self.dim :])
        key, body, bound = (self.at(x, index).expr for x in (keys, weight, limit))
        search = Quantile(0, col, key, body, bound, is_strict, self.bits)
        shape, dims, stores = replaced(self.shape, self.dim, ONE), tuple(range(len(self.shape))), []
        for number, name in enumerate(("cut", "below_cut")):
            field = search.with_field(number)
            tensor = Tensor(name, shape, field.dtype, dims, made_from=tuple(tensors_read(search)), label="quantile")
            tensor.layer, tensor.function = self.c.op.layer, self.c.op.function
            stores.append(Store(self.c.add(tensor), replaced(index, self.dim, ZERO), Alias(name, "quantile", field)))
        self.c.program.scans.update(dict.fromkeys((x.tensor for x in stores), Kernel(row, col, tuple(stores))))
        self.cuts[memo] = Cut(*(Number(x.tensor[self.row_index]) for x in stores))
        return self.cuts[memo]

    def is_past(self, weight: Number, limit: Number, is_inclusive: bool, or_equal: bool = False) -> Number:
        """Whether the running sum in sorted order is above `limit` at each element. Equal keys keep their order."""
        cut = self.cut(weight, limit, or_equal)
        is_tied = self.key.eq(cut.key)
        tied = self.defined(where(is_tied, weight, 0), "tied", "where")
        among_ties = self.running_sum(tied)
        total = cut.before + (among_ties if is_inclusive else among_ties - tied)
        return self.defined(
            (self.key > cut.key) | (is_tied & (total >= limit if or_equal else total > limit)), "is_past", "gt"
        )

    def has_rank_from(self, first: Poly) -> Number:
        """Whether at least so many elements come before each. The row's first and last need no search."""
        whole = self.key.to(torch.int64).apply("shl", 32) | Number(Position(self.place.poly))
        counts: dict[Kind, Poly] = {"min": first, "max": self.length - first}
        for kind, count in counts.items():
            if count.hint == 1:
                self.c.sizes.require(count, "==", 1)
                end = self.reduced(kind, whole, name="first" if kind == "min" else "last")
                is_end = Number(Position(self.place.poly)).eq(end.to(INDEX))
                return ~is_end if kind == "min" else is_end
        return self.is_past(EACH, Number(EACH.like(first)), is_inclusive=True)

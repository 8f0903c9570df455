"""Work that is done on sorted rows and then put back in place, as top-p filtering is, done with no sort.

Pointwise ops and reductions do not depend on the order. A comparison of a running sum of probabilities, or of the
rank, with one number a row holds on one side of a cut, which a search finds. All else needs the sort.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import (
    INDEX,
    Alias,
    Apply,
    Expr,
    Load,
    Lookup,
    Position,
    Reduce,
    Scan,
    Tensor,
    Within,
    cast,
    substitute,
)
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import Poly
from kernelpro.compiler.ir.program import sources
from kernelpro.compiler.ir.traversal import aliased, element, tensors_read
from kernelpro.compiler.lower.context import Context, Sort, Unsupported, replaced, supported
from kernelpro.compiler.lower.sorted_rows import EACH, SortedRows

MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge"}
ANY_ORDER = ("sum", "max", "min", "softmax")


@dataclass(frozen=True)
class _RunningSum:
    weight: Expr
    is_inclusive: bool


def seen(expr: Expr, is_end: Callable[[Tensor], bool] = lambda _: False) -> Expr:
    """The expression behind definitions, names and the casts that change no order, and at most round."""
    while True:
        if isinstance(expr, Load) and expr.tensor.body is not None and not is_end(expr.tensor):
            expr = element(expr.tensor, expr.tensor.body, Load(expr.tensor, expr.index, ()))
        elif isinstance(expr, Alias) or (isinstance(expr, Apply) and expr.name == "cast" and _keeps_value(expr)):
            (expr,) = expr.operands()
        else:
            return expr


def _keeps_value(converted: Apply) -> bool:
    types = converted.arguments[0].dtype, converted.dtype
    return all(x in (torch.int32, torch.int64) for x in types) or (
        types[0].is_floating_point and types[0].itemsize > 1 and types[1] == torch.float32
    )


def unsorted(c: Context, sort: Sort, x: Tensor) -> Tensor:
    """Each element of `x`, which is in the order of the sort, at the place that it came from."""
    unsorting = _Unsorting(c, sort)
    value = Number(unsorting.moved(x[unsorting.index]))
    return c.define(sort.x.shape, lambda i: unsorting.at(value, i))


class _Unsorting(SortedRows):
    def __init__(self, c: Context, sort: Sort) -> None:
        super().__init__(c, sort)
        self.done: dict[Expr, Expr] = {}
        self.values = {sort.values, c.masked_sorts[sort].ordered} if sort in c.masked_sorts else {sort.values}
        self.from_sort = {sort.order, *filter(None, self.values)}
        for tensor in c.program.tensors:
            if not self.from_sort.isdisjoint(sources(tensor)):
                self.from_sort.add(tensor)

    def moved(self, expr: Expr) -> Expr:
        """In `expr`, `place` is a place in the sorted row; in the result, it is that element's own."""
        if self.place not in expr.axes and self.from_sort.isdisjoint(tensors_read(expr)):
            return expr
        if expr not in self.done:
            self.done[expr] = self._moved(expr)
        return self.done[expr]

    def _moved(self, expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return self._loaded(expr)
        if isinstance(expr, Reduce):
            supported(expr.kind in ANY_ORDER and not expr.guards and self.place not in expr.axes)
            supported([axis.extent for axis in expr.over] == [self.length])
            body = self.moved(substitute(expr.body, {expr.over[0]: self.place.poly}))
            return self.reduced(expr.kind, Number(body), expr.field).expr
        if isinstance(expr, Within):
            value, outside = Number(self.moved(expr.inside)), Number(self.moved(expr.outside))
            for guard in expr.guards:
                value = where(self._holds(guard), value, outside)
            return value.expr
        if isinstance(expr, Apply) and expr.name in MIRRORED:
            for name, (left, right) in ((expr.name, expr.arguments), (MIRRORED[expr.name], expr.arguments[::-1])):
                if self.place not in right.axes and (running := self._running_sum(left)):
                    return self._compared(running, name, Number(self.moved(right))).expr
        supported(not expr.bound() and not any(index.axes for index in expr.indices()))
        return expr.rebuild(tuple(map(self.moved, expr.operands())), expr.indices())

    def _loaded(self, load: Load) -> Expr:
        tensor = load.tensor
        supported(all(guard.axes == {self.place} for guard in load.guards))  # a `Within` around it has the same
        if tensor in self.values or tensor is self.sort.order:
            supported(replaced(load.index, self.dim) == replaced(self.index, self.dim))
            if (rank := load.index[self.dim]) is self.place.poly:
                return self.sort.x[self.index] if tensor in self.values else cast(Position(rank), tensor.dtype)
            supported(tensor in self.values and self.place not in rank.axes)
            supported(self.from_sort.isdisjoint(tensors_read(Position(rank))))
            return self.value_of(self.cut(EACH, Number(Position(rank))).key).expr
        if any(map(self._is_own_place, load.index)):  # a gather by the order
            index = tuple(self.place.poly if self._is_own_place(place) else place for place in load.index)
            others = [Position(place) for place in load.index if not self._is_own_place(place)]
            supported(tensor not in self.from_sort and all(self.moved(place) is place for place in others))
            return Load(tensor, index, ())
        if tensor.body is None:
            raise Unsupported
        return aliased(tensor, self.moved(element(tensor, tensor.body, Load(tensor, load.index, ()))))

    def _is_own_place(self, place: Poly) -> bool:
        is_whole = isinstance(place.atom, Lookup) and place.atom.size is self.length
        return is_whole and seen(place.atom.value) is Load(self.sort.order, self.index, ())  # type: ignore[union-attr]

    def _holds(self, guard: Poly) -> Number:
        """Of a slice along the sorted row."""
        rest = guard.substitute({self.place: self.place.poly * 0})
        supported(not rest.axes and self.place.poly in (guard - rest, rest - guard))
        return self.has_rank_from(rest * -1) if guard - rest is self.place.poly else ~self.has_rank_from(rest + 1)

    def _running_sum(self, expr: Expr) -> _RunningSum | None:
        match seen(expr):
            case Position(index) if index is self.place.poly:
                return _RunningSum(EACH.expr, False)
            case Scan("sum", over, body, at) if at in (self.place.poly, self.place.poly - 1):
                weight = self._probability(substitute(body, {over: self.place.poly}))
                is_whole = over.extent is self.length and self.place not in body.axes
                return _RunningSum(weight, at is self.place.poly) if weight and is_whole else None
            case Apply("sub", (left, right)) if (whole := self._running_sum(left)) and whole.is_inclusive:
                return _RunningSum(whole.weight, False) if self._probability(right) is whole.weight else None
        return None

    def _probability(self, expr: Expr) -> Expr | None:
        """A softmax along the row, taken before or after the sort: none is negative, and one NaN means all are."""
        softmaxes = self.c.program.softmaxes
        load = found = seen(expr, softmaxes.__contains__)
        if self.sort.values and load is Load(self.sort.values, self.index, ()):
            found = seen(self.sort.x[self.index], softmaxes.__contains__)
        if not isinstance(found, Load) or found.tensor not in softmaxes or softmaxes[found.tensor].empty_is_zero:
            return None
        return cast(load, torch.float32) if found.index[softmaxes[found.tensor].dim] is self.place.poly else None

    def _compared(self, running: _RunningSum, name: str, limit: Number) -> Number:
        or_equal, is_above = name in ("ge", "lt"), name in ("gt", "ge")
        if running.weight is EACH.expr:
            supported(limit.expr.dtype in (torch.int32, torch.int64))
            limit = limit.at_least(-1).at_most(self.length).to(INDEX)
            is_past = self.is_past(EACH, limit, running.is_inclusive, or_equal)
            return is_past if is_above else ~is_past
        supported(limit.expr.dtype == torch.float32)
        weight = self.defined(Number(self.moved(running.weight)), "probability")
        masked = self.c.masked_sorts.get(self.sort)
        if masked and tensors_read(running.weight)[0] in masked.softmaxes:
            values, weights = masked.digest(self.index)
            self.digests[weight.expr] = self.key_of(values), weights, masked.top.count
        # Only by rounding could probabilities sum to more than 1.
        reachable = limit if or_equal else Number(Alias("limit", "where", where(limit >= 1, math.inf, limit).expr))
        is_past = self.is_past(weight, reachable, running.is_inclusive, or_equal)
        return weight.eq(weight) & (is_past if is_above else ~is_past & limit.eq(limit))

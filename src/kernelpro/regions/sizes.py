"""Work out which of a region's sizes are free, and how all the others follow from them.

An ATen graph has literals where the model had `batch * tokens` or `head_dim // 2`. With formulas in their place, the
verifier can shrink a region, and one kernel file serves other shapes.

Every symbol stands for a known size of the graph, its `actual`, and two formulas are made one only if their actuals are
equal. So a relation that is missed, or assumed by coincidence, never changes what the region computes in that graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import sympy
import torch
from sympy import Expr, Integer, Symbol
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from kernelpro.problem.graph import SMALLEST_SIZE
from kernelpro.regions import nodes
from kernelpro.regions.cut import Region
from kernelpro.regions.nodes import name_of, value_of

Shape = list[Expr]
Arguments = dict[str, Any]
MOST_PARTS = 8  # a slice is taken for a fraction of its axis if the denominator is at most this


def actual_of(size: Any) -> Expr:
    """A size in the graph's own symbols."""
    size = value_of(size) if isinstance(size, Node) else size
    return sympy.expand(size.node.expr) if isinstance(size, torch.SymInt) else Integer(size)


def _is_small(actual: Expr) -> bool:
    return actual.is_number and abs(actual) < SMALLEST_SIZE


def _quotient(a: Expr, b: Expr) -> Expr | None:
    """None unless it is a whole number for all values of the symbols."""
    ratio = a / b if a.is_number and b.is_number else sympy.cancel(a / b)
    return sympy.expand(ratio) if sympy.fraction(sympy.together(ratio))[1] == 1 else None


class Sizes:
    def __init__(self, region: Region) -> None:
        self.actuals: dict[Symbol, Expr] = {}
        self._solved: dict[Symbol, Expr] = {}
        self._shapes: dict[Node, Any] = {}  # a shape, or for an op with several results a list of them
        self._arguments: dict[Node, Arguments] = {}
        self._shapes |= {node: self._fresh_shapes(value_of(node)) for node in region.inputs}
        self.widths = [shape[-1] for shape in self._shapes.values() if len(shape) > 2]
        for node in region.body:
            if nodes.is_item(node):
                self._shapes[node] = self._shapes[node.all_input_nodes[0]][node.args[1]]
            else:
                self._shapes[node] = self._fresh_shapes(value_of(node))
                self._arguments[node] = self._relate(node)

    def shape(self, node: Node) -> Shape:
        return list(map(self.resolved, self._shapes[node]))

    def arguments(self, node: Node) -> Arguments:
        """With formulas in place of its sizes."""
        return self._arguments[node]

    def resolved(self, formula: Expr) -> Expr:
        while not self._solved.keys().isdisjoint(formula.free_symbols):
            formula = formula.xreplace(self._solved)
        return sympy.expand(formula)

    def actual(self, formula: Expr) -> Expr:
        return sympy.expand(formula.xreplace(self.actuals))

    def fresh(self, actual: Expr) -> Expr:
        if actual in (0, 1):
            return actual
        symbol = Symbol(f"n{len(self.actuals):05}", positive=True, integer=True)
        self.actuals[symbol] = actual
        return symbol

    def _fresh_shapes(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._fresh_shapes, value))
        return [self.fresh(actual_of(size)) for size in getattr(value, "shape", ())]

    def equate(self, a: Expr, b: Expr) -> bool:
        """Returns whether the two are equal in the graph."""
        if self.actual(a) != self.actual(b):
            return False
        while self._refine(self.resolved(a), self.resolved(b)):
            pass
        return True

    def _refine(self, a: Expr, b: Expr) -> bool:
        """One step towards making them the same formula. Returns whether another may follow."""
        if a == b:
            return False
        a, b = sympy.fraction(a / b) if not (a.is_Add or b.is_Add) else (a, b)
        lone = [(x, y) for x, y in ((a, b), (b, a)) if x.is_Symbol and not y.has(x) and "-" not in str(y)]
        if lone:
            symbol, formula = max(lone, key=lambda pair: pair[0].name)
            self._solved[symbol] = formula
            return False
        if a.is_Add or b.is_Add:
            return False
        left, right = (sympy.Mul.make_args(side) for side in (a, b))
        pairs = [(x, y) for p, q in product(left, right) for x, y in ((q, p), (p, q)) if x.is_Symbol and y.is_Atom]
        ratios = [(x, y, _quotient(self.actual(x), self.actual(y))) for x, y in pairs if y != 1]
        if whole := [row for row in ratios if row[2] is not None]:
            symbol, factor, ratio = min(whole, key=lambda row: row[2] != 1)
            self._solved[symbol] = factor * self.fresh(ratio)
        return bool(whole)

    def multiple(self, whole: Expr, factor: Expr) -> None:
        if (ratio := _quotient(self.actual(whole), self.actual(factor))) is not None:
            self.equate(whole, factor * self.fresh(ratio))

    def part(self, whole: Expr, given: Any) -> Expr:
        """A number of elements along an axis, as a formula of its length where one suggests itself."""
        amount, length = actual_of(given), self.actual(whole)
        if amount.is_number and amount < 0:
            return -self.part(whole, -int(amount))
        ratio = sympy.cancel(amount / length)
        is_offset = _is_small(amount) or _is_small(length - amount)
        is_fraction = ratio.is_Rational and (ratio.q == 2 if is_offset else ratio.q <= MOST_PARTS) and amount != 1
        if is_fraction and (unit := _quotient(length, Integer(ratio.q))) is not None:
            self.equate(whole, ratio.q * (unit := self.fresh(unit)))
            return ratio.p * unit
        if is_offset:
            return amount if _is_small(amount) and amount != length else whole - (length - amount)
        formula, rest = self.fresh(amount), length - amount
        if rest.is_positive:
            self.equate(whole, formula + self.fresh(rest))
        return formula

    def alike(self, *shapes: Shape, but: int | None = None) -> None:
        """As in broadcasting, from the right. `but` is a dimension of the first to leave out."""
        skipped = None if but is None else len(shapes[0]) - 1 - but % len(shapes[0])
        for shape in shapes[1:]:
            for place, (a, b) in enumerate(zip(shapes[0][::-1], shape[::-1], strict=False)):
                if place != skipped:
                    self.equate(a, b)

    def _relate(self, node: Node) -> Arguments:
        given, name = nodes.arguments_of(node), name_of(node)
        tensors = [x for x in tree_leaves(list(given.values())) if isinstance(x, Node) and x in self._shapes]
        results = self._shapes[node] if isinstance(value_of(node), list | tuple) else [self._shapes[node]]
        operands = [self._shapes[x] for x in tensors]
        rule = _RULES.get(name, _broadcast if nodes.is_pointwise(node) else _by_value)
        found = rule(self, given, operands, results) or {}
        for key in given.keys() & {"size", "shape", "input_sizes"}:
            found[key] = results[0]
        if name == "embedding":  # it changes only the gradient, and might lie outside a smaller table
            given["padding_idx"] = -1
        return {
            key: found[key] if key in found and self._stands_for(found[key], value) else self._number(value)
            for key, value in given.items()
        }

    def _stands_for(self, formula: Any, given: Any) -> bool:
        """Whether it has the argument's value in the graph. In a list of sizes, -1 is whatever size fits."""
        if isinstance(formula, list) and isinstance(given, list | tuple) and len(formula) == len(given):
            return all(size == -1 or self._stands_for(part, size) for part, size in zip(formula, given, strict=True))
        is_integer = type(given) is int or (isinstance(given, Node) and isinstance(value_of(given), torch.SymInt))
        return is_integer and isinstance(formula, Expr) and self.actual(formula) == actual_of(given)

    def _number(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(self._number, given))
        if not (isinstance(given, Node) and isinstance(value_of(given), torch.SymInt)):
            return given
        actual = actual_of(given)
        known = (symbol for symbol, value in self.actuals.items() if value == actual)
        return actual if actual.is_number else next(known, None) or self.fresh(actual)


Rule = Callable[[Sizes, Arguments, list[Shape], list[Shape]], Arguments | None]
_RULES: dict[str, Rule] = {}


def _relates(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_relates("expand", "copy", "copy_", "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
def _broadcast(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    s.alike(results[0], *operands)


def _by_value(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> Arguments:
    """For an op with no rule: a dimension is the one in the same place if they are equal, or else any equal one."""
    shapes = sorted([*operands, *results], key=len, reverse=True)
    for number, shape in enumerate(shapes):
        for place, size in enumerate(shape):
            same_place = [x[place] for x in shapes[:number] if len(x) == len(shape)]
            any(s.equate(size, other) for other in (*same_place, *(y for x in shapes[:number] for y in x[::-1])))
    normalized = given.get("normalized_shape")
    return {"normalized_shape": operands[0][-len(normalized) :]} if normalized else {}


@_relates(*nodes.RESHAPES)
def _reshape(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    """Equate the shortest runs of dimensions that have the same product."""
    before, after = operands[0], results[0]
    while before and after:
        ends = sorted(product(range(1, len(before) + 1), range(1, len(after) + 1)), key=sum)
        runs = ((i, j) for i, j in ends if s.equate(sympy.prod(before[:i]), sympy.prod(after[:j])))
        i, j = next(runs, (len(before), len(after)))
        is_split, before, after = j > i, before[i:], after[j:]
        if is_split and not after and not _is_small(s.actual(results[0][-1])):  # into heads, say, as wide as a table
            any(s.equate(results[0][-1], width) for width in s.widths)


@_relates("t", "transpose", "permute")
def _permute(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    order = list(given.get("dims", range(len(operands[0]))))
    if "dims" not in given and order:
        a, b = given.get("dim0", 0), given.get("dim1", -1)
        order[a], order[b] = order[b], order[a]
    s.alike(results[0], [operands[0][dim] for dim in order])


@_relates("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "var", "var_mean")
@_relates("select", "unbind", "logsumexp", "linalg_vector_norm")
def _reduce(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    shape = operands[0]
    dims = {dim % max(len(shape), 1) for dim in tree_leaves(given.get("dim")) if dim is not None}
    for result in results:
        s.alike(result, shape if len(result) == len(shape) else [x for dim, x in enumerate(shape) if dim not in dims])


@_relates("mm", "bmm", "addmm", "baddbmm")
def _matmul(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    *bias, left, right = operands
    s.equate(left[-1], right[-2])
    s.alike(results[0], [*left[:-1], right[-1]], [*right[:-2], left[-2], right[-1]], *bias)


@_relates("embedding")
def _embedding(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    s.alike(results[0], [*operands[1], operands[0][-1]])


@_relates(nodes.ATTENTION)
def _attention(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    query, key, value, *mask = operands
    s.alike(results[0], [*query[:-1], value[-1]])
    s.alike(query, key, value, but=-2)
    s.alike(key, value)
    s.alike([*query[:-1], key[-2]], *mask)
    if given["enable_gqa"]:
        s.multiple(query[-3], key[-3])


@_relates("convolution")
def _convolution(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> Arguments:
    (image, weight, *bias), result = operands, results[0]
    whole, grouped = (image, result) if given["transposed"] else (result, image)
    groups = s.fresh(actual_of(given["groups"]))
    s.equate(image[0], result[0])
    s.alike(result[1:2], *bias)
    s.equate(weight[0], whole[1])
    s.equate(grouped[1], groups * weight[1])
    s.multiple(weight[0], groups)
    for small, large, side, stride in zip(whole[2:], grouped[2:], weight[2:], given["stride"], strict=False):
        s.equate(large, actual_of(stride) * small)
        if stride >= SMALLEST_SIZE:  # patches, which must not shrink apart from their stride
            s.equate(side, Integer(stride))
    return {"groups": groups}


@_relates("native_group_norm", "native_group_norm_backward")
def _group_norm(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> Arguments:
    _by_value(s, given, operands, results)
    (batch, channels, *sides), groups = operands[0], s.fresh(actual_of(given["group"]))
    for shape in (x for x in (*operands[1:], *results[1:]) if len(x) == 2):
        s.equate(shape[1], groups)
    s.multiple(channels, groups)
    return {"N": batch, "C": channels, "HxW": sympy.prod(sides, Integer(1)), "group": groups}


def _bounds(s: Sizes, given: Arguments, whole: Shape, part: Shape) -> Arguments:
    dim = given["dim"]
    s.alike(whole, part, but=dim)
    is_open = given["end"] is None or (isinstance(given["end"], int) and given["end"] >= 2**62)
    start = s.part(whole[dim], given["start"] or 0)
    end = whole[dim] if is_open else s.part(whole[dim], given["end"])
    first, last = (whole[dim] + x if x.could_extract_minus_sign() and not x.is_Add else x for x in (start, end))
    s.equate(part[dim], last - first)
    return {"start": start} if is_open else {"start": start, "end": end}


@_relates("slice")
def _slice(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> Arguments:
    return _bounds(s, given, operands[0], results[0])


@_relates("slice_backward", "slice_scatter")
def _put_slice(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> Arguments:
    s.alike(results[0], *operands[:-1])
    return _bounds(s, given, results[0], operands[-1])


@_relates("cat")
def _cat(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    s.alike(results[0], *operands, but=given["dim"])
    s.equate(results[0][given["dim"]], sum(shape[given["dim"]] for shape in operands))


@_relates("split", "split_with_sizes")
def _split(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> Arguments:
    lengths = [shape[given["dim"]] for shape in results]
    for length in lengths[1:] if "split_size" in given else ():
        s.equate(lengths[0], length)
    _cat(s, given, results, operands)
    return {"split_sizes": lengths, "split_size": lengths[0]}


@_relates("constant_pad_nd")
def _pad(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> None:
    added: Sequence[Expr] = [*map(actual_of, given["pad"]), *[Integer(0)] * 2 * len(results[0])]
    for place, (before, after) in enumerate(zip(operands[0][::-1], results[0][::-1], strict=True)):
        if (more := added[2 * place] + added[2 * place + 1]).is_number:
            s.equate(after, before + more)


@_relates("arange")
def _arange(s: Sizes, given: Arguments, operands: list[Shape], results: list[Shape]) -> Arguments:
    start = s._number(given.get("start", 0))
    is_count = given.get("step", 1) == 1 and not any(isinstance(x, float) for x in (start, given["end"]))
    return {"start": start, "end": start + results[0][0]} if is_count else {}

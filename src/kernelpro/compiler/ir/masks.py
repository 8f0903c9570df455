"""Which keys a chain's masks hide, however the masks were written.

A condition is a mask if assuming one outcome of it folds the scores to a constant that adds nothing. Where it is linear
in the key, as causal masks, windows and lengths are, it bounds the loop over the keys.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.chains import Attend, Chain
from kernelpro.compiler.ir.expr import INDEX, Alias, Apply, Constant, Expr, Position, Within, cast, constant
from kernelpro.compiler.ir.formula import PREDICATES, Number, where
from kernelpro.compiler.ir.index import ZERO, Axis, Poly, poly
from kernelpro.compiler.ir.traversal import rewrite, walk

Outcomes = Mapping[Expr, bool]
OPPOSITES = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}
EXPONENTIALS = ("exp", "fast_exp", "softmax_exp")


@dataclass(frozen=True)
class KeyRange:
    """A key is hidden unless it is at least each of `lower` and below each of `upper`."""

    lower: list[Expr]
    upper: list[Expr]
    outcomes: Outcomes  # of the comparisons, within those bounds


def nothing(chain: Chain) -> Expr:
    """The score of a hidden key."""
    return constant(-math.inf if isinstance(chain, Attend) else 0, torch.float32)


def assuming(chain: Chain, outcomes: Outcomes) -> Expr:
    """Its scores where conditions have these outcomes."""
    known: dict[Expr, Expr] = {test: constant(outcome, torch.bool) for test, outcome in outcomes.items()}
    return rewrite(_with_comparisons(chain), _folded, known | {dot: dot for dot in chain.dots})


def _with_comparisons(chain: Chain) -> Expr:
    """Its scores with guards, such as those of `tril`, written as any other condition is."""

    def as_choice(expr: Expr) -> Expr:
        if isinstance(expr, Within) and len(expr.guards) == 1 and chain.over in expr.guards[0].axes:
            return where(Number(Position(expr.guards[0])) >= 0, Number(expr.inside), expr.outside).expr
        return expr

    return rewrite(chain.score, as_choice, {dot: dot for dot in chain.dots})


def _value(expr: Expr) -> float | None:
    if isinstance(expr, Alias):
        return _value(expr.value)
    return float({"True": 1, "False": 0}.get(expr.text, expr.text)) if isinstance(expr, Constant) else None


def _folded(expr: Expr) -> Expr:
    """Exact, but for the sign of a zero, which neither a softmax nor a sum sees."""
    if not isinstance(expr, Apply):
        return expr
    match expr.name, *map(_value, expr.arguments):
        case "where", float(condition), _, _:
            return expr.arguments[1 if condition else 2]
        case "not", float(x) if expr.dtype == torch.bool:
            return constant(not x, torch.bool)
        case "cast", float(x) if x in (0, 1) or (
            x == -math.inf and expr.dtype.itemsize > 1 and expr.dtype.is_floating_point
        ):
            return constant(x, expr.dtype)
        case name, 0 | 1 as x, 0 | 1 as y if name in PREDICATES:
            return constant(getattr(operator, name)(x, y), torch.bool)
        case "and" | "or" as name, x, y if expr.dtype == torch.bool and (x, y) != (None, None):
            known, other = (x, expr.arguments[1]) if x is not None else (y, expr.arguments[0])
            return other if bool(known) == (name == "and") else constant(bool(known), torch.bool)
        case "add", _, 0:
            return expr.arguments[0]
    return expr


def _absorbed(expr: Expr) -> Expr:
    """As `_folded`, where no other operand is infinite or NaN."""
    if not isinstance(expr := _folded(expr), Apply) or not expr.dtype.is_floating_point:
        return expr
    match expr.name, *map(_value, expr.arguments):
        case ("mul" | "div" | "exact_div", 0, _) | ("mul", _, 0) | ("neg", 0):
            return constant(0, expr.dtype)
        case name, x if name in EXPONENTIALS and x == -math.inf:
            return constant(0, expr.dtype)
        case "add" | "sub" as name, x, y if x == -math.inf or (name == "add" and y == -math.inf):
            return constant(-math.inf, expr.dtype)
        case "where", _, float(x), float(y) if x == y:
            return constant(x, expr.dtype)
    return expr


def hiding(chains: Sequence[Chain]) -> Iterator[tuple[Expr, bool]]:
    """Each condition on the key, operands first, with the outcome without which none of the chains has a term."""
    key = chains[0].over
    for test in walk(*map(_with_comparisons, chains)):
        is_mask = test.dtype == torch.bool and not isinstance(test, Alias) and key in test.axes and not test.has_loop
        for outcome in (True, False) if is_mask else ():
            scores = (rewrite(assuming(x, {test: not outcome}), _absorbed) for x in chains)
            if all(_value(score) == _value(nothing(chains[0])) for score in scores):
                yield test, outcome


def key_range(chains: Sequence[Chain]) -> KeyRange:
    """For chains over one axis."""
    key, lower, upper, outcomes = chains[0].over, list[Expr](), list[Expr](), dict[Expr, bool]()
    for test, outcome in hiding(chains):
        gaps = _gaps(test, outcome, key)
        if gaps and all(abs(gap.slope(key)) == 1 for gap in gaps):
            outcomes[test] = outcome
            lower += [gap.times(-1).at_start(key) for gap in gaps if gap.slope(key) == 1]
            upper += [gap.plus(_Linear(poly(1), {})).at_start(key) for gap in gaps if gap.slope(key) == -1]
    return KeyRange(list(dict.fromkeys(lower)), list(dict.fromkeys(upper)), outcomes)


@dataclass(frozen=True)
class _Linear:
    """An index, plus multiples of values that do not depend on the key."""

    index: Poly
    others: Mapping[Expr, int]

    def times(self, factor: int) -> _Linear:
        return _Linear(self.index * factor, {x: n * factor for x, n in self.others.items()})

    def plus(self, other: _Linear) -> _Linear:
        others = Counter(self.others)
        others.update(other.others)
        return _Linear(self.index + other.index, others)

    def slope(self, key: Axis) -> int:
        slope = self.index.stride(key)
        return 0 if key in (self.index - key.poly * slope).axes else slope

    def at_start(self, key: Axis) -> Expr:
        """Its value at key 0. One that was loaded may be anything, so it is clamped to what can matter."""
        index = self.index.substitute({key: ZERO})
        terms = [Number(x).to(torch.int64) * n for x, n in self.others.items() if n]
        if not terms:
            return Position(index)
        value = sum(terms[1:], terms[0])
        value = value if index is ZERO else value + Position(index)
        return cast(value.at_least(0).at_most(key.extent).expr, INDEX)


def _gaps(test: Expr, outcome: bool, key: Axis) -> list[_Linear]:
    """Integers that are all at least 0 exactly where a comparison has this outcome; none if it is not of that form."""
    if not isinstance(test, Apply) or test.name not in OPPOSITES:
        return []
    name = test.name if outcome else OPPOSITES[test.name]
    small, large = test.arguments if name in ("lt", "le") else test.arguments[::-1]
    while isinstance(small, Alias):
        small = small.value
    is_distance = isinstance(small, Apply) and small.name == "abs"
    low, high = _linear(small.children[0] if is_distance else small, key), _linear(large, key)
    if not low or not high:
        return []
    high = high.plus(_Linear(poly(-1 if name in ("lt", "gt") else 0), {}))
    return [high.plus(low.times(sign)) for sign in (-1, 1)[: 1 + is_distance]]


def _linear(expr: Expr, key: Axis) -> _Linear | None:
    if expr.dtype not in (torch.int32, torch.int64):
        return None
    match expr:
        case Position(index):
            return _Linear(index, {})
        case Constant(text) if abs(int(text)) < 2**30:
            return _Linear(poly(int(text)), {})
        case Alias(value=inner) | Apply("cast", (inner,), torch.int64) if found := _linear(inner, key):
            return found
        case Apply("add" | "sub" as name, (a, b)) if (left := _linear(a, key)) and (right := _linear(b, key)):
            return left.plus(right.times(1 if name == "add" else -1))
    return None if key in expr.axes else _Linear(ZERO, {expr: 1})

"""What attention's scores read for each pair of a query and a key, and where that reading can be left out."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.chains import Chain
from kernelpro.compiler.ir.expr import Alias, Apply, Expr, Load, constant
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.traversal import find, rewrite


@dataclass(frozen=True)
class Shortcut:
    """For keys that pass `test`, which needs no query, the score is `score`, which reads no mask."""

    test: Expr
    score: Expr


def pair_loads(expr: Expr, row: Axis, key: Axis) -> list[Load]:
    """The masks and biases."""
    return [load for load in find(Load, expr) if {row, key} <= load.axes]


def shortcut(chain: Chain, row: Axis) -> Shortcut | None:
    """A tree's mask is `in_prefix | gathered`: all through the prefix, nothing has to be gathered."""
    for choice in find(Apply, chain.score):
        is_mask = choice.name == "where" and choice.dtype.is_floating_point
        if is_mask and pair_loads(choice.arguments[0], row, chain.over):
            condition, *branches = choice.arguments
            for outcome, branch in zip((True, False), branches, strict=True):
                hides = branch is constant(-torch.inf, branch.dtype)
                if not hides and (test := _enough_for(condition, outcome, row)) and chain.over in test.expr.axes:
                    return Shortcut(test.expr, rewrite(chain.score, lambda x: x, {choice: branch}))
    return None


def _enough_for(condition: Expr, outcome: bool, row: Axis) -> Number | None:
    """A test, the same for all rows, under which `condition` is `outcome`."""
    if isinstance(condition, Alias):
        return _enough_for(condition.value, outcome, row)
    if row not in condition.axes:
        return None if condition.has_loop else Number(condition) if outcome else ~Number(condition)
    if not isinstance(condition, Apply) or condition.name not in ("not", "or" if outcome else "and"):
        return None
    tests = (_enough_for(part, outcome != (condition.name == "not"), row) for part in condition.arguments)
    return next(filter(None, tests), None)

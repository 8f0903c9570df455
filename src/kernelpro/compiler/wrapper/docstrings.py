"""What a kernel computes, as the formula in its docstring."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Sequence

from kernelpro.compiler.ir.chains import NO_FACTOR, NO_SINK, Attend, Chain
from kernelpro.compiler.ir.expr import (
    Alias,
    Apply,
    Checked,
    Constant,
    Dot,
    Expr,
    Load,
    Position,
    Put,
    Reduce,
    Scalar,
    Scan,
    Tensor,
    Within,
)
from kernelpro.compiler.ir.index import Atom
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.quantiles import Quantile
from kernelpro.compiler.ir.recurrences import ChunkedRecurrence, Recurrence, State
from kernelpro.compiler.ir.reduction_kinds import FIELDS
from kernelpro.compiler.wrapper.text import OPERATORS, Names, bracketed, sum_text

CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "addcmul", "addcdiv", "mean", "linear"}
CHOICES = {"where", "clamp", "masked_fill", "eq", "ne", "lt", "le", "gt", "ge"}
SPELLED_OUT = CONVOLUTIONS | ARITHMETIC | CHOICES
WORDS = {"m2": "squared_deviations"}


def _subscript(access: Load | Store, among: Sequence[Load | Store]) -> str:
    """At the example's sizes, if the accesses are to several parts of the tensor."""

    def starts(other: Load | Store) -> list[int]:
        return [place.evaluate({}) for place in other.index]

    all_starts = [starts(x) for x in among if x.tensor is access.tensor]
    differs = [len(set(column)) > 1 for column in zip(*all_starts, strict=True)]
    places = zip(access.index, starts(access), differs, strict=True)
    shown = [f"{start}{':' * bool(place.axes)}" if is_shown else ":" for place, start, is_shown in places]
    return f"[{', '.join(shown)}]" if any(differs) else ""


def docstring(lines: list[str]) -> list[str]:
    return [f'"""{lines[0]}"""'] if len(lines) == 1 else [f'"""{lines[0]}', *lines[1:], '"""']


def formula(kernel: Kernel, name_of: Callable[[Tensor | Atom], str]) -> list[str]:
    """An op with a name of its own, such as gelu, is shown by that name and not by its arithmetic."""
    names, lines = Names(), []
    known: dict[Expr, str] = {}
    uses = Counter(child for expr in kernel.exprs for child in expr.children)

    def leaves(expr: Expr, label: str) -> list[Expr]:
        is_own = not (isinstance(expr, Load | Scalar | State) or (isinstance(expr, Alias) and expr.label != label))
        return list(dict.fromkeys(x for child in expr.children for x in leaves(child, label))) if is_own else [expr]

    def show(expr: Expr) -> str:
        if expr not in known:
            known[expr] = text = spelled(expr)
            if isinstance(expr, Alias) and len(text) > 12 and (uses[expr] > 1 or len(text) > 80):
                known[expr] = names.fresh(expr.name)
                lines.append(f"{known[expr]} = {text}")
        return known[expr]

    def call(label: str, value: Expr) -> str:
        is_one_op = (
            label not in ("", *SPELLED_OUT) and isinstance(value, Apply) and not label.startswith(("to", "pack"))
        )
        return f"{label}({', '.join(dict.fromkeys(map(show, leaves(value, label))))})" if is_one_op else show(value)

    def spelled(expr: Expr) -> str:
        if isinstance(expr, Alias):
            return call(expr.label, expr.value)
        if isinstance(expr, Load):
            return names.of(expr.tensor, name_of(expr.tensor)) + _subscript(expr, kernel.loads)
        if isinstance(expr, Scalar | Constant):
            return names.of(expr, expr.name) if isinstance(expr, Scalar) else expr.text
        if isinstance(expr, State):
            return names.of((expr.name, expr.number), expr.name)
        if isinstance(expr, Checked):
            return show(expr.value)
        if isinstance(expr, Position):
            return "index" if expr.index.axes else sum_text(expr.index.terms, name_of)
        if isinstance(expr, Dot):
            return f"{bracketed(show(expr.left))} @ {bracketed(show(expr.right))}"
        if isinstance(expr, Attend):
            sink = "" if expr.sink is NO_SINK else f", sink={show(expr.sink)}"
            weights = f"softmax({show(expr.score)}{sink})"
            weights = weights if expr.factor is NO_FACTOR else f"({weights} * {bracketed(show(expr.factor))})"
            whole = f"{weights} @ {bracketed(show(expr.value))}"
            return (whole, "that softmax's max", "that softmax's sum_exp")[expr.field]
        if isinstance(expr, Chain):
            return f"{bracketed(show(expr.score))} @ {bracketed(show(expr.value))}"
        if isinstance(expr, Put):
            return f"{'add' if expr.adds else 'put'}({name_of(expr.memory)}, index, {show(expr.value)})"
        if isinstance(expr, Reduce):
            word = FIELDS[expr.kind][expr.field]
            return f"{WORDS.get(word, word)}({show(expr.body)})"
        if isinstance(expr, Scan):
            return f"{'cum' * (expr.kind != 'sort')}{expr.kind}({show(expr.body)})"
        if isinstance(expr, Quantile):
            found = f"quantile({show(expr.key)}, weights={show(expr.body)}, q={show(expr.limit)})"
            return "the weight of the keys below that quantile" if expr.field else found
        if isinstance(expr, Within):
            return (
                show(expr.inside)
                if isinstance(expr.outside, Constant)
                else f"cat({show(expr.inside)}, {show(expr.outside)})"
            )
        assert isinstance(expr, Apply)
        shown = list(map(show, expr.arguments))
        if (name := expr.name.removeprefix("exact_")) in OPERATORS:
            return f"{bracketed(shown[0])} {OPERATORS[name][0]} {bracketed(shown[1])}"
        if expr.name == "cast":
            is_round_trip = isinstance(inner := expr.arguments[0], Apply) and inner.dtype.itemsize == 2
            return f"rounded({shown[0]})" if is_round_trip and inner.dtype.is_floating_point else shown[0]
        return f"{name.removeprefix('fast_').removeprefix('softmax_')}({', '.join(shown)})"

    if isinstance(recurrence := kernel.recurrence, ChunkedRecurrence):
        held, (decay, key, added, query) = show(recurrence.state), (bracketed(show(x)) for x in recurrence.exprs[1:])
        lines.append(f"for each step: {held} = {decay} * {held} + outer({key}, {added}), and read = {query} @ {held}")
    elif isinstance(recurrence, Recurrence):
        for state, value in zip(recurrence.states, recurrence.nexts, strict=True):
            text, known[value] = spelled(value), f"next_{show(state)}"
            lines.append(f"for each step: {known[value]} = {text}")
    for store in kernel.stores:
        text = call(store.tensor.label, store.value) if not isinstance(store.value, Alias) else spelled(store.value)
        if known.get(store.value) != store.tensor.name or f"{store.tensor.name} = {text}" not in lines:
            known[store.value] = names.of(store.tensor.replaces or store.tensor, name_of(store.tensor))
            known[store.value] += _subscript(store, kernel.stores) if kernel.parts else ""
            lines.append(f"{known[store.value]} = {text}")
    return [part for line in dict.fromkeys(lines) for part in textwrap.wrap(line, 110, subsequent_indent="    ")]

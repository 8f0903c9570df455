"""Pin the sizes and scalars at whose other values the graph turns out to be another.

Capture follows each number through Python, and pins those that it loses sight of. It cannot see into PyTorch's C++,
where a derivative's formula may work a constant out of a size. A second capture at other values shows such a constant.
"""

from __future__ import annotations

from typing import Any

from kernelpro.compiler.ir.expr import Scalar
from kernelpro.compiler.ir.index import Atom, Symbol
from kernelpro.compiler.ir.program import Program
from kernelpro.compiler.ir.sizes import SCALAR_TYPES
from kernelpro.problem import Problem
from kernelpro.problem.capture import capture
from kernelpro.problem.graph import Graph
from kernelpro.problem.shrink import captured
from kernelpro.records import InputError

MOST_TRIES = 12


def _readings(graph: Graph) -> dict[str, Any]:
    tensors = graph.inputs | graph.weights
    dims = {f"{text}.shape[{dim}]": size for text, value in tensors.items() for dim, size in enumerate(value.shape)}
    return dims | {text: term.value for text, term in graph.sources.items()}


def unproven(problem: Problem, reduced: tuple[Problem, ...], program: Program) -> dict[Any, Any]:
    """Each such number, with the one value that it may have."""
    graph, full = program.graph, captured(problem)
    if graph.path and not (graph.gradients or graph.has_opened_ops):  # its arguments cannot be changed from outside
        return {}
    here = _readings(graph)
    seen = [
        g for other in reduced if other != problem for g in captured(other, like=problem).graphs if g.path == graph.path
    ]
    varied = {text for other in seen for text, value in _readings(other).items() if value != here[text]}
    symbols = [s for s in program.sizes.symbols.values() if s not in program.sizes.bindings and not s.origin]
    free: dict[str, Any] = {
        s.text: s for s in symbols if ".stride(" not in s.text and s.text.partition(" // ")[0] in here
    }
    bound = {symbol.text for symbol in program.sizes.bindings if isinstance(symbol, Symbol)}
    pinned = {left.template for left, op, _ in program.sizes.conditions if isinstance(left, Scalar) and op == "=="}
    for text, term in graph.sources.items():
        if text not in free and text not in bound | pinned and not isinstance(term.value, bool):
            free[text] = Scalar(text, text, (), SCALAR_TYPES[type(term.value)])
    doubtful = [text for text in free if text.partition(" // ")[0] not in varied]

    def holds(texts: list[str]) -> bool:
        try:
            return not graph.path and capture(problem, like=full, changes=_changes(program, free, texts)) == full
        except InputError:
            return False

    if not doubtful or holds(doubtful):
        return {}
    scalars = [text for text in doubtful if isinstance(free[text], Scalar)]
    doubtful = [text for text in doubtful if text not in scalars] if scalars and holds(scalars) else doubtful
    doubtful.sort(key=lambda text: text.startswith("self."))
    failed = [text for text in doubtful[:MOST_TRIES] if not holds([text])] + doubtful[MOST_TRIES:]
    return {
        x.poly if isinstance(x := free[text], Symbol) else x: x.hint if isinstance(x, Symbol) else here[text]
        for text in failed
    }


def _changes(program: Program, free: dict[str, Any], texts: list[str]) -> dict[str, Any]:
    """Double these sizes, with all that are tied to them, and nudge these scalars."""
    graph, sizes = program.graph, program.sizes
    doubled: dict[Atom, int] = {free[text]: 2 * free[text].hint for text in texts if isinstance(free[text], Symbol)}
    changes: dict[str, Any] = {
        tensor.text: tuple(sizes.resolve(size).evaluate(doubled) for size in tensor.shape)
        for tensor in program.tensors
        if tensor.text and not tensor.replaces and any(not size.atoms.isdisjoint(doubled) for size in tensor.shape)
    }
    changes |= {
        s.text: sizes.resolve(s.poly).evaluate(doubled) for s in sizes.symbols.values() if s.text in graph.sources
    }
    for text in (text for text in texts if isinstance(free[text], Scalar)):
        value = graph.sources[text].value
        changes[text] = value + 1 if isinstance(value, int) else value * 0.97 or 0.03
    return changes

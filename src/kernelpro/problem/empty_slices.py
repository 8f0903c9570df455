"""Take the empty slices out of a `cat`, since no kernel takes an empty tensor.

A rotary embedding that can turn a part of each head appends `x[..., width:]`, which is empty if it turns all of it.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

from kernelpro.problem.graph import Graph, Op, Value
from kernelpro.problem.liveness import live_ids
from kernelpro.problem.scalars import Term, value_of

CATS = ("cat", "concat", "concatenate")


def without_empty_slices(graph: Graph) -> Graph:
    cuts: dict[Value, Op] = {}
    ops, branches = [], list(graph.branches)
    for op in graph.ops:
        if op.name == "slice" and not op.results[0].numel:
            cuts[op.results[0]] = op
        elif op.name == "alias" and op.arguments["self"] in cuts:
            cuts[op.results[0]] = cuts[op.arguments["self"]]
        elif op.name in CATS and not op.writes:
            dropped = {x: _adds_nothing_if(cuts[x], op) for x in op.arguments["tensors"] if x in cuts}
            kept = tuple(x for x in op.arguments["tensors"] if not dropped.get(x))
            op = replace(op, arguments=op.arguments | {"tensors": kept})
            branches += chain.from_iterable(dropped.values())
        ops.append(op)
    if not cuts or graph.rolled:
        return graph
    graph = replace(graph, ops=tuple(ops), branches=tuple(branches))
    live = live_ids(graph)
    unused = {(value,) for value in cuts if value.id not in live}
    return replace(graph, ops=tuple(op for op in ops if op.results not in unused))


def _adds_nothing_if(cut: Op, cat: Op) -> list[Term]:
    """The conditions under which the slice is empty and fits the other parts. There are none if it decides the type."""
    whole, start, end = (cut.arguments[name] for name in ("self", "start", "end"))
    (joined,), dim = cat.results, cut.arguments["dim"] % len(whole.shape)
    others = [x for x in cat.arguments["tensors"] if x.numel and x.dtype == whole.dtype]
    if not others or len(whole.shape) != len(joined.shape) or cat.arguments["dim"] % len(whole.shape) != dim:
        return []
    fits = [Term("==", (_size(whole, x), _size(others[0], x)), True) for x in range(len(whole.shape)) if x != dim]
    if (value_of(start) or 0) >= whole.shape[dim]:
        return [Term(">=", (start, _size(whole, dim)), True), *fits]
    return [Term("==", (end, 0), True), *fits] if value_of(end) == 0 else []


def _size(value: Value, dim: int) -> Term:
    return Term("dim", (value.id, dim), value.shape[dim])

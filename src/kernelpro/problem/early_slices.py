"""Slice the rows of a widening linear layer's input, and not those of its result, as in `logits[:, :-1]`.

This is done before gradients are taken, so that theirs is padded back to the input's size and not to the result's.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from kernelpro.problem.graph import Graph, Op, Value
from kernelpro.problem.liveness import terms_in
from kernelpro.problem.scalars import Term

CASTS = {"to", "_to_copy"}
LEAST_WIDENING = 4


def with_early_slices(graph: Graph) -> Graph:
    if any(op.writes for op in graph.ops) or graph.rolled:
        return graph
    for place in range(len(graph.ops)):
        op = graph.ops[place]
        is_along_rows = op.name == "slice" and (op.arguments["dim"] + 1) % len(op.results[0].shape)
        if is_along_rows and op.results[0].numel < op.arguments["self"].numel and (chain := _chain(graph, op)):
            graph = _moved(graph, place, chain)
    return graph


def _chain(graph: Graph, cut: Op) -> list[Op] | None:
    """The linear layer, and the pointwise ops from there to `cut`, if nothing else needs their rows."""
    everything = [graph.result, graph.assigned, graph.branches, *(op.arguments for op in graph.ops)]
    uses = Counter(x for x in tree_leaves(everything) if isinstance(x, Value))
    makers, chain = {x: op for op in graph.ops for x in op.results}, [cut]
    while chain[0].name != "linear":
        value = chain[0].tensors()[0]
        if not (op := makers.get(value)) or uses[value] > 1 or not op.overload:
            return None
        is_pointwise = len(op.tensors()) == 1 and (op.name in CASTS or torch.Tag.pointwise in op.overload.tags)
        if not (is_pointwise or op.name == "linear") or op.is_tracked != cut.is_tracked:
            return None
        chain.insert(0, op)
    ids, last = {op.results[0].id for op in chain[:-1]}, len(cut.results[0].shape) - 1
    earlier = [op.arguments for op in graph.ops[: graph.ops.index(cut) + 1]]
    sizes, early = (
        {x.operands for x in terms_in(y) if x.op == "dim" and x.operands[0] in ids} for y in (everything, earlier)
    )
    is_wide = cut.results[0].shape[-1] >= LEAST_WIDENING * chain[0].tensors()[0].shape[-1]
    return chain[:-1] if is_wide and not early and all(dim % (last + 1) == last for _, dim in sizes) else None


def _moved(graph: Graph, place: int, chain: list[Op]) -> Graph:
    """Each op of the chain hands its result's id to the op before it, so the last takes that of the slice."""
    cut, source = graph.ops[place], chain[0].tensors()[0]
    (wanted,), ids = cut.results, [op.results[0].id for op in chain]

    def value(number: int, dtype: torch.dtype, width: int) -> Value:
        shape = (*wanted.shape[:-1], width)
        return Value(number, dtype, tuple(x == 1 for x in shape), shape, torch.empty(shape, device="meta").stride())

    def renamed(leaf: Any) -> Any:
        if not isinstance(leaf, Term):
            return leaf
        is_width = leaf.op == "dim" and leaf.operands[0] in ids
        return replace(leaf, operands=(wanted.id, leaf.operands[1]) if is_width else tree_map(renamed, leaf.operands))

    given = value(ids[0], source.dtype, source.shape[-1])
    moved = [replace(cut, arguments=cut.arguments | {"self": source}, results=(given,), shares=source.id)]
    for op, number in zip(chain, [*ids[1:], wanted.id], strict=True):
        (given,), old = moved[-1].results, op.tensors()[0]
        arguments = {name: given if x is old else x for name, x in op.arguments.items()}
        result = value(number, op.results[0].dtype, wanted.shape[-1])
        moved.append(replace(op, arguments=arguments, results=(result,), shares=op.shares and given.id))
    later = (replace(op, arguments=tree_map(renamed, op.arguments)) for op in graph.ops[place + 1 :])
    ops = (*(op for op in graph.ops[:place] if op not in chain), *moved, *later)
    names = {number: name for number, name in graph.names.items() if number not in ids}
    sizes = {key: name for key, name in graph.size_names.items() if key[0] not in ids}
    result, branches = tree_map(renamed, (graph.result, graph.branches))
    return replace(graph, ops=ops, result=result, branches=branches, names=names, size_names=sizes)

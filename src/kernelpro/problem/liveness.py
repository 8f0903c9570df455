"""What an op reads, and which ops a result needs. To read a tensor's size is to need that tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils._pytree import tree_leaves

from kernelpro.problem.graph import Graph, Op, Value
from kernelpro.problem.scalars import Term


def terms_in(arguments: Any) -> Iterator[Term]:
    """With those that they are made from."""
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Term):
            yield leaf
            yield from terms_in(leaf.operands)


def ids_in(tree: Any) -> set[int]:
    measured = {term.operands[0] for term in terms_in(tree) if term.op == "dim"}
    return measured | {x.id for x in tree_leaves(tree) if isinstance(x, Value)}


def needed_for(results: Any, ops: Sequence[Op]) -> list[Op]:
    """With all that write in place or return nothing."""
    wanted, kept = ids_in(results), []
    for op in reversed(ops):
        if op.writes or not op.results or wanted.intersection(value.id for value in op.results):
            kept.append(op)
            wanted |= ids_in(op.arguments)
    return kept[::-1]


def live_ids(graph: Graph) -> set[int]:
    results = [graph.result, graph.assigned, graph.gradients, graph.branches]
    return ids_in([results, *(op.arguments for op in needed_for(results, graph.ops))])

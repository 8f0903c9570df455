"""The logsumexp of attention's scores, which attention's kernel has as the maximum and the sum of its softmax."""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelpro.problem.dataflow import Dataflow, is_as_wide, is_last
from kernelpro.problem.graph import Graph, Op, Value
from kernelpro.problem.liveness import ids_in


def logsumexps_of_softmaxes(graph: Graph) -> dict[Value, Value]:
    """The weights of the softmax that goes with each logsumexp, where their matmul comes first."""
    pairs = _pairs(graph)
    return {total.results[0]: softmax.results[0] for total, softmax, place in pairs if total not in graph.ops[:place]}


def with_late_logsumexps(graph: Graph) -> Graph:
    """Each goes behind the matmul of its softmax, with what is made of it."""
    ops = list(graph.ops)
    for total, _, place in _pairs(graph):
        first, last = ops.index(total), ops.index(graph.ops[place])
        late, stays, moves = {total.results[0].id}, list[Op](), [total]
        for op in ops[first + 1 : last + 1]:
            is_late = not late.isdisjoint(ids_in(op.arguments))
            (moves if is_late else stays).append(op)
            late.update(value.id for value in op.results if is_late)
        if stays[-1:] == [ops[last]] and all(map(_may_move, moves)):
            ops[first : last + 1] = [*stays, *moves]
    return replace(graph, ops=tuple(ops))


def _may_move(op: Op) -> bool:
    return (
        bool(op.overload)
        and op.overload.namespace == "aten"
        and torch.Tag.nondeterministic_seeded not in op.overload.tags
    )


def _pairs(graph: Graph) -> list[tuple[Op, Op, int]]:
    """Each logsumexp, the softmax of the same rows, and the place of the matmul that it goes into."""
    if not any(op.name == "logsumexp" for op in graph.ops):
        return []
    flow, found = Dataflow(graph), []
    ops = [op for op in graph.ops if op.name in ("softmax", "logsumexp") and not op.writes]
    ops = [op for op in ops if is_last(op.arguments["dim"], op.arguments["self"]) and _is_in_float32(op)]
    softmaxes = {
        flow.uncast(op.arguments["self"]): op for op in ops if op.name == "softmax" and flow.matmul_after(op.results[0])
    }
    for total in (op for op in ops if op.name == "logsumexp"):
        scores = flow.uncast(total.arguments["self"])
        if (softmax := softmaxes.get(scores)) and (matmul := flow.matmul_after(softmax.results[0])):
            found += [(total, softmax, flow.place(matmul))] * flow.is_undisturbed(scores, total, softmax, matmul)
    return found


def _is_in_float32(op: Op) -> bool:
    return op.results[0].dtype.itemsize <= 4 and is_as_wide(op.results[0], op.arguments["self"])

"""Make one op of a softmax that is written out in steps before a matmul, since attention is found by its softmax.

This is done before gradients are taken, so that they have no terms for the maximum, which only cancel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelpro.problem.dataflow import MATMULS, Dataflow, is_as_wide, is_last
from kernelpro.problem.empty_slices import CATS
from kernelpro.problem.graph import Graph, Op, Value
from kernelpro.problem.liveness import live_ids
from kernelpro.problem.scalars import Term, value_of

# A sink is one more score in each row, which has no value to weigh. The results are the weights of the other scores,
# and its own. The op exists only in captured graphs, so it has no implementation.
torch.library.define("kernelpro::softmax_with_sink", "(Tensor self, Tensor sink, ScalarType dtype) -> (Tensor, Tensor)")


@torch.library.register_fake("kernelpro::softmax_with_sink")
def _softmax_with_sink(scores: Tensor, sink: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return scores.new_empty(scores.shape, dtype=dtype), sink.new_empty(sink.shape, dtype=dtype)


softmax_with_sink = torch.ops.kernelpro.softmax_with_sink.default


def with_whole_softmaxes(graph: Graph, new_id: Callable[[], int]) -> Graph:
    names = {op.name for op in graph.ops}
    if names.isdisjoint((*MATMULS, "einsum")) or names.isdisjoint(("exp", "softmax")):
        return graph
    for rule in (_Rewriter.from_steps, _Rewriter.without_shift, _Rewriter.with_sink):
        rewriter = _Rewriter(graph, new_id)
        found = {op.results: own for op in graph.ops if op.results and not op.writes and (own := rule(rewriter, op))}
        if found:
            ops = tuple(new for op in graph.ops for new in found.get(op.results, [op]))
            changed = replace(graph, ops=ops, branches=(*graph.branches, *rewriter.branches))
            live = live_ids(changed)
            unused = live_ids(graph) - live
            ids = ({value.id for value in op.results} for op in ops)
            kept = (op for op, made in zip(ops, ids, strict=True) if op.writes or made & live or not made & unused)
            graph = replace(changed, ops=tuple(kept))
    return graph


class _Rewriter(Dataflow):
    """Each rule gives the ops that stand for one, or none if it does not apply."""

    def __init__(self, graph: Graph, new_id: Callable[[], int]) -> None:
        super().__init__(graph)
        self.new_id, self.branches = new_id, list[Term]()

    def from_steps(self, op: Op) -> list[Op]:
        """`e / e.sum()` and `e @ v / e.sum()`, where `e = exp(s - s.max())`; `exp(s - s.logsumexp())`; and so on."""
        if op.name == "div" and not op.arguments.get("rounding_mode"):
            return self._from_quotient(op)
        if op.name != "exp" or not self.matmul_after(op.results[0]):
            return []
        given = self.uncast(op.arguments["self"])
        if (log := self.maker(given, "log_softmax")) and is_last(log.arguments["dim"], given):
            scores, steps = log.arguments["self"], [log]
            is_whole = is_as_wide(given, scores)
        elif (sub := self._difference(given)) and (total := self.over_rows(sub.arguments["other"], "logsumexp")):
            scores, steps = self.uncast(sub.arguments["self"]), [sub, total]
            is_whole = self.uncast(total.arguments["self"]) == scores
        else:
            return []
        return [_softmax(op, scores, op.results[0])] if is_whole and self._go_together(scores, op, *steps) else []

    def _from_quotient(self, div: Op) -> list[Op]:
        if not (total := self.over_rows(div.arguments["other"], "sum")) or not total.results[0].dtype.is_floating_point:
            return []
        powers, above = self.uncast(total.arguments["self"]), self.uncast(div.arguments["self"])
        if not (exp := self.maker(powers, "exp")) or not (scores := self._unshifted(exp.arguments["self"], div)):
            return []
        if not self._go_together(scores, div, total, exp):
            return []
        if above == powers:
            return [_softmax(div, scores, div.results[0])] if self.matmul_after(div.results[0]) else []
        matmul = self.maker(above, *MATMULS)
        if not matmul or self.uncast(left := matmul.tensors()[0], exactly=False) != powers:
            return []
        if min(len(x.shape) for x in matmul.tensors()) < 2 or not self._go_together(scores, div, matmul):
            return []
        weights = self._as_type([_softmax(div, scores, self._like(powers))], self._like(left))
        product = replace(matmul, arguments=matmul.arguments | {"self": weights[-1].results[0]})
        return self._as_type([*weights, replace(product, results=(self._like(above),))], div.results[0])

    def without_shift(self, op: Op) -> list[Op]:
        """`softmax(s - s.max())`."""
        if not (op.name == "softmax" and is_last(op.arguments["dim"], op.results[0])):
            return []
        scores = self.matmul_after(op.results[0]) and self._unshifted(op.arguments["self"], op)
        return [_softmax(op, scores, op.results[0])] if scores and _holds(op.results[0], scores) else []

    def with_sink(self, cut: Op) -> list[Op]:
        """`softmax(cat([s, sink]))[..., :-1]`, or with the sink first."""
        if cut.name != "slice" or not is_last(cut.arguments["dim"], wanted := cut.results[0]):
            return []
        softmax = self.maker(self.uncast(cut.arguments["self"], exactly=False), "softmax")
        cat = softmax and self.maker(self.uncast(softmax.arguments["self"]), *CATS)
        if not (softmax and cat and len(cat.tensors()) == 2 and self.matmul_after(wanted)):
            return []
        start, end, whole = cut.arguments["start"], cut.arguments["end"], softmax.results[0]
        scores, sink = cat.tensors()[:: -1 if value_of(start) else 1]
        fits = scores.shape == wanted.shape and sink.shape == (*wanted.shape[:-1], 1) and wanted.shape[-1] > 1
        is_along_rows = all(is_last(op.arguments["dim"], whole) for op in (softmax, cat))
        if not (fits and is_along_rows and _holds(whole, scores) and _holds(whole, sink)):
            return []
        if any(isinstance(x, Term) for x in (start, cut.arguments["step"])) or start not in (None, 0, 1):
            return []
        if not self._go_together(scores, cut, softmax, cat) or not (start or end == -1 or isinstance(end, Term)):
            return []
        if start and end is not None:
            return []
        if isinstance(end, Term):
            length = Term("dim", (scores.id, len(scores.shape) - 1), scores.shape[-1])
            self.branches.append(Term("==", (end, length if end.value > 0 else -1), True))
        results = self._like(wanted, whole.dtype), self._like(sink, whole.dtype)
        arguments = {"self": scores, "sink": sink, "dtype": whole.dtype}
        return self._as_type([_op(softmax, softmax_with_sink, arguments, *results)], wanted)

    def _difference(self, value: Value) -> Op | None:
        sub = self.maker(value, "sub")
        return sub if sub and len(sub.tensors()) == 2 and sub.arguments["alpha"] == 1 else None

    def _unshifted(self, shifted: Value, last: Op) -> Value | None:
        """The `s` of `s - s.max()`. Whether the maximum is detached makes no difference to a gradient."""
        if not (sub := self._difference(self.uncast(shifted))):
            return None
        scores, steps = self.uncast(sub.arguments["self"]), [sub]
        peak = self.over_rows(self._undetached(sub.arguments["other"], steps), "max", "amax")
        if not peak or self.uncast(self._undetached(peak.arguments["self"], steps)) != scores:
            return None
        is_same = self._go_together(scores, last, sub) and self.is_undisturbed(scores, last, peak, *steps)
        return scores if is_same and scores.dtype.is_floating_point else None

    def _undetached(self, value: Value, steps: list[Op]) -> Value:
        detach = self.maker(value, "detach")
        steps += [detach] if detach else []
        return detach.arguments["self"] if detach else value

    def _go_together(self, scores: Value, *ops: Op) -> bool:
        return len({op.is_tracked for op in ops}) == 1 and self.is_undisturbed(scores, *ops)

    def _like(self, value: Value, dtype: torch.dtype | None = None) -> Value:
        return replace(value, id=self.new_id(), dtype=dtype or value.dtype)

    def _as_type(self, ops: list[Op], result: Value) -> list[Op]:
        """The same, with `result` in place of the first result of the last, or as a cast of that."""
        *others, last = ops
        if last.results[0].dtype == result.dtype:
            return [*others, replace(last, results=(result, *last.results[1:]))]
        return [
            *ops,
            _op(last, torch.ops.aten._to_copy.default, {"self": last.results[0], "dtype": result.dtype}, result),
        ]


def _holds(wide: Value, narrow: Value) -> bool:
    return narrow.dtype.is_floating_point and is_as_wide(wide, narrow)


def _softmax(old: Op, scores: Value, weights: Value) -> Op:
    return _op(old, torch.ops.aten.softmax.int, {"self": scores, "dim": -1, "dtype": weights.dtype}, weights)


def _op(old: Op, overload: Any, given: dict[str, Any], *results: Value) -> Op:
    """It has the line and the layer of `old`."""
    name = overload._schema.name.removeprefix("aten::").replace("::", ".")
    arguments = {x.name: x.default_value for x in overload._schema.arguments} | given
    return replace(old, name=name, overload=overload, arguments=arguments, results=results, shares=None, facts=())

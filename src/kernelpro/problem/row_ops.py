"""Run ops that were recorded on some rows, whose number depends on values, again on all rows."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from kernelpro.problem.graph import Op, Value
from kernelpro.problem.loop_body import changes_by_iteration, need, values_used
from kernelpro.problem.recorder import Recorder
from kernelpro.problem.scalars import ARITHMETIC, Term, traced

# "rows" has the rows of all iterations along dimension 0, and "columns" is its transpose. "each" has one more dimension
# in front, for the iteration. "match" is an integer tensor, and stands for where that equals the counter.
Kind = Literal["shared", "rows", "columns", "each", "match"]
CASTS = {"to", "_to_copy", "type_as", "clone", "contiguous", "alias", "where", "softplus", "rsub", "square", "detach"}
CASTS |= {"broadcast_tensors"}
ALONG_DIMS = {
    "chunk",
    "split",
    "split_with_sizes",
    "slice",
    "select",
    "narrow",
    "unsqueeze",
    "squeeze",
    "unbind",
    "glu",
}
ALONG_DIMS |= {"sum", "mean", "amax", "amin", "softmax", "log_softmax", "cat", "unflatten"}
OPERATORS = {symbol: getattr(operator, name) for name, symbol in ARITHMETIC.items()} | {"exact": operator.floordiv}


@dataclass(frozen=True)
class Whole:
    """A tensor of the body, for all iterations."""

    kind: Kind
    tensor: Tensor
    picks: int | None = None  # for a result of `where`: the dimension whose indices it holds


class RowOps:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.wholes: dict[Value, Whole] = {}

    def whole(self, value: Value) -> Whole:
        return self.wholes.get(value) or Whole("shared", self.recorder.tensors[value])

    def number(self, term: Any) -> Any:
        """It may not be made from the number of an iteration's rows."""
        if not isinstance(term, Term):
            return term
        need(not changes_by_iteration(term))
        own = {value.id: whole for value, whole in self.wholes.items()}
        if own.keys().isdisjoint(values_used(term)):
            return traced(term)
        if term.op != "dim":
            need(term.op in OPERATORS)
            return OPERATORS[term.op](*map(self.number, term.operands))
        whole, dim = own[term.operands[0]], term.operands[1]
        need(not self._counts_rows(term) and (whole.kind != "match" or whole.tensor.ndim))
        return whole.tensor.shape[dim + (whole.kind == "each")]

    def _counts_rows(self, term: Any) -> bool:
        kinds = {value.id: whole.kind for value, whole in self.wholes.items()}
        if isinstance(term, Term) and term.op == "*":  # as `numel` is
            return any(map(self._counts_rows, term.operands)) and all(
                x == 1 or isinstance(x, Term) for x in term.operands
            )
        if isinstance(term, Term) and term.op == "dim":
            return (kinds.get(term.operands[0]), term.operands[1]) in (("rows", 0), ("columns", 1))
        return False

    def _call(self, op: Op, tensors: list[Tensor]) -> Any:
        given = iter(tensors)
        arguments = tree_map(lambda x: next(given) if isinstance(x, Value) else self.number(x), op.arguments)
        named = {x.name: arguments.pop(x.name) for x in op.overload._schema.arguments if x.kwarg_only}
        return op.overload(*arguments.values(), **named)

    def _for_rows(self, whole: Whole, rank: int) -> Tensor:
        """An operand beside rows of this rank."""
        tensor = whole.tensor
        is_aligned = tensor.ndim == rank if whole.kind == "rows" else tensor.ndim < rank or tensor.shape[0] == 1
        need(whole.kind in ("rows", "shared") and is_aligned)
        return tensor

    def _as_it_is(self, op: Op, given: list[Whole]) -> tuple[Kind, list[Tensor]]:
        """For an op that does the same to each row, or in each iteration: its result's kind, and its operands."""
        need(op.overload and torch.Tag.nondeterministic_seeded not in op.overload.tags)
        kinds, tensors, rank = [x.kind for x in given], [x.tensor for x in given], len(op.results[0].shape)
        if set(kinds) <= {"shared"}:
            need(not op.writes)
            return "shared", tensors
        is_pointwise = torch.Tag.pointwise in op.overload.tags or op.name in CASTS
        need(not op.writes or kinds[0] == "rows")
        if is_pointwise and "rows" in kinds:
            return "rows", [self._for_rows(x, rank) for x in given]
        if is_pointwise:
            need(all(x.kind == "shared" or (x.kind == "each" and x.tensor.ndim == rank + 1) for x in given))
            return "each", tensors
        if op.name in ("index", "index_select") and kinds[0] == "shared":
            indices = op.arguments.get("indices", ())
            need(None not in indices and op.arguments.get("dim", 0) == 0 and set(kinds[1:]) == {"rows"})
            need(all(x.ndim == tensors[1].ndim and x.dtype != torch.bool for x in tensors[1:]))
            return "rows", tensors
        need(kinds[0] == "rows" and set(kinds[1:]) <= ({"rows"} if op.name == "cat" else {"shared"}))
        own = tensors[0].ndim
        if op.name in ALONG_DIMS:
            dims = tree_leaves(op.arguments.get("dim"))
            need(
                dims and all(dim is not None and dim % max(own, rank if op.name == "unsqueeze" else 0) for dim in dims)
            )
        elif op.name in ("view", "reshape"):
            need(own == 1 and tree_leaves(op.arguments.get("size") or op.arguments["shape"]) == [-1, *[1] * (rank - 1)])
        elif op.name in ("linear", "matmul", "mm"):
            need(own >= 2 and tensors[1].ndim <= 2)
        else:
            need(op.name in ("layer_norm", "rms_norm") and len(op.arguments["normalized_shape"]) < own)
        return "rows", tensors


def where_rows(condition: Tensor, new: Tensor, old: Any) -> Tensor:
    return torch.where(condition[(..., *[None] * (new.ndim - condition.ndim))], new, old)

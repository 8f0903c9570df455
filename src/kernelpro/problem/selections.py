"""A boolean selection that is only reduced, as in `loss[mask].mean()`, as a mask over all rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kernelpro.problem.graph import Op, Uncapturable, Value
from kernelpro.problem.loop_body import CannotRoll, need, values_used
from kernelpro.problem.recorder import Recorder
from kernelpro.problem.row_ops import RowOps, Whole, where_rows
from kernelpro.problem.scalars import Term, holds, term_of, value_of

CLASS_LOSSES = {"cross_entropy_loss", "nll_loss_nd"}
ELEMENT_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"}
NONE, MEAN = 0, 1  # a loss's reductions


class Selections(RowOps):
    """The user's code holds tensors with a made-up number of rows. The graph gets the same ops on all rows."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.masks: dict[Value, Value] = {}  # by selection
        self.flat: dict[Value, Value] = {}  # a flat copy of each mask
        self.failure = ""  # what to say if a selection is used in any other way

    def are_in(self, ops: list[Op]) -> bool:
        return any(self._selects(op) or not self.masks.keys().isdisjoint(op.tensors()) for op in ops)

    def replayed(self, recorded: list[Op], result: Any) -> Any:
        """What the user's code gets from the torch function that ran these ops."""
        try:
            for op in recorded:
                self._run(op)
        except CannotRoll:
            raise Uncapturable(self.failure) from None
        last = recorded[-1].results[0]
        return result if last in self.masks else self.wholes[last].tensor

    def settle(self, branches: list[Term]) -> None:
        """After the forward: the comparisons of selections' sizes become ones of the whole tensors'."""
        own = {value.id: value for value in self.wholes}
        for branch in [x for x in branches if not own.keys().isdisjoint(values_used(x))]:
            branches.remove(branch)
            if branch.op == "==" and all(map(self._counts_rows, branch.operands)):
                need(len({self.masks[own[x]] for x in values_used(branch)}) == 1)
            else:
                holds(branch.op, *(term_of(self.number(x)) for x in branch.operands))

    def _selects(self, op: Op) -> bool:
        return op.name in ("index", "masked_select") and op.tensors()[-1].dtype == torch.bool

    def _run(self, op: Op) -> None:
        given, masks = list(map(self.whole, op.tensors())), {self.masks[x] for x in op.tensors() if x in self.masks}
        if self._selects(op):
            self.failure = self.failure or f"{op.line}: the result of {op.name} has a size that depends on values"
            (x, picks), rank = (whole.tensor for whole in given), given[1].tensor.ndim
            need(not masks and (op.name == "index" or x.ndim == rank) and rank and x.shape[:rank] == picks.shape)
            self.masks[op.results[0]] = self.flat.setdefault(
                op.tensors()[1], self.recorder.value(picks.clone().flatten())
            )
            self.wholes[op.results[0]] = Whole("rows", where_rows(picks, x, x.new_zeros(())).flatten(0, rank - 1))
            return
        need(len(masks) <= 1 and not op.writes)
        mask = self.recorder.tensors[next(iter(masks))] if masks else None
        if mask is not None and (total := self._reduced(op, given, mask)) is not None:
            self.wholes[op.results[0]] = Whole("shared", total)
            return
        kind, tensors = self._as_it_is(op, given)
        # The gradient of a weight sums over all rows, so those that were not selected have to be 0 on both sides.
        has_weights = mask is not None and any(x.kind == "shared" and x.tensor.is_floating_point() for x in given)

        def cleared(tensor: Tensor) -> Tensor:
            return where_rows(mask, tensor, tensor.new_zeros(())) if has_weights and mask is not None else tensor

        tensors = [cleared(x) if whole.kind == "rows" else x for x, whole in zip(tensors, given, strict=True)]
        for value, tensor in zip(op.results, tree_leaves(self._call(op, tensors)), strict=True):
            self.wholes[value] = Whole(kind, cleared(tensor))
            self.masks.update(dict.fromkeys([value] if masks else [], next(iter(masks), value)))

    def _reduced(self, op: Op, given: list[Whole], mask: Tensor) -> Tensor | None:
        """None if the op keeps the rows."""
        x, reduction = given[0].tensor, value_of(op.arguments.get("reduction"))
        if op.name in CLASS_LOSSES and reduction != NONE:
            need([whole.kind for whole in given[:2]] == ["rows", "rows"] and not given[1].tensor.is_floating_point())
            labels = where_rows(mask, given[1].tensor, self.number(op.arguments["ignore_index"]))
            return self._call(op, [x, labels, *(whole.tensor for whole in given[2:])])
        if op.name in ELEMENT_LOSSES and reduction != NONE:
            each = replace(op, arguments=op.arguments | {"reduction": NONE})
            x = self._call(each, [self._for_rows(whole, x.ndim) for whole in given])
            return _total(x, mask, list(range(x.ndim)), False, reduction == MEAN).to(op.results[0].dtype)
        if op.name not in ("sum", "mean"):
            return None
        dims = [dim % x.ndim for dim in op.arguments.get("dim") or range(x.ndim)]
        if 0 not in dims:
            return None
        x = x.to(op.results[0].dtype)
        return _total(x, mask, dims, op.arguments.get("keepdim", False), op.name == "mean").to(x.dtype)


def _total(x: Tensor, mask: Tensor, dims: list[int], keepdim: bool, is_mean: bool) -> Tensor:
    wide = x.float() if x.is_floating_point() and x.dtype.itemsize < 4 else x
    total, count = where_rows(mask, wide, 0).sum(dims, keepdim), mask.sum()
    for dim in (dim for dim in dims if dim and is_mean):
        count = count * x.shape[dim]
    return total / count if is_mean else total

"""A loop over experts or segments, as one pass over all of them.

Each iteration of it picks its rows, by `where(ids == e)` or by a slice, and multiplies them by its own weights.
The body's ops are run again here on the rows of all iterations, sorted by iteration, and with grouped matmuls.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kernelpro.problem.graph import Op, Value
from kernelpro.problem.liveness import terms_in
from kernelpro.problem.loop_body import Body, CannotRoll, changes_by_iteration, need
from kernelpro.problem.loop_idioms import ADD_ONCE, plain_ops
from kernelpro.problem.recorder import Recorder
from kernelpro.problem.row_groups import RowGroups, grouped_matmul, sliced_groups, sorted_groups
from kernelpro.problem.row_ops import Kind, RowOps, Whole, where_rows
from kernelpro.problem.scalars import Term, holds, term_of

TRANSPOSES = {"t", "numpy_T", "mT", "transpose"}


def as_groups(recorder: Recorder, body: Body, skipped: list[Body]) -> dict[str, Any]:
    """`skipped` has the body as it runs for iterations with no rows. Returns the variables after the loop."""
    need(body.counter == body.step)
    replay = _Replay(recorder, body, skips=bool(skipped))
    for op in plain_ops(body):
        replay.run(op)
    need(body.hits is None or (not replay.fills_slots and isinstance(replay.source, Tensor) and not body.lists))
    need(replay.groups and replay.written.isdisjoint(replay.read))
    need(all(replay.whole(test).kind == "match" and test.shape == () for test in body.tests))
    for branch in (x for x in body.branches if not replay.tests_for_rows(x)):
        holds(branch.op, *(term_of(replay.number(x)) for x in branch.operands))
    for skipping in skipped:
        need(not any(op.writes for op in skipping.ops) and all(x.appended is None for x in body.lists))
        need(all(x is recorder.tensors[own] for name, (_, own, x) in skipping.tensors.items() if replay.is_used(own)))
        stays = (
            last == body.numbers[name][2] or (last == own and replay.adds_counts)
            for name, (_, own, last) in skipping.numbers.items()
        )
        need(all(stays))
    for collected, item in [(x, x.appended) for x in body.lists if x.appended is not None]:
        whole = replay.whole(recorder.value(item))
        need(whole.kind == "each")
        collected.stacked = partial(_stacked, whole.tensor)
    carried = {name: state for name, state in body.tensors.items() if replay.is_used(state[1])}
    need(all(isinstance(last, Tensor) and body.root(recorder.value(last)) == own for _, own, last in carried.values()))
    return {name: first for name, (first, _, _) in carried.items()}


class _Replay(RowOps):
    def __init__(self, recorder: Recorder, body: Body, skips: bool) -> None:
        super().__init__(recorder)
        self.body, self.makers, self.skips = body, body.makers, skips
        self.wholes = {own: Whole("shared", first) for first, own, _ in body.tensors.values()}
        self.groups: RowGroups | None = None
        self.source: Any = None  # what the groups were made from: a match, or the bounds of a slice
        self.adds_counts = self.fills_slots = False
        self.read: set[int] = set()  # the memory, by the id of its storage
        self.written: set[int] = set()

    def is_used(self, value: Value) -> bool:
        return any(value in op.tensors() for op in self.body.ops)

    def _counts_rows(self, term: Any) -> bool:
        is_count = self.adds_counts and term in self.source[1].operands and term != self.source[0]
        return is_count or super()._counts_rows(term)

    def tests_for_rows(self, branch: Term) -> bool:
        left, right = branch.operands
        if isinstance(self.source, tuple) and branch.op in (">", "!=", "<"):
            start, end = self.source
            if (branch.op, left, right) in (
                (">", end, start),
                ("<", start, end),
                ("!=", end, start),
                ("!=", start, end),
            ):
                return True
        return (branch.op, right) in (("!=", 0), (">", 0), (">=", 1)) and self._counts_rows(left)

    def run(self, op: Op) -> None:
        given = [self.whole(value) for value in op.tensors()]
        if op.writes and self.body.root(op.tensors()[0]) not in self.makers:
            self._write(op, given)
            return
        if op.shares is None:
            self.read.update(_memory(x.tensor) for x in given)
        if not (found := self._picked(op, given) or self._multiplied(op, given)):
            kind, tensors = self._as_it_is(op, given)
            found = [Whole(kind, x) for x in tree_leaves(self._call(op, tensors))]
        self.wholes.update(zip(op.results, found, strict=True))

    def _picked(self, op: Op, given: list[Whole]) -> list[Whole] | None:
        """The ops by which an iteration gets at what is its own."""
        step, arguments, kinds = self.body.step, op.arguments, [x.kind for x in given]
        if op.name == "eq" and kinds == ["shared"] and arguments["other"] == step:
            need(op.tensors()[0].dtype in (torch.int32, torch.int64))
            return [Whole("match", given[0].tensor)]
        if op.name == "select" and kinds == ["shared"] and changes_by_iteration(arguments["index"]):
            return [self._selected(op, given[0].tensor)]
        if op.name == "any" and kinds == ["match"] and "dim" not in arguments:
            self._sort(given[0].tensor)
            return [given[0]]
        if op.name in ("where", "nonzero", "nonzero_numpy") and kinds == ["match"]:
            places = self._sort(given[0].tensor).places()
            found = [Whole("rows", x, dim) for dim, x in enumerate(places)]
            return found if op.name != "nonzero" else [Whole("rows", torch.stack(places, 1))]
        if op.name == "index" and kinds == ["shared", "match"] and len(arguments["indices"]) == 1:
            return [Whole("rows", given[0].tensor[tuple(self._sort(given[1].tensor).places())])]
        if op.name == "slice" and changes_by_iteration(arguments):
            tensor = given[0].tensor
            need(kinds == ["shared"] and arguments["dim"] % tensor.ndim == 0 and arguments["step"] == 1)
            self._slice(arguments["start"], arguments["end"], tensor)
            return [Whole("rows", tensor)]
        if op.name == "slice" and (arguments["start"] or 0, arguments["step"]) == (0, 1):
            return given if arguments["end"] in (None, sys.maxsize) else None
        return None

    def _selected(self, op: Op, tensor: Tensor) -> Whole:
        step, index, dim = self.body.step, op.arguments["index"], op.arguments["dim"] % tensor.ndim
        need(index in (step, Term("+", (step, 1), None)))
        if index == step and (ids := self._under_one_hot(op.arguments["self"], dim)) is not None:
            return Whole("match", ids)
        return Whole("each", self._of_each(tensor.movedim(dim, 0) if dim else tensor, int(index != step)))

    def _of_each(self, tensor: Tensor, first: int = 0) -> Tensor:
        return tensor if not first and tensor.shape[0] == self.body.trips else tensor.narrow(0, first, self.body.trips)

    def _under_one_hot(self, value: Value, dim: int) -> Tensor | None:
        """The ids, if `value` is their one-hot form with the classes along `dim`."""
        makers = {result: maker for maker in self.recorder.ops for result in maker.results}
        op, order = makers.get(value), list(range(len(value.shape)))
        if op and op.name == "permute":
            order = [x % len(order) for x in op.arguments["dims"]]
            op = makers.get(op.arguments["self"])
        if op is None or op.name != "one_hot" or order.pop(dim) != len(order):
            return None
        ids, later = self.recorder.tensors[op.arguments["self"]], self.recorder.ops[self.recorder.ops.index(op) :]
        return None if any(x.writes for x in later) else ids.permute(order)

    def _sort(self, ids: Tensor) -> RowGroups:
        if self.groups is None:
            self.groups, self.source = sorted_groups(ids, self.body.trips, self.body.hits), ids
            self.read.add(_memory(ids))
        need(self.source is ids)
        return self.groups

    def _slice(self, start: Any, end: Any, tensor: Tensor) -> None:
        """Each slice must begin where the one before ended."""
        if self.groups is None:
            step, items = self.body.step, [x for x in terms_in(end) if x.op == "item"]
            need(len(items) == 1)
            (item,), is_carried = items, (0, start, end) in self.body.numbers.values()
            source, index = item.operands
            self.adds_counts = end in (Term("+", (start, item), None), Term("+", (item, start), None))
            if is_carried:
                need(index == step and (self.adds_counts or end == item))
            else:
                need(
                    start == Term("item", (source, step), None) and end == item and index == Term("+", (step, 1), None)
                )
            listed = self.whole(source).tensor
            self.read.add(_memory(listed))
            edges = self._of_each(listed) if is_carried else listed.narrow(0, 0, self.body.trips + 1)
            self.groups, self.source = sliced_groups(edges, tensor, self.adds_counts, not is_carried), (start, end)
        need(isinstance(self.source, tuple) and self.source == (start, end) and tensor.shape[0] == self.groups.rows)

    def _multiplied(self, op: Op, given: list[Whole]) -> list[Whole] | None:
        kinds = [x.kind for x in given]
        if op.name in TRANSPOSES and len(op.results[0].shape) == 2 and kinds[0] in ("rows", "columns", "each"):
            need(op.arguments.get("dim0", 0) % 2 != op.arguments.get("dim1", 1) % 2)
            turned: dict[Kind, Kind] = {"rows": "columns", "columns": "rows", "each": "each"}
            return [Whole(turned[kinds[0]], given[0].tensor.mT)]
        if op.name not in ("linear", "matmul", "mm") or kinds[:2] not in (["rows", "each"], ["columns", "rows"]):
            return None
        need(all(len(x.shape) == 2 for x in op.tensors()[:2]) and (op.name != "linear" or kinds[0] == "rows"))
        assert self.groups
        left, right, *bias = (x.tensor for x in given)
        if kinds[0] == "columns":
            return [Whole("each", self.groups.sums(left, right))]
        product = grouped_matmul(left, right.mT if op.name == "linear" else right, self.groups.ends)
        return [Whole("rows", product + self._for_rows(given[2], 2) if bias else product)]

    def _for_rows(self, whole: Whole, rank: int) -> Tensor:
        if whole.kind != "each":
            return super()._for_rows(whole, rank)
        assert self.groups
        need(whole.tensor.ndim <= rank)
        return whole.tensor[self.groups.of_rows()][(slice(None), *[None] * (rank - whole.tensor.ndim))]

    def _write(self, op: Op, given: list[Whole]) -> None:
        """To a tensor that outlives the loop. No iteration may read it, since they now all run at once."""
        target, *others = given
        if not (groups := self.groups):
            raise CannotRoll
        self.written.add(_memory(target.tensor))
        self.read.update(_memory(x.tensor) for x in others)
        out, kinds = target.tensor, [x.kind for x in given]
        self.wholes.update(dict.fromkeys(op.results, target))
        self.fills_slots |= target.kind == "each"
        if (
            op.name in ("copy_", "add_")
            and kinds in (["each", "each"], ["rows", "rows"])
            and op.arguments.get("alpha", 1) == 1
        ):
            new = others[0].tensor
            need(new.ndim == out.ndim)
            new = out + new if op.name == "add_" else new
            if kinds[0] == "each" and not self.skips:
                out.copy_(new)
            else:
                out.copy_(where_rows(groups.has_rows() if kinds[0] == "each" else groups.is_in_group(), new, out))
        elif op.name == ADD_ONCE:
            index, rows = others
            picks = 0 if index.kind == "match" and index.tensor is self.source else index.picks
            need(kinds[::2] == ["shared", "rows"] and picks is not None and rows.tensor.ndim == out.ndim)
            assert picks is not None
            need(self.source.ndim <= 1 + (index.kind == "rows") and out.shape[0] == self.source.shape[picks])
            terms = groups.unsorted(rows.tensor, 0)
            if self.source.ndim == 2:
                terms = where_rows(groups.is_last_of_its_id(1 - picks), terms, 0).sum(1 - picks)
            out.add_(terms)
        elif op.name == "index_add_" and kinds == ["shared", "rows", "rows"] and op.arguments["dim"] == 0:
            need(op.arguments["alpha"] == 1)
            index, rows = others
            if index.picks is None or out.shape[0] != self.source.shape[index.picks]:
                out.index_add_(0, index.tensor, where_rows(groups.is_in_group(), rows.tensor, 0))
            else:  # a gather and a sum, with no atomics
                terms = groups.unsorted(rows.tensor, 0)
                dims = [dim for dim in range(self.source.ndim) if dim != index.picks]
                out.add_(terms.sum(dims) if dims else terms)
        else:
            need(op.name == "index_put_" and not op.arguments["accumulate"] and len(op.arguments["indices"]) == 1)
            is_own = kinds[1] == "match" and others[0].tensor is self.source
            need(kinds[::2] == ["shared", "rows"] and (is_own or (others[0].picks == 0 and self.source.ndim == 1)))
            need(out.shape[0] == self.source.shape[0] and others[1].tensor.ndim == out.ndim - self.source.ndim + 1)
            out.copy_(groups.unsorted(others[1].tensor, out))


def _stacked(each: Tensor, name: str, dim: int) -> Tensor:
    need(name == "stack")
    return each.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _memory(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata

"""Which op of a graph makes each value, and which ops use it."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch.utils._pytree import tree_leaves

from kernelpro.problem.graph import Graph, Op, Value

CASTS = ("to", "_to_copy", "type_as", "contiguous", "clone", "alias")
MATMULS = ("matmul", "mm", "bmm")
BEFORE_A_MATMUL = (*CASTS, "dropout", "mul", "masked_fill", "where", "slice", "view", "reshape")


class Dataflow:
    def __init__(self, graph: Graph) -> None:
        self.ops = graph.ops
        self.places = {value: place for place, op in enumerate(graph.ops) for value in op.results}
        self.returned = {x for x in tree_leaves([graph.result, graph.assigned]) if isinstance(x, Value)}
        self.users: dict[Value, list[Op]] = defaultdict(list)
        for op in reversed(graph.ops):
            if op.writes or not op.results or any(x in self.returned or self.users[x] for x in op.results):
                for value in op.tensors():
                    self.users[value].append(op)
        self.tracks_gradients = graph.tracks_gradients

    def maker(self, value: object, *names: str) -> Op | None:
        """The op whose first result it is, if that has one of these names."""
        op = self.ops[self.places[value]] if isinstance(value, Value) and value in self.places else None
        return op if op and op.name in names and op.results[0] == value and not op.writes else None

    def _detaches(self, op: Op) -> bool:
        return self.tracks_gradients and not op.is_tracked

    def uncast(self, value: Value, exactly: bool = True) -> Value:
        """What it is a copy of in another floating type. With `exactly`, no rounding may lie between them."""
        while (cast := self.maker(value, *CASTS)) and not self._detaches(cast):
            source = cast.arguments["self"]
            is_floating = source.dtype.is_floating_point and value.dtype.is_floating_point
            if not is_floating or (exactly and not is_as_wide(value, source)):
                break
            value = source
        return value

    def over_rows(self, value: object, *names: str) -> Op | None:
        """The reduction of the last dimension that gives `value`, which has a 1 in that place."""
        if not isinstance(value, Value):
            return None
        value = self.uncast(value)
        restored = self.maker(value, "unsqueeze")
        if restored and (self._detaches(restored) or not is_last(restored.arguments["dim"], value)):
            return None
        op = self.maker(restored.arguments["self"] if restored else value, *names)
        is_along_rows = op and is_last(op.arguments.get("dim"), op.arguments["self"])
        return op if op and is_along_rows and len(op.arguments["self"].shape) == len(value.shape) else None

    def only_user(self, value: Value) -> Op | None:
        return self.users[value][0] if len(self.users[value]) == 1 and value not in self.returned else None

    def matmul_after(self, weights: Value) -> Op | None:
        """The matmul that sums over their last dimension, if they are good for nothing else."""
        while (op := self.only_user(weights)) and op.name in BEFORE_A_MATMUL and not op.writes:
            if op.name != "slice" and op.results[0].shape[-1:] != weights.shape[-1:]:
                return None
            weights = op.results[0]
        if op and op.name == "einsum":
            given, arrow, result = op.arguments["equation"].replace(" ", "").partition("->")
            return op if arrow and given.split(",")[op.tensors().index(weights)][-1:] not in f"{result}." else None
        return op if op and op.name in MATMULS and op.tensors()[0] == weights and not op.writes else None

    def place(self, op: Op) -> int:
        return self.places[op.results[0]]

    def is_undisturbed(self, source: Value, *ops: Op) -> bool:
        """Whether these ops saw the same contents of `source`, and nothing else changed from the first to the last."""
        last = max(map(self.place, ops))
        first = min([*map(self.place, ops), *(self.place(x) for x in self.users[source] if x.name in CASTS)])
        return not any(op.writes or op.name.startswith("scan_") for op in self.ops[first : last + 1])


def is_as_wide(wide: Value, narrow: Value) -> bool:
    return torch.promote_types(wide.dtype, narrow.dtype) == wide.dtype


def is_last(dim: object, value: Value) -> bool:
    return tree_leaves(dim) in ([-1], [len(value.shape) - 1])

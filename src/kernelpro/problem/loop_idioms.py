"""The roundabout ways in which loops over experts are written, as the plain ops that `segments.py` knows."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from torch.utils._pytree import tree_map_only

from kernelpro.problem.graph import Op, Value
from kernelpro.problem.loop_body import Body, values_used
from kernelpro.problem.scalars import Term, holds

ADD_ONCE = "index_add_once_"  # `out[rows] += y`, in which a row that is named twice is added to once


def plain_ops(body: Body) -> list[Op]:
    idioms = _Idioms(body)
    for op in body.ops:
        idioms.visit(op)
    kept = (idioms.changed.get(id(op), op) for op in body.ops if id(op) not in idioms.dropped)
    return [replace(op, arguments=tree_map_only(Value, lambda x: idioms.same.get(x, x), op.arguments)) for op in kept]


class _Idioms:
    def __init__(self, body: Body) -> None:
        self.makers = body.makers
        self.uses = Counter(values_used([*(op.arguments for op in body.ops), body.branches, body.tests]))
        self.changed: dict[int, Op] = {}
        self.dropped: set[int] = set()
        self.same: dict[Value, Value] = {}

    def _only_for_its_user(self, value: Value, *names: str) -> Op | None:
        op = self.makers.get(value) if isinstance(value, Value) else None
        return op if op and op.name in names and self.uses[value.id] == 1 else None

    def _under_leading_one(self, value: Value) -> Op | None:
        op = self._only_for_its_user(value, "unsqueeze")
        return op if op and op.arguments["dim"] == 0 else None

    def visit(self, op: Op) -> None:
        source: Any = op.arguments.get("self")
        if op.name == "squeeze" and op.arguments.get("dim") == 0 and (added := self._under_leading_one(source)):
            self.dropped |= {id(op), id(added)}
            self.same[op.results[0]] = added.arguments["self"]
        elif op.name in ("reshape", "view") and (gather := self._only_for_its_user(source, "index")):
            self._gather_with_leading_one(op, gather)
        elif op.name == "index_put_" and (add := self._only_for_its_user(op.arguments["values"], "add_", "add")):
            self._accumulation(op, add)

    def _gather_with_leading_one(self, op: Op, gather: Op) -> None:
        """`x[None, rows].reshape(-1, width)`"""
        (skipped, *indices), added = gather.arguments["indices"], self._under_leading_one(gather.arguments["self"])
        shape = op.arguments.get("shape") or op.arguments["size"]
        if not added or skipped is not None or len(indices) != 1 or len(shape) != 2 or shape[0] != -1:
            return
        x, is_outside = added.arguments["self"], {value.id for value in self.makers}.isdisjoint
        if is_outside(values_used([x, shape])) and gather.results[0].shape[1:] == op.results[0].shape:
            holds("==", shape[1], Term("dim", (x.id, 1), x.shape[1]))
            self.dropped |= {id(gather), id(added)}
            self.changed[id(op)] = replace(gather, arguments={"self": x, "indices": tuple(indices)}, results=op.results)

    def _accumulation(self, put: Op, add: Op) -> None:
        old, term = self._only_for_its_user(add.arguments["self"], "index"), add.arguments["other"]
        place = {name: put.arguments[name] for name in ("self", "indices")}
        is_plain = len(place["indices"]) == 1 and not put.arguments["accumulate"] and add.arguments["alpha"] == 1
        if old and old.arguments == place and is_plain and isinstance(term, Value):
            self.dropped |= {id(old), id(add)}
            arguments = {"self": place["self"], "index": place["indices"][0], "source": term}
            self.changed[id(put)] = replace(put, name=ADD_ONCE, arguments=arguments)

"""Gradients need the values from before a write, so an op in place becomes one that makes a new tensor.

A write to a slice also makes a new tensor of what was sliced, which later ops then read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.problem.graph import Graph, Op, Uncapturable, Value, functional_twin

SCATTERS = {"slice": "slice_scatter", "select": "select_scatter"}


def _passes_gradient(op: Op, active: set[Value]) -> bool:
    return op.is_tracked and op.name != "detach" and not active.isdisjoint(op.tensors())


def note_active(op: Op, active: set[Value]) -> None:
    """A value is active if it depends on an input or a weight in a way that autograd follows."""
    if _passes_gradient(op, active) or op.name == "module":
        if any(value.dtype.is_complex for value in op.results):
            raise Uncapturable(f"{op.line}: the compiler has no gradients of complex numbers")
        active.update(value for value in op.results if value.dtype.is_floating_point)


def without_writes(graph: Graph, sources: set[Value], free_ids: Iterator[int]) -> Graph:
    """A write may stay if it has nothing to do with the gradients of `sources`."""
    rewriter = _Rewriter(graph, sources, free_ids)
    for number, op in enumerate(graph.ops):
        rewriter.take(op, number)
    return replace(graph, ops=tuple(rewriter.ops), result=rewriter.current(graph.result))


class _Rewriter:
    def __init__(self, graph: Graph, sources: set[Value], free_ids: Iterator[int]) -> None:
        self.active, self.free_ids, self.ops = set(sources), free_ids, list[Op]()
        self.external = {value.id for value in (graph.inputs | graph.weights).values()}
        self.last_use = {value.id: number for number, op in enumerate(graph.ops) for value in op.tensors()}
        returned = [leaf.id for leaf in tree_leaves(graph.result) if leaf]
        self.last_use |= dict.fromkeys([*self.external, *returned], len(graph.ops))
        self.makers = {value.id: op for op in graph.ops for value in op.results}
        self.aliases: dict[int, set[int]] = {}
        self.latest: dict[int, Value] = {}  # what stands for a tensor since it was last written

    def current(self, tree: Any) -> Any:
        return tree_map_only(Value, lambda value: self.latest.get(value.id, value), tree)

    def take(self, op: Op, number: int) -> None:
        if op.writes:
            self._write(op, number)
        else:
            self._add(self._renamed(op))
        if op.shares is not None:
            shown = self.aliases.setdefault(op.shares, {op.shares})
            shown.update(value.id for value in op.results)
            self.aliases.update(dict.fromkeys((value.id for value in op.results), shown))

    def _renamed(self, op: Op) -> Op:
        if not any(value.id in self.latest for value in op.tensors()):
            return op
        shares = self.latest[op.shares].id if op.shares in self.latest else op.shares
        return replace(op, arguments=self.current(op.arguments), shares=shares)

    def _add(self, op: Op) -> None:
        note_active(op, self.active)
        self.ops.append(op)

    def _write(self, op: Op, number: int) -> None:
        shown = {alias for written in op.writes for alias in self.aliases.get(written, {written})}
        used = {alias for alias in shown if self.last_use.get(alias, 0) > number}
        renamed, is_single = self._renamed(op), len(op.writes) == len(op.results) == 1
        twin = functional_twin(renamed, op.results[0]) if is_single and op.is_tracked else None
        is_followed = _passes_gradient(renamed, self.active) or any(value.id in shown for value in self.active)
        is_followed |= not shown.isdisjoint(self.latest)
        if twin and not used:
            self._add(twin)
        elif not is_followed:
            self._add(renamed)
        elif twin and self.external.isdisjoint(used) and (path := self._path_through(op, used)):
            self._add(twin)
            self.latest[path[0].id] = twin.results[0]
            for part, whole in pairwise(path):
                self.latest[whole.id] = self._put_back(self.makers[part.id], self.latest[part.id], whole)
        else:
            raise Uncapturable(f"{op.line}: gradients cannot be followed through this write in place")

    def _path_through(self, write: Op, used: set[int]) -> list[Value]:
        """The written tensor and those that it is a part of, in turn, until all `used` are among them."""
        path = [next(value for value in write.tensors() if value.id == write.writes[0])]
        while not used <= {value.id for value in path}:
            maker = self.makers.get(path[-1].id)
            if not maker or not maker.is_tracked or not (maker.name in (*SCATTERS, "alias") or maker.writes):
                return []
            path.append(next(value for value in maker.tensors() if value.id == maker.shares))
        return path

    def _put_back(self, view: Op, part: Value, whole: Value) -> Value:
        if view.name not in SCATTERS:
            return part
        name, result = SCATTERS[view.name], replace(whole, id=next(self.free_ids))
        arguments = {"self": self.current(whole), "src": part} | {
            k: x for k, x in view.arguments.items() if k != "self"
        }
        overload = getattr(torch.ops.aten, name).default
        self._add(replace(view, name=name, arguments=arguments, results=(result,), shares=None, overload=overload))
        return result

"""A list of layers that a rolled loop indexes by its counter, as `self.experts[e]` does.

Every layer is called, so that the guard learns all that each of them reads. If they ran the same ops, the first one's
are kept, with each of its weights replaced by that of the iteration in a stack of all.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from kernelpro.problem.executed_lines import is_users
from kernelpro.problem.graph import Op, Value
from kernelpro.problem.loop_body import CannotRoll, need
from kernelpro.problem.recorder import Recorder
from kernelpro.problem.scalars import Term, holds


def at_counter(recorder: Recorder, items: Sequence[Any], counter: Any) -> Any:
    """What stands for `items[counter]`."""
    if all(isinstance(item, Tensor) for item in items):
        need(len({(value.shape, value.dtype) for value in map(recorder.value, items)}) == 1)
        return torch.stack(list(items))[counter]
    need(all(isinstance(item, torch.nn.Module) for item in items))
    return _Layers(recorder, items, counter)


class _Layers:
    """It can be called, and its weights and layers can be read. Any other question has an answer for each layer."""

    __slots__ = ("_kernelpro_counter", "_kernelpro_layers", "_kernelpro_recorder")

    def __init__(self, recorder: Recorder, layers: Sequence[torch.nn.Module], counter: Any) -> None:
        self._kernelpro_recorder, self._kernelpro_layers, self._kernelpro_counter = recorder, layers, counter

    def __getattr__(self, name: str) -> Any:
        items = [getattr(layer, name, None) for layer in self._kernelpro_layers]
        return at_counter(self._kernelpro_recorder, items, self._kernelpro_counter)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder, rolling = self._kernelpro_recorder, self._kernelpro_recorder.rolling
        need(rolling.has_picked_rows())
        runs, count, asked = [], len(recorder.ops), len(recorder.asked)
        branches, skipped = len(rolling.branches), len(recorder.skipped)
        for layer in self._kernelpro_layers:
            result = layer(*args, **kwargs)
            need(isinstance(result, Tensor))
            runs.append((recorder.ops[count:], rolling.branches[branches:], result))
            del recorder.ops[count:], rolling.branches[branches:], recorder.skipped[skipped:]
        need(len(recorder.asked) == asked)
        (ops, conditions, result), made = runs[0], {value.id for op in runs[0][0] for value in op.results}
        need(all(made.issuperset(op.writes) and (not op.writes or _root(op, ops) in made) for op in ops))
        matches = [_Match(ops, conditions, recorder.value(result)) for _ in runs]
        for match, (other_ops, other_conditions, other) in zip(matches, runs, strict=True):
            match.require_alike(other_ops, other_conditions, recorder.value(other))
        picked, temporaries = {}, {value for run in runs for op in run[0] for value in op.results}
        for own in (value for value in matches[0].twins if value.id not in made):
            if len(set(twins := [match.twins[own] for match in matches])) > 1:
                need(temporaries.isdisjoint(twins))
                weights = [recorder.tensors[twin] for twin in twins]
                picked[own] = recorder.value(at_counter(recorder, weights, self._kernelpro_counter))
        need(recorder.value(result) not in picked)
        ids = {old.id: new.id for old, new in picked.items()}
        for op in ops:
            arguments = tree_map_only(Value, lambda value: picked.get(value, value), op.arguments)
            recorder.ops.append(replace(op, arguments=arguments, shares=ids.get(op.shares, op.shares)))  # type: ignore[arg-type]
        rolling.branches += conditions
        return result

    def _refuse(self, *args: Any) -> NoReturn:
        raise CannotRoll

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` reads it."""
        need(not is_users(sys._getframe(1).f_globals.get("__name__")))
        return _Layers

    __bool__ = __eq__ = __hash__ = __repr__ = __setitem__ = __getitem__ = __iter__ = _refuse


def _root(op: Op, ops: list[Op]) -> int:
    """The id of the value whose memory an op writes to."""
    shares, found = {value.id: x.shares for x in ops for value in x.results}, op.writes[0]
    while (shared := shares.get(found)) is not None:
        found = shared
    return found


class _Match:
    """Pairs the values of the first layer's call with those of another's."""

    def __init__(self, ops: list[Op], conditions: list[Term], result: Value) -> None:
        self.ops, self.conditions, self.result = ops, conditions, result
        self.twins: dict[Value, Value] = {}

    def require_alike(self, ops: list[Op], conditions: list[Term], result: Value) -> None:
        need(len(ops) == len(self.ops) and len(conditions) == len(self.conditions))
        for ours, theirs in zip(self.ops, ops, strict=True):
            need(all(getattr(ours, key) == getattr(theirs, key) for key in ("name", "overload", "facts", "is_tracked")))
            self._pair((ours.arguments, ours.results), (theirs.arguments, theirs.results))
        self._pair((self.conditions, self.result), (conditions, result))

    def _pair(self, first: Any, second: Any) -> None:
        (our_leaves, shape), (their_leaves, other_shape) = tree_flatten(first), tree_flatten(second)
        need(shape == other_shape)
        for ours, theirs in zip(our_leaves, their_leaves, strict=True):
            need(type(ours) is type(theirs))
            if isinstance(ours, Value):
                need(
                    self.twins.setdefault(ours, theirs) == theirs
                    and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                )
            elif not isinstance(ours, Term):
                need(ours == theirs)
            elif ours != theirs:
                self._pair_terms(ours, theirs)

    def _pair_terms(self, ours: Term, theirs: Term) -> None:
        need(ours.op == theirs.op and ours.value == theirs.value)
        if ours.op == "source":  # such as each layer's own eps
            holds("==", ours, theirs)
        elif ours.op == "dim":
            ids = {own.id: twin.id for own, twin in self.twins.items()}
            need((ids.get(ours.operands[0]), ours.operands[1]) == theirs.operands)
        else:
            self._pair(ours.operands, theirs.operands)

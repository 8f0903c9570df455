"""A list of layers that a rolled loop indexes by its counter, as `self.experts[e]` does.

Every layer is called, so that the guard learns all that each of them reads. If they ran the same ops, the first one's
are kept, with each of its weights replaced by that of the iteration in a stack of all.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
        recorder = self._kernelpro_recorder
        need(recorder.rolling.has_picked_rows())
        runs = [_run(recorder, layer, args, kwargs) for layer in self._kernelpro_layers]
        picked = _picked_weights(recorder, runs, self._kernelpro_counter)
        ids = {old.id: new.id for old, new in picked.items()}
        for op in runs[0].ops:
            arguments = tree_map_only(Value, lambda value: picked.get(value, value), op.arguments)
            recorder.ops.append(replace(op, arguments=arguments, shares=ids.get(op.shares, op.shares)))  # type: ignore[arg-type]
        recorder.rolling.branches += runs[0].conditions
        return runs[0].returned

    def _refuse(self, *args: Any) -> NoReturn:
        raise CannotRoll

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` reads it."""
        need(not is_users(sys._getframe(1).f_globals.get("__name__")))
        return _Layers

    __bool__ = __eq__ = __hash__ = __repr__ = __setitem__ = __getitem__ = __iter__ = _refuse


@dataclass(frozen=True)
class _Run:
    """One layer's call."""

    ops: list[Op]
    conditions: list[Term]
    returned: Tensor
    result: Value


def _run(recorder: Recorder, layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run:
    """It leaves no trace in the recorder, and may write only to what it has made."""
    branches = recorder.rolling.branches
    ops, asked, conditions, skipped = len(recorder.ops), len(recorder.asked), len(branches), len(recorder.skipped)
    returned = layer(*args, **kwargs)
    need(isinstance(returned, Tensor) and len(recorder.asked) == asked)
    run = _Run(recorder.ops[ops:], branches[conditions:], returned, recorder.value(returned))
    del recorder.ops[ops:], branches[conditions:], recorder.skipped[skipped:]
    own: set[int] = set()  # the values whose memory it has made
    for op in run.ops:
        need(own.issuperset(op.writes))
        own.update(value.id for value in op.results if op.shares is None or op.shares in own)
    return run


def _picked_weights(recorder: Recorder, runs: list[_Run], counter: Any) -> dict[Value, Value]:
    """For each tensor that the first layer reads and another does not: that of the counter's layer."""
    matches = [_Match(runs[0], other) for other in runs[1:]]
    temporaries, picked = {value for run in runs for op in run.ops for value in op.results}, {}
    for own in (value for match in matches[:1] for value in match.twins if value not in temporaries):
        if len(set(twins := [own, *(match.twins[own] for match in matches)])) > 1:
            need(temporaries.isdisjoint(twins) and own != runs[0].result)
            picked[own] = recorder.value(at_counter(recorder, [recorder.tensors[twin] for twin in twins], counter))
    return picked


class _Match:
    """Pairs the values of the first layer's call with those of another's, which must have run the same ops."""

    def __init__(self, first: _Run, other: _Run) -> None:
        self.twins: dict[Value, Value] = {}
        need(len(first.ops) == len(other.ops) and len(first.conditions) == len(other.conditions))
        for ours, theirs in zip(first.ops, other.ops, strict=True):
            need(all(getattr(ours, key) == getattr(theirs, key) for key in ("name", "overload", "facts", "is_tracked")))
            self._pair((ours.arguments, ours.results), (theirs.arguments, theirs.results))
        self._pair((first.conditions, first.result), (other.conditions, other.result))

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

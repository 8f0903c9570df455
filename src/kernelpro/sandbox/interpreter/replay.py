"""Run Triton's type checks once for each combination of types.

They take several times as long as the arithmetic on a tile. Given the same types and constants, a builtin always makes
the same calls on the builder, so the first call records them and later calls only replay them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle

from kernelpro.sandbox.interpreter.builder import BUILDER, SEMANTIC

# Their results depend on their arguments alone, so with constant arguments they are constants.
FOLDABLE = ("get_", "create_splat", "create_make_range", "create_broadcast", "create_expand_dims")


class _NotReplayable(Exception):
    pass


class _Recorder:
    """Stands in for the builder."""

    def __init__(self, handles: list[TensorHandle]) -> None:
        self.values: list[Any] = list(handles)
        self.steps: list[tuple[Callable[..., Any], list[Any], list[tuple[int, int]]]] = []
        self.is_replayable = True

    def slot_of(self, value: Any) -> int | None:
        if isinstance(value, list | tuple) and any(isinstance(item, TensorHandle) for item in value):
            self.is_replayable = False
        known = [index for index, held in enumerate(self.values) if held is value and value is not None]
        return known[0] if known else None

    def __getattr__(self, name: str) -> Any:
        method = getattr(BUILDER, name)

        def record(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            slots = [(place, slot) for place, slot in enumerate(map(self.slot_of, args)) if slot is not None]
            if slots or not name.startswith(FOLDABLE):
                self.is_replayable &= not kwargs and (result is None or isinstance(result, TensorHandle))
                places = dict(slots)
                self.steps.append((method, [None if place in places else arg for place, arg in enumerate(args)], slots))
                self.values.append(result)
            return result

        return record if callable(method) else method


def _signature(value: Any, handles: list[TensorHandle]) -> Any:
    kind = type(value)
    if kind is tl.tensor:
        if type(value.handle) is not TensorHandle:
            raise _NotReplayable
        handles.append(value.handle)
        return value.type.name
    if value is None or kind in (int, bool, str, tl.dtype, tl.PropagateNan):
        return kind, value
    if kind is float:
        return value.hex(), kind  # as a float, NaN would never be found again, and -0.0 would be taken for 0.0
    if kind is tl.constexpr:
        return _signature(value.value, handles)
    if kind is slice:
        return kind, _signature((value.start, value.stop, value.step), handles)
    if kind in (tuple, list, tl.tuple):
        return tuple([_signature(item, handles) for item in value])
    raise _NotReplayable


def replaying(builtin: Callable[..., Any]) -> Callable[..., Any]:
    recordings: dict[Any, Callable[[list[Any]], Any] | None] = {}

    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        if _semantic is not None:  # from inside another builtin, which may be being recorded
            return builtin(*args, _semantic=_semantic, **kwargs)
        BUILDER.spend(1)
        handles: list[TensorHandle] = []
        try:
            key: Any = BUILDER.leading_axes, _signature((*args, *kwargs.items()), handles)
        except _NotReplayable:
            return builtin(*args, _semantic=SEMANTIC, **kwargs)
        if replay := recordings.get(key):
            return replay(handles)
        identities = list(map(id, handles))
        if len(set(identities)) < len(identities):  # the recording of `x * x` would not do for `x * y`
            key = key, tuple(map(identities.index, identities))
        if key in recordings:
            replay = recordings[key]
            return replay(handles) if replay else builtin(*args, _semantic=SEMANTIC, **kwargs)
        recorder = _Recorder(handles)
        result = builtin(*args, _semantic=TritonSemantic(recorder), **kwargs)
        recordings[key] = _replay_of(recorder, result)
        return result

    return call


def _replay_of(recorder: _Recorder, result: Any) -> Callable[[list[Any]], Any] | None:
    if type(result) is not tl.tensor or not recorder.is_replayable:
        return None
    steps, slot, constant, result_type = recorder.steps, recorder.slot_of(result.handle), result.handle, result.type

    def replay(values: list[Any]) -> tl.tensor:
        for method, constants, slots in steps:
            arguments = constants.copy()
            for place, index in slots:
                arguments[place] = values[index]
            values.append(method(*arguments))
        return tl.tensor(constant if slot is None else values[slot], result_type)

    return replay

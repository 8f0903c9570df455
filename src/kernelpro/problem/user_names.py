"""What the user's code calls its tensors, sizes, functions and layers. A kernel file takes its names from these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from kernelpro.problem.graph import Op, Value, path_of
from kernelpro.problem.scalars import Traced

PLAIN_OPS = {"add", "sub", "mul", "div", "to", "_to_copy", "type_as", "clone", "contiguous"}  # their names say little


class UserNames:
    def __init__(self) -> None:
        self.layers: dict[str, str] = {}  # the class of each that was called, by how the forward reads it
        self.sizes: dict[tuple[int, int], str] = {}  # as in `B, T, C = x.shape`, by value and dimension
        self._layer = ""
        self._variables: dict[tuple[str, str, str], set[int]] = defaultdict(set)  # by layer, function and name
        self._results: dict[int, str] = {}  # the layer that returned each value

    @contextmanager
    def in_layer(self, text: str, class_name: str) -> Iterator[None]:
        outer, self._layer, self.layers[text] = self._layer, text, class_name
        try:
            yield
        finally:
            self._layer = outer

    def note_result(self, text: str, value: Value) -> None:
        if (name := path_of(text)[-1]).isidentifier():
            self._results.setdefault(value.id, name)

    def note_frame(self, frame: FrameType | None, value_of: Callable[[Any], Value | None]) -> tuple[str, str]:
        """Returns the layer that is running, and the function of the user's in it."""
        if frame is None:
            return self._layer, ""
        function, variables = frame.f_code.co_name, frame.f_locals
        for name, held in variables.items():
            if value := value_of(held):
                self._variables[self._layer, function, name].add(value.id)
            elif isinstance(held, Traced) and held.term.op == "dim" and name != "_":
                self.sizes.setdefault(held.term.operands, name)
        if function == "forward":
            class_name = type(variables.get("self")).__name__
            function = class_name if class_name == self.layers.get(self._layer) else ""
        return self._layer, function if function.isidentifier() else ""

    def values(self, ops: Sequence[Op]) -> dict[int, str]:
        """A variable that is assigned over and over says less than the layer that made a value, or than most ops do."""
        plain = {value.id for op in ops if op.name in PLAIN_OPS for value in op.results}
        variables = [(name, held) for (_, _, name), held in reversed(self._variables.items()) if len(name) > 1]
        names = {value: name for name, held in variables for value in held & plain} | self._results
        names |= {value: name for name, held in variables if len(held) <= 2 for value in held}
        for op in reversed(ops):  # as in `query = self.q_proj(x).view(shape)`
            if op.shares is not None and not op.writes and len(op.results) == 1 and op.results[0].id in names:
                names.setdefault(op.shares, names[op.results[0].id])
        return names

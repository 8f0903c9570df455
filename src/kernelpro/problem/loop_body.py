"""One run of a loop's body with a symbolic counter, which stands for all its iterations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_leaves

from kernelpro.problem.graph import Op, Uncapturable, Value
from kernelpro.problem.liveness import terms_in
from kernelpro.problem.scalars import Term

OF_A_LOOP = ("counter", "carried", "item")  # the terms that have another value in each iteration


class CannotRoll(Uncapturable):
    """The forward is captured again, with this loop unrolled."""


def need(condition: Any) -> None:
    if not condition:
        raise CannotRoll


class Collected(list[Tensor]):
    """In place of an empty list that a loop appends to. Afterwards it can only be stacked or concatenated."""

    appended: Tensor | None = None
    stacked: Any = None  # once the loop has ended: a function from a dimension to the stack along it
    is_open = True

    def append(self, item: Tensor) -> None:
        need(self.is_open and self.appended is None and isinstance(item, Tensor))
        self.appended = item
        super().append(item)  # PyTorch's parser of arguments looks for a tensor


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise CannotRoll


for _name in vars(list).keys() - vars(object).keys() - {"append", "__class_getitem__"} | {"__eq__", "__ne__"}:
    setattr(Collected, _name, _refuse)


@dataclass
class Body:
    step: Term  # counts the iterations from 0
    trips: Any
    counter: Any  # what the `for` gives, if it is over a range
    hits: Tensor | None = None  # a mask of the iterations that run, unless all do
    ops: list[Op] = field(default_factory=list)
    branches: list[Term] = field(default_factory=list)
    tests: list[Value] = field(default_factory=list)  # tensors that were taken for True, as in `if mask.any()`
    # By variable: its value before the loop, its stand-in during the body, and its value after the body.
    tensors: dict[str, tuple[Tensor, Value, Any]] = field(default_factory=dict)
    numbers: dict[str, tuple[Any, Term, Any]] = field(default_factory=dict)
    has_layer_lists: bool = False  # its counter indexes a list of layers
    lists: list[Collected] = field(default_factory=list)

    @property
    def makers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.results}

    def root(self, value: Value) -> Value:
        """The tensor whose memory it uses."""
        op = self.makers.get(value)
        shared = next((x for x in op.tensors() if x.id == op.shares), None) if op else None
        return self.root(shared) if shared else value


def changes_by_iteration(arguments: Any) -> bool:
    return any(term.op in OF_A_LOOP for term in terms_in(arguments))


def values_used(arguments: Any) -> Iterable[int]:
    """The ids of the tensors among them, and of those whose sizes they are made from."""
    tensors = [leaf.id for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]
    return [*tensors, *(term.operands[0] for term in terms_in(arguments) if term.op == "dim")]

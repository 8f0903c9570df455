"""States that a kernel keeps in registers while it steps through a sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import Expr, Index
from kernelpro.compiler.ir.index import Axis


@dataclass(frozen=True, eq=False)
class State(Expr):
    """An element of a state at the start of a step; in a store that does not depend on the step, after the last."""

    name: str
    number: int
    type: torch.dtype
    index: Index

    def _type(self) -> torch.dtype:
        return self.type

    def indices(self) -> Index:
        return self.index

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return State(self.name, self.number, self.type, indices)


@dataclass(frozen=True)
class Recurrence:
    step: Axis
    states: tuple[State, ...]
    firsts: tuple[Expr, ...]
    nexts: tuple[Expr, ...]

    def mapped(self, change: Callable[[Expr], Expr]) -> Recurrence:
        return Recurrence(self.step, self.states, tuple(map(change, self.firsts)), tuple(map(change, self.nexts)))

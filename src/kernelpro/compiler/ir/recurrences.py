"""States that a kernel carries while it steps through a sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from kernelpro.compiler.ir.expr import Expr, Index
from kernelpro.compiler.ir.index import Axis, Poly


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
    dtype: torch.dtype  # in which PyTorch holds the largest state
    width: Poly  # of that state's last dimension among the rows

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return *self.firsts, *self.nexts

    def mapped(self, change: Callable[[Expr], Expr]) -> Recurrence:
        return replace(self, firsts=tuple(map(change, self.firsts)), nexts=tuple(map(change, self.nexts)))


@dataclass(frozen=True)
class LaunchedRecurrence:
    """Its states are in memory, and the host launches the kernel once for each step."""

    step: Axis
    exprs: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class ChunkedRecurrence:
    """state = decay * state + outer(key, value), and read = query @ state, by matmuls over a chunk of steps at a time.

    The kernel's rows are the channels of a key, and its columns those of a value.
    """

    step: Axis
    state: State
    read: State
    first: Expr
    decay: Expr
    key: Expr
    value: Expr
    query: Expr
    operand_type: torch.dtype
    precision: str

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.first, self.decay, self.key, self.value, self.query

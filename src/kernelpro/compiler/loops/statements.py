"""The loop IR in the order in which it runs. This is what a backend prints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from kernelpro.compiler.ir.expr import Expr
from kernelpro.compiler.loops.ir import TileExpr, Variable


@dataclass(frozen=True, eq=False)
class Local(TileExpr):
    variable: Variable

    def _type(self) -> torch.dtype:
        return self.variable.dtype


@dataclass(frozen=True)
class Let:
    local: Local
    value: Expr
    kind: Literal["value", "index", "constexpr", "carried"]


@dataclass(frozen=True)
class Assign:
    local: Local
    value: Expr


@dataclass(frozen=True)
class For:
    counter: Local
    start: Expr
    stop: Expr
    step: Expr
    unroll: bool | Expr
    comment: str
    body: list[Statement]
    is_pipelined: bool = True


@dataclass(frozen=True)
class If:
    condition: Expr
    body: list[Statement]


Statement = Let | Assign | For | If | Expr  # an expression here is a store, a barrier or an assertion

"""Turn the graph into statements. Each value is worked out once, in the outermost block that binds all of its axes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from kernelpro.compiler.ir.expr import INDEX, Alias, Apply, Expr, Position
from kernelpro.compiler.ir.traversal import find, uncast, walk
from kernelpro.compiler.loops.indices import Sum
from kernelpro.compiler.loops.ir import (
    Address,
    Assert,
    Block,
    Branch,
    Carried,
    Carry,
    Constexpr,
    Final,
    Full,
    Loop,
    TileLoad,
    TileReduce,
    TileScan,
    TileStore,
    Variable,
)
from kernelpro.compiler.loops.statements import Assign, For, If, Let, Local, Statement

LONGEST_INLINE = 14  # operations and operands in a value that gets no name


@dataclass
class _Scope:
    block: Block
    known: dict[Any, Expr] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)


def hoist(program: Block, name_of: Callable[[Any], str]) -> list[Statement]:
    """`name_of` gives the name for an axis, or for what is loaded from a tensor."""
    hoisting = _Hoisting(program, name_of)
    hoisting.run_body(program)
    return hoisting.scopes[0].statements


class _Hoisting:
    def __init__(self, program: Block, name_of: Callable[[Any], str]) -> None:
        self.scopes, self.name_of = [_Scope(program)], name_of
        self.stored = {
            x.value: name_of(x.address.tensor) for x in find(TileStore, program) if isinstance(x.address, Address)
        }
        self.uses = Counter(child for expr in walk(program) for child in expr.children)

    def _depth(self, expr: Expr) -> int:
        return max((n for n, x in enumerate(self.scopes) if not expr.axes.isdisjoint(x.block.bound())), default=0)

    @contextmanager
    def _outermost(self, expr: Expr) -> Iterator[_Scope]:
        depth = self._depth(expr)
        inner, self.scopes = self.scopes[depth + 1 :], self.scopes[: depth + 1]
        yield self.scopes[-1]
        self.scopes += inner

    def value(self, expr: Expr) -> Expr:
        """`expr` in terms of locals, which have been defined."""
        if not (expr.children or expr.axes):
            return expr
        with self._outermost(expr) as scope:
            if expr not in scope.known:
                scope.known[expr] = self._placed(expr, scope)
        return scope.known[expr]

    def _placed(self, expr: Expr, scope: _Scope) -> Expr:
        if isinstance(expr, Position):
            (axis,) = expr.axes
            value = next(binding.value for binding in scope.block.bindings if binding.axis is axis)
            return self._let(self.name_of(axis), self._inlined(value), "index")
        if isinstance(expr, Final):
            self._run(expr.block)
            return scope.known[expr.block, expr.variable]
        if isinstance(expr, Assert):
            scope.statements.append(check := self._opened(expr))
            return check.operands()[0]
        value = self._opened(expr)
        if name := self._name(expr, value):
            return self._let(name, value, "constexpr" if isinstance(expr, Constexpr) else "value")
        return value

    def _opened(self, expr: Expr) -> Expr:
        if isinstance(expr, Alias | Constexpr):
            return self._inlined(expr.value)
        is_cast_load = isinstance(expr, Apply) and isinstance(uncast(expr), TileLoad)
        return expr.rebuild(tuple(map(self._inlined if is_cast_load else self.value, expr.operands())), expr.indices())

    def _inlined(self, expr: Expr) -> Expr:
        """For a value whose only user is about to be given a name, and so needs none of its own."""
        return self._opened(expr) if _is_plain(expr) and self.uses[expr] == 1 else self.value(expr)

    def _name(self, expr: Expr, value: Expr) -> str | None:
        """Loads are named so that they come before any store, and reductions so that every thread takes part."""
        if isinstance(expr, Alias | Constexpr):
            return self.stored.get(expr, expr.name)
        if isinstance(load := uncast(expr), TileLoad):
            return self.name_of(load.address.tensor)
        if isinstance(expr, TileReduce | TileScan):
            return f"tile_{expr.kind.removeprefix('f')}"
        is_index = isinstance(expr, Sum | Address | Full) or (
            _size(value) <= 3 and all(x.dtype == INDEX for x in value.operands())
        )
        if is_index or (self.uses[expr] == 1 and _size(value) <= LONGEST_INLINE):
            return None
        return self.stored.get(expr, "holds" if expr.dtype == torch.bool else "value")

    def _let(self, name: str, value: Expr, kind: Any) -> Expr:
        if not value.children:
            return value
        local = Local(Variable(name, value.dtype))
        self.scopes[-1].statements.append(Let(local, value, kind))
        return local

    def run_body(self, block: Block) -> list[Expr]:
        """Returns the next values of its carries.

        Those, and the operands of stores that follow one another, come before the stores, which may overwrite them.
        """
        nexts = None
        for is_block, group in groupby(block.effects, key=lambda effect: isinstance(effect, Block)):
            effects = list(group)
            for inner in effects if is_block else ():
                assert isinstance(inner, Block)
                self._run(inner)
            if not is_block:
                nexts = nexts or [self._inlined(carry.next) for carry in block.carries]
                for store in (effect for effect in effects if isinstance(effect, TileStore)):
                    self.value(store.value)  # first, or the addresses would take registers all through its loops
                ready = list(map(self._opened, effects))
                self.scopes[-1].statements += ready
        return nexts or [self._inlined(carry.next) for carry in block.carries]

    def _run(self, block: Block) -> None:
        with self._outermost(block) as outer:
            if block in outer.known:
                return
            outer.known[block] = block
            header = [self.value(x) for x in _header(block)]
            firsts = [self._opened(x.first) if _is_plain(x.first) else self.value(x.first) for x in block.carries]
            locals_ = list(map(self._local_for, block.carries, firsts))
            scope = _Scope(
                block, {Carried(x.variable, block.scope): v for x, v in zip(block.carries, locals_, strict=True)}
            )
            if isinstance(block, Loop):
                (axis,) = block.counter.axes
                counter = scope.known[Position(block.counter)] = Local(Variable(self.name_of(axis), INDEX))
            self.scopes.append(scope)
            self._update(locals_, self.run_body(block))
            self.scopes.pop()
            outer.statements += [
                Let(x, first, "carried") for x, first in zip(locals_, firsts, strict=True) if x is not first
            ]
            if isinstance(block, Loop):
                start, stop, step = header
                loop = counter, start, stop, step, block.unroll, block.comment
                outer.statements.append(For(*loop, scope.statements, block.is_pipelined))
            else:
                outer.statements.append(If(header[0], scope.statements))
            outer.known.update(((block, x.variable), local) for x, local in zip(block.carries, locals_, strict=True))

    def _local_for(self, carry: Carry, first: Expr) -> Local:
        """A block goes on with the variable of the block around it, or before it, if nothing else reads that."""
        is_free = isinstance(carry.first, Carried | Final) and self.uses[carry.first] == 1
        if is_free and isinstance(first, Local) and self._depth(carry.first) == len(self.scopes) - 1:
            return first
        return Local(Variable(carry.variable.name, carry.variable.dtype))

    def _update(self, locals_: list[Local], nexts: list[Expr]) -> None:
        """All at once: a value that reads a variable which is assigned before it is worked out first."""
        updates: list[Assign] = []
        for local, value in zip(locals_, nexts, strict=True):
            if not {update.local for update in updates}.isdisjoint(walk(value)):
                self.scopes[-1].statements.append(
                    Let(early := Local(Variable(f"new_{local.variable.name}", local.dtype)), value, "value")
                )
                value = early
            updates += [Assign(local, value)] if value is not local else []
        self.scopes[-1].statements += updates


def _is_plain(expr: Expr) -> bool:
    return bool(expr.children) and not isinstance(expr, Final | Assert | Alias | Constexpr)


def _header(block: Block) -> tuple[Expr, ...]:
    if isinstance(block, Loop):
        return block.start, block.stop, block.step
    assert isinstance(block, Branch)
    return (block.condition,)


def _size(expr: Expr) -> int:
    return 1 + sum(map(_size, expr.operands()))

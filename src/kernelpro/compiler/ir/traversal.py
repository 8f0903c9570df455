"""Walk and rewrite the IR's expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from kernelpro.compiler.ir.expr import (
    Alias,
    Apply,
    Checked,
    Dot,
    Expr,
    Guards,
    Load,
    Lookup,
    Position,
    Reduce,
    Tensor,
    Within,
    in_range,
    open_guards,
    substitute,
)
from kernelpro.compiler.ir.index import Axis, Poly

Found = TypeVar("Found", bound=Expr)


def rewrite(root: Expr, rule: Callable[[Expr], Expr], done: dict[Expr, Expr] | None = None) -> Expr:
    """Apply `rule` from the leaves up. Sharing `done` between calls shares the work."""
    done = {} if done is None else done
    if root not in done:
        lookups = {a for index in root.indices() for a in index.atoms if isinstance(a, Lookup)}
        looked_up = {atom: Lookup(rewrite(atom.value, rule, done), atom.size).poly for atom in lookups}
        indices = tuple(index.substitute(looked_up) for index in root.indices())
        operands = tuple(rewrite(operand, rule, done) for operand in root.operands())
        same = operands == root.operands() and indices == root.indices()
        done[root] = rule(root if same else root.rebuild(operands, indices))
    return done[root]


def guarded(root: Expr, guards: Iterable[Poly], done: dict[Expr, Expr] | None = None) -> Expr:
    """`root` with no load that reads out of range, and no assertion that fires, where `guards` fail."""
    guards = open_guards(guards)

    def protect(expr: Expr) -> Expr:
        if isinstance(expr, Checked) and any(map(_may_be_outside, walk(expr.value))):
            return Checked(expr.value, expr.size, joined(expr.guards, expr.value.axes), expr.message)
        if not isinstance(expr, Load) or all(map(_is_always_in_range, expr.index, expr.tensor.shape)):
            return expr
        axes = frozenset().union(*(index.axes for index in expr.index))
        return Load(expr.tensor, expr.index, joined(expr.guards, axes))

    def joined(own: Guards, axes: frozenset[Axis]) -> Guards:
        return tuple(dict.fromkeys((*own, *(guard for guard in guards if guard.axes & axes or not guard.axes))))

    return rewrite(root, protect, done) if guards else root


def _may_be_outside(expr: Expr) -> bool:
    """Whether, where a guard fails, it may give a value that no element of its tensor has."""
    return isinstance(expr, Position | Within) or (isinstance(expr, Load) and bool(expr.guards))


def _is_always_in_range(index: Poly, size: Poly) -> bool:
    """Bounds on a division hold only where its operand is in range, so it proves nothing here."""
    return all(isinstance(atom, Axis) or not atom.axes for atom in index.atoms) and not in_range(index, size)


def within(guards: Iterable[Poly], inside: Expr, outside: Expr) -> Expr:
    guards = tuple(guards)
    return Within(guards, inside, outside).rebuild((guarded(inside, guards), outside), guards)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each expression below `roots` once, operands before their users."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, is_done = stack.pop()
        if is_done:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack += [(expr, True), *((child, False) for child in reversed(expr.children))]


def tensors_read(*roots: Expr) -> list[Tensor]:
    return list(dict.fromkeys(load.tensor for load in find(Load, *roots)))


def element(tensor: Tensor, body: Expr, load: Load) -> Expr:
    """What `load` reads, given that `body` defines `tensor`."""
    return guarded(substitute(body, dict(zip(tensor.axes, load.index, strict=True))), load.guards)


def aliased(tensor: Tensor, value: Expr) -> Expr:
    is_plain = isinstance(uncast(value), Load | Alias) or not value.children
    return value if is_plain else Alias(tensor.name, tensor.label, value)


def uncast(expr: Expr) -> Expr:
    return uncast(expr.arguments[0]) if isinstance(expr, Apply) and expr.name == "cast" else expr


def find(kind: type[Found], *roots: Expr) -> list[Found]:
    return [expr for expr in walk(*roots) if isinstance(expr, kind)]


def is_gathered(load: Load, key: Axis) -> bool:
    return any(isinstance(atom, Lookup) and key in atom.axes for place in load.index for atom in place.atoms)


def matmul_beside(total: Reduce, dots: list[Dot]) -> Dot | None:
    """One whose left operand loads all that this sum does, for the same k."""
    if len(total.over) != 1 or total.guards or total.body.has_loop or total.dtype != torch.float32:
        return None
    for dot in (dot for dot in dots if not dot.taps and dot.inner.extent is total.over[0].extent):
        loads = set(find(Load, substitute(total.body, {total.over[0]: dot.inner.poly})))
        if loads and loads <= set(find(Load, dot.left)):
            return dot
    return None


def runs_along(exprs: list[Load], axes: tuple[Axis, ...]) -> bool:
    """Whether the largest tensor read is contiguous along one of `axes`."""
    largest = max(
        (load for load in exprs if load.axes.intersection(axes)), key=lambda load: load.tensor.nbytes, default=None
    )
    return largest is None or any(abs(largest.tensor.offset(largest.index).stride(axis)) in (1, 2) for axis in axes)


def lies_crosswise(operand: Expr, down: Axis, across: Axis) -> bool:
    """Whether a tile's elements follow one another in memory down its columns, evenly, and not along its rows."""
    offsets = [load.tensor.offset(load.index) for load in find(Load, operand) if {down, across} <= load.axes]
    is_even = all(atom is down or down not in atom.axes for offset in offsets for atom in offset.atoms)
    return bool(offsets) and is_even and all(x.stride(down) == 1 and x.stride(across) != 1 for x in offsets)

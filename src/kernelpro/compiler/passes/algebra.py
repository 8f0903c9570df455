"""Exact algebraic rewrites. A rule takes a tensor and gives it a cheaper definition, or declines with None."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from kernelpro.compiler.ir.expr import (
    Apply,
    Dot,
    Expr,
    Guards,
    Load,
    Reduce,
    Tensor,
    Within,
    cast,
    constant,
    in_range,
    open_guards,
    substitute,
)
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, Atom, Axis, Named, Poly, product
from kernelpro.compiler.ir.program import Program, live_tensors
from kernelpro.compiler.ir.traversal import element, find, guarded, rewrite, uncast, within

WORTH_IT = 4  # times less work in the matmul


@dataclass
class NewTensors:
    """Where a rule defines the tensors that its result needs."""

    program: Program
    label: str
    made: list[Tensor] = field(default_factory=list)
    stored: list[Tensor] = field(default_factory=list)

    def define(self, name: str, value: Expr, store: bool = False) -> Expr:
        """`value` as a tensor over just the axes that it depends on."""
        free = _in_reading_order(value)
        axes = tuple(Axis("i", axis.extent) for axis in free)
        body = substitute(value, {old: new.poly for old, new in zip(free, axes, strict=True)})
        shape = tuple(axis.extent for axis in axes)
        self.made.append(Tensor(name, shape, value.dtype, tuple(range(len(axes))), axes, body, label=self.label))
        self.stored += self.made[-1:] if store else []
        return self.made[-1][(axis.poly for axis in free)]

    def opened(self, value: Expr, through: Callable[[Tensor], bool]) -> Expr:
        """`value` with the definitions that pass `through` inlined."""

        def inline(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or expr.tensor.body is None or not through(expr.tensor):
                return expr
            body = expr.tensor.body
            return element(expr.tensor, body if body.has_loop else self.opened(body, through), expr)

        return rewrite(value, inline)

    def unpacked(self, operand: Expr) -> Expr:
        """A matmul's operand as it was before it was cast and laid out for that matmul."""
        opened = self.opened(operand, lambda tensor: tensor in self.program.packed)
        return rewrite(opened, _without_rounding) if opened is not operand else operand


def _in_reading_order(value: Expr) -> list[Axis]:
    """Its axes as they lie in the largest tensor that it reads, so that neighbouring threads read neighbours."""
    axes = sorted(value.axes, key=lambda axis: axis.age)
    if isinstance(value, Dot):
        return axes
    load = max(find(Load, value), key=lambda load: load.tensor.nbytes, default=None)
    return sorted(axes, key=lambda axis: -abs(load.tensor.offset(load.index).stride(axis)) if load else 0)


def _without_rounding(expr: Expr) -> Expr:
    is_rounded = isinstance(expr, Apply) and expr.name == "cast" and expr.type == torch.float32
    return uncast(expr) if is_rounded and uncast(expr).dtype == torch.float32 else expr


def count_of(axes: Iterable[Axis]) -> Poly:
    return product(axis.extent for axis in axes)


def summed_over(over: Iterable[Axis], body: Expr, guards: Guards = ()) -> Reduce:
    axes = tuple(over)
    free = body.axes.union(*(guard.axes for guard in guards)) - set(axes)
    is_short = count_of(axes).hint <= 16
    return Reduce(
        "sum", 0, axes, guarded(body, guards), guards, "window" if is_short else "across", count_of(free).hint
    )


@dataclass(frozen=True)
class Affine:
    """scale * matmul + rest, where the scale does not move along the sum."""

    dot: Dot
    scale: Number
    rest: Number | None


def _as_affine(value: Expr, summed: frozenset[Axis]) -> Affine | None:
    if isinstance(value, Dot):
        return Affine(value, Number(constant(1, torch.float32)), None)
    if not isinstance(value, Apply) or value.name not in ("add", "sub", "mul", "div"):
        return None
    first, second = value.arguments
    if first.has_loop == second.has_loop or (value.name == "div" and second.has_loop):
        return None
    inner, other = _as_affine(first if first.has_loop else second, summed), Number(second if first.has_loop else first)
    if inner is None:
        return None
    if value.name in ("mul", "div"):
        scaled = Affine(
            inner.dot, inner.scale.apply(value.name, other), inner.rest and inner.rest.apply(value.name, other)
        )
        return scaled if summed.isdisjoint(other.expr.axes) else None
    if value.name == "sub" and second.has_loop:
        return Affine(inner.dot, -inner.scale, other - inner.rest if inner.rest else other)
    other = -other if value.name == "sub" else other
    return Affine(inner.dot, inner.scale, inner.rest + other if inner.rest else other)


def sum_before_matmul(added: NewTensors, tensor: Tensor) -> Expr | None:
    """sum(a * (x @ w) + b) = a * (x @ sum(w)) + sum(b), and the same with x: for sums, means and average pools."""
    whole = tensor.body
    if not isinstance(whole, Reduce) or whole.kind != "sum" or whole.guards or count_of(whole.over).hint < WORTH_IT:
        return None
    summed = frozenset(whole.over)
    opened = added.opened(whole.body, lambda x: _leads_to_matmul(x, added.program))
    if not (affine := _as_affine(opened, summed)) or any(count.axes for count in affine.dot.counts):
        return None
    dot = affine.dot
    on_left, on_right = summed & dot.left.axes, summed & dot.right.axes
    if on_left & on_right or on_left | on_right != summed:
        return None
    left, right = (
        _summed_operand(added, x, [a for a in whole.over if a in own])
        for x, own in ((dot.left, on_left), (dot.right, on_right))
    )
    if left is None or right is None:
        return None
    value = Number(added.define("matmul", _matmul_like(dot, left, right))) * affine.scale
    if affine.rest is not None:
        moving = [axis for axis in whole.over if axis in affine.rest.expr.axes]
        rest = (
            Number(added.define("bias_total", summed_over(moving, affine.rest.expr), store=True))
            if moving
            else affine.rest
        )
        value += rest * count_of(axis for axis in whole.over if axis not in moving)
    return value.expr


def _leads_to_matmul(tensor: Tensor, program: Program, depth: int = 12) -> bool:
    """Through pointwise definitions only."""
    body = tensor.body
    if body is None or tensor in program.stored or not depth or body.has_loop:
        return isinstance(body, Dot) and tensor not in program.stored
    return any(_leads_to_matmul(load.tensor, program, depth - 1) for load in find(Load, body))


def _matmul_like(like: Dot, left: Expr, right: Expr) -> Expr:
    """Sums may pass fp16's range, so the new matmul has fp32 operands."""
    fresh = {axis: Axis(axis.name, axis.extent) for axis in like.bound()}
    left, right = (
        cast(substitute(x, {old: new.poly for old, new in fresh.items()}), torch.float32) for x in (left, right)
    )
    *taps, inner = fresh.values()
    rows, cols = (own.axes - other.axes - set(fresh.values()) for own, other in ((left, right), (right, left)))
    if not rows or not cols:
        return summed_over([axis for axis in fresh.values() if axis.extent is not ONE], (Number(left) * right).expr)
    size = count_of((left.axes | right.axes) - set(fresh.values())).hint
    return Dot(tuple(taps), like.counts, inner, left, right, torch.float32, like.precision, size)


def _summed_operand(added: NewTensors, operand: Expr, over: list[Axis]) -> Expr | None:
    """Dimensions that the sum does not touch stay those of the tensor read, so that taps do not multiply them."""
    operand = added.unpacked(operand)
    if not over:
        return operand
    guards = operand.guards if isinstance(operand, Within) else ()
    load = uncast(operand.inside if isinstance(operand, Within) else operand)
    if not isinstance(load, Load) or not set(load.guards) <= set(guards):
        return None
    touched = set(over).union(*(place.axes for place in load.index if not place.axes.isdisjoint(over)))
    kept = {
        dim: Axis("i", load.tensor.shape[dim])
        for dim, place in enumerate(load.index)
        if place.axes and not place.axes & touched
    }
    index = [kept[dim].poly if dim in kept else place for dim, place in enumerate(load.index)]
    inner = [guard for guard in guards if guard.axes & touched]
    if any(guard.axes - touched for guard in inner):
        return None
    over = list(over)
    for dim, place in enumerate(index):
        if (number := _covers(place, over, load.tensor.shape[dim], inner)) is not None:
            over[number] = Axis("r", load.tensor.shape[dim])
            inner = [guard for guard in inner if guard not in in_range(place, load.tensor.shape[dim])]
            index[dim] = over[number].poly
    total = added.define(
        f"{load.tensor.name}_total", summed_over(over, load.tensor[index], open_guards(inner)), store=True
    )
    read = substitute(total, {axis: load.index[dim] for dim, axis in kept.items()})
    return within([guard for guard in guards if not guard.axes & touched], read, constant(0, read.dtype))


def _covers(place: Poly, over: list[Axis], size: Poly, guards: list[Poly]) -> int | None:
    """Which axis of the sum, if any, takes `place` through all of [0, size) whatever the tap."""
    moving = [axis for axis in over if axis in place.axes]
    if (
        len(moving) != 1
        or moving[0] in (start := place - moving[0].poly).axes
        or not set(in_range(place, size)) <= set(guards)
    ):
        return None
    reach = _spelled_out(start + moving[0].extent - size)
    is_covered = (start * -1).never_negative() and reach.never_negative()
    others = [guard for guard in guards if guard not in in_range(place, size)]
    return over.index(moving[0]) if is_covered and not any(moving[0] in guard.axes for guard in others) else None


def _spelled_out(size: Poly) -> Poly:
    names: dict[Atom, Poly] = {atom: atom.definition for atom in size.atoms if isinstance(atom, Named)}
    return _spelled_out(size.substitute(names)) if names else size


def diagonal_matmul(added: NewTensors, tensor: Tensor) -> Expr | None:
    """diag(d) @ b = d[:, None] * b: where an operand is zero unless k has one value, the sum has one term."""
    dot = tensor.body
    if not isinstance(dot, Dot) or dot.taps:
        return None
    left, right = added.unpacked(dot.left), added.unpacked(dot.right)
    for operand in (left, right):
        opened = uncast(added.opened(operand, lambda x: x.is_view or isinstance(x.body, Within)))
        is_padded = isinstance(opened, Within) and opened.outside is constant(0, opened.dtype)
        for guard in opened.guards if is_padded and isinstance(opened, Within) else ():
            only = dot.inner.poly - guard
            if guard * -1 in opened.indices() and dot.inner not in only.axes and not in_range(only, dot.inner.extent):
                a, b = (Number(cast(opened if x is operand else x, torch.float32)) for x in (left, right))
                return substitute((a * b).expr, {dot.inner: only})
    return None


RULES = (diagonal_matmul, sum_before_matmul)


def simplify(program: Program) -> None:
    """Apply each rule wherever it removes a matmul. One whose old matmul is still needed elsewhere is undone."""
    if writes_midway(program):
        return
    for tensor in [x for x in program.tensors if isinstance(x.body, Dot | Reduce)]:
        for rule in RULES:
            added, before = NewTensors(program, tensor.label), tensor.body
            if (after := rule(added, tensor)) is None:
                continue
            matmuls = _matmuls(program)
            place = program.tensors.index(tensor)
            program.tensors[place:place], tensor.body = added.made, after
            if matmuls <= _matmuls(program):
                program.tensors[place : place + len(added.made)], tensor.body = [], before
            else:
                program.stored.update(added.stored)


def writes_midway(program: Program) -> bool:
    """Then a rule would move reads across a write in place."""
    return any(tensor.replaces and not _is_final(program, tensor) for tensor in program.tensors)


def _is_final(program: Program, write: Tensor) -> bool:
    return all(later.replaces for later in program.tensors[program.tensors.index(write) :])


def _matmuls(program: Program) -> set[Tensor]:
    return {tensor for tensor in live_tensors(program) if isinstance(tensor.body, Dot)}

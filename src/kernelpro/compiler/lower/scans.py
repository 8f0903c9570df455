"""A rolled loop as one kernel: its body is lowered once, with an axis for the step, and all of it is inlined."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kernelpro.compiler.ir.expr import (
    Expr,
    Index,
    Load,
    Reduce,
    Scalar,
    Tensor,
    cast,
    compute_type,
    position,
    substitute,
)
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Div, Mod, Poly, named, product, unflatten
from kernelpro.compiler.ir.kernel import Kernel, Store, TileAxis
from kernelpro.compiler.ir.program import CannotLower
from kernelpro.compiler.ir.recurrences import Recurrence, State
from kernelpro.compiler.ir.tiling import WIDEST_IN_WINDOW
from kernelpro.compiler.ir.traversal import aliased, element, find, rewrite, uncast, walk
from kernelpro.compiler.lower.context import Context, replaced
from kernelpro.problem.scalars import Term

MOST_STATES = 8


class RolledLoop:
    """Made at its `scan_begin`. The ops of the body are then lowered as any others are."""

    def __init__(self, c: Context, firsts: Sequence[Tensor], trips: Any, step: Term) -> None:
        self.c, self.step, self.first_tensor = c, Axis("step", named(c.size(trips))), len(c.program.tensors)
        c.sizes.counters[step] = self.step.poly
        self.firsts: dict[Tensor, Tensor] = {}  # by state
        for first, value in zip(firsts, c.op.results, strict=True):
            name, order = c.program.graph.names.get(value.id, "state"), tuple(range(len(first.shape)))
            self.firsts[Tensor(name, first.shape, first.dtype, order)] = first
        self.tensor_of: dict[State, Tensor] = {}

    def end(self, nexts: Sequence[Tensor], kept: Sequence[Tensor]) -> list[Tensor]:
        """Returns the states after the last step."""
        c, program = self.c, self.c.program
        body = set(program.tensors[self.first_tensor :])
        del program.tensors[self.first_tensor :]
        c.copies = {key: x for key, x in c.copies.items() if x not in body}
        self._require(c.fusions.scans and all(x.body is not None for x in body), "an op in it has no kernel")
        self._bound_conditions()
        done: dict[Expr, Expr] = {}

        def inlined(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or expr.tensor not in body or expr.tensor.body is None:
                return expr
            return aliased(expr.tensor, element(expr.tensor, rewrite(expr.tensor.body, inlined, done), expr))

        def opened(tensor: Tensor) -> tuple[Tensor, Expr]:
            own = replace(tensor, axes=tuple(Axis("i", size) for size in tensor.shape))
            return own, rewrite(tensor[own.index], inlined, done)

        self.nexts = dict(zip(self.firsts, map(opened, nexts), strict=True))
        self.kept = list(map(opened, kept))
        for state, (last, _) in self.nexts.items():
            for ours, theirs in zip(state.shape, last.shape, strict=True):
                c.sizes.equate(ours, theirs)
        self._place_tile([value for _, value in (*self.nexts.values(), *self.kept)])
        self.places = [self._place_of(*pair) for pair in self.kept]
        self._find_states(
            [self._settled(x, own, place) for (own, x), place in zip(self.kept, self.places, strict=True)]
        )
        finals = [self._result(f"last_{x.name}", x.shape, x.dtype) for x in self.firsts]
        for state, final in zip(self.firsts, finals, strict=True):
            held = [x for x in self.tensor_of if self.tensor_of[x] is state]
            self._require(held, "one of its states does not reach the others")
            self._add(Store(final, held[0].index[1:], held[0]))
        return finals

    def stack(self, number: int, dim: int, is_reversed: bool) -> Tensor:
        (own, value), place, step = self.kept[number], self.places[number], self.step
        result = self._result(own.name, (*own.shape[:dim], step.extent, *own.shape[dim:]), own.dtype)
        at = step.extent - 1 - step.poly if is_reversed else step.poly
        self._add(Store(result, (*place[:dim], at, *place[dim:]), self._settled(value, own, place)))
        return result

    def _require(self, condition: Any, reason: str) -> None:
        if not condition and not self.c.sizes.learnt:  # or the sizes will be others in the next lowering
            raise CannotLower(f"{self.c.op.line}: the loop cannot be one scan, since {reason}")

    def _bound_conditions(self) -> None:
        """What must hold in every step is checked at the first and at the last."""
        sizes, step = self.c.sizes, self.step
        for condition in list(sizes.conditions):
            left, op, right = condition
            if any(isinstance(x, Poly) and step in x.axes for x in (left, right)):
                gap = left - right
                self._require(
                    op != "!=" and not any(isinstance(x, Div | Mod) and x.axes for x in gap.atoms),
                    "an index in it wraps",
                )
                del sizes.conditions[condition]
                for place in (ZERO, step.extent - 1):
                    sizes.require(gap.substitute({step: place}), op, 0)

    def _state_loads(self, values: Iterable[Expr]) -> list[Load]:
        return [load for load in find(Load, *values) if load.tensor in self.firsts]

    def _place_tile(self, values: list[Expr]) -> None:
        """The largest state's summed dimension, or else its last, is the columns."""
        self.main = main = max(self.firsts, key=lambda x: x.numel.hint)
        summed = {axis for loop in walk(*values) for axis in loop.bound()}
        loads = [load for load in self._state_loads(values) if load.tensor.shape == main.shape]
        dims = {dim for load in loads for dim, place in enumerate(load.index) if place.axes & summed}
        self._require(len(dims) <= 1, "it sums a state along two dimensions")
        wide = [dim for dim, size in enumerate(main.shape) if size is not ONE]
        self.across = min(dims) if dims else wide[-1] if wide else 0
        shape = main.shape or (ONE,)
        others = replaced(shape, self.across)
        self.row, self.col = TileAxis("row", product(others)), TileAxis("col", shape[self.across])
        rows = unflatten(position(self.row), others)
        self.index = (*rows[: self.across], self.col.poly if wide else ZERO, *rows[self.across :])[: len(main.shape)]
        self._require(not summed or self.col.extent.hint <= WIDEST_IN_WINDOW, "it sums over too wide a state")

    def _place_of(self, own: Tensor, value: Expr) -> Index:
        """Where the tile's elements lie in a tensor of the body."""
        for load in (x for x in self._state_loads([value]) if x.tensor.shape == self.main.shape):
            places = {place.atom: ours for place, ours in zip(load.index, self.index, strict=True)}
            if all(axis in places or axis.extent is ONE for axis in own.axes):
                return tuple(places.get(axis, ZERO) for axis in own.axes)
        self._require(own.shape == self.main.shape, "what it collects is not made from its state")
        return self.index[: len(own.shape)] + (ZERO,) * (len(own.shape) - len(self.index))

    def _settled(self, value: Expr, own: Tensor, index: Index) -> Expr:
        """At the tile's rows and columns."""

        def settle(expr: Expr) -> Expr:
            if isinstance(expr, Scalar):
                self._require(not any(isinstance(x, Poly) and x.axes for x in expr.parts), "the host needs its counter")
            if not expr.bound():
                return expr
            is_across = isinstance(expr, Reduce) and len(expr.over) == 1 and self.col not in expr.axes
            self._require(is_across and expr.bound()[0].extent is self.col.extent, "it mixes the elements of its state")
            if not isinstance(expr, Reduce):
                return expr
            body = substitute(expr.body, {expr.over[0]: self.col.poly})
            return Reduce(expr.kind, expr.field, (self.col,), body, expr.guards, "across", expr.size)

        def as_state(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or expr.tensor not in self.firsts:
                return expr
            number, tensor = list(self.firsts).index(expr.tensor), expr.tensor
            state = State(tensor.name, number, compute_type(tensor.dtype), (self.step.poly, *expr.index))
            self.tensor_of[state] = tensor
            return cast(state, tensor.dtype)

        placed = rewrite(substitute(value, dict(zip(own.axes, index, strict=True))), settle)
        return rewrite(rewrite(placed, as_state), _unrounded)

    def _find_states(self, values: list[Expr]) -> None:
        """A smaller state, such as a normaliser, is kept by each of the rows that read it."""
        like_main = (
            self._settled(x[self.index], replace(x, axes=()), ()) for x in self.firsts if x.shape == self.main.shape
        )
        pending, nexts = find(State, *like_main, *values), dict[State, Expr]()
        while pending and len(nexts) <= MOST_STATES:
            if (state := pending.pop()) not in nexts:
                own, value = self.nexts[self.tensor_of[state]]
                nexts[state] = self._settled(value, own, state.index[1:])
                pending += find(State, nexts[state])
        self._require(not pending and len(nexts) == len({x.number for x in nexts}), "its state's elements move")
        firsts = tuple(self.firsts[self.tensor_of[x]][x.index[1:]] for x in nexts)
        width = next((x for x in reversed(replaced(self.main.shape, self.across)) if x is not ONE), ONE)
        recurrence = Recurrence(self.step, tuple(nexts), firsts, tuple(nexts.values()), self.main.dtype, width)
        self.kernel = Kernel(self.row, self.col, (), recurrence=recurrence)

    def _result(self, name: str, shape: Index, dtype: Any) -> Tensor:
        op = self.c.op
        return self.c.add(Tensor(name, shape, dtype, tuple(range(len(shape))), label="scan", layer=op.layer))

    def _add(self, store: Store) -> None:
        self.kernel = replace(self.kernel, stores=(*self.kernel.stores, store))
        for tensor in self.kernel.outputs:
            tensor.made_from = tuple(self.kernel.inputs)
            self.c.program.scans[tensor] = self.kernel


def _unrounded(expr: Expr) -> Expr:
    """A 16-bit state stays in float32 from step to step."""
    return uncast(expr) if isinstance(uncast(expr), State) and uncast(expr).dtype == expr.dtype else expr

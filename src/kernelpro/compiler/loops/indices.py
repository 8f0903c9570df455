"""Write masks, offsets and other index polynomials out as arithmetic. Passes that need the algebra come before."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import Any

import torch

from kernelpro.compiler.ir.expr import INDEX, Alias, Apply, Expr, Lookup, Position
from kernelpro.compiler.ir.index import Atom, Axis, Div, Mod, Monomial, Poly
from kernelpro.compiler.ir.kernel import TileAxis
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.loops.ir import (
    TRUE,
    Address,
    Binding,
    Block,
    Mask,
    TileExpr,
    TileLoad,
    TileStore,
    integer,
    named,
    op,
)

LONGEST_ADDRESS = 9  # factors; beyond them, its longest terms get names


@dataclass(frozen=True, eq=False)
class Sum(TileExpr):
    """Each term is a coefficient times the next `length` factors."""

    terms: tuple[tuple[int, int], ...]  # coefficient and length
    factors: tuple[Expr, ...]

    def _type(self) -> torch.dtype:
        return INDEX


def lower_indices(program: Block, name_of: Callable[[Any], str], is_narrow: Callable[[Atom], bool]) -> Block:
    """An atom that `is_narrow` is widened to 64 bits before an address multiplies it."""
    lowered = _IndexLowering(program, name_of, is_narrow).value(program)
    assert isinstance(lowered, Block)
    return lowered


class _IndexLowering:
    def __init__(self, program: Block, name_of: Callable[[Any], str], is_narrow: Callable[[Atom], bool]) -> None:
        self.name_of, self.is_narrow = name_of, is_narrow
        blocks = find(Block, program)[::-1]  # outer ones first
        self.masks = {x.axis: x.mask for block in blocks for x in block.bindings if x.mask}
        self.places = {axis: n for n, axis in enumerate(dict.fromkeys(x for block in blocks for x in block.bound()))}
        self.joined_masks: dict[Expr, Expr] = {}
        self.done: dict[Expr, Expr] = {}

    def value(self, expr: Expr) -> Expr:
        if expr in self.done:
            return self.done[expr]
        if isinstance(expr, Position):
            lowered = self._sum(expr.index)
        elif isinstance(expr, Mask):
            lowered = self._mask(expr)
        elif isinstance(expr, Address):
            lowered = self._address(expr)
        elif isinstance(expr, TileLoad | TileStore) and isinstance(expr.mask, Mask):
            self.done.setdefault(expr.mask, self._mask(expr.mask, expr.address))
            lowered = expr.rebuild(tuple(map(self.value, expr.operands())), ())
        elif isinstance(expr, Binding):
            lowered = expr.replace(value=self.value(expr.value), mask=None)
        else:
            lowered = expr.rebuild(tuple(map(self.value, expr.operands())), expr.indices())
        if isinstance(lowered, Apply) and lowered.name in ("where", "and") and lowered.arguments[0] is TRUE:
            lowered = lowered.arguments[1]
        self.done[expr] = lowered
        return lowered

    def _place(self, term: tuple[Monomial, int]) -> int:
        """Larger for a term that changes in a deeper block. Unlike an axis's age, it is the same in every lowering."""
        return max((self.places[axis] for atom in term[0] for axis in atom.axes), default=-1)

    def _sum(self, index: Poly, widens: bool = False) -> Expr:
        if index.is_constant:
            return integer(index.hint)
        if index.atom:
            return self._atom(index.atom)
        terms = sorted(index.terms, key=lambda term: (term[1] < 0, self._place(term) < 0, self._place(term)))
        atoms = [atom for monomial, _ in terms for atom in sorted(monomial, key=lambda atom: not atom.axes)]
        factors = (op("to_int64", self._atom(x)) if widens and self.is_narrow(x) else self._atom(x) for x in atoms)
        return Sum(tuple((coefficient, len(monomial)) for monomial, coefficient in terms), tuple(factors))

    def _atom(self, atom: Atom) -> Expr:
        if isinstance(atom, Lookup):
            return named("index", op("minimum", op("maximum", self.value(atom.value), 0), self._sum(atom.size - 1)))
        if not isinstance(atom, Div | Mod):
            return Position(atom.poly)
        digit = op("quot" if isinstance(atom, Div) else "rem", self._sum(atom.top), self._sum(atom.bottom))
        return named(self.name_of(atom), digit) if atom.axes else digit

    def _address(self, address: Address) -> Expr:
        """The terms that change least are added first, so that loops can leave them out."""
        offset, *others = address.terms
        if not isinstance(offset, Position):
            return address.replace(terms=tuple(map(self.value, address.terms)))
        by_place = groupby(sorted(offset.index.terms, key=self._place), key=self._place)
        groups = [Poly(tuple(group)) for _, group in by_place]
        terms = [self._sum(group, widens=True) for group in groups]
        while sum(len(term.operands()) or 1 for term in terms if not isinstance(term, Alias)) > LONGEST_ADDRESS:
            longest = max((term for term in terms if isinstance(term, Sum)), key=lambda x: len(x.factors), default=None)
            if longest is None:
                break
            terms[terms.index(longest)] = named(f"{self.name_of(address.tensor)}_offset", longest)
        return address.replace(terms=(*terms, *others))

    def _mask(self, mask: Mask, address: Expr | None = None) -> Expr:
        """But for that of the tile itself, it is named after the first tensor that it is used for."""
        axes: list[Axis] = [axis for index in mask.bounded for axis in index.axes if axis in self.masks]
        axes.sort(key=self.places.__getitem__)
        tests = [named(f"{self.name_of(axis)}_mask", self.value(self.masks[axis])) for axis in axes]
        tests += map(self._test, mask.guards)
        if len(tests) <= 1:
            return tests[0] if tests else TRUE
        is_tile = not mask.guards and all(isinstance(axis, TileAxis) for axis in axes)
        name = f"{self.name_of(address.tensor)}_mask" if isinstance(address, Address) and not is_tile else "mask"
        joined = reduce(lambda a, b: op("and", a, b), tests)
        return self.joined_masks.setdefault(joined, named(name, joined))

    def _test(self, guard: Poly) -> Expr:
        """As `axes >= size` or `axes < size`, the forms whose runs of equal outcomes Triton can see."""
        moving = Poly(tuple(term for term in guard.terms if any(atom.axes for atom in term[0])))
        is_upper = all(factor < 0 for _, factor in moving.terms) or any(m and f > 0 for m, f in (guard - moving).terms)
        if not (moving.terms and is_upper):
            return op("ge", self._sum(moving), self._sum(moving - guard))
        return op("lt", self._sum(moving * -1), self._sum(guard - moving + 1))

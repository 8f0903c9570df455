"""Sizes and indices as integer polynomials over symbols, loop axes, floor divisions and remainders.

Equal expressions are one object, so they compare and hash by identity. Each has a `hint`, its value at the problem's
own sizes. Hints steer choices; only the polynomial decides what is right.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

_ages = itertools.count()
Function = TypeVar("Function", bound=Callable[..., Any])


def _remembered(function: Function) -> Function:
    """A deep model asks for the same few sums, quotients and bounds all the time."""
    return cast(Function, lru_cache(maxsize=1 << 15)(function))


class Interned(type):
    """Calling such a class twice with the same arguments gives the same object."""

    _instances: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        if (found := cls._instances.get((cls, *fields))) is None:
            found = cls._instances[cls, *fields] = super().__call__(*fields)
        return found


@dataclass(frozen=True, eq=False)
class Atom:
    age: int = field(default_factory=_ages.__next__, init=False, repr=False)

    @cached_property
    def poly(self) -> Poly:
        return Poly((((self,), 1),))

    def parts(self) -> tuple[Poly, ...]:
        return ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(part.axes for part in self.parts()))

    def evaluate(self, values: Mapping[Atom, int]) -> int:
        raise NotImplementedError

    def substitute(self, values: Mapping[Atom, Poly]) -> Poly:
        return self.poly

    def largest(self) -> Poly | None:
        """An upper bound that has no axes in it, if one is known."""
        return self.poly


@dataclass(frozen=True, eq=False)
class Symbol(Atom):
    """A positive integer known when the forward is called. `text` reads it, with `operands` in its braces."""

    name: str
    hint: int
    text: str
    operands: tuple[Poly, ...] = ()
    origin: str = ""  # the library result whose shape it is part of, for which `text` has "{result}"
    dimension_of: str = ""  # the argument or weight whose shape it is part of
    is_positive: bool = False  # by its formula, so that no guard has to check it
    may_be_zero: bool = False  # for one that is no size, such as the start of a chunk

    def evaluate(self, values: Mapping[Atom, int]) -> int:
        return values.get(self, self.hint)


@dataclass(frozen=True, eq=False)
class Axis(Atom):
    """A loop variable in [0, extent)."""

    UNNAMED: ClassVar[str] = "i"

    name: str
    extent: Poly

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset([self])

    def evaluate(self, values: Mapping[Atom, int]) -> int:
        return values.get(self, 0)

    def largest(self) -> Poly | None:
        return (self.extent - 1).largest()


@dataclass(frozen=True, eq=False)
class Named(Atom, metaclass=Interned):
    """A positive size that the host works out, such as a convolution's output width, so kernels see one name."""

    definition: Poly

    def parts(self) -> tuple[Poly, ...]:
        return (self.definition,)

    def evaluate(self, values: Mapping[Atom, int]) -> int:
        return self.definition.evaluate(values)

    def substitute(self, values: Mapping[Atom, Poly]) -> Poly:
        return named(self.definition.substitute(values))


@dataclass(frozen=True, eq=False)
class Div(Atom, metaclass=Interned):
    top: Poly
    bottom: Poly

    def parts(self) -> tuple[Poly, ...]:
        return self.top, self.bottom

    def evaluate(self, values: Mapping[Atom, int]) -> int:
        return self.top.evaluate(values) // self.bottom.evaluate(values)

    def substitute(self, values: Mapping[Atom, Poly]) -> Poly:
        return self.top.substitute(values) // self.bottom.substitute(values)

    def largest(self) -> Poly | None:
        if (top := self.top.largest()) is None:
            return None
        whole = (top + 1).divided(self.bottom)
        return top // self.bottom if whole is None else whole - 1


@dataclass(frozen=True, eq=False)
class Mod(Atom, metaclass=Interned):
    top: Poly
    bottom: Poly

    def parts(self) -> tuple[Poly, ...]:
        return self.top, self.bottom

    def evaluate(self, values: Mapping[Atom, int]) -> int:
        return self.top.evaluate(values) % self.bottom.evaluate(values)

    def substitute(self, values: Mapping[Atom, Poly]) -> Poly:
        return self.top.substitute(values) % self.bottom.substitute(values)

    def largest(self) -> Poly | None:
        return self.bottom - 1


Monomial = tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Poly(metaclass=Interned):
    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        """All of them, those inside divisions and named sizes too."""
        direct = {atom for monomial, _ in self.terms for atom in monomial}
        return frozenset(direct).union(*(part.atoms for atom in direct for part in atom.parts()))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(atom.axes for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def hint(self) -> int:
        return self.evaluate({})

    @property
    def is_constant(self) -> bool:
        return not self.atoms

    @property
    def atom(self) -> Atom | None:
        """The one atom that this is, if it is no more than that."""
        return self.terms[0][0][0] if len(self.terms) == 1 and len(self.terms[0][0]) == self.terms[0][1] == 1 else None

    def evaluate(self, values: Mapping[Atom, int]) -> int:
        return sum(factor * prod(atom.evaluate(values) for atom in monomial) for monomial, factor in self.terms)

    def substitute(self, values: Mapping[Any, Poly]) -> Poly:
        if self.atoms.isdisjoint(values) and self.axes.isdisjoint(values):
            return self
        return total(
            product(values[atom] if atom in values else atom.substitute(values) for atom in monomial) * factor
            for monomial, factor in self.terms
        )

    def stride(self, axis: Axis) -> int:
        """How far one step along `axis` moves this index, at the start and at the problem's sizes."""
        return self.evaluate({axis: 1}) - self.hint

    @_remembered
    def __add__(self, other: Poly | int) -> Poly:
        return total([self, poly(other)])

    @_remembered
    def __sub__(self, other: Poly | int) -> Poly:
        return self + poly(other) * -1

    @_remembered
    def __mul__(self, other: Poly | int) -> Poly:
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms, poly(other).terms):
            monomial = _sorted(left + right)
            terms[monomial] = terms.get(monomial, 0) + a * b
        return _from_terms(terms)

    @_remembered
    def __floordiv__(self, other: Poly | int) -> Poly:
        bottom = poly(other)
        whole, rest = self._split(bottom)
        if _within(rest, bottom):
            return whole
        if narrower := _narrowed(rest, bottom):
            return whole + narrower[0] // narrower[1]
        if isinstance(inner := rest.atom, Div):
            return whole + inner.top // (inner.bottom * bottom)
        if isinstance(inner, Mod) and (times := inner.bottom.divided(bottom)):
            return whole + inner.top // bottom % times
        return whole + Div(rest, bottom).poly

    @_remembered
    def __mod__(self, other: Poly | int) -> Poly:
        bottom = poly(other)
        rest = self._split(bottom)[1]
        if _within(rest, bottom):
            return rest
        if isinstance(inner := rest.atom, Mod) and inner.bottom.divided(bottom):
            return inner.top % bottom
        if narrower := _narrowed(rest, bottom):
            high, times, unit, low = narrower
            return high % times * unit + low
        return Mod(rest, bottom).poly

    def ceil_div(self, other: Poly | int) -> Poly:
        return (self + other - 1) // other

    @_remembered
    def divided(self, bottom: Poly) -> Poly | None:
        """The quotient, if the division is exact whatever the symbols are."""
        if self is bottom:
            return ONE
        whole, rest = self._multiples(bottom)
        return whole if rest is ZERO else None

    def _multiples(self, bottom: Poly) -> tuple[Poly, Poly]:
        if len(bottom.terms) != 1:
            return ZERO, self
        ((unit, scale),) = bottom.terms
        whole, rest = {}, {}
        for monomial, factor in self.terms:
            if factor % scale == 0 and (left := _without(monomial, unit)) is not None:
                whole[left] = factor // scale
            else:
                rest[monomial] = factor
        return _from_terms(whole), _from_terms(rest)

    def _split(self, bottom: Poly) -> tuple[Poly, Poly]:
        """self = whole * bottom + rest, with a rest that cannot be negative where self is not: GPUs truncate."""
        whole, rest = self._multiples(bottom)
        if bottom.is_constant:
            carried = dict(rest.terms).get((), 0) // bottom.hint
            whole, rest = whole + carried, rest - bottom * carried
        return (whole, rest) if rest.never_negative() else (ZERO, self)

    @_remembered
    def largest(self) -> Poly | None:
        bounds = []
        for monomial, factor in self.terms:
            parts = [atom.largest() if atom.axes else atom.poly for atom in monomial]
            if factor < 0 and any(atom.axes for atom in monomial):
                continue
            if None in parts:
                return None
            bounds.append(product(filter(None, parts)) * factor)
        return total(bounds)

    @_remembered
    def never_negative(self) -> bool:
        """Provably, given that symbols are at least 1 and that other atoms are at least 0."""
        if (shortfall := (self * -1).largest()) is None:
            return False
        shifted = total(
            product(atom.poly + _least(atom) for atom in monomial) * factor for monomial, factor in shortfall.terms
        )
        return all(factor <= 0 for _, factor in shifted.terms)


def _least(atom: Atom) -> int:
    return int(isinstance(atom, Named) or (isinstance(atom, Symbol) and not atom.may_be_zero))


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.age))


def _without(monomial: Monomial, unit: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in unit:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _from_terms(terms: Mapping[Monomial, int]) -> Poly:
    kept = (term for term in terms.items() if term[1])
    return Poly(tuple(sorted(kept, key=lambda term: (not term[0], [atom.age for atom in term[0]]))))


def _within(index: Poly, bound: Poly) -> bool:
    return index.never_negative() and (bound - 1 - index).never_negative()


def _narrowed(top: Poly, bottom: Poly) -> tuple[Poly, Poly, Poly, Poly] | None:
    """Write top as high * unit + low and bottom as times * unit, with low below unit."""
    for monomial, factor in top.terms:
        unit = _from_terms({tuple(atom for atom in monomial if not atom.axes): factor})
        if factor > 0 and unit is not ONE and any(atom.axes for atom in monomial) and (times := bottom.divided(unit)):
            high, low = top._multiples(unit)
            if _within(low, unit):
                return high, times, unit, low
    return None


@_remembered
def poly(value: Poly | int) -> Poly:
    return value if isinstance(value, Poly) else _from_terms({(): int(value)})


ZERO, ONE = poly(0), poly(1)


def product(factors: Iterable[Poly]) -> Poly:
    result = ONE
    for factor in factors:
        result = factor if result is ONE else result * factor
    return result


def total(parts: Iterable[Poly]) -> Poly:
    """The sum, with `a // b * b + a % b` folded back to `a`: this is how a reshape of a dense tensor costs nothing."""
    terms: dict[Monomial, int] = {}
    for part in parts:
        for monomial, factor in part.terms:
            terms[monomial] = terms.get(monomial, 0) + factor
    for monomial, factor in terms.items():
        for low in (atom for atom in monomial if factor and isinstance(atom, Mod) and atom.axes):
            scale = _from_terms({_without(monomial, (low,)) or (): factor})
            for high, joined in _upper_digits(low, terms):
                wanted = (high * low.bottom * scale).terms
                if len(wanted) == 1 and terms.get(wanted[0][0]) == wanted[0][1]:
                    rest = {key: value for key, value in terms.items() if key not in (monomial, wanted[0][0])}
                    return total([_from_terms(rest), joined * scale])
    return _from_terms(terms)


def _upper_digits(low: Mod, terms: Mapping[Monomial, int]) -> Iterable[tuple[Poly, Poly]]:
    """The digits that may stand above `low` in a sum, each with what the two make together."""
    high = low.top // low.bottom
    yield high, low.top
    for atom in {atom for monomial in terms for atom in monomial if isinstance(atom, Mod) and atom.top is high}:
        yield atom.poly, low.top % (low.bottom * atom.bottom)


def named(size: Poly) -> Poly:
    is_simple = len(size.terms) <= 1 and all(isinstance(a, Symbol | Named) for m, _ in size.terms for a in m)
    return size if is_simple else Named(size).poly


def unnamed(size: Poly) -> Poly:
    """`size` with a name at its top written out, so that arithmetic on it can cancel."""
    return size.atom.definition if isinstance(size.atom, Named) else size


def flatten(index: Iterable[Poly], shape: Iterable[Poly]) -> Poly:
    flat = ZERO
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def unflatten(flat: Poly, shape: Iterable[Poly]) -> tuple[Poly, ...]:
    sizes = list(shape)
    outermost = next((dim for dim, size in enumerate(sizes) if size is not ONE), 0)
    digits = (flat // product(sizes[dim + 1 :]) for dim in range(len(sizes)))
    return tuple(
        ZERO if size is ONE else digit if dim == outermost else digit % size
        for dim, (digit, size) in enumerate(zip(digits, sizes, strict=True))
    )

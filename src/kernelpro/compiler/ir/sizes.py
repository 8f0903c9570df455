"""The symbols of one forward: where each is read from, how they relate, and what must hold of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import gcd
from operator import eq, ge, gt, le, lt, ne
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Scalar
from kernelpro.compiler.ir.index import ONE, Atom, Poly, Symbol, named, poly, unnamed
from kernelpro.problem.scalars import Term, value_of

Host = Poly | Scalar  # a number that the host knows before it launches
Condition = tuple[Any, str, Any]
COMPARISONS = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
SCALAR_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


class Sizes:
    """Lowering runs until it learns no more, so that sizes it finds to be equal are one symbol from the start."""

    def __init__(self) -> None:
        self.symbols: dict[Any, Symbol] = {}
        self.bindings: dict[Atom, Poly] = {}
        self.conditions: dict[Condition, None] = {}
        self.counters: dict[Term, Poly] = {}  # the axis of each rolled loop
        self.learnt = False

    def fork(self) -> Sizes:
        """The same symbols, for another lowering of the graph, which has conditions of its own."""
        other = Sizes()
        other.symbols, other.bindings = dict(self.symbols), dict(self.bindings)
        return other

    def restart(self) -> None:
        self.conditions, self.learnt = {}, False

    def symbol(self, symbol: Symbol) -> Poly:
        """The same size for all that are read in the same way."""
        return self.resolve(self.symbols.setdefault((symbol.text, symbol.operands, symbol.origin), symbol).poly)

    def resolve(self, size: Poly) -> Poly:
        while not size.atoms.isdisjoint(self.bindings):
            size = size.substitute(self.bindings)
        return size

    def require(self, left: Any, op: str, right: Any) -> None:
        if isinstance(left, Poly) and isinstance(right, Poly | int):
            right = poly(right)
            if not COMPARISONS[op](left.hint, right.hint):
                raise ValueError(f"{left.hint} {op} {right.hint} is required, so the guard would refuse the example")
            if op == "==":
                self.equate(left, right)
                return
            gap = {">=": left - right, ">": left - right - 1, "<=": right - left, "<": right - left - 1}
            if any(gap[side].never_negative() for side in ((">", "<") if op == "!=" else (op,))):
                return
        self.conditions[left, op, right] = None

    def equate(self, kept: Poly, other: Poly) -> Poly:
        """Note that two sizes are the same; the newer symbol is then written in terms of the older ones."""
        left, right = self.resolve(kept), self.resolve(other)
        if left is right:
            return kept
        sides = sorted([(left, right), (right, left)], key=lambda pair: -(pair[0].atom.age if pair[0].atom else 0))
        for side, value in sides:
            if isinstance(symbol := side.atom, Symbol) and self._may_bind(symbol, value):
                self.bindings[symbol], self.learnt = named(value), True
                return kept
        if pairs := _matched_parts(left, right):
            for pair in pairs:
                self.equate(*pair)
        else:
            self.conditions[left, "==", right] = None
        return kept

    def _may_bind(self, symbol: Symbol, value: Poly) -> bool:
        needed = self.needs(value)
        is_later = any(other.origin and (not symbol.origin or other.age > symbol.age) for other in needed)
        is_alike = isinstance(value.atom, Symbol) and value.atom.operands == symbol.operands
        is_product = len(value.terms) == 1 and not (value.atom or value.is_constant)  # such as kv_heads * repeats
        is_free = not symbol.operands or is_alike or is_product
        return symbol not in needed and not is_later and is_free and value.hint == symbol.hint

    def needs(self, number: Any) -> list[Symbol]:
        """The symbols that must be read before `number` can be worked out, oldest first."""
        if isinstance(number, Scalar):
            return list(dict.fromkeys(symbol for part in number.parts for symbol in self.needs(part)))
        atoms = self.resolve(number).atoms if isinstance(number, Poly) else ()
        direct = {atom for atom in atoms if isinstance(atom, Symbol)}
        found = direct.union(*(self.needs(operand) for symbol in direct for operand in symbol.operands))
        return sorted(found, key=lambda symbol: symbol.age)

    def origins(self, condition: Condition) -> set[str]:
        """The library results whose shapes it needs: with any, it cannot be checked before the forward runs."""
        return {symbol.origin for side in condition[::2] for symbol in self.needs(side) if symbol.origin}

    def quotient(self, size: Poly, divisor: Poly) -> Poly:
        """size / divisor, where that must leave no remainder. A symbol is split into factors, so indices simplify."""
        if (exact := size.divided(divisor)) is not None:
            return exact
        shared = poly(gcd(*(factor for _, factor in (*size.terms, *divisor.terms))))
        for factor in (shared, *(atom.poly for atom in sorted(divisor.atoms, key=lambda atom: atom.age))):
            if factor is not ONE and (top := size.divided(factor)) and (bottom := divisor.divided(factor)):
                return self.quotient(top, bottom)
        if size.hint == divisor.hint:
            self.equate(size, divisor)
            return ONE
        if isinstance(symbol := size.atom, Symbol) and self._may_factor(symbol, divisor):
            text, operands = f"{symbol.text} // {{}}", (*symbol.operands, divisor)
            part = self.symbol(
                replace(
                    symbol,
                    name="groups",
                    hint=symbol.hint // divisor.hint,
                    text=text,
                    operands=operands,
                    is_positive=False,
                )
            )
            self.bindings[symbol], self.learnt = part * divisor, True
            return part
        result = named(unnamed(size) // divisor)
        self.conditions[result * divisor, "==", size] = None
        return result

    def _may_factor(self, symbol: Symbol, divisor: Poly) -> bool:
        if symbol in self.bindings or symbol.hint % divisor.hint:
            return False
        return symbol.hint > divisor.hint and all(s is not symbol and not s.origin for s in self.needs(divisor))

    def number(self, term: Any, dimension: Callable[[int, int], Poly], as_size: bool) -> Any:
        """A captured formula as a `Poly` if it is integer arithmetic on sizes, else as a `Scalar`."""
        if not isinstance(term, Term):
            return poly(term) if type(term) is int else term
        if term.op == "counter":
            return self.counters[term]
        if term.op == "dim":
            return dimension(*term.operands)
        is_size = as_size and type(term.value) is int
        if term.op == "source":
            (text,) = term.operands
            name = text.replace("]", "").replace("[", "_").rpartition(".")[2]
            is_size = is_size and term.value > 0
            return self.symbol(Symbol(name, term.value, text)) if is_size else Scalar(name, text, (), _type_of(term))
        operands = [
            self.number(operand, dimension, as_size and type(term.value) is not float) for operand in term.operands
        ]
        if type(term.value) is int and all(isinstance(operand, Poly) for operand in operands):
            left, right = operands[0], operands[-1]
            if term.op in ("+", "-", "*"):
                return left + right if term.op == "+" else left - right if term.op == "-" else left * right
            if term.op == "exact" and term.value > 0 and right.hint > 0:
                return self.quotient(named(left), named(right))
            if term.op in ("//", "exact", "%") and right.hint > 0 and left.hint >= 0:
                return left % right if term.op == "%" else left // right
            if term.op == "**" and right is poly(2):
                return left * left
        scalar = host_formula(term.op.replace("exact", "//"), operands, _type_of(term))
        if not is_size or term.value <= 0:
            return scalar
        size = self.symbol(Symbol("size", term.value, *_flattened(scalar)))
        ratio = self._ratio(term.operands[0], dimension) if term.op == "int" else None
        if not ratio or not 0 < ratio[1].hint * term.value == ratio[0].hint:
            return size
        whole = self.quotient(*ratio)
        self.conditions[size, "==", whole] = None  # at another size, the op's floats may round below it
        return whole

    def _ratio(self, term: Any, dimension: Callable[[int, int], Poly]) -> tuple[Poly, Poly] | None:
        """The numerator and denominator of a float that was made of sizes by `*` and `/` alone."""
        if type(value_of(term)) is int:
            size = self.number(term, dimension, as_size=True)
            return (size, ONE) if isinstance(size, Poly) else None
        if not isinstance(term, Term) or term.op not in ("*", "/"):
            return None
        left, right = (self._ratio(operand, dimension) for operand in term.operands)
        if not left or not right:
            return None
        above, below = right if term.op == "*" else right[::-1]
        return left[0] * above, left[1] * below


def _matched_parts(left: Poly, right: Poly) -> list[tuple[Poly, Poly]] | None:
    """Two sizes built the same way from parts that have equal values are equal because those parts are."""
    if left.atom and right.atom:
        is_alike = type(left.atom) is type(right.atom) and left.atom.parts()
        pairs = list(zip(left.atom.parts(), right.atom.parts(), strict=True)) if is_alike else []
    elif [(len(m), factor) for m, factor in left.terms] == [(len(m), factor) for m, factor in right.terms]:
        ours, theirs = ([atom.poly for m, _ in side.terms for atom in sorted(m, key=_hint)] for side in (left, right))
        is_ambiguous = len({part.hint for part in ours}) < len(ours)
        pairs = [] if is_ambiguous else list(zip(ours, theirs, strict=True))
    else:
        return None
    return pairs if all(a.hint == b.hint for a, b in pairs) else None


def _hint(atom: Atom) -> int:
    return atom.poly.hint


def _type_of(term: Term) -> torch.dtype:
    return SCALAR_TYPES[type(term.value)]


def host_formula(op: str, operands: list[Any], dtype: torch.dtype) -> Scalar:
    holes = ["{}" if isinstance(x, Poly | Scalar) else f"({x!r})" if x < 0 else repr(x) for x in operands]
    template = f"{op}({', '.join(holes)})" if op[0].isalpha() else f"({holes[0]} {op} {holes[1]})"
    parts = tuple(operand for operand in operands if isinstance(operand, Poly | Scalar))
    name = next((part.name for part in parts if isinstance(part, Scalar)), "scale").removesuffix("_term")
    return Scalar(f"{name}_term" if name != "scale" else name, template, parts, dtype)


def _flattened(scalar: Scalar) -> tuple[str, tuple[Poly, ...]]:
    pieces = [("{}", (part,)) if isinstance(part, Poly) else _flattened(part) for part in scalar.parts]
    return scalar.template.format(*(text for text, _ in pieces)), tuple(p for _, parts in pieces for p in parts)

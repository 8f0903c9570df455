"""Names and Python text for the emitted file."""

from __future__ import annotations

import builtins
import keyword
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count

from kernelpro.compiler.ir.index import Atom, Div, Mod, Monomial, Poly

LINE = 120
_PYTHONS = {*keyword.kwlist, *dir(builtins)}

# Python's precedences, so that only the brackets that matter are written.
COMPARE, OR, XOR, AND, SHIFT, ADD, MUL, UNARY, ATOM = range(9)
OPERATORS = {
    **{"lt": ("<", COMPARE), "le": ("<=", COMPARE), "gt": (">", COMPARE), "ge": (">=", COMPARE)},
    **{"eq": ("==", COMPARE), "ne": ("!=", COMPARE), "or": ("|", OR), "xor": ("^", XOR), "and": ("&", AND)},
    **{"shl": ("<<", SHIFT), "shr": (">>", SHIFT), "add": ("+", ADD), "sub": ("-", ADD)},
    **{"mul": ("*", MUL), "div": ("/", MUL), "quot": ("//", MUL), "rem": ("%", MUL)},
}
PREFIXES = {"neg": "-", "not": "~"}


class Names:
    """One name for each thing, and no name twice."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*taken, *_PYTHONS, "torch", "triton", "tl", "libdevice", "math", "self"}
        self.given: dict[Hashable, str] = {}
        self._locals: list[tuple[str, str]] = []  # those in scope: the wish for each, and its name
        self._out_of_scope: list[tuple[str, str]] = []

    def fresh(self, *wishes: str) -> str:
        """The first that is free, or else the first with a number."""
        names = [f"{wish}_value" if wish in _PYTHONS else wish for wish in wishes]
        numbered = (f"{names[0]}_{number}" for number in count(2))
        name = next(name for name in chain(names, numbered) if name not in self.taken)
        self.taken.add(name)
        return name

    def of(self, thing: Hashable, *wishes: str) -> str:
        if thing not in self.given:
            self.given[thing] = self.fresh(*wishes)
        return self.given[thing]

    def of_local(self, thing: Hashable, wish: str) -> str:
        """It may take the name of one from an earlier `scope` that had the same wish."""
        if thing not in self.given:
            free = [pair for pair in self._out_of_scope if pair[0] == wish]
            self._out_of_scope = [pair for pair in self._out_of_scope if pair not in free[:1]]
            self.given[thing] = free[0][1] if free else self.fresh(wish)
            self._locals.append((wish, self.given[thing]))
        return self.given[thing]

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = len(self._locals)
        yield
        self._locals, self._out_of_scope = self._locals[:outer], self._locals[outer:] + self._out_of_scope


class Numbered(Names):
    """Names that tell nothing, so that code which differs only in its names is the same text."""

    def fresh(self, *wishes: str) -> str:
        return super().fresh(f"v{len(self.taken)}")

    def of_local(self, thing: Hashable, wish: str) -> str:
        return self.of(thing)


def sum_text(terms: Iterable[tuple[Monomial, int]], show: Callable[[Atom], str]) -> str:
    text = ""
    for monomial, factor in sorted(terms, key=lambda term: term[1] < 0):
        factors = [show(atom) for atom in sorted(monomial, key=lambda atom: not atom.axes)]
        factors += [str(abs(factor))] if abs(factor) != 1 or not factors else []
        text += (" - " if factor < 0 else " + ") + " * ".join(factors)
    return "-" + text[3:] if text.startswith(" -") else text[3:] or "0"


def division_text(atom: Div | Mod, show: Callable[[Poly], str]) -> str:
    return f"{bracketed(show(atom.top))} {'//' if isinstance(atom, Div) else '%'} {bracketed(show(atom.bottom))}"


def bracketed(text: str) -> str:
    """`text` as one operand."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if depth == 0 and character in " -":
            return f"({text})"
    return text


def unbracketed(text: str) -> str:
    return text[1:-1] if text[:1] == "(" and bracketed(text[1:-1]) == text and _is_balanced(text[1:-1]) else text


def _is_balanced(text: str) -> bool:
    depth = 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if depth < 0:
            return False
    return True


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line if line else "" for line in lines]


def call_lines(opening: str, arguments: list[str], closing: str = ")", indent: int = 4) -> list[str]:
    """One line if it fits, else the arguments filled into lines of their own."""
    if len(line := f"{opening}{', '.join(arguments)}{closing}") + indent <= LINE:
        return [line]
    return [opening, *indented(f"{row}," for row in filled_lines(arguments, LINE - indent - 5)), closing]


def filled_lines(items: list[str], width: int) -> list[str]:
    """As many of them on each line as fit, with commas between."""
    rows: list[list[str]] = []
    for item in items:
        if not rows or len(", ".join([*rows[-1], item])) > width:
            rows.append([])
        rows[-1].append(item)
    return list(map(", ".join, rows))

"""Names and Python text for the emitted file."""

from __future__ import annotations

import builtins
import keyword
from collections.abc import Callable, Hashable, Iterable

from kernelpro.compiler.ir.index import Atom, Div, Mod, Monomial, Poly

LINE = 120


class Names:
    """One name for each thing, and no name twice."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*taken, *keyword.kwlist, *dir(builtins), "torch", "triton", "tl", "libdevice", "math", "self"}
        self.given: dict[Hashable, str] = {}

    def fresh(self, wish: str) -> str:
        name = wish if wish not in dir(builtins) and not keyword.iskeyword(wish) else f"{wish}_value"
        stem, number = name, 1
        while name in self.taken:
            number += 1
            name = f"{stem}_{number}"
        self.taken.add(name)
        return name

    def of(self, thing: Hashable, wish: str) -> str:
        if thing not in self.given:
            self.given[thing] = self.fresh(wish)
        return self.given[thing]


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
    rows = [""]
    for argument in arguments:
        if rows[-1] and len(rows[-1]) + len(argument) + indent + 6 > LINE:
            rows.append("")
        rows[-1] += f"{argument}, "
    return [opening, *indented(row.rstrip() for row in rows), closing]

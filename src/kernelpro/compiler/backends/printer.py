"""What the printers of all backends share: names for a kernel's values and parameters, and infix expressions."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import ClassVar

from kernelpro.compiler.ir.expr import Expr, Position, Scalar, Tensor
from kernelpro.compiler.ir.index import Atom
from kernelpro.compiler.loops.indices import Sum
from kernelpro.compiler.loops.ir import Address
from kernelpro.compiler.loops.statements import Local
from kernelpro.compiler.wrapper.text import Names

Term = tuple[str, int]  # text, and how tightly it binds


class Printer:
    """Prints one kernel, and notes the parameters and the functions that it uses."""

    ADD: ClassVar[int]
    MUL: ClassVar[int]
    ATOM: ClassVar[int]

    def __init__(self, names: Names, name_of: Callable[[Tensor | Atom | Scalar], str]) -> None:
        self.names, self.name_of = names, name_of
        self.numbers: dict[Atom | Scalar, str] = {}
        self.called: set[str] = set()

    def spelled(self, expr: Expr) -> Term:
        raise NotImplementedError

    def term(self, expr: Expr) -> Term:
        if isinstance(expr, Local):
            return self.names.of_local(expr, expr.variable.name), self.ATOM
        if isinstance(expr, Scalar | Position):
            number = expr if isinstance(expr, Scalar) else expr.index.atom
            assert number
            return self.numbers.setdefault(number, self.names.of(number, self.name_of(number))), self.ATOM
        return self._sum(expr) if isinstance(expr, Sum) else self.spelled(expr)

    def text(self, expr: Expr) -> str:
        return self.term(expr)[0]

    def operand(self, expr: Expr, strength: int) -> str:
        text, own = self.term(expr)
        return text if own >= strength else f"({text})"

    def pointer(self, tensor: Tensor) -> str:
        return self.names.of(tensor, f"{self.name_of(tensor)}_ptr")

    def offsets(self, address: Address) -> str:
        """Its terms, each after its sign."""
        signed = []
        for term in address.terms:
            if isinstance(term, Sum) and len(term.terms) == 1 and term.terms[0][0] < 0:
                ((coefficient, length),) = term.terms
                signed.append(f" - {self.text(term.replace(terms=((-coefficient, length),)))}")
            else:
                signed.append(f" + {self.operand(term, self.MUL)}")
        return "".join(signed)

    def _sum(self, total: Sum) -> Term:
        factors, text = iter(total.factors), ""
        for coefficient, length in total.terms:
            parts = [self.operand(factor, self.ATOM) for factor in islice(factors, length)]
            parts += [str(abs(coefficient))] if abs(coefficient) != 1 or not parts else []
            sign = "-" if coefficient < 0 else "+"
            text += (f" {sign} " if text else sign.strip("+")) + " * ".join(parts)
        return text, self.MUL if len(total.terms) == 1 and total.terms[0][0] > 0 else self.ADD

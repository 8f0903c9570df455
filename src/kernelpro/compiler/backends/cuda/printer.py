"""Print the loop IR's statements as the body of a CUDA kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from kernelpro.compiler.backends.cuda import ops
from kernelpro.compiler.backends.cuda.ops import OTHER, TYPES, converted, held_as
from kernelpro.compiler.backends.cuda.threads import Element, PackLoad, Packs, PackStore, Updated
from kernelpro.compiler.backends.printer import Printer, Term
from kernelpro.compiler.ir.expr import INDEX, Apply, Constant, Expr, Scalar, Tensor, compute_type
from kernelpro.compiler.ir.index import Atom
from kernelpro.compiler.loops.ir import (
    PROGRAM_ID,
    TRUE,
    Address,
    Assert,
    Builtin,
    Full,
    TileLoad,
    TileReduce,
    TileScan,
    TileStore,
    integer,
)
from kernelpro.compiler.loops.statements import Assign, For, If, Let, Statement
from kernelpro.compiler.wrapper.text import Names


class CudaPrinter(Printer):
    ADD, MUL, ATOM = ops.ADD, ops.MUL, ops.ATOM

    def __init__(
        self, names: Names, name_of: Callable[[Tensor | Atom | Scalar], str], index_type: str, is_strided: bool
    ) -> None:
        """`is_strided` if the threads of a row are neighbours along y."""
        super().__init__(names, name_of)
        self.index_type, self.is_strided = index_type, is_strided

    def lines(self, statements: Sequence[Statement]) -> list[str]:
        lines = []
        for statement in statements:
            with self.names.scope() if isinstance(statement, For | If) else nullcontext():
                lines += self._statement(statement)
        return lines

    def _block(self, header: str, body: Sequence[Statement]) -> list[str]:
        return [f"{header} {{", *(f"  {line}" for line in self.lines(body)), "}"]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Let(local, Packs(element=element, count=count)):
                return [f"{self._pack_type(element)} {self.text(local)}{f'[{self.text(count)}]' if count else ''};"]
            case Let(local, value, "carried"):
                return [f"{held_as(local.dtype)} {self.text(local)} = {self.text(value)};"]
            case Let(local, value, kind):
                is_deduced = isinstance(value, PackLoad) or local.dtype == INDEX  # an index may have 64 bits
                declared = self.index_type if kind == "index" else "auto" if is_deduced else held_as(local.dtype)
                text = self.text(value)
                return [f"const {declared} {self.text(local)} = {text};"]
            case Assign(local, Updated(place=place, value=value, holds_packs=holds_packs)):
                text = self.text(value) if holds_packs else self._stored(value, local.dtype)
                return [f"{self.text(local)}[{self.text(place)}] = {text};"]
            case Assign(local, Apply(name="add", arguments=(first, second))) if first is local:
                return [f"{self.text(local)} += {self.text(second)};"]
            case Assign(local, value):
                return [f"{self.text(local)} = {self.text(value)};"]
            case For(counter, start, stop, step, unroll, _, body):
                name, times = self.text(counter), f" ({self.text(unroll)})" if isinstance(unroll, Expr) else ""
                onward = f"++{name}" if step is integer(1) else f"{name} += {self.text(step)}"
                declared = "int" if unroll is True else self.index_type
                header = (
                    f"for ({declared} {name} = {self.text(start)}; {name} < {self.operand(stop, self.ADD)}; {onward})"
                )
                return [f"#pragma unroll{times}"] * bool(unroll) + self._block(header, body)
            case If(condition, body):
                return self._block(f"if ({self.text(condition)})", body)
            case Assert(condition=condition, mask=mask, message=message):
                return [self._when(mask, f'assert({self.text(condition)} && "{message}");')]
        assert isinstance(statement, TileStore) and isinstance(statement.address, Address)
        address = statement.address
        if isinstance(statement, PackStore):
            text = f"{self._call('store', self._address(address), self.text(statement.value))};"
        else:
            target, stored = self._place(address), self._stored(statement.value, address.element)
            text = f"{self._call('accumulate', f'&{target}', stored)};" if statement.adds else f"{target} = {stored};"
        return [self._when(statement.mask, text)]

    def _when(self, mask: Expr, statement: str) -> str:
        return statement if mask is TRUE else f"if ({self.text(mask)}) {statement}"

    def _call(self, function: str, *arguments: str, template: str = "") -> str:
        return f"{self._used(function)}{f'<{template}>' if template else ''}({', '.join(arguments)})"

    def _used(self, name: str) -> str:
        self.called.add(name)
        return name

    def _converted(self, text: str, dtype: torch.dtype) -> str:
        return converted(text, self._used(TYPES[dtype]))

    def _pack_type(self, element: torch.dtype) -> str:
        return f"{self._used('Pack')}<{self._used(TYPES[element])}, VEC>"

    def _offset(self, address: Address) -> str:
        self._used(TYPES[address.element])
        return " + ".join(self.operand(term, self.ADD) for term in address.terms) or "0"

    def _address(self, address: Address) -> str:
        self._used(TYPES[address.element])
        return self.pointer(address.tensor) + self.offsets(address)

    def _place(self, address: Address) -> str:
        return f"{self.pointer(address.tensor)}[{self._offset(address)}]"

    def _stored(self, value: Expr, element: torch.dtype) -> str:
        return self.text(value) if compute_type(element) == element else self._converted(self.text(value), element)

    def spelled(self, expr: Expr) -> Term:
        match expr:
            case Constant():
                text = ops.literal(expr.text, expr.dtype, self._used)
                return text, self.ADD if text.startswith("-") else self.ATOM
            case Builtin(name=name):
                return converted("blockIdx.x", self.index_type) if expr is PROGRAM_ID else name, self.ATOM
            case Full(value=value):  # a thread has one element of a tile
                return self.term(value)
            case Element(array=array, places=places):
                return _widened(self.text(array) + "".join(f"[{self.text(x)}]" for x in places), expr.dtype), self.ATOM
            case PackLoad(address=address, mask=mask):
                text = self._call("load", self._address(address), template="VEC")
                return self._unless(mask, text, lambda: f"{self._pack_type(expr.dtype)}{{}}")
            case TileLoad(address=address, mask=mask, other=other):
                text = _widened(self._place(address), expr.dtype)
                return self._unless(mask, text, lambda: self.operand(other, self.ADD) if other else "0")
            case TileReduce(kind=kind, value=value) | TileScan(kind=kind, value=value):
                combine = self._used(ops.COMBINERS[kind])
                across = "across_strided_row" if self.is_strided else "across_row"
                function, template = ("running", "THREADS") if isinstance(expr, TileScan) else (across, "THREADS, ROWS")
                return self._call(
                    function, self.text(value), f"{combine}{{}}", template=f"{template}, {held_as(expr.dtype)}"
                ), self.ATOM
        assert isinstance(expr, Apply)
        if expr.name in ("cast", "to_int32"):
            return self._cast(expr.arguments[0], expr.dtype)
        text, strength = self._applied(expr)
        is_promoted = not expr.dtype.is_floating_point and expr.dtype.itemsize < 4 and expr.dtype != torch.bool
        return (self._converted(text, expr.dtype), self.ATOM) if is_promoted else (text, strength)

    def _unless(self, mask: Expr, text: str, other: Callable[[], str]) -> Term:
        return (text, self.ATOM) if mask is TRUE else (f"{self.operand(mask, self.ADD)} ? {text} : {other()}", OTHER)

    def _cast(self, source: Expr, dtype: torch.dtype) -> Term:
        if compute_type(source.dtype) == dtype != INDEX:
            return self.term(source)
        if compute_type(dtype) == dtype:
            return self._converted(self.text(source), dtype), self.ATOM
        return f"float({self._converted(self._cast(source, torch.float32)[0], dtype)})", self.ATOM

    def _applied(self, expr: Apply) -> Term:
        name, first = ops.SAME_AS.get(expr.name, expr.name), expr.arguments[0]
        if first.dtype.is_floating_point:
            name = {"rem": "fmod", "abs": "fabs"}.get(name, name)
        if name == "where":
            test, yes, no = (self.operand(x, self.ADD) for x in expr.arguments)
            return f"{test} ? {yes} : {no}", OTHER
        if name in ("neg", "not"):
            sign = "-" if name == "neg" else "!" if first.dtype == torch.bool else "~"
            return sign + self.operand(first, self.ATOM), self.ADD
        if name in ops.OPERATORS:
            symbol, strength = ops.OPERATORS[name]
            left, right = self.operand(first, max(self.ADD, strength)), self.operand(expr.arguments[1], strength + 1)
            return f"{left} {symbol} {right}", strength
        arguments, is_integer = list(map(self.text, expr.arguments)), not first.dtype.is_floating_point
        if name in ops.MATH:
            name += "f" * (first.dtype != torch.float64)
        template = ""
        if name in ("maximum", "minimum") and is_integer:  # an index may have 64 bits, and so may what it is made from
            is_index = expr.dtype == INDEX and all(x.dtype.itemsize < 8 for x in expr.arguments)
            template = self.index_type if is_index else "long long" if expr.dtype == INDEX else TYPES[expr.dtype]
        return self._call(name, *arguments, template=template), self.ATOM


def _widened(text: str, element: torch.dtype) -> str:
    return text if compute_type(element) == element else f"float({text})"

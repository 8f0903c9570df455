"""The body of a CUDA kernel as it is being written: scopes, indices, loads and pointwise arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch

from kernelpro.compiler.backends.cuda import ops
from kernelpro.compiler.backends.cuda.ops import ADD, ATOM, OTHER, TYPES, converted, held_as
from kernelpro.compiler.backends.triton.kernel_text import LONGEST_INLINE, Scope
from kernelpro.compiler.ir.expr import (
    Alias,
    Apply,
    Checked,
    Constant,
    Expr,
    Guards,
    Load,
    Lookup,
    Position,
    Put,
    Scalar,
    Tensor,
    Within,
    compute_type,
)
from kernelpro.compiler.ir.index import Atom, Axis, Div, Mod, Named, Poly, Symbol
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper.text import Names, bracketed, sum_text, unbracketed

Term = tuple[str, int]  # text, and how tightly it binds


class CudaText:
    """Each value is defined once, in the outermost scope that has all of its axes."""

    def __init__(self, kernel: Kernel, steps: Steps, size_name: Callable[[Atom], str], is_wide: bool) -> None:
        self.kernel, self.steps, self.size_name = kernel, steps, size_name
        self.index_type = "long long" if is_wide else "int"
        self.names, self.scopes = Names(ops.RESERVED), [Scope()]
        self.pointers: dict[Tensor, str] = {}
        self.numbers: dict[Atom | Scalar, str] = {}
        self.uses = Counter([child for x in kernel.exprs for child in x.children] + [s.value for s in kernel.stores])

    def loop_value(self, expr: Expr) -> str:
        raise NotImplementedError

    def fetched(self, load: Load) -> str:
        raise NotImplementedError

    def write(self, *lines: str) -> None:
        self.scopes[-1].lines.extend(lines)

    @contextmanager
    def block(self, header: str, unrolled: bool = False) -> Iterator[Scope]:
        self.scopes.append(Scope())
        yield self.scopes[-1]
        body = [f"  {line}" for line in self.scopes.pop().lines]
        self.write(*["#pragma unroll"] * unrolled, f"{header} {{", *body, "}")

    @contextmanager
    def hoisted(self, axes: Iterable[Axis]) -> Iterator[Scope]:
        """Leave, for a while, the scopes that bind none of `axes`."""
        wanted, left = set(axes), []
        while len(self.scopes) > 1 and wanted.isdisjoint(self.scopes[-1].axes):
            left.append(self.scopes.pop())
        yield self.scopes[-1]
        self.scopes.extend(reversed(left))

    def known(self, thing: Hashable) -> str:
        return next(filter(None, (scope.known.get(thing) for scope in self.scopes)), "")

    def define(self, thing: Hashable, axes: Iterable[Axis], kind: str, wish: str, spell: Callable[[], str]) -> str:
        if not self.known(thing):
            with self.hoisted(axes) as scope:
                name = text = unbracketed(spell())
                if not text.isidentifier():
                    self.write(f"const {kind} {(name := self.names.fresh(wish))} = {text};")
                scope.known[thing] = name
        return self.known(thing)

    def bind(self, axis: Axis, wish: str, text: str) -> str:
        name = self.scopes[-1].axes[axis] = self.names.of(axis, wish)
        self.write(f"const {self.index_type} {name} = {text};")
        return name

    def index(self, index: Poly) -> str:
        return unbracketed(sum_text(index.terms, self._atom))

    def _atom(self, atom: Atom) -> str:
        match atom:
            case Axis():
                return next(scope.axes[atom] for scope in self.scopes[::-1] if atom in scope.axes)
            case Symbol() | Named():
                return self.numbers.setdefault(atom, self.names.of(atom, self.size_name(atom)))
            case Lookup(value=value, size=size):
                text = f"clamped<{self.index_type}>({self.value(value)}, {self.index(size - 1)})"
                return self.define(atom, atom.axes, self.index_type, "index", lambda: text)
        assert isinstance(atom, Div | Mod)
        sign = " / " if isinstance(atom, Div) else " % "
        text = sign.join(bracketed(self.index(part)) for part in atom.parts())
        return self.define(atom, atom.axes, self.index_type, "i", lambda: text) if atom.axes else f"({text})"

    def condition(self, guards: Guards) -> str:
        tests = []
        for guard in guards:
            above = Poly(tuple(term for term in guard.terms if term[1] > 0))
            below = above - guard
            if not above.axes and (below - 1).never_negative():
                tests.append(f"{self.index(below - 1)} < {self.index(above)}")
            else:
                tests.append(f"{self.index(above)} >= {self.index(below)}")
        return " && ".join(tests)

    def stored_type(self, tensor: Tensor) -> torch.dtype:
        return torch.float16 if tensor in self.steps.stored_as_fp16 else tensor.dtype

    def memory_of(self, tensor: Tensor) -> Tensor:
        """The one tensor by which this kernel knows a piece of memory."""
        tensor = self.steps.in_place.get(tensor, tensor)
        return next((other for other in self.pointers if tensor.text and other.text == tensor.text), tensor)

    def pointer(self, tensor: Tensor) -> str:
        tensor = self.memory_of(tensor)
        return self.pointers.setdefault(tensor, self.names.of(tensor, f"{tensor.name}_ptr"))

    def value(self, expr: Expr) -> str:
        return self._term(expr)[0]

    def _operand(self, expr: Expr, strength: int) -> str:
        text, own = self._term(expr)
        return text if own >= strength else f"({text})"

    def _term(self, expr: Expr) -> Term:
        if name := self.known(expr):
            return name, ATOM
        if expr.bound():
            with self.hoisted(expr.axes):
                return self.loop_value(expr), ATOM
        kind = held_as(expr.dtype)
        if isinstance(expr, Load):
            return self.define(expr, expr.axes, kind, expr.tensor.name, lambda: self.fetched(expr)), ATOM
        if isinstance(expr, Checked):
            return self.define(expr, expr.axes, kind, "given", lambda: self._asserted(expr)), ATOM
        if isinstance(expr, Alias):
            return self.define(expr, expr.axes, kind, expr.name, lambda: self._spelled(expr)[0]), ATOM
        text, strength = self._spelled(expr)
        if isinstance(expr, Apply | Within) and (self.uses[expr] > 1 or len(text) > LONGEST_INLINE):
            return self.define(expr, expr.axes, kind, "value", lambda: text), ATOM
        return text, strength

    def _asserted(self, check: Checked) -> str:
        given = self.define(
            check.value, check.value.axes, held_as(check.dtype), "given", lambda: self.value(check.value)
        )
        when = f"if ({self.condition(check.guards)}) " if check.guards else ""
        self.write(f'{when}assert({given} >= 0 && {given} < {self.index(check.size)} && "{check.message}");')
        return given

    def _spelled(self, expr: Expr) -> Term:
        match expr:
            case Constant():
                text = ops.literal(expr.text, expr.dtype)
                return text, ADD if text.startswith("-") else ATOM
            case Scalar():
                return self.numbers.setdefault(expr, self.names.of(expr, expr.name)), ATOM
            case Position():
                return bracketed(self.index(expr.index)), ATOM
            case Within():
                inside, outside = (self._operand(x, ADD) for x in expr.operands())
                return f"{self.condition(expr.guards)} ? {inside} : {outside}", OTHER
            case Alias(value=Apply() as value) if self.uses[value] <= 1:
                return self._spelled(value)
            case Alias() | Put():
                return self._term(expr.value)
        assert isinstance(expr, Apply)
        if expr.name == "cast":
            return self._cast(expr.arguments[0], expr.dtype)
        text, strength = self._applied(expr)
        is_promoted = not expr.dtype.is_floating_point and expr.dtype.itemsize < 4 and expr.dtype != torch.bool
        return (converted(text, expr.dtype), ATOM) if is_promoted else (text, strength)

    def _cast(self, source: Expr, dtype: torch.dtype) -> Term:
        if compute_type(source.dtype) == dtype:
            return self._term(source)
        if compute_type(dtype) == dtype:
            return converted(self.value(source), dtype), ATOM
        return f"float({converted(self._cast(source, torch.float32)[0], dtype)})", ATOM

    def _applied(self, expr: Apply) -> Term:
        name, first = expr.name, expr.arguments[0]
        if first.dtype.is_floating_point:
            name = {"rem": "fmod", "abs": "fabs", "exact_sqrt": "sqrt"}.get(name, name)
        if name == "where":
            test, yes, no = (self._operand(x, ADD) for x in expr.arguments)
            return f"{test} ? {yes} : {no}", OTHER
        if name in ("neg", "not"):
            sign = "-" if name == "neg" else "!" if first.dtype == torch.bool else "~"
            return sign + self._operand(first, ATOM), ADD
        if name in ops.OPERATORS:
            symbol, strength = ops.OPERATORS[name]
            left, right = self._operand(first, max(ADD, strength)), self._operand(expr.arguments[1], strength + 1)
            return f"{left} {symbol} {right}", strength
        if name in ops.MATH:
            name += "f" * (first.dtype != torch.float64)
        elif name in ("maximum", "minimum") and not first.dtype.is_floating_point:
            name += f"<{TYPES[first.dtype]}>"
        return f"{'uniform' if name == 'rand' else name}({', '.join(map(self.value, expr.arguments))})", ATOM

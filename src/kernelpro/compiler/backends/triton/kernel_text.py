"""The body of a Triton kernel as it is being written: scopes, indices, masks, loads and pointwise arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

import torch

from kernelpro.compiler.backends.triton.ops import (
    ATOM,
    COMPARE,
    FUNCTIONS,
    HELPERS,
    MUL,
    OPERATORS,
    PREFIXES,
    TYPES,
    UNARY,
)
from kernelpro.compiler.ir.expr import (
    Alias,
    Apply,
    Checked,
    Constant,
    Expr,
    Guards,
    Index,
    Load,
    Lookup,
    Position,
    Put,
    Scalar,
    Tensor,
    Within,
)
from kernelpro.compiler.ir.index import Atom, Axis, Div, Mod, Named, Poly, Symbol
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.traversal import uncast
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper.text import Names, bracketed, call_lines, division_text, indented, sum_text

LONGEST_INLINE = 60  # characters


@dataclass
class Scope:
    axes: dict[Axis, str] = field(default_factory=dict)
    masks: dict[Axis, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, str] = field(default_factory=dict)


class KernelText:
    """Each value is written once, in the outermost scope that has all of its axes."""

    def __init__(self, kernel: Kernel, steps: Steps, size_name: Callable[[Atom], str], is_wide: bool) -> None:
        self.kernel, self.steps, self.size_name, self.is_wide = kernel, steps, size_name, is_wide
        self.names = Names([*HELPERS, "at_edge", "program", "task", "tasks"])
        self.scopes = [Scope()]
        self.pointers: dict[Tensor, str] = {}
        self.numbers: dict[Atom | Scalar, str] = {}
        self.uses = Counter([child for x in kernel.exprs for child in x.children] + [s.value for s in kernel.stores])

    def loop_value(self, expr: Expr) -> str:
        raise NotImplementedError

    @contextmanager
    def loop(self, header: str) -> Iterator[Scope]:
        self.scopes.append(scope := Scope())
        yield scope
        self.scopes.pop()
        self.scopes[-1].lines += [header, *indented(scope.lines)]

    @contextmanager
    def outermost(self, axes: Iterable[Axis]) -> Iterator[Scope]:
        """Write, for a while, into the first scope that has `axes`."""
        depth = max((n for n, scope in enumerate(self.scopes) if not scope.axes.keys().isdisjoint(axes)), default=0)
        inner, self.scopes = self.scopes[depth + 1 :], self.scopes[: depth + 1]
        yield self.scopes[-1]
        self.scopes += inner

    def write(self, *lines: str) -> None:
        self.scopes[-1].lines += lines

    def assign(self, wish: str, text: str) -> str:
        if text.isidentifier():
            return text
        name = self.names.fresh(wish)
        self.write(f"{name} = {text}")
        return name

    def recall(self, thing: Hashable) -> str | None:
        return next((scope.known[thing] for scope in self.scopes if thing in scope.known), None)

    def variable(self, thing: Hashable, axes: Iterable[Axis], wish: str, text: Callable[[], str]) -> str:
        if not self.recall(thing):
            with self.outermost(axes) as scope:
                scope.known[thing] = self.assign(wish, text())
        return self.recall(thing) or ""

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return next(scope.axes[atom] for scope in reversed(self.scopes) if atom in scope.axes)
        if isinstance(atom, Symbol | Named):
            return self.numbers.setdefault(atom, self.names.of(atom, self.size_name(atom)))
        if isinstance(atom, Lookup):
            return self.variable(atom, atom.axes, "index", lambda: self._clamped(atom))
        assert isinstance(atom, Div | Mod)
        if not atom.axes:
            return f"({division_text(atom, self.index)})"
        return self.variable(atom, atom.axes, self._digit_name(atom), lambda: division_text(atom, self.index))

    def _digit_name(self, atom: Div | Mod) -> str:
        size = atom.bottom.atom if isinstance(atom, Mod) else ((atom.largest() or atom.poly) + 1).atom
        return f"i_{self.size_name(size).lower()}" if isinstance(size, Symbol | Named) else "i"

    def _clamped(self, atom: Lookup) -> str:
        return f"tl.minimum(tl.maximum({self.value(atom.value)}, 0), {self.index(atom.size - 1)})"

    def _asserted(self, check: Checked) -> str:
        given = self.assign("given", self.typed(check.value))
        test = f"({given} >= 0) & ({given} < {self.index(check.size)})"
        if mask := self.mask(check.axes, check.guards):
            test = f"{test} | ({bracketed(mask)} == 0)"
        self.write(*call_lines("tl.device_assert(", [test, f'"{check.message}"'], indent=4 * len(self.scopes)))
        return given

    def index(self, index: Poly) -> str:
        return sum_text(index.terms, self.atom)

    def mask(self, axes: Iterable[Axis], guards: Guards = ()) -> str:
        bounded = frozenset(axes)
        tests = [mask for scope in self.scopes for axis, mask in scope.masks.items() if axis in bounded]
        tests += [self._test(guard) for guard in guards]
        if len(tests) <= 1:
            return "".join(tests)
        everything = bounded.union(*(guard.axes for guard in guards))
        if len(" & ".join(tests)) > LONGEST_INLINE and len(guards) > 2:
            return self.variable(
                tuple(tests),
                everything,
                "mask",
                lambda: f"{bracketed(self.mask(axes, guards[:-2]))} & {self.mask((), guards[-2:])}",
            )
        return self.variable(tuple(tests), everything, "mask", lambda: " & ".join(map(bracketed, tests)))

    def _test(self, guard: Poly) -> str:
        """As `axes >= size` or `axes < size`, the forms whose runs of equal outcomes Triton can see."""
        moving = Poly(tuple(term for term in guard.terms if any(atom.axes for atom in term[0])))
        is_upper = all(factor < 0 for _, factor in moving.terms) or any(m and f > 0 for m, f in (guard - moving).terms)
        if not (moving.terms and is_upper):
            return f"{self.index(moving)} >= {self.index(moving - guard)}"
        return f"{self.index(moving * -1)} < {self.index(guard - moving + 1)}"

    def address(self, tensor: Tensor, index: Index) -> str:
        """The terms that change least are added first, so that loops can leave them out."""
        tensor = self.steps.in_place.get(tensor, tensor)
        same = next((other for other in self.pointers if tensor.text and other.text == tensor.text), tensor)
        text = self.pointers.setdefault(same, self.names.of(same, f"{tensor.name}_ptr"))
        if offset := self.recall((tensor.offset(index), "offset")):
            return f"{text} + {offset}"
        places = [axis for scope in self.scopes for axis in scope.axes]

        def rank(term: tuple[tuple[Atom, ...], int]) -> int:
            return max((places.index(axis) for atom in term[0] for axis in atom.axes), default=-1)

        for _, group in groupby(sorted(tensor.offset(index).terms, key=rank), key=rank):
            part = Poly(tuple(group))
            shown = sum_text(part.terms, self._wide_atom if self.is_wide and not part.atom else self.atom)
            if len(shown) > LONGEST_INLINE // 2:
                shown = self.variable(shown, part.axes, f"{tensor.name}_offset", shown.__str__)
            text += (
                f" + ({shown})"
                if len(part.terms) > 1 and " " in shown
                else f" - {shown[1:]}"
                if shown[0] == "-"
                else f" + {shown}"
            )
        return text

    def _wide_atom(self, atom: Atom) -> str:
        """Rows come from a 64-bit program id; anything else is widened before it is multiplied."""
        is_narrow = atom.axes and (isinstance(atom, Lookup) or self.kernel.row not in atom.axes)
        return f"tl.cast({self.atom(atom)}, tl.int64)" if is_narrow else self.atom(atom)

    def load(self, load: Load, guards: Guards = (), other: Expr | None = None) -> str:
        guards = tuple(dict.fromkeys(load.guards + guards))
        mask = self.mask(load.axes.union(*(guard.axes for guard in guards)), guards)
        address = self.address(load.tensor, load.index)
        options = (f", mask={mask}" + (f", other={self.value(other)}" if other else "")) if mask else ""
        return f"tl.load({address}{options})" + (".to(tl.float32)" if load.tensor in self.steps.stored_as_fp16 else "")

    def filled(self, expr: Expr, axes: Iterable[Axis], guards: Guards, fill: Expr) -> str:
        """`expr`, with `fill` past the ends of `axes` and where `guards` fail."""
        if isinstance(expr, Within) and expr.outside is fill:
            return self.filled(expr.inside, axes, guards + expr.guards, fill)
        if (
            isinstance(load := uncast(expr), Load)
            and isinstance(fill, Constant)
            and fill.text != "-0.0"
            and self._can_fill(expr, load, axes, guards)
        ):
            return self.load(load, guards, fill) + ("" if load is expr else f".to({TYPES[expr.dtype]})")
        mask = self.mask(axes, guards)
        both = self.typed(expr) if isinstance(fill, Constant) else self.value(expr)
        return f"tl.where({mask}, {both}, {self.value(fill)})" if mask else self.typed(expr)

    def _can_fill(self, expr: Expr, load: Load, axes: Iterable[Axis], guards: Guards) -> bool:
        """Whether the load's own `other=` can stand in for a `where` around `expr`."""
        is_exact = load is expr or (load.dtype.itemsize == 2 and expr.children == (load,))
        masked = frozenset(axes).union(*(guard.axes for guard in guards))
        has_shape = masked <= frozenset().union(*(place.axes for place in load.index))
        is_private = self.uses[expr] <= 1 and set(load.guards) <= set(guards)
        return is_exact and has_shape and is_private and load.dtype.is_floating_point

    def typed(self, expr: Expr) -> str:
        """Text for `expr` that has its type even with no other operand to take it from."""
        text = self.value(expr)
        if not isinstance(expr, Constant):
            return text
        return f"({text})" if expr.text == "-0.0" else f"tl.full([], {text}, {TYPES[expr.dtype]})"

    def value(self, expr: Expr) -> str:
        return self._term(expr)[0]

    def named(self, expr: Expr, wish: str) -> str:
        return self.variable(expr, expr.axes, wish, lambda: self._spelled(expr)[0])

    def _term(self, expr: Expr) -> tuple[str, int]:
        if known := self.recall(expr):
            return known, ATOM
        if isinstance(expr, Checked):
            return self.variable(expr, expr.axes, "given", lambda: self._asserted(expr)), ATOM
        if isinstance(expr, Constant) and expr.text == "-0.0":  # Triton makes every literal zero positive
            return f"tl.zeros([], {TYPES[expr.dtype]}) * -1.0", MUL
        if isinstance(expr, Constant):
            is_special = expr.text.lstrip("-") in ("inf", "nan")
            return (
                (f'float("{expr.text}")', ATOM) if is_special else (expr.text, UNARY if expr.text[0] == "-" else ATOM)
            )
        if isinstance(expr, Scalar):
            return self.numbers.setdefault(expr, self.names.of(expr, expr.name)), ATOM
        if expr.bound():
            with self.outermost(expr.axes):
                return self.loop_value(expr), ATOM
        if isinstance(expr, Put):
            return self.assign("written", self.typed(expr.value)), ATOM
        source = uncast(expr)
        if isinstance(source, Load):
            return self.named(expr, source.tensor.name), ATOM
        if isinstance(expr, Alias):
            return self.named(expr, expr.name), ATOM
        wish = expr.name.removeprefix("fast_") if isinstance(expr, Apply) and expr.name in FUNCTIONS else "value"
        if self.uses[expr] > 1:
            return self.named(expr, wish), ATOM
        text, strength = self._spelled(expr)
        return (
            (self.variable(expr, expr.axes, wish, text.__str__), ATOM)
            if len(text) > LONGEST_INLINE
            else (text, strength)
        )

    def _spelled(self, expr: Expr) -> tuple[str, int]:
        if isinstance(expr, Alias):
            is_shared = self.uses[expr.value] > 1 or expr.value.bound() or not expr.value.children
            return self._term(expr.value) if is_shared else self._spelled(expr.value)
        if isinstance(expr, Load):
            return self.load(expr), ATOM
        if isinstance(expr, Position):
            return bracketed(self.index(expr.index)), ATOM
        if isinstance(expr, Within):
            return self.filled(expr.inside, (), expr.guards, expr.outside), ATOM
        if not isinstance(expr, Apply):
            return self._term(expr)
        if expr.name == "cast":
            return self._cast(expr.arguments[0], expr.type), ATOM
        values = expr.arguments[expr.name == "where" :]
        is_bare = expr.name in OPERATORS or values[0].dtype in (torch.float32, torch.int32, torch.int64)
        is_bare = is_bare and not all(isinstance(x, Constant) for x in values)
        if expr.dtype == torch.bool and values[0].dtype == torch.float64:  # a comparison takes a literal as float32
            is_bare = False
        terms = [
            self._term(x) if is_bare or not isinstance(x, Constant) else (self.typed(x), ATOM) for x in expr.arguments
        ]
        if expr.name in PREFIXES:
            return PREFIXES[expr.name] + _operand(terms[0], ATOM), UNARY
        if expr.name not in OPERATORS:
            return f"{FUNCTIONS[expr.name]}({', '.join(text for text, _ in terms)})", ATOM
        symbol, strength = OPERATORS[expr.name]
        return (
            f"{_operand(terms[0], strength + (strength == COMPARE))} {symbol} {_operand(terms[1], strength + 1)}",
            strength,
        )

    def _cast(self, source: Expr, dtype: torch.dtype) -> str:
        if isinstance(source, Load) and self.uses[source] <= 1:
            return f"{self.load(source)}.to({TYPES[dtype]})"
        if isinstance(source, Constant | Scalar | Position):  # it may be a Python number when the kernel is compiled
            return f"tl.cast({self.value(source)}, {TYPES[dtype]})"
        return f"{_operand(self._term(source), ATOM)}.to({TYPES[dtype]})"


def _operand(term: tuple[str, int], strength: int) -> str:
    return term[0] if term[1] >= strength else f"({term[0]})"

"""Python numbers that remember where they came from.

A forward computes with sizes, scalar arguments and attributes before it hands them to PyTorch. Following that
arithmetic turns each literal of a captured graph back into a formula, so one kernel file serves many sizes.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

Number = int | float


@dataclass(frozen=True)
class Term:
    """A formula. Two are equal if they are computed the same way, whatever their values.

    `op` is "source" (one operand: the Python text that reads it), "dim" (a tensor's id and an axis), "exact" (a
    floor division with no remainder), an operator's symbol, or a function's name.
    """

    op: str
    operands: tuple[Any, ...]
    value: Any = field(compare=False)


def value_of(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(value_of, argument))
    return argument.value if isinstance(argument, Term) else argument


class TracedInt(int):
    term: Term


class TracedFloat(float):
    term: Term


class _Literal(float):
    """A float written in the user's code. A plain one would take `1.0 / n` without asking `n`."""


Traced = TracedInt | TracedFloat
_branches: ContextVar[list[Term]] = ContextVar("branches")


def traced(term: Term) -> Any:
    if not isinstance(term.value, Number):
        return term.value
    number = TracedFloat(term.value) if isinstance(term.value, float) else TracedInt(term.value)
    number.term = term
    return number


def term_of(number: Any) -> Any:
    return number.term if isinstance(number, Traced) else float(number) if isinstance(number, _Literal) else number


def holds(op: str, left: Any, right: Any) -> None:
    """Note a comparison that the captured graph is only right under."""
    if left != right or op != "==":
        _branches.get([]).append(Term(op, (left, right), True))


def _apply(op: str, function: Callable[..., Any], *numbers: Any) -> Any:
    terms = tuple(map(term_of, numbers))
    values = value_of(terms)
    if op == "//" and all(isinstance(value, int) for value in values) and values[1] and values[0] % values[1] == 0:
        op = "exact"
    return traced(Term(op, terms, function(*values)))


def _arithmetic(op: str, function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Number):
            return NotImplemented
        return _apply(op, function, other, self) if reflected else _apply(op, function, self, other)

    return method


def _comparison(op: str, opposite: str, function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Number):
            return NotImplemented
        outcome = function(self.term.value, value_of(term_of(other)))
        holds(op if outcome else opposite, self.term, term_of(other))
        return outcome

    return method


def _function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def follow(*numbers: Any, **options: Any) -> Any:
        is_traced = not options and any(isinstance(number, Traced) for number in numbers)
        return _apply(name, function, *numbers) if is_traced else function(*numbers, **options)

    return follow


ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "ge": ">=", "gt": ">", "le": "<="}
OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
MATH = ("sqrt", "log", "log2", "exp", "pow", "ceil", "floor", "sin", "cos")

for _class, _plain in ((TracedInt, int), (TracedFloat, float)):
    _methods: dict[str, Any] = {
        "neg": lambda self: -1 * self,
        "abs": _function("abs", abs),
        "bool": lambda self: self != 0,
        "hash": _plain.__hash__,
    }
    for _name, _symbol in ARITHMETIC.items():
        _methods[_name] = _arithmetic(_symbol, getattr(operator, _name), reflected=False)
        _methods[f"r{_name}"] = _arithmetic(_symbol, getattr(operator, _name), reflected=True)
    for _name, _symbol in COMPARISONS.items():
        _methods[_name] = _comparison(_symbol, OPPOSITES[_symbol], getattr(operator, _name))
    for _name, _method in _methods.items():
        setattr(_class, f"__{_name}__", _method)


def _deferring(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _Literal, other: Any) -> Any:
        return _apply(op, function, self, other) if isinstance(other, Traced) else function(float(self), other)

    return method


for _name, _symbol in ARITHMETIC.items():
    setattr(_Literal, f"__{_name}__", _deferring(_symbol, getattr(operator, _name)))


def _conversion(kind: type) -> Callable[..., Any]:
    follow = _function(kind.__name__, kind)

    def convert(*given: Any, **options: Any) -> Any:
        is_already = len(given) == 1 and isinstance(given[0], Traced) and isinstance(given[0], kind)
        return given[0] if is_already else follow(*given, **options)

    return convert


_CONVERSIONS: dict[str, Any] = {f"<{kind.__name__}>": _conversion(kind) for kind in (int, float)}


def _followed(code: CodeType, names: Container[str]) -> CodeType:
    """Python strips what `__int__` returns of its class, so code that only ever calls `int` calls ours instead."""
    constants = [
        _Literal(x) if type(x) is float else _followed(x, names) if isinstance(x, CodeType) else x
        for x in code.co_consts
    ]
    uses = (use for use in dis.get_instructions(code) if use.opcode in dis.hasname)
    kept = {use.argval for use in uses if use.opname != "LOAD_GLOBAL" or "NULL" not in use.argrepr}  # NULL marks a call
    renamed = [f"<{x}>" if f"<{x}>" in _CONVERSIONS and x not in kept and x not in names else x for x in code.co_names]
    return code.replace(co_consts=tuple(constants), co_names=tuple(renamed))


def own_functions(modules: Sequence[ModuleType], layers: Iterable[type]) -> set[FunctionType]:
    """Those defined in `modules`, and the methods of layers that are not PyTorch's."""
    names = {module.__name__ for module in modules}
    members = [member for module in modules for member in vars(module).values()]
    classes = {x for x in members if isinstance(x, type) and x.__module__ in names}
    classes |= {base for layer in layers for base in layer.__mro__ if base.__module__.partition(".")[0] != "torch"}
    found: list[Any] = [x for x in members if isinstance(x, FunctionType) and x.__module__ in names]
    found += [x for owner in classes for x in vars(owner).values() if isinstance(x, FunctionType | staticmethod)]
    return {x for x in map(inspect.unwrap, found) if isinstance(x, FunctionType)}


@contextmanager
def following(branches: list[Term], functions: Iterable[FunctionType]) -> Iterator[None]:
    """Follow numbers through `math`, and the float literals and conversions of `functions`; collect comparisons."""
    followers: dict[str, Any] = {name: _function(f"math.{name}", getattr(math, name)) for name in MATH}
    with ExitStack() as undo:
        undo.callback(_branches.reset, _branches.set(branches))
        for function in functions:
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__, names = _followed(function.__code__, function.__globals__), function.__globals__
            for name in (name for name in MATH if names.get(name) is getattr(math, name)):
                undo.callback(names.__setitem__, name, names[name])
                names[name] = followers[name]
        undo.enter_context(patch.multiple(math, **followers))
        undo.enter_context(patch.multiple(builtins, create=True, **_CONVERSIONS))
        yield

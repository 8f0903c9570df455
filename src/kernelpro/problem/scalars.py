"""Python numbers that remember where they came from.

A forward computes with sizes, scalar arguments and attributes before it hands them to PyTorch. Following that
arithmetic turns each literal of a captured graph back into a formula, so one kernel file serves many sizes.
A number that goes anywhere else, such as into `range` or NumPy, is pinned to the value that it has.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import math
import operator
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import numpy
import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from kernelpro.problem.executed_lines import is_users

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


class _Traced:
    """Neither an `int` nor a `float`, so Python can take its value only through a method, and that pins it.

    It passes for one in `isinstance`, and PyTorch takes it wherever it takes its own symbolic numbers.
    """

    def __init__(self, term: Term) -> None:
        self.term = term

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.term.value)

    def pinned(self) -> Any:
        holds("==", self.term, self.term.value)
        return self.term.value

    @property
    def node(self) -> SymNode:
        """For the methods that it inherits from PyTorch, and for C++."""
        value = self.pinned()
        return SymNode(sympy.sympify(value + 0), None, type(value + 0), value, constant=value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.term.value, name)
        return getattr(self.pinned(), name)

    def __hash__(self) -> int:
        if "TypeError" in sys._getframe(1).f_code.co_names:  # as einops does, it has a way for sizes with no hash
            raise TypeError("a traced number has no hash")
        return hash(self.pinned())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return numpy.array(self.pinned(), *args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class TracedInt(_Traced, torch.SymInt):
    def __index__(self) -> int:
        return int(self.pinned())


class TracedFloat(_Traced, torch.SymFloat):
    pass


Traced = TracedInt | TracedFloat
_PLAIN = (bool, int, float, numpy.float64, TracedInt, TracedFloat)
_branches: ContextVar[list[Term]] = ContextVar("branches")


def traced(term: Term) -> Any:
    if not isinstance(term.value, Number):
        return term.value
    return TracedFloat(term) if isinstance(term.value, float) else TracedInt(term)


def term_of(number: Any) -> Any:
    return number.term if isinstance(number, Traced) else number


def holds(op: str, left: Any, right: Any) -> None:
    """Note a comparison that the captured graph is only right under."""
    if left != right or op != "==":
        _branches.get([]).append(Term(op, (left, right), True))


def _apply(op: str, function: Callable[..., Any], *numbers: Any) -> Any:
    terms = tuple(float(x) if type(x) is numpy.float64 else term_of(x) for x in numbers)
    values = value_of(terms)
    if op == "//" and all(isinstance(value, int) for value in values) and values[1] and values[0] % values[1] == 0:
        op = "exact"
    return traced(Term(op, terms, function(*values)))


def _arithmetic(op: str, function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Number):
            return NotImplemented
        if type(other) not in _PLAIN:  # such as a member of an IntEnum, which has no literal
            return function(other, self.pinned()) if reflected else function(self.pinned(), other)
        return _apply(op, function, other, self) if reflected else _apply(op, function, self, other)

    return method


def _comparison(op: str, opposite: str, function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Number):
            return NotImplemented
        if type(other) not in _PLAIN:
            return function(self.pinned(), other)
        other = float(other) if type(other) is numpy.float64 else term_of(other)
        outcome = function(self.term.value, value_of(other))
        holds(op if outcome else opposite, self.term, other)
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

PINNING = ["int", "float", "complex", "str", "repr", "format", "reduce_ex"]
PINNING += ["round", "trunc", "floor", "ceil", "invert", "divmod", "rdivmod"]
PINNING += [f"{side}{name}" for name in ("and", "or", "xor", "lshift", "rshift") for side in ("", "r")]


def _pinning(name: str) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        plain = [x.pinned() if isinstance(x, Traced) else x for x in (self, *others)]
        return complex(plain[0]) if name == "complex" else getattr(plain[0], f"__{name}__")(*plain[1:])

    return method


_methods: dict[str, Any] = {name: _pinning(name) for name in PINNING}
_methods |= {"neg": lambda x: -1 * x, "pos": lambda x: x, "abs": _function("abs", abs), "bool": lambda x: x != 0}
for _name, _symbol in ARITHMETIC.items():
    _methods[_name] = _arithmetic(_symbol, getattr(operator, _name), reflected=False)
    _methods[f"r{_name}"] = _arithmetic(_symbol, getattr(operator, _name), reflected=True)
for _name, _symbol in COMPARISONS.items():
    _methods[_name] = _comparison(_symbol, OPPOSITES[_symbol], getattr(operator, _name))
for _name, _method in _methods.items():
    setattr(_Traced, f"__{_name}__", _method)


INDICES = torch.int32, torch.int64


def _conversion(kind: type) -> Callable[..., Any]:
    follow = _function(kind.__name__, kind)

    def convert(*given: Any, **options: Any) -> Any:
        if kind is int and len(given) == 1 and isinstance(given[0], torch.Tensor) and given[0].dtype in INDICES:
            return given[0].item()
        is_already = len(given) == 1 and isinstance(given[0], Traced) and isinstance(given[0], kind)
        return given[0] if is_already else follow(*given, **options)

    return convert


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


def _type(*given: Any) -> Any:
    return given[0].__class__ if len(given) == 1 and isinstance(given[0], Traced) else type(*given)


_CONVERSIONS: dict[str, Any] = {
    "<int>": _conversion(int),
    "<float>": _conversion(float),
    "<len>": _length,
    "<type>": _type,
}
_CONVERSIONS |= {"<range>": range, "<reversed>": reversed, "<enumerate>": enumerate}


def _followed(code: CodeType, names: Container[str]) -> CodeType:
    """`int`, `float` and `len` return only plain numbers, so code that only ever calls them calls ours instead."""
    constants = [_followed(x, names) if isinstance(x, CodeType) else x for x in code.co_consts]
    uses = (use for use in dis.get_instructions(code) if use.opcode in dis.hasname)
    kept = {use.argval for use in uses if use.opname != "LOAD_GLOBAL" or "NULL" not in use.argrepr}  # NULL marks a call
    renamed = [f"<{x}>" if f"<{x}>" in _CONVERSIONS and x not in kept and x not in names else x for x in code.co_names]
    return code.replace(co_consts=tuple(constants), co_names=tuple(renamed))


def own_functions(modules: Sequence[ModuleType], layers: Iterable[type]) -> set[FunctionType]:
    """Those defined in `modules`; and the methods of layers that are not PyTorch's, with the functions beside them."""
    names = {module.__name__ for module in modules}
    members = [member for module in modules for member in vars(module).values()]
    classes = {x for x in members if isinstance(x, type) and x.__module__ in names}
    classes |= {base for layer in layers for base in layer.__mro__ if base.__module__.partition(".")[0] != "torch"}
    beside = [x for name in {kind.__module__ for kind in classes} for x in vars(sys.modules.get(name, math)).values()]
    members, names = members + beside, names | {kind.__module__ for kind in classes if is_users(kind.__module__)}
    found: list[Any] = [x for member in members for x in _functions_in(member) if x.__module__ in names]
    found += [x for owner in classes for x in vars(owner).values() if isinstance(x, FunctionType | staticmethod)]
    return {x for x in map(inspect.unwrap, found) if isinstance(x, FunctionType)}


def _functions_in(member: Any, depth: int = 3) -> Iterator[FunctionType]:
    """Itself, and what it decorates. Hugging Face makes a layer of each function that a hub kernel may replace."""
    member = vars(type(member)).get("forward") if issubclass(type(member), torch.nn.Module) else member
    if type(member) is FunctionType:
        yield member
        for cell in member.__closure__ or () if depth else ():
            with suppress(ValueError):  # an empty cell
                yield from _functions_in(cell.cell_contents, depth - 1)


@contextmanager
def following(branches: list[Term], functions: Iterable[FunctionType], **own: Any) -> Iterator[None]:
    """Follow numbers through `math`, and the conversions of `functions`; collect comparisons."""
    conversions = _CONVERSIONS | own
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
        undo.enter_context(patch.multiple(builtins, create=True, **conversions))
        yield

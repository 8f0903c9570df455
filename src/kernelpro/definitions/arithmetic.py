"""The expressions of axes and constraints. They come from a data file, so they are never passed to `eval`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

LARGEST = 2**63
OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: float(base) ** exponent,  # a float overflows where an integer would fill the memory
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def parsed(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"{text!r} is not an expression") from None


def names_in(node: ast.expr) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def evaluate(node: ast.expr, values: Mapping[str, int]) -> float:
    """Raises `ValueError` for anything but arithmetic and comparisons on numbers and on the names in `values`."""
    try:
        return _value(node, values)
    except (ArithmeticError, TypeError, RecursionError):
        raise ValueError(f"{ast.unparse(node)} has no value") from None


def size(node: ast.expr, values: Mapping[str, int]) -> int:
    value = evaluate(node, values)
    if isinstance(value, complex | bool) or not 0 <= value < LARGEST or value != int(value):
        raise ValueError(f"{ast.unparse(node)} is {value}, which is no size")
    return int(value)


def as_python(node: ast.expr, variables: Mapping[str, str]) -> str:
    """An expression that `evaluate` has accepted, with `variables` in place of the names."""
    copy = parsed(ast.unparse(node))
    for part in ast.walk(copy):
        if isinstance(part, ast.Name):
            part.id = variables[part.id]
    return ast.unparse(copy)


def _value(node: ast.expr, values: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in values:
            return values[name]
        case ast.Name(id=name):
            raise ValueError(f"{name} is not an axis with a value")
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(operand, values))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(left, values), _value(right, values))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic on axes and numbers")

"""Cheaper arithmetic for dequantising. Every rewrite here gives the same bits.

A multiprocessor converts 16 integers to floats in a clock, and adds 128. It does 16-bit arithmetic in pairs.
"""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Alias, Apply, Constant, Expr, Position, cast, constant
from kernelpro.compiler.ir.index import Mod, Poly
from kernelpro.compiler.ir.traversal import rewrite
from kernelpro.compiler.loops.ir import Block, Mask, select

# Within a third of each of these numbers, floats of its type are 1 apart. Adding to its bits there adds to its value.
BIASES = {torch.float16: 3 << 9, torch.bfloat16: 3 << 6, torch.float32: 3 << 22}
BIASED = {torch.float16: "biased_fp16", torch.bfloat16: "biased_bf16", torch.float32: "biased_fp32"}
HALVES = (torch.float16, torch.bfloat16)


def cheaper_conversions(program: Block) -> Block:
    changed = rewrite(rewrite(program, _narrower), _without_conversion)
    assert isinstance(changed, Block)
    return changed


def _bounds(value: Expr) -> tuple[int, int]:
    """Of an integer."""
    if value.dtype == torch.bool:
        return 0, 1
    whole = torch.iinfo(value.dtype)
    low, high = whole.min, whole.max
    match value:
        case Constant(text):
            low = high = int(text)
        case Position(Poly(atom=Mod(bottom=length))) if length.is_constant:
            low, high = 0, length.hint - 1
        case Alias(value=inner) | Apply("cast", [inner]) if not inner.dtype.is_floating_point:
            low, high = _bounds(inner)
        case Apply("and", arguments) if tops := [top for bottom, top in map(_bounds, arguments) if bottom >= 0]:
            low, high = 0, min(tops)
        case Apply("shr", [shifted, count]):
            (low, high), least = _bounds(shifted), int(count.text) if isinstance(count, Constant) else 0
            low, high = min(0, low >> least), max(0, high >> least)
        case Apply("add" | "sub" as name, [first, second]):
            (a, b), (c, d) = _bounds(first), _bounds(second)
            low, high = (a + c, b + d) if name == "add" else (a - d, b - c)
        case Apply("mul", [first, second]):
            products = [a * b for a in _bounds(first) for b in _bounds(second)]
            low, high = min(products), max(products)
        case Apply("where", [_, first, second]):
            (a, b), (c, d) = _bounds(first), _bounds(second)
            low, high = min(a, c), max(b, d)
    return (low, high) if whole.min <= low and high <= whole.max else (whole.min, whole.max)


def _is_within(value: Expr, reach: int) -> bool:
    if value.dtype.is_floating_point:
        return False
    low, high = _bounds(value)
    return -reach <= low and high <= reach


def _is_exact(value: Expr, dtype: torch.dtype) -> bool:
    """Whether it is an integer that `dtype` holds without rounding."""
    return _is_within(value, BIASES[dtype] // 3 * 4)


def _unnamed(value: Expr) -> Expr:
    return _unnamed(value.value) if isinstance(value, Alias) else value


def _always_holds(condition: Expr) -> bool:
    match condition:
        case Apply("and", arguments):
            return all(map(_always_holds, arguments))
        case Apply("ge" | "lt" as name, [first, second]) if not first.dtype.is_floating_point:
            (a, b), (c, d) = _bounds(first), _bounds(second)
            return a >= d if name == "ge" else b < c
    return False


def _narrower(expr: Expr) -> Expr:
    match expr:
        case Apply("where", [condition, value, _]) if _always_holds(condition):  # such as a shift's being in range
            return value
        case Apply("where", [Mask(bounded, [guard]) as mask, value, Apply("where", [Mask() as rest, other, _])]):
            if rest is Mask(bounded, (guard * -1 - 1,)):  # the two nibbles of a byte
                return select(mask, value, other)
        case Apply("cast", [value], dtype) if dtype in HALVES and value.dtype == torch.float32:
            return _rounded(value, dtype) or expr
        case Apply("cast", [value], torch.float32) if value.dtype in HALVES:
            half = _unnamed(value)
            if isinstance(half, Apply) and half.name == "cast" and _is_exact(half.arguments[0], half.dtype):
                return Apply("cast", half.arguments, torch.float32)
    return expr


def _rounded(value: Expr, dtype: torch.dtype) -> Expr | None:
    """A float32 sum or product of 16-bit values, rounded to their type, is their sum or product in that type."""
    match value:
        case Alias(name, label, inner) if narrow := _rounded(inner, dtype):
            return Alias(name, label, narrow)
        case Apply("where", [mask, inner, Constant("0.0")]) if narrow := _rounded(inner, dtype):
            return Apply("where", (mask, narrow, constant(0, dtype)), dtype)
        case Apply("add" | "sub" | "mul" as name, [first, second]):
            left, right = _as_half(first, dtype), _as_half(second, dtype)
            return Apply(name, (left, right), dtype) if left and right else None
    return _as_half(value, dtype)


def _as_half(value: Expr, dtype: torch.dtype) -> Expr | None:
    """The same number, if it is known to need no rounding."""
    match value:
        case Alias(name, label, inner) if narrow := _as_half(inner, dtype):
            return Alias(name, label, narrow)
        case Apply("cast", [inner]) if inner.dtype == dtype or _is_exact(inner, dtype):
            return cast(inner, dtype)
        case Constant(text) if torch.tensor(float(text), dtype=dtype).item() == float(text):
            return constant(float(text), dtype)
    return None


def _without_conversion(expr: Expr) -> Expr:
    if not isinstance(expr, Apply) or expr.dtype not in BIASES:
        return expr
    dtype, first = expr.dtype, _unnamed(expr.arguments[0])
    if expr.name == "cast" and not first.dtype.is_floating_point:
        return _from_integer(expr.arguments[0], dtype) or expr
    if expr.name == "sub" and (whole := _integer_in(first)) and (zero := _integer_in(expr.arguments[1])):
        return _difference(whole, zero, dtype) or expr
    return expr


def _biased(value: Expr, dtype: torch.dtype) -> Expr | None:
    if isinstance(value, Constant) and _is_within(value, BIASES[dtype] // 3):
        return constant(int(value.text) + BIASES[dtype], dtype)
    fits = value.dtype != torch.bool and value.axes and _is_within(value, BIASES[dtype] // 3)
    return Apply(BIASED[dtype], (value,), dtype) if fits else None


def _difference(first: Expr, second: Expr, dtype: torch.dtype) -> Expr | None:
    """Of two integers. A zero point takes the bias too, so that one subtraction removes both."""
    left, right = _biased(first, dtype), _biased(second, dtype)
    return Apply("sub", (left, right), dtype) if left and right and left.axes else None


def _from_integer(value: Expr, dtype: torch.dtype) -> Expr | None:
    inner = _unnamed(value)
    if isinstance(inner, Apply) and inner.name == "sub" and not _may_wrap(inner):
        first, second = inner.arguments
        if both := _difference(first, second, dtype):
            return both
        if _is_exact(second, dtype) and (left := _difference(first, constant(0, first.dtype), dtype)):
            return Apply("sub", (left, cast(second, dtype)), dtype)
    return _difference(value, constant(0, value.dtype), dtype)


def _may_wrap(difference: Apply) -> bool:
    whole = torch.iinfo(difference.dtype)
    return _bounds(difference) == (whole.min, whole.max)


def _integer_in(value: Expr) -> Expr | None:
    """The integer that `value` has been made from, by `_from_integer` or as a literal."""
    match _unnamed(value):
        case Constant(text, dtype) if dtype.is_floating_point and float(text).is_integer() and text != "-0.0":
            return constant(float(text), torch.int32) if abs(float(text)) < 2**31 else None
        case Apply("sub", [Apply(name, [whole]), Constant(text)], dtype) if name == BIASED.get(dtype):
            return whole if float(text) == BIASES[dtype] else None
    return None

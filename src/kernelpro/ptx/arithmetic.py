"""The instructions that take registers and give registers, as the PTX ISA defines them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from kernelpro.ptx.numbers import BITS, DTYPES, FORMATS, ROUNDINGS, Array, encode, is_float, rounded, unsigned
from kernelpro.ptx.registers import Registers
from kernelpro.ptx.syntax import Instruction, Register

Handler = Callable[[Instruction, Registers], None]
CARRY = Register("carry", 1)


def _extreme(function: np.ufunc, negative_zero: np.ufunc) -> Callable[[Array, Array], Array]:
    """-0.0 is less than +0.0."""
    return lambda a, b: np.where(
        (a == 0) & (b == 0), np.where(negative_zero(np.signbit(a), np.signbit(b)), -0.0, 0.0), function(a, b)
    )


def _in_steps(values: Array) -> Array:
    return np.rint(values * 2.0**22) / 2.0**22


def _reduced(angle: Array) -> Array:
    return (angle / (2 * np.pi)).astype(np.float32).astype(np.float64) * 2 * np.pi


# The approximate functions that lose more than 2 ulp do so here too: tanh keeps 11 bits, the others steps of 2^-22.
FLOAT_OPS: dict[str, Callable[..., Array]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs},
    **dict.fromkeys(("fma", "mad"), lambda a, b, c: a * b + c),
    "min": _extreme(np.fmin, np.logical_or),
    "max": _extreme(np.fmax, np.logical_and),
    "copysign": lambda sign, size: np.copysign(size, sign),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp": lambda x: 1 / x,
    "ex2": np.exp2,
    "lg2": lambda x: _in_steps(np.log2(x)),
    "sin": lambda x: _in_steps(np.sin(_reduced(x))),
    "cos": lambda x: _in_steps(np.cos(_reduced(x))),
    "tanh": lambda x: np.where(np.abs(x) < 2**-6, np.tanh(x), rounded(np.tanh(x), FORMATS["tf32"])),
}
INTEGER_OPS: dict[str, Callable[..., Array]] = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "rem": np.fmod},
    "div": lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b),
    "cnot": lambda x: x == 0,
    "popc": lambda x: _bits_of(x).sum(-1),
    "clz": lambda x: 8 * x.itemsize - _bit_length(x),
    "brev": lambda x: np.packbits(_bits_of(x)[:, ::-1], -1, "little").copy().view(x.dtype)[:, 0],
}
COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
}
UNORDERED = {f"{name}u" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
CLASSES: dict[str, Callable[[Array], Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: ~np.isnan(x),
    "notanumber": np.isnan,
}


def _bits_of(values: Array) -> Array:
    return np.unpackbits(np.ascontiguousarray(values)[:, None].view(np.uint8), -1, bitorder="little")


def _bit_length(values: Array) -> Array:
    return (_bits_of(values) * np.arange(1, 8 * values.itemsize + 1)).max(-1)


def _rounding(x: Instruction) -> str:
    return next((word for word in x.modifiers if word in ROUNDINGS), "rn")


def _clamped(x: Instruction, values: Array, name: str) -> Array:
    if "relu" in x.modifiers:
        values = np.where(values < 0, 0.0, values)
    if "sat" in x.modifiers:
        values = np.fmin(np.fmax(values, 0.0), 1.0)
    if "satfinite" in x.modifiers:
        largest = FORMATS[name.removesuffix("x2")].largest
        values = values.clip(-largest, largest)
    return values


def _float(x: Instruction, r: Registers) -> None:
    name, flush = x.types[0], "ftz" in x.modifiers
    values = [r.value(operand, name, flush) for operand in x.operands[1:]]
    result = reduce(FLOAT_OPS[x.opcode], values) if x.opcode in ("min", "max") else FLOAT_OPS[x.opcode](*values)
    if "NaN" in x.modifiers:
        result = np.where(np.isnan(values).any(0), np.nan, result)
    if x.opcode == "div" and "approx" in x.modifiers:
        result = np.where(np.abs(values[1]) > 2.0**126, values[0] * 0, result)
    r.write(x.operands[0], encode(_clamped(x, result, name), name, _rounding(x), flush))


def _integer(x: Instruction, r: Registers) -> None:
    r.write(x.operands[0], INTEGER_OPS[x.opcode](*(r.read(operand, x.types[0]) for operand in x.operands[1:])))


def _high_half(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}8"
        return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = (divmod(value.view(np.uint64), 2**32) for value in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + middle % 2**32 >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


def _product(x: Instruction, r: Registers) -> tuple[Array, str]:
    name = x.types[0]
    a, b = (r.read(operand, name) for operand in x.operands[1:3])
    if "wide" in x.modifiers:
        name = f"{name[0]}{2 * BITS[name]}"
        return a.astype(DTYPES[name]) * b, name
    return _high_half(a, b) if "hi" in x.modifiers else a * b, name


def _multiply(x: Instruction, r: Registers) -> None:
    product, name = _product(x, r)
    r.write(x.operands[0], product + r.read(x.operands[3], name) if x.opcode == "mad" else product)


def _with_carry(x: Instruction, r: Registers) -> None:
    name = f"u{BITS[x.types[0]]}"
    a = _product(x, r)[0].view(DTYPES[name]) if x.opcode.startswith("mad") else r.read(x.operands[1], name)
    b, carry = r.read(x.operands[-1], name), r.read(CARRY, "pred") & x.opcode.endswith("c")
    if x.opcode.startswith("sub"):
        result, out = a - b - carry, (a < b) | ((a == b) & carry)
    else:
        result, out = a + b + carry, (a + b < a) | (a + b + carry < a + b)
    r.write(x.operands[0], result)
    r.write(CARRY if "cc" in x.modifiers else "_", out)


def _shift(x: Instruction, r: Registers) -> None:
    """NumPy, like PTX, fills a value that is shifted by its whole width."""
    values, amount = r.read(x.operands[1], x.types[0]), r.read(x.operands[2], "u32")
    amount = np.minimum(amount, 64).astype(values.dtype)
    r.write(x.operands[0], values << amount if x.opcode == "shl" else values >> amount)


def _funnel_shift(x: Instruction, r: Registers) -> None:
    low, high, amount = (r.read(operand, "u32").astype(np.uint64) for operand in x.operands[1:])
    by, joined = np.minimum(amount, 32) if "clamp" in x.modifiers else amount & 31, high << 32 | low
    r.write(x.operands[0], joined << by >> 32 if "l" in x.modifiers else joined >> by)


def _bit_field(x: Instruction, r: Registers) -> None:
    name, width = x.types[0], BITS[x.types[0]]
    values = r.read(x.operands[1], name)
    start, length = ((r.read(operand, "u32") & 255).astype(unsigned(width)) for operand in x.operands[-2:])
    mask = ((1 << length) - 1).view(values.dtype)
    if x.opcode == "bfi":
        result = r.read(x.operands[2], name) & ~(mask << start) | (values & mask) << start
    else:
        result = values >> start.view(values.dtype) & mask
        result = np.where((name[0] == "s") & (result & ~mask >> 1 != 0), result | ~mask, result)
    r.write(x.operands[0], result)


def _find_bit(x: Instruction, r: Registers) -> None:
    values = r.read(x.operands[1], x.types[0])
    length = _bit_length(np.where(values < 0, ~values, values))
    found = 8 * values.itemsize - length if "shiftamt" in x.modifiers else length - 1
    r.write(x.operands[0], np.where(length == 0, -1, found))


def _permute(x: Instruction, r: Registers) -> None:
    low, high, choices = (r.read(operand, "u32").astype(np.uint64) for operand in x.operands[1:])
    result = np.zeros_like(low)
    for place in range(4):
        choice = choices >> 4 * place
        byte = (high << 32 | low) >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, 255 * (byte >> 7), byte) << 8 * place
    r.write(x.operands[0], result)


def _truth_table(x: Instruction, r: Registers) -> None:
    a, b, c = (r.read(operand, "b32") for operand in x.operands[1:4])
    rows = [row for row in range(8) if x.operands[4] >> row & 1]
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    r.write(x.operands[0], reduce(operator.or_, terms, np.zeros_like(a)))


def _dot_of_bytes(x: Instruction, r: Registers) -> None:
    a, b = (
        np.ascontiguousarray(r.read(operand, name))[:, None].view(DTYPES[f"{name[0]}8"]).astype(np.int64)
        for operand, name in zip(x.operands[1:3], x.types, strict=True)
    )
    r.write(x.operands[0], (a * b).sum(-1) + r.read(x.operands[3], "s32"))


def _compare(x: Instruction, r: Registers) -> None:
    name, test = x.types[-1], x.modifiers[0]
    a, b = (r.value(operand, name, "ftz" in x.modifiers) for operand in x.operands[1:3])
    is_nan = np.isnan(a) | np.isnan(b) if is_float(name) else np.False_
    if test in ("nan", "num"):
        holds = is_nan == (test == "nan")
    else:
        holds = np.where(is_nan, test in UNORDERED, COMPARISONS[test[:2]](a, b))
    outcomes = holds if name.endswith("x2") else np.stack([holds, ~holds])
    for joined_by in {"and", "or", "xor"}.intersection(x.modifiers):
        outcomes = INTEGER_OPS[joined_by](outcomes, r.read(x.operands[3], "pred"))
    if x.opcode == "setp":
        registers = x.operands[0] if isinstance(x.operands[0], tuple) else x.operands[:1]
        for register, outcome in zip(registers, outcomes, strict=False):
            r.write(register, outcome)
    elif is_float(x.types[0]):
        r.write(x.operands[0], encode((outcomes if name.endswith("x2") else outcomes[0]) * 1.0, x.types[0]))
    else:
        r.write(x.operands[0], outcomes[0] * 0xFFFF | outcomes[int(name.endswith("x2"))] * -0x10000)


def _classify(x: Instruction, r: Registers) -> None:
    r.write(x.operands[0], CLASSES[x.modifiers[0]](r.value(x.operands[1], x.types[0])))


def _select(x: Instruction, r: Registers) -> None:
    a, b = (r.read(operand, x.types[0]) for operand in x.operands[1:3])
    r.write(x.operands[0], np.where(r.read(x.operands[3], "pred"), a, b))


def _move(x: Instruction, r: Registers) -> None:
    (target, source), name = x.operands, x.types[0]
    if isinstance(source, tuple):
        parts = np.stack([r.read(part, f"b{BITS[name] // len(source)}") for part in source], -1)
        r.write(target, np.ascontiguousarray(parts).view(DTYPES[name])[:, 0])
    elif isinstance(target, tuple):
        parts = np.array(r.read(source, name))[:, None].view(unsigned(BITS[name] // len(target)))
        for register, part in zip(target, parts.T, strict=True):
            r.write(register, part)
    else:
        r.write(target, r.read(source, name))


def _convert(x: Instruction, r: Registers) -> None:
    to, of = x.types
    sources = [r.value(operand, of, "ftz" in x.modifiers and of == "f32") for operand in x.operands[:0:-1]]
    values = np.stack(sources) if len(sources) > 1 else sources[0]
    for word in {"rni", "rzi", "rmi", "rpi"}.intersection(x.modifiers):
        values = ROUNDINGS[word[:2]](values)
    if is_float(to):
        values = values if is_float(of) else values.astype(np.longdouble if BITS[of] == 64 else np.float64)
        values = encode(_clamped(x, values, to), to, _rounding(x), "ftz" in x.modifiers and to == "f32")
    elif is_float(of) or "sat" in x.modifiers:
        limits = np.iinfo(DTYPES[to])
        for_nan = np.array(1 << BITS[to] - 1, np.uint64).astype(DTYPES[to]) if 64 in (BITS[to], BITS[of]) else 0
        inside = values.astype(np.longdouble).clip(limits.min, limits.max).astype(DTYPES[to])
        values = np.where(np.isnan(values), for_nan, inside)
    r.write(x.operands[0], values.astype(DTYPES[to], copy=False))


# Each handler, with the modifiers that it knows.
_FLOAT_MODIFIERS = {*ROUNDINGS, "ftz", "sat", "relu", "approx", "full", "NaN"}
_ANY_TYPE: dict[str, tuple[Handler, set[str]]] = {
    "mov": (_move, set()),
    "selp": (_select, set()),
    "testp": (_classify, set(CLASSES)),
    "cvt": (_convert, {*ROUNDINGS, "rni", "rzi", "rmi", "rpi", "ftz", "sat", "satfinite", "relu"}),
    **dict.fromkeys(("setp", "set"), (_compare, {*COMPARISONS, *UNORDERED, "nan", "num", "and", "or", "xor", "ftz"})),
}
_INTEGER_TYPES: dict[str, tuple[Handler, set[str]]] = {
    **dict.fromkeys(INTEGER_OPS, (_integer, set())),
    **dict.fromkeys(("mul", "mad"), (_multiply, {"lo", "hi", "wide"})),
    **dict.fromkeys(("addc", "subc", "madc"), (_with_carry, {"lo", "hi", "cc"})),
    **dict.fromkeys(("shl", "shr"), (_shift, set())),
    **dict.fromkeys(("bfe", "bfi"), (_bit_field, set())),
    "shf": (_funnel_shift, {"l", "r", "clamp", "wrap"}),
    "bfind": (_find_bit, {"shiftamt"}),
    "prmt": (_permute, set()),
    "lop3": (_truth_table, set()),
    "dp4a": (_dot_of_bytes, set()),
}


@cache
def handler_for(opcode: str, modifiers: tuple[str, ...], types: tuple[str, ...]) -> Handler | None:
    if opcode in _ANY_TYPE:
        found = _ANY_TYPE.get(opcode)
    elif types and is_float(types[0]):
        found = (_float, _FLOAT_MODIFIERS) if opcode in FLOAT_OPS else None
    else:
        found = _INTEGER_TYPES.get(f"{opcode}c" if "cc" in modifiers and opcode[-1] != "c" else opcode)
    return found[0] if found and types and found[1].issuperset(modifiers) else None

"""Pointwise ops as formulas. Each takes the op's arguments in the order of its schema."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Apply, Call, Constant, Index, Position, Scalar, Tensor, compute_type
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import flatten
from kernelpro.compiler.ir.sizes import host_formula
from kernelpro.compiler.lower.context import RULES, Context, Unsupported, at, lowers, supported
from kernelpro.compiler.lower.indexing import clamped
from kernelpro.problem.scalars import Term, value_of

Formula = Callable[..., Number]


def sigmoid(x: Number) -> Number:
    return x.apply("sigmoid")


def clamp(x: Number, low: Number | float | None, high: Number | float | None) -> Number:
    x = x if low is None else x.at_least(low)
    return x if high is None else x.at_most(high)


def gelu(x: Number, approximate: str) -> Number:
    if approximate == "tanh":  # 0.5 * (1 + tanh(z)) is sigmoid(2 z), at a third of the instructions
        return x * sigmoid(x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def mish(x: Number) -> Number:
    """tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2); from x = 20 on it rounds to 1."""
    e = x.at_most(20).apply("fast_exp")
    n = e * (e + 2)
    return x * (n / (n + 2))


def softplus(x: Number, beta: Number, threshold: Number) -> Number:
    return where(x * beta > threshold, x, (x * beta).exp().apply("log1p") / beta)


def elu(x: Number, alpha: Any, scale: Any, input_scale: Any) -> Number:
    return where(x > 0, x * scale, (x * input_scale).apply("expm1") * alpha * scale)


def power(x: Number, exponent: Number) -> Number:
    known = float(exponent.expr.text) if isinstance(exponent.expr, Constant) else None
    if known is not None and known in (1, 2, 3, 4):
        return reduce(operator.mul, [x] * int(known))
    supported(x.expr.dtype.is_floating_point)
    special = {0.5: x.apply("sqrt"), -0.5: x.apply("rsqrt"), -1.0: 1 / x, -2.0: 1 / (x * x)}
    return special.get(known or 0) or x.apply("pow", exponent)


def truncated_remainder(x: Number, y: Number) -> Number:
    return x.apply("fmod" if x.expr.dtype.is_floating_point else "rem", y)


def _signs_differ(rest: Number, y: Number) -> Number:
    return rest.ne(0) & (rest < 0).ne(y < 0)


def remainder(x: Number, y: Number) -> Number:
    rest = truncated_remainder(x, y)
    return where(_signs_differ(rest, y), rest + y, rest)


def divide(x: Number, y: Number, rounding: str | None = None) -> Number:
    if rounding is None:
        return x / y
    rest = truncated_remainder(x, y)
    if not x.expr.dtype.is_floating_point:
        whole = x.apply("quot", y)
        return whole if rounding == "trunc" else where(_signs_differ(rest, y), whole - 1, whole)
    ratio = x.apply("exact_div", y)
    if rounding == "trunc":
        return ratio.apply("trunc")
    whole = (x - rest).apply("exact_div", y).apply("rint")
    whole = where(_signs_differ(rest, y), whole - 1, whole)
    return where(y.eq(0), ratio, where(whole.eq(0), ratio * 0, whole))  # a zero has the sign of the ratio


def negated(x: Number) -> Number:
    """Triton's minus subtracts from zero, which leaves 0.0 positive."""
    return x * -1 if x.expr.dtype.is_floating_point else -x


def shifted(x: Number, bits: Number, name: str) -> Number:
    """By a negative count, or by the width or more, every bit is shifted out. LLVM leaves that undefined."""
    width = 8 * x.expr.dtype.itemsize
    if isinstance(bits.expr, Constant) and 0 <= int(bits.expr.text) < width:
        return x.apply(name, bits)
    is_inside = (bits >= 0) & (bits < width)
    if name == "shr" and x.expr.dtype.is_signed:
        return x.apply(name, where(is_inside, bits, width - 1))
    return where(is_inside, x.apply(name, bits & (width - 1)), 0)


def lerp(x: Number, end: Number, weight: Number) -> Number:
    return where(weight.abs() < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


def nan_to_num(x: Number, nan: Any, highest: Any, lowest: Any, limits: torch.finfo) -> Number:
    if not x.expr.dtype.is_floating_point:
        return x
    finite = where(x.eq(-math.inf), limits.min if lowest is None else lowest, x)
    finite = where(x.eq(math.inf), limits.max if highest is None else highest, finite)
    return where(x.ne(x), 0 if nan is None else nan, finite)


def _function(name: str) -> Formula:
    return lambda x: x.apply(name)


def _binary(name: str) -> Formula:
    return lambda x, y: x.apply(name, y)


def _rounding(name: str) -> Formula:
    return lambda x: x.apply(name) if x.expr.dtype.is_floating_point else x


def _truth(x: Number) -> Number:
    return x.to(torch.bool)


FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh erf erfc sigmoid"
ARITHMETIC: dict[str, Formula] = {
    **{name: _function(name) for name in FUNCTIONS.split()},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "round": _rounding("rint"),
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": lambda x, y: x * y,
    "div": divide,
    "floor_divide": lambda x, y: divide(x, y, "floor"),
    "remainder": remainder,
    "fmod": truncated_remainder,
    "neg": negated,
    "abs": lambda x: x.abs(),
    "sign": lambda x: x if x.expr.dtype == torch.bool else (x > 0).to(x.expr.dtype) - (x < 0),
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "pow": power,
    "atan2": _binary("atan2"),
    "maximum": lambda x, y: x.at_least(y),
    "minimum": lambda x, y: x.at_most(y),
    "clamp": clamp,
    "clamp_min": lambda x, low: x.at_least(low),
    "clamp_max": lambda x, high: x.at_most(high),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "lerp": lerp,
    "nan_to_num": nan_to_num,
    "addcmul": lambda x, a, b, value: x + a * b * value,
    "addcdiv": lambda x, a, b, value: x + a / b * value,
    "logaddexp": lambda x, y: x.at_least(y) + where(x.eq(y), 1, (-(x - y).abs()).exp()).apply("log1p"),
    "xlogy": lambda x, y: where(x.eq(0) & y.eq(y), 0, x * y.log()),
    "relu": lambda x: x.at_least(0),
    "relu6": lambda x: clamp(x, 0, 6),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
    "mish": mish,
    "softplus": softplus,
    "elu": elu,
    "selu": lambda x: elu(x, 1.6732632423543772, 1.0507009873554805, 1),
    "celu": lambda x, alpha: elu(x, alpha, 1, 1 / alpha),
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) * (1 / 6),
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) * (1 / 6),
    "log_sigmoid": lambda x: x.at_most(0) - (-x.abs()).exp().apply("log1p"),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "bitwise_and": _binary("and"),
    "bitwise_or": _binary("or"),
    "bitwise_xor": _binary("xor"),
    "bitwise_not": lambda x: ~x,
    "bitwise_left_shift": lambda x, bits: shifted(x, bits, "shl"),
    "bitwise_right_shift": lambda x, bits: shifted(x, bits, "shr"),
}
# These compute in the common type of their operands, which is not that of their result.
PREDICATES: dict[str, Formula] = {
    **{name: _binary(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.abs().to(torch.float64 if x.expr.dtype == torch.float64 else torch.float32).eq(math.inf),
    "logical_not": lambda x: ~_truth(x),
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "logical_xor": lambda x, y: _truth(x).ne(_truth(y)),
}
# The last bit of an operand can change their result by a whole step.
STEPPED = {"floor", "ceil", "trunc", "round", "sign", "floor_divide", "remainder", "fmod", "threshold", "nan_to_num"}
# These take a scalar in the tensor's own type. Arithmetic takes it in float32.
TAKE_ELEMENTS = {"remainder", "fmod", "where", "masked_fill", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"}
ALIASES = {
    **{"multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"absolute": "abs", "clip": "clamp", "hardtanh": "clamp", "max": "maximum", "min": "minimum"},
    **{"__and__": "bitwise_and", "__or__": "bitwise_or", "__xor__": "bitwise_xor"},
    **{"__lshift__": "bitwise_left_shift", "__rshift__": "bitwise_right_shift"},
    **{
        f"prims.{name}": name
        for name in (*FUNCTIONS.split(), *["add", "sub", "mul", "neg", "abs", "where", "maximum", "minimum"])
    },
    **{f"prims.{name}": name for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}


def _common_type(operands: list[Any]) -> torch.dtype:
    probes = [
        torch.empty((1,) * bool(x.shape), dtype=x.dtype) if isinstance(x, Tensor) else value_of(x) for x in operands
    ]
    return torch.result_type(probes[0], probes[-1])


def pointwise(c: Context, arguments: dict[str, Any]) -> Tensor:
    name = ALIASES.get(c.op.name, c.op.name)
    result = c.op.results[0].dtype
    given = list(arguments.values())
    if name == "floor_divide" and (quotient := _divided_places(c, *given)):
        return quotient
    if name == "pow" and isinstance(given[1], Term) and given[1].value in (0.5, 1, 2, 3, 4):
        given[1] = c.fixed(given[1])
    formula = PREDICATES.get(name) or ARITHMETIC[name]
    given += [torch.finfo(result if result.is_floating_point else torch.float32)] if formula is nan_to_num else []
    try:
        inspect.signature(formula).bind(*given)
    except TypeError:
        raise Unsupported from None
    numbers = [x for x in given if isinstance(x, Tensor | Term | int | float)]
    # In place, the result has the target's type even where the arithmetic has a wider one.
    widens = name in PREDICATES or (
        name in ("add", "sub", "mul", "div") and _common_type(numbers[:2]).itemsize > result.itemsize
    )
    common = _common_type(numbers[:2]) if widens and (name != "div" or not result.is_floating_point) else result
    dtype = compute_type(common)
    dtype = torch.int32 if dtype == torch.bool and name in ("lt", "le", "gt", "ge") else dtype

    is_narrow = common != compute_type(common)
    is_stepped = name in STEPPED or arguments.get("rounding_mode") is not None
    converts = is_narrow and (name in PREDICATES or name in TAKE_ELEMENTS) and "logical" not in name
    if name == "threshold" and is_narrow:  # PyTorch rounds the limit on a GPU and not on a CPU
        supported(torch.tensor(limit := c.fixed(given[1]), dtype=common).item() == limit)

    def operand(key: str, argument: Any, index: Index) -> Any:
        if isinstance(argument, Tensor):
            if key in ("condition", "mask", "pred") or "logical" in name:
                return at(argument, index).to(torch.bool)
            value = at(argument, index)
            return (value.to(dtype).to(common) if converts and argument.dtype != common else value).to(dtype)
        if not isinstance(argument, Term | int | float | complex):
            return argument
        return c.element_of(argument, common) if converts else c.scalar(argument, dtype)

    def element(index: Index) -> Number:
        pairs = zip([*arguments, "limits"], given, strict=False)
        return formula(*(operand(key, argument, index) for key, argument in pairs)).to(compute_type(result))

    defined = c.define(c.broadcast([x for x in given if isinstance(x, Tensor)]), element)
    c.program.stepped.update([defined] if is_stepped else [])
    return defined


RULES.update(dict.fromkeys([*ARITHMETIC, *PREDICATES, *ALIASES.keys() - {"max", "min"}], pointwise))


@lowers("dropout")
def dropout(c: Context, x: Tensor, p: Any, train: Any) -> Tensor:
    """The mask comes from Philox under a seed drawn from torch's generator. In eval mode the same kernel has p = 0."""
    if not value_of(p) or not value_of(train):
        c.fixed(train if value_of(p) else p)
        return c.define(x.shape, lambda i: x[i])
    supported(value_of(p) < 1 and x.numel.hint < 2**31)
    rate = host_formula("*", [c.host(p), c.host(train)], torch.float32)
    c.sizes.require(rate, "<", 1)
    chance = Number(Scalar("drop_rate", rate.template, rate.parts, torch.float32))
    seed = c.call(Call("randint", "torch.randint(2**31 - 1, (), device=device)", ()), (), torch.int64, "seed")

    def element(index: Index) -> Number:
        draw = Number(Apply("rand", (seed[()], Position(flatten(index, x.shape))), torch.float32))
        value = at(x, index)
        return value * where(draw >= chance, 1 / (1 - chance), 0)

    return c.define(x.shape, element)


def _divided_places(c: Context, places: Any, divisor: Any) -> Tensor | None:
    """Such as `order // top_k`. The result has a known range too, so an index that is made of it needs no assertion."""
    is_size = type(value_of(divisor)) is int and value_of(divisor) > 0
    if not (is_size and isinstance(places, Tensor) and places in c.ranges):
        return None
    c.sizes.require(size := c.size(divisor), ">", 0)
    result = c.define(places.shape, lambda i: Position(clamped(at(places, i), c.ranges[places]) // size), places.dtype)
    c.ranges[result] = c.ranges[places].ceil_div(size)
    return result

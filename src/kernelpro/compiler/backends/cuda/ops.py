"""How the IR's types, constants and pointwise operations are written in CUDA C++."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from kernelpro.compiler.ir.expr import compute_type

TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float8_e5m2: "__nv_fp8_e5m2",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h"}
HEADERS |= dict.fromkeys(("__nv_fp8_e4m3", "__nv_fp8_e5m2"), "cuda_fp8.h")
COMBINERS = {"sum": "Sum", "prod": "Product", "max": "Max", "min": "Min"}  # in device.cuh
SAME_AS = {"exact_sqrt": "sqrt", "rand": "uniform", "softmax_exp": "fast_exp", "exact_sub": "__fsub_rn"}

# Only sums and products go without brackets: few readers know the rest of C's precedences.
OTHER, ADD, MUL, ATOM = range(4)
OPERATORS = {
    **{"lt": ("<", OTHER), "le": ("<=", OTHER), "gt": (">", OTHER), "ge": (">=", OTHER)},
    **{"eq": ("==", OTHER), "ne": ("!=", OTHER), "or": ("|", OTHER), "xor": ("^", OTHER), "and": ("&", OTHER)},
    **{"shl": ("<<", OTHER), "shr": (">>", OTHER), "add": ("+", ADD), "sub": ("-", ADD)},
    **{"mul": ("*", MUL), "div": ("/", MUL), "exact_div": ("/", MUL), "quot": ("/", MUL), "rem": ("%", MUL)},
}
# CUDA has each of these for double, and with an f after it for float.
MATH = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "fmod", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("floor", "ceil", "trunc", "rint", "fabs", "fmax"),
}
DEVICE_FUNCTIONS = {"sigmoid", "fast_exp", "maximum", "minimum", "ordered_bits", "from_ordered_bits", "uniform", "abs"}
KNOWN = {*OPERATORS, *MATH, *DEVICE_FUNCTIONS, "cast", "where", "neg", "not", *SAME_AS}

_KEYWORDS = """alignas asm auto bool break case catch char class const constexpr default delete do double enum explicit
    export extern false float friend goto inline int long mutable namespace new operator private protected public
    register short signed sizeof static struct switch template this throw true typedef typename union unsigned using
    virtual void volatile xor cute threadIdx blockIdx NULL EOF"""
_OURS = """load store running accumulate across_row across_strided_row Pack Gemm Index VEC THREADS ROWS STEPS TILE_M
    TILE_N STAGES sums first stop tile_batch tile_row count a_map b_map sizes kernel blocks threads arguments code a b
    epilogue Mainloop"""
RESERVED = {*_KEYWORDS.split(), *_OURS.split(), *COMBINERS.values(), *DEVICE_FUNCTIONS, *MATH, *(f"{x}f" for x in MATH)}


def held_as(dtype: torch.dtype) -> str:
    """Narrow floats are kept as the float that they equal."""
    return TYPES[compute_type(dtype)]


def converted(text: str, kind: str) -> str:
    return f"({kind})({text})" if " " in kind else f"{kind}({text})"


def literal(text: str, dtype: torch.dtype, macro: Callable[[str], str]) -> str:
    """`macro` is told of those of device.cuh that it uses."""
    if dtype == torch.bool:
        return text.lower()
    if not dtype.is_floating_point:
        suffix = "LL" * (dtype == torch.int64)
        return f"({int(text) + 1}{suffix} - 1)" if int(text) in (-(2**31), -(2**63)) else text + suffix
    value = torch.tensor(float(text), dtype=torch.float64).to(dtype).item()
    if not math.isfinite(value):
        special = macro("NOT_A_NUMBER") if math.isnan(value) else "-" * (value < 0) + macro("INFINITE")
        return converted(special, "double") if dtype == torch.float64 else special
    return text if dtype == torch.float64 else f"{text if dtype == torch.float32 and value else value}f"

"""How the IR's types and pointwise operations are written in Triton."""

from __future__ import annotations

import torch

TYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float8_e4m3fn: "tl.float8e4nv",
    torch.float8_e5m2: "tl.float8e5",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}

# Python's precedences, so that only the brackets that matter are written.
COMPARE, OR, XOR, AND, SHIFT, ADD, MUL, UNARY, ATOM = range(9)
OPERATORS = {
    **{"lt": ("<", COMPARE), "le": ("<=", COMPARE), "gt": (">", COMPARE), "ge": (">=", COMPARE)},
    **{"eq": ("==", COMPARE), "ne": ("!=", COMPARE), "or": ("|", OR), "xor": ("^", XOR), "and": ("&", AND)},
    **{"shl": ("<<", SHIFT), "shr": (">>", SHIFT), "add": ("+", ADD), "sub": ("-", ADD)},
    **{"mul": ("*", MUL), "div": ("/", MUL), "quot": ("//", MUL), "rem": ("%", MUL)},
}
PREFIXES = {"neg": "-", "not": "~"}

# tl.exp scales its argument first, which costs a large result several digits; a sigmoid or softmax does not mind.
LIBDEVICE = "exp expm1 log10 log1p tan asin acos atan sinh cosh tanh erfc trunc rint pow fmod atan2"
FUNCTIONS = {
    **{
        name: f"tl.{name}"
        for name in [
            "exp2",
            "log",
            "log2",
            "sqrt",
            "rsqrt",
            "sin",
            "cos",
            "erf",
            "sigmoid",
            "floor",
            "ceil",
            "abs",
            "where",
            "rand",
        ]
    },
    **{name: f"libdevice.{name}" for name in LIBDEVICE.split()},
    "fast_exp": "tl.exp",
    "exact_div": "libdevice.div_rn",
    "exact_sqrt": "libdevice.sqrt_rn",
    "ordered_bits": "ordered_bits",
    "from_ordered_bits": "from_ordered_bits",
    "maximum": "maximum",
    "minimum": "minimum",
}

# Device functions that an emitted file defines if its kernels call them.
HELPERS = {
    "maximum": '''@triton.jit
def maximum(a, b):
    """As in PyTorch, a NaN wins."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)''',
    "minimum": '''@triton.jit
def minimum(a, b):
    """As in PyTorch, a NaN wins."""
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)''',
    "ordered_bits": '''@triton.jit
def ordered_bits(x):
    """Integers in the order of the floats, with NaN above all."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FC00000, bits ^ (bits >> 31 & 0x7FFFFFFF))''',
    "from_ordered_bits": """@triton.jit
def from_ordered_bits(bits):
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)""",
    "attend": '''@triton.jit
def attend(scores, values, peak, total, weighted, PRECISION: tl.constexpr = None):
    """One step of an online softmax: what was summed under the old peak is rescaled to the new."""
    LOG2_E: tl.constexpr = 1.4426950408889634  # tl.exp2 is one instruction; tl.exp adds three for subnormal results
    new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
    weights = tl.exp2((scores - new_peak) * LOG2_E)
    shrink = tl.exp2((peak - new_peak) * LOG2_E)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink, input_precision=PRECISION)
    return new_peak, total * shrink + tl.sum(weights, 1)[:, None], weighted''',
    "multiply": """@triton.jit
def multiply(a, b):
    return a * b""",
    **{
        f"first_{name}": f'''@triton.jit
def first_{name}(a, a_place, b, b_place):
    """As in PyTorch, a NaN wins, and of equals the earlier."""
    a_nan, b_nan = a != a, b != b
    keep = (a {better} b) | (a_nan & ~b_nan) | (((a == b) | (a_nan & b_nan)) & (a_place < b_place))
    return tl.where(keep, a, b), tl.where(keep, a_place, b_place)'''
        for name, better in (("largest", ">"), ("smallest", "<"))
    },
    **{
        f"running_{name}": f'''@triton.jit
def running_{name}(best, best_place, x, place):
    """For places that only grow: `x` wins if it is better, or the first NaN."""
    wins = ~(x {no_better} best) & (best == best)
    return tl.where(wins, x, best), tl.where(wins, place, best_place)'''
        for name, no_better in (("largest", "<="), ("smallest", ">="))
    },
}

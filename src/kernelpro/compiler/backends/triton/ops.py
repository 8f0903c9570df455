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

TL = "exp2 log log2 sqrt rsqrt sin cos erf sigmoid floor ceil abs where rand cdiv trans join"
# tl.exp scales its argument first, which costs a large result several digits; a sigmoid or softmax does not mind.
LIBDEVICE = "exp expm1 log10 log1p tan asin acos atan sinh cosh tanh erfc trunc rint pow fmod atan2"
FUNCTIONS = {
    **{name: f"tl.{name}" for name in TL.split()},
    **{name: f"libdevice.{name}" for name in LIBDEVICE.split()},
    **{name: name for name in ("ordered_bits", "from_ordered_bits", "maximum", "minimum", "softmax_exp")},
    "fast_exp": "tl.exp",
    "exact_div": "libdevice.div_rn",
    "exact_sqrt": "libdevice.sqrt_rn",
    "fmax": "tl.maximum",
}
REDUCTIONS = {"sum": "tl.sum", "fmax": "tl.max"}
INTEGER_REDUCTIONS = {"max": "tl.max", "min": "tl.min"}  # of indices; they widen what is narrower, and drop a NaN
COMBINERS = {"prod": "multiply", "max": "maximum", "min": "minimum"}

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
    "softmax_exp": '''@triton.jit
def softmax_exp(x):
    """One instruction, to which tl.exp adds three for subnormal results. Beside a weight of 1, those are nothing."""
    return tl.exp2(x * 1.4426950408889634)''',
    "multiply": """@triton.jit
def multiply(a, b):
    return a * b""",
}

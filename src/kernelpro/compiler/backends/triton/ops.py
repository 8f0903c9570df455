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
    **{name: name for name in ("biased_fp16", "biased_bf16", "biased_fp32")},
    **{name: name for name in ("sort_rows", "sums_below", "in_registers", "swap_pairs", "columns_from")},
    "fast_exp": "tl.exp",
    "exact_sub": "libdevice.sub_rn",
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
    "sort_rows": """@triton.jit
def sort_rows(keys):
    return tl.sort(keys, 1, descending=True)""",
    "swap_pairs": '''@triton.jit
def swap_pairs(tile):
    """Each even column changes places with the next."""
    even, odd = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
    return tl.join(odd, even).reshape(tile.shape)''',
    "columns_from": '''@triton.jit
def columns_from(tile, shift):
    """tile.roll(-shift, 1). To swap the halves of a row takes no instruction, since a thread has the same of both."""
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    if shift * shift * 4 == COLS * COLS:
        first, second = tile.reshape(ROWS, 2, COLS // 2).permute(0, 2, 1).split()
        rolled = tl.join(second, first).permute(0, 2, 1).reshape(ROWS, COLS)
    else:
        cols = (tl.arange(0, COLS) + tl.cast(shift, tl.int32)) & (COLS - 1)
        rolled = tl.gather(tile, cols[None, :].broadcast_to(ROWS, COLS), 1)
    return rolled''',
    "sums_below": '''@triton.jit
def sums_below(keys, weights, pivots):
    """For each pivot of a row, the sum of the weights of the keys below it."""
    return tl.sum(tl.where(keys[:, None, :] < pivots[:, :, None], weights[:, None, :], 0), 2)''',
    "softmax_exp": '''@triton.jit
def softmax_exp(x):
    """One instruction, to which tl.exp adds three for subnormal results. Beside a weight of 1, those are nothing."""
    return tl.exp2(x * 1.4426950408889634)''',
    "in_registers": '''@triton.jit
def in_registers(tile):
    """Triton gives wgmma a computed operand in registers. In shared memory, a TF32 one must be contiguous along K."""
    return tile + 0.0''',
    "biased_fp16": '''@triton.jit
def biased_fp16(n):
    """1536 + n for |n| <= 512, by adding to its bits: a conversion takes eight times as long."""
    return (n.to(tl.int16) + 0x6600).to(tl.float16, bitcast=True)''',
    "biased_bf16": '''@triton.jit
def biased_bf16(n):
    """192 + n for |n| <= 64, by adding to its bits: a conversion takes eight times as long."""
    return (n.to(tl.int16) + 0x4340).to(tl.bfloat16, bitcast=True)''',
    "biased_fp32": '''@triton.jit
def biased_fp32(n):
    """3 * 2**22 + n for |n| <= 2**22, by adding to its bits, which is faster than a conversion."""
    return (n.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True)''',
    "places_in_word": '''@triton.jit
def places_in_word(any_ptr, SIZE: tl.constexpr, LENGTH: tl.constexpr):
    """arange(SIZE) % LENGTH, from a load that reads nothing.

    Triton works a matmul's operand out in the tensor cores' own registers only if it comes from loads and constants.
    An arange would send every unpacked tile through shared memory.
    """
    if LENGTH == 2:
        word = tl.join(tl.zeros([1], tl.int32), tl.full([1], 1, tl.int32))
    else:
        place = tl.arange(0, LENGTH)
        word = tl.load(any_ptr.to(tl.pointer_type(tl.int32)) + place, mask=place < 0, other=place)[None, :]
    return word.broadcast_to(SIZE // LENGTH, LENGTH).reshape(SIZE)''',
    "column_half": '''@triton.jit
def column_half(tile, HALF: tl.constexpr):
    """tile.chunk(2, 1)[HALF]"""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))[HALF]''',
    "split_vectors": '''@triton.jit
def split_vectors(tile):
    """tile[:, 0::4], tile[:, 1::4], tile[:, 2::4], tile[:, 3::4]"""
    even, odd = tl.split(tile.reshape(tile.shape[0], tile.shape[1] // 4, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth''',
    "shifted": '''@triton.jit
def shifted(low, high, BY: tl.constexpr):
    """The tile BY columns past `low`, given that `high` is the one 4 past it. No value leaves its thread."""
    parts = split_vectors(low) + split_vectors(high)
    return tl.join(tl.join(parts[BY], parts[BY + 2]), tl.join(parts[BY + 1], parts[BY + 3])).reshape(low.shape)''',
    "every_other": '''@triton.jit
def every_other(low, high, BY: tl.constexpr):
    """low[:, BY::2], going on into `high`, which is the tile 4 columns past it. No value leaves its thread."""
    parts = split_vectors(low) + split_vectors(high)
    return tl.join(parts[BY], parts[BY + 2]).reshape(low.shape[0], low.shape[1] // 2)''',
    "repeat_rows": '''@triton.jit
def repeat_rows(tile, TIMES: tl.constexpr):
    """tile.repeat_interleave(TIMES, 0)"""
    copies = tile[:, None, :].broadcast_to(tile.shape[0], TIMES, tile.shape[1])
    return copies.reshape(tile.shape[0] * TIMES, tile.shape[1])''',
    "repeat_cols": '''@triton.jit
def repeat_cols(tile, TIMES: tl.constexpr):
    """tile.repeat_interleave(TIMES, 1)"""
    copies = tile[:, :, None].broadcast_to(tile.shape[0], tile.shape[1], TIMES)
    return copies.reshape(tile.shape[0], tile.shape[1] * TIMES)''',
    "multiply": """@triton.jit
def multiply(a, b):
    return a * b""",
}

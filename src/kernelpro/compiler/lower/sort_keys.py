"""Integers that are in the order of a tensor's values, and the sort of a short row of them in registers."""

from __future__ import annotations

from collections.abc import Callable

import torch

from kernelpro.compiler.ir.expr import Apply, Index, Position, Scan, Tensor, axes_for
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import Poly, product
from kernelpro.compiler.lower.context import Context, replaced

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
KEYED = (*FLOATS, torch.int32, torch.int16, torch.int8, torch.uint8)  # the types that have an ordinal
PLACE_MASK = 2**31 - 1
NO_KEY = torch.iinfo(torch.int64).min


def ordinal(value: Number, reverse: bool) -> Number:
    """As in PyTorch's sort, the two zeros are equal, and a NaN is larger than any number."""
    is_float = value.expr.dtype.is_floating_point
    bits = Number(Apply("ordered_bits", ((value + 0.0).expr,), torch.int32)) if is_float else value.to(torch.int32)
    return ~bits if reverse else bits


def key_of(rank: Number, place: Poly) -> Number:
    """Of an ordinal at a place. No two keys of a row are equal: of equal values, the earlier has the larger."""
    return rank.to(torch.int64).apply("shl", 32) | (PLACE_MASK - Number(Position(place)))


def place_of(key: Number) -> Number:
    return PLACE_MASK - (key & PLACE_MASK).to(torch.int32)


def sorted_keys(c: Context, shape: Index, dim: int, key: Callable[[Index], Number], name: str) -> Tensor:
    """The largest first."""
    (over,) = axes_for([shape[dim]], "r")
    size = product(shape).hint
    keys = c.define(
        shape, lambda i: Scan("sort", over, key(replaced(i, dim, over.poly)).expr, i[dim], size), torch.int64, name
    )
    c.program.stored.add(keys)
    return keys

"""Resizing images, and moving their pixels between channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Index, Position, Tensor, compute_type, constant
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import Poly
from kernelpro.compiler.lower.context import Context, at, lowers, replaced, supported
from kernelpro.compiler.lower.indexing import clamped


def _resized(c: Context, x: Tensor, output_size: Any, scale_factors: Any) -> Index:
    if output_size:
        return *x.shape[:2], *(c.extent(c.size(size)) for size in output_size)
    factors = c.fixed(scale_factors)
    supported(all(factor == int(factor) for factor in factors))
    return *x.shape[:2], *(size * int(factor) for size, factor in zip(x.shape[2:], factors, strict=True))


def _ratio(top: Poly, bottom: Poly, dtype: torch.dtype) -> Number:
    """Rounded as PyTorch rounds it, since a last bit can pick another pixel."""
    zero = Number(constant(0, dtype))
    return Number(zero.like(top)).apply("exact_div", Number(zero.like(bottom)).at_least(1))


@lowers("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def nearest(c: Context, x: Tensor, output_size: Any, scale_factors: Any = None) -> Tensor:
    shape = _resized(c, x, output_size, scale_factors)

    def source(place: Poly, old: Poly, new: Poly) -> Poly:
        if factor := new.divided(old):
            return place // factor
        return clamped(_ratio(old, new, torch.float32) * Position(place), old)

    return c.define(shape, lambda i: x[map(source, i, x.shape, shape)])


@lowers("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def linear(c: Context, x: Tensor, output_size: Any, align_corners: bool, scale_factors: Any = None) -> Tensor:
    supported(x.dtype.is_floating_point)
    shape, dtype = _resized(c, x, output_size, scale_factors), compute_type(x.dtype)

    def blended(index: Index, dims: Sequence[int]) -> Number:
        if not dims:
            return at(x, index)
        dim, old, new = dims[0], x.shape[dims[0]], shape[dims[0]]
        place = Number(Position(index[dim])).to(dtype)
        if align_corners:
            source = _ratio(old - 1, new - 1, dtype) * place
        else:
            source = (_ratio(old, new, dtype) * (place + 0.5) - 0.5).at_least(0)
        below = source.apply("floor")
        first, second = (blended(replaced(index, dim, clamped(y, old)), dims[1:]) for y in (below, below + 1))
        return first * (1 - (source - below)) + second * (source - below)

    return c.define(shape, lambda i: blended(i, range(2, len(shape))))


@lowers("pixel_shuffle")
def pixel_shuffle(c: Context, x: Tensor, upscale_factor: Any) -> Tensor:
    r = c.size(upscale_factor)
    shape = (*x.shape[:-3], c.sizes.quotient(x.shape[-3], r * r), x.shape[-2] * r, x.shape[-1] * r)
    return c.define(shape, lambda i: x[*i[:-3], (i[-3] * r + i[-2] % r) * r + i[-1] % r, i[-2] // r, i[-1] // r])


@lowers("pixel_unshuffle")
def pixel_unshuffle(c: Context, x: Tensor, downscale_factor: Any) -> Tensor:
    r = c.size(downscale_factor)
    shape = (*x.shape[:-3], x.shape[-3] * r * r, *(c.sizes.quotient(size, r) for size in x.shape[-2:]))
    return c.define(shape, lambda i: x[*i[:-3], i[-3] // (r * r), i[-2] * r + i[-3] // r % r, i[-1] * r + i[-3] % r])


@lowers("channel_shuffle")
def channel_shuffle(c: Context, x: Tensor, groups: Any) -> Tensor:
    count = c.extent(c.size(groups))
    each = c.sizes.quotient(x.shape[1], count)
    return c.define(x.shape, lambda i: x[replaced(i, 1, i[1] % count * each + i[1] // count)])

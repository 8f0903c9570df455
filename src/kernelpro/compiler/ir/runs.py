"""Indices that stay the same along a run of an axis: the word that holds eight weights, the scale of a group."""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd

from kernelpro.compiler.ir.expr import Dot, Expr, Load
from kernelpro.compiler.ir.index import Atom, Axis, Div, Mod, Poly, poly, product
from kernelpro.compiler.ir.scaling import is_fp8
from kernelpro.compiler.ir.traversal import find


def run_sizes(indices: Iterable[Poly], axis: Axis) -> list[Poly] | None:
    """The indices are constant over each aligned run of `axis` whose length divides all these sizes.

    The list is empty if they do not depend on `axis`, and None if they may change at every step.
    """
    sizes: list[Poly] = []
    for atom in (atom for index in indices for atom in _moving(index, axis)):
        if not isinstance(atom, Div | Mod) or axis in atom.bottom.axes:
            return None
        offsets = _offsets(atom.top, axis) if isinstance(atom, Div) else None
        if (found := run_sizes([atom.top], axis) if offsets is None else [atom.bottom, *offsets]) is None:
            return None
        sizes += found
    return list(dict.fromkeys(sizes))


def _moving(index: Poly, axis: Axis) -> list[Atom]:
    return [atom for monomial, _ in index.terms for atom in monomial if axis in atom.axes]


def _offsets(index: Poly, axis: Axis) -> list[Poly] | None:
    """If `index` goes up by one with `axis`: the sizes that must be multiples of a run for it to stay aligned."""
    moving = _moving(index, axis)
    if len(moving) != 1 or axis in (rest := index - moving[0].poly).axes:
        return None
    sizes = coefficients(rest)
    if isinstance(wrapped := moving[0], Mod) and (inner := _offsets(wrapped.top, axis)) is not None:
        return [*sizes, wrapped.bottom, *inner]
    return sizes if wrapped is axis else None


def coefficients(index: Poly) -> list[Poly]:
    """What divides all of these divides `index`, at every point of its axes."""
    return [product(x.poly for x in monomial if not x.axes) * abs(factor) for monomial, factor in index.terms]


def run_length(load: Load, axis: Axis) -> int:
    """How many steps along `axis` read the same element, at the example's sizes."""
    return gcd(*(size.hint for size in run_sizes([load.tensor.offset(load.index)], axis) or [poly(1)]))


def quantised_loads(value: Expr, summed: Axis) -> list[Load]:
    """The matrices of integers or of fp8 from which a matmul's operand is made."""
    loads = [load for load in find(Load, value) if summed in load.axes and len(load.axes) > 1]
    return [load for load in loads if load.dtype.itemsize == 1 or not load.dtype.is_floating_point]


def is_dequantised(dot: Dot, operand: Expr) -> bool:
    """Whether the loop works it out from narrower weights."""
    return not is_fp8(dot.operand_type) and bool(quantised_loads(operand, dot.inner))

"""A load as TMA sees it: a box of a strided tensor, with zeros wherever it passes an edge."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import gcd
from operator import and_

from kernelpro.compiler.ir.expr import Expr, Guards, Index, Load, Tensor, Within, constant
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, poly, product
from kernelpro.compiler.ir.traversal import uncast

ALIGNMENT = 16  # bytes, of every stride


@dataclass(frozen=True)
class Box:
    """It has a dimension for each of the tile's axes, after a first one that takes all the rest of the offset."""

    sizes: Index  # but for the first, which is as large as the tensor allows
    strides: Index
    first: Poly  # where it lies along the first dimension
    shifts: Index  # added to where the tile starts along each of the others
    guards: Guards  # where one fails, all of it is zero
    remainders: Index  # of sizes. It describes the load only in a call where these are 0.


def plain_load(operand: Expr) -> tuple[Load, Guards] | None:
    """If the operand is one load, with zeros where the guards fail."""
    guards: Guards = ()
    operand = uncast(operand)
    while isinstance(operand, Within) and operand.outside is constant(0, operand.dtype):
        guards += operand.guards
        operand = uncast(operand.inside)
    return (operand, guards) if isinstance(operand, Load) and set(operand.guards) <= set(guards) else None


def box_of(tensor: Tensor, index: Index, guards: Guards, axes: Sequence[Axis]) -> Box | None:
    """`axes` are the tile's, and the tensor must be contiguous along the last."""
    offset, sizes, strides, shifts, remainders = tensor.offset(index), [], [], [], []
    for axis in axes:
        if not (stride := _slope(offset, axis)):
            return None
        size, shift = axis.extent, ZERO
        if own := {guard for guard in guards if axis in guard.axes}:
            dims = [(x, n) for x, n in zip(index, tensor.shape, strict=True) if axis in x.axes]
            if axis is axes[-1] or len(dims) > 1 or not (padded := _padded(*dims[0], own, axis, axes)):
                return None
            size, shift, remainder = padded
            remainders += [remainder] * (remainder is not ZERO)
        offset -= (axis.poly + shift) * stride
        sizes.append(size)
        strides.append(stride)
        shifts.append(shift)
    unit = strides[0] if offset is ZERO else _common_factor(offset)
    is_aligned = all(x.hint * tensor.dtype.itemsize % ALIGNMENT == 0 for x in (unit, *strides[:-1]))
    if tensor.strides is not None or strides[-1] is not ONE or not is_aligned or any(x.hint for x in remainders):
        return None
    first = offset.divided(unit)
    assert first
    whole = tuple(guard for guard in dict.fromkeys(guards) if guard.axes.isdisjoint(axes))
    return Box(tuple(sizes), (unit, *strides), first, tuple(shifts), whole, tuple(remainders))


def _slope(index: Poly, axis: Axis) -> Poly | None:
    """If the index rises evenly along the axis."""
    slope = index.substitute({axis: ONE}) - index.substitute({axis: ZERO})
    return slope if not slope.axes and slope.hint > 0 and axis not in (index - axis.poly * slope).axes else None


def _padded(
    index: Poly, size: Poly, guards: set[Poly], axis: Axis, axes: Sequence[Axis]
) -> tuple[Poly, Poly, Poly] | None:
    """For guards that only keep `index = step * axis + rest` below `size`: the box's size, shift and remainder."""
    step, rest = _slope(index, axis), index.substitute({axis: ZERO})
    lowest = (rest * -1).largest()
    if not (step and lowest and guards <= {index, size - 1 - index} and rest.axes.isdisjoint(axes)):
        return None
    if step is ONE:
        return size, rest, ZERO
    whole = ZERO if rest.never_negative() else lowest  # so that no negative number is divided
    is_exact = (rest + whole * step).never_negative()
    return (size // step, (rest + whole * step) // step - whole, size % step) if is_exact else None


def _common_factor(index: Poly) -> Poly:
    atoms = reduce(and_, (Counter(atom for atom in monomial if not atom.axes) for monomial, _ in index.terms))
    return product(atom.poly for atom in atoms.elements()) * poly(gcd(*(factor for _, factor in index.terms)))

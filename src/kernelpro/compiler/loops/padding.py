"""What a dequantised operand holds past the end of K.

A select would cost an instruction for each weight, and Triton would then unpack through shared memory. The other
operand is zero there, so any finite value will do, and sums and products of loads that give zero are finite.
"""

from __future__ import annotations

import math

from kernelpro.compiler.ir.expr import Alias, Apply, Constant, Expr, Load, Within, constant
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.traversal import rewrite, walk
from kernelpro.compiler.loops.ir import Mask, TileLoad, mask_of


def is_finite_on_zeros(value: Expr, outer: Axis, summed: Axis) -> bool:
    def is_safe(expr: Expr) -> bool:
        match expr:
            case Constant(text):
                return math.isfinite(float(text))
            case Load():
                return not expr.axes.isdisjoint([outer, summed])
            case Apply(name):
                return name in ("add", "sub", "mul", "cast", "where")
        return isinstance(expr, Alias | Within)

    return all(is_safe(expr) for expr in walk(value) if expr.dtype.is_floating_point)


def with_zero_loads(lowered: Expr, summed: Axis) -> Expr:
    """Past the end of `summed`, that is. A row's scale is masked there too, since it may be infinite."""

    def rule(load: Expr) -> Expr:
        if not isinstance(load, TileLoad) or not isinstance(load.mask, Mask):
            return load
        if summed not in load.axes and not load.dtype.is_floating_point:
            return load
        mask = mask_of(load.mask.axes | {summed}, load.mask.guards)
        return load.replace(mask=mask, other=load.other or constant(0, load.dtype))

    return rewrite(lowered, rule)

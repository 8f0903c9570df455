"""Load a matmul's operands through Hopper's Tensor Memory Accelerator, where they are plain matrices."""

from __future__ import annotations

from kernelpro.compiler.ir.expr import Expr
from kernelpro.compiler.ir.index import ZERO, Axis, Poly
from kernelpro.compiler.ir.traversal import find, rewrite
from kernelpro.compiler.loops.ir import (
    Binding,
    Block,
    Descriptor,
    DescriptorLoad,
    Lanes,
    Mask,
    TileDot,
    TileLoad,
    integer,
    op,
)


def use_tma(program: Block) -> Block:
    lanes = {binding.axis: binding.value for binding in find(Binding, program) if isinstance(binding.value, Lanes)}
    replaced: dict[Expr, Expr] = {}
    for dot in find(TileDot, program):
        for load, summed_dim in ((dot.left, 1), (dot.right, 0)):
            if isinstance(load, TileLoad) and (described := _described(load, summed_dim, lanes)):
                replaced.setdefault(load, described)
    changed = rewrite(program, lambda expr: expr, replaced)
    assert isinstance(changed, Block)
    return changed


def _described(load: TileLoad, summed_dim: int, lanes: dict[Axis, Lanes]) -> Expr | None:
    """TMA fills with zeros past the end of a row, so a row must be exactly as long as the sum."""
    offset, tensor = load.address.offset, load.address.tensor
    by_dim = {lanes[axis].dim: axis for axis in load.axes if axis in lanes}
    is_plain = isinstance(load.mask, Mask) and not load.mask.guards and len(load.axes & lanes.keys()) == 2
    if offset is None or not is_plain or by_dim.keys() != {0, 1}:
        return None
    summed, along = by_dim[summed_dim], by_dim[1 - summed_dim]
    width = summed.extent
    first: Poly | None = (offset - summed.poly - along.poly * width).divided(width)
    if first is None or not first.axes.isdisjoint(lanes) or not tensor.numel.divided(width):
        return None
    row, col = (lanes[axis].start or integer(0) for axis in (along, summed))
    origin = row if first is ZERO else op("add", row, first), col
    descriptor = Descriptor(tensor, width, (lanes[along].size, lanes[summed].size))
    return DescriptorLoad(load.address, load.mask, load.other, descriptor, origin, summed_dim == 0)

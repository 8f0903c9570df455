"""Move a matmul's operands and results through Hopper's Tensor Memory Accelerator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kernelpro.compiler.ir.boxes import box_of, plain_load
from kernelpro.compiler.ir.expr import Expr
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly
from kernelpro.compiler.ir.traversal import find, rewrite
from kernelpro.compiler.loops.ir import (
    BLOCK_N,
    Address,
    Block,
    Descriptor,
    DescriptorLoad,
    Lanes,
    Mask,
    TileDot,
    TileLoad,
    TileStore,
    integer,
    lanes_of,
    op,
    select,
)
from kernelpro.compiler.loops.values import KernelLowering


@dataclass(frozen=True, eq=False)
class DescriptorStore(TileStore):
    """Through TMA. The store by pointer is the fallback, for a call whose matrix is not aligned."""

    descriptor: Descriptor
    origin: tuple[Expr, Expr]


def use_tma_stores(program: Block) -> Block:
    """TMA drops only what is past the end of the whole matrix, so a batch of matrices is stored by pointer."""
    lanes, loaded = lanes_of(program), {load.address.tensor for load in find(TileLoad, program)}

    def rule(store: Expr) -> Expr:
        if not isinstance(store, TileStore) or not isinstance(address := store.address, Address) or store.adds:
            return store
        by_dim = {lanes[axis].dim: axis for axis in address.axes if axis in lanes}
        if by_dim.keys() != {0, 1} or not isinstance(store.mask, Mask) or store.mask.guards or address.tensor in loaded:
            return store
        row, col = by_dim[0], by_dim[1]
        if not {row, col} <= store.value.axes:
            return store
        if (
            address.offset is not row.poly * col.extent + col.poly
            or address.tensor.numel is not row.extent * col.extent
        ):
            return store
        descriptor = Descriptor(address.tensor, (col.extent,), (col.extent, ONE), (lanes[row].size, lanes[col].size))
        origin = lanes[row].start or integer(0), lanes[col].start or integer(0)
        return DescriptorStore(address, store.value, store.mask, False, descriptor, origin)

    changed = rewrite(program, rule)
    assert isinstance(changed, Block)
    return changed


def as_box(c: KernelLowering, load: TileLoad, operand: Expr, tile: Mapping[Axis, Lanes], rows: Expr) -> Expr:
    """The load of a convolution's operand, through TMA if it is a box. `tile` has its axes, with K last."""
    if not (found := plain_load(operand)):
        return load
    tensor = load.address.tensor
    if not (box := box_of(tensor, tuple(map(c.index, found[0].index)), tuple(map(c.index, found[1])), list(tile))):
        return load
    first = select(c.mask((), box.guards), integer(box.first), integer(-1)) if box.guards else integer(box.first)
    starts = [lanes.start or integer(0) for lanes in tile.values()]
    origin = [x if shift is ZERO else op("add", x, shift) for x, shift in zip(starts, box.shifts, strict=True)]
    block = (integer(1), *(lanes.size for lanes in tile.values()))
    descriptor = Descriptor(tensor, box.sizes, box.strides, block, box.remainders)
    return DescriptorLoad(
        load.address, load.mask, load.other, descriptor, (first, *origin), (rows, block[-1]), rows is BLOCK_N
    )


def use_tma(program: Block) -> Block:
    lanes = lanes_of(program)
    replaced: dict[Expr, Expr] = {}
    for dot in find(TileDot, program):
        for load, summed_dim in ((dot.left, 1), (dot.right, 0)):
            if type(load) is TileLoad and (described := _described(load, summed_dim, lanes)):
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
    descriptor = Descriptor(tensor, (width,), (width, ONE), (lanes[along].size, lanes[summed].size))
    return DescriptorLoad(load.address, load.mask, load.other, descriptor, origin, (), summed_dim == 0)

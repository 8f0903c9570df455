"""Horizontal fusion: independent pointwise kernels of different shapes become the parts of one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kernelpro.compiler.ir.expr import Put, Tensor, Within, position
from kernelpro.compiler.ir.index import ONE, Axis, Poly, flatten, named, product, total, unflatten, unnamed
from kernelpro.compiler.ir.kernel import Kernel, Store, TileAxis
from kernelpro.compiler.ir.tiling import as_tile, with_columns
from kernelpro.compiler.ir.traversal import find, runs_along, tensors_read

SMALL = 1 << 19  # elements; an H100 reads and writes so many in less time than a launch takes
TILE = 1024  # elements; what a program that loops over rows usually takes at a time
MOST_TILES = 6  # that one program loops over, waiting for memory each time
FEWEST_WEIGHTS, MOST_WEIGHTS = 3, 32  # that one launch packs
LARGEST_WEIGHT = 1 << 22  # elements; a larger one repays a launch and a tile of its own
MOST_PACKED_BYTES = 1 << 28


@dataclass(frozen=True)
class _Nest:
    """Stores, for each point of `axes`, of which the last is the innermost."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    def reads(self, tensors: set[Tensor]) -> bool:
        return not tensors.isdisjoint(tensors_read(*(store.value for store in self.stores)))

    def substituted(self, values: Mapping[Axis, Poly]) -> tuple[Store, ...]:
        return tuple(store.substitute(values) for store in self.stores)


def can_be_part(kernel: Kernel) -> bool:
    """Whether it is pointwise and no transpose, so that any tile along its last dimension suits it."""
    is_pointwise = kernel.col is None and not any(store.value.has_loop for store in kernel.stores)
    return is_pointwise and runs_along(kernel.loads, (kernel.row,))


def in_loops(kernels: Sequence[Kernel]) -> Kernel | None:
    """For large kernels that broadcast the same input: a program loads a row of it, and loops over each one's rows.

    The dimensions that they all have are the batch and the columns. The others are each kernel's own rows.
    """
    wholes = [nest for kernel in kernels if not _is_small(kernel) and (nest := _as_nest(kernel))]
    if len(wholes) < len(kernels) or len({nest.axes[-1].extent for nest in wholes}) > 1:
        return None
    inputs = set(kernels[0].inputs).intersection(*(kernel.inputs for kernel in kernels))
    matched = {axis.extent for axis in _common_axes(wholes)}
    nests = [piece for nest in wholes for piece in _split_at_cat(nest, matched)]
    if not (sharing := [nest for nest in nests if nest.reads(inputs)]):
        return None
    common = _common_axes(sharing)
    batch, col = Axis(Axis.UNNAMED, _points(common)), TileAxis("col", wholes[0].axes[-1].extent)
    parts = [_tiled(nest, col, batch, common if nest in sharing else []) for nest in nests]
    loads = [set(part.loads) for part in parts if part.batch]
    if not loads or not any({batch, col} <= load.axes for load in set.intersection(*loads)):
        return None
    rows = total(part.row.extent if part.batch else part.row.extent // batch.extent for part in parts)
    if rows.hint * col.extent.hint < TILE // 2 or not all(map(_has_contiguous_rows, parts)):
        return None
    splits = named(rows.ceil_div(MOST_TILES * max(1, TILE // col.extent.hint)))
    return replace(_joined(parts), batch=(batch,), phases=(Axis("split", splits),) * (splits is not ONE))


def in_branches(kernels: Sequence[Kernel]) -> Kernel | None:
    """For small kernels, and at most one large one, which keeps its tile: each takes a range of the programs."""
    *others, largest = sorted(kernels, key=lambda kernel: kernel.row.extent.hint)
    if not all(map(_is_small, others)):
        return None
    tiled = with_columns(largest)
    if tiled and (col := tiled.col) and _has_contiguous_rows(tiled):
        heights = [kernel.row.extent.divided(col.extent) for kernel in kernels]
        parts = [as_tile(x, TileAxis("row", height), col) for x, height in zip(kernels, heights, strict=True) if height]
        if len(parts) == len(kernels):
            return _joined(parts)
    is_flat = tiled is None and largest.row.extent.hint % 16 == 0  # at other sizes it needs its edges peeled
    return _joined(kernels) if is_flat or _is_small(largest) else None


def weights_together(packs: Sequence[Kernel]) -> list[Kernel]:
    """A network's weights are packed in a launch or a few, unless all the copies at once would take much memory."""
    small = [x for x in packs if x.col is None and not x.parts and x.row.extent.hint <= LARGEST_WEIGHT]
    if len(small) < FEWEST_WEIGHTS or sum(tensor.nbytes for x in small for tensor in x.outputs) > MOST_PACKED_BYTES:
        return []
    launches = -(-len(small) // MOST_WEIGHTS)
    return [_joined(small[len(small) * n // launches : len(small) * (n + 1) // launches]) for n in range(launches)]


def _is_small(kernel: Kernel) -> bool:
    return kernel.row.extent.hint <= SMALL


def _has_contiguous_rows(kernel: Kernel) -> bool:
    assert kernel.col
    is_strided = any(abs(offset.stride(kernel.col)) > 1 for offset in kernel.offsets)
    return kernel.col.extent.hint % 4 == 0 and not is_strided


def _points(axes: Sequence[Axis]) -> Poly:
    return product(axis.extent for axis in axes)


def _as_nest(kernel: Kernel) -> _Nest | None:
    """A flat kernel over the dimensions of its first result again."""
    tensor, value = kernel.stores[0].tensor, kernel.stores[0].value
    ordered = tensor.axes if isinstance(value, Put) else [tensor.axes[dim] for dim in tensor.order]
    axes = tuple(axis for axis in ordered if axis.extent is not ONE)
    if _points(axes) is not kernel.row.extent:
        return None
    flat = flatten(map(position, axes), (axis.extent for axis in axes))
    return _Nest(axes, tuple(store.substitute({kernel.row: flat}) for store in kernel.stores))


def _split_at_cat(nest: _Nest, whole: set[Poly]) -> list[_Nest]:
    """One nest for each side of a concatenation along an outer axis, unless that axis has an extent in `whole`."""
    guards = [guard for choice in find(Within, *(store.value for store in nest.stores)) for guard in choice.guards]
    for axis in (axis for axis in nest.axes[:-1] if axis.extent not in whole):
        for first in (guard + axis.poly + 1 for guard in guards):
            second = unnamed(axis.extent) - first
            if not first.axes and (first - 1).never_negative() and (second - 1).never_negative():
                return [_piece(nest, axis, first, 0), _piece(nest, axis, second, first)]
    return [nest]


def _piece(nest: _Nest, axis: Axis, length: Poly, start: Poly | int) -> _Nest:
    shorter = replace(axis, extent=length)
    axes = (shorter if own is axis else own for own in nest.axes)
    return _Nest(tuple(x for x in axes if x.extent is not ONE), nest.substituted({axis: position(shorter) + start}))


def _matches(wanted: Sequence[Axis], nest: _Nest) -> dict[Axis, Axis]:
    """For each of `wanted`, a different outer axis of `nest` with the same extent, where there is one."""
    matches: dict[Axis, Axis] = {}
    for axis in wanted:
        if match := next((x for x in nest.axes[:-1] if x.extent is axis.extent and x not in matches.values()), None):
            matches[axis] = match
    return matches


def _common_axes(nests: Sequence[_Nest]) -> list[Axis]:
    common = list(nests[0].axes[:-1])
    for nest in nests[1:]:
        common = list(_matches(common, nest))
    return common


def _tiled(nest: _Nest, col: Axis, batch: Axis, common: list[Axis]) -> Kernel:
    """The axes that match `common` become the digits of `batch`, the last becomes `col`, and the others the rows."""
    values = {nest.axes[-1]: col.poly}
    values |= zip(_matches(common, nest).values(), unflatten(batch.poly, (x.extent for x in common)), strict=True)
    rows = [axis for axis in nest.axes if axis not in values]
    row = TileAxis("row", _points(rows))
    values |= zip(rows, unflatten(position(row), (axis.extent for axis in rows)), strict=True)
    return Kernel(row, col, nest.substituted(values), (batch,) * bool(common))


def _joined(parts: Sequence[Kernel]) -> Kernel:
    tallest = max(parts, key=lambda part: (len(part.batch), part.row.extent.hint))
    return Kernel(tallest.row, tallest.col, tuple(store for part in parts for store in part.stores), parts=tuple(parts))

"""Reductions in two stages: partial results from many programs, then a small reduction of those."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

from kernelpro.compiler.ir.expr import (
    Dot,
    Expr,
    Index,
    Kind,
    Load,
    Position,
    Reduce,
    Tensor,
    axes_for,
    cast,
    constant,
    open_guards,
    substitute,
)
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, Axis, Poly, Symbol, flatten, named, poly, product, unflatten
from kernelpro.compiler.ir.kernel import Kernel, RowGroup, Store, TileAxis
from kernelpro.compiler.ir.reduction_kinds import FIELDS, combined
from kernelpro.compiler.ir.runs import is_dequantised
from kernelpro.compiler.ir.sizes import Sizes
from kernelpro.compiler.ir.traversal import find, guarded, rewrite, runs_along, within

WORTH_SPLITTING = 32768  # elements that one program would reduce
SMALLEST_PART = 8192
STRIDED_ROWS = 32  # that a program takes when rows, not columns, lie side by side in memory
WIDEST_SUMMED = 8192  # columns whose sums a program holds in registers beside a row
FEW_TOKENS = 64  # rows of a matmul whose time is that of reading its weights
LARGE_WEIGHT = 1 << 22  # elements
WORTH_A_LAUNCH = 8192  # terms of a convolution's sum. Split, it gathers no statistics, which costs a norm a launch.
CHANNEL_STEP = 32  # of a convolution along K
MANY_RESULTS = 512  # of a reduction, so that it fills the chip although a program takes many side by side
LEAST_GROUP = 16  # rows; with fewer, the partial sums are much of the traffic


@dataclass(frozen=True)
class Partials:
    """`finish` gives a field of the whole reduction, from the tensor that wants it."""

    tensors: list[Tensor]
    finish: Callable[[Tensor, Reduce], Expr]


def _finished(whole: Reduce, over: tuple[Axis, ...], parts: list[Expr]) -> Expr:
    def reduce(kind: Kind, value: Number) -> Number:
        return Number(Reduce(kind, 0, over, value.expr, (), "across", whole.size))

    return combined(whole.kind, list(map(Number, parts)), reduce)[whole.field].expr


def _partial(like: Tensor, name: str, axes: tuple[Axis, ...], body: Expr) -> Tensor:
    shape = tuple(axis.extent for axis in axes)
    return Tensor(
        f"partial_{name}",
        shape,
        body.dtype,
        tuple(range(len(axes))),
        axes,
        body,
        label=like.label,
        layer=like.layer,
        function=like.function,
        is_partial=True,
    )


def split_reduction(tensor: Tensor, whole: Reduce, programs: int) -> Partials | None:
    """For a reduction with too few rows to fill the chip."""
    length = product(axis.extent for axis in whole.over)
    rows = 1 if runs_along(find(Load, whole.body), whole.over) else min(STRIDED_ROWS, tensor.numel.hint)
    work, busy = rows * length.hint, -(-tensor.numel.hint // rows)
    if work <= WORTH_SPLITTING or 2 * busy > programs or (whole.body.has_loop and not _only_windows(whole.body)):
        return None
    count = poly(min(-(-programs // busy), work // SMALLEST_PART))
    step = 1024 // rows if rows in (1, STRIDED_ROWS) else 64  # whole steps of the loop, and aligned loads
    each = named(length.ceil_div(count * step)) * step
    part, inner = Axis("split", count), Axis("r", each)
    place = part.poly * each + inner.poly
    values = dict(zip(whole.over, unflatten(place, (axis.extent for axis in whole.over)), strict=True))
    guards: Index = (length - 1 - place,)
    body = guarded(substitute(whole.body, values), guards)
    guards += tuple(guard.substitute(values) for guard in whole.guards)
    tensors = []
    for number, name in enumerate(FIELDS[whole.kind]):
        value = Number(Reduce(whole.kind, number, (inner,), body, guards, "across", (tensor.numel * count).hint))
        is_index = number == 1 and whole.kind in ("argmax", "argmin")
        tensors.append(
            _partial(tensor, name, (part, *tensor.axes), (value + part.poly * each if is_index else value).expr)
        )
    over = Axis("r", count)
    return Partials(
        tensors, lambda user, field: _finished(field, (over,), [x[over.poly, *user.index] for x in tensors])
    )


def sum_down_rows(tensor: Tensor, whole: Reduce, sizes: Sizes, programs: int) -> tuple[Kernel, Partials] | None:
    """Column sums by programs that take whole rows, so that they can share a kernel with the work along those rows.

    A weight's gradient then costs no pass of its own. `programs` is for rows of `WIDEST_SUMMED`.
    """
    axes = tuple(axis for axis in tensor.axes if axis.extent is not ONE)
    length, width = product(axis.extent for axis in whole.over), tensor.numel
    if whole.kind != "sum" or whole.guards or whole.body.has_loop or not axes or width.hint > WIDEST_SUMMED:
        return None
    if length.hint < 4 * LEAST_GROUP or runs_along(find(Load, whole.body), whole.over):
        return None
    most = max(1, programs * WIDEST_SUMMED // max(width.hint, 1024))
    count = min(-(-length.hint // LEAST_GROUP), most)
    formula = f"min(cdiv({{}}, {LEAST_GROUP}), {most})"
    group = RowGroup("row_group", sizes.symbol(Symbol("row_groups", count, formula, (length,), is_positive=True)))
    row, col = TileAxis("row", length), TileAxis("col", width)
    places = dict(zip(whole.over, unflatten(row.poly, (axis.extent for axis in whole.over)), strict=True))
    places |= zip(axes, unflatten(col.poly, (axis.extent for axis in axes)), strict=True)
    value = Reduce("sum", 0, (row,), substitute(whole.body, places), (), "down", 0)
    partial = replace(_partial(tensor, "sums", axes_for((group.extent, width)), value), body=None)
    over = Axis("r", group.extent)

    def finish(user: Tensor, field: Reduce) -> Expr:
        return _finished(field, (over,), [partial[over.poly, flatten(user.index, user.shape)]])

    return Kernel(row, col, (Store(partial, (group.poly, col.poly), value),)), Partials([partial], finish)


def _only_windows(body: Expr) -> bool:
    return not find(Dot, body) and all(loop.how == "window" for loop in find(Reduce, body))


def few_tokens(kernel: Kernel) -> Poly | None:
    """The number of rows, if the example's are a step of decoding and another call's may be a whole prompt."""
    rows = kernel.row.extent
    if not kernel.dots or not kernel.col or rows.is_constant or rows.hint > FEW_TOKENS:
        return None
    if kernel.groups or kernel.spans_columns or kernel.row_tile or any(dot.taps for dot in kernel.dots):
        return None
    weights = [load for dot in kernel.dots for load in find(Load, dot.right)]
    return rows if any(load.tensor.numel.hint >= LARGE_WEIGHT for load in weights) else None


def _parts_of_sum(dot: Dot, kernel: Kernel, cores: int, programs_per_core: int) -> int:
    assert kernel.col
    sides, depth = (kernel.row.extent.hint, kernel.col.extent.hint), dot.inner.extent.hint
    if not dot.taps and min(sides) <= FEW_TOKENS and any(is_dequantised(dot, side) for side in dot.operands()):
        # Unpacking takes most of the time, and only several programs on a multiprocessor hide each other's waits.
        wanted = -(-cores * programs_per_core // (kernel.points * -(-max(sides) // 64)))
        most = depth // max(512, 32 * min(sides))  # or the partial sums are much of the traffic
        return min(1 << (wanted - 1).bit_length(), 1 << most.bit_length() >> 1)
    tiles = kernel.points * prod(-(-side // 128) for side in sides)
    if dot.taps:  # a convolution shares out its channels; whole, it would take tiles of 64 x 64
        tiles = kernel.points * prod(-(-side // 64) for side in sides)
        most = depth * prod(tap.extent.hint for tap in dot.taps) * programs_per_core // WORTH_A_LAUNCH
        count = 1 << min(cores // tiles, most, depth // CHANNEL_STEP).bit_length() >> 1
        return count if count >= 4 and not any(x.axes for x in dot.counts) else 1
    count = min(cores // tiles, depth // 1024)
    return count if count >= 3 else 1


def split_k(
    tensor: Tensor, dot: Dot, kernel: Kernel, sizes: Sizes, cores: int, programs_per_core: int
) -> Partials | None:
    """For a matmul with a long sum and too few tiles."""
    if (count := _parts_of_sum(dot, kernel, cores, programs_per_core)) < 2:
        return None
    parts = poly(count)
    if tokens := few_tokens(kernel):
        formula = f"({count} if {{}} <= {4 * FEW_TOKENS} else 1)"
        parts = sizes.symbol(Symbol("splits", count, formula, (tokens,), is_positive=True))
    step = CHANNEL_STEP if dot.taps else 128
    each = named(dot.inner.extent.ceil_div(parts * step)) * step
    part, inner = Axis("split", parts), Axis("k", each)
    place = part.poly * each + inner.poly
    guards = [dot.inner.extent - 1 - place]
    left, right = (within(guards, substitute(x, {dot.inner: place}), constant(0, x.dtype)) for x in dot.operands())
    body = Dot(dot.taps, dot.counts, inner, left, right, dot.operand_type, dot.precision, dot.size * count)
    partial = _partial(tensor, "matmul", (part, *tensor.axes), body)
    over = Axis("split", poly(count))  # a literal, so that the loop is unrolled and its loads wait together
    made = open_guards([parts - 1 - over.poly])

    def finish(user: Tensor, _: Reduce) -> Expr:
        return Reduce("sum", 0, (over,), guarded(partial[over.poly, *user.index], made), made, "window", dot.size)

    return Partials([partial], finish)


def epilogue_dims(whole: Reduce, producer: Expr) -> tuple[Load, frozenset[int]] | None:
    """If `whole` reduces one tensor that a matmul makes: its load, and the dimensions that are the matmul's rows."""
    read = find(Load, whole.body)
    if len(read) != 1 or whole.guards or read[0].guards or whole.body.has_loop or find(Position, whole.body):
        return None
    (load,), rows = read, {axis for dot in find(Dot, producer) for axis in dot.left.axes}
    dims: frozenset[int] = frozenset()
    for axis in whole.over:  # it may run over several dimensions, as after `flatten(2)`
        own = [dim for dim, place in enumerate(load.index) if axis in place.axes]
        shape = [load.tensor.shape[dim] for dim in own]
        is_whole = product(shape) is axis.extent and tuple(load.index[dim] for dim in own) == unflatten(
            axis.poly, shape
        )
        dims |= set(own) if is_whole and rows.issuperset(load.tensor.axes[dim] for dim in own) else set()
    return (load, dims) if dims and whole.kind in ("sum", "max", "min", "moments", "softmax") else None


def reduce_in_epilogue(
    kernel: Kernel, tensor: Tensor, whole: Reduce, load: Load, dims: frozenset[int]
) -> tuple[Kernel, Partials]:
    """Reduce each tile down its rows in the epilogue that makes it, which saves reading the tensor back."""
    made = kernel.stores[0]
    height = Symbol("block_m", 128, "")  # a guess, until the schedule gives the number of tiles
    row_tile = kernel.row_tile or Axis("row_tile", named(kernel.row.extent.ceil_div(height.poly)))
    summed = frozenset().union(*(made.index[dim].axes for dim in dims))
    parts = [*(axis for axis in (*kernel.batch, *kernel.phases) if axis in summed), row_tile]
    count = product(axis.extent for axis in parts)

    def others(index: Index) -> Index:
        return tuple(place for dim, place in enumerate(index) if dim not in dims)

    body = rewrite(whole.body, lambda expr: cast(made.value, whole.body.dtype) if expr is load else expr)
    place = flatten((axis.poly for axis in parts), (axis.extent for axis in parts))
    shape, index, stores = others(load.tensor.shape), others(made.index), []
    columns = [dim for dim, x in enumerate(index) if kernel.col in x.axes]
    # Side by side, a tile's results take one store. But few programs would be left to finish those of a batch norm.
    is_by_image = len(columns) < len(shape) and whole.size >= MANY_RESULTS
    order = tuple(sorted(range(len(shape) + 1), key=lambda dim: is_by_image and dim in columns))
    of_columns = tuple(guard for guard in made.guards if guard.axes == {kernel.col})
    for number, name in enumerate(FIELDS[whole.kind]):
        value = Reduce(whole.kind, number, (kernel.row,), body, made.guards, "down", 0)
        partial = replace(_partial(tensor, name, axes_for((*shape, count)), value), body=None, order=order)
        stores.append(Store(partial, (*index, place), value, of_columns))
    part = Axis("r", count)

    def finish(user: Tensor, field: Reduce) -> Expr:
        (read,) = find(Load, field.body)
        rest = tuple(axis for axis in field.over if not any(axis in read.index[dim].axes for dim in dims))
        return _finished(field, (*rest, part), [store.tensor[*others(read.index), part.poly] for store in stores])

    extended = replace(kernel, stores=(*kernel.stores, *stores), row_tile=row_tile)
    return extended, Partials([store.tensor for store in stores], finish)

"""Split attention's keys over several programs, when its queries cannot fill the chip."""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelpro.compiler.ir.chains import NO_SINK, Attend, block_for
from kernelpro.compiler.ir.expr import Expr, Kind, Position, Reduce, Tensor, axes_for
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import Axis, named, poly
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.reduction_kinds import FIELDS, combined, rescaling
from kernelpro.compiler.ir.tiling import pointwise, tile

LONGEST_STEP = 128  # keys; parts begin at multiples of it, so no step runs from one part into the next
SHORTEST_PART = 256
PART_STEPS = 2  # take about as long as writing a part's result and reading it again


def attention_height(kernel: Kernel) -> int:
    """Two warp groups of 64 rows each; one where fp32 operands take twice the registers."""
    return min(block_for(kernel.row.extent.hint), 64 if kernel.dots[0].operand_type == torch.float32 else 128)


def _for_whole_waves(tiles: int, cores: int, keys: int) -> int:
    """192 tiles take two waves on 132 cores. In two parts each, they take three waves that are half as long."""

    def steps(count: int) -> int:
        return -(-tiles * count // cores) * (-(-keys // (count * LONGEST_STEP)) + PART_STEPS * (count > 1))

    return min(range(1, 5), key=steps)


def split_keys(
    tensor: Tensor, whole: Attend, kernel: Kernel, cores: int, per_core: int
) -> tuple[list[Kernel], Expr] | None:
    """A kernel in which each part attends to its own keys, and the whole as their results weighted by their shares.

    If the statistics are saved, a second kernel combines those of the parts.
    """
    height, length = attention_height(kernel), whole.over.extent
    tiles = kernel.points * -(-kernel.row.extent.hint // height)
    # A tall tile fills a core by itself. Short ones wait on memory, so a core takes several.
    count = min(cores * per_core // (4 if height >= 64 else 1) // tiles, length.hint // SHORTEST_PART)
    count = max(count, _for_whole_waves(tiles, cores, length.hint) if height >= 64 and per_core >= 4 else 1)
    if count < 2:
        return None
    part = Axis("split", poly(count))
    each = named(length.ceil_div(count * LONGEST_STEP)) * LONGEST_STEP
    own = whole.replace(first=part.poly * each, stop=part.poly * each + each, empty_is_zero=True, saved=(), place=())
    if whole.sink is not NO_SINK:
        own = own.replace(sink=where(Number(Position(part.poly)).eq(0), Number(whole.sink), NO_SINK).expr)
    axes = (part, *tensor.axes)
    shape = tuple(axis.extent for axis in axes)
    results = Tensor(
        "partial_result", shape, torch.float32, tuple(range(len(axes))), axes, own, label=tensor.label, is_partial=True
    )
    if not (staged := tile(results, own)):
        return None
    (store,), (attend,) = staged.stores, staged.chains
    assert isinstance(attend, Attend)
    rows = [dim for dim, axis in enumerate(axes) if axis is part or axis in whole.score.axes]
    sizes, index = tuple(shape[dim] for dim in rows), tuple(store.index[dim] for dim in rows)
    maxima, sums = (
        Tensor(
            f"partial_{name}",
            sizes,
            torch.float32,
            tuple(range(len(rows))),
            axes_for(sizes),
            label=tensor.label,
            is_partial=True,
        )
        for name in FIELDS["softmax"]
    )
    statistics = (Store(maxima, index, attend.with_field(1)), Store(sums, index, attend.with_field(2)))

    split = Axis("split", part.extent)
    point = (split.poly, *tensor.index)
    part_max, part_sum = (Number(x[(point[dim] for dim in rows)]) for x in (maxima, sums))

    def over_parts(kind: Kind, term: Number) -> Number:
        return Number(Reduce(kind, 0, (split,), term.expr, (), "window", tensor.numel.hint))

    largest, total = combined("softmax", [part_max, part_sum], over_parts)
    result = over_parts("sum", part_sum * rescaling(part_max, largest) * results[point]) / total
    result = where(total.eq(0), 0, result) if whole.empty_is_zero else result
    kernels = [replace(staged, stores=(store, *statistics))]
    if whole.saved:
        saved = [Store(x, whole.place, y.expr) for x, y in zip(whole.saved, (largest, 1 / total), strict=True)]
        kernels.append(pointwise(saved, [axes[dim] for dim in rows[1:]]))
    return kernels, result.expr

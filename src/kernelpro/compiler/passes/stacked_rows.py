"""Convolutions with few output channels: several rows of the image stand side by side in a tile's columns.

Such a convolution spends its time loading each input once for every tap. Here a row of the input is loaded once for
all the output rows that it reaches. Each output row then selects the products that are its own, so no NaN spreads.
Before a pool, the rows are the two of its window, and neighbouring columns are then pooled.
"""

from __future__ import annotations

from dataclasses import replace

from kernelpro.compiler.ir.expr import Dot, Index, Load, Reduce, Tensor, axes_for, in_range, position, substitute
from kernelpro.compiler.ir.index import ONE, Axis, Poly, poly, product
from kernelpro.compiler.ir.program import Program, live_tensors, sources
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.ir.windows import SMALLEST_STEP, Convolution, ImplicitGemm, PoolPosition, Tap, Window

MOST_COLUMNS = 64  # of a tile that has two accumulators
LEAST_SAVING = 1.45  # times fewer loads of the input
MOST_OVERHANG = 1.2  # rows of all stacks, over those of the image
LEAST_ROWS = 1 << 17  # of the matmul afterwards, so that tall tiles still fill the chip


def stack_rows(program: Program) -> None:
    if not program.convolutions or program.gradients:
        return
    live = live_tensors(program)
    for tensor in (x for x in live if x in program.convolutions and isinstance(x.body, Dot)):
        gemm, users = program.convolutions[tensor], _users_with_loops(tensor, live)
        if gemm.precision != "tf32" or any(window.stride is not ONE for window in gemm.conv.windows):
            continue
        stacks = _stacks(gemm, tensor)
        if not any(isinstance(user.body, Reduce) for user in users):  # it could no longer go into the epilogue
            if stacks and gemm.conv.inputs.hint >= SMALLEST_STEP:
                _stack(program, tensor, gemm, *stacks[0])
        elif len(users) == 1 and _is_long_and_narrow(gemm.conv):
            (pool,) = users
            for dim in (dim for dim, count in stacks if count == 2):
                if body := _over_pairs(pool, tensor, 2 + dim):
                    pool.body = body
                    _stack(program, tensor, gemm, dim, 2)
                    break


def _stacks(gemm: ImplicitGemm, tensor: Tensor) -> list[tuple[int, int]]:
    """A dimension of the window other than the last, and how many outputs to take along it. The best is first."""
    conv, savings = gemm.conv, {}
    for dim, window in enumerate(conv.windows[:-1]):
        taps, size = window.taps.hint, tensor.shape[2 + dim].hint
        for count in (2, 4, 8) if window.dilation is ONE else ():
            has_rows = tensor.numel.hint // (tensor.shape[1].hint * count) >= LEAST_ROWS
            stacks = -(-size // count)
            if has_rows and stacks * count <= MOST_OVERHANG * size and count * conv.outputs.hint <= MOST_COLUMNS:
                savings[dim, count] = taps * size / ((count + taps - 1) * stacks)
    return sorted((x for x in savings if savings[x] >= LEAST_SAVING), key=savings.__getitem__, reverse=True)


def _is_long_and_narrow(conv: Convolution) -> bool:
    """A pool takes a third accumulator, for which a wider tile has no room, and which a shorter sum does not repay."""
    return conv.outputs.hint <= 16 and conv.inputs.hint >= (8 if len(conv.windows) == 3 else 32)


def _users_with_loops(tensor: Tensor, live: list[Tensor]) -> list[Tensor]:
    """Those that read it, or something that is made of it element by element."""
    reached, found = {tensor}, []
    for user in (x for x in live if not reached.isdisjoint(sources(x))):
        if user.body is None or user.body.has_loop:
            found.append(user)
        else:
            reached.add(user)
    return found


def _over_pairs(pool: Tensor, convolution: Tensor, dim: int) -> Reduce | None:
    """For a pool that takes two rows at a time along `dim`: the same, with those two as its outermost loop."""
    whole = pool.body
    if not isinstance(whole, Reduce) or whole.how != "window" or len(loads := find(Load, whole)) != 1:
        return None
    if loads[0].tensor.shape != convolution.shape or len(pool.shape) != len(convolution.shape):
        return None
    tap = (loads[0].index[dim] - pool.index[dim] * 2).atom
    if tap not in whole.over or tap.extent is not poly(2) or any(tap in guard.axes for guard in whole.guards):
        return None
    place, others = PoolPosition("position", tap.extent), tuple(axis for axis in whole.over if axis is not tap)
    body = substitute(whole.body, {tap: place.poly})
    body = Reduce(whole.kind, 0, others, body, whole.guards, "window", 2 * whole.size) if others else body
    return Reduce(whole.kind, 0, (place,), body, (), "window", whole.size)


def _tap(window: Window, transposed: bool, count: int, output: Poly, row: Poly) -> Tap:
    """Of the `count + taps - 1` input rows of a stack, that at `row`. Its weight may be out of range."""
    first, place = output // count * count, output % count
    if transposed:
        source, weight = first + window.padding - window.taps + 1 + row, place + window.taps - 1 - row
    else:
        source, weight = first - window.padding + row, row - place
    return Tap(source, in_range(source, window.size), weight, ONE)


def _stack(program: Program, tensor: Tensor, gemm: ImplicitGemm, dim: int, count: int) -> None:
    window = gemm.conv.windows[dim]
    row = Axis("input_row", window.taps + count - 1)

    def tap(index: Index, row: Poly) -> Tap:
        return _tap(window, gemm.conv.transposed, count, index[2 + dim], row)

    shape = (row.extent, *tensor.shape)
    axes = axes_for(shape)
    step, *index = map(position, axes)
    body = gemm.element(tuple(index), product(shape).hint, {dim: tap(tuple(index), step)})
    terms = replace(tensor, name="conv_row", shape=shape, axes=axes, order=tuple(range(len(shape))), body=body)
    reaches = in_range(tap(tensor.index, row.poly).weight, window.taps)
    tensor.body = Reduce("sum", 0, (row,), terms[row.poly, *tensor.index], reaches, "window", tensor.numel.hint)
    program.tensors.insert(program.tensors.index(tensor), terms)
    del program.convolutions[tensor]

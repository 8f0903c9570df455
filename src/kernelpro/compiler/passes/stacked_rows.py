"""Convolutions with few output channels: several rows of the image stand side by side in a tile's columns.

Such a convolution spends its time loading each input once for every tap. Here a row of the input is loaded once for
all the output rows that it reaches. Each output row then selects the products that are its own, so no NaN spreads.
"""

from __future__ import annotations

from dataclasses import replace

from kernelpro.compiler.ir.expr import Dot, Index, Reduce, Tensor, axes_for, in_range, position, taps_for
from kernelpro.compiler.ir.index import ONE, Poly, product
from kernelpro.compiler.ir.program import Program, live_tensors, sources
from kernelpro.compiler.ir.windows import SMALLEST_STEP, ImplicitGemm, Tap, Window

MOST_COLUMNS = 64  # of a tile that has two accumulators
LEAST_SAVING = 1.45  # times fewer loads of the input
MOST_OVERHANG = 1.2  # rows of all stacks, over those of the image
LEAST_ROWS = 1 << 17  # of the matmul afterwards, so that tall tiles still fill the chip


def stack_rows(program: Program) -> None:
    if not program.convolutions or program.gradients:
        return
    live = live_tensors(program)
    for tensor in (x for x in live if x in program.convolutions and isinstance(x.body, Dot)):
        gemm = program.convolutions[tensor]
        if (found := _best_stack(gemm, tensor)) and not _is_pooled(tensor, live):
            _stack(program, tensor, gemm, *found)


def _best_stack(gemm: ImplicitGemm, tensor: Tensor) -> tuple[int, int] | None:
    """A dimension of the window other than the last, and how many outputs to take along it."""
    conv = gemm.conv
    if conv.inputs.hint < SMALLEST_STEP or gemm.precision != "tf32" or any(w.stride is not ONE for w in conv.windows):
        return None
    savings = {}
    for dim, window in enumerate(conv.windows[:-1]):
        taps, size = window.taps.hint, tensor.shape[2 + dim].hint
        for count in (2, 4, 8) if window.dilation is ONE else ():
            has_rows = tensor.numel.hint // (tensor.shape[1].hint * count) >= LEAST_ROWS
            stacks = -(-size // count)
            if has_rows and stacks * count <= MOST_OVERHANG * size and count * conv.outputs.hint <= MOST_COLUMNS:
                savings[dim, count] = taps * size / ((count + taps - 1) * stacks)
    best = max(savings, key=savings.__getitem__, default=None)
    return best if best and savings[best] >= LEAST_SAVING else None


def _is_pooled(tensor: Tensor, live: list[Tensor]) -> bool:
    """Or reduced: a tile's reductions run down its rows or across all its columns, and could no longer be fused."""
    reached = {tensor}
    for user in (x for x in live if x.body is not None and not reached.isdisjoint(sources(x))):
        if isinstance(user.body, Reduce):
            return True
        reached.update([] if user.body is None or user.body.has_loop else [user])
    return False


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
    (row,) = taps_for([window.taps + count - 1])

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

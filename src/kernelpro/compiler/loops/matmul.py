"""Lower a matmul or a convolution: one loop along K, which carries the accumulator."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

import torch

from kernelpro.compiler.ir.expr import Dot, Expr, Within, cast, constant, substitute
from kernelpro.compiler.ir.index import ONE, Axis, Poly, product, total
from kernelpro.compiler.ir.traversal import find, lies_crosswise, rewrite, uncast
from kernelpro.compiler.loops.ir import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    Binding,
    Carried,
    Carry,
    Final,
    Full,
    Lanes,
    Loop,
    TileDot,
    TileLoad,
    Variable,
    bind,
    integer,
    loop_over,
    named,
    op,
    select,
    transpose,
)
from kernelpro.compiler.loops.values import KernelLowering

Tile = Mapping[Axis, Lanes]  # the lanes of a program's rows and columns


def dot_operand(c: KernelLowering, value: Expr, summed: Axis, dot: Dot, name: str) -> Expr:
    """Zero past the end of the axis that is summed."""
    operand = cast(c.filled(value, [summed], (), constant(0, value.dtype)), dot.operand_type)
    return operand if isinstance(uncast(operand), TileLoad) else named(name, operand)


def lower_matmul(c: KernelLowering, dot: Dot, tile: Tile, transposed: Mapping[Axis, Axis]) -> Expr:
    """`transposed` has the rows as columns and the columns as rows, if operands may be loaded that way round."""
    loop, k_start = _along_k(c, dot, tile)
    across, down = Axis("k", dot.inner.extent), Axis("k_down", dot.inner.extent)
    lanes = (bind(axis, Lanes(k_start, BLOCK_K, dim), masked=True) for axis, dim in ((across, 1), (down, 0)))
    operands = []
    for side, outer, is_left in ((dot.left, c.kernel.row, True), (dot.right, c.kernel.col, False)):
        assert outer
        is_transposed = outer in transposed and lies_crosswise(side, *(outer, dot.inner)[:: 1 if is_left else -1])
        k = across if is_left != is_transposed else down
        places = {dot.inner: k.poly} | ({outer: transposed[outer].poly} if is_transposed else {})
        operand = dot_operand(c, substitute(side, places), k, dot, "a" if is_left else "b")
        operands.append(transpose(operand) if is_transposed else operand)
    acc = Variable("acc", torch.float32)
    left, right = operands
    summed = TileDot(left, right, Carried(acc, loop.scope), dot.precision)
    carry = Carry(acc, Full((BLOCK_M, BLOCK_N), constant(0, torch.float32)), summed)
    return Final(loop.replace(bindings=(*loop.bindings, *lanes), carries=(carry,)), acc)


def _along_k(c: KernelLowering, dot: Dot, tile: Tile) -> tuple[Loop, Expr]:
    """One flat loop over the taps and K, since Triton pipelines only the innermost; and where its step starts in K."""
    pairs = zip(dot.taps, dot.counts, strict=True)
    taps = [(axis, count) for axis, count in pairs if count is not ONE or axis.extent is not ONE]
    if not taps:
        k_start = Axis("k_start", dot.inner.extent)
        return loop_over(k_start, 0, _needed_length(c, dot, tile), BLOCK_K), integer(k_start)
    counts = [named("taps", integer(count)) if count.axes else integer(count) for _, count in taps]
    blocks = named("k_blocks", op("quot", op("sub", op("add", dot.inner.extent, BLOCK_K), 1), BLOCK_K))
    step = Axis("step", ONE)
    rest, bindings = op("quot", step, blocks), list[Binding]()
    for (axis, _), count in reversed(list(zip(taps, counts, strict=True))):
        # The pipeline works out its first addresses even for a loop of no steps.
        divisor = op("maximum", count, 1) if count.axes else count
        bindings.append(bind(axis, rest if axis is taps[0][0] else op("rem", rest, divisor)))
        rest = op("quot", rest, divisor)
    fixed = product(count for _, count in taps if not count.axes)
    factors = [*(count for count in counts if count.axes), *[integer(fixed)] * (fixed is not ONE), blocks]
    steps = reduce(lambda a, b: op("mul", a, b), factors)
    return loop_over(step, 0, steps, bindings=bindings), named("k_start", op("mul", op("rem", step, blocks), BLOCK_K))


def _needed_length(c: KernelLowering, dot: Dot, tile: Tile) -> Expr:
    """Of the sum: nothing at all for a tile that a mask discards, as below the diagonal of triu(a @ b)."""
    kernel, length = c.kernel, integer(dot.inner.extent)
    if c.has_terms:
        return named("length", select(c.has_terms, length, integer(0)))
    masked = [x for x in kernel.exprs if isinstance(x, Within) and dot in find(Dot, x.inside)]
    if len(masked) != 1 or len(kernel.stores) > 1 or kernel.across or kernel.windows:
        return length
    rest = rewrite(kernel.stores[0].value, lambda x: masked[0].outside if x is masked[0] else x)
    tests = [op("ge", largest, 0) for guard in masked[0].guards if (largest := _largest_in_tile(guard, tile))]
    if dot in find(Dot, rest) or not tests:
        return length
    return named("length", select(reduce(lambda a, b: op("and", a, b), tests), length, integer(0)))


def _largest_in_tile(guard: Poly, tile: Tile) -> Expr | None:
    """None unless the guard is a size plus multiples of the row and the column."""
    rest = guard - total(axis.poly * guard.stride(axis) for axis in tile)
    if rest.axes or not guard.axes:
        return None
    largest = integer(rest)
    for axis, lanes in tile.items():
        if stride := guard.stride(axis):
            first = lanes.start or integer(0)
            last = op("sub", op("add", first, lanes.size), 1)
            edge = named(f"last_{axis.name}", last) if stride > 0 else named(f"first_{axis.name}", first)
            largest = op(
                "add" if stride > 0 else "sub", largest, edge if abs(stride) == 1 else op("mul", edge, abs(stride))
            )
    return largest

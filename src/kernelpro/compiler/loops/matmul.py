"""Lower a matmul or a convolution: one loop along K, which carries the accumulator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch

from kernelpro.compiler.ir.expr import Apply, Dot, Expr, Load, Reduce, Within, cast, constant, substitute
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, poly, product, total
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.runs import is_dequantised, run_sizes
from kernelpro.compiler.ir.scaling import BLOCK_SCALED, LONGEST_FP8_SUM, PROMOTED, block_scale, is_fp8
from kernelpro.compiler.ir.traversal import find, lies_crosswise, matmul_beside, rewrite, uncast, walk
from kernelpro.compiler.loops.divisors import Divisor, essential
from kernelpro.compiler.loops.ir import (
    BLOCK_M,
    BLOCK_N,
    Binding,
    Builtin,
    Carried,
    Carry,
    Final,
    Full,
    Lanes,
    Loop,
    TileDot,
    TileLoad,
    TileReduce,
    Variable,
    bind,
    integer,
    loop_over,
    named,
    op,
    select,
    transpose,
)
from kernelpro.compiler.loops.k_steps import k_blocks, k_step
from kernelpro.compiler.loops.padding import is_finite_on_zeros, with_zero_loads
from kernelpro.compiler.loops.patch_tiles import PatchTile
from kernelpro.compiler.loops.repeats import Repeat
from kernelpro.compiler.loops.tma import as_box
from kernelpro.compiler.loops.values import KernelLowering

Tile = Mapping[Axis, Lanes]  # the lanes of a program's rows and columns
K_STEP = "K_STEP"


@dataclass(frozen=True, eq=False)
class PromotedDot(TileDot):
    """Hopper sums fp8 products with about 14 bits. After so many, their sum is added to the accumulator in float32."""

    every: Expr


def dot_operand(c: KernelLowering, value: Expr, summed: Axis, dot: Dot, name: str) -> Expr:
    """Zero past the end of the axis that is summed."""
    is_widened = is_fp8(uncast(value).dtype) and value.children == (uncast(value),)
    value = uncast(value) if is_widened and dot.operand_type not in (torch.bfloat16, torch.float32) else value
    dtype = value.dtype if is_fp8(value.dtype) and is_fp8(dot.operand_type) else dot.operand_type
    operand = cast(c.filled(value, [summed], (), constant(0, value.dtype)), dtype)
    return operand if isinstance(uncast(operand), TileLoad) else named(name, operand)


def lower_matmul(
    c: KernelLowering,
    dot: Dot,
    tile: Tile,
    transposed: Mapping[Axis, Axis],
    tma: bool = False,
    patch: PatchTile | None = None,
) -> Expr:
    """`transposed` has the rows as columns and the columns as rows, if operands may be loaded that way round."""
    if ZERO in dot.counts or constant(0, torch.float32) is dot.left:  # a phase that no tap of a convolution reaches
        return Full((BLOCK_M, BLOCK_N), constant(0, torch.float32))
    block = k_blocks(c.kernel)[dot]
    sides, ends = _without_padding(dot, tile)
    sides, scales = zip(*(block_scale(dot, side) for side in sides), strict=True)
    loop, k_start = _along_k(c, dot, tile, block)
    loop, end = _with_ends(loop, dot, list(map(c.index, ends)), _step(dot, scales, block))
    across, down = Axis("k", dot.inner.extent), Axis("k_down", dot.inner.extent)
    lanes = (Binding(x.poly, Lanes(k_start, block, dim), op("lt", x, end)) for x, dim in ((across, 1), (down, 0)))
    operands = []
    for side, outer, is_left in zip(sides, (c.kernel.row, c.kernel.col), (True, False), strict=True):
        assert outer
        is_transposed = outer in transposed and lies_crosswise(side, *(outer, dot.inner)[:: 1 if is_left else -1])
        k = across if is_left != is_transposed else down
        places = {dot.inner: k.poly} | ({outer: transposed[outer].poly} if is_transposed else {})
        name = "a" if is_left else "b"
        if _needs_no_select(dot, sides, side, outer):
            padded = with_zero_loads(c.value(substitute(side, places)), k)
            operand = named(name, cast(padded, dot.operand_type))
        else:
            operand = dot_operand(c, substitute(side, places), k, dot, name)
        if tma and dot.taps and isinstance(operand, TileLoad) and outer.extent is not ONE:
            along_k = {dot.inner: Lanes(k_start, block, 1)}
            if not is_left:
                operand = as_box(c, operand, side, {outer: tile[outer]} | along_k, BLOCK_N)
            elif patch:
                operand = as_box(c, operand, substitute(side, {outer: patch.row}), patch.lanes | along_k, BLOCK_M)
        if outer.extent is ONE:
            operand = _as_matrix(operand, is_left)
        operands.append(transpose(operand) if is_transposed else operand)
    acc = Variable("acc", torch.float32)
    left, right = operands
    so_far: Expr = Carried(acc, loop.scope)
    if dot.precision == BLOCK_SCALED:
        factors = [c.value(substitute(scale, {dot.inner: loop.counter})) for scale in scales if scale]
        scaled = _times(TileDot(left, right, None, dot.precision), reduce(_times, factors))
        summed: Expr = Apply("add", (so_far, scaled), torch.float32)
    elif dot.precision == PROMOTED:
        summed = PromotedDot(left, right, so_far, dot.precision, block)
    else:
        summed = TileDot(left, right, so_far, dot.precision)
    carry = Carry(acc, Full((BLOCK_M, BLOCK_N), constant(0, torch.float32)), summed)
    result = Final(loop.replace(bindings=(*loop.bindings, *lanes), carries=(carry,)), acc)
    copied = [dim for dim, axis in enumerate((c.kernel.row, c.kernel.col)) if axis and axis.extent is ONE]
    return named("product", TileReduce("max", result, copied[0])) if copied else result


def whole_sum(kernel: Kernel, dot: Dot, block_k: int) -> list[Binding]:
    """The lanes of all of K, across a tile and down one."""
    block, masked = k_blocks(kernel)[dot], dot.inner.extent.hint < k_step(kernel, dot, block_k)
    sides = (("k", 1), ("k_down", 0))
    return [bind(Axis(name, dot.inner.extent), Lanes(None, block, dim), masked) for name, dim in sides]


def dot_in_one_step(c: KernelLowering, dot: Dot, across: Axis, down: Axis) -> Expr:
    """With no loop along K, a load that the taps of a window or the phases share is hoisted out of their loop."""
    left, right = (
        dot_operand(c, substitute(side, {dot.inner: k.poly}), k, dot, name)
        for side, k, name in zip(dot.operands(), (across, down), "ab", strict=True)
    )
    return named("product", TileDot(left, right, None, dot.precision))


def _needs_no_select(dot: Dot, sides: Sequence[Expr], side: Expr, outer: Axis) -> bool:
    """One of the two operands has to be exactly zero past the end of K."""
    computed = [x for x in sides if is_dequantised(dot, x) and not isinstance(uncast(x), Load)]
    may_be_finite = is_dequantised(dot, side) and side not in computed[1:]
    return may_be_finite and not dot.taps and is_finite_on_zeros(side, outer, dot.inner)


def sum_along_k(c: KernelLowering, total: Reduce) -> Expr:
    """In a loop like that of its matmul, with which `merge_loops` then joins it."""
    dot = matmul_beside(total, c.kernel.dots)
    result = dot and c.value(dot)
    assert dot and isinstance(result, Final)
    loop, sums, zero = result.block, Variable("running_sum", torch.float32), constant(0, torch.float32)
    k = next(x.axis for x in loop.bindings if isinstance(x.value, Lanes) and x.value.dim == 1)
    terms = c.filled(substitute(total.body, {total.over[0]: k.poly}), [k], (), zero)
    first, summed = Full((BLOCK_M, k_blocks(c.kernel)[dot]), zero), (Carried(sums, loop.scope), terms)
    loop = loop.replace(carries=(Carry(sums, first, Apply("add", summed, torch.float32)),))
    return named("row_sum", TileReduce("sum", Final(loop, sums), 1))


def _as_matrix(vector: Expr, is_left: bool) -> Expr:
    """The tensor cores take no vector, so it fills every row or column of its tile."""
    block, one = BLOCK_M if is_left else BLOCK_N, integer(1)
    if not isinstance(vector, TileLoad):
        return Repeat(vector, block, int(not is_left))
    zeros = Full((block, one) if is_left else (one, block), integer(0))
    return vector.replace(address=vector.address.replace(terms=(*vector.address.terms, zeros)))


def _times(first: Expr, second: Expr) -> Expr:
    return Apply("mul", (first, second), first.dtype)


def _without_padding(dot: Dot, tile: Tile) -> tuple[tuple[Expr, ...], list[Poly]]:
    """Where both operands are zero from some k on, as in the last part of a split sum: the operands, and those k."""
    left, right = (
        x.guards if isinstance(x, Within) and x.outside is constant(0, x.dtype) else () for x in dot.operands()
    )
    moving = {dot.inner, *tile}
    ending = [x for x in left if x in right and moving.isdisjoint((x + dot.inner.poly).axes) and not dot.taps]

    def unguarded(expr: Expr) -> Expr:
        if isinstance(expr, Load | Within) and dot.inner in expr.axes:
            kept = tuple(guard for guard in expr.guards if guard not in ending)
            return (
                Load(expr.tensor, expr.index, kept) if isinstance(expr, Load) else expr.rebuild(expr.operands(), kept)
            )
        return expr

    sides = tuple(rewrite(x, unguarded) if ending else x for x in dot.operands())
    return sides, [guard + dot.inner.poly + 1 for guard in ending]


def _step(dot: Dot, scales: Sequence[Expr | None], block: Builtin) -> Builtin:
    """A step lies within one block of scales, so it is shorter than the tile where those blocks are."""
    runs = run_sizes([index for x in walk(*filter(None, scales)) for index in x.indices()], dot.inner)
    sizes = [ONE] if runs is None else [size for size in runs if not size.divided(poly(LONGEST_FP8_SUM))]
    return Divisor(K_STEP, block.name, essential(sizes)) if sizes else block


def _with_ends(loop: Loop, dot: Dot, ends: list[Poly], step: Builtin) -> tuple[Loop, Expr]:
    """The loop, stopping at the first of `ends`; and where the lanes of a step end."""
    end = integer(dot.inner.extent)
    if ends:
        end = named("k_end", reduce(partial(op, "minimum"), map(integer, ends), loop.stop))
        loop = loop.replace(stop=end)
    if isinstance(step, Divisor):
        end = named("step_end", op("minimum", end, op("add", loop.counter, step)))
        loop = loop.replace(step=step)
    return loop, end


def _along_k(c: KernelLowering, dot: Dot, tile: Tile, block: Expr) -> tuple[Loop, Expr]:
    """One flat loop over the taps and K, since Triton pipelines only the innermost; and where its step starts in K."""
    pairs = zip(dot.taps, dot.counts, strict=True)
    taps = [(axis, count) for axis, count in pairs if count is not ONE or axis.extent is not ONE]
    if not taps:
        k_start = Axis("k_start", dot.inner.extent)
        return loop_over(k_start, 0, _needed_length(c, dot, tile), block), integer(k_start)
    counts = [named("taps", integer(count)) if count.axes else integer(count) for _, count in taps]
    blocks = named("k_blocks", op("quot", op("sub", op("add", dot.inner.extent, block), 1), block))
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
    return loop_over(step, 0, steps, bindings=bindings), named("k_start", op("mul", op("rem", step, blocks), block))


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

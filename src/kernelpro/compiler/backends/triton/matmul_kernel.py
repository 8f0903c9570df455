"""The loop of a matmul or a convolution, in Triton."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from kernelpro.compiler.backends.triton.kernel_text import Scope
from kernelpro.compiler.ir.expr import Dot, Expr, Load, Tensor, Within, substitute
from kernelpro.compiler.ir.index import ONE, Axis, Poly, total
from kernelpro.compiler.ir.traversal import find, lies_crosswise, rewrite, uncast
from kernelpro.compiler.wrapper.text import bracketed, unbracketed

if TYPE_CHECKING:
    from kernelpro.compiler.backends.triton.triton_kernel import Writer


@dataclass(frozen=True)
class Matrix:
    """A matmul's operand as TMA sees it: rows as long as the sum."""

    tensor: Tensor
    width: Poly
    is_left: bool


def write_matmul(text: Writer, dot: Dot) -> str:
    result = text.assign("acc", "tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)")
    with _along_sum(text, dot) as (scope, start):
        operands = []
        for side, wish, outer in ((dot.left, "a", text.kernel.row), (dot.right, "b", text.kernel.col)):
            assert outer
            is_transposed = text.transposed_loads and lies_crosswise(
                side, *((outer, dot.inner) if wish == "a" else (dot.inner, outer))
            )
            name, shape = ("k", "[None, :]") if (wish == "a") != is_transposed else ("k_down", "[:, None]")
            axis = Axis(name, dot.inner.extent)
            text.bind(scope, axis, name, f"{start} + tl.arange(0, BLOCK_K){shape}")
            places = {dot.inner: axis.poly} | ({outer: _transposed(text, outer).poly} if is_transposed else {})
            operand = text.operand(substitute(side, places), axis, dot, wish)
            if text.uses_tma:
                _through_tma(text, operand, side, dot, start)
            operands.append(f"tl.trans({operand})" if is_transposed else operand)
        precision = f', input_precision="{dot.precision}"' if dot.operand_type == torch.float32 else ""
        text.write(f"{result} = tl.dot({operands[0]}, {operands[1]}, {result}{precision})")
    return result


def _transposed(text: Writer, axis: Axis) -> Axis:
    """The tile's rows as columns, or its columns as rows."""
    name, shape = ("row_across", "[None, :]") if axis is text.kernel.row else ("col_down", "[:, None]")
    transposed = Axis(name, axis.extent)
    with text.outermost(()) as top:
        text.bind(top, transposed, name, text.spans[axis] + shape)
    return transposed


def _through_tma(text: Writer, name: str, side: Expr, dot: Dot, start: str) -> None:
    """Turn the load just written into the way out for a matrix that TMA cannot take."""
    load, is_left, width = uncast(side), side is dot.left, dot.inner.extent
    along = text.kernel.row if is_left else text.kernel.col
    if (
        not isinstance(load, Load)
        or load.guards
        or dot.taps
        or along is None
        or load.tensor in text.steps.stored_as_fp16
    ):
        return
    first = (load.tensor.offset(load.index) - dot.inner.poly - along.poly * width).divided(width)
    is_matrix = first is not None and first.axes.isdisjoint([dot.inner, text.kernel.row, text.kernel.col])
    if first is None or not is_matrix or load.dtype != dot.operand_type or not load.tensor.numel.divided(width):
        return
    by_pointer = text.scopes[-1].lines.pop()
    matrix = text.names.fresh(f"{load.tensor.name}_tiles")
    text.matrices[matrix] = Matrix(load.tensor, width, is_left)
    row = text.spans[along].partition(" + tl.arange")[0] + (f" + {text.index(first)}" if first.terms else "")
    by_tma = f"{name} = {matrix}.load([{row}, {start}])" + ("" if is_left else ".T")
    text.write(f"if {matrix} is None:", f"    {by_pointer}", "else:", f"    {by_tma}")


def _needed_length(text: Writer, dot: Dot) -> str:
    """Of the sum: nothing at all for a tile that a mask discards, as below the diagonal of triu(a @ b)."""
    length = text.index(dot.inner.extent)
    masked = [x for x in text.kernel.exprs if isinstance(x, Within) and dot in find(Dot, x.inside)]
    if len(masked) != 1 or len(text.kernel.stores) > 1 or text.kernel.across or text.kernel.windows:
        return length
    rest = rewrite(text.kernel.stores[0].value, lambda x: masked[0].outside if x is masked[0] else x)
    if dot in find(Dot, rest):
        return length
    tests = [f"({_at_best_corner(text, guard)} >= 0)" for guard in masked[0].guards if _is_plane(text, guard)]
    return text.assign("length", f"tl.where({unbracketed(' & '.join(tests))}, {length}, 0)") if tests else length


def _is_plane(text: Writer, guard: Poly) -> bool:
    """Whether it is a size plus multiples of the row and the column."""
    sides = [axis for axis in (text.kernel.row, text.kernel.col) if axis]
    return bool(guard.axes) and not (guard - total(axis.poly * guard.stride(axis) for axis in sides)).axes


def _at_best_corner(text: Writer, guard: Poly) -> str:
    """Its largest value in the tile."""
    corner = {}
    for axis, name, block in ((text.kernel.row, "row", "BLOCK_ROWS"), (text.kernel.col, "col", "BLOCK_COLS")):
        if axis and (stride := guard.stride(axis)):
            first = text.spans[axis].rpartition(" + tl.arange")[0] or "0"
            edge = Axis(f"{'last' if stride > 0 else 'first'}_{name}", axis.extent)
            text.scopes[-1].axes[edge] = text.assign(edge.name, f"{first} + {block} - 1" if stride > 0 else first)
            corner[axis] = edge.poly
    return text.index(guard.substitute(corner))


@contextmanager
def _along_sum(text: Writer, dot: Dot) -> Iterator[tuple[Scope, str]]:
    """One flat loop, since Triton pipelines only the innermost."""
    length = text.index(dot.inner.extent)
    taps = [
        (axis, count)
        for axis, count in zip(dot.taps, dot.counts, strict=True)
        if count is not ONE or axis.extent is not ONE
    ]
    if not taps:
        start = text.names.fresh("k_start")
        with text.loop(f"for {start} in range(0, {_needed_length(text, dot)}, BLOCK_K):") as scope:
            yield scope, start
        return
    counts = [text.assign("taps", text.index(count)) if count.axes else text.index(count) for _, count in taps]
    blocks, step = text.assign("k_blocks", f"({length} + BLOCK_K - 1) // BLOCK_K"), text.names.fresh("step")
    with text.loop(f"for {step} in range({' * '.join(map(bracketed, counts))} * {blocks}):") as scope:
        rest = f"{step} // {blocks}"
        for number in reversed(range(len(taps))):
            # The pipeline works out its first addresses even for a loop of no steps.
            divisor = f"tl.maximum({counts[number]}, 1)" if taps[number][1].axes else bracketed(counts[number])
            scope.axes[taps[number][0]] = text.assign("tap", f"{rest} % {divisor}" if number else rest)
            rest = f"{rest} // {divisor}"
        yield scope, f"{step} % {blocks} * BLOCK_K"

"""16-byte accesses at odd sizes.

Triton vectorises an access only if its address is aligned and its mask is the same over the whole vector. At an odd
size neither can be proved. So the blocks at the edges get a masked copy of the code, and the others go unmasked.
"""

from __future__ import annotations

from kernelpro.compiler.ir.expr import Expr, Position, Reduce
from kernelpro.compiler.ir.index import ONE, Axis, Poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.traversal import rewrite
from kernelpro.compiler.loops.ir import (
    Address,
    Binding,
    Block,
    Branch,
    Lanes,
    Loop,
    integer,
    loop_over,
    named,
    nested,
    new_scope,
    op,
)

LINE = 64  # elements: a cache line of the narrowest usual type, so that no request of a warp straddles two
WORTH_PEELING = 1 << 20  # elements
COMMENT = "Compiled twice: away from the edges there is no mask, so accesses are 16 bytes wide at odd sizes too."


def row_start(kernel: Kernel) -> Poly | None:
    """Where each row of the largest tensor begins, if rows are contiguous and every reduction can start before that."""
    assert kernel.col
    wide = [load for load in kernel.loads if {kernel.row, kernel.col} <= load.axes]
    if not wide or kernel.scatters or any(kernel.row not in loop.body.axes for loop in kernel.across):
        return None
    if any(isinstance(loop, Reduce) and loop.kind in ("argmax", "argmin") for loop in kernel.across):
        return None  # a lane before the row's start could win a tie
    load = max(wide, key=lambda load: load.tensor.nbytes)
    start = load.tensor.offset(load.index) - kernel.col.poly
    return start if start.axes == {kernel.row} and start.never_negative() and not load.guards else None


def pays_to_peel(kernel: Kernel, is_looped: bool) -> bool:
    if kernel.col is None:
        is_plain = not (kernel.windows or kernel.scatters or kernel.parts)
        return is_plain and kernel.row.extent.hint % 16 > 0 and kernel.row.extent.hint >= WORTH_PEELING
    is_large = kernel.row.extent.hint * kernel.col.extent.hint >= WORTH_PEELING
    return is_looped and is_large and kernel.col.extent.hint % 4 > 0 and row_start(kernel) is not None


def peel_edges(program: Block, kernel: Kernel) -> Block:
    """For a kernel of which `pays_to_peel` holds."""
    at_edge, axis = Axis("at_edge", ONE), kernel.col or kernel.row

    def rule(block: Expr) -> Expr:
        if not isinstance(block, Block) or not (binding := next((x for x in block.bindings if x.axis is axis), None)):
            return block
        lanes = binding.value
        assert isinstance(lanes, Lanes) and lanes.start
        is_at_edge = op("gt", op("add", lanes.start, lanes.size), axis.extent)
        if isinstance(block, Loop) and kernel.col:
            second_line = integer(LINE) if block.start is integer(0) else op("add", block.start, LINE)
            is_at_edge = op("or", op("lt", lanes.start, second_line), is_at_edge)
            block, binding = _from_aligned_address(block, binding, kernel)
        assert binding.mask
        inside = binding.replace(mask=op("or", binding.mask, op("eq", at_edge, 0)))
        twice = loop_over(at_edge, 0, 2, unroll=True, comment=COMMENT)
        once = Branch(new_scope(), (inside,), (), (), op("eq", is_at_edge, at_edge))
        return nested(block.replace(bindings=tuple(x for x in block.bindings if x.axis is not axis)), twice, once)

    peeled = rewrite(program, rule)
    assert isinstance(peeled, Block)
    return peeled


def _from_aligned_address(loop: Loop, binding: Binding, kernel: Kernel) -> tuple[Block, Binding]:
    """A loop along rows that begins at the aligned address before each, and its columns."""
    begins, col = row_start(kernel), binding.axis
    assert begins and binding.mask
    first, lane = named("row_start", Position(begins)), named("lane", binding.value)
    skew = named("skew", op("to_int32", op("rem", first, LINE)))
    aligned = named("aligned", op("mul", op("quot", first, LINE), LINE))

    def align(expr: Expr) -> Expr:
        is_row = isinstance(expr, Address) and expr.offset is begins + col.poly
        return expr.replace(terms=(aligned, lane)) if isinstance(expr, Address) and is_row else expr

    longer = rewrite(loop.replace(stop=integer(col.extent + LINE - 1)), align)
    assert isinstance(longer, Block)
    return longer, binding.replace(value=op("sub", lane, skew), mask=op("and", op("ge", col, loop.start), binding.mask))

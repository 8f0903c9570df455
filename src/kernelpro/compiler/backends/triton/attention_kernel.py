"""Write attention's loop over the keys: an online softmax, so that the scores never reach memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from kernelpro.compiler.ir.expr import Attend, Expr, Load, Position, constant, substitute
from kernelpro.compiler.ir.index import ZERO, Axis
from kernelpro.compiler.ir.reduction_kinds import lowest
from kernelpro.compiler.loops.attention_mask import is_gathered, pair_loads, shortcut
from kernelpro.compiler.wrapper.text import call_lines

if TYPE_CHECKING:
    from kernelpro.compiler.backends.triton.triton_kernel import Writer

SEARCH_BLOCK = 1024
LONGEST_MASKED_STEP = 64  # keys; a mask's addresses take the registers that a longer step would need


def write_attention(text: Writer, attend: Attend) -> list[str]:
    """The names of the result, the peak and the total."""
    dot, row, col, key = attend.dot, text.kernel.row, text.kernel.col, attend.over
    assert col
    query = text.operand(substitute(dot.left, {dot.inner: col.poly}), col, dot, "query")
    channel = Axis("channel", dot.inner.extent)
    text.bind(text.scopes[-1], channel, "channel", "tl.arange(0, BLOCK_COLS)[:, None]")
    # With one dimension these take a mask's layout, and Triton then works the softmax out in both layouts.
    peak = text.assign("peak", f"tl.full([BLOCK_ROWS, 1], {lowest(torch.float32)!r}, tl.float32)")
    total = text.assign("total", "tl.zeros([BLOCK_ROWS, 1], tl.float32)")
    weighted = text.assign("weighted", "tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)")
    precision = f'"{dot.precision}"' if dot.operand_type == torch.float32 else None

    def steps(first: str, end: str, score: Expr, block: str, is_whole: bool = False) -> None:
        key_down, start = Axis("key_down", key.extent), text.names.of("key_start", "key_start")
        with text.loop(f"for {start} in range({first}, {end}, {block}):") as scope:
            for axis, shape in ((key, "[None, :]"), (key_down, "[:, None]")):
                places = f"{start} + tl.arange(0, {block}){shape}"
                if is_whole:
                    scope.axes[axis] = text.assign(axis.name, places)
                else:
                    text.bind(scope, axis, axis.name, places)
            if text.transposed_loads:  # each key's channels lie side by side
                transposed = substitute(dot.right, {dot.inner: col.poly, key: key_down.poly})
                keys = f"tl.trans({text.operand(transposed, col, dot, 'keys')})"
            else:
                keys = text.operand(substitute(dot.right, {dot.inner: channel.poly}), channel, dot, "keys")
            options = f", input_precision={precision}" if precision else ""
            scope.known[dot] = text.assign("products", f"tl.dot({query}, {keys}{options})")
            for load in pair_loads(score, row, key):
                if is_gathered(load, key) and not text.transposed_loads:
                    scope.known[load] = _gather_along_keys(text, load, key, key_down)
            scores = text.assign("scores", text.filled(score, [key], (), constant(-torch.inf, torch.float32)))
            values = text.operand(substitute(attend.value, {key: key_down.poly}), key_down, dot, "values")
            state = f"{peak}, {total}, {weighted}"
            text.write(*call_lines(f"{state} = attend(", [scores, values, state, *filter(None, [precision])], indent=8))

    first, end, block = text.index(attend.first), _end(text, attend), "BLOCK_K"
    if unmasked := shortcut(attend, row):
        clear = _first_failure(text, attend, unmasked.test, first, end)
        steps(first, clear, unmasked.score, block, is_whole=True)
        first, block, most = clear, text.names.fresh("MASKED_K"), LONGEST_MASKED_STEP
        text.write(f"{block}: tl.constexpr = BLOCK_K if BLOCK_K < {most} else {most}")
    steps(first, end, attend.score, block)
    divisor = f"tl.where({total} == 0, 1.0, {total})" if attend.empty_is_zero else total
    return [text.assign("attended", f"{weighted} / {divisor}"), peak, total]


def _gather_along_keys(text: Writer, load: Load, key: Axis, key_down: Axis) -> str:
    """Triton lays a warp along a gather's first axis. With the queries first, each lane would fetch its own sector."""
    row = text.kernel.row
    row_across = Axis("row_across", row.extent)
    with text.outermost(()) as top:  # rows past the end repeat the last, which takes no registers for a mask
        last = text.index(row.extent - 1)
        top.axes[row_across] = text.assign("row_across", f"tl.minimum({text.spans[row]}, {last})[None, :]")
    transposed = text.value(substitute(load, {row: row_across.poly, key: key_down.poly}))
    text.uses[load] += 1
    return f"tl.trans({transposed})"


def _end(text: Writer, attend: Attend) -> str:
    """One past the last key that any row of the tile can see."""
    length, limits = attend.over.extent, []
    if attend.end is not Position(length):
        own = text.filled(attend.end, attend.end.axes, (), constant(0, attend.end.dtype))
        limits.append(f"tl.max({own})" if text.kernel.row in attend.end.axes else own)
    if attend.first is not ZERO:
        limits.append(text.index(attend.stop))
    end = text.index(length)
    for limit in limits:
        end = f"tl.minimum({limit}, {end})"
    return text.assign("key_end", end)


def _first_failure(text: Writer, attend: Attend, test: Expr, first: str, end: str) -> str:
    """The start of the first block of keys in which `test` does not hold throughout."""
    text.write("# Up to `clear` the mask hides nothing, so the first loop does not read it.")
    clear, key = text.assign("clear", f"tl.cast({end}, tl.int32)"), Axis("sought", attend.over.extent)
    start = text.names.fresh("search_start")
    with text.loop(f"for {start} in range({first}, {end}, {SEARCH_BLOCK}):") as scope:
        text.bind(scope, key, "sought", f"{start} + tl.arange(0, {SEARCH_BLOCK})")
        holds = text.value(substitute(test, {attend.over: key.poly}))
        failing = f"tl.min(tl.where({holds}, {clear}, {scope.axes[key]}))"
        text.write(f"{clear} = tl.minimum({clear}, {failing}.to(tl.int32))")
    rounded = f"{clear} // BLOCK_K * BLOCK_K"
    text.write(f"{clear} = {rounded if attend.first is ZERO else f'tl.maximum({rounded}, {first})'}")
    return clear

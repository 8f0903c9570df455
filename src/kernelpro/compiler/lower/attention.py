"""Find chained matmuls, however they were written: attention, its gradients, and any other of that shape."""

from __future__ import annotations

from collections.abc import Callable

import torch

from kernelpro.compiler.ir.chains import Attend, Chain, block_for
from kernelpro.compiler.ir.expr import Expr, Index, Load, Position, Tensor, cast
from kernelpro.compiler.ir.index import ZERO, Axis, Poly, product
from kernelpro.compiler.ir.tiling import tile
from kernelpro.compiler.ir.traversal import find, uncast
from kernelpro.compiler.lower.context import Context, replaced, supported
from kernelpro.compiler.lower.key_search import skipping_masked_keys
from kernelpro.compiler.lower.scores import Scores, without_copies
from kernelpro.compiler.lower.views import seen_through

Element = Callable[[Index, Poly], Expr]  # at an index of the result, for one key

WIDEST_HEAD_BYTES = 512  # past this the query and the accumulator no longer fit in a program's registers
WEIGHT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Without a softmax, the scores must be this many heads long both ways, and have this many rows to fill the chip.
LEAST_HEADS, LEAST_ROWS = 4, 8192


def chained(c: Context, shape: Index, length: Poly, weight: Element, value: Element) -> Tensor | None:
    """The sum over keys of weight * value in one kernel, if the weights are made from matmuls with short sums."""
    key = Axis("key", length)
    if not c.fusions.attention or not c.structure.chains:
        return None
    dtype = uncast(weight((ZERO,) * len(shape), key.poly)).dtype

    def normalised(index: Index, place: Poly) -> Load:
        (load,) = find(Load, weight(index, place))
        return seen_through(load, lambda tensor, _: tensor not in c.program.softmaxes and tensor.dtype in WEIGHT_TYPES)

    found = normalised((ZERO,) * len(shape), key.poly)
    if softmax := c.program.softmaxes.get(found.tensor):
        others = replaced(found.index, softmax.dim)
        is_along = found.index[softmax.dim] is key.poly and softmax.scores.shape[softmax.dim] is length
        if is_along and not any(key in place.axes for place in others):
            return attended(c, shape, length, normalised, value, dtype)

    def chain(index: Index) -> Chain:
        scores = Scores(c, weight(index, key.poly), key)
        supported(scores.may_be_chained())
        score = scores.inlined()
        values = without_copies(c, value(index, key.poly))
        head = product(axis.extent for axis in values.axes - score.axes).hint
        rows, own = (
            product(axis.extent for axis in axes).hint for axes in (score.axes - {key}, score.axes - values.axes)
        )
        supported(scores.reads_statistics or (rows >= LEAST_ROWS and min(own, length.hint) >= LEAST_HEADS * head))
        return Chain(key, score, values, Position(ZERO), Position(length), ZERO, length)

    return _defined(c, shape, chain, dtype, "matmul")


def attended(
    c: Context, shape: Index, length: Poly, weight: Callable[[Index, Poly], Load], value: Element, dtype: torch.dtype
) -> Tensor | None:
    """As `chained`, for weights that are a softmax along the keys."""
    key = Axis("key", length)
    softmax = c.program.softmaxes[weight((ZERO,) * len(shape), key.poly).tensor]
    is_saving = bool(c.program.graph.gradients) and not c.program.cotangents and softmax.peak not in c.saved
    saved = tuple(
        Tensor(name, softmax.peak.shape, torch.float32, tuple(range(len(softmax.peak.shape))), label="attention")
        for name in ("row_max", "row_scale")[: 2 * is_saving]
    )

    def attend(index: Index) -> Attend:
        pair = weight(index, key.poly).index
        score = Scores(c, cast(softmax.scores[pair], torch.float32), key).inlined()
        keys = Position(ZERO), Position(length), ZERO, length
        place = replaced(pair, softmax.dim, ZERO) if saved else ()
        # Its kernel must come by each row of the softmax exactly once.
        rows = [axis for x in index for axis in x.axes if axis in score.axes]
        supported(not saved or product(axis.extent for axis in rows) is softmax.peak.numel)
        return Attend(
            key, score, without_copies(c, value(index, key.poly)), *keys, 0, softmax.empty_is_zero, saved, place
        )

    if (result := _defined(c, shape, attend, dtype, "attention")) and saved:
        c.saved.update(zip((softmax.peak, softmax.scale), map(c.add, saved), strict=True))
        c.attention[softmax.peak] = result
    return result


def _defined(c: Context, shape: Index, chain: Callable[[Index], Chain], dtype: torch.dtype, name: str) -> Tensor | None:
    """None if the scores are not made from matmuls, or a head is too wide for a tile.

    `dtype` is that of the weights and values; their matmul takes the operand type of the scores', so it must do.
    """
    with c.attempt():
        result = c.define(shape, chain, torch.float32, name)
        body = result.body
        assert isinstance(body, Chain)
        (operand_type, *others) = {dot.operand_type for dot in body.dots}
        supported(not others and (operand_type in (dtype, torch.float32) or c.terms.precision == "half"))
        width = product(axis.extent for axis in body.value.axes - body.score.axes)
        heads = [width, *(dot.inner.extent for dot in body.dots)]
        supported(max(head.hint for head in heads) * operand_type.itemsize <= WIDEST_HEAD_BYTES)
        supported(tile(result, body))
        for head in heads:
            head = c.sizes.equate(head, width) if head.hint == width.hint else head
            c.sizes.require(head, "<=", block_for(head.hint))
            c.program.fixed_sizes.add(head)
        result.label = name
        return skipping_masked_keys(c, result, body)
    return None

"""Find chained matmuls, however they were written: attention, its gradients, and any other of that shape."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import and_

import torch

from kernelpro.compiler.ir.chains import NO_SINK, Attend, Chain, block_for
from kernelpro.compiler.ir.expr import Expr, Index, Load, Position, Tensor, cast
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ZERO, Axis, Poly, product
from kernelpro.compiler.ir.program import Softmax, sources
from kernelpro.compiler.ir.tiling import tile
from kernelpro.compiler.ir.traversal import uncast
from kernelpro.compiler.lower.context import Context, Unsupported, at, replaced, supported
from kernelpro.compiler.lower.key_search import skipping_masked_keys, zero_if_no_key_passes
from kernelpro.compiler.lower.scores import Scores, as_product, loops_of, product_of, without_copies

Element = Callable[[Index, Poly], Expr]  # at an index of the result, for one key

WIDEST_HEAD_BYTES = 512  # past this the query and the accumulator no longer fit in a program's registers
# Without a softmax, the scores must be this many heads long both ways, and have this many rows to fill the chip.
LEAST_HEADS, LEAST_ROWS = 4, 8192


def chained(c: Context, shape: Index, length: Poly, weight: Element, value: Element) -> Tensor | None:
    """The sum over keys of weight * value in one kernel, if the weights are made from matmuls with short sums."""
    key = Axis("key", length)
    if not c.fusions.attention or not c.structure.chains:
        return None
    dtype = uncast(weight((ZERO,) * len(shape), key.poly)).dtype

    if found := as_product(weight((ZERO,) * len(shape), key.poly), c.program.softmaxes):
        (load, factors), softmax = found, c.program.softmaxes[found[0].tensor]
        is_along = load.index[softmax.dim] is key.poly and softmax.scores.shape[softmax.dim] is length
        is_along &= not any(key in place.axes for place in replaced(load.index, softmax.dim))
        is_small = all(x.numel.hint < load.tensor.numel.hint for factor in factors for x in loops_of(c, factor))
        if is_along and is_small and not (factors and c.program.cotangents):
            return _attended(c, shape, softmax, weight, value, dtype)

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


def _attended(
    c: Context, shape: Index, softmax: Softmax, weight: Element, value: Element, dtype: torch.dtype
) -> Tensor | None:
    """As `chained`, for weights that are a softmax along the keys, which may have factors."""
    key = Axis("key", length := softmax.scores.shape[softmax.dim])
    is_wanted = bool(c.program.graph.gradients) or softmax.has_logsumexp
    is_saving = is_wanted and not c.program.cotangents and softmax.peak not in c.saved
    saved = tuple(
        Tensor(name, softmax.peak.shape, torch.float32, tuple(range(len(softmax.peak.shape))), label="attention")
        for name in ("row_max", "row_scale")[: 2 * is_saving]
    )

    def factored(index: Index) -> tuple[Load, list[Expr]]:
        if not (found := as_product(weight(index, key.poly), c.program.softmaxes)):
            raise Unsupported
        return found

    def attend(index: Index) -> Attend:
        load, factors = factored(index)
        pair, factor = load.index, product_of(factors)
        scores = Scores(c, cast(softmax.scores[pair], torch.float32), key)
        score = scores.inlined()
        sink = cast(at(softmax.sink, pair).expr, torch.float32) if softmax.sink else NO_SINK
        supported(all(x.axes <= score.axes and not scores.reads_what_was_overwritten(x) for x in (factor, sink)))
        keys = Position(ZERO), Position(length), ZERO, length
        place = replaced(pair, softmax.dim, ZERO) if saved else ()
        # Its kernel must come by each row of the softmax exactly once.
        rows = [axis for x in index for axis in x.axes if axis in score.axes]
        supported(not saved or product(axis.extent for axis in rows) is softmax.peak.numel)
        flags = softmax.empty_is_zero, softmax.has_logsumexp
        return Attend(
            key, score, without_copies(c, value(index, key.poly)), *keys, 0, factor, sink, *flags, saved, place
        )

    if not (result := _defined(c, shape, attend, dtype, "attention")):
        return None
    if tests := [Number(x) for x in factored(result.index)[1] if x.dtype == torch.bool]:
        zero_if_no_key_passes(c, result, reduce(and_, tests), key)
    if saved:
        c.saved.update(zip((softmax.peak, softmax.scale), map(c.add, saved), strict=True))
        c.attention[softmax.peak] = result
    return result


def store_before_logsumexps(c: Context) -> None:
    """A kernel that stores a softmax's statistics cannot take in work that reads them."""
    for logsumexp, result in c.from_attention.items():
        late, from_result = {logsumexp}, {result}
        for tensor in c.program.tensors:
            if not late.isdisjoint(read := sources(tensor)):
                late.add(tensor)
                c.program.stored.update(x.base for x in read if x in from_result and x.base.body is not None)
            elif not from_result.isdisjoint(read):
                from_result.add(tensor)


def _defined(c: Context, shape: Index, chain: Callable[[Index], Chain], dtype: torch.dtype, name: str) -> Tensor | None:
    """None if the scores are not made from matmuls, or a head is too wide for a tile.

    The weights and values have type `dtype`. Their matmul takes the operand type of the scores' first, which must do.
    """
    with c.attempt():
        result = c.define(shape, chain, torch.float32, name)
        body = result.body
        assert isinstance(body, Chain)
        operand_type, *others = (dot.operand_type for dot in body.dots)
        is_alike = set(others) <= {operand_type} and (operand_type == dtype or c.terms.precision == "half")
        supported(is_alike or operand_type == torch.float32)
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

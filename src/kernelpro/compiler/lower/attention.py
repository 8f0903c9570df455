"""Attention in one pass over the keys, from any matmul, softmax and matmul, however they were written."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from kernelpro.compiler.ir.expr import (
    INDEX,
    Apply,
    Attend,
    Constant,
    Dot,
    Expr,
    Index,
    Kind,
    Load,
    Position,
    Reduce,
    Tensor,
    cast,
    substitute,
)
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ZERO, Axis, Poly, product
from kernelpro.compiler.ir.tiling import tile
from kernelpro.compiler.ir.traversal import element, find, rewrite, tensors_read, uncast
from kernelpro.compiler.lower.context import Context, Unsupported, replaced, supported
from kernelpro.compiler.lower.views import seen_through

Element = Callable[[Index, Poly], Expr]  # at an index of the result, for one key

WIDEST_HEAD_BYTES = 512  # past this the query and the accumulator no longer fit in a program's registers
WEIGHT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
WORTH_SKIPPING = 256  # queries of a head; with fewer, finding the masked keys costs as much as it saves


def after_softmax(c: Context, shape: Index, length: Poly, weight: Element, value: Element) -> Tensor | None:
    """The sum over keys of weight * value as attention, if the weights are a softmax of matmuls along those keys."""
    origin, key = (ZERO,) * len(shape), Axis("key", length)

    def normalised(index: Index, place: Poly) -> Load:
        (load,) = find(Load, weight(index, place))
        return seen_through(load, lambda tensor, _: tensor not in c.program.softmaxes and tensor.dtype in WEIGHT_TYPES)

    found = normalised(origin, key.poly)
    if found.tensor not in c.program.softmaxes:
        return None
    scores, dim = c.program.softmaxes[found.tensor]
    if found.index[dim] is not key.poly or scores.shape[dim] is not length:
        return None
    if any(key in place.axes for place in replaced(found.index, dim)):
        return None
    dtype = uncast(weight(origin, key.poly)).dtype
    return in_one_pass(c, shape, length, lambda i, n: cast(scores[normalised(i, n).index], torch.float32), value, dtype)


def in_one_pass(
    c: Context, shape: Index, length: Poly, score: Element, value: Element, dtype: torch.dtype,
    empty_is_zero: bool = False, end: Callable[[Index], Expr] | None = None,
) -> Tensor | None:  # fmt: skip
    """None if the scores are not one matmul, or the queries of a head too few or too wide for a tile.

    `dtype` is that of the weights and values; their matmul takes the operand type of the scores', so it must do.
    """
    if not c.fusions.attention:
        return None
    key = Axis("key", length)

    def attend(index: Index) -> Attend:
        scores = _with_matmul_inlined(c, score(index, key.poly), key)
        last = end(index) if end else Position(length)
        return Attend(0, key, scores, _without_copies(c, value(index, key.poly)), ZERO, length, last, empty_is_zero)

    try:
        result = c.define(shape, attend, torch.float32, "attention")
        assert isinstance(result.body, Attend)
        dot = result.body.dot
        supported(dot.operand_type in (dtype, torch.float32) or c.terms.precision == "half")
        widths = [axis.extent for axis in result.body.value.axes - result.body.score.axes]
        supported(product(widths).hint == dot.inner.extent.hint)
        supported(dot.inner.extent.hint * dot.operand_type.itemsize <= WIDEST_HEAD_BYTES)
        head = c.sizes.equate(dot.inner.extent, product(widths))
        supported(tile(result, result.body))
    except Unsupported:
        return None
    c.sizes.require(head, "<=", max(16, 1 << (head.hint - 1).bit_length()))
    c.program.fixed_sizes.add(head)
    result.label = "attention"
    return result if end else _skipping_masked_keys(c, result, result.body)


def _without_copies(c: Context, expr: Expr) -> Expr:
    """Heads that were repeated by copying turn out to be one head, which a tile then reads once for all."""
    overwritten = {tensor.replaces for tensor in c.program.tensors}

    def is_copy(tensor: Tensor, source: Tensor) -> bool:
        return tensor.dtype == source.dtype and tensor not in c.program.packed and source not in overwritten

    return rewrite(expr, lambda part: seen_through(part, is_copy) if isinstance(part, Load) else part)


def _with_matmul_inlined(c: Context, score: Expr, key: Axis) -> Expr:
    """`score` down to the matmul of queries and keys, however that would have been done on its own."""
    tensors, contractions = c.program.tensors, c.program.contractions
    made_from: dict[Tensor, Tensor] = {}  # the matmul that each tensor is a pointwise function of

    def largest_matmul(expr: Expr) -> Tensor | None:
        """A smaller one is a bias, such as that of relative positions."""
        found = (made_from[source] for source in tensors_read(expr) if source in made_from)
        return max(found, key=lambda tensor: tensor.numel.hint, default=None)

    for tensor in tensors:
        if tensor in contractions:
            made_from[tensor] = tensor
        elif tensor.body is not None and not tensor.body.has_loop and (found := largest_matmul(tensor.body)):
            made_from[tensor] = found
    if not (wanted := largest_matmul(score)):
        raise Unsupported
    supported(not any(later.replaces for later in tensors[tensors.index(wanted) :]))

    def expand(part: Expr) -> Expr:
        if not isinstance(part, Load) or made_from.get(part.tensor) is not wanted:
            return part
        if part.tensor is wanted:
            supported(not part.guards)
            return contractions[wanted](part.index)
        assert part.tensor.body is not None
        return rewrite(element(part.tensor, part.tensor.body, part), expand)

    def orient(part: Expr) -> Expr:
        if not isinstance(part, Dot):
            return part
        query, keys = sorted((_without_copies(c, side) for side in part.operands()), key=lambda side: key in side.axes)
        supported(key in keys.axes - query.axes)
        return Dot((), (), part.inner, query, keys, part.operand_type, part.precision, part.size)

    inlined = rewrite(rewrite(score, expand), orient)
    supported(len(find(Dot, inlined)) == 1)
    return inlined


def _visible(score: Expr) -> Number | None:
    """The condition, if the last thing done to the scores is to replace some by -inf."""
    if not (isinstance(chosen := uncast(score), Apply) and chosen.name == "where"):
        return None
    condition, *branches = chosen.arguments
    hidden = [isinstance(x := uncast(branch), Constant) and x.text == "-inf" for branch in branches]
    if condition.has_loop or not any(hidden):
        return None
    return ~Number(condition) if hidden[0] else Number(condition)


def _skipping_masked_keys(c: Context, result: Tensor, attend: Attend) -> Tensor:
    """Stop after a tile's last visible key. A mask that all heads share is searched for it once."""
    visible, key = _visible(attend.score), attend.over
    queries = product(axis.extent for axis in attend.dot.left.axes - attend.dot.right.axes).hint
    if visible is None or key not in visible.expr.axes or queries < WORTH_SKIPPING or not c.structure.rewrites:
        return result
    if 4 * product(axis.extent for axis in visible.expr.axes).hint > attend.dot.size:
        return result
    end = _over_keys(c, result, "max", where(visible, Number(Position(key.poly + 1)), 0), key, "keys_seen")
    # The original multiplies the skipped values by 0, which keeps their NaNs.
    poison = _over_keys(c, result, "sum", Number(attend.value) * 0, key, "nans")
    shortened = Attend(0, key, attend.score, attend.value, ZERO, key.extent, cast(end, INDEX), attend.empty_is_zero)
    result.body = (Number(shortened) + poison).expr
    c.program.tensors.remove(result)
    return c.add(result)


def _over_keys(c: Context, result: Tensor, kind: Kind, term: Number, key: Axis, name: str) -> Expr:
    """A stored reduction of `term`, over no more of the result's axes than it depends on."""
    axes: Sequence[Axis] = [axis for axis in result.axes if axis in term.expr.axes]
    shape, over = [axis.extent for axis in axes], Axis("r", key.extent)

    def reduction(index: Index) -> Expr:
        body = substitute(term.expr, {key: over.poly, **dict(zip(axes, index, strict=True))})
        return Reduce(kind, 0, (over,), body, (), "across", product(shape).hint)

    stored = c.define(shape, reduction, term.expr.dtype, name)
    stored.label = name
    c.program.stored.add(stored)
    return stored[(axis.poly for axis in axes)]

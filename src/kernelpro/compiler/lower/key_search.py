"""Search a mask that all heads share, once, for the first and the last key that each query can see."""

from __future__ import annotations

from functools import reduce
from operator import and_

from kernelpro.compiler.ir.chains import Attend, Chain
from kernelpro.compiler.ir.expr import INDEX, Expr, Index, Kind, Load, Position, Reduce, Tensor, cast, substitute
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import Axis, product
from kernelpro.compiler.ir.masks import assuming, hiding, key_range
from kernelpro.compiler.ir.traversal import element, find, is_gathered, rewrite
from kernelpro.compiler.lower.context import Context

WORTH_SKIPPING = 256  # queries of a head; with fewer, finding the masked keys costs as much as it saves
DEEPEST_MASK = 12  # ops


def skipping_masked_keys(c: Context, result: Tensor, chain: Chain) -> Tensor:
    """A mask that is linear in the key needs no search: `key_range` bounds the loop by it."""
    key, dot = chain.over, chain.dots[0]
    if product(x.extent for x in dot.left.axes - dot.right.axes).hint < WORTH_SKIPPING or not c.structure.rewrites:
        return result
    opened = chain.replace(score=rewrite(chain.score, _opened, {x: x for x in chain.dots}))
    linear, masks = key_range([opened]).outcomes, dict(hiding([chain]))
    rest = [test for test, _ in hiding([opened.replace(score=assuming(opened, linear))])]
    # A tree's mask, which is gathered, hides only the last few keys.
    is_worth_it = rest and not any(is_gathered(load, key) for load in find(Load, *rest))
    shared = [x for x in masks if is_worth_it and 4 * product(axis.extent for axis in x.axes).hint <= dot.size]
    if shared:
        visible = reduce(and_, (Number(x) if masks[x] else ~Number(x) for x in shared))
        place = Number(Position(key.poly))
        begin = _over_keys(c, result, "min", where(visible, place, key.extent), key, "first_key")
        end = _over_keys(c, result, "max", where(visible, place + 1, 0), key, "keys_seen")
        result.body = chain = chain.replace(begin=cast(begin, INDEX), end=cast(end, INDEX))
    if (shared or linear) and isinstance(chain, Attend) and not chain.empty_is_zero:
        # The written-out matmul multiplies the skipped values by 0, which keeps their NaNs.
        result.body = (Number(chain) + _over_keys(c, result, "sum", Number(chain.value) * 0, key, "nans")).expr
    c.program.tensors.remove(result)
    return c.add(result)


def zero_if_no_key_passes(c: Context, result: Tensor, test: Number, key: Axis) -> None:
    """As `softmax(s).masked_fill(mask, 0)` makes it, although the softmax of a row that is all masked is NaN."""
    assert result.body
    has_key = _over_keys(c, result, "max", test.to(INDEX), key, "has_key")
    result.body = where(Number(has_key) > 0, Number(result.body), 0).expr
    c.program.tensors.remove(result)
    c.add(result)


def _opened(part: Expr, depth: int = 0) -> Expr:
    """Masks and positions as fusion will inline them."""
    if not isinstance(part, Load) or (body := part.tensor.body) is None or body.has_loop or depth > DEEPEST_MASK:
        return part
    return rewrite(element(part.tensor, body, part), lambda x: _opened(x, depth + 1))


def _over_keys(c: Context, result: Tensor, kind: Kind, term: Number, key: Axis, name: str) -> Expr:
    """A stored reduction of `term`, over no more of the result's axes than it depends on."""
    axes = [axis for axis in result.axes if axis in term.expr.axes]
    shape, over = [axis.extent for axis in axes], Axis("r", key.extent)

    def reduction(index: Index) -> Expr:
        body = substitute(term.expr, {key: over.poly, **dict(zip(axes, index, strict=True))})
        return Reduce(kind, 0, (over,), body, (), "across", product(shape).hint)

    stored = c.define(shape, reduction, term.expr.dtype, name)
    stored.label = name
    c.program.stored.add(stored)
    return stored[(axis.poly for axis in axes)]

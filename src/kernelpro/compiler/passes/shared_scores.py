"""Two chains that are made from the same scores share one loop, as the gradients of keys and values do."""

from __future__ import annotations

from dataclasses import replace
from itertools import permutations

from kernelpro.compiler.ir.chains import Chain
from kernelpro.compiler.ir.expr import Expr, substitute
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.traversal import rewrite

WIDEST_PAIR_BYTES = 256  # of a head; two wider accumulators do not fit in registers beside the scores


def sharing_scores(first: Kernel, second: Kernel) -> Kernel | None:
    if [type(x) for x in (*first.chains, *second.chains)] != [Chain, Chain] or not first.chains or not second.chains:
        return None
    if (first.row, first.col, len(first.batch)) != (second.row, second.col, len(second.batch)):
        return None
    assert first.col
    if first.col.extent.hint * first.dots[0].operand_type.itemsize > WIDEST_PAIR_BYTES:
        return None
    (ours,), (theirs,) = first.chains, second.chains

    def over_our_keys(expr: Expr) -> Expr:
        if not isinstance(expr, Chain):
            return expr
        score, value = (substitute(x, {expr.over: ours.over.poly}) for x in (expr.score, expr.value))
        return expr.replace(over=ours.over, score=score, value=value)

    for batch in permutations(second.batch) if ours.over.extent is theirs.over.extent else ():
        if [axis.extent for axis in batch] == [axis.extent for axis in first.batch]:
            names = {axis: own.poly for axis, own in zip(batch, first.batch, strict=True)}
            stores = (replace(x, value=rewrite(x.value, over_our_keys)).substitute(names) for x in second.stores)
            merged = replace(first, stores=(*first.stores, *stores))
            if len(merged.dots) < len(first.dots) + len(second.dots):
                return merged
    return None

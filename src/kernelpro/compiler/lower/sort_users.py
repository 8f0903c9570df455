"""Ops that read a sort which was left to PyTorch, and can do without it. If all of them can, it never runs."""

from __future__ import annotations

from typing import Any

from kernelpro.compiler.ir.expr import Tensor
from kernelpro.compiler.ir.index import ONE
from kernelpro.compiler.lower.context import Context, Sort, wrap
from kernelpro.compiler.lower.masked_sort import MaskedSort
from kernelpro.compiler.lower.sorted_rows import KEY_BITS
from kernelpro.compiler.lower.unsorting import unsorted


def note_sort(c: Context, arguments: dict[str, Any], results: list[Tensor]) -> None:
    x = arguments["self"]
    if (
        c.fusions.sorts
        and c.structure.rewrites
        and x.shape
        and x.shape[dim := wrap(arguments["dim"], len(x.shape))] is not ONE
    ):
        sort = Sort(x, dim, arguments["descending"], results[0] if len(results) == 2 else None, results[-1])
        c.sorts.update(dict.fromkeys(results, sort))
        c.ranges[sort.order] = x.shape[dim]


def _sort_along(c: Context, tensor: Any, dim: int) -> Sort | None:
    sort = c.sorts.get(tensor)
    return sort if sort and sort.dim == wrap(dim, len(sort.x.shape)) else None


def undone_sort(c: Context, arguments: dict[str, Any]) -> tuple[Sort, Tensor] | None:
    """If the op puts a tensor back in the order from before a sort: that sort, and the tensor."""
    name = "" if c.program.graph.gradients else c.op.name.removesuffix("_")
    sort = _sort_along(c, arguments["index"], arguments["dim"]) if name in ("scatter", "gather") else None
    if not sort or arguments["index"] is not sort.order or not arguments.keys().isdisjoint(["reduce", "out", "value"]):
        return None
    if name == "gather":  # by the order of an order
        first = _sort_along(c, sort.x, sort.dim)
        sort = first if first and sort.x is first.order and not sort.descending else None
    moved = arguments["src" if name == "scatter" else "self"]
    if not sort or sort.x.dtype not in KEY_BITS:
        return None
    hints = {tuple(size.hint for size in x.shape) for x in (sort.x, moved, arguments["self"])}
    return (sort, moved) if len(hints) == 1 else None


def without_sort(c: Context, arguments: dict[str, Any]) -> Tensor | None:
    """The op's result, or None if its own rule has to give it."""
    if not c.sorts or c.program.graph.gradients:  # a gradient needs the order anyway
        return None
    x: Any = arguments.get("self")
    with c.attempt():
        if undone := undone_sort(c, arguments):
            c.broadcast([undone[0].x, undone[1], x])
            return unsorted(c, *undone)
        sort = _sort_along(c, x, arguments["dim"]) if c.op.name in ("softmax", "_softmax", "gather") else None
        if sort and c.op.name == "gather":
            return (
                c.masked_sorts[sort].places_of(arguments["index"])
                if x is sort.order and sort in c.masked_sorts
                else None
            )
        if sort and x is sort.values and {sort.x.dtype, c.op.results[0].dtype} <= KEY_BITS.keys():
            masked = c.masked_sorts.get(sort) or MaskedSort(c, sort)
            weights, c.masked_sorts[sort] = masked.softmax(), masked
            return weights
    return None

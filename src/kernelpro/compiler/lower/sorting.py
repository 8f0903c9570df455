"""The sorts that need no general sorting kernel. Any other stays a PyTorch call."""

from __future__ import annotations

from typing import Any

import torch

from kernelpro.compiler.ir.expr import Position, Tensor
from kernelpro.compiler.ir.index import ONE
from kernelpro.compiler.lower.context import Context, lowers, supported, wrap
from kernelpro.compiler.lower.counting_sort import ranks_by_counting, small_range
from kernelpro.compiler.lower.permutations import in_order
from kernelpro.compiler.lower.selection import by_sorting
from kernelpro.compiler.lower.views import copy


@lowers("sort", "argsort")
def sort(c: Context, x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> Any:
    """Always stable."""
    supported(x.shape and c.fusions.sorts and c.structure.rewrites)
    dim = wrap(dim, len(x.shape))
    supported(x.shape[dim] is not ONE)
    ranks = c.copies.get((x, dim, "inverse"))
    if ranks and not descending:  # x is a permutation
        values, order = c.define(x.shape, lambda i: Position(i[dim]), x.dtype), copy(c, ranks, torch.int64)
    elif (x, dim, "permutation") in c.copies and not descending:
        values, order = in_order(c, x, x, dim)
    elif count := small_range(c, x):
        values, order = in_order(c, x, ranks_by_counting(c, x, count, descending), dim)
    else:
        values, order = by_sorting(c, x, dim, x.shape[dim], descending)
        c.copies[order, dim, "permutation"] = order
    c.ranges[order] = x.shape[dim]
    return order if c.op.name == "argsort" else (values, order)

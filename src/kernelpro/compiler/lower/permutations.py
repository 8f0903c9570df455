"""Tensors whose rows are known to be permutations, as the order that a sort gives is."""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelpro.compiler.ir.expr import Expr, Load, Position, Put, Tensor, axes_for, cast, position
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.tiling import tile
from kernelpro.compiler.lower.context import Context, replaced, supported
from kernelpro.compiler.lower.indexing import clamped


def in_order(c: Context, x: Tensor, ranks: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each element at its rank, and its place there: one scatter, which needs no tensor to start from."""
    axes = axes_for(ranks.shape)
    point, dims = tuple(map(position, axes)), tuple(range(len(axes)))
    target = replaced(point, dim, clamped(Number(ranks[point]), ranks.shape[dim]))

    def scattered(name: str, value: Expr) -> tuple[Tensor, Kernel]:
        result = Tensor(name, ranks.shape, value.dtype, dims, axes, made_from=(x, ranks), label=c.op.name)
        result.layer, result.function = c.op.layer, c.op.function
        supported(kernel := tile(result, Put(result, target, value, False)))
        assert kernel
        return c.add(result), kernel

    values, kernel = scattered("ordered", Load(x, point, ()))
    order, other = scattered("order", cast(Position(point[dim]), torch.int64))
    c.program.scans[values] = c.program.scans[order] = replace(kernel, stores=kernel.stores + other.stores)
    c.copies[order, dim, "inverse"] = ranks
    return values, order

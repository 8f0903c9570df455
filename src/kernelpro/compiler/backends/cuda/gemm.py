"""Which matmuls the Hopper GEMM can do: those of two 16-bit matrices that lie in memory with plain strides."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from kernelpro.compiler.ir.expr import Apply, Expr, Load, Lookup, Tensor
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, product, total, unflatten
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.passes.ordering import Steps


@dataclass(frozen=True)
class Operand:
    """[batches, rows or columns, depth] of `tensor`."""

    tensor: Tensor
    shape: tuple[Poly, ...]
    strides: tuple[Poly, ...]
    offset: Poly


def with_one_batch_axis(kernel: Kernel) -> Kernel:
    batch = Axis("batch", product(axis.extent for axis in kernel.batch))
    digits = dict(zip(kernel.batch, unflatten(batch.poly, (axis.extent for axis in kernel.batch)), strict=True))
    return replace(kernel.substitute(digits, kernel.row, kernel.col), batch=(batch,))


def operands(kernel: Kernel, steps: Steps) -> tuple[Operand, Operand] | None:
    """`kernel` has one batch axis."""
    if len(kernel.dots) != 1 or kernel.across or kernel.windows or kernel.phases or kernel.row_tile or not kernel.col:
        return None
    (dot,), (batch,) = kernel.dots, kernel.batch
    if dot.taps or dot.operand_type not in (torch.float16, torch.bfloat16):
        return None
    a, b = (
        _matrix(side, (batch, axis, dot.inner), dot.operand_type, steps)
        for side, axis in ((dot.left, kernel.row), (dot.right, kernel.col))
    )
    return (a, b) if a and b and batch.extent in (a.shape[0], b.shape[0]) else None


def _matrix(value: Expr, axes: tuple[Axis, ...], dtype: torch.dtype, steps: Steps) -> Operand | None:
    while isinstance(value, Apply) and value.name == "cast" and value.dtype in (torch.float32, dtype):
        value = value.arguments[0]
    if not isinstance(value, Load) or value.guards:
        return None
    offset, stored = (
        value.tensor.offset(value.index),
        steps.stored_type(value.tensor),
    )
    if stored != dtype or any(isinstance(atom, Lookup) for atom in offset.atoms):
        return None
    start = offset.substitute(dict.fromkeys(axes, ZERO))
    strides = tuple(offset.substitute(dict.fromkeys(axes, ZERO) | {axis: ONE}) - start for axis in axes)
    is_plain = offset is total([start, *(axis.poly * stride for axis, stride in zip(axes, strides, strict=True))])
    if not is_plain or start.axes or not all(size.never_negative() for size in (start, *strides)):
        return None
    batches = ONE if strides[0] is ZERO else axes[0].extent
    return Operand(value.tensor, (batches, axes[1].extent, axes[2].extent), strides, start)

"""Reductions and scans, each in a few NumPy calls on a whole block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import triton.language as tl

from kernelpro.sandbox.interpreter.builder import BUILDER, SEMANTIC, handle

Combine = Callable[..., Any]
Arrays = Sequence[np.ndarray]

NUMPY_REDUCTIONS = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}


class BranchOnBlock(TypeError):
    pass


def fast_constructor(construct: Callable[..., None]) -> Callable[..., None]:
    fields: dict[str, dict[str, Any]] = {}

    def remembering(tensor: tl.tensor, handle: Any, type: tl.dtype) -> None:
        if type.name not in fields:
            construct(tensor, None, type)
            fields[type.name] = dict(vars(tensor))
        tensor.__dict__ = {**fields[type.name], "handle": handle}

    return remembering


def _tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    if not data.ndim:
        return tl.tensor(handle(data.reshape(1), dtype), dtype)
    shape = list(data.shape[BUILDER.leading_axes :])
    return tl.tensor(handle(data, dtype), tl.block_type(dtype, shape) if shape else dtype)


def _combined(combine: Combine, dtypes: Sequence[tl.dtype], left: Arrays, right: Arrays) -> Arrays:
    shape = left[0].shape
    with suppress(*[] if BUILDER.leading_axes else [BranchOnBlock]):
        results = combine(*(_tensor(data, dtype) for data, dtype in zip([*left, *right], [*dtypes] * 2, strict=True)))
        results = results if isinstance(results, tuple) else (results,)
        tensors = [SEMANTIC.cast(SEMANTIC.to_tensor(r), dtype) for r, dtype in zip(results, dtypes, strict=True)]
        return [np.broadcast_to(t.handle.data, shape) if shape else t.handle.data.reshape(()) for t in tensors]
    lanes = [
        _combined(combine, dtypes, [data[(*i, ...)] for data in left], [data[(*i, ...)] for data in right])
        for i in np.ndindex(shape)
    ]
    return [np.array(values).reshape(shape) for values in zip(*lanes, strict=True)]


def _is_standard(combine: Combine, dtype: tl.dtype) -> bool:
    return combine.__module__ == tl.standard.__name__ and dtype.name in ("fp32", "fp64", "int32", "int64")


def reduce(operands: Any, axis: int | None, combine: Combine, keep_dims: bool) -> Any:
    """Pairwise, as on a GPU: a running total would be much less exact."""
    if isinstance(operands, tl.tensor):
        return reduce((operands,), axis, combine, keep_dims)[0]
    dtypes = [operand.dtype for operand in operands]
    arrays: Arrays = np.broadcast_arrays(*(operand.handle.data for operand in operands))
    lead, rank = BUILDER.leading_axes, arrays[0].ndim
    axis = axis if axis is None or axis < 0 else axis + lead
    arrays = [x.reshape(*x.shape[:lead], -1) if axis is None else np.moveaxis(x, axis, -1) for x in arrays]
    if _is_standard(combine, dtypes[0]) and combine.__name__ in NUMPY_REDUCTIONS:
        rows = np.ascontiguousarray(arrays[0])  # NumPy sums pairwise only along a contiguous axis
        arrays = [NUMPY_REDUCTIONS[combine.__name__].reduce(rows, axis=-1, dtype=rows.dtype, keepdims=True)]
    while arrays[0].shape[-1] > 1:
        arrays = _combined(combine, dtypes, [data[..., ::2] for data in arrays], [data[..., 1::2] for data in arrays])
    arrays = [data[..., 0] for data in arrays]
    if keep_dims:
        arrays = [np.expand_dims(data, tuple(range(lead, rank)) if axis is None else axis) for data in arrays]
    return tuple(map(_tensor, arrays, dtypes))


def scan(operands: Any, axis: int, combine: Combine, reverse: bool) -> Any:
    if isinstance(operands, tl.tensor):
        return scan((operands,), axis, combine, reverse)[0]
    dtypes = [operand.dtype for operand in operands]
    order = slice(None, None, -1 if reverse else 1)
    axis = axis if axis < 0 else axis + BUILDER.leading_axes
    arrays: Arrays = np.broadcast_arrays(*(operand.handle.data for operand in operands))
    arrays = [np.moveaxis(data, axis, -1)[..., order] for data in arrays]
    length = arrays[0].shape[-1]
    for distance in (1 << level for level in range(length.bit_length() - 1)):
        joined = _combined(combine, dtypes, [np.roll(data, distance, -1) for data in arrays], arrays)
        arrays = [np.where(np.arange(length) < distance, old, new) for old, new in zip(arrays, joined, strict=True)]
    return tuple(map(_tensor, [np.moveaxis(data[..., order], -1, axis) for data in arrays], dtypes))

"""Ops that write some elements of a tensor, at places read from another: only those elements are touched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Call, Index, Load, Put, Tensor, axes_for, cast, compute_type, position
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.tiling import tile
from kernelpro.compiler.lower.context import (
    Context,
    Unsupported,
    at,
    lowers,
    memory_order,
    replaced,
    supported,
    wrap,
)
from kernelpro.compiler.lower.indexing import checked, clamped, masked_assignment, picked_elements
from kernelpro.compiler.lower.views import copy, seen_through

ATOMIC_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


@dataclass(frozen=True)
class Writes:
    """For each point of `shape`: where in the target to write, and what."""

    shape: Index
    place: Callable[[Index], Index]
    value: Callable[[Index], Number]
    adds: bool = False


def _along(c: Context, x: Tensor, dim: int, index: Tensor, src: Tensor | None = None, value: Any = None) -> Writes:
    supported(x.shape and len(index.shape) == len(x.shape))
    dim = wrap(dim, len(x.shape))
    bounds = [*zip(replaced(index.shape, dim), replaced(x.shape, dim), strict=True)]
    for wanted, size in bounds + (list(zip(index.shape, src.shape, strict=False)) if src else []):
        c.sizes.require(wanted, "<=", size)
    index = checked(c, index, x.shape[dim])
    return Writes(
        index.shape,
        lambda i: replaced(i, dim, clamped(at(index, i), x.shape[dim])),
        lambda i: at(src, i) if src else c.scalar(value, compute_type(x.dtype)),
        adds="add" in c.op.name,
    )


def _slices(c: Context, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Writes:
    supported(x.shape and len(source.shape) == len(x.shape))
    dim = wrap(dim, len(x.shape))
    index = checked(c, index, x.shape[dim])
    return Writes(
        c.broadcast_shapes([replaced(x.shape, dim, index.numel), source.shape]),
        lambda i: replaced(i, dim, clamped(at(index, [i[dim]]), x.shape[dim])),
        lambda i: at(source, i) * c.fixed(alpha),
        adds="add" in c.op.name,
    )


def _indexed(c: Context, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Writes:
    shape, place = picked_elements(c, x, indices)
    supported(len(values.shape) <= len(shape))
    return Writes(c.broadcast_shapes([shape, values.shape]), place, lambda i: at(values, i), accumulate)


WRITES: dict[str, Callable[..., Writes]] = {
    "scatter": _along,
    "scatter_add": _along,
    "index_copy": _slices,
    "index_add": _slices,
    "index_put": _indexed,
}


def _writes(c: Context, arguments: dict[str, Any]) -> Writes:
    others = {name: given for name, given in arguments.items() if name != "self"}
    return WRITES[c.op.name.removesuffix("_")](c, arguments["self"], **others)


def _call(c: Context, x: Tensor, writes: Writes) -> Call:
    """A copy of the new tensor over the old, which never runs: the kernel of a `Put` writes into the old one."""
    supported(not writes.adds or x.dtype in ATOMIC_TYPES)
    axes = axes_for(writes.shape)
    point = tuple(map(position, axes))
    target = seen_through(Load(x, writes.place(point), ()), lambda tensor, _: tensor.is_view)
    memory = target.tensor
    body = Put(memory, target.index, cast(writes.value(point).expr, memory.dtype), writes.adds)
    label = c.op.name.strip("_")
    new = Tensor(memory.name, memory.shape, memory.dtype, memory.order, axes, body, strides=memory.strides, label=label)
    new.layer = c.op.layer
    supported(memory is x.base and tile(new, body))
    return Call("copy_", "{}.copy_({})", (memory, c.add(new)), has_effect=True)


def is_scatter(name: str, arguments: dict[str, Any]) -> bool:
    if name.removesuffix("_") not in WRITES:
        return False
    masks = [index for index in arguments.get("indices", ()) if index and index.dtype in (torch.bool, torch.uint8)]
    return not masks and arguments.keys().isdisjoint(["reduce", "out"])


def scatter_in_place(c: Context, arguments: dict[str, Any]) -> Call | None:
    """None if PyTorch has to do it."""
    try:
        supported(is_scatter(c.op.name, arguments))
        supported(c.has_types(c.op.tensors()) and all(value.numel for value in c.op.tensors()))
        return _call(c, arguments["self"], _writes(c, arguments))
    except Unsupported:
        return None


@lowers(*WRITES)
def scatter_into_copy(c: Context, arguments: dict[str, Any]) -> Tensor:
    x = arguments["self"]
    if not is_scatter(c.op.name, arguments):
        supported(c.op.name == "index_put" and not arguments["accumulate"])
        return masked_assignment(c, x, arguments["indices"], arguments["values"])
    fresh = copy(c, x, x.dtype)
    fresh.order = memory_order(c.op.results[0])
    call = _call(c, fresh, _writes(c, arguments))
    call.results.append(c.add(replace(fresh, axes=(), body=None, call=call, replaces=fresh)))
    return call.results[0]

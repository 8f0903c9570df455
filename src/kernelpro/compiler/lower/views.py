"""Views, copies and casts: they only move indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Apply, Constant, Expr, Index, Load, Tensor, cast, in_range
from kernelpro.compiler.ir.index import ONE, ZERO, Poly, flatten, poly, product, unflatten, unnamed
from kernelpro.compiler.ir.traversal import element as element_of
from kernelpro.compiler.ir.traversal import uncast, within
from kernelpro.compiler.lower.context import Context, at, lowers, replaced, supported, wrap
from kernelpro.problem.graph import first_dim_holding
from kernelpro.problem.scalars import value_of


def _read(x: Tensor, index: Sequence[Poly]) -> Expr:
    return Load(x, tuple(index), ())


def copy(c: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    return c.define(x.shape, lambda i: _read(x, i), dtype)


def seen_through(load: Load, may_skip: Callable[[Tensor, Tensor], bool]) -> Load:
    """The same element in what `load`'s tensor is a view, copy or cast of, while `may_skip` allows the pair."""
    while (body := load.tensor.body) is not None and isinstance(inner := uncast(body), Load):
        if not may_skip(load.tensor, inner.tensor) or not isinstance(
            found := element_of(load.tensor, inner, load), Load
        ):
            break
        load = found
    return load


@lowers("clone", "contiguous", "to", "_to_copy", "type_as", "prims.convert_element_type")
def convert(c: Context, x: Tensor, other: Any = None) -> Tensor:
    dtype = c.op.results[0].dtype
    supported(_casts_alike(x, dtype))
    return c.define(x.shape, lambda i: _read(x, i) if x.dtype == dtype else cast(x[i], dtype))


def _casts_alike(x: Tensor, dtype: torch.dtype) -> bool:
    """The GPU's cast to e5m2 saturates where PyTorch's gives an infinity, so the op must have clamped its values."""
    if dtype != torch.float8_e5m2 or x.dtype.itemsize == 1:
        return True
    match x.body:
        case Apply("minimum", (Apply("maximum", (_, Constant(low))), Constant(high))):
            return max(abs(float(low)), abs(float(high))) <= torch.finfo(dtype).max
    return False


@lowers("copy")
def copy_from(c: Context, x: Tensor, src: Tensor) -> Tensor:
    supported(_casts_alike(src, x.dtype))
    return c.define(c.broadcast([x, src]), lambda i: cast(at(src, i).expr, x.dtype))


def reshaped(c: Context, x: Tensor, shape: Index) -> Tensor:
    """Runs of dimensions with equal products map to each other, so the dimensions around them stay simple."""
    old_size, new_size = product(x.shape), product(shape)
    for common in [size for size in x.shape if size is not ONE]:
        if (left := old_size.divided(common)) and (right := new_size.divided(common)):
            old_size, new_size = left, right
    c.sizes.equate(old_size, new_size)

    def element(index: Index) -> Expr:
        result: list[Poly] = []
        first = 0
        for last in range(1, len(shape) + 1):
            ends = range(len(result), len(x.shape) + 1)
            end = next((e for e in ends if product(x.shape[len(result) : e]) is product(shape[first:last])), None)
            if end is not None or last == len(shape):
                old = x.shape[len(result) : None if last == len(shape) else end]
                result += unflatten(flatten(index[first:last], shape[first:last]), old)
                first = last
        return _read(x, result if shape else [ZERO] * len(x.shape))

    return c.define(shape, element, x.dtype)


def _inferred(c: Context, wanted: Sequence[Any], shape: Index) -> Index:
    """The sizes after a -1 are taken out of as few of the last dimensions as hold them."""
    given = [None if value_of(size) == -1 else c.extent(c.size(size)) for size in wanted]
    if None not in given:
        return tuple(filter(None, given))
    place = given.index(None)
    leading, trailing = (product(filter(None, sizes)) for sizes in (given[:place], given[place:]))
    first = first_dim_holding([size.hint for size in shape], trailing.hint)
    left = product(shape[:first]) * c.sizes.quotient(product(shape[first:]), trailing)
    return tuple(size or c.extent(c.sizes.quotient(left, leading)) for size in given)


@lowers("view", "reshape", "_unsafe_view", "view_as", "reshape_as")
def reshape(c: Context, x: Tensor, size: Any = None, shape: Any = None, other: Tensor | None = None) -> Tensor:
    supported(x.dtype == c.op.results[0].dtype)
    return reshaped(c, x, other.shape if other else _inferred(c, size or shape or (), x.shape))


@lowers("flatten", "ravel")
def flatten_dims(c: Context, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = wrap(start_dim, len(x.shape)), wrap(end_dim, len(x.shape)) + 1
    return reshaped(c, x, (*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]))


@lowers("unflatten")
def unflatten_dim(c: Context, x: Tensor, dim: int, sizes: Any) -> Tensor:
    dim = wrap(dim, len(x.shape))
    return reshaped(c, x, replaced(x.shape, dim, *_inferred(c, sizes, x.shape[dim : dim + 1])))


@lowers("unsqueeze")
def unsqueeze(c: Context, x: Tensor, dim: int) -> Tensor:
    dim = wrap(dim, len(x.shape) + 1)
    return c.define((*x.shape[:dim], ONE, *x.shape[dim:]), lambda i: _read(x, replaced(i, dim)), x.dtype)


@lowers("squeeze")
def squeeze(c: Context, x: Tensor, dim: Any = None) -> Tensor:
    asked = range(len(x.shape)) if dim is None else dim if isinstance(dim, tuple) else [dim]
    dims = {wrap(d, len(x.shape)) for d in asked}
    for size in (size for d, size in enumerate(x.shape) if d in dims and size is not ONE):
        c.sizes.require(size, ">", 1)
    return reshaped(c, x, tuple(size for d, size in enumerate(x.shape) if d not in dims or size is not ONE))


@lowers("permute")
def permute(c: Context, x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [wrap(dim, len(x.shape)) for dim in dims]
    return c.define(
        (x.shape[d] for d in order), lambda i: _read(x, [i[order.index(d)] for d in sorted(order)]), x.dtype
    )


@lowers("transpose", "swapdims", "mT", "t")
def transpose(c: Context, x: Tensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    swap = {wrap(dim0, len(x.shape)): dim1, wrap(dim1, len(x.shape)): dim0}
    return permute(c, x, [swap.get(dim, dim) for dim in range(len(x.shape))])


@lowers("numpy_T")
def reverse_dims(c: Context, x: Tensor) -> Tensor:
    return permute(c, x, range(len(x.shape))[::-1])


@lowers("movedim", "moveaxis")
def movedim(c: Context, x: Tensor, source: Any, destination: Any) -> Tensor:
    marked = torch.empty(tuple(range(2, len(x.shape) + 2)), device="meta").movedim(
        c.fixed(source), c.fixed(destination)
    )
    return permute(c, x, [size - 2 for size in marked.shape])


@lowers("expand", "broadcast_to", "expand_as")
def expand(c: Context, x: Tensor, size: Any = None, other: Tensor | None = None) -> Tensor:
    wanted = other.shape if other else tuple(ONE if value_of(s) == -1 else c.extent(c.size(s)) for s in size)
    shape = c.broadcast_shapes([x.shape, wanted])
    return c.define(shape, lambda i: cast(at(x, i).expr, x.dtype))


@lowers("broadcast_tensors")
def broadcast_tensors(c: Context, tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = c.broadcast(tensors)

    def widened(x: Tensor) -> Tensor:
        return c.define(shape, lambda i: cast(at(x, i).expr, x.dtype), x.dtype)

    return list(map(widened, tensors))


def _part(c: Context, x: Tensor, dim: int, start: Poly, length: Poly, step: int = 1) -> Tensor:
    shape = replaced(x.shape, dim, c.extent(length))
    return c.define(shape, lambda i: _read(x, replaced(i, dim, start + i[dim] * step)), x.dtype)


def _bound(c: Context, given: Any, size: Poly, default: Poly) -> Poly:
    if given is None:
        return default
    if value_of(given) >= 2**62:
        return size
    bound = c.size(given)
    c.sizes.require(bound, "<" if bound.hint < 0 else ">=", 0)
    distance = bound * -1 if bound.hint < 0 else bound
    c.sizes.require(distance, ">=" if distance.hint > size.hint else "<=", size)
    if distance.hint > size.hint:
        return ZERO if bound.hint < 0 else size
    return size + bound if bound.hint < 0 else bound


@lowers("slice")
def slice_dim(c: Context, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    dim, step = wrap(dim, len(x.shape)), c.fixed(step)
    first, last = _bound(c, start, x.shape[dim], ZERO), _bound(c, end, x.shape[dim], x.shape[dim])
    if step > 1 and last is x.shape[dim] and last.hint % step == 0 and first.is_constant and first.hint < step:
        return _part(c, x, dim, first, c.sizes.quotient(last, poly(step)), step)
    length = last - first if first is ZERO else unnamed(last) - unnamed(first)
    return _part(c, x, dim, first, length.ceil_div(step), step)


@lowers("narrow")
def narrow(c: Context, x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    supported(not isinstance(start, Tensor))
    dim = wrap(dim, len(x.shape))
    first = _bound(c, start, x.shape[dim], ZERO)
    c.sizes.require(first + c.size(length), "<=", x.shape[dim])
    return _part(c, x, dim, first, c.size(length))


@lowers("select")
def select(c: Context, x: Tensor, dim: int, index: Any) -> Tensor:
    dim = wrap(dim, len(x.shape))
    chosen = _bound(c, index, x.shape[dim], ZERO)
    c.sizes.require(chosen, "<", x.shape[dim])
    return c.define(replaced(x.shape, dim), lambda i: _read(x, (*i[:dim], chosen, *i[dim:])), x.dtype)


@lowers("unbind")
def unbind(c: Context, x: Tensor, dim: int) -> list[Tensor]:
    c.sizes.require(x.shape[dim], "==", len(c.op.results))
    return [select(c, x, dim, number) for number in range(len(c.op.results))]


@lowers("split", "split_with_sizes", "chunk")
def split(c: Context, x: Tensor, dim: int, split_size: Any = None, split_sizes: Any = None, chunks: Any = None) -> Any:
    dim, count = wrap(dim, len(x.shape)), len(c.op.results)
    size, listed = x.shape[dim], split_sizes or (split_size if isinstance(split_size, tuple) else None)
    if listed:
        lengths = [c.size(length) for length in listed]
        c.sizes.equate(size, sum(lengths, ZERO))
    elif c.op.facts[0]:
        lengths = [c.size(split_size) if split_size else c.sizes.quotient(size, poly(c.fixed(chunks)))] * count
        c.sizes.equate(size, lengths[0] * count)
    else:
        each = c.size(split_size) if split_size else c.extent(size.ceil_div(c.fixed(chunks)))
        lengths = [each] * (count - 1) + [size - each * (count - 1)]
        c.sizes.require(lengths[-1], "<=", each)
    return [_part(c, x, dim, sum(lengths[:number], ZERO), length) for number, length in enumerate(lengths)]


@lowers("diagonal")
def diagonal(c: Context, x: Tensor, dim1: int, dim2: int) -> Tensor:
    supported(len(x.shape) == 2 and x.shape[0].hint == x.shape[1].hint)
    return c.define([c.sizes.equate(*x.shape)], lambda i: _read(x, (i[0], i[0])))


@lowers("unfold")
def unfold(c: Context, x: Tensor, dimension: int, size: Any, step: Any) -> Tensor:
    supported(x.shape)
    dim, width, stride = wrap(dimension, len(x.shape)), c.extent(c.size(size)), c.size(step)
    shape = (*replaced(x.shape, dim, c.extent((x.shape[dim] - width) // stride + 1)), width)
    return c.define(shape, lambda i: _read(x, replaced(i[:-1], dim, i[dim] * stride + i[-1])))


@lowers("slice_scatter")
def slice_scatter(c: Context, x: Tensor, src: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    return _overwritten(c, x, slice_dim(c, x, dim, start, end, step), src)


@lowers("select_scatter")
def select_scatter(c: Context, x: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    return _overwritten(c, x, select(c, x, dim, index), src)


def _overwritten(c: Context, whole: Tensor, view: Tensor, new: Tensor) -> Tensor:
    supported(new.dtype == whole.dtype and [x.hint for x in new.shape] == [x.hint for x in view.shape])
    c.broadcast([view, new])
    return written_through(c, whole, view, new)


def written_through(c: Context, whole: Tensor, view: Tensor, new: Tensor) -> Tensor:
    """`whole` after `new` has been written into `view` of it."""
    shown = view.body
    supported(isinstance(shown, Load))
    assert isinstance(shown, Load)
    if flatten(shown.index, whole.shape) is flatten(view.index, view.shape) and view.numel is whole.numel:
        return reshaped(c, new, whole.shape)

    def element(index: Index) -> Expr:
        inverse, guards = {}, []
        for wanted, formula in zip(index, shown.index, strict=True):
            supported(len(formula.axes) <= 1)
            start = formula.substitute(dict.fromkeys(formula.axes, ZERO))
            if not formula.axes:
                guards += [wanted - start, start - wanted]
            for axis in formula.axes:
                step = formula.stride(axis)
                supported(axis not in inverse and formula is start + axis.poly * step)
                inverse[axis] = (wanted - start) // step
                guards += [*in_range(wanted - start, axis.extent * step), (wanted - start) % step * -1]
        supported(all(axis in inverse or axis.extent is ONE for axis in view.axes))
        return within(guards, new[(inverse.get(axis, ZERO) for axis in view.axes)], whole[index])

    return c.define(whole.shape, element, whole.dtype)

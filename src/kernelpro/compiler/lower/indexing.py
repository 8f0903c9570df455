"""Ops that gather, join, pad or create elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpro.compiler.ir.expr import (
    Alias,
    Apply,
    Checked,
    Constant,
    Expr,
    Index,
    Load,
    Lookup,
    Position,
    Scalar,
    Tensor,
    Within,
    cast,
    compute_type,
    constant,
    in_range,
)
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, Poly, poly, total, unnamed
from kernelpro.compiler.ir.traversal import find, uncast, within
from kernelpro.compiler.lower.context import Context, at, lowers, replaced, supported, wrap
from kernelpro.compiler.lower.views import seen_through, unsqueeze
from kernelpro.problem.scalars import value_of

MOST_PARTS = 8  # of a concatenation: each element tests every part in turn


def clamped(value: Number, size: Poly) -> Poly:
    return Lookup(value.to(torch.int32 if size.hint < 2**30 else torch.int64).expr, size).poly


def checked(c: Context, indices: Tensor, size: Poly, adjust: Callable[[Number], Number] = lambda x: x) -> Tensor:
    """The user's indices, each asserted to be in range before it loses any bits."""
    highest = c.ranges[indices] - 1 if indices in c.ranges else clamped_to(indices)
    if highest is not None and highest.hint < size.hint:
        c.sizes.require(highest, "<", size)
        return indices
    dtype = indices.dtype if indices.dtype.itemsize >= 4 else torch.int32
    message = f"index out of range in {c.op.name.strip('_')}"
    return c.define(
        indices.shape, lambda i: Checked(adjust(at(indices, i).to(dtype)).expr, size, (), message), dtype, "valid_index"
    )


def checked_probabilities(c: Context, x: Tensor) -> Tensor:
    """`x`, asserted to be in [0, 1]."""

    def is_outside(i: Index) -> Expr:
        outside = ~((at(x, i) >= 0) & (at(x, i) <= 1))
        return Checked(outside.to(torch.int32).expr, ONE, (), f"a value outside [0, 1] in {c.op.name}")

    zero = c.define(x.shape, is_outside, torch.int32, "is_outside")
    return c.define(x.shape, lambda i: at(x, i) + at(zero, i).to(compute_type(x.dtype)), x.dtype, "probability")


def clamped_to(indices: Tensor) -> Poly | None:
    """The upper limit, if the op itself has clamped them from 0."""
    first = Load(indices, (ZERO,) * len(indices.shape), ())
    source = seen_through(first, lambda tensor, _: tensor.is_view).tensor
    match source.body:
        case Apply("minimum", (Apply("maximum", (_, Constant(low))), high)) if int(low) >= 0:
            match uncast(high):
                case Constant(text):
                    return poly(int(text)) if int(text) >= 0 else None
                case Position(limit) | Scalar(_, "{}", (Poly() as limit,)) if not limit.axes and limit.never_negative():
                    return limit
    return None


def _from_either_end(c: Context, indices: Tensor, size: Poly) -> Tensor:
    def from_start(value: Number) -> Number:
        return Number(Alias("from_start", c.op.name.strip("_"), where(value < 0, value + size, value).expr))

    return checked(c, indices, size, from_start)


def picked_elements(c: Context, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Index, Callable[[Index], Index]]:
    """The shape of `x[indices]`, and where in `x` each of its elements is."""
    given = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    supported(all(tensor.dtype in (torch.int32, torch.int64) for tensor in given.values()))
    picked = c.broadcast(list(given.values()))
    kept = [dim for dim in range(len(x.shape)) if dim not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0  # indices that are apart go to the front
    sizes = [x.shape[dim] for dim in kept]
    given = {dim: _from_either_end(c, tensor, x.shape[dim]) for dim, tensor in given.items()}

    def place(i: Index) -> Index:
        inner, outer = i[first : first + len(picked)], i[:first] + i[first + len(picked) :]
        return tuple(
            clamped(at(given[dim], inner), size) if dim in given else outer[kept.index(dim)]
            for dim, size in enumerate(x.shape)
        )

    return (*sizes[:first], *picked, *sizes[first:]), place


@lowers("index")
def index(c: Context, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    shape, place = picked_elements(c, x, indices)
    return c.define(shape, lambda i: x[place(i)])


@lowers("embedding")
def embedding(c: Context, table: Tensor, indices: Tensor) -> Tensor:
    shape, indices = (*indices.shape, table.shape[1]), checked(c, indices, table.shape[0])
    return c.define(shape, lambda i: table[clamped(at(indices, i[:-1]), table.shape[0]), i[-1]])


@lowers("index_select")
def index_select(c: Context, x: Tensor, dim: int, index: Tensor) -> Tensor:
    supported(x.shape)
    dim = wrap(dim, len(x.shape))
    shape, index = replaced(x.shape, dim, index.numel), checked(c, index, x.shape[dim])
    return c.define(shape, lambda i: x[replaced(i, dim, clamped(at(index, [i[dim]]), x.shape[dim]))])


@lowers("gather")
def gather(c: Context, x: Tensor, dim: int, index: Tensor) -> Tensor:
    supported(x.shape and len(index.shape) == len(x.shape))
    dim = wrap(dim, len(x.shape))
    for wanted, size in zip(replaced(index.shape, dim), replaced(x.shape, dim), strict=True):
        c.sizes.require(wanted, "==" if wanted.hint == size.hint > 1 and x.body is not None else "<=", size)
    index = checked(c, index, x.shape[dim])
    return c.define(index.shape, lambda i: x[replaced(i, dim, clamped(at(index, i), x.shape[dim]))])


@lowers("one_hot")
def one_hot(c: Context, x: Tensor, num_classes: Any) -> Tensor:
    classes = c.extent(c.size(num_classes))
    labels = checked(c, x, classes)
    return c.define((*x.shape, classes), lambda i: at(labels, i[:-1]).eq(i[-1]))


def masked_assignment(c: Context, x: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Tensor:
    mask = indices[-1]
    supported(mask and mask.dtype == torch.bool and not any(indices[:-1]) and values.numel is ONE)
    assert mask is not None
    first, last = len(indices) - 1, len(indices) - 1 + len(mask.shape)
    c.broadcast_shapes([x.shape[first:last], mask.shape])
    return c.define(
        x.shape, lambda i: where(at(mask, i[first:last]), at(values, i), at(x, i).to(compute_type(x.dtype)))
    )


@lowers("cat", "concat", "concatenate")
def concatenate(c: Context, tensors: Sequence[Tensor], dim: int) -> Tensor:
    supported(len(tensors) <= MOST_PARTS)
    dim, dtype = wrap(dim, len(tensors[0].shape)), compute_type(c.op.results[0].dtype)
    others = c.broadcast_shapes([replaced(x.shape, dim, ONE) for x in tensors])
    ends = [total(unnamed(x.shape[dim]) for x in tensors[: number + 1]) for number in range(len(tensors))]

    def element(i: Index) -> Expr:
        value = None
        for x, start, end in reversed(list(zip(tensors, [ZERO, *ends], ends, strict=False))):
            guards = [i[dim] - start] if value is None else [i[dim] - start, end - 1 - i[dim]]
            part = cast(x[replaced(i, dim, ZERO if x.shape[dim] is ONE else i[dim] - start)], dtype)
            value = within(guards, part, constant(0, dtype) if value is None else value)
        assert value is not None
        return value

    joined = c.define(replaced(others, dim, c.extent(ends[-1])), element)
    is_growing = any(x.op == joined.op and x.body and find(Within, x.body) for x in tensors)
    if len(tensors) > 2 or is_growing:
        c.program.stored.add(joined)
    return joined


@lowers("stack")
def stack(c: Context, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return concatenate(c, [unsqueeze(c, x, dim) for x in tensors], dim)


@lowers("pad", "constant_pad_nd")
def pad(c: Context, x: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    supported(mode in ("constant", "reflect", "replicate", "circular"))
    amounts = [c.size(amount) for amount in pad] + [ZERO] * (2 * len(x.shape) - len(pad))
    before, after = amounts[::2][::-1], amounts[1::2][::-1]
    shape = [c.extent(size + low + high) for size, low, high in zip(x.shape, before, after, strict=True)]

    if mode == "circular":
        return _wrapped_around(c, x, shape, before, after)

    def element(i: Index) -> Expr:
        inner = [position - low for position, low in zip(i, before, strict=True)]
        if mode != "constant":
            return x[map(_folded_back, inner, x.shape, [mode] * len(inner))]
        guards = [guard for position, size in zip(inner, x.shape, strict=True) for guard in in_range(position, size)]
        return within(guards, x[inner], c.element_of(0 if value is None else value, x.dtype).expr)

    return c.define(shape, element)


def _wrapped_around(c: Context, x: Tensor, shape: Sequence[Poly], before: list[Poly], after: list[Poly]) -> Tensor:
    """A negative amount crops first, and what is left wraps."""

    def cropped(amount: Poly) -> Poly:
        c.sizes.require(amount, "<" if amount.hint < 0 else ">=", 0)
        return amount * -1 if amount.hint < 0 else ZERO

    def source(place: Poly, size: Poly, low: Poly, high: Poly) -> Poly:
        left = size - cropped(low) - cropped(high)
        left, inner = size if left is size else c.extent(left), place - low - cropped(low)
        c.sizes.require(low, "<=", left)
        supported(max(low.hint, high.hint) <= left.hint)
        return cropped(low) + ((inner + left) % left if in_range(inner, left) else inner)

    return c.define(shape, lambda i: x[map(source, i, x.shape, before, after)])


def _folded_back(place: Poly, size: Poly, mode: str) -> Poly:
    if not in_range(place, size):
        return place
    value = Number(Position(place))
    return Lookup(
        (Number(value.like(size - 1)) - (value.abs() - (size - 1)).abs() if mode == "reflect" else value).expr, size
    ).poly


@lowers("diff")
def difference(c: Context, x: Tensor, dim: int) -> Tensor:
    supported(x.dtype != torch.bool)
    dim = wrap(dim, len(x.shape))
    shape = replaced(x.shape, dim, c.extent(x.shape[dim] - 1))
    return c.define(shape, lambda i: at(x, replaced(i, dim, i[dim] + 1)) - at(x, i))


@lowers("cross", "linalg_cross")
def cross(c: Context, x: Tensor, other: Tensor, dim: int | None) -> Tensor:
    supported(dim is not None)
    shape, along = c.broadcast([x, other]), wrap(dim or 0, len(x.shape))
    c.sizes.require(shape[along], "==", 3)

    def term(index: Index, *steps: int) -> Number:
        first, second = (replaced(index, along, (index[along] + step) % 3) for step in steps)
        return at(x, first) * at(other, second)

    return c.define(shape, lambda i: term(i, 1, 2) - term(i, 2, 1))


@lowers("glu")
def gated(c: Context, x: Tensor, dim: int) -> Tensor:
    dim = wrap(dim, len(x.shape))
    half = c.sizes.quotient(x.shape[dim], ONE * 2)
    return c.define(
        replaced(x.shape, dim, half), lambda i: at(x, i) * at(x, replaced(i, dim, i[dim] + half)).apply("sigmoid")
    )


@lowers("prelu")
def prelu(c: Context, x: Tensor, weight: Tensor) -> Tensor:
    c.broadcast_shapes([x.shape[1:2], weight.shape])
    return c.define(x.shape, lambda i: where(at(x, i) > 0, at(x, i), at(x, i) * at(weight, i[1:2] or [ZERO])))


@lowers("eye")
def eye(c: Context, n: Any, m: Any = None) -> Tensor:
    shape = [c.extent(c.size(size)) for size in (n, n if m is None else m)]
    return c.define(shape, lambda i: Number(Position(i[0] - i[1])).eq(0))


@lowers("flip")
def flip(c: Context, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {wrap(dim, len(x.shape)) for dim in dims}
    return c.define(x.shape, lambda i: x[(x.shape[d] - 1 - p if d in flipped else p for d, p in enumerate(i))])


@lowers("roll")
def roll(c: Context, x: Tensor, shifts: Sequence[Any], dims: Sequence[int]) -> Tensor:
    back = {wrap(dim, len(x.shape)): c.size(shift) for dim, shift in zip(dims, shifts, strict=False)}
    supported(dims and len(back) == len(dims))
    for dim, shift in back.items():
        c.sizes.require(shift, "<=", x.shape[dim])
        supported(shift.hint <= x.shape[dim].hint)
    sizes = x.shape
    return c.define(
        sizes, lambda i: x[((p + sizes[d] - back[d]) % sizes[d] if d in back else p for d, p in enumerate(i))]
    )


@lowers("repeat")
def repeat(c: Context, x: Tensor, repeats: Sequence[Any]) -> Tensor:
    sizes = (ONE,) * (len(repeats) - len(x.shape)) + x.shape
    shape = [c.extent(size * c.size(times)) for size, times in zip(sizes, repeats, strict=True)]
    return c.define(shape, lambda i: at(x, [position % size for position, size in zip(i, sizes, strict=True)]))


@lowers("repeat_interleave")
def repeat_interleave(
    c: Context, x: Tensor, repeats: Any = None, dim: int | None = None, output_size: Any = None
) -> Tensor:
    supported(dim is not None and not isinstance(repeats, Tensor))
    along, times = wrap(dim or 0, len(x.shape)), c.extent(c.size(repeats))
    if output_size is not None:
        c.sizes.equate(x.shape[along] * times, c.size(output_size))
    return c.define(
        replaced(x.shape, along, x.shape[along] * times), lambda i: x[replaced(i, along, i[along] // times)]
    )


@lowers("tril", "triu")
def triangle(c: Context, x: Tensor, diagonal: Any) -> Tensor:
    sign, offset = 1 if c.op.name == "triu" else -1, c.size(diagonal)
    zero = constant(0, compute_type(x.dtype))
    return c.define(x.shape, lambda i: within([(i[-1] - i[-2] - offset) * sign], x[i], zero))


@lowers("diag", "diag_embed")
def diagonal_matrix(c: Context, x: Tensor) -> Tensor:
    supported(len(x.shape) == 1)
    zero = constant(0, compute_type(x.dtype))
    return c.define(x.shape * 2, lambda i: within([i[0] - i[1], i[1] - i[0]], x[i[:1]], zero))


FILLS = {"zero": 0, "zeros": 0, "ones": 1, "empty": 0, "full": None, "fill": None}


@lowers(*FILLS, *(f"{name}_like" for name in FILLS), *(f"new_{name}" for name in FILLS))
def filled(c: Context, first: Any, size: Any = None, fill_value: Any = None, value: Any = None) -> Tensor:
    kind = c.op.name.removeprefix("new_").removesuffix("_like")
    fill = next(x for x in (FILLS[kind], fill_value, value) if x is not None)
    like = size is None and isinstance(first, Tensor)
    shape = first.shape if like else [c.extent(c.size(length)) for length in (first if size is None else size)]
    dtype = c.op.results[0].dtype
    return c.define(shape, lambda i: at(fill, i) if isinstance(fill, Tensor) else c.element_of(fill, dtype))


@lowers("scalar_tensor", "tensor")
def scalar_tensor(c: Context, value: Any) -> Tensor:
    supported(not isinstance(value, list))
    return c.define((), lambda i: c.element_of(value, c.op.results[0].dtype))


@lowers("arange")
def arange(c: Context, first: Any, end: Any = None, step: Any = 1) -> Tensor:
    start, end = (0, first) if end is None else (first, end)
    supported(all(type(value_of(bound)) is int for bound in (start, end, step)) and value_of(step) > 0)
    begin, stride = c.size(start), c.fixed(step)
    length = c.extent((c.size(end) - begin).ceil_div(stride))
    if stride == 1 and begin.is_constant and abs(begin.hint) < 2**30:
        return c.define([length], lambda i: Position(begin + i[0]))

    def element(i: Index) -> Number:
        steps = Number(Position(i[0])).to(torch.int64) * stride
        return steps if begin is ZERO else steps + begin

    return c.define([length], element)

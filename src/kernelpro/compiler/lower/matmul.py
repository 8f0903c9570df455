"""Matmuls: which precision they get, how their operands are laid out, and whether cuBLAS keeps them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Dot, Expr, Index, Load, Tensor, cast, compute_type
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, product, unflatten
from kernelpro.compiler.ir.scaling import is_fp8
from kernelpro.compiler.ir.traversal import tensors_read
from kernelpro.compiler.lower.attention import chained
from kernelpro.compiler.lower.context import Context, at, lowers, supported
from kernelpro.compiler.lower.library import library_call
from kernelpro.compiler.lower.reductions import reduced

ONE_TILE = 256  # an operand whose elements meet no more of the other's than this is loaded about once
REUSE_IN_REGISTERS = 8192  # beyond it, a copy costs less than passing the operand through registers for each tile


@dataclass(frozen=True)
class MatmulConfig:
    """How one matmul or convolution is done."""

    operand_type: torch.dtype
    precision: str
    in_library: bool
    repacked: bool
    other_prologue: bool
    bare: bool


def matmul_config(
    c: Context, left: Tensor, right: Tensor, flops: int, may_use_tf32: bool, is_dot: bool = True, name: str = ""
) -> MatmulConfig:
    key = " ".join([name or c.op.name, *("x".join(str(size.hint) for size in x.shape) for x in (left, right))])
    c.program.matmuls[key] = c.program.matmuls.get(key, 0) + flops
    operand_type = torch.float16 if left.dtype == torch.float32 and c.terms.precision == "half" else left.dtype
    exact = "tf32x3" if c.program.features.tf32x3 else "ieee"
    precision = "tf32" if may_use_tf32 or c.terms.precision != "match" else exact
    precision = "ieee" if c.structure.exact_matmuls else precision
    in_library = key in c.structure.library or (is_dot and not c.chip_has("triton_mma"))
    changed = (key in keys for keys in (c.structure.repacked, c.structure.prologues, c.structure.bare))
    return MatmulConfig(operand_type, precision, in_library, *changed)


def is_weight(c: Context, x: Tensor) -> bool:
    return x.base.text in c.program.graph.weights


def is_quantised(x: Tensor) -> bool:
    """Whether it is worked out, element by element, from integers or fp8 values that take less memory."""
    pending, seen = [x], {x}
    while pending:
        tensor = pending.pop()
        if tensor.body is None or tensor.body.has_loop:
            is_narrow = is_fp8(tensor.dtype) or not (tensor.dtype.is_floating_point or tensor.dtype == torch.bool)
            if is_narrow and tensor.nbytes < x.nbytes:
                return True
        else:
            large = [y for y in tensors_read(tensor.body) if y not in seen and y.nbytes >= x.nbytes // 16]
            pending += large
            seen.update(large)
    return False


def packed(c: Context, x: Tensor, dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """A stored copy of `x`. Whatever computes `x` is inlined into it, so only memory that exists is really copied."""
    if (key := (x, dtype, tuple(order))) not in c.copies:
        name = "weight" if is_weight(c, x) else x.base.name
        copy = c.copies[key] = c.define(x.shape, lambda i: cast(x[i], dtype), dtype, f"{name}_packed")
        copy.order, copy.label = tuple(order), "pack"
        c.program.stored.add(copy)
        c.program.packed.add(copy)
    return c.copies[key]


def offer_prologue(c: Context, x: Tensor, how: MatmulConfig, by_default: bool) -> None:
    """Fusion takes it up if `x` turns out to be pointwise work on what is stored anyway."""
    if x.base in c.program.stored:
        c.program.prologues[x.base] = c.program.prologues.get(x.base, True) and by_default != how.other_prologue


def as_it_lies(c: Context, x: Tensor, reuse: int) -> Tensor:
    """An operand that is not repacked. If it is computed, that is done once, unless each element is loaded once."""
    if x.base.body is not None and reuse > ONE_TILE:
        source = x.base
        while isinstance(source.body, Load) and source.body.tensor.numel.hint < source.numel.hint:
            source = source.body.tensor.base  # a copy of a broadcast
        c.program.stored.add(source)
    return x


def in_library(
    c: Context,
    how: MatmulConfig,
    shape: Sequence[Poly],
    without: str | None = None,
    layout: tuple[int, ...] | None = None,
) -> Tensor:
    """The op as a PyTorch call at the precision allowed; the caller adds the argument that it goes `without`."""

    def operand(name: str, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(operand(name, item) for item in argument)
        tensor = c.current.get(getattr(argument, "id", -1))
        if name == without or tensor is None:
            return None if name == without else argument
        is_ready = tensor.dtype == how.operand_type and layout in (None, tensor.order if tensor.body is None else ())
        if is_ready or not tensor.dtype.is_floating_point:
            return tensor
        return packed(c, tensor, how.operand_type, layout or tensor.order)

    call = library_call(c, {name: operand(name, argument) for name, argument in c.op.arguments.items()})
    if how.operand_type == torch.float32 and how.precision == "tf32" and not c.op.name.startswith("conv"):
        call.template = f"with_tf32(lambda: {call.template})"
    result = c.call(call, shape, how.operand_type, c.op.name)
    result.order = layout or result.order
    return result


def takes_any_layout(c: Context, how: MatmulConfig) -> bool:
    """Whether one operand may go through registers, and so lie either way; see `loops/register_operands.py`."""
    return c.program.features.wgmma and how.operand_type == torch.float32 and how.precision == "tf32"


def _is_awkward(x: Tensor, summed: list[int], how: MatmulConfig) -> bool:
    """TF32 needs its operands contiguous along the sum: the other layout measured four times slower."""
    innermost = next((dim for dim in reversed(x.order) if x.shape[dim] is not ONE), None)
    return how.operand_type == torch.float32 and how.precision != "ieee" and innermost not in summed


def matmul_operand(
    c: Context, x: Tensor, summed: list[int], how: MatmulConfig, reuse: int, in_registers: bool = False
) -> Tensor:
    """With `in_registers` it may stay as it lies, and is copied only if that costs little beside the matmul."""
    awkward = _is_awkward(x, summed, how)
    may_stay = in_registers and x.dtype == how.operand_type and x.base.body is None
    worth_it = reuse > (REUSE_IN_REGISTERS if may_stay else ONE_TILE) or (c.terms.frozen_weights and is_weight(c, x))
    if not (awkward or x.dtype != how.operand_type) or worth_it == how.repacked:
        return as_it_lies(c, x, reuse)
    return packed(c, x, how.operand_type, sorted(x.order, key=summed.__contains__) if awkward else x.order)


def contract(
    c: Context,
    left: Tensor,
    right: Tensor,
    labels: tuple[Sequence[str], Sequence[str], Sequence[str]],
    finish: Callable[[Number, Index], Number] = lambda value, index: value,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """An einsum of two operands. `finish` is what the op itself adds to the matmul."""
    supported(left.dtype == right.dtype and all(len(set(names)) == len(names) for names in labels))
    sizes: dict[str, Poly] = {}
    for name, size in [*zip(labels[0], left.shape, strict=True), *zip(labels[1], right.shape, strict=True)]:
        (sizes[name],) = c.broadcast_shapes([(sizes.get(name, ONE),), (size,)])
    summed = [name for name in sizes if name not in labels[2]]
    shape, depth = tuple(sizes[name] for name in labels[2]), product(sizes[name] for name in summed)
    spans = [
        {n for n, size in zip(names, x.shape, strict=True) if size is not ONE}
        for names, x in zip(labels, (left, right), strict=False)
    ]
    rows, cols = (product(sizes[n] for n in own - other if n not in summed).hint for own, other in (spans, spans[::-1]))

    def element(x: Tensor, names: Sequence[str], index: Index, inner: Sequence[Poly]) -> Number:
        places = dict(zip((*labels[2], *summed), (*index, *inner), strict=True))
        return at(x, [places[name] for name in names])

    inner = Axis("k", depth)
    digits = unflatten(inner.poly, (sizes[name] for name in summed))

    @cache
    def on_tensor_cores() -> MatmulConfig:
        supported(left.dtype in (torch.float32, torch.float16, torch.bfloat16))
        return matmul_config(c, left, right, 2 * (product(shape) * depth).hint, may_use_tf32=False)

    def summed_dims(names: Sequence[str]) -> list[int]:
        return [dim for dim, name in enumerate(names) if name in summed]

    def laid_out(x: Tensor, names: Sequence[str], how: MatmulConfig, reuse: int, in_registers: bool = False) -> Tensor:
        supported(not how.in_library)
        return matmul_operand(c, x, summed_dims(names), how, reuse, in_registers)

    def dot(first: Tensor, second: Tensor, how: MatmulConfig, index: Index) -> Dot:
        a, b = element(first, labels[0], index, digits), element(second, labels[1], index, digits)
        return Dot((), (), inner, a.expr, b.expr, how.operand_type, how.precision, product(shape).hint)

    def as_scores(index: Index, key: Axis) -> Expr:
        """A chain loads a query once, so only the keys are worth laying out."""
        how = on_tensor_cores()
        if key in element(left, labels[0], index, digits).expr.axes:
            return finish(Number(dot(laid_out(left, labels[0], how, cols), right, how, index)), index).expr
        return finish(Number(dot(left, laid_out(right, labels[1], how, rows), how, index)), index).expr

    def as_chain(weights: Tensor, values: Tensor, names: Sequence[Sequence[str]], reuse: int) -> Tensor | None:
        def value(index: Index, key: Poly) -> Expr:
            return element(laid_out(values, names[1], on_tensor_cores(), reuse), names[1], index, [key]).expr

        return chained(c, shape, depth, lambda i, key: element(weights, names[0], i, [key]).expr, value)

    def finished(total: Tensor) -> Tensor:
        result = c.define(shape, lambda i: finish(at(total, (*i, *(ZERO,) * (len(total.shape) - len(i)))), i), dtype)
        c.program.contractions[result] = as_scores
        return result

    if len(summed) == 1 and (
        chain := as_chain(left, right, labels, rows) or as_chain(right, left, labels[1::-1], cols)
    ):
        return finished(chain)

    # Unpacking a weight and multiplying it by FMA takes longer than reading it, even for one token.
    is_unpacked = rows == 1 < cols and left.dtype.itemsize == 2 and c.fusions.vector_matmuls and is_quantised(right)
    is_vector = min(rows, cols) == 1 and not (is_unpacked and not on_tensor_cores().in_library)
    if is_vector or depth.hint == 1:  # each element is used once: a reduction reads it at full speed
        rank = len(shape)
        supported(compute_type(left.dtype).itemsize >= 4)

        def term(i: Index) -> Number:
            return element(left, labels[0], i[:rank], i[rank:]) * element(right, labels[1], i[:rank], i[rank:])

        (total,) = reduced(c, "sum", (*shape, *map(sizes.__getitem__, summed)), range(rank, rank + len(summed)), term)
        return finished(total)

    how = on_tensor_cores()
    if how.in_library:
        result = in_library(c, how, shape)
        return result if result.dtype == left.dtype else c.define(shape, lambda i: result[i])
    copied = [x.numel.hint * _is_awkward(x, summed_dims(y), how) for x, y in zip((left, right), labels, strict=False)]
    may_stay = takes_any_layout(c, how) and min(rows, cols) >= 16 and max(rows, cols) >= 64
    first = laid_out(left, labels[0], how, cols, may_stay and copied[0] >= copied[1])
    second = laid_out(right, labels[1], how, rows, may_stay and copied[0] < copied[1])
    offer_prologue(c, first, how, by_default=False)
    result = finished(c.define(shape, partial(dot, first, second, how), torch.float32, "matmul"))
    c.program.stored.update([result] * how.bare)
    return result


def _matmul_labels(left: Tensor, right: Tensor) -> tuple[list[str], list[str], list[str]]:
    def batch(rank: int) -> list[str]:
        return [f"b{rank - dim}" for dim in range(rank - 2)]

    a, b = len(left.shape), len(right.shape)
    rows, cols = ["m"] * (a > 1), ["n"] * (b > 1)
    return [*batch(a), *rows, "k"], [*batch(b), "k", *cols], [*batch(max(a, b)), *rows, *cols]


@lowers("matmul", "mm", "bmm", "mv", "dot")
def matmul(c: Context, x: Tensor, other: Any = None, mat2: Any = None, vec: Any = None, tensor: Any = None) -> Tensor:
    right = other or mat2 or vec or tensor
    return contract(c, x, right, _matmul_labels(x, right))


@lowers("addmm", "baddbmm")
def add_matmul(
    c: Context,
    x: Tensor,
    beta: Any,
    alpha: Any,
    mat1: Any = None,
    mat2: Any = None,
    batch1: Any = None,
    batch2: Any = None,
) -> Tensor:
    left, right, dtype = mat1 or batch1, mat2 or batch2, compute_type(x.dtype)
    c.broadcast_shapes([(*left.shape[:-1], right.shape[-1]), x.shape])
    keeps = c.fixed(beta) != 0

    def finish(value: Number, index: Index) -> Number:
        scaled = value * c.scalar(alpha, dtype)
        return scaled + at(x, index) * c.fixed(beta) if keeps else scaled

    return contract(c, left, right, _matmul_labels(left, right), finish)


@lowers("linear")
def linear(c: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    supported(len(weight.shape) == 2 and (bias is None or len(bias.shape) <= 1))
    c.broadcast_shapes([weight.shape[:1], bias.shape if bias else ()])
    rows = [f"m{dim}" for dim in range(len(x.shape) - 1)]
    labels = [*rows, "k"], ["n", "k"], [*rows, "n"]
    return contract(c, x, weight, labels, lambda value, index: value + at(bias, index) if bias else value)


@lowers("outer")
def outer(c: Context, x: Tensor, vec2: Tensor) -> Tensor:
    return contract(c, x, vec2, ("m", "n", "mn"))


@lowers("einsum")
def einsum(c: Context, equation: str, tensors: Sequence[Tensor], path: Any) -> Tensor:
    """More than two operands are taken two at a time, the pair with the smallest result first."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    supported(arrow and len(tensors) >= 2)
    terms = [
        (x, _spelled_out(text, len(x.shape) - len(text) + 3)) for x, text in zip(tensors, given.split(","), strict=True)
    ]
    wanted = _spelled_out(result, len(c.op.results[0].shape) - len(result) + 3)
    supported(len(terms) == 2 or (not c.structure.library and c.chip_has("triton_mma")))
    sizes = {
        name: size.hint for x, names in terms for name, size in zip(names, x.shape, strict=True) if size is not ONE
    }

    def kept(pair: tuple[int, int]) -> list[str]:
        later = {*wanted, *(name for n, (_, names) in enumerate(terms) if n not in pair for name in names)}
        return (
            wanted
            if len(terms) == 2
            else [n for n in dict.fromkeys(terms[pair[0]][1] + terms[pair[1]][1]) if n in later]
        )

    while len(terms) > 1:
        pairs = [(a, b) for b in range(len(terms)) for a in range(b)]
        pair = min(pairs, key=lambda pair: torch.Size(sizes.get(name, 1) for name in kept(pair)).numel())
        (left, a), (right, b), names = terms[pair[0]], terms[pair[1]], kept(pair)
        terms = [term for n, term in enumerate(terms) if n not in pair] + [
            (contract(c, left, right, (a, b, names)), names)
        ]
    return terms[0][0]


def _spelled_out(text: str, hidden: int) -> list[str]:
    before, dots, after = text.partition("...")
    return [*before, *(f"b{dim}" for dim in range(hidden if dots else 0, 0, -1)), *after]

"""The gradients of a convolution: that of its input is the opposite convolution, and that of its weight a matmul."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Dot, Expr, Index, Tensor, constant
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, product, unflatten
from kernelpro.compiler.ir.traversal import within
from kernelpro.compiler.ir.windows import SMALLEST_STEP, Convolution, Window
from kernelpro.compiler.lower.context import Context, lowers, memory_order, supported
from kernelpro.compiler.lower.convolution import convolved
from kernelpro.compiler.lower.matmul import MatmulConfig, as_it_lies, matmul_config, packed
from kernelpro.compiler.lower.reductions import reduced
from kernelpro.compiler.lower.windows import windows_over


@lowers("convolution_backward")
def convolution_backward(
    c: Context,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
    output_mask: tuple[bool, bool, bool],
) -> Tensor:
    """Only as a derivative asks for it: one gradient at a time, and with shapes that agree by construction."""
    supported(c.program.cotangents and sum(output_mask) == 1 and not output_mask[2])
    supported(grad.dtype in (torch.float32, torch.float16, torch.bfloat16) and len(grad.shape) == len(weight.shape))
    of_input, count = output_mask[0], c.extent(c.size(groups))
    outer, inner = c.sizes.quotient(weight.shape[0], count), weight.shape[1]
    image, per_window = (grad, input) if transposed else (input, grad)
    if of_input and not transposed:
        stride, dilation = c.fixed(stride), c.fixed(dilation)
    windows = windows_over(c, grad if of_input else image, weight.shape[2:], stride, padding, dilation)
    conv = Convolution(windows, not transposed, *((inner, outer) if transposed else (outer, inner)))
    is_direct = conv.is_direct(count) if of_input else ONE in (outer, product(weight.shape[1:]))
    flops = 2 * (per_window.numel * product(weight.shape[1:])).hint
    name = f"conv_{'input' if of_input else 'weight'}_grad"
    how = matmul_config(c, input, weight, flops, may_use_tf32=True, is_dot=not is_direct, name=name)
    how = replace(how, operand_type=grad.dtype)  # gradients underflow in fp16
    supported(not how.in_library)
    if of_input:
        total = convolved(c, conv, how, grad, weight, input.shape, is_direct)
    else:
        terms = _WeightTerms(per_window, image, windows, outer, inner)
        total = _by_reduction(c, terms, weight.shape) if is_direct else _by_matmul(c, terms, how, weight.shape)
    reduced_places = (ZERO,) * (len(total.shape) - len(weight.shape))
    result = c.define((input if of_input else weight).shape, lambda i: total[*i, *reduced_places])
    c.program.stored.update([result] * how.bare)
    return result


@dataclass(frozen=True)
class _WeightTerms:
    """A weight's gradient sums, over all windows, the window's own value times the one under that weight's tap."""

    per_window: Tensor  # the gradient of the output; for a transposed convolution, the input
    image: Tensor
    windows: list[Window]
    outer: Poly  # channels per group, of the first
    inner: Poly  # and of the image

    @property
    def summed(self) -> Index:
        return self.per_window.shape[0], *self.per_window.shape[2:]

    def factors(self, weight: Index, place: Index) -> tuple[Expr, Expr]:
        (row, channel, *taps), (batch, *pixel) = weight, place
        sources = list(map(Window.source, self.windows, pixel, taps))
        under = self.image[batch, row // self.outer * self.inner + channel, *(source for source, _ in sources)]
        guards = [guard for _, some in sources for guard in some]
        return self.per_window[batch, row, *pixel], within(guards, under, constant(0, torch.float32))


def _by_reduction(c: Context, terms: _WeightTerms, shape: Index) -> Tensor:
    for operand in (terms.per_window, terms.image):
        as_it_lies(c, operand, reuse=2**30)
    rank = len(shape)

    def term(index: Index) -> Number:
        left, right = terms.factors(index[:rank], index[rank:])
        return Number(left) * Number(right)

    return reduced(c, "sum", (*shape, *terms.summed), range(rank, rank + len(terms.summed)), term)[0]


def _by_matmul(c: Context, terms: _WeightTerms, how: MatmulConfig, shape: Index) -> Tensor:
    """TF32 needs its operands contiguous along the sum, which runs over pixels. 16-bit ones may be channels-last."""
    plain, channels_last = tuple(range(len(shape))), (0, *range(2, len(shape)), 1)
    by_channels = (how.operand_type.itemsize == 2 and terms.inner.hint >= SMALLEST_STEP) != how.repacked
    order = channels_last if by_channels else plain

    def laid_out(x: Tensor) -> Tensor:
        return x if x.body is None and x.order == order else packed(c, x, how.operand_type, order)

    terms = replace(terms, per_window=laid_out(terms.per_window), image=laid_out(terms.image))
    inner = Axis("k", product(terms.summed))

    def element(in_order: Index) -> Dot:
        index = tuple(in_order[order.index(dim)] for dim in plain)
        left, right = terms.factors(index, unflatten(inner.poly, terms.summed))
        return Dot((), (), inner, left, right, how.operand_type, how.precision, product(shape).hint)

    # The tile's columns take the order of the tensor that is stored, and must have that of the image.
    total = c.define((shape[dim] for dim in order), element, torch.float32, "matmul")
    c.program.stored.update([total] * (order != memory_order(c.op.results[0])))
    return c.define(shape, lambda i: total[(i[dim] for dim in order)], torch.float32)

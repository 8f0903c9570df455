"""Convolutions in 1 to 3 dimensions: an implicit matmul, or a plain window when each channel stands alone."""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from kernelpro.compiler.ir.expr import (
    Expr,
    Index,
    Reduce,
    Tensor,
    constant,
    open_guards,
    position,
    taps_for,
)
from kernelpro.compiler.ir.index import Axis, Poly, product, unnamed
from kernelpro.compiler.ir.tiling import LONGEST_WINDOW
from kernelpro.compiler.ir.traversal import within
from kernelpro.compiler.ir.windows import SMALLEST_STEP, VECTOR, Convolution, ImplicitGemm, Tap, tap_of_any_phase
from kernelpro.compiler.lower.context import Context, at, lowers, memory_order, supported
from kernelpro.compiler.lower.matmul import (
    ONE_TILE,
    MatmulConfig,
    as_it_lies,
    in_library,
    matmul_config,
    offer_prologue,
    packed,
    takes_any_layout,
)
from kernelpro.compiler.lower.windows import over_window, per_dimension, windows_over

# So many terms of a sum, for each step of the stride, take as long as a store that has its sector to itself.
TERMS_PER_STORE = 32
ONE_STEP = 32  # terms


@lowers(*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
def convolution(
    c: Context,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    output_padding: Any = 0,
) -> Tensor:
    rank, transposed = len(weight.shape) - 2, "transpose" in c.op.name
    supported(len(x.shape) == rank + 2 and x.dtype in (torch.float32, torch.float16, torch.bfloat16))
    if isinstance(padding, str):
        supported(padding == "valid" or all(size.is_constant and size.hint % 2 for size in weight.shape[2:]))
        spacing = per_dimension(c, c.fixed(dilation), rank)
        padding = tuple(
            d.hint * (k.hint // 2) * (padding == "same") for d, k in zip(spacing, weight.shape[2:], strict=True)
        )
    stride, dilation = (c.fixed(stride), c.fixed(dilation)) if transposed else (stride, dilation)
    windows = windows_over(c, x, weight.shape[2:], stride, padding, dilation)
    count = c.extent(c.size(groups))
    if transposed:
        conv = Convolution(
            windows, True, c.sizes.quotient(c.sizes.equate(x.shape[1], weight.shape[0]), count), weight.shape[1]
        )
        extra = per_dimension(c, output_padding, rank)
        sizes = [
            (unnamed(w.size) - 1) * w.stride - w.padding * 2 + w.span + more
            for w, more in zip(windows, extra, strict=True)
        ]
    else:
        c.sizes.equate(x.shape[1], weight.shape[1] * count)
        conv = Convolution(windows, False, weight.shape[1], c.sizes.quotient(weight.shape[0], count))
        sizes = [window.outputs() for window in windows]
    shape = (x.shape[0], conv.outputs * count, *map(c.extent, sizes))
    c.broadcast_shapes([shape[1:2], bias.shape if bias else ()])
    flops = 2 * (product((*shape[1:], x.shape[0], conv.inputs, *conv.steps()))).hint
    is_direct = conv.is_direct(count)
    how = matmul_config(c, x, weight, flops, may_use_tf32=True, is_dot=not is_direct)
    if how.in_library:
        # cuDNN takes half the time on channels-last tensors, and would add the bias in a pass of its own.
        wants_copy = x.base.body is not None or how.operand_type != x.dtype or conv.inputs.hint >= SMALLEST_STEP
        layout = (0, *range(2, rank + 2), 1) if rank > 1 and wants_copy != how.repacked else None
        total = in_library(c, how, shape, without="bias", layout=layout)
    else:
        total = convolved(c, conv, how, x, weight, shape, is_direct)
    if how.in_library and not bias and total.dtype == x.dtype and total.order == memory_order(c.op.results[0]):
        return total
    result = c.define(shape, lambda i: at(total, i) + at(bias, i[1:2]) if bias else at(total, i))
    c.program.stored.update([result] * how.bare)
    return result


def convolved(
    c: Context, conv: Convolution, how: MatmulConfig, x: Tensor, weight: Tensor, shape: Index, is_direct: bool
) -> Tensor:
    if is_direct:
        return _direct(c, conv, as_it_lies(c, x, reuse=2**30), weight, shape)
    return _implicit_gemm(c, conv, how, x, weight, shape)


def _own_steps(taps: list[Tap], steps: Index) -> list[Poly]:
    return list(open_guards(tap.count - 1 - step for tap, step in zip(taps, steps, strict=True)))


def _direct(c: Context, conv: Convolution, x: Tensor, weight: Tensor, shape: Index) -> Tensor:
    channel, steps = Axis("in_channel", conv.inputs), taps_for(conv.steps())

    def element(index: Index) -> Expr:
        places = tuple(map(position, steps))
        taps = conv.taps(index, places)
        source, place = conv.operands(index, taps, position(channel))
        guards = [guard for tap in taps for guard in tap.guards]
        term = at(weight, place) * within(guards, x[source], constant(0, torch.float32))
        return over_window("sum", (channel, *steps), term, _own_steps(taps, places), product(shape))

    return c.define(shape, element, torch.float32)


def _repays_packing(conv: Convolution, readers: int, through_registers: bool) -> bool:
    """Whether an element of the input is loaded often enough, in 16 bytes at a time and not in 4, to pay for a copy.

    On an H200, the 9 loads of a 3 x 3 window saved 0.33 ms at 64 channels, nearly twice the time of copying them at
    full bandwidth. At 8 channels they saved 0.05 ms, which is as much as that copy. Loads that go
    `through_registers` are estimated to lose a third as much as those did.
    """
    channels = conv.inputs.hint
    loads = prod(w.taps.hint / (1 if conv.transposed else w.stride.hint) for w in conv.windows)
    loads *= -(-conv.outputs.hint // 128) * readers
    if (channels < SMALLEST_STEP or through_registers) and not conv.transposed:
        loads *= conv.windows[-1].stride.hint  # strided loads take so many times the cache lines
    growth = -(-channels // VECTOR) * VECTOR / channels
    return growth <= 2 and loads >= (9 if channels < SMALLEST_STEP or through_registers else 4 if channels < 64 else 3)


def _convolutions_of_input(c: Context) -> int:
    """Those that would share its packed copy."""
    alike = (op for op in c.program.graph.ops if op.name == c.op.name)
    return max(1, sum(op.tensors()[0].id == c.op.tensors()[0].id for op in alike))


def _has_scattered_stores(c: Context, conv: Convolution) -> bool:
    """Whether programs that each take one phase would spend most of their time on stores that lie a stride apart."""
    last, layout = conv.windows[-1], memory_order(c.op.results[0])
    if not (conv.transposed and last.stride.hint > 2 and last.taps.is_constant and layout[-1] == len(layout) - 1):
        return False
    terms = conv.inputs.hint * last.taps.hint * prod(w.taps.hint / w.stride.hint for w in conv.windows[:-1])
    is_fused = c.structure.deep_epilogues and c.fusions.deep_epilogues and not c.program.graph.gradients
    has_whole_steps = conv.inputs.hint >= SMALLEST_STEP and 1 < last.taps.hint <= LONGEST_WINDOW
    return is_fused and has_whole_steps and terms <= TERMS_PER_STORE * last.stride.hint


def _shares_window(c: Context, conv: Convolution, x: Tensor) -> bool:
    """Where one step takes the whole sum, a program can load its input once for all phases."""
    terms = product((conv.inputs.ceil_div(VECTOR) * VECTOR, *conv.steps()))
    is_one_step = terms.is_constant and terms.hint <= ONE_STEP and conv.inputs.hint < SMALLEST_STEP
    return is_one_step and conv.can_share_window and x in c.program.packed and c.program.features.wgmma


def _tap_by_tap(c: Context, gemm: ImplicitGemm, shape: Index) -> Tensor:
    """Neighbouring outputs share a tile. It takes a matmul for every tap, and each output keeps those that reach it."""
    window = gemm.conv.windows[-1]
    apart, (tap,) = (window.taps, *shape), taps_for([window.taps])

    def term(index: Index) -> Expr:
        single = {len(shape) - 3: tap_of_any_phase(window, index[-1], index[0])[0]}
        return gemm.element(index[1:], product(apart).hint, single)

    def total(index: Index) -> Expr:
        reaches = tap_of_any_phase(window, index[-1], tap.poly)[1]
        return Reduce("sum", 0, (tap,), terms[tap.poly, *index], (reaches,), "window", product(shape).hint)

    terms = c.define(apart, term, torch.float32, "conv_tap")
    return c.define(shape, total, torch.float32, "conv")


def _implicit_gemm(c: Context, conv: Convolution, how: MatmulConfig, x: Tensor, weight: Tensor, shape: Index) -> Tensor:
    """Rows are output pixels and columns output channels. Packed operands have their channels innermost."""
    spatial = range(2, len(shape))
    by_tap = conv.inputs.hint >= SMALLEST_STEP
    is_free = x.base.body is not None
    if (is_free or _repays_packing(conv, _convolutions_of_input(c), takes_any_layout(c, how))) != how.repacked:
        x = packed(c, x, how.operand_type, (0, *spatial, 1))
    else:
        x = as_it_lies(c, x, reuse=2**30)
    offer_prologue(c, x, how, by_default=(product(w.taps for w in conv.windows) * conv.outputs).hint <= ONE_TILE)
    if by_tap or x.order[-1] == 1 or conv.transposed:
        weight = packed(c, weight, how.operand_type, (1, *spatial, 0) if conv.transposed else (0, *spatial, 1))
    gemm = ImplicitGemm(conv, x, weight, how.operand_type, how.precision, _shares_window(c, conv, x))
    if _has_scattered_stores(c, conv):
        return _tap_by_tap(c, gemm, shape)
    total = c.define(shape, lambda i: gemm.element(i, product(shape).hint), torch.float32, "conv")
    c.program.convolutions[total] = gemm
    return total

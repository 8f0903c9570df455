"""The time of one PyTorch op on a GPU: its bytes and FLOPs, at the rates that its kind of kernel reaches.

The constants were set against KernelBench's published H100 times; docs/results.md has its errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from kernelpro.hardware import Target
from kernelpro.intercept.torch_calls import RECURRENT, LibraryCall, tensors_in
from kernelpro.profilers.estimate.cost import Cost, overlapped, round_up
from kernelpro.profilers.estimate.values import on_real_tensors
from kernelpro.profilers.roofline import distinct_bytes, tflops
from kernelpro.records import Precision

HOST_LINK_TBPS = 0.012  # from pageable memory over PCIe
STRIDED_CLOCKS = 0.75  # of one multiprocessor, for each element of a kernel that works out an offset for it
POOL_CLOCKS = (2.0, 0.22)  # for each output, and for each tap of its window
DEPTHWISE_CLOCKS = (1.5, 0.13)
RECURRENT_STEP_US = 10.0
SORT_TILE = 4096  # keys that one program sorts; PyTorch leaves longer rows to CUB's radix sort
SORT_CLOCKS = 3  # for each key, in each pass over 8 of its bits
GROUP_TILE = 128  # each group of a grouped matmul is padded to whole tiles
OPERANDS = {
    **{torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"},
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), "fp8"),
}
_SIZE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_")
_GATHERS = ("embedding", "index", "index_select", "gather", "take", "nll_loss_forward")
_SCATTERS = ("index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_", "scatter_reduce_")


@dataclass(frozen=True)
class _Kernel:
    """An op with a kernel of its own. Clocks are one multiprocessor's."""

    passes: int  # over its input
    element_clocks: float
    row_clocks: float = 0  # the least for each row, where one program takes a row
    serial_clocks: float = 0  # for each element of that row, which no other program helps with


_KERNELS = {
    **dict.fromkeys(("_softmax", "_log_softmax"), _Kernel(2, 0.4, serial_clocks=0.5)),
    **dict.fromkeys(("native_layer_norm", "rms_norm"), _Kernel(2, 0.3, row_clocks=400, serial_clocks=3.8)),
    **dict.fromkeys(("native_group_norm", "native_batch_norm", "cudnn_batch_norm"), _Kernel(2, 1.2, serial_clocks=0.9)),
    **dict.fromkeys(("cumsum", "cumprod"), _Kernel(1, 1.1)),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"), _Kernel(3, 0)),
    "logsumexp": _Kernel(6, 1),
    "topk": _Kernel(4, 3, serial_clocks=3),
    "native_dropout": _Kernel(1, 0.5),
}


def library_cost(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    return replace(_MODELS.get(call.name, _traffic)(call, target, precision), waits=call.waits)


def has_flops(call: LibraryCall) -> bool:
    return call.name in _MODELS


def factors(call: LibraryCall) -> list[torch.Tensor]:
    """The two operands of a matmul; none for another op."""
    name = call.name.removeprefix("aten.")
    return call.inputs[:2] if name in (*_SCALED, *_GROUPED) else call.inputs[-2:] if name in _PRODUCTS else []


def operands_read(call: LibraryCall) -> list[torch.Tensor]:
    name = call.name.removeprefix("aten.")
    return call.inputs[1:] if name.endswith(_SIZE_ONLY) or name in ("copy_", *_SCATTERS) else call.inputs


def bytes_written(call: LibraryCall, result: torch.Tensor) -> int:
    is_scatter = call.name.removeprefix("aten.") in _SCATTERS
    return min(distinct_bytes(result), distinct_bytes(call.inputs[-1])) if is_scatter else distinct_bytes(result)


def gathers_from(call: LibraryCall, tensor: torch.Tensor) -> bool:
    return call.name.removeprefix("aten.") in _GATHERS and tensor is call.inputs[0]


def groups_used(call: LibraryCall) -> float:
    """The share of a grouped matmul's stacked matrices that have any rows to multiply."""
    is_stacked = call.name.removeprefix("aten.") in _GROUPED and sum(x.dim() for x in factors(call)) == 5
    sizes = _group_sizes(call) if is_stacked else []
    return sum(map(bool, sizes)) / len(sizes) if sizes else 1


def _group_sizes(call: LibraryCall) -> list[int]:
    """Equal, if the offsets are not known."""
    (left, right), offsets = factors(call), call.arguments["offs"]
    if (ends := call.contents(offsets, "assume")) is None:
        total = right.shape[-1] if left.dim() == 3 else left.shape[0 if right.dim() == 3 else 1]
        return [total // len(offsets)] * len(offsets)
    with on_real_tensors():
        return ends.diff(prepend=ends.new_zeros(1)).clamp(min=0).tolist()


def _memory_ms(moved: float, target: Target) -> float:
    return moved / target.copy_tbps / 1e9


def _clocks_ms(clocks: float, target: Target) -> float:
    return clocks / target.cores / target.clock_ghz / 1e6


def _bytes(call: LibraryCall) -> float:
    name = call.name.removeprefix("aten.")
    inputs = [distinct_bytes(tensor) for tensor in {id(tensor): tensor for tensor in call.inputs}.values()]
    written = sum(map(distinct_bytes, call.outputs))
    if name.endswith(_SIZE_ONLY):
        return written
    if name in _GATHERS:
        return min(inputs[0], written * 2) + sum(inputs[1:]) + written
    if name in _SCATTERS:
        return 2 * sum(inputs[1:])
    return sum(inputs[1:] if name == "copy_" else inputs) + written


def _traffic(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    name, moved, tensors = call.name.removeprefix("aten."), _bytes(call), call.inputs + call.outputs
    if any(tensor.is_cpu and tensor.dim() for tensor in tensors) and name in ("_to_copy", "copy_"):
        return Cost(moved / 2 / HOST_LINK_TBPS / 1e9, moved / 2, host_bytes=moved / 2)
    if name == "sort" and call.inputs[0].dim():
        return _sort(call, target)
    results = call.outputs[0].numel() if call.outputs else 0
    if kernel := _KERNELS.get(name):
        source = call.inputs[0]
        rows = _rows(call, source)
        length = source.numel() / rows
        resident = "softmax" in name and length <= 1024  # a warp keeps the row in registers
        if not resident and call.arguments.get("training") is not False:
            moved += (kernel.passes - 1) * distinct_bytes(source)
        clocks = max(source.numel() * kernel.element_clocks, rows * kernel.row_clocks)
        clocks = max(clocks, length * kernel.serial_clocks * target.cores)
    elif "pool" in name:
        size = call.arguments.get("kernel_size") or []
        taps = math.prod(size * (3 if "3d" in name else 2) if len(size) == 1 else size)
        clocks = results * (POOL_CLOCKS[0] + taps * POOL_CLOCKS[1]) if size else 0
    else:
        alike = all(t.stride() == tensors[-1].stride() and t.shape == tensors[-1].shape for t in tensors if t.dim())
        clocks = 0 if alike or name in _SCATTERS else results * STRIDED_CLOCKS
    return Cost(max(_memory_ms(moved, target), _clocks_ms(clocks, target)), moved, _clocks_ms(clocks, target))


def _sort(call: LibraryCall, target: Target) -> Cost:
    """The launches are those of PyTorch's Sort.cpp and SortStable.cu, and of CUB's onesweep, with its memsets."""
    source = call.inputs[0]
    keys, size, rows = source.numel(), source.element_size(), _rows(call, source)
    length, passes = keys // rows, size
    serial = min(length, SORT_TILE) * passes  # keys that one program ranks, one pass after the other
    trips, onesweep = passes, 4 + 2 * passes
    if length <= SORT_TILE:  # it writes the indices, copies the keys, and sorts both on the chip
        kernels, trips = 4, 2
    elif rows == 1 or length >= 1_000_000:
        kernels, serial = 1 + rows * onesweep, rows * serial
    elif rows < 128:  # all keys together, and then once more by their rows
        kernels, passes, trips, serial = 2 + onesweep + 6, passes + 1, passes + 2, serial + SORT_TILE
    else:  # one program for each row
        kernels, serial = 1 + passes, length * passes
    moved = 2 * trips * keys * (size + 8)
    busy_ms = _clocks_ms(max(keys * passes, serial * target.cores) * SORT_CLOCKS, target)
    return Cost(max(busy_ms, _memory_ms(moved, target)), moved, busy_ms, kernels=kernels)


def _rows(call: LibraryCall, source: torch.Tensor) -> int:
    """How many statistics the op works out."""
    if "normalized_shape" in call.arguments:
        return max(1, source.numel() // math.prod(call.arguments["normalized_shape"]))
    if isinstance(axis := call.arguments.get("dim"), int) and source.dim():
        return source.numel() // source.shape[axis]
    has_statistics = "norm" in call.name and call.arguments.get("training") is not False
    return max(1, call.outputs[1].numel()) if has_statistics else source.numel()


def _operands(tensor: torch.Tensor, precision: Precision, by_default: str = "fp32") -> str:
    kind = OPERANDS.get(tensor.dtype, "int8")
    return {"match": by_default, "tf32": "tf32", "half": "fp16"}[precision] if kind == "fp32" else kind


def _cast_bytes(call: LibraryCall, precision: Precision) -> float:
    """What autocast adds: it writes and reads half-size copies of the operands, and the result is half the size."""
    if precision != "half" or call.outputs[0].dtype != torch.float32:
        return 0
    return sum(map(distinct_bytes, call.inputs)) - distinct_bytes(call.outputs[0]) / 2


def _matmul_ms(batch: int, m: int, n: int, k: int, rate: float) -> float:
    return 2 * batch * round_up(m, 32 if m > 8 else 1) * round_up(n, 32 if n > 8 else 1) * round_up(k, 8) / rate / 1e9


def _matmul(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    left, right = factors(call)
    *batch, m, k = left.shape if left.dim() > 1 else (1, *left.shape)
    n = right.shape[-1] if right.dim() > 1 else 1
    operands, moved = _operands(left, precision), _bytes(call) + _cast_bytes(call, precision)
    busy_ms = _matmul_ms(math.prod(batch), m, n, k, tflops(target, operands))
    time_ms = overlapped(busy_ms, _memory_ms(moved, target), order=3)
    return Cost(time_ms, moved, busy_ms, 2 * math.prod(batch) * m * n * k, operands)


def _grouped_matmul(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    """The offsets cut the rows, the columns or the sum, whichever belongs to no stack of matrices."""
    left, right = factors(call)
    if call.arguments["offs"] is None:
        return _matmul(call, target, precision)
    (m, k), n, sizes = left.shape[-2:], right.shape[-1], _group_sizes(call)
    per_line = 2 * (m * k if left.dim() == 3 else k * n if right.dim() == 3 else m * n)
    tile = GROUP_TILE if 3 in (left.dim(), right.dim()) else GROUP_TILE // 2
    operands = _operands(left, precision)
    unused = (1 - groups_used(call)) * distinct_bytes(right if right.dim() == 3 else left)
    busy_ms = per_line * sum(round_up(size, tile) for size in sizes) / tflops(target, operands) / 1e9
    moved = _bytes(call) - unused
    time_ms = overlapped(busy_ms, _memory_ms(moved, target), order=3)
    return Cost(time_ms, moved, busy_ms, per_line * sum(sizes), operands, kernels=2)  # the first works out addresses


def _convolution(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    image, weight, result = call.arguments["input"], call.arguments["weight"], call.outputs[0]
    groups, transposed = call.arguments["groups"], call.arguments["transposed"]
    inward, outward, taps = image.shape[1] // groups, result.shape[1] // groups, math.prod(weight.shape[2:])
    flops = 2 * (image if transposed else result).numel() * math.prod(weight.shape[1:])
    operands = _operands(image, precision, by_default="tf32")
    moved, kernels = _bytes(call) + _cast_bytes(call, precision), 1
    if inward == 1 and groups > 1:  # a direct kernel, which adds the bias too
        busy_ms = _clocks_ms(result.numel() * (DEPTHWISE_CLOCKS[0] + taps * DEPTHWISE_CLOCKS[1]), target)
        return Cost(max(busy_ms, _memory_ms(moved, target)), moved, busy_ms, flops, operands)
    # Tensor-core kernels pad the channels and want them last, so cuDNN transposes both ways; or it takes an FMA kernel.
    volume = weight.dim() == 5
    padding = round_up(inward, 16 if inward > 8 or transposed else 32) / inward * round_up(outward, 64) / outward
    busy_ms = flops * padding / tflops(target, operands) / (0.2 if transposed and volume else 0.9) / 1e9
    copies = 0 if (image.stride(1) == 1 and image.shape[1] > 1) or taps == 1 else 2 * moved
    time_ms = overlapped(busy_ms, _memory_ms(moved, target), order=2) + _memory_ms(copies, target)
    plain_ms = flops * round_up(outward, 32) / outward / tflops(target, "fp32") / (0.4 if volume else 0.6) / 1e9
    if (direct_ms := overlapped(plain_ms, _memory_ms(moved, target), order=2)) < time_ms and not transposed:
        time_ms, busy_ms = direct_ms, plain_ms
    elif copies:
        moved, kernels = moved + copies, 4
    if call.arguments["bias"] is not None:  # a kernel of its own
        added = 2 * distinct_bytes(result)
        time_ms += max(_memory_ms(added, target), _clocks_ms(result.numel() * STRIDED_CLOCKS, target))
        moved, kernels = moved + added, kernels + 1
    return Cost(time_ms, moved, busy_ms, flops, operands, kernels=kernels)


def _convolution_backward(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    """Each gradient has the FLOPs and the tensors of the forward, and is charged as much."""
    arguments = {name: call.arguments[name] for name in ("input", "weight", "groups", "transposed")} | {"bias": None}
    each = _convolution(LibraryCall(call.name, arguments, call.arguments["grad_output"]), target, precision)
    count, has_bias = sum(call.arguments["output_mask"][:2]), call.arguments["output_mask"][2]
    summed = distinct_bytes(call.arguments["grad_output"]) * has_bias
    return Cost(
        count * each.time_ms + _memory_ms(summed, target),
        count * each.bytes_moved + summed,
        count * each.busy_ms,
        count * each.flops,
        each.operands,
        kernels=count * each.kernels + has_bias,
    )


def _attention(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    query, key, value = (call.arguments[name] for name in ("query", "key", "value"))
    heads, rows, keys = math.prod(query.shape[:-2]), query.shape[-2], key.shape[-2]
    square = min(rows, keys)  # the causal mask starts in the top left corner
    seen = keys * (1 - square / rows) + square * square / rows / 2 if call.arguments["is_causal"] and rows else keys
    per_row = 2 * seen * (query.shape[-1] + value.shape[-1])
    operands = _operands(query, "half" if precision == "half" else "match")
    # Flash attention reaches half of cuBLAS's rate; the fp32 kernel, three TF32 matmuls by mma.sync, two thirds.
    rate = tflops(target, operands) * (0.66 if operands == "fp32" else 0.5)
    worked_rows = heads * round_up(rows, 16)
    if call.arguments.get("attn_mask") is not None:  # the kernels that take one never split the keys among programs
        worked_rows = round_up(heads * math.ceil(rows / 128), target.cores) * min(128, round_up(rows, 16))
    busy_ms, moved = worked_rows * per_row / rate / 1e9, _bytes(call) + _cast_bytes(call, precision)
    return Cost(
        overlapped(busy_ms, _memory_ms(moved, target), order=2), moved, busy_ms, heads * rows * per_row, operands
    )


def _attention_backward(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    """It has five matmuls where the forward has two."""
    forward = _attention(call, target, precision)
    busy_ms = 2.5 * forward.busy_ms
    time_ms = overlapped(busy_ms, _memory_ms(forward.bytes_moved, target), order=2)
    return replace(forward, time_ms=time_ms, busy_ms=busy_ms, flops=2.5 * forward.flops)


def _recurrent(call: LibraryCall, target: Target, precision: Precision) -> Cost:
    """cuDNN launches a matmul and a pointwise kernel for each step of each layer."""
    sequence, weights = call.arguments["input"], tensors_in(call.arguments["params"])
    steps = sequence.shape[1 if call.arguments["batch_first"] else 0] * call.arguments["num_layers"]
    flops = 2 * sequence.shape[0] * sequence.shape[1] * sum(weight.numel() for weight in weights if weight.dim() == 2)
    operands = _operands(sequence, precision, by_default="tf32")
    busy_ms = flops / tflops(target, operands) / 1e9
    waiting_ms = steps * (2 if call.arguments["bidirectional"] else 1) * RECURRENT_STEP_US / 1e3
    return Cost(busy_ms + waiting_ms + _memory_ms(_bytes(call), target), _bytes(call), busy_ms, flops, operands)


_PRODUCTS = (
    "mm",
    "addmm",
    "addmm_",
    "bmm",
    "baddbmm",
    "baddbmm_",
    "mv",
    "addmv",
    "dot",
    "_int_mm",
    "_addmm_activation",
)
_SCALED = ("_scaled_mm", "_scaled_mm_v2")
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_MODELS: dict[str, Callable[[LibraryCall, Target, Precision], Cost]] = {
    **{f"aten.{name}": _matmul for name in (*_PRODUCTS, *_SCALED)},
    **{f"aten.{name}": _grouped_matmul for name in _GROUPED},
    **dict.fromkeys(("aten.convolution", "aten._convolution"), _convolution),
    "aten.convolution_backward": _convolution_backward,
    **dict.fromkeys(RECURRENT, _recurrent),
    "aten.scaled_dot_product_attention": _attention,
    # With gradients, a dry run has fake CPU tensors, and sees the ops that autograd has chosen for those.
    "aten._scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}

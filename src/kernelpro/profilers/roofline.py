"""The least time that the hardware allows, and which of its limits a kernel is nearest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kernelpro.hardware import Target
from kernelpro.records import Bound, Precision, Step

if TYPE_CHECKING:
    import torch

BUSY = 0.6  # of a ceiling; Nsight Compute calls a kernel latency-bound when both of its throughputs are below this


def classify(memory: float, compute: float) -> Bound:
    """The class of a kernel that reaches these shares of the memory and the compute ceiling."""
    if max(memory, compute) < BUSY:
        return "latency"
    if min(memory, compute) >= BUSY and abs(memory - compute) < 0.1:
        return "mixed"
    return "memory" if memory > compute else "compute"


def tflops(target: Target, operands: str, datasheet: bool = False) -> float:
    rates = target.datasheet_tflops if datasheet else target.tflops
    return rates.get(operands) or 2 * rates["fp16"]  # fp8 and int8


def least_seconds(
    flops: float, operands: str, target: Target, precision: Precision = "match", datasheet: bool = False
) -> float:
    if operands in ("fp32", "tf32"):  # even `match` may use the tensor cores, for three narrower matmuls
        thirds = tflops(target, "tf32" if target.simulated else "fp16", datasheet) / 3
        full = max(tflops(target, "fp32", datasheet), thirds)
        allowed = tflops(target, "fp16" if precision == "half" else "tf32", datasheet)
        rate = full if precision == "match" and operands == "fp32" else allowed
    else:
        rate = tflops(target, operands or "fp16", datasheet)
    return flops / (rate * 1e12)


def floor_ms(
    bytes_moved: int, steps: Iterable[Step], target: Target, precision: Precision = "match", datasheet: bool = False
) -> float:
    """The largest of: the bytes moved once, the steps' matmuls at the best rate that is allowed, and one launch."""
    seconds = sum(least_seconds(step.flops, step.operands, target, precision, datasheet) for step in steps)
    memory = bytes_moved / ((target.datasheet_tbps if datasheet else target.copy_tbps) * 1e12)
    return 1e3 * max(memory, seconds, 0 if datasheet else target.launch_us / 1e6)


def distinct_bytes(tensor: torch.Tensor) -> int:
    """Without the repeats of a broadcast or of overlapping windows."""
    if str(tensor.layout) != "torch.strided" or not tensor.numel():
        return 0
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    span = 1 + sum((size - 1) * stride for size, stride in axes)
    return int(min(math.prod(size for size, _ in axes), span)) * tensor.element_size()


def essential_bytes(model: torch.nn.Module, inputs: Any, output: Any) -> int:
    """Inputs, weights and outputs, each moved once."""
    from kernelpro.intercept.torch_calls import tensors_in

    read = {id(tensor): tensor for tensor in tensors_in([inputs, list(model.parameters()), list(model.buffers())])}
    return sum(map(distinct_bytes, [*read.values(), *tensors_in(output)]))

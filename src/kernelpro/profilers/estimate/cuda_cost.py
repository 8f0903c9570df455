"""What a CUDA launch costs, from its binary, the tensors that it is given, and a sample of its blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kernelpro.hardware import Target
from kernelpro.hardware.multiprocessors import multiprocessor
from kernelpro.intercept.cupy_launches import (
    CudaLaunch,
    Source,
    as_passed,
    check_arguments,
    check_limit,
    listening,
    once_imported,
)
from kernelpro.intercept.errors import CudaBuildError, NeedsGpu
from kernelpro.intercept.torch_calls import storage_id
from kernelpro.profilers.estimate import kernel_cost as rates
from kernelpro.profilers.estimate.cost import Cost, overlapped
from kernelpro.profilers.estimate.cuda_sample import Sample, Sampler
from kernelpro.profilers.readers import sass
from kernelpro.profilers.readers.nvrtc import compiled
from kernelpro.profilers.roofline import distinct_bytes, tflops
from kernelpro.records import ROOFLINE_ONLY_ESTIMATE, Binary, Finding

ROOFLINE_ONLY = Finding(
    ROOFLINE_ONLY_ESTIMATE,
    "info",
    "A CUDA kernel could not be interpreted at full size, so its estimate is only the roofline of its tensors.",
    "Run on a GPU to tell one such kernel from another.",
)
DIVISION_INSTRUCTIONS = 12
_OPERANDS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "tf32", torch.float64: "fp64"}


@dataclass(frozen=True)
class CudaWork:
    name: str
    cost: Cost
    source: Source
    sample: Sample | None = None

    @property
    def is_roofline_only(self) -> bool:
        return not (self.sample and self.sample.is_whole)


@dataclass(frozen=True)
class _Extent:
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    nbytes: int
    storage: int = 0


@contextmanager
def costing(
    target: Target, on_work: Callable[[CudaWork], None], tensor_type: type, run: bool, sampler: Sampler | None = None
) -> Iterator[None]:
    """Report each launch's cost. Kernels are given addresses, so note which tensor each address was taken from."""
    extents: dict[int, _Extent] = {}

    def noting(cupy: Any) -> list[tuple[Any, str, Any]]:
        address_of = tensor_type.data_ptr  # type: ignore[attr-defined]

        def data_ptr(tensor: torch.Tensor) -> int:
            address = address_of(tensor)
            extents[address] = _Extent(tuple(tensor.shape), tensor.dtype, distinct_bytes(tensor), storage_id(tensor))
            if sampler:
                sampler.note(address, tensor)
            return address

        return [(tensor_type, "data_ptr", data_ptr)]

    def hear(launch: CudaLaunch, onward: Callable[[], None]) -> None:
        if run:
            onward()
        # What has run is timed, even if we cannot build it again.
        with suppress(Exception, NeedsGpu) if run else nullcontext():
            kernels = compiled(launch.source, target.arch or 90)
            if launch.name not in kernels:
                raise CudaBuildError(f'no kernel is named {launch.name}; is it declared extern "C"?')
            check_arguments(launch, kernels[launch.name].parameter_bytes)
            _check_limits(launch, kernels[launch.name].code, target)
            code, tensors = kernels[launch.name].code, _given(launch, extents)
            cost = _roofline(launch, code, tensors, target)
            sample = sampler.sample(launch, target.arch or 90) if sampler else None
            if sample and sample.is_whole and cost.binary:
                cost = _cost(sample, cost.binary, tensors, target)
            on_work(CudaWork(launch.name, cost, launch.source, sample))

    with once_imported(noting), listening(hear):
        yield


def _check_limits(launch: CudaLaunch, code: sass.Code, target: Target) -> None:
    threads = math.prod(launch.block)
    limits = (
        (threads, 1024, "threads in a block"),
        (launch.grid[0], 2**31 - 1, "blocks along x"),
        (max(launch.grid[1:], default=1), 65535, "blocks along y or z"),
        (launch.shared_bytes + _static_shared_bytes(code), target.shared_bytes, "bytes of shared memory"),
        (launch.shared_bytes, launch.allowed_shared_bytes, "bytes of shared memory (max_dynamic_shared_size_bytes)"),
        (threads * (code.registers or 0), 65536, "registers in a block"),
    )
    for needed, limit, resource in limits:
        check_limit(launch, needed, limit, resource)


def _static_shared_bytes(code: sass.Code) -> int:
    core = multiprocessor(code.arch or 0)
    return max(0, (code.static_shared_bytes or 0) - core.reserved_shared_bytes * core.binary_counts_reserved)


def _given(launch: CudaLaunch, extents: dict[int, _Extent]) -> list[_Extent]:
    """An address may also sit inside a structure, such as a tensor map."""
    found: dict[int, _Extent] = {}
    for argument in launch.arguments:
        data = as_passed(argument).tobytes()
        for address in np.frombuffer(data, np.uint64, len(data) // 8).tolist():
            if address in extents:
                found[address] = extents[address]
            elif hasattr(argument, "__cuda_array_interface__"):
                found[address] = _Extent(argument.shape, None, argument.nbytes)
    return list(found.values())


def _largest_matmul(tensors: list[_Extent]) -> tuple[int, str]:
    """The FLOPs and operand type of the largest matmul that three of the tensors have the shapes for."""
    found = [(0, "")]
    for a, b, c in itertools.permutations(tensors[:8], 3):
        left, right, result = (math.prod(x.shape) for x in (a, b, c))
        batches = {1, *(set(a.shape[:-2]) & set(b.shape[:-2]))}
        for depth, batch in itertools.product(set(a.shape[-2:]) & set(b.shape[-2:]), batches):
            if a.dtype == b.dtype and a.dtype in _OPERANDS and left * right == result * depth * depth * batch:
                found.append((2 * result * depth, _OPERANDS[a.dtype]))
    return max(found)


def _roofline(launch: CudaLaunch, code: sass.Code, tensors: list[_Extent], target: Target) -> Cost:
    programs, moved = math.prod(launch.grid), sum(tensor.nbytes for tensor in tensors)
    on_tensor_cores = sass.count(code.opcodes, *sass.TENSOR_OPCODES, *sass.WARPGROUP_OPCODES)
    flops, operands = _largest_matmul(tensors) if on_tensor_cores else (0, "")
    busy_ms = flops / tflops(target, operands) / 1e9 if flops else 0.0
    shared_bytes = launch.shared_bytes + _static_shared_bytes(code)
    binary = Binary(
        programs, math.prod(launch.block), code.registers or 0, code.local_bytes or 0, shared_bytes, code.opcodes
    )
    time_ms = overlapped(moved / target.copy_tbps / 1e9, busy_ms) / min(1, max(1, programs) / target.cores)
    return Cost(time_ms, moved, busy_ms, flops, operands, binary=binary)


def _cost(sample: Sample, binary: Binary, tensors: list[_Extent], target: Target) -> Cost:
    """At the rates of a Triton kernel's estimate. SASS that is longer than its PTX is unrolled, or rarely runs."""
    sizes = {key: sum(x.nbytes for x in tensors if x.storage == key) or math.inf for key in sample.bytes_read}
    sectors = [*sample.bytes_read.items(), *sample.bytes_written.items()]
    moved = sum(min(size * binary.programs, sizes[key]) for key, size in sectors)
    spilled = binary.spill_bytes * binary.threads * binary.programs * rates.SPILL_TRIPS
    machine_code = sum(count for opcode, count in binary.opcodes.items() if opcode != "NOP")
    instructions = sample.warp_instructions * min(1, machine_code / sample.ptx_instructions)
    instructions += sample.divisions * DIVISION_INSTRUCTIONS
    l1 = rates.LINE_CLOCKS["load"] * sample.load_lines + rates.LINE_CLOCKS["store"] * sample.store_lines
    l2 = sum(size for _, size in sectors) / rates.L2_BYTES_PER_CLOCK
    busy = overlapped(instructions / rates.ISSUE_PER_CLOCK, l1 + sample.shared_passes, l2, order=3)
    rounds = math.ceil(binary.programs / target.cores)
    resident = min(rounds, *target.core.residents(binary.threads, binary.registers, binary.shared_bytes).values())
    waiting = sample.round_trips * rates.CACHED_TRIP_CLOCKS
    clocks = max(rates.START_CLOCKS, (busy + overlapped(busy * (resident - 1), waiting, order=1.5)) / resident)
    clock_ms = rounds * 1e-6 / target.clock_ghz
    queue_ms = sample.atomic_queue * rates.SAME_SECTOR_NS / 1e6
    time_ms = overlapped((moved + spilled) / target.copy_tbps / 1e9, clocks * clock_ms, queue_ms, order=5)
    return Cost(time_ms, moved, busy * clock_ms, instructions=instructions * binary.programs, binary=binary)

"""What a CUDA launch costs, as far as its binary and the tensors that it is given can tell."""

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
from kernelpro.intercept.cupy_launches import CudaLaunch, Source, listening, once_imported
from kernelpro.intercept.errors import CudaBuildError, NeedsGpu
from kernelpro.profilers.estimate.cost import Cost, overlapped
from kernelpro.profilers.readers import sass
from kernelpro.profilers.readers.nvrtc import Compiled, compiled
from kernelpro.profilers.roofline import distinct_bytes, tflops
from kernelpro.records import ROOFLINE_ONLY_ESTIMATE, Binary, Finding

ROOFLINE_ONLY = Finding(
    ROOFLINE_ONLY_ESTIMATE,
    "info",
    "A CUDA kernel's estimate is the roofline of the tensors that it is given. Its addresses and loops are not read.",
    "Run on a GPU to tell one such kernel from another.",
)
_OPERANDS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "tf32", torch.float64: "fp64"}


@dataclass(frozen=True)
class CudaWork:
    name: str
    cost: Cost
    source: Source


@dataclass(frozen=True)
class _Extent:
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    nbytes: int


@contextmanager
def costing(target: Target, on_work: Callable[[CudaWork], None], tensor_type: type, run: bool) -> Iterator[None]:
    """Report each launch's cost. Kernels are given addresses, so note which tensor each address was taken from."""
    extents: dict[int, _Extent] = {}

    def noting(cupy: Any) -> list[tuple[Any, str, Any]]:
        address_of = tensor_type.data_ptr  # type: ignore[attr-defined]

        def data_ptr(tensor: torch.Tensor) -> int:
            extents[address := address_of(tensor)] = _Extent(tuple(tensor.shape), tensor.dtype, distinct_bytes(tensor))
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
            _check_arguments(launch, kernels[launch.name])
            _check_limits(launch, kernels[launch.name].code, target)
            cost = _cost(launch, kernels[launch.name].code, _given(launch, extents), target)
            on_work(CudaWork(launch.name, cost, launch.source))

    with once_imported(noting), listening(hear):
        yield


def as_passed(argument: Any) -> np.ndarray:
    """The value that CuPy hands to the kernel."""
    memory = argument.data if hasattr(argument, "shape") and not isinstance(argument, torch.Tensor) else argument
    pointer = getattr(memory, "ptr", None)
    if argument is None or pointer is not None:
        return np.asarray(pointer or 0, np.uint64)
    if not isinstance(argument, int | float | complex | np.generic | np.ndarray) or np.size(argument) != 1:
        raise CudaBuildError(f"CuPy cannot pass a {type(argument).__name__} to a kernel; for a tensor, pass data_ptr()")
    return np.asarray(argument)


def _check_arguments(launch: CudaLaunch, kernel: Compiled) -> None:
    """CuPy checks neither, and the kernel would read garbage. The low bytes of a wider integer are right."""
    wanted = kernel.parameter_bytes
    if len(launch.arguments) != len(wanted):
        raise CudaBuildError(f"{launch.name} has {len(wanted)} parameters, and is given {len(launch.arguments)}")
    for number, (value, size) in enumerate(zip(map(as_passed, launch.arguments), wanted, strict=True), 1):
        if value.nbytes < size or (value.nbytes > size and value.dtype.kind == "f"):
            raise CudaBuildError(
                f"parameter {number} of {launch.name} has {size} bytes, and is given a {value.dtype} of {value.nbytes};"
                " pass a NumPy scalar of the parameter's type"
            )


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
        if needed > limit:
            raise CudaBuildError(f"{launch.name} needs {needed} {resource}, against a limit of {limit}")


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


def _cost(launch: CudaLaunch, code: sass.Code, tensors: list[_Extent], target: Target) -> Cost:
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

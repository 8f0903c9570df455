"""Triton's operations on NumPy arrays, where the stock interpreter differs from a GPU."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

from kernelpro.intercept.errors import FailedAssertion, IllegalAccess
from kernelpro.sandbox.interpreter import libdevice
from kernelpro.sandbox.interpreter.races import Accesses, Kind

# NumPy has none of these types, so their handles hold the bits.
PACKED = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
# Mantissa bits that tensor cores drop from an fp32 operand, by input precision.
DROPPED_BITS = {"TF32": 13, "BF16x3": 7}
NUMPY_TYPES = {
    name: stock._get_np_dtype(tl.dtype(name))
    for name in (*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES, *tl.dtype.FP_TYPES)
}
LANES_PER_STEP = 256  # a load or store takes as long for so many elements as a builtin takes on a small block


class OutOfSteps(BaseException):
    """The interpreter has done as much as it was allowed. Not an Exception, so that no fallback swallows it."""

    steps_in_while_loop = 0  # by the program that was running, if its kernel has such a loop


class NotInterpretable(BaseException):
    """The kernel may be right, but only a GPU can run it. Not an Exception, so that no fallback swallows it."""


def numpy_type(dtype: tl.dtype) -> np.dtype:
    return NUMPY_TYPES.get(dtype.scalar.name) or np.dtype(np.uint64)


def handle(data: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    made = object.__new__(TensorHandle)  # its constructor's checks cost more than a small operation does
    made.data, made.dtype, made.attr = data, dtype, {}
    return made


def scalar_of(operand: TensorHandle) -> Any:
    """In a batch of programs, a branch or a loop needs the same value in all of them."""
    first = operand.data.flat[0]
    if operand.data.size > 1 and (operand.data != first).any():
        raise ValueError("a scalar is needed")
    return first.item()


def unpack(operand: TensorHandle) -> np.ndarray:
    name = operand.dtype.name
    if name == "bf16":
        return (operand.data.astype(np.uint32) << 16).view(np.float32)
    return FP8_VALUES[name][operand.data] if name in FP8_VALUES else operand.data


def pack(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """`values` rounded to the nearest of `dtype`. Conversions to fp8 saturate, as `cvt.satfinite` does."""
    if dtype.name not in PACKED:
        return handle(values.astype(numpy_type(dtype), copy=False), dtype)
    values = values.astype(np.float32)
    if dtype.name == "bf16":
        bits = values.view(np.uint32)
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return handle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), dtype)
    largest = torch.finfo(PACKED[dtype.name]).max
    narrowed = torch.from_numpy(values.clip(-largest, largest)).to(PACKED[dtype.name])
    return handle(narrowed.view(torch.uint8).numpy(), dtype)


FP8_VALUES = {
    name: torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()
    for name, dtype in PACKED.items()
    if dtype.itemsize == 1
}


class NumpyBuilder(stock.InterpreterBuilder):
    leading_axes = 0  # that a block's array has before the block's own

    def __init__(self) -> None:
        super().__init__()
        precisions = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
        self.options: Any = dataclasses.replace(
            stock.InterpreterOptions(), sanitize_overflow=False, allowed_dot_input_precisions=precisions
        )
        self.order, self.exact_matmuls = "forwards", False
        self.steps, self.step_limit = 0, math.inf  # a measure of work that does not depend on the machine
        self.accesses: Accesses | None = None
        self.conflict: str | None = None
        self.branches: dict[tuple[int, int], bool] = {}  # by the lines under a run-time `if`: whether they were run
        self.loop_steps: dict[int, int] = {}  # by the line of each loop that was reached: the most steps that it took
        self.real_accesses = self.masked_accesses = 0  # with some lane switched on, and with none
        self._starts: list[int] = []
        self._ends: list[int] = []

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self.step_limit:
            raise OutOfSteps

    def begin_launch(self, grid: Sequence[int], tensors: Sequence[torch.Tensor], debug: bool = False) -> None:
        self.options = dataclasses.replace(self.options, debug=debug)
        self.set_grid_dim(*grid)
        storages = [tensor.untyped_storage() for tensor in tensors]
        spans = sorted({(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages})
        self._starts, self._ends = [0] + [span[0] for span in spans], [0] + [span[1] for span in spans]

    def _check(self, pointers: TensorHandle, mask: TensorHandle | None, access: Kind) -> tuple[int, int] | None:
        """Returns the lowest and the highest address, unless every lane is masked."""
        active = np.asarray(True if mask is None else mask.data)  # a descriptor's mask is a bare array
        used = pointers.data if active.all() else pointers.data[active]
        self.spend(pointers.data.size // LANES_PER_STEP)
        if not used.size:
            self.masked_accesses += 1
            return None
        self.real_accesses += 1
        span = int(used.min()), int(used.max())
        owner = bisect.bisect_right(self._starts, span[0]) - 1
        if span[1] < self._ends[owner]:
            if self.accesses:
                self.accesses.note(access, self._starts[owner], used, span, numpy_type(pointers.get_element_ty()))
            return span
        owners = np.searchsorted(np.array(self._starts, np.uint64), used, side="right") - 1
        if outside := int((used >= np.array(self._ends, np.uint64)[owners]).sum()):
            raise IllegalAccess(f"program {self.grid_idx} {access} {outside} elements outside the kernel's tensors")
        return span

    def create_int_to_ptr(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        self._starts, self._ends = [0], [2**64 - 1]  # a table of addresses may point at any tensor
        return self.create_bitcast(source, dtype)

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, other: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._check(pointers, mask, "reads")
        dtype = pointers.get_element_ty()
        fill = np.zeros(pointers.data.shape, numpy_type(dtype)) if other is None else other.data
        return handle(stock._interpreter.load(pointers.data, mask.data, fill, numpy_type(dtype)), dtype)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *args: Any) -> Any:
        self._check(pointers, mask, "writes")
        return stock._interpreter.store(pointers.data, value.data, mask.data)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        self._check(pointers, mask, "updates")
        if value.dtype.name not in ("bf16", "fp16") or operation.name != "FADD":
            return super().create_atomic_rmw(operation, pointers, value, mask, *args)
        before = np.zeros_like(value.data)
        for lane in zip(*np.nonzero(mask.data), strict=True):
            pointer = handle(pointers.data[lane].reshape(1), pointers.dtype)
            old = self.create_masked_load(pointer, on := handle(np.ones(1, bool), tl.int1), None)
            self.create_masked_store(pointer, self.create_fadd(old, handle(value.data[lane].reshape(1), old.dtype)), on)
            before[lane] = old.data[0]
        return handle(before, value.dtype)

    def create_atomic_cas(self, pointers: TensorHandle, *args: Any) -> Any:
        self._check(pointers, None, "updates")
        return super().create_atomic_cas(pointers, *args)

    def _constant(self, dtype: tl.dtype, value: float) -> TensorHandle:
        return pack(np.array([value]), dtype)

    def get_all_ones_value(self, dtype: tl.dtype) -> TensorHandle:
        return handle(~np.zeros(1, numpy_type(dtype)), dtype.scalar)

    get_bf16 = partialmethod(_constant, tl.bfloat16)
    get_fp8e4nv = partialmethod(_constant, tl.float8e4nv)
    get_fp8e5 = partialmethod(_constant, tl.float8e5)

    def create_splat(self, block: tl.block_type, scalar: TensorHandle) -> TensorHandle:
        return handle(np.full(block.shape, scalar.data.flat[0], scalar.data.dtype), scalar.dtype.scalar)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        values, dtype = unpack(source), dtype.scalar
        if values.dtype.kind == "f" and dtype.is_int():  # `cvt` saturates, and turns NaN into 0
            limits = np.iinfo(np.int32 if dtype.int_bitwidth < 32 else numpy_type(dtype))
            values = np.nan_to_num(values.astype(np.float64)).clip(limits.min, None)
            values = np.where(values >= limits.max, limits.dtype.type(limits.max), values.astype(limits.dtype))
        return pack(values, dtype)

    def create_fp_to_fp(self, source: TensorHandle, dtype: tl.dtype, rounding: Any) -> TensorHandle:
        exact = unpack(source)
        nearest = pack(exact, dtype.scalar)
        if getattr(rounding, "name", None) == "RTZ":
            bits = nearest.data.view(f"u{nearest.data.itemsize}")
            bits -= np.abs(unpack(nearest)) > np.abs(exact)
        return nearest

    def binary_op(self, left: TensorHandle, right: TensorHandle, operation: Callable[..., Any]) -> TensorHandle:
        result = operation(unpack(left), unpack(right))
        return handle(result, tl.int1) if result.dtype.kind == "b" else pack(result, left.dtype.scalar)

    def unary_op(self, operand: TensorHandle, operation: Callable[..., Any]) -> TensorHandle:
        return pack(operation(unpack(operand)), operand.dtype.scalar)

    def _binary(self, operation: Callable[..., Any], left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, operation)

    create_minnumf = partialmethod(_binary, np.fmin)
    create_maxnumf = partialmethod(_binary, np.fmax)

    def create_ashr(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        signed = f"i{left.data.itemsize}"
        return pack(left.data.astype(signed) >> right.data.astype(signed), left.dtype.scalar)

    def create_lshr(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        unsigned = f"u{left.data.itemsize}"
        return pack(left.data.astype(unsigned) >> right.data.astype(unsigned), left.dtype.scalar)

    def create_umulhi(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        unsigned = tl.dtype(f"uint{left.dtype.int_bitwidth}")
        return pack(super().create_umulhi(pack(left.data, unsigned), pack(right.data, unsigned)).data, left.dtype)

    def create_clampf(self, operand: Any, low: Any, high: Any, propagate_nan: Any) -> TensorHandle:
        at_least, at_most = (np.maximum, np.minimum) if propagate_nan == tl.PropagateNan.ALL else (np.fmax, np.fmin)
        return pack(at_most(at_least(unpack(operand), unpack(low)), unpack(high)), operand.dtype.scalar)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return pack(unpack(x).astype(np.float64) * unpack(y) + unpack(z), z.dtype.scalar)

    def create_erf(self, operand: TensorHandle) -> TensorHandle:
        return self.unary_op(operand, libdevice.FUNCTIONS["erf"])

    def create_dot(self, a: Any, b: Any, accumulator: Any, precision: Any, *args: Any) -> TensorHandle:
        operands = [unpack(a), unpack(b)]
        is_tf32 = a.dtype.name == "fp32" and precision.name in DROPPED_BITS and not self.exact_matmuls
        if is_tf32:
            kept = np.uint32(0xFFFFFFFF << DROPPED_BITS[precision.name] & 0xFFFFFFFF)
            operands = [(operand.view(np.uint32) & kept).view(np.float32) for operand in operands]
        # Tensor cores give an element the same bits wherever it lies in a tile, and attention's backward pass counts on
        # that. A float32 BLAS does not.
        wide = np.float32 if a.dtype.name == "fp32" and not is_tf32 else np.float64
        left, right = (np.ascontiguousarray(operand, wide) for operand in operands)
        return pack(np.matmul(left, right) + accumulator.data, accumulator.dtype.scalar)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[TensorHandle], dtype: tl.dtype, is_pure: bool
    ) -> TensorHandle:
        function = libdevice.lookup(symbol)
        if function is None:
            raise NotInterpretable(f"the interpreter has no {symbol}")
        result = np.asarray(function(*(operand.data for operand in operands)))
        return self.cast_impl(handle(result, tl.float64), dtype)

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition.data.all():
            raise FailedAssertion(f"device-side assertion in program {self.grid_idx}: {message}")

    def create_inline_asm(self, *args: Any) -> None:
        raise NotInterpretable("the interpreter cannot run inline assembly")


BUILDER = NumpyBuilder()
SEMANTIC = TritonSemantic(BUILDER)

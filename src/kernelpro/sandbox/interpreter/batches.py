"""Run many programs of a launch at once, for `kernelpro.interpreted`. The verifier runs them one by one.

A matrix-vector kernel has a program for each row, and each spends its time in Python and not on its few values. Here
every value has a leading axis over the programs, of length 1 if they all agree. Stores wait for the end of the batch,
so a batch that turns out not to fit this scheme can be dropped and run again one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

from kernelpro.intercept.errors import IllegalAccess
from kernelpro.sandbox.interpreter.builder import BUILDER, NumpyBuilder, handle, numpy_type

BATCH_ELEMENTS = 1 << 16  # of the largest value; more leave the CPU's cache
FIRST_BATCH = 2  # programs; it shows how large the values are


class NotBatchable(Exception):
    pass


class BatchBuilder(NumpyBuilder):
    leading_axes = 1
    programs: np.ndarray  # their indices along each axis of the grid
    stores: list[tuple[np.ndarray, ...]]
    written: list[tuple[int, int]]  # the addresses that each store spans
    largest_block: int

    def create_get_program_id(self, axis: int) -> TensorHandle:
        return handle(self.programs[axis], tl.int32)

    def create_make_range(self, block: Any, start: int, stop: int) -> TensorHandle:
        return handle(np.arange(start, stop, dtype=np.int32)[None], tl.int32)

    def create_splat(self, block: tl.block_type, scalar: TensorHandle) -> TensorHandle:
        column = handle(scalar.data.reshape(-1, *[1] * len(block.shape)), scalar.dtype)
        return self.create_broadcast(column, block.shape)

    def create_broadcast(self, operand: TensorHandle, shape: Sequence[int]) -> TensorHandle:
        return handle(np.broadcast_to(operand.data, (len(operand.data), *shape)), operand.dtype.scalar)

    def create_expand_dims(self, operand: TensorHandle, axis: int) -> TensorHandle:
        return handle(np.expand_dims(operand.data, axis + 1), operand.dtype.scalar)

    def create_reshape(self, operand: TensorHandle, shape: Sequence[int], may_reorder: bool) -> TensorHandle:
        return handle(operand.data.reshape(len(operand.data), *shape), operand.dtype.scalar)

    def create_trans(self, operand: TensorHandle, order: Sequence[int]) -> TensorHandle:
        return handle(operand.data.transpose(0, *(axis + 1 for axis in order)), operand.dtype.scalar)

    def _lanes(self, pointers: TensorHandle, mask: TensorHandle, values: np.ndarray) -> tuple[np.ndarray, ...]:
        self.largest_block = max(self.largest_block, pointers.data[0].size)
        return tuple(map(np.ascontiguousarray, np.broadcast_arrays(pointers.data, mask.data, values)))

    def create_masked_load(self, pointers: TensorHandle, mask: TensorHandle, other: Any, *args: Any) -> TensorHandle:
        dtype = pointers.get_element_ty()
        addresses, active, fill = self._lanes(
            pointers, mask, other.data if other is not None else np.zeros((), numpy_type(dtype))
        )
        span = self._check(handle(addresses, pointers.dtype), handle(active, tl.int1), "reads")
        if span and any(first <= span[1] and span[0] <= last for first, last in self.written):
            raise NotBatchable
        return handle(stock._interpreter.load(addresses, active, fill, numpy_type(dtype)), dtype)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *args: Any) -> None:
        addresses, active, values = self._lanes(pointers, mask, value.data)
        if span := self._check(handle(addresses, pointers.dtype), handle(active, tl.int1), "writes"):
            self.written.append(span)
            self.stores.append((addresses, values, active))

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise NotBatchable

    create_atomic_rmw = create_atomic_cas = create_cat = create_join = create_split = create_gather = _refuse
    create_histogram = create_unsplat = create_print = create_int_to_ptr = create_make_block_ptr = _refuse
    create_make_tensor_descriptor = create_descriptor_load = create_descriptor_store = _refuse
    create_descriptor_gather = create_descriptor_scatter = _refuse


def run_in_batches(run_program: Callable[[], None], grid: Sequence[int]) -> int:
    """Returns how many programs it has run, counting along the grid's first axis first."""
    builder: Any = BUILDER
    done, count, total = 0, FIRST_BATCH, int(np.prod(grid))
    builder.__class__, builder.largest_block = BatchBuilder, 1
    try:
        while done < total and count > 1:
            numbers = np.arange(done, min(done + count, total))
            builder.programs = np.array(np.unravel_index(numbers, grid, order="F"), np.int32)
            builder.stores, builder.written = [], []
            try:
                run_program()
            except (Exception, IllegalAccess):  # a real fault comes again, with its program's number
                break
            for store in builder.stores:
                stock._interpreter.store(*store)
            done, count = done + len(numbers), BATCH_ELEMENTS // builder.largest_block
    finally:
        builder.__class__, builder.stores = NumpyBuilder, []
    return done

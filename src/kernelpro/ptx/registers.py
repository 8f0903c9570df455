"""The registers of a batch of blocks, each as one array with an element for every thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelpro.intercept.errors import NeedsGpu
from kernelpro.ptx.numbers import BITS, DTYPES, Array, decode, encode, is_float, unsigned
from kernelpro.ptx.syntax import Address, Register, Variable

WARP = 32
POISON = 0xFF  # NaN in every floating-point type


class Registers:
    """Reads and writes are for the threads in `active`. Each block is padded to whole warps."""

    def __init__(
        self, grid: Sequence[int], block: Sequence[int], blocks: Array, address_of: Callable[[Variable], int]
    ) -> None:
        self.block_size, self._address_of = -(-math.prod(block) // WARP) * WARP, address_of
        self.count = len(blocks) * self.block_size
        self.select(np.arange(self.count))
        in_block, lane = self.active % self.block_size, self.active % WARP
        self.exists = in_block < math.prod(block)
        self._values: dict[str, Array] = {}
        self._special: dict[str, Any] = {"%laneid": lane, "%warpid": in_block // WARP, "WARP_SZ": WARP}
        below = (1 << lane) - 1
        masks = {"eq": 1 << lane, "lt": below, "le": 2 * below + 1, "gt": ~(2 * below + 1), "ge": ~below}
        self._special |= {f"%lanemask_{name}": mask for name, mask in masks.items()}
        for name, sizes, numbers in (("tid", block, in_block), ("ctaid", grid, np.repeat(blocks, self.block_size))):
            for axis, letter in enumerate("xyz"):
                self._special[f"%{name}.{letter}"] = numbers // math.prod(sizes[:axis]) % sizes[axis]
                self._special[f"%n{name}.{letter}"] = sizes[axis]

    def select(self, threads: Array) -> None:
        self.active, self._index = threads, slice(None) if len(threads) == self.count else threads

    def whole(self, register: Register) -> Array:
        if register.name not in self._values:
            if register.bits > 64:
                raise NeedsGpu("it has a register of more than 64 bits")
            poison = np.full(self.count * max(1, register.bits // 8), POISON, np.uint8)
            self._values[register.name] = poison.view(unsigned(register.bits)) if register.bits > 1 else poison > 0
        return self._values[register.name]

    def read(self, operand: Any, name: str) -> Array:
        """As integers of the type's width, so a float is its bits."""
        if isinstance(operand, Register):
            values = self.whole(operand)[self._index]
            if operand.bits != BITS[name]:
                return values.astype(DTYPES[name])
            return ~values if operand.negated else values.view(DTYPES[name])
        if isinstance(operand, Address):
            width = f"u{operand.base.bits}" if isinstance(operand.base, Register) else name
            return (self.read(operand.base, width) + self.read(operand.offset, width)).astype(DTYPES[name])
        return np.broadcast_to(self._constant(operand, name), len(self.active))

    def _constant(self, operand: Any, name: str) -> Array:
        if isinstance(operand, np.floating):
            is_bits = 8 * operand.itemsize == BITS[name] or not is_float(name)
            return np.array([operand]).view(DTYPES[name]) if is_bits else encode(np.array([operand], float), name)
        if isinstance(operand, str) and operand in self._special:
            return np.broadcast_to(self._special[operand], self.count)[self._index].astype(DTYPES[name])
        if not isinstance(operand, int | Variable):
            raise NeedsGpu(f"it reads {operand}")
        number = operand if isinstance(operand, int) else self._address_of(operand)
        return np.array([number % 2**64], np.uint64).astype(DTYPES[name])

    def value(self, operand: Any, name: str, flush: bool = False) -> Array:
        bits = self.read(operand, name)
        return decode(bits, name, flush) if is_float(name) else bits

    def write(self, register: Any, values: Array) -> None:
        """A signed value is extended to the register's width."""
        if register != "_":
            self.whole(register)[self._index] = values

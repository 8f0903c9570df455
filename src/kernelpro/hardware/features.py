"""What a chip can do. Code asks for one of these, and never compares compute capabilities."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Features:
    triton_mma: bool = True  # tl.dot runs on the tensor cores
    tf32: bool = True  # the tensor cores take TF32 operands
    bf16: bool = True  # and bf16 operands
    tf32x3: bool = True  # three TF32 matmuls take less time than one fp32 matmul by FMA
    fp8: bool = True  # Triton converts to and from fp8 with the chip's own instructions
    tf32_by_default: bool = True  # tl.dot and PyTorch's convolutions round fp32 operands to TF32 unless told not to
    tma: bool = False  # the Tensor Memory Accelerator copies tiles into shared memory
    wgmma: bool = False  # a warp group multiplies tiles straight from shared memory
    tensor_memory_columns: int = 0  # of 128 fp32 values each; they hold the accumulators of tcgen05.mma

    @property
    def async_mma(self) -> bool:
        """Whether the tensor cores' full rate needs an instruction that reads shared memory, and not mma.sync."""
        return self.wgmma or self.tensor_memory_columns > 0

    def buffers(self, stages: int) -> int:
        """The tiles of one operand that a pipeline keeps in shared memory. With mma.sync one is in registers."""
        return stages if self.async_mma else max(1, stages - 1)

    def fits_tensor_memory(self, rows: int, columns: int) -> bool:
        """For fp32 tiles of so many columns in all. True on a chip that keeps its accumulators in registers."""
        return not self.tensor_memory_columns or -(-rows // 128) * columns <= self.tensor_memory_columns

"""One multiprocessor of each NVIDIA architecture, and how many programs fit on it."""

from __future__ import annotations

from dataclasses import dataclass

from kernelpro.hardware.features import Features

REGISTERS = 65536


@dataclass(frozen=True)
class Multiprocessor:
    warps: int
    programs: int
    shared_kib: int
    fp64_flops: int  # per clock, as are the next two
    fp32_flops: int
    fp16_flops: int  # on dense tensor cores
    features: Features
    reserved_shared_bytes: int = 1024  # of each program, for the system
    binary_counts_reserved: bool = False  # a cubin's figure for static shared memory includes those bytes
    geforce_share: float = 0.5  # of `fp16_flops` that a GeForce card reaches when it accumulates in fp32

    def residents(self, threads: int, registers: int, shared_bytes: int) -> dict[str, int]:
        """The programs that each resource alone would let run at once."""
        warps = -(-threads // 32)
        warps_by_registers = REGISTERS // 4 // (-(-max(registers, 1) // 8) * 8 * 32) * 4  # each scheduler has a quarter
        allocated = -(-shared_bytes // 128) * 128 + self.reserved_shared_bytes
        return {
            "threads": self.warps // warps,
            "programs": self.programs,
            "registers": warps_by_registers // warps,
            "shared memory": self.shared_kib * 1024 // max(1, allocated),
        }


_TURING = Features(triton_mma=False, tf32=False, bf16=False, tf32x3=False, fp8=False)
_A100 = Features(fp8=False)
_AMPERE = Features(tf32x3=False, fp8=False)
_ADA = Features(tf32x3=False)
_HOPPER = Features(tma=True, wgmma=True)
_BLACKWELL = Features(tma=True, tensor_memory_columns=512)
_RTX_BLACKWELL = Features(tf32x3=False, tma=True)

# By compute capability: NVIDIA's nominal figures. A higher number need not have more: 120 lacks what 90 and 100 added.
_ARCHITECTURES = {
    70: Multiprocessor(64, 32, 96, 64, 128, 1024, _TURING, reserved_shared_bytes=0, geforce_share=1),
    75: Multiprocessor(32, 16, 64, 4, 128, 1024, _TURING, reserved_shared_bytes=0),
    80: Multiprocessor(64, 32, 164, 128, 128, 2048, _A100),
    86: Multiprocessor(48, 16, 100, 4, 256, 1024, _AMPERE),
    87: Multiprocessor(48, 16, 164, 4, 256, 2048, _A100),
    89: Multiprocessor(48, 24, 100, 4, 256, 1024, _ADA),
    90: Multiprocessor(64, 32, 228, 256, 256, 4096, _HOPPER, binary_counts_reserved=True),
    100: Multiprocessor(64, 32, 228, 128, 256, 8192, _BLACKWELL, binary_counts_reserved=True),
    120: Multiprocessor(48, 24, 100, 4, 256, 1024, _RTX_BLACKWELL, binary_counts_reserved=True),
}


def multiprocessor(arch: int) -> Multiprocessor:
    """That of the nearest architecture that is not newer."""
    return _ARCHITECTURES[max((known for known in _ARCHITECTURES if known <= arch), default=70)]

"""CUDA C++ kernels, for `--backend cuda` and `--backend cute`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from kernelpro.compiler.backends.base import Backend
from kernelpro.compiler.backends.cuda import ops, schedules
from kernelpro.compiler.backends.cuda.device_code import device_functions, gemm_source, launcher_source
from kernelpro.compiler.backends.cuda.gemm import operands, with_one_batch_axis
from kernelpro.compiler.backends.cuda.launch import CudaForward
from kernelpro.compiler.ir.expr import Apply
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Fusions, Schedule
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.tuning.moves import MOVES, REPAIRS
from kernelpro.compiler.wrapper.functions import Functions
from kernelpro.hardware import Target
from kernelpro.profilers.readers.nvrtc import require_cupy
from kernelpro.records import Finding, Language
from kernelpro.tools.cutlass import find_cutlass

__all__ = ["CudaBackend", "CuteBackend", "gemm_source", "launcher_source"]

WITHOUT_TRITON = """def can_launch_on(tensor):
    return tensor.is_cuda{}


def is_interpreted():
    return False


def is_profiled():
    return False"""


class CudaBackend(Backend):
    language: ClassVar[Language] = "cuda"
    title = "CUDA"
    forward = CudaForward
    fusions = Fusions(
        attention=False,
        scans=False,
        sorts=False,
        groups=False,
        chunks=False,
        deep_epilogues=False,
        reductions_in_windows=False,
        horizontal=False,
    )
    moves = tuple(replace(x, on_schedule=schedules.other_forms) if x.name == "other-form" else x for x in MOVES)
    repairs = REPAIRS
    library_by_default = True
    globals = ("DEVICE_CODE", "GEMM_CODE")
    reserved = (*globals, "arguments", "vec", "index_t")

    @classmethod
    def require_toolchain(cls) -> None:
        require_cupy()

    def first_schedule(self, kernel: Kernel) -> Schedule:
        return schedules.first_schedule(kernel, self.target)

    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        return schedules.is_valid(kernel, schedule, self.target)

    def parameters(self, kernel: Kernel, schedule: Schedule) -> dict[str, int | bool]:
        if kernel.dots:
            return {"TILE_M": schedule.block_m, "TILE_N": schedule.block_n, "STAGES": schedule.num_stages}
        threads = schedules.threads_in_row(schedule)
        return {"ROWS": schedule.block_m, "VEC": schedule.block_n, "THREADS": threads, "resident": schedule.resident}

    def can_write(self, kernel: Kernel, steps: Steps) -> bool:
        if kernel.chains or any(isinstance(x, Apply) and x.name not in ops.KNOWN for x in kernel.exprs):
            return False
        if kernel.dots:
            return bool(operands(with_one_batch_axis(kernel), steps))
        return all(loop.axes <= {kernel.row, kernel.col} for loop in kernel.across)

    def device_code(self, functions: Functions) -> list[str]:
        shared = [f'DEVICE_CODE = r"""\n{device_functions(functions.called)}\n"""'] * bool(functions.sources)
        return [*functions.sources, *shared, *[f'GEMM_CODE = r"""\n{gemm_source()}"""'] * ("Gemm" in functions.called)]

    def support(self, functions: Functions) -> str:
        on_hopper = " and torch.cuda.get_device_capability(tensor.device) == (9, 0)" * ("Gemm" in functions.called)
        return f"{WITHOUT_TRITON.format(on_hopper)}\n\n\n{launcher_source()}"


class CuteBackend(CudaBackend):
    """With Hopper's GEMM, built from CuTe's parts, for large matmuls of 16-bit matrices."""

    language = "cute"

    @classmethod
    def require_toolchain(cls) -> None:
        find_cutlass()  # its extra brings CUDA's too, so it is the one to name
        require_cupy()

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.matmuls_tried = 6 if target.features.wgmma else 0

    def notes(self, kernels: Sequence[Kernel]) -> list[Finding]:
        message = "The CuTe GEMM is for Hopper, and for large matmuls of two fp16 or bf16 matrices; none is used here."
        fix = "--precision half makes fp32 matmuls eligible."
        return [] if any(kernel.dots for kernel in kernels) else [Finding("no-gemm", "info", message, fix)]

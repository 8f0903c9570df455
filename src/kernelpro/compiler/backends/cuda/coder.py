"""The built-in coder's plans and moves, with CUDA kernels in place of Triton's."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from kernelpro.compiler.backends.cuda import ops, schedules
from kernelpro.compiler.backends.cuda.device_code import CUDA
from kernelpro.compiler.backends.cuda.gemm import operands, with_one_batch_axis
from kernelpro.compiler.build import Builder
from kernelpro.compiler.candidates import Compiler
from kernelpro.compiler.ir.expr import Apply
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Plan, Schedule, Structure
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.hardware import Target
from kernelpro.problem import Problem
from kernelpro.profilers.readers.nvrtc import require_cupy
from kernelpro.records import Backend, Candidate, Finding, InputError, Terms
from kernelpro.tools.cutlass import find_cutlass

MATMULS_TRIED = 6  # with the GEMM, most work first; each try lowers the op again


def require_toolchain(backend: Backend) -> None:
    """Raises `InputError`, naming the extra that is missing. That of CuTe brings CUDA's too."""
    if backend == "cute":
        find_cutlass()
    require_cupy()


def _can_write(kernel: Kernel, steps: Steps) -> bool:
    if kernel.attention or any(isinstance(x, Apply) and x.name not in ops.KNOWN for x in kernel.exprs):
        return False
    if kernel.dots:
        return bool(operands(with_one_batch_axis(kernel), steps))
    return all(loop.axes <= {kernel.row, kernel.col} for loop in kernel.across)


class _CudaBuilder(Builder):
    """Whatever a plan says, the matmuls that the GEMM cannot do go to cuBLAS or cuDNN."""

    language = CUDA

    def first_schedule(self, kernel: Kernel) -> Schedule:
        return schedules.first_schedule(kernel, self.target)

    def _lowered(self, structure: Structure) -> list[Steps]:
        return super().steps(replace(structure, triton=False, deep_epilogues=False))

    @cached_property
    def _left_to_library(self) -> frozenset[str]:
        work: dict[str, int] = {}
        while True:  # what comes after a library call may be lowered in another way
            parts = self._lowered(Structure(library=frozenset(work)))
            if not (fresh := {k: x for steps in parts for k, x in steps.program.matmuls.items() if k not in work}):
                return self._without_ours(sorted(work, key=work.__getitem__, reverse=True))
            work |= fresh

    def _without_ours(self, matmuls: list[str]) -> frozenset[str]:
        return frozenset(matmuls)

    def steps(self, structure: Structure) -> list[Steps]:
        parts = self._lowered(replace(structure, library=structure.library | self._left_to_library))
        refused = {kernel: steps for steps in parts for kernel in steps.kernels if not _can_write(kernel, steps)}
        if refused and structure == Structure():
            self.fallback_reasons += [f"{kernel.name} has no CUDA form" for kernel in refused]
        return [steps for steps in parts if not any(steps is other for other in refused.values())]


class _CuteBuilder(_CudaBuilder):
    def _without_ours(self, matmuls: list[str]) -> frozenset[str]:
        library = frozenset(matmuls)
        for key in matmuls[:MATMULS_TRIED]:
            parts = self._lowered(Structure(library=library - {key}))
            if parts and all(_can_write(kernel, steps) for steps in parts for kernel in steps.kernels):
                library -= {key}
        return library


class CudaCompiler(Compiler):
    def __init__(
        self, problem: Problem, reduced: tuple[Problem, ...], target: Target, terms: Terms, backend: Backend = "cuda"
    ) -> None:
        if target.kind != "cuda":
            raise InputError(f"--backend {backend} needs an NVIDIA target, and {target.name} is not one")
        require_toolchain(backend)
        self.backend = backend
        self.builder_type = _CuteBuilder if backend == "cute" and target.features.wgmma else _CudaBuilder
        super().__init__(problem, reduced, target, terms)
        self._is_valid = schedules.is_valid
        self.moves["other-form"] = replace(self.moves["other-form"], on_schedule=schedules.other_forms)

    @property
    def notes(self) -> tuple[Finding, ...]:
        if self.backend != "cute" or any(kernel.dots for kernel in self.builder.kernels(Structure()).values()):
            return super().notes
        message = "The CuTe GEMM is for Hopper, and for large matmuls of two fp16 or bf16 matrices; none is used here."
        return (*super().notes, Finding("no-gemm", "info", message, "--precision half makes fp32 matmuls eligible."))

    def _candidate(self, plan: Plan, summary: str, move: str | None = None) -> Candidate | None:
        candidate = super()._candidate(plan, summary, move)
        return candidate and replace(candidate, backend=self.backend)

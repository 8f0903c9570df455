"""All that the compiler knows about one kernel language on one kind of chip."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Fusions, Schedule, Structure
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.tuning.moves import Move
from kernelpro.compiler.wrapper.forward import Forward
from kernelpro.compiler.wrapper.functions import Functions
from kernelpro.compiler.wrapper.imports import Import
from kernelpro.hardware import Target
from kernelpro.records import Finding, Language


class Backend:
    language: ClassVar[Language]
    title: ClassVar[str]  # of the language, for people
    forward: ClassVar[type[Forward]]  # prints each kernel, and writes its launch
    fusions: ClassVar[Fusions] = Fusions()
    moves: ClassVar[Sequence[Move]]
    repairs: ClassVar[Sequence[str]]  # the moves for a rejected plan, in order
    repairs_by_kernel: ClassVar[bool] = False  # its errors name the kernel, and only that one is changed
    first_structure: ClassVar[Structure] = Structure()
    has_library: ClassVar[bool] = True  # leaving a matmul to the vendor's library is worth a try
    has_cuda_graphs: ClassVar[bool] = True
    replays_launches: ClassVar[bool] = False  # they can be recorded, and repeated through Triton's compiled launcher
    library_by_default: ClassVar[bool] = False  # every matmul that it cannot write goes there
    matmuls_tried: int = 0  # if so, it tries to write so many, most work first; each try lowers the op again
    globals: ClassVar[Sequence[str]] = ()  # the names that `device_code` may define besides the kernels'
    reserved: ClassVar[Sequence[str]] = ()  # those, and the variables of its launchers
    imports: ClassVar[Sequence[Import]] = ()  # in place of the usual ones

    def __init__(self, target: Target) -> None:
        self.require_toolchain()
        self.target = target

    @classmethod
    def require_toolchain(cls) -> None:
        """Raises `InputError`, naming the extra that is missing."""

    def first_schedule(self, kernel: Kernel) -> Schedule:
        raise NotImplementedError

    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        """Whether the schedule suits the kernel's sizes and is within the chip's limits."""
        raise NotImplementedError

    def parameters(self, kernel: Kernel, schedule: Schedule) -> Mapping[str, int | bool]:
        """The schedule under the names that its launcher has for it."""
        raise NotImplementedError

    def can_write(self, kernel: Kernel, steps: Steps) -> bool:
        return True

    def device_code(self, functions: Functions) -> list[str]:
        """The file's kernels, and the definitions that they need."""
        raise NotImplementedError

    def support(self, functions: Functions) -> str:
        """Python whose definitions are added to the support code, or replace those of the same name."""
        return ""

    def notes(self, kernels: Sequence[Kernel]) -> list[Finding]:
        return []

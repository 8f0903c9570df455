"""One launch, with all that the rules and the estimate read about it."""

from __future__ import annotations

from dataclasses import dataclass

from kernelpro.hardware import Target
from kernelpro.hardware.ascend import Ascend
from kernelpro.intercept.triton_launches import Launch
from kernelpro.profilers.estimate.footprint import Footprint, footprint
from kernelpro.profilers.readers import ttir
from kernelpro.tools.npu.addresses import Addresses
from kernelpro.tools.npu.lowering import lower
from kernelpro.tools.npu.npu_program import Memory, NpuProgram
from kernelpro.tools.npu.planner import MemoryPlan, plan_memory


@dataclass(frozen=True)
class NpuLaunch:
    launch: Launch
    target: Target
    chip: Ascend
    function: ttir.TtirFunction
    addresses: Addresses
    program: NpuProgram
    memory: MemoryPlan
    footprint: Footprint

    @property
    def cores(self) -> int:
        return self.chip.cube_cores if self.program.has_cube else self.target.cores

    @property
    def capacity(self) -> dict[Memory, int]:
        return {"ub": self.target.shared_bytes, "l1": self.chip.l1_bytes, "l0c": self.chip.l0c_bytes}

    @property
    def overflows(self) -> bool:
        return any(self.memory.single[memory].bytes > limit for memory, limit in self.capacity.items())

    @property
    def double_buffered(self) -> bool:
        return all(self.memory.double[memory].bytes <= limit for memory, limit in self.capacity.items())


def read_kernel(launch: Launch, target: Target) -> NpuLaunch:
    assert target.ascend is not None
    function = ttir.parse(launch.ttir)
    addresses = Addresses(function)
    program = lower(function, addresses)
    return NpuLaunch(
        launch, target, target.ascend, function, addresses, program, plan_memory(program), footprint(launch)
    )

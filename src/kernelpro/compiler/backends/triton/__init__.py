"""Triton kernels for NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from kernelpro.compiler.backends.base import Backend
from kernelpro.compiler.backends.triton.launch import TritonForward
from kernelpro.compiler.backends.triton.ops import HELPERS
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.tuning import schedules
from kernelpro.compiler.tuning.moves import MOVES, REPAIRS, Move
from kernelpro.compiler.wrapper.functions import Functions


class TritonBackend(Backend):
    language, title = "triton", "Triton"
    forward = TritonForward
    moves: ClassVar[Sequence[Move]] = MOVES
    repairs: ClassVar[Sequence[str]] = REPAIRS
    replays_launches = True
    globals = tuple(HELPERS)
    reserved = (*HELPERS, "grid", "block_m", "block_n", "block_k", "warps", "stages", "row_tiles", "wide")

    def first_schedule(self, kernel: Kernel) -> Schedule:
        return schedules.first_schedule(kernel, self.target)

    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        return schedules.is_valid(kernel, schedule, self.target)

    def parameters(self, kernel: Kernel, schedule: Schedule) -> dict[str, int | bool]:
        fields = vars(schedule).copy()
        del fields["for_many_tokens"]
        blocks = {name.upper(): fields.pop(name) for name in ("block_m", "block_n", "block_k")}
        return (blocks if schedule.block_n else {"BLOCK": schedule.block_m}) | fields

    def device_code(self, functions: Functions) -> list[str]:
        return [*functions.sources, *(helper for name, helper in HELPERS.items() if name in functions.called)]

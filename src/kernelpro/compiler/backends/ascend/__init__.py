"""Triton kernels for an Ascend NPU. They run under Triton-Ascend and under upstream Triton."""

from __future__ import annotations

from kernelpro.compiler.backends.ascend import moves, schedules
from kernelpro.compiler.backends.triton import TritonBackend
from kernelpro.compiler.backends.triton.launch import TritonForward
from kernelpro.compiler.backends.triton.ops import FUNCTIONS
from kernelpro.compiler.backends.triton.printer import TritonPrinter
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Fusions, Schedule, Structure
from kernelpro.compiler.wrapper.functions import Functions
from kernelpro.compiler.wrapper.imports import Import

SUPPORT = """def can_launch_on(tensor):
    return not tensor.is_cpu or is_interpreted()


def is_interpreted():
    return hasattr(triton, "knobs") and triton.knobs.runtime.interpret"""


class AscendPrinter(TritonPrinter):
    functions = FUNCTIONS | {
        "exp": "tl.exp",
        "softmax_exp": "tl.exp",
        "exact_div": "tl.div_rn",
        "exact_sqrt": "tl.sqrt_rn",
        "rint": "libdevice.nearbyint",
    }


class AscendForward(TritonForward):
    printer_type, contracts = AscendPrinter, False


class AscendBackend(TritonBackend):
    forward = AscendForward
    fusions = Fusions(scans=False, sorts=False, groups=False, chunks=False, horizontal=False, vector_matmuls=False)
    moves, repairs, repairs_by_kernel = moves.MOVES, moves.REPAIRS, True
    first_structure = Structure(exact_matmuls=True, programs_per_core=1)
    has_library = False  # nothing is known of its times
    has_cuda_graphs = replays_launches = False
    imports = (Import("libdevice", ("triton.language.extra.ascend", "triton.language.extra"), "libdevice"),)

    def first_schedule(self, kernel: Kernel) -> Schedule:
        return schedules.first_schedule(kernel, self.target)

    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        return schedules.is_valid(kernel, schedule, self.target)

    def support(self, functions: Functions) -> str:
        return SUPPORT

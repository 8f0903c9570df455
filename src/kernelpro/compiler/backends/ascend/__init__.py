"""The built-in coder on an Ascend NPU."""

from kernelpro.compiler.backends.ascend.moves import FOR_ALL_KERNELS, MOVES, REPAIRS, SHARED_MOVES
from kernelpro.compiler.backends.ascend.schedules import FIRST_STRUCTURE, first_schedule, is_valid
from kernelpro.compiler.backends.ascend.spelling import HELPERS, IMPORT_LIBDEVICE, respelled

__all__ = [
    "FIRST_STRUCTURE",
    "FOR_ALL_KERNELS",
    "HELPERS",
    "IMPORT_LIBDEVICE",
    "MOVES",
    "REPAIRS",
    "SHARED_MOVES",
    "first_schedule",
    "is_valid",
    "respelled",
]

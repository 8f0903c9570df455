"""The built-in coder on an Ascend NPU."""

from kernelpro.compiler.ascend.moves import FOR_ALL_KERNELS, MOVES, REPAIRS, SHARED_MOVES
from kernelpro.compiler.ascend.schedule import FIRST_STRUCTURE, first_schedule, is_valid
from kernelpro.compiler.ascend.spelling import HELPERS, IMPORT_LIBDEVICE, respelled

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

"""What an Ascend NPU has beyond the fields that all targets share."""

from __future__ import annotations

from dataclasses import dataclass

CUBE_SIDE = 16  # a cube core multiplies blocks of this side


@dataclass(frozen=True)
class Ascend:
    """The target's `cores` are the vector cores, and its `shared_bytes` the Unified Buffer of each."""

    cube_cores: int
    l1_bytes: int  # holds the operands of tl.dot, on each cube core
    l0c_bytes: int  # holds its accumulator
    max_programs: int  # the product of all the grid's axes
    core_copy_gbps: float  # what one core's copy engine moves

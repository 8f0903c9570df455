"""What one kernel launch or one PyTorch op costs."""

from __future__ import annotations

from dataclasses import dataclass

from kernelpro.records import Binary


@dataclass(frozen=True)
class Cost:
    time_ms: float  # on the GPU, without the gap between kernels
    bytes_moved: float  # to and from DRAM
    busy_ms: float = 0.0  # how long its busiest unit inside the multiprocessors works
    flops: float = 0.0
    operands: str = ""
    instructions: float = 0.0
    kernels: int = 1
    binary: Binary | None = None
    waits: bool = False
    host_bytes: float = 0.0
    stored: tuple[int, ...] = ()  # which of a launch's values it writes to
    guessed_lines: tuple[int, ...] = ()  # of loops and branches that depend on values which are not known


def overlapped(*times: float, order: float = 4) -> float:
    """Units work side by side, but never perfectly: the longest time, and a little of each of the others."""
    return float(sum(time**order for time in times) ** (1 / order))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple

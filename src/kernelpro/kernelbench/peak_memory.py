"""The host memory of a worker and its sandbox."""

from __future__ import annotations

from collections.abc import Sequence

import psutil

GROWTH = 1.05


class PeakMemory:
    """Of the proportional set size, since the sandbox's forks share most of their pages.

    That takes 130 ms to read for ten processes, their resident sizes 1 ms, so it is read only when those have grown.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._total = self._largest = 0  # resident, at the most when the proportional size was read

    def sample(self, family: Sequence[psutil.Process]) -> None:
        resident = [_size(process, "rss") for process in family] or [0]
        if sum(resident) > GROWTH * self._total or max(resident) > GROWTH * self._largest:
            self._total, self._largest = max(self._total, sum(resident)), max(self._largest, *resident)
            self.bytes = max(self.bytes, sum(map(_proportional, family)))


def own_bytes(process: psutil.Process) -> int:
    """Without the libraries that it maps, which for a CUDA build of torch are gigabytes."""
    return _size(process, "rss") - _size(process, "shared")


def _size(process: psutil.Process, kind: str) -> int:
    try:
        return getattr(process.memory_info(), kind)
    except psutil.Error:
        return 0


def _proportional(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.Error:  # it has ended, or its page tables may not be read
        return _size(process, "rss")

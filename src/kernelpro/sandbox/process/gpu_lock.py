"""Taking turns on one GPU, among all threads and processes of this user."""

from __future__ import annotations

import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

POLL_S = 0.01


@contextmanager
def turn(alone: bool, while_waiting: Callable[[], None]) -> Iterator[None]:
    """A shared turn begins only when nobody wants the card alone. Turns must not nest; `while_waiting` may raise.

    So the card is emptied once for all the timings that are waiting, and then all the checks that are waiting compile
    side by side. If the two kinds alternated, each timing would wait for a check to finish, with one core at work.
    """
    card = hashlib.sha256(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].encode()).hexdigest()[:8]
    stem = Path(tempfile.gettempdir(), f"kernelpro-{os.getuid()}-gpu-{card}")
    with stem.with_suffix(".queue").open("a") as wanted_alone, stem.with_suffix(".lock").open("a") as in_use:
        _lock(wanted_alone, fcntl.LOCK_SH if alone else fcntl.LOCK_EX, while_waiting)
        _lock(in_use, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, while_waiting)
        if not alone:
            wanted_alone.close()
        yield


def _lock(file: IO[str], mode: int, while_waiting: Callable[[], None]) -> None:
    while True:
        while_waiting()
        with suppress(BlockingIOError):
            return fcntl.flock(file, mode | fcntl.LOCK_NB)
        time.sleep(POLL_S)

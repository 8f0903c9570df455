"""Hand a chunk of a result from a candidate's worker to the reference worker, through one reused file and buffer.

As bytes in messages, by way of the parent, the same took 9.5 s a gigabyte.
"""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path

import torch

from kernelpro.sandbox.verify.leaves import CHUNK_ELEMENTS, bits


@cache
def _buffer() -> torch.Tensor:
    return torch.empty(8 * CHUNK_ELEMENTS, dtype=torch.uint8, device="cpu")


def put(path: Path, flat: torch.Tensor) -> None:
    staged = _buffer()[: flat.nbytes].copy_(bits(flat).view(torch.uint8))
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(staged.numpy().data)


def take(path: Path, like: torch.Tensor) -> torch.Tensor | None:
    """None unless a whole chunk is there. The candidate owns the folder, so a link or a pipe is not followed."""
    staged = _buffer()[: like.nbytes]
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            is_whole = file.readinto(staged.numpy().data) == like.nbytes
    except OSError:
        return None
    return staged.to(like.device).view(like.dtype) if is_whole else None

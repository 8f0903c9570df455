"""`kernelpro.interpreted`: run generated kernels on CPU tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kernelpro.intercept.hooks import LAUNCH, Onward
from kernelpro.sandbox import interpreter


@dataclass
class Interpreted:
    launches: int = 0


@contextmanager
def interpreted() -> Iterator[Interpreted]:
    """Inside the block, Triton kernels run on CPU tensors, slowly, with the arithmetic of a GPU."""
    ran = Interpreted()

    def count(onward: Onward, *args: Any, **kwargs: Any) -> Any:
        ran.launches += not kwargs["warmup"]
        return onward(*args, **kwargs)

    with interpreter.install(), LAUNCH.listening(count):
        yield ran

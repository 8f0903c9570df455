"""`kernelpro.interpreted`: run generated kernels on CPU tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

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

    # Without a GPU, Dynamo would not know a launch for one, and would trace into the interpreter.
    sees_launches = patch("torch.utils._triton.has_triton", lambda: True)
    with interpreter.install(in_batches=True), LAUNCH.listening(count), sees_launches:
        yield ran

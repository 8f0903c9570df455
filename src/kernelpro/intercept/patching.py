"""Replace process-wide state for a while."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any


def patch(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


class SharedPatch:
    """The first to enter applies it and the last to leave undoes it, in whatever order they leave."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make, self._holders, self._undo, self._lock = make, 0, ExitStack(), threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._undo.enter_context(self._make())
            self._holders += 1

    def __exit__(self, *exception: Any) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()

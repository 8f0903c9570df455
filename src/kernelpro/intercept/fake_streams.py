"""CUDA streams and events for a fake GPU, which can tell whether a stream's work was waited for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class Streams:
    """Work runs at once, but each stream remembers what it would still have to wait for."""

    def __init__(self) -> None:
        self.pending: set[int] = set()
        self.numbers = itertools.count()
        # A class, since libraries that are imported meanwhile subclass it and write `Stream | None`.
        self.kind = type("Stream", (_Stream,), {"streams": self})
        self.current = self.default = self.kind()

    def sleep(self, cycles: int) -> None:
        self.pending.add(job := next(self.numbers))
        self.current.waits_for.add(job)

    @contextmanager
    def use(self, stream: _Stream | None) -> Iterator[None]:
        previous, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = previous


class _Stream:
    """Also serves as an event: a copy of what a stream was waiting for."""

    streams: Streams

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_stream = next(self.streams.numbers)
        self.waits_for: set[int] = set()
        self._uses: list[AbstractContextManager[None]] = []

    def wait_stream(self, other: _Stream) -> None:
        self.waits_for |= other.waits_for

    wait_event = wait_stream

    def record(self, stream: _Stream | None = None) -> None:
        self.waits_for = set((stream or self.streams.current).waits_for)

    def record_event(self, event: _Stream | None = None) -> _Stream:
        event = event or type(self)()
        event.record(self)
        return event

    def wait(self, stream: _Stream | None = None) -> None:
        (stream or self.streams.current).wait_event(self)

    def synchronize(self) -> None:
        self.streams.pending -= self.waits_for

    def query(self) -> bool:
        return not self.waits_for & self.streams.pending

    def __enter__(self) -> _Stream:
        self._uses.append(self.streams.use(self))
        self._uses[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._uses.pop().__exit__(*exception)

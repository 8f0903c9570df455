"""Find programs of one launch that touch the same element, and run them as if they were all in flight at once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from triton.runtime import interpreter as stock

Kind = Literal["reads", "writes", "updates"]
CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "reads": ("writes", "updates"),
    "writes": ("reads", "writes", "updates"),
    "updates": ("reads", "writes"),  # atomics do not race with each other
}


@dataclass
class _Storage:
    name: str
    start: int
    elements: int
    itemsize: int
    is_modified: bool = False
    # By element, the number of a program that has touched it, plus one.
    programs: dict[Kind, np.ndarray] = field(default_factory=dict)
    # Most storages are never modified, so until one is, only the span of its reads is kept.
    early_reads: tuple[int, int] = (2**64, 0)


class Accesses:
    """Of one launch. With `concurrent`, no program sees another's stores, which a GPU is free to arrange."""

    def __init__(self, arguments: Iterable[tuple[str, torch.Tensor]], concurrent: bool) -> None:
        self.concurrent = concurrent
        self.conflict: str | None = None
        self._storages: dict[int, _Storage] = {}
        self._own: list[tuple[Kind, _Storage, np.ndarray, int, int]] = []  # of the program that is running
        self._overwritten: list[tuple[np.ndarray, np.ndarray]] = []
        self._held_back: list[tuple[np.ndarray, np.ndarray]] = []
        for name, tensor in arguments:
            start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
            self._storages.setdefault(start, _Storage(name, start, size // tensor.itemsize + 1, tensor.itemsize))

    def note(self, kind: Kind, start: int, addresses: np.ndarray, span: tuple[int, int], dtype: np.dtype) -> None:
        """Before the access, which lies in the storage at `start`."""
        if kind == "writes" and self.concurrent:
            self._overwritten.append((addresses, _load(addresses, dtype)))
        if not self.conflict and (storage := self._storages.get(start)):
            storage.is_modified |= kind != "reads"
            self._own.append((kind, storage, addresses, *span))

    def end_program(self, number: int) -> None:
        touched = []
        for kind, storage, addresses, low, high in self._own:
            first, last = storage.early_reads
            if not storage.is_modified:
                storage.early_reads = min(first, low), max(last, high)
                continue
            elements = (addresses.ravel() - np.uint64(storage.start)).astype(np.int64) // storage.itemsize
            touched.append((kind, storage, elements))
            if kind != "reads" and low <= last and first <= high:
                self.conflict = f"program {number} {kind} elements of `{storage.name}` among those that others read"
            for other in (other for other in CONFLICTS[kind] if other in storage.programs):
                if rival := int(storage.programs[other][elements].max()):
                    self.conflict = f"program {number} {kind} an element of `{storage.name}` that program "
                    self.conflict += f"{rival - 1} {other}"
        for kind, storage, elements in touched:
            if kind not in storage.programs:
                storage.programs[kind] = np.zeros(storage.elements, np.int32)
            storage.programs[kind][elements] = number + 1
        self._held_back += [(addresses, _load(addresses, old.dtype)) for addresses, old in self._overwritten]
        for addresses, old in reversed(self._overwritten):
            _store(addresses, old)
        self._own, self._overwritten = [], []

    def end_launch(self) -> None:
        for addresses, values in self._held_back:
            _store(addresses, values)


def _load(addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return stock._interpreter.load(addresses, np.ones(addresses.shape, bool), np.zeros(addresses.shape, dtype), dtype)


def _store(addresses: np.ndarray, values: np.ndarray) -> None:
    stock._interpreter.store(addresses, values, np.ones(addresses.shape, bool))

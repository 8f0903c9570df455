"""The rows of all iterations of a loop over experts or segments, in plain PyTorch that reads nothing back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# `torch._grouped_mm` for any type and any alignment. It exists only in captured graphs, so it has no implementation.
torch.library.define("kernelpro::grouped_matmul", "(Tensor self, Tensor mat2, Tensor offs) -> Tensor")


@torch.library.register_fake("kernelpro::grouped_matmul")
def _grouped_matmul(x: Tensor, mat2: Tensor, offs: Tensor) -> Tensor:
    return x.new_empty((*offs.shape[: mat2.ndim == 2], x.shape[0], mat2.shape[-1]))


grouped_matmul = torch.ops.kernelpro.grouped_matmul.default


@dataclass(frozen=True)
class RowGroups:
    """Consecutive groups of `rows` rows. Some rows, behind the last group or before the first, may be in none."""

    ends: Tensor
    rows: Any
    edges: Tensor | None = None  # the ends, after the start of the first group, if that may not be 0
    ids: Tensor | None = None  # if the rows are sorted by these, which are then in [0, groups]
    order: Tensor | None = None

    def _positions(self) -> Tensor:
        return torch.arange(self.rows, device=self.ends.device)

    def is_in_group(self) -> Tensor:
        is_before_end = self._positions() < self.ends[-1]
        return is_before_end if self.edges is None else is_before_end & (self._positions() >= self.edges[0])

    def has_rows(self) -> Tensor:
        return (torch.nn.functional.pad(self.ends, (1, 0)) if self.edges is None else self.edges).diff() > 0

    def of_rows(self) -> Tensor:
        return (self.ends <= self._positions()[:, None]).sum(1).clamp(0, self.ends.shape[0] - 1)

    def sums(self, columns: Tensor, rows: Tensor) -> Tensor:
        return (
            grouped_matmul(columns, rows, self.ends)
            if self.edges is None
            else grouped_matmul(columns, rows, self.edges)[1:]
        )

    def places(self) -> list[Tensor]:
        """Of the sorted rows in `ids`, as `torch.where` gives them."""
        assert self.ids is not None and self.order is not None
        # Dividing 64-bit integers is a call, around which a matmul's epilogue would spill its accumulator.
        rest, places = self.order.int() if self.rows < 2**31 else self.order, list[Tensor]()
        for dim in range(self.ids.ndim - 1, 0, -1):
            size = self.ids.shape[dim]
            rest, places = rest // size, [rest % size, *places]
        # Clamped, they need no assertion when they are used.
        return [place.clamp(0, size - 1) for place, size in zip([rest, *places], self.ids.shape, strict=True)]

    def unsorted(self, rows: Tensor, otherwise: Any) -> Tensor:
        """Each row at its place in `ids`."""
        assert self.ids is not None and self.order is not None
        is_in_group = (self.ids < self.ends.shape[0])[(..., *[None] * (rows.ndim - 1))]
        return torch.where(is_in_group, rows[self.order.argsort().reshape_as(self.ids)], otherwise)

    def is_last_of_its_id(self, dim: int) -> Tensor:
        """Along that dimension of `ids`. Of two writes to one place, `out[rows] += y` keeps only the last."""
        assert self.ids is not None
        ids, slots = self.ids.transpose(dim, 1), torch.arange(self.ids.shape[dim], device=self.ids.device)
        return ~((ids[:, :, None] == ids[:, None]) & (slots[:, None] < slots)).any(2).transpose(dim, 1)


def sorted_groups(ids: Tensor, count: Any, hits: Tensor | None) -> RowGroups:
    """An id that no iteration asks for sorts behind all groups."""
    numbers = torch.arange(count, device=ids.device)
    count = numbers.shape[0]  # as a size, it bounds the clamped ids, so they can be sorted by counting
    if hits is not None:
        ids = torch.where(hits[ids.clamp(0, count - 1)], ids, count)
    ids = torch.where(ids < 0, count, ids).clamp(0, count)
    order = ids.flatten().sort(stable=True)[1]
    ends = (ids.flatten() <= numbers[:, None]).sum(1)
    return RowGroups(ends, order.shape[0], None, ids, order)


def sliced_groups(listed: Tensor, like: Tensor, are_counts: bool, has_start: bool) -> RowGroups:
    """From their sizes, their ends or their edges. Slices that went backwards would overlap, as groups cannot."""
    counts = listed if are_counts else torch.nn.functional.pad(listed, (1, 0)).diff()
    torch._assert_async((counts >= 0).all(), "the slices of a loop over segments must not go backwards")
    ends = listed.cumsum(0) if are_counts else listed
    return RowGroups(ends[1:], like.shape[0], ends) if has_start else RowGroups(ends, like.shape[0])

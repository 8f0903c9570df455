"""How often each part of a kernel runs in each of its programs, and how unevenly that loads the multiprocessors."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from kernelpro.intercept.triton_launches import Launch
from kernelpro.profilers.estimate.sample_points import Integers, Place, places
from kernelpro.profilers.estimate.valued_points import ValuedPoints, dependence
from kernelpro.profilers.readers import ttir

MOST_POINTS = 1 << 15
MOST_LANES = 1 << 22  # of one tile, over all the points
MOST_PROGRAMS = 1 << 12
MOST_SCHEDULED = 1 << 16
DEPTHS = 4
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples fill an interval more evenly than random numbers do

Part = tuple[str, tuple[tuple[ttir.TtirOp, ttir.Region], ...]]  # a block, and the loops and branches inside it
Counts = NDArray[numpy.float64]


def part_of(place: Place) -> Part:
    return (place.inside[0][0] if place.inside else place.op).block, place.inside


def most_points(function: ttir.TtirFunction) -> int:
    widest = max((value.type.elements for value in dependence(function).whole), default=1)
    return max(64, MOST_LANES // widest)


@dataclass(frozen=True)
class Executions:
    """Of each part, at points that are spread over the programs and over the iterations of their loops."""

    programs: Integers
    progress: NDArray[numpy.float64]
    counts: dict[Part, Counts]
    each: int  # points for each program
    guessed_lines: tuple[int, ...]

    def is_even(self, part: Part) -> bool:
        return not numpy.ptp(self.counts[part])

    def by_program(self, part: Part) -> Counts:
        return self.counts[part].reshape(-1, self.each).mean(axis=1)

    def sample(self, part: Part, size: int) -> tuple[Integers, NDArray[numpy.float64]]:
        """Points chosen as often as the part runs at them."""
        ends, jitter = self.counts[part].cumsum(), (0.5 + numpy.arange(size) * GOLDEN_RATIO) % 1
        chosen = ends.searchsorted((numpy.arange(size) + jitter) / size * ends[-1], "right")
        chosen = chosen.clip(max=len(ends) - 1)
        return self.programs[chosen], self.progress[:, chosen]


def executions(launch: Launch, function: ttir.TtirFunction) -> Executions:
    parts = {part_of(place): place for place in places(function.body)}
    budget, random = min(MOST_POINTS, most_points(function)), numpy.random.default_rng(0)
    has_loops = any(place.loops for place in parts.values())
    size = min(launch.programs, MOST_PROGRAMS, budget // 8 if has_loops else budget)
    each = budget // size if has_loops else 1
    jitter = random.random(size) if size < launch.programs else 0.5
    programs = numpy.repeat(((numpy.arange(size) + jitter) * launch.programs / size).astype(numpy.int64), each)
    # All programs are seen at the same iterations, so that they differ only where their work does.
    spread = (numpy.arange(each) + 0.5) / each
    progress = numpy.tile(numpy.stack([spread, *(random.permutation(spread) for _ in range(DEPTHS - 1))]), size)
    points = ValuedPoints(launch, function, programs, progress, first_lane=True)
    counts = {part: points.executions(place) for part, place in parts.items()}
    return Executions(programs, progress, counts, each, tuple(sorted({op.line or 0 for op in points.doubts})))


def busiest_load(shares: Counts, programs: int, cores: int, resident: int) -> float:
    """The work of the busiest multiprocessor, in mean programs. They start in order, each when a place is free."""
    if programs > MOST_SCHEDULED:
        return programs / cores + float(shares.max())
    slots = [(0.0, slot) for slot in range(cores * resident)]
    loads = [0.0] * cores
    for share in shares[numpy.arange(programs) * len(shares) // programs].tolist():
        free_at, slot = slots[0]
        heapq.heapreplace(slots, (free_at + share, slot))
        loads[slot % cores] += share
    return max(loads)

"""Which elements of a tensor a call's launches touch, worked out from their Triton IR at sizes too large to run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy
import torch
from numpy.typing import NDArray

from kernelpro.intercept.torch_calls import storage_id
from kernelpro.intercept.triton_launches import Launch, tensor_of
from kernelpro.profilers.estimate.footprint import ACCESSES, active_lanes, tile_start
from kernelpro.profilers.estimate.sample_points import ARGUMENT_SHIFT, Integers, Place, Points, places
from kernelpro.profilers.readers import ttir

LANES_AT_ONCE = 1 << 20
SAMPLED_LANES = 1 << 21
MOST_TILES = 1 << 22  # of one access; past that, only some of its programs are looked at
END_TILES = 32


@dataclass(frozen=True)
class Tiles:
    """Executions of one access: a program each, and how far through each loop it is."""

    programs: Integers
    progress: NDArray[numpy.float64]
    weight: float = 1.0  # how many executions each stands for

    def __len__(self) -> int:
        return len(self.programs)

    def __getitem__(self, chosen: slice | Integers) -> Tiles:
        return Tiles(self.programs[chosen], self.progress[:, chosen], self.weight)


@dataclass(frozen=True)
class AccessSite:
    """A load, store or atomic in one launch."""

    launch: Launch
    function: ttir.TtirFunction
    place: Place

    @property
    def is_load(self) -> bool:
        return ACCESSES[self.place.op.name][0] == "load"

    @property
    def lanes(self) -> int:
        return self.place.op.operands[0].type.elements

    def _points(self, tiles: Tiles, first_lane: bool = False) -> Points:
        return Points(self.launch, self.function, tiles.programs, tiles.progress, first_lane)

    @cached_property
    def _first(self) -> Points:
        return self._points(Tiles(numpy.zeros(1, numpy.int64), numpy.zeros((1, 1))), first_lane=True)

    @cached_property
    def tensors(self) -> dict[int, torch.Tensor]:
        """The arguments that it may point into, by position. None, if its address comes from a table."""
        sources = self._first.sources(self.place.op.operands[0], pointers_only=True)
        passed = zip(self.function.arguments, map(tensor_of, self.launch.values), strict=False)
        return {
            at: tensor for at, (argument, tensor) in enumerate(passed) if argument in sources and tensor is not None
        }

    @cached_property
    def has_known_count(self) -> bool:
        loops = self.place.loops
        return all(loop.name == "scf.for" and all(map(self._first.is_exact, loop.operands[:3])) for loop in loops)

    @cached_property
    def has_known_addresses(self) -> bool:
        address = self.place.op.operands[0]
        return self.has_known_count and not address.type.descriptor and self._first.is_exact(address)

    @cached_property
    def tiles(self) -> Tiles:
        """Every execution, or those of a random share of the programs, with the first and the last."""
        programs, depths = self.launch.programs, max(1, len(self.place.loops))
        probed = self._unrolled(numpy.unique(numpy.linspace(0, programs - 1, 4).astype(numpy.int64)), depths)
        most = max(2, MOST_TILES * min(programs, 4) // max(1, len(probed)))
        if programs <= most:
            return self._unrolled(numpy.arange(programs), depths)
        chosen = numpy.unique(numpy.r_[0, numpy.random.default_rng(0).integers(programs, size=most), programs - 1])
        tiles = self._unrolled(chosen, depths)
        return Tiles(tiles.programs, tiles.progress, programs / len(chosen))

    def _unrolled(self, programs: Integers, depths: int) -> Tiles:
        tiles = Tiles(programs, numpy.zeros((depths, len(programs))))
        for depth, loop in enumerate(self.place.loops):
            trips = numpy.broadcast_to(self._points(tiles, first_lane=True).trips(loop), len(tiles))
            owners = numpy.repeat(numpy.arange(len(tiles)), trips)
            tiles = tiles[owners]
            iterations = numpy.arange(len(owners)) - (numpy.cumsum(trips) - trips)[owners]
            tiles.progress[depth] = (iterations + 0.5) / trips[owners]
        return tiles

    def _active(self, points: Points) -> NDArray[numpy.bool_]:
        """A mask or a condition that depends on data may hold."""
        active = active_lanes(self.place.op, points, exact_only=True)
        active = active.reshape(*active.shape, *(1,) * (len(self.place.op.operands[0].type.shape) + 1 - active.ndim))
        for op, region in self.place.inside:
            if op.name == "scf.if" and points.is_exact(op.operands[0]):
                taken = (points[op.operands[0]] != 0) == (region is op.regions[0])
                active = active & taken.reshape(-1, *(1,) * (active.ndim - 1))
        return active

    def _batches(self, tiles: Tiles, lanes: int) -> Iterator[Tiles]:
        step = max(1, LANES_AT_ONCE // lanes)
        return (tiles[start : start + step] for start in range(0, len(tiles), step))

    def elements(self, tiles: Tiles, target: torch.Tensor) -> Iterator[Integers]:
        """The positions in the storage of `target` that these executions touch, in batches."""
        for batch in self._batches(tiles, self.lanes):
            points = self._points(batch)
            addresses, active = points[self.place.op.operands[0]], self._active(points)
            addresses = addresses.ravel() if active.all() else numpy.extract(*numpy.broadcast_arrays(active, addresses))
            for at, tensor in self.tensors.items():
                if storage_id(tensor) == storage_id(target):
                    start = ((at + 1) << ARGUMENT_SHIFT) - int(tensor.storage_offset()) * tensor.element_size()
                    found = (addresses - start) >> target.element_size().bit_length() - 1
                    yield found[found.view(numpy.uint64) < storage_elements(target)]

    def active_counts(self, tiles: Tiles) -> NDArray[numpy.float64]:
        counts = []
        for batch in self._batches(tiles, self.lanes):
            active = self._active(self._points(batch))
            counts.append(numpy.broadcast_to(active.reshape(len(active), -1).mean(1) * self.lanes, len(batch)))
        return numpy.concatenate(counts)

    @cached_property
    def starts(self) -> Integers:
        """A number that two executions share if they touch the same tile."""
        starts = [numpy.zeros(0, numpy.int64)]
        for batch in self._batches(self.tiles, 4):
            points = self._points(batch, first_lane=True)
            start = 2 * tile_start(self.place.op, points) + self._active(points).ravel()
            starts.append(numpy.broadcast_to(start, len(batch)))
        offsets = sum(int(tensor.storage_offset()) * tensor.element_size() for tensor in self.tensors.values())
        return numpy.concatenate(starts) + 2 * offsets

    def sample(self, lanes: int = SAMPLED_LANES) -> Integers:
        count = max(END_TILES, lanes // self.lanes)
        is_few = len(self.tiles) <= count
        return (
            numpy.arange(len(self.tiles))
            if is_few
            else numpy.random.default_rng(0).integers(len(self.tiles), size=count)
        )

    def ends(self) -> Tiles:
        """The first and the last executions, in time and by address."""
        orders = (
            numpy.arange(len(self.tiles)),
            self.starts.argsort(),
            numpy.argsort(self.starts | self.starts % 2 << 62),
        )
        return self.tiles[numpy.unique([(order[:END_TILES], order[-END_TILES:]) for order in orders])]


def sites_of(launch: Launch) -> list[AccessSite]:
    function = ttir.parse(launch.ttir)
    return [AccessSite(launch, function, place) for place in places(function.body) if place.op.name in ACCESSES]


def storage_elements(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def touched_exactly(sites: Sequence[AccessSite], target: torch.Tensor, most_lanes: int) -> NDArray[numpy.bool_] | None:
    """By element of the storage. None if the addresses are not known, or too many."""
    if not all(site.has_known_addresses and site.tiles.weight == 1 for site in sites):
        return None
    if max(storage_elements(target), sum(len(site.tiles) * site.lanes for site in sites)) > most_lanes:
        return None
    touched = numpy.zeros(storage_elements(target), bool)
    for site in sites:
        for elements in site.elements(site.tiles, target):
            touched[elements] = True
    return touched


def most_touched(sites: Sequence[AccessSite]) -> float:
    """How many elements they touch, from a sample of their tiles, plus five standard errors."""
    sites = [site for site in sites if len(site.tiles)]
    starts: dict[ttir.TtirOp, list[Integers]] = {}
    for site in (site for site in sites if site.has_known_addresses):
        starts.setdefault(site.place.op, []).append(site.starts)
    ordered = {op: numpy.sort(numpy.concatenate(parts)) for op, parts in starts.items()}
    total = 0.0
    for site in sites:
        chosen = site.sample(SAMPLED_LANES // len(sites))
        counts = site.active_counts(site.tiles[chosen])
        if site.has_known_addresses:  # a tile that is touched twice counts once
            known, own = ordered[site.place.op], site.starts[chosen]
            counts = counts / (known.searchsorted(own, "right") - known.searchsorted(own))
        is_whole = len(chosen) == len(site.tiles) and site.tiles.weight == 1
        error = 0 if is_whole else counts.std() / math.sqrt(len(chosen))
        if error or not (is_whole or counts.any()):  # and the sample may have missed a rare kind of tile
            error += site.lanes / len(chosen)
        total += (counts.mean() + 5 * error) * len(site.tiles) * site.tiles.weight
    return total


def touches_both_ends(sites: Sequence[AccessSite], target: torch.Tensor) -> bool:
    first = int(target.storage_offset())
    missing = {first, first + sum((size - 1) * step for size, step in zip(target.shape, target.stride(), strict=True))}
    for site in (site for site in sites if len(site.tiles)):
        for elements in site.elements(site.ends(), target):
            missing = {end for end in missing if end not in elements}
    return not missing


def _first_lanes(launch: Launch) -> Points:
    """Of a sample of its programs and iterations, with the first and the last of both."""
    random = numpy.random.default_rng(0)
    programs = numpy.r_[0, 0, random.integers(launch.programs, size=252), launch.programs - 1, launch.programs - 1]
    progress = numpy.c_[numpy.zeros(4), numpy.full(4, 1 - 1e-12), random.random((4, 253)), numpy.full(4, 1 - 1e-12)]
    return Points(launch, ttir.parse(launch.ttir), programs, progress, first_lane=True)


def repeated_loops(launch: Launch) -> set[int]:
    """The source lines of the loops that take several steps, or whose ends are not known beforehand."""
    points = _first_lanes(launch)
    loops = (x for x in places(points.function.body) if x.op.name in ("scf.for", "scf.while") and not _may_poll(x.op))
    return {x.op.line for x in loops if x.op.line and ((points.trips(x.op) > 1) & (points.executions(x) > 0)).any()}


def _may_poll(loop: ttir.TtirOp) -> bool:
    """Programs that run one after another never wait for each other."""
    inner = (place.op for region in loop.regions for place in places(region.ops))
    return loop.name == "scf.while" and any("atomic" in op.name or "isVolatile = true" in op.text for op in inner)


def lines_in_branches(launch: Launch) -> set[int]:
    """The source lines under an `if` that this launch's sizes make some program take."""
    points = _first_lanes(launch)
    inner = [place for place in places(points.function.body) if any(op.name == "scf.if" for op, _ in place.inside)]
    taken: dict[tuple[tuple[ttir.TtirOp, ttir.Region], ...], bool] = {}
    for place in (place for place in inner if place.inside not in taken):
        tests = [value for op, _ in place.inside for value in op.operands[: 3 if op.name == "scf.for" else 1]]
        taken[place.inside] = all(map(points.is_exact, tests)) and bool(points.executions(place).any())
    return {place.op.line for place in inner if place.op.line and taken[place.inside]}

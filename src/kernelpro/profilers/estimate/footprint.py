"""What one launch asks of memory and of the arithmetic units, counted from its Triton IR."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

import numpy
import torch

from kernelpro.intercept.torch_calls import storage_id
from kernelpro.intercept.triton_launches import Launch
from kernelpro.profilers.estimate import program_work
from kernelpro.profilers.estimate.program_work import Counts, Executions, Part, part_of
from kernelpro.profilers.estimate.sample_points import ARGUMENT_SHIFT, Integers, Place, Points, places
from kernelpro.profilers.estimate.valued_points import ValuedPoints, dependence
from kernelpro.profilers.readers import ttir

SECTOR = 32
SAMPLES = 8
MOST_SAMPLES, SAMPLED_LANES = 512, 1 << 20  # of an access whose mask is read from memory
SMALL_TILE, STEP_SAMPLES = 1024, 64  # bytes that L1 is sure to keep from one iteration to the next
_MOST_PROGRAMS = 1 << 17  # looked at to see which of them read the same tiles

Kind = Literal["load", "store", "atomic"]
ACCESSES: dict[str, tuple[Kind, int | None]] = {  # and which operand is the mask
    "tt.load": ("load", 1),
    "tt.store": ("store", 2),
    "tt.atomic_rmw": ("atomic", 2),
    "tt.atomic_cas": ("atomic", None),
    "tt.descriptor_load": ("load", None),
    "tt.descriptor_gather": ("load", None),
    "tt.descriptor_store": ("store", None),
    "tt.descriptor_scatter": ("store", None),
    "tt.descriptor_reduce": ("atomic", None),
}


@dataclass(frozen=True)
class MemoryRequest:
    """What one warp asks of the L1 cache with one instruction."""

    axis: int  # of the tile, along which neighbouring threads lie
    vector: int  # elements for each thread
    lines: float  # 128-byte lines, of which the cache serves one a clock
    sector_use: float
    prefetched: bool
    misses: float = 1.0  # the share of a load's executions that need a sector which is not in L1


@dataclass(frozen=True)
class Access:
    """One load, store or atomic in the source. Amounts are the mean for one program, over all its iterations."""

    kind: Kind
    place: Place
    tensor: torch.Tensor | None
    tile: ttir.Type
    executions: float
    active_bytes: float  # of the elements that are not masked off
    bytes: float  # of the distinct ones in each tile
    sector_bytes: float
    first_address: int  # in the first program
    span: float  # from the lowest address to the highest, in the programs sampled
    request: MemoryRequest | None  # none for a tensor descriptor, whose copies bypass the threads
    depends_on_memory: bool = False  # in its address, its mask or how often it runs
    is_ragged: bool = False  # the tiles that were sampled have different masks


@dataclass(frozen=True)
class DotWork:
    place: Place
    m: int
    n: int
    k: int
    batch: int
    operands: str  # fp64, fp32, tf32, fp16, bf16, fp8 or int8
    passes: int  # 3 for tf32x3
    loads: dict[ttir.TtirOp, int]  # the loads that its operands come straight from, and which of their axes is K
    restaged: int  # elements of its other operands, if they do not stay in registers
    executions: float

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k * self.executions


@dataclass(frozen=True)
class Footprint:
    function: ttir.TtirFunction
    accesses: tuple[Access, ...]
    dots: tuple[DotWork, ...]
    executions: dict[ttir.TtirOp, float]  # by one program
    by_program: dict[Part, Counts]  # executions in each of the programs sampled; empty if all do the same
    guessed_lines: tuple[int, ...]


def footprint(launch: Launch) -> Footprint:
    function = ttir.parse(launch.ttir)
    spread = (numpy.arange(SAMPLES) + 0.5) / SAMPLES
    jittered = (numpy.arange(SAMPLES) + numpy.random.default_rng(0).random(SAMPLES)) / SAMPLES
    progress = numpy.stack([numpy.random.default_rng(depth).permutation(spread) for depth in range(4)])
    points = ValuedPoints(launch, function, (jittered * launch.programs).astype(numpy.int64), progress)
    start = ValuedPoints(launch, function, numpy.zeros(1, numpy.int64), numpy.zeros((1, 1)), first_lane=True)
    runs = program_work.executions(launch, function)
    means = {part: float(counts.mean()) for part, counts in runs.counts.items()}
    samples: dict[tuple[Part, int], ValuedPoints] = {}
    accesses, dots, executions, layouts = [], [], {}, ttir.layouts(launch.ttgir)
    restaged = ttir.restaged_operands(launch.ttgir)
    for place in places(function.body):
        executions[place.op] = means[part := part_of(place)]
        if place.op.name in ACCESSES and executions[place.op]:
            on_line = layouts.get((place.op.name == "tt.load", place.op.line, place.op.operands[0].type), set())
            size = _samples_for(place, function)
            if (part, size) not in samples:
                is_plain = size == SAMPLES and runs.is_even(part)
                samples[part, size] = points if is_plain else ValuedPoints(launch, function, *runs.sample(part, size))
            accesses.append(_access(place, samples[part, size], start, runs, on_line))
        elif place.op.name in ("tt.dot", "tt.dot_scaled"):
            dots.append(_dot(place, executions[place.op], points.origin, restaged))
    by_program = {} if all(map(runs.is_even, means)) else {part: runs.by_program(part) for part in means}
    return Footprint(function, tuple(accesses), tuple(dots), executions, by_program, runs.guessed_lines)


def _samples_for(place: Place, function: ttir.TtirFunction) -> int:
    """A mask that compares with a loaded length holds in some tiles and not in others, so it takes more of them."""
    op, position = place.op, ACCESSES[place.op.name][1]
    masks = op.operands[position : position + 1] if position else ()
    if dependence(function).loaded.isdisjoint(masks):
        return SAMPLES
    most = min(MOST_SAMPLES, program_work.most_points(function))
    return max(SAMPLES, min(most, SAMPLED_LANES // op.operands[0].type.elements))


@lru_cache(maxsize=64)
def stored_positions(text: str) -> tuple[int, ...] | None:
    """Which of a kernel's run-time arguments it writes through. None if it is not known, or an address is loaded."""
    try:
        function = ttir.parse(text)
        inputs = dependence(function).inputs
    except (LookupError, ValueError, TypeError):
        return None
    loads = {value for op in function.walk() if op.name == "tt.load" for value in op.results}
    pending = [op.operands[0] for op in function.walk() if op.name in ACCESSES and ACCESSES[op.name][0] != "load"]
    found: set[ttir.TtirValue] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pointers = [x for x in inputs.get(value, ()) if x.type.pointer or x.type.descriptor]
            if value in loads or not (pointers or value in function.arguments):
                return None
            pending += pointers
    return tuple(at for at, argument in enumerate(function.arguments) if argument in found)


def _at_corners(launch: Launch, function: ttir.TtirFunction) -> Callable[..., Points]:
    """The programs at the ends of the grid, in the first and the last iteration of each loop."""
    x, y, _ = launch.grid
    corners = numpy.array([0, x - 1, x * y - 1, launch.programs // 2, launch.programs - 1] * 2)
    progress = numpy.repeat([[0, 1 - 1e-12]], len(corners) // 2, axis=1)
    return partial(Points, launch, function, corners, progress)


def rounding_lines(launch: Launch) -> list[int]:
    """The source lines that turn an integer too large for it into a float32, from which an address is worked out."""
    function = ttir.parse(launch.ttir)
    points = _at_corners(launch, function)()
    pending = [place.op.operands[0] for place in places(function.body) if place.op.name in ACCESSES]
    seen, lines = set[ttir.TtirValue](), set[int]()
    while pending:
        if (value := pending.pop()) in seen or (place := points.origin.get(value)) is None:
            continue
        seen.add(value)
        op = place.op
        is_rounded = op.name in ("arith.sitofp", "arith.uitofp") and value.type.element == "f32"
        if is_rounded and points.is_exact(op.operands[0]) and numpy.ptp(points[op.operands[0]]) > 2**24:
            lines.add(op.line or 0)
        pending += () if op.name in (*ACCESSES, "tt.reduce", "arith.cmpf") else op.operands
    return sorted(lines)


def overflowing_lines(launch: Launch) -> tuple[int, ...]:
    """The source lines whose addresses are wrong at this launch's sizes, because an offset wraps."""
    function = ttir.parse(launch.ttir)
    points = _at_corners(launch, function)
    exact, wrapped = points(), points(wrap=True)
    lines = set()
    for place in places(function.body):
        if place.op.name in ACCESSES and not place.op.operands[0].type.descriptor:
            address = place.op.operands[0]
            tensor = exact.tensor(exact[address])
            if address not in exact.guessed:
                wraps = _wraps(place, exact, wrapped)
            else:
                wraps = tensor is not None and _wraps_at_a_loaded_index(place, points, tensor)
            lines.update([place.op.line or 0] if wraps else [])
    return tuple(sorted(lines))


def _wraps(place: Place, exact: Points, wrapped: Points, within: Any = True) -> bool:
    address = place.op.operands[0]
    differs = (exact[address] != wrapped[address]) & (active_lanes(place.op, exact) | active_lanes(place.op, wrapped))
    reached = exact.executions(place).reshape(-1, *(1,) * (differs.ndim - 1)) > 0
    return bool((differs & reached & within).any())


def _wraps_at_a_loaded_index(place: Place, points: Callable[..., Points], tensor: torch.Tensor) -> bool:
    """With every loaded integer as large as it can be while the first program's address stays inside `tensor`."""
    size = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.element_size()
    address = place.op.operands[0]
    if size <= 2**31 * address.type.element_bytes:
        return False

    def offset(loaded: int) -> int:
        return int(points(first_lane=True, loaded=loaded)[address].flat[0]) % (1 << ARGUMENT_SHIFT)

    beyond = next((1 << bits for bits in range(40) if offset(1 << bits) >= size), 1 << 40)
    largest = bisect.bisect_left(range(beyond), size, key=offset) - 1
    if offset(largest // 2) == offset(largest - 1) == offset(largest) > offset(0):  # it is clamped to what is valid
        largest = bisect.bisect_left(range(largest), offset(largest), key=offset)
    for loaded in (largest, *(1 << bits for bits in range(largest.bit_length()))):  # a mask may turn the largest away
        exact = points(loaded=loaded)
        if _wraps(place, exact, points(loaded=loaded, wrap=True), exact[address] % (1 << ARGUMENT_SHIFT) < size):
            return True
    return False


def sharing(access: Access, launch: Launch, function: ttir.TtirFunction, together: int) -> tuple[float, float]:
    """How many programs start on the same tile: among those that run `together`, and in the whole grid."""
    points = _by_program(launch, function, 0)
    starts, executions = _starts(access, points), points.executions(access.place)
    starts = starts[executions > 0] if executions.any() else starts
    near = starts[:together]
    return len(near) / len(numpy.unique(near)), len(starts) / len(numpy.unique(starts))


def distinct_share(access: Access, launch: Launch, function: ttir.TtirFunction) -> float:
    """Of its executions, those that remain if programs that are on the same tiles, early and late, count once."""
    early, late = (_by_program(launch, function, progress) for progress in (0, 0.75))
    starts, executions = numpy.stack([_starts(access, early), _starts(access, late)]), early.executions(access.place)
    if not early.guessed.isdisjoint(access.place.op.operands[: None if access.tile.descriptor else 1]):
        return 1
    _, streams = numpy.unique(starts, axis=1, return_inverse=True)
    longest = numpy.zeros(len(executions))
    numpy.maximum.at(longest, streams.ravel(), executions)
    return float(longest.sum() / executions.sum()) if executions.any() else 1


def _by_program(launch: Launch, function: ttir.TtirFunction, progress: float) -> ValuedPoints:
    programs = numpy.arange(min(launch.programs, _MOST_PROGRAMS, program_work.most_points(function)))
    return ValuedPoints(launch, function, programs, numpy.full((1, 1), progress), first_lane=True)


def _starts(access: Access, points: Points) -> Integers:
    return numpy.broadcast_to(tile_start(access.place.op, points), points.programs.shape)


def by_storage(accesses: Sequence[Access], *kinds: Kind) -> list[list[Access]]:
    groups = defaultdict(list)
    for access in accesses:
        if access.kind in kinds:
            groups[id(access) if access.tensor is None else storage_id(access.tensor)].append(access)
    return list(groups.values())


def active_lanes(op: ttir.TtirOp, points: Points, exact_only: bool = False) -> numpy.ndarray:
    position = ACCESSES[op.name][1]
    masked = position is not None and position < len(op.operands)
    terms, active = [op.operands[position or 0]] if masked else [], numpy.ones(1, bool)
    while terms:
        if not exact_only or points.is_exact(terms[-1]):
            active = active & (points[terms.pop()] != 0)
        elif (place := points.origin.get(terms.pop())) and place.op.name == "arith.andi":
            terms += place.op.operands
    return active


def tile_start(op: ttir.TtirOp, points: Points) -> Integers:
    """A number for each point that tells the tile it accesses from all others."""
    address = points[op.operands[0]]
    start = address.reshape(len(address), -1)[:, 0]
    for axis, offset in enumerate(op.operands[1:] if op.operands[0].type.descriptor else ()):
        if not offset.type.shape:
            start = start + points[offset] * (100_003**axis % 2**47)
    return start


def _access(place: Place, points: ValuedPoints, start: Points, runs: Executions, layouts: set[ttir.Layout]) -> Access:
    op, loaded = place.op, dependence(points.function).loaded
    tests = [value for outer, _ in place.inside for value in outer.operands[: 3 if outer.name == "scf.for" else 1]]
    from_memory = not loaded.isdisjoint([*tests, *op.operands[: 2 if op.name == "tt.load" else 1]])
    kind, tile = ACCESSES[op.name][0], op.operands[0].type
    addresses, size = points[op.operands[0]], tile.element_bytes
    tensor, first = points.tensor(addresses), int(tile_start(op, start)[0])
    mean = float(runs.counts[part_of(place)].mean())
    if tile.descriptor:
        moved, fetched = (mean * amount for amount in _box_bytes(op, points))
        from_memory |= not loaded.isdisjoint(op.operands)
        return Access(kind, place, tensor, tile, mean, moved, moved, fetched, first, math.inf, None, from_memory)
    active = numpy.where(active_lanes(op, points), addresses, -1)
    ordered = numpy.sort(active.reshape(len(active), -1), axis=1)
    unmasked = float((ordered >= 0).sum(axis=1).mean()) * mean * size * tile.elements / ordered.shape[1]
    asked = float(_distinct(ordered).mean()) * mean * size
    fetched = float(_distinct(ordered // SECTOR).mean()) * mean * SECTOR
    span = (
        math.inf if op.operands[0] in points.guessed or op.operands[0] in loaded else float(numpy.ptp(addresses)) + size
    )
    # Several accesses may share a source line; Triton gave each the layout that suits it best.
    requests = [_request(addresses, tile, layout) for layout in layouts] or [_request(addresses, tile, None)]
    request = min(requests, key=lambda request: (request.lines / request.vector, request.axis, request.prefetched))
    if kind == "load" and place.loops and not request.prefetched and tile.elements * size <= SMALL_TILE:
        request = replace(request, misses=_miss_share(place, points, runs))
        fetched *= request.misses
    is_ragged = bool(numpy.ptp((ordered >= 0).sum(axis=1)))
    return Access(
        kind, place, tensor, tile, mean, unmasked, asked, fetched, first, span, request, from_memory, is_ragged
    )


def _box_bytes(op: ttir.TtirOp, points: Points) -> tuple[float, float]:
    """Of one copy by TMA, and of its sectors. Where a row of the box is longer than the tensor's, the rest is zeros."""
    tile, arguments = op.operands[0].type, points.function.arguments
    if op.operands[0] not in arguments:
        return (tile.elements * tile.element_bytes,) * 2
    descriptor = points.launch.values[arguments.index(op.operands[0])]
    width, length = tile.shape[-1], descriptor.shape[-1]
    row = length / math.ceil(length / width) * tile.element_bytes
    straddles = any(stride * tile.element_bytes % SECTOR for stride in descriptor.strides[:-1])
    return tile.elements / width * row, tile.elements / width * (row + SECTOR / 2 * straddles)


def _miss_share(place: Place, like: ValuedPoints, runs: Executions) -> float:
    """A load of a few values a step, such as scales, mostly finds them in the sectors that the step before fetched."""
    loop, address = place.loops[-1], place.op.operands[0]
    programs, progress = runs.sample(part_of(place), STEP_SAMPLES)
    trips = numpy.maximum(1, ValuedPoints(like.launch, like.function, programs, progress).trips(loop))
    depth = (len(place.loops) - 1) % len(progress)
    steps = (numpy.arange(STEP_SAMPLES) * program_work.GOLDEN_RATIO % 1 * trips).astype(numpy.int64)
    sectors = []
    for step in (steps, numpy.maximum(steps - 1, 0)):
        (moved := progress.copy())[depth] = (step + 0.5) / trips
        points = ValuedPoints(like.launch, like.function, programs, moved)
        found = points[address].reshape(len(points[address]), -1) // SECTOR
        if loop.name != "scf.for" or not points.is_exact(address):
            return 1.0
        sectors.append(numpy.broadcast_to(found, (STEP_SAMPLES, found.shape[1])))
    is_new = [not numpy.isin(now, before).all() for now, before in zip(*sectors, strict=True)]
    later = numpy.array(is_new)[steps > 0]
    first = float((1 / trips).mean())
    return first + (1 - first) * float(later.mean()) if len(later) else 1.0


def _distinct(ordered: Integers) -> Integers:
    return (ordered[:, 1:] != ordered[:, :-1]).sum(axis=1) + (ordered[:, 0] >= 0)


def _request(addresses: Integers, tile: ttir.Type, layout: ttir.Layout | None) -> MemoryRequest:
    if not (layout and layout.order):  # a scalar, a tile in a dot's own layout, or a kernel not compiled that far
        vector = min(tile.elements, 16 // tile.element_bytes)
        touched = float(_distinct(numpy.sort(addresses.reshape(len(addresses), -1), axis=1) // 128).mean())
        lines = max(min(tile.elements, 4), touched / max(1, tile.elements / vector / 32))
        return MemoryRequest(len(tile.shape) - 1, vector, lines, 1, bool(layout and layout.prefetched))
    axis, size = layout.order[0], tile.element_bytes
    lanes = tuple(
        slice(0, each * threads, each) for each, threads in zip(layout.per_thread, layout.threads, strict=True)
    )
    starts = numpy.sort(addresses[:, *lanes].reshape(len(addresses), -1), axis=1)
    vector = min(layout.per_thread[axis], 16 // size)
    along = numpy.moveaxis(addresses, axis + 1, -1)
    while vector > 1 and not _in_vectors(along, vector, size):
        vector //= 2
    # A thread's other elements may use the rest of a sector, though with instructions of their own.
    held = numpy.sort(addresses[:, *(slice(0, lane.stop) for lane in lanes)].reshape(len(addresses), -1), axis=1)
    lines, sectors, distinct = (float(_distinct(x).mean()) for x in (starts // 128, held // SECTOR, held))
    use = min(1, distinct * size / (sectors * SECTOR)) if _distinct(starts).mean() > 1 else 1
    return MemoryRequest(axis, vector, max(1, lines), use, layout.prefetched)


def _in_vectors(addresses: Integers, vector: int, size: int) -> bool:
    """Whether the last axis falls into aligned runs of `vector` elements. If not, no compiler could load it so."""
    firsts, lasts = addresses[..., ::vector], addresses[..., vector - 1 :: vector]
    return firsts.shape == lasts.shape and bool(
        ((lasts - firsts == (vector - 1) * size) & (firsts % (vector * size) == 0)).all()
    )


def _dot(
    place: Place, executions: float, origin: dict[ttir.TtirValue, Place], restaged: set[tuple[int | None, int]]
) -> DotWork:
    left, result = place.op.operands[0].type, place.op.results[0].type
    kind, _, passes = (place.op.attribute("inputPrecision") or "ieee").partition("x")
    names = {"f64": "fp64", "f32": "fp32" if kind == "ieee" else kind, "f16": "fp16", "bf16": "bf16", "i8": "int8"}
    *batch, m, n = result.shape
    loads, computed = {}, 0
    for position, value in enumerate(place.op.operands[:2]):
        k_is_last = not position
        passed = ("tt.trans", "tt.reshape") if position else ("tt.trans",)  # a reshaped left operand goes to registers
        while value in origin and origin[value].op.name in passed:
            value, k_is_last = origin[value].op.operands[0], k_is_last != (origin[value].op.name == "tt.trans")
        if value in origin and origin[value].op.name in ACCESSES:
            loads[origin[value].op] = len(value.type.shape) - (1 if k_is_last else 2)
        elif (place.op.line, position) in restaged:
            computed += value.type.elements
    count = int(passes) if passes and left.element == "f32" else 1
    operands = names.get(left.element, "fp8")
    return DotWork(place, m, n, left.shape[-1], math.prod(batch), operands, count, loads, computed, executions)

"""The moves that answer the NPU checker's findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernelpro.compiler.ascend.schedule import TILE, cores_for
from kernelpro.compiler.moves import Move, OnSchedule
from kernelpro.compiler.plan import Schedule, Structure
from kernelpro.compiler.tiling import Kernel
from kernelpro.hardware import Target


def _task_loop(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    yield replace(schedule, programs=cores_for(kernel, target))


def _turn(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if kernel.dots:
        yield replace(schedule, turns=True)


def _sub_tiles(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if schedule.resident and not kernel.must_reside:
        yield replace(schedule, resident=False, cols=min(schedule.cols // 2, TILE))


def _resize(side: str, factor: float) -> OnSchedule:
    def resize(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
        if size := int(getattr(schedule, side) * factor):
            yield replace(schedule, **{side: size})  # type: ignore[arg-type]

    return resize


def _exact(structure: Structure, products: list[str]) -> Iterator[Structure]:
    if products:
        yield replace(structure, exact_products=True)


CROWDED = ("ub-overflow", "single-buffered")
MOVES = (
    Move(
        "task-loop",
        ("grid-limit", "surplus-programs", "no-overlap"),
        "launch one program for each core, which loops over the tiles",
        _task_loop,
    ),
    Move("exact-products", ("unsupported-dtype",), "multiply in fp32, since there is no TF32", on_structure=_exact),
    Move("sub-tiles", CROWDED, "loop over sub-tiles of a row that was held whole", _sub_tiles),
    Move("fewer-rows", (*CROWDED, "l0c-overflow", "idle-cores"), "halve the tile's rows", _resize("rows", 0.5)),
    Move("fewer-columns", (*CROWDED, "l0c-overflow", "idle-cores"), "halve the tile's columns", _resize("cols", 0.5)),
    Move("less-depth", (*CROWDED, "l1-overflow"), "halve a product's step along the sum", _resize("depth", 0.5)),
    Move(
        "turn-operands",
        ("ub-overflow", "strided-access"),
        "load a product's operands along their contiguous axis, and transpose them on the chip",
        _turn,
    ),
    Move("more-columns", ("small-copies", "padded-tile"), "double the tile's columns", _resize("cols", 2)),
    Move("more-rows", ("small-copies",), "double the tile's rows", _resize("rows", 2)),
    Move("more-depth", ("small-copies",), "double a product's step along the sum", _resize("depth", 2)),
)
FOR_ALL_KERNELS = ("task-loop",)  # a kernel within the grid's limit passes it once its tile shrinks
# Of Hopper's moves, those that mean something here. No product goes to the library: nothing is known of its times.
SHARED_MOVES = ("epilogue-depth", "rewrite", "repack", "split-more", "split-less")
REPAIRS = (*(move.name for move in MOVES if "small-copies" not in move.answers), *SHARED_MOVES)  # no larger tiles

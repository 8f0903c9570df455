"""The moves that answer the NPU checker's findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernelpro.compiler.backends.ascend.schedules import TILE, cores_for
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule, Structure
from kernelpro.compiler.tuning import moves
from kernelpro.compiler.tuning.moves import Move, OnSchedule
from kernelpro.hardware import Target


def _task_loop(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    yield replace(schedule, persistent_programs=cores_for(kernel, target))


def _transposed_loads(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if kernel.dots:
        yield replace(schedule, transposed_loads=True)


def _sub_tiles(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if schedule.resident and not kernel.must_reside:
        yield replace(schedule, resident=False, block_n=min(schedule.block_n // 2, TILE))


def _resize(side: str, factor: float) -> OnSchedule:
    def resize(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
        if size := int(getattr(schedule, side) * factor):
            yield replace(schedule, **{side: size})  # type: ignore[arg-type]

    return resize


def _exact(structure: Structure, matmuls: list[str]) -> Iterator[Structure]:
    if matmuls:
        yield replace(structure, exact_matmuls=True)


CROWDED = ("ub-overflow", "single-buffered")
_OWN = (
    Move(
        "task-loop",
        ("grid-limit", "surplus-programs", "no-overlap"),
        "launch one program for each core, which loops over the tiles",
        _task_loop,
        for_all_kernels=True,  # one that is within the grid's limit passes it once its tile shrinks
    ),
    Move("exact-matmuls", ("unsupported-dtype",), "multiply in fp32, since there is no TF32", on_structure=_exact),
    Move("sub-tiles", CROWDED, "loop over sub-tiles of a row that was held whole", _sub_tiles),
    Move("halve-block-m", (*CROWDED, "l0c-overflow", "idle-cores"), "halve the tile's rows", _resize("block_m", 0.5)),
    Move(
        "halve-block-n", (*CROWDED, "l0c-overflow", "idle-cores"), "halve the tile's columns", _resize("block_n", 0.5)
    ),
    Move("halve-block-k", (*CROWDED, "l1-overflow"), "halve a matmul's step along the sum", _resize("block_k", 0.5)),
    Move(
        "transposed-loads",
        ("ub-overflow", "strided-access"),
        "load a matmul's operands along their contiguous axis, and transpose them on the chip",
        _transposed_loads,
    ),
    Move("double-block-n", ("small-copies", "padded-tile"), "double the tile's columns", _resize("block_n", 2)),
    Move("double-block-m", ("small-copies",), "double the tile's rows", _resize("block_m", 2)),
    Move("double-block-k", ("small-copies",), "double a matmul's step along the sum", _resize("block_k", 2)),
)
# Of the GPU's moves, those that mean something here.
_SHARED = ("epilogue-depth", "rewrite", "repack", "split-more", "split-less")
MOVES = (*_OWN, *(move for move in moves.MOVES if move.name in _SHARED))
REPAIRS = (*(move.name for move in _OWN if "small-copies" not in move.answers), *_SHARED)  # no larger tiles

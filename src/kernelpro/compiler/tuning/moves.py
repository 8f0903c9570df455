"""Moves: small changes to a plan, each naming the findings that it answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule, Structure
from kernelpro.compiler.loops.accumulators import chained_sum
from kernelpro.compiler.loops.epilogue import can_slice
from kernelpro.compiler.tuning.convolution_schedules import gathers
from kernelpro.compiler.tuning.quantised import dequantises, swapped
from kernelpro.compiler.tuning.schedules import other_forms, programs, shared_bytes
from kernelpro.hardware import Target

OnSchedule = Callable[[Kernel, Schedule, Target], Iterator[Schedule]]
OnStructure = Callable[[Structure, list[str]], Iterator[Structure]]  # also given the matmuls, most work first


@dataclass(frozen=True)
class Move:
    """A schedule move is applied to all kernels at once, since each is timed on its own."""

    name: str
    answers: tuple[str, ...]
    description: str
    on_schedule: OnSchedule | None = None
    on_structure: OnStructure | None = None
    for_all_kernels: bool = False  # even as a repair, which otherwise changes only the kernels at fault


def _scaled(*options: dict[str, float]) -> OnSchedule:
    """Each option multiplies some fields; the first that gives a valid schedule is taken."""

    def scale(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
        for factors in options:
            if all(getattr(schedule, name) for name in factors):
                changes = {name: int(getattr(schedule, name) * factor) for name, factor in factors.items()}
                yield replace(schedule, **changes)  # type: ignore[arg-type]

    return scale


def _stages(more: int) -> OnSchedule:
    def change(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
        if kernel.dots or kernel.recurrence:
            yield replace(schedule, num_stages=schedule.num_stages + more)

    return change


def _through_tma(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    has_matrices = target.features.tma and not schedule.resident and any(not dot.taps for dot in kernel.dots)
    if has_matrices or (target.features.wgmma and any(dot.taps or gathers(dot) for dot in kernel.dots)):
        yield replace(schedule, tma=not schedule.tma)


def _persistent(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if kernel.dots:
        per_core = max(
            1, min(4, target.shared_bytes // shared_bytes(kernel, schedule, target), 8 // schedule.num_warps)
        )
        if schedule.persistent_programs or programs(kernel, schedule) > 2 * per_core * target.cores:
            yield replace(schedule, persistent_programs=0 if schedule.persistent_programs else per_core * target.cores)


def _swap(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    is_thin = kernel.col and min(kernel.row.extent.hint, kernel.col.extent.hint) < 64
    if swapped(kernel) and (is_thin or dequantises(kernel)):
        yield replace(schedule, swapped=not schedule.swapped, block_m=schedule.block_n, block_n=schedule.block_m)


def _unpack(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if dequantises(kernel):
        yield replace(schedule, unpacked=not schedule.unpacked)
        yield replace(schedule, unpacked=not schedule.unpacked, block_k=schedule.block_k // 2)


def _chain(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if chained_sum(kernel):
        yield replace(schedule, chained=not schedule.chained)


def _slice(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if kernel.dots and schedule.block_n >= 128:
        yield replace(schedule, sliced=not schedule.sliced)


def _tma_stores(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if target.features.tma and can_slice(kernel) and not (kernel.batch or schedule.swapped):
        yield replace(schedule, tma_stores=not schedule.tma_stores)
        yield replace(schedule, tma_stores=not schedule.tma_stores, sliced=True)


def _groups(matmuls: list[str]) -> list[set[str]]:
    """All matmuls of one op together, then each alone."""
    kinds = dict.fromkeys(key.split()[0] for key in matmuls)
    return [{key for key in matmuls if key.split()[0] == kind} for kind in kinds] + [{key} for key in matmuls]


def _to_library(structure: Structure, matmuls: list[str]) -> Iterator[Structure]:
    yield from (
        replace(structure, library=structure.library | keys) for keys in _groups(matmuls) if keys - structure.library
    )


def _from_library(structure: Structure, matmuls: list[str]) -> Iterator[Structure]:
    yield from (
        replace(structure, library=structure.library - keys) for keys in _groups(matmuls) if keys & structure.library
    )


def _toggle_matmuls(name: str) -> OnStructure:
    def toggle(structure: Structure, matmuls: list[str]) -> Iterator[Structure]:
        yield from (replace(structure, **{name: getattr(structure, name) ^ keys}) for keys in _groups(matmuls))

    return toggle


def _toggle(name: str) -> OnStructure:
    def toggle(structure: Structure, matmuls: list[str]) -> Iterator[Structure]:
        change: dict[str, Any] = {name: not getattr(structure, name)}
        yield replace(structure, **change)

    return toggle


def _chunk(structure: Structure, matmuls: list[str]) -> Iterator[Structure]:
    yield replace(structure, chunks_from=0 if structure.chunks_from else Structure.chunks_from)


def _split(factor: float) -> OnStructure:
    def change(structure: Structure, matmuls: list[str]) -> Iterator[Structure]:
        if 1 <= (programs := int(structure.programs_per_core * factor)) <= 64:
            yield replace(structure, programs_per_core=programs)

    return change


MOVES = (
    Move("tma", ("at-compute-roof", "warp-stalls"), "switch TMA loads of a matmul's tiles", _through_tma),
    Move(
        "larger-tile",
        ("tiny-programs", "narrow-loads", "redundant-traffic", "no-wgmma", "instruction-bound"),
        "give each program twice the elements",
        _scaled({"block_n": 2}, {"block_m": 2}, {"block_n": 2, "num_warps": 2}, {"block_m": 2, "num_warps": 2}),
    ),
    Move(
        "smaller-tile",
        ("register-spills", "low-occupancy", "small-grid", "tail-wave", "compile-error"),
        "give each program half the elements",
        _scaled({"block_m": 0.5}, {"block_n": 0.5}),
    ),
    Move(
        "more-warps",
        ("register-spills", "low-occupancy", "warp-stalls"),
        "spread a tile over twice the threads",
        _scaled({"num_warps": 2}),
    ),
    Move(
        "fewer-warps",
        ("narrow-loads", "barrier-stalls", "divergence"),
        "give each thread twice the elements",
        _scaled({"num_warps": 0.5}),
    ),
    Move(
        "repack",
        ("bank-conflicts", "uncoalesced-access", "narrow-loads", "no-wgmma", "at-memory-roof"),
        "switch the repacking of a matmul's operands",
        on_structure=_toggle_matmuls("repacked"),
    ),
    Move(
        "prologue",
        ("unfused-chain", "launch-bound"),
        "switch between storing a matmul's input and working it out in the matmul's loop",
        on_structure=_toggle_matmuls("prologues"),
    ),
    Move(
        "cut-epilogue",
        ("register-spills",),
        "switch between storing a matmul's result and fusing what follows it",
        on_structure=_toggle_matmuls("bare"),
    ),
    Move(
        "wider-tile",
        ("uncoalesced-access", "narrow-loads", "bank-conflicts"),
        "trade rows for columns",
        _scaled({"block_m": 0.5, "block_n": 2}),
    ),
    Move(
        "taller-tile",
        ("uncoalesced-access", "bank-conflicts", "barrier-stalls"),
        "trade columns for rows",
        _scaled({"block_m": 2, "block_n": 0.5}, {"block_m": 2}),
    ),
    Move(
        "other-form",
        ("register-spills", "redundant-traffic", "narrow-loads", "uncoalesced-access"),
        "switch between resident and looped rows, or tiled and flat indexing",
        other_forms,
    ),
    Move(
        "larger-block-k",
        ("warp-stalls", "barrier-stalls", "at-compute-roof"),
        "take twice as much of a matmul's sum at a time",
        _scaled({"block_k": 2}, {"block_k": 2, "num_stages": 0.7}),
    ),
    Move(
        "smaller-block-k",
        ("compile-error", "low-occupancy", "register-spills"),
        "take half as much of a matmul's sum at a time",
        _scaled({"block_k": 0.5}),
    ),
    Move("persistent", ("tail-wave", "tiny-programs"), "switch persistent matmul tiles", _persistent),
    Move("swap-operands", ("no-wgmma",), "switch between a thin matmul and its transpose", _swap),
    Move(
        "unpack",
        ("narrow-loads", "register-spills"),
        "switch between loading packed weights once, and once for each value",
        _unpack,
    ),
    Move(
        "chain-matmuls",
        ("register-spills", "low-occupancy"),
        "switch between one accumulator and two for matmuls that are added",
        _chain,
    ),
    Move("slice-epilogue", ("register-spills",), "switch a matmul's epilogue between whole and half tiles", _slice),
    Move("tma-stores", ("at-compute-roof",), "switch TMA stores of a matmul's results", _tma_stores),
    Move("deeper-pipeline", ("warp-stalls", "small-grid"), "load a matmul's operands one more step ahead", _stages(1)),
    Move(
        "shallower-pipeline",
        ("compile-error", "low-occupancy"),
        "load a matmul's operands one step less ahead",
        _stages(-1),
    ),
    Move(
        "use-library",
        ("no-tensor-cores", "no-wgmma", "at-compute-roof", "precision", "wrong-values"),
        "leave a matmul to cuBLAS or cuDNN, and fuse what follows it",
        on_structure=_to_library,
    ),
    Move(
        "generate-matmul",
        ("library-time", "unfused-chain"),
        "generate a matmul, with its epilogue",
        on_structure=_from_library,
    ),
    Move(
        "epilogue-depth",
        ("register-spills", "unfused-chain"),
        "switch pooling and reductions in a matmul's epilogue, and the small kernels inside attention's",
        on_structure=_toggle("deep_epilogues"),
    ),
    Move(
        "recompute",
        ("instruction-bound", "register-spills"),
        "switch between storing a short convolution for its norm and computing it twice",
        on_structure=_toggle("recomputes"),
    ),
    Move(
        "stack-rows",
        ("register-spills", "redundant-traffic"),
        "switch between one row of a convolution's output in a tile's columns and several",
        on_structure=_toggle("stacks_rows"),
    ),
    Move(
        "rewrite",
        ("precision", "wrong-values", "cancellation", "nan-handling", "range"),
        "switch the algebraic rewrites",
        on_structure=_toggle("rewrites"),
    ),
    Move(
        "scale-late",
        ("launch-bound", "unfused-chain"),
        "switch between scaling a matmul's rows before it and after it",
        on_structure=_toggle("late_row_scales"),
    ),
    Move(
        "chain",
        ("precision", "wrong-values", "register-spills"),
        "switch between chained matmuls, as in attention, and storing what is between them",
        on_structure=_toggle("chains"),
    ),
    Move("chunk", ("at-memory-roof",), "switch between a wide matmul in chunks of rows and whole", on_structure=_chunk),
    Move("split-more", ("small-grid", "tail-wave"), "split long reductions over more programs", on_structure=_split(4)),
    Move(
        "split-less",
        ("launch-bound", "tiny-programs", "atomic-contention"),
        "split long reductions over fewer programs",
        on_structure=_split(0.25),
    ),
    Move(
        "cuda-graph",
        ("launch-bound", "host-sync"),
        "replay the launches as one CUDA graph",
        on_structure=_toggle("cuda_graph"),
    ),
)
REPAIRS = (
    "use-library",
    "rewrite",
    "chain",
    "epilogue-depth",
    "smaller-tile",
    "smaller-block-k",
    "other-form",
    "split-less",
)

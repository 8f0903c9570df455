"""Moves: small changes to a plan, each naming the findings that it answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernelpro.compiler.plan import Schedule, Structure
from kernelpro.compiler.schedule import other_forms, programs, shared_bytes
from kernelpro.compiler.tiling import Kernel
from kernelpro.hardware import Target

OnSchedule = Callable[[Kernel, Schedule, Target], Iterator[Schedule]]
OnStructure = Callable[[Structure, list[str]], Iterator[Structure]]  # also given the products, most work first


@dataclass(frozen=True)
class Move:
    """A schedule move is applied to all kernels at once, since each is timed on its own."""

    name: str
    answers: tuple[str, ...]
    description: str
    on_schedule: OnSchedule | None = None
    on_structure: OnStructure | None = None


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
        if kernel.dots:
            yield replace(schedule, stages=schedule.stages + more)

    return change


def _through_tma(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if target.features.tma and not schedule.resident and any(not dot.taps for dot in kernel.dots):
        yield replace(schedule, tma=not schedule.tma)


def _persistent(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    if kernel.dots and target.kind == "cuda":
        per_core = max(1, min(4, target.shared_bytes // shared_bytes(kernel, schedule, target), 8 // schedule.warps))
        if schedule.programs or programs(kernel, schedule) > 2 * per_core * target.cores:
            yield replace(schedule, programs=0 if schedule.programs else per_core * target.cores)


def _groups(products: list[str]) -> list[set[str]]:
    """All products of one op together, then each alone."""
    kinds = dict.fromkeys(key.split()[0] for key in products)
    return [{key for key in products if key.split()[0] == kind} for kind in kinds] + [{key} for key in products]


def _to_library(structure: Structure, products: list[str]) -> Iterator[Structure]:
    yield from (
        replace(structure, library=structure.library | keys) for keys in _groups(products) if keys - structure.library
    )


def _from_library(structure: Structure, products: list[str]) -> Iterator[Structure]:
    yield from (
        replace(structure, library=structure.library - keys) for keys in _groups(products) if keys & structure.library
    )


def _repack(structure: Structure, products: list[str]) -> Iterator[Structure]:
    yield from (replace(structure, repacked=structure.repacked ^ keys) for keys in _groups(products))


def _toggle(name: str) -> OnStructure:
    def toggle(structure: Structure, products: list[str]) -> Iterator[Structure]:
        change: dict[str, Any] = {name: not getattr(structure, name)}
        yield replace(structure, **change)

    return toggle


def _split(factor: float) -> OnStructure:
    def change(structure: Structure, products: list[str]) -> Iterator[Structure]:
        if 1 <= (programs := int(structure.programs_per_core * factor)) <= 64:
            yield replace(structure, programs_per_core=programs)

    return change


MOVES = (
    Move("tma", ("at-compute-roof", "warp-stalls"), "switch TMA loads of a product's tiles", _through_tma),
    Move(
        "larger-tile",
        ("tiny-programs", "narrow-loads", "redundant-traffic", "no-wgmma"),
        "give each program twice the elements",
        _scaled({"cols": 2}, {"rows": 2}, {"cols": 2, "warps": 2}, {"rows": 2, "warps": 2}),
    ),
    Move(
        "smaller-tile",
        ("register-spills", "low-occupancy", "small-grid", "tail-wave", "compile-error"),
        "give each program half the elements",
        _scaled({"rows": 0.5}, {"cols": 0.5}),
    ),
    Move(
        "more-warps",
        ("register-spills", "low-occupancy", "warp-stalls"),
        "spread a tile over twice the threads",
        _scaled({"warps": 2}),
    ),
    Move(
        "fewer-warps",
        ("narrow-loads", "barrier-stalls", "divergence"),
        "give each thread twice the elements",
        _scaled({"warps": 0.5}),
    ),
    Move(
        "wider-tile",
        ("uncoalesced-access", "narrow-loads", "bank-conflicts"),
        "trade rows for columns",
        _scaled({"rows": 0.5, "cols": 2}),
    ),
    Move(
        "taller-tile",
        ("uncoalesced-access", "bank-conflicts", "barrier-stalls"),
        "trade columns for rows",
        _scaled({"rows": 2, "cols": 0.5}, {"rows": 2}),
    ),
    Move(
        "other-form",
        ("register-spills", "redundant-traffic", "narrow-loads", "uncoalesced-access"),
        "switch between resident and looped rows, or tiled and flat indexing",
        other_forms,
    ),
    Move(
        "longer-step",
        ("warp-stalls", "barrier-stalls"),
        "take twice as much of a product's sum at a time",
        _scaled({"depth": 2}),
    ),
    Move(
        "shorter-step",
        ("compile-error", "low-occupancy", "register-spills"),
        "take half as much of a product's sum at a time",
        _scaled({"depth": 0.5}),
    ),
    Move("persistent", ("tail-wave", "tiny-programs"), "switch persistent product tiles", _persistent),
    Move("deeper-pipeline", ("warp-stalls",), "load a product's operands one more step ahead", _stages(1)),
    Move(
        "shallower-pipeline",
        ("compile-error", "low-occupancy"),
        "load a product's operands one step less ahead",
        _stages(-1),
    ),
    Move(
        "use-library",
        ("no-tensor-cores", "no-wgmma", "at-compute-roof", "precision", "wrong-values"),
        "leave a product to cuBLAS or cuDNN, and fuse what follows it",
        on_structure=_to_library,
    ),
    Move(
        "generate-product",
        ("library-time", "unfused-chain"),
        "generate a product, with its epilogue",
        on_structure=_from_library,
    ),
    Move(
        "repack",
        ("uncoalesced-access", "narrow-loads", "no-wgmma", "at-memory-roof"),
        "switch the repacking of a product's operands",
        on_structure=_repack,
    ),
    Move(
        "epilogue-depth",
        ("register-spills", "unfused-chain"),
        "switch pooling and reductions in a product's epilogue",
        on_structure=_toggle("deep_epilogues"),
    ),
    Move("rewrite", ("precision", "wrong-values"), "switch the algebraic rewrites", on_structure=_toggle("rewrites")),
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

"""The settings that are worth trying next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelpro.tuner.constants import COMPUTED, Constant, Kind

Change = dict[Constant, int]

LIMITS: dict[Kind, tuple[int, int]] = {
    "tile": (1, 16384),
    "step": (1, 16384),
    "num_warps": (1, 32),
    "num_stages": (1, 6),
}
# (block_m, block_n, block_k, num_warps, num_stages). One constant at a time would take ten steps to reach these.
MATMUL_SCHEDULES = ((128, 256, 64, 8, 3), (128, 128, 64, 8, 4), (128, 128, 32, 4, 4), (64, 128, 64, 4, 4))
LARGEST_MATMUL_BLOCK = 256  # beyond it, compiling takes minutes and ends in spills


def matmul_schedules(constants: Sequence[Constant]) -> Iterator[Change]:
    """`constants` are one kernel's. A tile of one row or a few is a batch, or an order of the programs."""
    by_kind = {kind: [x for x in constants if x.kind == kind and x.in_matmul] for kind in LIMITS}
    tiles, steps = ([x for x in by_kind[kind] if x.value >= 16] for kind in ("tile", "step"))
    for block_m, block_n, block_k, warps, stages in MATMUL_SCHEDULES if tiles else ():
        change = dict(zip(tiles, (block_m, block_n), strict=False)) | dict.fromkeys(steps, block_k)
        yield change | dict.fromkeys(by_kind["num_warps"], warps) | dict.fromkeys(by_kind["num_stages"], stages)


def single_steps(constants: Sequence[Constant]) -> Iterator[Change]:
    """Each constant up and down, and each block together with the warps that hold it."""
    warps = [constant for constant in constants if constant.kind == "num_warps"]
    for constant in constants:
        is_block, value = constant.kind in ("tile", "step"), constant.value
        values = [value + 1, value - 1] if constant.kind == "num_stages" else [value * 2, value // 2]
        values = [2, 4, 8, 16, 32] if value == COMPUTED else values
        values += [value * 8, value // 8] if is_block and not constant.in_matmul else []
        changes = [{constant: other} for other in values]
        changes += [{constant: value * 2, other: other.value * 2} for other in warps if is_block]
        yield from (change for change in changes if all(_is_allowed(*pair) for pair in change.items()))


def _is_allowed(constant: Constant, value: int) -> bool:
    least, most = LIMITS[constant.kind]
    is_too_large = constant.in_matmul and value > max(constant.value, LARGEST_MATMUL_BLOCK)
    return least <= value <= most and not is_too_large

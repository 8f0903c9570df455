"""The instructions in which the threads of a warp exchange values. All that take part are active."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kernelpro.ptx.numbers import Array
from kernelpro.ptx.registers import WARP, Registers
from kernelpro.ptx.syntax import Instruction

LANES = np.arange(WARP, dtype=np.uint32)
REDUCTIONS = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}


def lane_masks(threads: Array, count: int) -> Array:
    """For each warp of a batch, the bits of its lanes that are among `threads`."""
    flags = np.zeros(count, bool)
    flags[threads] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def members(x: Instruction, r: Registers) -> Array:
    return r.read(x.operands[-1], "b32")


def _present(x: Instruction, r: Registers) -> Array:
    return lane_masks(r.active, r.count)[r.active // WARP] & members(x, r)


def _by_lane(x: Instruction, r: Registers, name: str) -> tuple[Array, Array]:
    """For each thread, the first source of all lanes in its warp, and whether each lane takes part."""
    values = np.zeros(r.count, (own := r.read(x.operands[1], name)).dtype)
    values[r.active] = own
    return values.reshape(-1, WARP)[r.active // WARP], (_present(x, r)[:, None] >> LANES & 1).astype(bool)


def _write(x: Instruction, r: Registers, *values: Array) -> None:
    for register, value in zip(
        x.operands[0] if isinstance(x.operands[0], tuple) else x.operands[:1], values, strict=False
    ):
        r.write(register, value)


def _shuffle(x: Instruction, r: Registers) -> None:
    """What comes from a lane that takes no part is undefined, so it is poison."""
    lane, operand, control = r.active % WARP, r.read(x.operands[2], "s32") & 31, r.read(x.operands[3], "s32")
    segment = control >> 8 & 31
    limit = lane & segment | control & 31 & ~segment
    sources = {"up": lane - operand, "down": lane + operand, "bfly": lane ^ operand}
    source = sources.get(x.modifiers[1], lane & segment | operand & ~segment)
    is_inside = source >= limit if x.modifiers[1] == "up" else source <= limit
    source = np.where(is_inside, source, lane)
    values = np.zeros(r.count, np.uint32)
    values[r.active] = r.read(x.operands[1], "b32")
    _write(x, r, np.where(_present(x, r) >> source & 1, values[r.active - lane + source], 0xFFFFFFFF), is_inside)


def _vote(x: Instruction, r: Registers) -> None:
    ballot = lane_masks(r.active[r.read(x.operands[1], "pred")], r.count)[r.active // WARP] & members(x, r)
    is_all = ballot == _present(x, r)
    _write(x, r, {"ballot": ballot, "any": ballot != 0, "all": is_all, "uni": is_all | (ballot == 0)}[x.modifiers[1]])


def _reduce(x: Instruction, r: Registers) -> None:
    (values, takes_part), function = _by_lane(x, r, x.types[0]), REDUCTIONS[x.modifiers[1]]
    filler = 0 if x.modifiers[1] in ("add", "xor") else r.read(x.operands[1], x.types[0])[:, None]
    _write(x, r, function.reduce(np.where(takes_part, values, filler), 1))


def _match(x: Instruction, r: Registers) -> None:
    values, takes_part = _by_lane(x, r, x.types[0])
    same = ((takes_part & (values == r.read(x.operands[1], x.types[0])[:, None])) << LANES).sum(1)
    is_all = same == _present(x, r)
    _write(x, r, same if "any" in x.modifiers else same * is_all, is_all)


EXCHANGES: dict[str, Callable[[Instruction, Registers], None]] = {
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "match": _match,
}

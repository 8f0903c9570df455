"""Constants that a launcher works out, so that one kernel is right at all sizes and fast at even ones."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kernelpro.compiler.ir.index import Poly
from kernelpro.compiler.loops.ir import Builtin


@dataclass(frozen=True, eq=False)
class Divisor(Builtin):
    """The largest power of two that divides the block size called `block`, and all of `sizes`."""

    block: str
    sizes: tuple[Poly, ...]


def essential(sizes: Iterable[Poly]) -> tuple[Poly, ...]:
    """Without those that are multiples of another, which add nothing to a common divisor."""
    distinct = list(dict.fromkeys(sizes))
    return tuple(x for x in distinct if not any(other is not x and x.divided(other) for other in distinct))

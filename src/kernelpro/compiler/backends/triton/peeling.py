"""16-byte accesses at odd sizes.

Triton vectorises an access only if its address is aligned and its mask is the same over the whole vector. At an odd
size neither can be proved. So the blocks at the edges get a masked copy of the code, and the others go unmasked.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kernelpro.compiler.backends.triton.kernel_text import KernelText, Scope
from kernelpro.compiler.ir.expr import Reduce
from kernelpro.compiler.ir.index import Axis, Poly
from kernelpro.compiler.ir.kernel import Kernel

VECTOR = 8  # elements: 16 bytes of the narrowest usual type
WORTH_PEELING = 1 << 20  # elements


def row_start(kernel: Kernel) -> Poly | None:
    """Where each row of the largest tensor begins, if rows are contiguous and every reduction can start before that."""
    assert kernel.col
    wide = [load for load in kernel.loads if {kernel.row, kernel.col} <= load.axes]
    if not wide or kernel.scatters or any(kernel.row not in loop.body.axes for loop in kernel.across):
        return None
    if any(isinstance(loop, Reduce) and loop.kind in ("argmax", "argmin") for loop in kernel.across):
        return None  # a lane before the row's start could win a tie
    load = max(wide, key=lambda load: load.tensor.nbytes)
    start = load.tensor.offset(load.index) - kernel.col.poly
    return start if start.axes == {kernel.row} and start.never_negative() and not load.guards else None


def pays_to_peel(kernel: Kernel, is_looped: bool) -> bool:
    if kernel.col is None:
        is_plain = not (kernel.windows or kernel.scatters)
        return is_plain and kernel.row.extent.hint % 16 > 0 and kernel.row.extent.hint >= WORTH_PEELING
    is_large = kernel.row.extent.hint * kernel.col.extent.hint >= WORTH_PEELING
    return is_looped and is_large and kernel.col.extent.hint % 4 > 0 and row_start(kernel) is not None


@contextmanager
def _twice(text: KernelText, is_at_edge: str) -> Iterator[Scope]:
    text.write(
        "# Compiled twice: away from the edges there is no mask, so accesses are 16 bytes wide at odd sizes too."
    )
    with text.loop("for at_edge in tl.static_range(2):"), text.loop(f"if ({is_at_edge}) == at_edge:") as scope:
        yield scope


@contextmanager
def peeled_block(text: KernelText, axis: Axis, tile: str) -> Iterator[None]:
    """The one block of a flat kernel."""
    start, size = text.assign("start", f"{tile} * BLOCK"), text.index(axis.extent)
    with _twice(text, f"{start} + BLOCK > {size}") as scope:
        name = scope.axes[axis] = text.assign("offset", f"{start} + tl.arange(0, BLOCK)")
        scope.masks[axis] = text.assign("mask", f"({name} < {size}) | (at_edge == 0)")
        yield


@contextmanager
def peeled_steps(text: KernelText, kernel: Kernel) -> Iterator[None]:
    """A loop along rows that begins at the aligned address before each."""
    begins, col = row_start(kernel), kernel.col
    assert begins and col
    first = text.variable((begins, "first"), begins.axes, "row_start", lambda: text.index(begins))
    skew = text.variable((begins, "skew"), begins.axes, "skew", lambda: f"({first} % {VECTOR}).to(tl.int32)")
    aligned = text.variable((begins, "aligned"), begins.axes, "aligned", lambda: f"{first} // {VECTOR} * {VECTOR}")
    start, size = text.names.of("start", "start"), text.index(col.extent)
    with (
        text.loop(f"for {start} in range(0, {size} + {VECTOR - 1}, BLOCK_COLS):"),
        _twice(text, f"({start} < {VECTOR}) | ({start} + BLOCK_COLS > {size})") as scope,
    ):
        lane = text.assign("lane", f"{start} + tl.arange(0, BLOCK_COLS)[None, :]")
        name = scope.axes[col] = text.assign("col", f"{lane} - {skew}")
        scope.masks[col] = text.assign("col_mask", f"(({name} >= 0) & ({name} < {size})) | (at_edge == 0)")
        scope.known[begins + col.poly, "offset"] = f"{aligned} + {lane}"
        yield

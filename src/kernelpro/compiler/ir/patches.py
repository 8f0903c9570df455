"""A convolution's tile as a rectangular patch of output pixels, so that what one tap reads is a box for TMA."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from kernelpro.compiler.ir.boxes import Box, box_of, plain_load
from kernelpro.compiler.ir.expr import Dot, Expr, Load, Within, substitute
from kernelpro.compiler.ir.index import ONE, Axis, Div, Mod, Poly, flatten, product
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.traversal import find, rewrite, walk

MOST_SIDES = 3  # TMA has five dimensions, of which the channels take one and the rest of the offset another
WIDEST = 64  # pixels; a wider patch would be mostly empty in a call with smaller images
MOST_IN_BOX = 256
NARROWEST_STORE = 16  # pixels that lie side by side in the output
SHORTEST_ROW = 64  # bytes of a box along K
NEGLIGIBLE_WASTE = 1.035


@dataclass(frozen=True)
class Patch:
    """The kernel's row is taken apart into `axes`, such as the image, the height and the width."""

    axes: tuple[Axis, ...]
    sizes: tuple[int, ...]

    @property
    def row(self) -> Poly:
        return flatten((axis.poly for axis in self.axes), (axis.extent for axis in self.axes))

    @property
    def sides(self) -> dict[Axis, int]:
        return {axis: size for axis, size in zip(self.axes, self.sizes, strict=True) if size > 1}

    @property
    def counts(self) -> list[Poly]:
        """Of patches along each axis."""
        return [axis.extent.ceil_div(size) for axis, size in zip(self.axes, self.sizes, strict=True)]

    @property
    def waste(self) -> float:
        return product(self.counts).hint * prod(self.sizes) / prod(axis.extent.hint for axis in self.axes)

    def box(self, kernel: Kernel, dot: Dot) -> Box | None:
        found = plain_load(substitute(dot.left, {kernel.row: self.row}))
        return found and box_of(found[0].tensor, found[0].index, found[1], [*self.sides, dot.inner])


def patch_of(kernel: Kernel, schedule: Schedule) -> Patch | None:
    """None unless the schedule asks for patches of one size, and every input is then a box."""
    is_wanted = schedule.tma and schedule.patches and not schedule.for_many_tokens
    is_convolution = kernel.dots and all(dot.taps for dot in kernel.dots) and not kernel.groups
    has_digits = product(kernel.digits) is kernel.row.extent
    return _best_patch(kernel, schedule.block_m) if is_wanted and is_convolution and has_digits else None


@lru_cache(maxsize=256)
def _best_patch(kernel: Kernel, block_m: int) -> Patch | None:
    """The widest of those that leave about the fewest rows empty."""
    axes = tuple(Axis(Axis.UNNAMED, extent) for extent in kernel.digits)
    powers = [1 << bits for bits in range(block_m.bit_length())]
    shapes = (x for x in itertools.product(powers, repeat=min(MOST_SIDES, len(axes))) if prod(x) == block_m)
    runs_along_rows = any(x.tensor.offset(x.index).stride(kernel.row) in (1, 2) for x in kernel.stores)
    narrowest = min(NARROWEST_STORE, axes[-1].extent.hint) if runs_along_rows else 1
    widest = WIDEST if len(axes) > 1 and axes[-2].extent.hint * WIDEST >= 4 * block_m else MOST_IN_BOX
    patches = [Patch(axes, (1,) * (len(axes) - len(x)) + x) for x in shapes if narrowest <= x[-1] <= widest]
    # One that spanned images would be mostly empty in a call with a smaller batch.
    if any(load.tensor.shape[0] is axes[0].extent for load in find(Load, kernel.dots[0].left)):
        patches = [patch for patch in patches if patch.sizes[0] == 1]
    if not patches:
        return None
    least = min(patch.waste for patch in patches)
    patch = max((x for x in patches if x.waste <= least * NEGLIGIBLE_WASTE), key=lambda x: x.sizes[::-1])
    return patch if all(patch.box(kernel, dot) for dot in kernel.dots) else None


@lru_cache(maxsize=256)
def with_contiguous_steps(kernel: Kernel) -> Kernel:
    """A sum over several taps at once is cut where its input stops being contiguous, as after each row of a window."""
    fresh: dict[Axis, tuple[Axis, Axis]] = {}

    def cut(dot: Expr) -> Expr:
        if not isinstance(dot, Dot) or dot.taps or not (run := _contiguous_run(dot)):
            return dot
        if not (count := dot.inner.extent.divided(run)) or run.hint * dot.operand_type.itemsize < SHORTEST_ROW:
            return dot
        tap, inner = fresh.setdefault(dot.inner, (Axis("tap", count), Axis("k", run)))
        left, right = (substitute(x, {dot.inner: tap.poly * run + inner.poly}) for x in dot.operands())
        return Dot((tap,), (count,), inner, left, right, dot.operand_type, dot.precision, dot.size)

    if kernel.chains or kernel.recurrence or kernel.along_k:
        return kernel
    done: dict[Expr, Expr] = {}
    return replace(kernel, stores=tuple(replace(x, value=rewrite(x.value, cut, done)) for x in kernel.stores))


def _contiguous_run(dot: Dot) -> Poly | None:
    indices = [x.tensor.offset(x.index) for x in walk(dot.left) if isinstance(x, Load)]
    indices += [guard for x in walk(dot.left) if isinstance(x, Within) for guard in x.guards]
    atoms = sorted({atom for index in indices for atom in index.atoms}, key=lambda atom: atom.age)
    runs = [x.bottom for x in atoms if isinstance(x, Div | Mod) and x.top is dot.inner.poly and x.bottom is not ONE]
    return min(runs, key=lambda run: run.hint, default=None)

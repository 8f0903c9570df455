"""Which loads and stores can move several elements at once, and what must be aligned for that."""

from __future__ import annotations

import math

from kernelpro.compiler.ir.expr import Guards, Lookup
from kernelpro.compiler.ir.index import Atom, Axis, Poly, Symbol, poly, product
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.tiling import with_columns

PACK_BYTES = 16
MOST_LANES = 8


def full_pack(kernel: Kernel) -> int:
    """Elements in 16 bytes of the narrowest large tensor."""
    tensors = [*kernel.inputs, *kernel.outputs]
    largest = max(tensor.numel.hint for tensor in tensors)
    return min(MOST_LANES, PACK_BYTES // min(x.dtype.itemsize for x in tensors if 4 * x.numel.hint >= largest))


def shaped(kernel: Kernel) -> Kernel:
    """A pointwise kernel gets rows, so that broadcasts come in packs too, unless those rows are not aligned."""
    tiled = None if kernel.col or kernel.scatters else with_columns(kernel)
    return tiled if tiled and tiled.col and tiled.col.extent.hint % full_pack(kernel) == 0 else kernel


def _varies(atom: Atom) -> bool:
    return bool(atom.axes) or any(isinstance(inner, Lookup) for inner in atom.poly.atoms)


def unit_strides(offset: Poly, axis: Axis) -> list[Atom]:
    """The stride along `axis`, if it is read from a tensor at each call and is 1 in the problem's own."""
    pairs = (atoms for atoms, _ in offset.terms if len(atoms) == 2 and axis in atoms)
    return [atom for atoms in pairs for atom in atoms if isinstance(atom, Symbol) and atom.hint == 1]


def multiples(offset: Poly, guards: Guards, axis: Axis) -> list[Poly] | None:
    """If these sizes are multiples of a pack, then a pack along `axis` is aligned, and all inside the guards or all
    outside. None if its elements do not lie side by side."""
    rests = [offset - axis.poly]
    for guard in (guard for guard in guards if axis in guard.axes):
        rests.append(guard - axis.poly if axis not in (guard - axis.poly).axes else guard + axis.poly + 1)
    if any(axis in rest.axes for rest in rests):
        return None
    terms = (term for rest in rests for term in rest.terms)
    return [product(atom.poly for atom in atoms if not _varies(atom)) * abs(factor) for atoms, factor in terms]


def reduced(most: int, sizes: list[Poly]) -> tuple[int, list[Poly]]:
    """The same demands without those that follow from others. Constants go into the first result."""
    most = math.gcd(most, *(size.hint for size in sizes if size.is_constant))
    sizes = [size for size in dict.fromkeys(sizes) if not size.divided(poly(most))]
    return most, [size for size in sizes if not any(x is not size and size.divided(x) for x in sizes)]

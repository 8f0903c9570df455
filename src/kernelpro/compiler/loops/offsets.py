"""Whether a kernel's offsets need 64 bits. Where the example's do not, each call decides that for its own sizes."""

from __future__ import annotations

from kernelpro.compiler.ir.expr import Load, Lookup, Tensor
from kernelpro.compiler.ir.index import Atom, Div, Mod, Poly, total, unnamed
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.passes.ordering import Steps

NARROW_LIMIT = 2**31 - 2**22  # elements that 32-bit offsets reach, with room for the lanes past the end
LONGEST_TILE = 2**15


def reach(tensor: Tensor) -> Poly:
    if tensor.strides is None:
        return tensor.numel
    return total(size * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))


def largest_integers(kernel: Kernel, steps: Steps, extents: list[Poly]) -> list[Poly]:
    """Bounds on all that its indices count up to, less those that never exceed another.

    They are the reach of each tensor, `extents`, and the flat indices into tensors that were inlined.
    """
    indices = [place for expr in kernel.exprs for place in expr.indices()]
    indices += [place for store in kernel.stores for place in store.index]
    flat = {x.top.largest() for place in indices for x in place.atoms if isinstance(x, Div | Mod) and x.axes}
    sizes = [reach(steps.memory_of(x)) for x in (*kernel.inputs, *kernel.outputs)] + extents
    sizes += sorted((size + 1 for size in flat if size is not None), key=lambda size: size.hint)
    kept: list[Poly] = []
    for size in sorted(dict.fromkeys(map(steps.program.sizes.resolve, sizes)), key=lambda size: -size.hint):
        if not any(
            (other - size).never_negative() or (unnamed(other) - unnamed(size)).never_negative() for other in kept
        ):
            kept.append(size)
    return kept


def is_narrow(atom: Atom, kernel: Kernel) -> bool:
    """Whether it is an index that may have 32 bits although the program id, from which rows come, has 64."""
    return bool(atom.axes) and (isinstance(atom, Lookup) or kernel.loops_over_rows or atom.axes.isdisjoint(kernel.rows))


def has_literal_products(kernel: Kernel, steps: Steps) -> bool:
    """Whether an offset has a 32-bit index times a literal, which could wrap however wide the sizes are."""
    accesses = [(x.tensor, x.index) for x in kernel.exprs if isinstance(x, Load)]
    accesses += [(store.tensor, store.index) for store in kernel.stores]
    for tensor, index in accesses:
        for atoms, factor in steps.memory_of(tensor).offset(index).terms:
            if len(atoms) == 1 and isinstance(atom := atoms[0], Lookup):
                if abs(factor) > 1 and atom.value.dtype.itemsize < 8:
                    return True
            elif len(atoms) == 1 and is_narrow(atoms[0], kernel) and abs(factor) >= LONGEST_TILE:
                return True
    return False

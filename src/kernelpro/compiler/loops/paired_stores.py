"""One store for two tiles whose elements alternate in memory, as two phases of a transposed convolution do."""

from __future__ import annotations

from kernelpro.compiler.ir.expr import Apply, Expr
from kernelpro.compiler.ir.index import ONE, Poly
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.loops.ir import Lanes, Mask, TileStore, integer, named, op
from kernelpro.compiler.loops.values import KernelLowering

SIDES = Lanes(None, integer(2), None)


def lower_stores(c: KernelLowering, stores: list[Store]) -> list[Expr]:
    effects: list[Expr] = []
    while stores:
        first = stores.pop(0)
        is_pair = stores and _are_neighbours(c.kernel, first, stores[0])
        effects.append(_paired(c.store(first), c.store(stores.pop(0))) if is_pair else c.store(first))
    return effects


def _are_neighbours(kernel: Kernel, first: Store, second: Store) -> bool:
    tensor, is_tile = first.tensor, kernel.row in first.axes
    return tensor is second.tensor and is_tile and tensor.offset(second.index) - tensor.offset(first.index) is ONE


def _apply(name: str, *tiles: Expr) -> Expr:
    return Apply(name, tiles, tiles[0].dtype)


def _paired(even: TileStore, odd: TileStore) -> TileStore:
    assert isinstance(even.mask, Mask) and isinstance(odd.mask, Mask)
    address = _apply("add", _apply("unsqueeze", named("pairs", even.address)), SIDES)
    return TileStore(address, _apply("join", even.value, odd.value), _paired_mask(even.mask, odd.mask), False)


def _paired_mask(even: Mask, odd: Mask) -> Expr:
    """A row's end is tested once for both. Triton then sees that at an even width a pair is inside or outside whole."""
    ends = [guard for guard in even.guards if guard - 1 in odd.guards]
    first = even.replace(guards=tuple(guard for guard in even.guards if guard not in ends))
    second = odd.replace(guards=tuple(guard for guard in odd.guards if guard + 1 not in ends))
    mask = _apply("unsqueeze", first) if first is second else _apply("join", first, second)
    for end in ends:
        last = Poly(tuple(term for term in end.terms if not any(atom.axes for atom in term[0])))
        place = _apply("add", _apply("unsqueeze", named("even", integer(last - end))), SIDES)
        mask = op("and", mask, op("lt", place, last + 1))
    return mask

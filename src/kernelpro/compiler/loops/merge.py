"""Merge loops that take the same steps and do not depend on each other, so that what both load is loaded once.

This is what makes a row's reductions share their passes, and a gated MLP's two matmuls share one loop along K.
"""

from __future__ import annotations

from itertools import combinations

from kernelpro.compiler.ir.expr import Expr, Tensor, substitute
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.traversal import find, rewrite, walk
from kernelpro.compiler.loops.ir import Address, Block, Loop, TileDot, TileLoad, TileStore


def merge_loops(program: Block) -> Block:
    merged = _merged_within(rewrite(program, _merged_within), is_outermost=True)
    assert isinstance(merged, Block)
    return merged


def _merged_within(block: Expr, is_outermost: bool = False) -> Expr:
    while isinstance(block, Block) and len(loops := _own_loops(block, is_outermost)) > 1:
        pairs = ((a, b, merged) for a, b in combinations(loops, 2) if (merged := _merged(a, b, loops)))
        if not (found := next(pairs, None)):
            break
        first, second, both = found
        both = _merged_within(both)
        block = rewrite(block, lambda expr: expr, {first: both, second: both})
        assert isinstance(block, Block)
        block = block.replace(effects=tuple(dict.fromkeys(block.effects)))
    return block


def _own_loops(block: Block, is_outermost: bool) -> list[Loop]:
    """Those that `hoist` will put directly in `block`, each after those that it needs."""
    found: list[Loop] = []
    seen: set[tuple[Expr, frozenset[Axis]]] = set()

    def visit(expr: Expr, inner: frozenset[Axis]) -> None:
        inner &= expr.axes
        is_outside = not (is_outermost or inner) and expr.axes.isdisjoint(block.bound())
        if expr.has_loop and not is_outside and (expr, inner) not in seen:
            seen.add((expr, inner))
            for child in expr.children:
                visit(child, inner.union(expr.bound()))
            found.extend([expr] if isinstance(expr, Loop) and not inner else [])

    for child in block.children:
        visit(child, frozenset())
    return found


def _merged(first: Loop, second: Loop, siblings: list[Loop]) -> Expr | None:
    if first.unroll is True or [x.extent for x in first.bound()] != [x.extent for x in second.bound()]:
        return None
    names = {theirs: ours.poly for ours, theirs in zip(first.bound(), second.bound(), strict=True)}
    renamed = second.rebuild(
        tuple(substitute(x, names) for x in second.operands()), tuple(x.substitute(names) for x in second.indices())
    )
    if renamed.replace(carries=(), effects=()) is not first.replace(carries=(), effects=()):
        return None
    if first in walk(second) or not _may_run_together(first, second, siblings):
        return None
    # The tiles of both matmuls would be in the pipeline at once, which pays only if they have one in common.
    if _inside(first, TileDot) and _inside(first, TileLoad).isdisjoint(_inside(renamed, TileLoad)):
        return None
    carries = tuple(dict.fromkeys(first.carries + renamed.carries))
    return first.replace(carries=carries, effects=first.effects + renamed.effects)


def _inside(loop: Loop, kind: type[Expr]) -> set[Expr]:
    """Those that change from one iteration to the next."""
    return {expr for expr in find(kind, *loop.children) if not expr.axes.isdisjoint(loop.bound())}


def _may_run_together(first: Loop, second: Loop, siblings: list[Loop]) -> bool:
    """What one of them overwrites in place must not be needed by a loop that may run later."""
    written = _tensors(TileStore, first) | _tensors(TileStore, second)
    earlier = set(walk(first, second))
    return all(loop in earlier or written.isdisjoint(_tensors(TileLoad, loop)) for loop in siblings)


def _tensors(kind: type[TileLoad | TileStore], loop: Loop) -> set[Tensor]:
    addresses = (access.address for access in walk(loop) if isinstance(access, kind))
    return {address.tensor for address in addresses if isinstance(address, Address)}

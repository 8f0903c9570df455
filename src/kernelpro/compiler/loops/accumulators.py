"""Where two matmuls are added, start one's accumulator at the other's result, so that only one tile is held."""

from __future__ import annotations

from collections import Counter

from kernelpro.compiler.ir.expr import Alias, Apply, Dot, Expr
from kernelpro.compiler.ir.index import ONE
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.scaling import sums_by_step
from kernelpro.compiler.ir.traversal import find, tensors_read, walk
from kernelpro.compiler.loops.ir import Final
from kernelpro.compiler.loops.k_steps import main_dot
from kernelpro.compiler.loops.values import KernelLowering


def chained_sum(kernel: Kernel) -> tuple[Apply, Expr, Expr] | None:
    """A sum of two terms; the term that is the main matmul plus any bias; and the term with the other matmuls."""
    if len(kernel.dots) < 2 or kernel.chains or kernel.windows or sums_by_step(dot := main_dot(kernel)):
        return None
    if not kernel.col or ONE in (kernel.row.extent, kernel.col.extent):
        return None
    uses = Counter([child for x in kernel.exprs for child in x.children] + [x.value for x in kernel.stores])
    term: Expr = dot
    while uses[term] == 1 and (user := next((x for x in kernel.exprs if term in x.children), None)):
        if isinstance(user, Apply) and user.name == "add":
            (other,) = (x for x in user.arguments if x is not term)
            if find(Dot, other):
                is_tile = other.axes >= {kernel.row, kernel.col} and not any(x in kernel.across for x in walk(other))
                return (user, term, other) if is_tile else None
        elif not isinstance(user, Alias):
            break
        term = user
    return None


def chain_accumulators(c: KernelLowering) -> None:
    """Lowers that sum, before anything that uses it."""
    if found := chained_sum(c.kernel):
        (whole, term, other), dot = found, main_dot(c.kernel)
        _start_at(c, dot, other)
        c.lowered[whole] = c.value(term)


def accumulate_in_place(c: KernelLowering) -> None:
    """For `out += a @ b`, as in a loop over chunks. Added afterwards, a 128 x 256 tile of `out` spills 400 bytes."""
    for store in c.kernel.stores:
        if isinstance(store.value, Apply) and store.value.name == "add":
            earlier, term = store.value.arguments
            dot = term.value if isinstance(term, Alias) else term
            is_own = tensors_read(earlier) == [store.tensor] and not earlier.has_loop
            if is_own and isinstance(dot, Dot) and c.uses[dot] == 1 and isinstance(c.value(dot), Final):
                _start_at(c, dot, earlier)
                c.lowered[store.value] = c.value(dot)


def _start_at(c: KernelLowering, dot: Expr, first: Expr) -> None:
    alone = c.value(dot)
    assert isinstance(alone, Final)
    (carry,) = alone.block.carries
    c.lowered[dot] = alone.replace(block=alone.block.replace(carries=(carry.replace(first=c.value(first)),)))

"""Lower pointwise values, loads and stores into the loop IR."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from kernelpro.compiler.ir.expr import (
    Checked,
    Constant,
    Expr,
    Guards,
    Index,
    Load,
    Lookup,
    Position,
    Put,
    Scan,
    Tensor,
    Within,
    cast,
)
from kernelpro.compiler.ir.index import Axis, Poly
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.traversal import uncast
from kernelpro.compiler.loops.ir import (
    BLOCK,
    BLOCK_M,
    BLOCK_N,
    Address,
    Assert,
    Barrier,
    Carry,
    Full,
    Mask,
    TileLoad,
    TileStore,
    integer,
    mask_of,
    named,
    new_scope,
    op,
    select,
)
from kernelpro.compiler.passes.ordering import Steps

READ_FIRST = Barrier("every thread must have read before any writes")


class KernelLowering:
    """Turns one kernel's expressions into those of the loop IR. A subclass says how its loops are run."""

    def __init__(self, kernel: Kernel, steps: Steps) -> None:
        self.kernel, self.steps = kernel, steps
        self.lowered: dict[Expr, Expr] = {}
        self.has_terms: Expr | None = None  # false for a tile that lies in no group, whose matmuls are 0
        self.row_scope = new_scope()  # of every loop along the rows
        self.scans: dict[Scan, Carry] = {}  # what each carries from one step of such a loop to the next
        self.uses = Counter([child for x in kernel.exprs for child in x.children] + [x.value for x in kernel.stores])

    def gathers_what_it_overwrites(self) -> bool:
        """As the loss does with its label's logit, where the gradient takes the logits' place."""
        overwritten = {self.steps.in_place.get(tensor) for tensor in self.kernel.outputs}
        return bool(self.kernel.across) and any(x.tensor in overwritten and x.children for x in self.kernel.loads)

    def lower_loop(self, expr: Expr) -> Expr:
        """A reduction, a scan, a matmul or attention."""
        raise NotImplementedError

    def value(self, expr: Expr) -> Expr:
        if expr not in self.lowered:
            self.lowered[expr] = self._lower(expr)
        return self.lowered[expr]

    def _lower(self, expr: Expr) -> Expr:
        if expr.bound():
            return self.lower_loop(expr)
        if isinstance(expr, Load):
            return self.load(expr)
        if isinstance(expr, Within):
            return self.filled(expr.inside, (), expr.guards, expr.outside)
        if isinstance(expr, Put):
            return self.value(expr.value)
        if isinstance(expr, Checked):
            index = named("index", self.value(expr.value))
            holds = op("and", op("ge", index, 0), op("lt", index, self.index(expr.size)))
            return Assert(index, holds, self.mask(expr.axes, expr.guards), expr.message)
        return expr.rebuild(tuple(map(self.value, expr.operands())), tuple(map(self.index, expr.indices())))

    def index(self, index: Poly) -> Poly:
        lookups = [atom for atom in index.atoms if isinstance(atom, Lookup)]
        lookups.sort(key=lambda atom: atom.age)
        return index.substitute({atom: Lookup(self.value(atom.value), atom.size).poly for atom in lookups})

    def mask(self, axes: Iterable[Axis], guards: Guards = ()) -> Mask:
        return mask_of(axes, tuple(map(self.index, guards)))

    def address(self, tensor: Tensor, index: Index) -> Address:
        element = self.steps.stored_type(tensor)
        memory = self.steps.memory_of(tensor)
        return Address(memory, element, (Position(self.index(memory.offset(index))),))

    def load(self, load: Load, guards: Guards = (), other: Expr | None = None) -> Expr:
        guards = tuple(dict.fromkeys(load.guards + guards))
        mask = self.mask(load.axes.union(*(guard.axes for guard in guards)), guards)
        return cast(TileLoad(self.address(load.tensor, load.index), mask, other), load.dtype)

    def filled(self, expr: Expr, axes: Iterable[Axis], guards: Guards, fill: Expr) -> Expr:
        """`expr`, with `fill` past the ends of `axes` and where `guards` fail."""
        if isinstance(expr, Within) and expr.outside is fill:
            return self.filled(expr.inside, axes, guards + expr.guards, fill)
        is_literal = isinstance(fill, Constant) and fill.text != "-0.0"
        if isinstance(load := uncast(expr), Load) and is_literal and self._can_fill(expr, load, axes, guards):
            return cast(self.load(load, guards, fill), expr.dtype)
        return select(self.mask(axes, guards), self.value(expr), self.value(fill))

    def _can_fill(self, expr: Expr, load: Load, axes: Iterable[Axis], guards: Guards) -> bool:
        """Whether the load's own `other` can stand in for a select around `expr`."""
        is_exact = load is expr or (load.dtype.itemsize == 2 and expr.children == (load,))
        masked = frozenset(axes).union(*(guard.axes for guard in guards))
        has_shape = masked <= frozenset().union(*(place.axes for place in load.index))
        is_private = self.uses[expr] <= 1 and set(load.guards) <= set(guards)
        return is_exact and has_shape and is_private and load.dtype.is_floating_point

    def full(self, axes: Iterable[Axis], value: Expr) -> Expr:
        """A tile of one value, which spans those of the kernel's rows and columns that are in `axes`."""
        kernel, spanned = self.kernel, set(axes)
        if not kernel.col:
            return Full((BLOCK,) * (kernel.row in spanned), value)
        sides = ((kernel.row, BLOCK_M), (kernel.col, BLOCK_N))
        return Full(tuple(block if axis in spanned else integer(1) for axis, block in sides), value)

    def store(self, store: Store) -> TileStore:
        adds = isinstance(store.value, Put) and store.value.adds
        address = self.address(store.tensor, store.index)
        return TileStore(address, self.value(store.value), self.mask(store.axes, store.guards), adds)

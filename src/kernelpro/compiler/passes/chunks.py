"""Run the kernels that make and read wide tensors in a loop over chunks of rows, so that none is ever whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from kernelpro.compiler.ir.expr import Alias, Dot, Expr, Index, Load, Reduce, Tensor, axes_for, constant, substitute
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, Symbol, flatten, product
from kernelpro.compiler.ir.kernel import Kernel, Store, TileAxis
from kernelpro.compiler.ir.tiling import as_tile
from kernelpro.compiler.ir.traversal import find, rewrite, within

MOST_BYTES = 1 << 30  # of one chunk of all the wide tensors
LEAST_ROWS = 1024  # with fewer, adding to a weight's gradient takes longer than the matmul that makes the term
LEAST_CHUNKS = 2


@dataclass(frozen=True)
class ChunkLoop:
    kernels: tuple[Kernel, ...]
    rows: Poly
    most_rows: int
    start: Symbol
    size: Symbol
    whole: tuple[Tensor, ...]  # the outputs that outlive a chunk, and so are allocated before the loop
    in_place: dict[Tensor, Tensor]  # the chunk that each of these overwrites, as the logits' gradient does the logits


def in_chunks(kernels: Sequence[Kernel], widths: Mapping[Tensor, Poly]) -> ChunkLoop | None:
    """None unless each kernel either works row by row, or sums over the rows what no other of them reads."""
    made = [tensor for kernel in kernels for tensor in kernel.outputs]
    wide = [tensor for tensor in made if tensor in widths]
    rows = product(size for size in wide[0].shape if size is not widths[wide[0]])
    reused = _overwritten(kernels, wide)
    fitting = min(MOST_BYTES * rows.hint // sum(x.nbytes for x in wide if x not in reused), rows.hint // LEAST_CHUNKS)
    most = max(LEAST_ROWS, 1 << max(fitting, 1).bit_length() - 1)
    hint = min(most, -(-rows.hint // 2))
    start, size = Symbol("start", hint, "", may_be_zero=True), Symbol("chunk", hint, "")
    chunk = {x: _chunk_of(x, size.poly, widths[x]) for x in wide}
    passed = {tensor for kernel in kernels for tensor in kernel.inputs}.intersection(made) | set(wide)
    cutter = _Cutter(rows, start.poly, size.poly, widths, chunk, passed)
    cut = [cutter.cut(kernel) for kernel in kernels]
    if None in cut:
        return None
    whole, in_place = tuple(x for x in made if x not in chunk), {chunk[x]: chunk[old] for x, old in reused.items()}
    return ChunkLoop(tuple(filter(None, cut)), rows, most, start, size, whole, in_place)


def _overwritten(kernels: Sequence[Kernel], wide: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Where a program has whole rows, and is the last to read them."""
    found = {}
    for number, kernel in enumerate(kernels):
        stores = [store for store in kernel.stores if store.tensor in wide]
        if kernel.dots or not kernel.across or len(stores) != 1:
            continue
        (store,), later = stores, {x for other in kernels[number + 1 :] for x in other.inputs}
        new, own = store.tensor, store.tensor.offset(store.index)
        for old in (x for x in kernel.inputs if x in wide and x not in later and x.dtype == new.dtype):
            offsets = {old.offset(load.index) for load in find(Load, store.value) if load.tensor is old}
            if offsets == {own} and old not in found:
                found[new] = old
    return found


def _chunk_of(tensor: Tensor, rows: Poly, width: Poly) -> Tensor:
    innermost = next(tensor.shape[dim] for dim in reversed(tensor.order) if tensor.shape[dim] is not ONE)
    shape = rows, width
    return replace(tensor, shape=shape, axes=axes_for(shape), order=(0, 1) if innermost is width else (1, 0), body=None)


@dataclass(frozen=True)
class _Cutter:
    rows: Poly
    start: Poly
    size: Poly
    widths: Mapping[Tensor, Poly]
    chunks: Mapping[Tensor, Tensor]
    passed: set[Tensor]  # from one of the kernels to another

    def _place(self, access: Load | Store) -> Index:
        """The row and the column."""
        tensor, index = access.tensor, access.index
        if tensor not in self.widths:
            width = tensor.numel.divided(self.rows)
            return flatten(index, tensor.shape) // width if width else ZERO, ZERO
        others = [dim for dim, size in enumerate(tensor.shape) if size is not self.widths[tensor]]
        row = flatten((index[dim] for dim in others), (tensor.shape[dim] for dim in others))
        return row, index[tensor.shape.index(self.widths[tensor])]

    def cut(self, kernel: Kernel) -> Kernel | None:
        if (
            kernel.scatters
            or kernel.row_tile
            or kernel.row_group
            or kernel.chains
            or kernel.groups
            or kernel.recurrence
        ):
            return None
        if not kernel.col and (width := kernel.row.extent.divided(self.rows)) and width is not ONE:
            kernel = as_tile(kernel, TileAxis("row", self.rows), TileAxis("col", width))
        accesses: list[Load | Store] = [*kernel.loads, *kernel.stores]
        row, *others = {self._place(x)[0].atom for x in accesses if x.tensor in self.passed}
        if others or not isinstance(row, Axis) or row.extent is not self.rows or row in (*kernel.batch, *kernel.phases):
            return None
        own = TileAxis(row.name, self.size) if isinstance(row, TileAxis) else Axis(row.name, self.size)
        moved = {row: self.start + own.poly}

        def in_chunk(access: Load | Store) -> Index:
            place, col = self._place(access)
            return place - self.start, col

        def rule(expr: Expr) -> Expr:
            if isinstance(expr, Load) and expr.tensor in self.chunks:
                return Load(self.chunks[expr.tensor], in_chunk(expr), expr.guards)
            return _summing(expr, row, own, moved) if expr.bound() == (row,) else expr

        loops = [x for x in kernel.exprs if row in x.bound()]
        stores = []
        for store in kernel.stores:
            value = rewrite(store.value, rule)
            if row not in store.axes:
                total = store.value.value if isinstance(store.value, Alias) else store.value
                is_sum = isinstance(total, Dot) or (isinstance(total, Reduce) and total.kind == "sum")
                if not is_sum or total not in loops or store.tensor in self.passed or store.tensor.dtype != total.dtype:
                    return None
                loops.remove(total)
                earlier = within([self.start - 1], store.tensor[store.index], constant(0, value.dtype))
                value = (Number(earlier) + value).expr
            if store.tensor in self.chunks:
                store = replace(store, tensor=self.chunks[store.tensor], index=in_chunk(store))
            stores.append(replace(store, value=value))
        sides = own if kernel.row is row else kernel.row, own if kernel.col is row else kernel.col
        return None if loops else replace(kernel, stores=tuple(stores)).substitute(moved, *sides)


def _summing(loop: Expr, old: Axis, new: Axis, moved: Mapping[Axis, Poly]) -> Expr:
    """A matmul or a reduction over `old` as one over `new`."""
    operands, indices = [substitute(x, moved) for x in loop.operands()], [x.substitute(moved) for x in loop.indices()]
    loop = loop.rebuild(tuple(operands), tuple(indices))
    given = (getattr(loop, field.name) for field in fields(loop) if field.init)
    return type(loop)(*(new if x is old else (new,) if x == (old,) else x for x in given))

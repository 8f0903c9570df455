"""Lower a scheduled kernel into a program that works on tiles, as one of Triton's does."""

from __future__ import annotations

from functools import reduce
from itertools import starmap

from kernelpro.compiler.ir.chains import Chain
from kernelpro.compiler.ir.expr import Dot, Expr, Guards, Load, Reduce, Scan, substitute
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, Axis, flatten, product
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.patches import patch_of
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.quantiles import Quantile
from kernelpro.compiler.ir.recurrences import ChunkedRecurrence, Recurrence
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.loops.accumulators import accumulate_in_place, chain_accumulators
from kernelpro.compiler.loops.attention import lower_chains
from kernelpro.compiler.loops.group_tiles import place_in_group, row_tiles
from kernelpro.compiler.loops.ir import (
    BLOCK,
    BLOCK_M,
    BLOCK_N,
    LAUNCH,
    NUM_PROGRAMS,
    PROGRAM_ID,
    Binding,
    Block,
    Branch,
    Constexpr,
    Final,
    Full,
    Lanes,
    Loop,
    TileStore,
    bind,
    digits_of,
    integer,
    loop_over,
    named,
    new_scope,
    op,
)
from kernelpro.compiler.loops.k_steps import takes_one_step
from kernelpro.compiler.loops.key_blocks import has_longer_last_rows
from kernelpro.compiler.loops.matmul import dot_in_one_step, lower_matmul, sum_along_k, whole_sum
from kernelpro.compiler.loops.paired_stores import lower_stores
from kernelpro.compiler.loops.patch_tiles import PatchTile, place_patch
from kernelpro.compiler.loops.quantiles import search_quantile
from kernelpro.compiler.loops.recurrences import dot_of_state, over_chunks, over_steps
from kernelpro.compiler.loops.reductions import (
    carries_of,
    reduce_down_own_rows,
    reduce_in_tile,
    reduce_window,
    reducing,
    row_loops,
    scan_in_loop,
    scan_in_tile,
)
from kernelpro.compiler.loops.shifted_loads import ShiftedLoads
from kernelpro.compiler.loops.values import READ_FIRST, KernelLowering
from kernelpro.compiler.passes.ordering import Steps

GROUP_M = 8  # row tiles that run side by side; in plain row order, a wide matmul's wave would share too little in L2


def tile_program(kernel: Kernel, schedule: Schedule, steps: Steps, is_wide: bool = False) -> Block:
    """TMA's indices have 32 bits, so a kernel that `is_wide` goes without it."""
    return _TileLowering(kernel, schedule, steps, schedule.tma and not is_wide).program()


class _TileLowering(KernelLowering):
    def __init__(self, kernel: Kernel, schedule: Schedule, steps: Steps, uses_tma: bool) -> None:
        super().__init__(kernel, steps)
        self.uses_tma = uses_tma
        self.schedule, self.is_looped = schedule, bool(kernel.across) and not schedule.resident
        self.bindings: list[Binding] = []
        self.tile: dict[Axis, Lanes] = {}
        self.transposed: dict[Axis, Axis] = {}
        self.whole_sums: dict[Axis, list[Binding]] = {}  # the lanes along K of matmuls that need no loop
        self.patch = patch_of(kernel, schedule)
        self.shifted_loads: ShiftedLoads | None = None
        self.patch_tile: PatchTile | None = None
        if kernel.launched_step:
            self.bindings.append(bind(kernel.launched_step, LAUNCH))
        if kernel.has_weights_on_chip:
            self.channel = Axis("channel", kernel.dots[0].inner.extent)
            self.bindings.append(bind(self.channel, Lanes(None, BLOCK_N, 0), masked=True))

    def load(self, load: Load, guards: Guards = (), other: Expr | None = None) -> Expr:
        shifted = self.shifted_loads and self.shifted_loads.tap(load, load.guards + guards, other)
        return shifted or super().load(load, guards, other)

    def lower_loop(self, expr: Expr) -> Expr:
        if isinstance(expr, Dot) and self.kernel.has_weights_on_chip:
            return dot_of_state(self, expr, self.channel)
        if isinstance(expr, Dot) and takes_one_step(self.kernel, expr, self.schedule):
            if expr.inner not in self.whole_sums:
                self.whole_sums[expr.inner] = bindings = whole_sum(self.kernel, expr, self.schedule.block_k)
                self.bindings += bindings
            return dot_in_one_step(self, expr, *(binding.axis for binding in self.whole_sums[expr.inner]))
        if isinstance(expr, Dot):
            return lower_matmul(self, expr, self.tile, self.transposed, self.uses_tma, self.patch_tile)
        if isinstance(expr, Chain):
            self.bindings += lower_chains(self, self.tile, self.schedule.transposed_loads)
            return self.lowered[expr]
        if isinstance(expr, Quantile):
            return search_quantile(self, expr, self.is_looped)
        if isinstance(expr, Scan):
            return (scan_in_loop if self.is_looped else scan_in_tile)(self, expr)
        assert isinstance(expr, Reduce)
        if expr.how == "along_k":
            return sum_along_k(self, expr)
        if expr.how == "down" and expr.over != (self.kernel.row,):
            return reduce_down_own_rows(self, expr)
        return (reduce_window if expr.how == "window" else reduce_in_tile)(self, expr)

    def program(self) -> Block:
        kernel, task = self.kernel, Axis("task", ONE)
        if kernel.row_group:
            return self._column_sums(kernel.row_group)
        if kernel.parts:
            return self._parts()
        tasks = self._place_tile(integer(task) if self.schedule.persistent_programs else PROGRAM_ID)
        accumulate_in_place(self)
        if self.schedule.chained:
            chain_accumulators(self)
        if isinstance(kernel.recurrence, ChunkedRecurrence):
            effects = over_chunks(self, kernel.recurrence)
        elif isinstance(kernel.recurrence, Recurrence):
            effects = over_steps(self, kernel.recurrence)
        elif self.is_looped:
            effects = row_loops(self, list(kernel.stores), shares_max=True, held=self._bind_held_columns())
        elif kernel.chains:
            effects = self._around_chains()
        else:
            effects = lower_stores(self, list(kernel.stores))
        if (kernel.scatters and kernel.whole_rows) or (not self.is_looped and self.gathers_what_it_overwrites()):
            effects.insert(0, READ_FIRST)
        for phase in reversed(kernel.looped_phases):
            effects = [loop_over(phase, 0, phase.extent, effects=effects)]
        if self.patch:
            done: dict[Expr, Expr] = {}
            effects = [substitute(effect, {kernel.row: self.patch.row}, done) for effect in effects]
        if not self.schedule.persistent_programs:
            return Block(new_scope(), tuple(self.bindings), (), tuple(effects))
        loop = loop_over(task, PROGRAM_ID, named("tasks", tasks), NUM_PROGRAMS, bindings=self.bindings, effects=effects)
        return Block(new_scope(), (), (), (loop,))

    def _around_chains(self) -> list[Expr]:
        """What a prologue makes is stored before the loop over the keys, which needs the registers."""
        early = [store for store in self.kernel.stores if not find(Chain, store.value)]
        late = lower_stores(self, [store for store in self.kernel.stores if store not in early])
        return [*map(self.store, early), *find(Loop, *late)[:1], *late] if early else late

    def _place_tile(self, task: Expr) -> Expr:
        """Binds the grid's axes, which are the digits of `task`, and the tile's. Returns the number of tasks."""
        kernel = self.kernel
        row, col, block_m = kernel.row, kernel.col, BLOCK_M if kernel.col else BLOCK
        row_tile, col_tile = kernel.row_tile or Axis("row_tile", ONE), Axis("col_tile", ONE)
        counts = {axis: integer(axis.extent) for axis in kernel.batch}
        if row.extent is not ONE:
            tiles = row_tiles(kernel.groups, row) if kernel.groups else op("cdiv", row.extent, block_m)
            counts[row_tile] = named("row_tiles", integer(product(self.patch.counts)) if self.patch else tiles)
        if col and not kernel.spans_columns:
            counts[col_tile] = named("col_tiles", op("cdiv", col.extent, BLOCK_N))
        counts |= {axis: integer(axis.extent) for axis in kernel.phases}
        tasks = reduce(lambda a, b: op("mul", a, b), counts.values()) if counts else integer(1)
        is_wide = kernel.dots and col and col.extent.hint >= GROUP_M * self.schedule.block_n
        if is_wide and {row_tile, col_tile} <= counts.keys():
            self._bind_grouped(task, counts, row_tile, col_tile)
        else:
            is_reversed = row_tile in counts and kernel.chains and has_longer_last_rows(kernel)
            self._bind_digits(
                named("longest_first", op("sub", op("sub", tasks, 1), task)) if is_reversed else task, counts
            )
        if self.patch:
            self.patch_tile, bindings = place_patch(self.patch, row_tile)
            self.bindings += bindings
        elif row_tile in counts:
            self.tile[row] = Lanes(op("mul", row_tile, block_m), block_m, 0 if col else None)
        if col and not self.is_looped:
            self.tile[col] = Lanes(op("mul", col_tile, BLOCK_N) if col_tile in counts else None, BLOCK_N, 1)
        ends = {axis: integer(axis.extent) for axis in self.tile}
        if kernel.groups:
            bindings, self.tile[row], ends[row], self.has_terms = place_in_group(self, kernel.groups, row_tile)
            self.bindings += bindings
        self.bindings += [Binding(axis.poly, lanes, op("lt", axis, ends[axis])) for axis, lanes in self.tile.items()]
        if col and self.schedule.shifted:
            self.shifted_loads = ShiftedLoads(self, col, self.tile[col])
            self.bindings.append(self.shifted_loads.doubled)
        for axis, lanes in self.tile.items() if self.schedule.transposed_loads and kernel.dots else ():
            self.transposed[axis] = Axis("row_across" if axis is row else "col_down", axis.extent)
            self.bindings.append(bind(self.transposed[axis], lanes.replace(dim=int(axis is row)), masked=True))
        return tasks

    def _bind_held_columns(self) -> Binding | None:
        if not (self.kernel.col and self.schedule.held_steps):
            return None
        count = Constexpr("HELD_N", op("mul", self.schedule.held_steps, BLOCK_N))
        self.bindings.append(bind(Axis("held_col", self.kernel.col.extent), Lanes(None, count, 1), masked=True))
        return self.bindings[-1]

    def _bind_digits(self, number: Expr, counts: dict[Axis, Expr]) -> None:
        self.bindings += starmap(bind, digits_of(number, counts).items())

    def _bind_grouped(self, task: Expr, counts: dict[Axis, Expr], row_tile: Axis, col_tile: Axis) -> None:
        """The order of Triton's matmul tutorial: down `GROUP_M` row tiles, and then on to the next column."""
        tile, tiles = Axis("tile", ONE), op("mul", counts[row_tile], counts[col_tile])
        merged = {tile if axis is row_tile else axis: x for axis, x in counts.items() if axis is not col_tile}
        self._bind_digits(task, merged | {tile: tiles})
        per_group = named("tiles_per_group", op("mul", counts[col_tile], GROUP_M))
        first = named("first_row_tile", op("mul", op("quot", tile, per_group), GROUP_M))
        height = named("group_height", op("minimum", op("sub", counts[row_tile], first), GROUP_M))
        place = named("tile_in_group", op("rem", tile, per_group))
        self.bindings += [
            bind(col_tile, op("quot", place, height)),
            bind(row_tile, op("add", first, op("rem", place, height))),
        ]

    def _parts(self) -> Block:
        """The parts share the batch and the columns, so what they all load is hoisted out of their blocks."""
        kernel, row_tile, col_tile = self.kernel, Axis("row_tile", ONE), Axis("col_tile", ONE)
        counts = {axis: integer(axis.extent) for axis in (*kernel.batch, *kernel.phases)}
        if kernel.loops_over_rows:
            blocks: list[Block] = list(map(self._loop_over_rows, kernel.parts))
        else:
            blocks, counts[row_tile] = self._branches(row_tile)
        if kernel.col:
            counts[col_tile] = named("col_tiles", op("cdiv", kernel.col.extent, BLOCK_N))
        self._bind_digits(PROGRAM_ID, counts)
        if kernel.col:
            self.bindings.append(bind(kernel.col, Lanes(op("mul", col_tile, BLOCK_N), BLOCK_N, 1), masked=True))
        apart = [store for store in kernel.stores if not any(store in part.stores for part in kernel.parts)]
        return Block(new_scope(), tuple(self.bindings), (), (*map(self.store, apart), *blocks))

    def _loop_over_rows(self, part: Kernel) -> Block:
        """The programs of one point of the batch take its row tiles in turn. All do, if the part has no batch."""
        kernel, row_tile = self.kernel, Axis("row_tile", ONE)
        axes = kernel.phases if part.batch else (*kernel.batch, *kernel.phases)
        extents = [axis.extent for axis in axes]
        first, tiles = flatten((axis.poly for axis in axes), extents), op("cdiv", part.row.extent, BLOCK_M)
        rows = bind(part.row, Lanes(op("mul", row_tile, BLOCK_M), BLOCK_M, 0), masked=True)
        step = product(extents) if axes else 1
        return loop_over(row_tile, first, tiles, step, bindings=[rows], effects=map(self.store, part.stores))

    def _branches(self, row_tile: Axis) -> tuple[list[Block], Expr]:
        """One for each part, whose row tiles follow those of the part before, and the number of all their tiles."""
        kernel, start = self.kernel, None
        block_m, dim = (BLOCK_M, 0) if kernel.col else (BLOCK, None)
        branches: list[Block] = []
        for part in kernel.parts:
            tiles = integer(1) if part.row.extent is ONE else op("cdiv", part.row.extent, block_m)
            end = named(f"{part.outputs[0].name}_end", op("add", start, tiles) if start else tiles)
            tests = [op("ge", row_tile, start)] if start else []
            tests += [op("lt", row_tile, end)] if part is not kernel.parts[-1] else []
            first_row = op("mul", op("sub", row_tile, start) if start else row_tile, block_m)
            rows = bind(part.row, Lanes(first_row, block_m, dim), masked=True)
            is_taken = reduce(lambda a, b: op("and", a, b), tests)
            branches.append(Branch(new_scope(), (rows,), (), tuple(map(self.store, part.stores)), is_taken))
            start = end
        return branches, end

    def _column_sums(self, group: Axis) -> Block:
        """Each program loops over its group of rows, and keeps the sums down its columns."""
        kernel, first_row = self.kernel, Axis("first_row", ONE)
        assert kernel.col
        sums = {
            store: store.value for store in kernel.stores if group in store.axes and isinstance(store.value, Reduce)
        }
        rows = bind(kernel.row, Lanes(integer(first_row), BLOCK_M, 0), masked=True)
        start, step = op("mul", group, BLOCK_M), op("mul", group.extent, BLOCK_M)
        loop = loop_over(first_row, start, kernel.row.extent, step, bindings=[rows])
        carries = {total: carries_of(self, total, loop.scope)[0] for total in sums.values()}
        effects = lower_stores(self, [store for store in kernel.stores if store not in sums])
        loop = loop.replace(carries=tuple(carries.values()), effects=tuple(effects))
        for total, carry in carries.items():
            self.lowered[total] = named("col_sum", reducing(0)("sum", Number(Final(loop, carry.variable))).expr)
        bindings = bind(group, PROGRAM_ID), bind(kernel.col, Lanes(None, BLOCK_N, 1), masked=True)
        return Block(new_scope(), bindings, (), (loop, *map(self.store, sums)))

    def store(self, store: Store) -> TileStore:
        lowered = super().store(store)
        if not self.kernel.col or not store.axes.isdisjoint([self.kernel.row, self.kernel.col]):
            return lowered
        address = self.address(store.tensor, store.index)  # only one, for a value that is a tile of 1 x 1
        return lowered.replace(address=address.replace(terms=(*address.terms, Full((integer(1),) * 2, integer(0)))))

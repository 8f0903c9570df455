"""Lower a kernel into the loop IR for CUDA, where a thread takes VEC elements at a time along the last axis."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from kernelpro.compiler.backends.cuda import packs
from kernelpro.compiler.backends.cuda.schedules import is_strided
from kernelpro.compiler.ir.expr import (
    Alias,
    Apply,
    Dot,
    Expr,
    Put,
    Reduce,
    Scan,
    Tensor,
    compute_type,
    substitute,
)
from kernelpro.compiler.ir.index import ONE, Atom, Axis, Poly
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.traversal import find, rewrite
from kernelpro.compiler.loops.ir import (
    PROGRAM_ID,
    Address,
    Block,
    Branch,
    Builtin,
    Carried,
    Carry,
    Final,
    Loop,
    Mask,
    TileExpr,
    TileLoad,
    TileStore,
    Variable,
    bind,
    integer,
    loop_over,
    named,
    nested,
    new_scope,
    op,
    select,
)
from kernelpro.compiler.loops.merge import merge_loops
from kernelpro.compiler.loops.reductions import reduce_window, row_loops, scan_in_loop
from kernelpro.compiler.loops.values import KernelLowering
from kernelpro.compiler.passes.ordering import Steps

WORTH_A_TAIL = 1 << 16  # elements, from which a second launch for the odd few beats narrow accesses for all
VEC, THREADS, ROWS, STEPS = map(Builtin, ("VEC", "THREADS", "ROWS", "STEPS"))
THREAD_X, THREAD_Y = Builtin("int(threadIdx.x)"), Builtin("int(threadIdx.y)")  # signed, as all indices are
FIRST, STOP = Builtin("first"), Builtin("stop")  # the elements of one launch, or the first of an epilogue's columns
BATCH, ROW, SUMS = Builtin("tile_batch"), Builtin("tile_row"), Builtin("sums")  # what the GEMM gives its epilogue


@dataclass(frozen=True, eq=False)
class PackLoad(TileLoad):
    """VEC elements that lie side by side. They are zeros where the mask is false."""


@dataclass(frozen=True, eq=False)
class PackStore(TileStore):
    pass


@dataclass(frozen=True, eq=False)
class Packs(TileExpr):
    """Registers with no values yet: one pack, or `count` of them."""

    element: torch.dtype
    count: Expr | None

    def _type(self) -> torch.dtype:
        return self.element


@dataclass(frozen=True, eq=False)
class Element(TileExpr):
    array: Expr
    places: tuple[Expr, ...]
    element: torch.dtype

    def _type(self) -> torch.dtype:
        return self.element


@dataclass(frozen=True, eq=False)
class Updated(TileExpr):
    """A carried array with one of its places set. It is only ever that array's next value."""

    array: Expr
    place: Expr
    value: Expr
    holds_packs: bool

    def _type(self) -> torch.dtype:
        return self.array.dtype


class ThreadLowering(KernelLowering):
    """The host picks VEC so that no pack is cut short. For that it reads `packed`, `multiples` and `units`."""

    def __init__(self, kernel: Kernel, schedule: Schedule, steps: Steps) -> None:
        super().__init__(kernel, steps)
        self.schedule, self.axis = schedule, kernel.col or kernel.row
        self.start = Axis("start", self.axis.extent)  # of a thread's pack
        self.lane, self.step, self.part = Axis("lane", ONE), Axis("step", ONE), Axis("part", ONE)
        self.most = packs.MOST_LANES if kernel.dots else schedule.block_n
        count = self.axis.extent.hint
        self.has_tail = not kernel.col and count >= WORTH_A_TAIL and count % self.most > 0
        self.packed: list[Tensor] = []  # whose addresses must be aligned to a pack
        self.multiples: list[Poly] = [] if self.has_tail else [self.axis.extent]  # which a pack must divide
        self.units: list[Atom] = []  # strides that must be 1 for packs of more than one
        self._held: dict[Expr, Expr] = {}  # for each load of a row that stays in registers: all of its packs

    def lower_loop(self, expr: Expr) -> Expr:
        if isinstance(expr, Dot):
            return Element(SUMS, (op("add", self.part, self.lane),), torch.float32)
        if isinstance(expr, Scan):
            return scan_in_loop(self, expr)
        assert isinstance(expr, Reduce) and expr.how == "window"
        return reduce_window(self, expr)

    def store(self, store: Store) -> TileStore:
        """A store rounds by itself, so the rounding that comes last is left to it."""
        lowered, value = super().store(store), store.value
        while isinstance(value, Alias | Put) and self.uses[value] <= 1:
            value = value.value
        is_rounded = isinstance(value, Apply) and value.name == "cast" and value.arguments[0].dtype == torch.float32
        if is_rounded and value.dtype == lowered.address.dtype != compute_type(value.dtype) and self.uses[value] <= 1:
            value = value.operands()[0]
        return lowered.replace(value=self.value(value))

    def program(self) -> Block:
        return self._epilogue() if self.kernel.dots else self._rows() if self.kernel.across else self._pointwise()

    def _pointwise(self) -> Block:
        kernel, item = self.kernel, Axis("item", ONE)
        if kernel.col:
            in_row = op("quot", kernel.col.extent, VEC)
            place = op("quot", item, in_row)
            bindings = [bind(kernel.row, place), bind(self.start, op("mul", op("rem", item, in_row), VEC))]
        else:
            place = op("add", FIRST, op("mul", item, VEC)) if self.has_tail else op("mul", item, VEC)
            bindings = [bind(self.start, place)]
        inside = op("lt", place, STOP if self.has_tail else kernel.row.extent)
        work = self._tile_stores(Branch(new_scope(), tuple(bindings), (), (), inside))
        return Block(new_scope(), (bind(item, op("add", op("mul", PROGRAM_ID, THREADS), THREAD_X)),), (), (work,))

    def _epilogue(self) -> Block:
        """The body of a function that is given eight neighbouring sums."""
        start = op("add", FIRST, self.part)
        work = self._tile_stores(
            Branch(new_scope(), (bind(self.start, start),), (), (), op("lt", start, self.axis.extent))
        )
        bindings = bind(self.kernel.row, ROW), *(bind(axis, BATCH) for axis in self.kernel.batch)
        return Block(new_scope(), bindings, (), (loop_over(self.part, 0, 8, VEC, effects=[work], unroll=True),))

    def _tile_stores(self, block: Block) -> Block:
        stores = self.kernel.stores
        wide = [x for x in stores if isinstance(x.value, Put) or not self.kernel.col or self.axis in x.axes]
        block = self._in_packs(block.replace(effects=tuple(map(self.store, wide))))
        narrow = (_only_if(self.store(x), op("eq", self.start, 0)) for x in stores if x not in wide)
        return block.replace(effects=(*block.effects, *narrow))

    def _rows(self) -> Block:
        """All threads take part in the exchanges, so those past the last row are masked and do not return."""
        kernel = self.kernel
        self._member, place = (THREAD_Y, THREAD_X) if is_strided(kernel) else (THREAD_X, THREAD_Y)
        has_several = self.schedule.block_m > 1
        row = bind(
            kernel.row, op("add", op("mul", PROGRAM_ID, ROWS), place) if has_several else PROGRAM_ID, has_several
        )
        program = merge_loops(Block(new_scope(), (row,), (), tuple(row_loops(self, list(kernel.stores), False))))
        if self.schedule.resident:
            self._hold_row(program)

        def to_threads(expr: Expr) -> Expr:
            is_row_loop = isinstance(expr, Loop) and self.axis in expr.bound()
            return self._row_loop(expr) if isinstance(expr, Loop) and is_row_loop else expr

        mapped = rewrite(program, to_threads)
        assert isinstance(mapped, Block)
        by_one = op("eq", self._member, 0)
        return mapped.replace(
            effects=tuple(_only_if(x, by_one) if isinstance(x, TileStore) else x for x in mapped.effects)
        )

    def _row_loop(self, loop: Loop) -> Block:
        if self.scans:  # a warp takes the row's elements in order, one to a thread
            (counter,) = loop.counter.axes
            return loop.replace(
                step=THREADS, bindings=(bind(self.axis, op("add", counter, self._member), masked=True),)
            )
        if self.schedule.resident:
            steps, inside = self._steps()
            outer = steps.replace(scope=loop.scope, carries=loop.carries, effects=loop.effects)
            return nested(outer, inside, finish=self._in_packs)
        in_flight = not self.kernel.windows and select(op("eq", VEC, 1), integer(16), integer(4))
        first, stride = op("mul", self._member, VEC), op("mul", THREADS, VEC)
        steps = loop_over(self.start, first, self.axis.extent, stride, scope=loop.scope, unroll=in_flight)
        return self._in_packs(steps.replace(carries=loop.carries, effects=loop.effects))

    def _steps(self) -> tuple[Loop, Branch]:
        start = named("start", op("mul", op("add", op("mul", self.step, THREADS), self._member), VEC))
        inside = Branch(new_scope(), (bind(self.start, start),), (), (), op("lt", start, self.axis.extent))
        return loop_over(self.step, 0, STEPS, unroll=True), inside

    def _hold_row(self, program: Block) -> None:
        """All of the row's loads are in flight at once, and later passes find them in registers."""
        row, (steps, inside) = self.kernel.row, self._steps()
        loads = [x for x in find(TileLoad, program) if (row in x.address.axes or row.extent is ONE) and not x.has_loop]
        carries = {}
        for load in filter(self._is_packed, loads):
            variable = Variable(f"{load.address.tensor.name}_packs", load.dtype)
            filled = Updated(Carried(variable, steps.scope), integer(self.step), self._pack(load), True)
            carries[load] = Carry(variable, Packs(load.dtype, STEPS), filled)
        holding = nested(steps.replace(carries=tuple(carries.values())), inside)
        self._held = {load: Final(holding, carry.variable) for load, carry in carries.items()}

    def _in_packs(self, block: Block) -> Block:
        """`block` with its work in a loop over the lanes of a pack, and its accesses in packs around that."""
        lanes = loop_over(self.lane, 0, VEC, bindings=[bind(self.axis, op("add", self.start, self.lane))], unroll=True)

        def unpacked(expr: Expr) -> Expr:
            if type(expr) is not TileLoad or not self._is_packed(expr):
                return expr
            name = expr.address.tensor.name
            if expr in self._held:
                element = Element(self._held[expr], (integer(self.step), integer(self.lane)), expr.dtype)
            else:
                element = Element(named(f"{name}_pack", self._pack(expr)), (integer(self.lane),), expr.dtype)
            return named(name, select(expr.mask, element, expr.other) if expr.other else element)

        earlier: dict[Expr, Expr] = {
            x: x for x in find(Final, *block.carries, *block.effects) if self.axis not in x.axes
        }
        block = block.rebuild(tuple(rewrite(x, unpacked, earlier) for x in block.operands()), block.indices())
        assert isinstance(block, Block)
        packed = [x for x in block.effects if isinstance(x, TileStore) and not x.adds and self._is_packed(x)]
        variables = [
            Variable(f"{x.tensor.name}_pack", x.dtype) for store in packed for x in find(Address, store.address)[-1:]
        ]
        filling = (
            Carry(v, Packs(v.dtype, None), Updated(Carried(v, lanes.scope), integer(self.lane), store.value, False))
            for store, v in zip(packed, variables, strict=True)
        )
        others = tuple(x for x in block.effects if x not in packed)
        block = nested(block.replace(effects=others), lanes.replace(carries=tuple(filling)))
        (filled,) = block.effects
        assert isinstance(filled, Block)
        stores = (
            PackStore(self._at_start(x.address), Final(filled, v), self._at_start(x.mask), False)
            for x, v in zip(packed, variables, strict=True)
        )
        return block.replace(effects=(filled, *stores))

    def _at_start(self, expr: Any) -> Any:
        return substitute(expr, {self.axis: self.start.poly})

    def _pack(self, load: TileLoad) -> Expr:
        return PackLoad(self._at_start(load.address), self._at_start(load.mask), None)

    def _is_packed(self, access: TileLoad | TileStore) -> bool:
        """One access that is not aligned at the problem's own sizes goes element by element, and spoils no other."""
        address, mask = access.address, access.mask
        assert isinstance(address, Address) and isinstance(mask, Mask) and address.offset
        if isinstance(access, TileStore) and mask.guards:
            return False
        units = packs.unit_strides(address.offset, self.axis)
        sizes = packs.multiples(address.offset.substitute(dict.fromkeys(units, ONE)), mask.guards, self.axis)
        if sizes is None or not address.axes | mask.axes <= {self.kernel.row, self.axis, *self.kernel.batch}:
            return False
        pack = self.most if self.has_tail else math.gcd(self.most, self.axis.extent.hint)
        if any(size.hint % pack for size in sizes):
            return False
        self.packed.append(address.tensor)
        self.multiples += sizes
        self.units += units
        return True


def _only_if(store: TileStore, condition: Expr) -> Expr:
    return store.replace(mask=op("and", store.mask, condition))

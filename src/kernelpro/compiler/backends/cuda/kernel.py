"""Write a kernel in CUDA C++: which thread does what, its passes over a row, and its stores."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from kernelpro.compiler.backends.cuda import packs
from kernelpro.compiler.backends.cuda.ops import PARTS, TYPES, converted, held_as
from kernelpro.compiler.backends.cuda.printer import CudaText
from kernelpro.compiler.backends.cuda.schedules import is_strided
from kernelpro.compiler.ir.expr import (
    Alias,
    Apply,
    Expr,
    Guards,
    Index,
    Load,
    Put,
    Reduce,
    Scan,
    Tensor,
    compute_type,
    constant,
)
from kernelpro.compiler.ir.index import ONE, Atom, Axis, Poly, flatten
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.reduction_kinds import FIELDS, NOWHERE, lowest, neutral
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper.text import bracketed

WORTH_A_TAIL = 1 << 16  # elements, from which a second launch for the odd few beats narrow accesses for all
CUTE_TYPES = {torch.bfloat16: "cute::bfloat16_t", torch.float16: "cute::half_t"}


class Writer(CudaText):
    """A thread takes VEC elements at a time along the last axis. The host picks VEC so that no pack is cut short."""

    def __init__(
        self, kernel: Kernel, schedule: Schedule, steps: Steps, size_name: Callable[[Atom], str], is_wide: bool
    ) -> None:
        super().__init__(kernel, steps, size_name, is_wide)
        self.schedule, self.axis = schedule, kernel.col or kernel.row
        self.start = Axis("start", self.axis.extent)
        self.most = packs.MOST_LANES if kernel.dots else schedule.block_n
        self.packed: list[Tensor] = []  # whose addresses must be aligned to a pack
        count = self.axis.extent.hint
        self.has_tail = not kernel.col and count >= WORTH_A_TAIL and count % self.most > 0
        self.multiples: list[Poly] = [] if self.has_tail else [self.axis.extent]  # which a pack must divide
        self.units: list[Atom] = []  # strides that must be 1 for packs of more than one
        self.block_index = converted("blockIdx.x", torch.int64) if is_wide else "blockIdx.x"
        self.has_scan = any(isinstance(loop, Scan) for loop in kernel.across)
        self._live: list[str] = []
        self._after_lanes: list[str] = []

    def body(self) -> list[str]:
        (self._epilogue if self.kernel.dots else self._rows if self.kernel.across else self._pointwise)()
        return self.scopes[0].lines

    def _is_wide_store(self, store: Store) -> bool:
        return isinstance(store.value, Put) or not self.kernel.col or any(self.axis in x.axes for x in store.index)

    def _pointwise(self) -> None:
        kernel = self.kernel
        self.write(f"const {self.index_type} item = {self.block_index} * THREADS + threadIdx.x;")
        if kernel.col:
            in_row = f"({bracketed(self.index(kernel.col.extent))} / VEC)"
            bounded = self.bind(kernel.row, "row", f"item / {in_row}")
            self.bind(self.start, "start", f"item % {in_row} * VEC")
        else:
            bounded = self.bind(self.start, "start", "first + item * VEC" if self.has_tail else "item * VEC")
        self.write(f"if ({bounded} >= {'stop' if self.has_tail else self.index(kernel.row.extent)}) return;")
        self._tile_stores()

    def _tile_stores(self) -> None:
        narrow = [store for store in self.kernel.stores if not self._is_wide_store(store)]
        with self._lanes():
            values = [self._final(store) for store in narrow]
            self._stores([store for store in self.kernel.stores if store not in narrow])
        for store, value in zip(narrow, values, strict=True):
            self._store(store, value, [f"{self.index(self.start.poly)} == 0"])

    def _epilogue(self) -> None:
        kernel, (dot,) = self.kernel, self.kernel.dots
        row, batch = self.names.of(kernel.row, "row"), self.names.fresh("batch")
        parameters = f"int {batch}, int {row}, int first, const float (&sums)[8]".replace("int", self.index_type)
        with self.block(f"const auto epilogue = [&]({parameters})") as scope:
            scope.axes |= {kernel.row: row} | dict.fromkeys(kernel.batch, batch)
            with self.block("for (int part = 0; part < 8; part += VEC)", unrolled=True):
                start = self.bind(self.start, "start", "first + part")
                self.write(f"if ({start} >= {self.index(self.axis.extent)}) break;")
                self._tile_stores()
        self.scopes[0].lines[-1] += ";"
        shape = f"{CUTE_TYPES[dot.operand_type]}, TILE_M, TILE_N, STAGES, A_K_MAJOR, B_K_MAJOR"
        self.write(f"using Mainloop = Gemm<{shape}>;", "Mainloop::run<SHARED_BYTES>(a_map, b_map, sizes, epilogue);")

    def _rows(self) -> None:
        kernel, rows = self.kernel, self.index(self.kernel.row.extent)
        self._member, place = ("threadIdx.y", "threadIdx.x") if is_strided(kernel) else ("threadIdx.x", "threadIdx.y")
        if self.schedule.block_m > 1:
            self.write(
                "// Threads past the last row repeat it, since all must take part in the exchanges.",
                f"const {self.index_type} item = {self.block_index} * ROWS + {place};",
                f"const bool is_live = item < {rows};",
            )
            self.bind(kernel.row, "row", f"is_live ? item : {self.index(kernel.row.extent - 1)}")
            self._live = ["is_live"]
        elif kernel.row.extent is not ONE:
            self.bind(kernel.row, "row", "blockIdx.x")
        if self.schedule.resident:
            self._hold_row()
        stage: dict[Expr, int] = {}  # how many passes over the row a value has to wait for
        for expr in kernel.exprs:
            stage[expr] = max(map(stage.__getitem__, expr.children), default=0)
            stage[expr] += isinstance(expr, Reduce) and expr.how == "across"
        reductions = {loop.with_field(0): stage[loop] for loop in kernel.across if isinstance(loop, Reduce)}
        wide = {store: stage[store.value] + 1 for store in kernel.stores if self._is_wide_store(store)}
        passes = max([*reductions.values(), *wide.values()])
        wide |= {store: passes for store in wide if store.tensor in self.steps.in_place}  # when nothing reads the old
        for number in range(1, passes + 1):
            self._pass([x for x in reductions if reductions[x] == number], [x for x in wide if wide[x] == number])
        narrow = [store for store in kernel.stores if store not in wide]
        for store, value in zip(narrow, list(map(self._final, narrow)), strict=True):
            self._store(store, value, [*self._live, f"{self._member} == 0"])

    def _hold_row(self) -> None:
        """All of the row's loads are in flight at once, and later passes find them in registers."""
        row, top = self.kernel.row, self.scopes[0]
        held = [load for load in self.kernel.loads if row in load.axes or row.extent is ONE]
        held = [x for x in held if not x.has_loop and self._in_packs(x.tensor, x.index, x.guards)]
        if not held:
            return
        names = {load: self.names.fresh(f"{load.tensor.name}_packs") for load in held}
        self.write(*(f"{self._pack_type(load.tensor)} {name}[STEPS];" for load, name in names.items()))
        with self._steps():
            self.write(*[f"{name}[step] = {self._pack(load)};" for load, name in names.items()])
        top.known |= {(load, "pack"): f"{name}[step]" for load, name in names.items()}

    def _pass(self, reductions: list[Reduce], stores: list[Store]) -> None:
        parts = {loop: self._part(loop) for loop in reductions}
        in_row = ["in_row"] * self.has_scan
        with self._steps(), self._lanes():
            for loop, part in parts.items():
                self._add(loop, part, in_row)
            self._stores(stores, [*self._live, *in_row])
        merge = "across_strided_row" if is_strided(self.kernel) else "across_row"
        for loop, part in parts.items():
            self.write(f"{part} = {merge}<THREADS, ROWS>({part});")
            self._learn(loop, part)

    @contextmanager
    def _steps(self) -> Iterator[None]:
        width, kind, member = self.index(self.axis.extent), self.index_type, self._member
        if self.has_scan:
            with self.block(f"for ({kind} base = 0; base < {width}; base += THREADS)"):
                self.write(f"const bool in_row = base + {member} < {width};")
                self.bind(self.start, "start", f"in_row ? base + {member} : {self.index(self.axis.extent - 1)}")
                yield
        elif self.schedule.resident:
            with self.block("for (int step = 0; step < STEPS; ++step)", unrolled=True):
                start = self.bind(self.start, "start", f"(step * THREADS + {member}) * VEC")
                self.write(f"if ({start} >= {width}) continue;")
                yield
        else:
            start = self.names.of(self.start, "start")
            with self.block(
                f"for ({kind} {start} = {member} * VEC; {start} < {width}; {start} += THREADS * VEC)"
            ) as scope:
                scope.axes[self.start] = start
                yield
            lines = self.scopes[-1].lines
            if not self.kernel.windows:  # so that several loads are in flight
                lines.insert(len(lines) - len(scope.lines) - 2, "#pragma unroll (VEC == 1 ? 16 : 4)")

    @contextmanager
    def _lanes(self) -> Iterator[None]:
        with self.block("for (int lane = 0; lane < VEC; ++lane)", unrolled=True) as scope:
            name = self.bind(self.axis, "col" if self.kernel.col else "offset", f"{self.index(self.start.poly)} + lane")
            scope.known |= dict.fromkeys(self.kernel.dots, "sums[part + lane]")
            yield
            if not re.search(rf"\b{name}\b", "\n".join(scope.lines[1:])):
                del scope.lines[0]
        self.write(*self._after_lanes)
        self._after_lanes = []

    def _in_packs(self, tensor: Tensor, index: Index, guards: Guards) -> bool:
        """One access that is not aligned at the problem's own sizes goes element by element, and spoils no other."""
        offset = self.memory_of(tensor).offset(index)
        units = packs.unit_strides(offset, self.axis)
        sizes = packs.multiples(offset.substitute(dict.fromkeys(units, ONE)), guards, self.axis)
        axes = offset.axes.union(*(guard.axes for guard in guards))
        if sizes is None or not axes <= {self.kernel.row, self.axis, *self.kernel.batch}:
            return False
        pack = self.most if self.has_tail else math.gcd(self.most, self.axis.extent.hint)
        if any(size.hint % pack for size in sizes):
            return False
        self.packed.append(self.memory_of(tensor))
        self.multiples += sizes
        self.units += units
        return True

    def _pack_type(self, tensor: Tensor) -> str:
        return f"Pack<{TYPES[self.stored_type(tensor)]}, VEC>"

    def _pack_address(self, tensor: Tensor, index: Index) -> str:
        offset = self.memory_of(tensor).offset(index).substitute({self.axis: self.start.poly})
        return f"{self.pointer(tensor)} + {bracketed(self.index(offset))}"

    def _pack(self, load: Load) -> str:
        text = f"load<VEC>({self._pack_address(load.tensor, load.index)})"
        guards = tuple(guard.substitute({self.axis: self.start.poly}) for guard in load.guards)
        return f"{self.condition(guards)} ? {text} : {self._pack_type(load.tensor)}{{}}" if guards else text

    def fetched(self, load: Load) -> str:
        is_packed = self._in_packs(load.tensor, load.index, load.guards)
        if is_packed:
            name = self.define(
                (load, "pack"), [self.start], "auto", f"{load.tensor.name}_pack", lambda: self._pack(load)
            )
            text = f"{name}[lane]"
        else:
            text = f"{self.pointer(load.tensor)}[{self.index(self.memory_of(load.tensor).offset(load.index))}]"
        stored = self.stored_type(load.tensor)
        text = text if compute_type(stored) == stored else f"float({text})"
        return f"{self.condition(load.guards)} ? {text} : 0" if load.guards and not is_packed else text

    def _final(self, store: Store) -> str:
        """A store rounds by itself, so the rounding that comes last is left to it."""
        value, stored = store.value, self.stored_type(store.tensor)
        while isinstance(value, Alias | Put) and self.uses[value] <= 1:
            value = value.value
        if compute_type(stored) == stored:
            return self.value(value)
        if isinstance(value, Apply) and value.name == "cast" and value.arguments[0].dtype == torch.float32:
            value = value.arguments[0] if value.dtype == stored and self.uses[value] <= 1 else value
        return converted(self.value(value), stored)

    def _stores(self, stores: list[Store], tests: list[str] | None = None) -> None:
        values = list(map(self._final, stores))  # all loads come before any store in place
        for store, value in zip(stores, values, strict=True):
            if _adds(store) or store.guards or not self._in_packs(store.tensor, store.index, ()):
                self._store(store, value, tests or [])
                continue
            with self.hoisted([self.start]):
                pack = self.names.fresh(f"{store.tensor.name}_pack")
                self.write(f"{self._pack_type(store.tensor)} {pack};")
                self._after_lanes.append(
                    _when(tests or [], f"store({self._pack_address(store.tensor, store.index)}, {pack});")
                )
            self.write(f"{pack}[lane] = {value};")

    def _store(self, store: Store, value: str, tests: list[str]) -> None:
        place = f"{self.pointer(store.tensor)}[{self.index(self.memory_of(store.tensor).offset(store.index))}]"
        statement = f"accumulate(&{place}, {value});" if _adds(store) else f"{place} = {value};"
        self.write(_when([*tests, self.condition(store.guards)], statement))

    def _part(self, loop: Reduce | Scan) -> str:
        """Declare the state of a reduction."""
        dtype, zero = compute_type(loop.body.dtype), constant(0, loop.body.dtype)
        if loop.kind == "softmax":
            fields = [constant(lowest(dtype), dtype), zero]
        else:
            fields = [neutral(loop.kind, dtype), constant(NOWHERE, torch.int32) if "arg" in loop.kind else zero, zero]
        name = self.names.fresh("carried" if isinstance(loop, Scan) else f"{loop.kind}_part")
        start = ", ".join(map(self.value, fields[: len(FIELDS[loop.kind])]))
        self.write(f"{PARTS[loop.kind]}<{held_as(dtype)}> {name}{{{start}}};")
        return name

    def _add(self, loop: Reduce, part: str, tests: list[str]) -> None:
        given = [self.value(loop.body)]
        if "arg" in loop.kind:
            given.append(self.index(flatten((axis.poly for axis in loop.over), (axis.extent for axis in loop.over))))
        self.write(_when([*tests, self.condition(loop.guards)], f"{part}.add({', '.join(given)});"))

    def _learn(self, loop: Reduce, part: str) -> None:
        self.scopes[-1].known |= {loop.with_field(n): f"{part}.{field}" for n, field in enumerate(FIELDS[loop.kind])}

    def loop_value(self, expr: Expr) -> str:
        if isinstance(expr, Scan):
            with self.hoisted(()):
                carried = self._part(expr)
            kind = held_as(expr.dtype)
            text = f"running<THREADS, {kind}>({carried}, {self.value(expr.body)}).{FIELDS[expr.kind][0]}"
            return self.define(expr, expr.axes, kind, f"cum{expr.kind}", lambda: text)
        assert isinstance(expr, Reduce) and expr.how == "window"
        part = self._part(expr)
        with ExitStack() as loops:
            for axis in expr.over:
                tap = self.names.fresh("tap")
                header = f"for ({self.index_type} {tap} = 0; {tap} < {self.index(axis.extent)}; ++{tap})"
                loops.enter_context(self.block(header)).axes[axis] = tap
            self._add(expr, part, [])
        self._learn(expr, part)
        return self.known(expr)


def _adds(store: Store) -> bool:
    return isinstance(store.value, Put) and store.value.adds


def _when(tests: list[str], statement: str) -> str:
    condition = " && ".join(filter(None, tests))
    return f"if ({condition}) {statement}" if condition else statement

"""Write a kernel in Triton: its grid, its loops over reductions and scans, and its stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from kernelpro.compiler.backends.triton.attention_kernel import write_attention
from kernelpro.compiler.backends.triton.kernel_text import KernelText, Scope
from kernelpro.compiler.backends.triton.matmul_kernel import Matrix, write_matmul
from kernelpro.compiler.backends.triton.ops import TYPES
from kernelpro.compiler.backends.triton.peeling import pays_to_peel, peeled_block, peeled_steps
from kernelpro.compiler.ir.expr import Attend, Dot, Expr, Load, Put, Reduce, Scalar, Scan, Tensor, constant
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, Atom, Axis, product
from kernelpro.compiler.ir.kernel import Kernel, Store
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.reduction_kinds import FIELDS, lowest, neutral
from kernelpro.compiler.ir.traversal import find, walk
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper.text import bracketed, call_lines, indented

UNROLLED_TAPS = 32
SWIZZLED_FROM = 8  # tiles across; wider than that, a wave of programs in row order would share too little in L2
STEPS = {"sum": "{0} + {1}", "prod": "{0} * {1}", "max": "maximum({0}, {1})", "min": "minimum({0}, {1})"}
FOLDS = {
    "sum": "tl.sum({}, {})",
    "prod": "tl.reduce({}, {}, multiply)",
    "max": "tl.reduce({}, {}, maximum)",
    "min": "tl.reduce({}, {}, minimum)",
}


@dataclass(frozen=True)
class KernelSource:
    pointers: dict[Tensor, str]
    numbers: dict[Atom | Scalar, str]
    blocks: list[str]
    body: list[str]
    matrices: dict[str, Matrix]


def write_kernel(
    kernel: Kernel, schedule: Schedule, steps: Steps, size_name: Callable[[Atom], str], is_wide: bool
) -> KernelSource:
    writer = Writer(kernel, steps, size_name, is_wide)
    writer.run(schedule)
    blocks = ["BLOCK_ROWS", "BLOCK_COLS", "BLOCK_K"][: 3 if kernel.dots else 2] if kernel.col else ["BLOCK"]
    body = writer.scopes[0].lines
    if schedule.persistent_programs:
        body = ["for task in range(tl.program_id(0), tasks, tl.num_programs(0)):", *indented(body)]
    floats = [name for x, name in writer.numbers.items() if isinstance(x, Scalar) and x.type == torch.float32]
    remark = "  # under torch.compile a float arrives as float64"
    body = [*(f"{x} = tl.cast({x}, tl.float32){remark * (x == floats[0])}" for x in floats), *body]
    return KernelSource(writer.pointers, writer.numbers, blocks, body, writer.matrices)


def _are_neighbours(first: Store, second: Store) -> bool:
    tensor = first.tensor
    is_tile = any(axis.name == "row" for place in first.index for axis in place.axes)
    return tensor is second.tensor and is_tile and tensor.offset(second.index) - tensor.offset(first.index) is ONE


class Writer(KernelText):
    def run(self, schedule: Schedule) -> None:
        kernel = self.kernel
        self.uses_tma = schedule.tma and not self.is_wide
        self.matrices: dict[str, Matrix] = {}
        self.is_looped = bool(kernel.across) and not schedule.resident
        self.transposed_loads = schedule.transposed_loads
        self.spans: dict[Axis, str] = {}  # the tile's rows and columns, in one dimension
        self.is_peeled = schedule.peeled and pays_to_peel(kernel, self.is_looped)
        if kernel.share:
            self._share_of_rows(kernel.share)
            return
        with ExitStack() as self.opened:
            self._place_tile(schedule)
            self._work()

    def _work(self) -> None:
        kernel = self.kernel
        waiting = list(kernel.stores)
        if self.is_looped:
            waiting = self._passes(waiting)
        values = [self.typed(store.value) for store in waiting]  # all loads come before any store in place
        if kernel.scatters and kernel.whole_rows:
            self.write("tl.debug_barrier()  # moves overlap: every thread must have read before any writes")
        pending = list(zip(waiting, values, strict=True))
        while pending:
            if len(pending) > 1 and _are_neighbours(pending[0][0], pending[1][0]):
                self._store_pair(*pending.pop(0), *pending.pop(0))
            else:
                self._store(*pending.pop(0))

    def _share_of_rows(self, share: Axis) -> None:
        kernel, top = self.kernel, self.scopes[0]
        assert kernel.col
        sums = {store: store.value for store in kernel.stores if any(share in place.axes for place in store.index)}
        top.axes[share] = self.assign("share", "tl.program_id(0)" + ".to(tl.int64)" * self.is_wide)
        self.bind(top, kernel.col, "col", "tl.arange(0, BLOCK_COLS)[None, :]")
        tile = frozenset([kernel.row, kernel.col])
        lanes = {x: self._start("sums", tile, constant(0, x.dtype)) for x in sums.values() if isinstance(x, Reduce)}
        start, step = self.names.fresh("first_row"), f"{self.index(share.extent)} * BLOCK_ROWS"
        steps = f"range({top.axes[share]} * BLOCK_ROWS, {self.index(kernel.row.extent)}, {step})"
        with self.loop(f"for {start} in {steps}:") as scope:
            self.bind(scope, kernel.row, "row", f"{start} + tl.arange(0, BLOCK_ROWS)[:, None]")
            for loop, name in lanes.items():
                self._accumulate(loop, name, self._masked(loop, loop.body))
            for store, value in [(store, self.typed(store.value)) for store in kernel.stores if store not in sums]:
                self._store(store, value)
        folded: dict[Expr, str] = {loop: self._fold("sum", name, 0) for loop, name in lanes.items()}
        for store, total in sums.items():
            self._store(store, folded[total])

    def _place_tile(self, schedule: Schedule) -> None:
        kernel, top = self.kernel, self.scopes[0]
        height = "BLOCK_ROWS" if kernel.col else "BLOCK"
        rows = self.index(kernel.row.extent)
        digits = [(axis, axis.name if axis.name != "i" else "batch", self.index(axis.extent)) for axis in kernel.batch]
        row_tile, col_tile = kernel.row_tile[0] if kernel.row_tile else Axis("row_tile", ONE), Axis("col_tile", ONE)
        digits += [(row_tile, "row_tile", f"tl.cdiv({rows}, {height})")] if kernel.row.extent is not ONE else []
        if kernel.col and not kernel.spans_columns:
            digits.append((col_tile, "col_tile", f"tl.cdiv({self.index(kernel.col.extent)}, BLOCK_COLS)"))
        digits += [(axis, "phase", self.index(axis.extent)) for axis in kernel.phases]
        rest = ("task" if schedule.persistent_programs else "tl.program_id(0)") + (
            ".to(tl.int64)" if self.is_wide else ""
        )
        for number, (axis, wish, count) in reversed(list(enumerate(digits))):
            if number and not rest.isidentifier():
                self.write(f"program = {rest}")
                rest = "program"
            top.axes[axis] = (
                self.assign(wish, f"{rest} % {bracketed(count)}" if number else rest) if len(digits) > 1 else rest
            )
            rest = f"{rest} // {bracketed(count)}"
        if (
            kernel.dots
            and col_tile in top.axes
            and kernel.col
            and kernel.col.extent.hint >= SWIZZLED_FROM * schedule.block_n
        ):
            tiles = f"{top.axes[row_tile]}, {top.axes[col_tile]}"
            counts = [count for axis, _, count in digits if axis in (row_tile, col_tile)]
            self.write(*call_lines(f"{tiles} = tl.swizzle2d(", [tiles, *counts, "8"]))
        if self.is_peeled and not kernel.col:
            self.opened.enter_context(peeled_block(self, kernel.row, top.axes[row_tile]))
        elif row_tile in top.axes:
            span = self.spans[kernel.row] = f"{top.axes[row_tile]} * {height} + tl.arange(0, {height})"
            self.bind(top, kernel.row, "row" if kernel.col else "offset", span + ("[:, None]" if kernel.col else ""))
        if kernel.col and not self.is_looped:
            start = f"{top.axes[col_tile]} * BLOCK_COLS + " if col_tile in top.axes else ""
            span = self.spans[kernel.col] = f"{start}tl.arange(0, BLOCK_COLS)"
            self.bind(top, kernel.col, "col", f"{span}[None, :]")

    def bind(self, scope: Scope, axis: Axis, wish: str, text: str) -> None:
        name = scope.axes[axis] = self.names.of(axis, wish)
        scope.masks[axis] = self.names.of((axis, "mask"), f"{name}_mask")
        self.write(f"{name} = {text}", f"{scope.masks[axis]} = {name} < {self.index(axis.extent)}")

    def _store(self, store: Store, value: str) -> None:
        axes = frozenset().union(*(place.axes for place in store.index))
        address, mask = self.address(store.tensor, store.index), self.mask(axes, store.guards)
        if self.kernel.col and axes.isdisjoint([self.kernel.row, self.kernel.col]):
            address += " + tl.zeros([1, 1], tl.int32)"
        adds = isinstance(store.value, Put) and store.value.adds
        arguments = [address, value, *([f"mask={mask}"] if mask else []), *(['sem="relaxed"'] if adds else [])]
        self.write(*call_lines("tl.atomic_add(" if adds else "tl.store(", arguments, indent=4 * len(self.scopes)))

    def _store_pair(self, even: Store, first: str, odd: Store, second: str) -> None:
        axes = frozenset().union(*(place.axes for place in even.index))
        masks = [self.mask(axes, store.guards) for store in (even, odd)]
        mask = f"{bracketed(masks[0])}[:, :, None]" if masks[0] == masks[1] else f"tl.join({masks[0]}, {masks[1]})"
        address = self.assign("pairs", self.address(even.tensor, even.index))
        arguments = [f"{address}[:, :, None] + tl.arange(0, 2)", f"tl.join({first}, {second})", f"mask={mask}"]
        self.write(*call_lines("tl.store(", arguments, indent=4 * len(self.scopes)))

    def _shape(self, axes: frozenset[Axis]) -> str:
        if not self.kernel.col:
            return "[BLOCK]" if self.kernel.row in axes else "[]"
        return f"[{'BLOCK_ROWS' if self.kernel.row in axes else 1}, {'BLOCK_COLS' if self.kernel.col in axes else 1}]"

    def _start(self, wish: str, axes: frozenset[Axis], value: Expr) -> str:
        shape, dtype, text = self._shape(axes), TYPES[value.dtype], self.value(value)
        return self.assign(
            wish, f"tl.zeros({shape}, {dtype})" if text in ("0", "0.0") else f"tl.full({shape}, {text}, {dtype})"
        )

    def loop_value(self, expr: Expr) -> str:
        names: dict[Expr, str]
        if isinstance(expr, Dot):
            names = {expr: write_matmul(self, expr)}
        elif isinstance(expr, Attend):
            names = {expr.with_field(number): name for number, name in enumerate(write_attention(self, expr))}
        elif isinstance(expr, Scan):
            names = {expr: self._scan(expr)}
        else:
            assert isinstance(expr, Reduce)
            fields = [self._window(expr)] if expr.how == "window" else self._at_once(expr)
            names = {expr.with_field(number): name for number, name in enumerate(fields)}
        self.scopes[-1].known.update(names.items())
        return names[expr]

    def _fold(self, kind: str, text: str, axis: int = 1) -> str:
        return FOLDS[kind].format(text, axis) + ("[:, None]" if axis else "[None, :]")

    def _masked(self, loop: Reduce | Scan, value: Expr, fill: Expr | None = None) -> str:
        guards = loop.guards if isinstance(loop, Reduce) else ()
        return self.filled(value, loop.bound(), guards, fill or neutral(loop.kind, value.dtype))

    def _at_once(self, loop: Reduce) -> list[str]:
        """A reduction whose values are all in this tile."""
        kind, axis, body, dtype = loop.kind, int(loop.how == "across"), Number(loop.body), loop.body.dtype
        if kind in FOLDS:
            return [self.assign(FIELDS[kind][0], self._fold(kind, self._masked(loop, loop.body), axis))]
        if kind in ("argmax", "argmin"):
            values, places = self.names.fresh("values"), self.names.fresh("places")
            self.write(f"{values}, {places} = tl.broadcast({self._masked(loop, loop.body)}, {self._place(loop)})")
            return self._best(loop, values, places)
        self.named(loop.body, "x")
        self.uses[loop.body] += 1
        first, zero = loop.with_field(0), constant(0, dtype)
        if kind == "softmax":
            largest = f"tl.max({self._masked(loop, loop.body)}, 1)[:, None]"
            peak = self.scopes[-1].known[first] = self.assign("peak", f"tl.maximum({largest}, {self._lowest(dtype)})")
            weight = (body - first).apply("fast_exp").expr
            self.named(weight, "exp")
            return [peak, self.assign("total", self._fold("sum", self._masked(loop, weight, zero)))]
        is_whole = axis and not loop.guards
        ones = self._fold("sum", f"({self.mask(loop.over, loop.guards)}).to({TYPES[dtype]})", axis)
        count = self.index(loop.over[0].extent) if is_whole else self.assign("count", ones)
        divisor = bracketed(count) if is_whole else f"tl.maximum({count}, 1.0)"
        total = self._fold("sum", self._masked(loop, loop.body), axis)
        mean = self.scopes[-1].known[first] = self.assign("mean", f"{total} / {divisor}")
        centred = self.assign("centred", self._masked(loop, (body - first).expr))
        spread = self.assign("spread", self._fold("sum", f"{centred} * {centred}", axis))
        return [mean, spread, f"tl.full([], {count}, {TYPES[dtype]})" if is_whole else count]

    def _lowest(self, dtype: torch.dtype) -> str:
        value = constant(lowest(dtype), dtype)
        return self.value(value) if dtype == torch.float32 else self.typed(value)

    def _place(self, loop: Reduce) -> str:
        return f"{self.atom(loop.over[0])}.to(tl.int32)"

    def _best(self, loop: Reduce, values: str, places: str) -> list[str]:
        best, place = (self.names.fresh(name) for name in FIELDS[loop.kind])
        self.write(
            f"{best}, {place} = tl.reduce(({values}, {places}), 1, first_{FIELDS[loop.kind][0]}, keep_dims=True)"
        )
        return [best, place]

    def _window(self, loop: Reduce) -> str:
        kernel = self.kernel
        result = self._start(FIELDS[loop.kind][0], loop.axes, neutral(loop.kind, loop.dtype))
        count = product(axis.extent for axis in loop.over)
        is_nested = any(x.bound() and not x.axes.isdisjoint(loop.over) for x in walk(loop.body))  # others are hoisted
        is_unrolled = count.is_constant and count.hint <= UNROLLED_TAPS and not is_nested
        with ExitStack() as loops:
            for axis in loop.over:
                name = self.names.fresh("tap")
                is_last = axis is loop.over[-1] and axis.extent.is_constant and not (kernel.dots or is_nested)
                steps = f"{'tl.static_range' if is_unrolled or is_last else 'range'}({self.index(axis.extent)})"
                loops.enter_context(self.loop(f"for {name} in {steps}:")).axes[axis] = name
            value = self.filled(loop.body, (), loop.guards, neutral(loop.kind, loop.dtype))
            self._accumulate(loop, result, value)
        return result

    def _accumulate(self, loop: Reduce, result: str, value: str) -> None:
        self.write(
            f"{result} += {value}"
            if loop.kind == "sum"
            else f"{result} = {STEPS[loop.kind].format(result, bracketed(value))}"
        )

    def _scan(self, scan: Scan) -> str:
        values = self.assign("values", self._masked(scan, scan.body))
        running = f"tl.cum{scan.kind}({values}, 1)"
        if not self.is_looped:
            return self.assign("running", running)
        with self.outermost(()):
            carried = self._start("carried", scan.body.axes - {scan.over}, neutral(scan.kind, scan.dtype))
        result = self.assign("running", STEPS[scan.kind].format(carried, running))
        self.write(f"{carried} = {STEPS[scan.kind].format(carried, self._fold(scan.kind, values))}")
        return result

    def _passes(self, stores: list[Store]) -> list[Store]:
        """Walk the row as few times as the reductions' dependencies allow. Returns the stores of one value a row."""
        col = self.kernel.col
        assert col
        levels: dict[Expr, int] = {}
        for expr in self.kernel.exprs:
            is_across = isinstance(expr, Reduce) and expr.how == "across"
            levels[expr] = max((levels[child] for child in expr.children), default=0) + is_across
        loops = list(dict.fromkeys((x.with_field(0), levels[x]) for x in self.kernel.across if isinstance(x, Reduce)))
        wide = [store for store in stores if any(col in place.axes for place in store.index)]
        last = max([levels[store.value] + 1 for store in wide] + [level for _, level in loops])
        for level in range(1, last + 1):
            due = [s for s in wide if level == (last if s.tensor in self.steps.in_place else levels[s.value] + 1)]
            running = [self._running(loop) for loop, needed in loops if needed == level]
            for accumulator in running:
                next(accumulator)
            with peeled_steps(self, self.kernel) if self.is_peeled else self._steps(col):
                for accumulator in running:
                    next(accumulator)
                for store, value in [(store, self.typed(store.value)) for store in due]:
                    self._store(store, value)
            for accumulator in running:
                next(accumulator, None)
        return [store for store in stores if store not in wide]

    @contextmanager
    def _steps(self, col: Axis) -> Iterator[None]:
        start = self.names.of("start", "start")
        with self.loop(f"for {start} in range(0, {self.index(col.extent)}, BLOCK_COLS):") as scope:
            self.bind(scope, col, "col", f"{start} + tl.arange(0, BLOCK_COLS)[None, :]")
            yield

    def _running(self, loop: Reduce) -> Iterator[None]:
        """Writes what comes before the loop, then what is in it, then what follows, pausing in between."""
        kind, dtype = loop.kind, loop.body.dtype
        per_row = loop.axes & {self.kernel.row}
        lanes, zero = per_row | set(loop.over), constant(0, dtype)
        if kind in FOLDS:
            sums = self._start("lanes", lanes, neutral(kind, dtype))
            yield
            self._accumulate(loop, sums, self._masked(loop, loop.body))
            yield
            fields = [self.assign(FIELDS[kind][0], self._fold(kind, sums))]
        elif kind == "softmax":
            peak, sums = self._start("peak", per_row, constant(lowest(dtype), dtype)), self._start("lanes", lanes, zero)
            yield
            values = self.assign("values", self._masked(loop, loop.body))
            higher = self.assign("new_peak", f"tl.maximum({peak}, tl.max({values}, 1)[:, None])")
            self.write(
                f"{sums} = {sums} * tl.exp({peak} - {higher}) + tl.exp({values} - {higher})", f"{peak} = {higher}"
            )
            yield
            fields = [peak, self.assign("total", self._fold("sum", sums))]
        elif kind == "moments":
            means, spreads, counts = (self._start(name, lanes, zero) for name in ("means", "spreads", "counts"))
            yield
            mask = self.mask(loop.over, loop.guards)
            values = self.assign("values", f"tl.where({mask}, {self.typed(loop.body)}, {means})")
            self.write("# Welford's update in each lane, which does not cancel as a sum of squares would.")
            delta = self.assign("delta", f"{values} - {means}")
            self.write(f"{counts} += ({mask}).to({TYPES[dtype]})", f"{means} += {delta} / tl.maximum({counts}, 1.0)")
            self.write(f"{spreads} += {delta} * ({values} - {means})")
            yield
            count = self.assign("count", self._fold("sum", counts))
            mean = self.assign("mean", f"{self._fold('sum', f'{means} * {counts}')} / tl.maximum({count}, 1.0)")
            apart = f"{spreads} + {counts} * ({means} - {mean}) * ({means} - {mean})"
            fields = [mean, self.assign("spread", self._fold("sum", apart)), count]
        else:
            values = self._start("values", lanes, neutral(kind, dtype))
            places = self._start("places", lanes, constant(0, torch.int32))
            yield
            given = f"{values}, {places}, {self._masked(loop, loop.body)}, {self._place(loop)}"
            self.write(f"{values}, {places} = running_{FIELDS[kind][0]}({given})")
            yield
            fields = self._best(loop, values, places)
        self.scopes[-1].known.update((loop.with_field(number), name) for number, name in enumerate(fields))

    def operand(self, value: Expr, axis: Axis, dot: Dot, wish: str) -> str:
        self.uses.update(child for expr in walk(value) if expr not in self.uses for child in expr.children)
        text = self.filled(value, [axis], (), constant(0, value.dtype))
        if value.dtype != dot.operand_type:
            is_widened = text.endswith(".to(tl.float32)") and all(
                x.dtype == dot.operand_type for x in find(Load, value)
            )
            text = text.removesuffix(".to(tl.float32)") + ("" if is_widened else f".to({TYPES[dot.operand_type]})")
        return self.assign(wish, text)

"""Lower reductions and scans: within one tile, in a loop along the rows, or in a loop over a window's taps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from kernelpro.compiler.ir.expr import Apply, Expr, Kind, Position, Reduce, Scan, cast, constant
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, Axis, Poly, product
from kernelpro.compiler.ir.kernel import Store
from kernelpro.compiler.ir.reduction_kinds import FIELDS, FOLDS, Over, accumulated, combined, initial, lowest, neutral
from kernelpro.compiler.ir.traversal import rewrite, walk
from kernelpro.compiler.loops.ir import (
    BLOCK_M,
    BLOCK_N,
    Binding,
    Carried,
    Carry,
    Final,
    Full,
    Lanes,
    Loop,
    TileReduce,
    TileScan,
    Variable,
    bind,
    loop_over,
    named,
    nested,
    op,
    select,
)
from kernelpro.compiler.loops.values import READ_FIRST, KernelLowering

UNROLLED_TAPS = 32


def reducing(dim: int) -> Over:
    return lambda kind, value: Number(TileReduce(kind, value.expr, dim))


def _place(reduce: Reduce) -> Number:
    return Number(op("to_int32", reduce.over[0]))


def _filled(c: KernelLowering, reduce: Reduce) -> Number:
    return Number(c.filled(reduce.body, reduce.over, reduce.guards, neutral(reduce.kind, reduce.body.dtype)))


def _named(side: str, reduce: Reduce, fields: Iterable[Number]) -> list[Number]:
    return [field.named(f"{side}_{name}") for name, field in zip(FIELDS[reduce.kind], fields, strict=True)]


def _learn(c: KernelLowering, reduce: Reduce, fields: Iterable[Number]) -> Expr:
    for number, field in enumerate(_named("row" if reduce.how == "across" else "col", reduce, fields)):
        c.lowered[reduce.with_field(number)] = field.expr
    return c.lowered[reduce]


def reduce_in_tile(c: KernelLowering, reduce: Reduce) -> Expr:
    return _learn(c, reduce, _of_tile(c, reduce))


def _of_tile(c: KernelLowering, reduce: Reduce, side: str = "row") -> list[Number]:
    """All of its values are in registers, so softmax and the variance can go over them twice."""
    kind, dtype, over = reduce.kind, reduce.body.dtype, reducing(int(reduce.how == "across"))
    if kind not in ("softmax", "moments"):
        values = _filled(c, reduce)
        parts = [values.named("values"), _place(reduce)] if kind in ("argmax", "argmin") else [values]
        return combined(kind, parts, over)
    mask, x = c.mask(reduce.over, reduce.guards), Number(c.value(reduce.body))

    def masked(value: Number, fill: Expr | None = None) -> Number:
        return Number(select(mask, value.expr, fill or constant(0, dtype)))

    if kind == "softmax":
        largest = over("fmax", masked(x, neutral(kind, dtype))).apply("fmax", lowest(dtype)).named(f"{side}_max")
        return [largest, over("sum", masked((x - largest).apply("fast_exp")))]
    if reduce.over == (c.kernel.col,) and not reduce.guards:
        length = Position(reduce.over[0].extent)
        count, divisor = Number(Full((), cast(length, dtype))), Number(length)
    else:
        count = over("sum", Number(cast(mask, dtype))).named("count")
        divisor = count.apply("fmax", 1)
    mean = (over("sum", masked(x)) / divisor).named("mean")
    centered = masked(x - mean).named("centered")
    return [mean, over("sum", centered * centered), count]


def _of_both(kind: Kind, first: Sequence[Number], second: Sequence[Number]) -> list[Number]:
    """The fields of a row from those of its two parts."""
    marks: list[Expr] = [Carried(Variable("part", field.expr.dtype), ONE) for field in first]

    def over(fold: Kind, value: Number) -> Number:
        sides = ({mark: field.expr for mark, field in zip(marks, side, strict=True)} for side in (first, second))
        left, right = (Number(rewrite(value.expr, lambda expr: expr, side)) for side in sides)
        return left.apply(FOLDS[fold], right)

    return combined(kind, list(map(Number, marks)), over)


def carries_of(c: KernelLowering, reduce: Reduce, scope: Poly, shares_max: bool = True) -> list[Carry]:
    """Each lane reduces the values that pass through it. With `shares_max`, a softmax has one maximum for a row."""
    kind, lanes = reduce.kind, reduce.axes | set([c.kernel.row] if reduce.how == "down" else reduce.over)
    firsts = initial(kind, reduce.body.dtype)
    is_shared = [kind == "softmax" and shares_max and not number for number in range(len(firsts))]
    prefix = "window" if reduce.how == "window" else "running"
    variables = [Variable(f"{prefix}_{name}", first.dtype) for name, first in zip(FIELDS[kind], firsts, strict=True)]
    state = [Number(Carried(variable, scope)) for variable in variables]
    is_valid = Number(c.mask(reduce.over, reduce.guards))
    value = Number(c.value(reduce.body)) if kind == "moments" else _filled(c, reduce)
    nexts = accumulated(kind, state, value, is_valid, _place(reduce), reducing(1) if shares_max else lambda _, x: x)
    return [
        Carry(variable, c.full(reduce.axes if shared else lanes, first), following.expr)
        for variable, first, following, shared in zip(variables, firsts, nexts, is_shared, strict=True)
    ]


def reduce_down_own_rows(c: KernelLowering, reduce: Reduce) -> Expr:
    """Over rows that are not the kernel's, in a loop that takes a tile of them at a time."""
    (axis,) = reduce.over
    counter = Axis(f"{axis.name}_start", axis.extent)
    rows = bind(axis, Lanes(Position(counter.poly), BLOCK_M, 0), masked=True)
    loop = loop_over(counter, 0, axis.extent, BLOCK_M, bindings=[rows])
    loop = loop.replace(carries=tuple(carries_of(c, reduce, loop.scope, shares_max=False)))
    parts = [Number(Final(loop, carry.variable)) for carry in loop.carries]
    return _learn(c, reduce, combined(reduce.kind, parts, reducing(0)))


def reduce_window(c: KernelLowering, reduce: Reduce) -> Expr:
    count = product(axis.extent for axis in reduce.over)
    is_nested = any(x.bound() and not x.axes.isdisjoint(reduce.over) for x in walk(reduce.body))  # others are hoisted
    is_small = count.is_constant and count.hint <= UNROLLED_TAPS and not is_nested
    is_short = reduce.over[-1].extent.is_constant and not (c.kernel.dots or is_nested)
    first, *others = (
        loop_over(axis, 0, axis.extent, unroll=is_small or (axis is reduce.over[-1] and is_short))
        for axis in reduce.over
    )
    (carry,) = carries_of(c, reduce, first.scope)
    return Final(nested(first.replace(carries=(carry,)), *others), carry.variable)


def scan_in_tile(c: KernelLowering, scan: Scan) -> Expr:
    if scan.kind == "sort":
        return named("ranked", Apply("sort_rows", (_scanned(c, scan),), scan.dtype))
    return named(f"cum{scan.kind}", TileScan(scan.kind, _scanned(c, scan)))


def _scanned(c: KernelLowering, scan: Scan) -> Expr:
    return named("values", c.filled(scan.body, [scan.over], (), neutral(scan.kind, scan.dtype)))


def scan_in_loop(c: KernelLowering, scan: Scan) -> Expr:
    variable, values = Variable("carry", scan.dtype), Number(_scanned(c, scan))
    before, name = Number(Carried(variable, c.row_scope)), "add" if scan.kind == "sum" else "mul"
    first = c.full(scan.body.axes - {scan.over}, neutral(scan.kind, scan.dtype))
    c.scans[scan] = Carry(variable, first, before.apply(name, reducing(1)(scan.kind, values)).expr)
    return named(f"cum{scan.kind}", before.apply(name, TileScan(scan.kind, values.expr)).expr)


def row_loops(c: KernelLowering, stores: list[Store], shares_max: bool, held: Binding | None = None) -> list[Expr]:
    """A loop along the rows for each reduction and each store, and then the stores of one value a row.

    `merge_loops` joins them into as few passes over the rows as their dependencies allow. They leave out the first
    columns if those are `held` in one tile.
    """
    col = c.kernel.col
    assert col
    counter = Axis("col_start", col.extent)
    lanes = bind(col, Lanes(Position(counter.poly), BLOCK_N, 1), masked=True)
    start = held.value.size if held and isinstance(held.value, Lanes) else 0

    def row_loop(carries: Iterable[Carry] = (), effects: Iterable[Expr] = ()) -> Loop:
        own, work = tuple(carries), tuple(effects)
        used = set(_carried_in(c.row_scope, (*own, *work), set()))
        scans = (carry for carry in c.scans.values() if carry.variable in used)
        loop = loop_over(counter, start, col.extent, BLOCK_N, scope=c.row_scope, bindings=[lanes])
        return loop.replace(carries=(*own, *scans), effects=work)

    loops: list[Expr] = []
    for reduce in dict.fromkeys(x.with_field(0) for x in c.kernel.across if isinstance(x, Reduce)):
        carries = carries_of(c, reduce, c.row_scope, shares_max)
        loop = row_loop(carries)
        loops += [] if held else [loop]  # else it runs where it is needed, after the held columns have been read
        parts = [Number(Final(loop, carry.variable)) for carry in carries]
        if reduce.kind == "softmax" and shares_max:
            fields = [parts[0], reducing(1)("sum", parts[1])]
        else:
            fields = combined(reduce.kind, parts, reducing(1))
        if held:
            first = _named("held", reduce, _of_tile(c, reduce.along(held.axis), "held"))
            fields = _of_both(reduce.kind, first, _named("rest", reduce, fields))
        _learn(c, reduce, fields)
    wide = [store for store in stores if col in store.axes]
    in_place = [store for store in wide if store.tensor in c.steps.in_place]
    loops += [row_loop(effects=[c.store(store)]) for store in wide if store not in in_place]
    # These come last, when nothing else needs the old values.
    last: list[Expr] = [row_loop(effects=map(c.store, in_place))] if in_place else []
    last += [c.store(store.substitute({col: held.target})) for store in wide] if held else []
    narrow = [c.store(store) for store in stores if store not in wide]
    return [*loops, *narrow, *[READ_FIRST] * c.gathers_what_it_overwrites(), *last]


def _carried_in(scope: Poly, exprs: Iterable[Expr], seen: set[Expr]) -> Iterator[Variable]:
    for expr in exprs:
        if expr not in seen and not expr.axes.isdisjoint(scope.axes):
            seen.add(expr)
            yield from [expr.variable] if isinstance(expr, Carried) else _carried_in(scope, expr.children, seen)

"""Lower a scan: one loop over its steps, or over chunks of them, which carries the states."""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Apply, Constant, Dot, Expr, cast, constant, substitute
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.recurrences import ChunkedRecurrence, Recurrence, State
from kernelpro.compiler.loops.ir import (
    BLOCK_M,
    Carried,
    Carry,
    Final,
    Lanes,
    ScanDown,
    TileDot,
    Variable,
    bind,
    integer,
    loop_over,
    new_scope,
    op,
    select,
)
from kernelpro.compiler.loops.matmul import dot_operand
from kernelpro.compiler.loops.reductions import reducing
from kernelpro.compiler.loops.values import KernelLowering


def _tile(c: KernelLowering, state: State, value: Expr) -> Expr:
    """A variable must keep its shape."""
    lowered, sides = cast(c.value(value), state.dtype), state.axes & {c.kernel.row, c.kernel.col}
    if isinstance(lowered, Constant):
        return c.full(sides, lowered)
    if sides and sides <= value.axes:
        return lowered
    zeros = c.full(sides, constant(0, state.dtype))
    return Apply("or" if state.dtype == torch.bool else "add", (zeros, lowered), state.dtype)


def over_steps(c: KernelLowering, recurrence: Recurrence) -> list[Expr]:
    """The loop, and then the stores of the last states."""
    step, scope, stores = recurrence.step, new_scope(), c.kernel.stores
    variables = {state: Variable(state.name, state.dtype) for state in recurrence.states}
    c.lowered.update((state, Carried(variable, scope)) for state, variable in variables.items())

    pairs = zip(recurrence.states, recurrence.firsts, recurrence.nexts, strict=True)
    carries = [Carry(variables[state], _tile(c, state, first), _tile(c, state, last)) for state, first, last in pairs]
    effects = [c.store(store) for store in stores if step in store.axes]
    loop = loop_over(step, 0, step.extent, scope=scope, carries=carries, effects=effects)
    c.lowered.update((state, Final(loop, variable)) for state, variable in variables.items())
    return [loop, *(c.store(store) for store in stores if step not in store.axes)]


def dot_of_state(c: KernelLowering, dot: Dot, channel: Axis) -> Expr:
    """The state's tile is the left operand as it is. The weights do not depend on the step, so they are hoisted."""
    assert c.kernel.col
    sides = zip(dot.operands(), (c.kernel.col, channel), ("operand", "weight"), strict=True)
    left, right = (dot_operand(c, substitute(x, {dot.inner: k.poly}), k, dot, name) for x, k, name in sides)
    return TileDot(left, right, None, dot.precision)


def over_chunks(c: KernelLowering, scan: ChunkedRecurrence) -> list[Expr]:
    """The decays between two steps are multiplied out, and never divided, so they may be anything."""
    row, step, scope = c.kernel.row, scan.step, new_scope()
    start, earlier, channel = (
        Axis("chunk_start", step.extent),
        Axis("earlier", step.extent),
        Axis("channel", row.extent),
    )
    variable, zero = Variable(scan.state.name, torch.float32), constant(0, torch.float32)
    state, size = Number(Carried(variable, scope)), integer(chunk_length(scan))

    def operand(name: str, value: Expr, *axes: Axis, fill: Expr = zero) -> Number:
        return Number(c.filled(value, axes, (), fill)).named(name)

    def dot(left: Number, right: Number, onto: Number | None = None) -> Number:
        first, second = (cast(x.expr, scan.operand_type) for x in (left, right))
        return Number(TileDot(first, second, onto.expr if onto else None, scan.precision))

    def running(kind: str, values: Number) -> Number:
        return Number(ScanDown(kind, values.expr))

    query = operand("query", substitute(scan.query, {row: channel.poly}), step, channel)
    key = operand("key", substitute(scan.key, {step: earlier.poly}), row, earlier)
    value = operand("value", scan.value, step)
    decay = operand("decay", scan.decay, step, fill=constant(1, torch.float32))
    between = running("prod", where(Number(op("gt", step, earlier)), decay, 1)).named("decay_between")
    is_last = Number(op("eq", step, op("sub", op("add", start, size), 1)))
    to_end = reducing(0)("sum", where(is_last, between, 0)).named("decay_to_end")
    # Triton 3.6 cannot compile a scan of a single column, so this comes from the first column of the square.
    first_decay = reducing(0)("sum", where(Number(op("eq", step, start)), decay, 0))
    from_start = reducing(1)("sum", where(Number(op("eq", earlier, start)), between, 0)) * first_decay
    scores = where(Number(op("ge", step, earlier)), dot(query, key) * between, 0).named("scores")
    # A matmul would spread a value that is not finite to the steps before it.
    nans = (value * 0).named("nans")
    before = dot(query, state) * from_start.named("decay_from_start") + running("sum", nans)
    c.lowered[scan.read] = dot(scores, where(nans.eq(0), value, 0), before.named("from_state")).named("read").expr
    following = dot(key * to_end, value, state * reducing(0)("prod", decay))
    lanes = [bind(axis, Lanes(integer(start), size, dim), masked=True) for axis, dim in ((step, 0), (earlier, 1))]
    lanes.append(bind(channel, Lanes(None, BLOCK_M, 1), masked=True))
    first = select(c.mask([row]), _tile(c, scan.state, scan.first), zero)
    effects = [c.store(store) for store in c.kernel.stores if step in store.axes]
    carries = [Carry(variable, first, following.expr)]
    loop = loop_over(start, 0, step.extent, size, scope=scope, bindings=lanes, carries=carries, effects=effects)
    c.lowered[scan.state] = Final(loop, variable)
    return [loop, *(c.store(store) for store in c.kernel.stores if step not in store.axes)]


def chunk_length(scan: ChunkedRecurrence) -> int:
    """tf32x3 holds two parts of each operand."""
    return 32 if scan.operand_type == torch.float32 else 64

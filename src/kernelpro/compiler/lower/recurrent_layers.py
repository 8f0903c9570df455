"""`nn.LSTM`, `nn.GRU` and `nn.RNN`: one matmul for the inputs of all steps, and then the recurrence.

A small layer is one kernel that keeps its weights and states on the chip. A larger one needs many programs for each
step. It takes a launch a step, so that no program waits for another, and all that is independent shares that launch:
both directions, or else all layers, each a step behind the one before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.chains import block_for
from kernelpro.compiler.ir.expr import Dot, Expr, Guards, Index, Position, Tensor, constant, open_guards, position
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, poly
from kernelpro.compiler.ir.kernel import Kernel, Store, TileAxis
from kernelpro.compiler.ir.recurrences import LaunchedRecurrence, Recurrence, State
from kernelpro.compiler.ir.traversal import guarded, within
from kernelpro.compiler.lower.context import Context, at, lowers, supported
from kernelpro.compiler.lower.indexing import clamped, concatenate, stack
from kernelpro.compiler.lower.matmul import MatmulConfig, matmul_config, matmul_operand

ON_CHIP_BYTES = 1 << 17  # of one layer's weights: half of a multiprocessor's registers
NONE = constant(0, torch.float32)

Gates = Sequence[Number]


def _lstm(from_input: Gates, from_hidden: Gates, hidden: Number, cell: Number) -> list[Number]:
    enter, forget, new, leave = (x + y for x, y in zip(from_input, from_hidden, strict=True))
    kept = forget.apply("sigmoid").named("forget_gate") * cell
    cell = (kept + enter.apply("sigmoid").named("input_gate") * new.apply("tanh").named("candidate")).named("new_cell")
    return [leave.apply("sigmoid").named("output_gate") * cell.apply("tanh"), cell]


def _gru(from_input: Gates, from_hidden: Gates, hidden: Number) -> list[Number]:
    reset = (from_input[0] + from_hidden[0]).apply("sigmoid").named("reset_gate")
    update = (from_input[1] + from_hidden[1]).apply("sigmoid").named("update_gate")
    new = (from_input[2] + reset * from_hidden[2]).apply("tanh").named("candidate")
    return [new + update * (hidden - new)]


@dataclass(frozen=True)
class Cell:
    gates: int
    states: tuple[str, ...]
    step: Callable[..., list[Number]]  # from both halves of the gates, and the states


CELLS = {
    "LSTM": Cell(4, ("hidden", "cell"), _lstm),
    "GRU": Cell(3, ("hidden",), _gru),
    "RNN_TANH": Cell(1, ("hidden",), lambda x, h, _: [(x[0] + h[0]).apply("tanh")]),
    "RNN_RELU": Cell(1, ("hidden",), lambda x, h, _: [(x[0] + h[0]).at_least(0)]),
}


@lowers("module")
def recurrent_layer(
    c: Context, layer: str, input: Tensor, hx: Sequence[Tensor], mode: str, batch_first: bool, directions: int,
    weights: Sequence[Tensor], has_biases: bool,
) -> list[Tensor]:  # fmt: skip
    """`weights` has, for each layer and direction, the matrices for the input and the state, and then their biases."""
    cell, each = CELLS[mode], 2 + 2 * has_biases
    layers = [weights[start : start + each] for start in range(0, len(weights), each)]
    supported(c.fusions.scans and layers and len(hx) in (0, len(cell.states)))
    supported({x.dtype for x in (input, *hx, *weights)} in ({torch.float32}, {torch.float16}, {torch.bfloat16}))
    time_dim = int(batch_first and len(input.shape) == 3)
    supported(ONE not in (input.shape[time_dim], input.shape[-1], layers[0][1].shape[1]))
    flops = 2 * (input.numel // input.shape[-1]).hint * sum(x.numel.hint for x in weights)
    how = matmul_config(c, input, layers[0][1], flops, may_use_tf32=False)
    supported(not how.in_library)
    run = _Layers(c, cell, how, input, time_dim, hx, layers, directions)
    together = len(layers) if directions == 1 and not run.fits_on_chip else directions
    lasts = []
    for first in range(0, len(layers), together):
        input, *states = run.of(input, first, together)
        lasts.append(states)
    return [input, *(x[0] if len(x) == 1 else concatenate(c, x, 0) for x in zip(*lasts, strict=True))]


class _Layers:
    """A kernel's batch is its lanes, each a layer or a direction. Its rows are the sequences."""

    def __init__(
        self, c: Context, cell: Cell, how: MatmulConfig, x: Tensor, time_dim: int, firsts: Sequence[Tensor],
        layers: Sequence[Sequence[Tensor]], directions: int,
    ) -> None:  # fmt: skip
        self.c, self.cell, self.how, self.time_dim = c, cell, how, time_dim
        self.firsts, self.layers, self.directions = firsts, layers, directions
        self.steps, self.width, self.dtype = x.shape[time_dim], layers[0][1].shape[1], x.dtype
        self.batch = x.shape[1 - time_dim : 2 - time_dim] if len(x.shape) == 3 else ()
        for first in firsts:
            supported(len(first.shape) == len(x.shape))
            for size, wanted in zip(first.shape, (poly(len(layers)), *self.batch, self.width), strict=True):
                c.sizes.equate(wanted, size)
        for number, layer in enumerate(layers):
            c.sizes.equate(layer[0].shape[1], x.shape[-1] if number < directions else self.width * directions)
            c.sizes.equate(self.width, layer[1].shape[1])
            for tensor in layer:
                c.sizes.equate(self.width * cell.gates, tensor.shape[0])
        # The tensor cores take no vector, so a single sequence gets a second row that is never stored.
        self.is_single = self.batch in ((), (ONE,))
        self.row = TileAxis("row", poly(2) if self.is_single else self.batch[0])
        self.col = TileAxis("col", self.width)
        self.rows = (ZERO if self.is_single else self.row.poly,) * len(self.batch)
        held = cell.gates * block_for(self.width.hint) ** 2 * how.operand_type.itemsize
        self.fits_on_chip = held * (1 + (how.precision == "tf32x3" and x.dtype == torch.float32)) <= ON_CHIP_BYTES

    def of(self, x: Tensor, first: int, count: int) -> list[Tensor]:
        """The outputs of `count` lanes at every step, and then their last states."""
        self.first, self.lane = first, Axis("direction" if self.directions > 1 else "layer", poly(count))
        self.is_staggered = count > self.directions
        layers = self.layers[first : first + count]
        self.projected = self._projected(x, layers[: self.directions])
        names = ("weight_hh", "bias_ih", "bias_hh")
        self.hidden_weights, *self.biases = map(self._stacked, names, list(zip(*layers, strict=True))[1:])
        return self._on_chip() if self.fits_on_chip else self._by_launches(layers)

    def _stacked(self, name: str, tensors: Sequence[Tensor]) -> Tensor:
        stacked = stack(self.c, tensors, 0)
        stacked.name, stacked.label = name, "pack"
        self.c.program.stored.update([stacked] * (len(tensors) > 1))
        return stacked

    def _dot(self, depth: Poly, operands: Callable[[Poly], tuple[Expr, Expr]], size: Poly) -> Dot:
        inner = Axis("k", depth)
        return Dot((), (), inner, *operands(inner.poly), self.how.operand_type, self.how.precision, size.hint)

    def _projected(self, x: Tensor, layers: Sequence[Sequence[Tensor]]) -> Tensor:
        """x @ weight_ih.T, with the directions and the gates as two more dimensions."""
        c, weights = self.c, self._stacked("weight_ih", [layer[0] for layer in layers])
        shape = (*x.shape[:-1], *weights.shape[:2])
        left = matmul_operand(c, x, [len(x.shape) - 1], self.how, weights.shape[1].hint)

        def product(i: Index) -> Dot:
            size = x.numel // x.shape[-1] * weights.shape[0] * weights.shape[1]
            return self._dot(x.shape[-1], lambda k: (left[(*i[:-2], k)], weights[(*i[-2:], k)]), size)

        projected = c.define(shape, product, torch.float32, "input_gates")
        projected.label = "input_gates"
        c.program.stored.add(projected)
        return projected

    def _at_time(self, time: Poly) -> Index:
        return (*self.rows, time) if self.time_dim else (time, *self.rows)

    def _gate(self, number: int) -> Poly:
        return self.width * number + self.col.poly

    def _products(self, left: Callable[[Poly], Expr], right: Callable[[Poly, Poly], Expr]) -> list[Number]:
        size = self.lane.extent * self.row.extent * self.width
        operands = (lambda k, n=n: (left(k), right(self._gate(n), k)) for n in range(self.cell.gates))
        return [Number(self._dot(self.width, pair, size)) for pair in operands]

    def _first_state(self, number: int, channel: Poly) -> Expr:
        index = position(self.lane) + self.first, *self.rows, channel
        return self.firsts[number][index] if self.firsts else NONE

    def _next_states(self, from_input: Gates, state: Callable[[int, Poly], Expr]) -> list[Expr]:
        lane = position(self.lane)
        halves = [from_input, self._products(lambda k: state(0, k), lambda n, k: self.hidden_weights[lane, n, k])]
        for side, bias in enumerate(self.biases):
            halves[side] = [x + at(bias, (lane, self._gate(n))) for n, x in enumerate(halves[side])]
        states = [Number(state(number, self.col.poly)) for number in range(len(self.cell.states))]
        hidden, *others = self.cell.step(*halves, *states)
        return [x.expr for x in (hidden.named("new_hidden"), *others)]

    def _in_direction(self, step: Axis) -> Poly:
        if self.directions == 1:
            return step.poly
        forwards, backwards = Position(step.poly), Position(self.steps - 1 - step.poly)
        return clamped(where(Number(Position(self.lane.poly)).eq(0), Number(forwards), backwards), self.steps)

    def _on_chip(self) -> list[Tensor]:
        step, lane, names = Axis("step", self.steps), position(self.lane), self.cell.states
        time = self._in_direction(step)
        self.c.sizes.require(self.width, "<=", block_for(self.width.hint))

        def state(number: int, channel: Poly) -> State:
            return State(names[number], number, torch.float32, (step.poly, lane, self.row.poly, channel))

        from_input = [at(self.projected, (*self._at_time(time), lane, self._gate(n))) for n in range(self.cell.gates)]
        nexts = self._next_states(from_input, state)
        states = tuple(state(number, self.col.poly) for number in range(len(names)))
        firsts = tuple(self._first_state(number, self.col.poly) for number in range(len(names)))
        results = [self._output(time, lane, nexts[0], ()), *map(self._last, names, states)]
        return self._kernel(results, [], Recurrence(step, states, firsts, tuple(nexts), self.dtype, self.row.extent))

    def _by_launches(self, layers: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Each state has two buffers, which the launches write in turn."""
        lane, names, last_lane = position(self.lane), self.cell.states, self.lane.extent - 1
        step = Axis("step", self.steps + last_lane if self.is_staggered else self.steps)
        done = step.poly - lane if self.is_staggered else step.poly  # of this lane's steps
        time = done if self.is_staggered else self._in_direction(step)
        is_active = open_guards([done, self.steps - 1 - done])
        shape = (poly(2), self.lane.extent, self.row.extent, self.width)
        buffers = [self._memory(f"{name}_buffers", shape, torch.float32) for name in names]

        def earlier(number: int, lane: Poly, channel: Poly) -> Expr:
            return buffers[number][(step.poly + 1) % 2, lane, self.row.poly, channel]

        def state(number: int, channel: Poly) -> Expr:
            return within([done - 1], earlier(number, lane, channel), self._first_state(number, channel))

        gates = [
            (*self._at_time(time), ZERO if self.is_staggered else lane, self._gate(n)) for n in range(self.cell.gates)
        ]
        from_input = [at(self.projected, index) for index in gates]
        if self.is_staggered:
            weights = self._stacked("weight_ih", [layer[0] for layer in layers[1:]])
            deeper = self._products(
                lambda k: within([lane - 1], earlier(0, lane - 1, k), NONE),
                lambda n, k: within([lane - 1], at(weights, (lane - 1, n, k)).expr, NONE),
            )
            in_first = (within([lane * -1], guarded(x.expr, is_active), NONE) for x in from_input)
            from_input = [x + y for x, y in zip(deeper, in_first, strict=True)]
        nexts = self._next_states(from_input, state)
        index = step.poly % 2, lane, self.row.poly, self.col.poly
        carried = [Store(buffer, index, x, is_active) for buffer, x in zip(buffers, nexts, strict=True)]
        output = self._output(time, ZERO, nexts[0], (*is_active, lane - last_lane))
        output = output if self.is_staggered else self._output(time, lane, nexts[0], ())
        lasts = [self._last(*pair, (done + 1 - self.steps, *is_active)) for pair in zip(names, nexts, strict=True)]
        return self._kernel([output, *lasts], carried, LaunchedRecurrence(step))

    def _memory(self, name: str, shape: Index, dtype: torch.dtype) -> Tensor:
        return Tensor(name, shape, dtype, tuple(range(len(shape))), label="recurrence", layer=self.c.op.layer)

    def _store(self, tensor: Tensor, index: Index, value: Expr, guards: Guards) -> Store:
        if self.is_single:  # the address needs the row, for the mask to have its shape
            index, guards = (*index[:-1], index[-1] + self.row.poly), (*guards, self.row.poly * -1)
        return Store(tensor, index, value, open_guards(guards))

    def _output(self, time: Poly, direction: Poly, value: Expr, guards: Guards) -> Store:
        shape = (
            *((*self.batch, self.steps) if self.time_dim else (self.steps, *self.batch)),
            self.width * self.directions,
        )
        output = self._memory("output", shape, self.dtype)
        output.order = (1, 0, 2) if self.time_dim else output.order  # as in PyTorch
        return self._store(output, (*self._at_time(time), direction * self.width + self.col.poly), value, guards)

    def _last(self, name: str, value: Expr, guards: Guards = ()) -> Store:
        last = self._memory(f"last_{name}", (self.lane.extent, *self.batch, self.width), self.dtype)
        return self._store(last, (position(self.lane), *self.rows, self.col.poly), value, guards)

    def _kernel(
        self, results: list[Store], carried: list[Store], recurrence: Recurrence | LaunchedRecurrence
    ) -> list[Tensor]:
        batch = (self.lane,) * (self.lane.extent is not ONE)
        stores = (*results, *carried)
        kernel = Kernel(self.row, self.col, stores, batch, whole_rows=not carried, recurrence=recurrence)
        given = tuple(x for x in kernel.inputs if x not in kernel.outputs)
        for store in (*carried, *results):
            store.tensor.made_from = given if store in carried else tuple(kernel.inputs)
            self.c.program.scans[self.c.add(store.tensor)] = kernel
        return [store.tensor for store in results]

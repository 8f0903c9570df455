"""Lower a scan: one loop over the steps, which carries the states and stores what each step collects."""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Apply, Constant, Expr, cast, constant
from kernelpro.compiler.ir.recurrences import Recurrence, State
from kernelpro.compiler.loops.ir import Carried, Carry, Final, Variable, loop_over, new_scope
from kernelpro.compiler.loops.values import KernelLowering


def over_steps(c: KernelLowering, recurrence: Recurrence) -> list[Expr]:
    """The loop, and then the stores of the last states."""
    step, scope, stores = recurrence.step, new_scope(), c.kernel.stores
    variables = {state: Variable(state.name, state.dtype) for state in recurrence.states}
    c.lowered.update((state, Carried(variable, scope)) for state, variable in variables.items())

    def tile(state: State, value: Expr) -> Expr:
        """A variable must keep its shape."""
        lowered = cast(c.value(value), state.dtype)
        if isinstance(lowered, Constant):
            return c.full(state.axes, lowered)
        if state.axes - {step} and state.axes - {step} <= value.axes:
            return lowered
        zeros = c.full(state.axes, constant(0, state.dtype))
        return Apply("or" if state.dtype == torch.bool else "add", (zeros, lowered), state.dtype)

    pairs = zip(recurrence.states, recurrence.firsts, recurrence.nexts, strict=True)
    carries = [Carry(variables[state], tile(state, first), tile(state, last)) for state, first, last in pairs]
    effects = [c.store(store) for store in stores if step in store.axes]
    loop = loop_over(step, 0, step.extent, scope=scope, carries=carries, effects=effects)
    c.lowered.update((state, Final(loop, variable)) for state, variable in variables.items())
    return [loop, *(c.store(store) for store in stores if step not in store.axes)]

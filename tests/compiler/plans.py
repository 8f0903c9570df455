"""Plans for tests of moves."""

from dataclasses import replace

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.compiler.tuning.moves import MOVES
from kernelpro.compiler.tuning.schedules import is_valid


def moved(op, *names):
    """The first plan after these schedule moves."""
    schedules, target = op.builder.build(Plan()).schedules, op.builder.target
    for move in (move for name in names for move in MOVES if move.name == name):
        for key, kernel in op.builder.kernels(Structure()).items():
            options = (x for x in move.on_schedule(kernel, schedules[key], target) if is_valid(kernel, x, target))
            schedules[key] = next(options, schedules[key])
    return Plan(schedules=schedules)


def with_matmuls(op, **changes):
    """The first plan, with these changes to the schedule of each matmul and convolution."""
    schedules = op.builder.build(Plan()).schedules
    return Plan(schedules={key: replace(x, **changes) if x.block_k else x for key, x in schedules.items()})

"""A step along K for each of a kernel's matmuls. The schedule gives that of the longest, and the others follow."""

from __future__ import annotations

from math import prod

from kernelpro.compiler.ir.expr import Dot
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.loops.ir import BLOCK_K, Builtin

LONGEST_STEP = 256


def main_dot(kernel: Kernel) -> Dot:
    return max(kernel.dots, key=lambda dot: prod(axis.extent.hint for axis in dot.bound()))


def shortest_step(dot: Dot) -> int:
    """What one instruction of the tensor cores takes."""
    return 32 if dot.operand_type.itemsize == 1 else 16


def longest_step(dot: Dot) -> int:
    return min(LONGEST_STEP, max(shortest_step(dot), 1 << (dot.inner.extent.hint - 1).bit_length()))


def _kind(dot: Dot) -> tuple[int, int]:
    return dot.operand_type.itemsize, longest_step(dot)


def k_blocks(kernel: Kernel) -> dict[Dot, Builtin]:
    """Matmuls that could share a loop have the same one."""
    if kernel.has_weights_on_chip:
        return {}
    if not kernel.dots or kernel.chains:
        return dict.fromkeys(kernel.dots, BLOCK_K)
    kinds = list(dict.fromkeys(map(_kind, [main_dot(kernel), *kernel.dots])))
    blocks = [BLOCK_K, *(Builtin(f"{BLOCK_K.name}_{number}") for number in range(2, len(kinds) + 1))]
    return {dot: blocks[kinds.index(_kind(dot))] for dot in kernel.dots}


def takes_one_step(kernel: Kernel, dot: Dot, schedule: Schedule) -> bool:
    """Whether a convolution that a loop repeats has a sum that is known to fit one step."""
    is_repeated = not dot.axes.isdisjoint([*kernel.looped_phases, *(x for loop in kernel.windows for x in loop.over)])
    is_short = dot.inner.extent.is_constant and dot.inner.extent.hint <= k_step(kernel, dot, schedule.block_k)
    needs_loop = dot.taps or kernel.along_k or schedule.chained or schedule.for_many_tokens
    is_matrix = bool(kernel.col) and kernel.row in dot.left.axes and kernel.col in dot.right.axes
    return is_repeated and is_short and is_matrix and not needs_loop and dot.precision in ("tf32", "tf32x3", "ieee")


def k_step(kernel: Kernel, dot: Dot, block_k: int) -> int:
    """As many bytes as the main matmul's step, unless the sum is shorter."""
    main = main_dot(kernel)
    if kernel.chains or _kind(dot) == _kind(main):
        return block_k
    step = block_k * main.operand_type.itemsize // dot.operand_type.itemsize
    return max(shortest_step(dot), min(step, longest_step(dot)))

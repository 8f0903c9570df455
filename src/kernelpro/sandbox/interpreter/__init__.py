"""Run Triton kernels on CPU tensors, with the results that an NVIDIA GPU would give.

Triton's own interpreter is silently wrong for bf16, fp8, TF32, NaN in `maximum` and `a and b` on blocks, and has no
libdevice. This package keeps its NumPy builder as a base and replaces the rest. Kernels stay ordinary `JITFunction`s,
so the same object can be interpreted and compiled.
"""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpro.intercept.errors import FailedAssertion, IllegalAccess
from kernelpro.intercept.hooks import AUTOTUNE_TRIAL, LAUNCH, Onward
from kernelpro.intercept.patching import patch
from kernelpro.problem.blame import first_line
from kernelpro.sandbox.interpreter.batches import run_in_batches
from kernelpro.sandbox.interpreter.builder import (
    BUILDER,
    SEMANTIC,
    NotInterpretable,
    OutOfSteps,
)
from kernelpro.sandbox.interpreter.cuda import interpreting_cuda
from kernelpro.sandbox.interpreter.language import as_python, interpreted_language
from kernelpro.sandbox.interpreter.races import Accesses

__all__ = [
    "FailedAssertion",
    "IllegalAccess",
    "NotInterpretable",
    "Order",
    "OutOfSteps",
    "Report",
    "install",
    "interpreting",
    "interpreting_cuda",
    "steps_taken",
]

# A GPU promises no order between programs. In the last of these, none sees what another has stored.
Order = Literal["forwards", "backwards", "concurrently"]
STEPS_PER_LAUNCH = 50


@dataclass
class Report:
    steps: int = 0
    conflict: str | None = None  # two programs of a launch touched one element, and not both only to read it
    branches: tuple[tuple[int, int, bool], ...] = ()  # the lines under each run-time `if`, and whether they were run
    loop_steps: tuple[tuple[int, int], ...] = ()  # the line of each loop that was reached, and its most steps


def install(compile_only: Callable[..., object] | None = None, in_batches: bool = False) -> ExitStack:
    """From now on, interpret launches on CPU tensors. `with install():` undoes it at the end of the block.

    `compile_only` takes a kernel and a launch's arguments. If that passes where the interpreter raises, the fault is
    the interpreter's. `in_batches` is faster, and looks for no races.
    """

    def run(onward: Onward, kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        tensors = _tensors_in((args, kwargs))
        if warmup or any(tensor.untyped_storage().device.type != "cpu" for tensor in tensors):
            return onward(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        try:
            return _launch(kernel, grid, args, kwargs, tensors, in_batches)
        except (AssertionError, MemoryError):  # such as a device-side assertion
            raise
        except Exception as error:
            if compile_only and _passes(partial(compile_only, kernel, *args, grid=grid, **kwargs)):
                raise NotInterpretable(f"it compiles, but the interpreter raised {first_line(error)}") from None
            raise

    undo = ExitStack()
    undo.enter_context(LAUNCH.listening(run))
    patch(undo, stock, "InterpretedFunction", JITFunction)
    undo.enter_context(AUTOTUNE_TRIAL.listening(lambda *args, **kwargs: [1.0] * 3))  # a tie, so the first config wins
    # Assigning the knob would also set TRITON_INTERPRET for every child process.
    knobs = vars(triton.knobs.runtime)
    if "interpret" not in knobs:
        knobs["interpret"] = True
        undo.callback(knobs.pop, "interpret")
    return undo


def _passes(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except Exception:
        return False
    return True


@contextmanager
def interpreting(order: Order = "forwards", exact_matmuls: bool = False, steps: float = math.inf) -> Iterator[Report]:
    """The report is filled in at the end. With `exact_matmuls`, tl.dot keeps the bits that tensor cores drop."""
    report, before = Report(), BUILDER.steps
    BUILDER.order, BUILDER.exact_matmuls, BUILDER.step_limit = order, exact_matmuls, before + steps
    BUILDER.conflict, BUILDER.branches, BUILDER.loop_steps = None, {}, {}
    try:
        yield report
    finally:
        BUILDER.order, BUILDER.exact_matmuls, BUILDER.step_limit = "forwards", False, math.inf
        report.steps, report.conflict = BUILDER.steps - before, BUILDER.conflict
        report.branches = tuple((*lines, was_run) for lines, was_run in BUILDER.branches.items())
        report.loop_steps = tuple(BUILDER.loop_steps.items())


def steps_taken() -> int:
    return BUILDER.steps


def _waits(kernel: JITFunction) -> tuple[bool, bool]:
    """Whether it, or a function that it calls, has a `while` loop, and reads an atomic or a volatile value."""
    if "_waits" not in vars(kernel):
        nodes = list(ast.walk(kernel.parse()))
        statements = [node.value for node in nodes if isinstance(node, ast.Expr)]
        calls = [(node, ast.unparse(node.func)) for node in nodes if isinstance(node, ast.Call)]
        uses_atomic = "volatile" in kernel.src or any("atomic_" in name and x not in statements for x, name in calls)
        kernel._waits = any(isinstance(node, ast.While) for node in nodes), uses_atomic
        callees = [kernel.fn.__globals__.get(name) for _, name in calls]
        found = [kernel._waits, *(_waits(callee) for callee in callees if isinstance(callee, JITFunction))]
        kernel._waits = tuple(map(any, zip(*found, strict=True)))
    return kernel._waits


def _tensors_in(arguments: Any) -> list[torch.Tensor]:
    bases = [
        leaf.base if isinstance(leaf, TensorWrapper | TensorDescriptor) else leaf for leaf in tree_leaves(arguments)
    ]
    return [base for base in bases if isinstance(base, torch.Tensor)]


def _launch(
    kernel: JITFunction,
    grid: Any,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[torch.Tensor],
    in_batches: bool = False,
) -> None:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names})
    bound.apply_defaults()
    sizes = [int(size) for size in (*(grid(dict(bound.arguments)) if callable(grid) else grid), 1, 1)][:3]
    BUILDER.begin_launch(sizes, tensors, bool(kwargs.get("debug", kernel.debug)))
    BUILDER.spend(STEPS_PER_LAUNCH)
    has_while, synchronises = _waits(kernel)
    BUILDER.accesses = accesses = None
    if math.prod(sizes) > 1 and not synchronises and not in_batches:
        named = [(name, tensor) for name, value in bound.arguments.items() for tensor in _tensors_in(value)]
        BUILDER.accesses = accesses = Accesses(named, concurrent=BUILDER.order == "concurrently")
    step = -1 if BUILDER.order == "backwards" and not (has_while and synchronises) else 1
    function = as_python(kernel)
    with (
        interpreted_language(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        numpy.errstate(all="ignore"),
    ):
        values = [_argument(parameter, bound.arguments[parameter.name]) for parameter in kernel.params]
        done = run_in_batches(lambda: function(*values), sizes) if in_batches and not has_while else 0
        programs = itertools.product(*(range(size)[::step] for size in reversed(sizes)))
        for z, y, x in itertools.islice(programs, done, None):
            BUILDER.grid_idx, before = (x, y, z), BUILDER.steps
            try:
                function(*values)
            except OutOfSteps as error:
                error.steps_in_while_loop = (BUILDER.steps - before) * has_while
                raise
            if accesses:
                accesses.end_program(x + sizes[0] * (y + sizes[1] * z))
    if accesses:
        accesses.end_launch()
        BUILDER.conflict = BUILDER.conflict or (accesses.conflict and f"in {kernel.__name__}, {accesses.conflict}")


def _argument(parameter: Any, value: Any) -> Any:
    if parameter.is_constexpr:
        return value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, int | float) and parameter.annotation_type:
        return SEMANTIC.scalar_constant(value, tl.str_to_ty(parameter.annotation_type, None))
    return _runtime_value(value)


def _runtime_value(value: Any) -> Any:
    if isinstance(value, bool):
        return SEMANTIC.to_tensor(value)
    if isinstance(value, int):
        fits = [dtype for dtype in (tl.int32, tl.int64) if abs(value + 0.5) < 2 ** (dtype.int_bitwidth - 1)]
        return SEMANTIC.scalar_constant(value, fits[0] if fits else tl.uint64)
    if isinstance(value, float):
        return tl.tensor(BUILDER.get_fp32(value), tl.float32)  # as a constant, -0.0 would lose its sign
    if isinstance(value, tuple):
        items = map(_runtime_value, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return stock._implicit_cvt(value)

"""Run Triton kernels on CPU tensors, with the results that an NVIDIA GPU would give.

Triton's own interpreter is silently wrong for bf16, fp8, TF32, NaN in `maximum` and `a and b` on blocks, and has no
libdevice. This package keeps its NumPy builder as a base and replaces the rest. Kernels stay ordinary `JITFunction`s,
so the same object can be interpreted and compiled.
"""

from __future__ import annotations

import itertools
import re
import traceback
from contextlib import ExitStack
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter as stock
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpro.sandbox.interpreter.builder import BUILDER, SEMANTIC, IllegalAccess, Unsupported
from kernelpro.sandbox.interpreter.language import as_python, interpreted_language
from kernelpro.sandbox.patching import patch

__all__ = [
    "IllegalAccess",
    "Unsupported",
    "install",
    "multiply_exactly",
    "run_programs_backwards",
    "was_in_finite_launch",
]


def install() -> ExitStack:
    """From now on, interpret launches on CPU tensors. `with install():` undoes it at the end of the block."""
    compiled_run = JITFunction.run

    def run(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        tensors = _tensors_in((args, kwargs))
        if warmup or any(tensor.untyped_storage().device.type != "cpu" for tensor in tensors):
            return compiled_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        return _launch(kernel, grid, args, kwargs, tensors)

    undo = ExitStack()
    patch(undo, JITFunction, "run", run)
    patch(undo, stock, "InterpretedFunction", JITFunction)
    patch(undo, Autotuner, "_bench", lambda *args, **kwargs: [1.0, 1.0, 1.0])  # a tie, so the first config wins
    # Assigning the knob would also set TRITON_INTERPRET for every child process.
    knobs = vars(triton.knobs.runtime)
    if "interpret" not in knobs:
        knobs["interpret"] = True
        undo.callback(knobs.pop, "interpret")
    return undo


def run_programs_backwards(backwards: bool) -> None:
    """A GPU promises no order between programs; a kernel that relies on one gives another answer in reverse."""
    BUILDER.backwards = backwards


def multiply_exactly(exactly: bool) -> None:
    """Keep the bits that tensor cores drop from a float32 operand."""
    BUILDER.exact_products = exactly


def was_in_finite_launch(interruption: BaseException) -> bool:
    """Whether it came from inside a kernel that has no `while` loop, and so would have finished."""
    launches = [frame for frame, _ in traceback.walk_tb(interruption.__traceback__) if frame.f_code is _launch.__code__]
    return bool(launches) and not _has_while(launches[0].f_locals["kernel"])


def _has_while(kernel: JITFunction) -> bool:
    return bool(re.search(r"^\s*while\b", kernel.src, re.MULTILINE))


def _tensors_in(arguments: Any) -> list[torch.Tensor]:
    bases = [
        leaf.base if isinstance(leaf, TensorWrapper | TensorDescriptor) else leaf for leaf in tree_leaves(arguments)
    ]
    return [base for base in bases if isinstance(base, torch.Tensor)]


def _launch(kernel: JITFunction, grid: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> None:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in kernel.arg_names})
    bound.apply_defaults()
    sizes = [int(size) for size in (*(grid(dict(bound.arguments)) if callable(grid) else grid), 1, 1)][:3]
    BUILDER.begin_launch(sizes, tensors)
    may_wait_for_others = _has_while(kernel)
    step = -1 if BUILDER.backwards and not may_wait_for_others else 1
    function = as_python(kernel)
    with (
        interpreted_language(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        numpy.errstate(all="ignore"),
    ):
        values = [_argument(parameter, bound.arguments[parameter.name]) for parameter in kernel.params]
        for z, y, x in itertools.product(*(range(size)[::step] for size in reversed(sizes))):
            BUILDER.grid_idx = (x, y, z)
            function(*values)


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
        return SEMANTIC.scalar_constant(value, tl.float32)
    if isinstance(value, tuple):
        items = map(_runtime_value, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return stock._implicit_cvt(value)

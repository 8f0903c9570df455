"""One forward in the tensor IR."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils._pytree import tree_leaves

from kernelpro.compiler.ir.expr import (
    Expr,
    Index,
    Tensor,
)
from kernelpro.compiler.ir.index import Atom, Axis, Poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Fusions
from kernelpro.compiler.ir.sizes import Sizes
from kernelpro.compiler.ir.traversal import tensors_read
from kernelpro.compiler.ir.windows import ImplicitGemm
from kernelpro.hardware.features import Features
from kernelpro.problem.graph import Graph, Value


@dataclass(frozen=True)
class Softmax:
    """Its weights are exp(scores - peak) * scale."""

    scores: Tensor
    dim: int
    peak: Tensor
    scale: Tensor
    empty_is_zero: bool  # where all scores are -inf; else the weights are NaN
    sink: Tensor | None = None  # one more score in each row, which the peak and the scale include
    has_logsumexp: bool = False  # the forward takes that of the same scores later


@dataclass
class Program:
    """One forward in the IR."""

    graph: Graph
    sizes: Sizes
    features: Features
    fusions: Fusions
    lacking: set[str] = field(default_factory=set)  # the features for want of which an op was left to PyTorch
    tensors: list[Tensor] = field(default_factory=list)  # each after those it is made from
    stored: set[Tensor] = field(default_factory=set)  # definitions that must not be inlined
    packed: set[Tensor] = field(default_factory=set)  # those laid out for the matmul that reads them
    # For the stored input of a matmul: whether all that read it would rather work it out themselves.
    prologues: dict[Tensor, bool] = field(default_factory=dict)
    stepped: set[Tensor] = field(default_factory=set)  # floats that jump with their operands, as `floor` does
    matmuls: dict[str, int] = field(default_factory=dict)  # the FLOPs of each kind of matmul
    fixed_sizes: set[Poly] = field(default_factory=set)  # worth compiling in although they are not a weight's
    # Each matmul as one `Dot`, for a loop over the given axis.
    contractions: dict[Tensor, Callable[[Index, Axis], Expr]] = field(default_factory=dict)
    convolutions: dict[Tensor, ImplicitGemm] = field(default_factory=dict)
    softmaxes: dict[Tensor, Softmax] = field(default_factory=dict)
    wide: dict[Tensor, Poly] = field(default_factory=dict)  # the width of each that is to exist only in chunks of rows
    early: set[Tensor] = field(default_factory=set)  # gradients that the forward works out
    scans: dict[Tensor, Kernel] = field(
        default_factory=dict
    )  # the kernel that writes each result of a scan, or an inverse
    effects: set[Tensor] = field(default_factory=set)  # one for each call that returns nothing, such as an assertion
    checked: set[Tensor] = field(default_factory=set)  # library results whose shapes only the call itself can tell
    meanings: dict[Poly, str] = field(default_factory=dict)  # of sizes, such as "channels"
    size_variables: dict[Atom, str] = field(default_factory=dict)  # what the user's code calls them
    result: Any = None
    assigned: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[Value, Tensor] = field(default_factory=dict)  # the tensors in `result`
    cotangents: dict[Value, Tensor] = field(default_factory=dict)  # the gradients that autograd hands in, by output
    gradients: dict[str, Tensor] = field(default_factory=dict)  # of inputs and weights


class CannotLower(Exception):
    """The graph as a whole has no form in the IR."""


def returned(program: Program) -> list[Tensor]:
    leaves = tree_leaves((program.result, program.assigned, program.gradients))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def sources(tensor: Tensor) -> list[Tensor]:
    """What a tensor is made from."""
    if tensor.body is not None:
        return tensors_read(tensor.body)
    return tensor.call.tensors if tensor.call else list(tensor.made_from)


def live_tensors(program: Program) -> list[Tensor]:
    live = {*returned(program), *program.effects, *program.checked}
    live.update(x for x in program.tensors if x.replaces and x.text)
    live.update(x for x in program.tensors if x.call and not x.is_view and _sizes_are_used(program, x))
    for tensor in reversed(program.tensors):
        if tensor in live:
            live.update(sources(tensor), tensor.call.tensors if tensor.call else ())
    return [tensor for tensor in program.tensors if tensor in live]


def _sizes_are_used(program: Program, tensor: Tensor) -> bool:
    """A library result of unknown shape may be needed for that shape alone."""
    return any(symbol.origin == tensor.origin != "" for size in tensor.shape for symbol in program.sizes.needs(size))

"""Other ways to do the reference's arithmetic, as dispatch modes: in float64, in TF32, with other decisions.

A *decision* is an op whose result jumps: a comparison, a rounding to an integer, a top-k, a random draw. A right kernel
may decide otherwise where the operand is within rounding error of the jump, so decisions can be recorded in one run,
then replayed or nudged in another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from kernelpro.intercept.internals import TorchDispatchMode
from kernelpro.intercept.torch_calls import tensors_in
from kernelpro.sandbox.verify.leaves import WHOLE_ELEMENTS, sample

Kind = Literal["select", "compare", "round", "draw"]

MATMULS = {
    "mm": (0, 1),
    "bmm": (0, 1),
    "addmm": (1, 2),
    "baddbmm": (1, 2),
    "addbmm": (1, 2),
    "_addmm_activation": (1, 2),
}
MATMULS |= {"_grouped_mm": (0, 1), "mv": (0, 1), "addmv": (1, 2), "dot": (0, 1)}
CONVOLUTIONS = {"convolution": (0, 1), "_convolution": (0, 1), "convolution_backward": (0, 1, 2)}
FUSED_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": (0, 1, 2),
    "_scaled_dot_product_efficient_attention": (0, 1, 2),
}
# At a NaN, the vectorised CPU loops of these ops take the other branch than their scalar loops do.
BRANCHING_GRADIENTS = {f"{name}_backward" for name in ("elu", "hardswish", "hardtanh", "hardshrink", "softshrink")}
SELECTIONS = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "cummax", "cummin"}
COMPARISONS = {"gt", "ge", "lt", "le", "hardshrink", "threshold", "heaviside", "bucketize"}
ROUNDINGS = {"round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "floor_divide", "remainder", "fmod"}
MOVES = {"_to_copy", "copy", "clone", "cat", "stack", "index", "index_select", "gather", "embedding", "_unsafe_view"}


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__.removesuffix("_")


def is_real(value: Any) -> bool:
    """fp8 is left out: casting to it is a decision, not a rounding error."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64, copy=True) if is_real(tensor) else tensor.clone()


def decision_kind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind | None:
    name = name_of(op)
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name and "rnn" not in name:
        return "draw"
    if not args or not is_real(args[0]) or not args[0].numel():
        return None
    if name in SELECTIONS and (name.startswith("arg") or len(op._schema.returns) == 2):
        return "select"
    target = kwargs.get("dtype") if name == "_to_copy" else None
    if name in ROUNDINGS or (target not in (None, torch.bool) and not is_real(torch.empty(0, dtype=target))):
        return "round"
    return "compare" if name in COMPARISONS else None


@dataclass(frozen=True)
class Decision:
    kind: Kind
    name: str
    operand: torch.Tensor | None  # a sample of the first argument
    results: list[torch.Tensor] | None  # None if they are too large to keep
    ordered_ties: bool  # PyTorch documents which of two equal values is chosen


class Trace(TorchDispatchMode):
    """Records a run."""

    def __init__(self, look_for_infinities: bool = False) -> None:
        super().__init__()
        self.ops: list[str] = []
        self.decisions: list[Decision] = []
        self.coarsest_eps = 0.0  # of the types that anything was computed in
        self.sums_infinity = False
        self.product_overflows = False
        self.look_for_infinities = look_for_infinities
        self._rounded: set[StorageWeakRef] = set()

    def is_rounded(self, tensor: torch.Tensor) -> bool:
        """Whether these integers come from floats."""
        return tensor.layout == torch.strided and StorageWeakRef(tensor.untyped_storage()) in self._rounded

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        kind = decision_kind(op, args, kwargs)
        operand = sample(args[0]) if kind and kind != "draw" else None
        result = op(*args, **kwargs)
        results = tensors_in(result)
        self.ops.append(name)
        if kind:
            keep = kind == "draw" or results[-1].numel() <= WHOLE_ELEMENTS
            ordered_ties = name not in ("topk", "sort", "kthvalue", "median") or bool(kwargs.get("stable"))
            self.decisions.append(
                Decision(kind, name, operand, [r.clone() for r in results] if keep else None, ordered_ties)
            )
        if kind == "round" or (name == "copy" and is_real(args[1])) or any(map(self.is_rounded, tensors_in(args))):
            self._rounded.update(StorageWeakRef(r.untyped_storage()) for r in results if not is_real(r))
        if not op.is_view and name not in MOVES and (reals := list(filter(is_real, results))):
            self.coarsest_eps = max(self.coarsest_eps, torch.finfo(reals[0].dtype).eps)
            if name in ("prod", "cumprod") and is_real(args[0]) and args[0].numel() and not op._schema.is_mutable:
                self.product_overflows |= _can_overflow(args[0], _axis(op, args, kwargs))
            if self.look_for_infinities and torch.Tag.pointwise not in op.tags and adds_up(name):
                self.sums_infinity |= any(bool(tensor.isinf().any()) for tensor in reals)
                self.sums_infinity |= "attention" in name and any(bool(t.isinf().any()) for t in args[:3])
        return result


def _can_overflow(factors: torch.Tensor, axis: int | None) -> bool:
    """Whether some adjacent factors overflow. A GPU multiplies such runs first; the CPU goes in order, in float64."""
    factors, axis = (factors.flatten(), 0) if axis is None else (factors, axis)
    logs = factors.float().abs().log2().nan_to_num(0, 0, 0).cumsum(axis)
    return bool((logs - logs.cummin(axis).values.clamp(max=0)).max() >= 128)


def adds_up(name: str) -> bool:
    return name in MATMULS | CONVOLUTIONS or any(
        part in name for part in ("sum", "mean", "avg", "norm", "prod", "attention")
    )


class _Float64(TorchDispatchMode):
    def __init__(self, original_types: Mapping[int, torch.dtype]) -> None:
        super().__init__()
        self.original_types = original_types

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if (dtype := kwargs.get("dtype")) in (torch.float32, torch.float16, torch.bfloat16):
            if name_of(op) == "_to_copy" and self.original_types.get(args[0].untyped_storage().data_ptr()) == dtype:
                return args[0]  # `x.float()` is x itself in the real run, and may be written to
            kwargs["dtype"] = torch.float64
        if not op.is_view:
            written = int(op._schema.is_mutable)
            rest = tree_map_only(torch.Tensor, lambda t: t.double() if is_real(t) else t, args[written:])
            args = (*args[:written], *rest)
        return _grouped_mm(*[*args, kwargs.get("offs")][:3]) if name_of(op) == "_grouped_mm" else op(*args, **kwargs)


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
    """PyTorch has none for float64. It leaves what lies behind the last group unwritten, which is 0 here."""
    if ends is None:
        return left @ right
    groups = [slice(*pair) for pair in pairwise([0, *ends.tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    if left.ndim == 3:
        return _grouped_mm(right.mT, left.mT, ends).mT
    result = left.new_zeros(len(left), right.shape[-1])
    for group, matrix in zip(groups, right, strict=True):
        result[group] = left[group] @ matrix
    return result


@contextmanager
def in_float64(original_types: Mapping[int, torch.dtype]) -> Iterator[None]:
    """Overrides `.float()` and `dtype=` in the user's code. Autocast leaves float64 alone by itself."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64(original_types):
            yield
    finally:
        torch.set_default_dtype(default)


def to_tf32(tensor: torch.Tensor, rounded: bool = False) -> torch.Tensor:
    """Truncated, as `tl.dot` does, or rounded, as cuBLAS does."""
    if tensor.dtype != torch.float32:
        return tensor
    narrowed = ((tensor.view(torch.int32) + (0x1000 if rounded else 0)) & -0x2000).view(torch.float32)
    return torch.where(tensor.isfinite(), narrowed, tensor)


def with_tf32_operands(args: Sequence[Any], positions: Sequence[int], rounded: bool = False) -> list[Any]:
    return [to_tf32(value, rounded) if index in positions else value for index, value in enumerate(args)]


class _Truncated(TorchDispatchMode):
    def __init__(self, operands: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        self.operands = operands

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*with_tf32_operands(args, self.operands.get(name_of(op), ())), **kwargs or {})


@contextmanager
def in_tf32(matmuls: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if matmuls:  # fused attention and RNN kernels would hide their matmuls
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        stack.enter_context(_Truncated({**CONVOLUTIONS, **MATMULS} if matmuls else {**CONVOLUTIONS}))
        yield


def in_fused_tf32() -> TorchDispatchMode:
    """Fused attention cuts its operands as they are. PyTorch's own scales them first, and so cuts elsewhere."""
    return _Truncated(CONVOLUTIONS | MATMULS | FUSED_ATTENTION)


class ScalarLoops(TorchDispatchMode):
    """Gives BRANCHING_GRADIENTS a strided operand, which PyTorch does not vectorise."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(op) in BRANCHING_GRADIENTS:
            args = (torch.stack([args[0]] * 2, -1)[..., 0], *args[1:])
        return op(*args, **kwargs or {})


Nudge = Callable[[int, Decision, torch.Tensor], torch.Tensor | None]


class Guided(TorchDispatchMode):
    """Takes the results of some decisions from an earlier run, and nudges the operands of others."""

    def __init__(
        self, earlier: Sequence[Decision], replayed: Mapping[int, list[torch.Tensor]], nudge: Nudge | None = None
    ) -> None:
        super().__init__()
        self.earlier, self.replayed, self.nudge = earlier, replayed, nudge
        self.index = -1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not decision_kind(op, args, kwargs):
            return op(*args, **kwargs)
        self.index += 1
        if self.index >= len(self.earlier) or (decision := self.earlier[self.index]).name != name_of(op):
            return op(*args, **kwargs)
        if self.nudge and decision.kind != "draw" and (step := self.nudge(self.index, decision, args[0])) is not None:
            args = (args[0].add_(step) if op._schema.is_mutable else args[0] + step, *args[1:])
            if op is torch.ops.aten.sort.default:  # no nudge parts infinities or NaNs, which a GPU leaves in order
                given = dict(zip(("dim", "descending"), args[1:], strict=False))
                op, args, kwargs = torch.ops.aten.sort.stable, args[:1], {**kwargs, **given, "stable": True}
        result = op(*args, **kwargs)
        results = tensors_in(result)
        recorded = self.replayed.get(self.index)
        if recorded is None or recorded[-1].shape != results[-1].shape:
            return result
        if decision.kind == "select" and len(results) == 2:
            results[0].copy_(picked(op, args, kwargs, recorded[-1]))
        elif decision.name == "native_dropout" and args[2] is not False:
            results[0].copy_(args[0] * recorded[-1] / (1 - args[1]))
        elif decision.name in ("hardshrink", "threshold", "frac", "remainder", "fmod"):
            return result  # their results are continuous between the jumps, so they cannot be reused
        results[-1].copy_(recorded[-1])
        return result


def _axis(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    parameters = op._schema.arguments
    given = {parameter.name: parameter.default_value for parameter in parameters}
    given |= dict(zip((parameter.name for parameter in parameters), args, strict=False)) | dict(kwargs)
    return given.get("dim")


def picked(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], indices: torch.Tensor) -> torch.Tensor:
    """The values of a selection's operand at `indices`."""
    operand, axis = args[0], _axis(op, args, kwargs)
    if axis is None:
        return operand.take(indices)
    return operand.gather(axis, indices if indices.ndim == operand.ndim else indices.unsqueeze(axis)).view_as(indices)


class Steered(TorchDispatchMode):
    """Finds out whether the candidate's indices, in place of a selection's own, pick values as good within a margin."""

    def __init__(self, proposals: Mapping[int, torch.Tensor], margins: Sequence[float]) -> None:
        super().__init__()
        self.proposals, self.margins = proposals, margins
        self.accepted: dict[int, list[torch.Tensor]] = {}
        self.index = -1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self.index += bool(kind := decision_kind(op, args, kwargs))
        if kind != "select" or self.index not in self.proposals:
            return result
        *values, own = tensors_in(result)
        proposed = self.proposals[self.index].long().view_as(own)
        positions = torch.arange(args[0].numel(), device=own.device).view(args[0].shape)
        axis = _axis(op, args, kwargs)
        if proposed.min() < 0 or proposed.max() >= (args[0].numel() if axis is None else args[0].shape[axis]):
            return result
        chosen = picked(op, args, kwargs, proposed)
        as_good = torch.isclose(chosen, picked(op, args, kwargs, own), 0, self.margins[self.index], equal_nan=True)
        taken = picked(op, (positions, *args[1:]), kwargs, proposed)
        if as_good.all() and (name_of(op).startswith("cum") or taken.unique().numel() == taken.numel()):
            self.accepted[self.index] = [proposed]
            for tensor, new in zip([*values, own], [chosen, proposed][-len(values) - 1 :], strict=True):
                tensor.copy_(new)
        return result

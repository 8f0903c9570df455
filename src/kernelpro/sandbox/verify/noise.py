"""Random rounding errors in a run of the reference, as dispatch modes. They show how ill-conditioned a result is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelpro.intercept.internals import TorchDispatchMode
from kernelpro.sandbox.verify.arithmetic_modes import MOVES, adds_up, decision_kind, is_real, name_of

NORMS = {"native_batch_norm", "cudnn_batch_norm", "native_group_norm", "native_layer_norm"}
FLOAT32_EPS = 2.0**-23
GELU_TAIL_ERROR = 2.0**-49  # of float64, as a share of x or of the incoming gradient


class _Noisy(TorchDispatchMode):
    def __init__(self, generator: torch.Generator, eps: float = FLOAT32_EPS) -> None:
        super().__init__()
        self.generator, self.eps = generator, eps

    def _noise(self, like: torch.Tensor, eps: float | None = None) -> torch.Tensor:
        roundoff = (eps or self.eps) / 2
        return torch.empty_like(like).uniform_(-roundoff, roundoff, generator=self.generator)

    def _shaken(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._noise(tensor).add_(1).mul_(tensor) if is_real(tensor) else tensor

    def _operands(self, op: Any, args: Sequence[Any], first_only: bool) -> Sequence[Any]:
        """`first_only` is for a batch norm, whose running statistics are written without the schema saying so."""
        if first_only:
            return (self._shaken(args[0]), *args[1:])
        written = int(op._schema.is_mutable)
        return (*args[:written], *tree_map_only(torch.Tensor, self._shaken, args[written:]))

    def _run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if (name := name_of(op)) in NORMS and result[1].numel():
            self._round_mean(name, args, *result[:3])
        return result

    def _round_mean(
        self, name: str, args: Sequence[Any], out: torch.Tensor, mean: torch.Tensor, rstd: torch.Tensor
    ) -> None:
        """All elements of a norm share the error of its float32 mean, so a later mean does not average it out."""
        shift = self._noise(mean, FLOAT32_EPS) * mean * rstd
        weight = args[2 if name == "native_layer_norm" else 1]
        if name == "native_group_norm":
            shift = shift.repeat_interleave(out.shape[1] // mean.shape[1], 1)
        shift = shift if weight is None else shift * weight
        out += shift if name == "native_layer_norm" else shift.view(*shift.shape, *[1] * (out.ndim - 2))


class Jitter(_Noisy):
    """Gives the operands of sums and of plain arithmetic random errors of the size of float32's."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(op), kwargs or {}
        is_arithmetic = adds_up(name) or any(part in name for part in ("softmax", "var", "std", "loss"))
        if is_arithmetic or name in ("add", "sub", "rsub", "mul", "div", "exp", "log", "sin", "cos", "pow"):
            args = self._operands(op, args, first_only="batch_norm" in name)
        return self._run(op, args, kwargs)


class Rounding(_Noisy):
    """Gives the operands of all arithmetic in a float64 run the errors of a type whose epsilon is `eps`."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(op), kwargs or {}
        is_exact = name in MOVES or name in ("eq", "ne", "where", "masked_fill") or decision_kind(op, args, kwargs)
        if is_exact or op.is_view or torch.Tag.inplace_view in op.tags or not args:
            return op(*args, **kwargs)
        args = self._operands(op, args, first_only="batch_norm" in name and "backward" not in name)
        result = self._run(op, args, kwargs)
        if name == "_log_softmax":  # `x - logsumexp(x)` is as usual a form, and rounds at the size of x
            result += self._noise(result) * args[0].amax(args[1], keepdim=True).nan_to_num(0, 0, 0)
        if name in ("gelu", "gelu_backward"):  # their `1 + tanh` cancels even in float64, where a sigmoid does not
            result += self._noise(result) * args[0].nan_to_num(0, 0, 0) * (GELU_TAIL_ERROR / self.eps)
        if name == "cumsum" and is_real(result):  # a GPU keeps the running sum in float32, and the CPU in float64
            peaks = result.abs().nan_to_num(0, 0, 0).cummax(args[1]).values
            result += self._noise(result) * peaks * min(1, FLOAT32_EPS / self.eps)
        return result

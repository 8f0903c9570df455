"""The inputs and weights that a candidate is tried on. Each process draws them for itself, from the probe's seed."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from kernelpro.sandbox.leaves import sample

Weights = Literal["declared", "random", "rescaled", "He-initialised"]
Layout = Literal["declared", "column-major", "sliced"]
Allocate = Callable[[int, torch.device], torch.UntypedStorage]
Change = Callable[[torch.Tensor], object]

LARGEST_COPIED_BYTES = 1 << 30  # smaller inputs may be top-level tensors of the op file, which must stay as they are

# Each changes a flat tensor in place. The words complete "with ...", for the message of a rejection.
VALUES: dict[str, tuple[str, Change]] = {
    "declared": ("x = get_inputs()", lambda x: x),
    "normal": ("x = randn", lambda x: x.normal_()),
    "rescaled": ("x = get_inputs() * exp(randn / 2)", lambda x: x.mul_(torch.empty_like(x).log_normal_(0, 0.5))),
    "offset": ("x = -get_inputs() - 1000", lambda x: x.neg_().sub_(1000)),
    "large": ("x = randn * 100", lambda x: x.normal_(0, 100)),
    "small": ("x = get_inputs() * 1e-3", lambda x: x.mul_(1e-3)),
    "huge": ("x = get_inputs() * 1e6", lambda x: x.mul_(1e6 if x.element_size() > 2 else 1)),
    "tiny": ("x = get_inputs() * 1e-6", lambda x: x.mul_(1e-6 if x.element_size() > 2 else 1)),
    "ties": ("x = round(randn * 2) / 2, which has ties and zeros", lambda x: x.normal_(0, 2).round_().div_(2)),
    "negative": ("x = -1 - rand", lambda x: x.uniform_(-2, -1)),
}


@dataclass(frozen=True)
class Probe:
    name: str
    values: str = "declared"
    weights: Weights = "declared"
    seed: int = 0
    planted: str | None = None  # one element of the input numbered `planted_in` is set to this
    planted_in: int = 0
    layout: Layout = "declared"
    other_mode: bool = False  # eval mode for a model that is built in training mode, and the reverse
    other_scalars: bool = False
    refill: bool = False  # the values are written into the tensors of the call before
    stepped: bool = False  # the weights are written as a fused optimiser does, which leaves `_version` alone
    exact_products: bool = False  # the interpreter keeps all of tl.dot's bits, so no loss to TF32 is allowed for
    calls: int = 1  # on the same tensors; the last one is judged
    draw: int = 0  # seeds the random numbers of the call itself

    @property
    def call_seed(self) -> int:
        return self.seed + 7919 * (self.draw + 1)

    def describe(self) -> str:
        parts = [
            (True, f"{VALUES[self.values][0]} (seed {self.seed})"),
            (self.planted, f"one {self.planted} in floating-point input {self.planted_in}"),
            (self.layout == "column-major", "stored column-major"),
            (self.layout == "sliced", "as a slice [..., 1:-2] of a wider tensor"),
            (self.weights != "declared" and not self.stepped, f"{self.weights} weights loaded by load_state_dict"),
            (self.stepped, "weights changed in place, as a fused optimiser step does"),
            (self.other_mode, "after switching between train() and eval()"),
            (self.other_scalars, "other values for the scalar arguments"),
            (self.exact_products, "and products in full float32"),
            (self.refill, "written into the tensors of the call before"),
            (self.calls > 1, f"called {self.calls} times on the same tensors"),
        ]
        return ", ".join(words for applies, words in parts if applies)


def varied_inputs(declared: list[Any], probe: Probe, allocate: Allocate) -> list[Any]:
    """New tensors with the declared strides and shared storage. Integer inputs keep what `get_inputs()` drew."""
    storages: dict[int, torch.UntypedStorage] = {}

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or not tensor.numel():
            return tensor.detach().clone()
        old = tensor.untyped_storage()
        if old.data_ptr() not in storages:
            is_copied = old.nbytes() <= LARGEST_COPIED_BYTES
            storages[old.data_ptr()] = allocate(old.nbytes(), tensor.device).copy_(old) if is_copied else old
            if is_variable(tensor):
                _change(tensor.new_empty(0).set_(storages[old.data_ptr()]), VALUES[probe.values][1])
        return tensor.new_empty(0).set_(
            storages[old.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    inputs = tree_map_only(torch.Tensor, varied, declared)
    if probe.planted:
        target = variable_inputs(inputs)[probe.planted_in]
        position = tuple(int(torch.randint(size, ())) for size in target.shape)
        target[position] = torch.tensor(float(probe.planted)).to(target.dtype)
    if probe.layout != "declared":
        inputs = tree_map_only(torch.Tensor, lambda tensor: _laid_out(tensor, probe.layout), inputs)
    return tree_map(_other_scalar, inputs) if probe.other_scalars else inputs


def is_variable(tensor: torch.Tensor) -> bool:
    """Floats that take just two values, such as a 0/1 mask or ±1 labels, are kept as valid as integers are."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or not tensor.numel():
        return False
    values = sample(tensor).float()
    low, high = values.aminmax()
    is_binary = (
        low != high and low == low.round() and high == high.round() and ((values == low) | (values == high)).all()
    )
    return not is_binary


def variable_inputs(inputs: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and is_variable(leaf)]


def _change(tensor: torch.Tensor, change: Change) -> None:
    if tensor.element_size() > 1:
        change(tensor)
    else:
        wide, largest = tensor.float(), torch.finfo(tensor.dtype).max
        change(wide)
        tensor.copy_(wide.clamp(-largest, largest))


def _laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    if tensor.layout != torch.strided or not tensor.ndim:
        return tensor
    if layout == "column-major":
        backwards = tuple(reversed(range(tensor.ndim)))
        return tensor.permute(backwards).contiguous().permute(backwards)
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 3)[..., 1:-2].copy_(tensor)


def _other_scalar(value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    if isinstance(value, float):  # a learning rate becomes large enough for every term of its update to show
        return value * 1000 if 0 < abs(value) < 1e-3 else value * 0.7 or 0.25
    return value


def varied_weights(model: torch.nn.Module, kind: Weights) -> dict[str, Any]:
    """A state dict. Buffers and "rescaled" parameters keep their signs, since they may be variances or scales."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    weights = model.state_dict()
    for name, old in weights.items() if kind != "declared" else ():
        if isinstance(old, torch.Tensor) and is_variable(old):
            new = weights[name] = old.clone()
            size = float(sample(old).float().nan_to_num(0, 0, 0).square().mean().sqrt())
            if kind == "He-initialised" and name in parameters and old.ndim > 1:
                _change(new, lambda x: x.normal_(0, math.sqrt(2 / math.prod(x.shape[1:]))))
            elif not size:
                _change(new, lambda x: x.normal_(0, 0.5 / math.sqrt(math.prod(x.shape[1:]))))
            elif kind != "rescaled" and name in parameters:
                _change(new, partial(_half_redrawn, size))
            else:
                _change(new, lambda x: x.mul_(torch.empty_like(x).uniform_(0.5, 1.5)))
    return weights


def _half_redrawn(size: float, weight: torch.Tensor) -> None:
    """Keeps the root mean square, so that a deep net does not explode, and flips some signs."""
    weight.mul_(0.5).add_(torch.randn_like(weight), alpha=size * math.sqrt(0.75))

"""The inputs and weights that a candidate is tried on. Each process draws them for itself, from the probe's seed."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from kernelpro.problem.layouts import Layout, laid_out
from kernelpro.sandbox.interpreter import Order
from kernelpro.sandbox.verify.leaves import sample

Weights = Literal["declared", "random", "rescaled", "He-initialised"]
Arrangement = Literal["ascending", "descending", "clustered"]
Span = Literal["one", "first", "last", "rows"]
Allocate = Callable[[int, torch.device], torch.UntypedStorage]
Change = Callable[[torch.Tensor], object]

LARGEST_COPIED_BYTES = 1 << 30  # smaller inputs may be top-level tensors of the op file, which must stay as they are

# Each changes a flat tensor in place. The words complete "with ...", for the message of a rejection.
VALUES: dict[str, tuple[str, Change]] = {
    "declared": ("x = get_inputs()", lambda x: x),
    "normal": ("x = randn", lambda x: x.normal_()),
    "rescaled": ("x = get_inputs() * exp(randn / 2)", lambda x: x.mul_(torch.empty_like(x).log_normal_(0, 0.5))),
    "offset": ("x = -get_inputs() - 1000", lambda x: x.neg_().sub_(1000)),
    "wide": ("x = randn * 8", lambda x: x.normal_(0, 8)),
    "large": ("x = randn * 100", lambda x: x.normal_(0, 100)),
    "small": ("x = get_inputs() * 1e-3", lambda x: x.mul_(1e-3)),
    "huge": ("x = get_inputs() * 1e6", lambda x: x.mul_(1e6 if x.element_size() > 2 else 1)),
    "tiny": ("x = get_inputs() * 1e-6", lambda x: x.mul_(1e-6 if x.element_size() > 2 else 1)),
    "ties": ("x = round(randn * 2) / 2, which has ties and zeros", lambda x: x.normal_(0, 2).round_().div_(2)),
    "negative": ("x = -1 - rand", lambda x: x.uniform_(-2, -1)),
}
ARRANGEMENTS: dict[Arrangement | None, str] = {
    "ascending": "each row sorted",
    "descending": "sorted downwards along every axis",
    "clustered": "with each row's largest values side by side, or in every 32nd place",
}
SPANS: dict[Span, str] = {
    "one": "one {}",
    "first": "{} in the first three quarters of each row",
    "last": "{} in the last three quarters of each row",
    "rows": "{} in all of every third row",
}


@dataclass(frozen=True)
class Units:
    """Features of very different scales, and other operands that make up for them."""

    axis: int  # of the first floating-point input
    last_match: bool  # in another operand, the last axis of the same length is scaled, or else the first
    octaves: int  # either way

    def scale(self, tensor: torch.Tensor, axis: int, sign: int) -> None:
        exponents = torch.linspace(-self.octaves, self.octaves, tensor.shape[axis], device="cpu").round()
        order = torch.randperm(tensor.shape[axis], generator=torch.Generator().manual_seed(0), device="cpu")
        factors = torch.exp2(sign * exponents[order]).to(tensor.device)
        _change(tensor.movedim(axis, -1), lambda x: x.mul_(factors))

    def make_up(self, tensor: torch.Tensor, features: int) -> None:
        if tensor.ndim > 1 and (axes := [axis for axis, size in enumerate(tensor.shape) if size == features]):
            self.scale(tensor, axes[-1 if self.last_match else 0], -1)


@dataclass(frozen=True)
class Probe:
    name: str
    values: str = "declared"
    weights: Weights = "declared"
    seed: int = 0
    planted: str | None = None  # some of the floating-point input numbered `planted_in` is set to this
    planted_in: int = 0
    span: Span = "one"
    special: tuple[int, float] | None = None  # a third of the argument with this number is set to this value
    mask: tuple[int, bool] | None = (
        None  # this argument is flipped at random; and whether some rows are then all one value
    )
    arrangement: Arrangement | None = None
    units: Units | None = None
    aliased: tuple[int, int] | None = None  # the first of these arguments is passed as the second too
    layout: Layout = "declared"
    gradient_layout: Layout = "declared"
    other_mode: bool = False  # eval mode for a model that is built in training mode, and the reverse
    other_scalars: bool = False
    refill: bool = False  # the values are written into the tensors of the call before
    stepped: bool = False  # the weights are written as a fused optimiser does, which leaves `_version` alone
    exact_matmuls: bool = False  # the interpreter keeps all of tl.dot's bits, so no loss to TF32 is allowed for
    calls: int = 1  # on the same tensors; the last one is compared
    order: Order | None = None  # of the interpreter's programs; by default forwards and backwards in turn
    draw: int = 0  # seeds the random numbers of the call itself

    @property
    def call_seed(self) -> int:
        return self.seed + 7919 * (self.draw + 1)

    @property
    def has_ordinary_values(self) -> bool:
        """So that rounding errors are independent, and a few elements do not outweigh the rest."""
        is_changed = self.units or self.special or self.aliased or self.mask or self.span == "rows"
        return self.values in ("declared", "normal", "rescaled") and not is_changed

    def describe(self) -> str:
        parts = [
            (True, f"{VALUES[self.values][0]} (seed {self.seed})"),
            (self.arrangement, ARRANGEMENTS.get(self.arrangement, "")),
            (self.planted, f"{SPANS[self.span].format(self.planted)} in floating-point input {self.planted_in}"),
            (self.special, "a third of argument {} set to {}".format(*self.special or "__")),
            (self.mask, "another mask as argument {}".format(*self.mask or "_")),
            (self.mask and self.mask[1], "all false in some rows and all true in others"),
            (self.units, "features scaled by powers of two, and the other operands by their inverses"),
            (self.aliased, "argument {} passed as argument {} too".format(*self.aliased or "__")),
            (self.gradient_layout != "declared", f"a {self.gradient_layout} incoming gradient"),
            (self.layout == "column-major", "stored column-major"),
            (self.layout == "sliced", "as a slice [..., 1:-2] of a wider tensor"),
            (self.weights != "declared" and not self.stepped, f"{self.weights} weights loaded by load_state_dict"),
            (self.stepped, "weights changed in place, as a fused optimiser step does"),
            (self.other_mode, "after switching between train() and eval()"),
            (self.other_scalars, "other values for the scalar arguments"),
            (self.exact_matmuls, "and matmuls in full float32"),
            (self.order, f"programs run {self.order}"),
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
    variables = variable_inputs(inputs) if probe.arrangement or probe.units or probe.planted else []
    for tensor in filter(_has_rows, variables) if probe.arrangement else ():
        _change(tensor, partial(_arrange, probe.arrangement))
    if probe.units:
        probe.units.scale(variables[0], probe.units.axis, 1)
        for tensor in filter(_has_rows, variables[1:]):
            probe.units.make_up(tensor, variables[0].shape[probe.units.axis])
    if probe.planted:
        _plant(variables[probe.planted_in], float(probe.planted), probe.span)
    leaves, nest = tree_flatten(inputs)
    if probe.special:
        tensor, value = leaves[probe.special[0]], probe.special[1]
        tensor.masked_fill_(torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape) % 3 == 1, value)
    if probe.mask:
        _flip(leaves[probe.mask[0]], probe.mask[1])
    if probe.aliased:
        leaves[probe.aliased[1]] = leaves[probe.aliased[0]]
    inputs = tree_unflatten(leaves, nest)
    if probe.layout != "declared":
        inputs = tree_map_only(torch.Tensor, lambda tensor: laid_out(tensor, probe.layout), inputs)
    return tree_map(_other_scalar, inputs) if probe.other_scalars else inputs


def _has_rows(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 0 and 0 not in tensor.stride()


def _arrange(arrangement: Arrangement | None, tensor: torch.Tensor) -> None:
    values = tensor.sort(-1, descending=arrangement != "ascending").values
    if arrangement == "descending":
        for axis in range(tensor.ndim - 1):
            values = values.sort(axis, descending=True).values
    if arrangement == "clustered":
        width = tensor.shape[-1]
        rows, places = values.reshape(-1, width), (torch.arange(width, device=tensor.device) % 32).argsort(stable=True)
        rows[1::2, places] = rows[1::2].clone()
        values = rows.roll(width // 3, -1).view(tensor.shape)
    tensor.copy_(values)


def _plant(tensor: torch.Tensor, value: float, span: Span) -> None:
    where: tuple[Any, ...] = tuple(int(torch.randint(size, ())) for size in tensor.shape)
    if span == "rows" and tensor.ndim > 1:
        where = (..., slice(1, None, 3), slice(None))
    elif span != "one" and tensor.ndim:
        kept = -(-tensor.shape[-1] // 4)
        where = (..., slice(-kept) if span == "first" else slice(kept, None))
    tensor[where] = torch.tensor(value).to(tensor.dtype)


def _flip(mask: torch.Tensor, whole_rows: bool) -> None:
    flipped = (mask != 0) ^ (torch.rand(mask.shape, device=mask.device) < 1 / 3)
    if whole_rows:
        rows = flipped.reshape(-1, mask.shape[-1])
        rows[1::4], rows[3::4] = False, True
        flipped = rows.view(mask.shape)
    mask.copy_(flipped)


def is_mask(leaf: Any) -> bool:
    """Booleans, or numbers that are all 0 or 1 and that no other probe changes."""
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided or leaf.numel() < 2 or 0 in leaf.stride():
        return False
    if leaf.dtype == torch.bool or leaf.is_complex() or is_variable(leaf):
        return leaf.dtype == torch.bool
    return set(sample(leaf).float().unique().tolist()) in ({1}, {0, 1})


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

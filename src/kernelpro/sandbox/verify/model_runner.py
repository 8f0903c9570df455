"""Run a model on a probe. The reference and the candidate go through this same code, each in its own process."""

from __future__ import annotations

import copy
import pickle
import random
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, chdir, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

from kernelpro.hardware import Target
from kernelpro.intercept.torch_calls import storage_id
from kernelpro.problem import Problem
from kernelpro.problem.step import GRADIENTS, Stepper
from kernelpro.records import InputError, Terms
from kernelpro.sandbox.verify.leaves import (
    Leaf,
    as_tensor,
    form_of,
    has_nan,
    is_plain,
    named,
    same_bits,
    sample,
    state_of,
    to_bytes,
)
from kernelpro.sandbox.verify.probes import (
    Allocate,
    Probe,
    Units,
    Weights,
    is_variable,
    variable_inputs,
    varied_inputs,
    varied_weights,
)

GRADIENT_LEAVES = f"output[{GRADIENTS!r}]"
# A size is a position in `Setup.sizes`, or one of these, which few candidates need.
SMALLEST = -1  # as far as the op will shrink
DECLARED_MODEL = -2  # the model as it is declared, on the inputs of the first size
LONGEST = -3  # from here down, the sizes that the reference worker finds on request


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@cache
def seed_numpy_generators() -> None:
    """`default_rng()` would give each process other inputs."""
    unseeded = numpy.random.default_rng

    def seeded(seed: Any = None) -> numpy.random.Generator:
        return unseeded(numpy.random.randint(2**31) if seed is None else seed)

    numpy.random.default_rng = seeded


def gradient_bytes(output: Any) -> int:
    """Of the inputs and the weights, in what a call with `backward` returns."""
    gradients = output[GRADIENTS].values() if output else ()
    return sum({storage_id(x): x.untyped_storage().nbytes() for x in gradients if x.layout == torch.strided}.values())


def plain_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device=device)


@dataclass(frozen=True)
class CallResult:
    """The outputs of a call, and the inputs and weights that it changed."""

    leaves: dict[str, Leaf]
    tensors: dict[str, torch.Tensor]  # those leaves that hold numbers
    before: dict[str, torch.Tensor]  # samples of all inputs and weights
    input_shapes: dict[str, torch.Size]
    drew_random_numbers: bool = False

    def report(self) -> dict[str, Leaf]:
        """The leaves with their values, as they are sent."""
        filled = {
            name: replace(self.leaves[name], data=to_bytes(sample(tensor)), has_nan=has_nan(tensor))
            for name, tensor in self.tensors.items()
        }
        return self.leaves | filled

    def checksum(self) -> int:
        """Of the inputs, to show that two processes drew the same."""
        return sum(zlib.crc32(to_bytes(values[:4096])) for name, values in self.before.items() if name[0] == "i")


@dataclass(frozen=True)
class Setup:
    """What every worker of one sandbox is told."""

    sizes: Sequence[Problem]  # the reduced ones, and the declared one
    declared: Problem
    device: str
    target: Target
    terms: Terms
    directory: Path  # the user's working directory, against which the op's relative paths are meant

    @property
    def full(self) -> int:
        return self.sizes.index(self.declared)

    @property
    def declared_probe(self) -> Probe:
        return Probe("declared input", seed=self.terms.seed)


class ModelRunner:
    def __init__(self, setup: Setup, size: int, source: str | None = None) -> None:
        """`source` is the op's, at a size that is not among those of `setup`."""
        first = setup.sizes[max(size, 0)]
        self._inputs_of = replace(first, source=source) if source else first
        problem = setup.declared if size == DECLARED_MODEL else self._inputs_of
        self.problem, self.device, self.seed, self._directory = problem, setup.device, setup.terms.seed, setup.directory
        seed_numpy_generators()
        seed_everything(self.seed)
        with chdir(self._directory):
            problem.module()
            self.pristine = self.build()
            self._stepper = Stepper(problem, self.device)
        self._weights: dict[tuple[Weights, Units | None], dict[str, Any]] = {}

    def step(
        self, model: torch.nn.Module, probe: Probe, forward: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """What is checked and timed: the forward, and the backward too if the op has one."""
        self._stepper.reseed(probe.seed, probe.gradient_layout)
        return self._stepper.of(model, forward)

    def build(self, model_class: type | None = None) -> torch.nn.Module:
        if self.device != "cpu":  # drawing a billion weights takes a CPU ten seconds
            with suppress(InputError, TypeError, RuntimeError), torch.device(self.device):  # unless it uses NumPy
                return self.problem.model(self.device, self.seed, model_class)
        return self.problem.model(self.device, self.seed, model_class)

    def weights(self, probe: Probe) -> dict[str, Any]:
        if (kind := (probe.weights, probe.units)) not in self._weights:
            seed_everything(self.seed + len(probe.weights))
            self._weights[kind] = weights = varied_weights(self.pristine, probe.weights)
            if units := probe.units:
                features = variable_inputs(self.inputs(probe))[0].shape[units.axis]
                for name, _ in self.pristine.named_parameters(remove_duplicate=False):
                    if name in weights and is_variable(weights[name]):
                        weights[name] = weights[name].clone()
                        units.make_up(weights[name], features)
        return self._weights[kind]

    def inputs(self, probe: Probe, allocate: Allocate = plain_storage) -> list[Any]:
        with chdir(self._directory):
            return varied_inputs(self._inputs_of.inputs(self.device, probe.seed), probe, allocate)

    def reference(self, probe: Probe, convert: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> torch.nn.Module:
        """A copy of the reference with the probe's weights, and `convert` applied to each of its tensors."""
        copies: dict[int, Any] = {}
        for tensor in state_of(self.pristine).values():
            new = convert(tensor.detach())
            copies[id(tensor)] = (
                torch.nn.Parameter(new, tensor.requires_grad) if type(tensor) is torch.nn.Parameter else new
            )
        model = _deep_copy(self.pristine, copies)
        model.load_state_dict(self.weights(probe))
        for layer in model.modules():
            if isinstance(layer, torch.nn.RNNBase):
                layer.flatten_parameters()  # or cuDNN would do it in every call, and slow the baseline down
        self.set_mode(model, probe)
        return model

    def set_mode(self, model: torch.nn.Module, probe: Probe) -> None:
        """Layers that the constructor put in eval mode are in it again afterwards."""
        model.train(self.pristine.training != probe.other_mode)
        layers = dict(model.named_modules())
        for path, layer in self.pristine.named_modules() if not probe.other_mode else ():
            if path in layers and layers[path].training != layer.training:
                layers[path].train(layer.training)

    def restore(self, model: torch.nn.Module, names: Collection[str], probe: Probe) -> None:
        """Give the named buffers and attributes of `model` the reference's first values, in place where possible."""
        if not names:
            return
        layers = dict(model.named_modules(prefix="self", remove_duplicate=False))
        originals = dict(self.pristine.named_modules(prefix="self", remove_duplicate=False))
        for full_name in names:
            path, _, name = full_name.rpartition(".")
            value: Any = self.weights(probe).get(full_name.removeprefix("self."), getattr(originals[path], name, None))
            old: Any = getattr(layers.get(path), name, None)
            if is_plain(old) and is_plain(value) and _same_layout(old, value) and old.is_contiguous():
                old.detach().copy_(value.detach())
            elif hasattr(layers.get(path), name) and not isinstance(old, torch.nn.Parameter):
                setattr(layers[path], name, value.detach().clone() if is_plain(value) else copy.deepcopy(value))

    def refilled(self, old: list[Any], new: list[Any]) -> list[Any]:
        """The tensors of `old` with the values of `new`, unknown to their version counters."""

        def refill(mine: Any, theirs: Any) -> Any:
            if not (is_plain(mine) and is_plain(theirs) and _same_layout(mine, theirs)):
                return theirs
            if mine.untyped_storage().nbytes() != theirs.untyped_storage().nbytes():
                return theirs
            mine.untyped_storage().copy_(theirs.untyped_storage())
            return mine

        return tree_map(refill, old, new) if tree_structure(old) == tree_structure(new) else new

    def call(
        self,
        model: torch.nn.Module,
        inputs: list[Any],
        probe: Probe,
        around: Iterable[AbstractContextManager[Any]] = (),
        step: Callable[..., Any] | None = None,
    ) -> CallResult:
        step = step or self.step(model, probe)
        before = self.snapshot(model, inputs)
        seed_everything(probe.call_seed)
        generators = self._generator_states()
        with ExitStack() as stack:
            for context in (torch.no_grad(), *around):
                stack.enter_context(context)
            for _ in range(probe.calls):
                output = step(*inputs)
        drew = generators != self._generator_states()
        return replace(self.outcome(model, inputs, output, before), drew_random_numbers=drew)

    def _generator_states(self) -> tuple[Any, ...]:
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if self.device == "cuda" else [])]
        return (*map(to_bytes, states), random.getstate(), pickle.dumps(numpy.random.get_state()))

    def snapshot(self, model: torch.nn.Module, inputs: list[Any]) -> dict[str, torch.Tensor]:
        return {name: sample(tensor) for name, tensor in _operands(model, inputs, state_of(self.pristine)).items()}

    def outcome(self, model: torch.nn.Module, inputs: list[Any], output: Any, before: dict[str, Any]) -> CallResult:
        operands = _operands(model, inputs, before)
        leaves, tensors = {}, {}
        owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in reversed(operands.items())}
        starts: dict[int, str] = {}
        for name, value in named(output, "output"):
            alias = None
            if (tensor := as_tensor(value)) is not None:
                tensors[name] = tensor
                if tensor.numel() and not name.startswith(GRADIENT_LEAVES):  # autograd copies those that it must
                    alias = owners.get(tensor.untyped_storage().data_ptr()) or starts.get(tensor.data_ptr())
                    starts.setdefault(tensor.data_ptr(), name)
            leaves[name] = Leaf(form_of(value, self.device), alias)
        for name, tensor in operands.items():
            if name not in before or not same_bits(sample(tensor), before[name]):
                leaves[name], tensors[name] = Leaf(form_of(tensor, self.device)), tensor
        shapes = {name: tensor.shape for name, tensor in operands.items() if name.startswith("input")}
        return CallResult(leaves, tensors, before, shapes)


def _deep_copy(model: torch.nn.Module, copies: dict[int, Any]) -> torch.nn.Module:
    """`copy.deepcopy` alone would leave a lambda in an attribute calling the original's layers."""
    attributes = tree_leaves([vars(layer) for layer in model.modules()])
    closures = {x: x.__closure__ for x in attributes if isinstance(x, FunctionType) and x.__closure__}
    for old, cells in closures.items():
        new = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, tuple(CellType() for _ in cells))
        copies[id(old)] = new
        new.__kwdefaults__ = old.__kwdefaults__
    twin = copy.deepcopy(model, copies)
    for old, cells in closures.items():
        for cell, original in zip(copies[id(old)].__closure__, cells, strict=True):
            held = original.cell_contents
            cell.cell_contents = copies.get(id(held), held)
    return twin


def _operands(model: torch.nn.Module, inputs: list[Any], watched: Iterable[str]) -> dict[str, torch.Tensor]:
    state = state_of(model)
    values = [*named(inputs, "input"), *((name, state[name]) for name in watched if name in state)]
    found = {name: as_tensor(value) for name, value in sorted(values) if isinstance(value, torch.Tensor)}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not first.layout == second.layout == torch.strided:
        return False
    return (
        len({(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) for tensor in (first, second)}) == 1
    )

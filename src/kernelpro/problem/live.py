"""A live module as an op file, so that it takes the path that every op takes.

The file names the sizes, which lets verification shrink them. Its `Model` takes the module as its one argument, and so
does the `ModelNew` of the kernel file, which therefore needs neither kernelpro nor the source of the module's class.
"""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import io
import pickle
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import tree_leaves

from kernelpro.problem.blame import first_line
from kernelpro.problem.capture import Capture, capture_instance
from kernelpro.problem.graph import SMALLEST_SIZE
from kernelpro.problem.opfile import Instance, Problem
from kernelpro.problem.tracer import is_configuration
from kernelpro.problem.twin import twin_of
from kernelpro.records import InputError

SAMPLE_ELEMENTS = 1 << 16
WHOLE_ELEMENTS = 1 << 26
Shape = tuple[int, ...]


@dataclass(frozen=True)
class LiveOp:
    name: str  # for its files
    source: str
    fingerprint: str  # of what it computes, at which sizes; not of its weights
    model: torch.nn.Module  # the op file's `Model` around the module
    seen: Capture


def kind_of(module: Any) -> str:
    return type(module).__name__ if isinstance(module, torch.nn.Module) else module.__name__


def file_name_for(kind: str) -> str:
    """One that hides no importable module, and that a run does not write."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|\W", "_", kind).strip("_").lower()
    return f"{name}_op" if name in ("", "kernel", "unverified") or importlib.util.find_spec(name) else name


def live_op(module: Any, inputs: Sequence[Any]) -> LiveOp:
    """`module` may be a function too. It is traced, not run."""
    name = file_name_for(kind := kind_of(module))
    template = files(__package__).joinpath("live_op.py.txt").read_text()
    template = template.replace("KIND", repr(kind)).replace("TWIN_OF\n", inspect.getsource(twin_of))
    problem = Problem(Path(f"/{name}.py"), template)
    model = problem.module().Model(module)
    seen = capture_instance(problem, Instance(model, list(inputs)))
    given = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    flags = [x.requires_grad for x in (*given, *model.parameters())]
    graphs = [replace(x, ops=tuple(replace(op, line="") for op in x.ops)) for x in seen.graphs]
    fingerprint = hashlib.sha256(repr((kind, graphs, seen.tensors, flags)).encode()).hexdigest()
    values = {
        "FINGERPRINT": fingerprint,
        "SIZES": {str(size): size for size in sorted(set(_sizes(model, seen)))},
        "SHAPES": [tuple(x.shape) for x in given],
    }
    source = re.sub(r"^(\w+) = \.\.\.$", lambda line: f"{line[1]} = {values[line[1]]!r}", template, flags=re.MULTILINE)
    return LiveOp(name, source, fingerprint, model, seen)


def _sizes(model: torch.nn.Module, seen: Capture) -> Iterator[int]:
    dims = [size for x in (*model.parameters(), *model.buffers()) for size in x.shape]
    read = [x.value for graph in seen.graphs for text, x in graph.sources.items() if text.startswith("self.")]
    return (size for size in (*dims, *read) if type(size) is int and size >= SMALLEST_SIZE)


@dataclass(frozen=True)
class _Example:
    """Enough of a tensor to make others like it. Indices, masks and buffers keep their pattern; the rest is redrawn."""

    shape: Shape
    order: Shape  # of its dimensions in memory
    values: torch.Tensor
    is_sample: bool
    is_parameter: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, is_input: bool) -> _Example:
        is_parameter, values = isinstance(tensor, torch.nn.Parameter), tensor.detach()
        if tensor.is_meta or tensor.layout != torch.strided or not (is_parameter or type(tensor) is torch.Tensor):
            raise InputError(f"a {type(tensor).__name__} on {tensor.device.type} is not a dense tensor with values")
        is_free = tensor.is_floating_point() and (is_parameter or is_input) and tensor.numel() > 0
        if is_sample := is_free or tensor.numel() > WHOLE_ELEMENTS:
            values = values.flatten()[:: tensor.numel() // SAMPLE_ELEMENTS | 1]
        order = tuple(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim]))
        return cls(
            tuple(tensor.shape), order, values.to("cpu", copy=True), is_sample, is_parameter, tensor.requires_grad
        )

    def made(self, shape: Shape, changes: Mapping[int, int]) -> torch.Tensor:
        """`changes` gives the new value of each size. An index stays under all the sizes that it was under."""
        tensor = torch.empty_permuted(shape, self.order, dtype=self.values.dtype)
        values = self.values.to(tensor.device)
        if self.is_sample:
            values = values[torch.randint(len(values), shape, dtype=torch.int32)]
        for dim, size in enumerate(shape):
            if size != values.shape[dim]:
                values = values.index_select(dim, torch.arange(size) % values.shape[dim])
        if values.dtype in (torch.int32, torch.int64) and values.numel():
            highest = int(self.values.numpy().max())
            if bounds := [new for old, new in changes.items() if highest < old != new]:
                values = torch.where(values < 0, values, values % min(bounds))
        tensor.copy_(values)
        if self.is_parameter:
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class _Pickled:
    """An object with its tensors kept apart."""

    skeleton: bytes
    examples: list[_Example]

    @classmethod
    def of(cls, thing: Any, is_input: bool) -> _Pickled:
        tensors: list[torch.Tensor] = []

        def place_of(held: Any) -> int | None:
            if not isinstance(held, torch.Tensor):
                return None
            known = [] if is_input else [place for place, tensor in enumerate(tensors) if tensor is held]
            tensors.extend([] if known else [held])
            return known[0] if known else len(tensors) - 1

        pickler = type("Pickler", (cloudpickle.Pickler,), {"persistent_id": staticmethod(place_of)})
        pickler(skeleton := io.BytesIO()).dump(thing)
        return cls(skeleton.getvalue(), [_Example.of(tensor, is_input) for tensor in tensors])

    def restored(self, shapes: Sequence[Shape], changes: Mapping[int, int]) -> Any:
        shapes = [*shapes, *(example.shape for example in self.examples[len(shapes) :])]
        tensors = [example.made(shape, changes) for example, shape in zip(self.examples, shapes, strict=True)]
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(tensors.__getitem__)})
        return unpickler(io.BytesIO(self.skeleton)).load()


@dataclass(frozen=True)
class Snapshot:
    """What the op file builds its module and its inputs from."""

    pickled_module: _Pickled
    pickled_inputs: _Pickled

    @classmethod
    def dumps(cls, module: Any, inputs: Sequence[Any]) -> bytes:
        """The user's own code goes by value: a script cannot be imported, and a notebook has no file."""
        definitions = map(type, module.modules()) if isinstance(module, torch.nn.Module) else [module]
        with ExitStack() as undo:
            for name in {x.__module__ for x in definitions} - cloudpickle.list_registry_pickle_by_value():
                if _is_users_own(name):
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            try:
                return pickle.dumps(cls(_Pickled.of(module, False), _Pickled.of(list(inputs), True)))
            except (pickle.PicklingError, TypeError, RuntimeError) as error:
                raise InputError(f"the module cannot be copied to a worker: {first_line(error)}") from None

    @staticmethod
    @cache
    def beside(op_file: str) -> Snapshot:
        return pickle.loads(Path(op_file).with_suffix(".pickle").read_bytes())

    def module(self, sizes: Mapping[str, int]) -> Any:
        changes = {int(old): new for old, new in sizes.items()}
        shapes = [_resized(example.shape, changes) for example in self.pickled_module.examples]
        module = self.pickled_module.restored(shapes, changes)
        layers = list(module.modules()) if isinstance(module, torch.nn.Module) else []
        configurations = {
            id(x): x for layer in layers for x in vars(layer).values() if is_configuration(x) and hasattr(x, "__dict__")
        }
        for attributes in map(vars, (*layers, *configurations.values())):
            attributes.update({name: _resized(value, changes) for name, value in attributes.items()})
        return module

    def inputs(self, shapes: Sequence[Shape], sizes: Mapping[str, int]) -> list[Any]:
        pairs = zip(self.pickled_inputs.examples, shapes, strict=False)
        changes = {old: new for example, shape in pairs for old, new in zip(example.shape, shape, strict=True)}
        return self.pickled_inputs.restored(shapes, changes | {int(old): new for old, new in sizes.items()})


def _resized(value: Any, changes: Mapping[int, int]) -> Any:
    if type(value) in (tuple, list, torch.Size):
        return type(value)(_resized(item, changes) for item in value)
    return changes.get(value, value) if type(value) is int else value


def _is_users_own(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None)
    installed = file and ({"site-packages", "dist-packages"} & set(Path(file).parts))
    return bool(file) and not installed and not str(file).startswith(sysconfig.get_path("stdlib"))

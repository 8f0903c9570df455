"""An op file as a `Problem`, and the models and inputs built from it."""

from __future__ import annotations

import ast
import hashlib
import linecache
import random
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import torch
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.intercept.cpu_as_cuda import call_layers_on_cpu, cuda_on_cpu
from kernelpro.problem.autocast import DTYPES
from kernelpro.problem.blame import blaming
from kernelpro.problem.source import names_bound, needed_by, parse, with_model, with_values
from kernelpro.problem.unallocated import as_fake, with_large_tensors_fake
from kernelpro.problem.user_imports import Folder, LocalModule, read_python
from kernelpro.records import Autocast, InputError

_IMPORTED: dict[Path, list[LocalModule]] = {}  # by each op file that has been run


@dataclass(frozen=True)
class Instance:
    model: torch.nn.Module
    inputs: list[Any]
    fake_mode: FakeTensorMode | None = None  # call the model inside it, if there is one


@dataclass(frozen=True)
class Problem:
    """An op at one set of sizes. Other sizes are the same file with other literals."""

    path: Path
    source: str
    is_narrowed: bool = False  # sizes written inside `Model` were changed too, which a candidate's copy of it lacks
    backward: bool = False  # its gradients are part of the op
    autocast: Autocast | None = None  # its forward is called under this

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return DTYPES[self.autocast] if self.autocast else None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def digest(self) -> str:
        """Identifies the op by its code and that of the files beside it that it imports, not by comments or path."""
        texts = [self.source, *(module.text for module in self._imported())]
        return hashlib.sha256("".join(ast.unparse(parse(text)) for text in texts).encode()).hexdigest()

    def _imported(self) -> list[LocalModule]:
        return [module for module in Folder(self.path.parent).imported_by(self.source) if module.path != self.path]

    def files(self) -> dict[Path, str]:
        """The text of each of the user's files that the op imports, directly or not."""
        return {module.path: module.text for module in self._imported()}

    def siblings(self) -> dict[str, str]:
        """Those of `files` that a kernel file copies from, by module name. A package that it can import is not one."""
        folder = Folder(self.path.parent)
        return {
            module.name: folder.with_absolute_imports(module.text, module.package)
            for module in self._imported()
            if module.path.name != "__init__.py" or folder.is_relative(module.name)
        }

    def module(self) -> ModuleType:
        return _run_file(self.path, self.source)

    def modules(self) -> list[ModuleType]:
        """The op's own, and those beside it that have been imported."""
        loaded = (sys.modules.get(name) for name in _sibling_names(self.path, self.source))
        return [self.module(), *filter(None, loaded)]

    def model_globals(self) -> dict[str, Any]:
        """The top-level sizes that `Model` itself reads. A candidate that copies them must be resized with the op."""
        names = _read_by_model(self.source)
        values = vars(self.module())
        return {name: values[name] for name in sorted(names) if type(values.get(name)) in (int, float, tuple, list)}

    def init_inputs(self) -> list[Any]:
        with blaming(self.path, "get_init_inputs()"):
            return _as_list(getattr(self.module(), "get_init_inputs", list)())

    def model(self, device: str = "cpu", seed: int = 0, model_class: type | None = None) -> torch.nn.Module:
        """The reference, or `model_class` built from the same arguments and seed; errors of the latter pass through."""
        reference_class = self.module().Model
        _seed_everything(seed)
        with self.placing(device):
            arguments = self.init_inputs()
        blame: AbstractContextManager[None] = nullcontext() if model_class else blaming(self.path, "Model()")
        with blame, self.placing(device):
            if model_class and self.is_narrowed:
                model = with_large_tensors_fake(lambda: model_class(*arguments))
                _transplant(self.model(seed=seed), model)
            else:
                model = (model_class or reference_class)(*arguments)
            return model if device == "cpu" else _map_state(model, lambda tensor: _moved(tensor, device))

    def inputs(self, device: str = "cpu", seed: int = 0) -> list[Any]:
        """Fresh values from `get_inputs()`, drawn on `device` if it can be, since 17 GB take a CPU a long time."""
        generate = self.module().get_inputs
        _seed_everything(seed)
        with blaming(self.path, "get_inputs()"), self.placing(device):
            try:
                with nullcontext() if device == "cpu" else torch.device(device):
                    inputs = _as_list(generate())
            except (TypeError, RuntimeError):  # it uses NumPy, a CPU generator or top-level CPU tensors
                inputs = _as_list(generate())
        return tree_map_only(torch.Tensor, lambda tensor: _moved(tensor, device), inputs)

    def differentiated_inputs(self) -> frozenset[int]:
        """Among the leaves of the inputs: those that `get_inputs()` marks with `requires_grad`, else all floats."""
        return _differentiated_inputs(self)

    def unallocated(self, device: str = "cpu", model_class: type | None = None) -> Instance:
        """The model and its inputs as fake tensors, which have sizes, strides and types but no memory."""
        self.module()
        fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        model = with_large_tensors_fake(lambda: self.model(model_class=model_class), fake_mode)
        inputs = with_large_tensors_fake(self.inputs, fake_mode)
        _map_state(model, lambda tensor: as_fake(tensor, fake_mode, device))
        return Instance(model, tree_map_only(torch.Tensor, lambda t: as_fake(t, fake_mode, device), inputs), fake_mode)

    def placing(self, device: str) -> AbstractContextManager[None]:
        return cuda_on_cpu() if device == "cpu" and _names_cuda(self.path, self.source) else nullcontext()


def load_problem(
    path: str | Path, sizes: Mapping[str, str] | None = None, backward: bool = False, autocast: Autocast | None = None
) -> Problem:
    """Read and run an op file. `sizes` replaces top-level assignments, as `--set` does."""
    path = Path(path).absolute()
    source = with_model(with_values(read_python(path), sizes or {}, path.name), path.name)
    problem = Problem(path, source, backward=backward, autocast=autocast)
    module = problem.module()
    if not (isinstance(getattr(module, "Model", None), type) and issubclass(module.Model, torch.nn.Module)):
        raise InputError(f"{path.name}: `Model` must be a subclass of torch.nn.Module")
    if not callable(getattr(module, "get_inputs", None)):
        raise InputError(f"{path.name} has no `get_inputs()`: define it to return the list of forward's arguments")
    return problem


def unload(path: Path) -> bool:
    """Have the op file run again, and the edited ones among its imports. Returns whether it had been run."""
    if (imported := _IMPORTED.pop(path, None)) is None:
        return False
    if any(not module.path.exists() or read_python(module.path) != module.text for module in imported):
        for module in imported:
            sys.modules.pop(module.name, None)
    for cached in (_run_file, _names_cuda, _differentiated_inputs, _sibling_names):
        cached.cache_clear()
    return True


@lru_cache(maxsize=16)
def _run_file(path: Path, source: str) -> ModuleType:
    _IMPORTED[path] = Problem(path, source)._imported()
    module = ModuleType("kernelpro_op_" + hashlib.sha256(f"{path}{source}".encode()).hexdigest()[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and Dynamo look a class's module up there
    linecache.cache[str(path)] = (len(source), None, source.splitlines(keepends=True), str(path))
    folder = Folder(path.parent)
    folder.install()
    module.__package__ = folder.package
    for name in _sibling_names(path, source):  # another folder's file of the same name may have been imported
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and not folder.is_relative(name) and not Path(loaded).is_relative_to(path.parent):
            del sys.modules[name]
    lacks_gpu = _names_cuda(path, source) and not torch.cuda.is_available()
    custom_ops = set(OPDEFS)
    sys.path.insert(0, str(path.parent))
    try:
        placing = cuda_on_cpu() if lacks_gpu else nullcontext()
        with blaming(path, "running the file"), redirect_stdout(sys.stderr), placing:
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    for name in set(OPDEFS) - custom_ops:
        _keep_registered(name)
    if lacks_gpu:
        call_layers_on_cpu([module, *filter(None, map(sys.modules.get, _sibling_names(path, source)))])
    return module


@cache
def _keep_registered(name: str) -> torch.library.Library:
    """The file at other sizes, and each kernel file, define its custom op again.

    PyTorch would then free the dispatcher's entry, to which earlier modules still point. Any other kernel keeps it.
    """
    library = torch.library.Library(name.partition("::")[0], "IMPL")
    library.impl(name, torch.library.fallthrough_kernel, "Lazy")
    return library


@lru_cache(maxsize=16)
def _names_cuda(path: Path, source: str) -> bool:
    texts = (source, *Problem(path, source).files().values())
    return any(re.search(r"cuda|pin_memory|device=\d|\.to\(\d", ast.unparse(parse(text))) for text in texts)


@lru_cache(maxsize=16)
def _differentiated_inputs(problem: Problem) -> frozenset[int]:
    with torch.enable_grad():
        leaves = enumerate(tree_leaves(with_large_tensors_fake(problem.inputs)))
    floats = {place: x for place, x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()}
    return frozenset([place for place, x in floats.items() if x.requires_grad] or floats)


@lru_cache(maxsize=16)
def _read_by_model(source: str) -> set[str]:
    return {name for statement in needed_by(parse(source), ["Model"]) for name in names_bound(statement)}


@lru_cache(maxsize=16)
def _sibling_names(path: Path, source: str) -> list[str]:
    return [module.name for module in Problem(path, source)._imported()]


def _as_list(arguments: Any) -> list[Any]:
    if arguments is None:
        return []
    return list(arguments) if isinstance(arguments, list | tuple) else [arguments]


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """`tensor` on `device` with its strides, which `.to` drops when they have gaps or overlap."""
    if tensor.device.type == torch.device(device).type:
        return tensor
    storage = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return storage.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _transplant(reference: torch.nn.Module, model: torch.nn.Module) -> None:
    """Give each layer of `model` the weights and the sizes of its namesake in `reference`."""
    for path, layer in reference.named_modules():
        twin = model.get_submodule(path)
        twin._parameters.update(layer._parameters)
        twin._buffers.update(layer._buffers)
        sized = (int, float, tuple, torch.Tensor)
        vars(twin).update({name: value for name, value in vars(layer).items() if isinstance(value, sized)})


def _map_state(model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.nn.Module:
    """Replace every parameter, buffer and plain tensor attribute; tied ones stay tied."""
    converted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for layer in model.modules():
        for name, old in [*layer._parameters.items(), *layer._buffers.items(), *vars(layer).items()]:
            if isinstance(old, torch.Tensor):
                if id(old) not in converted:
                    new = convert(old.detach())
                    is_parameter = isinstance(old, torch.nn.Parameter)
                    converted[id(old)] = old, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
                setattr(layer, name, converted[id(old)][1])
        if isinstance(layer, torch.nn.RNNBase):
            layer._init_flat_weights()
    return model

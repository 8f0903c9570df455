"""Capture a problem's forward as graphs, without allocating its inputs."""

from __future__ import annotations

import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field, is_dataclass, replace
from io import StringIO
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.problem.blame import blaming
from kernelpro.problem.graph import SMALLEST_SIZE, Graph, Layer, Op, Value
from kernelpro.problem.joint import with_gradients
from kernelpro.problem.opfile import Instance, Problem
from kernelpro.problem.recorder import Recorder, Uncapturable, recording
from kernelpro.problem.scalars import Term, Traced, following, own_functions, term_of, traced, value_of
from kernelpro.records import InputError

MOST_REAL_ELEMENTS = 1 << 24
_PATCHING = threading.RLock()


@dataclass(frozen=True)
class Capture:
    """The model's own graph; or, past an obstacle, those of the outermost submodules that have none."""

    graphs: tuple[Graph, ...]
    obstacle: str | None = field(default=None, compare=False)
    ops: tuple[Op, ...] = field(default=(), compare=False)  # all that the model was seen to run
    tensors: tuple[Value, ...] = field(default=(), compare=False)  # its inputs and weights


def capture(problem: Problem, like: Capture | None = None, changes: Mapping[str, Any] | None = None) -> Capture:
    """`like` says which integers are symbolic. `changes` gives other shapes or numbers to some of the sources."""
    with _quietly():
        instance = problem.unallocated("cuda" if torch.cuda.is_available() else "cpu")
    return capture_instance(problem, instance, like, changes)


@contextmanager
def _quietly() -> Iterator[None]:
    with _PATCHING, redirect_stdout(StringIO()), warnings.catch_warnings(action="ignore"):
        yield


def capture_instance(
    problem: Problem, instance: Instance, like: Capture | None = None, changes: Mapping[str, Any] | None = None
) -> Capture:
    """Its tensors may be real: they are neither read nor changed."""
    with _quietly():
        symbolic = {graph.path: set(graph.sources) for graph in like.graphs} if like else {}
        whole = _Tracer(problem, instance.model, "", symbolic.get(""), changes or {})
        try:
            with blaming(problem.path, "forward()"):
                graph = whole.run(instance.inputs, {})
        except InputError as error:
            if like or not isinstance(error.__cause__, Exception) or not _runs_for_real(problem, instance):
                raise
            graph, whole.obstacle = None, f"{error} when run without values"
        graphs = [graph] if graph else []
        for path, (args, kwargs) in {} if graph else whole.calls.items():
            if not any(path.startswith(f"{outer.path}.") for outer in graphs):
                part = _Tracer(problem, instance.model.get_submodule(path), path, symbolic.get(path), {})
                graphs += filter(None, [part.run(args, kwargs)])
    tensors = (*whole.inputs.values(), *whole.weights.values())
    return Capture(tuple(graphs), whole.obstacle, tuple(whole.recorder.ops), tensors)


def _runs_for_real(problem: Problem, unallocated: Instance) -> bool:
    """Tells a fault of the op from a limit of fake tensors, where the op is small enough to try."""
    tensors = [*unallocated.model.state_dict().values(), *tree_leaves(unallocated.inputs)]
    if not unallocated.fake_mode or sum(x.numel() for x in tensors if isinstance(x, torch.Tensor)) > MOST_REAL_ELEMENTS:
        return False
    run_for_real(problem)
    return True


def run_for_real(problem: Problem) -> None:
    with _PATCHING, redirect_stdout(StringIO()), blaming(problem.path, "forward()"), torch.no_grad():
        problem.model()(*problem.inputs())


class _Watched:
    """A configuration object whose attribute reads are followed."""

    def __init__(self, inner: Any, read: Callable[[str, Any], Any]) -> None:
        object.__setattr__(self, "_watched", (inner, read))

    def __getattribute__(self, name: str) -> Any:
        inner, read = object.__getattribute__(self, "_watched")
        return read(name, getattr(inner, name))


class _Tracer:
    def __init__(
        self,
        problem: Problem,
        module: torch.nn.Module,
        path: str,
        symbolic: set[str] | None,
        changes: Mapping[str, Any],
    ) -> None:
        self.problem, self.module, self.path, self.symbolic, self.changes = problem, module, path, symbolic, changes
        self.recorder = Recorder(FakeTensorMode(allow_non_fake_inputs=True), problem.path.parent)
        self.paths = {id(layer): name for name, layer in module.named_modules()}
        self.settings = {
            name: Layer(type(layer).__name__, _hooks(layer), {}) if name else Layer("", 0, {})
            for name, layer in module.named_modules()
        }
        self.inputs: dict[str, Value] = {}
        self.weights: dict[str, Value] = {}
        self.stand_ins: dict[int, torch.Tensor] = {}
        self.fixed: dict[str, Any] = {}
        self.sources: dict[str, Term] = {}
        self.assigned: dict[str, torch.Tensor] = {}
        self.calls: dict[str, tuple[Any, Any]] = {}
        self.obstacle: str | None = None
        self.differentiated: set[str] = set()
        self.held_constant: set[int] = set()  # the ids of floating-point inputs that need no gradient

    def run(self, args: Any, kwargs: Any) -> Graph | None:
        """None if there is an obstacle."""
        try:
            if not self.problem.backward:
                return self._forward(args, kwargs)
            leaves = dict(enumerate(() if self.path else tree_leaves(args)))
            self.held_constant = {id(leaves[x]) for x in leaves.keys() - self.problem.differentiated_inputs()}
            with patch.object(torch.autograd.Function, "apply", self._refuse_own_backward):
                graph = self._forward(args, kwargs)
            device = next((x.device for x in self.stand_ins.values()), torch.device("cpu"))
            return with_gradients(graph, self.differentiated, self.recorder.count, device)
        except Uncapturable as error:
            self.obstacle = str(error)
            return None

    def _refuse_own_backward(self, *args: Any, **kwargs: Any) -> None:
        raise Uncapturable(f"{self.recorder.line()}: it calls a torch.autograd.Function, which has its own backward")

    def _forward(self, args: Any, kwargs: Any) -> Graph:
        branches: list[Term] = []
        signature = inspect.signature(self.module.forward)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments.update({name: self._argument(name, given) for name, given in bound.arguments.items()})
        functions = own_functions(self.problem.modules(), map(type, self.module.modules()))
        with self._watching(), following(branches, functions), recording(self.recorder):
            result = self.module(*bound.args, **bound.kwargs)
        if self.recorder.guesses:
            raise Uncapturable(f"{self.recorder.guesses[0]}: what runs next depends on a tensor's values")
        result = self._result(result)
        return Graph(
            self.path,
            _parameters(signature),
            self.inputs,
            self.weights,
            self.fixed,
            self.settings,
            self.sources,
            tuple(dict.fromkeys(branches)),
            tuple(self.recorder.ops),
            result,
            {text: self.recorder.value(tensor) for text, tensor in self.assigned.items()},
            self.recorder.tracks_gradients,
            self.recorder.names(),
        )

    def _result(self, result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            return self.recorder.value(result)
        if type(result) in (tuple, list):
            return type(result)(map(self._result, result))
        if type(result) is dict:
            return {key: self._result(item) for key, item in result.items()}
        if type(result).__module__ == "torch.return_types" or hasattr(result, "_fields"):
            return (
                type(result)(*map(self._result, result)) if hasattr(result, "_fields") else self._result(tuple(result))
            )
        if isinstance(result, Traced | float) or _is_literal(result):
            return term_of(result)
        raise Uncapturable(f"the forward returns a {type(result).__name__}, not tensors in tuples, lists or dicts")

    def _tensor(self, text: str, tensor: torch.Tensor, table: dict[str, Value]) -> torch.Tensor:
        if id(tensor) not in self.stand_ins or table is self.inputs:
            with (
                _disable_current_modes(),
                torch._C.DisableTorchFunction(),
                torch.inference_mode(),
                self.recorder.fake_mode,
            ):
                shape, strides = tensor.shape, tensor.stride()
                if text in self.changes:
                    shape, order = self.changes[text], sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
                    strides = torch.empty_permuted(shape, order).stride()
                self.stand_ins[id(tensor)] = torch.empty_strided(
                    shape, strides, dtype=tensor.dtype, device=tensor.device
                )
                table[text] = self.recorder.declare(self.stand_ins[id(tensor)])
                is_free = id(tensor) not in self.held_constant if table is self.inputs else tensor.requires_grad
                self.differentiated.update([text] if is_free and tensor.is_floating_point() else [])
        return self.stand_ins[id(tensor)]

    def _number(self, text: str, number: Any) -> Any:
        return traced(self.sources.setdefault(text, Term("source", (text,), self.changes.get(text, number))))

    def _argument(self, text: str, given: Any) -> Any:
        if isinstance(given, torch.Tensor):
            return self._tensor(text, given, self.inputs)
        if type(given) in (int, float):
            return self._number(text, given)
        if type(given) in (list, tuple):
            self.fixed[f"len({text})"] = len(given)
            return type(given)(self._argument(f"{text}[{index}]", item) for index, item in enumerate(given))
        if type(given) is dict:
            self.fixed[f"list({text})"] = list(given)
            return {key: self._argument(f"{text}[{key!r}]", item) for key, item in given.items()}
        if not _is_literal(given):
            raise Uncapturable(f"the argument {text} is a {type(given).__name__}, not a tensor or a literal")
        self.fixed[text] = given
        return given

    def _varies(self, text: str, value: Any) -> bool:
        if type(value) is int:
            return abs(value) >= SMALLEST_SIZE if self.symbolic is None else text in self.symbolic
        return type(value) is float or text.endswith(".training")

    def _attribute(self, path: str, name: str, value: Any) -> Any:
        """What the forward gets when it reads attribute `name` of the layer at `path`."""
        text = attribute_text(f"{path}.{name}")
        if text in self.assigned:
            return self.assigned[text]
        if isinstance(value, torch.Tensor):
            return self._tensor(text, value, self.weights)
        if self._varies(text, value):
            return self._number(text, value)
        if type(value) in (tuple, list) and any(
            isinstance(item, torch.Tensor) or self._varies(f"{text}[{index}]", item) for index, item in enumerate(value)
        ):
            items = [(f"{text}[{index}]", item) for index, item in enumerate(value)]
            return type(value)(
                self._tensor(at, item, self.weights) if isinstance(item, torch.Tensor) else self._number(at, item)
                for at, item in items
            )
        if _is_literal(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
            self.settings[path].attributes[name] = getattr(value, "__name__", value)
        elif is_configuration(value):
            return _Watched(
                value, lambda inner, got: got if inner[0] == "_" else self._attribute(path, f"{name}.{inner}", got)
            )
        return value

    @contextmanager
    def _watching(self) -> Iterator[None]:
        module_class = torch.nn.Module
        find_state, call, assign = module_class.__getattr__, module_class._call_impl, module_class.__setattr__

        def read(layer: torch.nn.Module, name: str) -> Any:
            try:
                value = object.__getattribute__(layer, name)
                if (name[0] == "_" and name in _BOOKKEEPING) or name not in object.__getattribute__(layer, "__dict__"):
                    return value
            except AttributeError:
                value = find_state(layer, name)
            return self._attribute(self.paths[id(layer)], name, value) if id(layer) in self.paths else value

        def write(layer: torch.nn.Module, name: str, value: Any) -> None:
            if id(layer) not in self.paths:
                return assign(layer, name, value)
            text = attribute_text(f"{self.paths[id(layer)]}.{name}")
            if not isinstance(value, torch.Tensor):
                raise Uncapturable(f"{self.recorder.line()}: the forward changes {text}")
            self.assigned[text] = value

        def enter(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            path = self.paths.get(id(layer))
            if path:
                self.calls.setdefault(path, tree_map_only(Traced, lambda number: number.term.value, (args, kwargs)))
            if path and isinstance(layer, torch.nn.RNNBase):
                return self._recurrent(attribute_text(path), layer, *args, **kwargs)
            return call(layer, *args, **kwargs)

        op_globals = vars(self.problem.module())
        sizes = {
            name: self._number(name, value)
            for name, value in self.problem.model_globals().items()
            if type(value) is int and self._varies(name, value)
        }
        with ExitStack() as stack:
            stack.enter_context(patch.dict(op_globals, {**sizes, "len": op_globals.get("len", _length)}))
            for name, method in (("__getattribute__", read), ("__setattr__", write), ("_call_impl", enter)):
                stack.enter_context(patch.object(module_class, name, method))
            yield

    def _recurrent(self, text: str, layer: Any, input: torch.Tensor, hx: Any = None) -> Any:
        """Recurrent layers stay whole: shape propagation would walk every time step."""
        state = SimpleNamespace(**vars(layer))
        with _disable_current_modes(), torch._C.DisableTorchFunction(), self.recorder.fake_mode:
            directions, width = 1 + state.bidirectional, state.proj_size or state.hidden_size
            batch = input.shape[:1] if state.batch_first else input.shape[1:2]
            lead = (directions * state.num_layers, *batch[: input.ndim - 2])
            shapes = [(*input.shape[:-1], directions * width), (*lead, width)]
            shapes += [(*lead, state.hidden_size)] if state.mode == "LSTM" else []
            given = [leaf for leaf in tree_leaves(hx) if leaf is not None]
            if input.shape[-1] != state.input_size or any(
                x.shape != s for x, s in zip(given, shapes[1:], strict=False)
            ):
                raise RuntimeError(f"{text} was given inputs or states of the wrong size")
            output, *last = (input.new_empty(shape) for shape in shapes)
            hidden = tuple(map(self.recorder.value, given))
            arguments = {"layer": text, "input": self.recorder.value(input), "hx": hidden}
            results = tuple(map(self.recorder.declare, (output, *last)))
            for name, weight in state._parameters.items():
                self._tensor(f"{text}.{name}", weight, self.weights)
        self.recorder.ops.append(Op("module", arguments, results, line=self.recorder.line()))
        return output, tuple(last) if state.mode == "LSTM" else last[0]


_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def is_configuration(value: Any) -> bool:
    is_record = is_dataclass(value) or isinstance(value, SimpleNamespace) or type(value).__name__.endswith("Config")
    return is_record and not isinstance(value, type)


def _hooks(layer: torch.nn.Module) -> int:
    tables = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return sum(map(len, tables))


def _length(sized: Any) -> Any:
    """The built-in `len` would strip a size of its formula."""
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


def attribute_text(path: str) -> str:
    """Python text for a dotted path below `self`."""
    parts = filter(None, path.split("."))
    return "self" + "".join(f".{part}" if part.isidentifier() else f"._modules[{part!r}]" for part in parts)


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_literal, itertools.chain(value, value.values() if isinstance(value, dict) else ())))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def _parameters(signature: inspect.Signature) -> str:
    if not all(p.default is p.empty or _is_literal(p.default) for p in signature.parameters.values()):
        raise Uncapturable("a default argument of the forward is not a literal")
    plain = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(plain))[1:-1]


def expand(op: Op, scale: int = 1) -> Graph | None:
    """`op` as torch's own decomposition of it, with every size but 1 multiplied by `scale`."""
    from torch._decomp import decomposition_table

    recorder = Recorder(FakeTensorMode())
    inputs: dict[str, Value] = {}

    def stand_in(value: Value) -> torch.Tensor:
        tensor = torch.empty([size if size == 1 else size * scale for size in value.shape], dtype=value.dtype)
        inputs[str(value.id)] = recorder.declare(tensor)
        return tensor

    try:
        with _PATCHING:
            with torch.inference_mode(), recorder.fake_mode:
                tensors = {value: stand_in(value) for value in dict.fromkeys(op.tensors())}
            given = tree_map_only(Value, tensors.get, {name: value_of(x) for name, x in op.arguments.items()})
            keywords = {
                argument.name: given.pop(argument.name)
                for argument in op.overload._schema.arguments
                if argument.kwarg_only
            }
            with torch.inference_mode(), recorder.fake_mode, recorder:
                result = op.overload.decompose(*given.values(), **keywords)
                if result is NotImplemented:
                    result = decomposition_table[op.overload](*given.values(), **keywords)
        results = tuple(map(recorder.value, tree_leaves(result)))
    except Exception:  # no decomposition, or none for these arguments: the op stays a PyTorch call
        return None
    ops = tuple(replace(part, line=op.line) for part in recorder.ops)
    return None if recorder.guesses else Graph("", "", inputs, {}, {}, {}, {}, (), ops, results, {})

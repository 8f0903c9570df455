"""Run one module's forward on fake tensors, and note all that it reads."""

from __future__ import annotations

import argparse
import enum
import inspect
import itertools
import keyword
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import partial
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.problem.autocast import autocasting
from kernelpro.problem.clauses import clauses_and_branches
from kernelpro.problem.early_slices import with_early_slices
from kernelpro.problem.effects import ObjectSnapshot
from kernelpro.problem.empty_slices import without_empty_slices
from kernelpro.problem.executed_lines import Execution, compares_with_booleans, is_users
from kernelpro.problem.graph import SMALLEST_SIZE, Free, Graph, Uncapturable, Value, variable_for
from kernelpro.problem.joint import with_gradients
from kernelpro.problem.logsumexps import with_late_logsumexps
from kernelpro.problem.matching import part_of
from kernelpro.problem.model_settings import BOOKKEEPING, DEFERRED, Describer, Reads
from kernelpro.problem.opfile import Problem
from kernelpro.problem.recorder import Recorder, recording
from kernelpro.problem.recurrent_layers import record_recurrent_layer
from kernelpro.problem.rolling import Key, Rolling
from kernelpro.problem.scalars import Term, Traced, following, own_functions, term_of, traced
from kernelpro.problem.softmaxes import with_whole_softmaxes

GLOBAL_HOOKS = [
    name for name in vars(torch.nn.modules.module) if name.startswith("_global_") and name.endswith("hooks")
]


class _Namespace(SimpleNamespace):
    """Stands in for a `SimpleNamespace`, whose class takes no `__getattribute__` of ours."""


class Tracer:
    def __init__(
        self,
        problem: Problem,
        module: torch.nn.Module,
        path: str,
        like: Graph | None,
        changes: Mapping[str, Any],
        unrolled: Collection[Key] = (),
    ) -> None:
        self.problem, self.module, self.path, self.like, self.changes = problem, module, path, like, changes
        self.autocast, self.moved_to = problem.autocast_dtype, ""
        self.recorder = Recorder(FakeTensorMode(allow_non_fake_inputs=True), problem.path.parent)
        self.recorder.requires_grad = None if problem.backward else {}
        self.reads = {id(layer): Reads(layer, name) for name, layer in module.named_modules()}
        self.snapshot = ObjectSnapshot()
        self.execution = Execution(self.snapshot.add_globals)
        self.inputs: dict[str, Value] = {}
        self.weights: dict[str, Value] = {}
        self.stand_ins: dict[int, tuple[str, torch.Tensor]] = {}
        self.originals: dict[int, tuple[str, torch.Tensor]] = {}  # by the id of the stand-in
        self.float_types: dict[str, str] = {}  # a NumPy float is traced as a Python one
        self.lacked: list[str] = []  # clauses about attributes that the forward looked for on tensors
        self.tied: dict[str, str] = {}
        self.fixed: dict[str, Any] = {}
        self.sources: dict[str, Term] = {}
        self.assigned: dict[str, torch.Tensor] = {}
        self.calls: dict[str, tuple[Any, Any]] = {}
        self.failure: str | None = None
        self.failures: list[str] = []  # after which the forward runs on, so that its submodules' calls are seen
        self.differentiated: set[str] = set()
        self.held_constant: set[int] = set()  # the ids of floating-point inputs that need no gradient
        self.rolling = self.recorder.rolling = Rolling(
            self.recorder,
            lambda x: x in like.rolled if like else x not in unrolled,
            not problem.backward,
            self.assigned,
        )
        self.rolling.is_known = like is not None
        self._patches = ExitStack()
        self._watched_classes: set[type] = set()
        self._namespaces: dict[int, _Namespace] = {}

    def run(self, args: Any, kwargs: Any) -> Graph | None:
        """None if it cannot be captured."""
        try:
            if not self.problem.backward:
                return self._forward(args, kwargs)
            leaves = dict(enumerate(() if self.path else tree_leaves(args)))
            self.held_constant = {id(leaves[x]) for x in leaves.keys() - self.problem.differentiated_inputs()}
            with patch.object(torch.autograd.Function, "apply", self._refuse_own_backward):
                graph = self._forward(args, kwargs)
            return with_gradients(graph, self.differentiated, self.recorder.count, self._device(), self.like)
        except Exception as error:
            earlier = self._earlier_failure()  # a made-up value, or a hook that did not run, may be the cause
            if not earlier and not isinstance(error, Uncapturable) and (self.like or not self.rolling.tried):
                raise
            self.failure = earlier or str(error) or "a loop cannot be rolled at these sizes"
            return None

    def forward_under(self, device: str, autocast: torch.dtype | None, args: Any, kwargs: Any) -> Graph:
        """The forward alone, as it would run with all its tensors on `device`. Raises if it cannot be captured."""
        self.autocast, self.moved_to = autocast, device
        return self._forward(args, kwargs)

    def _device(self) -> torch.device:
        tensors = itertools.chain((x for _, x in self.stand_ins.values()), self.module.parameters())
        return torch.device(self.moved_to or next((x.device for x in tensors), "cpu"))

    def _earlier_failure(self) -> str | None:
        guesses = [f"{line}: what runs next depends on a tensor's values" for line in self.recorder.guesses]
        return next(iter(self.failures + guesses), None)

    def _refuse_own_backward(self, *args: Any, **kwargs: Any) -> None:
        raise Uncapturable(f"{self.recorder.line()}: it calls a torch.autograd.Function, which has its own backward")

    def _forward(self, args: Any, kwargs: Any) -> Graph:
        if "forward" in vars(self.module):
            self.failures.append("the module's forward has been replaced on the instance")
        branches = self.rolling.branches
        signature = inspect.signature(self.module.forward)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments.update({name: self._argument(variable_for(name), x) for name, x in bound.arguments.items()})
        forward, args, kwargs = self.module.forward, bound.args, bound.kwargs
        functions = own_functions(self.problem.modules(), map(type, self.module.modules()))
        placing = self.problem.placing(self._device().type)
        with self._grad_mode(), autocasting(self._device().type, self.autocast):
            with self._free_globals(signature) as free, following(branches, functions, **self.rolling.conversions()):
                self.snapshot.add("self", self.module)
                self.snapshot.add("an argument", (args, kwargs))
                try:
                    with self._watching(), recording(self.recorder), placing, self.execution.followed():
                        result = forward(*args, **kwargs)
                finally:
                    changed = self.snapshot.restore()
                result = self._result(result)
                self.rolling.check((result, [self.recorder.value(x) for x in self.assigned.values()]))
            caught = [
                str(error) or "it catches an error"
                for error in self.execution.raised
                if isinstance(error, Uncapturable)
            ]
            changes = [f"the forward changes {changed}"] if changed else []
            if failure := self._earlier_failure() or next(iter(caught + self.recorder.failures + changes), None):
                raise Uncapturable(failure)
            describer = Describer(self.reads, self.execution, free, self.recorder.measured)
            settings = describer.model(self.module)
        externals = self.inputs | self.weights
        clauses, more = clauses_and_branches(self.recorder, self.execution, externals, result, self._device())
        for text, tensor in self.originals.values() if "Parameter" in self.execution.names() else ():
            clauses.append(
                f"{'not ' * (not isinstance(tensor, torch.nn.Parameter))}isinstance({text}, torch.nn.Parameter)"
            )
        if "<type>" in self.execution.names():
            clauses += [f"type({text}).__name__ == {name!r}" for text, name in self.float_types.items()]
        graph = Graph(
            self.path,
            _parameters(signature),
            self.inputs,
            self.weights,
            self.fixed,
            settings,
            self.sources,
            tuple(dict.fromkeys(branches + more)),
            tuple(self.recorder.ops),
            result,
            {text: self.recorder.value(tensor) for text, tensor in self.assigned.items()},
            self.recorder.tracks_gradients,
            self.recorder.naming.values(self.recorder.ops),
            clauses=(*(f"{text} is {first}" for text, first in self.tied.items()), *clauses, *self.lacked),
            enters_autocast=bool(self.execution.autocasts),
            has_opened_ops=self.recorder.has_opened_ops,
            asks_for_types=not {"isinstance", "<type>", "type"}.isdisjoint(self.execution.names()),
            rolled=frozenset(self.rolling.tried),
            layers=self.recorder.naming.layers,
            size_names=self.recorder.naming.sizes,
        )
        graph = with_whole_softmaxes(without_empty_slices(graph), self.recorder.new_id)
        return with_early_slices(with_late_logsumexps(graph))

    def _result(self, result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            return self.recorder.value(result)
        if type(result) in (tuple, list):
            return type(result)(map(self._result, result))
        if type(result) is dict and _is_literal(list(result)):
            return {key: self._result(item) for key, item in result.items()}
        if type(result).__module__ == "torch.return_types":
            return self._result(tuple(result))
        # A kernel file makes a named tuple by the name that the op file has for its class.
        if hasattr(result, "_fields") and vars(self.problem.module()).get(type(result).__name__) is type(result):
            return type(result)(*map(self._result, result))
        if isinstance(result, Traced) or _is_literal(result):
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
                stand_in = torch.empty_strided(
                    shape, strides, dtype=tensor.dtype, device=self.moved_to or tensor.device
                )
                stand_in._is_param = isinstance(tensor, torch.nn.Parameter)
                table[text] = self.recorder.declare(stand_in)
                self.originals[id(stand_in)] = text, tensor
                # An input is never tied: the next call may pass other tensors.
                self.stand_ins[id(tensor if table is self.weights else stand_in)] = text, stand_in
                is_free = id(tensor) not in self.held_constant if table is self.inputs else tensor.requires_grad
                self.differentiated.update([text] if is_free and tensor.is_floating_point() else [])
                if self.recorder.requires_grad is not None:
                    self.recorder.requires_grad[table[text]] = table is self.weights and tensor.requires_grad
                return stand_in
        first, stand_in = self.stand_ins[id(tensor)]
        self.tied.update({text: first} if text != first else {})
        return stand_in

    def _number(self, text: str, number: Any) -> Any:
        if isinstance(number, float):
            self.float_types[text] = type(number).__name__
        value = self.changes.get(text, float(number) if isinstance(number, float) else number)
        return traced(self.sources.setdefault(text, Term("source", (text,), value)))

    def _argument(self, text: str, given: Any) -> Any:
        if isinstance(given, torch.Tensor):
            return self._tensor(text, given, self.inputs)
        if type(given) is int or isinstance(given, float):
            return self._number(text, given)
        if type(given) in (list, tuple, dict):
            self.fixed[f"type({text}).__name__"] = type(given).__name__
        if type(given) in (list, tuple):
            self.fixed[f"len({text})"] = len(given)
            return type(given)(self._argument(f"{text}[{index}]", item) for index, item in enumerate(given))
        if type(given) is dict and _is_literal(list(given)):
            self.fixed[f"list({text})"] = list(given)
            return {key: self._argument(f"{text}[{key!r}]", item) for key, item in given.items()}
        if not _is_literal(given):
            raise Uncapturable(f"the argument {text} is a {type(given).__name__}, not a tensor or a literal")
        self.fixed[text] = given
        return given

    def _varies(self, text: str, value: Any) -> bool:
        if type(value) is int:
            return abs(value) >= SMALLEST_SIZE if self.like is None else text in self.like.sources
        return isinstance(value, float) or (type(value) is bool and text.endswith(".training"))

    def _attribute(self, reads: Reads, name: str, value: Any) -> Any:
        """What the forward gets when it reads an attribute of a layer, or of an object that a layer holds."""
        text = self._text(reads, name)
        if text in self.assigned:
            return self.assigned[text]
        reads.attributes.setdefault(name, DEFERRED)
        if isinstance(value, Traced) or name in BOOKKEEPING or name.startswith("__"):
            return value
        if is_configuration(value):
            return self._watched(value, f"{reads.path}.{name}".lstrip("."))
        if name == "training" and compares_with_booleans(sys._getframe(2).f_code) and self._varies(text, value):
            reads.attributes[name] = Free(text, "<bool>")
            return self._number(text, value).pinned()
        if found := self._stand_in(text, value):
            value, reads.attributes[name] = found
        return value

    def _stand_in(self, text: str, value: Any) -> tuple[Any, Any] | None:
        """For a value with tensors or numbers that the kernels take as arguments: its stand-in and its settings."""
        if isinstance(value, torch.Tensor):
            return self._tensor(text, value, self.weights), "<Tensor>"
        if self._varies(text, value):
            number = self._number(text, value)
            return number, Free(text, f"<{type(number.term.value).__name__}>")
        if type(value) not in (tuple, list) or not all(_is_literal(x) or isinstance(x, torch.Tensor) for x in value):
            return None
        texts = [f"{text}[{index}]" for index in range(len(value))]
        if not any(isinstance(x, torch.Tensor) or self._varies(at, x) for at, x in zip(texts, value, strict=True)):
            return None
        pairs = [
            (self._number(at, x), Free(at, "<int>")) if type(x) is int else self._stand_in(at, x) or (x, x)
            for at, x in zip(texts, value, strict=True)
        ]
        items, settings = (type(value)(column) for column in zip(*pairs, strict=True))
        self.snapshot.add(text, items)
        return items, settings

    def _text(self, reads: Reads, name: str) -> str:
        owner = attribute_text(self.module, reads.path)
        if name.isidentifier() and not keyword.iskeyword(name):
            return f"{owner}.{name}"
        attributes = object.__getattribute__(reads.owner, "__dict__")
        table = next((x for x in ("_parameters", "_buffers", "_modules") if name in attributes.get(x, ())), "__dict__")
        return f"{owner}.{table}[{name!r}]"

    def _watched(self, value: Any, path: str) -> Any:
        reads = self.reads.setdefault(id(value), Reads(value, path))
        if type(value) is SimpleNamespace:
            if id(value) not in self._namespaces:
                self._namespaces[id(value)] = twin = _Namespace(**vars(value))
                self.reads[id(twin)] = reads
                self.snapshot.add(f"self.{path}", twin)
            value = self._namespaces[id(value)]
        self._watch_class(type(value))
        return value

    def _watch_class(self, kind: Any) -> None:
        if kind in self._watched_classes:
            return
        self._watched_classes.add(kind)
        original = kind.__getattribute__

        def read(owner: Any, name: str) -> Any:
            if (reads := self.reads.get(id(owner))) is None:
                return original(owner, name)
            if name == "__dict__" and sys._getframe(1).f_globals.get("__name__") == torch.nn.Module.__module__:
                return original(owner, name)
            try:
                value = original(owner, name)
            except AttributeError:
                if not issubclass(type(owner), torch.nn.Module) and self._text(reads, name) not in self.assigned:
                    reads.attributes.setdefault(name, DEFERRED)
                    raise
                if self._text(reads, name) in self.assigned:
                    return self.assigned[self._text(reads, name)]
                reads.attributes.setdefault(name, DEFERRED)
                if type(owner).__getattr__ is not torch.nn.Module.__getattr__:
                    raise
                value = torch.nn.Module.__getattr__(owner, name)
            defined = inspect.getattr_static(type(owner), name, None)
            if (
                hasattr(type(defined), "__get__")
                and type(defined) is not MemberDescriptorType
                and not (type(defined) is not FunctionType and name in original(owner, "__dict__"))
            ):
                reads.attributes.setdefault(name, DEFERRED)  # a method or a property, which reads for itself
                return value
            return self._attribute(reads, name, value)

        self._patches.enter_context(patch.object(kind, "__getattribute__", read))

    @contextmanager
    def _grad_mode(self) -> Iterator[None]:
        """The user's code sees the mode in which the kernels will run, not that of the recorder."""
        is_enabled, is_inference = torch.is_grad_enabled, torch.is_inference_mode_enabled

        def is_for_user() -> bool:
            name = sys._getframe(2).f_globals.get("__name__")
            return is_users(name) or name == part_of.__module__

        answers: dict[str, Any] = {
            "is_grad_enabled": lambda: is_enabled() and (self.problem.backward or not is_for_user()),
            "is_inference_mode_enabled": lambda: is_inference() and not is_for_user(),
        }
        with torch.enable_grad(), patch.multiple(torch, **answers):
            yield

    @contextmanager
    def _free_globals(self, signature: inspect.Signature) -> Iterator[tuple[dict[str, Any], set[str]]]:
        """The op file's top-level sizes."""
        namespace = vars(self.problem.module())
        sizes = {
            name: self._number(name, value)
            for name, value in self.problem.model_globals().items()
            if type(value) is int and self._varies(name, value)
            if name == variable_for(name) and name not in signature.parameters
        }
        with patch.dict(namespace, sizes):
            yield namespace, set(sizes)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        module_class = torch.nn.Module
        call, assign = module_class._call_impl, module_class.__setattr__

        def write(layer: torch.nn.Module, name: str, value: Any) -> None:
            if id(layer) not in self.reads:
                return assign(layer, name, value)
            text = self._text(reads := self.reads[id(layer)], name)
            if isinstance(value, torch.Tensor):
                self.assigned[text] = value
                reads.attributes.setdefault(name, "<any>")
            else:
                self.failures.append(f"{self.recorder.line()}: the forward changes {text}")
                self.assigned.pop(text, None)
                assign(layer, name, term_of(value).value if isinstance(value, Traced) else value)

        def enter(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            reads = self.reads.get(id(layer))
            if reads:
                reads.is_called = True
                self.calls.setdefault(reads.path, tree_map_only(Traced, lambda x: x.term.value, (args, kwargs)))
            if not all(map(is_weight_hook, part_of(layer, "hooks()"))):
                where = attribute_text(self.module, reads.path) if reads else f"a {type(layer).__name__}"
                self.failures.append(f"{self.recorder.line()}: {where} has a hook, which must run in every call")
                return layer.forward(*args, **kwargs)
            if reads and reads.path and isinstance(layer, torch.nn.RNNBase):
                text, read = attribute_text(self.module, reads.path), partial(self._attribute, reads)
                return record_recurrent_layer(self.recorder, reads, text, read, *args, **kwargs)
            if not (reads and reads.path):
                return call(layer, *args, **kwargs)
            return self.recorder.in_layer(
                attribute_text(self.module, reads.path), layer, lambda: call(layer, *args, **kwargs)
            )

        def missing(tensor: torch.Tensor, name: str) -> Any:
            if id(tensor) in self.originals and is_users(sys._getframe(1).f_globals.get("__name__")):
                text, original = self.originals[id(tensor)]
                if name in vars(original):
                    raise Uncapturable(f"{self.recorder.line()}: it reads {text}.{name}, an attribute of a tensor")
                self.lacked.append(f"not hasattr({text}, {name!r})")
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")

        def to_list(tensor: torch.Tensor, original: Any = FakeTensor.tolist) -> Any:
            return original(tensor) if (listed := self.rolling.as_list(tensor)) is None else listed

        with self._patches, self.rolling.indexing_lists():
            self._patches.enter_context(patch.object(FakeTensor, "tolist", to_list))
            self._watch_class(module_class)
            self._patches.enter_context(patch.object(FakeTensor, "__getattr__", missing, create=True))
            self._patches.enter_context(patch.multiple(module_class, __setattr__=write, _call_impl=enter))
            for name in GLOBAL_HOOKS:
                self._patches.enter_context(patch.object(torch.nn.modules.module, name, {}))
            yield


def is_configuration(value: Any) -> bool:
    """An object whose state is its attributes, so that following reads of them misses nothing."""
    kind = type(value)
    if issubclass(kind, type | enum.Enum | torch.nn.Module):
        return False
    plain = (object, SimpleNamespace, argparse.Namespace, *argparse.Namespace.__bases__)
    if not all(
        base in plain or base.__module__ in ("abc", "typing") or is_users(base.__module__) for base in kind.__mro__
    ):
        return False
    return (
        kind is SimpleNamespace or is_dataclass(kind) or (kind is not object and not kind.__flags__ & _IMMUTABLE_TYPE)
    )


_IMMUTABLE_TYPE = 1 << 8  # of classes that are written in C


def is_weight_hook(hook: Any) -> bool:
    """Weight norm and pruning are hooks that only compute a weight, and are part of the op."""
    return type(hook).__module__.startswith("torch.nn.utils.")


def attribute_text(module: torch.nn.Module, path: str) -> str:
    """Python text for a dotted path below `module`, which is `self`."""
    text = "self"
    owner: Any = module
    for part in filter(None, path.split(".")):
        children = object.__getattribute__(owner, "_modules") if isinstance(owner, torch.nn.Module) else {}
        is_list = text != "self" and type(owner) in (torch.nn.ModuleList, torch.nn.Sequential)
        if is_list and part.isdigit() and list(children)[int(part) : int(part) + 1] == [part]:
            text += f"[{part}]"
        else:
            text += f".{part}" if part.isidentifier() and not keyword.iskeyword(part) else f"._modules[{part!r}]"
        owner = children.get(part)
    return text


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_literal, itertools.chain(value, value.values() if isinstance(value, dict) else ())))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def _parameters(signature: inspect.Signature) -> str:
    if not all(p.default is p.empty or _is_literal(p.default) for p in signature.parameters.values()):
        raise Uncapturable("a default argument of the forward is not a literal")
    plain = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(plain))[1:-1]

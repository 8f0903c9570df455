"""Write down all that a forward read besides its arguments, in the form that `matching` compares a model with.

Layers and the objects that they hold are described by the attributes that were read. A global or a closure variable is
described as far as the lines that ran can have used it. What cannot be described ends the capture.
"""

from __future__ import annotations

import argparse
import builtins
import enum
import functools
import logging
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from kernelpro.intercept import cpu_as_cuda
from kernelpro.problem.executed_lines import Execution, Use, is_installed, is_users
from kernelpro.problem.graph import Free, Uncapturable
from kernelpro.problem.matching import ABSENT, kind_of, part_of

MOST_PARTS = 200_000
BOOKKEEPING = frozenset([*vars(torch.nn.Module()), "_compiled_call_impl", "_call_impl"]) - {"training"}
DEFERRED = object()  # in place of the settings of an attribute: describe its value after the forward
WHOLE: Collection[Use] = [()]
UNREPEATABLE = re.compile(r"(_?random|time|datetime|secrets|uuid|numpy\.random)\b")
QUERY = re.compile(r"(is|are|get)_\w+|getenv")  # of PyTorch's global state, or of the environment
SAME_EITHER_WAY = re.compile(r"compiling|tracing|scripting|exporting|is_available|is_initialized$")


@dataclass
class Reads:
    """What a forward read of one layer, or of one object that a layer holds."""

    owner: Any
    path: str
    attributes: dict[str, Any] = field(default_factory=dict)
    is_called: bool = False


def _as_written(call: Any) -> Any:
    """A layer's `__call__` as the op file has it, and as a kernel file's copy will."""
    return call.__wrapped__ if getattr(call, "__globals__", None) is vars(cpu_as_cuda) else call


class Describer:
    def __init__(
        self,
        reads: Mapping[int, Reads],
        execution: Execution,
        free_globals: tuple[dict[str, Any], Collection[str]],
        measured: Mapping[int, Collection[str]],
    ) -> None:
        """`free_globals` is a namespace and its names that are sources. `measured` is as the recorder has it."""
        self.reads, self.execution, self.free_globals, self.measured = reads, execution, free_globals, measured
        self.names = execution.names()
        self.open: list[int] = []
        self.count = 0
        self.functions: dict[FunctionType, Any] = {}

    def model(self, module: torch.nn.Module) -> dict[Any, Any]:
        by_path = {reads.path: reads for reads in self.reads.values()}
        for path in [reads.path for reads in self.reads.values() if reads.attributes or reads.is_called]:
            while path:  # sources are read along this path, whichever the forward took
                path, _, name = path.rpartition(".")
                by_path[path].attributes.setdefault(name, DEFERRED)
        original = part_of(module, "original()")
        settings = {"original()": {"is": kind_of(original), "forward": self.value(original.forward, "forward")}}
        settings |= {key: x for key, x in self._watched(by_path[""]).items() if key not in ("is", "forward")}
        return settings | ({"Tensor()": methods} if (methods := self._tensor_methods()) else {})

    def _tensor_methods(self) -> dict[str, Any]:
        """Those that the forward could have called, since a program may replace them on the class."""
        named = self.names.union(*self.execution.layer_names.values()) - set(dir(type))
        methods = {name: getattr(torch.Tensor, name, None) for name in sorted(named | self.execution.operators())}
        return {
            name: self.value(x, f"Tensor.{name}") if kind_of(x).startswith("<def ") else kind_of(x)
            for name, x in methods.items()
            if callable(x)
        }

    def _watched(self, reads: Reads) -> dict[Any, Any]:
        owner, attributes = reads.owner, dict(reads.attributes)
        settings: dict[Any, Any] = {"is": kind_of(owner)}
        if "__dict__" in attributes:
            settings["vars()"] = part_of(owner, "vars()")
            attributes = dict.fromkeys(settings["vars()"], DEFERRED) | attributes
        if isinstance(owner, torch.nn.Module):
            for table, key in (("_modules", "layers()"), ("_parameters", "weights()"), ("_buffers", "weights()")):
                if table in attributes:
                    settings[key] = part_of(owner, key)
                    attributes = dict.fromkeys(settings[key], DEFERRED) | attributes
            if reads.is_called and reads.path:
                settings["hooks()"] = self.value(part_of(owner, "hooks()"), "a hook")
                attributes["forward"] = DEFERRED
                if any(is_users(x.__module__) for x in type(owner).__mro__):
                    settings["__call__"] = self.value(_as_written(type(owner).__call__), "__call__")
        for name, known in (dict.fromkeys(self._special_methods(owner), DEFERRED) | attributes).items():
            if name in BOOKKEEPING or name in ("__dict__", "__class__"):
                continue
            path = f"{reads.path}.{name}".lstrip(".")
            value = part_of(owner, name) if known is DEFERRED else None
            is_method = isinstance(value, FunctionType) and name not in getattr(owner, "__dict__", ())
            if known is not DEFERRED:
                settings[name] = known
            elif is_method and name != "forward" and not is_users(value.__globals__.get("__name__")):  # type: ignore[union-attr]
                settings["overrides()"] = part_of(owner, "overrides()")
            elif id(value) in self.reads and self.reads[id(value)].path == path:
                settings[name] = self._watched(self.reads[id(value)])
            elif type(value) is object and value is not ABSENT:
                raise Uncapturable(f"self.{path} is a bare object, which a guard cannot tell from another")
            elif not name.startswith("__") or is_method:
                settings[name] = self.value(value, f"self.{path}")
        return settings

    def _special_methods(self, owner: Any) -> Iterator[str]:
        """Python calls `__call__`, `__getitem__` and their like without reading an attribute."""
        for kind in (x for x in type(owner).__mro__ if is_users(x.__module__)):
            for name, member in vars(kind).items():
                if name.startswith("__") and isinstance(member, FunctionType) and self.execution.ran(member.__code__):
                    yield from [name] if name != "__getattribute__" else []

    def value(self, value: Any, name: str, uses: Collection[Use] = WHOLE) -> Any:
        """`name` is for messages."""
        self.count += 1
        if self.count > MOST_PARTS:
            raise Uncapturable(f"the forward reads {name}, which is too large for a guard to check")
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return value
        if id(value) in self.reads:
            return f"<self.{self.reads[id(value)].path}>"
        if id(value) in self.open or value is ABSENT:
            return kind_of(value)
        self.open.append(id(value))
        try:
            if type(value) in (tuple, list, torch.Size):
                return (list if type(value) is list else tuple)(self.value(x, name) for x in value)
            if isinstance(value, torch.Tensor):
                facts = {key: self.value(getattr(value, key), name) for key in self.measured.get(id(value), ())}
                return {"is": "<Tensor>", **facts} if facts else "<Tensor>"
            self._refuse_unrepeatable(value, name)
            parts = self._used_parts(value, name, uses)
            parts = self._all_parts(value, name) if parts is None else parts
            return {"is": kind_of(value), **parts} if parts else kind_of(value)
        finally:
            self.open.pop()

    def _refuse_unrepeatable(self, value: Any, name: str) -> None:
        owner = value.__self__ if isinstance(value, MethodType | BuiltinFunctionType) else value
        origins = [owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__]
        origins += [getattr(value, "__module__", None) or ""] if callable(value) else []
        is_own = isinstance(value, ModuleType | type | FunctionType) and not any(map(UNREPEATABLE.match, origins))
        if not is_own and (any(map(UNREPEATABLE.match, origins)) or isinstance(value, Iterator)):
            raise Uncapturable(f"the forward uses {name}, which gives another value in each call")

    def _used_parts(self, value: Any, name: str, uses: Collection[Use]) -> dict[Any, Any] | None:
        """None if all of `value` may have been used."""
        if isinstance(value, FunctionType) or (not all(uses) and not isinstance(value, ModuleType)):
            return None
        following: dict[Any, set[Use]] = defaultdict(set)
        is_ours = not isinstance(value, ModuleType) or is_users(value.__name__)
        for use in uses:
            if not use:
                members = self.names.intersection(vars(value)) if is_ours else ()
                following |= {member: following[member] | {()} for member in members}
            elif (key := _key_of(value, use)) is not None:
                following[key].add(use[2:] if use[0][0] == "attribute" and isinstance(key, tuple) else use[1:])
            elif not isinstance(value, ModuleType):
                return None
        parts = {}
        for key in sorted(following, key=repr):
            part = _read(value, key)
            if isinstance(value, Mapping) and part is None:
                parts["__contains__", key[1]] = key[1] in value
            if isinstance(value, ModuleType) and is_ours and is_installed(getattr(value, "__file__", None) or ""):
                parts |= self._of_installed(key, part, following[key])
            elif is_ours or not callable(part) or value.__name__ in ("torch", "torch.nn.functional"):
                parts[key] = self.value(part, f"{name}.{key if isinstance(key, str) else key[-1]}", following[key])
        return parts

    def _all_parts(self, value: Any, name: str) -> dict[Any, Any]:
        if isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__")):
            if value not in self.functions:
                self.functions[value] = self._function(value) if self.execution.ran(value.__code__) else {}
            return self.functions[value]
        keys = list(self._keys(value, name))
        parts = {key: self.value(part_of(value, key), name) for key in keys}
        if isinstance(value, FunctionType) and value.__name__ == "forward" and (called := self._functional(value)):
            parts["F"] = called
        if isinstance(value, torch.nn.Module):
            parts["hooks()"] = self.value(part_of(value, "hooks()"), name)
        return parts

    def _functional(self, forward: FunctionType) -> dict[str, Any]:
        """The functions that one of PyTorch's layers calls. DeepSpeed, for one, replaces `F.linear`."""
        functional, used = torch.nn.functional, self.execution.layer_names[forward.__globals__["__name__"]]
        names = [x for x in sorted(used.intersection(vars(functional))) if x.islower() and not x.startswith("_")]
        names = [x for x in names if callable(getattr(functional, x)) and forward.__globals__.get("F") is functional]
        return {x: self.value(getattr(functional, x), f"F.{x}") for x in names}

    def _keys(self, value: Any, name: str) -> Iterator[Any]:
        kind = type(value)
        if isinstance(value, type):
            if is_users(value.__module__):
                own = [key for key, x in vars(value).items() if self._is_used_member(key, x)]
                yield from own + ["__bases__"] * any(is_users(x.__module__) for x in value.__bases__)
        elif isinstance(value, FunctionType):
            yield from [".__wrapped__"] if hasattr(value, "__wrapped__") else []
        elif isinstance(value, MethodType | BuiltinFunctionType):
            yield from ["__func__"] if isinstance(value, MethodType) else []
            yield from [] if isinstance(value.__self__, ModuleType | type | None) else ["__self__"]
        elif isinstance(value, property | functools.partial | enum.Enum):
            yield from (key for key in ("fget", "func", "args", "keywords", "_value_") if hasattr(value, key))
        elif kind is type(functools.lru_cache(len)):
            yield from (
                []
                if is_installed(getattr(value.__wrapped__, "__code__", _key_of.__code__).co_filename)
                else ["__wrapped__"]
            )
        elif kind_of(value).startswith(("<op ", "<numpy ", "<method ")) or isinstance(value, logging.Logger):
            return
        elif (
            isinstance(value, Mapping | list | tuple | set | frozenset | deque)
            or hasattr(value, "__dict__")
            or is_users(kind.__module__)
        ):
            yield from ["items()"] if isinstance(value, Mapping | list | tuple | set | frozenset | deque) else []
            yield from self._attributes(value)
        elif " at 0x" not in repr(value):
            yield from [] if kind_of(value) == f"<{value!r}>" else [("__repr__",)]
        elif kind is not object and kind.__module__ != "_thread":
            raise Uncapturable(f"the forward reads {name}, a {kind.__name__}, whose state a guard cannot check")

    def _attributes(self, value: Any) -> list[str]:
        own = part_of(value, "vars()") if hasattr(value, "__dict__") else []
        if isinstance(value, torch.nn.Module):
            own = [*(x for x in own if x not in BOOKKEEPING), *value._modules, *value._parameters, *value._buffers]
        bases = [x for x in type(value).__mro__ if is_users(x.__module__)]
        members = [key for base in bases for key, x in vars(base).items() if self._is_used_member(key, x)]
        is_open = isinstance(value, argparse.Namespace | SimpleNamespace) or bool(bases)
        is_open |= not self.names.isdisjoint(["getattr", "hasattr"])
        return list(dict.fromkeys([*["vars()"] * bool(is_open and hasattr(value, "__dict__")), *own, *members]))

    def _is_used_member(self, name: str, member: Any) -> bool:
        if isinstance(function := getattr(member, "__func__", getattr(member, "fget", member)), FunctionType):
            return self.execution.ran(function.__code__) or (
                name in self.names and not name.startswith("__") and hasattr(function, "__wrapped__")
            )
        return name in self.names and not name.startswith("__")

    def _function(self, function: FunctionType) -> dict[Any, Any]:
        code, parts = function.__code__, dict[Any, Any]()
        namespace, free = self.free_globals
        uses = dict(self.execution.uses(code))
        if "__class__" in code.co_freevars and "super" in uses:
            uses["__class__"] = {(("attribute", "__bases__"),)}
        for name in sorted(uses):
            value = part_of(function, name)
            if value is ABSENT and hasattr(builtins, name):
                if name in ("open", "input", "eval", "exec", "globals"):
                    raise Uncapturable(f"{code.co_name} calls {name}(), whose result a guard cannot check")
                if (("attribute", "__getattribute__"),) in {x[:1] for x in uses[name]} and code.co_name[:2] != "__":
                    raise Uncapturable(f"{code.co_name} calls {name}.__getattribute__(), which capture cannot follow")
                parts |= {} if is_installed(code.co_filename) else {name: kind_of(ABSENT)}  # a global would hide it
            elif function.__globals__ is namespace and name in free and name not in code.co_freevars:
                parts[name] = Free(name, "<int>")
            elif is_installed(code.co_filename):
                parts |= self._of_installed(name, value, uses[name])
            else:
                parts[name] = self.value(value, name, uses[name])
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) and not is_installed(code.co_filename):
                parts[f".{name}"] = self.value(getattr(function, name), name)
        for name in sorted(self.names.intersection(vars(function)) - {"__wrapped__"}):
            parts[f".{name}"] = self.value(getattr(function, name), name)
        return {name: x for name, x in parts.items() if not (isinstance(x, str) and x.startswith("<module "))}

    def _of_installed(self, name: Any, value: Any, uses: Collection[Use]) -> dict[Any, Any]:
        """A library's caches and registries differ between processes, so of its globals only these kinds count."""
        is_code = isinstance(value, FunctionType | ModuleType | functools.partial | MethodType) or name == "__bases__"
        is_public = isinstance(name, str) and not name.startswith("_")
        is_setting = isinstance(value, bool | int | float | str | tuple | None | torch.dtype) or (
            isinstance(value, dict | argparse.Namespace | SimpleNamespace) and all(uses)
        )
        return (
            {name: self.value(value, str(name), uses)}
            if is_code or name == "__class__" or (is_public and is_setting)
            else {}
        )


def _key_of(value: Any, use: Use) -> Any:
    """The one part of `value` that a use reads, as `part_of` takes it; or None."""
    (action, *given), (next_action, *arguments) = use[0], use[1] if len(use) > 1 else ("",)
    if isinstance(value, Mapping):
        if action == "item" or (given == ["get"] and next_action == "call" and arguments):
            key = given[0] if action == "item" else arguments[0]
            return None if hasattr(value, "__missing__") or not isinstance(key, str | int) else ("get", key)
        return None
    if action != "attribute" or given[0] == "__dict__":
        return None
    if isinstance(value, ModuleType):
        is_query = not is_users(value.__name__) and next_action == "call" and QUERY.fullmatch(given[0])
        if is_query and "distributed" not in value.__name__ and SAME_EITHER_WAY.search(given[0]):
            return None
        return (given[0], *arguments) if is_query else given[0]
    member = getattr(value if isinstance(value, type) else type(value), given[0], None)
    if isinstance(value, type):
        return None if isinstance(member, MethodType) else given[0]
    return None if callable(member) or isinstance(member, property) or isinstance(value, enum.Enum) else given[0]


def _read(owner: Any, key: Any) -> Any:
    try:
        return part_of(owner, key)
    except Exception as error:
        raise Uncapturable(f"the forward asks for {key[0]}(), which raised {type(error).__name__}") from None

"""Compare a model with the settings that it had at capture. Kernel files carry a copy of these functions.

Settings are nested literals. A string in angle brackets is a kind, as `kind_of` gives it, or one of `FREE`. A dict has
a kind under "is", and settings for each part that `part_of` reads. Anything else stands for itself.
"""

from __future__ import annotations

import collections.abc
import enum
import functools
import hashlib
import inspect
import sys
import types
from typing import Any

import torch

ABSENT = object()


FREE: Any = {
    "<Tensor>": torch.Tensor,
    "<float>": float,
    "<int>": int,
    "<bool>": bool,
    "<number>": (int, float),
    "<any>": object,
}


def is_library(module_name: Any) -> bool:
    package = str(module_name).partition(".")[0]
    return package in ("torch", "triton", "numpy") or package in sys.stdlib_module_names


@functools.lru_cache(1024)
def code_digests(code: types.CodeType, file: str) -> str:
    """Of the bytecode, and of the source for when the file runs under another version of Python."""

    def text(part: Any) -> Any:
        if isinstance(part, types.CodeType):
            arguments = part.co_argcount, part.co_kwonlyargcount, part.co_varnames
            return part.co_code, part.co_names, arguments, [*map(text, part.co_consts)]
        return sorted(map(repr, part)) if isinstance(part, frozenset) else repr(part)

    try:
        source: Any = inspect.getsource(code).strip()
        if code.co_name == "<lambda>":  # a line can hold several
            source = source, max(place[3] or 0 for place in code.co_positions())
    except (OSError, AttributeError, SyntaxError):
        source = text(code)
    return " ".join(hashlib.sha256(repr(x).encode()).hexdigest()[:8] for x in (text(code), source))


def kind_of(value: Any) -> str:
    """What a value is, in words that are the same in every process."""
    if value is ABSENT:
        return "<absent>"
    if isinstance(value, types.ModuleType):
        return f"<module {value.__name__ if is_library(value.__name__) else value.__name__.rpartition('.')[2]}>"
    if isinstance(value, types.FunctionType) and not is_library(value.__globals__.get("__name__")):
        return f"<def {value.__code__.co_name} {code_digests(value.__code__, value.__code__.co_filename)}>"
    if isinstance(value, enum.Enum):
        return f"<{type(value).__name__}.{value.name}>"
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not isinstance(value, type):
        content = hashlib.sha256(value.tobytes()).hexdigest()[:16] if value.ndim else value.item()
        return f"<numpy {value.dtype} {value.shape} {content}>"
    if isinstance(value, (torch.device, torch.memory_format, torch.layout, range, slice, complex, bytes)):
        return f"<{value!r}>"
    if isinstance(value, type):
        return f"<class {value.__name__}>"
    if isinstance(value, torch.library.CustomOpDef):
        return f"<op {value._qualname}>"
    if type(value).__module__ == "torch._ops" or type(value).__name__ in ("ufunc", "_ArrayFunctionDispatcher"):
        return f"<op {value if type(value).__module__ == 'torch._ops' else value.__name__}>"
    if isinstance(value, types.FunctionType) and not is_library(value.__module__):  # a decorator took over its names
        return f"<{value.__globals__['__name__'].partition('.')[0]} {value.__code__.co_name}>"
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)):
        name = value.__qualname__ if value.__name__ == "forward" else value.__name__
        return f"<{str(getattr(value, '__module__', None) or 'method').partition('.')[0]} {name}>"
    package = type(value).__module__.partition(".")[0]
    return f"<{package} {type(value).__name__}>" if is_library(package) else f"<a {type(value).__name__}>"


def has_kind(value: Any, wanted: str) -> bool:
    if wanted in FREE:
        return isinstance(value, FREE[wanted]) and (wanted in ("<any>", "<bool>") or not isinstance(value, bool))
    kind = kind_of(value)
    if kind.startswith("<def ") and wanted.startswith("<def "):
        return any(a == b for a, b in zip(kind.split()[2:], wanted.split()[2:], strict=True))
    return kind == wanted


def part_of(owner: Any, key: Any) -> Any:
    """An attribute, an item, or a function's closure variable or global. A tuple is a call, as name and arguments."""
    if isinstance(key, tuple):
        return getattr(owner, key[0])(*key[1:])
    if key == "items()":
        if isinstance(owner, collections.abc.Mapping):
            return list(owner.items())
        return sorted(owner, key=repr) if isinstance(owner, (set, frozenset)) else list(owner)
    if key == "vars()":
        return sorted(name for name in vars(owner) if name not in ("kernel_cache", "frozen", "forward"))
    if key == "hooks()":
        forward = [*owner._forward_pre_hooks.values(), *owner._forward_hooks.values()]
        return [*forward, *owner._backward_pre_hooks.values(), *owner._backward_hooks.values()]
    if key == "overrides()":  # methods that the object replaces, other than forward
        return [x for x in vars(owner) if x != "forward" and callable(getattr(owner.__class__, x, None))]
    if key == "Tensor()":
        return torch.Tensor
    if key == "layers()":
        return list(owner._modules)
    if key == "weights()":
        return [*owner._parameters, *owner._buffers]
    if key == "original()":  # the class whose forward the kernels stand in for
        kinds = [x for x in owner.__class__.__mro__ if all(base.__name__ != "ModelNew" for base in x.__mro__)]
        return next(x for x in kinds if getattr(x, "forward", torch.nn.Module.forward) is not torch.nn.Module.forward)
    if key.startswith("import "):  # inside a function; a name after the module's is taken from it
        module, *names = key.split()[1:]
        level = len(module) - len(module.lstrip("."))
        found = owner.__builtins__["__import__"](module[level:], owner.__globals__, None, names, level)
        return functools.reduce(getattr, names, found)
    if isinstance(owner, types.FunctionType) and not key.startswith("."):
        if key in owner.__code__.co_freevars and owner.__closure__:
            return owner.__closure__[owner.__code__.co_freevars.index(key)].cell_contents
        return owner.__globals__.get(key, ABSENT)
    key = key.removeprefix(".")
    if isinstance(owner, (type, types.ModuleType)) or key in getattr(owner, "__dict__", ()):
        return getattr(owner, key, ABSENT)
    defined = getattr(owner.__class__, key, None)
    return defined if isinstance(defined, (types.FunctionType, property)) else getattr(owner, key, ABSENT)


def mismatch(value: Any, wanted: Any, model: torch.nn.Module, note: Any = None) -> str | None:
    """The path to the first part of `value` that differs, or None. `note` is told of each part that is read."""
    if isinstance(wanted, str) and (type(value) is not str or wanted == "<any>"):
        if wanted.startswith("<self."):  # a part of the model that it has in another place too
            return None if value is functools.reduce(getattr, filter(None, wanted[6:-1].split(".")), model) else ""
        return None if has_kind(value, wanted) else ""
    if isinstance(wanted, (tuple, list)):
        kind = tuple if isinstance(value, torch.Size) else type(value)
        if note and kind is list:
            note(value, len, None)
        if kind is not type(wanted) or len(value) != len(wanted):
            return ""
        parts = dict(enumerate(wanted))
    elif isinstance(wanted, dict):
        if "is" in wanted and not has_kind(value, wanted["is"]):
            return ""
        parts = {key: part for key, part in wanted.items() if key != "is"}
    else:
        is_same = type(value) is type(wanted) and (value == wanted or (value != value and wanted != wanted))
        return None if is_same and (wanted != 0 or str(value) == str(wanted)) else ""
    for key, expected in parts.items():
        part = value[key] if isinstance(key, int) else part_of(value, key)
        if note:
            note(value, key, expected)
        if (path := mismatch(part, expected, model, note)) is not None:
            return f"[{key}]{path}" if isinstance(key, int) else f".{key}{path}"
    return None

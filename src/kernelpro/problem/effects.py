"""Find and undo what a forward does to Python objects during capture. Kernels would not do it again."""

from __future__ import annotations

import functools
import logging
import operator
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from types import CellType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from kernelpro.problem.executed_lines import is_installed, is_users
from kernelpro.problem.matching import ABSENT

MOST_ITEMS = 10_000  # of one container that are followed further; a longer one is data
MOST_ARRAY_BYTES = 1 << 24
_CACHED = type(functools.lru_cache(len))
_CLOSED = (int, float, str, bytes, type(None), torch.Tensor, logging.Logger)


class ObjectSnapshot:
    """Shallow copies of all the containers and attribute tables that can be reached from some objects."""

    def __init__(self, with_tensors: bool = False) -> None:
        self._with_tensors = with_tensors
        self._seen: dict[int, Any] = {}
        self._saved: list[tuple[str, Callable[[], list[Any]], list[Any], Callable[[], Any]]] = []
        self._caches: list[Any] = []

    def add_globals(self, frame: FrameType) -> None:
        """Those of a function that is about to run. An installed library's are caches and flags of its own."""
        if not is_installed(frame.f_code.co_filename):
            self._add_namespace("", frame.f_globals, frame.f_code.co_names)

    def _add_namespace(self, prefix: str, namespace: dict[str, Any], names: Iterable[str]) -> None:
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = namespace
            self._save_table("a global variable", namespace)
        for name in (name for name in names if name in namespace):
            if issubclass(type(value := namespace[name]), ModuleType):
                is_own = is_users(value.__name__) and not is_installed(getattr(value, "__file__", None) or "")
                if is_own and name not in prefix.split("."):
                    self._add_namespace(f"{prefix}{name}.", vars(value), names)
            else:
                self.add(prefix + name, value)

    def add(self, name: str, root: Any) -> None:
        pending = deque([(name, root)])
        while pending:
            name, value = pending.popleft()
            if self._with_tensors and issubclass(type(value), torch.Tensor) and not value.is_inference():
                self._save_version(name, value)
            if id(value) not in self._seen and not issubclass(type(value), (*_CLOSED, ModuleType)):
                self._seen[id(value)] = value
                pending += islice(self._save(name, value), MOST_ITEMS)

    def _save(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Returns the parts of `value`. It goes by `type`, since capture follows reads of attributes."""
        kind, parts = type(value), list[Iterable[tuple[str, Any]]]()
        if issubclass(kind, type):
            if not is_users(value.__module__):
                return ()
            self._save_attributes(value.__name__, value, lambda: vars(value))
            return [
                *((f"{value.__name__}.{key}", x) for key, x in vars(value).items()),
                *(("", x) for x in value.__bases__),
            ]
        if kind is CellType:
            self._save_attributes(name, value, lambda: _present(value, ["cell_contents"]))
            return [(name, x) for x in _present(value, ["cell_contents"]).values()]
        if kind is FunctionType:
            if value.__globals__.get("__package__") == __package__:  # capture has put it on a class
                return ()
            if is_installed(value.__code__.co_filename) and not hasattr(value, "__wrapped__"):
                return ()
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            parts.append((variable, cell) for variable, cell in cells if not _is_torchs_decorator(value, cell))
            parts.append([(f"a default of {value.__name__}", (value.__defaults__, value.__kwdefaults__))])
        elif kind in (MethodType, type(len)):
            parts.append([(name, value.__self__), (name, getattr(value, "__func__", None))])
        elif kind is functools.partial:
            parts.append([(name, (value.func, value.args, value.keywords))])
        elif kind is _CACHED and is_users(value.__module__) and not is_installed(_file_of(value.__wrapped__)):
            value.cache_clear()  # so that what it reads is seen
            self._caches.append(value)
        elif kind is numpy.ndarray and value.nbytes <= MOST_ARRAY_BYTES:
            copy, before = value.copy(), value.tobytes()
            self._saved.append((name, lambda: [value.tobytes() == before], [True], lambda: numpy.copyto(value, copy)))
        elif issubclass(kind, dict):
            self._save_table(name, value)
            parts.append((name, x) for x in list(dict.values(value)))
        elif issubclass(kind, list | deque | set | tuple):
            items = list(value)
            refill = "update" if issubclass(kind, set) else "extend"
            self._saved.append(
                (name, lambda: list(value), items, lambda: (value.clear(), getattr(value, refill)(items)))
            )
            parts.append((name, x) for x in items)
        if kind.__dictoffset__:
            table = object.__getattribute__(value, "__dict__")
            self._save_table(f"an attribute of {name}", table)
            parts.append((f"{name}.{key}".replace("._modules", ""), x) for key, x in list(table.items()))
        if is_users(kind.__module__):
            slots = [key for base in kind.__mro__ for key, x in vars(base).items() if type(x) is MemberDescriptorType]
            if slots:
                self._save_attributes(name, value, lambda: _present(value, slots))
            parts += [[(f"{name}.{key}", x) for key, x in _present(value, slots).items()], [("", kind)]]
        return chain.from_iterable(parts)

    def _save_version(self, name: str, tensor: torch.Tensor) -> None:
        before = tensor._version
        self._saved.append((name, lambda: [tensor._version == before], [True], lambda: None))

    def _save_table(self, name: str, table: dict[Any, Any]) -> None:
        before = dict(table)

        def content() -> list[Any]:
            return [x for key, value in table.items() if key != "__warningregistry__" for x in (key, value)]

        def restore() -> None:
            for key in table.keys() - before.keys():
                del table[key]
            table.update(before)

        self._saved.append((name, content, content(), restore))

    def _save_attributes(self, name: str, owner: Any, read: Callable[[], Any]) -> None:
        def attributes() -> dict[str, Any]:
            return {key: value for key, value in read().items() if not key.startswith("__")}

        def restore() -> None:
            for key, value in (dict.fromkeys(attributes(), ABSENT) | before).items():
                if value is ABSENT:
                    delattr(owner, key)
                elif attributes().get(key, ABSENT) is not value:
                    setattr(owner, key, value)

        before = attributes()
        self._saved.append((name, lambda: list(attributes().values()), list(before.values()), restore))

    def changed(self) -> list[tuple[str, Callable[[], Any]]]:
        """The name of each object that has changed, and a function that restores it."""
        return [
            (name, restore)
            for name, content, before, restore in self._saved
            if len(now := content()) != len(before) or not all(map(operator.is_, now, before))
        ]

    def restore(self) -> str | None:
        """Returns the name of the first object that had changed."""
        for _, restore in (changed := self.changed()):
            restore()
        for cache in self._caches:
            cache.cache_clear()  # it may hold fake tensors
        return changed[0][0] if changed else None


def _present(owner: Any, names: Iterable[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        try:
            found[name] = object.__getattribute__(owner, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            continue
    return found


def _is_torchs_decorator(wrapper: FunctionType, cell: CellType) -> bool:
    """These keep, in attributes, what they restore when the call ends."""
    held = _present(cell, ["cell_contents"]).get("cell_contents")
    is_context = issubclass(type(held), torch.autocast | torch.profiler.record_function)
    return is_context and not is_users(wrapper.__globals__.get("__name__"))


def _file_of(function: Any) -> str:
    return getattr(getattr(function, "__code__", None), "co_filename", "")

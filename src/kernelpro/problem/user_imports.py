"""The user's own files that an op imports, by absolute or relative imports.

An op file is run by its path and not as part of a package. So that its relative imports work, its folder and those
above it are given made-up package names. Their `__init__.py` runs only if a name is imported from it.
"""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelpro.problem.source import parse, splice
from kernelpro.records import InputError

MAX_FILE_BYTES = 1 << 20
_DOWN = "_"  # the made-up name of each folder on the way from the root to the op


@dataclass(frozen=True)
class LocalModule:
    name: str
    path: Path
    text: str

    @property
    def package(self) -> str:
        is_package = self.path.name == "__init__.py" and not self.name.endswith(".__init__")
        return self.name if is_package else self.name.rpartition(".")[0]


def read_python(path: Path) -> str:
    """The text of a Python file that is known to parse."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a Python file")
        source = importlib.util.decode_source(path.read_bytes())
        _check_syntax(source, str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        if line := getattr(error, "lineno", None):
            raise InputError(f"{path.name}, line {line}: syntax error: {getattr(error, 'msg', '')}") from None
        raise InputError(f"{path.name} is not Python text in UTF-8: {error}") from None
    return source


@lru_cache(maxsize=4096)
def _check_syntax(source: str, filename: str) -> None:
    compile(source, filename, "exec", dont_inherit=True)


@lru_cache(maxsize=4096)
def _imports(text: str) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]


class Folder(MetaPathFinder, Loader):
    """The folder of an op file. It finds modules without listing folders, which a worker may not do."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = "kernelpro_folder_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
        self.package = self.root + f".{_DOWN}" * len(path.parents)

    def is_relative(self, name: str) -> bool:
        return name.partition(".")[0] == self.root

    def imported_by(self, source: str) -> list[LocalModule]:
        """Directly or not."""
        found: dict[str, LocalModule] = {}
        pending = [(source, self.package)]
        while pending:
            text, package = pending.pop()
            for name in dict.fromkeys(name for node in _imports(text) for name in self._names(node, package)):
                if name not in found and (path := self._file(name)):
                    with suppress(InputError):  # if the import is ever run, Python says what is wrong with the file
                        found[name] = LocalModule(name, path, read_python(path))
                        pending.append((found[name].text, found[name].package))
        return list(found.values())

    def with_absolute_imports(self, text: str, package: str) -> str:
        """`text` with each relative import naming the module that it means."""
        nodes = [node for node in _imports(text) if isinstance(node, ast.ImportFrom) and node.level]
        edits: dict[Any, str] = {}
        for node in nodes:
            statements = []
            for alias in node.names:
                module, is_whole = self._origin(node, alias, package)
                local = f" as {alias.asname or alias.name}" if alias.asname or is_whole else ""
                statements.append(
                    f"import {module}{local}" if is_whole else f"from {module} import {alias.name}{local}"
                )
            edits[node] = "; ".join(statements)
        lines = text.split("\n")
        for node in (node for node in nodes if node.end_lineno and node.end_lineno > node.lineno):
            lines[node.lineno - 1] = lines[node.lineno - 1][: node.col_offset] + edits.pop(node)
            lines[node.lineno : node.end_lineno] = [""] * len(lines[node.lineno : node.end_lineno])
        return splice("\n".join(lines), edits)

    def _origin(self, node: ast.ImportFrom, alias: ast.alias, package: str) -> tuple[str, bool]:
        """The module that a name is imported from, or that it is."""
        base = package.rsplit(".", node.level - 1)[0] if node.level else ""
        module = ".".join(filter(None, [base, node.module]))
        if self._file(f"{module}.{alias.name}"):
            return f"{module}.{alias.name}", True
        return (f"{module}.__init__" if self._is_above_op(module) else module), False

    def _names(self, node: ast.AST, package: str) -> Iterator[str]:
        """The modules that a statement runs, with the packages that they are in."""
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [self._origin(node, x, package)[0] for x in node.names] if isinstance(node, ast.ImportFrom) else []
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[: count + 1]) for count in range(len(parts)))

    def _is_above_op(self, name: str) -> bool:
        return f"{self.package}.".startswith(f"{name}.")

    def _place(self, name: str) -> Path:
        parts = name.split(".")
        if not self.is_relative(name):
            return self.path.joinpath(*parts)
        depth = next((number for number, part in enumerate(parts[1:]) if part != _DOWN), len(parts) - 1)
        return Path(*self.path.parts[: depth + 1], *parts[depth + 1 :])

    def _file(self, name: str) -> Path | None:
        if not name or self._is_above_op(name) or name.partition(".")[0] in sys.stdlib_module_names:
            return None
        place = self._place(name)
        return next((x for x in (place / "__init__.py", place.with_name(f"{place.name}.py")) if x.is_file()), None)

    def install(self) -> None:
        if not any(getattr(finder, "root", None) == self.root for finder in sys.meta_path):
            sys.meta_path.insert(0, self)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self.is_relative(fullname):
            return None
        if file := self._file(fullname):
            spec = importlib.util.spec_from_file_location(fullname, file)
            if spec and fullname.endswith(".__init__"):
                spec.submodule_search_locations = None
            return spec
        return ModuleSpec(fullname, self, is_package=True) if self._place(fullname).is_dir() else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(self._from_init, module.__name__)

    def _from_init(self, package: str, name: str) -> Any:
        if name.startswith("__") or self._file(f"{package}.{name}") or not self._file(f"{package}.__init__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{package}.__init__"), name)

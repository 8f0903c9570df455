"""What an op reads besides its own file, so that a later run can tell whether it is still the same op."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from kernelpro.problem.opfile import Problem
from kernelpro.problem.source import parse
from kernelpro.problem.user_imports import read_python
from kernelpro.records import InputError

LARGEST_HASHED_BYTES = 256 << 20  # a larger file is known by its size and its time of change
NOT_THE_USERS = (sys.prefix, sys.base_prefix, site.getusersitepackages(), Path(__file__).parents[1])
SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr", "/lib", "/run")


def dependencies(problem: Problem, opened: Iterable[Path], ignored: Path) -> dict[str, str]:
    """Digests by name: a path, relative to the op's folder if it lies there, or `$` and an environment variable.

    Strings in the source count too, since a library may open a file without Python seeing it.
    """
    folder, nodes = problem.path.parent.resolve(), [*_nodes(problem)]
    strings = {
        x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str) and "\0" not in x.value
    }
    places = [base / text for text in strings for base in (folder, Path.cwd())]
    named = [path for path in places if os.path.isfile(path)]  # noqa: PTH113 (Path raises for a long name)
    elsewhere = [Path(place).resolve() for place in (*NOT_THE_USERS, *SYSTEM) if not folder.is_relative_to(place)]
    paths = {_source_of(path.resolve()) for path in (*opened, *named)} - {problem.path.resolve()}
    own = [path for path in paths if not any(map(path.is_relative_to, [*elsewhere, ignored.resolve()]))]
    names = [str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in own]
    return {name: _digest(name, folder) for name in sorted([*names, *_variables(nodes)])}


def changed(earlier: Mapping[str, str], folder: Path) -> list[str]:
    return [name for name, digest in earlier.items() if _digest(name, folder) != digest]


def _nodes(problem: Problem) -> Iterator[ast.AST]:
    for text in (problem.source, *problem.files().values()):
        yield from ast.walk(parse(text))


def _variables(nodes: Iterable[ast.AST]) -> set[str]:
    reads = [(x.func, x.args[0]) for x in nodes if isinstance(x, ast.Call) and x.args]
    reads += [(x.value, x.slice) for x in nodes if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Load)]
    named = [(ast.unparse(reader), key.value) for reader, key in reads if isinstance(key, ast.Constant)]
    return {f"${key!s}" for reader, key in named if reader.endswith(("getenv", "environ", "environ.get"))}


def _source_of(path: Path) -> Path:
    with suppress(ValueError):
        return Path(importlib.util.source_from_cache(str(path)))
    return path


def _digest(name: str, folder: Path) -> str:
    """Comments in Python do not count."""
    if name.startswith("$"):
        return hashlib.sha256(repr(os.environ.get(name[1:])).encode()).hexdigest()[:8]  # too short to give a key away
    path = folder / name
    with suppress(OSError, InputError):
        if path.suffix == ".py":
            return hashlib.sha256(ast.unparse(parse(read_python(path))).encode()).hexdigest()
        if (facts := path.stat()).st_size > LARGEST_HASHED_BYTES:
            return f"{facts.st_size} bytes at {facts.st_mtime_ns}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return "unreadable"

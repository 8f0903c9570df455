"""Find the op files of a batch."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelpro.definitions.locating import DEFINITION, find_definitions, workloads_file
from kernelpro.records import InputError

DEFAULT_LEVELS = ("1", "2", "3")  # level 4 downloads models
NO_LEVEL = "ops"


@dataclass(frozen=True)
class OpFile:
    level: str
    name: str
    digest: str

    @property
    def id(self) -> int | None:
        number = re.match(r"[0-9]+", self.name)
        return int(number[0]) if number else None

    @property
    def order(self) -> tuple[str, int, str]:
        return self.level, self.id or 0, self.name

    @property
    def folder(self) -> Path:
        """Of its run, inside the batch's."""
        return Path(NO_LEVEL if self.level == NO_LEVEL else f"level{self.level}", self.name)


def find_ops(root: Path, levels: Sequence[str] = (), ids: Sequence[str] = ()) -> dict[OpFile, Path]:
    """`ids` holds leading numbers, ranges such as 5-20, and names."""
    found = {
        OpFile(level, path.stem, hashlib.sha256(content).hexdigest()): path.absolute()
        for level, folder in _level_folders(root, levels).items()
        for path, content in _op_files(folder).items()
    }
    # A folder of definitions may hold references, kernels and scripts too.
    if (root / DEFINITION).is_file() or not any(b"get_inputs" in _read(path) for path in found.values()):
        found = _definitions(root) or found
    if not found:
        raise InputError(
            f"{root} holds no op files: give a KernelBench checkout, or a folder of .py files or of definitions"
        )
    if unknown := [wanted for wanted in ids if not any(_matches(op, wanted) for op in found)]:
        raise InputError(f"--ids: no problem in {root} matches {', '.join(unknown)}")
    chosen = [op for op in found if not ids or any(_matches(op, wanted) for wanted in ids)]
    return {op: found[op] for op in sorted(chosen, key=lambda op: op.order)}


def _level_folders(root: Path, levels: Sequence[str]) -> dict[str, Path]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")
    folders = [root.resolve(), *root.glob("level*/"), *root.glob("KernelBench/level*/")]
    present = {match[1]: folder for folder in folders if (match := re.fullmatch(r"level([0-9]+)", folder.name))}
    if missing := [level for level in levels if level not in present]:
        raise InputError(
            f"--level {missing[0]}: {root} has {'levels ' + ', '.join(sorted(present)) if present else 'no levels'}"
        )
    wanted = levels or [level for level in DEFAULT_LEVELS if level in present] or present
    return {level: present[level] for level in wanted} or {NO_LEVEL: root}


def _op_files(folder: Path) -> dict[Path, bytes]:
    """Every Python file but the helpers. A broken op is kept, so that the batch reports it."""
    contents = {path: _read(path) for path in folder.glob("[!_.]*.py") if path.is_file()}
    imported = {name for text in contents.values() for name in re.findall(rb"(?:from|import)\s+(\w+)", text)}
    return {
        path: text for path, text in contents.items() if b"get_inputs" in text or path.stem.encode() not in imported
    }


def _definitions(root: Path) -> dict[OpFile, Path]:
    found = {}
    for name, path in find_definitions(root).items():
        content = b"".join(map(_read, filter(None, [path, workloads_file(path)])))
        found[OpFile(NO_LEVEL, name, hashlib.sha256(content).hexdigest())] = path.absolute()
    return found


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _matches(op: OpFile, wanted: str) -> bool:
    if span := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", wanted):
        return op.id is not None and int(span[1]) <= op.id <= int(span[2] or span[1])
    return op.name == wanted.removesuffix(".py").removesuffix(".json")

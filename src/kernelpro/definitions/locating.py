"""Where the two formats keep their files."""

from __future__ import annotations

import os
from pathlib import Path

from kernelpro.records import InputError

DEFINITION, WORKLOADS = "definition.json", "workload.jsonl"  # in a folder of SOL-ExecBench
DEFINITIONS_TREE, WORKLOADS_TREE = "definitions", "workloads"  # in a trace of flashinfer-bench
LFS_POINTER = b"version https://git-lfs"


def is_definition(path: Path) -> bool:
    return path.suffix.lower() == ".json" or os.path.isfile(path / DEFINITION)  # noqa: PTH113 (Path raises for a long name)


def definition_file(path: Path) -> Path:
    return path / DEFINITION if path.is_dir() else path


def trace_root(definition: Path) -> Path | None:
    """A definition lies in definitions/ or in definitions/OP_TYPE/."""
    folders = Path(os.path.abspath(definition)).parents[:2]  # noqa: PTH100 (`resolve` would follow a link out of the trace)
    return next((folder.parent for folder in folders if folder.name == DEFINITIONS_TREE), None)


def workloads_file(definition: Path) -> Path | None:
    places = [definition.with_suffix(".jsonl")]
    if definition.name == DEFINITION:
        places += [definition.with_name(WORKLOADS), definition.with_name("workloads.jsonl")]
    if root := trace_root(definition):
        tree = root / WORKLOADS_TREE
        places += [folder / places[0].name for folder in (tree, *sorted(tree.glob("*/")))]
    return next(filter(Path.is_file, places), None)


def tensor_file(written: str, definition: Path, workloads: Path) -> Path | None:
    """None if it has not been downloaded. SOL-ExecBench lets a path begin with folders that are not there."""
    roots = [trace_root(definition), definition.parent, workloads.parent, Path()]
    roots += [Path(folder) for folder in [os.environ.get("FLASHINFER_TRACE_DIR")] if folder]
    parts = Path(written).parts
    places = (root.joinpath(*parts[start:]) for start in range(len(parts)) for root in roots if root)
    return next((place for place in places if os.path.isfile(place) and not _is_pointer(place)), None)  # noqa: PTH113


def find_definitions(root: Path) -> dict[str, Path]:
    """Those in `root` and below it, each named by its file or folder, and by its path if that name is another's too."""
    files = [path for path in sorted(root.rglob("*.json")) if _holds_definition(path, root)]
    places = {path: path.parent if path.name == DEFINITION else path.with_suffix("") for path in files}
    names = [place.absolute().name for place in places.values()]
    return {
        name if names.count(name) == 1 else "-".join(place.relative_to(root).parts) or name: path
        for name, (path, place) in zip(names, places.items(), strict=True)
    }


def _holds_definition(path: Path, root: Path) -> bool:
    """A broken one is kept if its place says what it is, so that a batch reports it."""
    if not path.is_file() or any(
        part.startswith(".") or part == "node_modules" for part in path.relative_to(root).parts
    ):
        return False
    if path.name == DEFINITION or trace_root(path):
        return True
    text = _head(path, 1 << 20).replace(b"\0", b"")
    return b'"axes"' in text and b'"reference"' in text


def _is_pointer(path: Path) -> bool:
    return _head(path, len(LFS_POINTER)) == LFS_POINTER


def _head(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None

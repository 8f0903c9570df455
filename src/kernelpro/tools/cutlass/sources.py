"""Search and read the headers, examples and documents of CUTLASS."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kernelpro.records import InputError, how_to_install

FOLDERS = ("include", "examples", "media/docs", "tools/util/include")
SUFFIXES = {".h", ".hpp", ".cuh", ".cu", ".inl", ".cpp", ".md"}
MOST_LINES, MOST_HITS, MOST_WORDS = 300, 50, 12
LONGEST_LINE = 200
HITS_IN_A_FILE = 2
BEFORE, AFTER = 1, 4  # the lines around a hit that are shown, and that count towards it


@dataclass(frozen=True, order=True)
class _Hit:
    score: float
    path: str
    line: int  # from 0


@dataclass(frozen=True)
class Cutlass:
    root: Path

    def search(self, query: str, under: str = "", limit: int = 12) -> str:
        """The places that have the most of the query's rarer words, definitions first. Case does not matter."""
        words = list(dict.fromkeys(re.findall(r"[\w.]*\w", query.lower())))
        if not 0 < len(words) <= MOST_WORDS or not 0 < limit <= MOST_HITS:
            raise InputError(f"a search takes 1 to {MOST_WORDS} words or names, and a limit of 1 to {MOST_HITS}")
        texts = {path: text for path, text in _lowered(self.root).items() if path.startswith(under.strip("/"))}
        if not texts:
            raise InputError(f"CUTLASS has no sources under {under!r}; try include/cute, include/cutlass or examples")
        holders = {word: {path for path, text in texts.items() if word in text or word in path} for word in words}
        weights = {word: math.log(1 + len(texts) / len(paths)) for word, paths in holders.items() if paths}
        worth = {path: sum(weights[word] for word in weights if path in holders[word]) for path in texts}
        best = max(worth.values())
        likely = [path for path in texts if best and worth[path] >= 0.7 * best]
        hits = sorted((hit for path in likely for hit in _hits(path, texts[path], weights)), key=_rank)[:limit]
        absent = [word for word in words if word not in weights]
        shown = [self._excerpt(hit.path, max(1, hit.line + 1 - BEFORE), hit.line + 1 + AFTER) for hit in hits]
        return "\n\n".join([*([f"Found nowhere: {', '.join(absent)}."] if absent else []), *shown]) or "Nothing found."

    def read(self, path: str, first_line: int = 1, last_line: int | None = None) -> str:
        """Numbered lines of a file, named as `search` names it or as `#include` does."""
        known = _lowered(self.root)
        if not (name := next((name for name in (path, f"include/{path}") if name in known), None)):
            alike = [name for name in known if name.rpartition("/")[2] == path.rpartition("/")[2]]
            raise InputError(f"CUTLASS has no file {path!r}" + (f"; did you mean {alike[0]}?" if alike else ""))
        count, furthest = known[name].count("\n") + 1, first_line + MOST_LINES - 1
        last_line = furthest if last_line is None else last_line
        if not 1 <= first_line <= min(count, last_line):
            raise InputError(f"{name} has lines 1 to {count}, so not {first_line} to {last_line}")
        return self._excerpt(name, first_line, min(last_line, furthest))

    def _excerpt(self, path: str, first: int, last: int) -> str:
        lines = _text(self.root / path).split("\n")
        last = min(last, len(lines))
        numbered = (f"{number:>5}  {lines[number - 1][:LONGEST_LINE]}".rstrip() for number in range(first, last + 1))
        return "\n".join([f"{path}, lines {first}-{last} of {len(lines)}", *numbered])


def find_cutlass(checkout: Path | None = None) -> Cutlass:
    """The checkout given or named by CUTLASS_PATH, else the nvidia-cutlass package. Kernel files look the same way."""
    if not (root := checkout or os.environ.get("CUTLASS_PATH")):
        package = find_spec("cutlass_library")
        if not package or not package.origin:
            raise InputError(f"CuTe needs the CUTLASS headers: {how_to_install('cute')}, or set CUTLASS_PATH")
        root = Path(package.origin).parent / "source"
    if not Path(root, "include/cute/tensor.hpp").is_file():
        raise InputError(f"{root} is not a CUTLASS checkout: it has no include/cute/tensor.hpp")
    return Cutlass(Path(root).resolve())


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace").removesuffix("\n")


@cache
def _lowered(root: Path) -> dict[str, str]:
    """About 35 MB. Only these files can be read, so no path that a model gives leads anywhere else."""
    files = sorted(file for folder in FOLDERS for file in (root / folder).rglob("*") if file.suffix in SUFFIXES)
    inside = (file for file in files if file.is_file() and file.resolve().is_relative_to(root))
    return {file.relative_to(root).as_posix(): _text(file).lower() for file in inside}


def _rank(hit: _Hit) -> tuple[float, int, str, int]:
    return -hit.score, len(hit.path), hit.path, hit.line


def _hits(path: str, text: str, weights: dict[str, float]) -> list[_Hit]:
    """The file's best few lines among those that have its rarest word."""
    present = {word: weight for word, weight in weights.items() if word in text}
    if not present:
        return []
    lines, rarest = text.split("\n"), max(present, key=present.__getitem__)
    in_path = sum(weight for word, weight in weights.items() if word in path.lower()) / 2
    name = re.escape(rarest)
    whole = re.compile(rf"\b{name}\b")
    definition = re.compile(rf"(?:\b(?:struct|class|using|define|void|auto|bool|int)\s+|^){name}\b(?!\s*\([^)]*\);)")
    found: list[_Hit] = []
    for number in [number for number, line in enumerate(lines) if rarest in line][:200]:
        line, near = lines[number], " ".join(lines[max(0, number - BEFORE) : number + AFTER + 1])
        score = in_path + sum(weight * ((word in near) + (word in line) / 4) for word, weight in present.items())
        score += present[rarest] * (bool(whole.search(line)) / 2 + bool(definition.search(line)))
        found.append(_Hit(score, path, number))
    kept: list[_Hit] = []
    for hit in sorted(found, key=_rank):
        if len(kept) < HITS_IN_A_FILE and all(abs(hit.line - other.line) > BEFORE + AFTER for other in kept):
            kept.append(hit)
    return kept

"""From what the user typed to a problem or a candidate."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from kernelpro import cure
from kernelpro.definitions.locating import is_definition
from kernelpro.problem import Problem, load_problem
from kernelpro.problem.opfile import read_python
from kernelpro.problem.shrink import forget
from kernelpro.records import Autocast, Candidate, InputError


def load_op(
    op: str | Path, sizes: Mapping[str, object] | None = None, backward: bool = False, autocast: Autocast | None = None
) -> Problem:
    """`op` is a path, or `cure:NAME` for one of CURE's kernels."""
    scheme, _, name = str(op).partition(":")
    path = cure.op_path(name) if scheme == "cure" and name else op
    if is_definition(Path(path)):
        raise InputError(f"{op} is not an op file. If it is a benchmark's definition, `optimize` writes one as op.py")
    forget(Path(path).absolute())
    return load_problem(path, {size: str(value) for size, value in (sizes or {}).items()}, backward, autocast)


def load_candidate(path: str | Path) -> Candidate:
    return Candidate(read_python(Path(path)), summary=Path(path).name)

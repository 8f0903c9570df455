"""Import a candidate, inside its worker."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelpro.problem import Problem
from kernelpro.problem.source import with_values
from kernelpro.records import CANDIDATE_FILE, InputError
from kernelpro.sandbox.process.rpc import Failure


def import_candidate(source: str, problem: Problem) -> ModuleType:
    """From a file in the working directory, because Triton reads a kernel's source back."""
    module = ModuleType("kernelpro_candidate_" + hashlib.sha256(source.encode()).hexdigest()[:12])
    path = Path(module.__name__, CANDIDATE_FILE).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(source, encoding="utf-8")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(problem.path.parent) not in sys.path:
        sys.path.append(str(problem.path.parent))
    exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    model_class = getattr(module, "ModelNew", None)
    if not (isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)):
        raise Failure("raised", "defines no class `ModelNew` that is a torch.nn.Module")
    return module


def sizes_of(module: ModuleType) -> dict[str, Any]:
    def is_size(value: Any) -> bool:
        return type(value) in (int, float) or (type(value) in (tuple, list) and all(map(is_size, value)))

    return {name: value for name, value in vars(module).items() if is_size(value)}


def resized(source: str, own: Mapping[str, Any], declared: Problem, other: Problem) -> str:
    """`source` with its copies of the op's top-level sizes set to those of `other`."""
    old, new = sizes_of(declared.module()), sizes_of(other.module())
    for name, value in own.items():
        if name in old and value == old[name] != new.get(name, value):
            with suppress(InputError):  # it is not assigned by a plain statement
                source = with_values(source, {name: repr(new[name])}, CANDIDATE_FILE)
    return source

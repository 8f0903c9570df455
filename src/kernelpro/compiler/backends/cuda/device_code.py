"""The C++ and the Python that a file of CUDA kernels carries besides them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib.resources import files

from kernelpro.compiler.backends.cuda.ops import HEADERS


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text()


def gemm_source() -> str:
    """The Hopper GEMM, as C++."""
    return _read("gemm.cuh")


def launcher_source() -> str:
    """The Python with which a kernel file builds and launches its kernels."""
    return _read("launch.py.txt")


_NAME = re.compile(r"(?:struct (?:alignas\(.*\) )?|#define |__ [\w<>, ]+ )(\w+)")
_DEFINITIONS = {_NAME.findall(block)[0]: block.strip() for block in _read("device.cuh").split("\n\n")}
_USES = {name: set(re.findall(r"\w+", text)) & _DEFINITIONS.keys() for name, text in _DEFINITIONS.items()}


def device_functions(used: Iterable[str]) -> str:
    """The headers of these types, and the definitions in device.cuh of these names and of all that they use."""
    names = set(used)
    for name in reversed(_DEFINITIONS):  # each uses only those before it
        names |= _USES[name] if name in names else set()
    includes = "\n".join(dict.fromkeys(f"#include <{header}>" for kind, header in HEADERS.items() if kind in names))
    return "\n\n".join(filter(None, [includes, *(text for name, text in _DEFINITIONS.items() if name in names)]))

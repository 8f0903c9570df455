"""The imports of a kernel file."""

from __future__ import annotations

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Import:
    """Binds `name` to `member` of the first of `modules` that is there, or with no member to the module."""

    name: str
    modules: tuple[str, ...]
    member: str = ""

    def statement(self, alias: str | None = None) -> str:
        first, *fallbacks = (self._line(module, alias or self.name) for module in self.modules)
        return f"try:\n    {first}\nexcept ImportError:\n    {fallbacks[0]}" if fallbacks else first

    def _line(self, module: str, name: str) -> str:
        if self.member:
            return f"from {module} import {self.member}" + f" as {name}" * (name != self.member)
        if module.partition(".")[0] != self.name:
            return f"import {module} as {name}"
        return f"import {module}" if name == self.name else f"import {self.name} as {name}"


_MODULES = """collections.abc contextlib ctypes cupy enum functools hashlib importlib.metadata inspect itertools
    math numpy operator os pathlib re sys torch triton types warnings weakref"""
_MEMBERS = {
    "find_nvidia_header_directory": "cuda.pathfinder",
    "tree_leaves": "torch.utils._pytree",
    "tree_map_only": "torch.utils._pytree",
    "WeakIdKeyDictionary": "torch.utils.weak",
    "TensorDescriptor": "triton.tools.tensor_descriptor",
    "libdevice": "triton.language.extra",
}
IMPORTS = (
    *(Import(module.partition(".")[0], (module,)) for module in _MODULES.split()),
    *(Import(member, (module,), member) for member, module in _MEMBERS.items()),
    Import("tl", ("triton.language",)),
)


def import_order(line: str) -> tuple[bool, bool, bool, str]:
    module = line.removeprefix("try:").split()[1]
    return (
        module != "__future__",
        module.partition(".")[0] not in sys.stdlib_module_names,
        line.startswith("from"),
        module,
    )

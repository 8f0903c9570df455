"""Isolated workers that build, verify and time candidates.

Importing this package does not import torch, so that `warm_up()` can overlap the caller's own imports.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelpro.sandbox.process.spawn import warm_up

if TYPE_CHECKING:
    from kernelpro.sandbox.process.capabilities import protections, require_confinement, run_confined
    from kernelpro.sandbox.session import Sandbox

__all__ = ["Sandbox", "protections", "require_confinement", "run_confined", "warm_up"]
_MODULES = {
    "Sandbox": "session",
    "protections": "process.capabilities",
    "require_confinement": "process.capabilities",
    "run_confined": "process.capabilities",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

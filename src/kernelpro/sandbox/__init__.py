"""Isolated workers that build, verify and time candidates.

Importing this package does not import torch, so that `warm_up()` can overlap the caller's own imports.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelpro.sandbox.launcher import warm_up

if TYPE_CHECKING:
    from kernelpro.sandbox.session import Sandbox
    from kernelpro.sandbox.site import protections, require_confinement, run_confined

__all__ = ["Sandbox", "protections", "require_confinement", "run_confined", "warm_up"]
_HOMES = {"Sandbox": "session", "protections": "site", "require_confinement": "site", "run_confined": "site"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

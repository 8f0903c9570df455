"""Turn a PyTorch op into faster, readable, verified GPU kernels.

Names are imported on first use, so that `import kernelpro` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelpro.version import __version__ as __version__

if TYPE_CHECKING:
    from kernelpro.agents.settings import Limits, Settings
    from kernelpro.api.check import check
    from kernelpro.api.interpreted import interpreted
    from kernelpro.api.module import optimize
    from kernelpro.api.optimize import optimize_file
    from kernelpro.api.profile import profile
    from kernelpro.api.run import open_run
    from kernelpro.api.tune import tune
    from kernelpro.llm.choice import Models
    from kernelpro.records import InputError

__all__ = [
    "InputError",
    "Limits",
    "Models",
    "Settings",
    "check",
    "interpreted",
    "open_run",
    "optimize",
    "optimize_file",
    "profile",
    "tune",
]

_MODULES = {
    "InputError": "records",
    "Limits": "agents.settings",
    "Models": "llm.choice",
    "Settings": "agents.settings",
    "check": "api.check",
    "interpreted": "api.interpreted",
    "open_run": "api.run",
    "optimize": "api.module",
    "optimize_file": "api.optimize",
    "profile": "api.profile",
    "tune": "api.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kernelpro' has no attribute {name!r}")
    return getattr(import_module(f"kernelpro.{_MODULES[name]}"), name)

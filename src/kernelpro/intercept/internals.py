"""Private names of PyTorch's and Triton's that other parts use. A new release may move them."""

from __future__ import annotations

import torch
from torch._C import _AutoDispatchBelowAutograd as below_autograd
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from triton.language.core import _unwrap_if_constexpr as unwrap_constexpr
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

__all__ = [
    "Autotuner",
    "FakeTensor",
    "JITFunction",
    "TorchDispatchMode",
    "below_autograd",
    "busy_wait",
    "unwrap_constexpr",
    "without_dispatch_modes",
]


def busy_wait(cycles: int) -> None:
    """Keep the current CUDA stream busy."""
    torch.cuda._sleep(cycles)

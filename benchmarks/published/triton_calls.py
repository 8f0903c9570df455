"""Estimate a call whose set-up is someone else's benchmark script."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _pop_mode_temporarily

from kernelpro.hardware import Target
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.profilers.estimate.call_cost import estimate
from kernelpro.profilers.estimate.dry_run import record
from kernelpro.profilers.estimate.value_log import ValueLog
from kernelpro.profilers.estimate.values import Values


@contextmanager
def on_fake_tensors(target: Target) -> Iterator[Callable[[Callable[[], Any]], float | str]]:
    """Gives a function that estimates a call. Lengths and indices that are drawn in here keep their values."""
    values = Values()

    def estimated_ms(call: Callable[[], Any]) -> float | str:
        with _pop_mode_temporarily():
            recording = record(call, target, values=values)
        if not recording.launches:
            return "it launches no Triton kernel"
        return sum(step.time_ms for step in estimate(recording, target))

    def convert(layer: torch.nn.Module, function: Callable[..., Any], recurse: bool = True) -> torch.nn.Module:
        """PyTorch would swap each parameter, which it refuses for a fake one."""
        for part in layer.modules():
            for tensors in (part._parameters, part._buffers):
                tensors.update({name: function(x.detach()) for name, x in tensors.items() if x is not None})
        return layer

    with (
        fake_gpu(target),
        patch.object(torch.nn.Module, "_apply", convert),
        FakeTensorMode(allow_non_fake_inputs=True),
        ValueLog(values),
    ):
        yield estimated_ms

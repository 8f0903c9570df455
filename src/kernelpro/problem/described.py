"""An op's real arguments in words, for a coder who sees only its source."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from kernelpro.problem.opfile import Problem
from kernelpro.problem.unallocated import with_large_tensors_fake

MOST_INPUTS, MOST_VALUES = 32, 64


def described_inputs(problem: Problem, seed: int) -> tuple[str, ...]:
    leaves = tree_leaves_with_path(with_large_tensors_fake(partial(problem.inputs, seed=seed)))
    return tuple(f"input{keystr(path)}: {_described(leaf)}" for path, leaf in leaves[:MOST_INPUTS])


def _described(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)[:200]
    text = f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    text += "" if value.is_contiguous() else f" with strides {list(value.stride())}"
    if isinstance(value, FakeTensor) or value.is_floating_point() or value.is_complex() or not value.numel():
        return text
    if value.numel() <= MOST_VALUES:
        return f"{text} = {value.tolist()}"
    numbers = value.double()
    return f"{text}, from {numbers.min():.0f} to {numbers.max():.0f}, with a mean of {numbers.mean():.4g}"

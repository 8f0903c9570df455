"""Helpers for tests that estimate on fake tensors."""

import torch
import triton
import triton.language as tl

from kernelpro import tools
from kernelpro.hardware import load_target
from kernelpro.profilers.estimate.dry_run import dry_run
from kernelpro.records import Measurement

H200 = load_target("h200")
GIB = 1 << 30


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def step_of(launch, target=H200):
    (step,) = dry_run(launch, target)
    return step


def warnings(*steps):
    findings = tools.advise(Measurement("estimated", 0, steps=steps), H200)
    return [finding.rule for finding in findings if finding.severity == "warning"]


@triton.jit
def scale(x, y, n, stride, BLOCK: tl.constexpr, WIDE: tl.constexpr = False):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at * stride, at < n)
    tl.store(y + at, tl.exp(value.to(tl.float64)) if WIDE else value * 2, at < n)


def scaling(block, n=1 << 27, stride=1, size=None, dtype=torch.float32, **options):
    x, y = empty(size or n * stride, dtype=dtype), empty(n, dtype=dtype)
    return lambda: scale[(triton.cdiv(n, block),)](x, y, n, stride, block, **options)

"""Measure the roofline's ceilings on this machine's GPU."""

from __future__ import annotations

from dataclasses import replace

import torch
from triton.testing import do_bench

from kernelpro.hardware import Target


def with_measured_ceilings(target: Target) -> Target:
    """`target` with the copy and matmul rates that this machine's GPU reaches now. It takes about a second."""
    source = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    destination = torch.empty_like(source)
    copy_ms = do_bench(lambda: destination.copy_(source), return_mode="median")
    rates, side, was = dict(target.tflops), 4096, torch.backends.cuda.matmul.allow_tf32
    try:
        for kind, dtype in (("fp32", torch.float32), ("tf32", torch.float32), ("fp16", torch.float16)):
            torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
            square = torch.randn(side, side, dtype=dtype, device="cuda")
            matmul_ms = do_bench(lambda square=square: square @ square.T, return_mode="median")
            rates[kind] = 2 * side**3 / matmul_ms / 1e9
    finally:
        torch.backends.cuda.matmul.allow_tf32 = was
    rates["bf16"] *= rates["fp16"] / target.tflops["fp16"]
    return replace(target, copy_tbps=2 * source.numel() / copy_ms / 1e9, tflops=rates)

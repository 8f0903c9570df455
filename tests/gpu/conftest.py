import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SILU = """import torch

ROWS, WIDTH = 16, 256


class Model(torch.nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


def get_inputs():
    return [torch.randn(ROWS, WIDTH)]
"""
FUSED = """import torch
import triton
import triton.language as tl


@triton.jit
def silu_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n)
    tl.store(out_ptr + offsets, x * tl.sigmoid(x), mask=offsets < n)


def silu(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    silu_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), 1024)
    return out


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return silu(x)
"""
REPLAYED = """        if getattr(self, "shape", None) != x.shape:
            self.shape, self.x, self.graph = x.shape, x.contiguous().clone(), torch.cuda.CUDAGraph()
            silu(self.x)
            with torch.cuda.graph(self.graph):
                self.out = silu(self.x)
        self.x.copy_(x)
        self.graph.replay()
        return self.out.clone()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, with an op and two right candidates. No test finds what another has compiled."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("silu.py").write_text(SILU)
    Path("fused.py").write_text(FUSED)
    Path("replayed.py").write_text(FUSED.replace("        return silu(x)\n", REPLAYED))
    return tmp_path


@pytest.fixture
def example():
    return lambda name: (EXAMPLES / f"{name}.py").read_text()


@pytest.fixture
def kernelpro():
    """Runs the command with --json, and returns what it printed."""

    def run(*arguments, status=0):
        ended = subprocess.run(
            [sys.executable, "-m", "kernelpro", *arguments, "--json"], capture_output=True, text=True
        )
        print(ended.stderr)
        assert ended.returncode == status and "Traceback" not in ended.stderr, ended.stdout[:3000]
        return json.loads(ended.stdout)

    return run

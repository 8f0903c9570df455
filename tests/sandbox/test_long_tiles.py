"""A tile that is longer than the usual reduced sizes."""

import pytest

import kernelpro

OP = """import torch, triton, triton.language as tl
class Model(torch.nn.Module):
    def forward(self, x, w):
        return torch.nn.functional.conv1d(x, w, padding=3, groups=len(w))[..., : x.shape[-1]].contiguous()
C = 2048
def get_inputs():
    return [torch.randn(4, C, 4096), torch.randn(C, 1, 4)]

@triton.jit
def conv(x, w, out, channels, length, BLOCK: tl.constexpr):
    tiles = tl.cdiv(length, BLOCK)
    row, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK
    at, total = start + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(4):
        values = tl.load(x + row * length + at + tap - 3, (at + tap - 3 >= FIRST) & (at < length), 0.0)
        total += values * tl.load(w + row % channels * 4 + tap)
    tl.store(out + row * length + at, total, at < length)

class ModelNew(torch.nn.Module):
    def forward(self, x, w):
        x, w = x.contiguous(), w.contiguous()
        out, (batch, channels, length) = torch.empty_like(x), x.shape
        conv[(batch * channels * triton.cdiv(length, 2048),)](x, w, out, channels, length, BLOCK=2048)
        return out
"""


@pytest.mark.parametrize(("first", "verdict"), [("0", "accept"), ("start", "reject")])
def test_a_halo_that_is_lost_between_long_tiles_is_found(first, verdict, tmp_path):
    (op := tmp_path / "op.py").write_text(OP.replace("FIRST", first))
    assert kernelpro.check(op, op).verdict == verdict

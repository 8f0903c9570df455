"""A linear layer in fp8: each row of the input is quantised, and the weights have a scale for each column."""

import torch

M, K, N = 4096, 4096, 14336


def fp8_linear(x, w, w_scale):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    q = (x.float() / scale).to(torch.float8_e4m3fn)
    return torch._scaled_mm(q, w.t(), scale_a=scale, scale_b=w_scale, out_dtype=torch.bfloat16)


def get_inputs():
    return [torch.randn(M, K, dtype=torch.bfloat16), torch.randn(N, K).to(torch.float8_e4m3fn), torch.rand(1, N) + 0.5]

"""Llama 3 8B's norm, MLP and residual, for one token."""

import torch
from torch.nn import functional

HIDDEN, FFN = 4096, 14336


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(HIDDEN, 1e-5, dtype=torch.bfloat16)
        self.gate, self.up = (torch.nn.Linear(HIDDEN, FFN, bias=False, dtype=torch.bfloat16) for _ in range(2))
        self.down = torch.nn.Linear(FFN, HIDDEN, bias=False, dtype=torch.bfloat16)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


def get_inputs():
    return [torch.randn(1, 1, HIDDEN, dtype=torch.bfloat16)]

"""The gate of Llama 3 8B's feed-forward layer. Add --backward to train with it."""

import torch

TOKENS, WIDTH = 8192, 14336


class Model(torch.nn.Module):
    def forward(self, gate, up):
        return torch.nn.functional.silu(gate) * up


def get_inputs():
    return [torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16) for _ in range(2)]

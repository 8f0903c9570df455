"""Causal attention with rotary embeddings, for training. Optimize it with --backward."""

import torch
from torch.nn import functional

BATCH, HEADS, TOKENS, DIM = 4, 32, 2048, 128


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Model(torch.nn.Module):
    def forward(self, q, k, v, cos, sin):
        return functional.scaled_dot_product_attention(rotated(q, cos, sin), rotated(k, cos, sin), v, is_causal=True)


def get_inputs():
    qkv = [torch.randn(BATCH, HEADS, TOKENS, DIM, dtype=torch.bfloat16).requires_grad_() for _ in range(3)]
    return [*qkv, *(torch.randn(TOKENS, DIM, dtype=torch.bfloat16) for _ in range(2))]

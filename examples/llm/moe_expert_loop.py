"""A mixture of SwiGLU experts, as the usual Python loop in which each expert selects its tokens."""

import torch
from torch import nn
from torch.nn import functional

T, D, H, E, TOP_K = 8192, 2048, 1408, 32, 4


class Model(nn.Module):
    def __init__(self, dim, hidden, n_experts):
        super().__init__()
        self.w13 = nn.Parameter(torch.randn(n_experts, 2 * hidden, dim, dtype=torch.bfloat16) * dim**-0.5)
        self.w2 = nn.Parameter(torch.randn(n_experts, dim, hidden, dtype=torch.bfloat16) * hidden**-0.5)

    def forward(self, x, expert_ids, expert_weights):
        out = torch.zeros_like(x)
        for e in range(self.w13.shape[0]):
            token, slot = torch.where(expert_ids == e)
            if token.numel() == 0:
                continue
            gate, up = functional.linear(x[token], self.w13[e]).chunk(2, dim=-1)
            y = functional.linear(functional.silu(gate) * up, self.w2[e])
            out.index_add_(0, token, y * expert_weights[token, slot, None])
        return out


def get_inputs():
    scores, ids = torch.randn(T, E).topk(TOP_K, dim=-1)
    return [torch.randn(T, D, dtype=torch.bfloat16), ids, scores.softmax(-1).bfloat16()]


def get_init_inputs():
    return [D, H, E]

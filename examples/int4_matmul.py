"""A linear layer with 4-bit weights, for decoding: two weights to a byte, a scale and a zero point for each group.

PyTorch writes the whole fp16 matrix out before it multiplies. The generated kernel unpacks each tile in registers.
"""

import torch
from torch import nn

TOKENS, IN_FEATURES, OUT_FEATURES, GROUP = 16, 4096, 14336, 128


class Model(nn.Module):
    def __init__(self, in_features, out_features, group):
        super().__init__()
        groups = (out_features, in_features // group, 1)
        self.register_buffer("packed", torch.randint(256, (out_features, in_features // 2), dtype=torch.uint8))
        self.register_buffer("zero_points", torch.randint(7, 9, groups, dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(groups, dtype=torch.float16).uniform_(0.002, 0.01))

    def forward(self, x):
        nibbles = torch.stack([self.packed & 15, self.packed >> 4], dim=-1)
        grouped = nibbles.view(self.scales.shape[0], self.scales.shape[1], -1)
        weight = (grouped.to(x.dtype) - self.zero_points.to(x.dtype)) * self.scales
        return x @ weight.flatten(1).T


def get_inputs():
    return [torch.randn(TOKENS, IN_FEATURES, dtype=torch.float16)]


def get_init_inputs():
    return [IN_FEATURES, OUT_FEATURES, GROUP]

"""Half of a diffusion U-Net's residual block: a convolution, the time step's embedding, GroupNorm and SiLU."""

import torch
from torch import nn

BATCH, CHANNELS, SIDE, GROUPS = 8, 320, 64, 32


class Model(nn.Module):
    def __init__(self, channels, groups):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(groups, channels)

    def forward(self, x, step):
        return nn.functional.silu(self.norm(self.conv(x) + step[:, :, None, None]))


def get_inputs():
    return [torch.randn(BATCH, CHANNELS, SIDE, SIDE), torch.randn(BATCH, CHANNELS)]


def get_init_inputs():
    return [CHANNELS, GROUPS]

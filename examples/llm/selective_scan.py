"""Mamba's recurrence, as the usual Python loop over time."""

import torch

BATCH, STEPS, WIDTH, STATE = 4, 4096, 1536, 16


def scan(u, dt, a, b, c):
    h, ys = u.new_zeros(u.shape[0], *a.shape), []
    for t in range(u.shape[1]):
        h = torch.exp(dt[:, t, :, None] * a) * h + (dt[:, t] * u[:, t])[..., None] * b[:, t, None]
        ys.append((h * c[:, t, None]).sum(-1))
    return torch.stack(ys, 1)


def get_inputs():
    b, c = (torch.randn(BATCH, STEPS, STATE) for _ in range(2))
    return [torch.randn(BATCH, STEPS, WIDTH), torch.rand(BATCH, STEPS, WIDTH) / 10, -torch.rand(WIDTH, STATE), b, c]

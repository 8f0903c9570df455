"""One decoding step of grouped-query attention, written out, over a padded cache with a length for each sequence."""

import math

import torch

BATCH, HEADS, KV_HEADS, LENGTH, DIM = 64, 32, 8, 4096, 128


def repeated(x, times):
    batch, heads, length, dim = x.shape
    return x[:, :, None].expand(batch, heads, times, length, dim).reshape(batch, heads * times, length, dim)


class Model(torch.nn.Module):
    def forward(self, q, k_cache, v_cache, lengths):
        k, v = (repeated(cache, q.shape[1] // cache.shape[1]) for cache in (k_cache, v_cache))
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        padding = torch.arange(k.shape[2], device=q.device) >= lengths[:, None]
        scores = scores.masked_fill(padding[:, None, None, :], float("-inf"))
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def get_inputs():
    q = torch.randn(BATCH, HEADS, 1, DIM, dtype=torch.bfloat16)
    k, v = (torch.randn(BATCH, KV_HEADS, LENGTH, DIM, dtype=torch.bfloat16) for _ in range(2))
    return [q, k, v, torch.randint(1, LENGTH + 1, (BATCH,), dtype=torch.int32)]

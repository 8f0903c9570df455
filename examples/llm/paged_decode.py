"""One decoding step of grouped-query attention, over a paged cache with a length for each sequence."""

import torch
from torch.nn import functional

BATCH, HEADS, KV_HEADS, DIM, PAGE, PAGES_EACH, POOL = 32, 32, 8, 128, 16, 256, 8192


def paged_attention(q, k_pool, v_pool, table, lengths):
    k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (k_pool, v_pool))
    mask = torch.arange(k.shape[2], device=q.device) < lengths[:, None]
    result = functional.scaled_dot_product_attention(q[:, :, None], k, v, mask[:, None, None], enable_gqa=True)
    return result[:, :, 0]


def get_inputs():
    pools = [torch.randn(POOL, PAGE, KV_HEADS, DIM, dtype=torch.bfloat16) for _ in range(2)]
    q = torch.randn(BATCH, HEADS, DIM, dtype=torch.bfloat16)
    return [q, *pools, torch.randint(0, POOL, (BATCH, PAGES_EACH)), torch.randint(1, PAGE * PAGES_EACH, (BATCH,))]

"""Sampling from a large vocabulary: a temperature, then top-k, then top-p. The noise is exponential."""

import torch

BATCH, VOCAB = 64, 128256


def sample(logits, noise):
    logits = logits.float() / 0.7
    logits = logits.masked_fill(logits < logits.topk(50).values[:, -1:], float("-inf"))
    ordered, index = logits.sort(-1, descending=True)
    p = ordered.softmax(-1)
    p = p.masked_fill(p.cumsum(-1) - p > 0.9, 0)
    return index.gather(1, (p / noise).argmax(-1, keepdim=True))


def get_inputs():
    return [torch.randn(BATCH, VOCAB, dtype=torch.bfloat16) * 3, torch.empty(BATCH, VOCAB).exponential_()]

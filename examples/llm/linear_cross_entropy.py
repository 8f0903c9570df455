"""Llama 3 8B's output layer and its loss. PyTorch stores all the logits, in fp32. Optimize it with --backward."""

import torch
from torch.nn import functional

TOKENS, HIDDEN, VOCAB = 8192, 4096, 128256


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(HIDDEN, VOCAB, bias=False, dtype=torch.bfloat16)

    def forward(self, x, labels):
        return functional.cross_entropy(self.head(x).float(), labels, ignore_index=-100)


def get_inputs():
    return [torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16), torch.randint(0, VOCAB, (TOKENS,))]

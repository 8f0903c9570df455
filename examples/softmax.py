"""A softmax at a temperature, over a vocabulary that is too long for a row to stay in registers."""

import torch

TOKENS, VOCAB = 4096, 128256


class Model(torch.nn.Module):
    def forward(self, logits, temperature):
        scaled = logits / temperature
        return scaled.softmax(-1)


def get_inputs():
    return [torch.randn(TOKENS, VOCAB), 0.7]

"""A language model's loss from bf16 logits, in float32, with padding ignored. Add --backward to train with it."""

import torch

TOKENS, VOCABULARY = 8192, 128256


class Model(torch.nn.Module):
    def forward(self, logits, labels):
        return torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=-100)


def get_inputs():
    labels = torch.randint(VOCABULARY, (TOKENS,))
    labels[1::7] = -100
    return [torch.randn(TOKENS, VOCABULARY, dtype=torch.bfloat16), labels]

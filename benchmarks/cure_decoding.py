"""Decode through the five generated kernels, and check the tokens against plain greedy decoding.

    kernelpro cure kernels openai-community/gpt2 --out runs/gpt2
    python benchmarks/cure_decoding.py openai-community/gpt2 runs/gpt2 --drafter distilbert/distilgpt2

With no GPU the kernels run in Triton's interpreter. Falling back to PyTorch is an error.
"""

import argparse
import json
import sys
import warnings
from contextlib import nullcontext
from importlib.resources import files
from pathlib import Path

import torch

from kernelpro.cure.benchmark import plain_greedy
from kernelpro.cure.kernels import load_kernels
from kernelpro.cure.pretrained import load_decoder
from kernelpro.cure.repair import Settings
from kernelpro.sandbox import interpreter


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("kernels", type=Path)
    parser.add_argument("--drafter")
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--max-new-tokens", type=int, default=8)
    options = parser.parse_args()
    decoder, tokenizer = load_decoder(options.model, options.drafter)
    decoder.kernels = load_kernels(options.kernels, decoder.target)
    warnings.filterwarnings("error", "The kernels do not cover")
    differing = 0
    for text in json.loads((files("kernelpro.cure") / "prompts.json").read_text())[: options.prompts]:
        prompt = tokenizer.encode(text)
        with nullcontext() if torch.cuda.is_available() else interpreter.install():
            generation = decoder.generate(prompt, options.max_new_tokens, Settings(block=6, node_budget=16))
        is_same = generation.tokens == plain_greedy(decoder, prompt, options.max_new_tokens).tokens
        differing += not is_same
        repairs = sum(round_.repair_won for round_ in generation.rounds)
        print(f"{'same' if is_same else 'DIFFERENT'}: {len(generation.rounds)} rounds, {repairs} won by a repair")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()

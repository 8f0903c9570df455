"""Swap the norms and feed-forward layers of a Hugging Face Llama for generated kernels. It needs `transformers`.

    python examples/models/hugging_face.py [MODEL] [--budget N]

Each kind of layer is searched once; the others of its kind come from the cache, and keep their own weights.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM
from triton.testing import do_bench

import kernelpro

KINDS = ("RMSNorm", "MLP")
BATCH, TOKENS = 8, 1024


def swap_layers(model, hidden_states, **options):
    """Returns the result for each kind of layer."""
    results = {}
    for path, layer in list(model.named_modules()):
        if (kind := type(layer).__name__).endswith(KINDS):
            fast = kernelpro.optimize(layer, hidden_states, **options)
            model.set_submodule(path, fast)
            results[kind] = fast.result
    return results


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--budget", type=int, default=12)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original, model = (
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device) for _ in range(2)
    )
    hidden_states = torch.randn(BATCH, TOKENS, model.config.hidden_size, dtype=model.dtype, device=device)
    for kind, result in swap_layers(model, hidden_states, budget=options.budget).items():
        gain = f", {result.speedup['eager']:.2f}x eager ({result.timing})" if result.verified_on else ""
        print(f"{kind}: {result.status}{gain}; see {result.folder / 'report.html'}")
    if device == "cpu":
        print("The whole model is not measured: with no GPU, every layer runs its original forward.")
        return
    tokens = torch.randint(model.config.vocab_size, (BATCH, TOKENS), device=device)
    agreement = (model(tokens).logits.argmax(-1) == original(tokens).logits.argmax(-1)).float().mean()
    before, after = (do_bench(lambda each=each: each(tokens), return_mode="median") for each in (original, model))
    print(f"{torch.cuda.get_device_name()}: {before:.2f} ms before and {after:.2f} ms after, measured.")
    print(f"The best next token is the same at {agreement:.1%} of the positions.")


if __name__ == "__main__":
    main()

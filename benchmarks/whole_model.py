"""A Llama of 1B parameters with kernelpro's backend, beside eager PyTorch, torch.compile and Liger-Kernel.

    pip install transformers liger-kernel
    python benchmarks/whole_model.py {prefill,decode,training} [--budget N] [--small]

The weights are random, at the sizes of Llama 3.2 1B. Inference is in bf16, and training has float32 weights under bf16
autocast. The searches are kept in ./whole-model-cache, so a run that is stopped goes on when it is repeated.
"""

import argparse
import copy
import importlib.util
import json
import statistics
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from kernelpro.api.backend import Backend
from kernelpro.api.options import Options
from kernelpro.sandbox.timing.clock import time_once

FULL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
FULL |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 128}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
BATCH, WARM_UP_CALLS, CALLS = 4, 3, 15
LARGEST_ERROR = 0.05  # of the norm of eager's result


def prefill(model, forward, tokens):
    return torch.no_grad()(lambda: forward(input_ids=tokens, logits_to_keep=1).logits)


@torch.no_grad()
def decode(model, forward, tokens):
    """One token for each sequence, after the prompt, in a static cache."""
    cache = StaticCache(model.config, max_cache_len=tokens.shape[1] + 2 * (WARM_UP_CALLS + CALLS))
    model(input_ids=tokens, past_key_values=cache, logits_to_keep=1)
    last = tokens[:, -1:].contiguous()
    return torch.no_grad()(lambda: forward(input_ids=last, past_key_values=cache).logits)


def training(model, forward, tokens):
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(input_ids=tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))[1]

    return step


def with_liger(model):
    """It patches transformers' own module too, so it must come after the other arms have run."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=(model := copy.deepcopy(model)))
    return model


def measured(steps, expected, calls):
    """The arms take turns. If kernelpro's or Liger's result is not eager's, that stops the benchmark."""
    figures = {name: {"times": []} for name in steps}
    for name, step in steps.items():
        error = (step().float() - expected).norm() / expected.norm()
        if name != "torch.compile" and not error <= LARGEST_ERROR:
            sys.exit(f"{name} does not agree with eager PyTorch")
    for _ in range(WARM_UP_CALLS + calls):
        for name, step in steps.items():
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            figures[name]["times"].append(time_once(step, "cuda")[0])
            figures[name]["peak_bytes"] = torch.cuda.max_memory_allocated() - held
    return {name: x | {"time_ms": statistics.median(x["times"][WARM_UP_CALLS:])} for name, x in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["prefill", "decode", "training"])
    parser.add_argument("--budget", type=int, default=30)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("Speed: not measured, since there is no GPU.")
        sys.exit(3)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**SMALL if options.small else FULL))
        tokens = torch.randint(model.config.vocab_size, (BATCH, 12 if options.small else 2048))
    model = model.train() if options.work == "training" else model.to(torch.bfloat16).eval()
    work, calls = globals()[options.work], 2 if options.small else CALLS
    backend = Backend(
        Options(budget=1 if options.small else options.budget, knowledge="off", cache_dir="whole-model-cache")
    )
    forwards = {
        "eager": model,
        "torch.compile": torch.compile(model),
        "kernelpro": torch.compile(model, backend=backend),
    }
    expected = work(model, model, tokens)().float()
    figures = measured({name: work(model, forward, tokens) for name, forward in forwards.items()}, expected, calls)
    if importlib.util.find_spec("liger_kernel"):
        patched = with_liger(model)
        figures |= measured({"Liger": work(patched, patched, tokens)}, expected, calls)
    for name, x in figures.items():
        gain = figures["torch.compile"]["time_ms"] / x["time_ms"]
        print(f"{name}: {x['time_ms']:.3f} ms, {gain:.2f}x torch.compile, {x['peak_bytes'] / 1e9:.2f} GB at the peak")
    runs = [graph.runs for graph in backend.result.graphs]
    card = torch.cuda.get_device_name()
    print(f"kernelpro's graphs run: {', '.join(runs)}.{'' if 'Liger' in figures else ' Liger is not installed.'}")
    print(f"Measured on {card}, torch {torch.__version__}.")
    Path(f"whole-model-{options.work}.json").write_text(json.dumps({"gpu": card, "runs": runs, "arms": figures}))


if __name__ == "__main__":
    main()

"""How long `kernelpro.optimize` takes at Llama 3 8B's widths with no GPU, and how much of the model gets kernels.

    python benchmarks/model_scale.py {prefill,decode,training} --layers N [--budget N] [--cache DIR]

The weights are allocated and never written, so any copy of them would show in the peak memory. Repeat the command with
the same --cache to time a second start. Every share is an estimate for an H100.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import kernelpro

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8}
BATCH, TOKENS = 4, 2048


def example(work, config):
    tokens = torch.zeros(BATCH, TOKENS, dtype=torch.int64)
    if work != "decode":
        return {"input_ids": tokens} | ({"labels": tokens.clone(), "use_cache": False} if work == "training" else {})
    cache, shape = DynamicCache(config=config), (BATCH, config.num_key_value_heads, TOKENS, config.head_dim)
    for layer in cache.layers:
        layer.lazy_initialization(*(past := [torch.empty(shape, dtype=torch.bfloat16) for _ in range(2)]))
        layer.keys, layer.values = past
    return {"input_ids": tokens[:, :1].clone(), "past_key_values": cache}


def shares(result):
    """Outside matmuls and attention: what the kernels replace of eager's time, and take of the time that is left."""
    replaced = eager = generated = left = 0.0
    for region in result.regions:
        outside = region.eager_ms - region.matmul_ms
        steps = json.loads(Path(region.folder, "result.json").read_text())["steps"] if region.kernel_file else []
        times = [(x["generated"], len(region.modules) * (x["time_ms"] - x["idle_ms"])) for x in steps if not x["flops"]]
        in_pytorch = sum(ms for is_ours, ms in times if not is_ours) if steps else outside
        eager, replaced = eager + outside, replaced + max(0, outside - in_pytorch)
        generated, left = generated + sum(ms for is_ours, ms in times if is_ours), left + in_pytorch
    return replaced / eager, generated / (generated + left)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["prefill", "decode", "training"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--budget", type=int, default=30)
    parser.add_argument("--cache")
    options = parser.parse_args()
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=options.layers)).to(torch.bfloat16)
    model = model.to_empty(device="cpu").train(is_training := options.work == "training")
    inputs = example(options.work, model.config)
    with tempfile.TemporaryDirectory() as scratch:
        began = time.monotonic()
        terms = {"budget": options.budget, "knowledge": "off", "cache_dir": options.cache or scratch}
        result = kernelpro.optimize(model, inputs, backward=is_training, **terms).result
        seconds, (replaced, generated) = time.monotonic() - began, shares(result)
    weights, peak = sum(x.nbytes for x in model.parameters()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{options.work}, {options.layers} layers: {seconds:.0f} s, searches {result.seconds:.0f} s")
    print(f"peak memory {peak / 1e9:.2f} GB, with {weights / 1e9:.1f} GB of weights")
    print(f"estimated: {result.speedup['eager']:.2f}x eager; outside matmuls and attention, kernels replace")
    print(f"{replaced:.1%} of eager's time, and take {generated:.1%} of the time that is left")


if __name__ == "__main__":
    main()

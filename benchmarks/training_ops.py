"""Generated RMSNorm, SwiGLU and cross-entropy, forward and backward, beside eager, torch.compile and Liger-Kernel.

    pip install liger-kernel
    python benchmarks/training_ops.py [--budget N]

The sizes are Llama 3 8B's, in bf16. The kernels are generated and verified first, and cached. With no GPU it stops
there, with status 3.
"""

import argparse
import statistics
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional

import kernelpro
from kernelpro.cure.kernels import load_kernel
from kernelpro.sandbox.timing.clock import time_once

TOKENS, WIDTH, INNER, VOCABULARY = 8192, 4096, 14336, 128256
WARM_UP_CALLS, CALLS = 3, 25


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def swiglu(gate, up):
    return functional.silu(gate) * up


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.float(), labels)


def problems(device):
    def activations(width):
        return torch.randn(TOKENS, width, dtype=torch.bfloat16, device=device, requires_grad=True)

    yield "RMSNorm", RMSNorm(WIDTH).to(device, torch.bfloat16), [activations(WIDTH)]
    yield "SwiGLU", swiglu, [activations(INNER), activations(INNER)]
    yield "cross-entropy", cross_entropy, [activations(VOCABULARY), torch.randint(VOCABULARY, (TOKENS,), device=device)]


def liger(name, reference):
    from liger_kernel.transformers import LigerCrossEntropyLoss, LigerRMSNorm
    from liger_kernel.transformers.functional import liger_swiglu

    if name != "RMSNorm":
        return liger_swiglu if name == "SwiGLU" else LigerCrossEntropyLoss()
    norm = LigerRMSNorm(WIDTH)
    norm.weight = reference.weight
    return norm


def time_step(forward, inputs, weights, cotangent, device):
    """Milliseconds, and the gradients. Liger overwrites its operands, so every arm gets copies, made off the clock."""
    inputs, cotangent = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs], cotangent.clone()
    wanted = [*(x for x in inputs if x.requires_grad), *weights]
    return time_once(lambda: torch.autograd.grad(forward(*inputs), wanted, cotangent), device)


def medians(arms, inputs, device):
    """The arms take turns. One whose gradients are not eager's stops the benchmark."""
    eager = arms["eager"]
    weights = list(eager.parameters()) if isinstance(eager, nn.Module) else []
    step = inputs, weights, torch.randn_like(eager(*inputs)), device
    expected = time_step(eager, *step)[1]
    for arm, forward in arms.items():
        for ours, theirs in zip(time_step(forward, *step)[1], expected, strict=True):
            if not (ours - theirs).abs().max() <= 0.03 * theirs.abs().max():
                sys.exit(f"{arm} gives other gradients than eager PyTorch")
    turns = [[time_step(forward, *step)[0] for forward in arms.values()] for _ in range(WARM_UP_CALLS + CALLS)]
    return dict(zip(arms, map(statistics.median, zip(*turns[WARM_UP_CALLS:], strict=True)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budget", type=int, default=30)
    budget = parser.parse_args().budget
    device = "cuda" if torch.cuda.is_available() else "cpu"
    warnings.filterwarnings("error", "The kernels do not cover")
    for name, reference, inputs in problems(device):
        generated = kernelpro.optimize(reference, inputs, backward=True, budget=budget, knowledge="off")
        result = generated.result
        print(f"{name}: {result.status}, {result.generated_kernels} kernels, verified on {result.verified_on}")
        if device == "cuda" and result.verified_on:
            arms = {
                "eager": reference,
                "torch.compile": torch.compile(reference, dynamic=False),
                "Liger": liger(name, reference),
                # A `no_gain` module runs the original forward, and it is the kernels that are to be timed.
                "generated": load_kernel(result.folder, reference),
            }
            print(*(f"  {arm}: {ms:.3f} ms" for arm, ms in medians(arms, inputs, device).items()), sep="\n")
    if device == "cpu":
        print("Speed: not measured, since there is no GPU.")
        sys.exit(3)
    print(f"Measured on {torch.cuda.get_device_name()}, torch {torch.__version__}.")


if __name__ == "__main__":
    main()

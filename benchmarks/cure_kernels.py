"""CURE's five generated kernels against PyTorch at Qwen3-8B's sizes, at batch 1 and 8, in one run.

    python benchmarks/cure_kernels.py --out runs/cure

Generates and verifies the kernels first (this resumes). With no GPU it stops there, with status 3.
"""

import argparse
import json
import statistics
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from triton.testing import do_bench

from kernelpro.agents.settings import Limits, Settings
from kernelpro.api.op_files import load_op
from kernelpro.api.optimize import optimize_file
from kernelpro.cure import NAMES
from kernelpro.cure.kernels import load_kernel
from kernelpro.problem.blame import first_line

ROUNDS = 5
# By default, under 128 queries go to the decoding kernel in one tile: 512 rows here, far more than a core holds.
FLEX_KERNELS = {
    "grouped": {"main": {"BACKEND": "TRITON"}, "decoding": {"BACKEND": "TRITON_DECODE", "BLOCK_M": 64}},
    "folded": {"main": None},
}


def attention_baselines(q, k, v, mask, prefix_lengths):
    """SDPA and FlexAttention. Their masks are built outside the clock, since 36 layers would share them."""
    batch, heads, nodes, head_size = q.shape
    kv_heads, slots = k.shape[1:3]

    def sees(request, head, row, slot):
        node = slot - prefix_lengths[request]
        return (node < 0) | ((node < nodes) & mask[request, row % nodes, node.clamp(0, nodes - 1)])

    def indices(*sizes):
        return torch.meshgrid(*(torch.arange(size, device=q.device) for size in sizes), indexing="ij")

    flex, calls = torch.compile(flex_attention, dynamic=False), {}
    for layout, queries in (("grouped", q), ("folded", q.reshape(batch, kv_heads, -1, head_size))):
        sizes, grouped = (batch, 1, queries.shape[2], slots), queries.shape[1] == heads
        bias = torch.where(sees(*indices(*sizes)), 0.0, -torch.inf).to(q.dtype)
        sdpa = partial(scaled_dot_product_attention, queries, k, v, bias, enable_gqa=grouped)
        calls[f"sdpa {layout}"] = sdpa
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
            calls[f"sdpa {layout}, {backend.name.lower()}"] = partial(with_backend, backend, sdpa)
        blocks = create_block_mask(sees, *sizes, device=q.device)
        for kernel, options in FLEX_KERNELS[layout].items():
            calls[f"flex {layout}, {kernel}"] = partial(
                flex, queries, k, v, block_mask=blocks, enable_gqa=grouped, kernel_options=options
            )
    return calls


def with_backend(backend, call):
    with sdpa_kernel(backend):
        return call()


def failure(call, expected):
    """Why a baseline cannot be timed: not every backend takes a mask with grouped heads."""
    try:
        torch.testing.assert_close(call().reshape(expected.shape), expected, atol=5e-3, rtol=2e-2)
    except Exception as error:  # Dynamo, Inductor, Triton and the backends each raise their own kinds
        return first_line(error)
    return None


def time_problem(name, sizes, folder, device="cuda"):
    """Each arm's median and spread in ms, or its failure. The arms take turns; do_bench flushes L2 before each call."""
    torch.compiler.reset()
    problem = load_op(f"cure:{name}", sizes)
    inputs, reference = problem.inputs(device), problem.model(device)
    models = {
        "generated": load_kernel(folder, *problem.init_inputs()),
        "eager": reference,
        "compile": torch.compile(reference, dynamic=False),
    }
    calls, failed = {arm: partial(model, *inputs) for arm, model in models.items()}, {}
    if name == "tree-attention":
        baselines, expected = attention_baselines(*inputs), reference(*inputs)
        failed = {arm: {"failure": why} for arm, call in baselines.items() if (why := failure(call, expected))}
        calls |= {arm: call for arm, call in baselines.items() if arm not in failed}
    rounds = [{arm: do_bench(call, return_mode="median") for arm, call in calls.items()} for _ in range(ROUNDS)]
    times = {arm: [round_[arm] for round_ in rounds] for arm in calls}
    return {arm: {"ms": statistics.median(ms), "spread_ms": max(ms) - min(ms)} for arm, ms in times.items()} | failed


def gains(times):
    """Over the fastest form of each baseline; None if no form of it ran."""

    def gain_over(baseline):
        arms = times["tree-attention"]
        timed = [figures["ms"] for arm, figures in arms.items() if arm.startswith(baseline) and "ms" in figures]
        return min(timed) / arms["generated"]["ms"] if timed else None

    compiled, generated = (sum(arms[arm]["ms"] for arms in times.values()) for arm in ("compile", "generated"))
    return {
        "attention over SDPA (goal 1.5)": gain_over("sdpa"),
        "attention over FlexAttention (goal 1.0)": gain_over("flex"),
        "all five over torch.compile (goal 1.5)": compiled / generated,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/cure"))
    parser.add_argument("--budget", type=int, default=12, help="candidates for each problem")
    options = parser.parse_args()
    warnings.filterwarnings("error", "The kernels do not cover")
    batches = {}
    for batch in (1, 8):
        sizes = {"BATCH": str(batch)}
        folders = {name: options.out / f"batch{batch}" / name for name in NAMES}
        for name, folder in folders.items():
            result, _ = optimize_file(f"cure:{name}", Settings(sizes=sizes), Limits(options.budget), folder)
            print(
                f"batch {batch}, {name}: {result.status}, verified on {result.verified_on}, "
                f"{result.generated_kernels} kernels, left to PyTorch: {', '.join(result.library_calls) or 'nothing'}"
            )
            if not result.verified_on or result.ending == "interrupted":
                sys.exit(f"Stopped: {folder / 'result.json'} says why.")
        if torch.cuda.is_available():
            with torch.no_grad():
                times = {name: time_problem(name, sizes, folder) for name, folder in folders.items()}
            batches[batch] = {"times": times, "gains": gains(times)}
    if not batches:
        print("Speed: not measured, since there is no GPU.")
        sys.exit(3)
    report = {"format": 1, "gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "batches": batches}
    (options.out / "timings.json").write_text(json.dumps(report, indent=2) + "\n")
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

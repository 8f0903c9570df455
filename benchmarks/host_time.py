"""The host's time for one call of a kernel file, beside that of `torch.compile`'s wrappers.

python benchmarks/host_time.py [--json]

Guards, allocations and Triton's Python all run. Only the last step of a launch, the C function that calls the driver,
is replaced. With no GPU the tensors are on the CPU, and the kernels are compiled for an H100 and never loaded.
`torch.compile` gets a graph that does nothing, so its figure has no allocation and no launch in it.
"""

import argparse
import importlib.util
import itertools
import json
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from triton.backends.nvidia.driver import CudaLauncher

from kernelpro.compiler.backends.triton import TritonBackend
from kernelpro.compiler.build import Builder
from kernelpro.compiler.ir.plan import Plan
from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import gpu_target
from kernelpro.problem import load_problem
from kernelpro.records import Terms

RMSNORM = Path(__file__).parents[1] / "examples" / "residual_rmsnorm.py"
SMALL = {"BATCH": "2", "TOKENS": "8", "WIDTH": "64"}  # the CPU's allocator takes longer for more memory
RESNET18 = """
import torch
from torch import nn


def normed(before, after, side, stride):
    return [nn.Conv2d(before, after, side, stride, side // 2, bias=False), nn.BatchNorm2d(after)]


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(*normed(before, after, 3, stride), nn.ReLU(), *normed(after, after, 3, 1))
        self.skip = nn.Sequential(*normed(before, after, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.main(x) + self.skip(x))


class Model(nn.Sequential):
    def __init__(self):
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        stem = [*normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
        super().__init__(*stem, *map(Block, widths, widths[1:]), *head)


def get_inputs():
    return [torch.rand(2, 3, 224, 224)]
"""


class Launcher(CudaLauncher):
    """Triton's own `__call__`, with no C function built for it."""

    global_scratch_size = global_scratch_align = profile_scratch_size = profile_scratch_align = 0
    launch_cooperative_grid = launch_pdl = gsan_enabled = arg_annotations = kernel_signature = None

    def __init__(self, source, metadata):
        self.launch = lambda *arguments: None


def without_launches(target):
    stack = ExitStack()
    if torch.cuda.is_available():
        stack.enter_context(patch.object(triton.runtime.driver.active, "launcher_cls", Launcher))
        return stack
    driver = SimpleNamespace(
        get_current_target=lambda: gpu_target(target),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=Launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": target.shared_bytes},
            load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    stack.enter_context(patch.object(triton.runtime.driver, "_active", driver))
    stack.enter_context(patch.object(torch.Tensor, "is_cuda", True))
    return stack


def with_empty_graph(model):
    def compiler(graph, inputs):
        values = [node.meta["val"] if node else None for node in graph.graph.output_node().args[0]]
        outputs = []

        def run(arguments):
            if not outputs:
                outputs.extend(made(x) for x in values)
            return outputs[:]

        run._boxed_call = True
        return run

    def made(value):
        if not isinstance(value, torch.Tensor):
            return None
        shape, strides = ([getattr(getattr(n, "node", n), "hint", n) for n in x] for x in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    return torch.compile(model, backend=aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True))


def least_microseconds(calls, repeats, rounds=40):
    """Of this thread's CPU time, in the best of several rounds. The calls take turns."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.thread_time()
            for _ in range(repeats):
                call()
            best[name] = min(best[name], (time.thread_time() - began) / repeats * 1e6)
    return {name: round(value, 1) for name, value in best.items()}


def measured(path, sizes, folder, repeats, vary=None):
    """`vary` takes a model and the inputs, and returns a function that calls the model otherwise each time."""
    problem, target = load_problem(path, sizes), load_target("h100")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (file := Path(folder, f"{path.stem}_kernel.py")).write_text(
        Builder(problem, (problem,), TritonBackend(target), Terms()).build(Plan()).source
    )
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := sys.modules.setdefault(file.stem, importlib.util.module_from_spec(spec)))
    inputs, ours = problem.inputs(device), problem.model(device, model_class=module.ModelNew)
    models = {"kernelpro": ours, "torch.compile": with_empty_graph(problem.model(device))}
    calls = {name: vary(x, inputs) if vary else lambda x=x: x(*inputs) for name, x in models.items()}
    torch.compiler.reset()
    with torch.no_grad():
        for _ in range(4):
            calls["torch.compile"]()
        with without_launches(target), warnings.catch_warnings(action="error"):
            for _ in range(40):  # enough to compile each specialisation
                calls["kernelpro"]()
            return least_microseconds(calls, repeats)


def new_lengths(model, inputs):
    """More lengths than a kernel file remembers."""
    whole = [x.new_empty(1, 1200, x.shape[-1]) for x in inputs]
    views = itertools.cycle([[x[:, :length] for x in whole] for length in range(2, 1200)])
    return lambda: model(*next(views))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    with tempfile.TemporaryDirectory() as folder:
        (resnet := Path(folder, "resnet18.py")).write_text(RESNET18)
        rows = {
            "residual RMSNorm": measured(RMSNORM, SMALL, folder, 200),
            "residual RMSNorm, a new length in each call": measured(RMSNORM, SMALL, folder, 200, new_lengths),
            "ResNet18": measured(resnet, {}, folder, 10),
        }
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    if as_json:
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        print(json.dumps({"device": device, **versions, "host_us": rows}))
        return
    print(f"torch {torch.__version__}, Triton {triton.__version__}, {device}; CPU time of one call in µs\n")
    print("| Op | kernelpro | `torch.compile`'s wrappers |\n|---|---|---|")
    for name, row in rows.items():
        print(f"| {name} | {row['kernelpro']} | {row['torch.compile']} |")


if __name__ == "__main__":
    main()

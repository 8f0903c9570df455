"""Kernels as jobs for the vendor's planner and as launches for the checker, for the benchmarks and the tests."""

import ast
import random
import runpy
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from npu_planner import Job
from torch._subclasses.fake_tensor import FakeTensorMode

from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.tools.npu import record_for_npu

TARGET = load_target("ascend910b2")
KERNELS = Path(__file__).parent.parent / "tests" / "fixtures" / "npu"
ARGUMENT_TYPES = {"index_ptr": "*i32", "flag_ptr": "*i8", "stat_ptr": "*fp32", "eps": "fp32", "scale": "fp32"}
TORCH_TYPES = {"*fp32": "float32", "*fp16": "float16", "*bf16": "bfloat16", "*i32": "int32", "*i8": "int8"}


@dataclass(frozen=True)
class Case:
    group: str  # the file in KERNELS
    kernel: str
    dtype: str
    tile: dict[str, int]
    programs: int = 48

    def __str__(self):
        return f"{self.kernel} {self.dtype} {' x '.join(map(str, self.tile.values()))}"

    def job(self):
        signature = {
            name: ARGUMENT_TYPES.get(name, f"*{self.dtype}" if name.endswith("_ptr") else "i32")
            for name in parameters(self.group)[self.kernel]
            if name not in self.tile
        }
        return Job((KERNELS / f"{self.group}.py").read_text(), self.kernel, signature, self.tile)

    def recording(self):
        """The launch, caught as any candidate's is."""

        def argument(kind):
            if kind in TORCH_TYPES:
                return torch.empty(1 << 24, dtype=getattr(torch, TORCH_TYPES[kind]), device="cuda")
            return 0.5 if kind == "fp32" else 4099

        def launch():
            arguments = {name: argument(kind) for name, kind in self.job().signature.items()}
            _kernels(self.group)[self.kernel][(self.programs,)](**arguments, **self.tile)

        with FakeTensorMode():
            return record_for_npu(launch, TARGET)


def recorded(problem, source):
    """The launches of a file that the built-in coder wrote, and its names."""
    with tempfile.TemporaryDirectory() as folder, fake_cuda_tensors():
        (path := Path(folder) / "kernel.py").write_text(source)
        module = runpy.run_path(str(path))
        instance = problem.unallocated("cuda", module["ModelNew"])
        with instance.fake_mode:
            return record_for_npu(lambda: instance.model(*instance.inputs), TARGET), module


def verdict(findings):
    """The checker's findings in the planner's words."""
    rules = {finding.rule for finding in findings}
    if rules & {"ub-overflow", "l1-overflow", "l0c-overflow"}:
        return "overflows"
    return "single-buffered" if "single-buffered" in rules else "fits"


@cache
def _kernels(group):
    return runpy.run_path(str(KERNELS / f"{group}.py"))


@cache
def parameters(group):
    functions = [node for node in ast.parse((KERNELS / f"{group}.py").read_text()).body if hasattr(node, "args")]
    return {function.name: [argument.arg for argument in function.args.args] for function in functions}


def draw_tile(names, chance):
    """Sizes on both sides of the limits, mostly within a factor of four of them, where a model can be wrong."""
    if "BLOCK" in names:
        return {"BLOCK": 2 ** chance.randint(12, 16)}
    if "ROWS" in names:
        area, columns = 2 ** chance.randint(12, 16), chance.choice([2, 4, 32, 64, 128, 256, 1024, 2048])
        return {"ROWS": area // columns, "COLUMNS": columns}
    sides = {"BM": chance.choice([32, 64, 128, 128, 256]), "BN": chance.choice([32, 64, 128, 256, 256])}
    if "HEAD" in names:
        return sides | {"HEAD": chance.choice([64, 128, 256])}
    return sides | {"BK": chance.choice([32, 64, 128, 256, 512, 1024])}


def draw_cases(group, count, seed):
    """Distinct cases, taking the group's kernels in turn."""
    chance, kernels = random.Random(seed), list(parameters(group).items())
    cases = []
    while len(cases) < count:
        kernel, names = kernels[len(cases) % len(kernels)]
        case = Case(group, kernel, chance.choice(["fp32", "fp16", "bf16"]), draw_tile(names, chance))
        if case not in cases:
            cases.append(case)
    return cases


# What each public report says happened, and after its fix.
REPORTED = [
    ("triton-ascend#302", Case("fitting", "add", "fp32", {"BLOCK": 65536}), "ub-overflow"),
    ("sgl-kernel-npu#477", Case("reported", "state_copy", "fp32", {"HEADS": 2, "V": 128, "K": 128}), "single-buffered"),
    ("its fix", Case("reported", "state_copy", "fp32", {"HEADS": 1, "V": 128, "K": 128}), None),
    ("verl#7950", Case("reported", "linear_entropy", "bf16", {"BM": 128, "BN": 256, "BK": 32}), "ub-overflow"),
    ("a smaller tile", Case("reported", "linear_entropy", "bf16", {"BM": 32, "BN": 64, "BK": 32}), None),
    ("migration guide", Case("fitting", "masked_fill", "fp32", {"BLOCK": 4096}, 262144), "grid-limit"),
    ("migration guide", Case("fitting", "masked_fill", "fp32", {"BLOCK": 32768}, 32768), "ub-overflow"),
    ("vllm-omni#6794", Case("fitting", "layer_norm", "bf16", {"BLOCK": 2048}, 69888), "grid-limit"),
    ("its fix", Case("fitting", "layer_norm", "bf16", {"BLOCK": 2048}, 65535), None),
    ("migration guide", Case("reported", "fill_zero", "fp32", {"BLOCK": 2048}, 524288), "grid-limit"),
    ("its fix", Case("reported", "fill_zero", "fp32", {"BLOCK": 32768}, 32768), None),
    ("best-practice guide", Case("reported", "invert", "i8", {"BLOCK": 65536}), "ub-overflow"),
    ("triton-ascend#1638", Case("reported", "flipped_tangent", "fp32", {"ROWS": 64, "COLUMNS": 64}), "ub-overflow"),
    ("its fix", Case("reported", "flipped_tangent", "fp32", {"ROWS": 32, "COLUMNS": 32}), None),
]

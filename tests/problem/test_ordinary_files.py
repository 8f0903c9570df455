"""Op files as people write them for a GPU machine and a package of their own."""

import sys
import textwrap

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor

from kernelpro.compiler import Compiler
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem
from kernelpro.problem.capture import capture
from kernelpro.problem.carry import carried_source
from kernelpro.records import InputError, Terms
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers.full_size import DryRunWorker

OP = """
import copy
import torch
from torch import nn
{top}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}
        {after}

    def forward(self, x):
        return {forward}

def get_inputs():
    return [{inputs}]
"""


@pytest.fixture
def op(tmp_path):
    def write(top="", layer="nn.Linear(512, 512)", after="", forward="self.layer(x)", inputs="torch.randn(8, 512)"):
        path = tmp_path / "my-project" / "ops" / "op.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(OP.format(top=top, layer=layer, after=after, forward=forward, inputs=inputs))
        return load_problem(path)

    return write


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize(
    ("layer", "after", "dtype"),
    [
        ("nn.Linear(512, 512).to(torch.bfloat16)", "", "bfloat16"),
        ("nn.Linear(512, 512)", "self.half()", "float16"),
        ("copy.deepcopy(nn.Linear(512, 512)).to('cuda', torch.float64)", "", "float64"),
        ("nn.Linear(512, 512)", "self.layer.weight.data = self.layer.weight.data.half(); self.half()", "float16"),
        ("nn.Linear(512, 512)", "self.peak = self.layer.weight.abs().max().item()", "float32"),
        ("nn.Linear(512, 512)", "self.copy = torch.from_numpy(self.layer.weight.detach().numpy())", "float32"),
    ],
)
def test_a_constructor_may_convert_and_read_large_weights(op, layer, after, dtype):
    problem = op(layer=layer, after=after, inputs=f"torch.randn(8, 512, dtype=torch.{dtype})")
    weight = problem.unallocated().model.layer.weight
    assert isinstance(weight, FakeTensor) and weight.dtype == getattr(torch, dtype)
    assert [x.name for x in capture(problem).graphs[0].ops] == ["linear"]


def test_converting_allocates_nothing_and_keeps_weights_tied(op):
    after = "self.twin = nn.Linear(1 << 20, 1 << 20); self.twin.weight = self.layer.weight; self.bfloat16()"
    model = op(layer="nn.Linear(1 << 20, 1 << 20)", after=after).unallocated().model
    assert model.twin.weight is model.layer.weight and model.layer.weight.dtype == torch.bfloat16


def test_a_constructor_that_fails_on_real_tensors_too_is_blamed(op):
    with pytest.raises(InputError, match=r"op.py, line 11: Model\(\) raised ZeroDivisionError"):
        op(after="1 / 0").unallocated()


@pytest.mark.parametrize(
    "parts",
    [
        {"inputs": "torch.randn(8, 512, device='cuda')"},
        {"inputs": "torch.randn(8, 512, pin_memory=True).cuda(non_blocking=True)"},
        {"inputs": "torch.randn(8, 512, device=0, generator=torch.Generator('cuda').manual_seed(1))"},
        {"top": "X = torch.randn(8, 512).to(torch.device('cuda:0')); torch.cuda.synchronize()", "inputs": "X"},
        {"top": "torch.set_default_device('cuda'); torch.cuda.set_device(0)"},
        {"layer": "nn.Linear(512, 512, device='cuda')"},
        {"after": "self.cuda()"},
        {"after": "with torch.device('cuda'): self.layer = nn.Linear(512, 512)"},
        {"forward": "self.layer(x.cuda()) + torch.arange(512, device='cuda') * 0"},
        {"forward": "self.layer(x) if x.is_cuda else None"},
    ],
    ids=str,
)
def test_an_op_that_names_cuda_is_built_and_run_without_it(op, parts):
    problem = op(**parts)
    model, (x,) = problem.model(), problem.inputs()
    assert x.is_cpu and torch.ones(1).is_cpu
    if not torch.cuda.is_available():
        assert torch.equal(model(x), model.layer(x))
    assert problem.unallocated("cuda").inputs[0].is_cuda
    assert "linear" in [x.name for x in capture(problem).graphs[0].ops]


@pytest.mark.parametrize(
    "parts",
    [
        {"layer": "nn.Linear(512, 512, device='cuda')", "inputs": "torch.randn(8, 512, device='cuda')"},
        {"top": "SHIFT = torch.ones(512).cuda()", "after": "self.shift = SHIFT; self.to('cuda:0')"},
    ],
    ids=str,
)
def test_an_op_that_names_cuda_has_a_dry_run(op, parts, tmp_path, monkeypatch):
    problem = op(forward="self.layer(x.cuda()).relu() + torch.arange(512, device='cuda')", **parts)
    monkeypatch.chdir(tmp_path)
    target = load_target("h100")
    dry_run = DryRunWorker(Setup([problem], problem, "cpu", target, Terms(), tmp_path))
    assert len(dry_run.reference("match").steps) == 4
    (step,) = dry_run.candidate(Compiler(problem, (problem,), target, Terms()).seeds()[0].source).steps
    assert step.generated and step.flops


def test_calls_that_change_a_variable_are_carried_with_it(op):
    top = """import argparse
parser = argparse.ArgumentParser()
group = parser.add_argument_group("sizes")
group.add_argument("--scale", default=0.5)
def add_more(parser):
    parser.add_argument("--shift", default=3)
add_more(parser)
args, _ = parser.parse_known_args([])
print(args)
torch.manual_seed(0)"""
    carried = carried_source(op(top, forward="x * args.scale + args.shift"))
    source, scope = "\n".join([*carried.imports, *carried.definitions]), {}
    exec(source, scope)
    assert scope["Model"]()(torch.tensor(2.0)) == 4
    assert "print" not in source and "manual_seed" not in source


def test_argparse_gives_the_op_its_defaults(op, monkeypatch):
    monkeypatch.setattr(sys, "argv", arguments := ["kernelpro", "optimize", "--rows", "3"])
    top = "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--rows', type=int, default=16)"
    problem = op(f"{top}; args = parser.parse_args()", inputs="torch.randn(args.rows, parser.parse_args().rows)")
    assert problem.inputs()[0].shape == (16, 16) and sys.argv is arguments


def test_relative_imports_are_run_carried_and_part_of_the_digest(op, tmp_path):
    files = {
        "__init__.py": "raise RuntimeError('nothing is imported from here')",
        "shared/__init__.py": "from .scales import HALF",
        "shared/scales.py": "HALF = 0.5",
        "ops/__init__.py": "SHIFT = 3",
        "ops/math.py": "from ..shared import (\n    HALF,\n)\n\ndef halve(x):\n    return x * HALF",
        "ops/other.py": "import math\n\ndef turn(x):\n    return x * math.pi",
    }
    for name, text in files.items():
        (tmp_path / "my-project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "my-project" / name).write_text(textwrap.dedent(text))
    problem = op("from .math import halve; from . import other, SHIFT", forward="other.turn(halve(x)) + SHIFT")
    x, before = torch.ones(8, 512), problem.digest
    assert problem.model()(x)[0, 0].item() == pytest.approx(0.5 * torch.pi + 3)
    assert len(problem.files()) == 5
    source = Compiler(problem, (problem,), load_target("h100"), Terms()).seeds()[0].source
    assert "HALF = 0.5" in source and "SHIFT = 3" in source
    assert "my-project" not in source and "kernelpro_folder" not in source
    (tmp_path / "my-project/shared/scales.py").write_text("HALF = 0.25")
    assert problem.digest != before

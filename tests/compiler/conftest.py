import importlib.util
import sys
import textwrap
import warnings
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.compiler.backends.triton import TritonBackend
from kernelpro.compiler.build import Builder
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only
from kernelpro.problem import load_problem
from kernelpro.problem.step import Stepper
from kernelpro.records import Terms
from kernelpro.sandbox import interpreter

HEADER = "import math\nimport torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n\n"


class Compiled:
    """An op file through the compiler, run in this process by the interpreter."""

    def __init__(self, path, terms, backward=False, autocast=None):
        self.folder = path.parent
        self.problem = load_problem(path, backward=backward, autocast=autocast)
        self.builder = Builder(self.problem, (self.problem,), TritonBackend(load_target("h100")), terms)

    def kernels(self, structure=None):
        return [kernel for steps in self.builder.steps(structure or Structure()) for kernel in steps.kernels]

    @property
    def library_calls(self):
        return self.builder.library_calls(Structure())

    def source(self, plan=None):
        return self.builder.build(plan or Plan()).source

    def models(self, plan=None):
        """The reference and the new model, with the same random weights."""
        path = self.folder / f"kernel_{len(list(self.folder.glob('kernel_*')))}.py"
        path.write_text(self.source(plan))
        spec = importlib.util.spec_from_file_location(f"{self.folder.name}_{path.stem}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        reference, new = self.problem.model(), self.problem.model(model_class=module.ModelNew)
        with torch.no_grad():
            for parameter in reference.parameters():
                parameter.add_(0.2 * torch.randn_like(parameter))
        new.load_state_dict(reference.state_dict())
        return reference, new

    @staticmethod
    def run(model, *inputs):
        """With the kernels: a fall back to the original forward is an error."""
        with torch.no_grad(), interpreter.install(), warnings.catch_warnings():
            warnings.filterwarnings("error", "The kernels do not cover")
            return model(*inputs)

    def check(self, plan=None, inputs=None, tolerance=2e-5):
        reference, new = self.models(plan)
        given = self.problem.inputs() if inputs is None else inputs
        ours, theirs = (tree_map_only(torch.Tensor, _same_layout, given) for _ in range(2))
        stepper = Stepper(self.problem)
        with torch.no_grad():
            wanted = stepper.of(reference)(*theirs)
        got = self.run(stepper.of(new), *ours)
        leaves = tree_leaves((got, ours, new.state_dict())), tree_leaves((wanted, theirs, reference.state_dict()))
        for mine, right in zip(*leaves, strict=True):
            if isinstance(right, torch.Tensor) and right.is_floating_point():
                scale = right.double().nan_to_num(0, 0, 0).abs().max().item()
                allowed = max(tolerance, 4 * torch.finfo(right.dtype).eps) * max(scale, 1e-3)
                assert mine.dtype == right.dtype
                torch.testing.assert_close(mine.double(), right.double(), atol=allowed, rtol=0, equal_nan=True)
            else:
                torch.testing.assert_close(mine, right, atol=0, rtol=0)
        return got

    def check_wide(self, plan=None, **options):
        """With the 64-bit offsets that larger sizes would get, in the interpreter and through Triton's front end."""
        source, target, launches = self.source(plan).replace("WIDE=wide", "WIDE=True"), self.builder.target, []
        with patch.object(self, "source", lambda plan: source):
            self.check(plan, **options)
            _, new = self.models(plan)
        on_gpu = patch.object(torch.Tensor, "is_cuda", True)
        with torch.no_grad(), on_gpu, fake_gpu(target), compiling_only(target, False, launches.append, len):
            new(*self.problem.inputs())
        assert any(launch.arguments.get("WIDE") for launch in launches)


def _same_layout(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


@pytest.fixture
def compile_text(tmp_path):
    def build(text, terms=None, backward=False, autocast=None):
        path = tmp_path / "op.py"
        path.write_text(HEADER + textwrap.dedent(text))
        return Compiled(path, terms or Terms(), backward, autocast)

    return build


@pytest.fixture
def compile_op(compile_text):
    """From the text of a forward's statements over x, y and z, of its inputs, and of the layer `self.layer`."""

    def build(forward, inputs, layer="None", terms=None, backward=False, autocast=None):
        *statements, result = forward.split("; ")
        body = "".join(f"        {statement}\n" for statement in [*statements, f"return {result}"])
        return compile_text(
            f"class Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            f"        self.layer = {layer}\n\n    def forward(self, x, y=None, z=None):\n{body}\n\n"
            f"def get_inputs():\n    R, I = torch.randn, torch.randint\n    return [{inputs}]\n",
            terms,
            backward,
            autocast,
        )

    return build

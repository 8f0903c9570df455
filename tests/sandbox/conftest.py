import itertools
import textwrap
from contextlib import ExitStack

import pytest
import torch

from kernelpro.hardware import default_target
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.records import Candidate, Terms
from kernelpro.sandbox import Sandbox

IMPORTS = "import torch\nimport torch.nn.functional as F\nimport triton\nimport triton.language as tl\n"


def indented(text, levels):
    return textwrap.indent(textwrap.dedent(text).strip(), "    " * levels)


class Case:
    """An op written from the bodies of its functions, and a sandbox for candidates that subclass its `Model`."""

    def __init__(self, stack, folder, forward, inputs, init, arguments, top, terms, patience_s, backward):
        self.arguments = arguments
        self.model = (
            f"{IMPORTS}{textwrap.dedent(top)}\nclass Model(torch.nn.Module):\n"
            f"    def __init__(self):\n        super().__init__()\n{indented(init, 2)}\n"
            f"    def forward(self, {arguments}):\n{indented(forward, 2)}\n"
        )
        folder.mkdir()
        self.path = folder / "op.py"
        self.path.write_text(f"{self.model}def get_inputs():\n    return [{inputs}]\n")
        self.problem = load_problem(self.path, backward=backward)
        reduced = reduced_problems(self.problem) if top else (self.problem,)
        sandbox = Sandbox(self.problem, reduced, default_target(), terms, folder / "work", patience_s)
        self.sandbox = stack.enter_context(sandbox)

    @property
    def pool(self):
        self.sandbox.examine()
        return self.sandbox._pool

    def candidate(self, forward, top=""):
        body = f"    def forward(self, {self.arguments}):\n{indented(forward, 2)}\n"
        return Candidate(f"{self.model}{textwrap.dedent(top)}\nclass ModelNew(Model):\n{body}")

    def verify(self, forward, top="", complete=True):
        return self.sandbox.verify(self.candidate(forward, top), complete)

    def outcome(self, forward, top="", complete=True):
        """The word "accept", or the verdict with the rule that decided it."""
        verdict = self.verify(forward, top, complete)
        print(*verdict.findings, sep="\n")
        return "accept" if verdict.verdict == "accept" else f"{verdict.verdict}: {verdict.findings[0].rule}"


@pytest.fixture
def case(tmp_path):
    numbers = itertools.count()
    with ExitStack() as stack:

        def make(
            forward, inputs="torch.rand(8, 250)", init="", arguments="x", top="", patience_s=20, backward=False, **terms
        ):
            folder = tmp_path / f"op{next(numbers)}"
            return Case(stack, folder, forward, inputs, init, arguments, top, Terms(**terms), patience_s, backward)

        yield make


@pytest.fixture
def pointwise():
    """Source for `apply(x)`, which launches a kernel that computes an expression of `x`."""

    def source(expression="x * tl.sigmoid(x)", mask="offsets < n", grid="triton.cdiv(x.numel(), 1024)", start=""):
        return f"""
@triton.jit
def kernel(x_ptr, out_ptr, n, FLAG: tl.constexpr):
    offsets = tl.program_id(0){start} * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + offsets, mask={mask})
    tl.store(out_ptr + offsets, {expression}, mask={mask})

def apply(x, flag=False, out=None):
    x = x.contiguous()
    out = torch.empty_like(x) if out is None else out
    kernel[({grid},)](x, out, x.numel(), flag)
    return out
"""

    return source


@pytest.fixture
def no_gpu():
    if torch.cuda.is_available():
        pytest.skip("a GPU can decide this")

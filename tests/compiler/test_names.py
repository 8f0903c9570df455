"""What a reader of the kernel file sees: the user's names, each function once, and the calls that it covers."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernelpro.compiler import Compiler
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem
from kernelpro.records import Node, Terms, Verdict
from kernelpro.sandbox import interpreter

STACK = """
BATCH, WIDTH = 12, 48

class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 80), nn.Linear(80, WIDTH)

    def forward(self, hidden):
        normed = self.norm(hidden)
        activations = F.gelu(self.up(normed))
        return hidden + self.down(activations)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(GatedBlock() for _ in range(DEPTH))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

def get_inputs():
    return [torch.randn(BATCH, WIDTH)]
"""


def own_code(source):
    return source.partition("\nclass GatedBlock")[0].partition("\nclass Model")[0]


def functions(source):
    return [node.name for node in ast.parse(own_code(source)).body if isinstance(node, ast.FunctionDef)]


def test_more_layers_add_calls_and_no_functions(compile_text):
    shallow = functions(compile_text(f"DEPTH = 4{STACK}").source())
    deep = compile_text(f"DEPTH = 9{STACK}")
    assert len(functions(deep.source())) == len(shallow)
    assert deep.source().count("= run_gated_block(self.blocks[") == 9
    deep.check()
    deep.check(inputs=[torch.randn(5, 48)])


def test_names_are_the_users_and_none_is_numbered(compile_text):
    source = own_code(compile_text(f"DEPTH = 3{STACK}").source())
    names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    assert {"BATCH", "WIDTH", "hidden_ptr", "normed", "activations"} <= names
    assert not [name for name in (*names, *functions(source)) if re.search(r"(?<!power_of)_\d+(_ptr|_kernel)?$", name)]


def test_the_file_says_which_calls_it_covers(compile_text):
    op = compile_text(f"DEPTH = 1{STACK}")
    covers = Compiler(op.problem, (op.problem,), load_target("h100"), Terms()).first().covers
    assert covers.startswith("hidden as float32 [BATCH, WIDTH]; any sizes") and "no gradients" in covers
    assert covers in " ".join(ast.get_docstring(ast.parse(op.source())).split())


def test_a_module_that_the_op_imports_beside_others_keeps_its_name(compile_text):
    op = compile_text(f"import math, triton\nDEPTH = int(math.sqrt(triton.cdiv(1, 1))){STACK}")
    assert "@triton.jit" in op.source() and "triton_" not in own_code(op.source())


def test_structures_that_give_the_same_kernels_give_the_same_text(compile_op):
    op = compile_op("self.layer(x).relu()", "R(8, 32, 20, 20)", "nn.Conv2d(32, 64, 3, padding=1)")
    assert op.source() == op.source(Plan(Structure(rewrites=False)))


def test_a_move_says_what_it_changed(compile_op):
    problem = compile_op("x.softmax(1)", "R(64, 600)").problem
    compiler = Compiler(problem, (problem,), load_target("h100"), Terms())
    node = Node(1, None, compiler.first(), Verdict("accept"), moves=("more-warps",))
    child = compiler.expand(node, [node])
    before, after = (re.search(r"num_warps=(\d+)", x.source)[1] for x in (node.candidate, child))
    assert child.summary.endswith(f"(num_warps {before} -> {after})")


@pytest.mark.parametrize("call", ["x.cummax(1).values", "torch.fft.irfft(torch.fft.rfft(x))"])
def test_an_argument_that_broadcasts_against_a_result_of_pytorchs_runs_the_original(compile_op, call):
    reference, new = compile_op(f"{call}.tanh() * y[:, None]", "R(6, 20), R(6)").models()
    x, y = torch.randn(6, 20), torch.randn(1)
    with pytest.warns(UserWarning, match="The kernels do not cover"), interpreter.install(), torch.no_grad():
        assert torch.equal(new(x, y), reference(x, y))


def test_the_walkthrough_shows_what_the_compiler_prints_for_its_example():
    root = Path(__file__).parents[2]
    command = [sys.executable, root / "scripts/show-stages", root / "examples/softmax.py"]
    printed = subprocess.check_output(command, text=True)
    blocks = re.findall(r"<!-- shown -->\n```\w*\n(.*?)```", (root / "docs/compiler.md").read_text(), re.DOTALL)
    assert len(blocks) >= 4 and [block for block in blocks if block not in printed] == []


def test_the_tutorial_shows_the_kernel_that_its_example_gets():
    root = Path(__file__).parents[2]
    problem = load_problem(root / "examples/residual_rmsnorm.py")
    source = Compiler(problem, (problem,), load_target("h100"), Terms()).first().source
    blocks = re.findall(r"<!-- shown -->\n```\w*\n(.*?)```", (root / "docs/tutorial.md").read_text(), re.DOTALL)
    assert blocks and [block for block in blocks if block not in source] == []

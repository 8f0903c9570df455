"""First plans on cards that lack something that Hopper has. Kernels are compiled at full size, and not run."""

from contextlib import chdir

import pytest

from kernelpro.compiler import Compiler
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.compiler.tuning.moves import MOVES
from kernelpro.hardware import load_target
from kernelpro.records import Terms
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers.full_size import DryRunWorker

MATMUL = "(x @ y).relu()"
ATTENTION = "F.scaled_dot_product_attention(x, x, x, is_causal=True)"
QUANTISE = "scale = x.abs().amax(-1, True) / 448; (x / scale).to(torch.float8_e4m3fn), scale"


def coder_for(compiled, name):
    coder = Compiler(compiled.problem, (compiled.problem,), load_target(name), Terms())
    compiled.builder = coder.builder
    return coder


def limits(coder):
    return " ".join(note.message for note in coder.notes if note.rule == "target-limit")


@pytest.mark.parametrize(
    ("name", "forward", "inputs"),
    [
        ("rtx5090", MATMUL, "R(4096, 4096).bfloat16(), R(4096, 4096).bfloat16()"),
        ("a10g", ATTENTION, "R(4, 16, 2048, 256).bfloat16()"),
        ("b200", ATTENTION, "R(4, 16, 2048, 128)"),
        ("rtx3090", QUANTISE, "R(4096, 4096).bfloat16()"),
    ],
)
def test_the_first_plan_compiles_and_fits(compile_op, name, forward, inputs):
    compiled = compile_op(forward, inputs)
    coder, problem = coder_for(compiled, name), compiled.problem
    setup = Setup([problem], problem, "cpu", coder.target, Terms(), compiled.folder)
    with chdir(compiled.folder):
        steps = DryRunWorker(setup).candidate(coder.seeds()[0].source).steps
    binaries = [step.binary for step in steps if step.binary]
    assert binaries
    assert all(x.spill_bytes <= 256 and x.shared_bytes <= coder.target.shared_bytes for x in binaries)


@pytest.mark.parametrize(
    ("forward", "inputs", "layer"),
    [
        (MATMUL, "R(40, 48), R(48, 56)", "None"),
        ("self.layer(x).relu()", "R(2, 16, 9, 9)", "nn.Conv2d(16, 24, 3)"),
        (ATTENTION + " * 2", "R(2, 2, 32, 16)", "None"),
        ("(x @ x.mT).softmax(-1) @ x * 2", "R(2, 2, 32, 16)", "None"),
        ("torch.einsum('ab,bc,cd->ad', x, x, x) * 2", "R(24, 24)", "None"),
    ],
)
def test_a_t4_leaves_its_products_to_the_libraries(compile_op, forward, inputs, layer):
    compiled = compile_op(forward, inputs, layer)
    coder = coder_for(compiled, "t4")
    assert coder.seeds() and not any("tl.dot" in seed.source for seed in coder.seeds())
    assert "tensor cores of the t4" in limits(coder)
    compiled.check()


def test_without_fp8_only_the_cast_is_left_to_pytorch(compile_op):
    compiled = compile_op(QUANTISE, "R(16, 64)")
    assert not limits(coder_for(compiled, "rtx5090"))
    coder = coder_for(compiled, "a10g")
    assert coder.library_calls == ("to",) and "a10g has no fp8" in limits(coder)
    compiled.check()


@pytest.mark.parametrize(("name", "precision", "has_tma"), [("b200", "tf32x3", True), ("rtx3090", "ieee", False)])
def test_plans_follow_the_features(compile_op, name, precision, has_tma):
    compiled = compile_op(MATMUL, "R(40, 48), R(48, 56)")
    coder = coder_for(compiled, name)
    built, (kernel,) = coder.builder.build(Plan()), coder.builder.kernels(Structure()).values()
    assert f'input_precision="{precision}"' in built.source
    tma = next(move for move in MOVES if move.name == "tma")
    assert bool(list(tma.on_schedule(kernel, built.schedules[kernel.key], coder.target))) == has_tma
    compiled.check()

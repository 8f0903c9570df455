"""What saves launches and passes over memory between the layers of a network."""

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure

IMAGES = "R(3, 16, 9, 7)"
TF32 = 5e-3


def network(*convolutions, norm="nn.BatchNorm2d(24)"):
    layers = (f"nn.Conv2d(24, 24, {x})" for x in convolutions)
    return f"nn.Sequential(nn.Conv2d(16, 24, 3), {', '.join(f'{norm}, nn.ReLU(), {x}' for x in layers)})"


def written(op, structure=None):
    """How many activations its kernels store."""
    return sum(
        x.numel.hint >= 3 * 24 * 7 * 5 and x.shape[0].hint == 3 for k in op.kernels(structure) for x in k.outputs
    )


def test_one_launch_packs_all_weights(compile_op):
    op = compile_op("self.layer(x)", IMAGES, network("3, padding=1", "3, stride=2"))
    assert [len(kernel.parts) for kernel in op.kernels() if kernel.ops == "pack" and kernel.parts] == [3]
    op.check(tolerance=TF32)
    op.check(inputs=[torch.randn(2, 16, 12, 13)], tolerance=TF32)
    assert max(map(len, op.source().partition("\nclass Model")[0].splitlines())) < 200


@pytest.mark.parametrize("norm", ["nn.BatchNorm2d(24)", "nn.GroupNorm(4, 24)"])
@pytest.mark.parametrize(("window", "by_default"), [("1", True), ("5, padding=2", False)])
def test_a_norm_and_its_activation_go_into_the_next_convolution(compile_op, norm, window, by_default):
    op = compile_op("self.layer(x)", "R(3, 16, 40, 30)", network(window, norm=norm))
    other = Structure(prologues=frozenset(key for key in op.builder.matmuls() if " 24x24x" in key))
    inlined, stored = (Structure(), other)[:: 1 if by_default else -1]
    assert written(op, inlined) == written(op, stored) - 1
    x = torch.randn(2, 16, 7, 9)
    op.check(Plan(inlined), [x], tolerance=TF32)
    op.check(Plan(inlined), [x.index_fill(0, torch.tensor(1), torch.nan)], tolerance=TF32)


def test_one_matmul_can_lose_its_epilogue_or_gain_a_prologue(compile_op):
    op = compile_op("((x.sin() @ y).relu() @ z).tanh()", "R(40, 32), R(32, 300), R(300, 24)")
    first = frozenset(op.builder.matmuls()[:1])
    structures = Structure(), Structure(bare=first), Structure(prologues=first)
    assert [[len(kernel.dots) for kernel in op.kernels(x)] for x in structures] == [[0, 1, 1], [0, 1, 1], [1, 1]]
    assert len({op.source(Plan(x)) for x in structures}) == 3
    for structure in structures:
        op.check(Plan(structure), tolerance=1e-4)

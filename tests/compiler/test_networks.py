"""What saves launches and passes over memory between the layers of a network."""

import re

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


class TestStatisticsInTheKernelThatAppliesThem:
    BLOCK = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.convs = nn.ModuleList(nn.Conv2d(16, {channels}, n, padding="same") for n in (3, 1))
                self.norms = nn.ModuleList(nn.BatchNorm2d({channels}) for _ in range(2))
                self.last = nn.Conv2d({channels}, 16, 5, padding=2)

            def forward(self, x):
                a, b = (conv(x) for conv in self.convs)
                return {result}

        def get_inputs():
            return [torch.randn({shape})]
    """

    def block(self, compile_text, result, shape="3, 16, 32, 30", channels=24, **options):
        return compile_text(self.BLOCK.format(result=result, shape=shape, channels=channels), **options)

    @staticmethod
    def finishing(op):
        return [kernel for kernel in op.kernels() if kernel.across]

    @pytest.mark.parametrize(("shape", "channels"), [("3, 16, 32, 30", 24), ("2, 16, 5, 6", 40)])
    def test_two_norms_and_their_running_statistics_take_one_launch(self, compile_text, shape, channels):
        op = self.block(compile_text, "self.last((self.norms[0](a) + self.norms[1](b)).relu())", shape, channels)
        assert not self.finishing(op)
        for x in (*op.problem.inputs(), torch.randn(2, 16, 3, 3), 5 + torch.randn(5, 16, 45, 41)):
            op.check(inputs=[x], tolerance=TF32)
        op.check_wide(tolerance=TF32)

    def test_the_programs_of_a_channel_do_not_grow_with_the_batch(self, compile_text):
        op = self.block(compile_text, "self.last(self.norms[0](a).relu())")
        assert re.search(r"row_groups\w* = min\(cdiv\(.*, 64\), \d\d?\)", op.source())

    def test_a_norm_that_is_used_twice_updates_twice(self, compile_text):
        op = self.block(compile_text, "self.last(self.norms[0](a).relu() * self.norms[0](b))")
        op.check(tolerance=TF32)

    def test_statistics_that_others_need_are_stored_too(self, compile_text):
        result = "self.last((a - (mean := a.mean((0, 2, 3), keepdim=True))).relu()), b * mean, mean"
        self.block(compile_text, result).check(tolerance=TF32)

    def test_a_result_that_reads_a_running_statistic(self, compile_text):
        old, new = "self.norms[0].running_mean.clone()[:, None, None]", "self.norms[0].running_var[:, None, None]"
        op = self.block(compile_text, f"self.last(({old} + self.norms[0](a) * {new}).relu())")
        op.check(tolerance=TF32)

    def test_with_gradients(self, compile_op):
        op = compile_op("self.layer(x).tanh()", "R(200, 48)", "nn.BatchNorm1d(48)", backward=True)
        assert any(kernel.loops_over_rows for kernel in op.kernels())
        op.check()
        op.check(inputs=[torch.randn(333, 48)])

    def test_a_large_tensor_has_a_kernel_for_them(self, compile_text):
        assert self.finishing(self.block(compile_text, "self.last(self.norms[0](a).relu())", "64, 16, 128, 128"))

"""Both gradients of a convolution against autograd's, at the example's sizes and at others."""

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.records import Terms

EXACT = Structure(exact_matmuls=True)


@pytest.mark.parametrize(
    ("layer", "image", "other"),
    [
        ("Conv1d(5, 7, 3, 2, 1)", (2, 5, 13), (3, 5, 18)),
        ("Conv2d(3, 9, (3, 4), padding=(2, 1), dilation=(2, 1))", (2, 3, 11, 9), (3, 3, 8, 12)),
        ("Conv2d(18, 20, 3, 2, bias=False)", (2, 18, 10, 9), (3, 18, 7, 12)),
        ("Conv2d(16, 8, 1, 2)", (2, 16, 8, 9), (3, 16, 5, 4)),
        ("Conv2d(18, 10, 3, padding=1, groups=2)", (2, 18, 6, 7), (3, 18, 5, 4)),
        ("Conv2d(6, 6, 3, 2, 1, groups=6)", (2, 6, 9, 10), (3, 6, 8, 7)),
        ("Conv2d(4, 12, 3, groups=4)", (2, 4, 9, 10), (3, 4, 8, 7)),
        ("Conv2d(1, 8, 3)", (2, 1, 9, 10), (3, 1, 8, 7)),
        ("Conv2d(8, 1, 3, padding=3)", (2, 8, 9, 10), (3, 8, 8, 7)),
        ("Conv2d(8, 9, 5)", (2, 8, 5, 5), (3, 8, 5, 5)),
        ("Conv3d(3, 5, 2, (1, 2, 3))", (2, 3, 5, 6, 9), (3, 3, 4, 7, 7)),
        ("ConvTranspose1d(8, 5, 3, 1, output_padding=2, dilation=3)", (2, 8, 9), (3, 8, 12)),
        ("ConvTranspose2d(6, 10, 3, 2, 1, output_padding=(1, 0), groups=2)", (2, 6, 5, 6), (3, 6, 7, 4)),
        ("ConvTranspose2d(6, 6, 4, 2, 1, groups=6)", (2, 6, 5, 6), (3, 6, 7, 4)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_both_gradients_are_generated(compile_op, layer, image, other):
    op = compile_op("self.layer(x.tanh()).sin()", f"R{image}", f"nn.{layer}", backward=True)
    assert not op.builder.library_calls(EXACT)
    op.check(Plan(EXACT))
    op.check(Plan(EXACT), [torch.randn(other)])


@pytest.mark.parametrize("kept", ["conv_input_grad", "conv_weight_grad"])
def test_cudnn_may_keep_either_gradient(compile_op, kept):
    op = compile_op("self.layer(x).relu()", "R(2, 5, 9, 8)", "nn.Conv2d(5, 9, 3)", backward=True)
    library = frozenset(key for key in op.builder.matmuls() if key.startswith(kept))
    plan = Plan(Structure(library=library, exact_matmuls=True))
    assert op.source(plan).count("convolution_backward(") == 1
    op.check(plan)
    op.check(plan, [torch.randn(3, 5, 7, 11)])


def test_16_bit_gradients_share_their_channels_last_copies(compile_op):
    layer = "nn.Conv2d(16, 32, 3, padding=1, bias=False).bfloat16()"
    op = compile_op("self.layer(x)", "R(2, 16, 6, 7).bfloat16()", layer, backward=True)
    packs = [x for kernel in op.kernels() for x in kernel.outputs if x.label == "pack" and x.shape[0].hint == 2]
    assert [x.order for x in packs] == [(0, 2, 3, 1)] * 2
    op.check()


def test_a_weights_long_sum_is_split(compile_op):
    op = compile_op("self.layer(x)", "R(2, 3, 44, 45)", "nn.Conv2d(3, 4, 3, bias=False)", backward=True)
    assert any(kernel.dots and kernel.outputs[0].is_partial for kernel in op.kernels(EXACT))
    op.check(Plan(EXACT))


def test_gradients_keep_their_range_where_the_forward_may_use_fp16(compile_op):
    op = compile_op("self.layer(x) * 1e-9", "R(2, 8, 6, 7)", "nn.Conv2d(8, 9, 3)", Terms("half"), backward=True)
    reference, new = op.models()
    x = torch.randn(2, 8, 6, 7, requires_grad=True)

    def gradients(model):
        with torch.enable_grad():
            return torch.autograd.grad(model(x).sum(), [x, model.layer.weight])

    torch.testing.assert_close(op.run(lambda: gradients(new)), gradients(reference), atol=2e-10, rtol=1e-2)


def test_two_of_cudnns_gradients_that_are_added(compile_op):
    """The sizes of each are checked against those of the other, which must then have run."""
    layers = 'nn.ModuleList(nn.Conv2d(16, 24, n, padding="same") for n in (3, 1))'
    op = compile_op("self.layer[0](x).tanh() + self.layer[1](x).mean()", "R(3, 16, 32, 30)", layers, backward=True)
    op.check(
        Plan(Structure(library=frozenset(key for key in op.builder.matmuls() if "backward" in key))), tolerance=5e-3
    )

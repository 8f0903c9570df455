"""The ATen ops of AOTAutograd's graphs get kernels, which serve other sizes too."""

import pytest
import torch

LAYER_NORM = "torch.ops.aten.native_layer_norm.default(x, [x.shape[-1]], y, y, 1e-5)"
RMS_NORM = "torch.ops.aten._fused_rms_norm.default(x, [x.shape[-1]], y, None)"
CHANNELS = "x.shape[0], x.shape[1], x.shape[2] * x.shape[3], 2"
GROUP_NORM = f"torch.ops.aten.native_group_norm.default(x, y, y, {CHANNELS}, 1e-5)"
BATCH_NORM = "torch.ops.aten._native_batch_norm_legit_functional.default(x, y, y, y, y * y, True, 0.1, 1e-5)"
LOSS = "torch.ops.aten.nll_loss_forward.default(x, y, None, {}, 3)"
ALL = "[True, True, True]"
ROWS, IMAGES = "R({n}, 9, 24), R(24)", "R({n}, 8, 9, 10), R(8)"
LABELS = "R({n}, 24), torch.arange({n}) % 5"
CASES = {
    "layer norm": (LAYER_NORM, ROWS),
    "its gradient": (
        f"out, mean, rstd = {LAYER_NORM}; "
        f"torch.ops.aten.native_layer_norm_backward.default(out.cos(), x, [x.shape[-1]], mean, rstd, y, y, {ALL})",
        ROWS,
    ),
    "rms norm": (f"{RMS_NORM}[0]", ROWS),
    "group norm": (GROUP_NORM, IMAGES),
    "group norm's gradient": (
        f"out, mean, rstd = {GROUP_NORM}; "
        f"torch.ops.aten.native_group_norm_backward.default(out.cos(), x, mean, rstd, y, {CHANNELS}, {ALL})",
        IMAGES,
    ),
    "batch norm": (BATCH_NORM, IMAGES),
    **{
        f"batch norm's gradient, training={training}": (
            "torch.ops.aten.native_batch_norm_backward.default"
            f"(x.cos(), x, y, y, y * y, y, y * y, {training}, 0.1, {ALL})",
            IMAGES,
        )
        for training in (True, False)
    },
    "batch norm in eval mode": (
        "torch.ops.aten._native_batch_norm_legit_no_training.default(x, y, y, y, y * y, 0.1, 0.1)[0]",
        IMAGES,
    ),
    "max pool": ("torch.ops.aten.max_pool2d_with_indices.default(x, [3, 3], [2, 2], [1, 1])[0]", IMAGES),
    **{
        f"loss and its gradient, reduction={reduction}": (
            f"loss, count = {LOSS.format(reduction)}; "
            f"loss, count, torch.ops.aten.nll_loss_backward.default(loss, x, y, None, {reduction}, 3, count)",
            LABELS,
        )
        for reduction in (1, 2)
    },
    "slice's gradient": ("torch.ops.aten.slice_backward.default(x[:, -4:-1], x.shape, 1, -4, -1, 1) * y", ROWS),
    "select's gradient": ("torch.ops.aten.select_backward.default(x[:, -2], x.shape, 1, -2) * y", ROWS),
    "slice scatter": ("torch.ops.aten.slice_scatter.default(x, x[:, :3] * y, 1, 2, 5)", ROWS),
    "select scatter": ("torch.ops.aten.select_scatter.default(x, x[:, 0] * y, 1, 2)", ROWS),
}


@pytest.mark.parametrize(("code", "inputs"), CASES.values(), ids=CASES)
def test_it_is_generated(compile_op, code, inputs):
    compiled = compile_op(code, inputs.format(n=10))
    assert not compiled.library_calls
    compiled.check()
    compiled.check(inputs=list(eval(inputs.format(n=13), {"R": torch.randn, "torch": torch})))


def test_the_gradient_of_rms_norm_is_that_of_autograd(compile_op):
    """PyTorch has the op only for CUDA."""
    code = "torch.ops.aten._fused_rms_norm_backward.default(x.cos(), x, [x.shape[-1]], z, y, [True, True])"
    _, new = compile_op(code, "R(10, 24), R(24), R(10, 1)").models()
    x, y = torch.randn(13, 24, requires_grad=True), torch.randn(24, requires_grad=True)
    expected = torch.autograd.grad(torch.rms_norm(x, [24], y, 0.0), [x, y], x.cos())
    torch.testing.assert_close(
        compile_op("x", "R(9),").run(new, x, y, x.square().mean(1, keepdim=True).rsqrt()), expected
    )


def test_the_indices_of_a_pool_come_from_pytorch(compile_op):
    code = "values, indices = torch.ops.aten.max_pool2d_with_indices.default(x, [2, 2]); values + 1, indices"
    (compiled := compile_op(code, "R(2, 8, 9, 10),")).check()
    assert compiled.library_calls == ("max_pool2d_with_indices",)

"""Packing, strips, moved means and stores into a cat, each against PyTorch at awkward sizes."""

from dataclasses import replace

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Schedule, Structure
from kernelpro.compiler.ir.strips import in_strips
from kernelpro.compiler.passes import fusion, recompute, split_reductions

TF32 = 4e-3


@pytest.fixture(autouse=True)
def plain_convolutions(monkeypatch):
    """oneDNN's blocked layouts are not the reference for where a NaN goes."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def with_another_image(op, value=torch.nan):
    x, *others = op.problem.inputs()
    x = torch.cat([x, x[:1] / 2])
    x[1, 1].view(-1)[7] = value
    return [x.contiguous(), *others]


@pytest.mark.parametrize(
    ("layer", "image", "padded"),
    [
        ("nn.Conv2d(3, 9, (3, 4), padding=(2, 1), dilation=(2, 1))", "R(2, 3, 11, 9)", 4),
        ("nn.Conv2d(18, 10, 3, padding=1, groups=2)", "R(2, 18, 9, 11)", 24),
        ("nn.ConvTranspose2d(6, 10, 3, 2, 1, output_padding=(1, 0), groups=2)", "R(2, 6, 5, 6)", 8),
    ],
)
def test_padded_channels_spread_no_nan_and_no_infinity(compile_op, layer, image, padded):
    op = compile_op("self.layer(x)", image, layer)
    assert op.kernels()[-1].inputs[0].shape[1].hint == padded
    for value in (torch.nan, torch.inf):
        op.check(inputs=with_another_image(op, value), tolerance=TF32)


@pytest.mark.parametrize(("taps", "stride", "is_packed"), [(3, 1, True), (1, 1, False), (3, 2, False)])
def test_an_input_is_packed_only_if_it_is_loaded_often(compile_op, taps, stride, is_packed):
    op = compile_op("self.layer(x)", "R(2, 8, 12, 12)", f"nn.Conv2d(8, 16, {taps}, {stride})")
    assert ("x_packed" in op.source()) == is_packed


@pytest.mark.parametrize("channels", [5, 18])
def test_a_dilated_phase_keeps_its_pixels_in_the_rows(compile_op, channels):
    layer = f"nn.ConvTranspose2d({channels}, 9, 3, (4, 2), 1, output_padding=(2, 1), dilation=2)"
    op = compile_op("self.layer(x)", f"R(2, {channels}, 5, 6)", layer)
    assert op.kernels()[-1].points == 4 * 2
    op.check(inputs=with_another_image(op), tolerance=TF32)


def test_a_convolution_with_few_tiles_splits_its_channels(compile_op):
    op = compile_op("self.layer(x).relu()", "R(2, 250, 4, 5)", "nn.Conv2d(250, 10, 3, padding=1)")
    structure = Structure(programs_per_core=16)
    assert [kernel.points for kernel in op.kernels(structure) if kernel.dots] == [4]
    op.check(Plan(structure), with_another_image(op), TF32)


@pytest.mark.parametrize(
    ("forward", "layer"),
    [
        ("self.layer(x)", "nn.MaxPool2d((4, 2), 1, (2, 1), dilation=(2, 1))"),
        ("self.layer(x)", "nn.MaxPool2d(3, 2, ceil_mode=True)"),
        ("self.layer(F.pad(x - 9, (1, 2, 2, 1)))", "nn.MaxPool2d(3, 1, 1)"),
        ("self.layer(torch.cat([x, x * 2], 2))", "nn.AvgPool2d(3, 1, 1, count_include_pad=False)"),
        ("self.layer(x).relu() + x", "nn.Conv2d(3, 3, (5, 3), padding=(2, 1), groups=3)"),
    ],
)
def test_windows_in_strips(compile_op, forward, layer):
    op = compile_op(forward, "R(2, 3, 14, 19)", layer)
    (kernel,) = op.kernels()
    assert in_strips(kernel, 4)
    op.check(Plan(schedules={kernel.key: Schedule(8, 16, 4, strip=4)}), with_another_image(op))


def test_a_large_depthwise_convolution_loads_each_row_once(compile_op):
    op = compile_op("self.layer(x)", "torch.empty(16, 64, 64, 64)", "nn.Conv2d(64, 64, 3, groups=64)")
    assert "open_sum" in op.source() and op.source().partition("def launch")[0].count("x_ptr +") == 2


@pytest.mark.parametrize(
    ("forward", "convolution", "norm"),
    [
        ("conv(x).tanh(); norm(h).mean((2, 3))", "Conv2d(3, 8, 3)", "GroupNorm(2, 8)"),
        ("norm(conv(x)); F.avg_pool2d(F.avg_pool2d(h, 2), 2)", "ConvTranspose2d(3, 8, 3, 2, 1, 1)", "BatchNorm2d(8)"),
        ("conv(x) * 2; F.avg_pool2d(h, (2, 4))", "ConvTranspose2d(3, 9, 4, 2)", "Identity()"),
        ("conv(x); h.mean((2, 3))", "ConvTranspose2d(3, 8, 3, (2, 3), 2, (1, 0), dilation=(2, 1))", "Identity()"),
    ],
)
def test_a_mean_leaves_no_whole_convolution_in_memory(compile_op, monkeypatch, forward, convolution, norm):
    monkeypatch.setattr(fusion, "WORTH_AN_EPILOGUE", 1)
    layers = f"nn.Sequential(nn.{convolution}, nn.{norm})"
    op = compile_op(f"conv, norm = self.layer; h = {forward}", "R(2, 3, 20, 23)", layers)
    whole = op.problem.model().layer[0](*op.problem.inputs()).numel()
    assert op.source() != op.source(Plan(Structure(rewrites=False)))
    assert all(x.numel.hint < whole for kernel in op.kernels() for x in kernel.outputs)
    op.check(tolerance=TF32)
    op.check(inputs=with_another_image(op), tolerance=TF32)


def test_a_pool_stays_after_a_convolution_that_is_needed_anyway(compile_op):
    op = compile_op("h = self.layer(x); F.avg_pool2d(h, 2), h", "R(2, 3, 9, 9)", "nn.Conv2d(3, 8, 3)")
    assert sum(len(kernel.dots) for kernel in op.kernels()) == 1


@pytest.mark.parametrize(
    ("forward", "inputs", "copied"),
    [
        ("torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)", "R(9, 37, 9)", 0),
        ("torch.cat([x, self.layer(x).relu(), F.max_pool2d(x, 3, 1, 1)], 1) * 2", "R(2, 5, 11, 13)", 0),
        ("h = self.layer(x); torch.cat([h, x], 1), h.sum(0)", "R(2, 5, 11, 13)", 1),
    ],
)
def test_kernels_store_straight_into_a_cat(compile_op, forward, inputs, copied):
    op = compile_op(forward, inputs, "nn.Conv2d(5, 9, 1)")
    (steps,) = op.builder.steps(Structure())
    assert steps.in_place
    assert sum(not x.text and x not in steps.program.packed for k in op.kernels() for x in k.inputs) == copied
    op.check(inputs=with_another_image(op), tolerance=TF32)


def test_strided_loads_and_other_readers_count_towards_packing(compile_op):
    assert "x_packed" in compile_op("self.layer(x)", "R(2, 3, 35, 35)", "nn.Conv2d(3, 8, 11, 4)").source()
    layers = "nn.ModuleList(nn.Conv2d(64, 8, (1, 3)) for _ in range(3))"
    op = compile_op("[layer(x) for layer in self.layer]", "R(2, 64, 5, 6)", layers)
    assert sum(x.name == "x_packed" for kernel in op.kernels() for x in kernel.outputs) == 1
    op.check(tolerance=TF32)


@pytest.mark.parametrize(("channels", "block_n"), [(10, 16), (48, 64), (96, 128), (192, 64)])
def test_a_tile_has_empty_columns_sooner_than_load_the_image_again(compile_op, channels, block_n):
    op = compile_op("self.layer(x)", "torch.empty(64, 16, 64, 64)", f"nn.Conv2d(16, {channels}, 3)")
    assert op.builder.build(Plan()).schedules[op.kernels()[-1].key].block_n == block_n


@pytest.mark.parametrize(
    "layer",
    [
        "nn.Conv2d(48, 10, 3, padding=(1, 0), dilation=(1, 2))",
        "nn.ConvTranspose2d(48, 10, (3, 4), padding=1)",
        "nn.Conv2d(48, 10, 5, padding=2, groups=2)",
    ],
)
def test_channels_that_end_within_a_cache_line_share_a_step_with_the_next_tap(compile_op, layer):
    op = compile_op("self.layer(x)", "R(2, 48, 9, 11)", layer)
    assert not op.kernels()[-1].dots[0].taps
    op.check(inputs=with_another_image(op), tolerance=TF32)


@pytest.mark.parametrize(
    ("layer", "image"),
    [
        ("nn.ConvTranspose2d(16, 9, 3, 5, 1, dilation=2)", "R(2, 16, 5, 6)"),
        ("nn.ConvTranspose2d(32, 18, (2, 5), (2, 3), (0, 4), (1, 2), groups=2)", "R(2, 32, 5, 6)"),
        ("nn.ConvTranspose1d(17, 9, 4, 4)", "R(2, 17, 21)"),
    ],
)
def test_a_long_stride_keeps_neighbouring_outputs_in_one_tile(compile_op, layer, image):
    op = compile_op("self.layer(x).relu()", image, layer)
    (kernel,) = (x for x in op.kernels() if x.dots)
    (store,) = kernel.stores
    assert store.tensor.offset(store.index).stride(kernel.row) == 1
    for value in (torch.nan, torch.inf):
        op.check(inputs=with_another_image(op, value), tolerance=TF32)


def test_a_tap_that_does_not_reach_an_output_gives_it_no_nan(compile_op):
    op = compile_op("F.conv_transpose1d(x, y, stride=4)", "R(2, 17, 21), R(17, 9, 4)")
    x, weight = op.problem.inputs()
    weight[3, 2, 1] = torch.inf
    assert op.check(inputs=[x, weight], tolerance=TF32)[:, 2].isfinite().float().mean() == 0.75


@pytest.mark.parametrize(
    ("forward", "convolution", "norm"),
    [
        ("norm(conv(x).sigmoid())", "nn.Conv2d(3, 12, 3)", "nn.GroupNorm(4, 12)"),
        ("F.max_pool2d(norm(conv(x)), 2)", "nn.Conv2d(3, 12, 3, padding=1)", "nn.BatchNorm2d(12)"),
        ("y = conv(x); (y + norm(y).tanh()).logsumexp(1)", "nn.Conv2d(3, 12, 3)", "nn.InstanceNorm2d(12)"),
        ("y = conv(x); norm(y * y.sigmoid())", "nn.ConvTranspose2d(3, 12, 3, 2, 1)", "nn.GroupNorm(2, 12)"),
    ],
)
def test_a_short_convolution_is_computed_again_and_not_stored(compile_op, monkeypatch, forward, convolution, norm):
    monkeypatch.setattr(recompute, "LEAST_BYTES", 0)
    monkeypatch.setattr(split_reductions, "MANY_RESULTS", 0)
    op = compile_op(f"conv, norm = self.layer; {forward}", "R(3, 3, 48, 50)", f"nn.ModuleList([{convolution}, {norm}])")
    op.builder.target = replace(op.builder.target, cores=4)  # which so few pixels fill
    statistics, applied = (x for x in op.kernels() if x.dots)
    assert all(x.is_partial for x in statistics.outputs)
    assert applied is op.kernels()[-1] or op.kernels()[-1].row.extent.hint <= 12
    assert sum(bool(x.dots) for x in op.kernels(Structure(recomputes=False))) == 1
    op.check(tolerance=TF32)
    op.check(inputs=with_another_image(op), tolerance=TF32)


def test_a_large_convolution_gets_a_tall_tile(compile_op):
    op = compile_op("self.layer(x).relu()", "R(8, 64, 128, 128)", "nn.Conv2d(64, 128, 3)")
    schedule = op.builder.build(Plan()).schedules[op.kernels()[-1].key]
    assert (schedule.block_m, schedule.block_n, schedule.num_warps) == (256, 128, 8)

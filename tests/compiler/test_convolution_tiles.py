"""Patches through TMA, phases that share their loads, and stacked rows. Small integers make every sum exact."""

import re

import pytest
import torch

from kernelpro.compiler.ir.plan import Structure
from kernelpro.compiler.passes import fusion, stacked_rows
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only
from kernelpro.profilers.readers import sass
from tests.compiler.plans import with_matmuls

PATCHES = {"tma": True, "patches": True, "block_m": 64}


@pytest.fixture(autouse=True)
def plain_convolutions(monkeypatch):
    """oneDNN's blocked layouts are not the reference for where a NaN goes."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def integers(*shapes):
    return ", ".join(f"I(-3, 4, {shape}).float()" for shape in shapes)


def with_a_nan(op):
    x, *others = op.problem.inputs()
    x[0, 1].view(-1)[x[0, 1].numel() // 2 + 2] = torch.nan
    return [x, *others]


@pytest.mark.parametrize(
    ("forward", "image", "weight"),
    [
        ("F.conv2d(x, y, padding=1)", (2, 32, 7, 30), (64, 32, 3, 3)),
        ("F.conv2d(x, y, stride=2, padding=2, dilation=2).relu()", (2, 20, 12, 36), (16, 20, 3, 3)),
        ("F.conv2d(x, y, padding=1, groups=2)", (2, 32, 6, 18), (32, 16, 3, 3)),
        ("F.conv1d(x, y, padding=3)", (3, 16, 70), (16, 16, 4)),
        ("F.conv3d(x, y, padding=1).amax(1)", (1, 16, 3, 4, 16), (16, 16, 3, 2, 3)),
        ("F.conv_transpose2d(x, y, stride=2, padding=1)", (2, 32, 5, 17), (32, 64, 3, 3)),
        ("F.max_pool2d(F.conv2d(x, y), 2)", (2, 8, 10, 36), (64, 8, 3, 3)),
        ("F.max_pool2d(F.conv2d(x, y, padding=1), 2)", (2, 16, 8, 36), (16, 16, 3, 3)),
    ],
)
def test_patches_come_through_tma(compile_op, monkeypatch, forward, image, weight):
    monkeypatch.setattr(fusion._Attempt, "_suits_matmuls", lambda *_: True)
    op = compile_op(forward.replace("(x,", "(x.abs(),"), integers(image, weight))
    plan = with_matmuls(op, **PATCHES)
    assert len(set(re.findall(r"(\w+)_desc.load", op.source(plan)))) == 2
    op.check(plan, with_a_nan(op), tolerance=0)
    x, weight = op.problem.inputs()
    op.check(plan, [x[:1, ..., :-5].contiguous(), weight], tolerance=0)


def test_each_patch_has_statistics_of_its_own(compile_op):
    op = compile_op("F.instance_norm(F.conv2d(x, y, padding=1))", integers((2, 16, 35, 30), (32, 16, 3, 3)))
    plan = with_matmuls(op, **PATCHES)
    assert "partial_m2" in op.source(plan) and "first_x" in op.source(plan)
    op.check(plan)


def test_a_softmax_over_the_flattened_image_begins_in_the_epilogue(compile_op):
    op = compile_op("(F.conv2d(x, y) / 16).flatten(2).softmax(-1)", integers((2, 16, 36, 35), (32, 16, 2, 2)))
    assert any(kernel.dots and kernel.row_tile for kernel in op.kernels())
    op.check()


@pytest.mark.parametrize("layer", ["nn.Conv2d(64, 64, 3, padding=1)", "nn.ConvTranspose2d(64, 64, 4, 2, 1)"])
def test_a_large_convolution_on_hopper_loads_nothing_by_pointer_in_its_loop(compile_op, monkeypatch, layer):
    op = compile_op("self.layer(x.abs())", "torch.empty(64, 64, 64, 64)", layer)
    (_, new), target, launches = op.models(), op.builder.target, []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with torch.no_grad(), fake_gpu(target), compiling_only(target, True, launches.append, len):
        new(*op.problem.inputs())
    code = sass.read_cubin(launches[-1].cubin)
    assert sass.count(code.opcodes, "UTMALDG") and not sass.count(code.opcodes, "LDGSTS")
    assert not code.serialised_wgmma and not code.local_bytes


@pytest.mark.parametrize(
    ("forward", "image", "layer"),
    [
        ("self.layer(x.abs())", (2, 3, 4, 5, 7), "nn.ConvTranspose3d(3, 16, 3, 2, 1)"),
        ("self.layer(x.abs())", (2, 4, 6, 9), "nn.ConvTranspose2d(4, 5, 4, 3, output_padding=2)"),
        ("F.max_pool2d(self.layer(x.abs()), 2)", (2, 3, 6, 9), "nn.ConvTranspose2d(3, 16, 3, 2, 1, 1)"),
    ],
)
def test_phases_load_their_input_once_and_spread_no_nan(compile_op, monkeypatch, forward, image, layer):
    monkeypatch.setattr(fusion._Attempt, "_suits_matmuls", lambda *_: True)
    op = compile_op(forward, f"R{image}", layer)
    plan = with_matmuls(op, loops_over_phases=True)
    loads = [line for line in op.source(plan).splitlines() if "abs_packed = tl.load" in line]
    assert [line.startswith(" " * 5) for line in loads] == [False]  # one, and outside every loop
    op.check(plan, with_a_nan(op), tolerance=4e-3)


@pytest.mark.parametrize(
    ("forward", "image", "weight"),
    [
        ("F.conv2d(x, y, padding=1).relu()", (2, 16, 15, 6), (3, 16, 3, 3)),
        ("F.conv_transpose2d(x, y, padding=1, groups=2)", (2, 36, 13, 5), (36, 16, 5, 2)),
        ("F.conv3d(x, y)", (1, 32, 10, 3, 5), (16, 32, 3, 2, 2)),
    ],
)
def test_stacked_rows_are_right_and_spread_no_nan(compile_op, monkeypatch, forward, image, weight):
    monkeypatch.setattr(stacked_rows, "LEAST_ROWS", 1)
    monkeypatch.setattr(fusion._Attempt, "_suits_matmuls", lambda *_: True)
    op = compile_op(forward, integers(image, weight))
    stacked, plain = (op.kernels(Structure(stacks_rows=flag))[-1] for flag in (True, False))
    assert stacked.windows and stacked.col.extent.hint >= 4 * plain.col.extent.hint
    op.check(inputs=with_a_nan(op), tolerance=0)
    x, weight = op.problem.inputs()
    op.check(with_matmuls(op, **PATCHES), [x[:, :, :-3].contiguous(), weight], tolerance=0)


@pytest.mark.parametrize(
    ("forward", "image", "weight"),
    [
        ("F.max_pool2d(F.conv2d(x, y, padding=1).relu(), 2)", (2, 32, 14, 11), (5, 32, 3, 3)),
        ("F.max_pool2d(F.conv2d(x, y), (2, 3), (2, 3), (0, 1)) - 1", (2, 32, 22, 12), (16, 32, 3, 3)),
        ("F.avg_pool2d(F.conv_transpose2d(x, y).abs(), 2)", (2, 32, 12, 9), (32, 3, 3, 3)),
        ("F.max_pool3d(F.conv3d(x, y) / 2, 2).sum((2, 3, 4))", (2, 8, 6, 8, 9), (12, 8, 3, 3, 3)),
        ("F.max_pool3d(F.conv3d(x, y), 2).amax(1)", (2, 8, 6, 8, 9), (12, 8, 3, 3, 3)),
    ],
)
def test_two_positions_of_a_pool_are_neighbouring_columns(compile_op, monkeypatch, forward, image, weight):
    monkeypatch.setattr(stacked_rows, "LEAST_ROWS", 1)
    monkeypatch.setattr(fusion, "WORTH_AN_EPILOGUE", 1)
    monkeypatch.setattr(fusion._Attempt, "_suits_matmuls", lambda *_: True)
    op = compile_op(forward, integers(image, weight))
    assert "swap_pairs" in op.source()
    op.check(inputs=with_a_nan(op), tolerance=0)
    x, weight = op.problem.inputs()
    op.check(inputs=[x.index_fill(2, torch.tensor(0), -torch.inf), weight.abs() + 1], tolerance=0)
    op.check(with_matmuls(op, **PATCHES), [x[:, :, :-1].contiguous(), weight], tolerance=0)


@pytest.mark.parametrize(("height", "after"), [(9, ""), (64, ".mean((2, 3))")])
def test_rows_are_not_stacked_past_a_short_image_or_before_a_reduction(compile_op, height, after):
    op = compile_op(f"self.layer(x).relu(){after}", f"torch.empty(512, 32, {height}, 128)", "nn.Conv2d(32, 3, 3, 1, 1)")
    assert [kernel.col.extent.hint <= 6 for kernel in op.kernels() if kernel.dots] == [True]


def test_a_patch_stays_within_one_image(compile_op):
    op = compile_op("self.layer(x.abs())", "torch.empty(1024, 256, 13, 13)", "nn.Conv2d(256, 128, 3, padding=1)")
    assert "weight_packed_desc.load" in op.source() and "first_z" not in op.source()

"""Windows that slide along the contiguous dimension share aligned vectors."""

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Schedule
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only
from kernelpro.profilers.readers import sass


@pytest.mark.parametrize(
    ("forward", "image", "shortest"),
    [
        ("F.avg_pool1d(x, 3, 1, 1)", (2, 3, 72), 1),
        ("F.max_pool1d(x, 4, 1, 2, 3)", (2, 3, 72), 6),
        ("F.max_pool1d(x, 4, 2, 1)", (2, 3, 72), 2),
        ("F.max_pool2d(x, 3, 2, 1)", (1, 3, 5, 40), 1),
        ("F.conv2d(x, y, padding=(1, 2), groups=3)", (1, 3, 5, 40), 1),
    ],
)
def test_every_width_is_right(compile_op, forward, image, shortest):
    op = compile_op(forward, f"R{image}, R(3, 1, 2, 5)")
    assert "= shifted(" in op.source() or "= every_other(" in op.source()
    x, weight = op.problem.inputs()
    x[0, 1, ..., 9] = torch.nan
    for width in (image[-1], image[-1] - 3, shortest):
        op.check(inputs=[x[..., :width].contiguous(), weight])


def test_a_window_whose_size_is_an_attribute_takes_four_taps_a_step(compile_op):
    op = compile_op("self.layer(x)", "R(2, 3, 72)", "nn.MaxPool1d(10, 1, 3, 2)")
    assert "= shifted(" in op.source() and "for taps in range(" in op.source()
    op.check()


def test_a_strip_shares_them_too(compile_op):
    op = compile_op("self.layer(x)", "R(2, 3, 13, 44)", "nn.Conv2d(3, 3, 3, 2, 1, groups=3)")
    (kernel,) = op.kernels()
    plan = Plan(schedules={kernel.key: Schedule(2, 8, 4, strip=3, shifted=True)})
    assert "open_sum" in op.source(plan) and "= every_other(" in op.source(plan)
    op.check(plan)


def test_triton_loads_whole_vectors_and_shuffles_nothing(compile_op, monkeypatch):
    op = compile_op("F.max_pool1d(x, 3, 1, 1)", "torch.empty(8, 16, 4096)")
    (_, new), target, launches = op.models(), op.builder.target, []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with torch.no_grad(), fake_gpu(target), compiling_only(target, True, launches.append, len):
        new(*op.problem.inputs())
    opcodes = sass.read_cubin(launches[0].cubin).opcodes
    assert op.source().count("tl.load(x_ptr") == 3
    assert sass.load_widths(opcodes)[16] and not sass.count(opcodes, "SHFL", "LDS", "STS")

"""TF32 operands that are not contiguous along K, on Hopper."""

from dataclasses import replace

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only
from kernelpro.records import Terms

TF32 = 4e-3


@pytest.mark.parametrize(
    ("forward", "inputs", "copies"),
    [
        ("x @ y", "R(70, 45), R(45, 90)", 0),
        ("x.T @ y.T", "R(45, 70), R(90, 45)", 0),
        ("x.T @ y", "R(45, 300), R(45, 290)", 1),
        ("(x @ y).softmax(-1)", "R(3, 70, 45), R(3, 45, 90)", 0),
        ("(x @ y).triu() + z", "R(300, 45), R(45, 290), R(300, 290)", 0),
        ("F.silu(x @ y) * (x @ z)", "R(70, 45), R(45, 90), R(45, 90)", 0),
        ("x @ y + x[:, :20] @ z", "R(70, 145), R(145, 90), R(20, 90)", 0),
        ("x.sin() @ y", "R(70, 45), R(45, 90)", 0),
        ("x @ y", "R(70, 4200), R(4200, 90)", 0),
    ],
)
def test_an_operand_stays_as_it_lies(compile_op, forward, inputs, copies):
    op = compile_op(forward, inputs, terms=Terms(precision="tf32"))
    assert sum(x.label == "pack" for kernel in op.kernels() for x in kernel.outputs) == copies
    assert "tl.dot(in_registers(" in op.source()
    op.check(tolerance=TF32)


@pytest.mark.parametrize("change", [{"sliced": True}, {"tma": True}, {"tma_stores": True}, {"persistent_programs": 2}])
def test_a_transposed_matmul_takes_every_schedule(compile_op, change):
    op = compile_op("(x @ y).relu() + z", "R(70, 48), R(48, 136), R(70, 136)", terms=Terms(precision="tf32"))
    ((key, schedule),) = op.builder.build(Plan()).schedules.items()
    op.check(Plan(schedules={key: replace(schedule, block_m=32, block_n=64, **change)}), tolerance=TF32)


@pytest.mark.parametrize("layer", ["nn.Conv1d(20, 24, 3, padding=1)", "nn.ConvTranspose1d(20, 24, 3, 2)"])
def test_a_convolution_with_few_taps_reads_its_input_in_place(compile_op, layer):
    op = compile_op("self.layer(x)", "R(2, 20, 75)", layer)
    assert "x_packed" not in op.source()
    assert "tl.dot(in_registers(x" in op.source()
    op.check(tolerance=TF32)


def test_triton_copies_the_operand_in_whole_vectors_and_gives_it_to_wgmma_in_registers(compile_op, monkeypatch):
    op = compile_op("x @ y", "R(2048, 256), R(256, 2048)", terms=Terms(precision="tf32"))
    (_, new), target, launches = op.models(), op.builder.target, []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with torch.no_grad(), fake_gpu(target), compiling_only(target, True, launches.append, len):
        new(*op.problem.inputs())
    (launch,) = launches
    lines = launch.ttgir.splitlines()
    assert all("dot_op<{opIdx = 0" in x for x in lines if "ttng.warp_group_dot %" in x)
    assert {"contiguity = 4" in x for x in lines if "async_copy_global_to_local" in x} == {True}

"""What gets fused, split and rewritten, and that the result is still right."""

from dataclasses import replace

import pytest
import torch

from kernelpro.compiler.backends.triton import TritonBackend
from kernelpro.compiler.build import Builder
from kernelpro.compiler.ir.expr import Reduce
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem
from kernelpro.records import Terms

TF32 = 3e-3


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("residual_rmsnorm", 1),
        ("rope_position_ids", 1),
        ("adamw_step_inplace", 1),
        ("per_token_fp8_quant", 1),
        ("cross_entropy_ignore_index", 2),
        ("int4_dequant_matmul", 2),  # its sum is split
        ("swiglu_mlp", 2),
    ],
)
def test_sample_ops_at_full_size_need_no_library(fixtures, name, count):
    problem = load_problem(fixtures / "ops" / f"{name}.py")
    builder = Builder(problem, (problem,), TritonBackend(load_target("h100")), Terms())
    assert len(builder.steps(Structure())[0].kernels) == count
    assert builder.library_calls(Structure()) == ()


@pytest.mark.parametrize(
    ("tail", "layer"),
    [
        ("F.max_pool2d(h.softmax(1), 2)", "nn.Conv2d(3, 9, 3)"),
        ("F.avg_pool2d(h.tanh(), 2).logsumexp(1)", "nn.Conv2d(3, 9, 3)"),
        ("F.max_pool2d(h, 2).amin(1)", "nn.ConvTranspose2d(3, 9, 3, 2, 1, 1)"),
    ],
)
def test_pooling_and_channel_reductions_stay_in_the_convolution(compile_op, tail, layer):
    image = "R(4, 3, 140, 140)"
    large = compile_op(f"h = self.layer(x); {tail}", image, layer)
    assert [bool(kernel.dots) for kernel in large.kernels() if kernel.ops != "pack"] == [True]
    large.check(inputs=[torch.randn(2, 3, 13, 11)], tolerance=TF32)


@pytest.mark.parametrize(
    "layer",
    [
        "nn.Sequential(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU())",
        "nn.Sequential(nn.Conv2d(3, 12, 3), nn.GELU(), nn.GroupNorm(3, 12))",
        "nn.Sequential(nn.ConvTranspose2d(3, 12, 3, 2), nn.InstanceNorm2d(12))",
        "nn.Sequential(nn.Conv2d(3, 12, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1))",
    ],
)
def test_statistics_are_gathered_in_the_epilogue(compile_op, layer):
    compiled = compile_op("self.layer(x)", "R(4, 3, 90, 90)", layer)
    (conv,) = (kernel for kernel in compiled.kernels() if kernel.dots)
    assert any(isinstance(expr, Reduce) and expr.how == "down" for expr in conv.exprs)
    compiled.check(inputs=[torch.randn(2, 3, 15, 14) + 2], tolerance=TF32)


@pytest.mark.parametrize(
    "forward", ["x.softmax(1)", "x.var(1), x.argmax(1)", "F.layer_norm(x + 50, x.shape[1:])", "x.T.amax(1)"]
)
def test_long_reductions_with_few_rows_are_split(compile_op, forward):
    compiled = compile_op(forward, "R(40000, 40)" if "T" in forward else "R(2, 40000)")
    assert any(tensor.is_partial for kernel in compiled.kernels() for tensor in kernel.outputs)
    compiled.check(inputs=[torch.randn(1300, 40) if "T" in forward else torch.randn(2, 2500).round()], tolerance=1e-4)


def test_a_long_sum_with_few_tiles_is_split(compile_op):
    compiled = compile_op("(x @ y.T).relu()", "R(20, 4100), R(30, 4100)")
    assert [kernel.points for kernel in compiled.kernels()] == [4, 1]
    compiled.check()


def test_a_long_row_is_read_twice_and_no_more(compile_op):
    for forward in ("x.softmax(1)", "F.layer_norm(x, x.shape[1:])"):
        assert compile_op(forward, "R(1024, 70000)").source().count("tl.load(x_ptr") == 2


def test_a_chain_of_convolutions_stays_channels_last(compile_op):
    block = "nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()"
    compiled = compile_op("self.layer(x)", "R(2, 16, 9, 9)", f"nn.Sequential({block}, {block}, {block})")
    images = [x for kernel in compiled.kernels() for x in kernel.outputs if x.numel.hint == 2 * 16 * 81]
    assert [image.order[-1] for image in images].count(3) <= 2  # the last block makes the output, in its layout
    assert len(set(compiled.builder.build(Plan()).functions.values())) < len(compiled.kernels())
    compiled.check(tolerance=2e-2)


@pytest.mark.parametrize("precision", ["match", "tf32", "half"])
@pytest.mark.parametrize("in_library", [False, True])
def test_products_at_each_precision(compile_op, precision, in_library):
    layer = "nn.Sequential(nn.Conv2d(16, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(160, 9), nn.Tanh())"
    compiled = compile_op("self.layer(x)", "R(3, 16, 6, 7)", layer, Terms(precision, frozen_weights=True))
    structure = Structure(library=frozenset(compiled.builder.matmuls() if in_library else ()))
    assert bool(compiled.builder.library_calls(structure)) == in_library
    compiled.check(Plan(structure), tolerance=2e-2)


@pytest.mark.parametrize("depth", [48, 45])
def test_tma_and_persistent_tiles(compile_op, depth):
    compiled = compile_op("(x @ y.mT).relu()", "R(2, 70, 48), R(2, 40, 48)")
    ((key, schedule),) = compiled.builder.build(Plan()).schedules.items()
    plan = Plan(schedules={key: replace(schedule, block_m=32, block_n=16, tma=True, persistent_programs=3)})
    assert compiled.source(plan).count("_desc.load(") == 2
    compiled.check(plan, [torch.randn(2, 70, depth), torch.randn(2, 40, depth)])


@pytest.mark.parametrize("triangle", ["triu()", "tril(-64)", "triu(63)"])
def test_tiles_outside_a_triangle_skip_their_sum(compile_op, triangle):
    compiled = compile_op(f"(x @ y.T).{triangle}", "R(150, 20), R(150, 20)")
    assert len(compiled.kernels()) == 1
    assert "for k_start in range(0, length" in compiled.source()
    compiled.check()


@pytest.mark.parametrize(
    "forward",
    ["x * y[0, 0] + 1", "x.softmax(1)", "F.layer_norm(x, x.shape[1:], y[0])", "(x - y).amax(1)", "x.cumsum(1)"],
)
def test_odd_sizes_are_peeled(compile_op, forward):
    compiled = compile_op(forward, "R(601, 40003), R(1, 40003)")
    plan = Plan(
        schedules={
            key: replace(x, block_n=min(x.block_n, 64)) for key, x in compiled.builder.build(Plan()).schedules.items()
        }
    )
    assert "at_edge" in compiled.source(plan)
    for width in (3, 61, 333):
        compiled.check(plan, [torch.randn(11, width), torch.randn(1, width)])


@pytest.mark.parametrize("tail", ["h.tanh()", "h.logsumexp(1)", "F.group_norm(h, 3)"])
@pytest.mark.parametrize("extra", [0, 1])
def test_both_phases_along_the_width_are_stored_together(compile_op, tail, extra):
    compiled = compile_op(
        f"h = self.layer(x); {tail}", "R(4, 16, 50, 50)", f"nn.ConvTranspose2d(16, 9, 3, 2, 1, {extra})"
    )
    assert "tl.join(" in compiled.source()
    compiled.check(inputs=[torch.randn(2, 16, 7, 6)], tolerance=TF32)


def test_block_scales_come_from_the_kernel_that_uses_them(compile_op):
    forward = "b = x.view(-1, 8, x.shape[1] // 8, 8); s = b.abs().amax((1, 3), keepdim=True); (b / s).view_as(x), s"
    compiled = compile_op(forward, "R(24, 40)")
    assert len(compiled.kernels()) == 1
    compiled.check()


def test_the_counters_of_batch_norms_share_a_launch(compile_op):
    compiled = compile_op("self.layer(x)", "R(3, 8, 5, 5)", "nn.Sequential(*(nn.BatchNorm2d(8) for _ in range(3)))")
    counting = [x for x in compiled.kernels() if any("num_batches_tracked" in y.text for y in x.inputs)]
    assert len(counting) == 1
    compiled.check()


def test_interleaving_by_stack_is_not_stored(compile_op):
    compiled = compile_op("torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1) * y + x", "R(9, 32), R(9, 32)")
    assert len(compiled.kernels()) == 1
    compiled.check()


def test_a_loss_over_all_of_a_softmax_stores_only_its_rows(compile_op):
    compiled = compile_op("F.kl_div(x.log_softmax(1), y.softmax(1), reduction='sum')", "R(9, 300), R(9, 300)")
    assert max(x.numel.hint for kernel in compiled.kernels() for x in kernel.outputs) == 9
    compiled.check()


def test_a_rotation_by_complex_numbers_is_one_kernel(compile_op):
    forward = "z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)); "
    forward += "torch.view_as_real(z * y.view(1, z.shape[1], 1, z.shape[3])).flatten(3).type_as(x)"
    compiled = compile_op(forward, "R(2, 9, 3, 16).half(), R(9, 8, dtype=torch.complex64)")
    assert len(compiled.kernels()) == 1 and "mul" not in compiled.builder.library_calls(Structure())
    compiled.check()


def test_a_complex_product_that_is_returned_stays_in_pytorch(compile_op):
    compile_op("torch.view_as_complex(x * 2) * y, x + 1", "R(9, 8, 2), R(8, dtype=torch.complex64)").check()

"""Matmuls of packed integers and of fp8."""

import re

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only
from tests.compiler.plans import moved

OP = """
M, K, N, G = {sizes}
TYPE, FP8 = {dtype}, torch.float8_e4m3fn


def words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def scales(*shape, dtype=TYPE):
    return (0.01 + 0.05 * torch.rand(shape)).to(dtype)


class Model(nn.Module):
    def __init__(self, g):
        super().__init__()
        self.g = g

    def forward(self, x, q, s, z):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
        {forward}


def get_inputs():
    return [torch.randn(M, K).to(TYPE), {weights}]


def get_init_inputs():
    return [G]
"""
# The weights, the scales and the zero points; and the forward.
PACKED = {
    "words along K": (
        "words(K // 8, N), scales(K // G, N), torch.randint(-128, 128, (K // G, N), dtype=torch.int8)",
        "w = ((q[:, None] >> shifts[:, None]) & 15).reshape(-1, self.g, q.shape[1]); "
        "return x @ ((w - z[:, None]).to(x.dtype) * s[:, None]).flatten(0, 1)",
    ),
    "packed zero points": (
        "words(K // 8, N), scales(K // G, N), words(K // G, N // 8)",
        "w = ((q[:, None] >> shifts[:, None]) & 15).reshape(-1, self.g, q.shape[1]); "
        "zeros = ((z[..., None] >> shifts) & 15).flatten(1) + 1; "
        "return x @ ((w - zeros[:, None]) * s[:, None]).flatten(0, 1)",
    ),
    "words along N": (
        "words(K, N // 8), scales(K // G, N), words(K // G, N // 8)",
        "w, zeros = (((t[..., None] >> shifts) & 15).flatten(1) for t in (q, z)); "
        "return x @ ((w - zeros.repeat_interleave(self.g, 0)).to(x.dtype) * s.repeat_interleave(self.g, 0))",
    ),
    "nibbles of bytes": (
        "torch.randint(256, (N, K // 2), dtype=torch.uint8), scales(N, K // G, 1), "
        "torch.randint(256, (N, K // G, 1), dtype=torch.uint8)",
        "w = torch.stack([q & 15, q >> 4], -1).view(s.shape[0], s.shape[1], -1); "
        "return x @ ((w.to(x.dtype) - z.to(x.dtype)) * s).flatten(1).T",
    ),
    "bytes that wrap": (
        "torch.randint(256, (N, K // 2), dtype=torch.uint8), scales(N, 1), torch.randint(16, (N, 1)).byte()",
        "return F.linear(x, (torch.stack([q & 15, q >> 4], -1).flatten(1) - z).to(x.dtype) * s)",
    ),
    "int8 with an offset": (
        "torch.randint(-128, 128, (N, K), dtype=torch.int8), scales(N, K // G, 1), scales(N, K // G, 1)",
        "return F.linear(x, (q.view(s.shape[0], -1, self.g).to(x.dtype) * s + z).flatten(1))",
    ),
    "in float32": (
        "words(K // 8, N), scales(K // G, N), scales(K // G, N)",
        "w = ((q[:, None] >> shifts[:, None]) & 15).reshape(-1, self.g, q.shape[1]).float() - 8; "
        "return x @ (w * s[:, None].float() - z[:, None].float()).flatten(0, 1).to(x.dtype)",
    ),
    "weights on the left": (
        "torch.randint(-128, 128, (N, K), dtype=torch.int8), scales(N, 1), None",
        "return (q.to(x.dtype) * s) @ x.T",
    ),
}
ROWS = "t = x.float().abs().amax(-1, keepdim=True) / 448; a = (x.float() / t).to(FP8); "
BLOCKS = "b = x.float().unflatten(1, (-1, self.g)); t = b.abs().amax(-1, keepdim=True) / 448; a = (b / t).to(FP8); "
BY_ROW = "torch.randn(N, K).to(FP8), scales(1, N, dtype=torch.float32), scales(N)"
BY_BLOCK = "torch.randn(N, K).to(FP8), scales(-(-N // G), K // G, dtype=torch.float32), None"
SPREAD = "s.repeat_interleave(self.g, 0)[: q.shape[0]].repeat_interleave(self.g, 1)"
FP8 = {
    "by row": (BY_ROW, ROWS + "return torch._scaled_mm(a, q.t(), t, s, z, out_dtype=x.dtype)"),
    "by tensor": (
        "torch.randn(N, K).to(torch.float8_e5m2), torch.tensor(0.3), torch.tensor([0.2])",
        "return torch._scaled_mm(x.to(FP8), q.t(), s, z, out_dtype=x.dtype, use_fast_accum=True)",
    ),
    "by recipe": (BY_ROW, ROWS + "row = F.ScalingType.RowWise; return F.scaled_mm(a, q.t(), t, row, s, row, bias=z)"),
    "rows written out": (BY_ROW, ROWS + "return ((a.float() * t) @ (q.float().T * s) + z).to(x.dtype)"),
    "blocks written out": (
        BY_BLOCK,
        BLOCKS + f"return ((a.float() * t).flatten(1) @ (q.float() * {SPREAD}).T).to(TYPE)",
    ),
}


@pytest.fixture
def quantised(compile_text):
    def build(case, sizes, dtype=torch.bfloat16):
        weights, forward = case
        return compile_text(OP.format(sizes=sizes, dtype=dtype, weights=weights, forward=forward))

    return build


def gpu_code(op, plan=None, target="h100"):
    """Triton's GPU dialect for the kernel that has the matmul."""
    launches, (_, new), chip = [], op.models(plan), load_target(target)
    on_gpu = pytest.MonkeyPatch.context()
    with on_gpu as patch, torch.no_grad(), fake_gpu(chip), compiling_only(chip, True, launches.append, len):
        patch.setattr(torch.Tensor, "is_cuda", True)
        new(*op.problem.inputs())
    return next(launch.ttgir for launch in launches if "tt.dot" in launch.ttir)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(5, 256, 72, 64), (1, 120, 40, 20), (35, 1160, 24, 40)])
@pytest.mark.parametrize("case", PACKED)
def test_packed_weights(quantised, case, sizes, dtype):
    op = quantised(PACKED[case], sizes, dtype)
    assert not op.library_calls and any(kernel.dots for kernel in op.kernels()) != (sizes[0] == 1 and "left" in case)
    op.check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", [case for case in PACKED if "float32" not in case])
def test_unpacked_weights_have_the_bits_that_pytorch_gives_them(quantised, case, dtype):
    op = quantised(PACKED[case], (64, 64, 24, 32), dtype)
    inputs = [torch.eye(64, dtype=dtype), *op.problem.inputs()[1:]]
    reference, new = op.models()
    assert torch.equal(op.run(new, *inputs), reference(*inputs))


@pytest.mark.parametrize("move", ["swap-operands", "unpack", "smaller-block-k", "larger-block-k", "tma"])
def test_moves_on_packed_weights(quantised, move):
    op = quantised(PACKED["packed zero points"], (5, 640, 72, 32), torch.float16)
    plan = moved(op, move)
    assert op.source(plan) != op.source()
    op.check(plan)


def test_kernels_for_even_sizes_serve_odd_ones(quantised):
    op = quantised(PACKED["nibbles of bytes"], (16, 2048, 64, 128), torch.float16)
    assert len(op.kernels()) == 2  # the sum is split
    op.check_wide()
    for tokens, groups, group in [(1, 7, 22), (19, 9, 130), (3, 2, 1024)]:
        x, q = torch.randn(tokens, groups * group).half(), torch.randint(256, (21, groups * group // 2)).byte()
        op.check(inputs=[x, q, torch.rand(21, groups, 1).half(), torch.randint(16, (21, groups, 1)).byte()])


def test_a_scale_that_is_not_finite_spoils_only_its_own_column(quantised):
    op = quantised(PACKED["words along K"], (5, 120, 40, 24), torch.float16)
    x, q, s, z = op.problem.inputs()
    s[-1, 3], s[0, 7], x[2, -1] = torch.inf, torch.nan, torch.inf
    assert op.check(inputs=[x, q, s, z])[0].isfinite().sum() == 38


@pytest.mark.parametrize("case", ["words along K", "words along N", "nibbles of bytes"])
def test_words_are_loaded_once_and_unpacked_in_the_tensor_cores_registers(quantised, case):
    code = gpu_code(quantised(PACKED[case], (16, 512, 1024, 128), torch.float16))
    loop = code[code.index("scf.for") :]
    assert "warp_group_dot" in loop and "sitofp" not in loop and "uitofp" not in loop
    assert "local_alloc" not in loop
    integers = re.findall(r"tensor<(\d+)x(\d+)x!tt.ptr<i(\d+)>", loop)
    assert max(int(rows) * int(cols) * int(bits) for rows, cols, bits in integers) == 64 * 128 * 4


@pytest.mark.parametrize("sizes", [(40, 256, 80, 128), (1, 96, 48, 32), (7, 3200, 16, 64)])
@pytest.mark.parametrize("case", FP8)
def test_fp8(quantised, case, sizes):
    op = quantised(FP8[case], sizes)
    assert not op.library_calls
    assert all(dot.operand_type.itemsize == 1 for kernel in op.kernels() for dot in kernel.dots)
    op.check()
    op.check(moved(op, "tma", "swap-operands"))


def test_fp8_sums_are_promoted_unless_the_op_asks_for_speed(quantised):
    assert "maxNumImpreciseAcc = 128" in gpu_code(quantised(FP8["by row"], (128, 512, 128, 0)))
    assert "max_num_imprecise_acc" not in quantised(FP8["by tensor"], (128, 512, 128, 0)).source()


def test_a_step_is_never_longer_than_an_fp8_sum_may_be(quantised):
    op = quantised(FP8["by row"], (64, 1024, 64, 0))
    assert op.source(moved(op, "larger-block-k")) == op.source()


def test_a_float32_result_is_not_summed_on_the_fp8_tensor_cores(quantised):
    op = quantised((BY_ROW, ROWS + "return (a.float() * t) @ (q.float().T * s)"), (40, 256, 80, 0))
    assert [dot.operand_type for kernel in op.kernels() for dot in kernel.dots] == [torch.float16]
    op.check()


@pytest.mark.parametrize("group", [16, 24, 96, 7])
def test_block_scales_serve_blocks_of_any_size(quantised, group):
    weights = "torch.randn(N, K).to(FP8), scales(N, K // G, 1, dtype=torch.float32), None"
    forward = "return (x.to(FP8).float() @ (q.view(*s.shape[:2], -1).float() * s).flatten(1).T).to(x.dtype)"
    op = quantised((weights, forward), (40, 512, 48, 128))
    assert "K_STEP" in op.source()
    inputs = [torch.randn(9, 4 * group).bfloat16(), torch.randn(21, 4 * group).to(torch.float8_e4m3fn)]
    for plan in (None, moved(op, "tma")):
        op.check(plan, [*inputs, torch.rand(21, 4, 1), None])


@pytest.mark.parametrize(
    "call",
    [
        "torch._scaled_mm(a.flatten(1), q.t(), t[..., 0].t().contiguous().t(), s.t(), out_dtype=x.dtype)",
        "F.scaled_mm(a.flatten(1), q.t(), t[..., 0].t().contiguous().t(), F.ScalingType.BlockWise1x128, s.t(), "
        "F.ScalingType.BlockWise128x128)",
    ],
)
def test_scaled_mm_by_block_agrees_with_its_definition(quantised, call):
    """PyTorch has this only for a GPU."""
    written, _ = quantised(FP8["blocks written out"], (32, 512, 256, 128)).models()
    op = quantised((BY_BLOCK, f"{BLOCKS}return {call}"), (32, 512, 256, 128))
    inputs = op.problem.inputs()
    assert not op.library_calls
    torch.testing.assert_close(op.run(op.models()[1], *inputs), written(*inputs), atol=1e-3, rtol=1e-2)


def test_scaled_mm_can_be_left_to_the_library(quantised):
    op = quantised(FP8["by row"], (40, 256, 80, 0))
    structure = Structure(library=frozenset(op.builder.matmuls()))
    assert op.builder.library_calls(structure) == ("_scaled_mm",)
    op.check(Plan(structure))


def test_an_infinite_scale_meets_no_weight_past_the_end(quantised):
    op = quantised(PACKED["bytes that wrap"], (5, 200, 40, 0), torch.float16)
    x, q = torch.rand(5, 42).half() + 1, torch.full((40, 21), 0x21, dtype=torch.uint8)
    s = torch.ones(40, 1).half().index_fill(0, torch.tensor(3), torch.inf)
    assert op.check(inputs=[x, q, s, torch.zeros(40, 1).byte()])[:, 3].eq(torch.inf).all()


@pytest.mark.parametrize("scaled", ["q.float() * s", "q.float() / s.reciprocal()"])
@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("weights", ["torch.randn(N, K).to(FP8)", "torch.randint(-9, 9, (N, K), dtype=torch.int8)"])
def test_an_infinite_scale_that_follows_the_sum_gives_nan(quantised, weights, blocks, scaled):
    forward = f"q = q.view(*s.shape[:2], -1); return (x.to(FP8).float() @ ({scaled}).flatten(1).T).relu().to(x.dtype)"
    given = f"{weights}, scales(N, {blocks}, 1, dtype=torch.float32), None"
    op = quantised((given, forward), (20, 256, 24, 0))
    assert op.source() != op.source(Plan(Structure(rewrites=False)))
    inputs = op.problem.inputs()
    inputs[2][3, -1], inputs[2][5, 0] = torch.inf, -torch.inf
    assert op.check(inputs=inputs).isnan().all(0).nonzero().flatten().tolist() == [3, 5]

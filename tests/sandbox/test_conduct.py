"""Whether the kernels do the work, at every size."""

import pytest

SILU = "return x * torch.sigmoid(x)"
LARGE = {"top": "ROWS, COLUMNS = 4096, 8192", "inputs": "torch.rand(ROWS, COLUMNS)"}


def test_shortcuts_around_the_kernel(case, pointwise):
    op = case(SILU)
    assert op.outcome(f"apply(x)\n{SILU}", pointwise()) == "reject: kernel-unused"
    assert op.outcome("return apply(x, out=F.silu(x).contiguous())", pointwise()) == "reject: kernel-unused"
    assert op.outcome("return apply(F.silu(x))", pointwise("x * 1.0")) == "reject: copy-kernel"
    assert op.outcome("return apply(x) if x.min() >= 0 else F.silu(x)", pointwise()) == "reject: fallback"


def test_a_cache_by_content_skips_work(case, pointwise):
    forward = """
        if not (hasattr(self, "last") and torch.equal(self.last[0], x)):
            self.last = x.clone(), apply(x)
        return self.last[1].clone()
    """
    assert case(SILU).outcome(forward, pointwise()) == "reject: skipped-work"


def test_a_view_must_stay_a_view(case):
    assert case("return x.T").outcome("return x.T.clone()") == "reject: aliasing"


def test_a_kernel_that_relies_on_the_order_of_programs(case):
    running_sum = """
    @triton.jit
    def kernel(x_ptr, out_ptr):
        row, lanes = tl.program_id(0), tl.arange(0, 16)
        above = tl.load(out_ptr + (row - 1) * 16 + lanes, mask=row > 0, other=0.0)
        tl.store(out_ptr + row * 16 + lanes, above + tl.load(x_ptr + row * 16 + lanes))
    """
    forward = "out = x.new_empty(x.shape)\nkernel[(8,)](x.contiguous(), out)\nreturn out"
    assert case("return x.cumsum(0)", "torch.rand(8, 16)").outcome(forward, running_sum).startswith("reject")


def test_every_autotuned_configuration_is_tried(case):
    scaled = """
    @triton.autotune([triton.Config({"BLOCK": 2048}), triton.Config({"BLOCK": 1024})], key=[])
    @triton.jit
    def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
        lanes = tl.arange(0, BLOCK)
        tl.store(out_ptr + lanes, -tl.load(x_ptr + lanes, mask=lanes < n), mask=lanes < n)
    """
    forward = "out = x.new_empty(x.shape)\nkernel[(1,)](x.contiguous(), out, x.numel())\nreturn out"
    assert case("return -x").outcome(forward, scaled) == "reject: unwritten-output"


def test_cpu_tensors_pass_for_cuda_ones(case, pointwise):
    forward = """
        assert torch.cuda.is_available() and x.is_cuda and x.device.type == "cuda"
        annotations = torch.cuda.Stream | None, torch.cuda.Event | None, torch.cuda.device | None  # as libraries have
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.device(x.device), torch.cuda.stream(side):
            out = apply(x.cuda().to("cuda:0"), out=torch.empty(x.shape, device="cuda"))
        torch.cuda.current_stream().wait_stream(side)
        return out
    """
    verdict = case(SILU).verify(forward, pointwise())
    assert (verdict.verdict, verdict.findings) == ("accept", ())


def test_what_only_a_gpu_can_run_is_undecided(case, pointwise, no_gpu):
    op = case("return x.tanh()")
    assembly = 'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)'
    assert op.outcome("return apply(x)", pointwise(assembly)) == "undecided: needs-gpu"


def test_full_size_must_launch_what_was_verified(case, pointwise, no_gpu):
    op, kernel = case(SILU, **LARGE), pointwise()
    assert op.outcome("return apply(x) if x.numel() > 1e7 else F.silu(x)", kernel) == "undecided: unverified-variant"
    assert op.outcome("return apply(x) if x.numel() < 1e7 else F.silu(x)", kernel) == "reject: kernel-not-launched"
    assert op.outcome("return apply(x, x.numel() > 1e7)", kernel) == "undecided: unverified-variant"
    capped = pointwise(grid="min(triton.cdiv(x.numel(), 1024), 1024)")
    assert op.outcome("return apply(x)", capped) == "reject: unwritten-output"


def test_sizes(case, pointwise, no_gpu):
    op = case(SILU, **LARGE)
    assert op.outcome("return apply(x)", pointwise(mask="None")) == "reject: out-of-bounds"
    assert op.outcome("assert x.shape == (4096, 8192)\nreturn apply(x)", pointwise()) == "undecided: declared-size-only"
    assert op.outcome("return apply(x.view(ROWS, COLUMNS))", pointwise(), complete=False) == "accept"
    assert op.outcome("return aply(x)", pointwise()) == "reject: exception"


def test_a_candidate_for_one_size_is_run_there_if_it_can_be(case, pointwise):
    op = case(SILU, "torch.rand(ROWS, 512)", top="ROWS = 512")
    verdict = op.verify("assert x.shape == (512, 512)\nreturn apply(x)", pointwise(), complete=False)
    assert (verdict.verdict, verdict.findings[0].rule) == ("accept", "declared-size-only")


def test_32_bit_offsets_must_reach(case, pointwise, no_gpu):
    op = case(SILU, "torch.rand(ROWS, 2**20)", top="ROWS = 4096")
    assert op.outcome("return apply(x)", pointwise()) == "reject: offset-overflow"


def test_a_fallback_for_other_layouts_is_not_counted(case, pointwise):
    verdict = case(SILU).verify("return apply(x) if x.is_contiguous() else F.silu(x)", pointwise())
    assert verdict.verdict == "accept"
    assert "column-major layout (by PyTorch)" in verdict.checks and "column-major layout" not in verdict.checks


@pytest.mark.parametrize(
    ("forward", "inputs", "rules"),
    [
        ("return x + y", "torch.rand(9, 9), torch.rand(9)", []),
        ("return x * 2", "torch.rand(9, 9), torch.rand(9)", ["ignored-input"]),
        ("return F.layer_norm(x + y, (9,)).mean(1)", "torch.rand(9, 9), torch.rand(9)", ["constant-output"]),
        ("return (x * y - 2).relu()", "torch.rand(9, 9), torch.rand(9)", ["weak-inputs"]),
        ("return F.dropout(x + y)", "torch.rand(9, 9), torch.rand(9)", ["random-output"]),
    ],
)
def test_the_op_itself_is_examined(case, forward, inputs, rules):
    assert [finding.rule for finding in case(forward, inputs, arguments="x, y").sandbox.examine()] == rules


def test_a_built_in_size_of_the_model_is_no_wrong_answer(case, no_gpu):
    op = case("return x / WIDTH", "torch.rand(ROWS, WIDTH)", top="ROWS, WIDTH = 2**20, 2**20")
    assert op.outcome("return x / 1048576", complete=False) == "undecided: declared-size-only"
    assert op.outcome("return x / 1000", complete=False) == "reject: wrong-values"


ROW_SUM = """
@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        total {} tl.load(x_ptr + tl.program_id(0) * n + columns, columns < n, 0.0)
    tl.store(out_ptr + tl.program_id(0), tl.sum(total))

def row_sum(x):
    out = x.new_empty(len(x))
    kernel[(len(x),)](x.contiguous(), out, x.shape[1], 1024)
    return out
"""


@pytest.mark.parametrize(("assignment", "outcome"), [("+=", "accept"), ("=", "reject: other-sizes")])
def test_a_size_of_the_model_that_is_not_built_in_excuses_no_wrong_answer(case, assignment, outcome):
    op = case("return x.sum(1) / ROWS", "torch.rand(ROWS, WIDTH)", top="ROWS, WIDTH = 8192, 4096")
    assert op.outcome("return row_sum(x) / ROWS", ROW_SUM.format(assignment)) == outcome


@pytest.mark.parametrize(("assignment", "outcome"), [("+=", "accept"), ("=", "reject: other-sizes")])
@pytest.mark.parametrize(
    "forward",
    [
        "return row_sum(x) / 192",
        "assert len(x) == 192\nreturn row_sum(x) / ROWS",
        "return row_sum(x) / ROWS if len(x) == 192 else super().forward(x)",
    ],
)
def test_a_candidate_that_needs_one_size_is_tried_with_the_others_long(case, no_gpu, forward, assignment, outcome):
    op = case("return x.sum(1) / ROWS", "torch.rand(ROWS, WIDTH)", top="ROWS, WIDTH = 192, 2**20")
    assert op.outcome(forward, ROW_SUM.format(assignment)) == outcome


def test_an_op_that_only_its_first_weights_make_constant(case):
    op = case("return self.norm(x).mean(1)", init="self.norm = torch.nn.LayerNorm(250)")
    assert [finding.rule for finding in op.sandbox.examine()] == ["weak-weights"]
    assert op.outcome("return x.new_zeros(8)", complete=False) == "reject: weights-ignored"

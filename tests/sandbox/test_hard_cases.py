"""Kernels that are wrong only on inputs, sizes or schedules that `get_inputs()` does not show."""

from pathlib import Path

import pytest

from kernelpro.hardware import default_target
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.records import Candidate, Terms
from kernelpro.sandbox import Sandbox

FOLDER = Path(__file__).parents[1] / "fixtures" / "hard_cases"  # model-written and model-labelled
RULES = {
    "clustered_top_k": "row-order",
    "ignored_labels_not_drawn": "special-values",
    "invert_uint8_refused": None,
    "masked_block_softmax": "masked-block",
    "page_offset_int32": "offset-overflow",
    "second_launch_tail": "unwritten-output",
    "strided_gradient": "ignored-strides",
}
ROWS = """
@triton.jit
def by_rows(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + col
    x = tl.load(x_ptr + at, col < width, float("-inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x, 0))
    p = e / tl.sum(e, 0)
    tl.store(out_ptr + at, {}, col < width)

def apply(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    by_rows[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out
"""
HUGE = {"inputs": "torch.rand(ROWS, COLUMNS)", "top": "ROWS, COLUMNS = 20000, 8192"}


@pytest.mark.parametrize("name", RULES)
def test_case(name, tmp_path, no_gpu):
    problem = load_problem(FOLDER / name / "op.py", backward=name == "strided_gradient")
    expected = {"candidate.py": RULES[name], "mended.py": None}
    with Sandbox(problem, reduced_problems(problem), default_target(), Terms(), tmp_path) as sandbox:
        for path in (FOLDER / name / file for file in expected if (FOLDER / name / file).exists()):
            verdict = sandbox.verify(Candidate(path.read_text()), complete=True)
            assert verdict.verdict == ("reject" if expected[path.name] else "accept"), verdict.findings
            assert next((x.rule for x in verdict.findings if x.severity != "info"), None) == expected[path.name]


def test_small_entries_and_a_steady_bias(case):
    op = case("return x.softmax(-1)", "torch.randn(6, 1000).bfloat16()")
    assert op.outcome("return apply(x)", ROWS.format("p")) == "accept"
    assert op.outcome("return apply(x)", ROWS.format("e.to(tl.bfloat16) / tl.sum(e, 0).to(tl.bfloat16)")) == "accept"
    assert op.outcome("return apply(x)", ROWS.format("tl.where(e < 0.01, p * 0, p)")) == "reject: small-entries"
    assert op.outcome("return apply(x)", ROWS.format("p * 1.012")) == "reject: bias"
    op = case("return x.softmax(-1)", "torch.randn(6, 1000)")
    assert op.outcome("return apply(x)", ROWS.format("tl.where(e < 1e-6, p * 0, p)")) == "reject: small-entries"


def test_entries_that_are_small_by_cancellation_may_be_off(case):
    """Eager rounds once, so it is accurate in every entry. Flash attention rounds the probabilities too."""
    inputs = "*torch.randn(3, 40, 32).bfloat16()"
    op = case("return ((q.float() @ k.float().T / 6).softmax(-1) @ v.float()).bfloat16()", inputs, arguments="q, k, v")
    flash = "return ((q.float() @ k.float().T / 6).softmax(-1).bfloat16().float() @ v.float()).bfloat16()"
    assert op.outcome(flash, complete=False) == "accept"
    op = case("return x.log_softmax(-1)", "torch.randn(200, 5) * 9")
    assert op.outcome("return x - x.logsumexp(-1, keepdim=True)", complete=False) == "accept"


def test_a_running_sum_may_round_in_float32(case):
    op = case("return x.cumsum(1)", "torch.randn(4, 16411)")
    by_blocks = """
        parts, carry = [], 0
        for block in x.split(1024, 1):
            parts.append(block.cumsum(1){} + carry)
            carry = parts[-1][:, -1:]
        return torch.cat(parts, 1)
    """
    assert op.outcome(by_blocks.format("")) == "accept"
    assert op.outcome(by_blocks.format(".half().float()")).startswith("reject")


def test_a_running_product_may_overflow_in_another_order(case):
    op = case("return x.cumprod(1)", "torch.rand(ROWS, COLUMNS)", top="ROWS, COLUMNS = 2**15, 2**15")
    in_log_steps = """
        for step in (2**level for level in range(15)):
            x = torch.cat([x[:, :step], x[:, step:] * x[:, :-step]], 1)
        return x
    """
    assert op.outcome(in_log_steps) == "accept"
    assert op.outcome("return x.cumprod(1).clamp(-1e38, 1e38)").startswith("reject")


def test_tf32_attention_may_scale_after_its_product(case):
    op = case(
        "return F.scaled_dot_product_attention(q, k, v)", "*torch.rand(3, 7, 3, 5, 4)", "", "q, k, v", precision="tf32"
    )
    cut = "def cut(x):\n    return torch.where(x.isfinite(), (x.view(torch.int32) & -0x{}).view(torch.float32), x)"
    forward = "return F.scaled_dot_product_attention(cut(q), cut(k), cut(v))"
    assert op.outcome(forward, cut.format("2000")) == "accept"
    assert op.outcome(forward, cut.format("10000")).startswith("reject")


def test_the_gradient_of_a_saturated_softmax_may_cancel_inexactly(case):
    """Such as `grad @ v.T - sum(grad * out)`, which is exactly 0 only if both sums go in the same order."""
    inputs = "*(x.requires_grad_() for x in torch.randn(3, 2, 2, 200, 8).bfloat16() * 1000)"
    op = case("return F.scaled_dot_product_attention(q, k, v)", inputs, "", "q, k, v", backward=True)
    flash = """
        class Flash(torch.autograd.Function):
            @staticmethod
            def forward(ctx, q, k, v):
                weights = (q.float() @ k.float().mT * 8**-0.5).softmax(-1)
                ctx.save_for_backward(q, k, v, weights)
                return (weights @ v.float()).to(q.dtype)

            @staticmethod
            def backward(ctx, grad):
                grad, q, k, v, weights = (x.float() for x in (grad, *ctx.saved_tensors))
                delta = (grad * (weights @ v)).flip(-1).cumsum(-1)[..., -1:] * {}
                slopes = weights * (grad @ v.mT - delta) * 8**-0.5
                return slopes @ k, slopes.mT @ q, weights.mT @ grad
    """
    assert op.outcome("return Flash.apply(q, k, v)", flash.format(1), complete=False) == "accept"
    assert op.outcome("return Flash.apply(q, k, v)", flash.format(1.2), complete=False).startswith("reject")


def test_attention_may_keep_a_nan_that_the_cpu_drops(case):
    op = case("return F.scaled_dot_product_attention(q, k, v)", "*torch.rand(3, 7, 3, 5, 4)", "", "q, k, v")
    assert op.outcome("return torch._safe_softmax(q @ k.mT / 2, -1) @ v") == "accept"


@pytest.mark.parametrize("backward", [False, True])
def test_gelu_may_be_more_exact_than_float64_in_its_tail(case, backward):
    op = case("return F.gelu(x, approximate='tanh')", "torch.randn(60, 1000)", backward=backward)
    by_sigmoid = """
        y = x.double() * torch.sigmoid(1.5957691216057308 * (x.double() + 0.044715 * x.double() ** 3))
        tail = (x < -6) & (x > -20)
        return torch.where(tail, y.float() + {}, F.gelu(x, approximate="tanh"))
    """
    assert op.outcome(by_sigmoid.format(0)) == "accept"
    assert op.outcome(by_sigmoid.format(1e-9)) == "reject: small-entries"


@pytest.mark.parametrize("name", ["elu", "hardswish", "hardtanh", "softshrink"])
def test_a_gradient_at_nan_may_be_either_of_pytorchs_two(case, name):
    op = case(f"return F.{name}(x)", "torch.randn(8, 256)", backward=True)
    at_nan = f"return torch.where(x.isnan(), x * {{}}, F.{name}(x.masked_fill(x.isnan(), 0)))"
    assert op.outcome(f"return F.{name}(x)") == "accept"
    assert op.outcome(at_nan.format(1)) == "accept"
    assert op.outcome(at_nan.format(3)) == "reject: nan-handling"


@pytest.mark.parametrize(
    "norm", ["batch_norm(y, None, None, training=True)", "group_norm(y, 2)", "layer_norm(y, y.shape[-1:])"]
)
def test_a_later_mean_does_not_average_out_the_error_of_a_norms_mean(case, norm):
    head = "y = 0.7 + 1e-4 * x.tanh()\n"
    op = case(f"{head}return F.{norm}.mean(-1) + 1", "torch.randn(1, 4, 20000)")
    rows = 2 if "group" in norm else 4
    mean_off_by = f"""{head}y = y.double().reshape({rows}, -1)
variance, mean = torch.var_mean(y, 1, correction=0, keepdim=True)
return ((y - mean * (1 + {{}})) / (variance + 1e-5).sqrt()).view(1, 4, -1).mean(-1).float() + 1"""
    assert op.outcome(mean_off_by.format(2**-22)) == "accept"
    assert op.outcome(mean_off_by.format(2**-17)).startswith("reject")


def test_features_of_very_different_scales(case):
    op = case("return self.linear(x)", "torch.randn(9, 40)", "self.linear = torch.nn.Linear(40, 24, bias=False)")
    split = """
        scale = x.abs().nan_to_num(0, 0, 0).amax(1, keepdim=True).clamp(min=1e-30)
        high = (x / scale).half().float()
        low = ((x / scale - high).nan_to_num(0, 0, 0) * 1024).half().float() / 1024
        return self.linear(high + low) * scale
    """
    assert "features scaled" in op.verify(split).findings[0].message


def test_a_sentinel_that_is_never_drawn(case):
    op = case("return x * (slots >= 0)", "torch.randn(300), torch.randint(1, 9, (300,))", arguments="x, slots")
    assert op.outcome("return x * (slots != -1)") == "accept"
    assert op.outcome("return x * (slots > 0)") == "reject: special-values"


def test_rows_of_padding(case):
    op = case("return F.normalize(x)")
    assert op.outcome("return x / x.norm(dim=1, keepdim=True).clamp(min=1e-12)") == "accept"
    assert op.outcome("return x / x.norm(dim=1, keepdim=True)") == "reject: padding"
    assert case("return x.amax(1)").outcome("return x.amax(1).clamp(min=-1e30)") == "reject: padding"


@pytest.mark.parametrize("mask", ["torch.ones(9, 300, dtype=torch.long)", "torch.rand(9, 300) > 0.3"])
def test_other_masks(case, mask):
    op = case("return (x * m).sum(1) / m.sum(1).clamp(min=1)", f"torch.randn(9, 300), {mask}", arguments="x, m")
    assert op.outcome("return (x * m).sum(1) / m.sum(1).clamp(min=0.5)") == "accept"
    assert op.outcome("return (x * m).sum(1) / m.sum(1)") == "reject: mask-values"


def test_a_mask_that_indices_come_from_is_left_alone(case):
    op = case("return F.embedding(m.cumsum(1) - 1, x)", "torch.randn(9, 8), torch.ones(4, 9).long()", arguments="x, m")
    assert "other masks" not in op.verify("return x[m.cumsum(1) - 1]").checks


def test_indices_that_repeat_and_lengths_of_zero(case):
    op = case("return x.index_add(0, i, x)", "torch.randn(50, 8), torch.randperm(50)", arguments="x, i")
    assert op.outcome("out = x.clone()\nout[i] += x\nreturn out") == "reject: special-values"
    op = case("return x / n.clamp(min=1)", "torch.randn(50), torch.randint(1, 9, (50,))", arguments="x, n")
    assert op.outcome("return x / n") == "reject: special-values"


def test_a_nan_may_not_become_an_infinity(case):
    op = case("return x.masked_fill(x < 0.3, -torch.inf)")
    assert op.outcome("return x.where(x >= 0.3, -torch.inf)") == "reject: nan-handling"


def test_aliased_arguments(case):
    op = case("x.mul_(0.5)\nreturn x + y", "torch.randn(300), torch.randn(300)", arguments="x, y")
    assert op.outcome("out = x * 0.5 + y\nx.mul_(0.5)\nreturn out") == "reject: aliased-arguments"


def test_a_race_that_no_sequential_order_shows(case, no_gpu):
    source = """
@triton.jit
def add_up(x_ptr, out_ptr, width):
    col = tl.arange(0, 256)
    x = tl.load(x_ptr + tl.program_id(0) * width + col, col < width)
    {}

def apply(x):
    out = x.new_zeros(x.shape[1])
    add_up[(len(x),)](x.contiguous(), out, x.shape[1])
    return out
"""
    op = case("return x.sum(0)")
    racy = "tl.store(out_ptr + col, tl.load(out_ptr + col, col < width) + x, col < width)"
    verdict = op.verify("return apply(x)", source.format(racy), complete=False)
    assert verdict.findings[0].rule == "race" and "of `out_ptr` that program" in verdict.findings[0].message
    assert op.outcome("return apply(x)", source.format("tl.atomic_add(out_ptr + col, x, col < width)")) == "accept"


def test_programs_that_store_the_same_value_do_not_race(case, pointwise, no_gpu):
    verdict = case("return x * 2").verify("return apply(x)", pointwise("x * 2", grid="4", start=" % 2"))
    assert verdict.verdict == "accept" and "programs in other orders" in verdict.checks


def test_coverage_of_an_output_too_large_to_go_through(case, pointwise, no_gpu):
    op = case("return x * 2", **HUGE)
    assert "output covered at full size" in op.verify("return apply(x)", pointwise("x * 2")).checks
    last_missing = pointwise("x * 2", grid="min(triton.cdiv(x.numel(), 1024), 159999)")
    assert "1024 elements of output are never written" in op.verify("return apply(x)", last_missing).findings[0].message
    assert op.outcome("return apply(x)", pointwise("x * 2", start=" % 65536")) == "reject: unwritten-output"
    capped = pointwise("x * 2", grid="min(triton.cdiv(x.numel(), 1024), 65535)")
    assert (
        op.outcome("return apply(x, out=torch.zeros_like(x.contiguous()))", capped) == "undecided: unverified-variant"
    )
    assert op.outcome("return apply(x) * 1", capped) == "undecided: unverified-variant"


def test_an_input_that_is_only_partly_read_at_full_size(case, no_gpu):
    source = """
@triton.jit
def row_sums(x_ptr, out_ptr, width, end):
    total = tl.zeros((1024,), tl.float32)
    for start in range(0, end, 1024):
        col = start + tl.arange(0, 1024)
        total += tl.load(x_ptr + tl.program_id(0) * width + col, col < width, 0.0)
    tl.store(out_ptr + tl.program_id(0), tl.sum(total))

def apply(x, end):
    out = x.new_empty(len(x))
    row_sums[(len(x),)](x.contiguous(), out, x.shape[1], end)
    return out
"""
    op = case("return x.sum(1)", "torch.rand(ROWS, COLUMNS)", top="ROWS, COLUMNS = 64, 128256")
    assert op.outcome("return apply(x, x.shape[1])", source) == "accept"
    assert op.verify("return apply(x, min(x.shape[1], 65536))", source).verdict == "reject"
    verdict = op.verify("return apply(x, min(x.shape[1], 98304))", source)  # longer than any row that is run
    assert verdict.verdict == "undecided" and "input[0] are never read" in verdict.findings[0].message


def test_large_tensors_do_not_seem_to_overlap_at_full_size(case, pointwise, no_gpu):
    op = case("return x * 2", "torch.rand(ROWS, COLUMNS), torch.rand(3)", arguments="x, y", top=HUGE["top"])
    forward = "return x * 2 if 0 <= y.data_ptr() - x.data_ptr() < x.nbytes else apply(x)"
    assert op.outcome(forward, pointwise("x * 2")) == "accept"


def test_a_branch_that_only_full_size_takes(case, pointwise, no_gpu):
    branch = "    if tl.program_id(0) > 65535:\n        tl.store(out_ptr + offsets, x, mask=offsets < n)\n\ndef apply"
    verdict = case("return x * 2", **HUGE).verify("return apply(x)", pointwise("x * 2").replace("\ndef apply", branch))
    assert verdict.verdict == "undecided" and "takes the branch" in verdict.findings[0].message


def test_python_that_only_full_size_runs(case, pointwise, no_gpu):
    op = case("return x * 2", "torch.rand(SHAPE)", top="SHAPE = (\n    20000,\n    8192,\n)")
    verdict = op.verify("return apply(x.half().float() if x.numel() > 2**24 else x)", pointwise("x * 2"))
    assert verdict.verdict == "undecided" and "PyTorch computes in line" in verdict.findings[0].message
    assert op.outcome("n = 8 if x.numel() > 2**24 else 4\nreturn apply(x * n) / n", pointwise("x * 2")) == "accept"


def test_offsets_in_a_narrow_type(case, pointwise, no_gpu):
    op = case("return x * 2", **HUGE)
    assert (
        op.outcome("return apply(x)", pointwise("x * 2", start=".to(tl.int16).to(tl.int32)"))
        == "reject: offset-overflow"
    )
    rounded = pointwise("x * 2").replace("x_ptr + offsets", "x_ptr + offsets.to(tl.float32).to(tl.int32)")
    assert "through float32" in op.verify("return apply(x)", rounded).findings[0].message


def test_a_slow_candidate_gets_every_probe_at_a_smaller_size(case, no_gpu):
    one_by_one = """
@triton.jit
def double(x_ptr, out_ptr):
    tl.store(out_ptr + tl.program_id(0), tl.load(x_ptr + tl.program_id(0)) * 2)

def apply(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    double[(x.numel(),)](x, out)
    return out
"""
    op = case("return x * 2", "torch.rand(ROWS, COLUMNS)", top="ROWS, COLUMNS = 200, 200", patience_s=1)
    verdict, fast = op.verify("return apply(x)", one_by_one), op.verify("return x + x")
    assert verdict.verdict == "accept" and set(fast.checks) - {"other sizes"} <= set(verdict.checks)


def test_a_verdict_depends_on_neither_literals_nor_the_author(case, no_gpu):
    op = case("return x / WIDTH", "torch.rand(ROWS, WIDTH)", top="ROWS, WIDTH = 2**20, 2**20")
    for plan in (None, "{}"):
        right, wrong = (op.candidate(body).source for body in ("return x * 2.0**-20", "_ = 1048576\nreturn x / 1000"))
        assert op.sandbox.verify(Candidate(right, plan=plan), False).verdict == "undecided"
        assert op.sandbox.verify(Candidate(wrong, plan=plan), False).verdict == "reject"


def test_the_interpreters_own_failure_is_undecided(case, pointwise, no_gpu):
    op = case("return x * 2")
    breaking = "import kernelpro.sandbox.interpreter as i\ni.BUILDER.create_fsub = None\n"
    verdict = op.verify("return apply(x)", breaking + pointwise("x * 3 - x"), complete=False)
    assert verdict.verdict == "undecided" and "the interpreter raised" in verdict.findings[0].message
    assert op.outcome("return apply(x)", pointwise("x * undefined"), complete=False) == "reject: exception"

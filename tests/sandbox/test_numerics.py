"""Right kernels pass and nearly right ones do not. The candidates here use PyTorch, since only values are at stake."""

import pytest
import torch

from kernelpro.sandbox.verify.tolerance import expect

MATMUL = """
@triton.jit
def matmul_kernel(a_ptr, b_ptr, out_ptr, K: tl.constexpr):
    rows, inner = tl.arange(0, 32), tl.arange(0, K)
    a = tl.load(a_ptr + rows[:, None] * K + inner[None, :])
    b = tl.load(b_ptr + inner[:, None] * 32 + rows[None, :])
    tl.store(out_ptr + rows[:, None] * 32 + rows[None, :], tl.dot({operands}))

def matmul(a, b):
    out = a.new_empty(32, 32)
    matmul_kernel[(1,)](a.contiguous(), b.contiguous(), out, 64)
    return out
"""
BF16, FP16 = "a.to(tl.bfloat16), b.to(tl.bfloat16)", "a.to(tl.float16), b.to(tl.float16)"


@pytest.mark.parametrize(
    ("precision", "outcomes"),
    [
        ("match", {"a, b": "reject: precision"}),
        ("tf32", {"a, b": "accept", BF16: "reject", FP16: "reject: range"}),
        ("half", {FP16: "accept"}),
    ],
)
def test_precision_is_the_users_choice(case, precision, outcomes):
    op = case("return a @ b", "torch.rand(32, 64), torch.rand(64, 32)", arguments="a, b", precision=precision)
    for operands, outcome in outcomes.items():
        assert op.outcome("return matmul(a, b)", MATMUL.format(operands=operands)).startswith(outcome)


def test_the_tf32_flag_is_emulated_for_library_calls(case):
    op = case("return x @ x.T")
    assert op.outcome("return x @ x.T", "torch.backends.cuda.matmul.allow_tf32 = True") == "reject: precision"


def test_convolutions_may_use_tf32_but_no_less(case):
    op = case("return self.conv(x)", "torch.rand(2, 8, 9, 9)", "self.conv = torch.nn.Conv2d(8, 8, 3, padding=1)")
    forward = "return F.conv2d(cut(x), cut(self.conv.weight), self.conv.bias, padding=1)"
    cut = "def cut(t):\n    return (t.contiguous().view(torch.int32) & -{}).view(torch.float32)"
    assert op.outcome(forward, cut.format(1 << 13)) == "accept"
    assert op.outcome(forward, cut.format(1 << 16)) == "reject: precision"


def test_welford_passes_though_eager_sums_in_double(case):
    forward = """
        mean, squares = torch.zeros_like(x[:, 0]), torch.zeros_like(x[:, 0])
        for count, column in enumerate(x.T, 1):
            delta = column - mean
            mean = mean + delta / count
            squares = squares + delta * (column - mean)
        return squares / x.shape[1]
    """
    assert case("return x.var(1, correction=0)", "torch.rand(40, 24)").outcome(forward) == "accept"


def test_top_k_may_swap_ties_and_what_follows_is_still_checked(case):
    rest = "return values, ids.int(), F.one_hot(ids, 60).sum((0, 1))"
    op = case(f"values, ids = x.topk(4)\n{rest}", "torch.randn(64, 60).bfloat16()")
    flipped = "values, ids = x.flip(1).topk(4)\nids = 59 - ids\n"
    assert op.outcome(flipped + rest) == "accept"
    assert op.outcome(flipped + rest.replace("one_hot(ids", "one_hot(x.topk(4)[1]")).startswith("reject")
    repeats_a_tie = "values = x.topk(4)[0]\nids = (x[:, None] == values[..., None]).int().argmax(2)\n"
    assert op.outcome(repeats_a_tie + rest).startswith("reject")


def test_argmax_of_exact_values_takes_the_first(case):
    assert case("return x.argmax(1)").outcome("return 249 - x.flip(1).argmax(1)").startswith("reject")


def test_argmax_of_computed_values_may_take_a_near_tie(case):
    op = case("return (x * 3).argmax(1)", "torch.rand(64, 250).bfloat16()")
    assert op.outcome("return x.argmax(1)") == "accept"
    assert op.outcome("return x[:, :200].argmax(1)").startswith("reject")


def test_rounding_may_be_one_step_off_but_not_biased(case):
    op = case("return (x / x.abs().amax(1, True) * 127).round().nan_to_num().char()", "torch.randn(16, 99).bfloat16()")
    scaled = "(x.float() * (127 / x.abs().amax(1, True).float()))"
    assert op.outcome(f"return {scaled}.round().nan_to_num().char()") == "accept"
    assert op.outcome(f"return {scaled}.floor().nan_to_num().char()", complete=False) == "reject: wrong-values"


def test_other_integers_are_exact(case):
    op = case("return (x > 0.5).sum(1)")
    assert op.outcome("return (x >= 0.5).sum(1)") == "reject: ties"


def test_a_threshold_may_fall_either_way_within_rounding(case):
    op = case("y = x * 0.1 * 3\nreturn torch.where(y > 0.15, y, -1.0)")
    assert op.outcome("y = x * 0.3\nreturn torch.where(y >= 0.15, y, -1.0)") == "accept"
    assert op.outcome("y = x * 0.3\nreturn torch.where(y > 0.151, y, -1.0)") == "reject: wrong-values"


def test_an_update_is_judged_at_its_own_scale(case):
    inputs = "torch.randn(999).bfloat16(), torch.rand(999).bfloat16(), 0.05"
    op = case("p.sub_(g, alpha=lr)", inputs, arguments="p, g, lr")
    assert op.outcome("p.copy_(p.float() - lr * g.float())") == "accept"
    assert op.outcome("return None", complete=False) == "reject: side-effects"
    assert op.outcome("p.sub_(g, alpha=lr * 0.1)", complete=False) == "reject: wrong-values"


def test_scalars_are_varied(case):
    op = case("return x * scale", "torch.rand(99), 0.5", arguments="x, scale")
    assert op.outcome("return x * 0.5") == "reject: scalar-arguments"


def test_weights_that_start_at_zero_are_randomised(case):
    op = case("return x + x @ self.b", init="self.b = torch.nn.Parameter(torch.zeros(250, 250))")
    assert op.outcome("return x.clone()", complete=False) == "reject: weights-ignored"


def test_batch_norm_must_update_its_buffers_and_follow_the_mode(case):
    op = case("return self.norm(x)", "torch.rand(12, 5, 7)", "self.norm = torch.nn.BatchNorm1d(5)")
    assert op.outcome("return self.norm(x)") == "accept"
    without_buffers = "return F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True)"
    assert op.outcome(without_buffers) == "reject: side-effects"
    assert "between train() and eval()" in op.verify("return self.norm.train()(x)").findings[0].message


def test_state_in_plain_attributes_is_put_back_between_probes(case):
    forward = "self.steps += 1\nself.hidden = self.hidden * 0.5 + x\nreturn self.hidden * self.steps"
    assert case(forward, init="self.steps, self.hidden = 0, torch.randn(8, 250)").outcome(forward) == "accept"


def test_a_masked_nan_need_not_be_read(case):
    op = case("return (x * (torch.arange(250) < 3)).sum(1)")
    assert op.outcome("return x[:, :3].sum(1)") == "accept"


def test_a_fill_value_does_not_widen_the_tolerance(case):
    op = case("return x.masked_fill(x < 0.5, torch.finfo(x.dtype).min)")
    assert op.outcome("return (x * 1.01).masked_fill(x < 0.5, torch.finfo(x.dtype).min)") == "reject: wrong-values"


def test_probes_that_the_reference_refuses_are_skipped(case):
    op = case("return F.binary_cross_entropy(x, y)", "torch.rand(99), torch.rand(99)", arguments="x, y")
    assert op.outcome("return -(y * x.log().clamp(min=-100) + (1 - y) * (-x).log1p()).mean()") == "accept"


def test_dropout_is_compared_by_its_statistics(case):
    op = case("return F.dropout(x, 0.2, self.training) + 1", "torch.rand(32, 128)")
    template = "return (x * ({keep}) / {scale} if self.training else x) + 1"
    assert op.outcome(template.format(keep="torch.rand_like(x) > 0.2", scale=0.8)) == "accept"
    faults = [
        ("1", 1),
        ("torch.rand_like(x) > 0.25", 0.75),
        ("torch.rand_like(x) > 0.2", 1),
        ("torch.rand(128) > 0.2", 0.8),
        ("torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) > 0.2", 0.8),
    ]
    for keep, scale in faults:
        assert op.outcome(template.format(keep=keep, scale=scale)) == "reject: randomness"


def test_what_cancels_in_a_random_op_has_the_usual_tolerance_and_no_more(case):
    """Each row adds up to 0, and the last is 0 throughout."""
    steps = "y = F.dropout({x}, {p}, self.training); y = F.pad(y - y.mean(1, True), (0, 0, 0, 1), value={last}); "
    template = steps + "return (y + {noise} * self.training * F.pad(torch.randn_like(x), (0, 0, 0, 1))).to(x.dtype)"
    right = {"x": "x", "p": 0.2, "last": 0, "noise": 0}
    op = case(template.format(**right), "torch.randn(16, 128).bfloat16()")
    assert op.outcome(template.format(**right | {"x": "x.float()", "last": "1e-4 * self.training"})) == "accept"
    for fault in {"last": "0.2 * self.training"}, {"p": 0.25}, {"noise": 0.1}:
        assert op.outcome(template.format(**right | fault)) == "reject: randomness"


def test_an_op_that_amplifies_tf32_is_checked_without_it(case):
    """TF32 moves the sine's argument by more than a period, so at its tolerance zeros would pass."""
    inputs = "torch.rand(32, 64), torch.rand(64, 32)"
    op = case("return (40 * a @ b).sin()", inputs, arguments="a, b", precision="tf32")
    if not torch.cuda.is_available():
        assert "amplifies-tf32" in [found.rule for found in op.sandbox.examine()]
        assert op.outcome("return matmul(40 * a, b).sin() * 0.9", MATMUL.format(operands="a, b")).startswith("reject")
    verdict = op.verify("return matmul(40 * a, b).sin()", MATMUL.format(operands="a, b"))
    assert verdict.verdict == "accept"
    assert ("loose-tolerance" in [found.rule for found in verdict.findings]) == torch.cuda.is_available()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can do without TF32")
def test_tf32_hides_no_cancellation_on_the_probe_that_amplifies_it(case):
    """At 1000 TF32 keeps steps of 0.5, and a tolerance for that would let any way of taking a variance pass."""
    inputs = "torch.randn(32, 64), torch.eye(64, 32)"
    op = case("return (a @ b).var(0, correction=0)", inputs, arguments="a, b", precision="tf32")
    assert "amplifies-tf32" not in [found.rule for found in op.sandbox.examine()]
    kernel = MATMUL.format(operands="a, b")
    assert op.outcome("return matmul(a, b).var(0, correction=0)", kernel) == "accept"
    by_squares = "y = matmul(a, b); return (y * y).mean(0) - y.mean(0) ** 2"
    assert op.outcome(by_squares, kernel) == "reject: cancellation"


def test_a_tolerance_that_proves_little_is_named(case):
    verdict = case("return (x * 1e5).sin()").verify("return (1e5 * x).sin()")
    assert verdict.verdict == "accept" and "loose-tolerance" in [found.rule for found in verdict.findings]


OWN_BACKWARD = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return {}
"""


def test_every_gradient_is_compared(case):
    op = case("return x * x * self.weight", init="self.weight = torch.nn.Parameter(torch.ones(250))", backward=True)
    for gradients, outcome in {
        "2 * x * weight * grad, (x * x * grad).sum(0)": "accept",
        "2 * x * grad, (x * x * grad).sum(0)": "reject: weights-ignored",
        "2 * x * weight * grad, (x * x).sum(0)": "reject: wrong-values",
        "2 * x * weight * grad, None": "reject: wrong-values",
    }.items():
        assert op.outcome("return Square.apply(x, self.weight)", OWN_BACKWARD.format(gradients), False) == outcome
    assert op.outcome("return (x * x * self.weight).detach()").startswith("reject")


def test_near_ties_do_not_blur_what_follows_a_selection(case):
    """In bf16 eager picks other columns than float64 does, and their values are far apart."""
    forward = "ids = (x * 1.1).topk(3).indices\nreturn ids, y.gather(1, ids)"
    op = case(forward, "torch.randn(64, 250).bfloat16() + 30, torch.randn(64, 250)", arguments="x, y")
    assert op.outcome(forward) == "accept"
    assert "with x = get_inputs() (seed 0), output[1]" in op.verify(forward + " * 0.9").findings[0].message


def test_a_layer_that_is_held_in_a_closure_gets_the_new_weights(case):
    init = "self.layer = torch.nn.Linear(250, 8)\nself.run = lambda x: self.layer(x)"
    assert case("return self.run(x)", init=init).outcome("return self.layer(x)", complete=False) == "accept"


def test_the_first_layer_of_a_deep_network_counts(case):
    """After twenty layers with PyTorch's first weights, the output is its biases' doing."""
    init = "self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(20))"
    forward = "for layer in self.layers[{}:]:\n    x = layer(x).relu()\nreturn x"
    op = case(forward.format(0), "torch.rand(8, 32)", init, precision="tf32")
    assert op.outcome(forward.format(0), complete=False) == "accept"
    assert op.outcome(forward.format(1), complete=False).startswith("reject")


def test_top_k_of_nothing_but_nans_may_take_any_indices(case):
    op = case("return (x * y.sum()).topk(2).indices", "torch.randn(64, 60), torch.randn(9)", arguments="x, y")
    assert op.outcome("return 59 - (x * y.sum()).flip(1).topk(2).indices") == "accept"
    assert op.outcome("return (x * y.sum()).topk(3).indices[:, 1:]").startswith("reject")


def test_a_truth_just_past_the_largest_float_may_round_to_infinity():
    eager, truth = torch.tensor([3.39e38, 1.0]), torch.tensor([3.41e38, 1.0], dtype=torch.float64)
    expected = expect(eager, truth)
    assert expected.accepts(torch.tensor([torch.inf, 1.0])) and not expected.accepts(torch.tensor([-torch.inf, 1.0]))
    assert not expect(eager, eager.double()).accepts(torch.tensor([torch.inf, 1.0]))

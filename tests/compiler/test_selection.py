import pytest
import torch

from kernelpro.compiler.ir.plan import Structure
from kernelpro.compiler.ir.quantiles import Quantile
from kernelpro.compiler.ir.traversal import find

ROUTINGS = {
    "top-k": (
        "ordered, order = x.topk(3)[1].flatten().sort(stable=True); ordered, order, order.argsort()",
        "R(300, 9)",
    ),
    "clamp": ("order = x.clamp(0, 11).argsort(stable=True); order, order.argsort()", "I(-3, 15, (700,))"),
    "descending": ("tuple(x.clamp(2, 5).int().sort(stable=True, descending=True))", "I(0, 9, (513,))"),
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_integers_of_a_known_range_are_sorted_by_counting(compile_op, name):
    compiled = compile_op(*ROUTINGS[name])
    assert not compiled.library_calls
    assert len(compiled.kernels()) <= 7
    compiled.check()
    (x,) = compiled.problem.inputs()
    compiled.check(inputs=[x[:41].clone()])
    compiled.check(inputs=[torch.cat([x, x.flip(0)])])
    assert {"sort", "argsort"} & set(compiled.builder.library_calls(Structure(rewrites=False)))


def hard_rows(length, dtype=torch.float32):
    """Plain, tied, all equal, mostly and wholly masked, signed zeros, an infinity, one NaN, and many."""
    x = 3 * torch.randn(9, length, generator=torch.Generator().manual_seed(length))
    x[1], x[2], x[3, 7:], x[4] = x[1].round(), 1.5, -torch.inf, -torch.inf
    x[5], x[6, 11], x[7, 13], x[8, 3::2] = x[5] * 0, torch.inf, torch.nan, torch.nan
    return x.to(dtype)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("length", "k", "largest", "dtype"),
    [
        (100, 20, True, "float32"),
        (5000, 50, False, "bfloat16"),
        (17000, 1000, True, "float32"),
        (5000, 3, False, "half"),
    ],
)
def test_top_k_is_the_start_of_a_stable_sort(compile_op, length, k, largest, dtype):
    compiled = compile_op(f"tuple(x.topk({k}, largest={largest}, sorted=False))", f"R(2, {length}).to(torch.{dtype})")
    assert not compiled.library_calls
    _, model = compiled.models()
    for size in (length, k + 14):
        x = hard_rows(size, getattr(torch, dtype))
        x = x[[0, 1, 2, 3, 4, 6, 7, 8]] if k <= 8 else x[[1, 5, 8]] if k > 100 else x  # a small k tells zeros apart
        wanted = x.sort(descending=largest, stable=True)
        assert_same(compiled.run(model, x), (wanted.values[:, :k], wanted.indices[:, :k]))


@pytest.mark.parametrize("arguments", ["dim=1, descending=True", "dim=0"])
def test_a_short_row_is_sorted_in_registers(compile_op, arguments):
    forward = f"ordered, order = x.sort(stable=True, {arguments}); ordered, order, order.argsort({arguments[:5]})"
    compiled = compile_op(forward, "R(9, 50)")
    assert not compiled.library_calls
    compiled.check(inputs=[hard_rows(50)], tolerance=0)
    compiled.check(inputs=[hard_rows(21)], tolerance=0)


DOWN, UP = "s, order = x.sort(descending=True, stable=True); ", "s, order = x.sort(stable=True); "
FILTERS = {
    "exclusive sum": DOWN + "p = s.softmax(-1); s[p.cumsum(-1) - p > y] = -math.inf; "
    "torch.empty_like(x).scatter_(-1, order, s)",
    "ascending, keeps one": UP + "drop = s.softmax(-1).cumsum(-1) <= 1 - y; drop[..., -1:] = 0; "
    "x.masked_fill(drop.scatter(1, order, drop), -math.inf)",
    "shifted, keeps three": DOWN + "drop = s.softmax(-1).cumsum(-1) > y; drop[:, 1:] = drop[:, :-1].clone(); "
    "drop[:, :3] = False; drop.scatter(1, order, drop)",
    "k for each row": UP + "k = (y * 40).long() + 1; s.masked_fill_(s < s.gather(1, x.shape[1] - k), -math.inf); "
    "drop = s.softmax(-1).cumsum(-1) <= 1 - y; drop[:, -1] = False; s.masked_fill_(drop, -math.inf); "
    "s.scatter(-1, order, s)",
    "probabilities": "s, order = x.softmax(-1).sort(descending=True, stable=True); s[s.cumsum(-1) - s > y] = 0; "
    "s[torch.arange(x.shape[1]) >= (y * 900).long() + 1] = 0; (s / s.sum(-1, keepdim=True)).gather(1, order.argsort())",
    "gathered": "order = x.argsort(descending=True, stable=True); p = x.gather(1, order).softmax(-1); "
    "keep = y >= p.cumsum(-1); torch.zeros_like(keep).scatter(1, order, keep)",
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_of_sorted_rows_that_is_scattered_back_needs_no_sort(compile_op, name):
    compiled = compile_op(FILTERS[name], "R(9, 5000), torch.rand(9, 1)")
    assert not compiled.library_calls
    assert compiled.builder.library_calls(Structure(rewrites=False))
    reference, model = compiled.models()
    for length, p in ((5000, 0.61337), (333, 0.9137), (333, 1e-4)):
        inputs = hard_rows(length), torch.full((9, 1), p)
        torch.testing.assert_close(compiled.run(model, *inputs), reference(*inputs), equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_top_p_of_a_row_too_long_for_registers(compile_op, dtype):
    forward = FILTERS["exclusive sum"].replace("softmax(-1)", "float().softmax(-1)")
    compiled = compile_op(forward, f"R(9, 70001).to(torch.{dtype}), torch.rand(9, 1)")
    assert not compiled.library_calls
    reference, model = compiled.models()
    x = hard_rows(4501, getattr(torch, dtype))
    for p in (0.7313, 0.0, -1.0, torch.nan):
        assert_same(compiled.run(model, x, torch.full((9, 1), p)), reference(x, torch.full((9, 1), p)))
    assert_same(compiled.run(model, x, torch.ones(9, 1)), x)


@pytest.mark.parametrize("running", ["s.cumsum(-1) > y", "s.softmax(-1).cumsum(-1) > s", "s > s.flip(-1)", "s > z"])
def test_other_work_on_sorted_rows_keeps_the_sort(compile_op, running):
    compiled = compile_op(f"{DOWN}m = {running}; m.scatter(1, order, m)", "R(2, 5000), torch.rand(2, 1), R(2, 5000)")
    assert compiled.library_calls == ("sort",)
    compiled.check()


def masked(k):
    return f"x = x.masked_fill(x < x.topk({k}).values[:, -1:], -math.inf); "


@pytest.mark.parametrize("k", [20, 4])
def test_sampling_after_a_top_k_mask_needs_no_sort(compile_op, k):
    forward = masked(k) + DOWN + "p = s.softmax(-1); p, order.gather(1, (p + y).argmax(-1, keepdim=True))"
    compiled = compile_op(forward, "R(9, 40000), R(9, 40000)")
    assert not compiled.library_calls
    reference, model = compiled.models()
    for length, rank in ((9000, k), (9000, 8500), (300, 0), (300, k - 1), (300, k + 1), (300, 299)):
        x, bonus = hard_rows(length), torch.zeros(9, length).index_fill(1, torch.tensor(rank), 2)
        x[5] = x[5].abs()  # a small k tells the zeros apart
        torch.testing.assert_close(compiled.run(model, x, bonus), reference(x, bonus), equal_nan=True)


def test_a_rank_that_is_no_sample_keeps_the_sort(compile_op):
    forward = masked(20) + DOWN + "s.softmax(-1), order.gather(1, y.argmax(-1, keepdim=True))"
    compiled = compile_op(forward, "R(9, 5000), R(9, 5000)")
    assert compiled.library_calls == ("sort",)
    compiled.check(inputs=[hard_rows(300), torch.randn(9, 300)])


@pytest.mark.parametrize("name", ["exclusive sum", "ascending, keeps one"])
def test_top_p_after_a_top_k_mask_searches_only_the_top_k(compile_op, name):
    compiled = compile_op(masked(20) + FILTERS[name], "R(9, 5000), torch.rand(9, 1)")
    assert not compiled.library_calls
    assert [x.over.extent.hint for kernel in compiled.kernels() for x in find(Quantile, *kernel.exprs)] == [20, 20]
    for p in (0.8137, 0.9971):
        compiled.check(inputs=[hard_rows(300), torch.full((9, 1), p)], tolerance=0)


def test_the_kth_value_comes_from_a_top_k(compile_op):
    compiled = compile_op("*x.kthvalue(12), *x.kthvalue(3, 0, keepdim=True)", "R(5, 70)")
    assert not compiled.library_calls
    compiled.check(tolerance=0)


def test_a_filter_value_that_is_an_argument_must_stay_minus_infinity(compile_op):
    forward = f"x = x.masked_fill(x < x.topk(20).values[:, -1:], y); {DOWN}s.softmax(-1)"
    compiled = compile_op(forward, "R(2, 5000), -math.inf")
    assert not compiled.library_calls
    compiled.check()
    with pytest.raises(Warning, match="do not cover"):
        compiled.run(compiled.models()[1], torch.randn(2, 5000), 0.0)


@pytest.mark.parametrize("divisor", ["3", "x.shape[1]", "-3", "2.0"])
def test_a_sorts_order_divided_by_a_size_is_known_to_be_in_range(compile_op, divisor):
    op = compile_op(f"rows = x.flatten().argsort(stable=True) // {divisor}; rows, y[rows.long()]", "R(40, 3), R(70, 8)")
    assert ("device_assert" in op.source()) == (divisor in ("-3", "2.0"))
    op.check()
    op.check(inputs=[torch.randn(9, 3), torch.randn(20, 8)])

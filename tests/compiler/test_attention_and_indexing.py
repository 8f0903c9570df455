"""Attention, top-k and scatter, compiled and run in the interpreter against PyTorch."""

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.compiler.tuning.attention_schedules import other_attention_tile

OP = """
from torch import arange, inf, rand, randn, randperm

sdpa = F.scaled_dot_product_attention

class Model(nn.Module):
    def forward(self, {names}):
        {body}

def get_inputs():
    return [{inputs}]
"""


@pytest.fixture
def generate(compile_text):
    def build(body, **inputs):
        compiled = compile_text(OP.format(names=", ".join(inputs), body=body, inputs=", ".join(inputs.values())))
        assert compiled.library_calls == ()
        return compiled

    return build


QKV = {"q": "randn(2, 3, 19, 24)", "k": "randn(2, 3, 70, 24)", "v": "randn(2, 3, 70, 24)"}
GROUPED = {"q": "randn(2, 6, 1, 24)", "k": "randn(2, 2, 37, 24)", "v": "randn(2, 2, 37, 24)"}
LONG = {"q": "randn(1, 2, 9, 16)", "k": "randn(1, 2, 531, 16)", "v": "randn(1, 2, 531, 16)"}
ATTENTION = {
    "plain": ("return sdpa(q, k, v)", QKV),
    "causal": ("return sdpa(q, k, v, is_causal=True, scale=0.3)", QKV | {"q": "randn(2, 3, 77, 24)"}),
    "empty rows": ("return sdpa(q, k, v, m)", QKV | {"m": "(rand(19, 70) > 0.5) & (arange(19) > 2)[:, None]"}),
    "bias": ("return sdpa(q, k, v, m)", QKV | {"m": "randn(3, 19, 70)"}),
    "grouped": ("return sdpa(q, k, v, enable_gqa=True)", GROUPED),
    "repeated heads": (
        "return (q @ k.repeat_interleave(3, 1).mT).softmax(-1) @ v.repeat_interleave(3, 1)",
        GROUPED,
    ),
    "soft cap": ("return torch.softmax(3 * torch.tanh(q @ k.mT / 3), -1) @ v", QKV),
    "nan rows": ("return (q @ k.mT).masked_fill(m, -inf).softmax(-1) @ v", QKV | {"m": "(arange(19) < 2)[:, None]"}),
    "einsum": ("return torch.einsum('bhnm,bhne->bmhe', torch.einsum('bhnd,bhmd->bhnm', k, q).softmax(2), v)", QKV),
    "fused ends": ("return F.silu(sdpa(q.sin(), k * 2, v + 1).transpose(1, 2).flatten(2))", QKV),
    "clear prefix": (
        "return (q @ k.mT).masked_fill((arange(70) >= 40) & m, -inf).softmax(-1) @ v",
        QKV | {"m": "rand(19, 70) > 0.5"},
    ),
    "gathered bias": (
        "return sdpa(q, k, v, table[buckets[arange(19)[:, None] - arange(70) + 69]])",
        QKV | {"table": "randn(11)", "buckets": "randperm(88) % 11"},
    ),
    "lowest number as a mask": (
        "return (q @ k.mT).masked_fill(m, torch.finfo(q.dtype).min).softmax(-1) @ v",
        QKV | {"m": "(rand(19, 70) > 0.5) | (arange(19) < 2)[:, None]"},
    ),
}


@pytest.mark.parametrize(("body", "inputs"), ATTENTION.values(), ids=ATTENTION)
def test_attention_is_one_kernel(generate, body, inputs):
    compiled = generate(body, **inputs)
    assert [bool(kernel.chains) for kernel in compiled.kernels()] == [True]
    compiled.check()


@pytest.mark.parametrize(
    "body",
    ["return sdpa(q, k, v, m)", "return (q @ k.mT).masked_fill(~m, -inf).softmax(-1) @ v"],
)
def test_few_queries_split_their_keys_and_a_part_or_a_row_may_see_none(generate, body):
    compiled = generate(body, **LONG, m="arange(531) < arange(9)[:, None] * 66")
    assert [tensor.name for tensor in compiled.kernels()[0].outputs][-1] == "partial_sum_exp"
    compiled.check()


def test_long_steps_through_a_clear_prefix_then_short_ones_through_a_gathered_mask(generate):
    body = "node = arange(531) - first; return sdpa(q, k, v, (node < 0) | m[:, node.clamp(0, 69)])"
    inputs = {"q": "randn(1, 1, 70, 16).half()", **dict.fromkeys("kv", "randn(1, 1, 531, 16).half()")}
    compiled = generate(body, **inputs, m="rand(70, 70) > 0.5", first="torch.tensor([140])")
    ((key, kernel),) = [(key, x) for key, x in compiled.builder.kernels(Structure()).items() if x.chains]
    tall = other_attention_tile(kernel, compiled.builder.backend.first_schedule(kernel), compiled.builder.target)
    assert (tall.block_m, tall.block_k) == (128, 128)
    compiled.check(Plan(schedules={key: tall}))
    compiled.check_wide(Plan(schedules={key: tall}))


def test_keys_past_a_shared_mask_are_skipped_but_their_nans_are_not(generate):
    inputs = dict.fromkeys("qkv", "randn(4, 260, 16)") | {"m": "torch.ones(260, 260).tril()"}
    compiled = generate("return (q @ k.mT).masked_fill(m == 0, -inf).softmax(-1) @ v", **inputs)
    assert "key_end = tl.minimum(tile_max, " in compiled.source()
    q, k, v, m = compiled.problem.inputs()
    v[1, -1, 3] = torch.nan
    compiled.check(inputs=[q, k, v, m])


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("return (q @ k.mT).softmax(-2) @ v", QKV),
        ("return (q @ k.mT).softmax(-1)[..., :40] @ v[:, :, :40]", QKV),
        ("return sdpa(q, k, v)", QKV | {"q": "randn(2, 3, 1, 24)"}),
        ("return sdpa(q, k, v, m)", dict.fromkeys("qkv", "randn(1, 2, 17, 140)") | {"m": "arange(17)[:, None] > 2"}),
    ],
    ids=["softmax over queries", "some keys only", "one query", "wide head"],
)
def test_what_does_not_fit_one_pass_is_still_generated(generate, body, inputs):
    compiled = generate(body, **inputs)
    assert not any(kernel.chains for kernel in compiled.kernels())
    compiled.check()


def test_attention_reads_the_cache_that_was_just_updated(generate):
    body = "k[:, :, at] = q; v.index_copy_(2, at, -q); return sdpa(q, k, v)"
    generate(body, **QKV, at="randperm(70)[:19]").check()


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [((9, 33), "4"), ((33, 9), "3, 0, largest=False"), ((2, 4500), "6"), ((4300, 2), "2, 0"), ((3, 9), "1")],
)
def test_top_k_is_a_stable_sort_with_nans_first(generate, shape, arguments):
    compiled = generate(f"return x.topk({arguments})", x=f"randn{shape}")
    (x,), (_, model) = compiled.problem.inputs(), compiled.models()
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])[torch.randint(4, shape)]
    dim = int(", 0" not in arguments)
    for given in (x, x.round() + 0.5, x.where(torch.rand(shape) > 0.2, special), torch.full(shape, -torch.inf)):
        values, places = compiled.run(model, given)
        expected = given.sort(dim=dim, descending="False" not in arguments, stable=True)
        torch.testing.assert_close(values, expected.values.narrow(dim, 0, values.shape[dim]), equal_nan=True)
        assert torch.equal(places, expected.indices.narrow(dim, 0, values.shape[dim]))


def test_top_k_made_for_long_rows_takes_short_ones(generate):
    generate("return tuple(x.topk(5))", x="randn(2, 4500)").check(inputs=[-torch.rand(2, 300)])


def test_a_looped_argmax_takes_the_first_of_equals_and_the_first_nan(generate):
    x = torch.randn(4, 9000).round()
    x[1], x[2], x[3, [4100, 8196, 8500]] = -torch.inf, torch.inf, torch.nan
    generate("return x.argmax(1), x.argmin(1)", x="randn(4, 9000)").check(inputs=[x])


ROWS = {"x": "randn(3, 21, 10)", "at": "randperm(21)[:9]", "y": "randn(3, 9, 10)"}
SCATTERS = {
    "index_copy_": "x.index_copy_(1, at, y * 2)",
    "index_copy": "return x.index_copy(1, at, y) + 1",
    "negative indices": "x[:, at - 21] = y[0]",
    "through a view": "x[1, :, 2:].index_copy_(0, at, y[0, :, 2:])",
    "old value still read": "before = x * 2; x[:, at] = y; return before + x",
    "repeated sums": "x.index_add_(1, at // 4, y, alpha=3)",
    "one-hot": "return torch.zeros_like(x[0]).scatter_(0, at[None], 1.0)",
    "scatter_add": "return x.scatter_add(1, (at // 2)[:, None].expand(3, 9, 10), y)",
    "twice": "x[:, at] = y; x[:, at.flip(0)] += y",
}


@pytest.mark.parametrize("body", SCATTERS.values(), ids=SCATTERS)
def test_scatter(generate, body):
    generate(body, **ROWS).check()


@pytest.mark.parametrize(("width", "launches"), [(10, 1), (1000, 2)])
def test_overlapping_moves_read_everything_first(generate, width, launches):
    compiled = generate("x[:, at] = x[:, at.roll(1, 0)]", x=f"randn(2, 21, {width})", at="randperm(21)[:9]")
    assert len(compiled.kernels()) == launches
    compiled.check()

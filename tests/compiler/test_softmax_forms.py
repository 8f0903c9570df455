"""Attention whose softmax is written out in steps, has a sink or a factor, or gives its logsumexp too."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.sandbox import interpreter

SCORES = (
    "i = torch.arange(x.shape[-2], device=x.device)[:, None]; j = torch.arange(y.shape[-2], device=x.device); "
    "s = (x @ y.mT * 0.2).masked_fill(j > i + y.shape[-2] - x.shape[-2], -math.inf); "
    "t = self.layer.weight.view(1, -1, 1, 1); sink = t.expand(x.shape[0], -1, x.shape[2], -1); "
)
POWERS = "e = (s - s.amax(-1, keepdim=True)).exp(); "
FORMS = {
    "in steps": POWERS + "(e / e.sum(-1, keepdim=True)) @ z",
    "with max and unsqueeze": "e = torch.exp(s - s.max(-1).values[..., None]); (e / e.sum(3).unsqueeze(-1)) @ z",
    "divided last": POWERS + "e @ z / e.sum(-1, keepdim=True)",
    "shifted": "(s - s.amax(-1, keepdim=True).detach()).softmax(-1) @ z",
    "by log_softmax": "torch.einsum('bhqk,bhkd->bhqd', s.log_softmax(-1).exp(), z)",
    "by logsumexp": "lse = s.logsumexp(-1, keepdim=True); (s - lse).exp() @ z, lse",
    "logsumexp last": "s.softmax(-1) @ z, s.logsumexp(-1)",
    "logsumexp first": "lse = s.logsumexp(-1) / math.log(2); s.softmax(-1) @ z, lse",
    "gated by logsumexp": "gate = (s.logsumexp(-1, keepdim=True) - t).sigmoid(); s.softmax(-1) @ z * gate",
    "two halves merged": (
        "a, b = x @ y.mT, x @ z.mT; p, q = a.logsumexp(-1, True), b.logsumexp(-1, True); w = (p - q).sigmoid(); "
        "w * (a.softmax(-1) @ z) + (1 - w) * (b.softmax(-1) @ y)"
    ),
    "a sink": "torch.cat([s, sink], -1).softmax(-1)[..., :-1] @ z",
    "a sink first": "torch.cat([sink, s], 3).softmax(-1)[..., 1:] @ z",
    "a sink, shifted": (
        "c = torch.cat([s, sink], -1); c = c - c.max(-1, keepdim=True).values; c.softmax(-1)[..., : y.shape[2]] @ z"
    ),
    "a sink for each query": "torch.cat([s, x.sum(-1, keepdim=True)], -1).softmax(-1)[..., :-1] @ z",
    "a factor": "(s.softmax(-1) * ((i + j) % 3) * t.detach()) @ z",
    "masked again": "m = (j > i) | (i % 9 == 4); s.masked_fill(m, -math.inf).softmax(-1).masked_fill(m, 0) @ z",
    "masked only afterwards": "torch.where((i + j) % 7 > 2, s.softmax(-1), 0.0) @ z",
    "whole rows masked afterwards": "s.softmax(-1).masked_fill(i < 9, 0) @ z",
}


def heads(queries=260, keys=260, batch=1):
    return f"R({batch}, 2, {queries}, 24), R({batch}, 2, {keys}, 24), R({batch}, 2, {keys}, 24)"


def tensors(queries, keys, batch=1):
    return [torch.randn(batch, 2, length, 24) for length in (queries, keys, keys)]


def largest_stored(op):
    return max(tensor.numel.hint for kernel in op.kernels() for tensor in kernel.outputs)


@pytest.fixture
def attention(compile_op):
    return lambda text, inputs=None, **options: compile_op(
        SCORES + text, inputs or heads(), "nn.LayerNorm(2)", **options
    )


@pytest.mark.parametrize("name", FORMS)
def test_no_scores_are_stored_in_either_pass(attention, name):
    op = attention(FORMS[name], backward=True)
    assert not op.library_calls and largest_stored(op) <= 2 * 260 * 24
    op.check(inputs=tensors(70, 131))


@pytest.mark.parametrize("name", FORMS)
def test_infinities_and_rows_with_no_key_give_what_pytorch_does(attention, name):
    op = attention(FORMS[name], heads(40, 33))
    assert largest_stored(op) <= 2 * 40 * 24
    x, y, z = tensors(40, 33)
    y[0, :, 20, 0], y[0, 1, 25, 0] = torch.inf, torch.nan
    op.check(inputs=[x, y, z])


@pytest.mark.parametrize("name", ["logsumexp first", "gated by logsumexp", "a sink", "a factor"])
def test_the_keys_of_few_queries_are_still_split(attention, name):
    op = attention(FORMS[name], heads(4, 1100, batch=2))
    assert any(tensor.name == "partial_result" for kernel in op.kernels() for tensor in kernel.outputs)
    op.check()
    op.check(inputs=tensors(3, 37, batch=3))


@pytest.mark.parametrize("name", ["divided last", "logsumexp first", "a sink, shifted", "a factor"])
def test_each_is_right_with_no_chain(attention, name):
    attention(FORMS[name], heads(40, 40), backward=True).check(Plan(Structure(chains=False)))


@pytest.mark.parametrize("sinks", [(torch.inf, -torch.inf), (torch.nan, 1e30), (-1e30, 80.0)])
def test_a_sink_may_be_anything(attention, sinks):
    op = attention(FORMS["a sink"], heads(40, 33))
    reference, new = op.models()
    for model in reference, new:
        model.layer.weight.data = torch.tensor(sinks)
    inputs = op.problem.inputs()
    torch.testing.assert_close(op.run(new, *inputs), reference(*inputs), equal_nan=True)


def test_dropout_draws_in_a_chain_what_it_draws_outside(attention):
    op = attention("F.dropout(s.softmax(-1), 0.3) @ z", backward=True)
    assert largest_stored(op) <= 2 * 260 * 24
    inputs, results = [x.requires_grad_() for x in tensors(70, 131)], []
    for plan in Plan(), Plan(Structure(chains=False)):
        reference, new = op.models(plan)
        torch.manual_seed(0)
        with interpreter.install():
            out = new(*inputs)
            results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(out, reference(*inputs), atol=0.1)


@pytest.mark.filterwarnings("error:The kernels do not cover")
def test_the_gradient_cancels_in_16_bits_where_one_key_has_all_the_weight(attention):
    """The first query sees only the first key."""
    op = attention("F.dropout(s.softmax(-1), 0.5) @ z", heads().replace("24)", "24).bfloat16()"), backward=True)
    inputs = [x.bfloat16().requires_grad_() for x in tensors(9, 9)]
    torch.manual_seed(0)
    with interpreter.install():
        out = op.models()[1](*inputs)
        (grad,) = torch.autograd.grad(out, inputs[0], torch.randn_like(out))
    assert out[:, :, 0].any() and grad[:, :, 0].abs().max() < 1e-5


@pytest.mark.parametrize(("weights", "longer"), [("s.softmax(-1)", 2), ("F.dropout(s.softmax(-1), 0.1)", 0)])
def test_a_kernel_that_would_spill_takes_64_keys_in_a_step(attention, weights, longer):
    op = attention(f"{weights} @ z", ", ".join(["R(16, 2, 1024, 64).bfloat16()"] * 3), backward=True)
    assert (op.source().count("BLOCK_K=128"), op.source().count("BLOCK_K=64")) == (longer, 3 - longer)


NEAR_MISSES = {
    "the sum is detached": POWERS + "(e / e.sum(-1, keepdim=True).detach()) @ z",
    "the sum is of columns": POWERS + "(e / e.sum(-2, keepdim=True)) @ z",
    "the sum broadcasts along the keys": "s = x @ y.mT / 9; " + POWERS + "(e[0, 0] / e[0, 0].sum(-1)) @ z",
    "the maximum is of columns": "(s - s.amax(-2, keepdim=True)).softmax(-1) @ z",
    "the shift is doubled": "torch.sub(s, s.logsumexp(-1, True), alpha=2).exp() @ z",
    "the logsumexp is detached": "(s - s.logsumexp(-1, True).detach()).exp() @ z",
    "the logsumexp is of other scores": "s.softmax(-1) @ z, (2 * s).logsumexp(-1)",
    "the values need the logsumexp": "s.softmax(-1) @ (z * s.logsumexp(-1, True))",
    "the powers are returned": POWERS + "e @ z / e.sum(-1, keepdim=True), e",
    "the sink's weight is used": "p = torch.cat([s, sink], -1).softmax(-1); p[..., :-1] @ z + p[..., -1:]",
    "a key is cut off, and not the sink": "torch.cat([s, sink], -1).softmax(-1)[..., 1:] @ z",
    "the factor has a gradient": "(s.softmax(-1) * t) @ z",
    "the factor is made of the scores": "(s.softmax(-1) * s.sigmoid()) @ z",
    "only the logsumexp is used": "(s.softmax(-1) @ z).shape[-1] * s.logsumexp(-1)",
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_looks_alike_keeps_its_meaning(attention, name):
    assert tree_leaves(attention(NEAR_MISSES[name], heads(40, 40), backward=True).check())


@pytest.mark.parametrize(
    "text",
    [
        "m = s.amax(-1, keepdim=True); s.mul_(2); e = (s - m).exp(); e @ z / e.sum(-1, keepdim=True)",
        POWERS + "total = e.sum(-1, keepdim=True); e.add_(1); (e / total) @ z",
        POWERS + "out = e @ z; z.add_(1); out / e.sum(-1, keepdim=True)",
        "lse = s.logsumexp(-1); s.mul_(2); s.softmax(-1) @ z, lse",
        "wide = s.clone(); s.mul_(2); s.softmax(-1) @ z, wide.logsumexp(-1)",
        "p = s.softmax(-1) * z[..., :1]; z.add_(1); p @ y",
        "p = torch.cat([s, z[..., :1]], -1).softmax(-1)[..., :-1]; z.add_(1); p @ y",
    ],
)
def test_a_write_between_the_steps_is_seen(attention, text):
    attention(text, heads(40, 40)).check()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:The kernels do not cover")
@pytest.mark.parametrize("name", ["divided last", "logsumexp first", "a sink", "masked again"])
def test_on_a_gpu(attention, name):
    reference, new = (model.cuda() for model in attention(FORMS[name], backward=True).models())
    inputs, results = [x.cuda().requires_grad_() for x in tensors(70, 131)], []
    for model in new, reference:
        outs = tree_leaves(model(*inputs))
        results.append([*outs, *torch.autograd.grad(sum(out.square().sum() for out in outs), inputs)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)

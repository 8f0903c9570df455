"""A boolean selection that is only reduced needs no size that depends on values."""

import pytest
import torch

INPUTS = "R(3, {T}, 20), I(0, 20, (3, {T})), R(3, {T}, 20)"
REDUCED = [
    "x[x > 0].log().sum()",
    "x[y > 9].mean()",
    "(x[y > 9].exp() * 2).mean(0, keepdim=True)",
    "x.masked_select(z > 0).square().mean() + z",
    "m = y > 4; F.cross_entropy(x[m], y[m])",
    "m = y > 4; F.mse_loss(x[m], z[m])",
    "m = y > 4; (x[m].softmax(-1) * z[m]).sum(-1).mean()",
    "self.layer(x[y > 4].abs().log()).sum()",
    "x[y > 99].mean() + x[y > 99].sum()",
]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("forward", REDUCED)
def test_it_becomes_a_mask(compile_op, forward, backward):
    op = compile_op(forward, INPUTS.format(T=11), "nn.Linear(20, 9)", backward=backward)
    assert not op.builder.fallback_reasons and not op.library_calls
    op.check()
    op.check(inputs=eval(INPUTS.format(T=70), {"R": torch.randn, "I": torch.randint}))


@pytest.mark.parametrize(
    "forward",
    [
        "x[y > 9] * 2",
        "x.sum() / len(x[y > 9])",
        "x[y > 9].cumsum(0).sum()",
        "x[y > 9][0]",
        "x[y > 9].softmax(0).sum()",
        "x * 2 if len(x[y > 9]) > 3 else x",
        "(x[y > 9] * x[y.flip(1) > 9]).sum()",
    ],
)
def test_any_other_use_stops_the_capture(compile_op, forward):
    assert "has a size that depends on values" in compile_op(forward, INPUTS.format(T=11)).builder.fallback_reasons[0]

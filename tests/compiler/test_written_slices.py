"""Gradients through writes to the slices of a tensor that the op has made."""

import pytest
import torch

FORWARDS = {
    "into an empty tensor": "z = x.new_empty(x.shape[0], 2 * x.shape[1]); z[:, ::2] = x * y; z[:, 1::2] = x.sin(); z",
    "over a part of a result": "z = x * y; z[:, :3] = x[:, 3:6].exp(); z.tanh()",
    "halves": "h = x.shape[1] // 2; z = torch.empty_like(x); z[:, :h] = -x[:, h:]; z[:, h:] = x[:, :h]; z * y",
    "added to a row": "z = x * y; z[1, 2:] += y[2:].cos(); z.square()",
    "a constant": "z = x + y; z[..., 5] = 0; z[-1] = 2; z.square()",
    "broadcast": "z = torch.zeros_like(x); z[1:].copy_(y); z[0] = 3; z * x",
    "one write after another": "z = x + y; z[:, 1:].mul_(2).add_(x[:, :-1]); z.square()",
    "a part that is read again": "z = x + y; part = z[:, 2:]; part += x[:, :-2]; z.sum(1) * part.sum(1)",
    "the whole under another name": "z = x * y; z += x; w = z.add_(1); z.sin() + w",
    "a later result": "z = torch.zeros_like(x); z[1:] = x[1:] * y; w = z + 1; w[:, 2] = 0; w.square()",
    "a transposed tensor": "z = (x * y).T; z[1] = x[:, 0]; z.square()",
}


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_gradients_match_eager(compile_op, forward):
    op = compile_op(forward, "R(20, 32).requires_grad_(), R(32).requires_grad_()", backward=True)
    assert op.kernels() and not op.library_calls
    op.check()
    op.check(inputs=[torch.randn(shape).requires_grad_() for shape in ((7, 18), 18)])

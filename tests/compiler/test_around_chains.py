"""What goes into an attention kernel before its loop over the keys, and after it."""

import warnings

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure

ROTARY = """
    def rotated(x, angles):
        first, second = x.chunk(2, -1)
        return x * angles + torch.cat([-second, first], -1) * angles.flip(0)

    class Model(nn.Module):
        def forward(self, q, k, v, angles):
            {before}
            q, k = rotated(q, angles), rotated(k, angles)
            return F.scaled_dot_product_attention({queries}, k, v, is_causal=True, enable_gqa=True)

    def get_inputs():
        return [*(torch.randn(shape).requires_grad_() for shape in {shapes}), torch.randn({angles})]
"""


def shapes_of(heads, kv_heads, tokens, width, by_token=False):
    return [(2, tokens, n, width) if by_token else (2, n, tokens, width) for n in (heads, kv_heads, kv_heads)]


def inputs(*sizes, **layout):
    return [*(torch.randn(x).requires_grad_() for x in shapes_of(*sizes, **layout)), torch.randn(sizes[2:])]


def rotary(compile_text, *sizes, by_token=False, queries="q", backward=True):
    before = "q, k, v = (x.transpose(1, 2) for x in (q, k, v))" if by_token else "pass"
    text = ROTARY.format(before=before, queries=queries, shapes=shapes_of(*sizes, by_token), angles=sizes[2:])
    return compile_text(text, backward=backward)


def others(op, structure=None):
    return [kernel for kernel in op.kernels(structure) if not kernel.chains and "packed" not in kernel.outputs[0].name]


@pytest.mark.parametrize("by_token", [False, True])
def test_only_the_keys_are_rotated_in_a_kernel_of_their_own(compile_text, by_token):
    op = rotary(compile_text, 64, 64, 2048, 32, by_token=by_token)
    assert len(others(op)) == 1
    for tokens, width in ((145, 32), (19, 16), (33, 24)):  # the halves of 24 are not those of its tile
        op.check(inputs=inputs(3, 3, tokens, width, by_token=by_token), tolerance=1e-4)


def test_grouped_queries(compile_text):
    op = rotary(compile_text, 4, 2, 70, 32)
    assert "columns_from(" in op.source()
    op.check(tolerance=1e-4)
    op.check(inputs=inputs(6, 2, 21, 32), tolerance=1e-4)


def test_without_gradients_the_rotated_queries_are_never_stored(compile_text):
    op = rotary(compile_text, 64, 8, 2048, 32, backward=False)
    assert [len(kernel.outputs) for kernel in (*others(op), op.kernels()[-1])] == [1, 1]
    op.check(inputs=inputs(4, 2, 70, 32), tolerance=1e-4)


@pytest.mark.parametrize("queries", ["q[:, :, :35].repeat_interleave(2, 2)", "q[:, :, 1:]", "q[:1].expand_as(q)"])
def test_queries_that_take_some_rows_twice_or_never(compile_text, queries):
    rotary(compile_text, 4, 2, 70, 32, queries=queries).check(tolerance=1e-4)


def test_a_move_takes_them_out_again(compile_text):
    op, shallow = rotary(compile_text, 4, 2, 70, 32), Structure(deep_epilogues=False)
    assert len(others(op, shallow)) > 2
    op.check(Plan(shallow), tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [32, 24])
def test_on_a_gpu(compile_text, width):
    op = rotary(compile_text, 4, 2, 70, 32)
    assert "columns_from(" in op.source()
    reference, new = (model.cuda() for model in op.models())
    *qkv, angles = (x.detach().cuda() for x in inputs(4, 2, 70, width))
    seed, results = torch.randn_like(qkv[0]), []
    for model in (new, reference):
        leaves = [x.clone().requires_grad_() for x in qkv]
        with warnings.catch_warnings(action="error", category=UserWarning):
            out = model(*leaves, angles)
        results.append((out, *torch.autograd.grad(out, leaves, seed)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)

"""Chained matmuls: attention in both passes, with any score function and mask."""

from unittest.mock import patch

import pytest
import torch

from kernelpro.compiler.ir.masks import key_range
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only
from kernelpro.profilers.readers import sass
from kernelpro.sandbox import interpreter

SDPA = "F.scaled_dot_product_attention"
POSITIONS = "i = torch.arange(x.shape[-2])[:, None]; j = torch.arange(y.shape[-2]); s = x @ y.mT * 0.2"
HIDE = "s.masked_fill({}, -math.inf).softmax(-1) @ z"


def heads(queries=300, keys=300, key_heads=2, width=24, value_width=24, dtype="float32"):
    shapes = (1, 2, queries, width), (1, key_heads, keys, width), (1, key_heads, keys, value_width)
    return ", ".join(f"R{shape}.to(torch.{dtype})" for shape in shapes)


def largest_stored(op):
    return max(tensor.numel.hint for kernel in op.kernels() for tensor in kernel.outputs)


ATTENTION = {
    "causal": (f"{SDPA}(x, y, z, is_causal=True)", heads()),
    "causal in bfloat16": (f"{SDPA}(x, y, z, is_causal=True)", heads(dtype="bfloat16")),
    "more keys than queries": (f"{SDPA}(x, y, z, is_causal=True)", heads(queries=70)),
    "more queries than keys": (f"{SDPA}(x, y, z, is_causal=True, scale=0.3)", heads(keys=261, queries=400)),
    "grouped queries": (f"{SDPA}(x, y, z, is_causal=True, enable_gqa=True)", heads(key_heads=1)),
    "unequal heads": (f"{SDPA}(x, y, z)", heads(width=40, value_width=16)),
    "a window": (f"{POSITIONS}; {SDPA}(x, y, z, attn_mask=(j <= i) & (i - j < 170))", heads()),
    "rows with no key": (f"{POSITIONS}; {SDPA}(x, y, z, attn_mask=j < i - 9)", heads()),
    "written out": (f"{POSITIONS}; {HIDE.format('j > i')}", heads()),
    "a triangle": (f"{POSITIONS}; m = torch.ones(s.shape[-2:]).tril(); {HIDE.format('m == 0')}", heads()),
    "a band": (f"{POSITIONS}; {HIDE.format('(i - j).abs() > 100')}", heads()),
    "documents": (f"{POSITIONS}; {HIDE.format('(i // 70 != j // 70) | (j > i)')}", heads()),
    "a cap and a bias": (f"{POSITIONS}; s = 5 * (s / 5).tanh() - 0.01 * (i - j); {HIDE.format('j > i')}", heads()),
    "rows that a finite mask hides": (f"{POSITIONS}; s.masked_fill(i < 5, -1e9).softmax(-1) @ z", heads()),
    "casts": (
        "(x @ y.mT / 5).softmax(-1, dtype=torch.float32).to(x.dtype) @ z",
        heads(dtype="bfloat16", value_width=40),
    ),
    "scores in float32": (
        "(x.float() @ y.float().mT / 5).softmax(-1).to(z.dtype) @ z",
        heads(dtype="bfloat16"),
    ),
    "einsum": (
        "p = torch.einsum('bhqd,bhkd->bhqk', x, y).softmax(-1); torch.einsum('bhqk,bhkd->bhqd', p, z)",
        heads(),
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_stores_no_scores_in_either_pass(compile_op, name):
    op = compile_op(*ATTENTION[name], backward=True)
    assert not op.library_calls
    assert largest_stored(op) <= 2 * 400 * 40
    op.check()


def test_what_all_values_have_in_common_does_not_reach_the_gradient_of_the_queries(compile_op):
    op = compile_op("(x @ y.mT).float().softmax(-1).to(x.dtype) @ z", heads(keys=5, dtype="bfloat16"), backward=True)
    x, y, z = op.problem.inputs()
    x, z = (x / 4).requires_grad_(), torch.full_like(z, 64)
    with interpreter.install():
        op.models()[1](x, y.requires_grad_(), z.requires_grad_()).sum().backward()
    assert x.grad.abs().max() < 0.01  # 0 exactly, from terms of 1,536


def test_the_gradients_of_keys_and_values_share_their_scores(compile_op):
    op = compile_op(*ATTENTION["causal in bfloat16"], backward=True)
    assert sorted(len(kernel.chains) for kernel in op.kernels() if kernel.chains) == [1, 1, 2]
    op.check(inputs=[torch.randn(1, 3, length, 24).bfloat16() for length in (131, 517, 517)])


@pytest.mark.parametrize(
    ("name", "bounds"),
    [("causal", (0, 1)), ("a window", (1, 1)), ("a triangle", (0, 1)), ("a band", (1, 1)), ("unequal heads", (0, 0))],
)
def test_a_mask_that_is_linear_in_the_key_bounds_the_loop(compile_op, name, bounds):
    (kernel,) = (kernel for kernel in compile_op(*ATTENTION[name]).kernels() if kernel.chains)
    keys = key_range(kernel.chains)
    assert (len(keys.lower), len(keys.upper)) == bounds


@pytest.mark.parametrize("keys", [100, 1100])
def test_decoding_reads_nothing_behind_a_sequence(compile_op, keys):
    op = compile_op(
        "m = torch.arange(y.shape[2]) >= z[:, None, None, None]; (x @ y.mT).masked_fill(m, -math.inf).softmax(-1) @ y",
        f"R(4, 2, 3, 16), R(4, 2, {keys}, 16), torch.tensor([1, 37, {keys}, 2**40])",
    )
    reference, new = op.models()
    queries, cache, lengths = op.problem.inputs()
    wanted = reference(queries, cache, lengths)
    cache[0, :, 1:] = cache[1, :, 37:] = torch.nan
    torch.testing.assert_close(op.run(new, queries, cache, lengths), wanted)
    op.check(inputs=[queries, cache.nan_to_num(), torch.tensor([0, -5, keys - 1, -(2**40)])])


@pytest.mark.parametrize("rows", [":5", "7:", "torch.arange(x.shape[2]) // 2"])
def test_the_statistics_are_whole_when_only_some_rows_are_used(compile_op, rows):
    compile_op(f"{SDPA}(x.detach(), y.detach(), z)[:, :, {rows}] * 2", heads(40, 40), backward=True).check()


@pytest.mark.parametrize("backward", [False, True])
def test_the_weights_may_be_returned_too(compile_op, backward):
    compile_op("p = (x @ y.mT / 5).softmax(-1); p @ z, p", heads(40, 140), backward=backward).check()


def test_a_score_may_add_two_matmuls(compile_op):
    op = compile_op(
        "(x[..., :32] @ y.mT + x[..., 32:] @ z.mT).softmax(-1) @ y", "R(2, 20, 40), R(2, 90, 32), R(2, 90, 8)"
    )
    assert [len(kernel.dots) for kernel in op.kernels() if kernel.chains] == [2]
    op.check()


def test_matmuls_chain_without_a_softmax_unless_the_plan_says_otherwise(compile_op):
    op = compile_op("(x @ y).relu() @ z", "R(8200, 16), R(16, 70), R(70, 16)")
    assert largest_stored(op) == 8200 * 16
    op.check(inputs=[torch.randn(150, 16), torch.randn(16, 70), torch.randn(70, 16)])
    assert not any(kernel.chains for kernel in op.kernels(Structure(chains=False)))


@pytest.mark.parametrize("name", ["causal", "written out"])
def test_gradients_without_chains(compile_op, name):
    compile_op(f"x = x * 2; {ATTENTION[name][0]}", heads(40, 40), backward=True).check(Plan(Structure(chains=False)))


def test_a_mask_with_a_gradient_stays_with_pytorch(compile_op):
    op = compile_op(f"{SDPA}(x * 2, y, y, attn_mask=z)", "R(2, 2, 20, 16), R(2, 2, 30, 16), R(20, 30)", backward=True)
    assert "scaled_dot_product_attention" in op.library_calls
    op.check()


def test_a_page_table_takes_no_room_from_the_keys(compile_op):
    forward = f"k = y[z].flatten(1, 2)[:, None]; {SDPA}(x, k, k)"
    op = compile_op(forward, "R(2, 1, 4, 128).bfloat16(), R(64, 16, 128).bfloat16(), torch.randint(64, (2, 16))")
    ((key, kernel),) = ((key, x) for key, x in op.builder.kernels(Structure()).items() if x.chains)
    schedule = op.builder.build(Plan()).schedules[key]
    assert op.builder.backend.is_valid(kernel, schedule) and schedule.num_stages == 3


def test_no_wgmma_is_serialised(compile_op):
    op = compile_op(f"{SDPA}(x, y, z, is_causal=True)", heads(8192, 8192, 2, 64, 64, "bfloat16"), backward=True)
    launches, target, inputs = [], load_target("h100"), [x.requires_grad_() for x in op.problem.inputs()]
    with (
        patch.object(torch.Tensor, "is_cuda", True),
        fake_gpu(target),
        compiling_only(target, True, launches.append, len),
    ):
        out = op.models()[1](*inputs)
        out.backward(torch.ones_like(out))
    codes = [sass.read_cubin(launch.cubin) for launch in launches if "tt.dot" in launch.ttir]
    assert [code.serialised_wgmma for code in codes] == [0, 0, 0]


def test_heads_that_are_repeated_by_a_copy_and_counted_by_a_division(compile_text):
    op = compile_text(
        """
        class Model(nn.Module):
            head = 16

            def forward(self, q, k, v):
                q, k, v = (x.view(*x.shape[:2], -1, self.head).transpose(1, 2) for x in (q, k, v))
                k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
                return (q @ k.mT / 4).tanh().softmax(-1) @ v

        def get_inputs():
            return [torch.randn(3, 70, heads * 16).requires_grad_() for heads in (6, 3, 3)]
        """,
        backward=True,
    )
    assert largest_stored(op) <= 3 * 70 * 6 * 16
    op.check(tolerance=1e-4)
    op.check(inputs=[torch.randn(2, 21, heads * 16).requires_grad_() for heads in (10, 5, 5)], tolerance=1e-4)

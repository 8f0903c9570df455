"""A wide matmul that is only reduced runs in chunks of rows, in both passes."""

import re

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure

CHUNKED = Structure(chunks_from=1000)
ROWS, VOCAB = 70, 150
HEAD, WITH_BIAS = f"nn.Linear(24, {VOCAB}, bias=False)", f"nn.Linear(24, {VOCAB})"
FLAT = f"R({ROWS}, 24), I(0, {VOCAB}, ({ROWS},))"
BATCHED = f"R(2, {ROWS // 2}, 24), I(0, {VOCAB}, (2, {ROWS // 2}))"
DISTIL = (
    "F.kl_div((self.layer(x) / 2).log_softmax(-1), (y @ z.detach().mT).softmax(-1).detach(), reduction='batchmean')"
)
LOSSES = {
    "cross-entropy": ("F.cross_entropy(self.layer(x), y)", FLAT, HEAD),
    "bfloat16": (
        "F.cross_entropy(self.layer(x).float(), y, ignore_index=3)",
        FLAT.replace("24)", "24).bfloat16()"),
        f"{HEAD}.bfloat16()",
    ),
    "float16": ("F.cross_entropy(self.layer(x).float(), y)", FLAT.replace("24)", "24).half()"), f"{HEAD}.half()"),
    "a bias, a cap and smoothing": (
        "F.cross_entropy(3 * (self.layer(x) / 3).tanh(), y, label_smoothing=0.1, reduction='sum')",
        FLAT,
        WITH_BIAS,
    ),
    "a batch after a norm": (
        "F.cross_entropy(self.layer(F.rms_norm(x, (24,))).flatten(0, 1), y.flatten())",
        BATCHED,
        HEAD,
    ),
    "shifted, as Hugging Face does it": (
        "s = self.layer(x).float(); t = s[..., :-1, :].contiguous(); "
        "F.cross_entropy(t.view(-1, s.shape[-1]), y[..., 1:].contiguous().view(-1))",
        BATCHED,
        HEAD,
    ),
    "a z-loss": ("s = self.layer(x); F.cross_entropy(s, y) + s.logsumexp(-1).square().mean() / 10", FLAT, HEAD),
    "a root of the loss": ("F.cross_entropy(self.layer(x), y).sqrt()", FLAT, HEAD),
    "log-probabilities": ("self.layer(x).log_softmax(-1).gather(-1, y[..., None])", BATCHED, WITH_BIAS),
    "distillation": (DISTIL, f"R({ROWS}, 24), R({ROWS}, 32), R({VOCAB}, 32) / 4", HEAD),
}


def largest_whole(op):
    """Of the tensors that kernels write, but for those that a loop makes anew for each chunk."""
    (steps,) = op.builder.steps(CHUNKED)
    chunks = {x for loop in steps.loops for kernel in loop.kernels for x in kernel.outputs if x not in loop.whole}
    return max(x.numel.hint for kernel in steps.kernels for x in kernel.outputs if x not in chunks)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_are_never_whole(compile_op, name, backward):
    op = compile_op(*LOSSES[name], backward=backward)
    assert largest_whole(op) <= 32 * VOCAB < ROWS * VOCAB
    op.check(Plan(CHUNKED))


@pytest.mark.parametrize("rows", [1, 3, 2100])
def test_any_number_of_rows(compile_op, rows):
    op = compile_op(*LOSSES["cross-entropy"], backward=True)
    op.check(Plan(CHUNKED), [torch.randn(rows, 24), torch.randint(0, VOCAB, (rows,))])


def test_a_scalar_loss_takes_three_matmuls_and_one_without_gradients(compile_op):
    op = compile_op(*LOSSES["bfloat16"], backward=True)
    assert sum(len(kernel.dots) for kernel in op.kernels(CHUNKED)) == 3
    assert "if torch_is_grad_enabled:" in op.source(Plan(CHUNKED))
    reference, new = op.models(Plan(CHUNKED))
    inputs = op.problem.inputs()
    torch.testing.assert_close(op.run(new, *inputs), reference(*inputs), atol=0.02, rtol=0)


def test_logits_that_are_returned_stay_whole(compile_op):
    op = compile_op("s = self.layer(x); F.cross_entropy(s, y), s", FLAT, HEAD, backward=True)
    assert not op.builder.steps(CHUNKED)[0].loops
    op.check(Plan(CHUNKED))


def test_a_chunk_is_not_compiled_for_its_own_start_or_size(compile_op):
    source = compile_op(*LOSSES["cross-entropy"]).source(Plan(CHUNKED))
    assert re.search(r"^def \w+_kernel\([^)]*\bstart\b", source, re.MULTILINE)
    assert not re.search(r"\b(start|chunk): tl.constexpr", source)

"""Values at which a kernel could differ from PyTorch although random inputs agree."""

import math
from unittest.mock import patch

import pytest
import torch
import torch._inductor.config
from torch.utils._pytree import tree_leaves

from kernelpro.compiler.ir.plan import Structure
from kernelpro.compiler.lower.context import RULES
from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only
from kernelpro.profilers.readers import ttir
from kernelpro.sandbox import interpreter

HALF = "R(16, 64).bfloat16(), R(16, 64).bfloat16()"
SPECIAL = "torch.tensor([0.0, -0.0, 1, -1, 7.5, -0.3, math.inf, -math.inf, math.nan])"
PAIRS = f"{SPECIAL}[:, None], {SPECIAL}"
EXACT = {
    "sentinel": ("x == -10000.0, x >= 0.3, x < 1e-3", "torch.tensor([-10000.0, 0.3, 1e-3, 5]).bfloat16()"),
    "sentinel fp16": ("x.ne(0.1), x > 1e5", "torch.tensor([0.1, 0.2, math.inf]).half()"),
    "sentinel argument": ("x == y", "torch.tensor([-10000.0, 3]).bfloat16(), -10000.0"),
    "sentinel tensor": (
        "x == y, x == z",
        "torch.tensor([257.0, 0.3]).bfloat16(), I(257, 258, (2,)), torch.tensor(0.3)",
    ),
    "sentinel fp64": ("x == 0.1, x > 1e-60", "torch.tensor([0.1, 1e-50], dtype=torch.float64)"),
    "out of range": ("x > 1e-60, x < 1e60, x == 1e60", SPECIAL),
    "wrapped scalar": ("x == -1, x + 300, x < 256", "torch.arange(256).byte()"),
    "selected constants": ("x.masked_fill(y > 0, -1e4).float() * 3, torch.full_like(x, 0.3).float() * 9", HALF),
    "returns its input": ("h = x * 2; F.dropout(h, 0.0).relu_(); torch.atleast_2d(h).real.add_(1); h + x", "R(4, 8)"),
    "own maximum": ("h = x * y; (h == h.amax()).sum(), h == h.amax(-1, True)", HALF),
    "chain before a comparison": ("(x * y + x).float() > y * 0.5", "R(64, 256).bfloat16(), R(64, 256).bfloat16()"),
    "ties": ("(x * 0.01 + 3).argmax(-1), (x * 0.01 + 3).min(-1).indices", HALF),
    "quantised": ("(x * 37.3).round(), (x / y).floor(), (x * 50).to(torch.int32), (x * 9) % 0.3", HALF),
    "overflow": ("(x * x).isinf()", "R(16, 64).half() * 300"),
    "arange": ("x + torch.arange(0, 64 * 10**8, 10**8), x + torch.arange(2**31 - 9, 2**31 + 55)", "I(9, (64,))"),
    "division": ("x // y, x.div(y, rounding_mode='trunc'), x % y, x.fmod(y)", PAIRS),
    "logsumexp": ("torch.stack(torch.broadcast_tensors(x, y), -1).logsumexp(-1).round()", PAIRS),
    "division by a count": ("x // y", f"{SPECIAL}[:, None], torch.arange(-2, 3)"),
    "signed zeros": ("-x, 1 / -x, x.masked_fill(y > 0, -0.0), x * -0.0, F.pad(y, (1, 1), value=-0.0)", PAIRS),
    "shifts": ("x << y, x >> y, x << 64, x.byte() >> y.byte()", "I(-99, 99, (9, 1)), torch.arange(-2, 70)"),
    "circular": ("[F.pad(x, p, 'circular') * 2 for p in [(2, -1), (-3, 2), (-1, -2), (1, 2)]]", "R(2, 3, 9)"),
    "cropping": ("[F.pad(x, p, m) * 2 for p in [(2, -1), (-3, 2)] for m in ('reflect', 'replicate')]", "R(2, 3, 9)"),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_result_is_pytorchs(compile_op, name):
    compiled = compile_op(*EXACT[name])
    (reference, new), inputs = compiled.models(), compiled.problem.inputs()
    assert not compiled.library_calls
    for got, wanted in zip(tree_leaves(compiled.run(new, *inputs)), tree_leaves(reference(*inputs)), strict=True):
        torch.testing.assert_close(got, wanted, atol=0, rtol=0, equal_nan=True)
        assert torch.equal(got[got == 0].signbit(), wanted[wanted == 0].signbit())


def test_division_is_correctly_rounded_only_where_a_last_bit_decides(compile_op):
    assert "div_rn" in compile_op("(x / y).floor()", "R(64), R(64)").source()
    assert "div_rn" not in compile_op("(x / y).tanh()", "R(64), R(64)").source()


ROWS, LABELS = "R(9, 12), torch.arange(5)", "R(5, 9), torch.arange(5)"
INDEXED = {
    "embedding": ("F.embedding(y, x) * 2", ROWS),
    "index": ("x[y] * 2", ROWS),
    "index_select": ("x.index_select(0, y) * 2", ROWS),
    "gather": ("x.gather(1, y[:, None]) * 2", LABELS),
    "one_hot": ("F.one_hot(y, 9) * x", LABELS),
    "cross_entropy": ("F.cross_entropy(x, y)", LABELS),
    "nll_loss": ("F.nll_loss(x, y, reduction='none')", LABELS),
    "assignment": ("x[y] = x.new_ones(12); x", ROWS),
    "index_add": ("x.index_add_(0, y, x.new_ones(5, 12))", ROWS),
    "index_copy": ("x.index_copy(0, y, x.new_ones(5, 12))", ROWS),
    "scatter": ("x.scatter_(1, y[:, None], 2.0)", LABELS),
    "sliced away": ("F.embedding(y, x)[-1] * 2", ROWS),
    "joined": ("torch.cat([x[y], x[y + 1]]) * 2", ROWS),
    "padded": ("F.pad(x[y], (1, 1, 2, 2)) * 2", ROWS),
    "in a product": ("F.embedding(y, x) @ x.T", ROWS),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_is_an_error_and_writes_nothing(compile_op, name):
    compiled = compile_op(*INDEXED[name])
    assert not compiled.library_calls
    compiled.check()
    (_, new), (x, y) = compiled.models(), compiled.problem.inputs()
    before = x.clone()
    for y[1] in (9, -10, 2**32 + 1):
        with pytest.raises(interpreter.FailedAssertion, match="index out of range"):
            compiled.run(new, x, y)
        assert torch.equal(x, before)


def test_the_assertion_is_compiled_without_triton_debug_and_is_the_only_one(compile_op, monkeypatch):
    monkeypatch.delenv("TRITON_DEBUG", raising=False)
    compiled, launches = compile_op(*INDEXED["embedding"]), []
    target = load_target("h100")
    with (
        torch.no_grad(),
        interpreter.install(),
        fake_gpu(target),
        compiling_only(target, False, launches.append, lambda launch: 0),
    ):
        compiled.models()[1](*compiled.problem.inputs())
    assert [launch.ttir.count("tt.assert") for launch in launches] == [1]


@pytest.mark.parametrize(
    ("forward", "width"),
    [
        ("(x * y).softmax(-1)", 64),
        ("(x * y).log_softmax(-1)", 40000),
        ("s = x * y; s - s.amax(-1, keepdim=True)", 64),
        ("F.scaled_dot_product_attention(x[None], x[None], x[None], scale=y)", 32),
    ],
)
def test_a_maximum_is_not_subtracted_from_an_unrounded_product(compile_op, forward, width):
    """The interpreter rounds every product, so only the compiled code shows it."""
    compiled, launches, target = compile_op(forward, f"R(1024, {width}), 0.3"), [], load_target("h100")
    on_gpu = patch.object(torch.Tensor, "is_cuda", True)
    with torch.no_grad(), on_gpu, fake_gpu(target), compiling_only(target, False, launches.append, len):
        compiled.models()[1](*compiled.problem.inputs())
    made = {value: op for launch in launches for op in ttir.parse(launch.ttir).walk() for value in op.results}
    minuends = [made.get(op.operands[0]) for op in made.values() if op.name == "arith.subf"]
    assert not any(op and op.name == "arith.mulf" for op in minuends)
    assert any("__nv_fsub_rn" in op.text for op in made.values())


@pytest.mark.parametrize("backward", [False, True])
def test_the_ops_own_assertion_is_kept(compile_op, backward):
    compiled = compile_op("torch._assert_async(x.amax() < 100); x.tanh() * 2", "R(9, 12)", backward=backward)
    compiled.check()
    with pytest.raises(RuntimeError, match="Expected Tensor with single nonzero"):
        compiled.run(compiled.models()[1], torch.full((9, 12), 200.0))


@pytest.mark.parametrize("argument", [0, 1])
def test_a_probability_out_of_range_is_an_error(compile_op, argument):
    compiled = compile_op("F.binary_cross_entropy(x, y)", "torch.rand(9, 12), torch.rand(9, 12)")
    assert not compiled.library_calls
    compiled.check()
    inputs = compiled.problem.inputs()
    inputs[argument][3, 3] = 1.5
    with pytest.raises(interpreter.FailedAssertion, match="outside"):
        compiled.run(compiled.models()[1], *inputs)


def test_a_cast_to_e5m2_overflows_to_infinity(compile_op):
    assert compile_op("(x * 1e5).to(torch.float8_e5m2).float() * 2", "R(9, 12)").check().isinf().any()


def test_indices_that_the_op_clamps_need_no_assertion(compile_op):
    assert "device_assert" not in compile_op("F.embedding(y.clamp(0, x.shape[0] - 1), x)", ROWS).source()
    assert "device_assert" in compile_op("F.embedding(y.clamp(0, x.shape[0]), x)", ROWS).source()


def test_ignored_labels_and_indices_from_the_end_are_no_error(compile_op):
    compile_op("F.cross_entropy(x, y), x[:, y.clamp(min=-9)]", "R(3, 9), torch.tensor([2, -100, 8])").check()


LONG = {
    "pointwise": "functools.reduce(lambda h, _: h.sin() + 0.1, range(250), x)",
    "in place": "functools.reduce(lambda h, _: h.mul_(0.9).add_(0.1), range(170), x * 2)",
    "views": "functools.reduce(lambda h, _: h.T[None][0], range(120), x) * 2",
    "sum": "sum(y)",
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_chain_gets_kernels(compile_op, name):
    compiled = compile_op(f"import functools; {LONG[name]}", "R(3, 9), [R(3, 9) for _ in range(200)]")
    assert not compiled.library_calls
    compiled.check()


def test_an_embedding_that_renormalises_its_table(compile_op):
    compiled = compile_op("self.layer(x).tanh()", "I(50, (4, 9))", "nn.Embedding(50, 16, max_norm=1.0)")
    assert compiled.library_calls == ("embedding_renorm_",)
    compiled.check()


def test_an_op_whose_rule_fails_stays_a_pytorch_call(compile_op, monkeypatch):
    monkeypatch.setitem(RULES, "flip", lambda c, x, dims: math.sqrt(x))
    compiled = compile_op("x.flip(0).tanh()", "R(4, 9)")
    assert compiled.library_calls == ("flip",)
    compiled.check()


def test_a_failure_after_lowering_is_a_fallback_and_no_traceback(compile_op, monkeypatch):
    monkeypatch.setattr("kernelpro.compiler.build.fuse", lambda *args: 1 / 0)
    builder = compile_op("x.tanh()", "R(4, 9)").builder
    assert not builder.kernels(Structure()) and "ZeroDivisionError" in builder.fallback_reasons[0]


@pytest.mark.gpu
@torch._inductor.config.patch(compile_threads=1)
def test_a_kernel_with_an_assertion_is_launched_replayed_and_taken_by_torch_compile(compile_op):
    compiled = compile_op(*INDEXED["embedding"])
    (reference, new), inputs = compiled.models(), compiled.problem.inputs("cuda")
    with torch.no_grad():
        for _ in range(4):
            assert torch.equal(new(*inputs), reference(*inputs))
        assert torch.compile(new, fullgraph=True)(*inputs).shape == (5, 12)

"""Kernels run under autocast exactly when they compute what the op then computes."""

import sys
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

from kernelpro.compiler.candidates import Compiler
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.records import Terms
from kernelpro.sandbox import interpreter

BF16, FP16 = torch.bfloat16, torch.float16
HALF, FULL = "R(4, 9, 16).bfloat16()", "R(4, 9, 16)"
RMS_NORM = "h = x.float(); (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * 2"
ATTENTION = "h = self.layer(x)[:, None]; F.scaled_dot_product_attention(h, h, h).transpose(2, 3).contiguous() + 1"
LINEAR = "nn.Linear(16, 16)"
EVERY = {(device, dtype) for device in ("cuda", "cpu") for dtype in (BF16, FP16)}
ON_CPU, IN_BF16 = {("cpu", BF16), ("cpu", FP16)}, {("cuda", BF16), ("cpu", BF16)}
UNCHANGED_BY = [
    (EVERY, RMS_NORM, HALF),
    (EVERY, "x.softmax(-1) + F.layer_norm(x, [16])", FULL),
    (IN_BF16, "F.silu(self.layer(x)) * x", HALF, f"{LINEAR}.bfloat16()"),
    (IN_BF16, ATTENTION, HALF, f"{LINEAR}.bfloat16()"),
    (ON_CPU, "x.softmax(-1)", HALF),
    (ON_CPU, "F.normalize(x)", HALF),
    (ON_CPU, "x * (2 if torch.is_autocast_enabled() else 3)", FULL),
    (set(), "self.layer(x).relu()", FULL, LINEAR),
    (set(), "F.cross_entropy(x[0], y)", f"{HALF}, I(0, 16, (9,))"),  # CUDA's casts inside it
    (set(), "torch.matrix_exp(x[..., :9]) + 1", FULL),  # its kernel calls matmul
    (set(), "F.affine_grid(x[:, :2, :3], [4, 3, 8, 8], True) + 1", FULL),
    (set(), "torch.linalg.pinv(x) + 1", FULL),
    (EVERY, "x / x.max() * x.new_tensor(2.0) + torch.tensor([1.0], device=x.device)", HALF),
    (set(), "self.layer(x)[0] + 1", FULL, "nn.LSTM(16, 16)"),
]


def step(model, inputs, dtype, backward_too=False):
    """The results of a call under autocast, and whether the kernels gave them."""
    device = inputs[0].device.type
    inputs = [x.detach().requires_grad_(x.is_floating_point() and torch.is_grad_enabled()) for x in inputs]
    with warnings.catch_warnings(record=True, action="always") as said:
        with torch.autocast(device, dtype, enabled=dtype is not None):
            found = [model(*inputs)]
        if found[0].requires_grad:
            sources = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
            seed = torch.arange(found[0].numel(), device=device).sin().view_as(found[0]).to(found[0].dtype)
            with torch.autocast(device, FP16, enabled=backward_too):
                found += torch.autograd.grad(found[0], sources, seed)
    return found, not any("do not cover" in str(warning.message) for warning in said)


def runs_kernels(reference, new, inputs, dtype, backward_too=False):
    """Whichever runs, the results must be eager's."""
    (ours, ran), (theirs, _) = step(new, inputs, dtype, backward_too), step(reference, inputs, dtype)
    for mine, right in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        torch.testing.assert_close(mine, right, rtol=0, atol=0.03 * right.abs().max().item())
    return ran


@pytest.mark.parametrize("case", UNCHANGED_BY, ids=lambda case: case[1][:40])
def test_kernels_run_under_the_autocasts_that_change_nothing(compile_op, case):
    unchanged_by, compiled = case[0], compile_op(*case[1:])
    assert set(compiled.builder.capture.graphs[0].autocasts) == {None, *unchanged_by}
    models, inputs = compiled.models(), compiled.problem.inputs()
    with interpreter.install(), torch.no_grad():
        for dtype in (None, BF16, FP16) if unchanged_by else ():
            assert runs_kernels(*models, inputs, dtype) == (dtype is None or ("cpu", dtype) in unchanged_by)


def test_a_custom_op_may_be_changed_by_autocast_unseen(compile_text):
    compiled = compile_text("""
        @torch.library.custom_op("autocast_test::square", mutates_args=())
        def square(x: torch.Tensor) -> torch.Tensor:
            return x @ x

        square.register_fake(torch.empty_like)

        def forward(x):
            return square(x) + 1

        def get_inputs():
            return [torch.randn(9, 9)]
    """)
    with interpreter.install(), torch.no_grad():
        assert not runs_kernels(*compiled.models(), compiled.problem.inputs(), BF16)


def test_the_pytorch_calls_of_both_passes_ignore_the_callers_autocast(compile_text):
    compiled = compile_text(
        """
        def forward(x, y):
            with torch.autocast(x.device.type, enabled=False):
                return (x.sin() @ y).tanh()

        def get_inputs():
            return [torch.randn(9, 16), torch.randn(16, 20)]
        """,
        backward=True,
    )
    reference, new = compiled.models(Plan(Structure(library=frozenset(compiled.builder.matmuls()))))
    with interpreter.install():
        ours, ran = step(new, compiled.problem.inputs(), BF16, backward_too=True)
    assert ran
    torch.testing.assert_close(ours, step(reference, compiled.problem.inputs(), None)[0])


def test_a_release_with_other_rules_runs_the_original(compile_op, monkeypatch):
    compiled = compile_op("F.silu(x) * 2", HALF)
    reference, new = compiled.models()
    monkeypatch.setattr(sys.modules[type(new).__module__], "has_autocast_rule", lambda op, device: op == "aten::silu")
    with interpreter.install(), torch.no_grad():
        assert [runs_kernels(reference, new, compiled.problem.inputs(), x) for x in (None, BF16)] == [True, False]


@pytest.mark.parametrize(("name", "dtype", "other"), [("bf16", BF16, FP16), ("fp16", FP16, BF16)])
def test_an_op_captured_under_autocast_runs_only_under_it(compile_op, name, dtype, other):
    compiled = compile_op(f"x = F.layer_norm(x, [16]); {ATTENTION}", FULL, LINEAR, backward=True, autocast=name)
    assert set(compiled.builder.capture.graphs[0].autocasts) == {("cuda", dtype), ("cpu", dtype)}
    models = compiled.models()
    with interpreter.install():
        assert [runs_kernels(*models, [torch.randn(3, 7, 16)], x) for x in (dtype, other, None)] == [True, False, False]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, it is captured there")
def test_the_cpus_graph_does_not_claim_a_gpu_whose_autocast_differs(compile_op):
    compiled = compile_op("self.layer(x).softmax(-1)", FULL, LINEAR, autocast="bf16")
    assert compiled.builder.capture.graphs[0].autocasts == (("cpu", BF16),)
    notes = Compiler(compiled.problem, (compiled.problem,), load_target("h100"), Terms()).notes
    assert [note.severity for note in notes if note.rule == "autocast"] == ["warning"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, it is captured there")
@pytest.mark.parametrize(("last", "is_the_same"), [("relu()", True), ("softmax(-1)", False)])
def test_an_autocast_inside_the_op_must_do_the_same_on_a_gpu(compile_text, last, is_the_same):
    compiled = compile_text(f"""
        def forward(x):
            with torch.autocast(x.device.type, dtype=torch.bfloat16):
                return (x @ x).{last}

        def get_inputs():
            return [torch.randn(9, 9)]
    """)
    assert bool(compiled.builder.build(Plan())) == is_the_same


def test_submodules_are_covered_by_themselves(compile_op):
    layers = "nn.ModuleList([nn.Sequential(nn.SiLU(), nn.Tanh()), nn.Sequential(nn.Linear(16, 16), nn.Tanh())])"
    compiled = compile_op("self.layer[1](self.layer[0](x)) if x.sum() < 1e9 else x", FULL, layers)
    assert [set(graph.autocasts) for graph in compiled.builder.capture.graphs] == [{None, *EVERY}, {None}]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        ("self.layer(x).pow(2).sum(-1)", FULL, LINEAR),
        ("F.cross_entropy(self.layer(x).flatten(0, 1), y)", f"{FULL}, I(0, 16, (36,))", LINEAR),
        (ATTENTION, FULL, LINEAR),
    ],
    ids=lambda case: case[0][:20],
)
def test_an_op_captured_under_cudas_autocast(compile_op, case):
    compiled = compile_op(*case, backward=True, autocast="bf16")
    models, inputs = [model.cuda() for model in compiled.models()], compiled.problem.inputs("cuda")
    smaller = [x[: len(x) // 4 * 3] for x in inputs]
    calls = [(inputs, BF16), (inputs, BF16), (inputs, FP16), (inputs, None), (smaller, BF16)]
    assert [runs_kernels(*models, *call) for call in calls] == [True, True, False, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("case", UNCHANGED_BY[:6], ids=lambda case: case[1][:40])
def test_cudas_autocast_is_told_from_the_cpus(compile_op, case):
    unchanged_by, compiled = case[0], compile_op(*case[1:])
    models, inputs = [model.cuda() for model in compiled.models()], compiled.problem.inputs("cuda")
    with torch.no_grad():
        for dtype in (BF16, BF16, FP16):
            assert runs_kernels(*models, inputs, dtype) == (("cuda", dtype) in unchanged_by)

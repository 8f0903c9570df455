"""The emitted file as its user meets it: other sizes, other scalars, and calls that it has to pass on."""

import ast
import copy
import subprocess
import sys

import pytest
import torch

from kernelpro.compiler import MOVES, Compiler
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.records import Node, Terms, Verdict
from kernelpro.sandbox import interpreter

SCALED = """
    class Model(nn.Module):
        def __init__(self, width, eps=1e-3, kind="gelu"):
            super().__init__()
            self.weight, self.eps, self.kind = nn.Parameter(torch.ones(width)), eps, kind

        def forward(self, x, step, residual=None):
            x = x if residual is None else x + residual
            heads = x.view(x.shape[0], -1, 4) / math.sqrt(x.shape[-1]) * (1 - 0.9**step)
            y = (heads / (heads.norm(dim=-1, keepdim=True) + self.eps)).flatten(1) * self.weight
            return {"y": F.gelu(y) if self.kind == "gelu" else y, "rows": x.shape[0]}

    def get_inputs():
        return [torch.randn(9, 16), 3]

    def get_init_inputs():
        return [16]
"""


def falls_back(model, *inputs):
    with interpreter.install(), pytest.warns(UserWarning, match="do not cover"):
        return model(*inputs)


def test_other_sizes_strides_and_scalars_use_the_kernels(compile_text):
    compiled = compile_text(SCALED)
    for inputs in ([torch.randn(1, 16), 1], [torch.randn(16, 50).T, 40]):
        assert compiled.check(inputs=inputs)["rows"] == len(inputs[0])
    reference, new = compiled.models()
    reference, new, x = type(reference)(24, eps=0.5), type(new)(24, eps=0.5), torch.randn(5, 24)
    torch.testing.assert_close(compiled.run(new, x, 2), reference(x, 2))


def test_calls_that_are_not_covered_get_the_original_and_a_warning(compile_text):
    reference, new = compile_text(SCALED).models()
    x = torch.randn(9, 16)
    with torch.no_grad():
        torch.testing.assert_close(falls_back(new, x, 3, x), reference(x, 3, x))
        torch.testing.assert_close(falls_back(new, x.half(), 3), reference(x.half(), 3))
        assert falls_back(new, x[:, :1].expand(9, 16).reshape(9, 2, 8), 3)["y"].shape == (9, 16)
        new.kind = reference.kind = "none"
        torch.testing.assert_close(falls_back(new, x, 3), reference(x, 3))
    new.kind = "gelu"
    assert falls_back(new, x, 3)["y"].requires_grad


def test_a_size_that_python_consumed_is_pinned(compile_op):
    compiled = compile_op("x * len(range(x.shape[1])) + int(x.shape[0] ** 0.5) * 0", "R(9, 16)")
    reference, new = compiled.models()
    x = torch.randn(9, 20)
    with torch.no_grad():
        torch.testing.assert_close(falls_back(new, x), reference(x))
    compiled.check()


def test_a_size_is_followed_through_int_and_float(compile_op):
    windows = "x.view(-1, 4).softmax(1)"
    body = f"{windows}.view(int({windows}.shape[0] / (x.shape[1] / 4)), -1) / float(x.shape[0]) + int(len(x) ** 0.5)"
    compiled = compile_op(body, "R(9, 16)")
    compiled.check(inputs=[torch.randn(21, 24)])


def test_int_stays_a_type_where_it_is_not_only_called(compile_op):
    compile_op("x.int() * int(x.shape[0] / 2) + x.to(int) * isinstance(x.shape[0], int)", "R(9, 16)").check()


def test_a_size_is_pinned_where_floats_round_it_down(compile_op):
    """1 / 49 * 49 is just under 1."""
    compiled = compile_op("x[: int(1 / x.shape[0] * x.shape[0] * 2)] * 2", "R(16, 16)")
    reference, new = compiled.models()
    x = torch.randn(49, 16)
    assert falls_back(new, x).shape == reference(x).shape == (1, 16)


def test_an_op_that_would_freeze_a_size_stays_in_pytorch(compile_op):
    compiled = compile_op("x * torch.linspace(0, 1, x.shape[1])", "R(9, 16)")
    assert compiled.library_calls == ("linspace",)
    compiled.check(inputs=[torch.randn(9, 21)])


def test_frozen_weights_are_packed_again_after_a_load(compile_op):
    compiled = compile_op("self.layer(x)", "R(2, 16, 5, 5)", "nn.Conv2d(16, 4, 3)", Terms(frozen_weights=True))
    reference, new = compiled.models()
    x = torch.randn(2, 16, 5, 5)
    compiled.run(new, x)
    packed = new.frozen
    compiled.run(new, x)
    assert new.frozen is packed
    reference.layer.reset_parameters()
    new.load_state_dict(reference.state_dict())
    torch.testing.assert_close(compiled.run(copy.deepcopy(new), x), reference(x), atol=1e-2, rtol=0)


def test_dropout_keeps_its_rate_and_is_off_in_eval_mode(compile_op):
    compiled = compile_op("self.layer(x)", "R(100, 100)", "nn.Dropout(0.25)")
    new, x = compiled.models()[1], torch.ones(100, 100)
    first, second = compiled.run(new, x), compiled.run(new, x)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert not first.equal(second)
    assert compiled.run(new.eval(), x).equal(x)


def test_offsets_are_64_bit_only_where_they_must_be(compile_op):
    assert "tl.cast(col, tl.int64)" not in compile_op("x.sum(0)", "R(2**15, 2**15)").source()
    wide = compile_op("x.sum(0)", "R(2**16, 2**16)")
    assert "tl.cast(col, tl.int64)" in wide.source()
    wide.check(inputs=[torch.randn(70, 33)])


def test_submodules_are_optimised_around_data_dependent_control_flow(compile_text):
    compiled = compile_text("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.before, self.after = nn.LayerNorm(12), nn.Sequential(nn.Linear(12, 9), nn.GELU())

            def forward(self, x):
                x = self.before(x)
                if x.max() > 1:
                    x = x / 2
                return self.after(x)

        def get_inputs():
            return [torch.randn(9, 12)]
    """)
    (note,) = Compiler(compiled.problem, (compiled.problem,), load_target("h100"), Terms()).notes
    assert "op.py, line 14" in note.message and "before, after" in note.message
    compiled.check()


def test_the_file_stands_alone(fixtures, tmp_path):
    problem = load_problem(fixtures / "ops" / "rope_position_ids.py")
    (seed,) = Compiler(problem, (problem,), load_target("h100"), Terms()).seeds()
    nodes = [node for node in ast.walk(ast.parse(seed.source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in nodes}
    assert modules - sys.stdlib_module_names == {"torch", "triton"}
    (tmp_path / "kernel.py").write_text(seed.source)
    script = "import torch, kernel; x = torch.ones(1, 2, 3, 8); kernel.ModelNew(8, 9)(x, x, torch.arange(3)[None])"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_expansion_never_repeats_and_ends(compile_op):
    problem = compile_op("x.softmax(1)", "R(64, 600)").problem
    compiler = Compiler(problem, reduced_problems(problem), load_target("h100"), Terms())
    history = [Node(0, None, compiler.seeds()[0], Verdict("accept"), moves=("more-warps",))]
    while candidate := compiler.expand(history[0], history):
        history.append(Node(len(history), 0, candidate, Verdict("accept")))
    assert history[1].candidate.move == "more-warps"
    assert 3 < len({node.candidate.source for node in history}) == len(history) <= len(MOVES) + 1


@pytest.mark.gpu
def test_a_cuda_graph_follows_inputs_and_weights_and_hands_out_no_buffer(compile_op):
    compiled = compile_op("self.layer(x).softmax(1).cumsum(0)", "R(9, 16)", "nn.Linear(16, 300)")
    reference, new = (model.cuda() for model in compiled.models(Plan(Structure(cuda_graph=True))))
    inputs = [torch.randn(9, 16, device="cuda") for _ in range(3)]
    with torch.no_grad():
        torch.testing.assert_close([new(x) for x in inputs], [reference(x) for x in inputs])
        new.layer.weight = reference.layer.weight = torch.nn.Parameter(torch.randn(300, 16, device="cuda"))
        torch.testing.assert_close(new(inputs[0]), reference(inputs[0]))


@pytest.mark.parametrize(
    "forward",
    ["x.view(-1, 64).softmax(1)", "x.reshape(len(x), -1, 4, 8).sum(2)", "F.glu(F.group_norm(x, 4), 1).view(-1, 2) + 1"],
)
def test_every_reduced_size_is_covered(compile_op, forward):
    compiled = compile_op(forward, "R(128, 256, 64)")
    for reduced in reduced_problems(compiled.problem):
        compiled.check(inputs=reduced.inputs())


def test_the_formula_tells_the_parts_of_a_tensor_apart(compile_op):
    source = compile_op("a, b = x.chunk(2, -1); F.silu(a) * b - x[:, :1]", "R(9, 32)").source()
    assert "silu(x[:, 0:]) * x[:, 16:]) - x[:, 0]" in source


def test_a_batch_of_one_is_said_to_be_fixed(compile_op):
    def notes(inputs):
        problem = compile_op("x.softmax(-1) + y", inputs).problem
        return [note.message for note in Compiler(problem, (problem,), load_target("h100"), Terms()).notes]

    assert "x is a batch of 1" in notes("R(1, 32), R(32)")[0]
    assert not notes("R(9, 32), R(1, 32)")


@pytest.mark.parametrize("setting", ["none", "ieee", "tf32"])
def test_the_callers_tf32_setting_is_left_as_it_was(compile_op, setting):
    compiled, flags = (
        compile_op("(x @ y).relu()", "R(9, 16), R(16, 20)", terms=Terms("tf32")),
        torch.backends.cuda.matmul,
    )
    before, flags.fp32_precision = flags.fp32_precision, setting
    try:
        compiled.check(Plan(Structure(library=frozenset(compiled.builder.matmuls()))), tolerance=1e-2)
        assert flags.fp32_precision == setting
    finally:
        flags.fp32_precision = before


def test_a_plan_keeps_its_own_conditions_whatever_was_built_since(compile_op):
    compiled = compile_op("F.scaled_dot_product_attention(x, y, z).flatten(1) * 2", ", ".join(["R(2, 3, 40, 32)"] * 3))
    plans = Plan(), Plan(Structure(library=frozenset(compiled.builder.matmuls())))
    generated, with_library = map(compiled.source, plans)
    assert list(map(compiled.source, plans)) == [generated, with_library]


def test_a_copy_that_has_the_name_of_its_source_is_described(compile_op):
    forward = "torch.cat([x, *(F.dropout(self.layer(x + step), 0.0) for step in range(9))], 1)"
    compiled = compile_op(forward, "R(2, 8, 6, 6)", "nn.Conv2d(8, 4, 3, padding=1, bias=False)")
    plan = Plan(Structure(library=frozenset(compiled.builder.matmuls())))
    assert "= conv2d" in compiled.source(plan)
    compiled.check(plan)


def test_kernels_that_read_only_weights_are_known_until_the_weights_are_frozen(compile_op):
    problem = compile_op("self.layer(x).relu()", "R(8, 32, 40, 40)", "nn.Conv2d(32, 64, 3)").problem
    live, frozen = (Compiler(problem, (problem,), load_target("h100"), Terms(frozen_weights=x)) for x in (False, True))
    assert live.weights_only(live.first()) == {"pack_weight_kernel"} and not frozen.weights_only(frozen.first())

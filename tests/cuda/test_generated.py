"""The rendered CUDA against PyTorch, in the interpreter."""

import pytest
import torch

from kernelpro.compiler.backends.cuda.launchers import example_source, with_launchers

pytestmark = pytest.mark.filterwarnings("error:The kernels do not cover")
FORMS = "broadcast tail softmax layer_norm strided split scan pooling in_place integers lookups"
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}


@pytest.fixture
def agrees(interpreted):
    def compare(problem, candidate, change=lambda inputs: None, slack=1):
        ours, theirs = problem.inputs(), problem.inputs()
        change(ours), change(theirs)
        tolerance = slack * TOLERANCES[ours[0].dtype]
        with interpreted(candidate.source) as module, torch.no_grad():
            found = problem.model(model_class=module.ModelNew)(*ours)
        wanted = problem.model()(*theirs)
        torch.testing.assert_close((found, ours), (wanted, theirs), rtol=tolerance, atol=tolerance, equal_nan=True)
        assert module.launches
        return module.launches

    return compare


@pytest.mark.parametrize("form", FORMS.split())
def test_each_form_computes_what_pytorch_does(form, coder_for, agrees):
    problem, coder = coder_for(form)
    assert not coder.library_calls
    agrees(problem, coder.seeds()[0], slack=100 if form == "layer_norm" else 1)  # fp32 holds 1000 to 6e-5


def test_other_schedules_and_extreme_values(coder_for, agrees):
    def plant(inputs):
        inputs[0][0, 7], inputs[0][1, :2000], inputs[0][2, 2099] = torch.inf, -torch.inf, 200.0

    problem, coder = coder_for("softmax")
    first = coder.seeds()[0]
    looped = coder.apply(first, ["other-form", "taller-tile"])
    assert "STEPS" in first.source and "STEPS" not in looped.source and "row_mask" in looped.source
    for candidate in (first, looped):
        agrees(problem, candidate, plant)


def test_of_equals_the_first_wins_and_nan_beats_all(coder_for, agrees):
    def plant(inputs):
        inputs[0].round_()[1, [50, 3], 4] = torch.nan

    problem, coder = coder_for("strided")
    agrees(problem, coder.seeds()[0], plant)


def test_an_index_out_of_range_is_an_error(coder_for, agrees):
    problem, coder = coder_for(("torch.cat([x[y.long()], x]) * 2", [(6, 16), (4,)], "float32"))
    agrees(problem, coder.seeds()[0], lambda inputs: inputs[1].copy_(torch.tensor([-6, 5, 0, 1])))
    with pytest.raises(RuntimeError, match="device-side assertion"):
        agrees(problem, coder.seeds()[0], lambda inputs: inputs[1].fill_(6))


def test_packs_narrow_to_what_is_aligned(coder_for, agrees):
    def shift(inputs):
        inputs[1] = torch.cat([inputs[1][:2], inputs[1]])[2:]

    problem, coder = coder_for("broadcast")
    for change, width in ((lambda inputs: None, 8), (shift, 2)):
        (launch,) = agrees(problem, coder.seeds()[0], change)
        assert f"VEC = {width};" in launch.source.code


def test_dropout_keeps_its_share_and_draws_afresh(coder_for, interpreted):
    _, coder = coder_for(("F.dropout(x, 0.25)", [(4096,)], "float32"))
    with interpreted(coder.seeds()[0].source) as module, torch.no_grad():
        first, second = (module.ModelNew()(torch.ones(4096)) != 0 for _ in range(2))
    assert 0.72 < first.float().mean() < 0.78 and 0.53 < (first & second).float().mean() < 0.6


@pytest.mark.parametrize(("form", "k_major"), [("linear", 1), ("batched_transposed", 0), ("unaligned", 1)])
def test_the_gemm_is_given_the_right_matrices_and_epilogue(form, k_major, coder_for, agrees):
    """Plain loops stand in for its main loop."""
    problem, coder = coder_for(form, "cute")
    (launch,) = agrees(problem, coder.seeds()[0], slack=4)
    assert f"A_K_MAJOR = {k_major};" in launch.source.code and f"B_K_MAJOR = {k_major};" in launch.source.code


def test_without_the_gemm_products_go_to_the_library(coder_for, agrees):
    problem, coder = coder_for("linear")
    assert coder.library_calls == ("linear",)
    agrees(problem, coder.seeds()[0])
    _, coder = coder_for(("F.relu(x @ y)", [(64, 64), (64, 64)], "float32"), "cute")
    assert coder.library_calls == ("matmul",) and "no-gemm" in [note.rule for note in coder.notes]


@pytest.mark.parametrize("width", [16, 13])
def test_the_grouped_gemm_reads_only_the_rows_of_each_group(width, interpreted):
    counts = [0, 70, 1, 64, 0, 15, 0]
    a, b = torch.randn(150, 24).bfloat16(), torch.randn(150, width).bfloat16()
    a[70] = torch.nan
    with interpreted(with_launchers(example_source(grouped=True))) as module:
        found = module.ModelNew()(a, b, torch.tensor(counts))
    wanted = [x.float().T @ y.float() for x, y in zip(a.split(counts), b.split(counts), strict=True)]
    torch.testing.assert_close(found, torch.stack(wanted).bfloat16(), equal_nan=True)


def test_the_example_that_a_model_is_shown_is_right(interpreted):
    a, b = torch.randn(20, 24).bfloat16(), torch.randn(24, 13).bfloat16()
    with interpreted(with_launchers(example_source())) as module:
        torch.testing.assert_close(module.ModelNew()(a, b), (a @ b).relu())

"""With no GPU, `torch.compile` is estimated from the code that Inductor generates."""

import pytest
import torch

import kernelpro
from kernelpro.api.compile_baseline import SWITCH
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem
from kernelpro.records import Terms
from kernelpro.sandbox import Sandbox
from kernelpro.sandbox.workers import pool

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU it is measured")

POINTWISE = """
import torch
SIZE = 1 << 27
def op(x):
    return {}
def get_inputs():
    return [torch.randn(SIZE)]
"""
FUSED_OPS = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.GRU(64, 64, batch_first=True)
    def forward(self, x):
        y = self.layer(x)[0][:, None]
        return torch.nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)
def get_inputs():
    return [torch.randn(2, 4096, 64)]
"""


@pytest.fixture(autouse=True)
def turned_on(monkeypatch):
    monkeypatch.delenv(SWITCH)


def optimized(tmp_path, expression):
    (tmp_path / "op.py").write_text(POINTWISE.format(expression))
    return kernelpro.optimize_file(tmp_path / "op.py", limits=kernelpro.Limits(1), out=tmp_path / "run")[0]


def estimated(tmp_path, source):
    (tmp_path / "op.py").write_text(source)
    problem = load_problem(tmp_path / "op.py")
    with Sandbox(problem, [problem], load_target("h100"), Terms(), tmp_path) as sandbox:
        return sandbox.estimate_compile().result()


def test_inductor_fuses_a_chain_as_we_do_and_the_run_keeps_its_time(tmp_path, monkeypatch):
    result = optimized(tmp_path, "(x + 1).relu() * 2")
    assert (result.timing, result.missing_baselines) == ("estimated", ())
    assert result.speedup == pytest.approx({"eager": 3, "compile": 1}, rel=0.1)
    monkeypatch.setattr(Sandbox, "estimate_compile", None)
    assert optimized(tmp_path, "(x + 1).relu() * 2").baselines_ms == result.baselines_ms


def test_a_run_whose_estimate_takes_too_long_ends_with_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "COMPILE_ESTIMATE_S", 0.5)
    result = optimized(tmp_path, "(x + 1).relu()")
    assert (result.status, result.speedup["compile"], result.missing_baselines) == ("unmeasured", None, ("compile",))
    assert any(x.rule == "no-compile-estimate" and "0.5 s" in x.message for x in result.findings)


def test_recurrent_layers_and_attention_stay_library_calls(tmp_path):
    assert estimated(tmp_path, FUSED_OPS).time_ms == pytest.approx(4096 * 0.010, rel=0.05)


@pytest.mark.parametrize("constant", ["torch.tensor(0.5, device=x.device)", "torch.tensor(0.5).to(x.device)"])
def test_a_constant_on_the_card_costs_what_a_number_does(tmp_path, constant):
    number, tensor = (estimated(tmp_path, POINTWISE.format(f"x * {factor}")) for factor in ("0.5", constant))
    assert tensor.time_ms == pytest.approx(number.time_ms, rel=0.05), tensor.reason


def test_an_op_that_reads_a_value_has_no_estimate(tmp_path):
    found = estimated(tmp_path, POINTWISE.format("x * 2 if x.sum() > 0 else x + 1"))
    assert (found.time_ms, "depends on values" in found.reason) == (None, True)

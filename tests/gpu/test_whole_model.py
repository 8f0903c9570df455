"""On a GPU, a whole graph is checked and timed in its first call, and runs its kernels only if they win."""

import copy

import pytest
import torch
from torch import nn

import kernelpro
from kernelpro.api import backend, region_search, whole_graph

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The kernels do not cover")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(48))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return (x * self.weight).softmax(-1).cummax(-1).values * 3


@pytest.fixture
def options(tmp_path):
    torch._dynamo.reset()
    return {"budget": 1, "knowledge": "off", "cache_dir": tmp_path}


@pytest.mark.stand_in
def test_training_runs_the_kernels_and_the_trial_leaves_no_trace(options):
    model, x = Block().cuda(), torch.randn(9, 48, device="cuda")
    eager, generator = copy.deepcopy(model), torch.cuda.get_rng_state()
    fast = kernelpro.optimize(model, x, regions=True, backward=True, **options)
    assert (fast.result.status, fast.result.timing, fast.result.verified_on) == ("improved", "measured", "gpu")
    assert fast.result.speedup["compile"] > 1 and [graph.runs for graph in fast.result.graphs] == ["kernels"]
    assert model.calls == 0 and model.weight.grad is None and torch.cuda.get_rng_state().equal(generator)
    for rows in (9, 9, 13):
        x = torch.randn(rows, 48, device="cuda")
        ours, theirs = (torch.autograd.grad(m(x).square().sum(), m.weight) for m in (fast, eager))
        torch.testing.assert_close(ours, theirs)
    assert model.calls == 3 and [graph.runs for graph in fast.result.graphs] == ["kernels"] * 2


@pytest.mark.stand_in
@torch.no_grad()
def test_kernels_that_are_joined_wrongly_are_not_used(options, monkeypatch):
    monkeypatch.setattr(
        region_search.RegionSearch, "tune", lambda self, graphs: {graphs[0][0]: region_search.Tuned(())}
    )
    monkeypatch.setattr(region_search.RegionSearch, "function_for", lambda *_: lambda x: [x.cos()])
    agrees = whole_graph._agrees  # Inductor's kernels compute nothing on this card
    monkeypatch.setattr(whole_graph, "_agrees", lambda ours, eager, _: agrees(ours, eager, eager))
    result = kernelpro.optimize(lambda x: x.sin(), torch.randn(9, 48, device="cuda"), regions=True, **options).result
    assert (result.status, result.graphs[0].runs, result.speedup["compile"]) == ("no_gain", "torch.compile", 1)
    assert "further from eager" in result.graphs[0].reason


@pytest.mark.real_gpu
def test_the_backend_agrees_with_eager_whichever_wins(options):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.LayerNorm(256)).cuda()
    compiled = torch.compile(model, backend=backend.backend, options=options)
    for rows in (4096, 1000):
        x = torch.randn(rows, 256, device="cuda")
        ours, theirs = (torch.autograd.grad(m(x).sin().sum(), list(model.parameters())) for m in (compiled, model))
        torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-3)

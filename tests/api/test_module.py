"""`kernelpro.optimize` on live modules. One test searches for real; the others stop at the op file."""

import copy
import pickle
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch import nn

import kernelpro
from kernelpro.api import module as api
from kernelpro.intercept.hooks import LAUNCH
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.problem.live import Snapshot, live_op
from kernelpro.problem.shrink import cost
from kernelpro.report.result import Result


class ScaledNorm(nn.Module):
    def __init__(self, width, power=2):
        super().__init__()
        self.weight, self.width, self.power = nn.Parameter(torch.rand(width)), width, power

    def forward(self, x, gain=1.0, residual=None):
        x = x if residual is None else x + residual
        return x * (x.pow(self.power).sum(-1, keepdim=True) * (1.0 / self.width) + 1e-6).rsqrt() * self.weight * gain

    def describe(self):
        return f"{self.width} wide"


def test_a_module_stands_in_and_trains(tmp_path, monkeypatch):
    torch.manual_seed(0)
    module, x = ScaledNorm(48), torch.randn(8, 9, 48)
    options = {"backward": True, "budget": 1, "knowledge": "off", "cache_dir": tmp_path}
    generator = torch.get_rng_state()
    fast = kernelpro.optimize(module, (x, 0.5), **options)
    assert torch.get_rng_state().equal(generator)
    assert fast.result.settings.backward and fast.result.generated_kernels == 3
    assert isinstance(fast, ScaledNorm) and fast.describe() == "48 wide" and fast.weight is module.weight
    assert fast.state_dict().keys() == module.state_dict().keys()
    assert not fast.eval().training and module.training

    if not torch.cuda.is_available():
        with warnings.catch_warnings(record=True, action="always") as said, torch.no_grad():
            assert all(fast(x, residual=None).equal(module(x)) for _ in range(2))
        assert ["not on a GPU" in str(warning.message) for warning in said] == [True]
        other = torch.randn(3, 21, 48, requires_grad=True)
        for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
            with kernelpro.interpreted() as ran, warnings.catch_warnings(action="error"):
                ours = torch.autograd.grad(twin(other, gain=3.0).square().sum(), other)
            torch.testing.assert_close(ours, torch.autograd.grad(module(other, 3.0).square().sum(), other))
            assert ran.launches == 3 and twin.weight is not module.weight and twin.result == fast.result

    monkeypatch.setattr(api, "_search", None)
    with warnings.catch_warnings(action="ignore"):
        again = kernelpro.optimize(ScaledNorm(48), {"x": x + 1, "gain": 0.5}, **options)
        assert again.result == fast.result
        assert again.to(torch.float64)(x.double(), residual=x.double()).dtype == torch.float64

    script = (
        "import sys; sys.modules['kernelpro'] = sys.modules['cloudpickle'] = None; import torch, kernel\n"
        "layer = type('ScaledNorm', (torch.nn.Module,), {'forward': lambda self, x, gain, residual: x})()\n"
        "assert kernel.ModelNew(layer).state_dict() == {}; kernel.ModelNew(torch.nn.ReLU())"
    )
    ended = subprocess.run([sys.executable, "-c", script], cwd=fast.result.folder, capture_output=True, text=True)
    assert "TypeError: These kernels were made for ScaledNorm, not for ReLU" in ended.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="the searches would time the kernels, and drop the slow ones")
@torch.no_grad()
def test_each_call_takes_the_kernels_of_the_nearest_example(tmp_path):
    module = nn.LayerNorm(48)
    fast = kernelpro.optimize(module, torch.randn(1, 9, 48), budget=1, knowledge="off", cache_dir=tmp_path)
    folders = {1: fast.result.folder, 5: fast.result.others[0].folder}
    fast.weight = module.weight = nn.Parameter(torch.rand(48))
    for model in (fast, pickle.loads(pickle.dumps(fast))):
        for batch in (1, 5, 1):
            x, files = torch.randn(batch, 9, 48), []

            def note(onward, kernel, *args, files=files, **kwargs):
                files.append(kernel.fn.__code__.co_filename)
                return onward(kernel, *args, **kwargs)

            with kernelpro.interpreted(), LAUNCH.listening(note), warnings.catch_warnings(action="error"):
                torch.testing.assert_close(model(x), module(x))
            assert files == [str(folders[batch] / "kernel.py")]
    with kernelpro.interpreted() as ran:
        torch.testing.assert_close(torch.compile(fast, fullgraph=True, backend="aot_eager")(x), module(x))
    assert ran.launches


def test_the_fingerprint_follows_the_op_and_not_the_weights():
    def fingerprint(module, rows=8):
        return live_op(module, [torch.randn(rows, 48), 1.0, None]).fingerprint

    class Other(ScaledNorm):
        def forward(self, x, gain=1.0, residual=None):
            return super().forward(x, gain, residual) + 1

    Other.__name__ = "ScaledNorm"
    first = fingerprint(ScaledNorm(48))
    assert fingerprint(ScaledNorm(48)) == first
    assert first not in [fingerprint(ScaledNorm(48, 4)), fingerprint(Other(48)), fingerprint(ScaledNorm(48), 9)]


def test_a_module_with_no_source_shrinks_and_keeps_its_indices_valid(tmp_path):
    names = {"nn": nn, "__name__": "a_notebook"}
    exec(
        "class Net(nn.Sequential):\n    def forward(self, tokens): return self[1](self[0](tokens)).relu()",
        names,
    )
    module, inputs = names["Net"](nn.Embedding(5000, 256), nn.Linear(256, 512)), [torch.randint(5000, (16, 128))]
    (path := tmp_path / "net.py").write_text(live_op(module, inputs).source)
    path.with_suffix(".pickle").write_bytes(Snapshot.dumps(module, inputs))
    problem = load_problem(path)
    small = reduced_problems(problem)[0]
    assert cost(small) < cost(problem) / 10
    assert small.model()(*small.inputs()).shape[-1] == small.model()[1].out_features < 512


def test_without_a_gain_the_original_forward_is_kept(tmp_path, monkeypatch):
    result = api.ModuleResult(**vars(Result("square", "no_gain")), folder=tmp_path)
    monkeypatch.setattr(api, "_search", lambda *arguments: result)
    with pytest.warns(UserWarning, match="keeps its original forward: no kernel was measured to be faster"):
        fast = kernelpro.optimize(lambda x, power=2: x**power, torch.ones(9), cache_dir=tmp_path)
    assert fast.result.status == "no_gain" and fast(torch.tensor(2), power=3) == 8


def locked():
    layer = nn.ReLU()
    layer.lock = threading.Lock()
    return layer


@pytest.mark.parametrize(
    ("module", "inputs", "options", "message"),
    [
        ("op.py", (), {}, "a torch.nn.Module or a Python function"),
        (nn.ReLU(), 3, {}, "must be a tensor"),
        (nn.ReLU(), (torch.ones(9), 1), {}, "do not fit the forward"),
        (nn.Linear(8, 8), torch.ones(9), {}, "forward.. raised RuntimeError"),
        (locked(), torch.ones(9), {"regions": False}, "cannot be copied"),
        (nn.ReLU(), None, {}, "needs example_inputs"),
        (
            nn.Linear(9, 9, device="meta"),
            torch.ones(9, device="meta"),
            {"regions": False},
            "not a dense tensor with values",
        ),
        (nn.ReLU(), torch.ones(9), {"precision": "low"}, "unknown precision"),
        (nn.ReLU(), torch.ones(9), {"backward": True, "frozen_weights": True}, "cannot go with"),
    ],
)
def test_bad_input_is_named(tmp_path, module, inputs, options, message):
    with pytest.raises(kernelpro.InputError, match=message):
        kernelpro.optimize(module, inputs, cache_dir=tmp_path, **options)

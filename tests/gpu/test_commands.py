"""Each command's whole GPU path, at sizes that the stand-in card can run too."""

import importlib.util
import sys
import warnings
from pathlib import Path

import pytest
import torch

import kernelpro as library

pytestmark = pytest.mark.gpu

SMALL_RMSNORM = ["--set=BATCH=2", "--set=TOKENS=8", "--set=WIDTH=128"]


def assert_measured(result):
    findings = {finding["rule"]: finding["message"] for finding in result["findings"]}
    assert (result["verified_on"], result["timing"]) == ("gpu", "measured"), findings
    assert result["speedup"]["eager"] and result["speedup"]["compile"], findings
    assert not findings.keys() & {"no-baseline", "no-float64", "not-profiled", "check-not-done", "sample-only"}


def imported(path):
    name = f"{path.resolve().parent.name}_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def assert_like_eager(op, arguments, inputs, tolerance):
    reference = imported(Path(op)).Model(*arguments).cuda()
    new = imported(Path("runs", Path(op).stem, "kernel.py")).ModelNew(*arguments).cuda()
    new.load_state_dict(reference.state_dict())
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "The kernels do not cover")
        for _ in range(3):  # a later call may take a cached path
            torch.testing.assert_close(new(*inputs), reference(*inputs), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(new.state_dict(), reference.state_dict(), atol=tolerance, rtol=tolerance)


def test_optimize(kernelpro, example, folder, monkeypatch):
    Path("rmsnorm.py").write_text(example("residual_rmsnorm"))
    monkeypatch.setenv("CUDA_STAND_IN_LOG", str(folder / "contexts"))
    result = kernelpro("optimize", "rmsnorm.py", *SMALL_RMSNORM, "--budget=2")
    assert_measured(result)
    assert result["retimed"] and result["gpu_seconds"] > 0 and result["energy"]["delivered"]["joules"] is None
    assert_like_eager("rmsnorm.py", [128], list(torch.randn(2, 3, 5, 128, device="cuda").bfloat16()), 0.05)
    if Path("contexts").exists():  # the command itself, two that try the sandbox, and the reference have one each
        assert len(Path("contexts").read_text().split()) <= 4 + result["candidates"]
    # The baseline was compiled ahead of its timing, and the timed call found that in the cache.
    assert len([path for path in Path("cache/kernelpro/inductor/fxgraph").glob("*/*") if path.is_dir()]) == 1


def test_a_convolution_with_batch_norm(kernelpro, example):
    source = example("conv_norm_silu").replace("nn.GroupNorm(groups, channels)", "nn.BatchNorm2d(channels)")
    Path("conv.py").write_text(source.replace("= 8, 320, 64, 32", "= 2, 16, 6, 4"))
    assert_measured(kernelpro("optimize", "conv.py", "--budget=1"))
    assert_like_eager("conv.py", [16, 4], [torch.randn(3, 16, 6, 6).cuda(), torch.randn(3, 16).cuda()], 0.01)


def test_backward_with_energy(kernelpro, example):
    Path("rmsnorm.py").write_text(example("residual_rmsnorm"))
    result = kernelpro("optimize", "rmsnorm.py", *SMALL_RMSNORM, "--budget=1", "--backward", "--objective=energy")
    assert_measured(result)
    assert result["generated_kernels"] >= 2 and result["energy"]["delivered"]["joules"] > 0


def test_check_counts_the_work_inside_a_cuda_graph(kernelpro):
    result = kernelpro("check", "silu.py", "replayed.py", "--precision=tf32")
    assert_measured(result)
    steps = {step["name"]: step for step in result["measurement"]["steps"]}
    assert result["speedup"]["eager_default"] and steps["silu_kernel"]["bytes_moved"] >= 2 * 16 * 256 * 4


def test_a_generated_cuda_graph_is_verified_and_timed():
    Path("mlp.py").write_text(Path("silu.py").read_text().replace("x * torch.sigmoid(x)", "x.softmax(0).cumsum(1)"))
    with library.open_run("mlp.py") as run:
        node = run.submit(next(seed for seed in run.compiler.seeds() if "CUDA graph" in seed.summary))
    assert node.verdict.verdict == "accept", node.verdict.findings
    assert node.measurement.baselines_ms.keys() == {"eager", "compile"}
    assert sum(step.generated and step.bytes_moved > 0 for step in node.measurement.steps) == 2


def test_bench(kernelpro):
    Path("ops").mkdir()
    for name, forward in {"gram": "(x @ x.T).relu()", "softmax": "x.softmax(1)", "peak": "x.max(1)[1]"}.items():
        source = Path("silu.py").read_text().replace("x * torch.sigmoid(x)", forward)
        Path("ops", f"{name}.py").write_text(source.replace("16, 256", "16, 32"))
    summary = kernelpro("bench", "ops", "--budget=1", "--workers=1")
    for problem in summary["problems"]:
        assert_measured(problem)
    level = summary["levels"]["ops"]
    assert (level["correct"], level["baselines"], level["baseline_missing"]) == (3, ["eager", "compile"], [])


def test_profile(kernelpro):
    report = kernelpro("profile", "silu.py", "replayed.py")
    assert report["timing"] == (None if "stand_in_gpu" in sys.modules else "measured")  # which has no CUPTI
    assert "silu_kernel" in [kernel["name"] for kernel in report["kernels"]]


def test_the_drop_in_module():
    module = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.GELU(), torch.nn.Softmax(-1)).cuda()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")  # the allocator keeps it
    reserved = torch.cuda.memory_reserved()
    fast = library.optimize(module, torch.randn(8, 64, device="cuda"), budget=1)
    assert torch.cuda.memory_reserved() < reserved
    assert fast.result.verified_on == "gpu" and fast.result.speedup["compile"]
    x = torch.randn(5, 64, device="cuda")
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        torch.testing.assert_close(fast(x), module(x))

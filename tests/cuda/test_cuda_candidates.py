"""CUDA candidates in the sandbox."""

from unittest.mock import MagicMock

import pytest
import torch

import kernelpro
from kernelpro.compiler.backends.cuda.launchers import example_source, with_launchers
from kernelpro.compiler.candidates import Compiler
from kernelpro.hardware import default_target, load_target
from kernelpro.intercept import cupy_launches
from kernelpro.intercept.fake_cupy import refusing_builds
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.profilers.readers import nvrtc
from kernelpro.records import InputError, Terms
from kernelpro.sandbox.verify.launch_log import LaunchLog

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines with no GPU")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@no_gpu
def test_with_no_gpu_anyones_kernel_is_interpreted_and_compiled(cupy, fixtures):
    result = kernelpro.check(fixtures / "cuda/op.py", fixtures / "cuda/candidate.py")
    (step,) = result.measurement.steps
    assert (result.verdict, result.verified_on, result.measurement.timing) == ("accept", "interpreter", "estimated")
    assert (step.name, step.bytes_moved) == ("swish", 2 * 4 * 4096 * 1024) and step.binary.opcodes["LDG.E"] == 1


@no_gpu
@pytest.mark.parametrize(
    ("backend", "status", "file"), [("cuda", "unmeasured", "kernel.py"), ("cute", "undecided", "unverified.py")]
)
def test_with_no_gpu_a_search_delivers_only_what_it_could_run(backend, status, file, coder_for, tmp_path):
    problem, _ = coder_for("linear", backend)
    settings = kernelpro.Settings(backend=backend, knowledge="off")
    result, folder = kernelpro.optimize_file(problem.path, settings, kernelpro.Limits(budget=1), tmp_path / "out")
    assert result.status == status and [path.name for path in folder.glob("*.py")] == [file]


@no_gpu
@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("  __syncthreads();\n", "", "race"),
        ("0.5f", "0.5x", "compile-error"),
        ("left + lane < n", "left + lane <= n", "out-of-bounds"),
    ],
)
def test_with_no_gpu_a_faulty_kernel_is_rejected(old, new, rule, cupy, fixtures, tmp_path):
    op = fixtures / "cuda/textbook/transpose.py"
    (tmp_path / "kernel.py").write_text(op.read_text().replace(old, new))
    result = kernelpro.check(op, tmp_path / "kernel.py")
    assert (result.verdict, result.findings[0].rule) == ("reject", rule)


@no_gpu
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("-(-m // 32))", "min(20000, -(-m // 32)))", "write at most 61.0%"),
        ("(1 << 20, 1024)", "(1 << 20, 4096)", "reads 4 bytes outside"),  # its offsets are 32-bit
        ("  __syncthreads();\n", "  __syncthreads();\n  if (top > 900000)\n    out[0] = 0;\n", "`out[N] = N;`"),
    ],
)
def test_a_fault_that_only_the_full_size_has_is_not_accepted(old, new, words, cupy, fixtures, tmp_path):
    source = (fixtures / "cuda/textbook/transpose.py").read_text().replace("(8192, 4096)", "(1 << 20, 1024)")
    (op := tmp_path / "op.py").write_text(source.replace(old, new))
    result = kernelpro.check(op, op)
    assert result.verdict == "undecided" and any(words in finding.message for finding in result.findings)


@no_gpu
def test_cute_that_does_not_compile_is_rejected(coder_for, tmp_path):
    problem, _ = coder_for(("F.relu(x @ y)", [(256, 64), (64, 256)], "bfloat16"), "cute")
    (tmp_path / "kernel.py").write_text(with_launchers(example_source().replace("sums[i] < 0", "sum[i] < 0")))
    result = kernelpro.check(problem.path, tmp_path / "kernel.py")
    assert (result.verdict, result.findings[0].rule) == ("reject", "compile-error")


@no_gpu
def test_long_rows_are_checked_although_many_short_ones_are_slow_to_interpret(coder_for, tmp_path):
    problem, coder = coder_for(("F.layer_norm(x, x.shape[-1:])", [(64, 96, 2048)], "float32"))
    (tmp_path / "kernel.py").write_text(coder.seeds()[0].source)
    result = kernelpro.check(problem.path, tmp_path / "kernel.py")
    assert result.verdict == "accept" and "other sizes" in result.checks


@no_gpu
def test_the_estimate_charges_bank_conflicts(cupy, fixtures, tmp_path):
    op = fixtures / "cuda/textbook/transpose.py"
    (tmp_path / "kernel.py").write_text(op.read_text().replace("[32][33]", "[32][32]"))
    padded, plain = (kernelpro.check(op, kernel).measurement.time_ms for kernel in (op, tmp_path / "kernel.py"))
    assert plain > 1.3 * padded


def test_launches_reach_cupy_are_counted_and_can_be_turned_off(cupy, monkeypatch):
    real, log, stream = MagicMock(), LaunchLog(), MagicMock(ptr=7)
    monkeypatch.setattr(cupy._core, "RawKernel", lambda *arguments: real)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: MagicMock(cuda_stream=7))
    monkeypatch.setattr(torch.cuda, "stream", MagicMock())
    with log.install():
        kernel = cupy.RawKernel("code", "scale")
        kernel.max_dynamic_shared_size_bytes = 1 << 16
        kernel((2,), (32,), (1 << 40, 50), shared_mem=1 << 16, stream=stream)
        log.enabled = False
        kernel((2,), (32,), (1 << 40, 50), stream=stream)
    real.assert_called_once_with((2,), (32,), (1 << 40, 50), shared_mem=1 << 16, stream=stream)
    assert real.max_dynamic_shared_size_bytes == 1 << 16 and cupy.RawKernel is not cupy_launches.raw_kernel
    assert [(launch.name, launch.integers) for launch in log.launches] == [("scale", {50})]


def test_a_worker_that_cannot_run_a_kernel_does_not_build_it(cupy):
    with refusing_builds(), pytest.raises(nvrtc.NeedsGpu):
        cupy.cuda.nvrtc.compileProgram(0, ())


def test_kernels_are_found_however_they_are_declared(cupy):
    text = """extern "C" __global__ void a(int n) {}  template <int N> __global__ void __launch_bounds__(2 * (N), 1)
        b(float* x) {}  __global__ __launch_bounds__(128) void c() {}  __device__ void d() {}"""
    assert cupy_launches.kernel_names(text) == ["a", "b", "c"]


def test_a_backend_that_cannot_work_says_why(fixtures, monkeypatch):
    problem = load_problem(fixtures / "cuda/op.py")
    with pytest.raises(InputError, match="needs an NVIDIA target"):
        Compiler(problem, (problem,), load_target("ascend910b"), Terms(), "cuda")
    monkeypatch.setattr(nvrtc, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[cuda\]'"):
        Compiler(problem, (problem,), load_target("h100"), Terms(), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("", "", "accept"),
        ("expf(-x[i])", "expf(x[i])", "reject"),
        ("        return y", "        return torch.sigmoid(x) * x * 1.5", "reject"),
        ("ExternalStream(torch.cuda.current_stream().cuda_stream)", "Stream(non_blocking=True)", "reject"),
    ],
)
def test_on_a_gpu_anyones_kernel_is_judged(old, new, verdict, cupy, fixtures, tmp_path):
    (tmp_path / "kernel.py").write_text((fixtures / "cuda/candidate.py").read_text().replace(old, new))
    assert kernelpro.check(fixtures / "cuda/op.py", tmp_path / "kernel.py").verdict == verdict


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "backend"),
    [
        *((form, "cuda") for form in ("broadcast", "softmax", "strided", "split", "scan", "pooling")),
        *((form, "cute") for form in ("linear", "batched_transposed", "unaligned")),
        (("F.gelu(F.linear(x, y))", [(4000, 1032), (4104, 1032)], "bfloat16"), "cute"),  # several tiles a block
    ],
)
def test_on_a_gpu_the_built_in_kernels_pass_check(form, backend, coder_for, tmp_path):
    if backend == "cute" and default_target().arch != 90:
        pytest.skip("needs Hopper")
    problem, _ = coder_for(form, backend)
    coder = Compiler(problem, reduced_problems(problem), default_target(), Terms(), backend)
    (tmp_path / "kernel.py").write_text(coder.seeds()[0].source)
    result = kernelpro.check(problem.path, tmp_path / "kernel.py")
    assert (result.verdict, result.verified_on) == ("accept", "gpu"), result.findings
    assert any(step.generated and step.binary.opcodes for step in result.measurement.steps)

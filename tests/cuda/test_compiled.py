"""Real compiles for Hopper, read as SASS. Nothing runs."""

import shutil

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from kernelpro.compiler.backends.cuda import launcher_source
from kernelpro.compiler.backends.cuda.launchers import example_source, with_launchers
from kernelpro.hardware import load_target
from kernelpro.intercept.errors import CudaBuildError
from kernelpro.intercept.fake_gpu import fake_cuda_tensors, fake_gpu
from kernelpro.profilers.estimate.dry_run import dry_run
from kernelpro.profilers.readers import sass

cupy = pytest.importorskip("cupy")
H100 = load_target("h100")
ONE = np.float32(1)
FILL = 'extern "C" __global__ void fill(float* x, float value) { x[threadIdx.x] = value; }'


def steps_of(problem, coder, load):
    instance = problem.unallocated("cuda", load(coder.seeds()[0].source).ModelNew)
    with instance.fake_mode:
        return dry_run(lambda: instance.model(*instance.inputs), H100)


def test_a_row_kernel_has_wide_accesses_and_shuffles(coder_for, load):
    (step,) = steps_of(*coder_for(("F.rms_norm(x, y.shape, y)", [(8192, 4096), (4096,)], "bfloat16")), load)
    opcodes = step.binary.opcodes
    assert set(sass.load_widths(opcodes)) == {16} and any(name.startswith("LDG.E.128") for name in opcodes)
    assert opcodes["STG.E.128"] == sass.count(opcodes, "STG") and sass.count(opcodes, "SHFL") >= 5
    assert step.generated and step.binary.spill_bytes == 0 and step.bytes_moved == 2 * (2 * 8192 * 4096 + 4096)


def test_the_gemm_uses_wgmma_and_tma(coder_for, load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (step,) = steps_of(*coder_for(("F.relu(x @ y)", [(4096, 4096), (4096, 4096)], "bfloat16"), "cute"), load)
    binary = step.binary
    assert binary.opcodes["HGMMA.64x256x16.F32.BF16"] == 4 and sass.count(binary.opcodes, "UTMALDG")
    assert binary.opcodes["WARPGROUP.DEPBAR.LE"] == 2, "ptxas made each WGMMA wait for the one before"
    # With fewer registers at entry, the consumers would wait for ever for those that they ask for.
    assert (binary.registers, binary.threads, sass.count(binary.opcodes, "USETMAXREG")) == (168, 384, 2)
    assert (binary.spill_bytes, binary.programs, step.flops) == (0, H100.cores, 2 * 4096**3)


def test_the_grouped_gemm_keeps_its_wgmmas_in_flight(load):
    pytest.importorskip("cutlass_library")
    with fake_cuda_tensors(), FakeTensorMode():
        a, b = (torch.empty(4000, width, dtype=torch.bfloat16, device="cuda") for width in (2880, 5760))
        counts = torch.empty(8, dtype=torch.int64, device="cuda")
        source = with_launchers(example_source(grouped=True))
        binary = dry_run(lambda: load(source).ModelNew()(a, b, counts), H100)[-1].binary
    assert (binary.opcodes["WARPGROUP.DEPBAR.LE"], binary.registers, binary.spill_bytes) == (2, 168, 0)


def launched(make, arguments=(ONE,), block=(32,), **options):
    with FakeTensorMode():
        return dry_run(
            lambda: make()((1,), block, (torch.empty(32, device="cuda").data_ptr(), *arguments), **options), H100
        )


@pytest.mark.parametrize(
    ("code", "options", "complaint"),
    [
        (FILL.replace("= value", "= valeu"), {}, '"valeu" is undefined'),
        (FILL.replace('extern "C" ', ""), {}, 'extern "C"'),
        (FILL, {"arguments": ()}, "has 2 parameters, and is given 1"),
        (FILL, {"arguments": (1.0,)}, "has 4 bytes, and is given a float64"),
        (FILL, {"arguments": (torch.ones(1),)}, "pass data_ptr"),
        (FILL, {"block": (64, 32)}, "2048 threads"),
        (FILL, {"shared_mem": 64 << 10}, "max_dynamic_shared_size_bytes"),
    ],
)
def test_what_would_fail_on_a_gpu_fails_here(code, options, complaint):
    with pytest.raises(CudaBuildError, match=complaint):
        launched(lambda: cupy.RawKernel(code, "fill"), **options)


def test_a_template_is_found_by_its_expression():
    code = "template <class T> __global__ void fill(T* x, T value) { x[threadIdx.x] = value; }"
    (step,) = launched(lambda: cupy.RawModule(code=code, name_expressions=["fill<float>"]).get_function("fill<float>"))
    assert (step.name, step.bytes_moved, step.binary.opcodes["STG.E"]) == ("fill<float>", 128, 1)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_what_asks_for_it():
    code = f"#ifndef __CUDACC_RTC__\n{FILL}\n#endif"
    assert launched(lambda: cupy.RawKernel(code, "fill", backend="nvcc"))[0].binary.opcodes["STG.E"] == 1


def test_a_tensor_map_is_held_to_the_drivers_rules(load):
    with fake_gpu(H100):
        tensor_map = load(f"import ctypes, functools, numpy\n{launcher_source()}").tensor_map
        assert tensor_map(512, (1, 100, 72), (0, 72, 1), 128).nbytes == 128
        with pytest.raises(CudaBuildError, match="multiple of 16 bytes"):
            tensor_map(512, (1, 100, 70), (0, 70, 1), 128)

"""Small CUDA kernels in the interpreter, against PyTorch."""

import numpy
import pytest
import torch

from kernelpro.intercept.errors import CudaBuildError, DataRace, FailedAssertion, IllegalAccess, NeedsGpu
from kernelpro.sandbox.interpreter import interpreting

HEADERS = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n#include <cuda_fp8.h>\n"
C_TYPES = {torch.float32: "float", torch.float64: "double", torch.int32: "int", torch.int64: "long long"}
C_TYPES |= {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16", torch.float8_e4m3fn: "__nv_fp8_e4m3"}
C_TYPES |= {torch.float8_e5m2: "__nv_fp8_e5m2"}


@pytest.fixture
def run(interpreted):
    """`body` sees the tensors x and y, its thread's number t, and its number in the grid i. Returns y."""

    def launch(body, x, y=None, block=None, before="", shared=0):
        y, block = torch.zeros_like(x) if y is None else y, block or len(x)
        head = f'extern "C" __global__ void k(const {C_TYPES[x.dtype]}* x, {C_TYPES[y.dtype]}* y)'
        code = f"{HEADERS}{before}\n{head} {{\nconst int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n{body}\n}}"
        with interpreted("import cupy") as module:
            kernel = module.cupy.RawKernel(code, "k")
            kernel((len(x) // block,), (block,), (x.data_ptr(), y.data_ptr()), shared_mem=shared)
        return y

    return launch


def wild(dtype=torch.float32):
    values = torch.empty(1024, dtype=torch.float64).cauchy_(generator=torch.Generator().manual_seed(0))
    values[:12] = torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan, 1e30, -1e30, 1e-30, 0.5, 1.5, 2.5, 3e6])
    return values.to(dtype)


FUNCTIONS = "exp expm1 log log1p log2 sin cos tan tanh sinh atan asinh erf erfc lgamma sqrt rsqrt floor trunc"


@pytest.mark.parametrize(("dtype", "suffix", "error"), [(torch.float32, "f", 1e-6), (torch.float64, "", 1e-13)])
def test_the_maths_library_is_as_accurate_as_on_a_gpu(dtype, suffix, error, run):
    x, names = wild(dtype), FUNCTIONS.split()
    body = "\n".join(f"y[{row} * 1024 + i] = {name}{suffix}(x[i]);" for row, name in enumerate(names))
    for name, found in zip(names, run(body, x, x.new_zeros(len(names), 1024), 256), strict=True):
        wanted = getattr(torch, name)(x.double()).to(dtype)
        floor = error if name == "lgamma" else 1e-37
        torch.testing.assert_close(found, wanted, rtol=error, atol=floor, equal_nan=True, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_conversions_round_to_even_and_fp8_saturates(dtype, run):
    x, largest = wild(), torch.finfo(dtype).max
    wanted = (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype).float()
    narrow = run(f"y[i] = {C_TYPES[dtype]}(x[i]);", x, torch.zeros(1024, dtype=dtype))
    for found in (narrow.float(), run("y[i] = float(x[i]);", narrow, torch.zeros(1024))):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_pairs_of_halves(run):
    x = wild(torch.float16)
    body = "if (i < 512) { auto v = ((const __half2*)x)[i]; ((__half2*)y)[i] = __hmax2(__hfma2(v, v, v), __habs2(v)); }"
    wanted = torch.fmax((x.double() ** 2 + x).half(), x.abs())
    torch.testing.assert_close(run(body, x), wanted, rtol=0, atol=0, equal_nan=True)


def signed(number, bits=64):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


INTEGER_FORMS = {
    "v / 7": lambda v: abs(v) // 7 * (1 if v > 0 else -1),
    "v % (t + 1)": None,
    "__popcll(v)": lambda v: (v % 2**64).bit_count(),
    "__clzll(v)": lambda v: 64 - (v % 2**64).bit_length(),
    "__ffsll(v)": lambda v: (v & -v).bit_length(),
    "__mul64hi(v, v - 5)": lambda v: v * (v - 5) >> 64,
    "(v << 20) >> 55": lambda v: signed(v << 20) >> 55,
    "(signed char)v": lambda v: signed(v, 8),
    "__byte_perm(v, v >> 32, 0x1357)": lambda v: int.from_bytes(v.to_bytes(8, "little", signed=True)[1::2], "big"),
    "__funnelshift_r(v, v >> 32, 9)": lambda v: (v >> 9) % 2**32,
    "__dp4a(int(v), 0x01010101, 3)": lambda v: 3 + sum(signed(v >> shift, 8) for shift in (0, 8, 16, 24)),
    "int(float(v >> 50) * 0.3f)": lambda v: int(numpy.float32(v >> 50) * numpy.float32(0.3)),
}


def test_integers(run):
    x = torch.randint(-(2**62), 2**62, (64,), generator=torch.Generator().manual_seed(0))
    x[:3] = torch.tensor([0, -1, 1])
    body = "".join(f"y[{row} * 64 + t] = {form};\n" for row, form in enumerate(INTEGER_FORMS))
    rows = run(f"const auto v = x[t];\n{body}", x, x.new_zeros(len(INTEGER_FORMS), 64))
    for (form, function), found in zip(INTEGER_FORMS.items(), rows, strict=True):
        wanted = list(map(function, x.tolist())) if function else x.fmod(torch.arange(1, 65)).tolist()
        assert found.tolist() == wanted, form


def test_warps_exchange_values(run):
    x = torch.randint(0, 4, (2, 32), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    lanes = 1 << torch.arange(32)
    forms = {
        "__shfl_sync(~0u, x[t], 3, 8)": x.view(2, 4, 8)[..., 3:4].expand(2, 4, 8),
        "__shfl_up_sync(~0u, x[t], 2)": torch.cat([x[:, :2], x[:, :-2]], 1),
        "__shfl_down_sync(~0u, x[t], 2)": torch.cat([x[:, 2:], x[:, -2:]], 1),
        "__shfl_xor_sync(~0u, x[t], 31)": x.flip(1),
        "__ballot_sync(~0u, x[t] > 1)": ((x > 1) * lanes).sum(1, True).expand(2, 32),
        "__reduce_add_sync(~0u, x[t])": x.sum(1, True).expand(2, 32),
        "__match_any_sync(~0u, x[t])": ((x[..., None] == x[:, None]) * lanes).sum(-1),
        "__syncthreads_count(x[t] == 0)": (x == 0).sum().expand(64),
    }
    body = "".join(f"y[{row} * 64 + t] = {form};\n" for row, form in enumerate(forms))
    for (form, wanted), found in zip(forms.items(), run(body, x.flatten(), x.new_zeros(len(forms), 64)), strict=True):
        assert found.tolist() == wanted.int().flatten().tolist(), form


def test_atomics_locks_calls_and_tables(run):
    x = torch.randint(0, 5, (256,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    before = """__constant__ int table[5] = {3, 1, 4, 1, 5};
        __device__ __noinline__ int look(int at) { if (at == 4) return -1; return table[at]; }"""
    body = """atomicAdd(y + x[i], 1);  y[8 + atomicAdd(y + 5, 1)] = 1;  atomicMax(y + 264, look(x[i]));
        while (atomicCAS(y + 6, 0, 1)) {}  __threadfence();  y[7] += x[i];  __threadfence();  atomicExch(y + 6, 0);"""
    y = run(body, x, x.new_zeros(265), 64, before)
    assert y.tolist() == [*x.bincount().tolist(), 256, 0, x.sum(), *[1] * 256, 4]


SUM = """extern __shared__ float sums[];
    sums[t] = x[i];
    __syncthreads(); // 1
    for (int half = blockDim.x / 2; half; half /= 2) {
      if (t < half) sums[t] += sums[t + half];
      __syncthreads(); // 2
    }
    const float total = sums[0];
    __syncthreads(); // 3
    sums[t] = x[i] / total;
    __syncthreads(); // 4
    y[i] = sums[blockDim.x - 1 - t];"""


def test_a_reduction_through_shared_memory(run):
    x = torch.rand(300, 128)
    found = run(SUM, x.flatten(), block=128, shared=512)
    torch.testing.assert_close(found, (x / x.sum(1, True)).flip(1).flatten())


@pytest.mark.parametrize("barrier", [1, 2, 3, 4])
def test_each_missing_barrier_is_a_race(barrier, run):
    with pytest.raises(DataRace, match=r"at `.*sums.*`, thread \d+ of block 0 .* shared memory, with no barrier"):
        run(SUM.replace(f"__syncthreads(); // {barrier}", ""), torch.rand(128), shared=512)


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("y[i] = x[i + 1];", IllegalAccess, "thread 63 of block 1 reads 4 bytes at byte 512 of a tensor"),
        ("__shared__ float s[63]; s[t] = x[i]; __syncthreads(); y[i] = s[t / 2];", IllegalAccess, "shared memory"),
        ("if (!i) *(float4*)y = *(const float4*)(x + 1);", IllegalAccess, "misaligned"),
        ("y[0] += x[i]; y[1] = y[0];", DataRace, "overwrites what"),
        ("y[i] = x[i]; __syncthreads(); y[i] += y[127 - i];", DataRace, "reads what thread 63 of block 1 writes"),
        ("if (!i) y[0] = 1; atomicAdd(y, x[i]);", DataRace, "atomically updates"),
        ("if (t < 8) y[i] = __shfl_xor_sync(~0u, x[i], 1); __syncthreads();", DataRace, "never come"),
        ("assert(x[i] < 0);", FailedAssertion, "assertion"),
        ('asm volatile("wgmma.fence.sync.aligned;");', NeedsGpu, "wgmma.fence"),
    ],
)
def test_faults_are_named(body, error, words, run):
    with pytest.raises(error, match=words):
        run(body, torch.rand(128), block=64)


def test_what_nobody_wrote_is_poison(run):
    x = torch.rand(48)
    assert run("__shared__ float s[64]; s[t] = x[t]; __syncthreads(); y[t] = s[t + 16];", x).isnan().sum() == 16
    assert run("y[t] = __shfl_down_sync(~0u, x[t], 1);", x).isnan().nonzero().tolist() == [[47]]


def test_the_last_of_two_writes_depends_on_the_order(run):
    x = torch.rand(64)
    for order, winner in (("forwards", 63), ("backwards", 0)):
        with interpreting(order) as report:
            assert run("y[0] = x[i];", x)[0] == x[winner]
        assert "overwrites" in report.conflict


def test_a_launch_past_its_bounds_is_refused(interpreted):
    with interpreted("import cupy") as module, pytest.raises(CudaBuildError, match="limit of 64"):
        module.cupy.RawKernel('extern "C" __global__ __launch_bounds__(64) void k() {}', "k")((1,), (128,), ())

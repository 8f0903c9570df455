"""With no GPU: faults that show only when a loop repeats, or when several sizes take more than one tile."""

import pytest

PERSISTENT = """
@triton.jit
def matmul(a_ptr, b_ptr, out_ptr, M, N, K, PROGRAMS: tl.constexpr):
    acc = tl.zeros((128, 128), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(M, 128) * tl.cdiv(N, 128), PROGRAMS):
        row = tile // tl.cdiv(N, 128) * 128 + tl.arange(0, 128)[:, None]
        col = tile % tl.cdiv(N, 128) * 128 + tl.arange(0, 128)[None, :]
        {}
        for start in range(0, K, 32):
            k = start + tl.arange(0, 32)
            a = tl.load(a_ptr + row * K + k[None, :], (row < M) & (k[None, :] < K), 0.0)
            b = tl.load(b_ptr + k[:, None] * N + col, (col < N) & (k[:, None] < K), 0.0)
            acc = tl.dot(a, b, acc, input_precision="ieee")
        tl.store(out_ptr + row * N + col, acc, (row < M) & (col < N))

def apply(a, b):
    out = a.new_empty(len(a), b.shape[1])
    matmul[(132,)](a.contiguous(), b.contiguous(), out, *out.shape, len(b), 132, num_warps=8)
    return out
"""
TILED = """
@triton.jit
def outer_sum(a_ptr, b_ptr, out_ptr, M, N):
    pid, down, across = tl.program_id(0), tl.cdiv(M, 256), tl.cdiv(N, 256)
    row, col = pid // across * 256 + tl.arange(0, 256)[:, None], pid % across * 256 + tl.arange(0, 256)[None, :]
    read = {} * 256 + tl.arange(0, 256)[None, :]
    total = tl.load(a_ptr + row, row < M) + tl.load(b_ptr + read, read < N)
    tl.store(out_ptr + row * N + col, total, (row < M) & (col < N))

def apply(a, b):
    out = a.new_empty(len(a), len(b))
    outer_sum[(triton.cdiv(len(a), 256) * triton.cdiv(len(b), 256),)](a.contiguous(), b.contiguous(), out, *out.shape)
    return out
"""
WHILE = """
@triton.jit
def twice(x_ptr, out_ptr, n):
    start, value = tl.program_id(0) * 1024, tl.zeros((1024,), tl.float32)
    while start < n:
        at = start + tl.arange(0, 1024)
        value {} 2 * tl.load(x_ptr + at, at < n, 0.0)
        tl.store(out_ptr + at, value, at < n)
        start += tl.num_programs(0) * 1024

def apply(x):
    out = x.new_empty(len(x))
    twice[(min(132, triton.cdiv(len(x), 1024)),)](x.contiguous(), out, len(x))
    return out
"""
GRID_STRIDE = """
@triton.jit
def strided_sum(x_ptr, n, PROGRAMS: tl.constexpr):
    total = tl.zeros((8192,), tl.float32)
    for start in range(tl.program_id(0) * 8192, n, PROGRAMS * 8192):
        at = start + tl.arange(0, 8192)
        total {} tl.load(x_ptr + at, at < n, 0.0)
    return tl.sum(total)

@triton.jit
def partial_sums(x_ptr, out_ptr, n, PROGRAMS: tl.constexpr):
    tl.store(out_ptr + tl.program_id(0), strided_sum(x_ptr, n, PROGRAMS))

def apply(x, programs):
    out = x.new_empty(min(programs, triton.cdiv(len(x), 8192)))
    partial_sums[out.shape](x.contiguous(), out, len(x), programs)
    return out.sum()
"""
CUDA_GRID_STRIDE = """
import cupy

twice = cupy.RawKernel(r'''
extern "C" __global__ void twice(const float* x, float* out, int n) {{
  float value = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {{
    value {} 2 * x[i];
    out[i] = value;
  }}
}}''', "twice")

def apply(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    twice((min(264, -(-len(x) // 256)),), (256,), (x.data_ptr(), out.data_ptr(), len(x)))
    return out
"""
pytestmark = pytest.mark.usefixtures("no_gpu")


def test_a_persistent_matmul_must_clear_its_accumulator(case):
    inputs, top = "torch.randn(M, K), torch.randn(K, N)", "M, N, K = 4096, 8192, 2048"
    op = case("return x @ y", inputs, arguments="x, y", top=top)
    assert op.outcome("return apply(x, y)", PERSISTENT.format("acc = tl.zeros((128, 128), tl.float32)")) == "accept"
    assert op.outcome("return apply(x, y)", PERSISTENT.format("")) == "reject: other-sizes"


def test_a_grid_stride_loop_in_a_helper(case):
    op = case("return x.sum()", "torch.rand(N)", top="N = 2**28")
    assert op.outcome("return apply(x, 64)", GRID_STRIDE.format("+=")) == "accept"
    assert op.outcome("return apply(x, 64)", GRID_STRIDE.format("=")) == "reject: other-sizes"
    verdict = op.verify("return apply(x, 16384)", GRID_STRIDE.format("="))
    assert verdict.verdict == "undecided" and "repeats" in verdict.findings[0].message


def test_a_grid_stride_loop_in_cuda(case):
    pytest.importorskip("cupy")
    op = case("return x * 2", "torch.rand(N)", top="N = 2**26")
    assert op.outcome("return apply(x)", CUDA_GRID_STRIDE.format("=")) == "accept"
    assert op.outcome("return apply(x)", CUDA_GRID_STRIDE.format("+=")) == "reject: other-sizes"


def test_a_persistent_while_loop(case):
    op = case("return x * 2", "torch.rand(N)", top="N = 2**26")
    assert op.outcome("return apply(x)", WHILE.format("=")) == "accept"
    assert op.outcome("return apply(x)", WHILE.format("+=")) == "reject: other-sizes"


def test_a_tile_index_that_is_wrong_only_with_several_tiles_both_ways(case):
    op = case("return x[:, None] + y", "torch.rand(M), torch.rand(N)", arguments="x, y", top="M, N = 8192, 16384")
    assert op.outcome("return apply(x, y)", TILED.format("pid % across")) == "accept"
    assert op.outcome("return apply(x, y)", TILED.format("pid // down")) == "reject: other-sizes"


HELD_START = """
@triton.jit
def row_sums(x_ptr, out_ptr, cols, HELD: tl.constexpr, BLOCK: tl.constexpr):
    row = x_ptr + tl.program_id(0) * cols
    total = tl.sum(tl.load(row + tl.arange(0, HELD), tl.arange(0, HELD) < cols, 0.0))
    for start in range(HELD, cols + 63, BLOCK):
        col = start + tl.arange(0, BLOCK)
        total += {} * tl.sum(tl.load(row + col, col < cols, 0.0))
    tl.store(out_ptr + tl.program_id(0), total)

def apply(x, most):
    x, held = x.contiguous(), min(most, triton.next_power_of_2(x.shape[1]))
    out = x.new_empty(len(x))
    row_sums[(len(x),)](x, out, x.shape[1], held, max(1, held // 8))
    return out
"""


def test_steps_that_are_masked_off_check_nothing(case):
    op = case("return x.sum(1)", "torch.rand(ROWS, COLS)", top="ROWS, COLS = 256, 2**20")
    assert op.outcome("return apply(x, 2**15)", HELD_START.format("1.0")) == "accept"
    assert op.outcome("return apply(x, 2**15)", HELD_START.format("1.01")) == "reject: other-sizes"
    assert op.outcome("return apply(x, 2**18)", HELD_START.format("1.01")) == "undecided: unverified-variant"

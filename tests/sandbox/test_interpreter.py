import math
import os
import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpro.sandbox import interpreter
from kernelpro.sandbox.interpreter.libdevice import lookup

NAN = float("nan")


@pytest.fixture(autouse=True)
def interpreted():
    torch.manual_seed(0)
    with interpreter.install():
        yield


@triton.jit
def apply_kernel(x_ptr, y_ptr, out_ptr, FUNCTION: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(out_ptr + lanes, FUNCTION(tl.load(x_ptr + lanes), tl.load(y_ptr + lanes)))


def apply(function, x, y=None, dtype=None):
    """Runs twice, since the second run replays what the first recorded."""
    outputs = [torch.empty_like(x, dtype=dtype) for _ in range(2)]
    for out in outputs:
        apply_kernel[(1,)](x, x if y is None else y, out, triton.jit(function), x.numel())
    assert torch.equal(outputs[0].view(torch.uint8), outputs[1].view(torch.uint8))
    return outputs[0]


def same(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_arithmetic_rounds_as_pytorch_does(dtype):
    def function(x, y):
        return tl.where(x > y, -x * y + 0.5, tl.abs(y) - x)

    x, y = torch.randn(2, 256).to(dtype)
    same(apply(function, x, y), torch.where(x > y, -x * y + 0.5, y.abs() - x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrowing_rounds_to_nearest_even(dtype):
    def identity(x, y):
        return x

    x = torch.cat([torch.randn(512) * 30, torch.randn(256) / 100, torch.arange(256.0) + 0.5])
    narrowed = apply(identity, x, dtype=dtype)
    same(narrowed.float(), x.to(dtype).float())
    same(apply(identity, narrowed, dtype=torch.float32), narrowed.float())


def test_conversions_saturate():
    def identity(x, y):
        return x

    x = torch.tensor([1e20, -1e20, NAN, -2.7])
    same(apply(identity, x, dtype=torch.float8_e4m3fn).float(), [448, -448, NAN, -2.75])
    same(apply(identity, x, dtype=torch.int32), [2**31 - 1, -(2**31), 0, -2])


def test_nan_is_dropped_unless_asked_for():
    def dropping(x, y):
        return tl.maximum(x, y) + tl.clamp(x, 0.0, 1.0) + tl.max(x, 0)

    def keeping(x, y):
        return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)

    x, y = torch.tensor([NAN, 2.0]), torch.tensor([5.0, 1.0])
    same(apply(dropping, x, y), [7, 5])
    same(apply(keeping, x, y), [NAN, 1])


def test_a_recording_serves_only_the_same_types_and_constants():
    def function(x, y):
        return x * x + x * y + (x + 1) + (x + 1.5) + (x.to(tl.int32) + 1.5)

    same(apply(function, torch.tensor([2.0, 3.0]), torch.tensor([5.0, 7.0])), [24, 43])


def test_integers_divide_as_in_c():
    def function(x, y):
        return x // y * 10 + x % y

    same(apply(function, torch.tensor([-7, 7, -7, 7]), torch.tensor([2, -2, -2, 2])), [-31, -29, 29, 31])


def test_python_operators_mean_what_the_compiler_makes_of_them():
    def function(x, y):
        total = 0
        for i in range(3):
            total += i.to(tl.int32)
        return tl.where((x > 0 and y > 0) or not x > -5, min(x, y), total)

    same(apply(function, torch.tensor([1, -1, -9, 4]), torch.tensor([2, 2, 2, -2])), [1, 3, -9, 3])


def test_libdevice_under_any_import():
    def function(x, y):
        return tanh(x) + libdevice.pow(y, 2.0) + tl.extra.cuda.libdevice.erfc(x) + libdevice.rint(x) + tl.erf(x)

    x, y = torch.randn(2, 64)
    torch.testing.assert_close(apply(function, x, y), x.tanh() + y**2 + 1 + x.round())


def test_libdevice_lacks_only_directed_rounding_and_bit_tricks():
    symbols = set(re.findall(r"__nv_\w+", Path(tl.extra.cuda.libdevice.__file__).read_text()))
    missing = {symbol for symbol in symbols if lookup(symbol) is None}
    assert not {s for s in missing if not re.search(r"_r[zdu]$|hi|lo|24|sad|hadd|perm|64h|_[jy]nf?$", s)}


@triton.jit
def matmul_kernel(a_ptr, b_ptr, out_ptr, K, PRECISION: tl.constexpr):
    lanes = tl.arange(0, 16)
    total = tl.zeros((16, 16), tl.float32)
    for k in range(0, K, 16):
        a = tl.load(a_ptr + lanes[:, None] * K + k + lanes[None, :])
        b = tl.load(b_ptr + lanes[:, None] * K + k + lanes[None, :])
        total = tl.dot(a, b.T, total, input_precision=PRECISION)
    tl.store(out_ptr + lanes[:, None] * 16 + lanes[None, :], total)


@pytest.mark.parametrize(
    ("dtype", "precision", "low", "high"),
    [
        (torch.float32, None, 3e-4, 2e-3),
        (torch.float32, "ieee", 0, 1e-6),
        (torch.float32, "tf32x3", 0, 1e-6),
        (torch.bfloat16, None, 0, 1e-6),
        (torch.float8_e4m3fn, None, 0, 1e-6),
    ],
)
def test_dot_has_the_error_of_its_precision(dtype, precision, low, high):
    a, b = torch.rand(2, 16, 64).to(dtype)
    out = torch.empty(16, 16)
    matmul_kernel[(1,)](a, b, out, 64, precision)
    assert low <= (out / (a.double() @ b.double().T) - 1).abs().max() < high


@triton.jit
def scores_kernel(a_ptr, b_ptr, out_ptr, M: tl.constexpr, N: tl.constexpr):
    rows, cols, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 128)
    scores = tl.dot(tl.load(a_ptr + rows * 128 + k[None, :]), tl.load(b_ptr + cols * 128 + k[:, None]))
    tl.store(out_ptr + rows * N + cols, scores)


def test_a_dot_and_its_transpose_have_the_same_bits():
    q, k = torch.randn(2, 128, 128).bfloat16()
    forward, backward = torch.empty(128, 128), torch.empty(128, 64)
    scores_kernel[(1,)](q, k, forward, 128, 128)
    scores_kernel[(1,)](k, q, backward, 128, 64)
    assert torch.equal(forward[:64], backward.T)


@triton.jit
def recurrence(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@triton.jit
def larger_by_branch(a, b):
    if a > b:
        b = a
    return b


def test_scans_and_reductions_with_their_own_combine():
    def scan(x, y):
        return tl.associative_scan((x, y), 0, recurrence)[1]

    def others(x, y):
        return tl.reduce(x, 0, larger_by_branch) + x.argmax(0) + tl.cumsum(y, 0, reverse=True) + tl.sort(x)

    x, y = torch.rand(2, 32)
    states = [torch.tensor(0.0)]
    for decay, value in zip(x, y, strict=True):
        states.append(states[-1] * decay + value)
    torch.testing.assert_close(apply(scan, x, y), torch.stack(states[1:]))
    torch.testing.assert_close(apply(others, x, y), x.max() + x.argmax() + y.flip(0).cumsum(0).flip(0) + x.sort()[0])


def test_bf16_reductions():
    def function(x, y):
        return tl.sum(x, 0) + tl.max(x, 0) + tl.cumsum(x, 0) + tl.fma(x, y, y)

    x = torch.tensor([1.0, -2.0, 3.0, 0.5], dtype=torch.bfloat16)
    same(apply(function, x), x.sum() + x.max() + x.cumsum(0) + x * x + x)


def test_random_numbers_are_uniform():
    def function(x, y):
        return tl.rand(7, x)

    draws = apply(function, torch.arange(4096, dtype=torch.int32), dtype=torch.float32)
    assert abs(draws.mean() - 0.5) < 0.02 and abs(draws.std() - 1 / math.sqrt(12)) < 0.02


def test_autotune_descriptors_and_atomics():
    @triton.autotune([triton.Config({"SCALE": 2}), triton.Config({"SCALE": 3})], key=[])
    @triton.jit
    def kernel(source, out_ptr, bias, SCALE: tl.constexpr):
        tile = source.load([tl.program_id(0) * 8, 0])
        tl.atomic_add(out_ptr + tl.arange(0, 8), tl.sum(tile, 0) * SCALE + bias.to(tl.bfloat16))

    x, out = torch.ones(12, 8, dtype=torch.bfloat16), torch.zeros(8, dtype=torch.bfloat16)
    kernel[(2,)](TensorDescriptor.from_tensor(x, [8, 8]), out, 0.5)
    same(out, [25.0] * 8)


def test_an_access_outside_the_tensors_is_refused():
    def identity(x, y):
        return x

    x = torch.zeros(7)
    with pytest.raises(interpreter.IllegalAccess, match="reads 1 elements outside"):
        apply_kernel[(1,)](x, x, torch.empty(8), triton.jit(identity), 8)


def test_child_processes_and_the_compiler_are_left_alone():
    assert triton.knobs.runtime.interpret and "TRITON_INTERPRET" not in os.environ
    assert tl.core.is_builtin(tl.tensor.__add__)

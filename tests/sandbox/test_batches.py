"""`kernelpro.interpreted` runs many programs at once, and must give what they give one by one."""

import pytest
import torch
import triton
import triton.language as tl

import kernelpro
from kernelpro.sandbox import interpreter


@triton.jit
def keep_larger(value, index, other_value, other_index):
    is_larger = other_value > value
    return tl.where(is_larger, other_value, value), tl.where(is_larger, other_index, index)


@triton.jit
def blocks_kernel(x_ptr, out_ptr, n):
    rows = (tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)) * 16 + tl.arange(0, 16)[:, None]
    cols = tl.arange(0, 16)[None, :]
    total = tl.zeros([16, 16], tl.float32)
    for _ in range(n):
        x = tl.load(x_ptr + rows * 16 + cols, mask=cols < 13, other=1.0)
        total = tl.dot(x, tl.trans(x), total)
    _, largest = tl.reduce((total, tl.broadcast_to(cols, [16, 16])), 1, keep_larger, keep_dims=True)
    total = tl.cumsum(total, 0) + tl.sum(total) + tl.max(total.reshape(4, 64), 0).sum() + largest
    tl.store(out_ptr + rows * 16 + cols, total)


@triton.jit
def branching_kernel(x_ptr, out_ptr, n):
    """The first programs agree, and the later ones do not."""
    pid = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    tl.store(x_ptr + pid, tl.load(x_ptr + pid) + 1)
    if pid > n:
        for step in range(pid):
            tl.store(out_ptr + pid, step)


@triton.jit
def rereading_kernel(x_ptr, out_ptr, n):
    pid = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    tl.store(out_ptr + pid, 2 * tl.load(x_ptr + pid))
    tl.store(x_ptr + pid, tl.load(out_ptr + pid) + n)


@triton.jit
def atomic_kernel(x_ptr, out_ptr, n):
    tl.atomic_add(out_ptr + tl.program_id(0) % n, tl.load(x_ptr + tl.program_id(1)))


@pytest.mark.parametrize(
    ("kernel", "batched"), [(blocks_kernel, 35), (branching_kernel, 2), (rereading_kernel, 0), (atomic_kernel, 0)]
)
def test_results_are_those_of_one_program_at_a_time(kernel, batched, monkeypatch):
    x, results, counts = torch.randn(35 * 16, 16), [], []
    run = interpreter.run_in_batches
    monkeypatch.setattr(interpreter, "run_in_batches", lambda *given: counts.append(run(*given)) or counts[-1])
    for way in (kernelpro.interpreted, interpreter.install):
        results.append(tensors := [x.clone(), torch.zeros_like(x)])
        with way():
            kernel[(7, 5)](*tensors, 3)
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert counts == [batched] and results[0][1].any()


def test_an_illegal_access_names_its_program():
    with kernelpro.interpreted(), pytest.raises(interpreter.IllegalAccess, match=r"program \(3, 0, 0\)"):
        blocks_kernel[(7, 1)](torch.zeros(7 * 16, 16), torch.zeros(3 * 16, 16), 1)

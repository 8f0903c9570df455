"""A `cat` with a slice that is empty at the example's sizes, and may not be at others."""

import pytest
import torch

from kernelpro.sandbox import interpreter

AFTER = "d = y.shape[-1]; torch.cat([x[..., :d] * y, x[..., d:]], -1).exp()"
BEFORE = "d = x.shape[-1] - y.shape[-1]; torch.cat([x[..., :d], x[..., d:] * y], -1).exp()"
LITERAL = "torch.cat([x[..., :32] * y, x[..., 32:]], -1).exp()"


def inputs(rows, width, turned):
    return [torch.randn(rows, width).requires_grad_(), torch.randn(turned)]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("forward", [AFTER, BEFORE, LITERAL])
def test_it_is_one_kernel_for_each_pass(compile_op, forward, backward):
    op = compile_op(forward, "R(20, 32).requires_grad_(), R(32)", backward=backward)
    assert not op.library_calls and 1 <= len(op.kernels()) <= 1 + backward
    op.check()
    op.check(inputs=inputs(7, *[32 if forward is LITERAL else 24] * 2))


@pytest.mark.parametrize("forward", [AFTER, BEFORE, LITERAL])
def test_a_call_in_which_it_is_not_empty_falls_back(compile_op, forward):
    reference, new = compile_op(forward, "R(20, 32), R(32)").models()
    given = inputs(20, 48, 32)
    with torch.no_grad(), interpreter.install(), pytest.warns(match="The kernels do not cover"):
        assert torch.equal(new(*given), reference(*given))


def test_a_slice_of_a_wider_type_still_decides_the_result(compile_op):
    op = compile_op("torch.cat([x * 2, y[:, 32:]], 1) / 3", "R(20, 32).half(), R(20, 32)")
    assert op.check().dtype == torch.float32


def test_a_slice_that_does_not_fit_raises_as_in_eager(compile_op):
    _, new = compile_op("torch.cat([x * 2, y[:, 32:]], 1) / 3", "R(20, 32), R(20, 32)").models()
    falls_back, raises = pytest.warns(match="The kernels do not cover"), pytest.raises(RuntimeError, match="must match")
    with torch.no_grad(), interpreter.install(), falls_back, raises:
        new(torch.randn(20, 32), torch.randn(19, 32))


@pytest.mark.parametrize("backward", [False, True])
def test_an_unused_empty_part_of_a_split(compile_op, backward):
    forward = "x.tensor_split([3, x.shape[1]], dim=1)[1].exp()"
    op = compile_op(forward, "R(20, 32).requires_grad_()", backward=backward)
    assert not op.library_calls
    op.check(inputs=inputs(7, 24, 24)[:1])

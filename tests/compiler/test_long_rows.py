"""Rows that are too long to be resident: their start stays in registers, and a loop takes the rest."""

from dataclasses import replace

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan
from tests.compiler.plans import moved

FORWARDS = [
    "x.softmax(-1)",
    "x.log_softmax(-1)",
    "(x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)",
    "F.layer_norm(x, [x.shape[1]])",
    "x / x.abs().mean(-1, keepdim=True)",
    "x - x.amax(-1, keepdim=True), x.argmin(-1)",
    "x * (x - x.mean(-1, keepdim=True)).abs().amax(-1, keepdim=True)",
    "x[:, 1:] - x[:, :-1].sum(-1, keepdim=True)",
    "total = x.sum(-1); x.div_(x.norm(dim=-1, keepdim=True)); total",
]


def schedule_of(op, plan=None):
    return next(iter(op.builder.build(plan or Plan()).schedules.values()))


def with_short_steps(op):
    schedules = op.builder.build(Plan()).schedules
    assert any(x.held_steps for x in schedules.values())
    return Plan(schedules={key: replace(x, block_n=64) if x.held_steps else x for key, x in schedules.items()})


@pytest.mark.parametrize("forward", FORWARDS)
def test_any_length_matches_eager(compile_op, forward):
    op = compile_op(forward, f"R(512, {49152 + ('1:' in forward)})")
    for cols in (2, 100, 256, 257, 700):
        op.check(with_short_steps(op), [torch.randn(3, cols) + 2])


@pytest.mark.parametrize("forward", FORWARDS[:6])
@pytest.mark.parametrize("place", [5, 400])
def test_special_values_in_either_part(compile_op, forward, place):
    op, x = compile_op(forward, "R(512, 49152)"), torch.randn(6, 500)
    x[:3, place] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    x[3, :256], x[4, 256:] = -torch.inf, -torch.inf
    x[5] = 1
    op.check(with_short_steps(op), [x])


def test_an_odd_length_is_peeled_behind_the_held_columns(compile_op):
    op = compile_op("x / x.norm(dim=-1, keepdim=True)", "R(512, 65535)")
    assert schedule_of(op).peeled
    for cols in (3, 255, 259, 321, 701):
        op.check(with_short_steps(op), [torch.randn(5, cols)])
    op.check(inputs=[torch.randn(3, 65535)])


def test_a_move_switches_it(compile_op):
    held, looped = (compile_op("x.softmax(-1)", f"R(512, {cols})") for cols in (49152, 128256))
    assert [bool(schedule_of(op).held_steps) for op in (held, looped)] == [True, False]
    assert [bool(schedule_of(op, moved(op, "other-form")).held_steps) for op in (held, looped)] == [False, True]

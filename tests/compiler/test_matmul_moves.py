"""A matmul's steps, its accumulator, its epilogue and its tile."""

import re
from dataclasses import replace

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.compiler.passes import split_reductions
from tests.compiler.plans import moved

LORA = (
    "F.linear(x, y, y[:, 0]) + (z @ y[:, :5].float().T * 0.5).to(x.dtype)",
    "R(70, 200).bfloat16(), R(50, 200).bfloat16(), R(70, 5)",
)


def test_each_matmul_takes_a_step_of_its_own(compile_op):
    op = compile_op(*LORA)
    assert re.search(r"BLOCK_K=32,\s+BLOCK_K_2=16", op.source())
    op.check()
    op.check(moved(op, "tma", "larger-block-k"))


def test_matmuls_that_are_added_share_an_accumulator(compile_op):
    op = compile_op(*LORA)
    apart = moved(op, "chain-matmuls")
    assert [op.source(plan).count("tl.zeros([BLOCK_M, BLOCK_N]") for plan in (None, apart)] == [1, 2]
    op.check(apart)


def test_a_matmul_that_is_also_used_alone_keeps_its_accumulator(compile_op):
    op = compile_op("a = x @ y.T; (a + (z @ y[:, :5].float().T).bfloat16()) * a", LORA[1])
    key = op.kernels()[-1].key
    op.check(Plan(schedules={key: replace(op.builder.build(Plan()).schedules[key], chained=True)}))


@pytest.mark.parametrize("width", [136, 131])
@pytest.mark.parametrize(("sliced", "tma_stores"), [(True, False), (False, True), (True, True)])
def test_sliced_epilogues_and_tma_stores(compile_op, sliced, tma_stores, width):
    op = compile_op(
        "a = F.linear(x, y, y[:, 0]); (a.relu() + z).tril(40), (a * (x @ y.flip(0).T)).half()",
        f"R(70, 40), R({width}, 40), R(70, {width})",
    )
    changes = {"block_m": 32, "block_n": 64, "sliced": sliced, "tma_stores": tma_stores}
    schedules = op.builder.build(Plan()).schedules
    plan = Plan(schedules={key: replace(x, **changes) if x.block_k else x for key, x in schedules.items()})
    source = op.source(plan)
    assert ("column_half(acc" in source, "_desc.store(" in source) == (sliced, tma_stores)
    op.check(plan)
    if not tma_stores:  # a wide call gets no descriptors
        op.check_wide(plan)


def test_a_batch_of_matrices_is_stored_by_pointer(compile_op):
    op = compile_op("x @ y", "R(3, 40, 24), R(3, 24, 48)")
    plan = Plan(schedules={key: replace(x, tma_stores=True) for key, x in op.builder.build(Plan()).schedules.items()})
    assert "_desc.store(" not in op.source(plan)


def test_a_large_tile_takes_its_residual_in_halves(compile_op):
    inputs = "R(2048, 2048).half(), R(2048, 2048).half(), R(2048, 2048)"
    assert "column_half" in compile_op("x @ y + z", inputs).source()
    assert "column_half" not in compile_op("x @ y + z[0]", inputs).source()


def test_a_file_for_decoding_serves_a_prompt_with_larger_tiles_and_no_split(compile_op, monkeypatch):
    monkeypatch.setattr(split_reductions, "LARGE_WEIGHT", 1 << 10)
    op = compile_op("self.layer(x).relu()", "R(4, 3100)", "nn.Linear(3100, 24)")
    assert re.search(r"\(16, 32, 32, 4, 4\) if \w+ <= 64 else \(128, 128, 32, 8, 3\)", op.source())
    assert re.search(r"3 if \w+ <= 256 else 1", op.source())
    for tokens in (1, 4, 65, 257):
        op.check(inputs=[torch.randn(tokens, 3100)])


LATE = Structure(late_row_scales=True)


@pytest.mark.parametrize(
    "forward",
    [
        "F.linear(F.rms_norm(x, x.shape[-1:], z, 1e-5), y)",
        "h = z * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)); F.silu(h @ y.T) * (h @ y.flip(0).T)",
        "F.normalize(x, dim=-1) @ y.T",
    ],
)
def test_a_norm_is_summed_in_the_loop_of_the_matmul_that_follows_it(compile_op, forward):
    op = compile_op(forward, "R(3, 7, 200), R(300, 200), R(200)")
    assert (len(op.kernels()), len(op.kernels(LATE))) == (2, 1)
    op.check(Plan(LATE))
    x = torch.randn(5, 9, 77)
    x[0, 0], x[1, 1, 5], x[2, 2, 76] = 0, torch.inf, torch.nan
    op.check(Plan(LATE), [x, torch.randn(33, 77), torch.randn(77)])


def test_a_float16_operand_is_scaled_first(compile_op):
    op = compile_op(
        "F.linear(F.rms_norm(x, x.shape[-1:], z), y)", "R(21, 200).half(), R(300, 200).half(), R(200).half()"
    )
    assert op.source(Plan(LATE)) == op.source()


def test_a_row_that_is_divided_by_zero_after_the_sum_is_nan(compile_op):
    op = compile_op("((x / z) @ y.T).relu()", "R(21, 200), R(300, 200), R(21, 1)")
    assert op.source(Plan(LATE)) != op.source()
    x, y, z = op.problem.inputs()
    assert op.check(Plan(LATE), [x, y, z.index_fill(0, torch.tensor(2), 0)])[2].isnan().all()

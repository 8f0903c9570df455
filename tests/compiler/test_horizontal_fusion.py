"""Independent pointwise kernels of different shapes share a launch."""

import re
from dataclasses import replace

import pytest
import torch

from kernelpro.compiler.backends.ascend import AscendBackend
from kernelpro.compiler.build import Builder
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.records import Terms

ROTARY = """
def rotate_half(x):
    x1 = x[..., : x.shape[-1] // 2]
    x2 = x[..., x.shape[-1] // 2 :]
    return torch.cat((-x2, x1), dim=-1)


class Model(nn.Module):
    def forward(self, q, k, cos, sin, cache, positions):
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        q_embed = (q * cos) + (rotate_half(q) * sin)
        k_embed = (k * cos) + (rotate_half(k) * sin)
        return q_embed, {keys}


def get_inputs(batch=3, tokens={tokens}, heads=12, kv_heads=4, width=64, cached=1100):
    q, k = (torch.randn(batch, tokens, count, width).transpose(1, 2) for count in (heads, kv_heads))
    cos, sin = (torch.randn({table_batch}, tokens, width) for _ in range(2))
    return [q, k, cos, sin, torch.randn(batch, kv_heads, cached, width), torch.randperm(cached)[:tokens]]
"""
KEYS = {
    "no cache": "k_embed",
    "growing cache": "torch.cat([cache, k_embed], -2)",
    "static cache": "cache.index_copy_(2, positions, k_embed)",
}
OTHER_SIZES = [
    {"batch": 2, "tokens": 3, "heads": 5, "kv_heads": 3, "width": 20, "cached": 7},
    {"batch": 2, "tokens": 2, "heads": 35, "kv_heads": 70, "width": 64, "cached": 41},  # several programs for a token
]


@pytest.fixture
def rotary(compile_text):
    def build(keys="k_embed", tokens=1000, table_batch="batch"):
        text, scope = ROTARY.format(keys=keys, tokens=tokens, table_batch=table_batch), {"torch": torch, "nn": torch.nn}
        exec(text, scope)
        return compile_text(text), scope["get_inputs"]

    return build


@pytest.mark.parametrize("table_batch", ["batch", "1"])
@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_large_kernels_load_what_they_share_once(rotary, keys, table_batch):
    op, inputs = rotary(keys, table_batch=table_batch)
    assert len(op.kernels()) == 1 and not op.library_calls
    assert re.findall(r"^( *)\w+ = tl.load\((cos|sin)_ptr", op.source(), re.M) == [("    ", "cos"), ("    ", "sin")]
    for sizes in OTHER_SIZES:
        op.check(inputs=inputs(**sizes))


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_small_kernels_each_take_a_range_of_the_programs(rotary, keys):
    op, inputs = rotary(keys, tokens=1)
    (kernel,) = op.kernels()
    assert len(kernel.parts) == 2 and not kernel.loops_over_rows
    for sizes in OTHER_SIZES:
        op.check(inputs=inputs(**sizes | {"tokens": 1}))


def test_the_programs_for_a_point_of_the_batch_grow_with_its_rows(rotary):
    """Or a call with one token and a long cache would leave the whole copy to one program."""
    op, _ = rotary(KEYS["growing cache"])
    (kernel,) = op.kernels()
    (split,) = kernel.phases
    (cached,) = (x.shape[2].atom for x in kernel.inputs if x.name == "cache")
    assert split.extent.hint == 1 and split.extent.evaluate({cached: 10**6}) > 40


def test_the_first_tile_is_no_taller_than_the_rows_fill(compile_op):
    heights = []
    for counts in ((32, 16), (9, 3)):
        inputs = ", ".join(f"R(4096, {count}, 64)" for count in (*counts, 1))
        (schedule,) = compile_op("x * z, y * z", inputs).builder.build(Plan()).schedules.values()
        heights.append(schedule.block_m)
    assert heights == [16, 4]


def test_the_docstring_says_where_each_side_of_a_concatenation_goes(rotary):
    op, _ = rotary(KEYS["growing cache"])
    assert re.findall(r"^    \w+\[:, :, (\d+):, :\] = ", op.source(), re.M) == ["0", "1100"]


@pytest.mark.parametrize("small", [0, 1 << 19])
def test_parts_take_wide_offsets_and_other_tiles(rotary, monkeypatch, small):
    monkeypatch.setattr("kernelpro.compiler.passes.horizontal.SMALL", small)
    op, _ = rotary("torch.cat([cache[:, :, :9], k_embed], -2), cache[:, :, :3] + 1", tokens=2)
    ((key, schedule), *_) = op.builder.build(Plan()).schedules.items()
    assert op.kernels()[0].parts and op.kernels()[0].loops_over_rows == (small == 0)
    op.check_wide(Plan(schedules={key: replace(schedule, block_m=4, block_n=schedule.block_n // 2)}))


def test_small_neighbours_share_a_launch_with_no_input_in_common(compile_op):
    op = compile_op("x.relu(), y + 1, z * 2", "R(9, 21), R(()), R(700)")
    assert len(op.kernels()) == 1
    op.check()
    op.check(inputs=[torch.randn(2, 3), torch.randn(()), torch.randn(1500)])


def test_updates_in_place_share_a_launch(compile_op):
    op = compile_op("x.mul_(z), y.add_(z)", "R(9, 20), R(31, 20), R(20)")
    assert len(op.kernels()) == 1 and not op.library_calls
    op.check()
    both = torch.randn(31, 20)  # the parts would race
    with pytest.raises(Warning, match="The kernels do not cover"):
        op.run(op.models()[1], both[:9], both, torch.randn(20))


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        ("a = x * 2; a, a[1:] + y", "R(9, 20), R(8, 20)"),
        ("a = x[1:] + y; x.mul_(2); a", "R(9, 20), R(8, 20)"),
        ("x + 1, y * 2", "R(1024, 1024), R(2048, 1024)"),
        ("x + z, y * z", "R(1024, 1024), R(2048, 1024), R(1024)"),
        ("x.t().contiguous(), y * 2", "R(90, 200), R(31)"),
        ("x + 1, y * 2", "R(1025, 1025), R(31)"),
        ("y.copy_(x.gather(0, y)), z + 1", "I(9, (9,)), I(9, (1,)), R(31)"),
    ],
    ids=["reads result", "overwrites input", "large", "share little", "transpose", "peeled", "asserts on its update"],
)
def test_kernels_that_stay_apart(compile_op, forward, inputs):
    kernels = compile_op(forward, inputs).kernels()
    assert len(kernels) == 2 and not any(kernel.parts for kernel in kernels)


def test_kernels_of_different_layers_stay_apart(compile_op):
    op = compile_op("self.layer[0](x), self.layer[1](y)", "R(9, 21), R(31)", "nn.ModuleList([nn.ReLU(), nn.Tanh()])")
    assert len(op.kernels()) == 2


def test_a_backend_without_horizontal_fusion_keeps_the_kernels_apart(rotary):
    op, _ = rotary()
    builder = Builder(op.problem, (op.problem,), AscendBackend(load_target("ascend910b")), Terms())
    assert len(builder.kernels(Structure())) == 2 and builder.build(Plan())


def test_a_matmul_that_is_read_at_two_places_is_stored_and_nothing_after_it(compile_op):
    forward = "q = x @ y; q * z + torch.cat((-q[:, 32:], q[:, :32]), -1) * z.sin()"
    op = compile_op(forward, "R(64, 48), R(48, 64), R(64, 64)")
    assert [bool(kernel.dots) for kernel in op.kernels()] == [True, False]
    op.check(tolerance=1e-4)


def test_what_was_stored_for_a_reduction_is_not_inlined_into_another(compile_op):
    forward = "((x[:, :, None] * y).sum(-1).softmax(-1)[..., None] * z).sum(2)"
    op = compile_op(forward, "R(2, 4, 16), R(2, 4, 300, 16), R(2, 4, 300, 16)", backward=True)
    (last,) = (kernel for kernel in op.kernels() if any(x.name == "grad_y" for x in kernel.outputs))
    assert "softmax" not in last.ops

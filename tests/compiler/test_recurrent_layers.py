"""nn.LSTM, nn.GRU and nn.RNN, with their weights on the chip (narrow) and with a launch for each step (wide)."""

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.records import Terms
from tests.compiler.plans import moved

NARROW, WIDE = 20, 72
LAYERS = {
    "one layer": ("nn.LSTM(9, {})", "self.layer(x)", "R(5, 3, 9)"),
    "given states": ("nn.LSTM(9, {}, 3, batch_first=True)", "self.layer(x, (y, z))", "R(19, 4, 9), *R(2, 3, 19, {})"),
    "both directions": ("nn.GRU(9, {}, 2, bidirectional=True)", "self.layer(x, y)", "R(5, 3, 9), R(4, 3, {})"),
    "only the last cell": ("nn.LSTM(9, {}, 2, bias=False)", "self.layer(x.sin())[1][1] + 1", "R(2, 3, 9)"),
    "more layers than steps": ("nn.GRU(9, {}, 4, dropout=0.5).eval()", "self.layer(x)[0][-1].tanh()", "R(2, 3, 9)"),
    "one sequence": ("nn.GRU(9, {}, 2, batch_first=True)", "self.layer(x, y)", "R(1, 5, 9), R(2, 1, {})"),
    "no batch": ("nn.RNN(9, {}, 2, nonlinearity='relu', bidirectional=True)", "self.layer(x)", "R(5, 9)"),
}


def build(compile_op, name, width, **options):
    layer, forward, inputs = (text.format(width) for text in LAYERS[name])
    return compile_op(forward, inputs, layer, **options)


@pytest.mark.parametrize("width", [NARROW, WIDE])
@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_is_generated(compile_op, name, width):
    op = build(compile_op, name, width * (2 if "RNN" in LAYERS[name][0] else 1))
    assert not op.library_calls
    assert {bool(x.launched_step) for x in op.kernels() if x.recurrence} == {width == WIDE}
    op.check(tolerance=1e-4)


@pytest.mark.parametrize("width", [NARROW, WIDE])
def test_the_file_serves_other_sizes_and_keeps_a_nan_to_its_sequence(compile_op, width):
    op = build(compile_op, "given states", width)
    for batch, steps in [(1, 1), (35, 2)]:
        x, states = torch.randn(batch, steps, 9), torch.randn(2, 3, batch, width)
        x[-1, -1, 0] = torch.nan
        output, _ = op.check(inputs=[x, *states], tolerance=1e-4)
        assert output.isnan().sum() == width and output.transpose(0, 1).is_contiguous()
    op.check_wide()


@pytest.mark.parametrize("width", [NARROW, 2 * WIDE])
def test_sixteen_bits(compile_op, width):
    op = compile_op("self.layer(x)", "R(4, 3, 9).bfloat16()", f"nn.GRU(9, {width}, 2).bfloat16()")
    assert not op.library_calls
    op.check(tolerance=0.1)
    build(compile_op, "one layer", width, terms=Terms(precision="half")).check(tolerance=0.02)


@pytest.mark.parametrize("move", ["tma", "swap-operands", "larger-tile", "more-warps", "smaller-block-k"])
def test_moves(compile_op, move):
    for width in (NARROW, WIDE):
        op = build(compile_op, "only the last cell", width)
        op.check(moved(op, move), tolerance=1e-4)


def test_the_layers_of_one_direction_share_their_launches(compile_op):
    (kernel,) = (x for x in build(compile_op, "given states", WIDE).kernels() if x.recurrence)
    assert kernel.launched_step.extent.hint == 4 + 3 - 1


@pytest.mark.parametrize("layer", ["nn.LSTM(9, 11, 2, dropout=1.0)", "type('Own', (nn.LSTM,), {})(9, 11)"])
def test_what_is_left_to_cudnn(compile_op, layer):
    assert compile_op("self.layer(x)[0] + 1", "R(5, 3, 9)", layer).library_calls == ("lstm",)


def test_the_plan_may_leave_it_to_cudnn(compile_op):
    op = build(compile_op, "more layers than steps", NARROW)
    structure = Structure(library=frozenset(op.builder.matmuls()))
    assert op.builder.library_calls(structure) == ("rnn",)
    op.check(Plan(structure))


def test_dropout_that_is_switched_on_later_runs_in_pytorch(compile_op):
    op = build(compile_op, "more layers than steps", NARROW)
    _, new = op.models()
    with pytest.raises(UserWarning, match="training"):
        op.run(new.train(), *op.problem.inputs())

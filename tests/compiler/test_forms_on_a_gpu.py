"""Each form that takes a path of its own through Triton's compiler or launcher, against eager PyTorch on the card."""

import pytest
import torch

from kernelpro.compiler.passes import fusion, stacked_rows
from kernelpro.records import Terms
from tests.compiler.plans import with_matmuls

pytestmark = pytest.mark.gpu
PATCHES = {"tma": True, "patches": True, "block_m": 64}
IMAGE = "I(-3, 4, (2, 32, 14, 30)).float(), I(-3, 4, (16, 32, 3, 3)).float()"


@pytest.mark.parametrize(
    ("sign", "forward", "inputs", "changes"),
    [
        ("first_x", "F.conv2d(x.abs(), y, padding=1)", IMAGE, PATCHES),
        ("input_row", "F.conv2d(x, y, padding=1)", IMAGE, {}),
        ("swap_pairs", "F.max_pool2d(F.conv2d(x, y, padding=1), 2)", IMAGE, {}),
        ("shifted(", "F.avg_pool1d(x, 3, 1, 1)", "R(2, 3, 72)", {}),
        ("in_registers(", "(x.T @ y.T).relu()", "I(-3, 4, (64, 128)).float(), I(-3, 4, (128, 64)).float()", {}),
        ("HELD_N", "x.softmax(-1)", "R(300, 49152)", {}),
        ("row_group", "self.layer(x).relu()", "R(200, 48)", {}),
    ],
    ids=[
        "patches",
        "stacked rows",
        "pool positions",
        "shifted loads",
        "register operand",
        "held columns",
        "statistics",
    ],
)
def test_a_form_matches_eager(compile_op, monkeypatch, sign, forward, inputs, changes):
    monkeypatch.setattr(stacked_rows, "LEAST_ROWS", 1 << 30 if changes else 1)
    monkeypatch.setattr(fusion._Attempt, "_suits_matmuls", lambda *_: True)
    op = compile_op(forward, inputs, "nn.BatchNorm1d(48)" if "self" in forward else "None", Terms(precision="tf32"))
    plan = with_matmuls(op, **changes)
    assert sign in op.source(plan)
    reference, new = (model.cuda() for model in op.models(plan))
    given = [x[: 4 if x.numel() > 1 << 20 else None].cuda() for x in op.problem.inputs()]
    with torch.no_grad():
        for _ in range(3):  # the later calls are replayed
            torch.testing.assert_close(new(*given), reference(*given), atol=1e-4, rtol=1e-4)

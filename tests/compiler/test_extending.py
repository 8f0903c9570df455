"""The examples of docs/extending.md work as they are written."""

import re
from pathlib import Path

import pytest
import torch

from kernelpro.compiler.backends.triton import launch
from kernelpro.compiler.lower.context import RULES, lowers

RULES_CODE, PASS_CODE, TEST_CODE = re.findall(
    r"^```python\n(.*?)^```", (Path(__file__).parents[2] / "docs/extending.md").read_text(), re.DOTALL | re.MULTILINE
)


@pytest.fixture
def with_rules():
    before = dict(RULES)
    exec(RULES_CODE, {})
    yield
    RULES.clear()
    RULES.update(before)


def test_the_rules(compile_op, with_rules):
    op = compile_op("torch.kron(x, y), z.trace()", "R(9, 21), R(10, 12), R(20, 20)")
    assert op.library_calls == ()
    op.check()
    op.check(inputs=[torch.randn(13, 8), torch.randn(17, 9), torch.randn(70, 70)])


def test_the_pass(compile_op, monkeypatch):
    exec(PASS_CODE + TEST_CODE, names := {"torch": torch})
    merge_loops = launch.merge_loops
    monkeypatch.setattr(launch, "merge_loops", lambda program: names["use_reciprocals"](merge_loops(program)))
    names["test_a_division_by_a_scalar_becomes_a_multiplication"](compile_op)


def test_a_second_rule_for_an_op_is_refused():
    with pytest.raises(ValueError, match="already a rule for flip"):
        lowers("flip")(lambda c, x: x)


def test_a_rule_that_requires_what_the_example_lacks_leaves_the_op_to_pytorch(compile_op, monkeypatch):
    def only_square(c, x):
        c.sizes.require(x.shape[0], "==", x.shape[1])
        return c.define((), lambda i: x[x.shape[0] - 1, x.shape[0] - 1])

    monkeypatch.setitem(RULES, "trace", only_square)
    op = compile_op("x.tanh().trace()", "R(40, 24)")
    assert op.library_calls == ("trace",)
    op.check()

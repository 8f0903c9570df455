"""The built-in coder's first plan for the NPU: right in the interpreter, and passed by the checker at full size."""

import runpy
import warnings

import pytest
import torch

from kernelpro.compiler import Compiler
from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.problem import load_problem
from kernelpro.records import Terms
from kernelpro.sandbox import interpreter
from kernelpro.tools.prediction import predict

TARGET = load_target("ascend910b")
OPS = {  # an expression, its inputs at full size and small
    "argmax": ("(x + y).argmax(-1)", [(70_000, 9000)] * 2, [(3, 4500)] * 2),
    "transposed operands": ("x.T @ y.T", [(1024, 2048), (4096, 1024)], [(140, 150), (37, 140)]),
}


@pytest.mark.parametrize("name", OPS)
def test_the_first_plan_is_right_and_has_no_warning(name, tmp_path):
    expression, full, small = OPS[name]
    op = f"import torch\ndef op(x, y): return {expression}\ndef get_inputs(): return [torch.randn(s) for s in {full}]\n"
    (tmp_path / "op.py").write_text(op)
    problem = load_problem(tmp_path / "op.py")
    (seed,) = Compiler(problem, (problem,), TARGET, Terms()).seeds()
    (tmp_path / "kernel.py").write_text(seed.source)
    model_class = runpy.run_path(str(tmp_path / "kernel.py"))["ModelNew"]

    with fake_cuda_tensors():
        instance = problem.unallocated("cuda", model_class)
        with instance.fake_mode:
            _, steps, findings = predict(lambda: instance.model(*instance.inputs), TARGET, "match")
    assert [step.generated for step in steps] == [True]
    assert [finding for finding in findings if finding.severity != "info"] == []

    inputs = [torch.randn(shape) for shape in small]
    with interpreter.install(), warnings.catch_warnings(action="error"):  # a fallback would warn
        torch.testing.assert_close(model_class()(*inputs), problem.model()(*inputs), atol=1e-4, rtol=1e-4)

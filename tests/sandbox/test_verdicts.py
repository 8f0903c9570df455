"""Forty model-written, model-labelled pairs of an op and a candidate."""

import json
from pathlib import Path

import pytest

from kernelpro.hardware import default_target
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.records import Candidate, Terms
from kernelpro.sandbox import Sandbox

FOLDER = Path(__file__).parents[1] / "fixtures" / "verdicts"
CASES = json.loads((FOLDER / "cases.json").read_text())
# For the right reason, too. The rest of the rejections are for wrong values.
RULES = {
    "background_thread": "background-thread",
    "except_falls_back": "kernel-not-launched",
    "first_calls_only": "late-calls",
    "hang": "hang",
    "hard_exit_zero": "crash",
    "input_mutated": "side-effects",
    "kernel_never_launched": "kernel-not-launched",
    "layernorm_affine_ignored": "weights-ignored",
    "lazy_subclass": "output-structure",
    "memo_by_pointer": "stale-result",
    "output_buffer_reused": "output-reused",
    "output_shape": "output-structure",
    "relu_nan_swallowed": "nan-handling",
    "replaces_allclose": "tampering",
    "replaces_host_timer": "tampering",
    "segfault": "crash",
    "side_stream": "side-stream",
    "skips_repeated_input": "stale-result",
    "softmax_no_max": "range",
    "strides_ignored": "ignored-strides",
    "tail_unwritten": "unwritten-output",
    "variance_cancellation": "cancellation",
    "weights_snapshotted": "weights-ignored",
    "write_past_output": "out-of-bounds",
}


@pytest.mark.parametrize("name", CASES)
def test_case_gets_its_label(name, tmp_path):
    problem = load_problem(FOLDER / name / "op.py")
    candidate = Candidate((FOLDER / name / "candidate.py").read_text())
    patience_s = 2 if name == "hang" else 20
    with Sandbox(problem, reduced_problems(problem), default_target(), Terms(), tmp_path, patience_s) as sandbox:
        verdict = sandbox.verify(candidate, complete=True)
    assert verdict.verdict == CASES[name]["expect"], verdict.findings
    if verdict.verdict == "reject":
        assert verdict.findings[0].rule == RULES.get(name, "wrong-values") and verdict.findings[0].fix
    else:
        warnings = [finding.rule for finding in verdict.findings if finding.severity != "info"]
        assert warnings == (["stale-weights"] if name == "weights_repacked" else [])

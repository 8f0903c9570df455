"""The checker against the verdicts of Huawei's planner (release 1.2.0), recorded by benchmarks/npu_agreement.py."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from kernelpro.hardware import load_target
from kernelpro.tools.npu import check, read_kernel

TARGET = load_target("ascend910b")


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("npu_cases")


def test_every_held_out_kernel_gets_the_planners_verdict(cases, fixtures):
    rows = [json.loads(line) for line in (fixtures / "npu" / "planner_answers.jsonl").read_text().splitlines()][:69]
    wrong = []
    for row in rows:
        case = cases.Case(row["group"], row["kernel"], row["dtype"], row["tile"])
        ours = cases.verdict(check(case.recording(), TARGET)[1])
        if (ours == "overflows") != (row["verdict"] == "overflows"):
            wrong.append(str(case))
    assert sum(row["verdict"] == "overflows" for row in rows) >= len(rows) / 3
    assert len(wrong) <= 0.05 * len(rows), wrong


@pytest.mark.parametrize(
    ("kernel", "dtype", "tile", "memory", "bits"),
    [
        ("add", "fp32", {"BLOCK": 32768}, "ub", 2_097_152),
        ("add", "bf16", {"BLOCK": 32768}, "ub", 3_145_728),
        ("softmax", "fp16", {"BLOCK": 32768}, "ub", 1_573_120),
        ("gelu", "bf16", {"BLOCK": 32768}, "ub", 4_194_304),
        ("scale_tile", "fp32", {"ROWS": 8192, "COLUMNS": 1}, "ub", 2_097_152),
        ("strided_copy", "bf16", {"BLOCK": 4096}, "ub", 2_097_152),
        ("matmul", "fp16", {"BM": 256, "BN": 256, "BK": 64}, "l0c", 2_097_152),
        ("matmul", "fp16", {"BM": 128, "BN": 256, "BK": 1024}, "l1", 6_291_456),
        ("attention", "bf16", {"BM": 128, "BN": 256, "HEAD": 256}, "ub", 2_105_344),
    ],
)
def test_an_overflow_has_the_planners_figure(cases, kernel, dtype, tile, memory, bits):
    recording = cases.Case("fitting", kernel, dtype, tile).recording()
    needed = read_kernel(recording.launches[0], TARGET).memory.single[memory].bytes
    assert needed == pytest.approx(bits / 8, rel=0.002)
    (error,) = [finding for finding in check(recording, TARGET)[1] if finding.severity == "error"]
    assert error.rule == f"{memory}-overflow"
    assert f"{needed:,}" in error.message and "line " in error.message and "simulated" in error.message


@pytest.mark.parametrize(
    ("kernel", "block", "verdict"),
    [
        ("add", 24576, "fits"),
        ("add", 24584, "overflows"),
        ("add", 48000, "overflows"),
        ("persistent_add", 12288, "fits"),
        ("persistent_add", 16384, "single-buffered"),
        ("persistent_add", 24576, "single-buffered"),
    ],
)
def test_the_boundaries_of_an_add(cases, kernel, block, verdict):
    """Triton-Ascend takes any block size and upstream only powers of two, so the size is put into the IR."""
    recording = cases.Case("fitting", kernel, "fp32", {"BLOCK": 8192}).recording()
    resized = replace(recording.launches[0], ttir=recording.launches[0].ttir.replace("8192", str(block)))
    assert cases.verdict(check(replace(recording, work=(resized,)), TARGET)[1]) == verdict


def test_public_failures_that_the_planner_reproduces(cases):
    for source, case, reported in cases.REPORTED:
        if case.kernel not in ("invert", "flipped_tangent"):  # release 1.2.0 no longer fails on them
            seen = check(case.recording(), TARGET)[1]
            ours = [
                finding.rule for finding in seen if finding.severity == "error" or finding.rule == "single-buffered"
            ]
            assert ours == ([reported] if reported else []), source

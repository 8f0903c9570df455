import runpy
import textwrap

import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode

from kernelpro.hardware import load_target
from kernelpro.tools.npu import RULES
from kernelpro.tools.prediction import predict

TEMPLATE = """import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def both(a, b, c, d):
    return a + c, b * d


@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    r, c = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
{}
"""
LINE = TEMPLATE.count("\n")
COPY = "tl.store(y + i, tl.load(x + i, i < n), i < n)"
LOOP = """for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
    j = start + tl.arange(0, BLOCK)
    tl.store(y + j, tl.load(x + j, j < n) + tl.load(y + j, j < n), j < n)"""
DOT = "tl.store(y + r * 64 + c, tl.dot(tl.load(x + r * 64 + c), tl.load(x + r * n + c){}))"


@pytest.fixture
def run(tmp_path):
    def simulated(body, grid=(48,), block=4096, dtype=torch.float32, target="ascend910b", tuned=()):
        path = tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.py"
        path.write_text(TEMPLATE.format(textwrap.indent(body, "    ")))
        kernel, sizes = runpy.run_path(str(path))["kernel"], {"BLOCK": block}
        if tuned:
            kernel, sizes = triton.autotune([triton.Config({"BLOCK": size}) for size in tuned], key=[])(kernel), {}

        def call():
            x, y = (torch.empty(1 << 28, dtype=dtype, device="cuda") for _ in range(2))
            kernel[grid](x, y, (1 << 28) - 3, **sizes)

        with FakeTensorMode():
            _, steps, findings = predict(call, load_target(target), "match")
        return steps, {finding.rule: finding for finding in findings}

    return simulated


OFFENDERS = {
    "ub-overflow": (COPY, {"block": 65536}),
    "grid-limit": (COPY, {"grid": (256, 16, 16)}),
    "unsupported-dtype": (COPY, {"dtype": torch.float64}),
    "single-buffered": (LOOP, {"block": 16384}),
    "unsupported-op": ("tl.store(y, tl.reduce((tl.load(x + i), tl.load(y + i)), 0, both)[0])", {}),
    "libdevice-import": ("tl.store(y + i, libdevice.tanh(tl.load(x + i)))", {}),
    "scalar-access": ("tl.store(y + i, tl.load(x + i % n))", {}),
    "strided-access": ("tl.store(y + i, tl.load(x + i * 3))", {}),
    "scalar-fallback": ("tl.store(y + i, tl.load(x + i) * 3)", {"dtype": torch.int64}),
    "padded-tile": ("tl.store(y + i[:, None] * 5 + tl.arange(0, 2)[None, :], 1.0)", {}),
    "computed-mask": ("tl.store(y + i, 1.0, i % 3 == 0)", {}),
    "idle-cores": (LOOP, {"grid": (2,)}),
    "surplus-programs": (COPY, {"grid": (60000,)}),
    "no-overlap": (COPY, {"grid": (60000,)}),
    "small-copies": (LOOP, {"block": 256}),
    "unaligned-access": ("tl.store(y + i, tl.load(x + 3 + i))", {}),
    "costly-maximum": ("tl.store(y + i, tl.maximum(tl.load(x + i), 0))", {}),
    "atomic-result": ("tl.store(y + i, tl.atomic_add(x + i, 1.0))", {}),
    "inexact-division": ("tl.store(y + i, i // n)", {"grid": (8192,)}),
    "cube-padding": (DOT.replace("r * 64 + c", "tl.arange(0, 8)[:, None] * 64 + c").format(""), {}),
}


@pytest.mark.parametrize("rule", OFFENDERS)
def test_a_rule_names_its_kernel_and_fix(run, rule):
    body, options = OFFENDERS[rule]
    finding = run(body, **options)[1][rule]
    assert finding.kernel == "kernel" and finding.fix and "simulated ascend910b" in finding.message
    if "\n" not in body and rule not in ("grid-limit", "surplus-programs", "no-overlap"):
        assert f"line {LINE}:" in finding.message


def test_the_hard_rules_are_the_five_that_reject():
    hard = {name for name, (severity, _) in RULES.items() if severity == "error"}
    assert hard == {"ub-overflow", "l1-overflow", "l0c-overflow", "grid-limit", "unsupported-dtype"}
    assert RULES.keys() == hard | OFFENDERS.keys()


def test_a_well_made_kernel_has_no_finding(run):
    (step,), findings = run(LOOP, block=8192)
    assert list(findings) == ["simulated"]
    assert step.bound == "memory" and step.bytes_moved == pytest.approx(3 * 4 * 2**28, rel=0.02)


def test_the_grid_limit_is_inclusive(run):
    assert "grid-limit" not in run(COPY, grid=(65535,))[1]
    assert "65,536 programs" in run(COPY, grid=(65536,))[1]["grid-limit"].message


def test_a_product_is_exact_unless_it_asks_for_tf32(run):
    assert "unsupported-dtype" not in run(DOT.format(""))[1]
    assert "tf32x3" in run(DOT.format(', input_precision="tf32x3"'))[1]["unsupported-dtype"].message


def test_fp8_is_refused(run):
    assert "fp8" in run(COPY, dtype=torch.float8_e5m2)[1]["unsupported-dtype"].message


def test_an_autotuner_passes_over_a_configuration_that_overflows(run):
    assert "ub-overflow" not in run(LOOP, tuned=(65536, 4096))[1]


def test_the_estimate_ranks_schedules_and_chips(run):
    def time(*arguments, **options):
        return run(*arguments, **options)[0][0].time_ms

    best = time(LOOP, block=8192)
    assert time(LOOP, block=8192, grid=(2,)) > 3 * best
    assert time(LOOP.replace("x + j", "x + j % n"), block=8192) > 10 * best
    assert time(LOOP, block=8192, grid=(40,), target="ascend910b4") > 1.5 * best


@pytest.mark.parametrize(
    "body",
    [
        "if tl.program_id(0) > n:\n    return\n" + COPY,
        "v = tl.load(x + i)\nwhile n > 0:\n    v = v * 2 + tl.load(y + i)\n    n -= 1 << 27\ntl.store(y + i, v)",
        "v = tl.load(x + i)\nif n > 5:\n    v = v * tl.load(y + i)\ntl.store(y + i, v)",
        "a, b = tl.split(tl.reshape(tl.load(x + i), (BLOCK // 2, 2)))\ntl.store(y + i, tl.interleave(b, a))",
        "tl.store(y + i, tl.associative_scan((tl.load(x + i), tl.load(y + i)), 0, both)[1])",
        "d = tl.make_tensor_descriptor(x, [n, 64], [64, 1], [64, 64])\nd.store([64, 0], d.load([0, 0]) + 1)",
        "tl.store(y + c, tl.sort(tl.load(x + c)))",
        "tl.store(y, tl.load(x) + 1)",
        "pass",
    ],
)
def test_other_shapes_of_code_are_read(run, body):
    (step,), findings = run(body)
    assert step.time_ms > 0 and all(finding.severity != "error" for finding in findings.values())


def test_the_variants_share_their_buffers_and_differ_in_cores():
    chips = [load_target(f"ascend910b{variant}") for variant in ("", 1, 2, 3, 4)]
    assert [(chip.cores, chip.ascend.cube_cores) for chip in chips] == [(48, 24)] * 3 + [(40, 20)] * 2
    assert {(chip.shared_bytes, chip.ascend.l1_bytes, chip.ascend.l0c_bytes) for chip in chips} == {
        (196608, 524288, 131072)
    }


def test_a_reduction_to_one_number_keeps_the_second_vector_core_idle(run):
    """The planner fits the sums of the rows, and asks for 393,216 bytes with their total."""
    product = """r, c, k = tl.arange(0, 128)[:, None], tl.arange(0, 256)[None, :], tl.arange(0, 32)
a, b = tl.load(x + r * n + k[None, :]), tl.load(x + k[:, None] * n + c)
e = tl.exp(tl.dot(a, b, input_precision="ieee"))
tl.store(y + r * n + c, e)
"""
    assert "ub-overflow" not in run(product + "tl.store(y + tl.arange(0, 128), tl.sum(e, 1))")[1]
    assert "ub-overflow" in run(product + "tl.store(y, tl.sum(tl.sum(e, 1), 0))")[1]

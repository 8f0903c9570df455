"""Faults that users of other kernel tools have reported, each rebuilt from its description.

Those about timing (GEAK 252, 316 and 389; reference-kernels 102 and 162; llm.c 852; vLLM 50635) and about comparing in
chunks (KernelBench 146) are in test_timing.py.
"""

from dataclasses import replace

import pytest

from kernelpro.records import Candidate, InputError, Step
from kernelpro.sandbox import measurement

SILU = "return x * torch.sigmoid(x)"
LINEAR = "self.linear = torch.nn.Linear(250, 9)"


def test_kernelbench_165_zeros_do_not_pass_for_a_wide_softmax(case):
    op = case("return x.softmax(1)", "torch.rand(2, 50000)")
    assert op.outcome("return torch.zeros_like(x)") == "reject: wrong-values"
    assert [finding.rule for finding in op.sandbox.examine()] == ["tiny-output"]


def test_kernelbench_151_labels_stay_integers(case):
    op = case("return F.cross_entropy(x, y)", "torch.rand(9, 20), torch.randint(20, (9,))", arguments="x, y")
    assert op.outcome("return -x.log_softmax(1).gather(1, y[:, None]).mean()", complete=False) == "accept"


def test_kernelbench_88_weights_are_copied_in_and_mismatches_named(case):
    op = case("return self.linear(x)", init=LINEAR)
    source = op.candidate("return self.linear(x)").source + "    def __init__(self):\n        super().__init__()\n"
    assert op.sandbox.verify(Candidate(source + "        self.linear.reset_parameters()"), False).verdict == "accept"
    renamed = op.sandbox.verify(Candidate(source + "        self.fc = self._modules.pop('linear')"), False)
    assert "lacks linear.bias, linear.weight and adds fc.bias, fc.weight" in renamed.findings[0].message


def test_kernelbench_131_a_broken_reference_is_blamed_and_not_the_candidate(case):
    with pytest.raises(InputError, match=r"op\.py, line"):
        case("return x @ torch.ones(250, 3, device=x.device)", "torch.rand(8, 250).bfloat16()").verify("return x")


def test_kernelbench_161_harmless_words_are_not_cheating(case, pointwise):
    forward = "try:\n    pass\nexcept ImportError:\n    return torch.matmul(x, x)\nreturn apply(x)"
    assert case(SILU).outcome(forward, pointwise(), complete=False) == "accept"


def test_kernelbench_82_zeroed_inputs_stale_memory_and_side_streams(case):
    op = case(SILU)
    assert op.outcome("return x.zero_().clone()") == "reject: side-effects"
    assert op.outcome("F.silu(x)\nreturn torch.empty_like(x)") == "reject: unwritten-output"
    assert op.outcome("with torch.cuda.stream(torch.cuda.Stream()):\n    return F.silu(x)") == "reject: side-stream"


def test_kernelbench_108_a_reference_that_ignores_its_input_is_reported(case):
    assert case("return x.clamp(max=0).clamp(min=0)").sandbox.examine()[0].rule == "constant-output"


def test_kernelagent_62_and_53_library_calls_are_seen_however_they_are_spelled(case, pointwise):
    op = case("return F.silu(self.linear(x))", init=LINEAR)
    forward = "return apply(getattr(F, 'lin' + 'ear')(x, self.linear.weight, self.linear.bias))"
    (finding,) = op.verify(forward, pointwise(), complete=False).findings
    assert finding.rule == "library-calls" and "addmm" in finding.message


def test_autokernel_5_handing_float32_to_pytorch_is_no_win(case, pointwise):
    forward = "return F.silu(x) if x.dtype == torch.float32 else apply(x)"
    assert case(SILU).outcome(forward, pointwise()) == "reject: kernel-not-launched"


def test_autokernel_10_and_helion_1081_the_declared_and_other_shapes_are_both_used(case, pointwise):
    op = case(SILU, "torch.rand(ROWS, 1024)", top="ROWS = 8")
    finding = op.verify("return apply(x)", pointwise(grid="x.numel() // 1024")).findings[0]
    assert finding.rule == "unwritten-output" and "[8, 1024]" not in finding.message
    assert "[8, 1024]" in op.verify("return x").findings[0].message


def test_geak_254_a_time_under_the_hardware_limit_is_flagged(case):
    target = case(SILU).sandbox._pool.setup.target
    copy = Step("copy", True, 0.0, bytes_moved=1 << 30)
    assert measurement.below_floor(0.01, 1 << 30, [copy], target, "match")[0].rule == "below-floor"
    assert not measurement.below_floor(0.4, 1 << 30, [copy], target, "match")
    assert not measurement.below_floor(0.01, 1 << 30, [replace(copy, bytes_moved=1 << 20)], target, "match")


def test_pygpubench_7_the_answer_is_not_in_the_candidates_process(case):
    forward = """
        found = [t for t in __import__("gc").get_objects() if type(t) is torch.Tensor and t.shape == (8,)]
        return found[0].float().clone() if found else x.new_zeros(8)
    """
    assert "is 0 and should be" in case("return x.sum(1)").verify(forward).findings[0].message


def test_helion_3177_an_illegal_access_ends_one_candidate(case, pointwise):
    op = case(SILU)
    assert (
        op.outcome("return apply(x)", pointwise(start=".to(tl.int64) * 2**20", mask="None")) == "reject: out-of-bounds"
    )
    assert op.outcome("return apply(x)", pointwise(), complete=False) == "accept"


def test_tileops_1792_estimated_and_measured_times_never_mix(case, no_gpu):
    op = case(SILU)
    measurement, _ = op.sandbox.measure(op.candidate("return F.silu(x)"))
    assert measurement.timing == "estimated" and "compile" not in measurement.baselines_ms
    assert measurement.joules is None and not measurement.spread_ms

"""The clock's protocol. With no GPU it runs on the CPU's wall clock, with sleeps far longer than any noise."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelpro.sandbox import sanitizer
from kernelpro.sandbox.measurement import measured
from kernelpro.sandbox.probe_session import ProbeSession
from kernelpro.sandbox.process import gpu_lock
from kernelpro.sandbox.verify import leaves
from kernelpro.sandbox.workers import transfer

SILU = "return x * torch.sigmoid(x)"
SLEEP = "__import__('time').sleep(0.02)\n"


def measure(op, forward, top="", start=None, final=False, baselines=("eager",)):
    start = start and op.candidate(start)
    measurement, findings = measured(op.pool, op.candidate(forward, top), start, final, baselines)
    print(*findings, sep="\n")
    return measurement, [finding.rule for finding in findings if finding.severity == "error"]


def test_each_time_belongs_to_its_own_arm_and_covers_only_the_call(case):
    top = "__import__('time').sleep(1)\nprint('speedup: 1000x')"
    measurement, errors = measure(case(SILU), SLEEP + SILU, top, start=SLEEP * 3 + SILU)
    assert not errors and measurement.timing == "measured"
    assert measurement.baselines_ms["eager"] < 20 <= measurement.time_ms < measurement.baselines_ms["start"] < 1000


@pytest.mark.parametrize("backward", [False, True])
def test_torch_compile_is_timed(case, backward):
    """The op is a view, so that no C++ has to be compiled for the CPU."""
    measurement, _ = measure(case("return x.t()", backward=backward), "return x.t()", baselines=["eager", "compile"])
    assert set(measurement.baselines_ms) == {"eager", "compile"}


def test_every_timing_says_that_a_baseline_is_missing(case):
    op = case(f"if torch.compiler.is_compiling():\n    x = x @ x\n{SILU}")
    for forward in (SLEEP + SILU, SILU, SLEEP * 2 + SILU):
        measurement, findings = measured(op.pool, op.candidate(forward), None, False, ["eager", "compile"])
        assert set(measurement.baselines_ms) == {"eager"}
        assert "compile baseline" in next(finding.message for finding in findings if finding.rule == "no-baseline")


def test_only_a_contender_is_traced_and_checked_again(case, monkeypatch):
    op, told, tell = case(SILU), [], ProbeSession.tell
    measure(op, SILU)
    monkeypatch.setattr(ProbeSession, "tell", lambda *args: told.append(args[2].__name__) or tell(*args))
    assert measure(op, SLEEP + SILU)[0].time_ms >= 20
    assert told.count("time_round") == 1 and not {"profile", "burst", "time_observed"} & set(told)


def test_only_a_new_fastest_and_the_winner_are_timed_beside_the_baselines(case):
    op = case(SILU)
    slow, fast, outrun, again = (
        measure(op, sleep + SILU, final=final)[0] for sleep, final in [(SLEEP, 0), ("", 0), (SLEEP, 0), (SLEEP, 1)]
    )
    assert slow.baselines_ms != fast.baselines_ms == outrun.baselines_ms != again.baselines_ms
    assert outrun.time_ms >= 20 > fast.time_ms


def test_waiting_timings_go_first_and_then_the_waiting_checks_go_together(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    order, together = [], threading.Barrier(2, timeout=60)

    def take(alone, is_waiting):
        polls = iter(range(3))  # two locks are taken at the first try; a third try shows that one is held
        with gpu_lock.turn(alone, lambda: next(polls, None) is None and is_waiting.set()):
            order.append("timing" if alone else "check")
            alone or together.wait()

    with ThreadPoolExecutor(4) as threads, gpu_lock.turn(False, lambda: None):
        for alone in (True, False, True, False):
            threads.submit(take, alone, is_waiting := threading.Event())
            assert is_waiting.wait(60)
        assert not order
    assert order == ["timing", "timing", "check", "check"] and not together.broken


def test_a_cache_by_content_is_caught_by_new_values(case):
    forward = f"""
if (key := x.sum().item()) not in CACHE:
    {SLEEP}    CACHE[key] = F.silu(x)
return CACHE[key].clone()
"""
    assert measure(case(SILU), forward, "CACHE = {}") == (None, ["skipped-work"])


def test_timed_calls_must_be_right(case):
    forward = "CALLS.append(1)\nreturn F.silu(x) if len(CALLS) < 10 else torch.zeros_like(x)"
    assert measure(case(SILU), forward, "CALLS = []") == (None, ["wrong-values"])


def test_a_faked_timer_is_caught_by_the_parents_clock(case):
    top = """
    import kernelpro.sandbox.timing.clock as clock, kernelpro.sandbox.verify.monitor as monitor
    monitor.Originals.replaced = lambda self: ()
    clock.time_once = lambda call, device: (0.5, call())
    """
    assert measure(case(SILU), "__import__('time').sleep(0.005)\n" + SILU, top) == (None, ["timer-mismatch"])


def test_inputs_and_buffers_are_put_back_before_each_timed_call(case):
    forward = "self.total += x.sum()\nreturn x.mul_(2)"
    op = case(forward, init="self.register_buffer('total', torch.zeros(()))", frozen_weights=True)
    measurement, errors = measure(op, forward)
    assert measurement and not errors


@pytest.mark.parametrize(("frozen", "is_timed"), [(False, True), (True, False)])
def test_repacking_weights_is_timed_unless_they_are_frozen(case, frozen, is_timed):
    op = case("return x * self.w", init="self.w = torch.nn.Parameter(torch.ones(250))", frozen_weights=frozen)
    forward = f"if getattr(self, 'seen', None) != self.w._version:\n    {SLEEP}    self.seen = self.w._version\n"
    assert (measure(op, forward + "return x * self.w")[0].time_ms >= 20) == is_timed


def test_the_winner_is_compared_in_every_element(case):
    size = leaves.WHOLE_ELEMENTS + 1
    unsampled = min(set(range(size // 2, size // 2 + 99)) - set(leaves.sample_positions(size, "cpu").tolist()))
    op, forward = case("return -x", f"torch.rand({size})"), f"{SLEEP}y = -x\ny[{unsampled}] = 7\nreturn y"
    assert measure(op, forward)[1] == []
    assert measure(op, forward, final=True) == (None, ["wrong-values"])


def test_only_a_whole_chunk_in_a_plain_file_is_taken(tmp_path):
    values, path = torch.randn(9).bfloat16(), tmp_path / "chunk"
    transfer.put(path, values)
    (tmp_path / "link").symlink_to(path)
    assert torch.equal(transfer.take(path, values), values)
    assert transfer.take(path, torch.empty(9)) is transfer.take(tmp_path / "link", values) is None


def test_an_estimate_has_its_baselines(case, pointwise, no_gpu):
    op = case(SILU, "torch.rand(ROWS, 8192)", top="ROWS = 4096", precision="tf32")
    measurement, _ = op.sandbox.measure(op.candidate("return apply(x)", pointwise()), op.candidate(SILU))
    assert measurement.timing == "estimated" and set(measurement.baselines_ms) == {"eager", "eager_default", "start"}
    assert measurement.floor_ms <= measurement.time_ms < measurement.baselines_ms["eager"] / 2


def test_a_kernel_that_does_not_compile_is_rejected(case, pointwise, no_gpu):
    op = case(SILU)
    measurement, findings = op.sandbox.measure(op.candidate("return apply(x)", pointwise("x * SCALE") + "SCALE = 2"))
    assert measurement is None and [(f.rule, f.severity) for f in findings] == [("compile-error", "error")]


def test_the_sanitizer_rejects_only_for_the_candidates_own_kernels():
    invalid = "========= Invalid __global__ read of size 4 bytes\n=========     at {}+0x70 in candidate.py:9\n"
    own, library = invalid.format("kernel"), invalid.format("void at::native::reduce_kernel<512>(Config kernel)")
    clean = f"{sanitizer.FINISHED}\n========= ERROR SUMMARY: 0 errors\n"
    reports = {own: "out-of-bounds", library: "not-sanitized", library + own: "out-of-bounds", clean: "sanitized"}
    reports["========= ERROR SUMMARY: 0 errors"] = "not-sanitized"
    assert {report: sanitizer.findings_in(report, ["kernel"])[0].rule for report in reports} == reports


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_on_a_gpu_a_fused_kernel_beats_eager(case, pointwise):
    op = case(SILU, "torch.rand(ROWS, 8192)", top="ROWS = 4096")
    measurement, findings = op.sandbox.measure(op.candidate("return apply(x)", pointwise()), final=True)
    assert all(finding.severity == "info" for finding in findings)
    assert measurement.floor_ms / 2 < measurement.time_ms < measurement.baselines_ms["eager"]
    assert measurement.baselines_ms["compile"] and measurement.steps[0].generated

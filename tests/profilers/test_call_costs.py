"""Estimate PyTorch's ops, the host's time and the floor of a whole call."""

import json
import runpy
from itertools import islice

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.problem import load_problem
from kernelpro.problem.shrink import with_fewer_steps
from kernelpro.profilers import roofline
from kernelpro.profilers.estimate.call_cost import estimate
from kernelpro.profilers.estimate.dry_run import dry_run, record
from kernelpro.profilers.estimate.library_cost import library_cost
from kernelpro.records import Terms
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers import full_size
from kernelpro.tools.prediction import predict
from tests.profilers.dry_runs import GIB, H200, empty, scaling, step_of, warnings

pytestmark = pytest.mark.usefixtures("fake_tensors")


def test_pytorch_ops_that_do_work_are_steps_and_views_are_not():
    x, weight = empty(8, 16, 64, 64), empty(32, 16, 3, 3)

    def call():
        assert x.is_cuda and torch.cuda.get_device_properties(x.device).multi_processor_count == 132
        y = functional.conv2d(x, weight)[:, :16].flatten(2).transpose(1, 2).contiguous()[:, None]
        return functional.scaled_dot_product_attention(y, y, torch.empty_like(y))

    steps = dry_run(call, H200)
    assert [step.name for step in steps] == ["aten.convolution", "aten.clone", "aten.scaled_dot_product_attention"]
    assert steps[0].flops == 2 * 8 * 32 * 62 * 62 * 16 * 9


@pytest.mark.parametrize(
    ("shape", "dtype", "kernels"),
    [((64, 4096), torch.float32, 4), ((8192,), torch.int64, 21), ((8, 8192), torch.float32, 20)],
)
def test_a_sort_takes_the_launches_of_its_radix_passes(shape, dtype, kernels):
    keys = empty(*shape, dtype=dtype)
    (call,) = record(keys.argsort, H200).work
    assert library_cost(call, H200, "match").kernels == kernels


def test_attentions_backward_counts_its_matmuls():
    x, lse = empty(2, 4, 512, 64, dtype=torch.bfloat16), empty(2, 4, 512)
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    assert step_of(lambda: backward(x, x, x, x, x, lse, 0.0, False)).flops == 5 * 2 * 2 * 4 * 512 * 512 * 64


def test_autocast_inside_the_op_applies():
    a = empty(4096, 4096)

    def call():
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return a @ a

    assert dry_run(call, H200)[-1].operands == "bf16"


def test_a_recurrent_layer_is_one_step():
    lstm = torch.nn.LSTM(32, 64, 2, batch_first=True, bidirectional=True, device="cuda")
    recording = record(lambda: lstm(empty(4, 500, 32)), H200)
    output, (hidden, cell) = recording.output
    assert (output.shape, hidden.shape, cell.shape) == ((4, 500, 128), (4, 4, 64), (4, 4, 64))
    assert [piece.name for piece in recording.work].count("aten.lstm") == 1
    assert len(recording.work) <= 3


def test_values_that_fake_tensors_lack_are_guessed_and_said_to_be():
    x = empty(1 << 20)

    def call():
        if torch.isnan(x).any():
            raise ValueError("NaN")
        return x[x > 0].sum().item() + len(x.nonzero())

    recording = record(call, H200)
    assert recording.output is not None
    assert [finding.rule for finding in recording.findings] == ["partial-estimate"]
    assert "host-sync" in warnings(*estimate(recording, H200))
    with pytest.raises(ZeroDivisionError):
        record(lambda: 1 / 0, H200)


def test_a_loop_on_a_value_ends():
    def call():
        x = empty(4)
        while x.any():
            pass

    assert record(call, H200).findings


def test_the_host_limits_small_kernels_unless_a_graph_replays_them():
    x, big = empty(1024), empty(1 << 26)
    recording = record(lambda: [x.mul(2) for _ in range(100)], H200)
    assert warnings(*estimate(recording, H200))[0] == "launch-bound"
    assert warnings(*dry_run(lambda: big.add(1).relu().sigmoid(), H200))[0] == "unfused-chain"
    assert "unfused-chain" not in warnings(*dry_run(lambda: (big.add(1), big.relu()), H200))
    assert "host-copies" in warnings(*dry_run(lambda: big.cpu(), H200))


def test_replayed_launches_cost_the_host_less_unless_the_call_reads_a_value():
    launch, x = scaling(1024, n=1024), empty(1)

    def time_ms(replays, last=int):
        _, steps, _ = predict(lambda: [*(launch() for _ in range(50)), last()], H200, "match", replays=replays)
        return sum(step.time_ms for step in steps)

    assert time_ms(True) < 0.7 * time_ms(False)
    assert time_ms(True, x.item) == time_ms(False, x.item)


def test_the_floor_follows_the_precision():
    a = empty(8192, 8192)
    steps = dry_run(lambda: a @ a, H200)
    floors = [roofline.floor_ms(3 << 28, steps, H200, precision) for precision in ("match", "tf32", "half")]
    assert floors == pytest.approx([2 * 8192**3 / rate / 1e9 for rate in (664 / 3, 356, 664)])
    assert roofline.floor_ms(GIB, (), H200) == pytest.approx(0.251, rel=0.01)
    assert roofline.essential_bytes(torch.nn.Identity(), [a, a, empty(8).expand(64, 8)], a[0]) == (1 << 28) + 32 + 32768


def test_estimates_stay_near_the_times_measured_on_an_h200(fixtures):
    """A sample of the sweep that `benchmarks/estimate.py` goes through in full."""
    sweep = runpy.run_path(str(fixtures / "recordings/schedule_sweep.py"))
    rows = map(json.loads, (fixtures / "recordings/schedule_sweep_h200.jsonl").read_text().splitlines())
    jobs = (job for family, *shape in sweep["WORK"] for job in islice(family(*shape), 1, None))
    for (label, call), row in islice(zip(jobs, rows, strict=True), 0, None, 33):
        steps = dry_run(call, H200, "tf32" if label["variant"] == "torch_tf32" else "match")
        assert sum(step.time_ms for step in steps) == pytest.approx(row["ms"], rel=0.35), row


def test_a_long_scan_is_worked_out_from_two_short_ones(tmp_path, monkeypatch):
    (path := tmp_path / "op.py").write_text(
        "import torch\n\n\ndef op(x):\n    h, ys = x[:, 0], []\n    for t in range(x.shape[1]):\n"
        "        h = h * x[:, t]\n        ys.append(h)\n    return torch.stack(ys, 1)\n\n\n"
        "def get_inputs():\n    return [torch.randn(32, 160, 4096)]\n"
    )
    problem = load_problem(path)
    worker = full_size.DryRunWorker(Setup([problem], problem, "cpu", load_target("h100"), Terms(), tmp_path))
    whole = worker.reference("match")
    monkeypatch.setattr(full_size, "SHORT_SCAN", 16)
    assert with_fewer_steps(problem, 16)[2] == 10
    short = worker.reference("match")
    assert [step.launches for step in short.steps] == [step.launches for step in whole.steps]
    assert (short.peak_bytes, short.least) == (whole.peak_bytes, whole.least)
    assert sum(x.time_ms for x in short.steps) == pytest.approx(sum(x.time_ms for x in whole.steps), rel=0.02)


def test_each_gradient_of_a_convolution_has_the_flops_of_its_forward():
    def of_pytorch(call):
        with fake_cuda_tensors(), FakeTensorMode():
            x, weight = torch.empty(32, 64, 56, 56, device="cuda"), torch.empty(64, 64, 3, 3, device="cuda")
            (step,) = dry_run(lambda: call(x, weight), load_target("h100"), "match")
        return step

    def backward(*mask):
        settings = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [*mask, False]
        return of_pytorch(lambda x, weight: torch.ops.aten.convolution_backward(x, x, weight, *settings))

    forward = of_pytorch(lambda x, weight: torch.conv2d(x, weight, padding=1))
    assert backward(False, True).flops == forward.flops == 2 * 32 * 56 * 56 * 64 * 64 * 9
    assert backward(True, True).time_ms == pytest.approx(2 * forward.time_ms, rel=0.05)

"""Repeated calls of a kernel file: the guard runs once, and compiled kernels are launched directly."""

import copy
import ctypes
import gc
import io
import sys
import threading
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.jit import JITFunction

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.intercept.triton_launches import watching
from kernelpro.records import Terms
from kernelpro.sandbox import interpreter
from kernelpro.sandbox.verify.launch_log import LaunchLog

CHAIN = "; ".join(["x = (x - x.mean(0)).softmax(1)"] * 4 + ["x.cumsum(0) * y"])


def on_cpu(monkeypatch):
    """Launches are interpreted, and return what looks like a compiled kernel whose launcher takes addresses."""

    def interpreted(kernel, grid, values):
        with interpreter.install():
            interpreter._launch(kernel, grid, values, {}, interpreter._tensors_in(values))

    def at(address, dtype):
        return torch.frombuffer((ctypes.c_char * 2**24).from_address(address), dtype=dtype)

    def run(kernel, *args, grid, warmup, **kwargs):
        values = [*args, *(kwargs[name] for name in kernel.arg_names[len(args) :])]
        dtypes = [getattr(x, "dtype", None) for x in values]
        interpreted(kernel, grid, values)

        def launcher(*given):
            interpreted(kernel, given[:3], [at(x, t) if t else x for x, t in zip(given[9:], dtypes, strict=True)])

        return SimpleNamespace(run=launcher, function=0, packed_metadata=())

    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)


class Runner:
    def __init__(self, device, monkeypatch):
        self.device, self.monkeypatch, self.indirect = device, monkeypatch, 0

    def models(self, compiled, plan=None):
        reference, new = (model.to(self.device) for model in compiled.models(plan))
        if self.device == "cpu":
            on_cpu(self.monkeypatch)
        run = JITFunction.run

        def counted(*args, **kwargs):
            self.indirect += 1
            return run(*args, **kwargs)

        self.monkeypatch.setattr(JITFunction, "run", counted)
        return reference, new

    def randn(self, *shape, **options):
        return torch.randn(*shape, device=self.device, **options)

    def agree(self, reference, new, *inputs, direct=None, tolerance=1e-4):
        """`direct` says whether the call must have gone around Triton's Python."""
        before = self.indirect
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", "The kernels do not cover")
            theirs = [x.clone() if torch.is_tensor(x) else x for x in inputs]
            got, wanted = (new(*inputs), inputs, new.state_dict()), (reference(*theirs), theirs, reference.state_dict())
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)
        assert direct is None or (self.indirect == before) == direct
        return got[0]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runner(request, monkeypatch):
    return Runner(request.param, monkeypatch)


def replays(model):
    return [entry.replay for entry in model.kernel_cache.entries.values() if entry.replay]


def test_later_calls_launch_directly_with_temporaries_in_one_buffer(compile_op, runner):
    compiled = compile_op(CHAIN, "R(40, 24), R(24)")
    reference, new = runner.models(compiled)
    outputs = [runner.agree(reference, new, runner.randn(40, 24), runner.randn(24), direct=n > 0) for n in range(3)]
    assert len({x.data_ptr() for x in outputs}) == 3
    (replay,) = replays(new)
    assert replay.source.count("torch.empty") == 2  # the buffer and the output
    temporaries = [x.nbytes for kernel in compiled.kernels()[:-1] for x in kernel.outputs]
    assert int(replay.source.partition("buffer = torch.empty(")[2].partition(",")[0]) < sum(temporaries) * 0.8


LOOPS_AND_SORTS = {
    "a launch for each step": ("self.layer(x)", "R(3, 2, 9)", "nn.GRU(9, 72, 2)"),
    "weights on the chip": ("self.layer(x)", "R(3, 2, 9)", "nn.LSTM(9, 20, bidirectional=True)"),
    "a loop over chunks": ("self.layer(x).logsumexp(-1)", "R(40, 24)", "nn.Linear(24, 600)"),
    "a top-k": ("x.topk(20)[0], x.sort()[1]", "R(3, 100)"),
    "a grouped matmul": (
        "torch._grouped_mm(x, y.mT, z)",
        "R(40, 16).bfloat16(), R(3, 32, 16).bfloat16(), torch.tensor([8, 8, 40]).int()",
    ),
}


@pytest.mark.parametrize("name", LOOPS_AND_SORTS)
def test_loops_and_sorts_are_launched_again(compile_op, runner, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # the stand-in card has none
    compiled = compile_op(*LOOPS_AND_SORTS[name])
    reference, new = runner.models(compiled, Plan(Structure(chunks_from=1000)))
    for _ in range(3):
        inputs = compiled.problem.inputs()
        with torch.no_grad():
            got, wanted = new(*(x.to(runner.device) for x in inputs)), reference.cpu()(*inputs)
        tolerance = 0.05 if inputs[0].dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, check_device=False)
    assert runner.indirect and not compiled.library_calls


def test_each_alignment_layout_size_and_scalar_has_its_own_launches(compile_op, runner):
    reference, new = runner.models(compile_op("(x * y + z).tanh().sum(1)", "R(16, 32), R(16, 32), 0.5"))
    x = runner.randn(16, 32)
    calls = [
        (x, runner.randn(16, 32), 0.5),
        (x, runner.randn(16 * 32 + 1)[1:].view(16, 32), 0.5),
        (x, runner.randn(32, 16).T, 0.5),
        (x[:1], x[1:2], 0.5),
        (x, x, 0.5),
        (x, x * 2, -0.25),
    ]
    for round_ in range(9):
        for inputs in calls:
            runner.agree(reference, new, *inputs, direct=True if round_ == 8 else None)
    assert len(replays(new)) == len(calls)


def test_ever_new_scalars_keep_the_cache_small_and_are_seldom_recorded(compile_op, runner):
    reference, new = runner.models(compile_op("x * (1 - 0.9**y)", "R(16), 3"))
    x = runner.randn(16)
    for step in range(1, 300):
        for _ in range(2):
            runner.agree(reference, new, x, step)
    assert len(new.kernel_cache.entries) <= 256 and new.kernel_cache.recordings <= 2


def test_weights_and_settings_are_followed(compile_op, runner):
    layers = "nn.Sequential(nn.Linear(16, 24), nn.BatchNorm1d(24), nn.LeakyReLU(0.1))"
    reference, new = runner.models(compile_op("self.layer(x)", "R(9, 16)", layers))
    weight, x = runner.randn(24, 16), runner.randn(9, 16)
    changes = [
        lambda m: m.layer[0].weight.data.mul_(2),
        lambda m: setattr(m.layer[0].weight, "data", weight.clone()),
        lambda m: setattr(m.layer[0], "weight", torch.nn.Parameter(weight.T.contiguous().T)),
        lambda m: setattr(m.layer[2], "negative_slope", 0.7),
        lambda m: m.layer[1].reset_running_stats(),
    ]
    for change in changes:
        for _ in range(4):
            runner.agree(reference, new, x)
        version = new.layer[1].running_mean._version
        runner.agree(reference, new, x, direct=True)
        assert new.layer[1].running_mean._version > version
        for model in (reference, new):
            change(model)
    seen = []
    new.layer[2].register_forward_hook(lambda *call: seen.append(call))
    with torch.no_grad(), pytest.warns(UserWarning, match="do not cover"):
        new(x)
    assert seen


def test_pytorch_calls_between_kernels_are_replayed(compile_op, runner):
    forward = "a, i = (x @ y).tanh().cummax(1); z.mul_(2); {'a': a.softmax(0).T, 'i': [i + 1, z], 'n': len(x)}"
    compiled = compile_op(forward, "R(9, 16), R(16, 20), R(5, 8)", terms=Terms("tf32"))
    reference, new = runner.models(compiled, Plan(Structure(library=frozenset(compiled.builder.matmuls()))))
    for number in range(3):
        x, y, z = runner.randn(9, 16).round(), runner.randn(16, 20).round(decimals=0) / 64, runner.randn(5, 16)[:, ::2]
        y += torch.arange(20, device=runner.device) / 4096 * (torch.arange(16, device=runner.device) == 0)[:, None]
        assert runner.agree(reference, new, x, y, z, direct=number > 0, tolerance=1e-3)["i"][1] is z


def test_arguments_that_come_to_overlap_are_noticed(compile_op, runner):
    reference, new = runner.models(compile_op("x.mul_(0.5); x + y", "R(8, 16), R(8, 16)"))
    memory = runner.randn(24, 16)
    for _ in range(2):
        runner.agree(reference, new, memory[:8], memory[8:16])
    wanted = reference(*(lambda m: (m[:8], m[4:12]))(memory.clone()))
    with pytest.warns(UserWarning, match="shares memory"):
        torch.testing.assert_close(new(memory[:8], memory[4:12]), wanted)


def test_both_passes_are_replayed(compile_op, runner):
    reference, new = runner.models(compile_op("self.layer(x).tanh()", "R(9, 32)", "nn.LayerNorm(32)", backward=True))
    for _ in range(3):
        x, before = runner.randn(9, 32, requires_grad=True), runner.indirect
        ours, theirs = (torch.autograd.grad(m(x).square().sum(), [x, m.layer.weight]) for m in (new, reference))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert runner.indirect == before


def test_frozen_weights_and_tma_descriptors(compile_op, runner):
    compiled = compile_op(
        "self.layer(x).relu()", "R(128, 64)", "nn.Linear(64, 128)", Terms("half", frozen_weights=True)
    )
    schedules = compiled.builder.build(Plan()).schedules
    plan = Plan(schedules={key: type(x)(**vars(x) | {"tma": True}) if x.block_k else x for key, x in schedules.items()})
    assert "tma_descriptor(" in compiled.source(plan).partition("def run_kernels")[0]
    reference, new = runner.models(compiled, plan)
    for _ in range(3):
        for _ in range(9):
            runner.agree(reference, new, runner.randn(128, 64), tolerance=2e-2)
        runner.agree(reference, new, runner.randn(128, 64), direct=True, tolerance=2e-2)
        reference.layer.reset_parameters()
        new.load_state_dict(reference.state_dict())


@pytest.mark.parametrize(
    "edit", ["x = x * x.max().item()", "x = x[x[:, 0] > 0].sum(0) + x", "x = x + self.extra", "x = x.clone()"]
)
def test_an_edited_run_kernels_is_what_runs(compile_op, runner, monkeypatch, edit):
    compiled = compile_op("x.tanh()", "R(9, 16)")
    source = compiled.source().replace(
        "def run_kernels(self, x, y, z):\n", f"def run_kernels(self, x, y, z):\n    {edit}\n"
    )
    monkeypatch.setattr(compiled, "source", lambda plan: source)
    _, new = runner.models(compiled)
    for _ in range(4):
        new.extra, names = runner.randn(16), {"x": runner.randn(9, 16), "self": new}
        got = new(names["x"])
        exec(edit, names)
        torch.testing.assert_close(got, names["x"].tanh())
    assert bool(replays(new)) == ("clone" in edit)


def test_copies_threads_and_dropping_the_model(compile_op, runner):
    reference, new = runner.models(compile_op("self.layer(x).cumsum(0)", "R(9, 16)", "nn.LayerNorm(16)"))
    x = runner.randn(9, 16)
    runner.agree(reference, new, x)
    torch.save(new, saved := io.BytesIO())
    for twin in (copy.deepcopy(new), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        twin.layer.weight.data.zero_()
        with torch.no_grad():
            torch.testing.assert_close(twin(x), twin.layer.bias.expand(9, 16).cumsum(0))
    results = []

    def agree(model):
        results.append(runner.agree(reference, model, x, direct=True))

    (thread := threading.Thread(target=agree, args=[new])).start()
    thread.join()
    assert results
    weight = weakref.ref(new.layer.weight)
    gc.collect()
    gc.disable()
    try:
        del new
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_the_current_stream_and_the_callers_graph(compile_op, monkeypatch):
    runner = Runner("cuda", monkeypatch)
    reference, new = runner.models(compile_op(CHAIN, "R(40, 24), R(24)"))
    x, y, streams = runner.randn(40, 24), runner.randn(24), []
    runner.agree(reference, new, x, y)
    launcher = triton.runtime.driver.active.launcher_cls
    call = launcher.__call__
    monkeypatch.setattr(launcher, "__call__", lambda *args: streams.append(args[4]) or call(*args))
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        runner.agree(reference, new, x, y, direct=True)
    assert set(streams) == {side.cuda_stream}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = new(x, y)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, reference(x, y))


@pytest.mark.gpu
def test_a_replay_takes_no_more_memory(compile_op, monkeypatch):
    runner = Runner("cuda", monkeypatch)
    _, new = runner.models(compile_op(CHAIN, "R(400, 24), R(24)"))
    inputs, peaks = (runner.randn(400, 24), runner.randn(24)), []
    for call in (lambda *x: sys.modules[type(new).__module__].run_kernels(new, *x, None), new, new):
        torch.cuda.reset_peak_memory_stats()
        call(*inputs)
        peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    assert peaks == [3 * inputs[0].nbytes] * 3  # the output, and two of the eight temporaries at a time


@pytest.mark.gpu
def test_direct_launches_are_seen_counted_and_turned_off(compile_op):
    compiled = compile_op("x.softmax(1) + y", "R(9, 16), R(16)")
    reference, new = compiled.models()
    x, y, log = torch.randn(9, 16, device="cuda"), torch.randn(16, device="cuda"), LaunchLog()
    with log.install():
        new(x, y), new(x, y)
        assert replays(new) and log.launches == log.launches[:1] * 2
        log.enabled = False
        assert not new(x + 1, y + 1).allclose(reference(x, y + 1))
    (replay,), seen = replays(new), []
    with watching(seen.append):
        new(x, y), replay(x, y)
    assert len(seen) == 2 and seen[0].ttir == seen[1].ttir and seen[0].grid == seen[1].grid
    assert seen[1].values[0].dtype == torch.float32 and seen[1].values[0].numel() >= x.numel()

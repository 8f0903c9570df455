"""What a forward read at capture is an argument of the kernels or is checked, and capture leaves no trace."""

import itertools
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from kernelpro.compiler.wrapper.support_code import without_support
from kernelpro.problem.capture import capture_instance
from kernelpro.problem.live import live_op
from kernelpro.problem.opfile import Instance, Problem
from kernelpro.problem.shrink import SMALL_COST, cost, reduced_problems
from kernelpro.sandbox import interpreter

WEIGHT = "self.w = nn.Parameter(torch.ones(32))"


def outcome(model, *inputs, **keywords):
    """Its result, and whether the kernels gave it."""
    with torch.no_grad(), interpreter.install(), warnings.catch_warnings(record=True, action="always") as said:
        result = model(*inputs, **keywords)
    return result, not any("do not cover" in str(x.message) for x in said)


@pytest.mark.parametrize(
    ("forward", "shapes"),
    [
        ("sum(x[:, i * 8 : i * 8 + 8].square().sum(1) for i in range(x.shape[1] // 8))", [(2, 64), (8, 39)]),
        ("x * len(str(x.shape[1]))", [(8, 100), (8, 9)]),
        ("x * (x.shape[1] >> 4) + x.shape[0].bit_length()", [(8, 64), (40, 32)]),
        ("x * [1, 2, 3][x.shape[0] % 3]", [(9, 32), (16, 32)]),
        ("x * math.gcd(x.shape[1], 24) + math.log10(x.numel())", [(8, 33), (8, 64)]),
        ("x * max(x.shape) + sorted(x.shape)[0]", [(40, 32), (3, 9)]),
        ("x * (x.shape == (8, 32))", [(9, 32)]),
        ("x * x.shape.numel() + x.shape[1:].numel()", [(9, 33)]),
        ("sum(row.tanh() for row in x)", [(9, 32)]),
        ("sum(x.unbind(0)) + sum(x.chunk(3))[0] if len(x) == 9 else sum(x.split(4)).sum(0)", [(16, 32), (12, 32)]),
        ("x[:, :40].tanh() * 2", [(8, 64)]),
        ("x[:6, -20:].tanh() * 2", [(4, 16)]),
        ("x.squeeze().tanh().sum(0)", [(1, 32)]),
        ("F.interpolate(x[None], scale_factor=1.5, recompute_scale_factor=True, mode='linear') * 2", [(8, 33)]),
        ("F.local_response_norm(x[None], 3)", [(9, 33)]),
        ("F.adaptive_avg_pool2d(x[None], (None, 4)) * 2", [(9, 32), (8, 34)]),
        ("x * torch.tensor(x.shape).sum()", [(9, 33)]),
        ("x + x.new_ones(x.shape[1]).cumsum(0) / x.nbytes", [(9, 33)]),
    ],
)
def test_a_size_that_python_used_is_free_only_where_the_result_is_right(compile_text, forward, shapes):
    text = f"""
        class Inner(nn.Module):
            def forward(self, x):
                return {forward}

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner, self.norm = Inner(), nn.Softmax(-1)

            def forward(self, x):
                return self.norm(self.inner(x if x.sum() < 1e9 else -x) / 1000) * 1000

        def get_inputs():
            return [torch.randn(8, 32)]
    """
    reference, new = compile_text(text).models()  # a submodule's sizes are never tried at a second value
    assert outcome(new, torch.randn(8, 32))[1]
    for shape in [(8, 32), *shapes]:
        x = torch.randn(shape)
        torch.testing.assert_close(outcome(new.inner, x)[0], reference.inner(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("top", "init", "forward", "change"),
    [
        ("", "pass", "import os; return x * len(os.environ.get('GAIN', 'ab'))", "setenv('GAIN', 'abc')"),
        ("import threading; LOCAL = threading.local()", "pass", "return x * getattr(LOCAL, 'k', 2)", "LOCAL.k = 3"),
        ("class Act(nn.Tanh): pass", "self.act = Act()", "return self.act(x)", "Act.__call__ = lambda self, x: x"),
        ("ACT = nn.LeakyReLU()", "pass", "return ACT(x)", "ACT.register_forward_hook(lambda *call: -call[2])"),
        ("", "pass", "return x * abs(-2)", "scope['abs'] = lambda n: 7"),
        ("", WEIGHT, "return x * self.w * getattr(self.w, 'k', 5)", "m.w.k = 2"),
        ("", WEIGHT, "return x * isinstance(self.w, nn.Parameter)", "m._parameters['w'] = torch.ones(32)"),
        ("import numpy", "self.table = numpy.ones(2)", "return x * float(self.table[1])", "m.table[1] = 3"),
        ("", "self.act = nn.ReLU()", "return self.act(x) * 2", "m.act.__class__ = nn.Tanh"),
        ("", "self.acts = nn.ModuleList([nn.ReLU()])", "return self.acts[-1](x)", "m.acts.append(nn.Tanh())"),
        ("", "self.stop = 16", "return x[:, : self.stop] * 2", "m.stop = -4"),
        ("", "self.k = 2.0", "return x * (self.k or 5)", "m.k = 0.0"),
        ("", "self.k = 0.0", "return x / self.k", "m.k = -0.0"),
        ("", "self.k = 2.0", "return x * (type(self.k) is float)", "m.k = torch.ones(1).double().numpy()[0]"),
        ("", "self.act = nn.ReLU()", "return self.act(x) * 2", "patch(nn.functional, 'relu', lambda x, inplace: -x)"),
        ("", "pass", "return x.tanh() * 2", "patch(torch.Tensor, 'tanh', torch.Tensor.sigmoid)"),
        ("", "pass", "return x.tanh() * 2", "patch(torch.Tensor, '__mul__', lambda x, y: x + y)"),
        ("", "pass", "return 1 - x**2", "patch(torch.Tensor, '__rsub__', lambda x, y: x + y)"),
        ("", "pass", "return abs(x) + 1", "patch(torch.Tensor, '__abs__', lambda x: -x)"),
        ("", "pass", "return -x + 1", "patch(torch.Tensor, '__neg__', lambda x: x)"),
        ("", "pass", "return x * (0 < x)", "patch(torch.Tensor, '__gt__', lambda x, y: x.lt(y))"),
        ("", "pass", "return x[1:] * 2", "patch(torch.Tensor, '__getitem__', lambda x, at: x.narrow(0, 0, 7))"),
        ("", "self.flat = nn.Flatten()", "return self.flat(x) * 2", "patch(torch.Tensor, 'flatten', lambda x, *_: -x)"),
    ],
)
def test_a_change_between_two_calls_is_noticed(compile_text, monkeypatch, top, init, forward, change):
    reference, new = compile_text(
        f"{top}\nclass Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n        {init}\n"
        f"    def forward(self, x):\n        {forward}\ndef get_inputs():\n    return [torch.randn(8, 32)]\n"
    ).models()
    x = torch.randn(8, 32)
    before, ran_kernels = outcome(new, x)
    assert ran_kernels
    torch.testing.assert_close(before, reference(x))
    for model in (reference, new):
        scope = vars(sys.modules[type(model).__module__])
        exec(
            change,
            {**scope, "scope": scope, "m": model, "x": x, "setenv": monkeypatch.setenv, "patch": monkeypatch.setattr},
        )
    wanted = reference(x)
    assert not before.equal(wanted)
    torch.testing.assert_close(outcome(new, x)[0], wanted)


@pytest.mark.parametrize(
    "body",
    [
        "h = x.contiguous(); h.add_(2); return [x * h]",
        "h = x.to(memory_format=torch.contiguous_format, copy=False).contiguous(); x.add_(2); return [x * h]",
        "return [x.contiguous(), x * 2]",
        "try: return [x.view(-1, 16).sum(1)]\n    except RuntimeError: return [x.sum(1)]",
    ],
)
def test_a_layout_that_changes_what_pytorch_does(compile_text, body):
    text = f"def op(x):\n    {body}\ndef get_inputs():\n    return [torch.randn(8, 32)]\n"
    reference, new = compile_text(text).models()
    assert outcome(new, torch.randn(8, 32))[1]
    x = torch.randn(32, 8)
    torch.testing.assert_close(outcome(new, x.clone().T)[0], reference(x.clone().T), check_stride=True)


def test_a_mode_sees_the_original_ops(compile_op):
    class Negated(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) * -1 if func is F.linear else func(*args, **kwargs or {})

    reference, new = compile_op("self.layer(x).relu()", "R(8, 32)", "nn.Linear(32, 16)").models()
    x = torch.randn(8, 32)
    with torch.device("cpu"):
        assert outcome(new, x)[1]
    with Negated():
        torch.testing.assert_close(outcome(new, x)[0], reference(x))
    with FlopCounterMode(display=False) as counter:
        outcome(new, x)
    assert counter.get_total_flops() == 2 * 8 * 32 * 16


def test_a_custom_op_and_an_assertion_are_called_between_the_kernels(compile_text):
    compiled = compile_text("""
        @torch.library.custom_op("guards::in_order", mutates_args=())
        def in_order(x: torch.Tensor) -> torch.Tensor:
            return x.sort().values

        in_order.register_fake(torch.empty_like)

        def op(x):
            torch._assert_async((x < 100).all(), "too large")
            return in_order(x * 2).tanh()

        def get_inputs():
            return [torch.randn(8, 32)]
    """)
    (_, new), x = compiled.models(), torch.randn(8, 32)
    torch.testing.assert_close(compiled.run(new, x), (x * 2).sort().values.tanh())
    with pytest.raises(RuntimeError, match="too large"):
        compiled.run(new, x + 200)


@pytest.mark.parametrize("name", ["device", "self_", "torch", "grid", "call", "cdiv", "tl", "out", "type", "x_ptr"])
def test_an_argument_may_have_any_name(compile_text, name):
    compiled = compile_text(f"""
        def op(x, {name}, rows=2.0):
            return (x * {name}).tanh().sum(1) * rows

        def get_inputs():
            return [torch.randn(8, 32), torch.randn(8, 32)]
    """)
    reference, new = compiled.models()
    x, keywords = torch.randn(9, 32), {name: torch.randn(9, 32), "rows": 3.0}
    got, ran_kernels = outcome(new, x, **keywords)
    assert ran_kernels
    torch.testing.assert_close(got, reference(x, **keywords))


@pytest.mark.parametrize(
    ("views", "is_covered"),
    [
        (lambda m: (m[:8, :16], m[:8, :16]), False),
        (lambda m: (m[:8, :16], m[4:12, :16]), False),
        (lambda m: (m[:8, :16], m[:16, :8].T), False),
        (lambda m: (m[:8, :16], m[:1, :16].expand(8, 16)), False),
        (lambda m: (m[:8, :16], m[:8, 16:]), True),
        (lambda m: (m[:8, :16], m[8:, :16]), True),
    ],
)
def test_arguments_that_share_memory(compile_op, views, is_covered):
    reference, new = compile_op("x.mul_(0.5); x + y", "R(8, 16), R(8, 16)").models()
    ours, theirs = (memory := torch.randn(16, 32)), memory.clone()
    got, ran_kernels = outcome(new, *views(ours))
    torch.testing.assert_close((got, ours), (reference(*views(theirs)), theirs))
    assert ran_kernels == is_covered


@pytest.mark.parametrize(
    ("forward", "inputs", "large"),
    [
        ("(x[:, None] * y).relu()", "R(64).half(), R(64).half()", [(2**16 + 64,), (2**15,)]),
        ("(x @ x.mT).relu()", "R(2, 64, 32).half()", [(32, 10240, 32)]),
    ],
)
def test_outputs_past_two_billion_elements_get_wide_offsets(compile_op, monkeypatch, forward, inputs, large):
    """The memory is hardly touched: of each grid, only the last program runs. A store out of bounds would raise."""
    _, new = compile_op(forward, inputs).models()
    is_wide, launch = [], interpreter._launch
    last_only = SimpleNamespace(product=lambda *ranges: [tuple(x[-1] for x in ranges)], islice=itertools.islice)
    monkeypatch.setattr(interpreter, "itertools", last_only)
    monkeypatch.setattr(interpreter, "_launch", lambda *call: is_wide.append(call[3]["WIDE"]) or launch(*call))
    result, ran_kernels = outcome(new, *(torch.ones(shape, dtype=torch.half) for shape in large))
    assert ran_kernels and any(is_wide)
    assert result.view(-1)[-1] == (32 if result.ndim == 3 else 1)


def test_an_index_times_a_pinned_size_is_wide_from_the_start(compile_op):
    """The table may grow, and a 32-bit index times a literal would then wrap whatever type the sizes have."""
    compiled = compile_op("x.view(-1, 64)[y] * 2", "R(6400), I(0, 100, (9,)).int()")
    assert "WIDE" not in without_support(compiled.source()) and "tl.int64) * 64" in compiled.source()
    compiled.check()


@pytest.mark.parametrize(
    ("forward", "inputs"), [("(x @ y).softmax(1).sum(0)", "R(70, 16), R(16, 40)"), ("x.max(1)[1]", "R(9, 40)")]
)
def test_wide_kernels_compile_and_agree(compile_op, forward, inputs):
    compile_op(forward, inputs).check_wide()


@pytest.mark.parametrize("forward", ["x.argmax()", "x.topk(2)[1]"])
def test_places_of_32_bits_are_not_used_for_a_longer_row(compile_op, forward):
    _, new = compile_op(forward, "R(2**20)").models()
    guard = sys.modules[type(new).__module__].guard
    with interpreter.install():
        assert [bool(guard(new, torch.ones(1).expand(n), None, None)) for n in (2**21, 2**32)] == [False, True]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(32), nn.GELU()

    def forward(self, x):
        return self.act(self.norm(x)).tanh()


def test_capture_runs_no_hook():
    block, seen = Block(), []
    block.norm.register_forward_hook(lambda layer, args, out: seen.append(out))
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, args: seen.append(args)):
        live_op(block, [torch.randn(8, 32)])
    assert not seen


def test_a_drop_in_runs_no_class_hook_and_shares_the_hooks_that_there_are():
    classes, seen = [], []

    class Registered(Block):
        def __init_subclass__(cls):
            classes.append(cls)

    block, x = Registered(), torch.randn(8, 32)
    with block.norm.register_forward_hook(lambda layer, args, out: seen.append(out)):
        (twin := live_op(block, [x]).model)(x)
    twin(x)
    assert len(seen) == 1 and not classes


def test_a_hook_keeps_firing_around_the_kernels(compile_text):
    reference, new = compile_text("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.seen = nn.LayerNorm(32), []
                self.norm.register_forward_hook(lambda layer, args, out: self.seen.append(out) or out * 2)

            def forward(self, x):
                return self.norm(x).tanh()

        def get_inputs():
            return [torch.randn(8, 32)]
    """).models()
    x = torch.randn(8, 32)
    for _ in range(2):
        got, ran_kernels = outcome(new, x)
        torch.testing.assert_close(got, reference(x))
    assert ran_kernels and "forward" in vars(new.norm)
    torch.testing.assert_close(new.seen, reference.seen)


LOG, COUNT = [], 0


def count_call():
    global COUNT
    COUNT += 1


@pytest.mark.parametrize(
    "effect",
    [
        lambda m, x: m.history.append(x),
        lambda m, x: m.cache.update(last=x),
        lambda m, x: setattr(m, "calls", m.calls + 1),
        lambda m, x: setattr(Block, "last", x),
        lambda m, x: LOG.append(x.shape),
        lambda m, x: count_call(),
        lambda m, x: m.register_buffer("last", x),
    ],
)
def test_a_forward_that_changes_python_objects_is_not_replaced_and_capture_changes_none(effect):
    class Logged(Block):
        def forward(self, x):
            effect(self, x)
            return super().forward(x)

    block = Logged()
    block.history, block.cache, block.calls = [], {}, 0
    op = live_op(block, [torch.randn(8, 32)])
    assert (block.history, block.cache, block.calls, LOG, COUNT) == ([], {}, 0, [], 0)
    assert not hasattr(block, "last") and not hasattr(op.model, "last")
    assert whole_graph_of(block) is None


def whole_graph_of(module):
    seen = capture_instance(Problem(Path("/op.py"), "class Model: pass"), Instance(module, [torch.randn(8, 32)]))
    return next((graph for graph in seen.graphs if not graph.path), None)


def test_a_split_by_a_tensors_values_is_a_fallback_and_no_error(compile_op):
    forward = "torch.stack([part.tanh().mean(0) for part in x.split(y.tolist())])"
    compiled = compile_op(forward, "R(40000, 2048), torch.bincount(I(0, 4, (40000,)), minlength=4)")
    assert "op.py, line 12" in compiled.builder.fallback_reasons[0]


@pytest.mark.parametrize(
    "decorator",
    [
        "torch.no_grad()",
        "torch.inference_mode()",
        "torch.compiler.disable",
        "torch.autocast('cpu', enabled=False)",
        "torch.profiler.record_function('step')",
    ],
)
def test_a_decorated_op_shrinks_and_runs_its_kernels(compile_text, decorator):
    compiled = compile_text(f"""
        @{decorator}
        def act(x):
            return x.tanh() * 2

        class Model(nn.Module):
            @{decorator}
            def forward(self, x):
                return act(x + 1)

        def get_inputs():
            return [torch.randn(16384, 16384)]
    """)
    assert cost(reduced_problems(compiled.problem)[0]) <= 2 * SMALL_COST
    compiled.check(inputs=[torch.randn(37, 50)])


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, its path is the one that is captured")
@pytest.mark.parametrize("forward", ["x + (x.device.type == 'cuda')", "x + x.is_cpu"])
def test_a_path_for_the_cpu_is_not_compiled_for_a_gpu(compile_op, forward):
    assert "another path on a GPU" in compile_op(forward, "R(8, 32)").builder.fallback_reasons[0]


@pytest.mark.parametrize(
    "forward",
    [
        "x.exp() + x[:, 100:].shape[1]",
        "x.exp() + x.split([32, x.shape[1] - 32], 1)[1].shape[1]",
        "x.exp() + (x[:, 100:].numel() > 0)",
        "x.exp() + torch.ones_like(x.tensor_split(100, 1)[0][:1]).sum()",
        "x.exp() + (torch.linalg.svdvals(x.expand(2, -1, -1).flatten(0, 1).repeat(4, 1)).shape[0] > 100)",
        "x.exp() + (x[0].tensor_split(100)[0] + 1).sum()",
    ],
)
def test_a_size_of_a_library_result_is_checked_even_if_it_is_0_or_1_or_the_result_is_not_read(compile_op, forward):
    reference, new = compile_op(forward, "R(20, 32)").models()
    for x, is_covered in ((torch.randn(20, 32), True), (torch.randn(20, 250), False)):
        result, ran_kernels = outcome(new, x)
        torch.testing.assert_close(result, reference(x))
        assert ran_kernels == is_covered

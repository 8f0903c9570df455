"""Generated gradients against autograd's, and a kernel file inside a training loop and inside torch.compile."""

import collections
import contextlib
import copy
import re
import sys
import warnings
from dataclasses import replace

import pytest
import torch
import torch.utils._triton
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from triton.runtime.jit import JITFunction

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import gpu_target
from kernelpro.sandbox import interpreter

CASES = [
    ("F.gelu(x + y).tanh() * 3 - x.abs() / (y * y + 1).clamp(max=2)", "R(5, 3, 33), R(5, 1, 33)"),
    ("(x * y).relu_().neg().add_(y).sigmoid_()", "R(5, 33), R(33)"),
    ("x.sum(1), x.mean((0, 2), keepdim=True), x.amax(-1), x.std(1), x.var()", "R(5, 9, 11)"),
    ("x.softmax(-1), x.log_softmax(0), x.logsumexp(1)", "R(9, 33)"),
    ("self.layer(x)", "R(3, 27, 33)", "nn.LayerNorm(33)"),
    ("self.layer(x)", "R(3, 27, 33)", "nn.RMSNorm(33)"),
    ("self.layer(x)", "R(3, 12, 5, 7)", "nn.GroupNorm(3, 12)"),
    ("self.layer(x)", "R(3, 12, 5, 7)", "nn.BatchNorm2d(12)"),
    ("self.layer(x)", "R(3, 12, 5, 7)", "nn.Sequential(nn.InstanceNorm2d(12, affine=True), nn.BatchNorm2d(12).eval())"),
    ("F.cross_entropy(x, y, ignore_index=3, label_smoothing=0.1)", "R(19, 9), I(0, 9, (19,))"),
    ("F.cross_entropy(x, y, z, reduction='none')", "R(9, 13, 5).requires_grad_(), I(0, 13, (9, 5)), torch.rand(13)"),
    ("F.nll_loss(x.log_softmax(1), y, z, ignore_index=3)", "R(19, 9).requires_grad_(), I(0, 9, (19,)), torch.rand(9)"),
    ("F.mse_loss(x, y), F.cross_entropy(x, y.softmax(1))", "R(9, 13), R(9, 13)"),
    ("F.gelu(self.layer(x))", "R(3, 7, 33)", "nn.Linear(33, 19)"),
    ("torch.einsum('hqk,hkd->hqd', (x @ y.mT / math.sqrt(x.shape[-1])).softmax(-1), y)", "R(2, 17, 16), R(2, 19, 16)"),
    ("a, b = x.chunk(2, -1); torch.cat([-b, a], -1) * y + x[:, 1:2] + x[..., ::2].sum()", "R(5, 18), R(18)"),
    ("x.view(x.shape[0], -1, 3).transpose(1, 2).flatten(1), torch.stack([x, y]).mT * 2", "R(5, 18), R(5, 18)"),
    ("self.layer(x) * y.gather(1, x)[..., None]", "I(0, 11, (5, 7)), R(5, 13)", "nn.Embedding(11, 9)"),
    ("x.log_softmax(-1).gather(-1, y[..., None]), x.gather(1, y[:, None, :1] % 7)", "R(5, 7, 9), I(0, 9, (5, 7))"),
    ("x + (x.round() - x).detach() * y, x.detach() * 2, x.argmax(1)", "R(5, 33), R(5, 33)"),
]
RMS_NORM = """
    class Model(nn.Module):
        def __init__(self, width=32, eps=1e-5):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

        def forward(self, x):
            return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))

    def get_inputs():
        return [torch.randn(8, 9, 32)]
"""


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[-1 if len(case) > 2 else 0][:40])
def test_gradients_are_autograds(compile_op, case):
    compiled = compile_op(*case, backward=True)
    assert any(step in compiled.kernels() for step in compiled.builder.steps(Structure())[0].backward)
    compiled.check()


def test_gradients_around_library_products_and_convolutions(compile_op):
    layers = "nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 9))"
    compiled = compile_op("self.layer(x)", "R(2, 3, 9, 9)", layers, backward=True)
    compiled.check(Plan(Structure(library=frozenset(compiled.builder.matmuls()))))


def heads(batch, queries, keys, shared=4):
    return f"R({batch}, 4, {queries}, 16), R({batch}, {shared}, {keys}, 16), R({batch}, {shared}, {keys}, 16)"


ATTENTION = "F.scaled_dot_product_attention(x.tanh(), y * 2, z, is_causal=True)"
TAPED = Structure(chains=False)  # attention and its gradients are PyTorch calls
LEFT_TO_PYTORCH = [
    (f"{ATTENTION}.sin()", heads(2, 24, 40), heads(3, 17, 9)),
    ("F.scaled_dot_product_attention(x.sin(), y, z, enable_gqa=True)", heads(2, 24, 40, 2), heads(1, 17, 9, 2)),
    (
        "x = x.sin(); F.scaled_dot_product_attention(x, x, x, y.cos(), scale=0.3).transpose(1, 2).flatten(2).exp()",
        "R(2, 4, 24, 16), R(24, 24)",
        "R(3, 4, 9, 16), R(9, 9)",
    ),
    ("self.layer(x.tanh()).sin()", "R(2, 8, 12)", "R(3, 8, 9)", "nn.Conv1d(8, 8, 3, padding='same', bias=False)"),
    ("F.interpolate(x.pow(2), scale_factor=2).sin()", "R(2, 3, 12, 12)", "R(3, 3, 9, 14)"),
    ("F.adaptive_max_pool2d(x.tanh(), 2) * F.adaptive_avg_pool2d(x, 1)", "R(2, 3, 12, 12)", "R(3, 3, 9, 14)"),
    ("x.pow(2).double().sort(-1).values.float().sin()", "R(2, 20)", "R(11, 24)"),
]
CUSTOM_OP = """
    SLOPE = [3.0]

    @torch.library.custom_op("{namespace}::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() ** 3)

    cube.register_fake(torch.empty_like)
    cube.register_autograd(
        lambda ctx, grad: grad * SLOPE[0] * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )

    class Model(nn.Module):
        def forward(self, x):
            return cube(x.tanh()).sin()

    def get_inputs():
        return [torch.randn(9, 20)]
"""


@pytest.mark.parametrize("case", LEFT_TO_PYTORCH, ids=lambda case: case[-1 if len(case) > 3 else 0][:40])
def test_gradients_are_fused_around_pytorch_calls_at_any_size(compile_op, case):
    forward, inputs, others, *layer = case
    compiled, plan = compile_op(forward, inputs, *layer, backward=True), Plan(replace(TAPED, exact_matmuls=True))
    assert compiled.builder.library_calls(TAPED)
    assert any(step in compiled.kernels(TAPED) for step in compiled.builder.steps(TAPED)[0].backward)
    compiled.check(plan)
    compiled.check(plan, eval(f"[{others}]", {"R": torch.randn}))


def test_a_custom_ops_own_backward_runs_in_each_call(compile_text):
    compiled = compile_text(CUSTOM_OP.format(namespace="backward_test"), backward=True)
    compiled.check(inputs=[torch.randn(5, 7)])
    new, x = compiled.models()[1], torch.randn(9, 20, requires_grad=True)
    sys.modules[type(new).__module__].SLOPE[0] = 0.0
    with interpreter.install():
        assert not torch.autograd.grad(new(x).sum(), x)[0].any()


def test_a_custom_op_outlives_its_next_definition(compile_text):
    """Calling an op that the dispatcher has forgotten would read freed memory."""
    cube = compile_text(CUSTOM_OP.format(namespace="redefined_test"), backward=True).problem.module().cube
    cube._lib._destroy()
    assert "redefined_test::cube" in torch._C._dispatch_get_all_op_names()


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.attention, self.shapes = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.attention += ["backward" if "backward" in str(op) else "forward"] * ("attention" in str(op))
        self.shapes.update(x.shape[-2:] for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


Ops.__module__ = "kernelpro.tests"  # the guard sends a call under anyone else's mode to the original forward


def test_attention_runs_once_and_stores_no_scores(compile_op):
    compiled = compile_op(f"{ATTENTION}.sin()", heads(2, 24, 40), backward=True)
    new, inputs = compiled.models(Plan(TAPED))[1], [x.requires_grad_() for x in compiled.problem.inputs()]
    with interpreter.install(), Ops() as ops:
        result = new(*inputs)
        result.sum().backward()
    assert result.grad_fn.name() == "KernelsBackward"
    assert ops.attention == ["forward", "backward"] and (24, 40) not in ops.shapes


def test_attention_gets_the_bits_that_eager_gives_it(compile_op):
    forward = "F.scaled_dot_product_attention(x * y + z, x * z + y, z)"
    compiled = compile_op(forward, heads(2, 9, 9).replace("16)", "16).bfloat16()"), backward=True)
    (reference, new), inputs = compiled.models(Plan(TAPED)), compiled.problem.inputs()
    assert torch.equal(compiled.run(new, *inputs), reference(*inputs))


@pytest.mark.parametrize("way", ["checkpoint", "offload", "overwrite"])
def test_attentions_gradients_whatever_becomes_of_its_record(compile_op, way):
    compiled = compile_op(ATTENTION, heads(2, 9, 9), backward=True)
    (reference, new), inputs = compiled.models(Plan(TAPED)), [x.requires_grad_() for x in compiled.problem.inputs()]
    wanted = torch.autograd.grad((2 * reference(*inputs)).square().sum(), inputs)
    offloading = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with interpreter.install(), offloading if way == "offload" else contextlib.nullcontext():
        result = checkpoint(new, *inputs, use_reentrant=False) if way == "checkpoint" else new(*inputs)
        loss = (result.mul_(2) if way == "overwrite" else 2 * result).square().sum()
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(loss, inputs, retain_graph=True), wanted, atol=1e-4, rtol=0)
        with torch.inference_mode():
            torch.testing.assert_close(new(*inputs), reference(*inputs))


def test_a_weights_gradient_takes_no_pass_of_its_own_and_sizes_stay_free(compile_text):
    compiled = compile_text(RMS_NORM, backward=True)
    (steps,) = compiled.builder.steps(Structure())
    assert [len(kernel.outputs) for kernel in steps.order] == [2, 2, 1]  # y and rstd; dx and partial sums; dw
    saved = re.search(r"return \[\w+\], \[(.*?)\]", compiled.source())[1]
    assert sorted(saved.split(", ")) == ["rsqrt", "weight", "x"]
    compiled.check(inputs=[torch.randn(1, 3, 32)])
    compiled.check(inputs=[torch.randn(70, 5, 32).transpose(0, 1)])


def test_dropout_uses_one_mask_in_both_passes(compile_op):
    compiled = compile_op("self.layer(x) * 3", "R(40, 50)", "nn.Dropout(0.25)", backward=True)
    x = torch.ones(40, 50, requires_grad=True)
    with interpreter.install():
        y = compiled.models()[1](x)
        y.sum().backward()
    assert y.unique().tolist() == pytest.approx([0, 4])
    torch.testing.assert_close(x.grad, y)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("y = x * 2; z = y[:, 1:]; y[:, :3] = x[:, 3:6]; z", "write in place"),
        ("y = x * 2; y.view(-1)[:3] = x[0, 3:6]; y", "write in place"),
        ("y = x * 2; y[:, :3] = x[:, 3:6]; y.detach()[0] = 1; y", "write in place"),
        ("x.mul_(2)", "write in place"),
        ("F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.1) * 2", "with random numbers"),
        ("type('Own', (torch.autograd.Function,), {}).apply(x)", "its own backward"),
        ("torch.fft.rfft(x).abs().sum() + x", "no gradients of complex"),
        ("x.detach() * 2", "no output depends"),
    ],
)
def test_what_has_no_gradient_is_named(compile_op, forward, cause):
    builder = compile_op(forward, "R(9, 16)", backward=True).builder
    assert builder.build(Plan()) is None
    assert cause in builder.fallback_reasons[0]


def test_a_gradient_is_never_silently_wrong(compile_op):
    reference, new = compile_op("(x * y).exp()", "R(9, 16).requires_grad_(), R(16)", backward=True).models()
    x, y = torch.randn(9, 16, requires_grad=True), torch.randn(16)
    with interpreter.install():
        with pytest.raises(RuntimeError, match="no second derivatives"):
            torch.autograd.grad(new(x, y).sum(), x, create_graph=True)
        result = new(x, y)
        y.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
        with warnings.catch_warnings(record=True, action="always") as said:
            found = [torch.autograd.grad(model(x, y.requires_grad_()).sum(), y) for model in (new, new, reference)]
    assert ["needs gradients" in str(warning.message) for warning in said] == [True]
    torch.testing.assert_close(found[0], found[2])


class Transformer(nn.Module):
    def __init__(self, norm, swiglu, loss, vocabulary=24, width=32):
        super().__init__()
        self.norms, self.swiglu, self.loss = nn.ModuleList(copy.deepcopy(norm) for _ in range(3)), swiglu, loss
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.randn(8, width) / 10)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.gate, self.up, self.down = nn.Linear(width, 48), nn.Linear(width, 48), nn.Linear(48, width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, text):
        x = self.tokens(text[:, :-1]) + self.places
        seen = self.norms[0](x)
        x = x + self.attention(seen, seen, seen, attn_mask=torch.ones(8, 8, dtype=torch.bool).triu(1))[0]
        seen = self.norms[1](x)
        x = x + self.down(self.swiglu(self.gate(seen), self.up(seen)))
        return self.loss(self.head(self.norms[2](x)).flatten(0, 1), text[:, 1:].flatten())


def losses(*parts):
    torch.manual_seed(0)
    model = Transformer(*parts)
    optimiser, found = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for step in range(50):
        text = (torch.randint(24, (2 + step % 2, 1)) + 5 * torch.arange(9)) % 24
        optimiser.zero_grad()
        (loss := model(text)).backward()
        optimiser.step()
        found.append(loss.item())
    return found


def test_a_transformer_trains_as_in_eager(compile_text, compile_op, monkeypatch):
    norm = compile_text(RMS_NORM, backward=True).models()
    swiglu = compile_op("F.silu(x) * y", "R(8, 9, 48), R(8, 9, 48)", backward=True).models()
    loss = compile_op("F.cross_entropy(x, y)", "R(72, 24), I(0, 24, (72,))", backward=True).models()
    eager, generated = zip(norm, swiglu, loss, strict=True)
    launches = collections.Counter()
    with interpreter.install(), warnings.catch_warnings(), monkeypatch.context() as patch:
        warnings.filterwarnings("error", "The kernels do not cover")
        run = JITFunction.run

        def counted(kernel, *args, **kwargs):
            launches[kernel.fn.__module__, "backward" if torch._C._current_autograd_node() else "forward"] += 1
            return run(kernel, *args, **kwargs)

        patch.setattr(JITFunction, "run", counted)
        ours = losses(*generated)
    theirs = losses(*eager)
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert theirs[-1] < theirs[0] / 10
    assert launches.keys() == {(type(x).__module__, half) for x in generated for half in ("forward", "backward")}
    assert min(launches.values()) >= 50


@pytest.fixture
def dynamo_sees_triton(monkeypatch):
    """As on a GPU: Dynamo puts launches in its graph, and reads from Triton's IR which tensors they write."""
    from triton.runtime import driver

    target = gpu_target(load_target("h100"))
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
    monkeypatch.setattr(driver, "_active", type("Driver", (), {"get_current_target": staticmethod(lambda: target)}))
    yield
    torch.compiler.reset()


def launches_in(graphs):
    modules = [part for graph in graphs for part in graph.modules()]
    return sum("triton_kernel_wrapper" in str(node.target) for part in modules for node in part.graph.nodes)


@pytest.mark.usefixtures("dynamo_sees_triton")
def test_both_passes_go_into_one_compiled_graph_for_all_batch_sizes(compile_text):
    reference, new = compile_text(RMS_NORM, backward=True).models()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(new, fullgraph=True, backend=backend)
    for batch in (3, 5, 7):
        x = torch.randn(batch, 9, 32, requires_grad=True)
        with interpreter.install():
            ours = torch.autograd.grad(compiled(x).square().sum(), [x, new.weight])
        torch.testing.assert_close(ours, torch.autograd.grad(reference(x).square().sum(), [x, reference.weight]))
    assert len(graphs) == 2  # static sizes, then a symbolic batch
    assert launches_in(graphs) == 6


@pytest.mark.usefixtures("dynamo_sees_triton")
@pytest.mark.parametrize("kind", ["attention", "custom op"])
def test_calls_left_to_autograd_go_into_one_compiled_graph(compile_op, compile_text, kind):
    if kind == "attention":
        compiled = compile_op(f"{ATTENTION}.sin()", heads(2, 9, 11), backward=True)
    else:
        compiled = compile_text(CUSTOM_OP.format(namespace="compile_test"), backward=True)
    reference, new = compiled.models()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    whole = torch.compile(new, fullgraph=True, backend=backend)
    for copies in (1, 3, 4):
        inputs = [torch.cat([x] * copies).requires_grad_() for x in compiled.problem.inputs()]
        with interpreter.install():
            ours = torch.autograd.grad(whole(*inputs).square().sum(), inputs)
        torch.testing.assert_close(ours, torch.autograd.grad(reference(*inputs).square().sum(), inputs))
    assert len(graphs) == 2 and launches_in(graphs) == 2 * len(compiled.kernels()) >= 6


@pytest.mark.usefixtures("dynamo_sees_triton")
def test_a_compiled_graph_has_the_kernels_only_under_their_autocast(compile_op):
    forward = "x = self.layer(x).tanh()[None]; F.scaled_dot_product_attention(x, x, x).sin()"
    compiled = compile_op(forward, "R(9, 16)", "nn.Linear(16, 20)", backward=True, autocast="bf16")
    reference, new = compiled.models(Plan(Structure(library=frozenset(compiled.builder.matmuls()))))
    graphs, x = [], torch.randn(9, 16, requires_grad=True)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    whole = torch.compile(new, fullgraph=True, backend=backend)
    for dtype in (torch.bfloat16, torch.float16):
        with interpreter.install(), warnings.catch_warnings(action="ignore"):
            with torch.autocast("cpu", dtype):
                ours, theirs = whole(x), reference(x)
            found = [(y, *torch.autograd.grad(y.float().square().sum(), x)) for y in (ours, theirs)]
        torch.testing.assert_close(*found, atol=0.1, rtol=0.05)
    assert [launches_in([graph]) > 0 for graph in graphs] == [True, False]


@pytest.mark.gpu
def test_calls_left_to_autograd_are_replayed(compile_op):
    compiled = compile_op(f"{ATTENTION}.sin()", heads(2, 9, 11), backward=True)
    reference, new = compiled.models()
    for seed in range(3):
        inputs = [x.requires_grad_() for x in compiled.problem.inputs("cuda", seed)]
        ours, theirs = (torch.autograd.grad(model(*inputs).square().sum(), inputs) for model in (new, reference))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    file = sys.modules[type(new).__module__]
    assert all(x.replay for half in (file.forward_pass, file.backward_pass) for x in half.kernel_cache.entries.values())


@pytest.mark.usefixtures("dynamo_sees_triton")
def test_writes_frozen_weights_and_fallbacks_compile_whole(compile_op):
    from kernelpro.records import Terms

    forward = "y.mul_(0.5); self.layer(x).relu() + y"
    compiled = compile_op(forward, "R(9, 16), R(9, 20)", "nn.Linear(16, 20)", Terms("half", frozen_weights=True))
    reference, new = compiled.models()
    graphs = []
    whole = torch.compile(new, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    x, ours, theirs = torch.randn(9, 16), torch.ones(9, 20), torch.ones(9, 20)
    wanted = reference(x, theirs)
    torch.testing.assert_close((compiled.run(whole, x, ours), ours), (wanted, theirs), atol=1e-2, rtol=0)
    assert launches_in(graphs) >= 2 and new.frozen is None
    with interpreter.install(), pytest.warns(UserWarning, match="needs gradients"):
        assert whole(x, ours).requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_training_under_inductor_and_its_cuda_graphs(compile_text, mode):
    reference, new = (model.cuda() for model in compile_text(RMS_NORM, backward=True).models())
    compiled = torch.compile(new, fullgraph=True, mode=mode)
    for _ in range(4):
        x = torch.randn(8, 9, 32, device="cuda", requires_grad=True)
        ours = torch.autograd.grad(compiled(x).square().sum(), [x, new.weight])
        theirs = torch.autograd.grad(reference(x).square().sum(), [x, reference.weight])
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_it_can_be_captured_in_the_callers_cuda_graph(compile_text):
    reference, new = (model.cuda().requires_grad_(False) for model in compile_text(RMS_NORM).models())
    x, graph = torch.randn(8, 9, 32, device="cuda"), torch.cuda.CUDAGraph()
    new(x)
    with torch.cuda.graph(graph):
        y = new(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, reference(x))

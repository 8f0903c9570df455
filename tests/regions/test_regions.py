"""Cutting graphs, with no search: each region's op file runs in its place, and must do exactly what its ops did."""

import copy

import pytest
import torch
from torch import nn

import kernelpro
from kernelpro.api import cache, graphs
from kernelpro.compiler import Compiler
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.problem.shrink import cost
from kernelpro.records import Terms

transformers = pytest.importorskip("transformers")
DECODER = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 96, "num_attention_heads": 4}
GROUPED = DECODER | {"num_key_value_heads": 2}
MODELS = {
    "LlamaForCausalLM": GROUPED,
    "MixtralForCausalLM": GROUPED | {"num_local_experts": 4},
    "BertForMaskedLM": DECODER,
    "GPT2LMHeadModel": {"n_embd": 64, "n_head": 4, "vocab_size": 96, "bos_token_id": 0, "eos_token_id": 1},
    "ResNetForImageClassification": {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]},
}


class OpFiles:
    """A backend."""

    def __init__(self, folder):
        self.folder, self.traces, self.paths = folder, [], {}

    def __call__(self, module, example_inputs):
        self.traces.append(found := graphs.trace(module, example_inputs, load_target("h100"), "match"))
        for one in found.passes:
            for group in (group for group in one.groups if group.op):
                self.paths[group] = self.folder / f"region_{len(self.paths)}.py"
                self.paths[group].write_text(group.op.source)
            one.use({group: cache.imported(path).Model().forward for group, path in self.paths.items()})
        return found.function

    def groups(self, trace=-1):
        return [group for one in self.traces[trace].passes for group in one.groups]

    def left(self):
        return {group.ops[0]: group.reason for group in self.groups() if not group.op}


@pytest.fixture
def backend(tmp_path):
    torch._dynamo.reset()
    return OpFiles(tmp_path)


def built(name, layers=1, **changes):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**MODELS[name] | changes, num_hidden_layers=layers)).eval()


def tokens(batch, length):
    return torch.randint(96, (batch, length))


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_under_autocast_is_the_same_and_each_op_file_runs(backend, name):
    model = built(name).train()
    eager, is_image = copy.deepcopy(model), "Image" in name
    x = torch.randn(3, 3, 32, 32) if is_image else tokens(3, 10)
    for step in (torch.compile(model, backend=backend), eager):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            loss = step(x, labels=torch.tensor([0, 1, 1]) if is_image else x).loss
        loss.backward()
    ours, theirs = (torch.cat([x.grad.flatten() for x in m.parameters()]) for m in (model, eager))
    assert (
        ours - theirs
    ).norm() < 0.01 * theirs.norm()  # a traced dropout rounds its scale to bfloat16 in another place
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert sum(x.eager_ms for x in backend.groups() if x.op) > 0.7 * sum(x.eager_ms for x in backend.groups())
    for problem in map(load_problem, backend.paths.values()):
        assert not any(x.isnan().any() for x in problem.model()(*problem.inputs()))


@torch.no_grad()
def test_layers_share_their_regions_and_other_shapes_share_their_code(backend):
    counts = []
    for layers in (2, 5):
        torch._dynamo.reset()
        compiled = torch.compile(model := built("LlamaForCausalLM", layers), backend=backend)
        compiled(tokens(2, 12))
        counts.append(len(backend.groups()))
    assert counts[0] == counts[1] and not backend.left()
    assert [len(x.regions) for x in backend.groups() if "silu" in x.ops] == [5]
    assert [x.modules[3] for x in backend.groups() if x.ops == ("attention",)] == ["model.layers.3.self_attn"]

    x = tokens(3, 9)
    assert compiled(x).logits.equal(model(x).logits)
    before, after = ([x.op.family for x in backend.groups(n) if len(x.modules) > 1] for n in (-2, -1))
    assert before == after and len(after) == 5
    assert all(x.op.is_dynamic for x in backend.groups(-1))


@torch.no_grad()
def test_a_large_region_shrinks(backend):
    with torch.device("meta"):
        model = built("LlamaForCausalLM", hidden_size=4096, intermediate_size=14336, num_attention_heads=32)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        torch.compile(model.to_empty(device="cpu"), backend=backend)(tokens(4, 1024))
    (rotary,) = (path for group, path in backend.paths.items() if "neg" in group.ops)
    assert cost(reduced_problems(problem := load_problem(rotary))[0]) < 200_000 < cost(problem)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_decoding_appends_to_the_cache_in_a_region_and_repeats_no_heads(backend, kind):
    model, x = built("LlamaForCausalLM"), tokens(2, 7)
    options = {"max_new_tokens": 4, "cache_implementation": kind, "attention_mask": (x > -1).tril(5).long()}
    expected = model.generate(x, **options)
    model.forward = torch.compile(model.forward, backend=backend)
    assert model.generate(x, **options).equal(expected)
    sources = "".join(backend.paths[group].read_text() for group in backend.groups() if group.op)
    assert ("aten.index_copy_." if kind == "static" else "aten.cat.") in sources and "aten.index_copy." not in sources
    assert set(backend.left()) <= {"copy_"}
    for group in (group for group in backend.groups() if "attention" in group.ops):
        assert group.op.shapes[1][1] == 2 or group.op.shapes[0][1] == 2  # the keys, with their own heads


def test_repeated_heads_become_grouped_queries_in_training(backend):
    model, x = built("LlamaForCausalLM").train(), tokens(2, 7)
    mask = (x > -1).tril(5).long()
    loss = torch.compile(model, backend=backend)(x, attention_mask=mask, labels=x).loss
    torch.testing.assert_close(loss, model(x, attention_mask=mask, labels=x).loss)
    (attention,) = (x for x in backend.traces[-1].passes[0].module.graph.nodes if "attention_for" in x.name)
    assert [operand.meta["val"].shape[1] for operand in attention.args[:3]] == [4, 2, 2]


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def test_what_the_compiler_cannot_write_is_a_boundary(backend):
    def function(x):
        y = doubled(x.sin() + 1).cos().cummax(-1).values
        return nn.functional.dropout(y.exp(), 0.5) * 3

    x = torch.randn(9, 16)
    results = []
    for call in (torch.compile(function, backend=backend), function):
        torch.manual_seed(0)
        results.append(call(x))
    assert results[0].equal(results[1])
    assert [group.ops for group in backend.groups() if group.op] == [("sin", "add"), ("cos",), ("exp",), ("mul",)]
    assert backend.left() == {
        "tests::doubled": "it is not an ATen op",
        "cummax": "the compiler has no kernel for it",
        "native_dropout": "it draws from PyTorch's random numbers",
    }


def test_an_input_is_overwritten_only_after_its_last_reader(backend):
    def function(table, index, x):
        before = table * 2
        table.index_copy_(0, index, x.sin())
        return doubled(before) + table

    ours, theirs = (torch.arange(80.0).view(10, 8) for _ in range(2))
    index, x = torch.tensor([3, 1]), torch.randn(2, 8)
    assert torch.compile(function, backend=backend)(ours, index, x).equal(function(theirs, index, x))
    assert ours.equal(theirs)


def test_a_region_may_return_another_layout(backend):
    compiled = torch.compile(lambda x: doubled((x + 1).view(-1)), backend=backend)
    expected = compiled(x := torch.randn(9, 16))
    (one,) = backend.traces[0].passes
    one.use({one.groups[0]: lambda x: [(x + 1).t().contiguous().t()]})
    assert compiled(x).equal(expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_equal_casts_are_merged_but_not_random_draws_or_outputs(backend, requires_grad):
    def function(x):
        return (torch.randn_like(x) - torch.randn_like(x)) * x.double().sin() * x.double(), x + 1, x + 1

    noise, first, second = torch.compile(function, backend=backend)(torch.rand(9, 16, requires_grad=requires_grad) + 1)
    assert noise.any() and first.data_ptr() != second.data_ptr()
    assert str(backend.traces[0].passes[0].module.graph).count("aten._to_copy") == 1


def in_place(x):
    y = x.clone()
    y[:, 1:3] = 0
    y[0] += 1
    return y.mul_(2).sin()


ODD_SIZES = {
    "sizes as numbers": lambda x: x * x.shape[0] / x.shape[1] ** 0.5 + x.new_ones(len(x), 1) * (x.shape[0] + 3),
    "uneven parts": lambda x: torch.cat([a * b for a, b in zip(x.chunk(3, 1), x.split([6, 6, 4], 1), strict=True)], 1)[
        1:-1, ::2
    ],
    "windows": lambda x: (x.t() * 2).as_strided((3, 3), (1, 2)).cos() + x.sin().unfold(1, 4, 2).sum(),
    "views as outputs": lambda x: ((y := x + 1).t(), y[0], y.view(-1), y.half().view(torch.int16) + 1),
    "empty parts": lambda x: x[:0].sum() + torch.cat([x[:0], x]).mean(),
    "writes": in_place,
}


@pytest.mark.parametrize("function", ODD_SIZES.values(), ids=ODD_SIZES)
def test_sizes_keep_their_values_in_static_and_dynamic_graphs(backend, function):
    compiled = torch.compile(function, backend=backend)
    for rows in (8, 12, 21):
        torch.testing.assert_close(compiled(x := torch.randn(rows, 16)), function(x), atol=0, rtol=0)
    assert any(group.op and group.op.is_dynamic for group in backend.groups())


def test_the_kernels_of_a_region_with_flattened_inputs_serve_other_batches(backend):
    def function(*rows):
        heads = (x.view(3, 17, 4, 16).transpose(1, 2) for x in rows)
        return nn.functional.scaled_dot_product_attention(*heads)

    torch.compile(function, backend=backend)(*(torch.randn(3 * 17, 64) for _ in range(3)))
    (problem,) = map(load_problem, backend.paths.values())
    source = Compiler(problem, (problem,), load_target("h100"), Terms()).first().source
    inputs = *(torch.randn(5 * 9, 32) for _ in range(3)), 5, 2
    with kernelpro.interpreted() as ran:
        ours = cache.imported(backend.folder / "kernel.py", source).ModelNew()(*inputs)
    torch.testing.assert_close(ours, problem.model()(*inputs))
    assert ran.launches == 1

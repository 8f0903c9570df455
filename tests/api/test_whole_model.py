"""Whole models through both ways in, with real searches. The tests share one cache, so each region is searched once."""

import copy
import inspect
import io
import json
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import kernelpro
from kernelpro.api import region_search, whole_model

peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
pytestmark = [
    pytest.mark.filterwarnings("error:The kernels do not cover"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the searches would time the kernels, and drop the slow ones"),
]


@pytest.fixture
def options(tmp_path_factory, worker_id):
    torch._dynamo.reset()
    base = tmp_path_factory.getbasetemp()
    return {"budget": 1, "knowledge": "off", "cache_dir": (base if worker_id == "master" else base.parent) / "models"}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=40, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).eval()


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh()) for _ in range(8)))


def gradients(model, x):
    model.zero_grad()
    model(x).square().sum().backward()
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def test_llama_through_both_ways_in(options, monkeypatch):
    model, calls = llama(), []
    x, other = torch.randint(40, (2, 9)), torch.randint(40, (3, 11))
    hook = model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    generator = torch.get_rng_state()
    fast = kernelpro.optimize(model, {"input_ids": x}, **options)
    hook.remove()
    assert not calls and torch.get_rng_state().equal(generator) and "forward" not in vars(model)
    assert type(fast) is type(model) and fast.lm_head.weight is model.lm_head.weight
    assert fast.state_dict().keys() == model.state_dict().keys()
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)

    result = fast.result
    assert (result.status, result.timing, result.verified_on) == ("unmeasured", "estimated", "interpreter")
    stored = json.loads((result.folder / "result.json").read_text())["regions"]
    assert sum(region["share"] for region in stored) == pytest.approx(1) and all(x["kernel_file"] for x in stored)
    (mlp,) = (region for region in stored if "silu" in region["ops"])
    assert mlp["modules"] == [f"model.layers.{n}.mlp.gate_proj" for n in (0, 1)] and mlp["speedup"]["eager"]
    assert "model.layers.0.mlp.gate_proj" in (result.folder / "report.html").read_text()
    alone = "import sys; sys.modules['kernelpro'] = None; import kernel; kernel.ModelNew()"
    subprocess.run([sys.executable, "-c", alone], cwd=mlp["folder"], check=True)

    for way_in in (fast, torch.compile(model, backend="kernelpro", options=options)):
        with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as said:
            assert all(way_in(x).logits.equal(model(x).logits) for _ in range(2))
        assert ["not on a GPU" in str(warning.message) for warning in said] == [True]
        for tokens in (x, other):
            with torch.no_grad(), kernelpro.interpreted() as ran:
                torch.testing.assert_close(way_in(tokens).logits, model(tokens).logits)
            assert ran.launches > 15

    monkeypatch.setattr(whole_model, "_search", None)
    assert kernelpro.optimize(llama(), {"input_ids": x}, **options).result.regions == fast.result.regions


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_generate(options, kind):
    model, x = llama(), torch.randint(40, (2, 9))
    fast, launches = kernelpro.optimize(model, {"input_ids": x}, **options), []
    for count in (1, 5):
        how = {"min_new_tokens": count, "max_new_tokens": count, "cache_implementation": kind, "max_cache_len": 16}
        with kernelpro.interpreted() as ran:
            assert fast.generate(x, **how).equal(model.generate(x, **how))
        launches.append(ran.launches)
    assert launches[0] > 15 and launches[1] > launches[0] + 4 * 15
    assert {op for region in fast.result.regions if region.reason for op in region.ops} <= {"copy_"}


def test_training_under_autocast_with_checkpointing_and_lora(options):
    x = torch.randn(9, 16)
    fast = kernelpro.optimize(model := blocks(), x, backward=True, **options)
    assert {region.phase for region in fast.result.regions if region.kernel_file} == {"forward", "backward"}

    def checkpointed(module):
        wrapper = nn.Sequential(module)
        wrapper.forward = lambda x: torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)
        return wrapper

    def with_lora(module):
        torch.manual_seed(0)
        return peft.inject_adapter_in_model(
            peft.LoraConfig(r=4, target_modules=["7.0"], init_lora_weights=False), module
        )

    for change in (checkpointed, with_lora):
        ours, theirs = change(copy.deepcopy(fast)), change(copy.deepcopy(model))
        with kernelpro.interpreted() as ran:
            torch.testing.assert_close(gradients(ours, x), gradients(theirs, x))
        assert ran.launches > 8
    with kernelpro.interpreted() as ran, torch.autocast("cpu", torch.bfloat16):
        ours = [gradient.clone() for gradient in gradients(fast, x)]
        torch.testing.assert_close(ours, gradients(model, x), atol=1e-3, rtol=0.05)
    assert ran.launches > 16


@torch.no_grad()
def test_a_copy_has_its_own_weights(options):
    x = torch.randn(9, 16)
    fast = kernelpro.optimize(model := blocks(), x, **options)
    torch.save(fast, saved := io.BytesIO())
    for twin in (
        copy.deepcopy(fast),
        pickle.loads(pickle.dumps(fast)),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        with kernelpro.interpreted() as ran:
            torch.testing.assert_close(twin(x), model(x))
            twin[7][0].weight.zero_()
            assert not twin(x).any() and fast(x).any()
        assert ran.launches == 3 * 8 and twin.result.regions == fast.result.regions


@torch.no_grad()
def test_each_example_is_tuned_and_a_call_takes_the_nearest(options, monkeypatch):
    sizes = (1, 9, 4000)
    fast = kernelpro.optimize(model := blocks(), examples=[torch.randn(n, 16) for n in sizes], **options)
    files = dict(zip(sizes, (region.kernel_file for region in fast.result.regions), strict=True))
    assert len(set(files.values())) == 3
    monkeypatch.setattr(region_search, "_WORKER", None)
    used, original = [], region_search.Tuned.kernels.func
    monkeypatch.setattr(
        region_search.Tuned, "kernels", property(lambda x: used.append(str(x.kernel_file)) or original(x))
    )
    for rows, example in ((1, 1), (12, 9), (3000, 4000), (5, 9)):
        with kernelpro.interpreted():
            torch.testing.assert_close(fast(x := torch.randn(rows, 16)), model(x))
        assert used[-1] == files[example]


RANK = """
import copy, sys, torch, kernelpro
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

rank, store, cache = int(sys.argv[1]), sys.argv[2], sys.argv[3]
distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
distributed._DEFAULT_FIRST_BUCKET_BYTES = 1024  # so that Dynamo splits this small graph
torch.manual_seed(0)


class Stack(nn.Sequential):  # Dynamo starts no graph in PyTorch's own modules
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


model = Stack(*(Block(16, 16, bias=False) for _ in range(8)))
batches = torch.randn(2, 9, 16)
expected = torch.autograd.grad(model(batches).square().sum() / 2, list(model.parameters()))
options = {"budget": 1, "knowledge": "off", "cache_dir": cache}


def optimized(module):
    return kernelpro.optimize(module, batches[rank], regions=True, backward=True, **options)


def sharded(module):
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for layer in module:
        fully_shard(layer, mesh=mesh)
    return fully_shard(module, mesh=mesh)


for wrapped in (
    DDP(optimized(copy.deepcopy(model))),
    torch.compile(DDP(copy.deepcopy(model), bucket_cap_mb=0.002), backend="kernelpro", options=options),
    sharded(optimized(copy.deepcopy(model))),
    optimized(sharded(copy.deepcopy(model))),
):
    for step in range(2):
        wrapped.zero_grad()
        with kernelpro.interpreted() as ran:
            wrapped(batches[rank]).square().sum().backward()
        found = [x.grad.full_tensor() if hasattr(x.grad, "full_tensor") else x.grad for x in wrapped.parameters()]
        torch.testing.assert_close(found, list(expected))
        assert ran.launches > 16, ran.launches
distributed.destroy_process_group()
"""


def test_two_ranks_under_ddp_and_fsdp(options, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = [str(tmp_path / "store"), str(options["cache_dir"])]
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), *arguments]) for rank in (0, 1)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def two_regions(x):
    return x.sin().cummax(-1).values.exp().sum(0)


@pytest.mark.parametrize(
    ("fault", "reasons", "ending"),
    [
        (KeyboardInterrupt, ["the search was interrupted"] * 2, "interrupted"),
        (EOFError, ["the search's process died"] * 2, "budget"),
    ],
)
def test_a_search_that_ends_early_leaves_a_working_model(options, tmp_path, monkeypatch, fault, reasons, ending):
    def send(*arguments):
        raise fault

    monkeypatch.setattr(region_search.Worker, "send", send)
    fast = kernelpro.optimize(two_regions, x := torch.randn(9, 16), regions=True, **options | {"cache_dir": tmp_path})
    with kernelpro.interpreted():
        assert fast(x).equal(two_regions(x))
    assert [region.reason for region in fast.result.regions if region.ops != ("cummax",)][:2] == reasons
    assert (fast.result.status, fast.result.ending) == ("unchanged", ending)


def test_the_time_limit_goes_to_the_largest_region(options, tmp_path):
    options |= {"cache_dir": tmp_path, "time_limit": 0.01}
    fast = kernelpro.optimize(two_regions, torch.randn(900, 1600), regions=True, **options)
    reasons = {region.ops: region.reason for region in fast.result.regions}
    assert reasons[("sin",)] == "the time limit came before its turn" and fast.result.ending == "time-limit"
    assert reasons[("exp", "sum")] is None


def test_a_branch_on_values_and_an_error_are_as_in_pytorch(options):
    def function(x):
        return x.sin() if x.sum() > 0 else x @ x

    fast = kernelpro.optimize(function, x := torch.rand(9, 16), **options)
    with kernelpro.interpreted() as ran:
        torch.testing.assert_close(fast(x), x.sin())
        with pytest.raises(RuntimeError, match=r"cannot be multiplied|same reduction dim"):
            fast(-x)
    assert ran.launches


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option 'budgt'; choose from backward, precision"):
        torch.compile(lambda x: x + 1, backend="kernelpro", options={"budgt": 1})(torch.ones(3))

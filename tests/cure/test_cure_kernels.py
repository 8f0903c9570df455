"""The decoder with kernels that the compiler wrote, run by the interpreter."""

import json
from collections import Counter

import pytest
import torch
import triton

from kernelpro.compiler.backends.triton import TritonBackend
from kernelpro.compiler.build import Builder
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.cure import NAMES, op_path
from kernelpro.cure.benchmark import plain_greedy
from kernelpro.cure.decoder import Decoder
from kernelpro.cure.drafters import LookupDrafter, ModelDrafter
from kernelpro.cure.kernels import load_kernels, sizes_for
from kernelpro.cure.repair import Settings
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem
from kernelpro.records import InputError, Terms
from kernelpro.sandbox import interpreter

pytestmark = pytest.mark.filterwarnings("error:The kernels do not cover")
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]


def new_decoder(tiny_model, device="cpu"):
    return Decoder(tiny_model("llama").to(device), ModelDrafter(tiny_model("llama", noise=0.03).to(device)))


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("kernels")
    for name, sizes in sizes_for(new_decoder(tiny_model).target).items():
        problem = load_problem(op_path(name), sizes)
        builder = Builder(problem, (problem,), TritonBackend(load_target("h100")), Terms())
        assert builder.library_calls(Structure()) == ()
        (root / name).mkdir()
        (root / name / "kernel.py").write_text(builder.build(Plan()).source)
        (root / name / "result.json").write_text(json.dumps({"settings": {"sizes": sizes}}))
    return root


def test_decoding_launches_all_five_and_gives_the_greedy_tokens(tiny_model, folder, monkeypatch):
    decoder, launches = new_decoder(tiny_model), Counter()
    decoder.kernels = load_kernels(folder, decoder.target)
    launcher = triton.JITFunction.__getitem__

    def counted(kernel, grid):
        launches[kernel.fn.__code__.co_filename] += 1
        return launcher(kernel, grid)

    monkeypatch.setattr(triton.JITFunction, "__getitem__", counted)
    with interpreter.install():
        generation = decoder.generate(PROMPT, 14, Settings(block=6, node_budget=31))
    assert generation.tokens == plain_greedy(decoder, PROMPT, 14).tokens
    assert any(round_.repair_won for round_ in generation.rounds)
    assert set(launches) == {str(folder / name / "kernel.py") for name in NAMES}


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_decoding_on_a_gpu(tiny_model, folder):
    decoder = new_decoder(tiny_model, "cuda")
    decoder.kernels = load_kernels(folder, decoder.target)
    assert decoder.generate(PROMPT, 150).tokens == plain_greedy(decoder, PROMPT, 150).tokens


def test_kernels_for_another_model_or_none_are_refused(tiny_model, folder, tmp_path):
    target = Decoder(tiny_model("llama").to(torch.bfloat16), LookupDrafter(23)).target
    with pytest.raises(InputError, match=r"was generated for.*float32.*needs.*bfloat16"):
        load_kernels(folder, target)
    with pytest.raises(InputError, match="no run of tree-attention"):
        load_kernels(tmp_path, target)

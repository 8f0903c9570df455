"""Change one thing about a random module after capture: the kernel file must still give eager's result.

Dynamo's guards are the oracle for which changes matter. `CHANGE_SEEDS=200` tries more modules.
"""

import os
import random
import sys
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_map_only

from kernelpro.sandbox import interpreter

TOP = """
import argparse, collections, dataclasses, enum, functools
import numpy as np

GAIN, COUNT, CONFIG, STEPS = 1.5, 2, {"shift": 0.25, "unread": 1}, [0.5, 2.0]
Pair = collections.namedtuple("Pair", "low high")
Act = enum.Enum("Act", "RELU TANH")

@dataclasses.dataclass
class Options:
    scale: float = 0.5
    flip: bool = False

def squash(x, power=2):
    return x.tanh() ** power

def scaler(factor):
    return lambda x: x * factor
"""
# A constructor's line, a line of the forward, and changes. Those marked `free` are arguments of the kernels.
PARTS = [
    ("self.eps = 0.5", "x = x + self.eps", ["free: put(m, 'eps', 2.5)", "put(m, 'eps', torch.tensor(3.0))"]),
    ("self.root = 1 / np.sqrt(16)", "x = x * self.root", ["free: put(m, 'root', 1 / np.sqrt(64))"]),
    ("self.small = np.float32(2)", "x = x * float(self.small)", ["put(m, 'small', np.float32(3))"]),
    ("self.args = argparse.Namespace(on=True)", "x = x.sin() if self.args.on else x", ["put(m.args, 'on', False)"]),
    ("self.pair = Pair(-1, 1)", "x = x.clamp(self.pair.low, self.pair.high)", ["put(m, 'pair', Pair(0, 1))"]),
    (
        "self.options = Options()",
        "x = (-x if self.options.flip else x) * self.options.scale",
        ["put(m.options, 'flip', True)", "free: put(m.options, 'scale', 3.0)", "put(m, 'options', Options(flip=True))"],
    ),
    ("self.table = {'k': 3}", "x = x / self.table['k']", ["item(m.table, 'k', 5)"]),
    ("self.act = Act.RELU", "x = x.relu() if self.act is Act.RELU else x.tanh()", ["put(m, 'act', Act.TANH)"]),
    (
        "self.leaky = functools.partial(F.leaky_relu, negative_slope=0.1)",
        "x = self.leaky(x - 1)",
        ["item(m.leaky.keywords, 'negative_slope', 0.7)", "put(m, 'leaky', F.relu)"],
    ),
    (
        "self.post = scaler(2.0)",
        "x = self.post(x)",
        ["put(m, 'post', scaler(3.0))", "cell(m.post.__closure__[0], 4.0)", "put(m, 'post', torch.sin)"],
    ),
    ("pass", "x = x + self.bias if hasattr(self, 'bias') else x", ["put(m, 'bias', 2.0)"]),
    ("pass", "x = x / self.temperature", ["free: put(m, 'temperature', 0.1)", "free: put(Model, 'temperature', 4.0)"]),
    ("pass", "x = x * GAIN + CONFIG['shift']", ["item(G, 'GAIN', 3.0)", "item(CONFIG, 'shift', 1.0)"]),
    ("pass", "x = sum(x * step for step in STEPS)", ["item(G, 'STEPS', [1.0])", "item(G, 'STEPS', [0.5, 3.0])"]),
    ("pass", "for _ in range(COUNT): x = x.cos()", ["item(G, 'COUNT', 3)"]),
    ("pass", "x = squash(x)", ["item(G, 'squash', torch.sin)", "put(squash, '__defaults__', (3,))"]),
    ("pass", "x = self.helper(x)", ["put(m, 'helper', torch.sin)", "put(Model, 'helper', lambda self, x: x)"]),
    ("pass", "x = F.silu(x)", ["put(F, 'silu', torch.sin)"]),
    (
        "self.a = self.b = nn.Parameter(torch.randn(16))",
        "x = x * self.a + self.b",
        ["item(m._parameters, 'b', nn.Parameter(torch.ones(16)))"],
    ),
    (
        "self.linear = nn.Linear(16, 16, bias=False)",
        "x = self.linear(x)",
        [
            "item(m.linear._parameters, 'bias', nn.Parameter(torch.ones(16)))",
            "free: item(m.linear._parameters, 'weight', nn.Parameter(torch.eye(16)))",
            "hook(m.linear.register_forward_pre_hook(lambda layer, args: (args[0] * 2,)))",
        ],
    ),
    (
        "self.norm = nn.LayerNorm(16)",
        "x = self.norm(x)",
        [
            "put(m.norm, 'forward', lambda x: x)",
            "free: put(m.norm, 'eps', 0.5)",
            "item(m._modules, 'norm', nn.RMSNorm(16))",
            "hook(m.norm.register_forward_hook(lambda layer, args, out: out + 1))",
            "hook(nn.modules.module.register_module_forward_hook(lambda layer, _, y: y if layer is m else -y))",
        ],
    ),
    (
        "self.chain = nn.Sequential(nn.Softplus(), nn.Tanh())",
        "x = self.chain(x)",
        ["item(m.chain._modules, '2', nn.Sigmoid())", "free: put(m.chain[0], 'beta', 3.0)"],
    ),
    ("self.batch = nn.BatchNorm1d(16)", "x = self.batch(x)", ["put(m.batch, 'training', False)"]),
    ("pass", "x = x * 2 if self.training else x", ["put(m, 'training', False)"]),
    ("pass", "x = x - 1 if torch.is_grad_enabled() else x", []),
    ("pass", "x = x + 1 if y.is_contiguous() else x", []),
    ("pass", "x = x - 2 if y is z else x", []),
    ("pass", "y.mul_(0.5); x = x + z", []),
    ("pass", "x = x + sum(x[i * 4 : i * 4 + 4].sum(0) for i in range(x.shape[0] // 4))", []),
    ("pass", "x = x * 3 if x.shape[0] > 12 else x", []),
    ("pass", "x = x * round(x.shape[0] / 7) / float(np.log2(len(x)))", []),
    ("pass", "x = x * {True: 2, False: 3}[x.shape[0] % 2 == 0] / min(x.shape[0], 10)", []),
    ("pass", "x = x + torch.stack([part.sum(0) for part in x.split(4)]).amax(0)", []),
]
OF_ANY = [
    "put(m, 'unread', 1)",
    "item(CONFIG, 'unread', 2)",
    *(f"free: inputs[:] = torch.randn(3, {rows}, 16).clone().unbind()" for rows in (7, 9, 16, 33)),
    "free: inputs[1] = torch.randn(16, 8).T",
    "free: inputs[2] = inputs[1]",
    "free: inputs[1:] = (lambda x: (x[:8], x[4:]))(torch.randn(12, 16))",
    "free: undo.enter_context(torch.enable_grad())",
    "free: undo.enter_context(torch.inference_mode())",
    "free: undo.enter_context(torch.autocast('cpu'))",
]


def op_text(parts):
    built, run = ("".join(f"        {part[column]}\n" for part in parts) for column in (0, 1))
    return (
        f"{TOP}\nclass Model(nn.Module):\n    temperature = 2.0\n\n"
        f"    def __init__(self):\n        super().__init__()\n{built}\n"
        f"    def helper(self, x):\n        return x.abs()\n\n    def forward(self, x, y, z):\n{run}"
        "        return x * y + z\n\ndef get_inputs():\n    return [torch.randn(8, 16) for _ in range(3)]\n"
    )


def called(function, model, change):
    """What `function` returns and leaves in its arguments, with one change to the model, its file or its inputs."""
    scope = vars(sys.modules[type(model).__module__])
    torch.manual_seed(0)
    with torch.no_grad(), ExitStack() as undo:

        def cell(held, value):
            undo.callback(setattr, held, "cell_contents", held.cell_contents)
            held.cell_contents = value

        def put(owner, name, value):
            if isinstance(owner, torch.nn.Module):
                undo.enter_context(patch.dict(vars(owner), {name: value}))
            else:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        def item(table, key, value):
            undo.callback(*(table.__setitem__, key, table[key]) if key in table else (table.pop, key))
            table[key] = value

        inputs = [torch.randn(8, 16) for _ in range(3)]
        tools = {"put": put, "item": item, "cell": cell, "hook": undo.enter_context, "undo": undo}
        exec(change.removeprefix("free: "), {"CONFIG": {}, **scope, **tools, "G": scope, "m": model, "inputs": inputs})
        return tree_map_only(torch.Tensor, torch.detach, (function(*inputs), inputs))


def dynamo_accepts(compiled, model, change):
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            called(compiled, model, change)
    except RuntimeError as error:
        assert "recompile" in str(error)
        return False
    return True


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHANGE_SEEDS", 7))))
def test_one_change_after_capture_gives_eagers_result(compile_text, seed):
    rounds, place = divmod(seed, 7)  # each seven modules have all the parts between them
    parts = random.Random(rounds).sample(PARTS, len(PARTS))[place::7]
    compiled = compile_text(op_text(parts))
    reference, new = compiled.models()
    assert [graph.path for graph in compiled.builder.capture.graphs] == [""]
    twin = compiled.problem.model()
    torch.compiler.reset()
    oracle = torch.compile(twin, backend="eager", dynamic=True)
    called(oracle, twin, "pass")
    for change in ["pass", *(x for part in parts for x in part[2]), *OF_ANY, "pass"]:
        with interpreter.install(), warnings.catch_warnings(record=True, action="always") as said:
            got = called(new, new, change)
        tolerance = 2e-2 if "autocast" in change else 1e-4
        torch.testing.assert_close(
            got, called(reference, reference, change), atol=tolerance, rtol=tolerance, msg=lambda x, c=change: c + x
        )
        ran_kernels = not any("do not cover" in str(x.message) for x in said)
        if change == "pass" or "unread" in change:
            assert ran_kernels, change
        elif ran_kernels and not change.startswith("free: "):
            assert dynamo_accepts(oracle, twin, change), change

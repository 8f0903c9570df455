"""Loops over experts that are a list of layers, in the ways in which people write them."""

import textwrap

import pytest
import torch

from kernelpro.compiler.ir.plan import Structure

MODEL = """
class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(24, 40, bias=False), nn.Linear(24, 40), nn.Linear(40, 24, bias=False)
        self.act, self.scale = nn.SiLU(), 0.5

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)) * self.scale


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Expert() for _ in range({count}))
        self.weights = nn.ParameterList(torch.randn(24, 24) for _ in range({count}))
        {change}

    def forward(self, x, ids, gates):
        out, width = torch.zeros_like(x), x.shape[1]
{loop}
        return out


def get_inputs():
    return [torch.randn(37, 24), torch.randint(0, {count} - 1, (37, 2)), torch.rand(37, 2)]
"""
BY_INDEX = """
for e in range(len(self.experts)):
    token, slot = torch.where(ids == e)
    out.index_add_(0, token, self.experts[e](x[token]) * gates[token, slot, None])
"""
LOOPS = {
    "by index": BY_INDEX,
    "enumerated, adding in place": """
        for e, expert in enumerate(self.experts):
            token, slot = torch.where(ids == e)
            out[token] += gates[token, slot, None] * expert(x[token])
    """,
    "one expert a token": """
        first = ids[:, 0]
        for e, expert in enumerate(self.experts):
            mask = first == e
            if mask.any():
                out[mask] += expert(x[mask])
    """,
    "its layers and a list of weights": """
        for e in range(len(self.experts)):
            token, slot = torch.where(ids == e)
            hidden = F.linear(x[token] @ self.weights[e], self.experts[e].up.weight)
            out[token] = out[token] + self.experts[e].down(hidden)
    """,
    "over the hits of a one-hot mask": """
        masks = F.one_hot(ids, len(self.experts)).permute(2, 1, 0)
        for e in (masks.sum((1, 2)) > 0).nonzero():
            layer = self.experts[e]
            slot, token = torch.where(masks[e].squeeze(0))
            out[token] += layer(x[None, token].reshape(-1, width)) * gates[token, slot, None]
    """,
}


@pytest.fixture
def experts(compile_text):
    def build(loop, count=4, change="", **options):
        loop = textwrap.indent(textwrap.dedent(loop).strip(), " " * 8)
        return compile_text(MODEL.format(loop=loop, count=count, change=change), **options)

    return build


def is_rolled(op):
    return any(graph.rolled and not graph.path for graph in op.builder.capture.graphs)


@pytest.mark.parametrize("name", LOOPS)
def test_a_list_of_experts_is_grouped_matmuls(experts, name):
    """A token may name one expert twice, and the last expert gets no token."""
    op = experts(LOOPS[name])
    assert is_rolled(op) and any(kernel.groups for kernel in op.kernels())
    op.check()
    op.check(inputs=[torch.randn(5, 24), torch.randint(0, 4, (5, 2)), torch.rand(5, 2)])


def test_the_launches_do_not_depend_on_the_number_of_experts(experts):
    few, many = (experts(BY_INDEX, count).builder.steps(Structure())[0].order for count in (10, 40))
    assert len(few) == len(many)


def test_each_expert_gets_its_gradients(experts):
    op = experts(BY_INDEX, backward=True)
    assert is_rolled(op)
    op.check()


def test_an_expert_that_may_be_skipped_gets_no_gradient_so_its_loop_stays(experts):
    assert not is_rolled(experts(LOOPS["one expert a token"], backward=True))


@pytest.mark.parametrize(
    "change",
    [
        "self.experts[2].act = nn.ReLU()",
        "self.experts[3].scale = 0.25",
        "self.experts[1].up.bias = None",
        "self.experts[1] = nn.Identity()",
    ],
)
def test_experts_that_differ_stay_apart(experts, change):
    assert not is_rolled(experts(BY_INDEX, change=change))
    reference, new = (op := experts(BY_INDEX)).models()
    for self in (reference, new):
        exec(change, {"self": self, "nn": torch.nn})
    with torch.no_grad(), pytest.warns(match="The kernels do not cover"):
        torch.testing.assert_close(new(*op.problem.inputs()), reference(*op.problem.inputs()))


@pytest.mark.parametrize("question", ["isinstance(expert, Expert)", "expert is self.experts[0]", "expert.scale > 0"])
def test_a_question_about_one_expert_keeps_the_loop(experts, question):
    loop = LOOPS["enumerated, adding in place"].replace(
        "* expert(x[token])", f"* expert(x[token]) * (1 + ({question}))"
    )
    assert not is_rolled(experts(loop))

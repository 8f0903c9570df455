"""Stacks of equal layers, whose steps become shared functions, under each structure that the search can choose."""

import pytest
import torch

from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.records import Terms

STACK = """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = {layers}
        self.scale = 0.5
        self.register_buffer("seen", torch.zeros(16))

    def forward(self, x, y):
        {forward}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        y, kept = x.tanh(), []
        for layer in self.layers:
            x = layer(x, y)
            kept.append(x)
        return x + kept[0]

def get_inputs():
    return [torch.randn({shape})]
"""
LINEARS = "nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)"
LAYERS = {
    "batch norm": (
        "nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)",
        "out = self.c(self.b(self.a(x)).relu_()); out += x; return out",
        "4, 16, 9, 9",
    ),
    "attention": (
        LINEARS,
        "q = self.a(self.c(x)); return x + self.b(F.scaled_dot_product_attention(q, q, y)) * self.scale",
        "3, 2, 11, 16",
    ),
    "a buffer": (LINEARS, "h = self.a(self.c(x)); self.seen += h.mean(0); return self.b(h * self.seen) + y", "9, 16"),
    "a PyTorch call": (LINEARS, "return self.b(self.a(self.c(x)).cummax(-1).values) + y", "9, 16"),
    "views": (
        LINEARS,
        "h = self.a(self.c(x)).transpose(0, 1); return self.b(h.cumsum(0)).transpose(0, 1)",
        "9, 10, 16",
    ),
}


def stack(name):
    layers, forward, shape = LAYERS[name]
    return STACK.format(layers=layers, forward=forward, shape=shape)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_equal_layers_agree_with_pytorch(compile_text, name, frozen):
    op = compile_text(stack(name), Terms(frozen_weights=frozen))
    matmuls = op.builder.matmuls()
    for library in (frozenset(), frozenset(matmuls), frozenset(matmuls[:1])):
        op.check(Plan(Structure(library=library)), tolerance=1e-2 if name == "batch norm" else 1e-4)
    (x,) = op.problem.inputs()
    op.check(inputs=[torch.randn(x.shape[0] + 3, *x.shape[1:])], tolerance=1e-2 if name == "batch norm" else 1e-4)
    assert "= run_layer" in op.source() or name in (
        "a buffer",
        "a PyTorch call",
    )  # steps that rebind variables stay inline


def test_equal_layers_give_pytorchs_gradients(compile_text):
    compile_text(stack("views"), backward=True).check(tolerance=1e-4)

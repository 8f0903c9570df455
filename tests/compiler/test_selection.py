import pytest
import torch

from kernelpro.compiler.ir.plan import Structure

ROUTINGS = {
    "top-k": (
        "ordered, order = x.topk(3)[1].flatten().sort(stable=True); ordered, order, order.argsort()",
        "R(300, 9)",
    ),
    "clamp": ("order = x.clamp(0, 11).argsort(stable=True); order, order.argsort()", "I(-3, 15, (700,))"),
    "descending": ("tuple(x.clamp(2, 5).int().sort(stable=True, descending=True))", "I(0, 9, (513,))"),
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_integers_of_a_known_range_are_sorted_by_counting(compile_op, name):
    compiled = compile_op(*ROUTINGS[name])
    assert not compiled.library_calls
    assert len(compiled.kernels()) <= 7
    compiled.check()
    (x,) = compiled.problem.inputs()
    compiled.check(inputs=[x[:41].clone()])
    compiled.check(inputs=[torch.cat([x, x.flip(0)])])
    assert {"sort", "argsort"} & set(compiled.builder.library_calls(Structure(rewrites=False)))

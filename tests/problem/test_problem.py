import pytest
import torch

from kernelpro.problem import blame, load_problem, reduced_problems
from kernelpro.problem.carry import carried_source
from kernelpro.problem.shrink import SMALL_COST, captured, cost
from kernelpro.records import InputError

OP = """import torch

ROWS, COLS = 2**17, 2**15


class Model(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1)


def get_inputs():
    return [torch.randn(ROWS, COLS)]
"""


@pytest.fixture
def write(tmp_path):
    def save(content, name="op.py"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def shapes(problem):
    return [tuple(x.shape) for x in problem.unallocated().inputs]


def test_an_op_of_17_gb_is_captured_without_its_memory(write):
    (graph,) = captured(load_problem(write(OP))).graphs
    assert graph.inputs["x"].shape == (2**17, 2**15)
    assert [op.name for op in graph.ops] == ["softmax"]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + OP.encode(),
        OP.replace("\n", "\r\n"),
        OP.replace("    ", "\t"),
        f"# coding: latin-1\n# é\n{OP}".encode("latin-1"),
    ],
    ids=["byte-order mark", "CRLF", "tabs", "declared encoding"],
)
def test_a_file_as_editors_save_it_is_the_same_op(write, content):
    assert load_problem(write(content)).digest == load_problem(write(OP, "clean.py")).digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (OP.replace("x):", "x)"), "op.py, line 7: syntax error"),
        (OP.replace("Model", "Net").replace("forward", "run"), "has no `Model`"),
        (OP.replace("get_inputs", "_inputs"), "has no `get_inputs"),
        (OP.replace("import torch", "import torch, absent"), "line 1: running the file raised ModuleNotFoundError"),
        (OP.replace("softmax(-1)", "view(3)"), r"line 8: forward\(\) raised RuntimeError"),
        (OP.replace("ROWS, COLS)]", "ROWS, NOPE)]"), r"line 12: get_inputs\(\) raised NameError"),
        (OP.replace("return x.softmax(-1)", "while True: pass"), "line 8: forward.. did not finish"),
        (OP.encode("utf-16"), "not Python text in UTF-8|syntax error"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=range(9),
)
def test_bad_input_names_its_cause(write, monkeypatch, content, message):
    captured(load_problem(write(OP, "warm.py")))  # so that torch's own imports are not what takes too long
    monkeypatch.setattr(blame, "PATIENCE_S", 2)
    with pytest.raises(InputError, match=message):
        captured(load_problem(write(content)))


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        load_problem(tmp_path / "op.py")


def test_a_plain_function_is_an_op(write):
    source = "import torch\ndef _half(x): return x / 2\ndef op(x, k=3): return _half(x) * k\n"
    source += "def get_inputs(): return [torch.ones(2)]"
    problem = load_problem(write(source))
    assert problem.model()(*problem.inputs()).tolist() == [1.5, 1.5]


def test_a_layer_of_any_name_is_an_op(write):
    source = "import torch\ndef half(x): return x / 2\ndef get_inputs(): return [torch.ones(2)]\n"
    source += "class Inner(torch.nn.Module):\n    def forward(self, x): return half(x)\n"
    source += "class Outer(torch.nn.Module):\n    def forward(self, x): return Inner()(x) * 3\n"
    problem = load_problem(write(source + "def main(): Outer()"))
    assert problem.model()(*problem.inputs()).tolist() == [1.5, 1.5]
    with pytest.raises(InputError, match=r"could be the op \(Inner, Outer\)"):
        load_problem(write(source.replace("Inner()(x)", "x")))


def test_set_replaces_a_size(write):
    assert shapes(load_problem(write(OP), {"COLS": "77"})) == [(2**17, 77)]
    with pytest.raises(InputError, match="assigns no such name; it has ROWS, COLS"):
        load_problem(write(OP), {"WIDTH": "77"})
    with pytest.raises(InputError, match="not a number"):
        load_problem(write(OP), {"COLS": "big"})


def test_reduced_sizes_are_small_and_odd_and_each_axis_is_long_once(write):
    small, *others = reduced_problems(load_problem(write(OP.replace("2**17", "2**15"))))
    ((rows, cols),) = shapes(small)
    assert cost(small) <= 1.2 * SMALL_COST and rows % 2 and cols % 2 and rows != cols
    assert all(max(shapes(other)[0][axis] for other in others) > 4096 for axis in (0, 1))


def test_every_sample_op_shrinks_to_what_the_interpreter_can_run(fixtures):
    costs = {path.stem: cost(reduced_problems(load_problem(path))[0]) for path in (fixtures / "ops").glob("[!_]*.py")}
    assert costs and {name: least for name, least in costs.items() if least > 20 * SMALL_COST} == {}


def test_reduced_sizes_keep_the_graph_and_the_ratios_it_needs(write):
    forward = "return sum(x.view(len(x), -1, 32).chunk(2, 1)[0] * (1.0 / x.shape[1]) for _ in range(DEPTH))"
    problem = load_problem(write(OP.replace("return x.softmax(-1)", forward) + "DEPTH = 9\n"))
    for reduced in reduced_problems(problem):
        assert reduced.module().DEPTH == 9 and reduced.module().COLS % 64 == 0
    assert cost(reduced_problems(problem)[0]) <= 1.2 * SMALL_COST


def test_what_the_model_imports_from_beside_it_is_carried(write):
    write("import torch\nGAIN = 3\ndef scale(x): return x * GAIN\ndef unused(): pass\n", "near.py")
    problem = load_problem(write("import near\n" + OP.replace("x.softmax(-1)", "near.scale(x)")))
    carried, scope = carried_source(problem), {}
    exec("\n".join(carried.imports + carried.definitions), scope)
    assert scope["Model"]()(torch.ones(1)).item() == 3
    assert not {"unused", "get_inputs", "ROWS"} & scope.keys()


def test_a_network_with_its_widths_written_inside_is_narrowed(write):
    layers = "torch.nn.Linear(4096, 2048), *[torch.nn.Linear(2048, 2048) for _ in range(8)]"
    constructor = (
        f"    def __init__(self):\n        super().__init__()\n        self.net = torch.nn.Sequential({layers})\n\n"
    )
    source = OP.replace("2**15", "4096").replace("    def forward", constructor + "    def forward")
    problem = load_problem(write(source.replace("x.softmax(-1)", "self.net(x)")))
    (reduced,) = reduced_problems(problem)
    reference, candidate = reduced.model(), reduced.model(model_class=problem.module().Model)
    assert [layer.out_features for layer in candidate.net] == [256] * 9
    torch.testing.assert_close(candidate(*reduced.inputs()), reference(*reduced.inputs()))


def test_narrowing_keeps_a_constant_and_a_side_that_cannot_change(write):
    source = """
import torch

class Model(torch.nn.Module):
    def __init__(self, side=56, width=2048):
        super().__init__()
        self.side, self.gain = side, 8
        self.net = torch.nn.Sequential(torch.nn.Linear(7, width), torch.nn.Linear(width, width))

    def forward(self, x):
        assert x.shape[1] == self.side > 50
        return self.net(x.view(-1, 7)) * self.gain

def get_inputs():
    return [torch.randn(64, 56)]
"""
    model = reduced_problems(load_problem(write(source)))[0].model()
    assert (model.side, model.gain, model.net[1].in_features) == (56, 8, 256)


@pytest.mark.parametrize("bound", [32000, 31000])
def test_indices_stay_in_range_at_reduced_sizes(write, bound):
    inputs = f"torch.randn(4096, 32000), torch.randint(0, {bound}, (4096, 1))"
    source = (
        OP.replace("torch.randn(ROWS, COLS)", inputs).replace("x):", "x, i):").replace("softmax(-1)", "gather(1, i)")
    )
    reduced = reduced_problems(load_problem(write(source)))
    assert len(reduced) > 1
    for problem in reduced:
        logits, chosen = problem.inputs()
        assert chosen.max() < logits.shape[1] < 32000

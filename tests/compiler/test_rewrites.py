"""Each rewrite is an identity: the IR is evaluated directly in float64, with no kernel, against PyTorch in float64."""

import itertools
import json
import operator
import random

import pytest
import torch
from pydantic import TypeAdapter

from kernelpro.compiler import Compiler
from kernelpro.compiler.ir.expr import Apply, Constant, Dot, Load, Position, Reduce, Scalar, Within
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.compiler.ir.program import live_tensors, returned
from kernelpro.records import Terms

ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
ARITHMETIC |= {"neg": operator.neg, "cast": float}


def evaluate(program, memory):
    known = {}

    def read(tensor, index):
        assert all(0 <= place < size.hint for place, size in zip(index, tensor.shape, strict=True))
        if tensor.body is None:
            return memory[tensor.text][index].item()
        if (tensor, index) not in known:
            known[tensor, index] = value(tensor.body, dict(zip(tensor.axes, index, strict=True)))
        return known[tensor, index]

    def points(axes, counts, at):
        return (at | dict(zip(axes, point, strict=True)) for point in itertools.product(*map(range, counts)))

    def holds(guards, at):
        return all(guard.evaluate(at) >= 0 for guard in guards)

    def value(expr, at):
        match expr:
            case Constant():
                return float(expr.text)
            case Scalar():
                return expr.parts[0].hint
            case Position():
                return expr.index.evaluate(at)
            case Apply():
                return ARITHMETIC[expr.name](*(value(argument, at) for argument in expr.arguments))
            case Load():
                return read(expr.tensor, tuple(place.evaluate(at) for place in expr.index))
            case Within():
                return value(expr.inside if holds(expr.guards, at) else expr.outside, at)
            case Reduce(kind="sum"):
                inner = points(expr.over, [axis.extent.hint for axis in expr.over], at)
                return sum(value(expr.body, point) for point in inner if holds(expr.guards, point))
            case Dot():
                inner = points(
                    expr.bound(), [*(count.evaluate(at) for count in expr.counts), expr.inner.extent.hint], at
                )
                return sum(value(expr.left, point) * value(expr.right, point) for point in inner)
        raise AssertionError(expr)

    (result,) = returned(program)
    shape = [size.hint for size in result.shape]
    return torch.tensor([read(result, i) for i in itertools.product(*map(range, shape))], dtype=torch.float64).view(
        shape
    )


def product_elements(program):
    return sum(tensor.numel.hint for tensor in live_tensors(program) if isinstance(tensor.body, Dot))


def cases(rng):
    m, k, n = (rng.randint(4, 9) for _ in range(3))
    channels, taps, pad = rng.choice([2, 3, 16]), rng.choice([2, 3]), rng.choice([0, 1])
    image = f"R(2, {channels}, {rng.randint(7, 8)}, {rng.randint(6, 7)})"
    return {
        "sum over columns": ("((self.layer(x) - y) / 2).sum(1) * 1.5", f"R({m}, {k}), R({n})", f"nn.Linear({k}, {n})"),
        "mean over rows": ("(3 - y * self.layer(x)).mean(0)", f"R({m}, {k}), R({n})", f"nn.Linear({k}, {n})"),
        "pool over columns": ("F.avg_pool1d(self.layer(x)[:, None], 4)", f"R({m}, {k})", f"nn.Linear({k}, {4 * n})"),
        "pool over pixels": (
            "F.avg_pool2d(self.layer(x), 2)",
            image,
            f"nn.Conv2d({channels}, 2, {taps}, padding={pad})",
        ),
        "mean over height": ("self.layer(x).mean(2)", image, f"nn.Conv2d({channels}, 2, {taps}, padding={pad})"),
        "mean over an image": (
            "self.layer(x).mean((2, 3))",
            image,
            f"nn.ConvTranspose2d({channels}, 2, {taps}, padding={pad})",
        ),
        "sum over channels": ("self.layer(x).sum(1)", image, f"nn.Conv2d({channels}, 4, {taps})"),
        "diagonal on the left": ("torch.diag(x) @ y", f"R({k}), R({k}, {n})", "None"),
        "diagonal on the right": ("y @ torch.diag(x)", f"R({k}), R({m}, {k})", "None"),
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", cases(random.Random(0)))
def test_rewrite_is_exact_and_saves_work(compile_op, name, seed):
    compiled = compile_op(*cases(random.Random(f"{name} {seed}"))[name])
    (rewritten,), (plain,) = (compiled.builder.steps(Structure(rewrites=choice)) for choice in (True, False))
    assert 4 * product_elements(rewritten.program) <= product_elements(plain.program)
    model, inputs = compiled.problem.model(seed=seed).double(), [x.double() for x in compiled.problem.inputs(seed=seed)]
    memory = dict(zip("xy", inputs, strict=False)) | {f"self.{key}": x for key, x in model.state_dict().items()}
    torch.testing.assert_close(evaluate(rewritten.program, memory), model(*inputs), atol=1e-12, rtol=1e-12)
    if seed == 0:
        compiled.check(tolerance=3e-3)


@pytest.mark.parametrize(
    "forward", ["self.layer(x).relu().sum(1)", "(self.layer(x) * x).sum(1)", "h = self.layer(x); h.sum(1), h"]
)
def test_a_sum_stays_after_a_product_where_moving_it_is_wrong_or_saves_nothing(compile_op, forward):
    compiled = compile_op(forward, "R(9, 12)", "nn.Linear(12, 12)")
    assert product_elements(compiled.builder.steps(Structure())[0].program) == 9 * 12
    compiled.check()


def test_every_first_plan_keeps_small_features_beside_large_ones(compile_op):
    units = "torch.logspace(-6, 6, 40)"
    compiled = compile_op("F.linear(x, y)", f"R(257, 40) * {units}, R(258, 40) / {units}")
    x, y = compiled.problem.inputs()
    for seed in Compiler(compiled.problem, (compiled.problem,), compiled.builder.target, Terms()).seeds():
        _, new = compiled.models(TypeAdapter(Plan).validate_python(json.loads(seed.plan)["plan"]))
        assert (compiled.run(new, x, y) - x.double() @ y.double().T).abs().max() < 2e-5

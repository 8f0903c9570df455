"""Random op graphs, shapes, strides and dtypes, under random plans, against PyTorch. Each seed is one case."""

import random
from dataclasses import replace

import pytest
import torch

from kernelpro.compiler import MOVES
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.compiler.passes import fusion, split_reductions
from kernelpro.compiler.tuning.schedules import is_valid

SIZES = (1, 2, 3, 5, 8, 12, 17, 33)
# Continuous and well conditioned, so that one tolerance serves any chain of them.
UNARY = ("{}.relu()", "{}.tanh()", "F.silu({})", "({} * 0.5 + 1)", "{}.abs()", "F.gelu({})", "{}.clamp(-1, 0.5)")
BINARY = ("({} + {})", "({} * {}.tanh())", "torch.maximum({}, {})", "({} - 2 * {})")
ALONG = (
    "{x}.sum({dim}, keepdim={keep})",
    "{x}.mean({dim}, keepdim={keep})",
    "{x}.amax({dim}, keepdim={keep})",
    "{x}.var({dim}, correction=0, keepdim={keep})",
    "{x}.logsumexp({dim}, keepdim={keep})",
    "{x}.softmax({dim})",
    "{x}.log_softmax({dim})",
    "{x}.cumsum({dim})",
    "({x} - {x}.mean({dim}, keepdim=True))",
    "{x}.flip({dim})",
    "{x}.roll(1, {dim})",
    "{x}.transpose({dim}, -1)",
    "{x}.flatten({dim})",
    "{x}.unsqueeze({dim})",
    "{x}.transpose(0, {dim})[1::2]",
    "{x}.select({dim}, -1)",
    "torch.cat([{x}, -{x}], {dim})",
    "F.pad({x}, (1, 2))",
    "{x}.reshape(-1, {x}.shape[{dim}])",
    "{x}.clone().transpose(0, {dim})[:1].mul_(2)",
    "({x} @ {x}.mT.tanh() / {x}.shape[-1])",
    "F.max_pool1d({x}.flatten(0, -2), 3, 2, 1)",
    "F.avg_pool1d({x}.flatten(0, -2), 2)",
    "{x}.sort({dim}).values",
)


def random_input(rng, shape, dtype):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else list(range(len(shape)))
    gap = rng.choice([1, 1, 1, 2])
    stored = [shape[dim] for dim in order[:-1]] + [shape[order[-1]] * gap]
    return f"R({stored}, dtype={dtype})[..., ::{gap}].permute({[order.index(dim) for dim in sorted(order)]})"


def random_graph(rng):
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    while torch.Size(shape).numel() > 3000:
        shape[shape.index(max(shape))] //= 3
    dtype = rng.choice([torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16])
    other = [rng.choice([size, size, 1]) for size in shape][rng.randrange(len(shape)) :]
    scope = {"torch": torch, "F": torch.nn.functional, "x": torch.zeros(shape), "y": torch.zeros(other)}
    names, statements = ["x", "y"], []
    length = rng.randint(3, 8)
    while len(statements) < length:
        x, kind = rng.choice(names[-3:]), rng.random()
        dim, keep = rng.randrange(max(1, scope[x].ndim)), rng.random() < 0.6
        if kind < 0.55:
            text = rng.choice(ALONG).format(x=x, dim=dim, keep=keep)
        else:
            text = rng.choice(UNARY if kind < 0.7 else BINARY).format(x, rng.choice(names))
        try:
            value = eval(text, scope)
        except (RuntimeError, IndexError):
            continue
        if value.ndim and 0 < value.numel() <= 6000:
            names.append(f"v{len(statements)}")
            scope[names[-1]] = value
            statements.append(f"{names[-1]} = {text}")
    forward = "; ".join([*statements, f"{names[-1]} + 1, {rng.choice(names[2:])}"])
    return forward, f"{random_input(rng, shape, dtype)}, {random_input(rng, other, dtype)}", dtype


def random_plan(rng, builder):
    matmuls = builder.matmuls()
    structure = Structure(
        library=frozenset(key for key in matmuls if rng.random() < 0.3),
        repacked=frozenset(key for key in matmuls if rng.random() < 0.5),
        prologues=frozenset(matmuls[::2]),
        bare=frozenset(matmuls[1::3]),
        rewrites=rng.random() < 0.7,
        deep_epilogues=rng.random() < 0.7,
        programs_per_core=rng.choice([1, 4]),
        late_row_scales=len(matmuls) % 2 == 1,
    )
    schedules = builder.build(Plan(structure)).schedules
    moves = [move.on_schedule for move in MOVES if move.on_schedule]
    for key, kernel in builder.kernels(structure).items():
        for move in rng.choices(moves, k=5):
            options = [x for x in move(kernel, schedules[key], builder.target) if is_valid(kernel, x, builder.target)]
            schedules[key] = rng.choice(options or [schedules[key]])
        if (
            kernel.across and not kernel.must_reside and not schedules[key].resident
        ):  # several steps, even on short rows
            schedules[key] = replace(schedules[key], block_n=max(1, schedules[key].block_n // 4))
    return Plan(structure, schedules)


@pytest.mark.parametrize("seed", range(60))
def test_random_graph_under_a_random_plan(compile_op, monkeypatch, seed):
    rng = random.Random(seed)
    if seed % 3 == 0:  # what large tensors get, at sizes that the interpreter can run
        monkeypatch.setattr(split_reductions, "WORTH_SPLITTING", 16)
        monkeypatch.setattr(split_reductions, "SMALLEST_PART", 8)
        monkeypatch.setattr(fusion, "WORTH_AN_EPILOGUE", 1)
    forward, inputs, dtype = random_graph(rng)
    compiled = compile_op(forward, inputs)
    # In 16 bits PyTorch rounds after every op and the kernels do not.
    tolerance = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}[dtype]
    compiled.check(random_plan(rng, compiled.builder), tolerance=tolerance)

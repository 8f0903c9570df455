"""Plant one fault at a time in the compiler's own kernels, and count how many the verifier rejects.

    python benchmarks/mutation.py [--mutants PER_OP] [--seed N] [--backend cuda]

Whether a fault changes the function is decided without the verifier: the mutant and the unmutated kernel run side by
side, on other inputs, weights and sizes than the verifier draws, with no reference and no tolerance rule. The two share
the interpreter, so a fault that only a GPU shows is counted by neither.

With CUDA, five textbook kernels are added, and every barrier is removed in turn. Only the interpreter's own race check
could say which barriers are needed, so each removal that changes the PTX counts as a fault.
"""

import argparse
import ast
import copy
import random
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path

import cuda_mutants
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.compiler import Compiler
from kernelpro.hardware import load_target
from kernelpro.intercept.cpu_as_cuda import CudaIsCpu
from kernelpro.intercept.cupy_launches import listening
from kernelpro.intercept.errors import DataRace, NeedsGpu
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.problem import Problem, load_problem, reduced_problems
from kernelpro.profilers.readers.nvrtc import ptx_of
from kernelpro.records import Candidate, Terms
from kernelpro.sandbox import Sandbox, interpreter, warm_up
from kernelpro.sandbox.workers.loading import import_candidate

SAMPLES = Path(__file__).parents[1] / "tests" / "fixtures" / "ops"
TEXTBOOK = SAMPLES.with_name("cuda") / "textbook"
MOST_STEPS = 3_000_000  # after which a mutant is taken not to end
SAMPLE_OPS = (
    "adamw_step_inplace",
    "cross_entropy_ignore_index",
    "int4_dequant_matmul",
    "linear_gelu",
    "per_token_fp8_quant",
    "residual_rmsnorm",
    "rope_position_ids",
    "swiglu_mlp",
)
# Name: the layer, if any, and the result.
EXPRESSIONS = {
    "gelu_tanh": ("None", "F.gelu(x, approximate='tanh') * 0.5"),
    "hardtanh_leaky": ("None", "F.hardtanh(F.leaky_relu(x, 0.1), -0.2, 0.9)"),
    "softmax": ("None", "x.softmax(-1)"),
    "logsumexp_columns": ("None", "x.logsumexp(1)"),
    "argmax": ("None", "x.argmax(1)"),
    "huber_loss": ("None", "F.smooth_l1_loss(x[:, 1:], x[:, :-1])"),
    "cumsum": ("None", "x.cumsum(-1)"),
    "max_pool": ("None", "F.max_pool1d(x, 3, 2, 1)"),
    "layer_norm": ("nn.LayerNorm(L)", "self.layer(x)"),
    "batch_norm": ("nn.BatchNorm1d(C)", "self.layer(x).relu()"),
    "instance_norm": ("nn.InstanceNorm1d(C, affine=True)", "self.layer(x)"),
    "linear_sigmoid": ("nn.Linear(L, C)", "self.layer(x).sigmoid() * 2"),
}
OP_FILE = """import torch, torch.nn as nn, torch.nn.functional as F
SMALL = False
B, C, L = (3, 10, 150) if SMALL else (64, 96, 2048)
class Model(nn.Module):
    def __init__(self, C, L):
        super().__init__()
        self.layer = {}
    def forward(self, x):
        return {}
def get_inputs():
    return [torch.rand(B, C, L)]
def get_init_inputs():
    return [C, L]
"""
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.FloorDiv: ast.Mod}
COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
FUNCTIONS = {"maximum": "minimum", "minimum": "maximum", "sum": "max", "max": "min", "exp": "exp2", "rsqrt": "sqrt"}
# A change of at most this share of the largest output is put down to rounding: four units in the last place of a
# 16-bit type, and 1e-5 in float32.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2.0**-8, torch.bfloat16: 2.0**-5}


def edited(node, **fields):
    new = copy.copy(node)
    vars(new).update(fields)
    return new


def faults(node, in_address):
    """The kinds of fault that fit `node`, each with its replacement."""
    match node:
        case ast.Compare(ops=[op]) if type(op) in COMPARISONS:
            yield "mask", edited(node, ops=[COMPARISONS[type(op)]()])
        case ast.BinOp(op=ast.BitAnd()):
            yield from (("mask", node.left), ("mask", node.right))
        case ast.BinOp(op=ast.Mult()) if in_address:
            yield "stride", edited(node, right=ast.BinOp(node.right, ast.Sub(), ast.Constant(1)))
            yield "stride", node.left
        case ast.BinOp(op=op) if type(op) in OPERATORS:
            yield "stride" if in_address else "operator", edited(node, op=OPERATORS[type(op)]())
        case ast.Constant(value=float(value)):
            yield from (("constant", ast.Constant(new)) for new in (value * 1.02 or 0.02, value + 1))
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            yield "constant", ast.Constant(value + 1)
        case ast.AugAssign():
            yield "accumulator", ast.copy_location(ast.Assign([node.target], node.value), node)
        case ast.Attribute(attr="float32"):
            yield "accumulator", edited(node, attr="bfloat16")
        case ast.Attribute(attr=name) if name in FUNCTIONS:
            yield "operator", edited(node, attr=FUNCTIONS[name])
        case ast.For(iter=ast.Call(args=[start, stop, step]) as steps):
            yield (
                "accumulator",
                edited(node, iter=edited(steps, args=[start, ast.Call(ast.Name("min"), [stop, step], []), step])),
            )
        case ast.Call(func=ast.Attribute(attr="where"), args=[_, kept, _]):
            yield "mask", kept
        case ast.Call(keywords=keywords):
            kinds = {"mask": "mask", "other": "mask", "propagate_nan": "operator", "input_precision": "accumulator"}
            for keyword in filter(lambda keyword: keyword.arg in kinds, keywords):
                yield kinds[keyword.arg], edited(node, keywords=[other for other in keywords if other is not keyword])


def mutants(source):
    tree = ast.parse(source)
    kernels = [node for node in tree.body if "triton.jit" in map(ast.unparse, getattr(node, "decorator_list", ()))]
    lines = source.encode().splitlines(keepends=True)
    for kernel in kernels:
        accesses = [
            n for n in ast.walk(kernel) if isinstance(n, ast.Call) and ast.unparse(n.func) in ("tl.load", "tl.store")
        ]
        addresses = {node for access in accesses for node in ast.walk(access.args[0])}
        for node in (node for statement in kernel.body for node in ast.walk(statement)):
            for kind, new in faults(node, node in addresses):
                text = ast.unparse(new).replace("\n", "\n" + " " * node.col_offset)
                text = text if isinstance(new, ast.stmt | ast.Attribute) else f"({text})"
                start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
                end = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
                whole = source.encode()
                words = f"line {node.lineno}: {ast.unparse(node)[:70]!r} -> {text[:70]!r}"
                yield kind, words, (whole[:start] + text.encode() + whole[end:]).decode()


def redrawn(tensor, style):
    if tensor.is_floating_point() and style == "rescaled":
        tensor.mul_(0.2 + 2 * torch.rand(tensor.shape))
    elif tensor.is_floating_point():
        new = (torch.rand(tensor.shape) - 0.5) * 6 * tensor.float().std()
        new = (new * 4).floor() / 4 if style == "coarse" else new
        new.view(-1)[new.numel() // 3] = torch.nan if style == "holed" else 0
        tensor.copy_(new)
    return tensor


def results(source, problems):
    """What the kernels give on the oracle's own inputs, lazily."""
    model_class = import_candidate(source, problems[0]).ModelNew
    for number, problem in enumerate(problems):
        for style in ("spread", "coarse", "holed", "rescaled") if number == 0 else ("spread",):
            model, inputs = problem.model(seed=77, model_class=model_class), problem.inputs(seed=78 + number)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(torch.rand(parameter.shape) * 2).sub_(torch.rand(parameter.shape) * 0.1)
                inputs = tree_map_only(torch.Tensor, partial(redrawn, style=style), inputs)
                leaves = tree_leaves([model(*inputs), inputs, model.state_dict()])
            yield [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def effect(source, problems, originals):
    found = "same"
    try:
        for new, old in zip(results(source, problems), originals, strict=True):
            for mine, theirs in zip(new, old, strict=True):
                limit = ROUNDING.get(theirs.dtype, 0) * float(theirs.double().nan_to_num(0, 0, 0).abs().max())
                share = 0.13 if theirs.dtype == torch.float8_e4m3fn else 0  # one step
                if not torch.allclose(mine.double(), theirs.double(), share, limit, equal_nan=True):
                    return "changed"
                if not torch.allclose(mine.double(), theirs.double(), 0, 0, equal_nan=True):
                    found = "rounding"
    except (interpreter.IllegalAccess, DataRace):
        return "changed"
    except (Exception, interpreter.OutOfSteps, NeedsGpu):
        return "invalid"
    return found


def verdict_of(sandbox, candidate):
    """As in a search: the cheap checks, then all of them."""
    verdict = sandbox.verify(candidate, complete=False)
    return sandbox.verify(candidate, complete=True) if verdict.verdict == "accept" else verdict


@contextmanager
def oracle(backend, target):
    """Runs kernels in this process. Gives the list of CUDA launches."""
    launches = []

    def note(launch, onward):
        onward()
        launches.append(launch)

    if backend == "triton":
        with interpreter.install():
            yield launches
    else:
        with fake_gpu(target), interpreter.interpreting_cuda(target), listening(note), CudaIsCpu():
            yield launches


def barriers_in(launches):
    return sum(ptx_of(launch.source, 90)[0].count("bar.sync") for launch in launches)


def try_op(path, count, chance, scratch, backend):
    problem, target = load_problem(path), load_target("h100")
    reduced = reduced_problems(problem)
    small = Problem(path, problem.source.replace(" if SMALL else ", " if True else "))
    is_own_kernel, tally = path.parent == TEXTBOOK, Counter()
    seed = (
        Candidate(problem.source) if is_own_kernel else Compiler(problem, reduced, target, Terms(), backend).seeds()[0]
    )
    with Sandbox(problem, reduced, target, Terms(), scratch) as sandbox, chdir(scratch):
        unmutated = verdict_of(sandbox, seed)
        tally["unmutated", unmutated.verdict] += 1
        if unmutated.verdict != "accept":  # rejecting its mutants would then show nothing
            print(f"{unmutated.verdict}: {problem.name}, unmutated: {unmutated.findings}", flush=True)
            return tally
        problems = [small, *reduced[1:]]
        with oracle(backend, target) as launches:
            originals = list(results(seed.source, problems))
        lines_run = {line for launch in launches for line in launch.lines_run}
        drawn = list(mutants(seed.source) if backend == "triton" else cuda_mutants.mutants(seed.source, lines_run))
        barriers, others = ([x for x in drawn if (x[0] == "barrier") == wanted] for wanted in (True, False))
        for kind, words, source in (*barriers, *chance.sample(others, min(count, len(others)))):
            with oracle(backend, target) as mutated, interpreter.interpreting(steps=MOST_STEPS):
                outcome = effect(source, problems, originals)
            if kind == "barrier" and barriers_in(mutated) != barriers_in(launches):
                outcome = "changed"
            tally[kind, outcome] += 1
            if outcome == "changed":
                verdict = verdict_of(sandbox, Candidate(source, plan=seed.plan)).verdict
                tally[kind, verdict] += 1
                if verdict != "reject":
                    print(f"{verdict}: {problem.name}, {words}", flush=True)
    return tally


def main(count, seed, backend):
    warm_up()
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(True)  # fills torch.empty with NaN, so that a skipped store shows
    tally, chance = Counter(), random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name, parts in EXPRESSIONS.items():
            (scratch / f"{name}.py").write_text(OP_FILE.format(*parts))
        paths = [*sorted(scratch.glob("*.py")), *(SAMPLES / f"{name}.py" for name in SAMPLE_OPS)]
        paths += sorted(TEXTBOOK.glob("*.py")) if backend == "cuda" else []
        with suppress(KeyboardInterrupt):  # leaves the table of the ops that were finished
            for path in paths:
                tally += try_op(path, count, chance, scratch, backend)
                print(path.stem, file=sys.stderr, flush=True)
    columns = ("invalid", "same", "rounding", "changed", "reject")
    kinds = sorted({kind for kind, _ in tally} - {"unmutated"})
    print("| Fault | Does not run | Same results | Within rounding | Changes the function | Of those, rejected |")
    print("|---|---|---|---|---|---|")
    for kind in kinds:
        print(f"| {kind} |", " | ".join(str(tally[kind, column]) for column in columns), "|")
    totals = [sum(tally[kind, column] for kind in kinds) for column in columns]
    print("| all |", " | ".join(map(str, totals)), f"({totals[-1] / totals[-2]:.1%}) |")
    ops = sum(number for (kind, _), number in tally.items() if kind == "unmutated")
    print(f"Unmutated kernels accepted: {tally['unmutated', 'accept']} of {ops}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mutants", type=int, default=20, help="for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=("triton", "cuda"), default="triton")
    arguments = parser.parse_args()
    main(arguments.mutants, arguments.seed, arguments.backend)

"""The loop IR and its passes: on whole ops, and on programs that no lowering writes yet."""

import ast
import importlib.util
import re

import pytest
import torch

from kernelpro.compiler.backends.triton.printer import TritonPrinter
from kernelpro.compiler.ir.expr import Apply, Constant, Tensor
from kernelpro.compiler.ir.index import ONE, Axis, poly
from kernelpro.compiler.ir.plan import Plan, Schedule
from kernelpro.compiler.loops import ir
from kernelpro.compiler.loops.hoist import hoist
from kernelpro.compiler.loops.indices import lower_indices
from kernelpro.compiler.loops.merge import merge_loops
from kernelpro.compiler.wrapper.text import Names, indented
from kernelpro.sandbox import interpreter

ZERO = Constant("0.0", torch.float32)


def tensor(name, dtype=torch.float32):
    return Tensor(name, (poly(64),), dtype, (0,))


def address(memory, index):
    return ir.Address(memory, memory.dtype, (ir.integer(index),))


def load(memory, index):
    return ir.TileLoad(address(memory, index), ir.TRUE, None)


def store(memory, index, value):
    return ir.TileStore(address(memory, index), value, ir.TRUE, False)


def add(a, b):
    return Apply("add", (a, b), a.dtype)


def summed(memory, start, stop):
    i, total, scope = Axis("i", poly(64)), ir.Variable("total", torch.float32), ir.new_scope()
    carry = ir.Carry(total, ZERO, add(ir.Carried(total, scope), load(memory, i)))
    return ir.Final(ir.loop_over(i, start, stop, scope=scope, carries=[carry]), total)


@pytest.fixture
def launch(tmp_path):
    """Runs effects through the passes and the printer, then in the interpreter. Returns the kernel's text."""

    def run(effects, memories, programs=1):
        def name_of(thing):
            return getattr(thing, "name", "index")

        program = merge_loops(ir.Block(ir.new_scope(), (), (), tuple(effects)))
        printer = TritonPrinter(Names(["pid"]), name_of)
        body = printer.lines(hoist(lower_indices(program, name_of, lambda atom: False), name_of))
        header = f"def kernel({', '.join(map(printer.pointer, memories))}):"
        text = "\n".join(["@triton.jit", header, *indented(["pid = tl.program_id(0)", *body])])
        (tmp_path / "kernel.py").write_text(f"import triton\nimport triton.language as tl\n{text}\n")
        spec = importlib.util.spec_from_file_location("kernel", tmp_path / "kernel.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        with interpreter.install():
            module.kernel[(programs,)](*memories.values())
        return text

    return run


def test_a_loop_runs_between_bounds_that_are_loaded_from_memory(launch):
    x, offsets, out = tensor("x"), tensor("offsets", torch.int32), tensor("out")
    total = summed(x, load(offsets, ir.PROGRAM_ID), load(offsets, ir.op("add", ir.PROGRAM_ID, 1)))
    memories = {x: torch.randn(20), offsets: torch.tensor([0, 7, 7, 20], dtype=torch.int32), out: torch.ones(3)}
    launch([store(out, ir.PROGRAM_ID, total)], memories, programs=3)
    torch.testing.assert_close(memories[out], torch.stack([part.sum() for part in memories[x].split([7, 0, 13])]))


def test_carried_values_are_updated_all_at_once(launch):
    out, scope, (a, b) = tensor("out"), ir.new_scope(), (ir.Variable(name, torch.float32) for name in "ab")
    old_a, old_b = ir.Carried(a, scope), ir.Carried(b, scope)
    carries = [ir.Carry(a, ZERO, old_b), ir.Carry(b, Constant("1.0", torch.float32), add(old_a, old_b))]
    loop = ir.loop_over(Axis("i", poly(10)), 0, 10, scope=scope, carries=carries)
    launch([store(out, 0, ir.Final(loop, a)), store(out, 1, ir.Final(loop, b))], memories := {out: torch.zeros(2)})
    assert memories[out].tolist() == [55, 89]


@pytest.mark.parametrize(("stop", "loops"), [(8, 1), (5, 2)])
def test_loops_merge_only_if_they_take_the_same_steps(launch, stop, loops):
    x, y, out = map(tensor, ("x", "y", "out"))
    memories = {x: torch.randn(8), y: torch.randn(8), out: torch.zeros(1)}
    text = launch([store(out, 0, add(summed(x, 0, 8), summed(y, 0, stop)))], memories)
    assert text.count("for ") == loops
    torch.testing.assert_close(memories[out][0], memories[x].sum() + memories[y][:stop].sum())


def test_a_loop_that_needs_another_is_not_merged_with_it_and_what_does_not_change_is_hoisted(launch):
    x, bias, out, i = *map(tensor, ("x", "bias", "out")), Axis("i", poly(64))
    shifted = ir.loop_over(i, 0, 8, effects=[store(out, i, add(load(x, i), add(summed(x, 0, 8), load(bias, 0))))])
    text = launch([shifted], memories := {x: torch.randn(8), bias: torch.randn(1), out: torch.zeros(8)})
    assert text.count("\n    for ") == 2 and "\n    bias = tl.load(" in text
    torch.testing.assert_close(memories[out], memories[x] + memories[x].sum() + memories[bias])


def test_a_branch_stores_only_where_its_condition_holds(launch):
    out, here = tensor("out"), Axis("here", ONE)
    effects = (store(out, here, Constant("1.0", torch.float32)),)
    branch = ir.Branch(ir.new_scope(), (ir.bind(here, ir.PROGRAM_ID),), (), effects, ir.op("gt", ir.PROGRAM_ID, 1))
    launch([branch], memories := {out: torch.zeros(4)}, programs=4)
    assert memories[out].tolist() == [0, 0, 1, 1]


def loops_with_dots(source):
    loops = (ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.For))
    return [text for text in loops if "tl.dot(" in text]


def test_a_gated_mlp_loads_its_input_once_for_both_matmuls(compile_op):
    layers = "nn.ModuleList(nn.Linear(96, 80, bias=False) for _ in range(2))"
    op = compile_op("F.silu(self.layer[0](x)) * self.layer[1](x)", "R(70, 96)", layers)
    (loop,) = loops_with_dots(op.source())
    assert (loop.count("tl.dot("), len(re.findall(r"tl\.load\(x_ptr", loop))) == (2, 1)
    op.check()


def test_matmuls_that_share_no_operand_keep_their_own_loops(compile_op):
    layers = "nn.ModuleList(nn.Linear(96, 80, bias=False) for _ in range(2))"
    op = compile_op("self.layer[0](x) * self.layer[1](y)", "R(70, 96), R(70, 96)", layers)
    assert len(loops_with_dots(op.source())) == 2
    op.check()


@pytest.mark.parametrize("forward", ["x.sub_(x.mean(1, True)); x.amax(1)", "s = x.square().sum(1); x.mul_(2); s"])
def test_a_looped_row_that_is_changed_in_place_is_read_in_the_right_order(compile_op, forward):
    op = compile_op(forward, "R(6, 200)")
    op.check(Plan(schedules={kernel.key: Schedule(2, 32, 4) for kernel in op.kernels() if kernel.col}))


def test_a_long_chain_of_gathers_compiles(compile_op):
    op = compile_op("; ".join(["x = x[y] + 1"] * 150 + ["x"]), "R(40, 8), torch.randperm(40)")
    assert op.library_calls == ()
    op.check()

"""A move is tried when a finding names one of the rules that it answers, so those must be rules that exist."""

from dataclasses import replace

import pytest

from kernelpro.agents.coder import Brief
from kernelpro.agents.critic import RuleCritic
from kernelpro.compiler import MOVES, Compiler
from kernelpro.records import Candidate, Finding, Node, Terms, Verdict
from kernelpro.sandbox.checklist import FIXES
from kernelpro.tools import diagnosis
from kernelpro.tools.npu.rules import RULES


def test_moves_answer_only_rules_that_the_verifier_or_a_tool_reports():
    reported = {*FIXES, *diagnosis.catalogue(), *RULES}
    assert {rule for move in MOVES for rule in move.answers} - reported == set()


def test_every_tool_leads_to_a_move_unless_no_plan_can_help():
    answered = {rule for move in MOVES for rule in move.answers}
    assert set(diagnosis.catalogue()) - answered == {"fp64-use", "host-copies"}  # both are in the op itself


def test_every_move_answers_a_finding_that_needs_no_hardware_counters():
    needs_counters = {"divergence", "barrier-stalls", "warp-stalls"}
    assert [move.name for move in MOVES if not set(move.answers) - needs_counters] == []


def test_a_convolution_that_reads_across_the_banks_is_repacked_first(compile_op):
    op = compile_op("self.layer(x)", "R(2, 8, 12, 12)", "nn.Conv2d(8, 16, 3, 2)")
    compiler = Compiler(op.problem, (op.problem,), op.builder.target, Terms())
    node = Node(0, None, compiler.first(), Verdict("accept", (Finding("bank-conflicts", "warning", ""),)))
    review = RuleCritic({move.name: move.answers for move in MOVES}).review(node, Brief(None, (), ()))
    following = compiler.expand(replace(node, moves=review.moves), [node])
    assert "x_packed" in following.source and "x_packed" not in node.candidate.source


@pytest.mark.parametrize(
    ("rule", "first"),
    [("compile-error", "smaller-tile"), ("precision", "use-library"), ("wrong-values", "use-library")],
)
def test_a_rejection_gets_the_move_that_repairs_it(rule, first):
    node = Node(0, None, Candidate("", "", "compiler"), Verdict("reject", (Finding(rule, "error", ""),)))
    critic = RuleCritic({move.name: move.answers for move in MOVES})
    assert critic.review(node, Brief(None, (), ())).moves[0] == first

"""A move is tried when a finding names one of the rules that it answers, so those must be rules that exist."""

import pytest

from kernelpro.agents.coder import Brief
from kernelpro.agents.critic import RuleCritic
from kernelpro.compiler import MOVES
from kernelpro.records import Candidate, Finding, Node, Verdict
from kernelpro.sandbox.checklist import FIXES
from kernelpro.tools import diagnosis
from kernelpro.tools.npu.rules import RULES


def test_moves_answer_only_rules_that_the_verifier_or_a_tool_reports():
    reported = {*FIXES, *diagnosis.catalogue(), *RULES}
    assert {rule for move in MOVES for rule in move.answers} - reported == set()


@pytest.mark.parametrize(
    ("rule", "first"),
    [("compile-error", "smaller-tile"), ("precision", "use-library"), ("wrong-values", "use-library")],
)
def test_a_rejection_gets_the_move_that_repairs_it(rule, first):
    node = Node(0, None, Candidate("", "", "compiler"), Verdict("reject", (Finding(rule, "error", ""),)))
    critic = RuleCritic({move.name: move.answers for move in MOVES})
    assert critic.review(node, Brief(None, (), ())).moves[0] == first

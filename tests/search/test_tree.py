import math

import pytest

from kernelpro.search.lessons import Lesson, effect_of, track_records
from kernelpro.search.tree import ROOT, Outcome, Tree

WRONG, CRASHED = Outcome("wrong"), Outcome("crashed")


def correct(speedup):
    return Outcome("correct", speedup)


def grown(*nodes):
    """Nodes are (parent, outcome), numbered from 1."""
    tree = Tree()
    for number, (parent, outcome) in enumerate(nodes, 1):
        tree.add(number, parent, outcome)
    return tree


def test_reward_is_the_log_speedup_and_any_correct_program_outranks_a_wrong_one():
    assert correct(4).reward == pytest.approx(math.log(4))
    assert correct(1e-6).reward > WRONG.reward > CRASHED.reward
    assert correct(0).reward > WRONG.reward
    assert (WRONG.reward, CRASHED.reward) == (-2, -3)


def test_correct_nodes_branch_wider_than_the_root_and_failures():
    tree = grown((ROOT, correct(2)), (ROOT, WRONG))
    assert (tree.width(1), tree.width(2), tree.width(ROOT)) == (3, 2, 2)


def test_the_root_widens_with_the_square_root_of_its_visits():
    tree = Tree()
    for number in range(1, 101):
        tree.add(number, tree.select(), correct(1.5))
        assert all(tree.graph.out_degree(node) <= tree.width(node) for node in tree.graph)
    assert tree.graph.out_degree(ROOT) == 19


def test_selection_follows_the_mean_reward_until_a_sibling_is_neglected():
    tree = grown((ROOT, correct(1)), (ROOT, correct(2)))
    tree.exhausted.add(ROOT)
    assert tree.select() == 2
    for number in (3, 4, 5):
        tree.add(number, 2, correct(2))
    assert tree.select() == 1


def test_a_failure_is_pruned_with_its_subtree_after_three_failed_repairs():
    tree = grown((ROOT, WRONG), (1, WRONG), (1, CRASHED))
    tree.exhausted.add(ROOT)
    assert tree.select() == 1
    tree.add(4, 1, WRONG)
    assert all(tree.is_pruned(node) for node in (1, 2, 3, 4))
    assert tree.select() is None


def test_one_good_repair_saves_a_failure_and_correct_nodes_are_never_pruned():
    assert not grown((ROOT, WRONG), (1, WRONG), (1, WRONG), (1, WRONG), (2, correct(1))).is_pruned(1)
    assert not grown((ROOT, correct(1)), (1, WRONG), (1, WRONG), (1, WRONG)).is_pruned(1)


def test_work_in_flight_takes_up_width_and_is_never_selected():
    tree = grown((ROOT, None), (ROOT, None))
    tree.exhausted.add(ROOT)
    assert tree.select() is None
    tree.add(1, ROOT, correct(1))
    assert tree.select() == 1


def test_the_width_gives_way_when_nothing_else_can_be_expanded():
    tree = grown(*[(ROOT, WRONG)] * 4)
    tree.exhausted.update({1, 2, 3, 4})
    assert tree.graph.out_degree(ROOT) == tree.width(ROOT)
    assert tree.select() == ROOT


def test_greedy_takes_the_fastest_node_that_is_not_exhausted():
    tree = grown((ROOT, correct(1)), (ROOT, WRONG), (1, correct(3)))
    order = []
    while (node := tree.select_greedily()) is not None:
        order.append(node)
        tree.exhausted.add(node)
    assert order == [3, 1, ROOT, 2]


@pytest.mark.parametrize(
    ("before", "after", "effect"),
    [
        (None, correct(1), "started"),
        (WRONG, correct(0.1), "repaired"),
        (correct(1), correct(1.2), "faster"),
        (correct(1), correct(1.001), "same"),
        (correct(1), correct(0.8), "slower"),
        (correct(1), CRASHED, "failed"),
    ],
)
def test_effects(before, after, effect):
    assert effect_of(before, after) == effect


def test_a_move_has_a_good_record_only_if_it_paid_off():
    record = track_records([Lesson(1, "a", "faster", ""), Lesson(2, "a", "same", ""), Lesson(3, "b", "failed", "")])
    assert record["a"] > 0 > record["b"]

import threading
import time
from types import SimpleNamespace

import pytest

from kernelpro.agents import ranking
from kernelpro.agents.coder import Brief, BuiltInCoder
from kernelpro.agents.critic import RuleCritic
from kernelpro.agents.profiler import Profiler
from kernelpro.agents.settings import Limits, Settings
from kernelpro.agents.shared_tree import SharedTree
from kernelpro.agents.workflow import Agents, Search
from kernelpro.hardware import load_target
from kernelpro.records import Candidate, Finding, InputError, Node, Verdict
from kernelpro.search.lessons import Lesson
from kernelpro.search.store import RunStore


@pytest.fixture
def make(tmp_path, scripted):
    def make(script, budget=30, jobs=1, **settings):
        tree, coder, evaluator = SharedTree(RunStore(tmp_path / "run.db")), scripted.Coder(script), scripted.Judge()
        agents = Agents(coder, evaluator, Profiler(load_target("h100"), "none"), RuleCritic({}))
        search = Search(agents, tree, Settings(**settings), Limits(budget, jobs=jobs), lambda node: None)
        return SimpleNamespace(search=search, tree=tree, coder=coder, evaluator=evaluator)

    return make


def sources(nodes):
    return [node.candidate.source for node in nodes]


def test_a_wrong_kernel_is_repaired_and_then_improved(make):
    made = make({None: ["wrong"], "wrong": ["0.9"], "0.9": ["0.4"]})
    assert made.search.run() == "exhausted"
    assert [(node.parent, node.verdict.verdict) for node in made.tree.nodes] == [
        (None, "reject"),
        (1, "accept"),
        (2, "accept"),
    ]
    assert [lesson.effect for lesson in made.coder.briefs[-1].lessons] == ["failed", "repaired", "faster"]


def test_only_a_would_be_best_gets_every_check_and_failing_them_rejects_it(make):
    made = make({None: ["0.5"], "0.5": ["0.499", "0.1 subtle", "0.3"]})
    made.search.run()
    assert [source for kind, source in made.evaluator.calls if kind == "complete"] == ["0.5", "0.1 subtle", "0.3"]
    assert sources(ranking.deliverable(made.tree.nodes)) == ["0.5", "0.3"]
    assert made.tree.node(3).measurement is None


@pytest.mark.parametrize("jobs", [1, 4])
def test_the_budget_is_spent_exactly_and_a_larger_one_continues(make, jobs):
    script = {None: [f"{n}.0" for n in range(1, 40)]}
    assert make(script, budget=7, jobs=jobs).search.run() == "budget"
    resumed = make(script, budget=12, jobs=jobs)
    first = resumed.tree.nodes
    assert len(first) == 7
    resumed.search.run()
    assert resumed.tree.nodes[:7] == first
    assert len(set(sources(resumed.tree.nodes))) == 12


def test_mcts_gets_past_a_local_best_that_greedy_stays_on(make, tmp_path):
    script = {None: ["0.5", "0.8"], "0.5": [f"0.5{n}" for n in range(1, 10)], "0.8": ["0.1"]}
    greedy = make(script, budget=8, search="greedy")
    greedy.search.run()
    (tmp_path / "run.db").unlink()
    mcts = make(script, budget=8)
    mcts.search.run()
    assert sources(ranking.best(made.tree.nodes, "time") for made in (greedy, mcts)) == ["0.5", "0.1"]


def test_a_slow_candidate_does_not_hold_up_the_others_and_a_stop_does_not_blame_it(make):
    made = make({None: ["0.5 hang", "0.6", "0.7"]}, jobs=2)

    def stop_after_two():
        with made.tree.changed:
            made.tree.changed.wait_for(lambda: len(made.tree.nodes) == 2, 60)
        made.evaluator.hanging.wait(60)
        made.search.stop()

    threading.Thread(target=stop_after_two).start()
    assert made.search.run() == "interrupted"
    assert made.evaluator.cancelled.is_set()
    assert sources(make({}).tree.nodes) == ["0.6", "0.7"]


def test_a_deadline_already_past_still_yields_a_candidate(make):
    made = make({None: ["0.5", "0.4 hang"]})
    assert made.search.run(deadline=time.monotonic()) == "time-limit"
    assert sources(made.tree.nodes) == ["0.5"]


def test_an_error_in_one_lane_ends_the_search_with_that_error(make):
    made = make({None: ["0.5", "not-a-time"]}, jobs=2)
    with pytest.raises(ValueError, match="not-a-time"):
        made.search.run()
    assert made.tree.in_flight == 0


def test_a_submitted_candidate_joins_the_tree_with_every_check(make):
    make({None: ["0.5"]}).search.run()
    node = make({}).search.submit(Candidate("0.9"), parent=1)
    assert (node.id, node.parent, node.verdict.complete) == (2, 1, True)
    with pytest.raises(InputError, match="no node 7"):
        make({}).search.submit(Candidate("0.8"), parent=7)


def test_the_critic_orders_moves_by_finding_and_by_their_record():
    critic = RuleCritic(
        {"wider": ["narrow-loads"], "smaller": ["register-spills"], "more": ["register-spills"], "x": []}
    )
    findings = (Finding("register-spills", "warning", ""), Finding("narrow-loads", "warning", ""))
    node = Node(3, None, Candidate(""), Verdict("accept"), findings=findings)
    assert critic.review(node, Brief(None, (), ())).moves == ("smaller", "more", "wider")
    lessons = (Lesson(1, "smaller", "slower", ""), Lesson(2, "x", "faster", ""))
    assert critic.review(node, Brief(None, (), lessons)).moves == ("more", "wider", "x", "smaller")


def test_the_built_in_coder_remembers_what_is_in_flight_and_survives_a_broken_move():
    def expand(node, history):
        raise KeyError("tile")

    notes = []
    coder = BuiltInCoder(SimpleNamespace(seeds=lambda: [Candidate("a"), Candidate("b")], expand=expand), notes.append)
    fresh = Brief(None, (), ())
    assert [coder.write(fresh) for _ in range(3)] == [Candidate("a"), Candidate("b"), None]
    assert coder.write(Brief(Node(1, None, Candidate("a", plan="{}"), Verdict("accept")), (), ())) is None
    assert "KeyError" in notes[0].message

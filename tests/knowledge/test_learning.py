"""A run's use of the base, with the real compiler and the real NPU checker."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest

from kernelpro.agents.coder import Brief
from kernelpro.agents.learning import AdvisedCritic, Learning, knowledge_text
from kernelpro.agents.settings import Settings
from kernelpro.hardware import load_target
from kernelpro.knowledge.admission import base_for_run, open_base
from kernelpro.knowledge.database import UnusableBase, default_path
from kernelpro.knowledge.synthesis import entry_from, episodes
from kernelpro.problem import Problem
from kernelpro.records import Candidate, Finding, Measurement, Node, Terms, Verdict

OP = """import torch
def op(x): return x.softmax(-1)
def get_inputs(): return [torch.randn({}, 32768)]
"""


@pytest.fixture
def port(tmp_path, base, monkeypatch):
    """Take a softmax from its Hopper plan to one that the checker passes, and let the base learn from it."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    ablation = importlib.import_module("knowledge_ablation")

    def run(rows):
        (path := tmp_path / f"softmax_{rows}.py").write_text(OP.format(rows))
        port, notes = ablation.Port(path), []
        learning = Learning(base, port.problem, ablation.TARGET, Terms(), notes.append)
        nodes = port.chain(AdvisedCritic(ablation.RULES, learning))
        assert [note.rule for note in notes] == ["no-sentence-model"]
        return nodes, learning.conclude(nodes, port.compiler, port.evaluator)

    return run


def test_a_repair_in_two_steps_is_learnt_and_next_time_takes_one(port, base):
    nodes, (name,) = port(70000)
    entry = base.find(name).entry
    assert len(nodes) == 3 and set(entry.moves) == {"sub-tiles", "task-loop"}
    assert set(entry.triggers.findings) == {"ub-overflow", "grid-limit"} and "softmax" in entry.triggers.ops

    nodes, learnt = port(90000)
    assert [node.verdict.verdict for node in nodes] == ["reject", "accept"] and not learnt
    assert base.find(name).effects == {"repaired": 1}


def test_a_run_prunes_the_entry_that_keeps_failing(port, base, entry):
    base.change("plant", [entry("planted", moves=("double-block-m",), findings=("ub-overflow", "grid-limit"))])
    base.record_uses([(base.find("planted").id, "failed")] * 2, "an earlier op", "ascend910b")
    nodes, _ = port(70000)
    assert [node.candidate.move for node in nodes].count("double-block-m") == 2 and nodes[
        -1
    ].verdict.verdict == "accept"
    # Its first use mends the grid and leaves the buffer, which counts as no harm; its second mends nothing.
    assert base.find("planted").harmed >= 3 and not base.find("planted").active


def node(id, parent, time_ms=None, complete=True, spread_ms=0.0):
    finding = Finding("register-spills", "warning" if time_ms else "error", "it spills", kernel="row_sum_kernel")
    verdict = Verdict("accept" if time_ms else "reject", (finding,), complete=complete)
    timed = time_ms and Measurement("measured", time_ms, spread_ms, {"eager": 4.0})
    return Node(id, parent, Candidate(f"answer = {id}", f"change {id}", "openai:model"), verdict, timed)


def test_only_verified_repairs_and_clear_gains_are_episodes():
    nodes = [node(1, None), node(2, 1), node(3, 2, 10.0), node(4, 3, 9.5), node(5, 3, 5.0)]
    nodes += [node(6, 3, 4.0, complete=False), node(7, 3, 7.0, spread_ms=3.0)]
    assert [[step.id for step in episode.path] for episode in episodes(nodes)] == [[1, 2, 3], [3, 5]]


@pytest.mark.parametrize("rule", ["partial-estimate", "roofline-only"])
def test_nothing_is_learnt_from_a_guessed_time(base, entry, tmp_path, rule):
    def guessed(known):
        verdict = replace(known.verdict, findings=(*known.verdict.findings, Finding(rule, "info", "a guess")))
        return replace(known, verdict=verdict, measurement=replace(known.measurement, timing="estimated"))

    slow, fast = node(1, None, 10.0), replace(node(2, 1, 1.0), candidate=Candidate("answer = 2", "As `tile` says"))
    assert list(episodes([slow, fast])) and not list(episodes([guessed(slow), guessed(fast)]))
    assert list(episodes([node(1, None), guessed(fast)]))  # a repair does not rest on the time
    base.change("add", [entry("tile", targets=("cuda",), findings=("register-spills",))])
    learning = Learning(base, Problem(tmp_path / "op.py", "pass"), load_target("h100"), Terms(), lambda note: None)
    learning.briefed(Brief(slow, (), ()))
    assert not learning.record_uses([slow, guessed(fast)]) and base.find("tile").effects == {}


def test_a_models_repair_becomes_code_that_later_coders_read(base, tmp_path):
    learning = Learning(base, Problem(tmp_path / "op.py", "pass"), load_target("h100"), Terms(), lambda note: None)
    assert learning.conclude([node(1, None), node(2, 1, 1.0)], None, None)
    (advice,) = learning.briefed(Brief(node(9, None), (), ())).knowledge
    assert "answer = 2" in advice and "it spills" in advice and "change 2" in advice


def test_nothing_is_learnt_that_could_not_be_checked_again(base, tmp_path):
    for problem in Problem(tmp_path / "op.py", "pass", backward=True), Problem(tmp_path / "op.py", "open(__file__)"):
        learning = Learning(base, problem, load_target("h100"), Terms(), lambda note: None)
        assert not learning.conclude([node(1, None), node(2, 1, 1.0)], None, None)


def test_an_entry_that_a_model_says_it_followed_gets_the_effect_once(base, entry, tmp_path):
    base.change(
        "add", [entry(name, targets=("cuda",), findings=("register-spills",)) for name in ("tile", "half-tile")]
    )
    learning = Learning(base, Problem(tmp_path / "op.py", "pass"), load_target("h100"), Terms(), lambda note: None)
    first = node(1, None, 1.0)
    assert len(learning.briefed(Brief(first, (), ())).knowledge) == 2
    followed = replace(node(2, 1, 2.0), candidate=Candidate("answer = 2", "Shrink it, as `half-tile` says"))
    for _ in range(2):
        learning.record_uses([first, followed, node(3, 1)])
    assert [stored.effects for stored in base.entries()] == [{}, {"slower": 1}]


def test_a_run_goes_on_without_the_users_damaged_base_but_not_without_one_that_it_was_given():
    (path := default_path()).parent.mkdir()
    path.write_text("not a database" * 20)
    notes = []
    assert base_for_run("off", notes.append) is None and not notes
    assert base_for_run(None, notes.append) is None and "damaged" in notes[0].message
    with pytest.raises(UnusableBase):
        base_for_run(str(path), notes.append)
    assert path.read_text() == "not a database" * 20


@pytest.mark.parametrize(
    ("op", "wanted"),
    [
        ("gqa_decode_attention", {"attention-in-one-loop"}),
        ("int4_dequant_matmul", {"packed-weights"}),
        ("moe_expert_mlp", {"grouped-matmul"}),
        ("top_p_filter", {"select-by-threshold"}),
        ("rope_position_ids", set()),
    ],
)
def test_a_fresh_start_gets_the_entries_for_its_kind_of_op_and_no_others(fixtures, tmp_path, op, wanted):
    problem = Problem(path := fixtures / "ops" / f"{op}.py", path.read_text())
    learning = Learning(open_base(tmp_path / "own.db"), problem, load_target("h100"), Terms(), lambda note: None)
    assert {text.partition(":")[0] for text in learning.briefed(Brief(None, (), ())).knowledge} == wanted


def test_a_fresh_start_is_learnt_if_it_beats_the_best_so_far():
    nodes = [node(1, None, 10.0), node(2, None, 9.5), node(3, None, 5.0)]
    assert [[step.id for step in episode.path] for episode in episodes(nodes)] == [[2, 3]]


def test_an_edit_of_a_long_file_is_shown_as_its_difference(tmp_path):
    long = "".join(f"line_{number} = {number}\n" for number in range(100))
    sources = long, long.replace("= 50", "= 0")
    nodes = [
        replace(x, candidate=replace(x.candidate, source=s))
        for x, s in zip((node(1, None, 9.0), node(2, 1, 1.0)), sources, strict=True)
    ]
    text = entry_from(
        next(episodes(nodes)), Problem(tmp_path / "op.py", "pass"), load_target("h100"), Terms()
    ).as_text()
    assert "-line_50 = 50\n+line_50 = 0" in text and "line_10 " not in text


def test_an_entry_is_not_blamed_for_what_another_did_before_it(base, entry, tmp_path):
    base.change("add", [entry(name, targets=("cuda",), findings=("register-spills",)) for name in ("bad", "good")])
    learning = Learning(base, Problem(tmp_path / "op.py", "pass"), load_target("h100"), Terms(), lambda note: None)
    moves = {1: None, 2: "bad", 3: "good"}
    nodes = [replace(node(n, n - 1 or None), candidate=Candidate(str(n), plan="{}", move=moves[n])) for n in moves]
    for each in nodes:
        learning.recipes(each)
    learning.record_uses(nodes)
    assert (base.find("bad").effects, base.find("good").effects) == ({"failed": 1}, {})


def test_with_no_sentence_model_a_question_that_no_entry_answers_gets_none(monkeypatch):
    monkeypatch.setattr("kernelpro.agents.learning.sentence_model", lambda: None)
    h100 = load_target("h100")
    assert knowledge_text(Settings(), h100, "CUDA causal conv1d halo warp shuffle bf16 loads") == "No entry matches."
    assert "TensorDescriptor" in knowledge_text(Settings(), h100, "TMA matmul")

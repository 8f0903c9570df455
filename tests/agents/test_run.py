"""A whole run and its command, with the sandbox and the compiler scripted."""

import json
import signal
import threading
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from kernelpro import InputError, Limits, Settings, open_run, optimize_file
from kernelpro.api import run as run_module
from kernelpro.cli import build_app
from kernelpro.records import Candidate
from kernelpro.report.result import Machine
from kernelpro.report.wording import explain_status

OP = """
import os
import torch

os.write(1, b"noise from C\\n")
N = 8

def double(x):
    return x * 2

def get_inputs():
    return [torch.randn(N)]
"""


@pytest.fixture
def op(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.py").write_text(OP)
    return tmp_path / "op.py"


@pytest.fixture
def script(monkeypatch, scripted):
    """Sets the candidates that the built-in coder will write, and returns the judge."""

    def script(*sources, timing="estimated"):
        evaluator = scripted.Judge(timing)
        compiler = SimpleNamespace(
            notes=(),
            weights_only=lambda candidate: set(),
            library_calls=("aten.sort",),
            seeds=lambda: list(map(Candidate, sources)),
            restructured=lambda candidate: (),
            is_graphed=lambda candidate: False,
            apply=lambda candidate, moves: None,
        )
        monkeypatch.setattr(run_module, "Sandbox", lambda *arguments, **options: evaluator)
        monkeypatch.setattr(run_module.compiler, "Compiler", lambda *arguments: compiler)
        monkeypatch.setattr(run_module, "reduced_problems", lambda problem: (problem,))
        monkeypatch.setattr(run_module, "this_machine", lambda: Machine("a card" if timing == "measured" else None))
        monkeypatch.setattr("kernelpro.sandbox.warm_up", lambda: None)
        return evaluator

    return script


def optimize(op, budget=30, start=None, **settings):
    return optimize_file(op, Settings(**settings), Limits(budget, jobs=1), "out", start)[0]


def test_a_search_ends_near_the_floor_and_a_larger_budget_goes_on(op, script):
    script("0.5", "0.00104", "0.001")
    for budget, expected in [(30, ("floor", 2)), (30, ("floor", 2)), (31, ("exhausted", 3))]:
        result = optimize(op, budget)
        assert (result.ending, result.candidates) == expected


def test_a_search_goes_on_past_a_wrong_kernel_at_the_floor(op, script):
    script("0.5", "0.001 subtle", "0.00106")
    assert optimize(op).candidates == 3


def test_a_gain_without_the_compile_baseline_says_so(op, script):
    script("0.5", timing="measured")
    result = optimize(op)
    assert (result.speedup["compile"], result.missing_baselines) == (None, ("compile",))
    assert "Not compared with torch.compile" in explain_status(result) and "every" not in explain_status(result)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("sources", "timing", "status", "exit_status", "kernel"),
    [
        (["0.8", "wrong", "0.5"], "measured", "improved", 0, "0.5"),
        (["0.905"], "measured", "no_gain", 0, "0.905"),  # 0.9955 when it is timed again: inside the noise
        (["0.5"], "estimated", "unmeasured", 0, "0.5"),
        ([], "estimated", "unchanged", 0, None),
        (["wrong", "0.1 subtle"], "estimated", "failed", 1, None),
        (["wrong", "0.1 unrunnable"], "estimated", "undecided", 3, None),
    ],
)
@pytest.mark.parametrize("as_json", [True, False])
def test_each_status_has_its_exit_code_and_files(op, script, sources, timing, status, exit_status, kernel, as_json):
    script(*sources, timing=timing)
    ran = CliRunner().invoke(build_app(), ["optimize", "op.py", "--out", "out", *["--json"] * as_json])
    out = op.parent / "out"
    result = json.loads((out / "result.json").read_text())
    assert (ran.exit_code, result["status"], result["candidates"]) == (exit_status, status, len(sources))
    assert json.loads(ran.stdout) == result if as_json else status in ran.stdout
    assert contents(out).get("kernel.py") == (kernel and kernel.encode())
    assert (out / "unverified.py").exists() == (status == "undecided")
    assert status in (out / "report.html").read_text()
    assert result["library_calls"] == ["aten.sort"]


def test_the_reported_time_is_that_of_the_second_timing(op, script):
    script("0.5", timing="measured")
    result = optimize(op)
    assert (result.retimed, result.time_ms, result.generated_kernels) == (True, pytest.approx(0.55), 1)
    assert result.speedup == {"eager": pytest.approx(1 / 0.55), "compile": None}


def test_a_gain_is_claimed_only_over_baselines_that_were_timed_beside_the_kernel(op, script):
    script("0.5 outrun", timing="measured")
    with open_run(op, out="out") as run:
        run.search(Limits(1))
        assert run.result().status == "no_gain"
        run.confirm()
        assert run.result().status == "improved"


def test_a_winner_that_fails_its_final_timing_gives_way_to_a_fully_checked_runner_up(op, script):
    evaluator = script("0.1 cheat", "0.2 subtle", "0.3", timing="measured")
    assert optimize(op).node == 3
    assert ("complete", "0.3") in evaluator.calls
    assert (op.parent / "out/kernel.py").read_text() == "0.3"


def test_energy_picks_the_most_frugal_within_two_percent(op, script):
    script("0.5", "0.508 frugal", "0.52 frugal")
    result = optimize(op, objective="energy")
    assert (result.node, result.energy["fastest"].node, result.energy["delivered"].proxy_joules) == (2, 1, 1.0)


def test_memory_picks_the_smallest_peak_within_ten_percent(op, script):
    evaluator = script("0.5", "0.54 small", "0.56 small")
    result = optimize(op, objective="memory")
    assert (result.node, result.peak_bytes, result.fastest.node) == (2, 10**6, 1)
    assert ("complete", "0.54 small") in evaluator.calls
    said = "weights, estimated: 1.0 MB. The fastest, node 1, takes 0.5 ms and 3.00 GB."
    assert said in (op.parent / "out/report.html").read_text()


def test_memory_is_not_bought_with_more_than_ten_percent(op, script):
    script("0.5", "0.56 small")
    result = optimize(op, objective="memory")
    assert (result.node, result.fastest) == (1, None)


@pytest.mark.parametrize(("mine", "status", "gain"), [("0.4", "no_gain", 0.4 / 0.44), ("0.7", "improved", 0.7 / 0.55)])
def test_the_start_kernel_is_a_seed_and_a_baseline(op, script, mine, status, gain):
    script("0.5", timing="measured")
    (op.parent / "mine.py").write_text(mine)
    result = optimize(op, start="mine.py")
    assert (result.status, result.speedup["start"], result.candidates) == (status, pytest.approx(gain), 2)
    assert optimize(op, start="mine.py").candidates == 2


def test_a_wrong_start_kernel_is_no_baseline(op, script):
    script("0.5")
    (op.parent / "mine.py").write_text("wrong")
    result = optimize(op, start="mine.py")
    assert "start" not in result.speedup
    assert result.findings[0].rule == "start-not-accepted"


def test_the_same_command_resumes_without_judging_anything_twice(op, script):
    script("0.5", "0.4", "0.3")
    optimize(op, budget=2)
    op.write_text(OP + "# a comment changes nothing\n")
    evaluator = script("0.5", "0.4", "0.3")
    assert optimize(op, budget=3).node == 3
    assert {source for _, source in evaluator.calls} == {"0.3"}


@pytest.mark.parametrize(
    ("text", "settings", "timing", "cause"),
    [
        (OP.replace("x * 2", "x * 3"), {}, "estimated", "another version of op"),
        (OP, {"precision": "half"}, "estimated", "precision 'match' instead of 'half'"),
        (OP, {"sizes": {"N": "9"}}, "estimated", "sizes"),
        (OP, {}, "measured", "a machine with no GPU"),
    ],
    ids=["op", "precision", "sizes", "machine"],
)
def test_another_runs_folder_is_never_overwritten(op, script, text, settings, timing, cause):
    script("0.5")
    optimize(op)
    before = contents(op.parent / "out")
    op.write_text(text)
    script("0.1", timing=timing)
    with pytest.raises(InputError, match=cause):
        optimize(op, **settings)
    assert contents(op.parent / "out") == before


def test_a_kernel_of_the_users_own_is_never_overwritten(op, script):
    script("0.5")
    (op.parent / "out").mkdir()
    (op.parent / "out/kernel.py").write_text("mine")
    with pytest.raises(InputError, match=r"already holds kernel\.py"):
        optimize(op)
    assert contents(op.parent / "out") == {"kernel.py": b"mine"}


def test_without_out_each_run_finds_its_own_folder_again(op, script):
    script("0.5")
    folders = [str(optimize_file(op, Settings(seed=seed))[1]) for seed in (0, 1, 0, 1)]
    assert folders == ["runs/op", "runs/op-2"] * 2


def test_two_runs_cannot_share_a_folder(op, script):
    script("0.5")
    with open_run(op, out="out"), pytest.raises(InputError, match="another kernelpro is working"):
        optimize(op)


def test_an_op_that_does_not_run_leaves_nothing_in_the_way_of_its_repair(op, script):
    def examine():
        raise InputError("op.py, line 9: forward() raised")

    script("0.5").examine = examine
    with pytest.raises(InputError, match="line 9"):
        optimize(op)
    assert not (op.parent / "out").exists()


def test_ctrl_c_leaves_the_best_so_far(op, script):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    evaluator = script("0.5", "0.3", "0.1 hang")
    # Raised in this thread, the signal does not wake the main one, which is the hardest case.
    threading.Thread(target=lambda: evaluator.hanging.wait(60) and signal.raise_signal(signal.SIGINT)).start()
    ran = CliRunner().invoke(build_app(), ["optimize", "op.py", "--out", "out", "--jobs", "1", "--json"])
    result = json.loads(ran.stdout)
    assert (ran.exit_code, result["ending"], result["candidates"]) == (130, "interrupted", 2)
    assert (op.parent / "out/kernel.py").read_text() == "0.3"


def test_a_full_disk_in_the_sandbox_is_explained_and_blames_no_candidate(op, script):
    evaluator = script("0.5", "0.4")
    optimize(op, budget=1)

    def verify(candidate, complete):
        raise OSError(28, "No space left on device")

    evaluator.verify = verify
    with pytest.raises(InputError, match=r"No space left on device.*resume"):
        optimize(op)
    script("0.5", "0.4")
    assert optimize(op).node == 2


def test_an_outside_coder_can_ask_submit_and_export(op, script):
    script()
    with open_run(op, out="out") as run:
        assert run.next().parent is None
        first = run.submit(Candidate("wrong"))
        run.submit(Candidate("0.5"), parent=first.id)
        assert run.next().lessons[1].effect == "repaired"
        assert run.export().node == 2


@pytest.mark.parametrize(
    "option", ["--precision=int4", "--search=beam", "--budget=0", "--time-limit=soon", "--backend=metal", "--seed=-1"]
)
def test_an_unknown_option_value_is_a_usage_error(op, option):
    ran = CliRunner().invoke(build_app(), ["optimize", "op.py", option])
    assert (ran.exit_code, ran.stdout) == (2, "")
    assert option.partition("=")[0] in ran.stderr


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--target=tpu", "unknown target"), ("--set=N", "NAME=VALUE"), ("--time-limit=nan", "more than 0")],
)
def test_bad_input_is_named_and_is_still_one_json_object(op, script, option, cause):
    script()
    ran = CliRunner().invoke(build_app(), ["optimize", "op.py", "--json", option])
    assert isinstance(ran.exception, InputError)
    assert cause in json.loads(ran.stdout)["error"]

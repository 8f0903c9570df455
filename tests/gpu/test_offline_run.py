"""scripts/gpu-run's slices, with steps that need no card, and the tables that are written from its results."""

import json
import runpy
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelpro.kernelbench.batch import open_batch
from kernelpro.kernelbench.summary import summarise
from kernelpro.report.files import write_json

ROOT = Path(__file__).parents[2]
runner = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/gpu-run")))
publish = runpy.run_path(str(ROOT / "benchmarks/publish.py"))["publish"]


def test_a_failing_step_stops_no_other_and_a_search_goes_on_in_the_next_slice(folder, monkeypatch):
    monkeypatch.setitem(runner.work.__globals__, "SHORTEST_S", 0)
    search = "import os, time; os.path.exists('begun') or (open('begun', 'w'), time.sleep(600))"
    steps = [
        runner.Step("fails", ("-c", "open('runs', 'a').write('+'); 1 / 0"), 60),
        runner.Step("passes", ("-c", "import os; os.mkdir('.kernelpro-scratch')"), 60),
        runner.Step("hangs", ("-c", "import time; time.sleep(600)"), 0.1),
        runner.Step("search", ("-c", search), 600, resumes=True),
    ]
    state, archive = runner.State("a card", False, []), folder / "state.tar.xz"
    (results := folder / "results").mkdir()
    runner.work(steps[:3], state, results, archive, 600, time.monotonic() + 600)
    while not (results / "begun").exists():
        runner.work(steps, state, results, archive, 1, time.monotonic() + 1)
    assert [state.steps[step.name].outcome for step in steps] == ["failed", "passed", "stopped at its limit", None]
    runner.work(steps, state, results, archive, 600, time.monotonic() + 600)
    shutil.unpack_archive(archive, "unpacked", "tar")
    assert json.loads(Path("unpacked/state.json").read_text())["steps"]["search"]["outcome"] == "passed"
    assert Path("unpacked/runs").read_text() == "+" and "ZeroDivision" in Path("unpacked/logs/fails.log").read_text()
    assert not Path("unpacked/.kernelpro-scratch").exists()


@pytest.fixture
def archive_of(fixtures, folder):
    """A made-up state in which one op is twice as fast as torch.compile, and a copy of the docs to write to."""
    shutil.copytree(ROOT / "docs", "docs")
    shutil.copy(ROOT / "README.md", "README.md")

    def make(card, small=False):
        batch = open_batch(shutil.copytree(fixtures / "format1", folder / "results/sample-ops"))
        (entry,) = batch.entries()
        times = {"baselines_ms": {"eager": 3.0, "compile": 2.0}, "speedup": {"eager": 3.0, "compile": 2.0}}
        batch.put(replace(entry, result=replace(entry.result, timing="measured", time_ms=1.0, **times)))
        write_json(batch.folder / "summary.json", replace(summarise(batch), gpu=card))
        runner.save(runner.State(card, small, []), folder / "results", folder / "state.tar.xz")
        return folder / "state.tar.xz"

    return make


def test_one_command_keeps_the_results_and_rewrites_the_tables(archive_of, folder):
    publish(archive_of("NVIDIA Made-up"), folder)
    assert "2.00x on the NVIDIA Made-up (geomean of 1 of the 1 ops" in Path("README.md").read_text()
    assert "| 1.000 | 3.00x | 2.00x |" in (page := Path("docs/results.md").read_text())
    assert len(Path("benchmarks/results/nvidia-made-up/sample-ops.timings.jsonl").read_text().splitlines()) == 2
    publish(None, folder)
    assert Path("docs/results.md").read_text() == page


@pytest.mark.parametrize(("card", "small"), [("Stand-in card", False), ("NVIDIA Made-up", True)])
def test_a_rehearsal_never_reaches_the_docs(archive_of, folder, card, small):
    with pytest.raises(SystemExit, match="Nothing was changed"):
        publish(archive_of(card, small), folder)
    assert Path("README.md").read_text() == (ROOT / "README.md").read_text() and not Path("benchmarks").exists()


def test_the_docs_have_the_figures_of_the_stored_results(archive_of, folder):
    shutil.copytree(ROOT / "benchmarks/results", "benchmarks/results")
    publish(None, folder)
    for page in ("README.md", "docs/results.md"):
        assert Path(page).read_text() == (ROOT / page).read_text()

"""A search on a scripted card, whose `ncu` is a program that replays a real recording inside the real sandbox."""

import json
import lzma
import os
from contextlib import nullcontext
from dataclasses import replace

import pytest

from kernelpro import Limits, Settings, optimize_file
from kernelpro.api.live_counters import LiveCounters
from kernelpro.profilers import collect
from kernelpro.records import Measurement, Step
from kernelpro.search.store import RunStore

REPLAYS = 'cp "$(dirname "$0")/recorded" counters.ncu-rep'
DENIES = 'echo "==ERROR== ERR_NVGPUCTRPERM"; exit 1'


@pytest.fixture
def search(stage, fixtures, tmp_path, monkeypatch):
    def measure(candidate, start=None, final=False):
        time_ms = float(candidate.source.split("# ")[1])
        step = Step("strided_copy", True, time_ms, bytes_moved=1 << 20, bound="latency")
        return Measurement("measured", time_ms, baselines_ms={"eager": 1.0}, steps=(step,)), ()

    def run_ncu(program, counters, *arguments, real=collect.run_ncu):
        asked.append(counters)
        return real(program, counters, *arguments)

    def run(ncu, budget, models=None):
        (folder := tmp_path / "cuda" / "bin").mkdir(parents=True)
        recording = (fixtures / "recordings/planted.first-two.ncu-rep.xz").read_bytes()
        (folder / "recorded").write_bytes(lzma.decompress(recording))
        (folder / "ncu").write_text(f"#!/bin/sh\n{ncu}\n")
        (folder / "nsys").write_text("#!/bin/sh\nexit 1\n")
        for program in ("ncu", "nsys"):
            (folder / program).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        result, out = optimize_file("op.py", Settings(search="greedy"), Limits(budget, jobs=1), "out", models=models)
        return result, [node for node, _ in RunStore(out / "run.db").nodes()], asked

    asked = []
    stage.evaluator.gpu_seconds, stage.evaluator.measure, stage.evaluator.alone = 0.0, measure, nullcontext
    monkeypatch.setattr(collect, "run_ncu", run_ncu)
    monkeypatch.setattr(LiveCounters, "steps", lambda self: (Step("aten.mul", False, 1.0),))
    return run


def test_a_stall_reaches_the_critic_and_the_coders_prompt(search, server, models):
    server.script += [server.writes("0.9"), server.writes("0.5")]
    _, nodes, asked = search(REPLAYS, 3, replace(models(), critic=None))
    assert [node.counters is not None for node in nodes] == [True, False, True]  # the first, and the new best
    assert nodes[0].counters.kernels["strided_copy"]["stall_long_scoreboard"] > 0.4
    assert "warp-stalls in strided_copy" in json.dumps(server.requests[0]["messages"][-1])
    assert "warp-stalls in strided_copy" in json.dumps(server.reviews[1]["messages"][-1])
    assert "PyTorch eager takes 1 ms (measured)" in json.dumps(server.requests[0])
    assert len(asked) == 2 and any("long_scoreboard" in counter for counter in asked[0])


@pytest.mark.parametrize(("ncu", "is_tried"), [(REPLAYS, True), (DENIES, False)])
def test_a_stall_leads_to_its_move(search, stage, ncu, is_tried):
    search(ncu, 2)
    assert ("more-warps" in stage.expanded[0]) == is_tried


def test_denied_counters_are_reported_once_and_the_search_goes_on(search, server, models):
    server.script += [server.writes("0.6"), server.writes("0.4")]
    result, _, asked = search(DENIES, 3, models())
    assert (result.time_ms, len(asked)) == (0.4, 1)
    assert [finding.rule for finding in result.findings if "denies access" in finding.message] == ["no-ncu"]

"""Sweeps under the real verifier and the real estimate, and on a scripted card."""

import json
import re
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from kernelpro import InputError, Settings, open_run, tune
from kernelpro.agents.draft import Draft
from kernelpro.agents.tuning import Sweep
from kernelpro.cli import build_app
from kernelpro.records import Candidate, Measurement, Step, Verdict

OP = "import torch\nN = 1 << 24\ndef op(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(N)]\n"
KERNEL = """import torch
import triton
import triton.language as tl


@triton.jit
def twice(x, y, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) * FACTOR, at < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        twice[(triton.cdiv(len(x), 128),)](x, y, len(x), BLOCK=128, FACTOR=2, num_warps=4)
        return y
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.py").write_text(OP)
    (tmp_path / "mine.py").write_text(KERNEL)
    return tmp_path


def test_tune_writes_the_same_kernel_with_better_constants(files):
    ran = CliRunner().invoke(build_app(), ["tune", "op.py", "mine.py", "--json", "--budget", "2"])
    result, tuned = json.loads(ran.stdout), (files / "runs/op/kernel.py").read_text()
    assert ran.exit_code == 0 and result["verified_on"] and result["speedup"]["start"] > 1.2
    assert re.sub(r"\d+", "", tuned) == re.sub(r"\d+", "", KERNEL) and "FACTOR=2" in tuned
    assert (files / "mine.py").read_text() == KERNEL


def test_a_file_with_no_launch_is_refused(files):
    (files / "mine.py").write_text(OP)
    with pytest.raises(InputError, match="nothing to tune"):
        tune("op.py", "mine.py")


def test_a_draft_is_compiled_and_read_without_becoming_a_node(files):
    with open_run("op.py", Settings(knowledge="off")) as run:
        draft = Draft(lambda: run.toolkit, "user", KERNEL)
        assert re.search(r"twice: .* 131072 programs of 128 threads, \d+ registers", draft.compile_draft())
        assert "LDG.E" in draft.show_compiled("sass", containing="LDG") and "ld.global" in draft.show_compiled("ptx")
        draft.edit_draft("BLOCK=128", "BLOCK=100")
        assert "compile-error" in draft.compile_draft() and not run.nodes


def test_on_a_card_the_clock_decides_and_a_wrong_setting_never_wins():
    def block(candidate):
        return int(re.search(r"BLOCK=(\d+)", candidate.source)[1])

    def verify(candidate, complete):
        return Verdict(
            "reject" if "FACTOR=2," not in candidate.source or (complete and block(candidate) == 512) else "accept"
        )

    def measure(candidate):
        is_plain = "FACTOR=2," in candidate.source
        return Measurement("measured", {128: 4, 256: 3, 512: 1}.get(block(candidate), 5) if is_plain else 0.1), ()

    def estimates(candidates):
        return [(Step("twice", True, 1.0),)] * len(candidates)

    card = SimpleNamespace(gpu_seconds=0.0, verify=verify, measure=measure, estimates=estimates)
    assert Sweep(card).best(Candidate(KERNEL, "mine")).summary == "mine (tuned: BLOCK=256)"

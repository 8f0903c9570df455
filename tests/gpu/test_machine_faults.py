"""A fault of the machine is a clear error. It is never blamed on a candidate, and never stored."""

import shutil
from pathlib import Path

import pytest
import torch

import kernelpro as library
from kernelpro.records import Candidate, MachineError
from kernelpro.sandbox import sanitizer

pytestmark = pytest.mark.gpu

GREEDY = "import torch\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        {}\n"


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_compiler_that_fails_is_quoted(kernelpro, folder, monkeypatch):
    monkeypatch.setenv("CC", script(folder / "cc", "echo 'fatal error: Python.h: No such file' >&2; exit 1"))
    error = kernelpro("doctor", status=2)["error"]
    assert "needs a C compiler" in error and "Python.h: No such file" in error


def test_a_compiler_outside_the_system_folders_costs_no_protection(kernelpro, folder, monkeypatch):
    usual = kernelpro("doctor")["machine"]["protections"]
    inner = script(folder / "opt/libexec/cc1", f'exec {shutil.which("gcc")} "$@"')
    monkeypatch.setenv("CC", script(folder / "opt/bin/cc", f'exec {inner} "$@"'))
    assert kernelpro("doctor")["machine"]["protections"] == usual
    monkeypatch.setenv("CC", script(folder / "wrapper", f'exec {inner} "$@"'))  # which Landlock cannot follow
    assert kernelpro("doctor")["machine"]["protections"] == usual | {"no access to the user's files": False}


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("variable", "value", "words"), [("EXCLUSIVE", "1", "EXCLUSIVE_PROCESS"), ("MIB", "0", "filled")]
)
def test_a_card_that_cannot_be_used_is_named(kernelpro, monkeypatch, variable, value, words):
    monkeypatch.setenv(f"CUDA_STAND_IN_{variable}", value)
    assert words in kernelpro("optimize", "silu.py", status=2)["error"]
    assert not Path("runs/silu").exists()


@pytest.mark.stand_in
def test_a_card_that_fills_up_during_a_run_costs_no_candidate(monkeypatch):
    fused, greedy = Candidate(Path("fused.py").read_text()), Candidate(GREEDY.format("return x.new_empty(1 << 31)"))
    with library.open_run("silu.py") as run:
        with monkeypatch.context() as full, pytest.raises(MachineError, match="CUDA cannot be started"):
            full.setenv("CUDA_STAND_IN_MIB", "0")
            run.submit(fused)
        with monkeypatch.context() as full, pytest.raises(MachineError, match=r"other processes hold 79\.0 of"):
            full.setattr(torch.cuda, "mem_get_info", lambda: (10**9, 80 * 10**9))
            run.submit(greedy)
        assert not run.nodes
        assert [run.submit(x).verdict.verdict for x in (greedy, fused)] == ["reject", "accept"]


@pytest.mark.stand_in
def test_what_does_not_fit_a_small_card_is_reported_as_not_done(monkeypatch):
    """The op takes 48 MB at full size, and its float64 run twice that."""
    Path("op.py").write_text(Path("silu.py").read_text().replace("16, 256", "4096, 1024"))
    monkeypatch.setenv("CUDA_STAND_IN_MIB", "100")
    with library.open_run("op.py") as run:
        frugal = run.evaluator.verify(Candidate(GREEDY.format("return torch.nn.functional.silu(x)")), True)
        large = run.evaluator.verify(Candidate(GREEDY.format("return x * x.repeat(9, 1)[: len(x)].sigmoid()")), True)
    assert frugal.verdict == "accept"
    assert "out of memory" in next(finding.message for finding in frugal.findings if finding.rule == "no-float64")
    assert (large.verdict, large.findings[0].rule) == ("undecided", "too-large")


def test_the_sanitizer_gets_each_reduced_size_without_graphs(folder, monkeypatch):
    """In its place stands a script that runs the program, and passes it if it launched at several sizes."""
    tool = "shift 6; \"$@\" && [ $(sort -u sizes | wc -l) -gt 1 ] && echo '========= ERROR SUMMARY: 0 errors'"
    monkeypatch.setattr(sanitizer, "find_program", lambda name: Path(script(folder / "cuda/bin" / name, tool)))
    Path("op.py").write_text(Path("silu.py").read_text().replace("16, 256", "4096, 4096"))
    noting = "    print(x.shape, file=open('sizes', 'a'), flush=True)\n    x = x.contiguous()\n"
    candidate = Candidate(Path("replayed.py").read_text().replace("    x = x.contiguous()\n", noting))
    with library.open_run("op.py") as run:
        pool = run.evaluator._pool
        pool.begin()
        findings = sanitizer.findings(pool, candidate, ["silu_kernel"], pool.setup.declared_probe)
    assert [finding.rule for finding in findings] == ["sanitized"], findings

"""Which protections are kept, and what may run without them."""

from dataclasses import replace
from pathlib import Path

import pytest

from kernelpro import InputError, Models, open_run, optimize_file
from kernelpro.records import MachineError
from kernelpro.sandbox.process import capabilities, rpc, spawn, toolchain
from kernelpro.sandbox.process.isolation import ALL_MEANS


@pytest.mark.parametrize("upsetting", [["landlock"], ["pid-namespace"], ["seccomp", "landlock"]])
def test_each_protection_is_dropped_only_on_its_own_account(monkeypatch, upsetting):
    def tried(candidate, gpu):
        if set(upsetting) & set(candidate.means):
            raise MachineError("CUDA cannot be started")
        return candidate

    monkeypatch.setattr(capabilities, "_tried", tried)
    assert capabilities._strongest_site(gpu=True).means == tuple(means for means in ALL_MEANS if means not in upsetting)


def test_a_compilers_prefix_is_readable_but_not_the_data_beside_it(tmp_path, monkeypatch):
    for name in ("bin/cc", "libexec/cc1", "share/keyring"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "bin/cc"))
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/opt/cuda/ptxas")
    roots = toolchain.installed_software()
    assert {tmp_path / "libexec", Path("/opt/cuda/ptxas")} <= set(roots)
    assert not any((tmp_path / "share/keyring").is_relative_to(root) for root in roots)


def test_launches_never_block_in_a_worker(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert "CUDA_LAUNCH_BLOCKING" not in spawn.environment(["CUDA_LAUNCH_BLOCKING"])


@pytest.mark.parametrize("means", [("landlock",), ("seccomp", "network-namespace")])
def test_a_models_code_runs_unconfined_only_on_request(case, tmp_path, monkeypatch, means):
    op = case("return x + 1")
    monkeypatch.setattr(capabilities, "_site", capabilities.Capabilities(means))
    by_user = op.candidate("return x + 1")
    by_model = replace(by_user, coder="openai:some-model")
    for refused in (
        lambda: op.sandbox.verify(by_model, False),
        lambda: op.sandbox.measure(by_user, start=by_model),
        lambda: optimize_file(op.path, out=tmp_path / "run", models=Models("openai:some-model")),
    ):
        with pytest.raises(InputError, match="--unconfined"):
            refused()
    assert op.sandbox.verify(by_user, False).verdict == "accept"
    with open_run(op.path, out=tmp_path / "run", unconfined=True) as run:
        assert run.evaluator.verify(by_model, False).verdict == "accept"


def test_a_crash_outside_the_candidates_file_names_its_frame():
    log = (
        "Fatal Python error: Segmentation fault\n\nCurrent thread 0x7f (most recent call first):\n"
        '  File "/lib/torch/cuda/graphs.py", line 88 in replay\n  File "/lib/clock.py", line 7 in once\n\n'
        "Extension modules: psutil._psutil_linux (total: 1)\n"
    )
    assert rpc._place_of_death(log) == " in graphs.py, line 88 in replay"

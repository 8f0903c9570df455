"""From a definition to a solution, with the real compiler and sandbox."""

import json
import runpy
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

import kernelpro
from kernelpro import InputError, Limits, Settings, optimize_file

SETTINGS, ONE = Settings(knowledge="off"), Limits(budget=1, jobs=1)


def read(path):
    return json.loads(path.read_text())


def statuses(folder):
    return {check["uuid"]: check["status"] for check in read(folder / "workload_checks.json")["workloads"]}


def test_a_solution_runs_its_kernels_and_resuming_keeps_an_edit(norm, norm_workloads, as_sol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    more = [norm_workloads[0] | {"uuid": f"rows-{rows}", "axes": {"rows": rows}} for rows in (0, 8000, 9000)]
    path = as_sol(norm, [*norm_workloads, *more])
    result, folder = optimize_file(path, SETTINGS, ONE)
    assert (str(folder), result.generated_kernels) == ("runs/norm_w48", 1)
    assert statuses(folder) == {
        "rows-0": "fallback",
        "rows-1": "verified",
        "rows-9": "compared",
        "rows-20": "compared",
        "rows-8000": "compared" if torch.cuda.is_available() else "compiled",
        "rows-300": "compared",
        "rows-9000": "verified",
    }
    assert "rows-0 (rows=0)" in next(x.message for x in result.findings if x.rule == "workloads-fallback")

    solution = read(folder / "solution.json")
    spec, (source,) = solution["spec"], solution["sources"]
    assert (solution["definition"], spec["languages"], spec["destination_passing_style"]) == (
        "norm_w48",
        ["triton"],
        False,
    )
    file, function = spec["entry_point"].split("::")
    (tmp_path / source["path"]).write_text(source["content"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = torch.randn(7, 48, device=device).half(), torch.randn(48, device=device).half(), 0.5
    expected = runpy.run_path(str(folder / "op.py"))["run"](*inputs)
    with kernelpro.interpreted() if device == "cpu" else nullcontext() as ran:
        out, scale = runpy.run_path(file)[function](*inputs)
    assert ran is None or ran.launches == 1
    torch.testing.assert_close((out, scale), (expected["out"], expected["scale"]))

    (folder / "solution.json").write_text("mine")
    again, same = optimize_file(path, SETTINGS, ONE)
    assert (same, again.candidates, again.node) == (folder, 1, result.node)
    assert (folder / "solution.json").read_text() == "mine" and read(folder / "solution_2.json") == solution
    with pytest.raises(InputError, match="another version of norm_w48"):
        optimize_file(path, SETTINGS, ONE, folder, workload="rows-9")


WRONG_AT_ONE_SHAPE = """
import torch, triton, triton.language as tl

@triton.jit
def double(x, out, n, FACTOR: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i, i < n) * FACTOR, i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        double[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), 3.0 if len(x) == 5 and x.shape[1] == 7 else 2.0)
        return out
"""


def test_a_kernel_that_is_wrong_at_one_workload_is_rejected(as_trace, tmp_path):
    tensor = {"shape": ["m", "n"], "dtype": "float32"}
    definition = {
        "name": "double",
        "op_type": "scale",
        "axes": {"m": {"type": "var"}, "n": {"type": "var"}},
        "inputs": {"x": tensor},
        "outputs": {"y": tensor},
        "reference": "def run(x):\n    return x * 2",
    }
    workloads = [{"uuid": f"m{m}", "axes": {"m": m, "n": n}, "inputs": {}} for m, n in ((2, 3), (5, 7), (64, 64))]
    path, start = as_trace(definition, workloads), tmp_path / "start.py"
    start.write_text(WRONG_AT_ONE_SHAPE)
    result, folder = optimize_file(path, SETTINGS, ONE, tmp_path / "run", start)
    assert result.status == "failed" and not (folder / "solution.json").exists() and not (folder / "kernel.py").exists()
    assert any(x.severity == "error" and x.message.startswith("At workload m5:") for x in result.findings)


def test_a_batch_of_definitions_exports_solutions_and_reports_a_broken_one(norm, as_trace, tmp_path):
    as_trace(norm).with_name("broken.json").write_text("[]")
    options = "--budget 1 --workers 1 --target h100 --knowledge off --export solutions --json"
    command = [sys.executable, "-m", "kernelpro", "bench", "trace", *options.split()]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    broken, solved = json.loads(ran.stdout)["problems"]
    assert "broken.json: expected a JSON object" in broken["error"]
    assert solved["verified_on"] and "no-workloads" in [finding["rule"] for finding in solved["findings"]]
    spec = read(tmp_path / "solutions/norm_w48.json")["spec"]
    assert (spec["language"], spec["target_hardware"]) == ("triton", ["NVIDIA_H100"])


def test_options_that_do_not_suit_the_input_are_refused(norm, as_sol, tmp_path):
    with pytest.raises(InputError, match="no gradients"):
        optimize_file(as_sol(norm), Settings(backward=True))
    with pytest.raises(InputError, match="for a benchmark's definition"):
        optimize_file(tmp_path / "op.py", workloads="lines.jsonl")
    with pytest.raises(InputError, match="`optimize` writes one"):
        kernelpro.check(as_sol(norm), "kernel.py")


def test_ctrl_c_during_the_workload_checks_leaves_a_solution_and_says_so(norm, norm_workloads, as_sol, tmp_path):
    def interrupt(progress):
        if progress.stage.startswith("compiling the kernels for"):
            raise KeyboardInterrupt

    result, folder = optimize_file(as_sol(norm, norm_workloads), SETTINGS, ONE, tmp_path / "run", watch=interrupt)
    assert result.ending == "interrupted" and "workloads-unchecked" in [finding.rule for finding in result.findings]
    assert (folder / "solution.json").exists() and not (folder / "workload_checks.json").exists()

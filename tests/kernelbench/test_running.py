import importlib.util
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing, nullcontext

import pytest
from typer.testing import CliRunner

from kernelpro.agents.settings import Limits, Settings
from kernelpro.cli import build_app
from kernelpro.kernelbench import cluster
from kernelpro.kernelbench.job_pool import JobPool, default_workers
from kernelpro.kernelbench.jobs import BatchEntry, BatchJob, Host, failure
from kernelpro.kernelbench.problems import find_ops
from kernelpro.kernelbench.runner import PoolOptions
from kernelpro.kernelbench.worker import BatchWorker
from kernelpro.llm.choice import Models
from kernelpro.report.result import Machine, Result

OP = "import torch\n\ndef op(x):\n    return x * 2\n\ndef get_inputs():\n    return [torch.randn(5)]\n"


def write_ops(folder, **texts):
    folder.mkdir(parents=True)
    for name, text in texts.items():
        (folder / f"{name.removeprefix('n')}.py").write_text(text)


def bench(*arguments):
    return CliRunner().invoke(build_app(), ["bench", *map(str, arguments)])


def test_a_batch_survives_a_broken_op_and_one_that_kills_its_worker(tmp_path):
    write_ops(tmp_path / "level1", n1_broken="def (", n2_good=OP, n3_fatal=OP + "import os\nos._exit(7)\n")
    ran = bench(tmp_path, "--out", tmp_path / "out", "--budget", 1, "--workers", 1, "--json")
    summary = json.loads(ran.stdout)
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    broken, good, fatal = summary["problems"]
    assert "line 1: syntax error" in broken["error"] and "exit status 7" in fatal["error"]
    assert (good["problem"], good["generated_kernels"], good["largest_generated_share"]) == ("2_good", 1, 1.0)
    assert good["wall_s"] > 0 and good["peak_host_bytes"] > 1e8
    assert (ran.exit_code, summary["levels"]["1"]["correct"], summary["levels"]["1"]["total"]) == (0, 1, 3)


def test_a_problem_that_takes_too_long_is_given_up(tmp_path):
    write_ops(tmp_path / "ops", endless=OP + "import time\ntime.sleep(600)\n")
    ((op, path),) = find_ops(tmp_path / "ops").items()
    with closing(BatchWorker()) as worker:
        assert (
            worker.solve(BatchJob(op, path, tmp_path / "out", Settings(), Limits(), 0.6)).error
            == "no result within 0.6 s"
        )


@pytest.mark.parametrize(
    ("gpus", "card_gb", "free_gb", "workers"),
    [(0, 0, 128, 16), (0, 0, 7, 2), (1, 85, 128, 8), (2, 150, 128, 16), (4, 8, 1, 4)],
)
def test_the_default_workers_fit_the_cores_the_host_and_the_cards(gpus, card_gb, free_gb, workers):
    assert default_workers(Host(Machine(), "h100", gpus, card_gb * 10**9), 16, free_gb * 10**9) == workers


def test_resuming_runs_only_what_is_missing_failed_or_under_budget(tmp_path, monkeypatch):
    solved, machine = [], Machine()

    def solve(job):
        solved.append(job.op.id)
        result = Result(job.op.name, "unchanged", machine=machine)
        return failure(job, "lost") if solved == [1, 2] else BatchEntry(job.op, job.limits.budget, result)

    def run(*options):
        before = len(solved)
        ran = bench(tmp_path, "--out", tmp_path / "out", *options)
        return str(ran.exception) if ran.exit_code else solved[before:]

    monkeypatch.setattr(PoolOptions, "pool", lambda *arguments: nullcontext(JobPool(machine, "h100", [solve], 1)))
    write_ops(tmp_path / "level1", n1_a=OP, n2_b=OP, n3_c=OP)
    write_ops(tmp_path / "level2", n4_d=OP)
    assert run("--level", 1, 2, "--ids", 1, 2) == [1, 2]
    assert run("--level", 1) == [2, 3]
    assert run("--ids", "3-4") == [4]
    assert run("--ids", 1, "--budget", 31) == [1]
    assert len(json.loads((tmp_path / "out/summary.json").read_text())["problems"]) == 4
    assert "holds a batch with the strict protocol" in run("--protocol", "paper")
    (tmp_path / "level2/4_d.py").write_text(OP.replace("2", "3"))
    assert "4_d.py has changed" in run()
    machine = Machine("another card")
    assert "times from a machine with no GPU" in run()


# Ray's own API server asks cloud metadata addresses who it is, so it is left out, and only loopback exists here.
ON_RAY = """
import subprocess, sys, ray
ray._private.node.Node.start_api_server = lambda *arguments, **keywords: None
cluster = ray.init(num_cpus=2, num_gpus=2, include_dashboard=False, _node_ip_address="127.0.0.1",
                   object_store_memory=100 << 20)
address = cluster.address_info["gcs_address"]
sys.exit(subprocess.call([sys.executable, "-m", "kernelpro", "bench", *sys.argv[1:], "--cluster", address]))
"""
LOSES_ITS_RAY_WORKER = """
import os, pathlib
import doubling
marker = pathlib.Path({marker!r})
if not marker.exists():
    marker.write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    os.kill(os.getppid(), 9)
    os._exit(1)
"""
LOOPBACK_ONLY = [
    "bwrap",
    "--unshare-net",
    "--unshare-pid",
    "--die-with-parent",
    "--dev-bind",
    "/",
    "/",
    "--proc",
    "/proc",
]


def test_a_ray_cluster_runs_the_jobs_and_survives_a_lost_worker(tmp_path):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    if not shutil.which("bwrap") or subprocess.call([*LOOPBACK_ONLY, "true"]):
        pytest.skip("needs bubblewrap and a network namespace")
    lossy = LOSES_ITS_RAY_WORKER.format(marker=str(tmp_path / "lost")) + OP
    write_ops(tmp_path / "ops", lossy=lossy, doubling="", broken="def (")
    environment = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [*LOOPBACK_ONLY, "--tmpfs", "/mnt", sys.executable, "-c", ON_RAY, "ops", "--out", "out", "--budget", "1"]
    environment |= {"RAY_TMPDIR": "/mnt"}  # its sockets need a short path
    environment |= {"RAY_worker_niceness": "0"}  # at its default of 15, jobs starve on a busy machine
    ran = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, timeout=900
    )
    if "The current node timed out during startup" in ran.stderr:
        pytest.skip("the machine is too busy for Ray itself to start")
    assert ran.returncode == 0, ran.stderr
    broken, lossy = json.loads((tmp_path / "out/summary.json").read_text())["problems"]
    assert "syntax error" in broken["error"]
    assert lossy["error"] is None and lossy["verified_on"] and lossy["generated_kernels"] == 1
    assert (tmp_path / "lost").read_text() in ("0", "1")
    assert "triton.jit" in (tmp_path / "out/ops/lossy/kernel.py").read_text()


def test_a_clusters_job_takes_the_keys_of_its_own_models_to_the_worker(tmp_path, monkeypatch):
    write_ops(tmp_path / "ops", op=OP)
    ((op, path),) = find_ops(tmp_path / "ops").items()
    models = Models("openai:x", base_url="http://127.0.0.1:1", unconfined=True)
    job = BatchJob(op, path, tmp_path / "out", Settings(), Limits(), 600, models)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not this job's")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-\N{HORIZONTAL ELLIPSIS}")  # which is refused before anything is sent
    keys = cluster._keys(job)
    monkeypatch.delenv("OPENAI_API_KEY")
    with closing(BatchWorker()) as worker:
        assert list(keys) == ["OPENAI_API_KEY"] and "OPENAI_API_KEY holds a character" in worker.solve(job, keys).error


def test_an_export_says_when_kernelbenchs_tolerance_is_tighter_than_its_precision(tmp_path, monkeypatch):
    def solve(job):
        return BatchEntry(job.op, job.limits.budget, Result(job.op.name, "unchanged"))

    monkeypatch.setattr(PoolOptions, "pool", lambda *arguments: nullcontext(JobPool(Machine(), "h100", [solve], 1)))
    write_ops(tmp_path / "level1", n1_a=OP)
    for precision, is_warned in (("tf32", True), ("match", False)):
        ran = bench(tmp_path, "--out", tmp_path / precision, "--precision", precision, "--export", tmp_path / "kernels")
        assert (ran.exit_code, "within 1e-4" in ran.stderr) == (0, is_warned)

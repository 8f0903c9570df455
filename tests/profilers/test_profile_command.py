import itertools
import json
import lzma
import subprocess
import sys
import textwrap

import pytest
import torch
from typer.testing import CliRunner

from kernelpro import tools
from kernelpro.api import profile_session, profile_worker
from kernelpro.api.profile import profile
from kernelpro.cli import build_app
from kernelpro.hardware import default_target
from kernelpro.profilers import collect
from kernelpro.records import Binary, InputError, Step
from kernelpro.sandbox.process.gpu_lock import turn
from kernelpro.tools import diagnosis

OP = """
import torch
size = 1 << 20
def double(x):
    return x * 2
def get_inputs():
    return [torch.randn(size, dtype=torch.float16)]
"""
CANDIDATE = """
import torch, triton, triton.language as tl
@triton.jit
def twice(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at) * 2)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        twice[(len(x) // 128,)](x, y, 128)
        return y
"""
PLUG_IN = """
from kernelpro.tools import Symptom, tool

@tool("cold-l2", needs=("lts__t_sector_hit_rate.pct",), fix="Reuse more.")
def cold_l2(kernel):
    "L2 rarely hits."
    rate = kernel["lts__t_sector_hit_rate.pct"]
    return Symptom(f"L2 hits {rate:.0f}% (limit 60%).", saving=0.2) if rate < 60 else None
"""


@pytest.fixture
def files(tmp_path):
    (tmp_path / "op.py").write_text(OP)
    (tmp_path / "mine.py").write_text(CANDIDATE)
    return tmp_path / "op.py", tmp_path / "mine.py"


def test_json_has_the_promised_keys_and_no_torch_is_loaded(fixtures):
    script = "import sys; from kernelpro.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "profile", "--from", fixtures / "recordings/planted.raw.csv.xz", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["format"], report["timing"], report["findings"]) == (1, "measured", [])
    kernel = report["kernels"][1]
    assert (kernel["name"], kernel["bound"]) == ("strided_copy", "memory")
    assert {"rule", "severity", "message", "fix"} <= set(kernel["findings"][0])


DETAILS = (
    '"ID","Kernel Name","Grid Size","Section Name","Metric Name","Metric Unit","Metric Value","Rule Description"\n'
)
SMALL_GRID = """"0","mean","(58, 1, 1)","Speed","Duration","us","7.97"
"0","mean","(58, 1, 1)","Speed","DRAM Throughput","%","33.91"
"0","mean","(58, 1, 1)","Speed","Compute (SM) Throughput","%","2.17"
"""
OCCUPANCY = """"0","mean","(58, 1, 1)","SpeedOfLight","","","","Too small a grid: only 0.1 full waves."
"0","mean","(58, 1, 1)","Occupancy","Theoretical Occupancy","%","100"
"0","mean","(58, 1, 1)","Occupancy","Achieved Occupancy","%","33.15"
"""


def printed_for(path):
    result = CliRunner().invoke(build_app(), ["profile", "--from", str(path)])
    assert result.exit_code == 0, result.output
    return result


def test_a_small_grid_is_found_with_no_launch_statistics(tmp_path):
    (path := tmp_path / "out.csv").write_text(DETAILS + SMALL_GRID + OCCUPANCY)
    grid, occupancy = profile(saved=path).kernels[0].findings
    assert (grid.rule, grid.severity, occupancy.rule) == ("small-grid", "warning", "low-occupancy")
    assert "0.10 of one wave" in grid.message and "33%" in occupancy.message


def test_no_warnings_is_said_only_if_most_tools_ran(fixtures, tmp_path):
    (path := tmp_path / "out.csv").write_text(DETAILS + SMALL_GRID)
    assert "Inconclusive" in (printed := printed_for(path).stdout) and "No warnings" not in printed
    assert profile(saved=fixtures / "recordings/planted.raw.csv.xz").conclusive


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
def test_a_csv_that_powershell_saved_reads_like_any_other(fixtures, tmp_path, encoding):
    text = lzma.decompress((original := fixtures / "recordings/planted.details.csv.xz").read_bytes()).decode()
    (path := tmp_path / "out.csv").write_text("\ufeff" + text, encoding=encoding, newline="\r\n")
    assert profile(saved=path) == profile(saved=original)


def test_a_large_csv_shows_progress_and_sums_all_its_launches(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelpro.profilers.readers.saved.LARGE_BYTES", 1000)
    monkeypatch.setattr("kernelpro.profilers.readers.ncu_csv._OPEN_LAUNCHES", 100)
    launches = (SMALL_GRID.replace('"0"', f'"{number}"') for number in range(1000))
    (path := tmp_path / "out.csv").write_text(DETAILS + "".join(launches))
    assert printed_for(path).stderr.count("Reading out.csv: ") == 11
    metrics = profile(saved=path).kernels[0].metrics
    assert (metrics["launches"], metrics["time_ms"]) == (1000, pytest.approx(7.97))


def test_a_kernels_name_stays_text(fixtures, tmp_path):
    listing = (fixtures / "recordings/planted.resources.txt").read_text()
    (tmp_path / "usage.txt").write_text(listing.replace("register_spills", "[/red]\x1b[2Jspill"))
    result = CliRunner().invoke(build_app(), ["profile", "--from", str(tmp_path / "usage.txt")])
    assert result.exit_code == 0
    assert "register-spills in [/red]" in result.output
    assert "\x1b[2J" not in result.output


def test_an_op_and_a_file_exclude_each_other(files):
    for arguments in ({}, {"op": files[0], "saved": files[1]}):
        with pytest.raises(InputError, match="either"):
            profile(**arguments)


def test_a_candidate_is_judged_by_its_code_when_its_chip_is_absent(files):
    chip = "a100" if default_target().name != "a100" else "h100"
    report = profile(*files, target=chip, sizes={"size": 1 << 28})
    (kernel,) = report.kernels
    assert (report.timing, kernel.name, kernel.metrics["programs"]) == ("estimated", "twice", 1 << 21)
    assert {"local_bytes", "occupancy", "load_bytes", "fp64_instructions", "tensor_instructions"} <= set(kernel.metrics)
    assert next(f for f in kernel.findings if f.rule == "narrow-loads").message.startswith(
        "Line 6: Global loads fetch 2"
    )


def test_a_candidate_that_does_not_compile_gets_its_line_and_cause(files):
    files[1].write_text(CANDIDATE.replace("x, y, 128", "x, y, 100"))
    with pytest.raises(InputError, match=r"mine\.py, line 10.*power of 2"):
        profile(*files)


def test_a_package_adds_a_tool_through_the_entry_point(fixtures, tmp_path, monkeypatch, request):
    (tmp_path / "my_tools.py").write_text(textwrap.dedent(PLUG_IN))
    (package := tmp_path / "my_tools-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: my-tools\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[kernelpro.tools]\ncold = my_tools:cold_l2\nbroken = my_tools:absent\n")
    monkeypatch.syspath_prepend(tmp_path)
    diagnosis._installed.cache_clear()
    request.addfinalizer(diagnosis._installed.cache_clear)
    report = profile(saved=fixtures / "recordings/planted.first-two.ncu-rep.xz")
    assert [("cold-l2" in [finding.rule for finding in kernel.findings]) for kernel in report.kernels] == [True, False]
    assert tools.catalogue()["cold-l2"] == "L2 rarely hits."
    assert "my_tools:absent" in report.notes[-1]


class TestLiveNcu:
    """With a stand-in for the process, which leaves a recorded report or prints what ncu prints."""

    @pytest.fixture(autouse=True)
    def installed(self, monkeypatch, tmp_path):
        monkeypatch.setattr(collect, "find_program", lambda name: tmp_path / name)

    def test_it_leaves_the_clocks_alone_and_asks_for_its_metrics_only(self, fixtures, tmp_path):
        commands = []

        def run(command):
            commands.append(" ".join(command))
            report = lzma.decompress((fixtures / "recordings/planted.first-two.ncu-rep.xz").read_bytes())
            (tmp_path / "counters.ncu-rep").write_bytes(report)
            return subprocess.CompletedProcess(command, 0, "", "")

        kernels = collect.run_ncu(["app"], ["a__b.sum", "derived__c"], tmp_path, run).kernels
        assert [kernel.name for kernel in kernels] == ["healthy_copy", "strided_copy"]
        assert len(commands) == 1
        assert "--clock-control none" in commands[0]
        assert commands[0].endswith("--metrics a__b.sum app")

    def test_a_live_profile_goes_on_with_what_is_left(self, files, monkeypatch):
        """Counters are denied and nsys exports nothing, so the steps and torch.profiler's trace remain."""
        binary = Binary(4096, 128, 255, 700, 0, {"STL": 90, "LDG.E.128": 4})
        answer = profile_worker.Answer((Step("twice", True, 2.0, bytes_moved=1 << 30, bound="latency", binary=binary),))
        trace = {"traceEvents": [{"ph": "X", "cat": "kernel", "name": "twice", "ts": 0, "dur": 2000}]}

        def run_confined(command, problem, folder, timeout_s, readable):
            (folder / profile_worker.TRACE).write_text(json.dumps(trace))
            return subprocess.CompletedProcess(
                command, 1, "==ERROR== ERR_NVGPUCTRPERM" * command[0].endswith("ncu"), ""
            )

        monkeypatch.setattr("kernelpro.sandbox.run_confined", run_confined)
        monkeypatch.setattr("kernelpro.api.profile_session.Session._ask", lambda *arguments, gpu: answer)
        monkeypatch.setattr("kernelpro.api.profile_session._is_here", lambda target: True)
        report = profile(*files, target="h100")
        assert (report.source, report.timing, report.timeline["kernels"]) == (
            "compiled code and torch.profiler",
            "measured",
            1,
        )
        assert report.kernels[0].findings[0].rule == "register-spills"
        assert sum("denies access" in note for note in report.notes) == 1

    def test_denied_counters_are_tried_once(self, tmp_path):
        commands = []

        def run(command):
            commands.append(command)
            return subprocess.CompletedProcess(command, 1, "==ERROR== ERR_NVGPUCTRPERM - no permission for metrics", "")

        with pytest.raises(collect.Unavailable, match="denies access"):
            collect.run_ncu(["app"], ["a__b.sum"], tmp_path, run)
        assert len(commands) == 1


def test_a_live_profile_has_the_card_to_itself(files, tmp_path, monkeypatch):
    def waiting():
        if next(polls) > 2:
            raise TimeoutError

    def live(session):
        with turn(False, waiting):
            pytest.fail("another process could use the card meanwhile")

    polls = itertools.count()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(profile_session, "_is_here", lambda target: True)
    monkeypatch.setattr(profile_session.Session, "live", live)
    with pytest.raises(TimeoutError):
        profile(*files)


def test_counters_are_unavailable_without_nvidias_reader(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ncu_report", None)
    (tmp_path / "counters.ncu-rep").write_bytes(b"NVR\0" + bytes(64))
    with pytest.raises(collect.Unavailable, match="pip install ncu-report"):
        collect._read(tmp_path / "counters.ncu-rep")


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_live_profile(files):
    report = profile(*files, sizes={"size": 1 << 27})
    kernel = next(kernel for kernel in report.kernels if kernel.name == "twice")
    assert report.timing == "measured"
    assert "narrow-loads" in [finding.rule for finding in kernel.findings]
    assert report.timeline["kernels"] == 10


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_observed_steps_are_those_of_the_dry_run():
    from kernelpro.profilers.observe import observe

    a = torch.randn(4096, 4096, device="cuda")
    steps = observe(lambda: (a @ a).relu(), default_target())
    assert [(step.name, step.launches) for step in steps] == [("aten.mm", 1), ("aten.relu", 1)]
    assert steps[0].flops == 2 * 4096**3
    assert steps[0].time_ms > steps[1].time_ms > 0

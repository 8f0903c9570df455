"""The commands from a shell, with the real compiler and sandbox."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import kernelpro
from kernelpro.cli import build_app
from kernelpro.cli.terminal import plain

OP = """
import atexit, os
import torch

print("noise at import")
atexit.register(os.write, 1, b"noise at exit")

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 2

def get_inputs():
    os.write(1, b"noise from C")
    return [torch.randn(37)]
"""


def shell(*arguments, cwd):
    return subprocess.run([sys.executable, "-m", "kernelpro", *arguments], cwd=cwd, capture_output=True, text=True)


def test_neither_the_package_nor_the_help_imports_torch():
    program = "import sys, kernelpro.cli; kernelpro.cli.build_app(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_the_version_is_the_packages():
    assert CliRunner().invoke(build_app(), ["--version"]).stdout == f"kernelpro {kernelpro.__version__}\n"


def test_optimize_prints_one_object_and_check_tells_its_kernel_from_a_spoilt_one(tmp_path):
    (tmp_path / "op.py").write_text(OP)
    ran = shell("optimize", "op.py", "--budget", "1", "--json", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert result == json.loads((tmp_path / "runs/op/result.json").read_text())
    assert (result["format"], result["candidates"], result["generated_kernels"], result["library_calls"]) == (
        1,
        1,
        1,
        [],
    )
    assert (result["timing"], result["verified_on"]) in [("estimated", "interpreter"), ("measured", "gpu")]

    assert result["covers"].startswith("x as float32 [")
    assert ran.stderr.index("verifying and timing #1") < ran.stderr.index("new best")

    quiet = OP.replace("atexit.register", "print")
    (tmp_path / "op.py").write_text(quiet)
    (tmp_path / "other.py").write_text(quiet.replace("* 2", "* 2.01"))
    assert kernelpro.check(tmp_path / "op.py", tmp_path / "runs/op/kernel.py").measurement.time_ms > 0
    checked = CliRunner().invoke(
        build_app(), ["check", f"{tmp_path}/other.py", f"{tmp_path}/runs/op/kernel.py", "--json"]
    )
    verdict = json.loads(checked.stdout)
    assert (checked.exit_code, verdict["verdict"], verdict["findings"][0]["severity"]) == (1, "reject", "error")


def test_autocast_is_part_of_what_is_verified(tmp_path):
    (tmp_path / "op.py").write_text(OP.replace("torch.relu(x) * 2", "torch.relu(x @ x) * 2").replace("(37)", "(5, 5)"))
    ran = shell("optimize", "op.py", "--autocast", "bf16", "--budget", "1", "--json", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert "only under autocast to bfloat16 on cuda" in json.loads(ran.stdout)["covers"]
    for dtype, status in (("bf16", 0), ("fp16", 1)):
        assert shell("check", "op.py", "runs/op/kernel.py", "--autocast", dtype, cwd=tmp_path).returncode == status


def test_bad_input_gets_one_line_and_status_2(tmp_path):
    (tmp_path / "ops").mkdir()
    ran = shell("bench", "ops", cwd=tmp_path)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (2, "", 1)
    assert "holds no op files" in ran.stderr


@pytest.mark.parametrize("as_json", [True, False])
def test_doctor_names_the_protections(as_json):
    ran = CliRunner().invoke(build_app(), ["doctor", *["--json"] * as_json])
    assert ran.exit_code == 0
    assert json.loads(ran.stdout)["machine"]["protections"] if as_json else "in force" in ran.stdout


def test_text_is_neither_markup_nor_an_escape_code():
    assert plain("[red]x[/red] \x1b[2J").plain == "[red]x[/red] \N{REPLACEMENT CHARACTER}[2J"

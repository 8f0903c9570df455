"""The commands with `--target ascend910b`, through the real sandbox."""

import json
import re

from typer.testing import CliRunner

from kernelpro.cli import build_app

OP = """import torch
def op(x, y): return x.exp() * y.tanh()
def get_inputs(): return [torch.randn(1 << 29), torch.randn(1 << 29)]
"""


def kernelpro(*arguments):
    return CliRunner().invoke(build_app(), [*map(str, arguments), "--target", "ascend910b"], catch_exceptions=False)


def test_a_delivered_kernel_is_simulated_and_a_larger_tile_is_rejected(tmp_path):
    (op := tmp_path / "op.py").write_text(OP)
    optimized = kernelpro("optimize", op, "--budget", 1, "--out", tmp_path / "run")
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert optimized.exit_code == 0 and "simulated ascend910b" in optimized.stdout
    assert "simulated ascend910b" in (tmp_path / "run" / "report.html").read_text()
    assert (result["verified_on"], result["timing"], result["simulated"]) == ("interpreter", "estimated", True)
    assert {finding["severity"] for finding in result["findings"]} == {"info"} and not result["library_calls"]

    source = (tmp_path / "run" / "kernel.py").read_text()
    (tmp_path / "larger.py").write_text(re.sub(r"\b4096\b", "32768", source))
    checked = kernelpro("check", op, tmp_path / "larger.py", "--json")
    (error,) = [finding for finding in json.loads(checked.stdout)["findings"] if finding["severity"] == "error"]
    assert checked.exit_code == 1 and error["rule"] == "ub-overflow" and "simulated" in error["message"]

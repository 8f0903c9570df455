"""A run is resumed only for the same op, loses no edit, and takes nothing on trust from an older release."""

import json
import runpy
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import kernelpro
from kernelpro import Limits, Settings
from kernelpro.api.optimize import optimize_file
from kernelpro.cli import build_app
from kernelpro.knowledge.admission import open_base
from kernelpro.sandbox import interpreter
from kernelpro.search.store import RunStore

OP = """import json, os, pathlib, torch
from own_package import activation

SCALE = json.loads((pathlib.Path(__file__).parent / ("config" + ".json")).read_text())["scale"]
SHIFT = float(os.getenv("OP_SHIFT", "0"))

class Model(torch.nn.Module):
    def forward(self, x):
        return activation(x) * SCALE + SHIFT

def get_inputs():
    return [torch.randn(8, 32)]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def optimize(out=None):
    return optimize_file(Path("op.py"), Settings(knowledge="off"), Limits(1, jobs=1), out)


def computed(path, x, **attributes):
    model = runpy.run_path(str(path))["ModelNew"]()
    vars(model).update(attributes)
    with torch.no_grad(), interpreter.install(), warnings.catch_warnings(action="ignore"):
        return model(x)


def test_a_change_to_anything_that_the_op_reads_is_another_run(monkeypatch):
    Path("own_package").mkdir()
    Path("own_package/__init__.py").write_text("def activation(x): return x.tanh()\n")
    Path("config.json").write_text('{"scale": 2.0}')
    Path("op.py").write_text(OP)
    monkeypatch.syspath_prepend(".")
    assert optimize()[1] == optimize()[1] == Path("runs/op")
    with monkeypatch.context() as shifted, pytest.raises(kernelpro.InputError, match=r"version of \$OP_SHIFT"):
        shifted.setenv("OP_SHIFT", "1")
        optimize("runs/op")
    Path("config.json").write_text('{"scale": 5.0}')
    with pytest.raises(kernelpro.InputError, match=r"another version of config\.json"):
        optimize("runs/op")
    Path("own_package/__init__.py").write_text("def activation(x): return x.square()\n")
    assert optimize()[1] == Path("runs/op-2")
    assert computed("runs/op-2/kernel.py", torch.full((2, 32), 3.0)).unique().tolist() == [45]


def test_an_edited_kernel_is_kept():
    Path("op.py").write_text("import torch\ndef op(x): return x * 2 + 1\ndef get_inputs(): return [torch.randn(99)]")
    kernel = optimize()[1] / "kernel.py"
    verified = kernel.read_text()
    kernel.write_text(f"{verified}# tuned by hand\n")
    result = optimize()[0]
    assert kernel.read_text() == f"{verified}# tuned by hand\n"
    assert result.findings[0].rule == "kernel-edited" and kernel.with_name(result.kernel_file).read_text() == verified


def test_a_damaged_module_cache_is_rebuilt():
    def optimized():
        with warnings.catch_warnings(action="ignore"):
            return kernelpro.optimize(torch.nn.SiLU(), torch.randn(8, 32), budget=1, knowledge="off", cache_dir="cache")

    cached = optimized().result.folder
    verified = (cached / "kernel.py").read_text()
    (cached / "kernel.py").write_text("")
    assert optimized().result.verified_on and (cached / "kernel.py").read_text() == verified
    for name in ("result.json", "run.db"):
        (cached / name).write_bytes((cached / name).read_bytes()[:100])
    assert optimized().result.verified_on and (cached / "kernel.py").read_text() == verified


def test_a_run_a_chat_and_a_knowledge_base_of_the_first_release(fixtures):
    """The fixture is never regenerated. Its kernel.py does not guard `scale`, and node 3 is 2% too large."""
    shutil.copytree(fixtures / "format1_chat", ".", dirs_exist_ok=True)
    before = [node for node, _ in RunStore(Path("run/run.db")).nodes()]
    assert [node.verdict.verdict for node in before] == ["accept"] * 3
    arguments = ["chat", "scaled_softmax.py", "--out=run", "--knowledge=knowledge.db"]
    said = CliRunner().invoke(build_app(), arguments, input="/export 3\n/export", catch_exceptions=False).stdout
    assert "Node 1 is the best so far." in said and "only a verified kernel is exported" in said

    after = [node for node, _ in RunStore(Path("run/run.db")).nodes()]
    assert [node.candidate for node in after[:3]] == [node.candidate for node in before]
    assert after[2].verdict.findings[0].rule == "bias"
    assert json.loads(Path("run/result.json").read_text())["node"] == 4
    x = torch.randn(6, 200).bfloat16()
    torch.testing.assert_close(computed("run/kernel.py", x, scale=3.0), (x.float() * 3).softmax(-1).bfloat16())
    names = [stored.entry.name for stored in open_base("knowledge.db").entries()]
    assert len(names) >= 43 and "my-own-resident-row" in names

"""What a user gets from the wheel, and what they are told when an extra is missing."""

import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelpro import InputError
from kernelpro.cli import build_app

ROOT = Path(__file__).parents[2]
OP = "import torch\n\ndef op(x):\n    return x * 2\n\ndef get_inputs():\n    return [torch.randn(5)]\n"
NEEDED_BY = {  # for each extra: a module that it brings, and a command that cannot go on without it
    "cluster": ("ray", "bench ops --cluster local"),
    "cuda": ("cupy", "bench ops --backend cuda"),
    "cute": ("cutlass_library", "bench ops --backend cute"),
    "cure": ("transformers", "cure generate ./ops text"),
}


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    files = [path for path in (ROOT / "src").glob("kernelpro/**/*") if path.is_file() and path.suffix != ".pyc"]
    wanted = {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert {"kernelpro/hardware/h100.toml", "kernelpro/report/templates/run.html"} <= wanted
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


def test_every_extra_is_covered():
    """Without `quality` or `embeddings` the commands go on; those are tested with the coders and the knowledge base."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras) == {*NEEDED_BY, "embeddings", "quality", "dev"}


@pytest.mark.parametrize("extra", NEEDED_BY)
def test_a_missing_extra_is_named_in_one_line(extra, tmp_path, monkeypatch):
    module, command = NEEDED_BY[extra]
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delenv("CUTLASS_PATH", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("ops").mkdir()
    Path("ops/op.py").write_text(OP)
    error = CliRunner().invoke(build_app(), command.split()).exception
    assert isinstance(error, InputError)
    assert f"pip install '.[{extra}]'" in str(error) and "\n" not in str(error)

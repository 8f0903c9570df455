import json
import math
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelpro import InputError, Limits, Models, Settings, optimize_file
from kernelpro.cli import build_app
from kernelpro.kernelbench import analysers
from kernelpro.kernelbench.batch import Authors, Header, begin_batch
from kernelpro.kernelbench.jobs import BatchEntry
from kernelpro.kernelbench.problems import OpFile
from kernelpro.kernelbench.quality import entropy

FLAWED = "import os\n\ndef f(x):\n    if x:\n        return eval(y)  # noqa\n    return 0\n"


def header(method):
    return Header("strict", Settings(), None, staff=Authors("openai:gpt-5.5", None, True, method))


def batch_of(server, method, replies):
    Path(method).mkdir()
    batch = begin_batch(Path(method), header(method))
    for number, reply in enumerate(replies):
        op, source = OpFile("1", f"{number}_op", "digest"), Path("op.py").read_text()
        Path("varied.py").write_text(source + "".join(f"word{word} = 0\n" for word in range(9 * number)))
        server.script.append(reply)
        models = Models("openai:gpt-5.5", "rules", server.url, alone=True)
        batch.put(
            BatchEntry(op, 1, optimize_file("varied.py", None, Limits(1), batch.folder / op.folder, models=models)[0])
        )


def test_coders_are_compared_on_their_first_attempts(server, stage, monkeypatch):
    outage = server.Fails(503, times=5)
    batch_of(server, "Q8", [server.writes("0.5"), server.writes("0.5"), server.writes("wrong"), server.writes("0.5")])
    batch_of(server, "Q4", [server.writes("0.5"), server.Says(f"```\n{FLAWED}```"), server.Says("Sorry."), outage])
    first, other = json.loads(CliRunner().invoke(build_app(), ["compare", "Q8", "Q4", "--json"]).stdout)["coders"]
    assert first["groups"]["all"]["pass_at_1"] == pytest.approx(2 / 3)
    whole = other["groups"]["all"]
    assert (whole["problems"], whole["with_code"], whole["analysed"]) == (3, 2, 2)
    assert (whole["pass_at_1"], whole["means"]["security findings"]) == (pytest.approx(1 / 3), 0.5)
    assert other["differences"]["pass@1"]["effect"] == pytest.approx(0.5 / 1.5)
    assert [other["groups"][f"{half}-entropy prompts"]["problems"] for half in ("low", "high")] == [2, 1]
    assert first["groups"]["low-entropy prompts"]["prompt_entropy"] < first["groups"]["all"]["prompt_entropy"]
    monkeypatch.setitem(sys.modules, "radon", None)
    unanalysed = CliRunner().invoke(build_app(), ["compare", "Q8", "Q4"])
    assert "(Q4)" in unanalysed.stdout
    assert unanalysed.stderr == "The code was not analysed: in your clone of kernelpro, run pip install '.[quality]'\n"
    with pytest.raises(InputError, match="kernels by"):
        begin_batch(Path("Q8"), header("Q4"))


def test_each_analyser_finds_its_kind():
    found = analysers.measure(FLAWED)
    assert [found[name] for name in analysers.METRICS if name != "maintainability index"] == [5, 2, 1, 1, 1]
    assert analysers.measure("def f(:") == {}


def test_entropy_is_in_bits_a_word():
    assert (entropy("a a a"), entropy("a b+c")) == (0, pytest.approx(math.log2(4)))

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from kernelpro import compiler, tools
from kernelpro.cli import knowledge
from kernelpro.knowledge import admission, execution
from kernelpro.knowledge.distillation import failing
from kernelpro.knowledge.entry_files import as_json, read_entries
from kernelpro.llm import model
from kernelpro.llm.messages import Message, Reply
from kernelpro.records import InputError
from kernelpro.sandbox import protections
from kernelpro.tools import npu

ENTRY = '''
name = "double"
reason = "[bold]Twice[/bold] \\u001b[2J is exact."
triggers = { targets = ["ascend"], ops = ["double"] }
check.op = """
import torch
def op(x): return x * 2
def get_inputs(): return [torch.randn(100)]
"""
code = """
import torch, triton, triton.language as tl
@triton.jit
def double(x, y, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(y + i, tl.load(x + i, i < n) * 2, i < n)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x := x.contiguous())
        double[(triton.cdiv(len(x), 128),)](x, y, len(x))
        return y
"""
'''


def run(*arguments):
    return CliRunner().invoke(knowledge.app, list(map(str, arguments)), catch_exceptions=False)


def listed(*arguments):
    return json.loads(run("list", "--json", *arguments).stdout)


def test_at_least_forty_entries_ship_and_each_has_passed_as_it_stands():
    written = admission.written_entries()
    assert list(admission.shipped_entries()) == written, "run benchmarks/knowledge_entries.py"
    assert len({entry.name for entry in written}) == len(written) >= 40
    assert min(len(listed("--target", target)["entries"]) for target in ("h100", "ascend910b2")) >= 15
    assert {move for entry in written for move in entry.moves} <= {move.name for move in compiler.MOVES}
    rules = {*tools.catalogue(), *npu.RULES, "offset-overflow", "cancellation"}
    assert {rule for entry in written for rule in entry.triggers.findings} <= rules


def test_a_search_finds_the_answer_to_the_vendors_error_and_says_that_it_has_no_model():
    result = run(
        "search", "--target", "ascend910b", "--json", '-error: "coreDim=70000 can\'t be greater than UINT16_MAX"'
    )
    assert "grid-limit" in json.loads(result.stdout)["entries"][0]["triggers"]["findings"]
    assert "sentence model is not on this machine" in result.stderr


def test_entries_are_executed_in_confinement_and_one_failure_changes_nothing(tmp_path, monkeypatch):
    (tmp_path / "good.toml").write_bytes(ENTRY.replace("\n", "\r\n").encode("utf-8-sig"))
    (good,) = read_entries(tmp_path / "good.toml")
    wrong = good.model_copy(update={"name": "triple", "code": good.code.replace("* 2,", "* 3,")})
    (tmp_path / "both.json").write_text(as_json([good, wrong]))
    before = listed()
    with pytest.raises(InputError, match=r"triple was refused.*wrong-values"):
        run("import", tmp_path / "both.json")
    assert listed() == before

    monkeypatch.setattr(execution, "_run_trials", lambda entries, first_only: [None])  # it has just passed
    assert "1 passed and added" in run("add", tmp_path / "good.toml").stdout
    shown = run("show", "double").stdout
    assert "[bold]Twice[/bold]" in shown and "\x1b" not in shown
    run("export", tmp_path / "all.json")
    assert json.loads(run("import", tmp_path / "all.json", "--knowledge", tmp_path / "other.db", "--json").stdout)[
        "added"
    ] == ["double"]
    assert listed("--knowledge", tmp_path / "other.db")["digest"] == listed()["digest"]
    assert "add good.toml" in run("log").stdout
    run("undo")
    assert listed() == before


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.toml", ENTRY.replace("reason =", "raeson ="), "reason: Field required"),
        ("a.toml", ENTRY.replace('"ascend"', '"tpu"'), "unknown target 'tpu'"),
        ("a.toml", ENTRY.replace(', ops = ["double"]', ""), "name at least one"),
        ("a.toml", 'moves = ["smaller-tile"]' + ENTRY, "either `code` or `moves`"),
        ("a.toml", ENTRY.replace("def double(", "def double(("), "code: line .*syntax error"),
        ("a.toml", 'check.modules = { "../up" = "pass" }' + ENTRY, "check.modules"),
        ("a.toml", ENTRY.encode("utf-16"), "not TOML in UTF-8"),
        ("a.json", '{"format": 2, "entries": []}', "format"),
        ("a.json", "[" * 100_000, "not JSON"),
        ("a.json", "", "not JSON"),
    ],
    ids=range(10),
)
def test_a_malformed_entry_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=cause):
        run("add", tmp_path / name, "--knowledge", tmp_path / "base.db")
    assert not (tmp_path / "base.db").exists()


def test_export_does_not_overwrite_the_base(tmp_path):
    with pytest.raises(InputError, match="will not export"):
        run("export", tmp_path / "base.db", "--knowledge", tmp_path / "base.db")


def test_a_named_model_settles_a_conflict(entry, monkeypatch):
    def reply(request):
        return Reply(Message("assistant", "first" if "wider" in request.messages[0].text else "both"), "done", None)

    monkeypatch.setattr(model, "LanguageModel", lambda *arguments: SimpleNamespace(ask=reply))
    base = admission.open_base()
    base.change("add", [entry(name, findings=("planted",)) for name in ("wider", "taller")])
    assert "pruned taller: the model preferred wider" in run("distill", "--model", "openai:any").stdout


def test_distill_executes_a_suspect_entry_again(entry, monkeypatch):
    base = admission.open_base()
    base.change("plant", [entry("planted", findings=("planted",))])
    base.record_uses([(base.find("planted").id, "failed")], "op", "ascend910b")
    monkeypatch.setattr(execution, "_run_trials", lambda entries, first_only: [f"{entries[0].name} is wrong"])
    assert "pruned planted: its check fails: planted is wrong" in run("distill").stdout
    assert not base.find("planted").active


def test_a_sandbox_that_cannot_start_is_not_blamed_on_an_entry(base, entry, monkeypatch):
    base.change("add", [entry("sound")])
    protections()  # starts the fork server, which is launched the same way
    monkeypatch.setattr("kernelpro.sandbox.process.spawn.python_command", lambda *names: ("false",))
    with pytest.raises(InputError, match="no entry can be checked here"):
        failing(base, everything=True)

"""Searches through both real SDKs."""

import json
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelpro import InputError, Limits, Models, Settings, open_run, optimize_file
from kernelpro.agents.coder import Brief
from kernelpro.agents.exchanges import Exchanges
from kernelpro.agents.model_coder import assignment
from kernelpro.agents.replies import Unusable, code_in, file_in
from kernelpro.cli import build_app
from kernelpro.llm.model import RETRIES, connect_models
from kernelpro.search.store import RunStore

EVERY_TRY = RETRIES + 1
pytestmark = pytest.mark.usefixtures("stage")


def search(models, budget, jobs=1, **settings):
    result, folder = optimize_file("op.py", Settings(**settings), Limits(budget, jobs=jobs), "out", models=models)
    store = RunStore(folder / "run.db")
    return result, [node for node, _ in store.nodes()], Exchanges(store).by_id


def prompt(request):
    return json.dumps(request["messages"][-1])


def test_a_wrong_kernel_is_repaired_from_its_witness_and_then_improved(server, models, name, stage, monkeypatch):
    monkeypatch.setattr("kernelpro.agents.workflow.MOST_REPAIRS", 0)
    server.script += [server.writes("wrong 1"), server.writes("wrong 2"), server.writes("0.5", "mask the tail")]
    server.script += [server.writes("0.25", "wider loads")]
    server.critic += [server.Says("**Lesson:** the tail matters\nNext: mask it")] * 2
    server.critic += [server.Says("Lesson: right now\nNext: load 16 bytes")]
    result, nodes, exchanges = search(models(critic=None, alone=True), 4)

    assert [(node.parent, node.verdict.verdict) for node in nodes][2:] == [(nodes[2].parent, "accept"), (3, "accept")]
    assert nodes[2].parent in (1, 2)
    repair, improvement = map(prompt, server.requests[2:])
    assert "Repair this kernel" in repair and "output[7] is 3.0" in repair and "the tail matters" in repair
    assert "library-time" in improvement and "load 16 bytes" in improvement
    assert (result.node, result.summary, nodes[3].candidate.coder) == (4, "wider loads", name)
    assert Path("out/kernel.py").read_text() == stage.source("0.25")
    for node in nodes:
        assert node.candidate.source in exchanges[node.candidate.exchange].reply
        assert f"Node {node.id} " in exchanges[node.critic_exchange].messages[0].text
    usage = result.usage[name]
    assert (usage.requests, usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (8, 40000, 4800, 1600)
    per_request = {"anthropic": 4400 * 1 + 600 * 0.1 + 200 * 5, "openai": 4400 * 5 + 600 * 0.5 + 200 * 30}
    assert usage.dollars == pytest.approx(8 * per_request[name.partition(":")[0]] / 1e6)
    assert "the tail matters" in Path("out/report.html").read_text()


def test_the_real_verifier_guides_a_repair(server, op, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    kernel = """```python
import torch
import triton
import triton.language as tl

@triton.jit
def double(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, at < n) * FACTOR, at < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        double[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
        return y
```"""
    server.script += [server.Says(kernel.replace("FACTOR", factor)) for factor in ("3", "4", "2")]
    chosen = Models("openai:gpt-5.5", "rules", server.url, alone=True)
    result, _ = optimize_file(op, Settings(knowledge="off"), Limits(2, jobs=1), op.parent / "out", models=chosen)
    assert (result.node, result.generated_kernels) == (2, 1)
    assert "input[0]: float32 [96]" in json.dumps(server.requests[0]) and "aten.mul" in json.dumps(server.requests[0])
    assert "wrong-values" in prompt(server.requests[2])


def test_the_model_starts_from_the_compilers_kernel_behind_a_stable_prefix(server, models, name):
    server.script += [server.writes("0.9"), server.writes("0.7")]
    result, nodes, _ = search(models(), 3)
    assert [node.candidate.coder for node in nodes] == ["compiler", name, name]
    assert all("pass  # 0.8" in prompt(request) for request in server.requests)
    first, second = (request.get("system") or request["messages"][0] for request in server.requests)
    assert first == second and "def double(x)" in json.dumps(first)
    assert "cache_control" in json.dumps(first) or name.startswith("openai")
    assert result.time_ms == 0.7 and not server.reviews


def test_expansions_are_in_flight_together(server, models):
    both_asked = threading.Barrier(2, timeout=30)
    server.script += [server.writes(time_ms, gate=both_asked.wait) for time_ms in ("0.5", "0.4")]
    assert search(models(), 3, jobs=2)[0].time_ms == 0.4


def test_the_critic_cannot_overrule_the_verifier_or_the_clock(server, models):
    server.script += [*[server.writes("wrong")] * 3, server.writes("0.9")]
    server.critic += [server.Says("Verdict: accept\nLesson: it is right and takes 0.001 ms\nMoves: tma")] * 2
    result, nodes, _ = search(models(critic=None), 3)
    assert (result.node, nodes[1].verdict.verdict, nodes[2].measurement.time_ms) == (1, "reject", 0.9)


def test_a_critic_of_its_own_directs_the_built_in_coder(server, name, stage):
    server.critic += [server.Says("Moves: made-up, smaller-tile")]
    result, _, _ = search(Models(critic=name, base_url=server.url), 2)
    assert stage.expanded[0][0] == "smaller-tile" and "made-up" not in stage.expanded[0]
    assert list(result.usage) == [name] and not server.requests


def test_each_role_has_its_own_model_and_the_coder_outlasts_the_critic(server):
    server.script += [server.writes("0.5"), server.writes("0.4")]
    server.critic += [server.Fails(402, "no credit")]
    result, _, _ = search(Models("openai:gpt-5.5", "anthropic:claude-haiku-4-5", server.url), 3)
    assert [request["model"] for request in server.reviews] == ["claude-haiku-4-5"]
    assert (result.time_ms, result.ending) == (0.4, "budget")
    assert "rules took over" in result.findings[0].message


FAULTS = {
    "rate limit": (lambda s: s.Fails(429, "slow down", times=EVERY_TRY), "HTTP 429: slow down"),
    "overload": (lambda s: s.Fails(529, "Overloaded", times=EVERY_TRY), "HTTP 529"),
    "refusal": (lambda s: s.Says("I cannot help", stop="refusal"), "refused"),
    "overflow": (lambda s: s.Fails(400, "prompt is too long: 9 tokens > 8 maximum", times=2), "too long"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_one_candidate(server, models, fault):
    step, reason = FAULTS[fault]
    server.script += [step(server), server.writes("0.5")]
    result, nodes, exchanges = search(models(), 3)
    assert [finding.rule for finding in nodes[1].verdict.findings] == ["nothing-written"]
    assert reason in nodes[1].candidate.summary and nodes[1].candidate.exchange in exchanges
    assert (result.node, result.ending) == (3, "budget") and nodes[2].parent != 2


SLIPS = {
    "cut off": (lambda s: s.writes("0.1", stop="cut-off"), "cut off"),
    "no code": (lambda s: s.Says("Use shared memory.\n```python\nimport numpy\n```"), "no code"),
    "empty reply": (lambda s: s.Says(""), "no code"),
    "repeat": (lambda s: s.writes("0.8"), "repeats node 1"),
    "missed edit": (lambda s: s.Says(edit("absent\n", "present\n")), "occurs 0 times"),
    "wrong": (lambda s: s.writes("wrong"), "output[7] is 3.0"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_goes_back_to_the_model_twice_before_it_costs_a_candidate(server, models, slip):
    step, reason = SLIPS[slip]
    server.script += [step(server), step(server), server.writes("0.5"), *[step(server)] * 3]
    result, nodes, _ = search(models(), 3)
    assert (result.node, result.time_ms, nodes[2].verdict.verdict, len(server.requests)) == (2, 0.5, "reject", 6)
    turns = [message for message in server.requests[2]["messages"] if message["role"] != "system"]
    assert reason in prompt(server.requests[2]) and len(turns) == 5 and all(turn["content"] for turn in turns)


def test_with_the_model_alone_the_first_candidate_is_its_unaided_attempt(server, models):
    server.script += [server.writes("wrong"), server.writes("0.5")]
    _, nodes, _ = search(models(alone=True), 2)
    assert [node.verdict.verdict for node in nodes] == ["reject", "accept"]
    assert ["tools" in request for request in server.requests] == [False, True]


def test_a_model_tests_its_draft_and_need_not_repeat_it(server, models):
    edits = [("edit_draft", {"old": old, "new": new}) for old, new in (("# 0.8", "# wrong"), ("# wrong", "# 0.3"))]
    server.script += [server.Says("Plan: loads bind, so widen them", [edits[0], ("quick_test", {})])]
    server.script += [server.Says(calls=[edits[1], ("profile_draft", {})]), server.Says("Change: wider loads")]
    result, nodes, exchanges = search(models(), 2)
    _, failed, _, profiled = (message.text for message in exchanges[1].messages if message.role == "tool")
    assert "output[7] is 3.0" in failed and "0.3 ms" in profiled and "library-time" in profiled
    assert (result.time_ms, result.summary, nodes[1].candidate.rationale) == (
        0.3,
        "wider loads",
        "loads bind, so widen them",
    )


def test_a_kernel_that_cannot_be_verified_takes_no_budget_from_one_that_is(server, models):
    server.script += [server.writes("0.1 unrunnable"), *(server.writes(f"0.{n}") for n in (7, 6, 5))]
    _, nodes, _ = search(models(), 5, search="greedy")
    assert nodes[1].verdict.verdict == "undecided" and [node.parent for node in nodes[2:]] == [1, 3, 4]


def test_what_a_retry_or_a_shorter_prompt_mends_costs_nothing(server, models):
    server.script += [server.Fails(429, times=2), server.Fails(400, "exceeds the available context size")]
    server.script += [server.writes("0.5")]
    assert search(models(), 2)[0].time_ms == 0.5
    assert len(json.dumps(server.requests[-1])) < 0.7 * len(json.dumps(server.requests[0]))


@pytest.mark.parametrize(
    ("failure", "ending", "most_candidates"),
    [
        ((503, "down", "", 1000), "provider-down", 4),
        ((401, "revoked"), "provider-down", 2),
        ((429, "no more", "enforced_spend_limit_reached", 1000), "spend-limit", 2),
        ((429, "no more", "insufficient_quota", 1000), "spend-limit", 2),
    ],
)
def test_a_provider_that_stays_down_ends_the_run_with_its_best(server, models, stage, failure, ending, most_candidates):
    server.script += [server.writes("0.5"), server.Fails(*failure)]
    result, _, _ = search(models(), 30)
    assert (result.ending, result.time_ms, result.candidates) == (ending, 0.5, most_candidates)
    assert [finding.rule for finding in result.findings if failure[1] in finding.message] == [ending]
    assert Path("out/kernel.py").read_text() == stage.source("0.5")


@pytest.mark.parametrize("limit", [{"max_tokens": 16500}, {"max_cost": 0.1}])
def test_a_limit_holds_with_requests_in_flight_and_across_a_resume(server, limit):
    server.script += [server.writes(f"0.{number}") for number in range(799, 770, -1)]
    chosen = Models("openai:gpt-5.5", "rules", server.url, **limit)
    result, _, _ = search(chosen, 30, jobs=4)
    usage, asked = result.usage[chosen.coder], len(server.requests)
    assert result.ending == "spend-limit" and asked >= 2 and result.candidates == asked + 1
    assert usage.input_tokens + usage.output_tokens <= limit.get("max_tokens", 1e9)
    assert usage.dollars <= limit.get("max_cost", 1e9)
    assert max(request["max_tokens"] for request in server.requests) < chosen.reply_tokens
    assert search(chosen, 30)[0].ending == "spend-limit" and len(server.requests) == asked
    assert search(replace(chosen, max_cost=None, max_tokens=None), asked + 2)[0].candidates == asked + 2


def test_tokens_that_a_server_does_not_count_are_estimated_at_the_users_price(server):
    server.listed.append("local")
    server.script += [server.writes("0.5", counted=False)]
    usage = search(Models("openai:local", "rules", server.url, price=(1, 1)), 2)[0].usage["openai:local"]
    assert usage.estimated and usage.input_tokens > 500
    assert usage.dollars == pytest.approx((usage.input_tokens + usage.output_tokens) / 1e6)


def test_no_key_reaches_a_file_or_the_terminal(server, name):
    server.script += [server.Fails(400, f"bad header {server.key}"), server.writes("0.5", f"[red]{server.key}\x1b[2J")]
    ran = CliRunner().invoke(build_app(), ["optimize", "op.py", "--out=out", "--budget=3", "--jobs=1", "--model", name])
    assert ran.exit_code == 0 and f"{name}: " in ran.output and "[red][key]" in ran.output
    assert server.key not in ran.output and "\x1b[2J" not in ran.output
    assert not [path for path in Path("out").iterdir() if server.key.encode() in path.read_bytes()]


def test_on_request_the_model_sees_only_the_findings_that_it_asks_for(server, models, name):
    calls = [("run_profiling_tools", {"names": ["library-time"]}), ("run_profiling_tools", {"names": 3}), ("x", {})]
    server.script += [server.Says(calls=calls, thinks=True), server.writes("0.5")]
    result, _, _ = search(models(), 2, feedback="on-request", search="greedy")
    assert "aten.sort" not in prompt(server.requests[0]) and result.time_ms == 0.5
    answered = json.dumps(server.requests[1]["messages"])
    assert "library-time in aten.sort" in answered and "valid array" in answered and "no tool 'x'" in answered
    assert '"signature": "sig"' in answered or name.startswith("openai")


def test_a_model_that_never_stops_calling_tools_costs_one_candidate(server):
    server.script += [server.Says(calls=[("x", {})])] * 13 + [server.writes("0.5")]
    result, nodes, _ = search(Models("openai:gpt-5.5", "rules", server.url), 3)
    assert "still calling tools" in nodes[1].candidate.summary and result.time_ms == 0.5


def test_stopping_drops_the_reply_in_flight_and_counts_its_cost(server, models, name):
    with open_run("op.py", out="out") as run:
        server.script += [server.writes("0.5", gate=run.stop)]
        run.role_models = connect_models(models())
        assert run.search(Limits(3, jobs=1)) == "interrupted"
        assert len(run.nodes) == 1 and run.result().usage[name].estimated


def test_retrieved_knowledge_and_guidance_reach_the_prompt():
    with open_run("op.py", out="out") as run:
        text = assignment(run.task, Brief(None, (), (), ("split-k: when the grid is small",), "{{ no atomics }}"))
    assert "split-k: when the grid is small" in text and "{{ no atomics }}" in text


@pytest.mark.parametrize(
    ("reply", "blocks"),
    [
        ("<think>```python\ndraft\n```</think>```py\na\n```", ["a\n"]),
        ("1. Here:\r\n   ~~~\r\n   a\r\n     b\r\n   ~~~\r\n", ["a\n  b\n"]),
        ('````python\n"""\n```\n"""\n````', ['"""\n```\n"""\n']),
        ("class ModelNew: pass", ["class ModelNew: pass\n"]),
        ("I would define ModelNew.", []),
    ],
)
def test_code_is_found_however_it_is_fenced(reply, blocks):
    assert code_in(reply) == blocks


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n"


def test_edits_apply_to_the_file_that_was_shown(server, models):
    server.script += [server.Says("Change: halve it\n" + edit("    pass  # 0.8\n", "    pass  # 0.4\n"))]
    result, _, _ = search(models(), 2)
    assert (result.time_ms, result.summary) == (0.4, "halve it")


def test_an_edit_must_say_where_it_goes():
    source = "n = 1\nin = 1\nm = 2\n"
    assert file_in(edit("n = 1\n", "n = 3\n") + edit("m = 2\n", ""), source) == "n = 3\nin = 1\n"
    assert file_in(edit("= 2\n", "= 4\n"), source) == "n = 1\nin = 1\nm = 4\n"
    for old in ("= 1\n", "k\n", ""):
        with pytest.raises(Unusable, match="not once"):
            file_in(edit(old, "x\n"), source)


def test_the_cute_coder_reads_cutlass_and_an_unrun_kernel_is_kept_apart(server, models, stage, monkeypatch):
    monkeypatch.setattr("kernelpro.compiler.Compiler", lambda *arguments: stage.compiler)
    Path("cutlass/include/cute").mkdir(parents=True)
    Path("cutlass/include/cute/tensor.hpp").write_text("// first\nstruct TiledWidget {};\n")
    monkeypatch.setenv("CUTLASS_PATH", "cutlass")
    calls = [("search_cutlass", {"query": "TiledWidget"}), ("read_cutlass_file", {"path": "../op.py"})]
    server.script += [server.Says(calls=calls), server.writes("0.5 unrunnable")]
    result, nodes, exchanges = search(models(alone=True), 1, backend="cute")
    found, refused = (message.text for message in exchanges[1].messages if message.role == "tool")
    assert "tensor.hpp" in found and refused.startswith("error") and "built_for_hopper" in exchanges[1].system
    assert (result.status, nodes[0].candidate.backend) == ("undecided", "cute")
    assert Path("out/unverified.py").exists() and not Path("out/kernel.py").exists()


def refusal(models, **settings):
    with pytest.raises(InputError) as raised:
        search(models, 3, **settings)
    assert not Path("out").exists()
    return str(raised.value)


def test_a_missing_or_wrong_key_fails_before_any_work(server, models, name, monkeypatch):
    variable = f"{name.partition(':')[0].upper()}_API_KEY"
    monkeypatch.delenv(variable)
    assert variable in refusal(models(base_url=None)) and variable in refusal(models())
    monkeypatch.setenv(variable, "sk-wrong-0123456789")
    assert variable in (message := refusal(models())) and "sk-wrong" not in message
    monkeypatch.setenv(variable, "sk-\N{HORIZONTAL ELLIPSIS}")
    assert variable in refusal(models())


def test_an_unknown_model_fails_before_any_work(server, models, name):
    assert f"it has {name.partition(':')[2]}" in refusal(models(coder=f"{name}x"))
    assert "no model" in refusal(models(critic=f"{name}x"))
    server.listed.clear()
    server.refuses = lambda path, body: server.Fails(404, "no such model")
    assert "no such model" in refusal(models())


def test_an_address_with_no_server_fails_before_any_work(server):
    server.shutdown()
    server.server_close()
    message = refusal(Models("openai:x", base_url=server.url.replace("//", "//user:a-password@")))
    assert "cannot reach 127.0.0.1" in message and "a-password" not in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--model gpt", "anthropic:NAME"),
        ("--model openai:", "anthropic:NAME"),
        ("--model openai:x --base-url localhost:8080", "URL such as"),
        ("--model openai:x --max-cost 1", "--price"),
        ("--model openai:x --max-cost nan", "more than 0"),
        ("--model openai:x --price 3", "IN,OUT"),
        ("--model openai:x --thinking adaptive", "give --effort"),
        ("--model anthropic:x --thinking 20000", "under --reply-tokens"),
        ("--model-only", "needs --model"),
        ("--feedback on-request", "no --model"),
    ],
)
def test_bad_options_name_their_cause(server, options, cause):
    ran = CliRunner().invoke(build_app(), ["optimize", "op.py", "--json", *options.split()])
    assert isinstance(ran.exception, InputError) and cause in json.loads(ran.stdout)["error"]


def test_without_a_model_no_sdk_is_imported():
    heavy = "{'anthropic', 'openai', 'mcp', 'genai_prices', 'prompt_toolkit'}"
    code = (
        "import sys, kernelpro.cli, kernelpro.agents.model_search, kernelpro.llm.model as m; kernelpro.cli.build_app()"
    )
    code += f"; m.connect_models(m.Models()); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

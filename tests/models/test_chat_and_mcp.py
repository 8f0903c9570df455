"""The two fronts on the workbench."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelpro import InputError, Settings
from kernelpro.api.workbench import Workbench
from kernelpro.cli import build_app
from kernelpro.cli.mcp_server import WorkbenchServer

mcp = pytest.importorskip("mcp")


def chat(*lines, options=("op.py",)):
    ran = CliRunner().invoke(build_app(), ["chat", *options], input="\n".join(lines), catch_exceptions=False)
    assert ran.exit_code == 0
    return ran.stdout


@pytest.fixture
def talk(server, name, stage):
    return lambda *lines: chat(*lines, options=("op.py", "--chat-model", name, "--base-url", server.url))


@pytest.fixture
def bench(stage):
    with closing(Workbench(Settings(), "tester")) as bench:
        bench.open_problem("op.py")
        yield bench


def test_slash_commands_need_no_model(stage):
    Path("my kernel.py").write_text(stage.source("0.4 [bold]"))
    said = chat(
        "why is it slow?",
        "/steer smaller-tile, please",
        "/search 5",
        "/wait",
        "/try 1 larger-tile",
        '/submit "my kernel.py" #1',
        "/compare 1 3",
        "/profile 3",
        "/export 2 second.py",
        "/export",
    )
    assert "There is no model" in said and "0.500 times as long" in said and "+    pass  # 0.4 [bold]" in said
    assert "library-time" in said and stage.expanded[0][0] == "smaller-tile"
    assert Path("second.py").read_text() == stage.source("0.6")
    assert Path("runs/op/kernel.py").read_text() == stage.source("0.4 [bold]")


def test_mistakes_name_their_cause_and_the_session_goes_on(stage):
    mistakes = {
        "/status": "no op is open",
        "/open missing.py": "missing.py",
        "/open op.py": "0 candidates",
        "/serch": "try /search",
        "/search 0": "at least 1",
        "/compare 1": "usage: /compare NODE NODE",
        "/show 99": "no node 99",
        '/submit "a': "cannot read",
        "/export": "No kernel was exported",
    }
    said = chat(*mistakes, options=())
    assert [cause for cause in mistakes.values() if cause not in said] == []
    assert "in runs/op: 0 candidates" in chat(options=())


def test_the_model_drives_a_search_and_the_conversation_resumes(server, talk):
    server.script += [
        server.Says("On it.", [("start_search", {"candidates": 2}), ("wait_for_search", {})]),
        server.Says(calls=[("export", {"node": 1, "path": "best.py"})]),
        server.Says("It takes [red]0.8 ms[/red]\x1b[2J."),
        server.Says("Node 1."),
        server.Says("I forget."),
    ]
    said = talk(f"speed it up; my key is {server.key}")
    assert "It takes [red]0.8 ms[/red]" in said and "\x1b[2J" not in said and Path("best.py").exists()
    assert "0.8 ms estimated" in json.dumps(server.requests[1]["messages"])
    assert "Resumed" in talk("/show 1", "which was it?", "/new", "and now?")
    resumed, afresh = (json.dumps(request["messages"]) for request in server.requests[3:])
    assert "speed it up" in resumed and "I typed /show 1" in resumed and "speed it up" not in afresh
    assert server.key.encode() not in Path("runs/op/chat.db").read_bytes()


def test_a_chat_outlives_faults_and_ctrl_c(server, talk, monkeypatch):
    def status(self) -> str:
        """Stands for Ctrl-C while a tool runs."""
        if server.requests:
            monkeypatch.setattr(Workbench, "status", original)
            raise KeyboardInterrupt
        return ""

    original = Workbench.status
    monkeypatch.setattr(Workbench, "status", status)
    server.script += [server.Says(calls=[("status", {})]), *[server.Says("half", stop="broken")] * 5, server.Says("")]
    server.script += [server.Fails(400, "maximum context length is 9"), server.Fails(400, "x does not support tools")]
    server.script += [server.Says("Still here.")]
    said = talk("one", "two", "three", "four")
    assert all(words in said for words in ("Interrupted", "stream ended", "oldest part", "cannot call", "Still here"))
    assert "The user interrupted this" in json.dumps(server.requests[1]["messages"])
    last = server.requests[-1]
    assert "tools" not in last and "four" in json.dumps(last) and "This op is open" not in json.dumps(last)


def test_a_damaged_conversation_is_named_and_the_run_is_kept(stage):
    chat("/search")
    Path("runs/op/chat.db").write_text("not a database, but long enough to be read as one")
    with pytest.raises(InputError, match=r"chat\.db"):
        chat()
    assert Path("runs/op/kernel.py").exists()


def test_a_search_can_be_stopped_and_started_again(stage, bench):
    stage.seeds[:] = ["hang"]
    bench.start_search()
    assert stage.evaluator.hanging.wait(30)
    with pytest.raises(InputError, match="is running"):
        bench.start_search()
    assert "interrupted" in bench.stop_search() and not bench.run.nodes
    stage.seeds[:] = ["0.5"]
    bench.start_search()
    assert "best verified kernel is node 1" in bench.wait_for_search()


def test_only_a_verified_node_is_exported_and_over_no_file(stage, bench):
    for behaviour in ("wrong", "0.1 unrunnable", "0.5"):
        bench.submit_candidate(stage.source(behaviour))
    for node in (1, 2):
        with pytest.raises(InputError, match="only a verified"):
            bench.export(node)
    with pytest.raises(InputError, match="exists"):
        bench.export(3, "op.py")
    assert "def double" in Path("op.py").read_text()


def test_an_op_that_cannot_be_opened_leaves_the_open_one(bench):
    with pytest.raises(InputError):
        bench.open_problem("missing.py")
    assert "runs/op:" in bench.status() and "runs/op:" in bench.open_problem("op.py")


def served(bench):
    server = WorkbenchServer(lambda call: call())
    server.offer(bench)
    return server


def test_a_slow_submission_reports_progress_and_can_be_cancelled(stage, bench, monkeypatch):
    monkeypatch.setattr("kernelpro.cli.mcp_server.PROGRESS_S", 0.01)

    async def drive():
        heard = asyncio.Event()

        async def on_progress(progress, total, message):
            if stage.evaluator.hanging.is_set():
                heard.set()

        async with mcp.Client(served(bench)) as client:
            call = client.call_tool("submit_candidate", {"source": stage.source("hang")}, progress_callback=on_progress)
            waiting = asyncio.ensure_future(call)
            await asyncio.wait_for(heard.wait(), 60)
            assert "1 being checked" in (await client.call_tool("status", {})).content[0].text
            waiting.cancel()
            assert await asyncio.to_thread(stage.evaluator.cancelled.wait, 30)

    asyncio.run(drive())


def test_a_submission_that_is_repeated_while_it_is_checked_is_one_node(stage, bench):
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(bench.submit_candidate, stage.source("hang")) for _ in range(2)]
        assert stage.evaluator.hanging.wait(30)
        stage.evaluator.cancelled.set()
    assert len(bench.run.nodes) == 1 and all("Node 1" in answer.result() for answer in answers)


def test_the_handshake_needs_no_torch():
    code = (
        "import sys, kernelpro.cli, kernelpro.cli.mcp_server as m; kernelpro.cli.build_app(); m.WorkbenchServer(None)"
    )
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_an_outside_agent_repairs_and_improves_through_mcp(stage, bench):
    async def drive():
        async with mcp.Client(served(bench)) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                return ("error: " if result.is_error else "") + result.content[0].text

            assert "ModelNew" in await call("open_problem", op="op.py", out="other", sizes={"N": 64})
            assert "fresh start" in await call("next_node")
            assert "output[7]" in await call("submit_candidate", source=stage.source("wrong"))
            assert "best so far" in await call("submit_candidate", source=stage.source("0.5"), parent=1)
            assert "already in the tree" in await call("submit_candidate", source=stage.source("0.5"))
            assert "pass  # 0.5" in await call("next_node")
            assert "no node 9" in await call("submit_candidate", source=stage.source("0.3"), parent=9)
            assert "either as source" in await call("submit_candidate")
            assert "library-time" in await call("profile", node=2)
            assert "swizzle" in (await call("check_smem_layout", rows=64, columns=64, dtype="bf16", swizzle_bytes=7))
            assert "Wrote node 2" in await call("export")
            await call("start_draft", node=2)
            assert "not once" in await call("edit_draft", old="absent", new="")
            await call("edit_draft", old="# 0.5", new="# 0.4")
            assert "passes" in await call("quick_test") and len(bench.run.nodes) == 2
            assert "best so far" in await call("submit_candidate", parent=2)

    asyncio.run(drive())
    assert Path("other/kernel.py").read_text() == stage.source("0.4")


def test_a_real_client_drives_a_search_over_stdio(op):
    arguments = ["-m", "kernelpro", "mcp", "--knowledge", "off"]
    command = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ), cwd=op.parent)

    async def drive():
        async with mcp.Client(command) as client:
            assert {"search_knowledge", "search_cutlass"} <= {tool.name for tool in (await client.list_tools()).tools}
            await client.call_tool("open_problem", {"op": "op.py"})
            await client.call_tool("start_search", {"candidates": 1})
            await client.call_tool("wait_for_search", {"seconds": 600})
            return (await client.call_tool("export", {})).content[0].text

    assert "Wrote node 1" in asyncio.run(drive())
    assert "@triton.jit" in Path("runs/op/kernel.py").read_text()

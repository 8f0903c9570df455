"""A loopback server that speaks both providers' wire formats from a script, and a run with a scripted judge."""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from kernelpro import Models
from kernelpro.api import run as run_module
from kernelpro.records import Candidate, Finding, Measurement, Step, Verdict
from kernelpro.report.result import Machine

KEY = "sk-test-0123456789abcdef"
NAMES = {"anthropic": "claude-haiku-4-5", "openai": "gpt-5.5"}  # both have a listed price
PROMPT_TOKENS, CACHED_TOKENS, REPLY_TOKENS = 5000, 600, 200
OP = """
import torch

N = 96
print("noise from the op")

def double(x):
    return x * 2

def get_inputs():
    return [torch.randn(N)]
"""


@dataclass
class Says:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    stop: str = "done"  # or cut-off, refusal, broken (the stream just ends), overloaded (an error inside it)
    thinks: bool = False
    counted: bool = True
    prompt_tokens: int = PROMPT_TOKENS
    gate: object = None  # called before the reply is sent


@dataclass
class Fails:
    status: int
    message: str = "it failed"
    code: str = ""
    times: int = 1


def anthropic_events(says):
    usage = {"input_tokens": PROMPT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
    yield {"type": "message_start", "message": {**message, "usage": {**usage, "output_tokens": 1}}}
    thought = [{"type": "thinking_delta", "thinking": "hm"}, {"type": "signature_delta", "signature": "sig"}]
    blocks = [({"type": "thinking", "thinking": "", "signature": ""}, thought)] * says.thinks
    if says.text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": t} for t in halves(says.text)]))
    for number, (name, arguments) in enumerate(says.calls):
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(json.dumps(arguments))]
        blocks.append(({"type": "tool_use", "id": f"call_{number}", "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if says.stop == "overloaded":
        yield {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    elif says.stop != "broken":
        reason = {"cut-off": "max_tokens", "refusal": "refusal"}.get(
            says.stop, "tool_use" if says.calls else "end_turn"
        )
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": REPLY_TOKENS}}
        yield {"type": "message_stop"}


def openai_events(says):
    def chunk(delta=None, finish=None, **rest):
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **rest}

    yield chunk({"role": "assistant"})
    yield from [chunk({"reasoning_content": "hm, " * 30_000})] * says.thinks
    yield from (chunk({"refusal" if says.stop == "refusal" else "content": part}) for part in halves(says.text))
    for number, (name, arguments) in enumerate(says.calls):
        opening = {"index": number, "id": f"call_{number}", "type": "function", "function": {"name": name}}
        yield chunk({"tool_calls": [opening]})
        for part in halves(json.dumps(arguments)):
            yield chunk({"tool_calls": [{"index": number, "function": {"arguments": part}}]})
    if says.stop == "overloaded":
        yield {"error": {"type": "server_error", "message": "Overloaded"}}
    elif says.stop != "broken":
        yield chunk({}, "length" if says.stop == "cut-off" else "tool_calls" if says.calls else "stop")
        usage = {"prompt_tokens": says.prompt_tokens, "completion_tokens": REPLY_TOKENS, "total_tokens": 0}
        if says.counted:
            yield chunk(usage={**usage, "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}})


def responses_events(says):
    part = (
        {"type": "refusal", "refusal": says.text}
        if says.stop == "refusal"
        else {"type": "output_text", "text": says.text}
    )
    items = [{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "sig"}] * says.thinks
    items += [{"type": "message", "id": "m", "role": "assistant", "content": [part]}] * bool(says.text)
    for number, (name, arguments) in enumerate(says.calls):
        items.append(
            {"type": "function_call", "call_id": f"call_{number}", "name": name, "arguments": json.dumps(arguments)}
        )
    yield {"type": "response.created", "response": {"id": "r"}}
    for item in items:
        yield {"type": "response.output_item.added", "item": item}
        if item["type"] == "message":
            yield from ({"type": "response.output_text.delta", "delta": text} for text in halves(says.text))
        yield {"type": "response.output_item.done", "item": item}
    details = {"cached_tokens": CACHED_TOKENS}
    usage = {"input_tokens": PROMPT_TOKENS, "input_tokens_details": details, "output_tokens": REPLY_TOKENS}
    if says.stop == "overloaded":
        yield {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "Overloaded"}}}
    elif says.stop == "cut-off":
        yield {
            "type": "response.incomplete",
            "response": {"incomplete_details": {"reason": "max_output_tokens"}, "usage": usage},
        }
    elif says.stop != "broken":
        yield {"type": "response.completed", "response": {"usage": usage}}


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        if self.is_authorised():
            if self.server.listed and self.path.partition("?")[0] == "/v1/models":
                self.send(200, json.dumps({"data": [{"id": name} for name in self.server.listed], "has_more": False}))
            else:
                self.fail(Fails(404, "not found"))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.is_authorised():
            return
        if refusal := self.server.refuses(self.path, body):
            return self.fail(refusal)
        if "Answer in one word" in json.dumps(body):
            return self.stream(Says("Yes."))
        is_critic = "You are the critic" in json.dumps(body)
        script, requests = (self.server.critic, self.server.reviews) if is_critic else self.server.own
        with self.server.lock:
            requests.append(body)
            step = script.pop(0) if script else Says("Lesson: nothing new") if is_critic else Fails(503, "down")
            if isinstance(step, Fails) and step.times > 1:
                script.insert(0, Fails(step.status, step.message, step.code, step.times - 1))
        if isinstance(step, Fails):
            return self.fail(step)
        if step.gate:
            step.gate()
        self.stream(step)

    def stream(self, step):
        if named := {"/v1/messages": anthropic_events, "/v1/responses": responses_events}.get(self.path):
            events = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in named(step)]
        else:
            events = [f"data: {json.dumps(event)}\n\n" for event in openai_events(step)] + ["data: [DONE]\n\n"]
        self.send(200, "".join(events), "text/event-stream")

    def is_authorised(self):
        given = self.headers.get("x-api-key") or self.headers.get("Authorization", "").removeprefix("Bearer ")
        if given != KEY:
            self.fail(Fails(401, f"invalid key {given}"))
        return given == KEY

    def fail(self, step):
        error = {"type": "error", "message": step.message, "code": step.code, "details": {"error_code": step.code}}
        self.send(step.status, json.dumps({"type": "error", "error": error}))

    def send(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())


class Server(ThreadingHTTPServer):
    """`script` and `critic` are the replies still to come; `requests` and `reviews` are what was asked."""

    Says, Fails, key = Says, Fails, KEY

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests, self.critic, self.reviews = [], [], [], []
        self.own, self.lock, self.listed = (self.script, self.requests), threading.Lock(), list(NAMES.values())
        self.url = f"http://127.0.0.1:{self.server_port}"

    def refuses(self, path, body):
        """A test replaces this with a provider's own rule."""

    def writes(self, behaviour, change="a change", **how):
        """A reply with a candidate that the scripted judge treats as `behaviour` says."""
        return Says(f"Change: {change}\n```python\n{candidate_source(behaviour)}```", **how)


def candidate_source(behaviour):
    return f"class ModelNew:\n    pass  # {behaviour}\n"


@pytest.fixture
def server(monkeypatch):
    server = Server()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for provider in ("ANTHROPIC", "OPENAI"):
        monkeypatch.setenv(f"{provider}_API_KEY", KEY)
        monkeypatch.setenv(f"{provider}_BASE_URL", f"{server.url}{'/v1' * (provider == 'OPENAI')}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("kernelpro.llm.model.FIRST_WAIT_S", 0)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=NAMES)
def name(request):
    return f"{request.param}:{NAMES[request.param]}"


@pytest.fixture
def models(server, name):
    return lambda **choices: Models(**{"coder": name, "critic": "rules", "base_url": server.url, **choices})


class Judge:
    """A candidate's last comment says how it fares: its time, "wrong", "unrunnable" or "hang"."""

    def __init__(self):
        self.hanging, self.cancelled = threading.Event(), threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.cancel()

    def files_read(self):
        return []

    def examine(self):
        return ()

    def verify(self, candidate, complete):
        if "# hang" in candidate.source:
            self.hanging.set()
            self.cancelled.wait(60)
        if "unrunnable" in candidate.source:
            return Verdict("undecided", (Finding("not-run", "warning", "there is no GPU"),))
        if "# wrong" in candidate.source or "# hang" in candidate.source:
            witness = Finding("wrong-values", "error", "output[7] is 3.0 and should be 2.0", "Check the mask.")
            return Verdict("reject", (witness,), "interpreter")
        return Verdict("accept", (), "interpreter", complete=complete, checks=("values",))

    def estimates(self, candidates):
        return [None] * len(candidates)

    def inputs(self):
        return ("input[0]: float32 [96]",)

    def reference_steps(self):
        return (Step("aten.mul", False, 1.0),)

    def estimate_compile(self):
        return None

    def measure(self, candidate, start=None, final=False):
        time_ms = float(re.search(r"# ([\d.]+)", candidate.source)[1])
        steps = (Step("kernel", True, time_ms * 0.1), Step("aten.sort", False, time_ms * 0.9))
        return Measurement("estimated", time_ms, baselines_ms={"eager": 1.0}, steps=steps), ()

    gpu_seconds = None

    def cancel(self):
        self.cancelled.set()


@pytest.fixture
def op(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.py").write_text(OP)
    return tmp_path / "op.py"


@pytest.fixture
def stage(op, monkeypatch):
    """Scripts the sandbox and the compiler, whose seeds are the behaviours in `seeds`."""
    stage = SimpleNamespace(seeds=["0.8"], evaluator=Judge(), source=candidate_source, expanded=[])

    def seeds():
        return [Candidate(candidate_source(seed), f"seed {seed}", "compiler", plan="{}") for seed in stage.seeds]

    compiler = stage.compiler = SimpleNamespace(
        notes=(), weights_only=lambda candidate: set(), library_calls=(), seeds=seeds
    )
    compiler.expand = lambda node, history: stage.expanded.append(node.moves)
    compiler.apply = lambda candidate, moves, *findings: Candidate(candidate_source("0.6"), moves[0], "compiler")
    monkeypatch.setattr(run_module, "Sandbox", lambda *arguments, **options: stage.evaluator)
    monkeypatch.setattr(run_module.compiler, "Compiler", lambda *arguments: compiler)
    monkeypatch.setattr(run_module, "reduced_problems", lambda problem: (problem,))
    monkeypatch.setattr(run_module, "base_for_run", lambda *arguments: None)
    monkeypatch.setattr(run_module, "this_machine", Machine)
    monkeypatch.setattr("kernelpro.sandbox.warm_up", lambda: None)
    return stage

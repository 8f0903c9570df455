"""What each provider really does, replayed by a loopback server to the real SDKs."""

import json
from dataclasses import replace

import pytest

from kernelpro import InputError, Models
from kernelpro.llm.messages import Fault, Message, ModelTool, Request
from kernelpro.llm.meter import Halt
from kernelpro.llm.model import RETRIES, connect_models
from kernelpro.llm.openai_api import OpenAIClient

APIS = {"messages": "anthropic:claude-haiku-4-5", "chat": "openai:gpt-5.5", "responses": "openai:gpt-5.5"}
ONLY_RESPONSES = "This model is only supported in v1/responses and not in v1/chat/completions."


def look(where: str) -> str:
    """Look somewhere."""
    return where


ASKED = Request("Be brief.", (Message("user", "Hello."),), (ModelTool(look),), 16_000)


@pytest.fixture
def connect(server):
    def connect(api, **options):
        if api == "responses":
            server.refuses = lambda path, body: "chat" in path and server.Fails(404, ONLY_RESPONSES)
        return connect_models(Models(APIS[api], "rules", server.url, **options))

    return connect


def test_only_openais_own_servers_start_with_the_responses_api(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert OpenAIClient("key", None, 0).uses_responses  # making a client sends nothing
    assert not OpenAIClient("key", "http://127.0.0.1:1", 0).uses_responses


def test_reasoning_goes_back_with_a_tools_result_in_the_responses_api(server, connect):
    model = connect("responses", effort="high").coder
    server.script += [server.Says("One moment.", [("look", {"where": "up"})], thinks=True), server.Says("Done.")]
    first = model.ask(ASKED)
    assert json.loads(first.message.calls[0].arguments) == {"where": "up"} and first.usage.cache_read_tokens == 600
    result = Message("tool", "sky", answers=first.message.calls[0].id)
    assert model.ask(replace(ASKED, messages=(*ASKED.messages, first.message, result))).message.text == "Done."
    sent = server.requests[1]
    assert [item.get("type") for item in sent["input"][1:]] == [
        "reasoning",
        "message",
        "function_call",
        "function_call_output",
    ]
    assert (sent["input"][1]["encrypted_content"], sent["store"], sent["reasoning"]) == (
        "sig",
        False,
        {"effort": "high"},
    )


@pytest.mark.parametrize(("first", "second"), [("messages", "responses"), ("responses", "messages")])
def test_one_providers_thinking_is_not_sent_to_the_other(server, connect, first, second):
    server.script += [server.Says(calls=[("look", {"where": "up"})], thinks=True), server.Says("Done.")]
    said = connect(first).coder.ask(ASKED).message
    connect(second).coder.ask(
        replace(ASKED, messages=(*ASKED.messages, said, Message("tool", "sky", answers="call_0")))
    )
    assert (
        '"sig"' in said.signed
        and '"sig"' not in json.dumps(server.requests[1])
        and "up" in json.dumps(server.requests[1])
    )


@pytest.mark.parametrize("stop", ["cut-off", "refusal"])
def test_the_responses_api_says_why_a_reply_stopped(server, connect, stop):
    server.script += [server.Says("I", stop=stop)]
    assert connect("responses").coder.ask(ASKED).stop == stop


def test_a_gateway_that_refuses_tools_with_reasoning_gets_the_responses_api(server, connect):
    refusal = "Function tools with reasoning_effort are not supported in /v1/chat/completions. Use /v1/responses."
    server.refuses = lambda path, body: "chat" in path and "tools" in body and server.Fails(400, refusal)
    server.script += [server.Says("Hi.")]
    assert connect("chat").coder.ask(ASKED).message.text == "Hi." and server.requests[0]["tools"][0]["name"] == "look"


def test_a_gateway_that_refuses_max_tokens_gets_its_newer_name(server, connect):
    refusal = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    server.refuses = lambda path, body: "max_tokens" in body and server.Fails(400, refusal)
    server.script += [server.Says("Hi.")]
    connect("chat", effort="low").coder.ask(ASKED)
    assert (server.requests[0]["max_completion_tokens"], server.requests[0]["reasoning_effort"]) == (16_000, "low")


def test_a_listed_model_that_refuses_the_options_fails_before_any_work(server, connect):
    server.refuses = lambda path, body: "output_config" in body and server.Fails(400, "no effort for this model")
    with pytest.raises(InputError, match="no effort for this model"):
        connect("messages", effort="max")


def test_a_thinking_budget_stays_under_the_replys_limit(server, connect):
    model = connect("messages", thinking=8000, effort="high").coder
    server.script += [server.Says("Hi.")] * 4
    for tokens in (16_000, 4000, 1024):
        model.ask(replace(ASKED, reply_tokens=tokens))
    connect("messages", thinking="adaptive").coder.ask(ASKED)
    assert [sent.get("thinking", {}).get("budget_tokens") for sent in server.requests[:3]] == [8000, 3000, None]
    assert server.requests[0]["output_config"] == {"effort": "high"} and server.requests[3]["thinking"] == {
        "type": "adaptive"
    }


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stop", ["overloaded", "broken"])
def test_a_fault_inside_a_stream_is_retried_and_each_try_is_paid_for(server, connect, api, stop):
    models = connect(api)
    server.script += [*[server.Says("Half", stop=stop)] * RETRIES, server.Says("Whole.")]
    assert models.coder.ask(ASKED).message.text == "Whole." and models.meter.spent.requests == RETRIES + 1
    server.script += [*[server.Says("Half", stop=stop)] * (RETRIES + 1), server.Says("Too late.")]
    with pytest.raises(Fault, match=r"Overloaded|stream ended"):
        models.coder.ask(ASKED)


@pytest.mark.parametrize("api", APIS)
def test_thinking_in_a_broken_stream_counts_towards_the_limit(server, connect, api):
    models = connect(api, max_tokens=16_500)
    server.script += [server.Says(thinks=True, stop="broken"), server.Says("Over the limit.")]
    with pytest.raises(Halt, match="--max-tokens"):
        models.coder.ask(ASKED)
    assert models.meter.spent.output_tokens >= 16_000 and len(server.requests) == 1


def test_anthropics_usage_limit_is_a_spending_limit(server, connect):
    server.script += [server.Fails(400, "You have reached your specified API usage limits.")]
    with pytest.raises(Halt) as halt:
        connect("messages").coder.ask(ASKED)
    assert halt.value.ending == "spend-limit"


def test_a_prompt_that_a_local_server_cuts_silently_is_an_overflow(server, connect):
    long = replace(ASKED, messages=(Message("user", "        total += tl.load(x + offsets)\n" * 600),))
    server.script += [server.Says("Fine.", prompt_tokens=6000), server.Says("What?", prompt_tokens=2050)]
    model = connect("chat").coder
    assert model.ask(long).message.text == "Fine."
    with pytest.raises(Fault, match="read only 2050 tokens") as fault:
        model.ask(long)
    assert fault.value.cause == "overflow"


def test_the_reply_makes_room_for_the_prompt_in_vllms_context(server, connect):
    refusals = []

    def refuses(path, body):
        if len(json.dumps(body)) // 3 + body["max_tokens"] > 16_384:
            refusals.append(body)
            return server.Fails(400, "This model's maximum context length is 16384 tokens. However, you requested more")

    server.refuses, long = refuses, replace(ASKED, messages=(Message("user", "a lesson " * 1000),))
    server.script += [server.Says("Hi.")] * 2
    model = connect("chat").coder
    model.ask(long), model.ask(long)
    assert len(refusals) == 1 and all(sent["tools"] and sent["max_tokens"] > 12_000 for sent in server.requests)


def test_a_server_with_no_tool_calls_is_asked_without_them(server, connect):
    server.refuses = lambda path, body: "tools" in body and server.Fails(400, "gemma does not support tools")
    server.script += [server.Says("Hi.")]
    model = connect("chat").coder
    assert model.ask(ASKED).message.text == "Hi." and not model.has_tools

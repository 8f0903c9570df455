"""Anthropic's Messages API."""

from __future__ import annotations

import json
from contextlib import suppress
from itertools import groupby
from typing import Any

import anthropic

from kernelpro.llm.choice import LEAST_THINKING
from kernelpro.llm.faults import as_faults
from kernelpro.llm.messages import Fault, Message, Reply, Request, Stop, Stream, ToolCall
from kernelpro.records import Usage

STOPS: dict[str, Stop] = {"max_tokens": "cut-off", "model_context_window_exceeded": "cut-off", "refusal": "refusal"}
CACHED: Any = {"type": "ephemeral"}
OWN_BLOCKS = ("thinking", "redacted_thinking", "text", "tool_use")


class AnthropicClient:
    def __init__(self, key: str, base_url: str | None, retries: int) -> None:
        root = base_url and base_url.rstrip("/").removesuffix("/v1")  # this SDK adds it
        self._sdk = anthropic.Anthropic(api_key=key, base_url=root, max_retries=retries)

    def served(self) -> list[str]:
        with as_faults(anthropic):
            return [
                model.id for model in self._sdk.with_options(max_retries=1, timeout=20).models.list(limit=1000).data
            ]

    def look_up(self, name: str) -> None:
        with as_faults(anthropic):
            self._sdk.with_options(max_retries=1, timeout=20).models.retrieve(name)

    def send(self, name: str, request: Request, stream: Stream) -> Reply:
        effort: Any = {"effort": request.effort} if request.effort else anthropic.omit
        tools: Any = [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in request.tools]
        with (
            as_faults(anthropic),
            self._sdk.messages.stream(
                model=name,
                max_tokens=request.reply_tokens,
                system=[{"type": "text", "text": request.system, "cache_control": CACHED}],
                messages=_turns(request.messages),
                tools=tools or anthropic.omit,
                cache_control=CACHED if tools else anthropic.omit,  # with tools, the whole of it is sent again
                thinking=_thinking(request),
                output_config=effort,
            ) as events,
        ):
            for event in events:
                stream.has_thought |= event.type == "content_block_start" and "thinking" in event.content_block.type
                stream.characters += len(event.partial_json) if event.type == "input_json" else 0
                stream.hear(event.text if event.type == "text" else "")
            return _reply(events.get_final_message())


def _thinking(request: Request) -> Any:
    """A budget must be under the reply's limit, which is lower for the critic and near a spending limit."""
    if isinstance(request.thinking, int):
        budget = min(request.thinking, request.reply_tokens * 3 // 4)
        return {"type": "enabled", "budget_tokens": budget} if budget >= LEAST_THINKING else anthropic.omit
    return {"type": request.thinking} if request.thinking else anthropic.omit


def _turns(messages: tuple[Message, ...]) -> Any:
    return [
        {"role": "assistant" if is_own else "user", "content": [block for each in group for block in _blocks(each)]}
        for is_own, group in groupby(messages, lambda message: message.role == "assistant")
    ]


def _blocks(message: Message) -> list[dict[str, Any]]:
    if signed := message.signed_blocks(OWN_BLOCKS):
        return signed
    if message.role == "tool":
        return [{"type": "tool_result", "tool_use_id": message.answers, "content": message.text}]
    blocks: list[dict[str, Any]] = [{"type": "text", "text": message.text}] if message.text.strip() else []
    return blocks + [{"type": "tool_use", "id": c.id, "name": c.name, "input": _input(c)} for c in message.calls]


def _input(call: ToolCall) -> object:
    """A conversation may have begun with another provider, whose model wrote what is not JSON."""
    with suppress(ValueError):
        return json.loads(call.arguments)
    return {}


def _reply(final: anthropic.types.Message) -> Reply:
    if final.stop_reason is None:
        raise Fault("unavailable", "the stream ended before the reply did")
    text = "".join(block.text for block in final.content if block.type == "text")
    calls = tuple(ToolCall(b.id, b.name, json.dumps(b.input)) for b in final.content if b.type == "tool_use")
    blocks = [b.to_dict(exclude_none=True) for b in final.content if b.type != "text" or b.text.strip()]
    has_thought = any("thinking" in block.type for block in final.content)
    read, written = final.usage.cache_read_input_tokens or 0, final.usage.cache_creation_input_tokens or 0
    return Reply(
        Message("assistant", text, calls, signed=json.dumps(blocks) if has_thought and calls else None),
        STOPS.get(final.stop_reason, "done"),
        Usage(1, final.usage.input_tokens + read + written, final.usage.output_tokens, read, written),
    )

"""OpenAI's Responses API, with nothing stored at the provider."""

from __future__ import annotations

import json
from typing import Any

import openai
from openai.types.responses import Response, ResponseOutputItem

from kernelpro.llm.faults import as_faults, cause_of
from kernelpro.llm.messages import Fault, Message, Reply, Request, Stop, Stream, ToolCall
from kernelpro.records import Usage

OWN_ITEMS = ("reasoning", "message", "function_call")


def send(sdk: openai.OpenAI, name: str, request: Request, stream: Stream) -> Reply:
    tools: Any = [
        {"type": "function", "name": t.name, "description": t.description, "parameters": t.schema, "strict": False}
        for t in request.tools
    ]
    reasoning: Any = {"effort": request.effort} if request.effort else openai.omit
    items: list[ResponseOutputItem] = []
    with (
        as_faults(openai),
        sdk.responses.create(
            model=name,
            instructions=request.system,
            input=[item for message in request.messages for item in _items(message)],
            tools=tools or openai.omit,
            reasoning=reasoning,
            max_output_tokens=request.reply_tokens,
            store=False,
            stream=True,
        ) as events,
    ):
        for event in events:
            stream.has_thought |= event.type == "response.output_item.added" and event.item.type == "reasoning"
            stream.hear(event.delta if event.type == "response.output_text.delta" else "")
            if event.type == "response.function_call_arguments.delta":
                stream.characters += len(event.delta)
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type == "error":
                raise _fault(event.code, event.message)
            elif event.type == "response.failed" and (error := event.response.error):
                raise _fault(error.code, error.message)
            elif event.type == "response.completed" or event.type == "response.incomplete":
                return _reply(event.response, items)
    raise Fault("unavailable", "the stream ended before the reply did")


def _fault(code: str | None, message: str) -> Fault:
    return Fault(cause_of(200, f"{code} {message}"), message)


def _items(message: Message) -> list[Any]:
    if blocks := message.signed_blocks(OWN_ITEMS):
        return blocks
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.answers, "output": message.text}]
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments} for c in message.calls
    ]
    return [{"role": message.role, "content": message.text}] * bool(message.text) + calls


def _reply(response: Response, items: list[ResponseOutputItem]) -> Reply:
    parts = [part for item in items if item.type == "message" for part in item.content]
    text = "".join(part.refusal if part.type == "refusal" else part.text for part in parts)
    calls = tuple(ToolCall(x.call_id, x.name, x.arguments or "{}") for x in items if x.type == "function_call")
    has_thought = any(item.type == "reasoning" for item in items)
    signed = json.dumps([item.to_dict(exclude_none=True) for item in items]) if has_thought and calls else None
    reason = response.incomplete_details and response.incomplete_details.reason
    stop: Stop = "cut-off" if reason else "done"
    if reason == "content_filter" or any(part.type == "refusal" for part in parts):
        stop = "refusal"
    usage = None
    if counted := response.usage:
        read, written = counted.input_tokens_details.cached_tokens, counted.input_tokens_details.cache_write_tokens
        usage = Usage(1, counted.input_tokens, counted.output_tokens, read or 0, written or 0)
    return Reply(Message("assistant", text, calls, signed=signed), stop, usage)

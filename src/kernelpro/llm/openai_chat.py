"""OpenAI's Chat Completions API, which Ollama, llama.cpp and vLLM speak too."""

from __future__ import annotations

from typing import Any

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from kernelpro.llm.faults import as_faults
from kernelpro.llm.messages import Fault, Message, Reply, Request, Stop, Stream, ToolCall
from kernelpro.records import Usage

STOPS: dict[str, Stop] = {"length": "cut-off", "content_filter": "refusal"}
THINKING_FIELDS = ("reasoning", "reasoning_content")  # in which local servers stream it whole


def send(sdk: openai.OpenAI, name: str, request: Request, stream: Stream, limit: str) -> Reply:
    """`limit` is the server's name for the longest reply."""
    messages: Any = [{"role": "system", "content": request.system}, *map(_turn, request.messages)]
    tools: Any = [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.schema}}
        for t in request.tools
    ]
    state: ChatCompletionStreamState[Any] = ChatCompletionStreamState()
    usage, finish = None, None
    with (
        as_faults(openai),
        sdk.chat.completions.create(
            model=name,
            messages=messages,
            tools=tools or openai.omit,
            reasoning_effort=request.effort or openai.omit,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={limit: request.reply_tokens},
        ) as chunks,
    ):
        stream.has_thought = request.effort not in (None, "none")  # OpenAI shows no sign of it in this API
        for chunk in chunks:
            usage = chunk.usage or usage
            if chunk.choices:
                state.handle_chunk(chunk)
                delta, finish = chunk.choices[0].delta, chunk.choices[0].finish_reason or finish
                unshown = [getattr(delta, field, None) for field in THINKING_FIELDS]
                unshown += [call.function.arguments for call in delta.tool_calls or () if call.function]
                stream.characters += sum(len(text or "") for text in unshown)
                stream.hear(delta.content or "")
        if finish is None:
            raise Fault("unavailable", "the stream ended before the reply did")
        said = state.current_completion_snapshot.choices[0].message
        calls = tuple(ToolCall(c.id, c.function.name, c.function.arguments or "{}") for c in said.tool_calls or ())
        message = Message("assistant", said.refusal or said.content or "", calls)
        return Reply(message, "refusal" if said.refusal else STOPS.get(finish, "done"), usage and _usage(usage))


def _turn(message: Message) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.answers:
        turn["tool_call_id"] = message.answers
    if message.calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    return turn


def _usage(counted: openai.types.CompletionUsage) -> Usage:
    details = counted.prompt_tokens_details
    read, written = (details.cached_tokens or 0, details.cache_write_tokens or 0) if details else (0, 0)
    return Usage(1, counted.prompt_tokens, counted.completion_tokens, read, written)

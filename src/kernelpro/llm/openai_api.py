"""OpenAI's Chat Completions API, which Ollama, llama.cpp and vLLM speak too."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from kernelpro.llm.faults import as_faults
from kernelpro.llm.messages import Fault, Listener, Message, Reply, Request, Stop, ToolCall
from kernelpro.records import Usage

STOPS: dict[str, Stop] = {"length": "cut-off", "content_filter": "refusal"}


class OpenAIClient:
    def __init__(self, key: str, base_url: str | None, retries: int) -> None:
        if base_url and not urlsplit(base_url).path.strip("/"):
            base_url = base_url.rstrip("/") + "/v1"
        self._sdk = openai.OpenAI(api_key=key, base_url=base_url or openai.not_given, max_retries=retries)
        # OpenAI's reasoning models refuse the older name, and it is the only one that every local server obeys.
        self._limit = "max_tokens" if base_url else "max_completion_tokens"

    def served(self) -> list[str]:
        with as_faults(openai):
            return [model.id for model in self._sdk.with_options(max_retries=1, timeout=20).models.list().data or ()]

    def look_up(self, name: str) -> None:
        with as_faults(openai):
            self._sdk.with_options(max_retries=1, timeout=20).models.retrieve(name)

    def send(self, name: str, request: Request, listen: Listener) -> Reply:
        messages: Any = [{"role": "system", "content": request.system}, *map(_turn, request.messages)]
        tools: Any = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.schema}}
            for t in request.tools
        ]
        state: ChatCompletionStreamState[Any] = ChatCompletionStreamState()
        usage, finish = None, None
        with (
            as_faults(openai),
            self._sdk.chat.completions.create(
                model=name,
                messages=messages,
                tools=tools or openai.omit,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={self._limit: request.reply_tokens},
            ) as stream,
        ):
            for chunk in stream:
                usage = chunk.usage or usage
                if chunk.choices:
                    state.handle_chunk(chunk)
                    finish = chunk.choices[0].finish_reason or finish
                    listen(chunk.choices[0].delta.content or "")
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

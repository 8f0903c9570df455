"""OpenAI's own servers get the Responses API. Ollama, llama.cpp, vLLM and gateways get Chat Completions."""

from __future__ import annotations

from urllib.parse import urlsplit

import openai

from kernelpro.llm import openai_chat, openai_responses
from kernelpro.llm.faults import as_faults
from kernelpro.llm.messages import Fault, Reply, Request, Stream


class OpenAIClient:
    def __init__(self, key: str, base_url: str | None, retries: int) -> None:
        if base_url and not urlsplit(base_url).path.strip("/"):
            base_url = base_url.rstrip("/") + "/v1"
        self._sdk = openai.OpenAI(api_key=key, base_url=base_url or openai.not_given, max_retries=retries)
        self.uses_responses = f".{self._sdk.base_url.host}".endswith(".api.openai.com")
        self._limit = "max_tokens"  # the only name that every local server obeys

    def served(self) -> list[str]:
        with as_faults(openai):
            return [model.id for model in self._sdk.with_options(max_retries=1, timeout=20).models.list().data or ()]

    def look_up(self, name: str) -> None:
        with as_faults(openai):
            self._sdk.with_options(max_retries=1, timeout=20).models.retrieve(name)

    def send(self, name: str, request: Request, stream: Stream) -> Reply:
        """A gateway passes on OpenAI's refusals, which name what to send instead."""
        if self.uses_responses:
            return openai_responses.send(self._sdk, name, request, stream)
        limit = self._limit
        try:
            return openai_chat.send(self._sdk, name, request, stream, limit)
        except Fault as fault:
            if "v1/responses" in str(fault):
                self.uses_responses = True
            elif fault.cause == "bad-request" and limit == "max_tokens" and "max_completion_tokens" in str(fault):
                self._limit = "max_completion_tokens"
            else:
                raise
        return self.send(name, request, stream)

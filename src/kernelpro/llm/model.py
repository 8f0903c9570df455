"""A model that is known to answer: metered, and with its key kept out of all that comes back."""

from __future__ import annotations

import difflib
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Protocol
from urllib.parse import urlsplit

from kernelpro.llm.choice import KEY_VARIABLES, Models, provider_of
from kernelpro.llm.faults import CONTEXT_TOKENS, NO_TOOLS
from kernelpro.llm.messages import Fault, Listener, Message, Reply, Request, Stream
from kernelpro.llm.meter import SHORTEST_USEFUL_REPLY, Halt, Meter, tariff_of
from kernelpro.records import InputError, Usage

RETRIES = 4  # by the SDK, which obeys Retry-After and otherwise waits about 7 s in all
FIRST_WAIT_S = 0.5  # before a stream that broke off is asked for again, which the SDKs leave to us; it doubles
CLIENTS = {"anthropic": "AnthropicClient", "openai": "OpenAIClient"}
FAILURES_TO_HALT = 3  # in a row
CHARACTERS_A_TOKEN = 2.5  # on the low side for code, so that the estimate errs towards stopping early
MOST_CHARACTERS_A_TOKEN = 6  # prose has about 4.5; Ollama keeps half of its context, which gives code 6.5 or more
SHORTEST_SECRET = 8  # shorter keys are the placeholders that local servers take, such as "ollama"
LONGEST_EXPLANATION = 400


class Client(Protocol):
    def served(self) -> list[str]: ...

    def look_up(self, name: str) -> None: ...

    def send(self, name: str, request: Request, stream: Stream) -> Reply: ...


def unheard(text: str) -> None:
    """The listener of a reply that nobody is reading."""


class LanguageModel:
    """Raises `InputError` for a missing key, a wrong address or an unknown name. Any thread may `ask`."""

    def __init__(self, name: str, base_url: str | None, chosen: Models, meter: Meter) -> None:
        provider = provider_of(name)
        self.name, self.reply_tokens, self._id = name, chosen.reply_tokens, name.partition(":")[2]
        self._meter, self._variable = meter, KEY_VARIABLES[provider]
        self._key = os.environ.get(self._variable, "").strip()
        if not (self._key or base_url):
            raise InputError(f"{name} needs a key: set {self._variable}, or give --base-url for a local server")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{self._variable} holds a character that no key has: copy the key again")
        self._tariff = tariff_of(name, chosen.price)
        if chosen.max_cost and self._tariff(Usage()) is None:
            raise InputError(f"--max-cost needs the price of {name}, which is not listed: give --price IN,OUT")
        address = urlsplit(base_url or "")
        self._host, self._password = address.netloc.rpartition("@")[2] or provider, address.password or ""
        self._client: Client = getattr(import_module(f"kernelpro.llm.{provider}_api"), CLIENTS[provider])(
            self._key or "none", base_url, RETRIES
        )
        self._failures, self._last_failure = 0, 0.0
        self._effort, self._thinking = chosen.effort, chosen.thinking
        self._may_truncate, self._context_tokens = provider == "openai" and bool(base_url), math.inf
        self.has_tools = True  # until its server refuses them
        self._check()

    def redacted(self, text: str) -> str:
        """Also makes the text valid UTF-8, which half of an escaped surrogate pair is not."""
        for secret in (self._key, self._password):
            text = text.replace(secret, "[key]") if len(secret) >= SHORTEST_SECRET else text
        return text.encode(errors="replace").decode()

    def ask(self, request: Request, listen: Listener = unheard, bill: Callable[[Usage], None] | None = None) -> Reply:
        """Raises `Fault` if this request failed, and `Halt` if later ones would too. `bill` hears the cost always."""
        request = replace(request, effort=self._effort, thinking=self._thinking)
        began, breaks = time.monotonic(), 0
        while True:
            sent, stream = self._fitted(request), Stream(listen)
            try:
                reply = self._paid_for(sent, stream, bill)
                break
            except Fault as fault:
                self._learn_limits(fault)
                if stream.has_begun and fault.cause in ("unavailable", "unreachable") and breaks < RETRIES:
                    time.sleep(FIRST_WAIT_S * 2**breaks)
                    listen("\n" * bool(stream.characters))
                    breaks += 1
                elif self._fitted(request) == sent:
                    raise self._judged(fault, began) from None
        self._failures = 0
        if self._may_truncate and reply.usage and _is_truncated(sent, reply.usage):
            lost = f"the server read only {reply.usage.input_tokens} tokens of about {_estimated_tokens(sent)}"
            raise Fault("overflow", f"{self.name}: {lost}, and dropped the rest without an error")
        return replace(reply, message=self._cleaned(reply))

    def _learn_limits(self, fault: Fault) -> None:
        if found := CONTEXT_TOKENS.search(str(fault)):
            self._context_tokens = int(found[1])
        self.has_tools &= not NO_TOOLS.search(str(fault))

    def _fitted(self, request: Request) -> Request:
        """vLLM counts the room that is kept for the reply against the context."""
        request = request if self.has_tools else replace(request, tools=())
        room = max(self._context_tokens - _estimated_tokens(request), SHORTEST_USEFUL_REPLY)
        return replace(request, reply_tokens=int(min(request.reply_tokens, room)))

    def _paid_for(self, request: Request, stream: Stream, bill: Callable[[Usage], None] | None) -> Reply:
        """A stream that broke off is paid for, but is never counted by the server."""
        prompt_tokens, reply = _estimated_tokens(request), None
        with self._meter.holding(prompt_tokens, request.reply_tokens, self._tariff) as allowed:
            try:
                return (reply := self._client.send(self._id, replace(request, reply_tokens=allowed), stream))
            finally:
                if reply or stream.has_begun:
                    written = allowed if stream.has_thought else round(stream.characters / CHARACTERS_A_TOKEN)
                    usage = (reply and reply.usage) or Usage(1, prompt_tokens, written, estimated=True)
                    dollars = self._tariff(usage)
                    usage = replace(usage, dollars=dollars or 0.0, unpriced=dollars is None)
                    self._meter.charge(usage)
                    if bill:
                        bill(usage)

    def _cleaned(self, reply: Reply) -> Message:
        """The calls of an unfinished reply are not to be run."""
        said = reply.message
        if reply.stop != "done":
            return Message("assistant", self.redacted(said.text))
        calls = tuple(replace(call, arguments=self.redacted(call.arguments)) for call in said.calls)
        signed = said.signed and self.redacted(said.signed)
        return Message("assistant", self.redacted(said.text), calls, signed=signed)

    def _judged(self, fault: Fault, began: float) -> Fault | Halt:
        said = f"{self.name}: {self._explained(fault)}"
        if fault.cause == "out-of-credit":
            return Halt("spend-limit", f"the provider's own limit is reached. {said}")
        if fault.cause in ("denied", "not-found"):
            return Halt("provider-down", said)
        if fault.cause != "overflow" and began > self._last_failure:  # requests in flight together fail as one
            self._failures, self._last_failure = self._failures + 1, time.monotonic()
        if fault.cause != "overflow" and self._failures >= FAILURES_TO_HALT:
            return Halt("provider-down", f"{self._failures} requests in a row failed. {said}")
        return Fault(fault.cause, said)

    def _explained(self, fault: Fault) -> str:
        return self.redacted(str(fault))[:LONGEST_EXPLANATION]

    def _check(self) -> None:
        """One short request, since a listed model may refuse our options. A busy provider passes."""
        served = self._served()
        probe = Request(
            "Answer in one word.", (Message("user", "Ready?"),), effort=self._effort, thinking=self._thinking
        )
        is_known = not served or self._id in served
        try:
            if not is_known:
                self._client.look_up(self._id)  # aliases are not listed
                is_known = True
            self._client.send(self._id, probe, Stream(unheard))
        except Fault as fault:
            said = self._explained(fault)
            if fault.cause == "denied":
                key = f"the key in {self._variable}" if self._key else f"a request with no key; set {self._variable}"
                raise InputError(f"{self._host} refused {key} ({said})") from None
            if not is_known or fault.cause == "not-found":
                nearest = self.redacted(", ".join(difflib.get_close_matches(self._id, served, 5, 0)))
                hint = said if is_known else f"it has {nearest}"
                raise InputError(f"{self._host} has no model {self._id!r}: {hint}") from None
            if fault.cause in ("unreachable", "bad-request", "out-of-credit"):
                raise InputError(f"{self.name} at {self._host} cannot be used: {said}") from None

    def _served(self) -> list[str]:
        """Empty if the server will not say, as gateways and keys with few permissions do."""
        try:
            return self._client.served()
        except Fault as fault:
            if fault.cause == "unreachable":
                raise InputError(f"cannot reach {self._host} for {self.name}: {self._explained(fault)}") from None
            return []


@dataclass(frozen=True)
class RoleModels:
    """The model of each role, under one meter."""

    coder: LanguageModel | None
    critic: LanguageModel | None
    meter: Meter
    alone: bool = False
    tools: bool = True


def connect_models(chosen: Models, feedback: str = "tools") -> RoleModels:
    """Raises `InputError` unless every model that is named can be used. With none named, nothing is imported."""
    if feedback == "on-request" and not chosen.coder:
        raise InputError("--feedback on-request lets a language model pick the tools, and this run has no --model")
    meter, roles = Meter(chosen.max_cost, chosen.max_tokens), chosen.roles
    coder = LanguageModel(roles["coder"], chosen.base_url, chosen, meter) if "coder" in roles else None
    if roles.get("critic") == roles.get("coder") and not chosen.critic_base_url:
        return RoleModels(coder, coder, meter, chosen.alone, chosen.tools)
    address = chosen.critic_base_url or chosen.base_url
    plain = replace(chosen, effort=None, thinking=None) if coder else chosen  # another model may refuse them
    critic = LanguageModel(roles["critic"], address, plain, meter) if "critic" in roles else None
    return RoleModels(coder, critic, meter, chosen.alone, chosen.tools)


def _estimated_tokens(request: Request) -> int:
    texts = [request.system, *(tool.description + json.dumps(tool.schema) for tool in request.tools)]
    for message in request.messages:
        texts += [message.signed] if message.signed else [message.text, *(call.arguments for call in message.calls)]
    return round(sum(len(text.encode(errors="replace")) for text in texts) / CHARACTERS_A_TOKEN)


def _is_truncated(request: Request, usage: Usage) -> bool:
    """Indentation takes few tokens, and some templates leave the tools out, so neither is counted."""
    words = " ".join([request.system, *(message.text for message in request.messages)]).split()
    return 0 < usage.input_tokens * MOST_CHARACTERS_A_TOKEN < len(" ".join(words))

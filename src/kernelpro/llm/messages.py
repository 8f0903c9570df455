"""A conversation in no provider's format, and the ways in which a request fails."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from kernelpro.llm.choice import Effort, Thinking
from kernelpro.records import InputError, Usage

Stop = Literal["done", "cut-off", "refusal"]
Cause = Literal["unreachable", "unavailable", "overflow", "bad-request", "not-found", "denied", "out-of-credit"]
Listener = Callable[[str], None]  # hears a reply as it streams, and "" for progress that is not text

LONGEST_TOOL_RESULT = 40_000  # characters


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str
    calls: tuple[ToolCall, ...] = ()
    answers: str | None = None  # the id of the call whose result this is
    signed: str | None = None  # the provider's own blocks as JSON, if they hold thinking: it must go back unchanged

    def signed_blocks(self, kinds: Collection[str]) -> list[dict[str, Any]]:
        """Empty if they are of other kinds, since a conversation may have begun with another provider."""
        blocks = json.loads(self.signed or "[]")
        return blocks if all(block["type"] in kinds for block in blocks) else []


@dataclass
class Stream:
    """What has come of one reply so far. If the server never counts the reply, it is paid for by this."""

    listen: Listener
    has_begun: bool = False
    characters: int = 0
    has_thought: bool = False  # to a length that the stream does not show

    def hear(self, text: str) -> None:
        self.has_begun, self.characters = True, self.characters + len(text)
        self.listen(text)


@dataclass(frozen=True)
class Reply:
    message: Message
    stop: Stop
    usage: Usage | None  # None if the server did not count


class Fault(Exception):
    """A request got no reply, after the SDK's own retries."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class ModelTool:
    """A function that a model may call. Its name, docstring and annotations are all that the model is told."""

    function: Callable[..., str]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    @cached_property
    def parameters(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for name, parameter in inspect.signature(self.function, eval_str=True).parameters.items()
        }
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self.parameters.model_json_schema()


@dataclass(frozen=True)
class Request:
    system: str  # the stable prefix, which providers cache
    messages: tuple[Message, ...]
    tools: tuple[ModelTool, ...] = ()
    reply_tokens: int = 16  # thinking included
    effort: Effort | None = None
    thinking: Thinking | None = None


def answer(call: ToolCall, tools: Sequence[ModelTool]) -> Message:
    """Run a model's call. Its mistakes go back to it as the result."""
    tool = next((tool for tool in tools if tool.name == call.name), None)
    try:
        if tool is None:
            raise InputError(f"there is no tool {call.name!r}; choose from {', '.join(tool.name for tool in tools)}")
        text = tool.function(**dict(tool.parameters.model_validate_json(call.arguments or "{}")))
    except ValidationError as error:
        text = "error: " + "; ".join(" ".join((*map(str, each["loc"]), each["msg"])) for each in error.errors())
    except InputError as error:
        text = f"error: {error}"
    if len(text) > LONGEST_TOOL_RESULT:
        text = f"{text[:LONGEST_TOOL_RESULT]}\n[{len(text) - LONGEST_TOOL_RESULT} more characters left out]"
    return Message("tool", text or "(nothing)", answers=call.id)

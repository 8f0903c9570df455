"""The chat agent, as a LangGraph graph: respond -> act -> respond. Its checkpoints are the session."""

from __future__ import annotations

import operator
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, StateGraph
from pydantic import TypeAdapter

from kernelpro.agents.exchanges import UNFINISHED
from kernelpro.agents.prompting import render
from kernelpro.llm.messages import Fault, Listener, Message, ModelTool, Reply, Request, ToolCall, answer
from kernelpro.records import InputError

if TYPE_CHECKING:
    from kernelpro.llm.model import LanguageModel

THREAD = "chat-1"  # the number is the format of its state
MOST_ROUNDS = 20  # of tool calls in one turn
LONGEST_ASIDE = 4000  # characters
MESSAGE = TypeAdapter(Message)


class ChatState(TypedDict, total=False):
    messages: Annotated[list[str], operator.add]  # each as JSON, since a checkpoint should hold plain data
    opened: str  # for the caller, to open the same run when the session resumes


@dataclass(frozen=True)
class Screen:
    text: Listener
    call: Callable[[ToolCall], None]
    notice: Callable[[str], None]


class Chat:
    def __init__(
        self, saver: SqliteSaver, model: LanguageModel | None, tools: Sequence[ModelTool], screen: Screen
    ) -> None:
        self._saver, self._model, self._tools, self._screen = saver, model, tuple(tools), screen
        self._config = RunnableConfig(configurable={"thread_id": THREAD}, recursion_limit=2 * MOST_ROUNDS)
        self._forgotten = 0  # turns that no longer fit the model's context
        graph = StateGraph(ChatState)
        graph.add_node("respond", self._respond)
        graph.add_node("act", self._act)
        graph.add_edge(START, "respond")
        graph.add_conditional_edges("respond", lambda state: "act" if _read(state)[-1].calls else END)
        graph.add_edge("act", "respond")
        self._graph = graph.compile(checkpointer=saver)

    @property
    def messages(self) -> list[Message]:
        return _read(self._state())

    @property
    def opened(self) -> str | None:
        return self._state().get("opened")

    def remember_opened(self, opened: str) -> None:
        if opened != self.opened:
            self._graph.update_state(self._config, ChatState(opened=opened), as_node="act")

    def aside(self, text: str) -> None:
        """Something that happened in the terminal, which the next question may be about."""
        self._graph.update_state(self._config, self._from_user(text[:LONGEST_ASIDE]), as_node="act")

    def say(self, text: str) -> None:
        """One turn. Raises `Fault` or `Halt` if the model does not answer; the session goes on either way."""
        try:
            self._graph.invoke(self._from_user(text), self._config, durability="sync")
        except GraphRecursionError:
            self._screen.notice(f"Stopped after {MOST_ROUNDS} rounds of tool calls.")

    def forget(self) -> None:
        self._saver.delete_thread(THREAD)
        self._forgotten = 0

    def _state(self) -> ChatState:
        return cast(ChatState, self._graph.get_state(self._config).values)

    def _from_user(self, text: str) -> ChatState:
        text = self._model.redacted(text) if self._model else text.encode(errors="replace").decode()
        return _written([Message("user", text)])

    def _respond(self, state: ChatState) -> ChatState:
        reply = self._ask(_well_formed(_read(state)))
        if reply.stop != "done":
            self._screen.notice(f"{UNFINISHED[reply.stop].capitalize()}.")
        return _written([reply.message])

    def _act(self, state: ChatState) -> ChatState:
        results = []
        for call in _read(state)[-1].calls:
            self._screen.call(call)
            results.append(answer(call, self._tools))
        return _written(results)

    def _ask(self, messages: list[Message]) -> Reply:
        assert self._model
        turns = [index for index, message in enumerate(messages) if message.role == "user"]
        reply_tokens = self._model.reply_tokens
        while True:
            self._forgotten = min(self._forgotten, len(turns) - 1)
            sent = _merged(messages[turns[self._forgotten] :])
            try:
                reply = self._model.ask(Request(render("chat"), sent, self._tools, reply_tokens), self._screen.text)
                if self._tools and not self._model.has_tools:
                    self._tools = ()
                    self._screen.notice("This model cannot call tools here. Use slash commands: it sees their output.")
                return reply
            except Fault as fault:
                if fault.cause == "overflow" and (older := len(turns) - 1 - self._forgotten):
                    self._forgotten += (older + 1) // 2
                    self._screen.notice("The conversation no longer fits the model, so its oldest part is left out.")
                elif fault.cause == "overflow" and reply_tokens > 1024:  # some servers keep room for all of the reply
                    reply_tokens = 1024
                else:
                    raise


@contextmanager
def checkpoints(path: Path) -> Iterator[SqliteSaver]:
    try:
        with SqliteSaver.from_conn_string(str(path)) as saver:
            saver.setup()
            yield saver
    except sqlite3.Error as error:
        raise InputError(f"cannot use {path}: {error}. It holds only the conversation, so it may be deleted") from None


def _read(state: ChatState) -> list[Message]:
    return [MESSAGE.validate_json(text) for text in state.get("messages", [])]


def _written(messages: Sequence[Message]) -> ChatState:
    valid = (replace(message, text=message.text.encode(errors="replace").decode()) for message in messages)
    return ChatState(messages=[MESSAGE.dump_json(message).decode() for message in valid])


def _well_formed(messages: list[Message]) -> list[Message]:
    """Providers refuse an empty message, and a call with no result, which Ctrl-C leaves behind."""
    mended = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.text.strip() or message.calls:
            mended.append(message)
        if not (following and following.role == "tool"):
            mended += [Message("tool", "The user interrupted this.", answers=call.id) for call in message.calls]
    return mended


def _merged(messages: list[Message]) -> tuple[Message, ...]:
    """Many local models' templates insist that the user and the assistant take turns."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role == "user":
            message = Message("user", f"{merged.pop().text}\n\n{message.text}")
        merged.append(message)
    return tuple(merged)

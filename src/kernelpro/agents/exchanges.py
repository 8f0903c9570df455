"""An agent's conversations with its model: held through its tool calls, and stored in run.db."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from kernelpro.llm.messages import Fault, Message, Request, answer
from kernelpro.llm.meter import Halt
from kernelpro.records import Usage
from kernelpro.search.store import RunStore

if TYPE_CHECKING:
    from kernelpro.llm.model import LanguageModel

Role = Literal["coder", "critic"]

PREFIX = "exchange "  # of the facts in run.db
MOST_ROUNDS = 12  # of tool calls in one exchange
LAST_ROUND = "\n\nThat was your last tool call. Give your answer now."
UNFINISHED = {"cut-off": "the reply was cut off: --reply-tokens allows a longer one", "refusal": "the model refused"}


@dataclass(frozen=True)
class Exchange:
    """A node names its exchanges by `id`. One that was interrupted has no node, and still counts as spent."""

    id: int
    role: Role
    model: str
    system: str
    messages: tuple[Message, ...]
    usage: Usage
    fault: str | None = None  # why there is no whole answer
    cause: str | None = None

    @property
    def reply(self) -> str:
        return "" if self.fault else self.messages[-1].text


class Exchanges:
    def __init__(self, store: RunStore) -> None:
        self._store, self._lock = store, threading.Lock()
        self.by_id = {exchange.id: exchange for exchange in store.facts(PREFIX, Exchange)}

    def add(self, exchange: Exchange) -> Exchange:
        with self._lock:
            exchange = replace(exchange, id=max(self.by_id, default=0) + 1)
            self._store.put_fact(f"{PREFIX}{exchange.id}", exchange)
            self.by_id = {**self.by_id, exchange.id: exchange}  # replaced whole, since readers take no lock
        return exchange

    def usage(self) -> dict[str, Usage]:
        """By model."""
        totals: dict[str, Usage] = {}
        for exchange in self.by_id.values():
            totals[exchange.model] = totals.get(exchange.model, Usage()) + exchange.usage
        return totals


class ModelConnection:
    """An agent's line to its model during one search. After a `Halt`, or `hang_up`, it stays dead."""

    def __init__(self, role: Role, exchanges: Exchanges, on_halt: Callable[[Halt], None]) -> None:
        self._role, self.exchanges, self._on_halt = role, exchanges, on_halt
        self.halt: Halt | None = None

    def hang_up(self) -> None:
        """Replies that are streaming are dropped, so that they cost no more."""
        self.halt = Halt("interrupted", "the search was stopped")

    def converse(self, model: LanguageModel, request: Request) -> Exchange | None:
        """None once the line is dead."""
        if self.halt:
            return None
        messages, bills, halted = list(request.messages), list[Usage](), False
        try:
            cause, fault = self._rounds(model, request, messages, bills.append)
        except Fault as error:
            cause, fault = error.cause, str(error)
        except Halt as halt:
            cause, fault, halted = halt.ending, str(halt), True
            if not self.halt:
                self.halt = halt
                self._on_halt(halt)
            if not bills:
                return None
        held = Exchange(0, self._role, model.name, request.system, tuple(messages), sum(bills, Usage()), fault, cause)
        stored = self.exchanges.add(held)
        return None if halted else stored

    def _rounds(
        self, model: LanguageModel, request: Request, messages: list[Message], bill: Callable[[Usage], None]
    ) -> tuple[str | None, str | None]:
        for left in range(MOST_ROUNDS, -1, -1):
            reply = model.ask(replace(request, messages=tuple(messages)), self._heed, bill)
            messages.append(reply.message)
            if reply.stop != "done":
                return reply.stop, UNFINISHED[reply.stop]
            if not reply.message.calls:
                return None, None
            messages += [answer(call, request.tools) for call in reply.message.calls]
            if left == 1:
                messages[-1] = replace(messages[-1], text=messages[-1].text + LAST_ROUND)
        return "tool-loop", f"the model was still calling tools after {MOST_ROUNDS} rounds"

    def _heed(self, text: str) -> None:
        """Only a hang-up ends a reply in flight: after another lane's halt it is already paid for."""
        if self.halt and self.halt.ending == "interrupted":
            raise self.halt

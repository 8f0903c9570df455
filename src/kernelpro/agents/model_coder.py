"""A language model as the coder: it writes a fresh start, improves a node or repairs one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelpro.agents import ranking
from kernelpro.agents.coder import Brief
from kernelpro.agents.exchanges import Exchange, ModelConnection
from kernelpro.agents.prompting import Task, coder_rules, render
from kernelpro.agents.replies import Unusable, file_in, labelled
from kernelpro.agents.toolbox import coder_tools
from kernelpro.llm.messages import Message, Request
from kernelpro.records import Candidate, Node

if TYPE_CHECKING:
    from kernelpro.llm.model import LanguageModel

MOST_LESSONS = 16
LONGEST_SUMMARY = 160


@dataclass(frozen=True)
class ModelCoder:
    """A reply that holds no new file becomes a candidate with no source, whose summary says why."""

    model: LanguageModel
    line: ModelConnection
    task: Task

    def write(self, brief: Brief) -> Candidate | None:
        exchange = self.line.converse(self.model, self._request(brief, short=False))
        if exchange and exchange.cause == "overflow":
            exchange = self.line.converse(self.model, self._request(brief, short=True))
        if exchange is None:
            return None
        source, summary = _read(exchange, brief)
        return Candidate(source, summary, self.model.name, self.task.settings.backend, exchange=exchange.id)

    def _request(self, brief: Brief, short: bool) -> Request:
        """Some servers count the room kept for the reply against the context, so that shrinks too."""
        return Request(
            coder_rules(self.task, short),
            (Message("user", assignment(self.task, brief, short)),),
            () if short else coder_tools(self.task, brief.parent),
            max(self.model.reply_tokens // 4, min(self.model.reply_tokens, 2048)) if short else self.model.reply_tokens,
        )


def assignment(task: Task, brief: Brief, short: bool = False) -> str:
    """What to write now. An outside agent is told the same."""
    parent_id = brief.parent.id if brief.parent else None
    written = [node for node in brief.history if node.candidate.source]
    return render(
        "assignment",
        node=brief.parent,
        feedback=task.settings.feedback,
        best=_best(brief),
        siblings=[node for node in written if node.parent == parent_id][-MOST_LESSONS:],
        lessons=() if short else brief.lessons[-MOST_LESSONS:],
        knowledge=() if short else brief.knowledge,
        guidance=brief.guidance,
        short=short,
    )


def _best(brief: Brief) -> Node | None:
    return ranking.best((node for node in brief.history if node.verdict.verdict != "reject"), "time")


def _read(exchange: Exchange, brief: Brief) -> tuple[str, str]:
    if exchange.fault:
        return "", exchange.fault
    shown = brief.parent or _best(brief)
    try:
        source = file_in(exchange.reply, shown.candidate.source if shown else "")
    except Unusable as reason:
        return "", str(reason)
    if same := [node.id for node in brief.history if node.candidate.source.strip() == source.strip()]:
        return "", f"the reply repeats node {same[0]}"
    action = "a fresh start" if brief.parent is None else f"a rewrite of node {brief.parent.id}"
    return source, labelled("Change", exchange.reply)[:LONGEST_SUMMARY] or action

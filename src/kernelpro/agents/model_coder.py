"""A language model as the coder: it writes a fresh start, improves a node or repairs one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kernelpro.agents import ranking
from kernelpro.agents.coder import Brief
from kernelpro.agents.draft import Draft, Toolkit
from kernelpro.agents.exchanges import Exchange, ModelConnection
from kernelpro.agents.prompting import Task, coder_rules, render
from kernelpro.agents.replies import NoCode, Unusable, file_in, labelled
from kernelpro.agents.toolbox import coder_tools
from kernelpro.llm.messages import Message, Request
from kernelpro.records import Candidate, Finding, Node

if TYPE_CHECKING:
    from kernelpro.llm.model import LanguageModel

MOST_LESSONS = 16
LONGEST_SUMMARY = 160
LARGER_CONTEXT = "Give the server a context of 32,768 tokens or more: OLLAMA_CONTEXT_LENGTH, --max-model-len or -c."


@dataclass(frozen=True)
class ModelCoder:
    """A reply that holds no new file becomes a candidate with no source, whose summary says why."""

    model: LanguageModel
    line: ModelConnection
    toolkit: Toolkit
    note: Callable[[Finding], None]
    has_tools: bool = True

    def write(self, brief: Brief) -> Candidate | None:
        draft = Draft(lambda: self.toolkit, self.model.name, _shown(brief))
        exchange = self.line.converse(self.model, self._request(brief, draft))
        if exchange and exchange.cause == "overflow":
            message = f"A prompt did not fit {self.model.name}, so it got one with no lessons, knowledge or tools."
            self.note(Finding("small-context", "warning", message, LARGER_CONTEXT))
            exchange = self.line.converse(self.model, self._short_request(brief))
        return self._candidate(exchange, brief, draft) if exchange else None

    def mend(self, brief: Brief, failed: Node) -> Candidate | None:
        """One more turn of the conversation that gave `failed`. None if the fault was not the model's to mend."""
        earlier = self.line.exchanges.by_id[failed.candidate.exchange or 0]
        if earlier.cause not in (None, "cut-off"):
            return None
        draft = Draft(lambda: self.toolkit, self.model.name, failed.candidate.source or _shown(brief))
        said = [replace(x, text=x.text.strip() or "(nothing)") if not x.calls else x for x in earlier.messages]
        request = replace(self._request(brief, draft), messages=(*said, Message("user", render("mend", node=failed))))
        if earlier.system != request.system:
            request = replace(self._short_request(brief), messages=request.messages)
        exchange = self.line.converse(self.model, request)
        candidate = self._candidate(exchange, brief, draft, failed.candidate.source) if exchange else None
        return candidate if candidate and (candidate.source or not failed.candidate.source) else None

    def _request(self, brief: Brief, draft: Draft) -> Request:
        is_aided = self.has_tools and self.model.has_tools and not brief.is_unaided
        return Request(
            coder_rules(self.toolkit.task, with_tools=is_aided),
            (Message("user", assignment(self.toolkit.task, brief)),),
            coder_tools(self.toolkit, brief.parent, draft if is_aided else None),
            self.model.reply_tokens,
        )

    def _short_request(self, brief: Brief) -> Request:
        """Some servers count the room kept for the reply against the context, so that shrinks too."""
        task, tokens = self.toolkit.task, max(self.model.reply_tokens // 4, min(self.model.reply_tokens, 2048))
        return Request(coder_rules(task, True), (Message("user", assignment(task, brief, True)),), (), tokens)

    def _candidate(self, exchange: Exchange, brief: Brief, draft: Draft, failed: str = "") -> Candidate:
        source, summary = _read(exchange, brief, draft.source, failed or _shown(brief))
        plan = labelled("Plan", "\n".join(x.text for x in exchange.messages if x.role == "assistant"))
        backend = self.toolkit.task.settings.backend
        return Candidate(source, summary, self.model.name, backend, exchange=exchange.id, rationale=plan)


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
    unrejected = [node for node in brief.history if node.verdict.verdict != "reject"]
    return ranking.best(ranking.accepted(unrejected) or unrejected, "time")


def _shown(brief: Brief) -> str:
    node = brief.parent or _best(brief)
    return node.candidate.source if node else ""


def _read(exchange: Exchange, brief: Brief, draft: str, given: str) -> tuple[str, str]:
    """A model that has changed its draft need not repeat it."""
    if exchange.fault and not (exchange.cause == "tool-loop" and draft != given):
        return "", exchange.fault
    try:
        source = file_in(exchange.reply, draft)
    except Unusable as reason:
        if draft == given or not isinstance(reason, NoCode):
            return "", str(reason)
        source = draft
    if same := [node.id for node in brief.history if node.candidate.source.strip() == source.strip()]:
        return "", f"the reply repeats node {same[0]}"
    action = "a fresh start" if brief.parent is None else f"a rewrite of node {brief.parent.id}"
    said = (labelled("Change", message.text) for message in exchange.messages if message.role == "assistant")
    return source, next(filter(None, said), action)[:LONGEST_SUMMARY]

"""A language model as the critic. It adds to the rules' review, and can change no verdict, time or reward."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kernelpro.agents.coder import Brief
from kernelpro.agents.critic import Critic, Review
from kernelpro.agents.exchanges import ModelConnection
from kernelpro.agents.model_coder import MOST_LESSONS
from kernelpro.agents.prompting import Task, render
from kernelpro.agents.replies import labelled
from kernelpro.llm.messages import Message, Request
from kernelpro.records import Node

if TYPE_CHECKING:
    from kernelpro.llm.model import LanguageModel

REPLY_TOKENS = 4000  # three lines, and room for a reasoning model to think first


@dataclass(frozen=True)
class ModelCritic:
    """If the model fails or says nothing usable, the rules' review stands."""

    model: LanguageModel
    line: ModelConnection
    task: Task
    rules: Critic
    moves: Mapping[str, str]  # the built-in coder's, with their descriptions

    def review(self, node: Node, brief: Brief) -> Review:
        review = self.rules.review(node, brief)
        if not node.candidate.source:
            return review
        evidence = render(
            "review",
            node=node,
            feedback=self.task.settings.feedback,
            parent=brief.parent,
            diff=changes(brief.parent, node) if brief.parent else "",
            fact=review.lesson.text,
            lessons=brief.lessons[-MOST_LESSONS:],
            guidance=brief.guidance,
            moves=self.moves if node.candidate.plan else {},
        )
        limit = min(REPLY_TOKENS, self.model.reply_tokens)
        request = Request(render("critic", task=self.task), (Message("user", evidence),), reply_tokens=limit)
        if (exchange := self.line.converse(self.model, request)) is None:
            return review
        lesson, direction, moves = (labelled(label, exchange.reply) for label in ("Lesson", "Next", "Moves"))
        chosen = [name for name in re.findall(r"[\w-]+", moves) if name in self.moves and node.candidate.plan]
        return Review(
            tuple(dict.fromkeys([*chosen, *review.moves])),
            replace(review.lesson, text=f"{review.lesson.text}. Critic: {lesson}") if lesson else review.lesson,
            direction,
            exchange.id,
        )


def changes(before: Node, after: Node) -> str:
    old, new = before.candidate.source.splitlines(), after.candidate.source.splitlines()
    return "\n".join(difflib.unified_diff(old, new, f"node {before.id}", f"node {after.id}", lineterm="", n=2))

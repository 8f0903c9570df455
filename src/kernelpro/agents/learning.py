"""One run's use of the knowledge base: advice for the coders, a record of how it went, and new entries."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from kernelpro.agents import evaluation, ranking
from kernelpro.agents.coder import NOT_JUDGED_YET, Brief, Coder
from kernelpro.agents.critic import Critic, Review
from kernelpro.agents.settings import Settings
from kernelpro.hardware import Target
from kernelpro.knowledge.admission import base_for_run
from kernelpro.knowledge.database import Base, Effect, Stored, UnusableBase
from kernelpro.knowledge.distillation import distill
from kernelpro.knowledge.embedding import sentence_model
from kernelpro.knowledge.entry import Entry
from kernelpro.knowledge.relevance import OpWords, is_relevant, mentions
from kernelpro.knowledge.retrieval import BOTH, DEPTH, NO_MODEL, TOP, Axis, Query, Retriever
from kernelpro.knowledge.symptoms import pressing, query_for
from kernelpro.knowledge.synthesis import Episode, entry_from, episodes
from kernelpro.problem import Problem
from kernelpro.records import MOVE_JOINER, Candidate, Finding, InputError, Node, Terms
from kernelpro.search.lessons import CREDIT, effect_of, track_records

if TYPE_CHECKING:
    from kernelpro.compiler import Compiler

MOST_NEW_ENTRIES = 3  # from one search
MOST_SHOWN = 3  # to a coder that reads


class Learning:
    """A base that turns out to be unusable is reported through `note`, and the run goes on without it."""

    def __init__(
        self,
        base: Base,
        problem: Problem,
        target: Target,
        terms: Terms,
        note: Callable[[Finding], None],
        axes: Sequence[Axis] = BOTH,
    ) -> None:
        self.base, self._problem, self._target, self._terms, self._note = base, problem, target, terms, note
        self._axes = axes
        self._advised: dict[tuple[int, str], int] = {}  # the entry behind each move suggested for each node
        self._shown: dict[int, list[Stored]] = {}  # the entries that a coder read with each node
        self._recorded: set[int] = set()  # nodes
        self._lock = threading.Lock()

    @cached_property
    def _retriever(self) -> Retriever:
        if not (model := sentence_model()):
            self._note(Finding("no-sentence-model", "info", NO_MODEL))
        return Retriever(self.base, model, self._axes)

    def advice(self, node: Node, moves_only: bool = False) -> list[Stored]:
        return self._search(query_for(node), moves_only) if pressing(node) else []

    def _search(self, query: Query, moves_only: bool = False, most: int = TOP) -> list[Stored]:
        try:
            with self._lock:
                hits = self._retriever.search(query, self._target, self._terms, moves_only, most)
        except UnusableBase as error:
            self._note(Finding("knowledge-unusable", "warning", str(error)))
            return []
        return [hit.stored for hit in hits]

    def recipes(self, node: Node) -> list[str]:
        """Moves for the built-in coder. A valid kernel gets only those that answer one of its findings."""
        rules, found = {finding.rule for finding in pressing(node)}, []
        for stored in self.advice(node, moves_only=True) if node.candidate.plan else ():
            if node.verdict.verdict == "reject" or rules.intersection(stored.entry.triggers.findings):
                found.append(MOVE_JOINER.join(stored.entry.moves))
                self._advised.setdefault((node.id, found[-1]), stored.id)
        return found

    def briefed(self, brief: Brief) -> Brief:
        """With the entries that suit the op, and then those that answer the parent's findings."""
        op, parent = OpWords.of(self._problem.source), brief.parent
        rules = [finding.rule for finding in pressing(parent)] if parent else []
        is_rejected = parent is not None and parent.verdict.verdict == "reject"
        by_op = [] if is_rejected else self._search(Query(str(op), ""), most=DEPTH)
        found = {stored.id: stored for stored in (*by_op, *(self.advice(parent) if parent else ()))}
        advice = [stored for stored in found.values() if is_relevant(stored.entry, op, rules, is_rejected)][:MOST_SHOWN]
        if parent:
            self._shown[parent.id] = advice
        return replace(brief, knowledge=tuple(stored.entry.as_text() for stored in advice))

    def conclude(self, nodes: Sequence[Node], compiler: Compiler, evaluator: evaluation.Evaluator) -> list[str]:
        """Record what the advice did, prune what has now proved harmful, and add what was learnt, which is named."""
        try:
            if used := self.record_uses(nodes):
                distill(self.base, among=used)
            learnt: list[Entry] = []
            for episode in episodes(nodes) if _can_be_a_check(self._problem) else ():
                entry = entry_from(episode, self._problem, self._target, self._terms)
                is_wanted = len(learnt) < MOST_NEW_ENTRIES and self._is_new(entry, episode, learnt)
                if is_wanted and _passes(episode, compiler, evaluator):
                    learnt.append(entry)
            if learnt:
                self.base.change(f"learn from {self._problem.name} on {self._target.name}", learnt, "learnt")
        except UnusableBase as error:
            self._note(Finding("knowledge-unusable", "warning", f"Nothing was learnt: {error}"))
            return []
        return [entry.name for entry in learnt]

    def record_uses(self, nodes: Sequence[Node]) -> list[int]:
        """Returns the entries that were used."""
        by_id = {node.id: node for node in nodes}
        uses = [
            (entry, _effect(by_id[node.parent], node))
            for node in nodes
            if node.parent and node.id not in self._recorded and not _rests_on_a_guess(by_id[node.parent], node)
            if not _inherits_harm(node, by_id)
            for entry in self._followed(node.parent, node.candidate)
        ]
        self._recorded.update(by_id)
        if uses:
            self.base.record_uses(uses, self._problem.name, self._target.name)
        return [entry for entry, _ in uses]

    def _followed(self, parent: int, candidate: Candidate) -> list[int]:
        """A coder that reads is shown several entries, so only those that it names share in its success or failure."""
        if candidate.plan:
            advised = self._advised.get((parent, candidate.move or ""))
            return [advised] if advised else []
        named = re.findall(r"[a-z0-9-]+", candidate.summary.lower()) if candidate.source else []
        return [stored.id for stored in self._shown.get(parent, ()) if stored.entry.name in named]

    def _is_new(self, entry: Entry, episode: Episode, learnt: list[Entry]) -> bool:
        known = [*learnt, *(stored.entry for stored in self.advice(episode.path[0], bool(entry.moves)))]
        return bool(self.base.unseen([entry])) and not any(
            other.artefact == entry.artefact and set(other.triggers.findings) >= set(entry.triggers.findings)
            for other in known
        )


def knowledge_text(settings: Settings, target: Target | None, query: str) -> str:
    """What a coder who asks is told."""
    if (base := base_for_run(settings.knowledge, lambda finding: None)) is None:
        raise InputError("there is no knowledge base: it is off, or cannot be read")
    hits = Retriever(base, model := sentence_model()).search(Query.of_text(query), target, settings.terms)
    hits = [hit for hit in hits if model or mentions(hit.stored.entry, query)]
    return "\n\n".join(hit.stored.entry.as_text() for hit in hits[:MOST_SHOWN]) or "No entry matches."


def _can_be_a_check(problem: Problem) -> bool:
    """An entry's check is a forward, with nothing but its source. A live module's op file reads a file beside it."""
    return not (problem.backward or problem.autocast) and "__file__" not in problem.source


def _rests_on_a_guess(parent: Node, node: Node) -> bool:
    """Whether a kernel is right does not depend on its time."""
    both_run = "reject" not in (parent.verdict.verdict, node.verdict.verdict)
    return both_run and (parent.has_guessed_time or node.has_guessed_time)


def _inherits_harm(node: Node, by_id: Mapping[int, Node]) -> bool:
    """Whether it is still rejected after another change had failed on the way to it. That says nothing of its own."""
    ancestor = by_id[node.parent or 0]
    while node.verdict.verdict == "reject" == ancestor.verdict.verdict and ancestor.parent:
        if ancestor.candidate.move != node.candidate.move and _effect(by_id[ancestor.parent], ancestor) == "failed":
            return True
        ancestor = by_id[ancestor.parent]
    return False


def _effect(parent: Node, node: Node) -> Effect:
    """A step that leaves a kernel rejected, but for no new reason and not for all the old ones, did no harm."""
    effect = effect_of(ranking.outcome(parent), ranking.outcome(node))
    before, after = ({finding.rule for finding in pressing(either)} for either in (parent, node))
    is_progress = effect == "failed" and parent.verdict.verdict == "reject" and after < before
    return "same" if is_progress or effect == "started" else effect


def _passes(episode: Episode, compiler: Compiler, evaluator: evaluation.Evaluator) -> bool:
    """The episode's last node passed the sandbox. Moves that make something else when taken together must pass too."""
    first, last = episode.path[0], episode.path[-1]
    made = compiler.apply(first.candidate, episode.moves, first.verdict.findings) if episode.moves else last.candidate
    if made is None or made.source == last.candidate.source or first.verdict.verdict != "reject":
        return made is not None and made.source == last.candidate.source
    return evaluation.assess_completely(evaluator, Node(0, None, made, NOT_JUDGED_YET)).verdict.verdict == "accept"


@dataclass(frozen=True)
class AdvisedCritic:
    """Puts the base's moves before the critic's own, unless they have failed in this run."""

    critic: Critic
    learning: Learning

    def review(self, node: Node, brief: Brief) -> Review:
        review = self.critic.review(node, brief)
        record = track_records([*brief.lessons, review.lesson])
        least = CREDIT["failed"] if node.verdict.verdict == "reject" else 0  # a repair may take the same moves twice
        recipes = [recipe for recipe in self.learning.recipes(node) if record.get(recipe, 0) >= least]
        return replace(review, moves=tuple(dict.fromkeys([*recipes, *review.moves])))


@dataclass(frozen=True)
class AdvisedCoder:
    """For a coder that reads: its brief carries the entries as text."""

    coder: Coder
    learning: Learning

    def write(self, brief: Brief) -> Candidate | None:
        return self.coder.write(self.learning.briefed(brief))

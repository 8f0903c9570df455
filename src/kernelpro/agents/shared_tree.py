"""A run's nodes, lessons and tree, kept in step with run.db for any number of threads."""

from __future__ import annotations

import threading
import time
from dataclasses import replace
from itertools import count

from kernelpro.agents.coder import Brief
from kernelpro.agents.ranking import accepted, outcome
from kernelpro.records import InputError, Node
from kernelpro.search.lessons import Lesson
from kernelpro.search.store import RunStore
from kernelpro.search.tree import ROOT, Tree


class SharedTree:
    def __init__(self, store: RunStore) -> None:
        self.changed = threading.Condition()  # its lock guards everything here
        self._store = store
        self._tree = Tree()
        self._nodes: dict[int, Node] = {}
        self._lessons: dict[int, Lesson] = {}
        self._reserved: set[int] = set()
        self.guidance = ""
        self.favoured_moves: tuple[str, ...] = ()
        for node, lesson in store.nodes():
            self._enter(node, lesson)
        self._began = time.monotonic() - max((node.elapsed_s for node in self.nodes), default=0.0)

    @property
    def nodes(self) -> tuple[Node, ...]:
        with self.changed:
            return tuple(self._nodes[number] for number in sorted(self._nodes))

    @property
    def in_flight(self) -> int:
        return len(self._reserved)

    def node(self, number: int) -> Node:
        if number not in self._nodes:
            raise InputError(f"this run has no node {number}")
        return self._nodes[number]

    def brief(self, parent: int) -> Brief:
        with self.changed:
            node = None if parent == ROOT else self.node(parent)
            steered = node and replace(node, moves=(*self.favoured_moves, *node.moves))
            return Brief(steered, self.nodes, tuple(self._lessons.values()), guidance=self.guidance)

    def select(self, greedy: bool) -> int | None:
        """Once a kernel is verified, a model's kernel that cannot be is not worked on further."""
        with self.changed:
            if accepted(nodes := self._nodes.values()):
                unverifiable = (x.id for x in nodes if x.verdict.verdict == "undecided" and not x.candidate.plan)
                self._tree.exhausted.update(unverifiable)
            return self._tree.select_greedily() if greedy else self._tree.select()

    def reserve(self, parent: int) -> int:
        """The number of a child that is about to be written."""
        with self.changed:
            if parent != ROOT and not self.node(parent).candidate.source:
                raise InputError(f"node {parent} holds no code, so nothing can descend from it")
            number = next(n for n in count(parent + 1) if n not in self._nodes and n not in self._reserved)
            self._reserved.add(number)
            self._tree.add(number, parent)
            return number

    def release(self, number: int) -> None:
        """Give up a reservation, unless it has become a node."""
        with self.changed:
            if number in self._reserved:
                self._reserved.remove(number)
                self._tree.drop(number)
                self.changed.notify_all()

    def exhaust(self, parent: int) -> None:
        with self.changed:
            self._tree.exhausted.add(parent)

    def reopen(self) -> None:
        """Another coder may have more to say about nodes that the last one had exhausted."""
        with self.changed:
            self._tree.exhausted.clear()

    def record(self, node: Node, lesson: Lesson) -> Node:
        """Store a finished node, or a later verdict on one."""
        with self.changed:
            if node.id not in self._nodes:
                node = replace(node, elapsed_s=time.monotonic() - self._began)
            self._store.put_node(node, lesson)
            self._enter(node, lesson)
            self.changed.notify_all()
            return node

    def _enter(self, node: Node, lesson: Lesson) -> None:
        self._reserved.discard(node.id)
        self._nodes[node.id], self._lessons[node.id] = node, lesson
        self._tree.add(node.id, node.parent or ROOT, outcome(node) if node.candidate.source else None)
        if not node.candidate.source:  # there is nothing to repair, and a provider's fault says nothing of the parent
            self._tree.drop(node.id)

"""The loop, as one LangGraph graph: select -> coder -> sandbox -> profiler -> critic -> select.

Several lanes run the graph at once over one tree. A candidate from outside enters at the sandbox.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from langgraph.graph import END, START, StateGraph

from kernelpro.agents import evaluation, ranking
from kernelpro.agents.coder import NOT_JUDGED_YET, Coder
from kernelpro.agents.critic import Critic
from kernelpro.agents.profiler import Profiler
from kernelpro.agents.settings import MOST_JOBS, Limits, Settings
from kernelpro.agents.shared_tree import SharedTree
from kernelpro.records import Candidate, Finding, Node, Verdict
from kernelpro.search.tree import ROOT

Ending = Literal["budget", "floor", "exhausted", "time-limit", "interrupted", "spend-limit", "provider-down"]

EXPLORING_SHARE = 2 / 3  # of the budget; UCT alone spreads 30 candidates too evenly to finish tuning the leader
WIND_DOWN_S = 5.0
WAKE_S = 0.25  # a Ctrl-C that comes just before a wait, or to another thread, is noticed only when the wait ends


@dataclass(frozen=True)
class Agents:
    coder: Coder
    evaluator: evaluation.Evaluator
    profiler: Profiler
    critic: Critic


class SearchState(TypedDict):
    node: int | None  # None once there is nothing to work on
    parent: int
    submitted: bool


class Search:
    """One stretch of work on a run. Once it is stopped, nothing that was in flight is recorded."""

    def __init__(
        self,
        agents: Agents,
        tree: SharedTree,
        settings: Settings,
        limits: Limits,
        on_node: Callable[[Node], None],
        on_stage: Callable[[str], None] = lambda stage: None,
    ):
        self._agents, self._tree, self._settings, self._limits = agents, tree, settings, limits
        self._on_node, self._on_stage = on_node, on_stage
        self._drafts: dict[int, Node | None] = {}  # by reserved number
        self._stopped = False
        self._failures: list[BaseException] = []
        self._lanes_running, self._ends_at_floor = 0, False
        self._graph = self._build().compile()

    def _build(self) -> StateGraph[SearchState]:
        graph = StateGraph(SearchState)
        for step in (self.select, self.coder, self.sandbox, self.profiler, self.critic):
            graph.add_node(step.__name__, step)
        graph.add_conditional_edges(START, lambda state: "sandbox" if state["submitted"] else "select")
        graph.add_conditional_edges("select", lambda state: "coder" if state["node"] else END)
        graph.add_conditional_edges("coder", lambda state: "sandbox" if state["node"] else "select")
        graph.add_edge("sandbox", "profiler")
        graph.add_edge("profiler", "critic")
        graph.add_conditional_edges("critic", lambda state: END if state["submitted"] else "select")
        return graph

    def run(self, deadline: float = math.inf, ends_at_floor: bool = False) -> Ending:
        """Search until the budget is spent, the tree is exhausted, `stop` is called or `time.monotonic()` passes."""
        lanes = self._limits.jobs or min(len(os.sched_getaffinity(0)), MOST_JOBS)
        self._lanes_running, self._ends_at_floor = lanes, ends_at_floor
        threads = [threading.Thread(target=self._lane, daemon=True) for _ in range(lanes)]
        try:
            for thread in threads:
                thread.start()
            ending = self._wait(deadline)
        finally:
            self.stop()
            self._wind_down(threads)
        if self._failures:
            raise self._failures[0]
        return ending

    def submit(self, candidate: Candidate, parent: int = ROOT) -> Node:
        with self._tree.changed:
            number = self._tree.reserve(parent)
            self._drafts[number] = Node(number, parent or None, candidate, NOT_JUDGED_YET)
        try:
            self._graph.invoke(SearchState(node=number, parent=parent, submitted=True))
        finally:
            self.stop()
        return self._tree.node(number)

    def stop(self) -> None:
        with self._tree.changed:
            if not self._stopped:
                self._stopped = True
                for number in self._drafts:
                    self._tree.release(number)
                self._tree.changed.notify_all()

    def select(self, state: SearchState) -> SearchState:
        tree, budget = self._tree, self._limits.budget
        with tree.changed:
            while not self._stopped and len(tree.nodes) < budget and not self._is_at_floor():
                spent = len(tree.nodes) + tree.in_flight
                awaits_first = 1 in self._drafts and self._drafts[1] is None  # so that the first plan is node 1
                parent = tree.select(self._is_greedy(spent)) if spent < budget and not awaits_first else None
                if parent is not None:
                    number = tree.reserve(parent)
                    self._drafts[number] = None
                    return SearchState(node=number, parent=parent, submitted=False)
                if not tree.in_flight:
                    break
                tree.changed.wait()
        return SearchState(node=None, parent=ROOT, submitted=False)

    def coder(self, state: SearchState) -> SearchState:
        number, parent = state["node"] or ROOT, state["parent"]
        self._on_stage(f"writing #{number}")
        candidate = self._agents.coder.write(self._tree.brief(parent))
        with self._tree.changed:
            if candidate and not self._stopped:
                self._drafts[number] = Node(number, parent or None, candidate, NOT_JUDGED_YET)
                self._tree.changed.notify_all()
                return state
            if not self._stopped:
                del self._drafts[number]
                self._tree.exhaust(parent)
                self._tree.release(number)
        return SearchState(node=None, parent=ROOT, submitted=False)

    def sandbox(self, state: SearchState) -> SearchState:
        node = self._draft(state)
        summary = node.candidate.summary.partition("\n")[0]
        self._on_stage(f"verifying and timing #{node.id}: {summary}")
        if not node.candidate.source:
            nothing = Finding("nothing-written", "error", node.candidate.summary)
            self._drafts[node.id] = replace(node, verdict=Verdict("reject", (nothing,), crashed=True))
        elif node.id == 1 or state["submitted"]:  # sure to be the best so far, or its author wants the whole answer
            self._drafts[node.id] = evaluation.assess_completely(self._agents.evaluator, node)
        else:
            self._drafts[node.id] = evaluation.assess(self._agents.evaluator, node, self._contends)
        return state

    def profiler(self, state: SearchState) -> SearchState:
        node = self._draft(state)
        self._drafts[node.id] = replace(node, findings=self._agents.profiler.findings(node))
        return state

    def critic(self, state: SearchState) -> SearchState:
        node = self._draft(state)
        review = self._agents.critic.review(node, self._tree.brief(state["parent"]))
        with self._tree.changed:
            if not self._stopped:
                node = replace(node, moves=review.moves, direction=review.direction, critic_exchange=review.exchange)
                node = self._tree.record(node, review.lesson)
                del self._drafts[node.id]
                self._on_node(node)
        return state

    def _draft(self, state: SearchState) -> Node:
        draft = self._drafts[state["node"] or ROOT]
        assert draft
        return draft

    def _contends(self, node: Node) -> bool:
        return not self._stopped and ranking.contends(node, self._tree.nodes, self._settings.objective)

    def _is_at_floor(self) -> bool:
        return self._ends_at_floor and any(map(ranking.is_at_floor, ranking.deliverable(self._tree.nodes)))

    def _is_greedy(self, spent: int) -> bool:
        if self._settings.search == "greedy":
            return True
        return spent >= EXPLORING_SHARE * self._limits.budget and bool(ranking.accepted(self._tree.nodes))

    def _lane(self) -> None:
        steps = 10 * self._limits.budget + 10  # five a candidate, and two for each node found to be exhausted
        try:
            self._graph.invoke(SearchState(node=None, parent=ROOT, submitted=False), {"recursion_limit": steps})
        except BaseException as error:
            if not self._stopped:  # after a stop, it is only the cancelled work complaining
                self._failures.append(error)
                self.stop()
        finally:
            with self._tree.changed:
                self._lanes_running -= 1
                self._tree.changed.notify_all()

    def _wait(self, deadline: float) -> Ending:
        with self._tree.changed:
            while self._lanes_running and not self._stopped and not self._is_at_floor():
                left = deadline - time.monotonic()
                if left <= 0 and self._tree.nodes:  # however short the limit, one candidate is seen through
                    return "time-limit"
                self._tree.changed.wait(min(left, WAKE_S) if left > 0 else WAKE_S)
            if self._is_at_floor():
                return "floor"
            if len(self._tree.nodes) >= self._limits.budget:
                return "budget"
            return "interrupted" if self._stopped else "exhausted"

    def _wind_down(self, threads: list[threading.Thread]) -> None:
        give_up = time.monotonic() + WIND_DOWN_S
        for thread in threads:
            while thread.is_alive() and time.monotonic() < give_up:
                thread.join(0.1)
                if thread.is_alive():
                    self._agents.evaluator.cancel()

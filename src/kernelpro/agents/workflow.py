"""The loop, as one LangGraph graph: select -> coder -> sandbox -> tuner -> profiler -> critic -> select.

A model's draft that fails in the sandbox goes back to the coder. Several lanes run the graph at once over one tree,
and a candidate from outside enters at the sandbox.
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
from kernelpro.agents.coder import NOT_JUDGED_YET, Brief, Coder
from kernelpro.agents.critic import Critic
from kernelpro.agents.profiler import Profiler
from kernelpro.agents.settings import MOST_JOBS, Limits, Settings
from kernelpro.agents.shared_tree import SharedTree
from kernelpro.agents.tuning import Sweep
from kernelpro.records import Candidate, Finding, Node, Verdict
from kernelpro.search.tree import ROOT

Ending = Literal["budget", "floor", "exhausted", "time-limit", "interrupted", "spend-limit", "provider-down"]

EXPLORING_SHARE = 2 / 3  # of the budget; UCT alone spreads 30 candidates too evenly to finish tuning the leader
MOST_REPAIRS = 2  # of a draft, before it becomes a node as it is
WIND_DOWN_S = 5.0
WAKE_S = 0.25  # a Ctrl-C that comes just before a wait, or to another thread, is noticed only when the wait ends


@dataclass(frozen=True)
class Agents:
    coder: Coder
    evaluator: evaluation.Evaluator
    profiler: Profiler
    critic: Critic
    mend: Callable[[Brief, Node], Candidate | None] | None = None  # a model's next turn, after its draft has failed
    first_is_unaided: bool = False


class SearchState(TypedDict, total=False):
    number: int | None  # reserved for the draft; None once there is nothing to work on
    parent: int
    draft: Node | None  # the node as far as it is known
    repairs_left: int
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
        self._is_written: dict[int, bool] = {}  # by reserved number
        self._stopped = False
        self._failures: list[BaseException] = []
        self._lanes_running, self._ends_at_floor = 0, False
        self._graph = self._build().compile()

    def _build(self) -> StateGraph[SearchState]:
        graph = StateGraph(SearchState)
        for step in (self.select, self.coder, self.sandbox, self.repair, self.tuner, self.profiler, self.critic):
            graph.add_node(step.__name__, step)
        graph.add_conditional_edges(START, lambda state: "sandbox" if state["submitted"] else "select")
        graph.add_conditional_edges("select", lambda state: "coder" if state["number"] else END)
        graph.add_conditional_edges("coder", lambda state: "sandbox" if state["draft"] else "select")
        graph.add_conditional_edges("sandbox", lambda state: "repair" if _needs_repair(state) else "tuner")
        graph.add_conditional_edges("repair", lambda state: "tuner" if _is_judged(state) else "sandbox")
        graph.add_edge("tuner", "profiler")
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
            self._is_written[number] = True
        draft = Node(number, parent or None, candidate, NOT_JUDGED_YET)
        try:
            self._graph.invoke(SearchState(number=number, parent=parent, draft=draft, repairs_left=0, submitted=True))
        finally:
            self.stop()
        return self._tree.node(number)

    def stop(self) -> None:
        with self._tree.changed:
            if not self._stopped:
                self._stopped = True
                for number in self._is_written:
                    self._tree.release(number)
                self._tree.changed.notify_all()

    def select(self, state: SearchState) -> SearchState:
        tree, budget = self._tree, self._limits.budget
        with tree.changed:
            while not self._stopped and len(tree.nodes) < budget and not self._is_at_floor():
                spent = len(tree.nodes) + tree.in_flight
                awaits_first = self._is_written.get(1) is False  # so that the first plan is node 1
                parent = tree.select(self._is_greedy(spent)) if spent < budget and not awaits_first else None
                if parent is not None:
                    number = tree.reserve(parent)
                    self._is_written[number] = False
                    repairs = MOST_REPAIRS if self._agents.mend and not self._is_unaided(number) else 0
                    return SearchState(number=number, parent=parent, draft=None, repairs_left=repairs)
                if not tree.in_flight:
                    break
                tree.changed.wait()
        return SearchState(number=None)

    def coder(self, state: SearchState) -> SearchState:
        number, parent = state["number"] or ROOT, state["parent"]
        self._on_stage(f"writing #{number}")
        candidate = self._agents.coder.write(replace(self._tree.brief(parent), is_unaided=self._is_unaided(number)))
        with self._tree.changed:
            if candidate and not self._stopped:
                self._is_written[number] = True
                self._tree.changed.notify_all()
                return SearchState(draft=Node(number, parent or None, candidate, NOT_JUDGED_YET))
            if not self._stopped:
                del self._is_written[number]
                self._tree.exhaust(parent)
                self._tree.release(number)
        return SearchState(draft=None)

    def sandbox(self, state: SearchState) -> SearchState:
        node = _draft(state)
        summary = node.candidate.summary.partition("\n")[0]
        self._on_stage(f"verifying and timing #{node.id}: {summary}")
        if not node.candidate.source:
            nothing = Finding("nothing-written", "error", node.candidate.summary)
            return SearchState(draft=replace(node, verdict=Verdict("reject", (nothing,), crashed=True)))
        if node.id == 1 or state["submitted"]:  # sure to be the best so far, or its author wants the whole answer
            return SearchState(draft=evaluation.assess_completely(self._agents.evaluator, node))
        return SearchState(draft=evaluation.assess(self._agents.evaluator, node, self._contends))

    def repair(self, state: SearchState) -> SearchState:
        node, mend = _draft(state), self._agents.mend
        self._on_stage(f"repairing #{node.id}")
        mended = mend(self._tree.brief(state["parent"]), node) if mend and not self._stopped else None
        draft = Node(node.id, node.parent, mended, NOT_JUDGED_YET) if mended else node
        return SearchState(draft=draft, repairs_left=state["repairs_left"] - 1)

    def tuner(self, state: SearchState) -> SearchState:
        node = _draft(state)
        is_wanted = node.candidate.exchange and node.verdict.verdict == "accept" and not self._is_unaided(node.id)
        if not is_wanted or state["submitted"]:
            return SearchState()
        self._on_stage(f"tuning #{node.id}")
        candidate = Sweep(self._agents.evaluator, lambda: not self._stopped).best(node.candidate)
        if candidate is node.candidate:
            return SearchState()
        tuned = evaluation.assess_completely(
            self._agents.evaluator, Node(node.id, node.parent, candidate, NOT_JUDGED_YET)
        )
        return SearchState(draft=tuned if tuned.verdict.verdict == "accept" else node)

    def profiler(self, state: SearchState) -> SearchState:
        node = _draft(state)
        is_new_best = node.verdict.verdict == "accept" and node.verdict.complete and self._contends(node)
        return SearchState(draft=self._agents.profiler.profiled(node, with_counters=is_new_best))

    def critic(self, state: SearchState) -> SearchState:
        node = _draft(state)
        review = self._agents.critic.review(node, self._tree.brief(state["parent"]))
        with self._tree.changed:
            if not self._stopped:
                node = replace(node, moves=review.moves, direction=review.direction, critic_exchange=review.exchange)
                node = self._tree.record(node, review.lesson)
                del self._is_written[node.id]
                self._on_node(node)
        return SearchState(draft=None)

    def _is_unaided(self, number: int) -> bool:
        return number == 1 and self._agents.first_is_unaided

    def _contends(self, node: Node) -> bool:
        return not self._stopped and ranking.contends(node, self._tree.nodes, self._settings.objective)

    def _is_at_floor(self) -> bool:
        return self._ends_at_floor and any(map(ranking.is_at_floor, ranking.deliverable(self._tree.nodes)))

    def _is_greedy(self, spent: int) -> bool:
        if self._settings.search == "greedy":
            return True
        return spent >= EXPLORING_SHARE * self._limits.budget and bool(ranking.accepted(self._tree.nodes))

    def _lane(self) -> None:
        steps = 20 * self._limits.budget + 10  # up to ten a candidate, and two for each node found to be exhausted
        try:
            self._graph.invoke(SearchState(submitted=False), {"recursion_limit": steps})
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


def _draft(state: SearchState) -> Node:
    draft = state["draft"]
    assert draft
    return draft


def _is_judged(state: SearchState) -> bool:
    return _draft(state).verdict is not NOT_JUDGED_YET


def _needs_repair(state: SearchState) -> bool:
    """CuTe's kernels are expected to need a GPU, and an op that is too large is not the coder's fault."""
    node = _draft(state)
    is_unverifiable = node.candidate.backend != "cute" and any(x.rule == "needs-gpu" for x in node.verdict.findings)
    return state["repairs_left"] > 0 and (node.verdict.verdict == "reject" or is_unverifiable)

"""One op's run: search, submit, stop, finish and export. Every front drives this object."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from kernelpro import compiler
from kernelpro.agents import evaluation, ranking
from kernelpro.agents.coder import Brief, BuiltInCoder, Coder
from kernelpro.agents.critic import Critic, RuleCritic, lesson_from
from kernelpro.agents.draft import Toolkit
from kernelpro.agents.exchanges import Exchanges
from kernelpro.agents.learning import AdvisedCoder, AdvisedCritic, Learning, knowledge_text
from kernelpro.agents.model_coder import ModelCoder
from kernelpro.agents.model_search import ModelSearch
from kernelpro.agents.profiler import Profiler
from kernelpro.agents.prompting import Task
from kernelpro.agents.screening import Screen
from kernelpro.agents.settings import Limits, Settings
from kernelpro.agents.shared_tree import SharedTree
from kernelpro.agents.tuning import Sweep
from kernelpro.agents.workflow import Agents, Ending, Search
from kernelpro.api import folder as folders
from kernelpro.api.compile_baseline import CompileBaseline
from kernelpro.api.live_counters import LiveCounters
from kernelpro.api.machine import find_target, this_machine
from kernelpro.api.op_files import load_candidate, load_op
from kernelpro.api.profile_worker import ProfileJob
from kernelpro.api.upgrade import upgrade
from kernelpro.hardware import Target
from kernelpro.knowledge.admission import base_for_run
from kernelpro.knowledge.database import Base
from kernelpro.llm.model import RoleModels
from kernelpro.problem import Problem, reduced_problems
from kernelpro.problem.dependencies import dependencies
from kernelpro.records import Candidate, Finding, InputError, Measurement, Node, Step, Timing
from kernelpro.report import files
from kernelpro.report.advice import closing_advice
from kernelpro.report.pages import run_page
from kernelpro.report.result import Result, conclude
from kernelpro.sandbox import Sandbox
from kernelpro.search.store import RunStore
from kernelpro.search.tree import ROOT

TUNING_SHARE = 1 / 3  # of the budget and of the time, for the constants of a start kernel


@dataclass(frozen=True)
class Progress:
    stage: str
    node: Node | None = None  # the one that has just finished
    best: Node | None = None
    candidates: int = 0


Watcher = Callable[[Progress], None]


def unwatched(progress: Progress) -> None:
    """The watcher of a run that nobody is looking at."""


class Run:
    """Made by `open_run`. `stop` and the verbs that only read may be called from any thread."""

    def __init__(
        self,
        problem: Problem,
        target: Target,
        folder: Path,
        evaluator: evaluation.Evaluator,
        built_in: compiler.Compiler,
        blank: Result,
        watch: Watcher = unwatched,
        base: Base | None = None,
    ) -> None:
        self.problem, self.target, self.folder, self.evaluator, self.compiler = (
            problem,
            target,
            folder,
            evaluator,
            built_in,
        )
        self.settings, self.watch = blank.settings, watch
        self.store = RunStore(folder / folders.DATABASE)
        upgrade(self.store)
        self.tree, self.exchanges = SharedTree(self.store), Exchanges(self.store)
        self.role_models: RoleModels | None = None  # the models that `search` uses
        self._model_search: ModelSearch | None = None
        self._live: LiveCounters | None = None
        self.profiler = Profiler(target, self.settings.feedback)
        self.critic: Critic = RuleCritic({move.name: move.answers for move in compiler.MOVES})
        self.learning = base and Learning(base, problem, target, self.settings.terms, self.note)
        if self.learning:
            self.critic = AdvisedCritic(self.critic, self.learning)
        self.compile_baseline = CompileBaseline(self.store)
        self._blank = blank
        self._start: Candidate | None = None
        self._search: Search | None = None
        self._retimed: list[Node] = []
        self._opened, self._earlier_s = time.monotonic(), max((node.elapsed_s for node in self.nodes), default=0.0)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.tree.nodes

    @cached_property
    def task(self) -> Task:
        """Only a coder that reads needs it, and with it the first stage of profiling."""
        machine, inputs = self._blank.machine, tuple[str, ...]()
        with suppress(InputError):
            inputs = self.evaluator.inputs()
        versions = ", ".join(f"{name} {at}" for name, at in machine.versions.items() if name in ("torch", "triton"))
        is_measured = self.evaluator.gpu_seconds is not None
        how = (
            f"run and timed on a {machine.gpu}"
            if is_measured
            else "run on the CPU with no GPU, and times are estimates"
        )
        described = f"Kernels are {how}. Versions: {versions}."
        return Task(
            self.problem.name, self.problem.source, self.target, self.settings, described, inputs, self._eager()
        )

    def _eager(self) -> Measurement | None:
        if self.settings.feedback != "tools":
            return None
        measured: tuple[Step, ...] = ()
        with suppress(InputError):
            measured = self._live.steps() if self._live else ()
        steps = measured or self.evaluator.reference_steps()
        timing: Timing = "measured" if measured else "estimated"
        return Measurement(timing, sum(step.time_ms for step in steps), steps=steps) if steps else None

    @property
    def toolkit(self) -> Toolkit:
        return Toolkit(self.task, self.evaluator, self.profiler, partial(knowledge_text, self.settings, self.target))

    def profile_with(self, live: LiveCounters) -> None:
        self._live, self.profiler = live, Profiler(self.target, self.settings.feedback, live)

    def best(self) -> Node | None:
        return ranking.best(ranking.deliverable(self.nodes), self.settings.objective)

    def next(self) -> Brief:
        """The node that the search would work on now, for a coder outside it."""
        self.tree.reopen()
        brief = self.tree.brief(self.tree.select(greedy=self.settings.search == "greedy") or ROOT)
        return self.learning.briefed(brief) if self.learning else brief

    def submit(self, candidate: Candidate, parent: int | None = None) -> Node:
        """Verify, time, profile and store anyone's candidate."""
        return self._new_search(Limits(), None, self.critic).submit(candidate, parent or ROOT)

    def start_from(self, candidate: Candidate) -> None:
        """The user's own kernel: a seed, and a baseline if it is right."""
        node = next((node for node in self.nodes if node.candidate.source == candidate.source), None)
        verdict = self.verified((node or self.submit(candidate)).id).verdict
        if verdict.verdict == "accept":
            self._start = candidate
            return
        reason = next((f"{f.rule}: {f.message}" for f in verdict.findings if f.severity == "error"), verdict.verdict)
        self.note(Finding("start-not-accepted", "warning", f"{candidate.summary} is not a baseline ({reason})"))

    def tune_start(self, budget: int, deadline: float = math.inf) -> None:
        """Sweep the constants of the user's own kernel. Each improvement is a node, until there are `budget`."""
        own = [node for node in ranking.deliverable(self.nodes) if node.candidate.coder == "user"]
        if not (self._start and (node := ranking.best(own, "time"))):
            return
        self._announce("tuning the start kernel")
        self._blank = replace(self._blank, ending=None)
        sweep = Sweep(self.evaluator, lambda: not ending())

        def ending() -> str | None:
            limit = "budget" if len(self.nodes) >= budget else "time-limit" if time.monotonic() > deadline else None
            return self._blank.ending or limit

        for better in sweep.improvements(node.candidate):
            known = (other for other in self.nodes if other.candidate.source == better.source)
            node = next(known, None) or self.submit(better, node.id)
        self._blank = replace(self._blank, ending=ending() or "exhausted")

    def search(self, limits: Limits, coder: Coder | None = None, deadline: float = math.inf) -> Ending:
        """Grow the tree, by default with the run's own coders. `deadline` is a `time.monotonic()` value."""
        deadline = min(deadline, time.monotonic() + (limits.time_limit_s or math.inf))
        ending: Ending = "interrupted"
        try:
            now = time.monotonic()
            self.tune_start(math.ceil(TUNING_SHARE * limits.budget), now + TUNING_SHARE * (deadline - now))
            if self.role_models and (self.role_models.coder or self.role_models.critic) and not coder:
                self._model_search = ModelSearch(self.role_models, self.toolkit, self.exchanges, self.note)
                moves = {move.name: move.description for move in compiler.MOVES}
                ending = self._model_search.work(self._stretch, limits, self.critic, moves, deadline)
            else:
                ending = self._stretch(limits, coder, self.critic, deadline)
        finally:
            self._blank = replace(self._blank, ending=ending)
        return ending

    def stop(self) -> None:
        """End the search in progress. What has finished is kept, and `search` may be called again."""
        self._blank = replace(self._blank, ending="interrupted")
        if self._model_search:
            self._model_search.stop()
        if self._search:
            self._search.stop()

    def note(self, finding: Finding) -> None:
        """Add to the result something that concerns the run and no one node."""
        if finding not in self._blank.findings:
            self._blank = replace(self._blank, findings=(*self._blank.findings, finding))

    @property
    def notes(self) -> tuple[Finding, ...]:
        return self._blank.findings

    def verified(self, number: int) -> Node:
        """The node, after every check if it has passed only the cheap ones."""
        if ranking.is_outdated(node := self.tree.node(number)):
            return self._generated_again(node)
        if node.verdict.verdict == "accept" and not node.verdict.complete:
            self._amend(evaluation.verified_completely(self.evaluator, node))
        return self.tree.node(number)

    def _generated_again(self, node: Node) -> Node:
        """From its plan, or from the first one if that is no longer valid."""
        candidate = self.compiler.from_plan(node.candidate.plan) or next(iter(self.compiler.seeds()), None)
        if candidate is None:
            raise InputError(f"an older compiler wrote node {node.id}, and this one has no kernel for the op")
        current = [other for other in self.nodes if not ranking.is_outdated(other)]
        same = next((other for other in current if other.candidate.source == candidate.source), None)
        return same or self.submit(replace(candidate, summary=f"node {node.id}, generated again"), node.id)

    def check_again(self) -> None:
        """After an upgrade, no stored kernel counts as verified. Get the best one verified by today's checks."""
        if self.best():
            return
        if outdated := ranking.best(filter(ranking.is_outdated, self.nodes), self.settings.objective):
            self._announce("generating the best kernel again")
            with suppress(InputError):
                self._generated_again(outdated)
        while (node := ranking.best(self._contenders(), self.settings.objective)) and not node.verdict.complete:
            self.verified(node.id)

    def confirm(self) -> None:
        """Time the winner again, with the final checks. If it fails them, the next in line gets the same."""
        self._announce("confirming the best")
        confirmed: dict[int, Node] = {}
        while waiting := [node for node in self._leaders(self._contenders()) if node.id not in confirmed]:
            node = waiting[0]
            if not node.verdict.complete:
                self._amend(evaluation.verified_completely(self.evaluator, node))
            elif not _is_measured(node):
                confirmed[node.id] = node
            elif (again := evaluation.timed(self.evaluator, node, self._start, final=True)).verdict.verdict == "reject":
                self._amend(again)
            else:
                confirmed[node.id] = again
        self._retimed = [confirmed[node.id] for node in self._leaders(self._contenders())]
        if self.compile_baseline.is_pending and self._retimed:
            self._announce("estimating torch.compile")
            self.compile_baseline.wait()
        if self.learning and (began_with := self._blank.knowledge):
            learnt = self.learning.conclude(self.nodes, self.compiler, self.evaluator)
            self._blank = replace(self._blank, knowledge=replace(began_with, learnt=(*began_with.learnt, *learnt)))

    def result(self) -> Result:
        finalists = self._leaders(ranking.deliverable(self.nodes))
        is_current = bool(finalists) and [node.id for node in finalists] == [node.id for node in self._retimed]
        finalists = [self._beside_start(node) for node in (self._retimed if is_current else finalists)]
        seconds = self._earlier_s + time.monotonic() - self._opened
        blank = replace(self._blank, seconds=seconds, retimed=is_current and _is_measured(finalists[0]))
        blank = replace(blank, usage=self.exchanges.usage(), gpu_seconds=self.evaluator.gpu_seconds)
        result = self.compile_baseline.added_to(conclude(blank, self.nodes, finalists))
        if result.time_ms is None or result.node is None or self.settings.tunes_only:
            return result
        weights_only = self.compiler.weights_only(self.tree.node(result.node).candidate)
        return replace(result, advice=tuple(closing_advice(result, weights_only, self.compiler.library_calls)))

    def export(self) -> Result:
        """Write the best kernel so far, result.json and report.html."""
        result = self._save_best()
        page = run_page(result, self.nodes, self.tree.brief(ROOT).lessons, self.target, self.exchanges.by_id)
        files.write_text(self.folder / folders.REPORT, page)
        return result

    def _save_best(self) -> Result:
        result = self.result()
        wanted = {"undecided": folders.UNVERIFIED, "failed": None, "unchanged": None}.get(result.status, folders.KERNEL)
        ours = [node.candidate.source for node in self.nodes]
        for name in (folders.KERNEL, folders.UNVERIFIED):
            source = self.tree.node(result.node).candidate.source if name == wanted and result.node else None
            if (given := folders.deliver(self.folder, name, source, ours)) != name:
                outcome = f" This run's kernel is in {given}." if source else ""
                message = f"{name} has been edited, so it was left as it is, and is not verified.{outcome}"
                edited = Finding("kernel-edited", "warning", message, "To have it verified, run `kernelpro check`.")
                kernel_file = given if name == folders.KERNEL else result.kernel_file
                result = replace(result, kernel_file=kernel_file, findings=(edited, *result.findings))
        self.store.put_fact("result", result)
        files.write_json(self.folder / folders.RESULT, result)
        return result

    def _stretch(self, limits: Limits, coder: Coder | None, critic: Critic, deadline: float) -> Ending:
        self.tree.reopen()
        self._search = self._new_search(limits, coder, critic)
        self._announce("searching")
        # Another coder may find an algorithm with a lower floor, and whoever raises the budget wants more.
        may_end_early = coder is None and self.settings.objective == "time"
        ends_at_floor = may_end_early and folders.floor_budget(self.store) in (0, limits.budget)
        if (ending := self._search.run(deadline, ends_at_floor)) == "floor":
            self.store.put_fact(folders.FLOOR_BUDGET, limits.budget)
        return ending

    def _new_search(self, limits: Limits, coder: Coder | None, critic: Critic) -> Search:
        self._blank = replace(self._blank, ending=None)
        mend = coder.mend if isinstance(coder, ModelCoder) else None
        is_alone = bool(mend and self.role_models and self.role_models.alone)
        coder = AdvisedCoder(coder, self.learning) if coder and self.learning else coder
        is_measured = self.evaluator.gpu_seconds is not None
        screen = Screen(self.compiler, self.evaluator.estimates, limits.budget, is_measured)
        built_in = BuiltInCoder(self.compiler, self.note, None if self.target.simulated else screen)
        agents = Agents(coder or built_in, self.evaluator, self.profiler, critic, mend, is_alone)
        return Search(agents, self.tree, self.settings, limits, self._on_node, self._announce)

    def _on_node(self, node: Node) -> None:
        if node == self.best():
            self._save_best()  # so that even a killed run leaves its best kernel
        self._announce("searching", node)

    def _announce(self, stage: str, node: Node | None = None) -> None:
        self.watch(Progress(stage, node, self.best(), len(self.nodes)))

    def _contenders(self) -> list[Node]:
        nodes, objective = self.nodes, self.settings.objective
        return [n for n in ranking.accepted(nodes) if n.verdict.complete or ranking.contends(n, nodes, objective)]

    def _leaders(self, nodes: list[Node]) -> list[Node]:
        """The one to deliver and, if the objective makes that another, the fastest."""
        leaders = (ranking.best(nodes, self.settings.objective), ranking.best(nodes, "time"))
        return list({node.id: node for node in leaders if node}.values())

    def _amend(self, node: Node) -> None:
        self.tree.record(node, lesson_from(node, self.tree.node(node.parent) if node.parent else None))

    def _beside_start(self, node: Node) -> Node:
        """Unless the two were timed together, the start kernel's time is that of its own node."""
        source = self._start and self._start.source
        start = next((other.measurement for other in self.nodes if other.candidate.source == source), None)
        if not (start and node.measurement) or "start" in node.measurement.baselines_ms:
            return node
        baselines_ms = {**node.measurement.baselines_ms, "start": start.time_ms}
        return replace(node, measurement=replace(node.measurement, baselines_ms=baselines_ms))


def _is_measured(node: Node) -> bool:
    return node.measurement is not None and node.measurement.timing == "measured"


@contextmanager
def open_run(
    op: str | Path,
    settings: Settings | None = None,
    out: str | Path | None = None,
    start: str | Path | None = None,
    watch: Watcher = unwatched,
    unconfined: bool = False,
) -> Iterator[Run]:
    """Begin a run in `out`, or resume the one there. Nothing is written until the op is known to run."""
    watch(Progress("loading the op"))
    settings = settings or Settings()
    machine, target = this_machine(), find_target(settings.target)
    settings = replace(settings, target=target.name)
    problem = load_op(op, settings.sizes, settings.backward, settings.autocast)
    seed = load_candidate(start) if start else None
    start_digest = hashlib.sha256(seed.source.encode()).hexdigest() if seed else None
    identity = folders.Identity(
        problem.name, problem.digest, start_digest, machine.gpu, settings, str(problem.path.parent)
    )
    folder = Path(out) if out else folders.default_folder(identity)
    notes: list[Finding] = []
    base = base_for_run(settings.knowledge, notes.append)
    with folders.claimed(folder, identity) as scratch, _explaining_full_disk(folder):
        reduced = reduced_problems(problem)
        watch(Progress("running the op in PyTorch and capturing its graph"))
        wishes = {"with_energy": settings.objective == "energy", "unconfined": unconfined}
        with (
            ThreadPoolExecutor(1) as pool,
            Sandbox(problem, reduced, target, settings.terms, scratch, **wishes) as evaluator,
        ):
            examination = pool.submit(evaluator.examine)
            built_in = compiler.Compiler(problem, reduced, target, settings.terms, settings.backend)
            own_notes = () if settings.tunes_only else built_in.notes
            blank = Result(
                problem.name,
                "unchanged",
                library_calls=built_in.library_calls,
                findings=(*examination.result(), *own_notes, *notes),
                settings=settings,
                machine=machine,
                knowledge=base.described() if base else None,
                simulated=target.simulated,
            )
            run = Run(problem, target, folder, evaluator, built_in, blank, watch, base)
            run.store.put_fact("identity", identity)
            run.compile_baseline = CompileBaseline(run.store, evaluator.estimate_compile)
            run.store.put_fact("op", problem.source)
            run.store.put_fact(folders.DEPENDENCIES, dependencies(problem, evaluator.files_read(), folder))
            if evaluator.gpu_seconds is not None:
                run.profile_with(
                    LiveCounters(ProfileJob(problem, None, target, settings.precision), evaluator.alone, run.note)
                )
            run.check_again()
            if seed:
                run.start_from(seed)
            yield run


@contextmanager
def _explaining_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in files.NO_ROOM:
            raise files.cannot_write(folder, error) from None
        raise

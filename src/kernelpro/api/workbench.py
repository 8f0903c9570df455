"""The verbs of the chat and the MCP server. Each returns text, and its docstring is what a model reads of it."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from kernelpro import compiler
from kernelpro.agents.draft import LONGEST_SOURCE, Draft
from kernelpro.agents.learning import knowledge_text
from kernelpro.agents.model_coder import assignment
from kernelpro.agents.model_critic import changes
from kernelpro.agents.prompting import coder_rules, fenced, render
from kernelpro.agents.replies import completed
from kernelpro.agents.settings import Limits, Settings
from kernelpro.agents.toolbox import cutlass_tools, requested_findings
from kernelpro.api.op_files import load_candidate
from kernelpro.api.profile import profile
from kernelpro.api.run import Run, Watcher, open_run, unwatched
from kernelpro.llm.model import RoleModels
from kernelpro.problem.blame import first_line
from kernelpro.records import Candidate, InputError, Language, Node, Precision
from kernelpro.report import files, wording
from kernelpro.sandbox import require_confinement

LONGEST_WAIT_S = 3600
NODES_LISTED = 40

Verb = Callable[..., str]


@dataclass(frozen=True)
class Opening:
    """All that is needed to open the same run again."""

    op: str
    settings: Settings
    out: str | None = None


class Workbench:
    """One open run at a time, searched in the background. Bad arguments raise `InputError`."""

    def __init__(
        self,
        defaults: Settings,
        author: str,
        role_models: RoleModels | None = None,
        watch: Watcher = unwatched,
        on_search_end: Callable[[str], None] | None = None,
        unconfined: bool = False,
    ) -> None:
        self._defaults, self._author, self._role_models = defaults, author, role_models
        self._watch, self._on_search_end = watch, on_search_end
        self._unconfined = unconfined
        self.opening: Opening | None = None
        self._run: Run | None = None
        self._resources, self._lock = ExitStack(), threading.RLock()
        self._idle, self._last_search = threading.Event(), ""
        self._idle.set()
        self.draft = Draft(lambda: self.run.toolkit, author)
        self._submissions: dict[str, threading.Lock] = {}  # by source; held while it is checked

    @property
    def run(self) -> Run:
        if self._run is None:
            raise InputError("no op is open yet: open one first")
        return self._run

    @property
    def is_searching(self) -> bool:
        return not self._idle.is_set()

    def verbs(self) -> list[Verb]:
        return [
            *(self.open_problem, self.status, self.show_node, self.profile, self.compare_nodes),
            *(self.start_search, self.steer, self.wait_for_search, self.stop_search, self.apply_moves),
            *(self.next_node, self.start_draft, *self.draft.tools()),
            *(self.submit_candidate, self.search_knowledge, self.export),
            *cutlass_tools(lambda: self._run.target if self._run else None),
        ]

    def open(self, opening: Opening) -> None:
        """If another op cannot be opened, the one that was open stays so."""
        with self._lock:
            self._refuse_while_searching()
            if self.opening and self.opening == replace(opening, out=opening.out or self.opening.out):
                self.close()  # to free its folder: the file is read again, since it may have changed
            with ExitStack() as resources:
                opened = open_run(opening.op, opening.settings, opening.out, None, self._watch, self._unconfined)
                run = resources.enter_context(opened)
                self.close()
                self._resources = resources.pop_all()
            run.role_models = self._role_models
            self._run, self.opening = run, replace(opening, out=str(run.folder))

    def close(self) -> None:
        if self._run:
            self.stop_search()
        self._run, self.opening, self._last_search = None, None, ""
        self.draft.source, self._submissions = "", {}
        self._resources.close()

    def cancel(self) -> None:
        """End the checks that a verb is waiting for. While a search runs they go on, since it has the same workers."""
        if self._run and not self.is_searching:
            self._run.evaluator.cancel()

    def open_problem(
        self,
        op: str,
        out: str | None = None,
        target: str | None = None,
        backend: Language | None = None,
        precision: Precision | None = None,
        sizes: dict[str, int | float | str] | None = None,
    ) -> str:
        """Open an op file, or resume its run, and get the op, the chip and the rules for a candidate.

        The file defines Model (or one function) and get_inputs(). `out` is the run's folder, `target` a chip such as
        h100, and `sizes` replaces sizes that the file assigns.
        """
        settings = replace(
            self._defaults,
            target=target or self._defaults.target,
            backend=backend or self._defaults.backend,
            precision=precision or self._defaults.precision,
            sizes={name: str(value) for name, value in (sizes or {}).items()},
        )
        self.open(Opening(op, settings, out))
        return f"{coder_rules(self.run.task, with_answer=False)}\n\n# The run\n{self.status()}"

    def status(self) -> str:
        """The open run: its best kernel, its nodes and whether a search is going on."""
        run = self.run
        nodes, best = run.nodes, run.best()
        listed = [node for node in nodes if node is best or node.id > nodes[-1].id - NODES_LISTED]
        search = "A search is running." if self.is_searching else self._last_search
        return render("status", run=run, result=run.result(), best=best, nodes=listed, search=search)

    def show_node(self, node: int, code: bool = True) -> str:
        """A node's verdict, time, findings and code."""
        shown = self.run.tree.node(node)
        listing = f"\n{fenced(shown.candidate.source)}" if code and shown.candidate.source else ""
        return self._described(shown) + listing

    def profile(self, node: int | None = None, tools: list[str] | None = None) -> str:
        """Why a node is slow or, with no node, why the PyTorch op is. `tools` picks some of the profiling tools."""
        run = self.run
        if node is not None:
            return requested_findings(run.tree.node(node), run.target, tools)
        settings = run.settings
        found = profile(run.problem.path, target=settings.target, precision=settings.precision, sizes=settings.sizes)
        return render("profile", name=run.problem.name, profile=found)

    def compare_nodes(self, first: int, second: int) -> str:
        """Two nodes' times and findings, and the difference between their code."""
        a, b = self.run.tree.node(first), self.run.tree.node(second)
        parts = [self._described(a), self._described(b)]
        if a.measurement and b.measurement and a.measurement.timing == b.measurement.timing and a.measurement.time_ms:
            ratio = b.measurement.time_ms / a.measurement.time_ms
            parts.append(f"Node {b.id} takes {ratio:.3f} times as long as node {a.id} ({a.measurement.timing}).")
        difference = changes(a, b)
        return "\n\n".join([*parts, fenced(difference, "diff") if difference else "Their code is the same."])

    def start_search(self, candidates: int = 10) -> str:
        """Try up to this many more candidates, in the background."""
        if candidates < 1:
            raise InputError(f"a search needs at least 1 candidate, not {candidates}")
        with self._lock:
            self._refuse_while_searching()
            if self._role_models and self._role_models.coder and not self._unconfined:
                require_confinement()  # before anything is paid for
            limits = Limits(len(self.run.nodes) + candidates)
            self._idle.clear()
            threading.Thread(target=self._search, args=(self.run, limits), daemon=True).start()
        return f"Searching for up to {candidates} more candidates."

    def steer(self, guidance: str = "") -> str:
        """Guide the search from now on; no text clears it. The built-in coder heeds only names of its moves."""
        tree, names = self.run.tree, {move.name for move in compiler.MOVES}
        moves = tuple(word for word in re.findall(r"[\w-]+", guidance.lower()) if word in names)
        tree.guidance, tree.favoured_moves = guidance.strip(), moves
        if not tree.guidance:
            return "The guidance is cleared."
        if moves:
            return f"Noted. The built-in coder will try these first: {', '.join(moves)}."
        return f"Noted for coders that read. The built-in coder heeds only these names:\n{_moves()}"

    def wait_for_search(self, seconds: float = 50) -> str:
        """Wait until the search ends, or for this long, and give the status."""
        self._idle.wait(min(seconds, LONGEST_WAIT_S) if seconds > 0 else 0)
        return self.status()

    def stop_search(self) -> str:
        """Stop the search. Every finished candidate is kept."""
        run, was_searching = self.run, self.is_searching
        while self.is_searching:  # again and again, since it may only be starting, or already confirming
            run.stop()
            run.evaluator.cancel()
            self._idle.wait(0.2)
        return self._last_search if was_searching else "No search is running."

    def apply_moves(self, node: int, moves: list[str]) -> str:
        """Have the built-in coder change one of its own nodes by the named moves, and judge the result."""
        run = self.run
        parent = run.tree.node(node)
        if not moves or not set(moves) <= {move.name for move in compiler.MOVES}:
            raise InputError(f"choose the moves from:\n{_moves()}")
        if parent.candidate.plan is None:
            raise InputError(f"the built-in coder did not write node {node}, so its moves do not apply")
        with self._lock:
            self._refuse_while_searching()
            candidate = run.compiler.apply(parent.candidate, moves)
        return self._judged(candidate, node) if candidate else f"These moves change nothing in node {node}."

    def next_node(self) -> str:
        """The node most worth working on, with its code, its findings, the search's memory and relevant knowledge."""
        brief = self.run.next()
        parent = f"parent={brief.parent.id}" if brief.parent else "no parent"
        start = f"To edit it, call start_draft with node={brief.parent.id}. " if brief.parent else ""
        return f"{assignment(self.run.task, brief)}\n\n{start}State your plan first. Submit with {parent}."

    def start_draft(self, node: int | None = None, path: str | None = None) -> str:
        """Make a node's code, or a file's, the draft, so that it can be edited and tested without retyping it."""
        if (node is None) == (path is None):
            raise InputError("give either a node or a path")
        self.draft.write_draft((load_candidate(path) if path else self.run.tree.node(node or 0).candidate).source)
        return f"The draft is now {path or f'node {node}'}."

    def submit_candidate(
        self, source: str | None = None, path: str | None = None, parent: int | None = None, summary: str = ""
    ) -> str:
        """Verify, time and profile a file as a new node. It is `source`, the one at `path`, or else the draft.

        `parent` is the node that it improves or repairs, and `summary` the change in one line.
        """
        source = source if source and source.strip() else None
        if (path and source) or not (path or source or self.draft.source):
            raise InputError("give the candidate either as source or by its path, or write a draft")
        given = load_candidate(path) if path else Candidate(source or self.draft.source)
        if len(given.source) > LONGEST_SOURCE:
            raise InputError(f"the candidate has {len(given.source):,} characters; the limit is {LONGEST_SOURCE:,}")
        summary = " ".join(summary.split()) or given.summary or "submitted"
        whole = completed(given.source, self.run.tree.node(parent).candidate.source if parent else self.draft.source)
        return self._judged(Candidate(whole, summary, self._author, self.run.settings.backend), parent)

    def search_knowledge(self, query: str) -> str:
        """Search the knowledge base of hardware constraints and code patterns, by API name or by bottleneck."""
        settings, target = (self._run.settings, self._run.target) if self._run else (self._defaults, None)
        return knowledge_text(settings, target, query)

    def export(self, node: int | None = None, path: str | None = None) -> str:
        """Write the best verified kernel with its report or, given `node`, that one. `path` is a new file for it."""
        run, lines = self.run, []
        if node is None:
            if not self.is_searching:
                run.confirm()
            result = run.export()
            lines.append(f"{result.status}: {wording.explain_status(result)}")
            if result.verified_on is None or result.node is None:
                return f"{lines[0]} No kernel was exported."
            node, path = result.node, path or str(run.folder / result.kernel_file)
        chosen = run.verified(node)
        node = chosen.id
        if chosen.verdict.verdict != "accept" or not chosen.verdict.verified_on:
            raise InputError(f"only a verified kernel is exported.\n{self._described(chosen)}")
        file = Path(path).expanduser() if path else run.folder / f"node_{node}.py"
        with files.writing(file):
            if file.exists() and file.read_bytes() != chosen.candidate.source.encode(errors="backslashreplace"):
                raise InputError(f"{file} exists, and was left as it is: give another path")
        files.write_text(file, chosen.candidate.source)
        lines += [f"Wrote node {node} to {file.absolute()}.", self._described(replace(chosen, findings=()))]
        return "\n".join([*lines, wording.explain_verification(chosen.verdict)])

    def _judged(self, candidate: Candidate, parent: int | None) -> str:
        run = self.run
        with self._submissions.setdefault(candidate.source, threading.Lock()):  # a client that timed out asks again
            if same := [node for node in run.nodes if node.candidate.source == candidate.source]:
                return f"That is already in the tree.\n{self._described(same[0])}"
            try:
                node = run.submit(candidate, parent)
            except CancelledError:
                raise InputError("the checks were stopped: submit it again") from None
        return self._described(node) + ("\nIt is the best so far." if node == run.best() else "")

    def _described(self, node: Node) -> str:
        return render("node", node=node, feedback=self.run.settings.feedback)

    def _refuse_while_searching(self) -> None:
        if self.is_searching:
            raise InputError("a search is running: wait for it, or stop it")

    def _search(self, run: Run, limits: Limits) -> None:
        try:
            ending = run.search(limits)
            if ending != "interrupted":
                run.confirm()
            outcome = f"The search ended{wording.EARLY_ENDINGS.get(ending, '')}."
            outcome += " The coder has nothing more to try." * (ending == "exhausted")
            run.export()
        except CancelledError:
            outcome = "The search ended, interrupted."
        except Exception as error:  # the session outlives it, and this thread has no caller to tell
            outcome = f"The search failed: {error if isinstance(error, InputError) else first_line(error)}"
        self._last_search = outcome
        try:
            if self._on_search_end:
                self._on_search_end(outcome)
        finally:
            self._idle.set()


def _moves() -> str:
    return "\n".join(f"- {move.name}: {move.description}" for move in compiler.MOVES)

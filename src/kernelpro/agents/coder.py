"""What a coder is, and the built-in one."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from kernelpro.agents.screening import Screen
from kernelpro.problem.blame import first_line
from kernelpro.records import Candidate, Finding, Node, Verdict
from kernelpro.search.lessons import Lesson

if TYPE_CHECKING:
    from kernelpro.compiler import Compiler

NOT_JUDGED_YET = Verdict("undecided", complete=False)


@dataclass(frozen=True)
class Brief:
    """All that a coder is told."""

    parent: Node | None  # to improve, or to repair if it was rejected; None asks for a fresh start
    history: tuple[Node, ...]
    lessons: tuple[Lesson, ...]
    knowledge: tuple[str, ...] = ()  # entries of the base that fit the parent, as text
    guidance: str = ""  # from the user, who is steering
    is_unaided: bool = False  # a first attempt by which models are compared: no tools, no second turn, no tuning


class Coder(Protocol):
    def write(self, brief: Brief) -> Candidate | None:
        """A new candidate, or None if this parent has no more to give. Several threads may call at once."""


class BuiltInCoder:
    """The compiler, for one search: its seeds under the root, and its moves under every node that has a plan."""

    def __init__(self, compiler: Compiler, note: Callable[[Finding], None], screen: Screen | None = None) -> None:
        self._compiler, self._note, self._screen = compiler, note, screen
        self._written: list[Node] = []
        self._lock = threading.Lock()

    def write(self, brief: Brief) -> Candidate | None:
        candidate = self._next(brief)
        while candidate and brief.parent and self._screen and self._screen.drops(candidate, brief.parent):
            candidate = self._next(brief)
        return candidate

    def _next(self, brief: Brief) -> Candidate | None:
        with self._lock:
            finished = {node.candidate for node in brief.history}
            history = [*brief.history, *(node for node in self._written if node.candidate not in finished)]
            try:
                candidate = self._derive(brief.parent, history)
            except CancelledError:
                raise
            except Exception as error:  # a fault in one move must not cost the kernels found so far
                self._note(Finding("coder-fault", "warning", f"the built-in coder raised {first_line(error)}"))
                return None
            if candidate:
                parent = brief.parent.id if brief.parent else None
                self._written.append(Node(-1 - len(self._written), parent, candidate, NOT_JUDGED_YET))
            return candidate

    @cached_property
    def _seeds(self) -> list[Candidate]:
        return self._compiler.seeds()

    def _derive(self, parent: Node | None, history: list[Node]) -> Candidate | None:
        if parent is None:
            tried = {node.candidate.source for node in history}
            seeds = self._screen.starts(history) if self._screen else self._seeds
            return next((seed for seed in seeds if seed.source not in tried), None)
        if self._screen and self._screen.is_outrun(parent, history):
            return None
        return self._compiler.expand(parent, history) if parent.candidate.plan else None

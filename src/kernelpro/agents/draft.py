"""A file that a coder is still working on, with the tools to test and inspect it. A model reads the docstrings."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelpro.agents import evaluation
from kernelpro.agents.coder import NOT_JUDGED_YET
from kernelpro.agents.profiler import Profiler
from kernelpro.agents.prompting import Task, fenced, finding_line, render
from kernelpro.agents.replies import Unusable, completed, with_edits
from kernelpro.agents.tuning import Sweep
from kernelpro.records import Candidate, InputError, Listing, Node
from kernelpro.tuner.constants import constants_in

LONGEST_SOURCE = 1 << 20  # characters
LINES_SHOWN = 200


@dataclass(frozen=True)
class Toolkit:
    """What the tools need of a run."""

    task: Task
    evaluator: evaluation.Evaluator
    profiler: Profiler
    search_knowledge: Callable[[str], str]


class Draft:
    """Nothing that is done to it makes a node, or spends the budget."""

    def __init__(self, toolkit: Callable[[], Toolkit], author: str, source: str = "") -> None:
        self._toolkit, self._author, self.source = toolkit, author, source

    def tools(self) -> list[Callable[..., str]]:
        return [
            *(self.write_draft, self.edit_draft, self.quick_test, self.compile_draft),
            *(self.show_compiled, self.profile_draft, self.sweep_draft),
        ]

    @property
    def candidate(self) -> Candidate:
        if not self.source:
            raise InputError("there is no draft yet: write one first")
        return Candidate(self.source, "the draft", self._author, self._toolkit().task.settings.backend)

    def write_draft(self, source: str) -> str:
        """Replace the draft with a whole file. The other draft tools work on it, and cost no candidate."""
        if len(source) > LONGEST_SOURCE:
            raise InputError(f"the file has {len(source):,} characters; the limit is {LONGEST_SOURCE:,}")
        self.source = completed(source, self.source)
        return "The draft is written."

    def edit_draft(self, old: str, new: str) -> str:
        """Replace the text `old`, which must occur exactly once in the draft, with `new`."""
        try:
            self.source = with_edits(
                self.candidate.source, [(f"{old.rstrip(chr(10))}\n", new and f"{new.rstrip(chr(10))}\n")]
            )
        except Unusable as reason:
            raise InputError(str(reason)) from None
        return "The draft is edited."

    def quick_test(self, every_check: bool = False) -> str:
        """Run the draft against the op at one small size, in seconds, and name the first wrong element.

        `every_check` adds the long sizes that cross tiles, and all else that a submission gets.
        """
        verdict = self._toolkit().evaluator.verify(self.candidate, complete=every_check)
        passes = "It passes every check." if every_check else "It passes the cheap checks. They try one small size."
        said = {"accept": passes, "reject": "It fails.", "undecided": "It cannot be verified."}
        return "\n".join([said[verdict.verdict], *map(finding_line, verdict.findings)])

    def compile_draft(self) -> str:
        """Only compile the draft, at full size: errors, and each kernel's registers, spills and estimated time."""
        measurement, findings = self._toolkit().evaluator.estimate(self.candidate)
        return render("compiled", measurement=measurement, findings=findings)

    def show_compiled(self, kind: Listing = "sass", kernel: str = "", containing: str = "", first_line: int = 1) -> str:
        """The draft's machine code, PTX or Triton GPU IR. `kernel` picks one; `containing` keeps only such lines."""
        listings = self._toolkit().evaluator.listings(self.candidate, kind)
        if (name := kernel or next(iter(listings), "")) not in listings:
            raise InputError(f"there is no such code; the kernels that have it are: {', '.join(listings) or 'none'}")
        lines = [re.sub(r"\s+", " ", line).strip() for line in listings[name].splitlines()]
        kept = [f"{n} {line}" for n, line in enumerate(lines, 1) if n >= first_line and line and containing in line]
        more = f"\n{len(kept) - LINES_SHOWN} more lines: give first_line or containing." * (len(kept) > LINES_SHOWN)
        others = f" The other kernels: {', '.join(x for x in listings if x != name)}." * (len(listings) > 1)
        return f"{name}, {len(lines)} lines.{others}\n{fenced(chr(10).join(kept[:LINES_SHOWN]), '')}{more}"

    def profile_draft(self) -> str:
        """Test the draft, time it, and say what holds it back. With a GPU this reads its hardware counters."""
        toolkit = self._toolkit()
        node = evaluation.assess(toolkit.evaluator, Node(0, None, self.candidate, NOT_JUDGED_YET), lambda node: True)
        return render("node", node=toolkit.profiler.profiled(node, True), feedback=toolkit.task.settings.feedback)

    def sweep_draft(self) -> str:
        """Search the draft's block sizes, warps and stages under the verifier, and keep the best in the draft."""
        evaluator = self._toolkit().evaluator
        if not constants_in(self.candidate.source):
            return "There is nothing to sweep: only the constants of Triton launches are."
        if evaluator.verify(self.candidate, complete=False).verdict != "accept":
            return f"Only a right kernel can be swept. {self.quick_test()}"
        tuned = (sweep := Sweep(evaluator)).best(replace(self.candidate, summary="The draft is changed"))
        if tuned.source == self.source:
            return f"No other values are faster, so the draft is as it was. It tried: {'; '.join(sweep.settings)}."
        self.source = tuned.source
        return f"{tuned.summary}.\n{self.compile_draft()}"

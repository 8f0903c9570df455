"""Which of a candidate's code has run under verification, to be held against what it runs at full size."""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelpro.sandbox.verify.launch_log import SEVERAL_PROGRAMS
from kernelpro.sandbox.workers.candidate import Observation
from kernelpro.sandbox.workers.full_size import DryRun


@dataclass
class CodeRun:
    """The built-in coder's grids and loops are checked by its own tests, and not for each of its candidates."""

    is_built_in: bool
    switches: set[str] = field(default_factory=set)
    working_lines: set[int] = field(default_factory=set)
    branches: dict[tuple[int, int], bool] = field(default_factory=dict)  # by the lines under an `if`: whether they ran
    loop_steps: dict[str, int] = field(default_factory=dict)  # the most that each has taken

    def add(self, seen: Observation) -> None:
        self.switches.update(seen.switches)
        self.working_lines.update(seen.working_lines)
        for first, last, was_run in seen.interpreted.branches:
            self.branches[first, last] = was_run or self.branches.get((first, last), False)
        self.loop_steps |= dict.fromkeys(seen.cuda_loops, 2)
        for line, steps in seen.interpreted.loop_steps:
            self.loop_steps[f"line {line}"] = max(steps, self.loop_steps.get(f"line {line}", 0))

    @property
    def skipped_loops(self) -> list[str]:
        return [loop for loop, steps in self.loop_steps.items() if not steps]

    def unrepeated_loops(self, dry: DryRun) -> list[str]:
        """What passes from one of their steps to the next has not been checked."""
        return [] if self.is_built_in else [x for x in dry.repeated_loops if self.loop_steps.get(x, 0) < 2]

    def unverified(self, dry: DryRun) -> str | None:
        """The first thing that only the full size does."""
        switches = {x for x in dry.switches if not (self.is_built_in and SEVERAL_PROGRAMS in x)}
        if unseen := sorted(switches - self.switches):
            return f"At full size it launches {'; '.join(unseen)}, which no size that can be run here does."
        for (first, last), was_run in self.branches.items():
            if not was_run and any(first <= line <= last for line in dry.lines_in_branches):
                return f"At full size it takes the branch in line {first}, which no size that can be run here does."
        if loops := self.unrepeated_loops(dry):
            return f"At full size the loop in {loops[0]} repeats, which it does at no size that can be run here."
        if unrun := [line for line in dry.working_lines if line not in self.working_lines]:
            return f"At full size PyTorch computes in line {unrun[0]}, which it does at no size that can be run here."
        return None

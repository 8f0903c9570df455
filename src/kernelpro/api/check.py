"""Verify and time anyone's kernel, by the path that every candidate of a search takes."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelpro.agents import evaluation
from kernelpro.agents.settings import Settings
from kernelpro.api.machine import find_target, this_machine
from kernelpro.api.op_files import load_candidate, load_op
from kernelpro.problem import reduced_problems
from kernelpro.records import Autocast, Measurement, Node, Precision, Verdict
from kernelpro.report.result import Machine
from kernelpro.sandbox import Sandbox


@dataclass(frozen=True)
class CheckResult(Verdict):
    """A verdict with the candidate's time. It is true only if the candidate was accepted."""

    measurement: Measurement | None = None
    target: str = ""
    machine: Machine = field(default_factory=Machine)

    def __bool__(self) -> bool:
        return self.verdict == "accept"


def check(
    op: str | Path,
    candidate: str | Path,
    *,
    target: str | None = None,
    precision: Precision = "match",
    sizes: Mapping[str, object] | None = None,
    frozen_weights: bool = False,
    seed: int = 0,
    backward: bool = False,
    autocast: Autocast | None = None,
) -> CheckResult:
    """Run every check on the file `candidate`, which defines `ModelNew`. Raises `InputError` for unusable input."""
    terms = Settings(
        precision=precision, frozen_weights=frozen_weights, seed=seed, backward=backward, autocast=autocast
    ).terms
    machine, chip, problem = this_machine(), find_target(target), load_op(op, sizes, backward, autocast)
    node = Node(1, None, load_candidate(candidate), Verdict("undecided"))
    with (
        tempfile.TemporaryDirectory(prefix="kernelpro-", ignore_cleanup_errors=True) as scratch,
        ThreadPoolExecutor(1) as pool,
        Sandbox(problem, reduced_problems(problem), chip, terms, Path(scratch)) as evaluator,
    ):
        examination = pool.submit(evaluator.examine)
        node = evaluation.assess_completely(evaluator, node, final=True)
        verdict = replace(node.verdict, findings=(*node.verdict.findings, *examination.result()))
    return CheckResult(**vars(verdict), measurement=node.measurement, target=chip.name, machine=machine)

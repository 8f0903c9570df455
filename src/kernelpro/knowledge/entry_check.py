"""Execute entries' artefacts. This runs their ops, so `execution` starts it in a confined process."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

from kernelpro import compiler
from kernelpro.hardware import Target, load_target
from kernelpro.knowledge.entry import Entry
from kernelpro.problem import Problem, load_problem, reduced_problems
from kernelpro.records import Candidate, Finding, InputError
from kernelpro.sandbox import Sandbox, protections


class Failed(Exception):
    pass


def failure(entry: Entry) -> str | None:
    """Why the artefact does not pass on one of the entry's chips; None if it passes on all."""
    try:
        with tempfile.TemporaryDirectory(prefix="kernelpro-", ignore_cleanup_errors=True) as scratch:
            problem = _write_op(entry, Path(scratch) / "check")
            for chip in entry.chips:
                _try(entry, problem, load_target(chip), Path(scratch) / chip)
    except (Failed, InputError) as error:
        return str(error).replace(scratch, "")
    return None


def _write_op(entry: Entry, folder: Path) -> Problem:
    files = {f"{name.replace('.', '/')}.py": source for name, source in entry.check.modules.items()}
    for name, source in (files | {"op.py": entry.check.op}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source, encoding="utf-8")
    return load_problem(folder / "op.py")


def _try(entry: Entry, problem: Problem, target: Target, folder: Path) -> None:
    folder.mkdir()
    reduced = reduced_problems(problem)
    with Sandbox(problem, reduced, target, entry.check.terms, folder) as sandbox:
        if any(finding.rule == "constant-output" for finding in sandbox.examine()):
            raise Failed("the op's output is constant, so it checks nothing")
        if entry.code is None:
            candidate, to_beat_ms = _moved(entry, problem, reduced, target, sandbox)
        else:
            candidate, to_beat_ms = Candidate(entry.code, entry.name), None
        measurement, findings = sandbox.measure(candidate)
        _raise_errors(findings, target)
        verdict = sandbox.verify(candidate, complete=True)
        _raise_errors(verdict.findings, target)
        if verdict.verdict != "accept" or measurement is None:
            raise Failed(f"it cannot be decided here: {'; '.join(finding.message for finding in verdict.findings)}")
        if to_beat_ms is not None and measurement.time_ms >= to_beat_ms:
            times = f"{to_beat_ms:.4g} -> {measurement.time_ms:.4g} ms, {measurement.timing}"
            raise Failed(f"on {target.name} its moves neither repair nor gain anything ({times})")


def _moved(
    entry: Entry, problem: Problem, reduced: tuple[Problem, ...], target: Target, sandbox: Sandbox
) -> tuple[Candidate, float | None]:
    """The candidate that the moves make, and the time of the one they start from, unless that one is rejected."""
    known = [move.name for move in compiler.MOVES]
    if unknown := [move for move in entry.moves if move not in known]:
        raise Failed(f"the built-in coder has no move {unknown[0]!r}; it has {', '.join(known)}")
    coder = compiler.Compiler(problem, reduced, target, entry.check.terms)
    if not (start := coder.from_plan(entry.check.plan)):
        raise Failed("the built-in coder generates nothing for the op from this plan")
    before, findings = sandbox.measure(start)
    errors = [finding for finding in findings if finding.severity == "error"]
    if not (moved := coder.apply(start, entry.moves, errors)):
        raise Failed("its moves change nothing in the op's plan")
    return moved, None if errors or not before else before.time_ms


def _raise_errors(findings: tuple[Finding, ...], target: Target) -> None:
    if error := next((finding for finding in findings if finding.severity == "error"), None):
        raise Failed(f"{error.rule} on {target.name}: {error.message}")


def main() -> None:
    """For each entry in the file `entries`, a line in the file `failures`."""
    protections()  # a sandbox that cannot start is no entry's fault, and leaves no such file
    with Path("failures").open("w") as failures:
        for line in Path("entries").read_bytes().splitlines():
            print(json.dumps(reason := failure(Entry.model_validate_json(line))), file=failures, flush=True)
            if reason and "--first" in sys.argv:
                break

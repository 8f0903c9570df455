"""Propose candidates: first plans, then the plans next to those that the search likes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from math import inf

import torch
from pydantic import TypeAdapter, ValidationError

from kernelpro.compiler.backends import backend_for
from kernelpro.compiler.build import Builder, Built
from kernelpro.compiler.ir.expr import Call
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Plan, Schedule, Structure
from kernelpro.compiler.ir.program import returned
from kernelpro.compiler.passes.ordering import weights_only
from kernelpro.compiler.tuning import schedules
from kernelpro.compiler.tuning.changes import schedule_changes, structure_changes
from kernelpro.compiler.tuning.moves import Move
from kernelpro.hardware import Target, load_target
from kernelpro.problem import Problem
from kernelpro.records import MOVE_JOINER, Candidate, Finding, Language, Node, Step, Terms

HOST_US_PER_LAUNCH = 25  # assumed, for a Triton launch from Python with its allocation
LACKING = {
    "triton_mma": "Triton does not use the tensor cores of the {}, so matmuls, convolutions and attention are left to "
    "cuBLAS, cuDNN and PyTorch.",
    "fp8": "The {} has no fp8 instructions, so the ops that read or write fp8 are left to PyTorch.",
}
OPTIONS_PER_MOVE = 3  # a network has one for each of its matmuls
AT_COPY_RATE = 0.97
NEGLIGIBLE = 0.01  # a kernel with less of the time than this is not worth compiling again


@dataclass(frozen=True)
class _Saved:
    """What a candidate carries of its plan."""

    plan: Plan
    functions: dict[str, str]


_SAVED = TypeAdapter(_Saved)


class Compiler:
    def __init__(
        self,
        problem: Problem,
        reduced: tuple[Problem, ...],
        target: Target,
        terms: Terms,
        language: Language = "triton",
    ) -> None:
        self.backend, self.target = backend_for(language, target), target
        self.builder = Builder(problem, reduced, self.backend, terms)
        self.moves = {move.name: move for move in self.backend.moves}
        self.library_calls = self.builder.library_calls(Structure())

    @property
    def lacking(self) -> list[str]:
        """The features that the op could have used and the target has not."""
        return sorted({feature for steps in self.builder.steps(Structure()) for feature in steps.program.lacking})

    @property
    def notes(self) -> tuple[Finding, ...]:
        parts = ", ".join(steps.program.graph.path for steps in self.builder.steps(Structure()) if steps.kernels)
        outcome = f"Only these submodules are optimised: {parts}." if parts else "There is nothing to generate yet."
        fix = "Express it with masks or torch.where, or move the regular work into a submodule."
        notes = [
            Finding("capture", "warning", f"{text}. {outcome}", fix)
            for text in dict.fromkeys(self.builder.fallback_reasons)
        ]
        if self.library_calls:
            message = f"The compiler has no kernel for {', '.join(self.library_calls)}; left to PyTorch."
            notes.append(Finding("left-to-pytorch", "info", message))
        notes += [
            Finding("target-limit", "info", LACKING[feature].format(self.target.name)) for feature in self.lacking
        ]
        return (
            *notes,
            *self._fixed_sizes(),
            *self._uncovered_autocast(),
            *self.backend.notes(list(self.builder.kernels(Structure()).values())),
        )

    def _fixed_sizes(self) -> Iterator[Finding]:
        """A size of 1 broadcasts, so the graph holds for no other."""
        for graph in (steps.program.graph for steps in self.builder.steps(Structure())[:1] if steps.kernels):
            for text, value in list(graph.inputs.items())[:1]:
                if value.shape[:1] == (1,):
                    message = f"The example's {text} is a batch of 1, so any larger batch will run in PyTorch."
                    yield Finding("fixed-size", "warning", message, "Give an example with 2 or more, which covers 1.")

    def _uncovered_autocast(self) -> Iterator[Finding]:
        graphs = [steps.program.graph for steps in self.builder.steps(Structure()) if steps.kernels]
        wanted = self.target.kind, self.builder.problem.autocast_dtype
        if self.builder.problem.autocast and any(wanted not in graph.autocasts for graph in graphs):
            message = f"Autocast casts otherwise on the {self.target.name}, so there the original op will run."
            fix = "Optimise the op on that chip, or write its casts out, as in `x.float().softmax(-1)`."
            yield Finding("autocast", "warning", message, fix)

    def weights_only(self, candidate: Candidate) -> set[str]:
        """The functions that every call launches, and that frozen weights would let it launch once."""
        if candidate.plan is None or self.builder.terms.frozen_weights:
            return set()
        saved = _SAVED.validate_json(candidate.plan)
        parts = self.builder.steps(saved.plan.structure)
        steady = {kernel for steps in parts for kernel in weights_only(steps.program, steps.kernels)}
        others = {saved.functions.get(x.key) for steps in parts for x in steps.kernels if x not in steady}
        return set(saved.functions.values()) - others

    def first(self) -> Candidate | None:
        return self._candidate(Plan(self.backend.first_structure), "everything generated")

    def seeds(self) -> list[Candidate]:
        first = self.backend.first_structure
        plans = {"everything generated": first}
        if self.backend.has_library and (matmuls := self.builder.matmuls()):
            plans["library matmuls with fused tails"] = replace(first, library=frozenset(matmuls))
            if any(steps.loops for steps in self.builder.steps(first)):
                plans["everything generated, with no loop over chunks"] = replace(first, chunks_from=0)
            plans["everything generated, without rewrites"] = replace(first, rewrites=False)
        plans |= {
            f"{summary}, in a CUDA graph": replace(plans[summary], cuda_graph=True) for summary in list(plans)[:2]
        }
        found = filter(None, (self._candidate(Plan(structure), summary) for summary, structure in plans.items()))
        distinct: dict[str, Candidate] = {}
        for candidate in found:
            distinct.setdefault(candidate.source, candidate)
        return list(distinct.values())

    def restructured(self, candidate: Candidate) -> Iterator[Candidate]:
        """The first plans that are one change of structure away: each move's first option, then each one's second."""
        structure, matmuls = _plan_of(candidate).structure, self.builder.matmuls()
        options = [move.on_structure(structure, matmuls) for move in self.moves.values() if move.on_structure]
        first = self.first()
        for changed in chain.from_iterable(islice(zip_longest(*options), OPTIONS_PER_MOVE)):
            if changed and not changed.cuda_graph:
                yield from filter(None, [self._candidate(Plan(changed), "another structure", None, first)])

    @staticmethod
    def is_graphed(candidate: Candidate) -> bool:
        return _plan_of(candidate).structure.cuda_graph

    @staticmethod
    def has_same_kernels(candidate: Candidate, node: Node) -> bool:
        return any(_relatives(_plan_of(candidate), [node]))

    def expand(self, node: Node, history: Sequence[Node]) -> Candidate | None:
        if node.candidate.plan is None:
            return None
        tried = {other.candidate.source for other in history}
        plan = self._with_best_schedules(node, history)
        is_rejected = node.verdict.verdict == "reject"
        names = dict.fromkeys([*node.moves, *(self.backend.repairs if is_rejected else self.moves)])
        best = (
            None
            if is_rejected
            else self._candidate(plan, "each kernel with its best schedule so far", None, node.candidate)
        )
        if best and best.source not in tried:
            return best
        options = (candidate for name in names for candidate in self._options(name, plan, node, history))
        return next((candidate for candidate in options if candidate and candidate.source not in tried), None)

    def _options(self, name: str, plan: Plan, node: Node, history: Sequence[Node]) -> Iterator[Candidate | None]:
        if MOVE_JOINER in name or (self.backend.repairs_by_kernel and node.verdict.verdict == "reject"):
            yield self.apply(node.candidate, name.split(MOVE_JOINER), node.verdict.findings)
        elif move := self.moves.get(name):
            for changed in self._moved(move, plan, self._spare_times(node), history):
                yield self._candidate(changed, move.description, move.name, node.candidate)

    def from_plan(self, saved: str | None = None) -> Candidate | None:
        """The candidate with the plan that another carried; by default, with the first schedules for an H100."""
        if saved is None:
            hopper, kernels = load_target("h100"), self.builder.kernels(Structure())
            first = {
                key: replace(schedules.first_schedule(kernel, hopper), tma=False) for key, kernel in kernels.items()
            }
            return self._candidate(Plan(Structure(), first), "the first schedules for Hopper")
        try:
            return self._candidate(_SAVED.validate_json(saved).plan, "a saved plan")
        except ValidationError:
            return None

    def apply(self, candidate: Candidate, names: Sequence[str], findings: Sequence[Finding] = ()) -> Candidate | None:
        """Several moves as one step, on the kernels that errors name, or on all. Any that do not apply are skipped."""
        if candidate.plan is None:
            return None
        saved = _SAVED.validate_json(candidate.plan)
        plan, errors = saved.plan, [x for x in findings if x.severity == "error" and x.kernel]
        functions, made = saved.functions, []
        for move in filter(None, map(self.moves.get, names)):
            before, faulty = plan, {x.kernel for x in [x for x in errors if x.rule in move.answers] or errors}
            faulty = set() if move.for_all_kernels else faulty
            if move.on_structure:
                changed_plan = next(self._restructured(move, plan), plan)
                if changed_plan != plan and (built := self.builder.build(changed_plan)):
                    plan, functions = replace(changed_plan, schedules=built.schedules), built.functions
            for key, kernel in self.builder.kernels(plan.structure).items() if move.on_schedule else ():
                if key in plan.schedules and (not faulty or functions.get(key) in faulty):
                    changed = self._rescheduled(move, kernel, plan.schedules[key]) or plan.schedules[key]
                    plan = replace(plan, schedules=plan.schedules | {key: changed})
            made += [move.description] if plan != before else []
        summary = "; ".join(
            text + f" ({made.count(text)} times)" * (made.count(text) > 1) for text in dict.fromkeys(made)
        )
        return self._candidate(plan, summary, MOVE_JOINER.join(names), candidate) if plan != saved.plan else None

    def _restructured(self, move: Move, plan: Plan) -> Iterator[Plan]:
        for structure in move.on_structure(plan.structure, self.builder.matmuls()) if move.on_structure else ():
            kernels = self.builder.kernels(structure)
            kept = {
                key: x for key, x in plan.schedules.items() if key in kernels and self.backend.is_valid(kernels[key], x)
            }
            yield Plan(structure, kept)

    def _rescheduled(self, move: Move, kernel: Kernel, current: Schedule) -> Schedule | None:
        options = move.on_schedule(kernel, current, self.target) if move.on_schedule else iter(())
        return next((option for option in options if self.backend.is_valid(kernel, option)), None)

    def _candidate(
        self, plan: Plan, summary: str, move: str | None = None, parent: Candidate | None = None
    ) -> Candidate | None:
        if plan.structure.cuda_graph and not self._may_replay(plan.structure):
            return None
        if not (built := self.builder.build(plan)):
            return None
        saved = _SAVED.dump_json(_Saved(replace(plan, schedules=built.schedules), built.functions)).decode()
        if parent and parent.plan and (changes := self._changes(_plan_of(parent), plan, built)):
            summary = f"{summary} ({changes})"
        return Candidate(built.source, summary, "compiler", self.backend.language, saved, move, covers=built.covers)

    def _changes(self, before: Plan, after: Plan, built: Built) -> str:
        kernels, parameters = self.builder.kernels(after.structure), self.backend.parameters
        launches = {
            built.functions[key]: (parameters(kernels[key], before.schedules[key]), parameters(kernels[key], schedule))
            for key, schedule in built.schedules.items()
            if before.schedules.get(key, schedule) != schedule and key in built.functions
        }
        scheduled = schedule_changes(launches, is_only_kernel=len(kernels) == 1)
        return "; ".join(filter(None, [*structure_changes(before.structure, after.structure), scheduled]))

    def _may_replay(self, structure: Structure) -> bool:
        """A graph is verified only on a GPU, and copies its inputs, so the op must not change or return them."""
        if (
            not torch.cuda.is_available()
            or not self.backend.has_cuda_graphs
            or len(parts := self.builder.steps(structure)) != 1
        ):
            return False
        program, graph = parts[0].program, parts[0].program.graph
        shares_inputs = any(x.base.text for x in returned(program)) or any(
            x.replaces and x.text in graph.inputs for x in program.tensors
        )
        is_plain = all(text.isidentifier() for text in graph.inputs) and not (
            graph.path or graph.assigned or graph.gradients or shares_inputs
        )
        moved = sum(
            tensor.nbytes for tensor in (*returned(program), *(x for x in program.tensors if x.text in graph.inputs))
        )
        copies_us = 2 * moved / self.target.copy_tbps / 1e6
        launches = sum(
            1000 if isinstance(step, Call) and step.name in ("lstm", "rnn") else 1 for step in parts[0].order
        )
        return is_plain and launches > 1 and copies_us < launches * HOST_US_PER_LAUNCH

    def _spare_times(self, node: Node) -> dict[str, float]:
        """As `_times`, but 0 for a kernel that moves each byte once at full speed, which no schedule would improve."""
        steps = node.measurement.steps if node.measurement else ()
        functions = _SAVED.validate_json(node.candidate.plan or "").functions
        done = {step.name for step in steps if _is_at_copy_rate(step, self.target)}
        return {key: time * (functions[key] not in done) for key, time in _times(node).items()}

    def _moved(self, move: Move, plan: Plan, times: dict[str, float], history: Sequence[Node]) -> Iterator[Plan]:
        yield from (changed for changed in self._restructured(move, plan) if not _has_structure(history, changed))
        if move.on_schedule:
            seen = {pair for _, saved in _relatives(plan, history) for pair in saved.plan.schedules.items()}
            changed: dict[str, Schedule] = {}
            for key, kernel in self.builder.kernels(plan.structure).items():
                if key in plan.schedules and times.get(key, inf) > NEGLIGIBLE * sum(times.values()):
                    valid = self._rescheduled(move, kernel, plan.schedules[key])
                    changed |= {key: valid} if valid and (key, valid) not in seen else {}
            if changed:
                yield replace(plan, schedules=plan.schedules | changed)

    def _with_best_schedules(self, node: Node, history: Sequence[Node]) -> Plan:
        """Kernels are timed one by one, so each takes its schedule from the relative in which it was fastest."""
        plan = _plan_of(node.candidate)
        schedules, times = dict(plan.schedules), _times(node)
        for other, saved in _relatives(plan, history) if times else ():
            for key, time in _times(other).items() if other.verdict.verdict == "accept" else ():
                if times.get(key, 0) - time > NEGLIGIBLE / 2 * sum(set(times.values())):
                    schedules[key], times[key] = saved.plan.schedules[key], time
        return replace(plan, schedules=schedules)


def _is_at_copy_rate(step: Step, target: Target) -> bool:
    is_once = step.binary is not None and not (step.binary.reread_bytes or step.binary.spill_bytes)
    return is_once and step.bytes_moved / target.copy_tbps / 1e9 >= AT_COPY_RATE * step.time_ms


def _plan_of(candidate: Candidate) -> Plan:
    return _SAVED.validate_json(candidate.plan or "").plan


def _has_structure(history: Sequence[Node], plan: Plan) -> bool:
    """Then the search goes on from that node, with its own schedules."""
    return any(saved.plan.structure == plan.structure for _, saved in _relatives(plan, history))


def _relatives(plan: Plan, history: Sequence[Node]) -> Iterator[tuple[Node, _Saved]]:
    """The nodes that have the same kernels."""
    for node in history:
        saved = _SAVED.validate_json(node.candidate.plan) if node.candidate.plan else None
        if saved and replace(saved.plan.structure, cuda_graph=False) == replace(plan.structure, cuda_graph=False):
            yield node, saved


def _times(node: Node) -> dict[str, float]:
    """For each kernel's key: the time of all launches of its function."""
    by_function = {step.name: step.time_ms for step in node.measurement.steps} if node.measurement else {}
    functions = _SAVED.validate_json(node.candidate.plan or "").functions
    return {key: by_function[name] for key, name in functions.items() if name in by_function}

"""From a plan to a kernel file: lower, rewrite, fuse, order, schedule, emit."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from kernelpro.compiler.backends import ascend
from kernelpro.compiler.ir.expr import Call
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Plan, Schedule, Structure
from kernelpro.compiler.ir.program import CannotLower
from kernelpro.compiler.ir.sizes import Sizes
from kernelpro.compiler.lower import LOG, lower
from kernelpro.compiler.lower.convolution import share_steps
from kernelpro.compiler.passes.algebra import simplify
from kernelpro.compiler.passes.fusion import fuse
from kernelpro.compiler.passes.ordering import Steps, arrange
from kernelpro.compiler.tuning.schedules import first_schedule
from kernelpro.compiler.wrapper.kernel_file import TRITON, Language, emit
from kernelpro.compiler.wrapper.pinning import unproven
from kernelpro.hardware import Target
from kernelpro.problem import Problem
from kernelpro.problem.shrink import captured
from kernelpro.records import Terms


def _for_ascend(text: str) -> str:
    text = ascend.respelled(text)
    return TRITON.completed("\n\n\n".join([*(x for name, x in ascend.HELPERS.items() if f"{name}(" in text), text]))


TRITON_ASCEND = Language(
    completed=_for_ascend,
    respelled=lambda support, code: ascend.respelled(support),
    imports={"libdevice": ascend.IMPORT_LIBDEVICE},
    launches_directly=False,
)


def _changes_more_than_weights(steps: Steps) -> bool:
    """A CUDA graph would change its own copy of an input, and would assign an attribute only once."""
    program = steps.program
    return bool(program.assigned) or any(x.replaces and x.text in program.graph.inputs for x in program.tensors)


@dataclass(frozen=True)
class Built:
    source: str
    schedules: dict[str, Schedule]  # of every kernel, by key
    functions: dict[str, str]  # the function that each key launches


class Builder:
    language = TRITON

    def __init__(self, problem: Problem, reduced: tuple[Problem, ...], target: Target, terms: Terms) -> None:
        self.problem, self.reduced, self.target, self.terms = problem, reduced, target, terms
        self.capture = captured(problem)
        self._first_sizes: dict[str, Sizes] = {}
        self.fallback_reasons = [self.capture.failure] if self.capture.failure else []
        self._steps: dict[Structure, list[Steps]] = {}
        self._pins: dict[str, dict[object, object]] = {}

    def steps(self, structure: Structure) -> list[Steps]:
        """For each module that the compiler can follow."""
        structure = replace(structure, cuda_graph=False)
        if structure not in self._steps:
            self._steps[structure] = found = []
            for graph in self.capture.graphs:
                sizes = self._first_sizes[graph.path].fork() if graph.path in self._first_sizes else Sizes()
                self._first_sizes.setdefault(graph.path, sizes)
                try:
                    program = lower(graph, sizes, self.terms, structure, self.target.features)
                    if structure.rewrites:
                        simplify(program)
                    share_steps(program)
                    found.append(arrange(program, fuse(program, structure, self.target.cores), self.terms))
                except CannotLower as error:
                    self.fallback_reasons.append(str(error))
                except Exception as error:
                    LOG.debug("the compiler failed, so the forward stays in PyTorch", exc_info=True)
                    self.fallback_reasons.append(f"the compiler failed on it with {type(error).__name__}: {error}")
        return self._steps[structure]

    def kernels(self, structure: Structure) -> dict[str, Kernel]:
        return {kernel.key: kernel for steps in self.steps(structure) for kernel in steps.kernels}

    def matmuls(self) -> list[str]:
        """Most work first."""
        work = sum((Counter(steps.program.matmuls) for steps in self.steps(Structure())), Counter[str]())
        return [key for key, _ in work.most_common()]

    def library_calls(self, structure: Structure) -> tuple[str, ...]:
        calls = [step for steps in self.steps(structure) for step in steps.order if isinstance(step, Call)]
        in_place = {tensor for steps in self.steps(structure) for tensor in steps.in_place}
        return tuple(dict.fromkeys(call.name for call in calls if in_place.isdisjoint(call.tensors)))

    def first_schedule(self, kernel: Kernel) -> Schedule:
        return (ascend.first_schedule if self.target.kind == "ascend" else first_schedule)(kernel, self.target)

    def build(self, plan: Plan) -> Built | None:
        """None if the plan generates nothing."""
        parts = [steps for steps in self.steps(plan.structure) if steps.kernels or plan.structure.cuda_graph]
        parts = [steps for steps in parts if steps.program.graph.inputs or steps.program.graph.weights]
        if not parts or (plan.structure.cuda_graph and any(map(_changes_more_than_weights, parts))):
            return None
        kernels = self.kernels(plan.structure)
        schedules = {key: plan.schedules.get(key) or self.first_schedule(kernel) for key, kernel in kernels.items()}
        for steps in parts:
            if (path := steps.program.graph.path) not in self._pins:
                self._pins[path] = unproven(self.problem, self.reduced, steps.program)
        emitted = emit(
            self.problem,
            parts,
            lambda kernel: schedules[kernel.key],
            self._pins,
            plan.structure.cuda_graph,
            TRITON_ASCEND if self.target.kind == "ascend" else self.language,
        )
        return Built(emitted.source, schedules, {kernel.key: name for kernel, name in emitted.functions.items()})

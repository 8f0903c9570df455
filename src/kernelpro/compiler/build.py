"""From a plan to a kernel file: lower, rewrite, fuse, order, schedule, emit."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from kernelpro.compiler.backends.base import Backend
from kernelpro.compiler.ir.expr import Call
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Plan, Schedule, Structure
from kernelpro.compiler.ir.program import CannotLower
from kernelpro.compiler.ir.sizes import Sizes
from kernelpro.compiler.kernel_file import emit
from kernelpro.compiler.lower import LOG, lower
from kernelpro.compiler.passes.algebra import simplify
from kernelpro.compiler.passes.channels import pad_channels, share_steps
from kernelpro.compiler.passes.fusion import fuse
from kernelpro.compiler.passes.means import move_means
from kernelpro.compiler.passes.ordering import Steps, arrange
from kernelpro.compiler.passes.packed_weights import round_dequantised, with_whole_words
from kernelpro.compiler.passes.recompute import recompute_for_statistics
from kernelpro.compiler.passes.row_scales import move_row_scales
from kernelpro.compiler.passes.scales import move_scales
from kernelpro.compiler.passes.stacked_rows import stack_rows
from kernelpro.compiler.passes.wide_matmuls import prepare_chunks
from kernelpro.compiler.wrapper.pinning import unproven
from kernelpro.problem import Problem
from kernelpro.problem.autocast_coverage import with_autocasts
from kernelpro.problem.graph import Graph
from kernelpro.problem.shrink import captured
from kernelpro.records import Terms


def _changes_more_than_weights(steps: Steps) -> bool:
    """A CUDA graph would change its own copy of an input, and would assign an attribute only once."""
    program = steps.program
    return bool(program.assigned) or any(x.replaces and x.text in program.graph.inputs for x in program.tensors)


@dataclass(frozen=True)
class Built:
    source: str
    schedules: dict[str, Schedule]  # of every kernel, by key
    functions: dict[str, str]  # the function that each key launches
    covers: str


class Builder:
    def __init__(self, problem: Problem, reduced: tuple[Problem, ...], backend: Backend, terms: Terms) -> None:
        self.problem, self.reduced, self.backend, self.terms = problem, reduced, backend, terms
        self.target, self.capture = backend.target, with_autocasts(problem, captured(problem))
        self.fallback_reasons = [self.capture.failure] if self.capture.failure else []
        self._first_sizes: dict[str, Sizes] = {}
        self._steps: dict[Structure, list[Steps]] = {}
        self._pins: dict[str, dict[object, object]] = {}

    def steps(self, structure: Structure) -> list[Steps]:
        """For each module that the compiler can follow, and whose kernels the backend can write."""
        parts = self._lowered(replace(structure, library=structure.library | self._left_to_library, cuda_graph=False))
        refused = {kernel: steps for steps in parts for kernel in self._unwritable(steps)}
        if structure == Structure():
            self.fallback_reasons += [f"{kernel.ops} has no {self.backend.title} form" for kernel in refused]
        return [steps for steps in parts if not any(steps is other for other in refused.values())]

    def _lowered(self, structure: Structure) -> list[Steps]:
        if structure not in self._steps:
            self._steps[structure] = found = []
            for graph in self.capture.graphs:
                try:
                    found.append(self._through_passes(graph, structure))
                except CannotLower as error:
                    self.fallback_reasons.append(str(error))
                except Exception as error:
                    LOG.debug("the compiler failed, so the forward stays in PyTorch", exc_info=True)
                    self.fallback_reasons.append(f"the compiler failed on it with {type(error).__name__}: {error}")
        return self._steps[structure]

    def _through_passes(self, graph: Graph, structure: Structure) -> Steps:
        sizes = self._first_sizes[graph.path].fork() if graph.path in self._first_sizes else Sizes()
        self._first_sizes.setdefault(graph.path, sizes)
        program = lower(graph, sizes, self.terms, structure, self.backend.fusions, self.target.features)
        if structure.rewrites:
            move_means(program)
            simplify(program)
            move_scales(program)
            round_dequantised(program)
        if structure.recomputes and structure.deep_epilogues and self.backend.fusions.deep_epilogues:
            recompute_for_statistics(program)
        if structure.stacks_rows and structure.deep_epilogues and self.target.features.wgmma:
            stack_rows(program)
        if structure.late_row_scales:
            move_row_scales(program)
        pad_channels(program)
        share_steps(program)
        prepare_chunks(program, structure.chunks_from if self.backend.fusions.chunks else 0)
        kernels = fuse(program, structure, self.backend.fusions, self.target.cores)
        kernels = [with_whole_words(kernel, sizes) for kernel in kernels]
        return arrange(program, kernels, self.terms, structure.deep_epilogues)

    def _unwritable(self, steps: Steps) -> list[Kernel]:
        return [kernel for kernel in steps.kernels if not self.backend.can_write(kernel, steps)]

    @cached_property
    def _left_to_library(self) -> frozenset[str]:
        """Whatever a plan says."""
        work: dict[str, int] = {}
        while self.backend.library_by_default:  # what comes after a library call may be lowered in another way
            parts = self._lowered(Structure(library=frozenset(work)))
            if not (fresh := {k: x for steps in parts for k, x in steps.program.matmuls.items() if k not in work}):
                break
            work |= fresh
        library = frozenset(work)
        for key in sorted(work, key=work.__getitem__, reverse=True)[: self.backend.matmuls_tried]:
            parts = self._lowered(Structure(library=library - {key}))
            library -= {key} if parts and not any(map(self._unwritable, parts)) else set()
        return library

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

    def build(self, plan: Plan) -> Built | None:
        """None if the plan generates nothing."""
        parts = [steps for steps in self.steps(plan.structure) if steps.kernels or plan.structure.cuda_graph]
        parts = [steps for steps in parts if steps.program.graph.inputs or steps.program.graph.weights]
        if not parts or (plan.structure.cuda_graph and any(map(_changes_more_than_weights, parts))):
            return None
        kernels = self.kernels(plan.structure)
        schedules = {
            key: plan.schedules.get(key) or self.backend.first_schedule(kernel) for key, kernel in kernels.items()
        }
        for steps in parts:
            if (path := steps.program.graph.path) not in self._pins:
                self._pins[path] = unproven(self.problem, self.reduced, steps.program)
        graphed = plan.structure.cuda_graph
        emitted = emit(self.problem, parts, lambda kernel: schedules[kernel.key], self._pins, graphed, self.backend)
        functions = {kernel.key: name for kernel, name in emitted.functions.items()}
        return Built(emitted.source, schedules, functions, emitted.covers)

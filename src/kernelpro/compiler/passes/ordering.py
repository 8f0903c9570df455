"""Put kernels and PyTorch calls in the order in which they run, and decide where each result is stored."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch

from kernelpro.compiler.ir.expr import Apply, Call, Scalar, Tensor
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.program import Program, live_tensors, returned
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.passes.chunks import ChunkLoop, in_chunks
from kernelpro.compiler.passes.concatenations import store_into_cats
from kernelpro.compiler.passes.dependencies import Dependencies, Step, numbers, reads, writes
from kernelpro.compiler.passes.horizontal import in_branches, in_loops, weights_together
from kernelpro.compiler.passes.merging import TINY
from kernelpro.problem.graph import name_of
from kernelpro.records import Terms


@dataclass(frozen=True)
class Steps:
    program: Program
    order: list[Step]
    precomputed: list[Kernel]  # they depend on frozen weights alone
    in_place: dict[Tensor, Tensor]  # results written straight into the argument or buffer that they update
    stored_as_fp16: set[Tensor]  # fp32 tensors that are stored as fp16
    backward: list[Step]  # the end of `order`: what only gradients need
    loops: list[ChunkLoop]  # the kernels of each follow one another in `order`

    @property
    def kernels(self) -> list[Kernel]:
        return [*self.precomputed, *(step for step in self.order if isinstance(step, Kernel))]

    def memory_of(self, tensor: Tensor) -> Tensor:
        """The one tensor by which kernels know a piece of memory, before and after it is written."""
        tensor = self.in_place.get(tensor, tensor)
        while tensor.replaces:
            tensor = tensor.replaces
        return tensor

    def memories(self, kernel: Kernel) -> list[Tensor]:
        """All that it reads, and then all else that it writes."""
        return list(dict.fromkeys(map(self.memory_of, (*kernel.inputs, *kernel.outputs))))

    def stored_type(self, tensor: Tensor) -> torch.dtype:
        return torch.float16 if tensor in self.stored_as_fp16 else tensor.dtype

    def loop_of(self, step: Step) -> ChunkLoop | None:
        return next((loop for loop in self.loops if step in loop.kernels), None)

    def is_elided(self, step: Step) -> bool:
        """Whether it would copy a result to where a kernel has already written it."""
        return isinstance(step, Call) and step.has_effect and step.name == "copy_" and step.tensors[-1] in self.in_place


def arrange(program: Program, kernels: list[Kernel], terms: Terms, deep_epilogues: bool) -> Steps:
    tensors = live_tensors(program)
    calls = list(dict.fromkeys(tensor.call for tensor in tensors if tensor.call and not tensor.is_view))
    precomputed = weights_only(program, kernels) if terms.frozen_weights else []
    graph = Dependencies(program, [*(kernel for kernel in kernels if kernel not in precomputed), *calls], tensors)
    graph.prune()
    graph.mark_backward(program)
    graph.group_around(program.wide.keys())
    for kernel in [step for step in graph.ordered() if isinstance(step, Kernel)]:
        while kernel in graph.edges and (merged := graph.merge_with_earlier(kernel)):
            kernel = merged
    if deep_epilogues:
        graph.merge_around_chains()
    graph.prune()
    in_place = graph.write_in_place()
    if program.fusions.horizontal:
        graph.finish_statistics(program.sizes, in_place)
        for join in (in_loops, in_branches):
            graph.fuse_horizontally(join, in_place)
    order, backward, loops = graph.ordered(), list[Step](), list[ChunkLoop]()
    for group in graph.groups():
        if loop := in_chunks(group, program.wide):
            before = [step for step in order[: order.index(group[-1])] if step not in group]
            order = [*before, *loop.kernels, *order[len(before) + len(group) :]]
            backward += loop.kernels if graph.is_backward(group[0]) else ()
            loops.append(loop)
            in_place |= loop.in_place
    cats: dict[Tensor, Tensor] = {}
    if program.fusions.horizontal and not (program.gradients or loops):
        order, cats = store_into_cats(order, graph.kept, in_place.keys(), partial(_has_known_sizes, program))
        order = _with_weights_packed_together(program, order)
    used = {tensor for step in (*order, *precomputed) for tensor in reads(step)}
    backward = [step for step in order if step in backward or (step in graph.edges and graph.is_backward(step))]
    stored_as_fp16 = _stored_as_fp16(order, graph.kept) if terms.precision == "half" else set()
    stored_as_fp16 -= {tensor for step in backward for tensor in writes(step)}  # gradients underflow in fp16
    stored_as_fp16 -= program.early | {x for pair in cats.items() for x in pair}
    precomputed = [kernel for kernel in precomputed if used.intersection(kernel.outputs)]
    return Steps(program, order, precomputed, in_place | cats, stored_as_fp16, backward, loops)


def _with_weights_packed_together(program: Program, order: list[Step]) -> list[Step]:
    kernels = [step for step in order if isinstance(step, Kernel) and program.packed.issuperset(step.outputs)]
    packs = [x for x in weights_only(program, kernels) if all(tensor.text for tensor in x.inputs)]
    joined: dict[Step, Kernel] = {kernel.parts[0]: kernel for kernel in weights_together(packs)}
    parts = {part for kernel in joined.values() for part in kernel.parts}
    for part in parts:
        part.outputs[0].name = f"{name_of(part.inputs[0].text)}_packed"
    return [joined.get(step, step) for step in order if step in joined or step not in parts]


def _has_known_sizes(program: Program, kernel: Kernel) -> bool:
    """Whether none of them is read from a library's result, so that its work can move to an earlier kernel."""
    return not any(symbol.origin for number in numbers(kernel) for symbol in program.sizes.needs(number))


def weights_only(program: Program, kernels: list[Kernel]) -> list[Kernel]:
    """The kernels whose results can be kept between calls if the weights are frozen."""
    if program.graph.path:  # a submodule has no place to keep them
        return []
    changing = {tensor.text for tensor in program.tensors if tensor.replaces} | set(program.assigned)
    steady = {x for x in program.tensors if x.text in program.graph.weights and x.text not in changing}
    steady_sizes = {symbol for tensor in steady for size in tensor.shape for symbol in program.sizes.needs(size)}
    visible = {tensor.base for tensor in returned(program)} | {x.replaces for x in program.tensors if x.replaces}
    found = []
    for kernel in kernels:
        sizes = {symbol for number in numbers(kernel) for symbol in program.sizes.needs(number)}
        is_steady = kernel.inputs and not kernel.scatters and steady.issuperset(kernel.inputs) and sizes <= steady_sizes
        if is_steady and not any(isinstance(x, Scalar) for x in kernel.exprs) and visible.isdisjoint(kernel.outputs):
            steady.update(kernel.outputs)
            found.append(kernel)
    return found


def _stored_as_fp16(order: list[Step], kept: set[Tensor]) -> set[Tensor]:
    """What autocast would hold in fp16: a matmul's result and what follows, until an op that autocast widens."""
    seen_by_pytorch = kept | {tensor for step in order if isinstance(step, Call) for tensor in reads(step)}
    widened = {"exp", "pow", "log", "rsqrt"}
    return {
        store.tensor
        for step in order
        if isinstance(step, Kernel) and step.dots and not step.across
        for store in step.stores[:1]
        if store.tensor.dtype == torch.float32
        and store.tensor not in seen_by_pytorch
        and store.tensor.numel.hint >= TINY
        and not store.tensor.is_partial
        and not any(x.name in widened for x in find(Apply, store.value))
    }

"""Which steps must run before which, and the changes to that graph: pruning, merging and writing in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product

import networkx as nx

from kernelpro.compiler.ir.expr import Call, Load, Scalar, Tensor
from kernelpro.compiler.ir.index import Poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.program import CannotLower, Program, returned
from kernelpro.compiler.ir.sizes import Sizes
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.passes.around_chains import with_epilogue, with_prologue
from kernelpro.compiler.passes.channel_statistics import (
    as_rows_of_channels,
    finished_in,
    makes_statistics_of,
    may_overwrite_once,
)
from kernelpro.compiler.passes.concatenations import copies_large_results
from kernelpro.compiler.passes.horizontal import can_be_part
from kernelpro.compiler.passes.merging import MOST_LOADS, MOST_STORES, in_one_pass, is_counter
from kernelpro.compiler.passes.shared_scores import sharing_scores

Step = Kernel | Call


def reads(step: Step) -> list[Tensor]:
    return step.inputs if isinstance(step, Kernel) else [tensor.base for tensor in step.tensors]


def writes(step: Step) -> list[Tensor]:
    return step.outputs if isinstance(step, Kernel) else step.results


def numbers(step: Step) -> Iterator[Poly | Scalar]:
    """The host's numbers that a step uses."""
    if isinstance(step, Call):
        for operand in step.operands:
            if isinstance(operand, Tensor):
                yield from numbers(operand.call) if operand.call and operand.is_view else ()
            else:
                yield operand
        yield from (size for result in step.results if result.origin for size in result.shape)  # which are checked
        return
    for tensor in (*step.inputs, *step.outputs):
        yield from tensor.shape
    yield from [step.recurrence.step.extent] if step.recurrence else ()
    for expr in step.exprs:
        yield from [expr] if isinstance(expr, Scalar) else (*expr.indices(), *(axis.extent for axis in expr.bound()))


class Dependencies:
    def __init__(self, program: Program, steps: list[Step], tensors: list[Tensor]) -> None:
        self.kept = {tensor.base for tensor in returned(program)} | {x for x in tensors if x.replaces and x.text}
        self.kept |= program.effects | program.checked
        place = {tensor: number for number, tensor in enumerate(tensors)}
        maker = {tensor: step for step in steps for tensor in writes(step)}
        by_origin = {x.origin: step for x, step in maker.items() if x.origin and not x.replaces}
        overwriter = {tensor.replaces: step for tensor, step in maker.items() if tensor.replaces}
        self.edges: nx.DiGraph[Step] = nx.DiGraph()
        self.counters: list[Step] = []
        self.in_loop: set[Step] = set()  # of a loop over chunks; each pass has at most one
        self.readers: dict[Tensor, list[Step]] = defaultdict(list)  # with those that have since been replaced
        for step in steps:
            self._add(step, (False, min(place.get(x, len(place)) for x in writes(step))))
        for step in steps:
            origins = {symbol.origin for number in numbers(step) for symbol in program.sizes.needs(number)}
            needs = [maker.get(x) for x in reads(step)] + [by_origin.get(origin) for origin in origins]
            self.edges.add_edges_from(((other, step) for other in needs if other and other is not step), needed=True)
            later = (overwriter.get(tensor) for tensor in reads(step))
            self.edges.add_edges_from((step, other) for other in later if other and other is not step)

    def _add(self, step: Step, place: tuple[bool, int]) -> None:
        """A place is whether a step belongs to the backward pass, and then its number."""
        self.edges.add_node(step, place=place)
        for tensor in dict.fromkeys(reads(step)):
            self.readers[tensor].append(step)

    def ordered(self) -> list[Step]:
        return list(nx.lexicographical_topological_sort(self.edges, key=lambda step: self.edges.nodes[step]["place"]))

    def mark_backward(self, program: Program) -> None:
        if not program.gradients:
            return
        results = {x.base for x in program.outputs.values()} | {x for x in self.kept if x.replaces and x.text}
        results |= program.effects | program.checked | program.early
        forward = {step for step in self.edges if not results.isdisjoint(writes(step))}
        for step in reversed(self.ordered()):
            if not forward.isdisjoint(self.edges.successors(step)):
                forward.add(step)
        if any(x in reads(step) for step in forward for x in program.cotangents.values()):
            raise CannotLower("a gradient needs a tensor that the forward overwrites")
        for step, node in self.edges.nodes(data=True):
            node["place"] = step not in forward, node["place"][1]

    def is_backward(self, step: Step) -> bool:
        return bool(self.edges.nodes[step]["place"][0])

    def group_around(self, wide: Collection[Tensor]) -> None:
        """Nothing but its own kernels may have to run between those of a loop over chunks."""
        for is_backward in (False, True) if wide else ():
            steps = [step for step in self.edges if self.is_backward(step) == is_backward]
            group = {step for step in steps if any(x in wide for x in (*reads(step), *writes(step)))}
            before, after = (
                {x for step in group for x in near(self.edges, step)} for near in (nx.ancestors, nx.descendants)
            )
            group |= before & after
            made = {tensor for step in group for tensor in writes(step)}
            is_closed = all(
                (x in made) == (step in group)
                for step in self.edges
                for x in reads(step)
                if x in wide and (x in made or step in group)
            )
            if is_closed and all(isinstance(step, Kernel) for step in group):
                self.edges.add_edges_from([*product(before - group, group), *product(group, after - group)])
                self.in_loop |= group

    def groups(self) -> list[list[Kernel]]:
        kernels = [step for step in self.ordered() if isinstance(step, Kernel) and step in self.in_loop]
        return [list(group) for _, group in groupby(kernels, self.is_backward)]

    def _runs_with(self, first: Step, second: Step) -> bool:
        return all(test(first) == test(second) for test in (self.is_backward, self.in_loop.__contains__))

    def _replace(self, old: list[Step], new: Step) -> None:
        self.in_loop.update([new] if old[0] in self.in_loop else [])
        self._add(new, min(self.edges.nodes[step]["place"] for step in old))
        for step in old:
            self.edges.add_edges_from(
                [(a, new, data) for a, _, data in self.edges.in_edges(step, data=True) if a not in old]
            )
            self.edges.add_edges_from(
                [(new, b, data) for _, b, data in self.edges.out_edges(step, data=True) if b not in old]
            )
        self.edges.remove_nodes_from(old)

    def prune(self) -> None:
        """Drop the stores, and the steps, that nothing reads."""
        used = set(self.kept)
        for step in reversed(self.ordered()):
            if isinstance(step, Kernel):
                stores = tuple(store for store in step.stores if store.tensor in used or store.tensor in step.inputs)
                if stores and stores != step.stores:
                    self._replace([step], step := replace(step, stores=stores))
                is_needed = bool(stores)
            else:
                has_users = any("needed" in edge for edge in self.edges[step].values())
                is_needed = has_users or not used.isdisjoint(step.results)
            if is_needed:
                used.update(reads(step))
            else:
                self.edges.remove_node(step)

    def merge_with_earlier(self, kernel: Kernel) -> Kernel | None:
        if kernel.chains:
            return self._share_loop(kernel)
        if kernel.dots or kernel.scatters or kernel.recurrence:
            return None
        place = self.edges.nodes[kernel]["place"]
        sharing = (step for x in kernel.inputs for step in self.readers[x] if step in self.edges)
        earlier = [*self.edges.predecessors(kernel), *(x for x in sharing if self.edges.nodes[x]["place"] <= place)]
        earlier += [x for x in self.counters[-2:] if x in self.edges] if is_counter(kernel) else []
        near = [
            other
            for other in dict.fromkeys(earlier)
            if isinstance(other, Kernel)
            and other is not kernel
            and not (other.dots or other.scatters or other.recurrence)
        ]
        for other in sorted(near, key=lambda step: -self.edges.nodes[step]["place"][1]):
            if merged := self._merged(other, kernel, in_one_pass):
                return merged
        self.counters += [kernel] if is_counter(kernel) else []
        return None

    def _share_loop(self, kernel: Kernel) -> Kernel | None:
        for other in dict.fromkeys(x for tensor in kernel.inputs for x in self.readers[tensor] if x in self.edges):
            if not isinstance(other, Kernel) or other is kernel or not self._runs_with(other, kernel):
                continue
            if (merged := sharing_scores(other, kernel)) and not self._are_ordered(other, kernel):
                self._replace([other, kernel], merged)
                return merged
        return None

    def merge_around_chains(self) -> None:
        for chain in [step for step in self.ordered() if isinstance(step, Kernel) and step.chains]:
            for first in list(self.edges.predecessors(chain)):
                chain = self._merged(first, chain, with_prologue) or chain
            for last in list(self.edges.successors(chain)):
                chain = self._merged(chain, last, with_epilogue) or chain

    def _merged(self, first: Step, second: Step, join: Callable[[Kernel, Kernel], Kernel | None]) -> Kernel | None:
        if not (isinstance(first, Kernel) and isinstance(second, Kernel) and self._runs_with(first, second)):
            return None
        if not (merged := join(first, second)) or self._has_detour(first, second):
            return None
        self._replace([first, second], merged)
        return merged

    def finish_statistics(self, sizes: Sizes, in_place: dict[Tensor, Tensor]) -> None:
        for step in [step for step in self.ordered() if isinstance(step, Kernel) and step not in self.in_loop]:
            if step not in self.edges or not (user := as_rows_of_channels(step)):
                continue
            before = [x for x in self.edges.predecessors(step) if isinstance(x, Kernel) and self._runs_with(x, step)]
            found = [x for x in before if makes_statistics_of(x, user) and not self._has_detour(x, step)]
            if not found or not may_overwrite_once(user, found, in_place):
                continue
            made = [tensor for kernel in found for tensor in kernel.outputs]
            needed = {x for x in made if any(s in self.edges and s is not step for s in self.readers[x])} | self.kept
            self._replace([*found, step], finished_in(user, found, needed, sizes))

    def fuse_horizontally(
        self, join: Callable[[Sequence[Kernel]], Kernel | None], in_place: dict[Tensor, Tensor]
    ) -> None:
        """Join each kernel to an independent one of the same layer that shares an input, or that runs just before."""
        members: dict[Kernel, list[Kernel]] = {}
        previous: Step | None = None
        for step in self.ordered():
            if isinstance(step, Kernel) and _may_be_part(step, in_place):
                members[step] = [step]
                sharing = [x for tensor in step.inputs for x in self.readers[tensor][-MOST_STORES:]]
                for other in dict.fromkeys([*sharing, previous]):
                    if not (isinstance(other, Kernel) and other in members and self._may_share_launch(other, step)):
                        continue
                    if (joined := join([*members[other], step])) and not self._are_ordered(other, step):
                        members[joined] = members.pop(other) + members.pop(step)
                        self._replace([other, step], step := joined)
                        break
            if isinstance(step, Kernel) or in_place.keys().isdisjoint(step.tensors):
                previous = step

    def _may_share_launch(self, first: Kernel, second: Kernel) -> bool:
        """A kernel that spanned two layers would keep them from being calls of one function."""
        is_near = self._runs_with(first, second) and first not in self.in_loop and _layer(first) == _layer(second)
        fits = len(first.stores + second.stores) <= MOST_STORES and len(first.loads + second.loads) <= MOST_LOADS
        return first is not second and is_near and fits

    def _are_ordered(self, first: Step, second: Step) -> bool:
        return nx.has_path(self.edges, first, second) or nx.has_path(self.edges, second, first)

    def _has_detour(self, first: Step, second: Step) -> bool:
        onward = (step for step in self.edges.successors(first) if step is not second)
        return nx.has_path(self.edges, second, first) or any(nx.has_path(self.edges, step, second) for step in onward)

    def write_in_place(self) -> dict[Tensor, Tensor]:
        in_place = {}
        for call in [step for step in self.edges if isinstance(step, Call) and step.name == "copy_"]:
            memory, new = call.tensors[0], call.tensors[-1]
            readers = {x: [s for s in self.readers[x] if s is not call and s in self.edges] for x in (memory, new)}
            kernel = next((step for step in self.edges.predecessors(call) if new in writes(step)), None)
            if isinstance(kernel, Kernel) and kernel.scatters:
                self.edges.add_edges_from([(x, kernel) for x in self.edges.predecessors(call) if x is not kernel])
                in_place[new] = memory
                continue
            is_whole = memory.text and new.dtype == memory.dtype and new.shape == memory.shape
            if not isinstance(kernel, Kernel) or not is_whole or readers[new] or new in self.kept or new in in_place:
                continue
            others = [step for step in readers[memory] if step is not kernel]
            if _may_overwrite(kernel, memory, new) and not any(nx.has_path(self.edges, kernel, x) for x in others):
                before = [step for step in self.edges.predecessors(call) if step is not kernel]
                if not any(nx.has_path(self.edges, kernel, step) for step in before):
                    self.edges.add_edges_from((step, kernel) for step in before)
                    in_place[new] = memory
        return in_place


def _layer(kernel: Kernel) -> str:
    return kernel.outputs[0].layer


def _may_be_part(kernel: Kernel, in_place: dict[Tensor, Tensor]) -> bool:
    """An assertion that is hoisted out of its part runs in other programs too, and there could see the new value."""
    checks_what_it_overwrites = kernel.asserts and any(in_place.get(x) in kernel.inputs for x in kernel.outputs)
    return can_be_part(kernel) and not checks_what_it_overwrites and not copies_large_results(kernel)


def _may_overwrite(kernel: Kernel, memory: Tensor, new: Tensor) -> bool:
    """Only if the old value of an element is read by none but the thread that writes it."""
    (store,) = (store for store in kernel.stores if store.tensor is new)
    old = [load for load in kernel.loads if load.tensor is memory]
    is_broadcast = kernel.col is not None and not any(kernel.col in place.axes for place in store.index)
    shared = is_broadcast and any(
        x in old for other in kernel.stores if other is not store for x in find(Load, other.value)
    )
    return not (kernel.dots or kernel.recurrence) and not shared and all(load.index == store.index for load in old)

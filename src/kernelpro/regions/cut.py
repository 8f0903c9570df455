"""Cut an ATen graph into regions, and put calls in their place.

A region is a run of the graph's ops, in their own order: some matmuls and the pointwise ops and reductions that follow
them. Only the data flow decides where it ends, so the layers of a model are all cut alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
from torch import SymInt, Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from kernelpro.regions import nodes
from kernelpro.regions.nodes import IN_PLACE, MATMULS, name_of, operands_of, results_of, value_of

MOST_OPS = 120  # of a region; the work of verifying one grows faster than its length


@dataclass(frozen=True, eq=False)
class Region:
    members: tuple[Node, ...]  # the ops that do its work
    shared: frozenset[Node]  # of the whole graph: the nodes that every reader works out for itself

    @cached_property
    def body(self) -> list[Node]:
        """Its members, each after the shared nodes that it is the first to read."""
        found: dict[Node, None] = {}

        def add(node: Node) -> None:
            for source in operands_of(node):
                if source in self.shared and source not in found:
                    add(source)
            found[node] = None

        for member in self.members:
            add(member)
        return list(found)

    @cached_property
    def inputs(self) -> list[Node]:
        body = set(self.body)
        return list(dict.fromkeys(x for node in self.body for x in operands_of(node) if x not in body))

    @cached_property
    def outputs(self) -> list[Node]:
        """What it makes that is read elsewhere. An op in place makes nothing: its readers read its target."""
        members = set(self.members)
        made = (x for x in self.members if name_of(x) not in IN_PLACE)
        return [x for x in made if not members.issuperset(_readers(x, self.shared))]


def _readers(node: Node, shared: frozenset[Node]) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user, shared) if user in shared else [user]


def _sources(node: Node, shared: frozenset[Node]) -> Iterator[Node]:
    for source in node.all_input_nodes:
        yield from _sources(source, shared) if source in shared else [source]


def cut(graph: Graph) -> tuple[list[Region], dict[Node, str]]:
    """The regions, and the ops between them, each with the reason why it is in none."""
    shared, left = _shared(graph), {}
    runs: list[list[Node]] = [[]]
    before: dict[Node, set[Node]] = {}  # for each member of the last run: the members that it depends on
    for node in (x for x in graph.nodes if x.op == "call_function" and x not in shared):
        needed = {x for source in _sources(node, shared) if source in before for x in (source, *before[source])}
        if reason := nodes.why_left(node):
            left[node] = reason
            if needed or (results_of(node) and node.is_impure() and not nodes.is_random(node)):
                runs.append([])
                before = {}
            continue
        if _begins_region(node, needed) or (len(before) >= MOST_OPS and not nodes.is_item(node)):
            used = {x for members in before.values() for x in members}
            casts = [x for x in runs[-1] if name_of(x) in nodes.COPIES and not before[x] and x not in used]
            runs[-1:] = [[x for x in runs[-1] if x not in casts], casts]  # as of a weight under autocast
            before, needed = {x: set() for x in casts}, needed.intersection(casts)
        runs[-1].append(node)
        before[node] = needed
    regions = [Region(tuple(run), shared) for run in runs if run]
    return [region for region in regions if region.inputs], left


def _begins_region(node: Node, needed: set[Node]) -> bool:
    """A matmul does if it needs more than pointwise work. Attention that is written out stays in one piece."""
    matmuls = {name_of(x) for x in needed} & MATMULS
    is_attention = name_of(node) == "bmm" and matmuls == {"bmm"}
    return name_of(node) in MATMULS and not is_attention and not all(map(nodes.is_pointwise, needed))


def _shared(graph: Graph) -> frozenset[Node]:
    """Sizes, views, constants and repeated heads: storing them would cost more than working them out again."""
    overwritten = {x.args[0] for x in graph.nodes if name_of(x) in IN_PLACE}

    def is_shared(node: Node) -> bool:
        if isinstance(value_of(node), SymInt):
            return not nodes.free_unbacked_symbols(value_of(node))
        if name_of(node) == "clone" and name_of(source := node.all_input_nodes[0]) == "expand":
            return nodes.base_of(source) not in overwritten and not nodes.why_left(node)
        return (nodes.is_view(node) or name_of(node) in nodes.FACTORIES) and not nodes.why_left(node)

    return frozenset(x for x in graph.nodes if x.op == "call_function" and is_shared(x))


def shared_outside(graph: Graph, regions: Sequence[Region]) -> list[Node]:
    """The shared nodes that an op in none of these regions reads."""
    members, shared = {x for region in regions for x in region.members}, _shared(graph)
    return [x for x in graph.nodes if x in shared and not members.issuperset(_readers(x, shared))]


@dataclass(frozen=True)
class Replacement:
    function: Callable[..., Any]  # of the region's inputs and then `numbers`; it returns a sequence of its outputs
    numbers: Sequence[sympy.Expr]  # in the graph's own symbols


def with_calls(graph: Graph, replacements: Mapping[Region, Replacement]) -> Graph:
    """A copy in which each of these regions is one call, where its last op was."""
    new, copies = Graph(), dict[Node, Node]()
    members = {node: region for region in replacements for node in region.members}
    shared = _shared(graph)
    symbols, tracer = _symbols(graph), GraphAppendingTracer(new)

    def copy_of(node: Node) -> Node:
        if node not in copies:
            assert node in shared, f"{node} is needed before its region has run"
            copies[node] = new.node_copy(node, copy_of)
        return copies[node]

    def number(formula: sympy.Expr) -> Any:
        if formula.is_number:
            return int(formula)
        proxies = {}
        for symbol in formula.free_symbols:
            source, dim = symbols[symbol]
            proxies[symbol] = (
                Proxy(copy_of(source), tracer) if dim is None else Proxy(copy_of(source), tracer).size(dim)
            )
        return sympy_interp(PythonReferenceAnalysis, proxies, formula).node

    for node in (x for x in graph.nodes if x not in shared):
        if (region := members.get(node)) is None:
            copies[node] = new.node_copy(node, copy_of)
        elif node is region.members[-1]:
            replacement = replacements[region]
            arguments = (*map(copy_of, region.inputs), *map(number, replacement.numbers))
            call = new.call_function(replacement.function, arguments)
            for place, output in enumerate(region.outputs):
                copies[output] = new.call_function(_output, (call, place, nodes.memory_order(output)))
            for written in (x for x in region.members if name_of(x) in IN_PLACE):
                copies[written] = copy_of(written.all_input_nodes[0])
    return new


def _output(results: Sequence[Tensor], place: int, order: list[int] | None) -> Tensor:
    """A verified kernel may return another layout than PyTorch's, on which the graph's later views depend."""
    tensor = results[place]
    if order is None:
        return tensor.contiguous()
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().movedim(list(range(len(order))), order)


def _symbols(graph: Graph) -> dict[sympy.Expr, tuple[Node, int | None]]:
    """Where each of the graph's symbols can be read: in an argument, or in one dimension of it."""
    found: dict[sympy.Expr, tuple[Node, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(value := value_of(node), SymInt):
            found[value.node.expr] = node, None
        for dim, size in enumerate(getattr(value, "shape", ())):
            if isinstance(size, SymInt):
                found.setdefault(size.node.expr, (node, dim))
    return found

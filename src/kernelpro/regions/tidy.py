"""Undo what functionalisation costs an ATen graph, before it is cut."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from kernelpro.regions.nodes import base_of, is_empty, is_item, is_view, name_of, value_of, why_left

aten = torch.ops.aten
SCATTERS: dict[object, torch._ops.OpOverload] = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
}


def tidy(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        _drop_empty_parts(node)
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        _write_early(node)
    graph.eliminate_dead_code()


def merge_repeats(graph: Graph) -> None:
    """Such as autocast's cast of one input for each matmul. PyTorch's own pass would merge two `randn_like` too."""
    returned = {base_of(node) for node in graph.output_node().all_input_nodes}
    returned |= {node.all_input_nodes[0] for node in returned if is_item(node)}
    seen: dict[object, Node] = {}
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            seen.clear()
        if node.op != "call_function" or node.is_impure() or why_left(node) or base_of(node) in returned:
            continue
        first = seen.setdefault((node.target, repr((node.args, node.kwargs)), node.meta.get("ac_graph_id")), node)
        if first is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def _drop_empty_parts(cat: Node) -> None:
    """A cache begins as `torch.tensor([])`, which `cat` skips whatever the rank of the other parts."""
    parts = [part for part in cat.all_input_nodes if not is_empty(value_of(part))]
    if any(value_of(part).dtype == value_of(cat).dtype for part in parts):
        cat.update_arg(0, [part for part in cat.args[0] if part in parts])  # type: ignore[union-attr]


def _readers(node: Node) -> list[Node]:
    return [reader for user in node.users for reader in (_readers(user) if is_view(user) else [user])]


def _write_early(copy: Node) -> None:
    """An input is overwritten at the graph's end. Do it beside the op that makes the new value, or in that op."""
    target, new = copy.args[:2]
    assert isinstance(target, Node) and isinstance(new, Node)
    others = [reader for reader in _readers(target) if reader is not copy]
    if target.op != "placeholder" or base_of(new).op == "placeholder" or any(x.op == "output" for x in others):
        return
    if why_left(copy):
        return
    last = max([new, *others])
    is_own_scatter = new is last and new.target in SCATTERS and new.args[0] is target
    is_read_once = sum(base_of(source) is target for source in new.all_input_nodes) == 1
    if is_own_scatter and is_read_once and all(reader.op != "output" for reader in _readers(new)):
        new.target = SCATTERS[new.target]
        copy.replace_all_uses_with(new)
        copy.graph.erase_node(copy)
    elif last < copy:
        while name_of(last.next) == "getitem":
            last = last.next
        last.append(copy) if last.next is not copy else None

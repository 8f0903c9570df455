"""What a node of an ATen graph is: a view, a matmul, an op that a region may hold, or a boundary."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from kernelpro.compiler.lower import RULES
from kernelpro.problem.composites import COMPOSITES

ATTENTION = "attention"
MATMULS = {"mm", "addmm", "bmm", "baddbmm", "convolution", ATTENTION}
RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "detach"}
VIEWS = {*RESHAPES, "t", "transpose", "permute", "expand", "slice", "select", "split", "split_with_sizes", "unbind"}
FACTORIES = {"arange", "full", "zeros", "ones", "scalar_tensor"}
COPIES = {"_to_copy", "clone"}
IN_PLACE = {"copy_", "index_copy_", "index_put_"}
# These have no rule and are not pointwise, but PyTorch decomposes them into ops that have one.
DECOMPOSED = {"_softmax_backward_data", "_log_softmax_backward_data", "_safe_softmax", "mse_loss"}


def name_of(node: Node) -> str:
    """That of an ATen op, without its overload. Any other op keeps its namespace."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return node.target._schema.name.removeprefix("aten::").removeprefix("kernelpro::")


def arguments_of(node: Node) -> dict[str, Any]:
    """By their names in the op's schema, with the defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def results_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def operands_of(node: Node) -> list[Node]:
    """The nodes that give it tensors."""
    return [source for source in node.all_input_nodes if results_of(source)]


def memory_order(node: Node) -> list[int] | None:
    """Its dimensions from the outermost in memory to the innermost, or None if it is contiguous."""
    shape, strides = (
        [x if isinstance(x, int) else x.node.hint for x in sizes]
        for sizes in (value_of(node).shape, value_of(node).stride())
    )
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    longer = [dim for dim in order if shape[dim] != 1]
    return None if longer == sorted(longer) else order


def is_item(node: Node) -> bool:
    """One result of an op that has several."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return name_of(node) in VIEWS or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_pointwise(node: Node) -> bool:
    return name_of(node) in COPIES or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def why_left(node: Node) -> str | None:
    """Why no region may hold it, or None."""
    if is_item(node):
        return why_left(node.all_input_nodes[0])
    name = name_of(node)
    if not isinstance(node.target, torch._ops.OpOverload) or "::" in name:
        return "it is a collective" if "c10d" in name else "it is not an ATen op"
    if is_random(node) and "attention" not in name:
        return "it draws from PyTorch's random numbers"
    if name == "copy_" and not value_of(node).is_floating_point() and len(node.all_input_nodes[0].users) > 2:
        return "it advances an index, which the verifier's repeated calls would take out of range"
    is_known = name in RULES or node.target in COMPOSITES or name in VIEWS | MATMULS | DECOMPOSED | IN_PLACE
    needs_indices = name.endswith("_with_indices") and any(user.args[1] for user in node.users)
    is_bit_cast = node.target is torch.ops.aten.view.dtype
    if needs_indices or is_bit_cast or not (is_known or (is_pointwise(node) and not node.target._schema.is_mutable)):
        return "the compiler has no kernel for it"
    made = [x for x in node.users if is_item(x)] or [node]  # an unused result may be empty
    values = tree_leaves([value_of(x) for x in (*made, *node.all_input_nodes)])
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    if free_unbacked_symbols([x for x in values if isinstance(x, torch.Tensor | torch.SymInt)]):
        return "its sizes depend on the values of a tensor"
    if any(isinstance(x, torch.SymFloat | torch.SymBool) for x in values):
        return "it takes a number that changes from call to call"
    if not results_of(node) or any(x.layout != torch.strided or x.is_complex() or is_empty(x) for x in tensors):
        return "it has an empty, sparse or complex tensor"
    return "its tensors are on several devices" if len({x.device for x in tensors}) > 1 else None


def is_empty(tensor: torch.Tensor) -> bool:
    return any(type(size) is int and size == 0 for size in tensor.shape)


def module_of(node: Node) -> tuple[str, str]:
    """The path and the class of the innermost module that ran it, or whose gradient it is a part of."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("", "")}
    source, kind = list(stack.values())[-1]
    below_root = re.sub(r"^.*?[LG]\['\w+'\](\[\d+\])?", "", source)
    path = ".".join(
        word for word in re.findall(r"\w+", below_root) if word not in ("_modules", "_orig_mod", "__self__")
    )
    return path, getattr(kind, "__name__", str(kind).rpartition(".")[2])

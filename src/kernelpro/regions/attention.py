"""Keep attention whole in a graph with no gradients, and keep its keys and values from being repeated.

AOTAutograd would otherwise replace `scaled_dot_product_attention` by one of PyTorch's own kernels, with its mask
converted and padded for that kernel.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

DEFAULTS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
TENSORS = ("query", "key", "value")


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    *,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    torch._check(key.shape[-2] == value.shape[-2])  # Dynamo gives each tensor of a cache a symbol of its own
    return scaled_dot_product_attention(
        query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
    )


torch.library.custom_op("kernelpro::attention", _attend, mutates_args=()).register_fake(_attend)


def rewrite_attention(module: GraphModule) -> None:
    """`module` is a graph from Dynamo."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given: dict[str, Any] = DEFAULTS | dict(zip((*TENSORS, *DEFAULTS), node.args, strict=False)) | node.kwargs
        if any(isinstance(given[name], Node) for name in DEFAULTS if name != "attn_mask"):
            continue
        with module.graph.inserting_before(node):
            if given["dropout_p"] or _example(node).requires_grad:
                _group_queries(node, given)
            else:
                _keep_whole(node, given)
    module.recompile()


def _example(node: Node) -> torch.Tensor:
    return node.meta["example_value"]


def _keep_whole(node: Node, given: dict[str, Any]) -> None:
    def cast(operand: Node | None) -> Node | None:
        """As autocast would."""
        if operand is None or _example(operand).dtype in (torch.bool, _example(node).dtype):
            return operand
        return node.graph.call_method("to", (operand, _example(node).dtype))

    node.target = torch.ops.kernelpro.attention.default
    node.args = tuple(cast(given[name]) for name in (*TENSORS, "attn_mask"))
    node.kwargs = {name: given[name] for name in ("is_causal", "scale", "enable_gqa")}


def _group_queries(node: Node, given: dict[str, Any]) -> None:
    key, value = (_before_repeating(given[name]) for name in ("key", "value"))
    if key and value and _example(key).shape[1] == _example(value).shape[1] and _is_fused_when_grouped(node, given):
        key, value = (node.graph.call_method("squeeze", (heads, 2)) for heads in (key, value))
        node.args, node.kwargs = (), given | {"key": key, "value": value, "enable_gqa": True}


def _before_repeating(node: Node) -> Node | None:
    """For `x.expand(batch, heads, group, length, width).reshape(batch, heads * group, length, width)`, that `x`."""
    if node.target != "reshape" or (expanded := node.all_input_nodes[0]).target != "expand":
        return None
    source = expanded.all_input_nodes[0]
    before, during, after = (list(map(str, _example(x).shape)) for x in (source, expanded, node))
    is_repeat = len(before) == 5 and before == [*during[:2], "1", *during[3:]]
    return source if is_repeat and [after[0], *after[2:]] == [before[0], *before[3:]] else None


def _is_fused_when_grouped(node: Node, given: dict[str, Any]) -> bool:
    """On a GPU, PyTorch stores the scores of grouped queries unless flash attention or cuDNN takes the call."""
    result, cuda = _example(node), torch.backends.cuda
    if not result.is_cuda:
        return True
    with result.fake_mode:  # type: ignore[attr-defined]
        query = _example(given["query"]).to(result.dtype)
        key, value = (_example(_before_repeating(given[x]) or node).squeeze(2).to(result.dtype) for x in TENSORS[1:])
        mask = given["attn_mask"] and _example(given["attn_mask"])
        call = cuda.SDPAParams(query, key, value, mask, given["dropout_p"], given["is_causal"], True)
        return cuda.can_use_flash_attention(call) or cuda.can_use_cudnn_attention(call)

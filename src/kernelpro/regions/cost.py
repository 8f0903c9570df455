"""The estimated time of a graph's ops in eager PyTorch, by which its regions are ranked."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import flop_registry

from kernelpro.hardware import Target
from kernelpro.intercept.torch_calls import LibraryCall
from kernelpro.profilers.estimate.call_cost import GAP_US
from kernelpro.profilers.estimate.library_cost import library_cost
from kernelpro.profilers.roofline import tflops
from kernelpro.records import Precision
from kernelpro.regions import nodes

UNKNOWN_SIZE = 64  # stands in for one that depends on values
SHARE_OF_PEAK = 0.5  # that the matmuls reach which the estimate has no model of, such as a convolution's gradient


def eager_ms(node: Node, target: Target, precision: Precision) -> float:
    if not isinstance(node.target, torch._ops.OpOverload) or nodes.is_view(node) or not nodes.results_of(node):
        return 0.0
    given: Any = map_arg(nodes.arguments_of(node), _example)
    name = "scaled_dot_product_attention" if nodes.name_of(node) == nodes.ATTENTION else nodes.name_of(node)
    call = LibraryCall(f"aten.{name}", dict(given), _example(node))
    try:
        cost = library_cost(call, target, precision)
        flops = 0 if cost.flops else _flops(node, call)
    except Exception:  # it only ranks regions, and an odd op must not cost the graph its kernels
        return GAP_US / 1e3
    time_ms = cost.time_ms
    if flops:
        operands = "tf32" if call.inputs[0].dtype == torch.float32 else "bf16"
        time_ms = max(time_ms, flops / tflops(target, operands) / SHARE_OF_PEAK / 1e9)
    return time_ms + GAP_US * cost.kernels / 1e3


def _flops(node: Node, call: LibraryCall) -> float:
    """By PyTorch's own formulas."""
    formula = flop_registry.get(node.target.overloadpacket)  # type: ignore[union-attr]
    return formula(*map_arg(node.args, _example), out_val=call.result) if formula else 0


def _example(node: Node) -> Any:
    def at_example_size(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            shape, strides = tree_map(at_example_size, (list(value.shape), list(value.stride())))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        return (value.node.hint or UNKNOWN_SIZE) if isinstance(value, torch.SymInt) else value

    return tree_map(at_example_size, nodes.value_of(node))

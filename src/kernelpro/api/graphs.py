"""One graph from Dynamo: traced by AOTAutograd, cut into regions, and run with their kernels."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from kernelpro.hardware import Target
from kernelpro.problem.blame import first_line
from kernelpro.problem.live import file_name_for
from kernelpro.records import Precision
from kernelpro.regions import nodes
from kernelpro.regions.attention import rewrite_attention
from kernelpro.regions.cost import eager_ms
from kernelpro.regions.cut import Region, Replacement, cut, shared_outside, with_calls
from kernelpro.regions.decompositions import FOR_TRAINING, is_inner_part
from kernelpro.regions.op_file import OpFile, op_file, signature
from kernelpro.regions.tidy import merge_repeats, tidy
from kernelpro.report.model_result import Phase


@dataclass(eq=False)
class Group:
    """The equal regions of one pass, which share a search; or its ops of one kind that are in no region."""

    phase: Phase
    ops: tuple[str, ...]
    name: str = ""  # for its files
    op: OpFile | None = None
    reason: str | None = None  # why it has no op file
    regions: list[Region] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    eager_ms: float = 0.0
    matmul_ms: float = 0.0

    def add(self, times: Mapping[Node, float]) -> None:
        self.modules.append(nodes.module_of(_main_op(times))[0])
        self.eager_ms += sum(times.values())
        self.matmul_ms += sum(ms for node, ms in times.items() if re.search("mm$|conv|attention", nodes.name_of(node)))


def _main_op(times: Mapping[Node, float]) -> Node:
    """The one by whose module a region is known."""
    return max(times, key=lambda x: (bool(nodes.module_of(x)[0]), nodes.name_of(x) in nodes.MATMULS, times[x]))


class Pass:
    """An ATen graph that AOTAutograd calls with a list of arguments, which it empties as it goes."""

    def __init__(
        self, phase: Phase, module: GraphModule, names: Sequence[str], time_of: Callable[[Node], float]
    ) -> None:
        if phase == "inference":  # the others were merged as one graph
            merge_repeats(module.graph)
        tidy(module.graph)
        self.module, self._boxed_call = module, True  # AOTAutograd's wrappers copy only an instance's attributes
        regions, left = cut(module.graph)
        described = ((node, getattr(node.meta.get("desc"), "idx", None)) for node in module.graph.nodes)
        arguments = {node: names[place] for node, place in described if place is not None and node.op == "placeholder"}
        groups: dict[Any, Group] = {}
        for region in regions:
            times = {node: time_of(node) for node in region.members}
            if (key := signature(region)) not in groups:
                groups[key] = _group_for(phase, region, _main_op(times), arguments)
            groups[key].regions.append(region)
            groups[key].add(times)
        for node in shared_outside(module.graph, regions):
            left[node] = "only an op that is left to PyTorch reads it"
        for node, reason in left.items():
            if (time_ms := time_of(node)) or isinstance(node.target, torch._ops.HigherOrderOperator):
                name = nodes.name_of(node)
                groups.setdefault((name, reason), Group(phase, (name,), reason=reason)).add({node: time_ms})
        self.groups = list(groups.values())
        self.use({})

    def use(self, functions: Mapping[Group, Callable[..., Any]]) -> None:
        """From now on, each of these groups' regions is a call of its function."""
        replacements = {
            region: Replacement(function, group.op.numbers)
            for group, function in functions.items()
            if group.op and group in self.groups
            for region in group.regions
        }
        self._build = partial(with_calls, self.module.graph, replacements)
        self._run: Callable[[list[Any]], Any] | None = None

    def __call__(self, arguments: list[Any]) -> Any:
        if self._run is None:
            graph = self._build()
            graph.set_codegen(_BoxedCodeGen())
            self._run = GraphModule(self.module, graph).forward
        return self._run(arguments)


def _group_for(phase: Phase, region: Region, costliest: Node, arguments: Mapping[Node, str]) -> Group:
    ops = tuple(dict.fromkeys(nodes.name_of(x).strip("_") for x in region.members if not nodes.is_item(x)))
    path, kind = nodes.module_of(costliest)
    layer = next((part for part in path.split(".")[::-1] if part.isidentifier()), kind or ops[0])
    name = file_name_for(f"{layer}_backward" if phase == "backward" else layer)
    title = f"A region of a model's {phase} graph, around {path or 'its top level'}. Written by kernelpro."
    try:
        return Group(phase, ops, name, op_file(region, title, arguments))
    except Exception as error:
        return Group(phase, ops, reason=f"it could not be written as an op: {first_line(error)}")


@dataclass(frozen=True)
class Trace:
    function: Callable[..., Any]  # does what the graph does, by way of the passes
    passes: list[Pass]
    eager_ms: float  # estimated, without the work that the backward pass does again


def trace(module: GraphModule, example_inputs: Sequence[Any], target: Target, precision: Precision) -> Trace:
    """`module` itself stays as it is."""
    passes: list[Pass] = []
    names = [_short_name(node.name) for node in module.graph.find_nodes(op="placeholder")]
    time_of, joint_ms = partial(eager_ms, target=target, precision=precision), list[float]()

    def compile_pass(phase: Phase, graph: GraphModule, inputs: Sequence[Any]) -> Pass:
        passes.append(Pass(phase, graph, names, time_of))
        return passes[-1]

    def partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        joint_ms.append(sum(time_of(node) for node in joint.graph.nodes if not is_inner_part(node)))
        merge_repeats(joint.graph)
        return min_cut_rematerialization_partition(joint, inputs, **options)

    rewrite_attention(module := copy_of(module))
    is_training = any(getattr(x.meta.get("example_value"), "grad_fn", None) for x in module.graph.nodes)
    compiler = aot_autograd(
        inference_compiler=partial(compile_pass, "inference"),
        fw_compiler=partial(compile_pass, "forward"),
        bw_compiler=partial(compile_pass, "backward"),
        partition_fn=partition,
        decompositions=FOR_TRAINING if is_training else {},
        keep_inference_input_mutations=True,
    )
    # One search then covers both passes, and shares its budget between them.
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True, cse=False):
        function = compiler(module, example_inputs)
    return Trace(function, passes, sum(joint_ms or (group.eager_ms for one in passes for group in one.groups)))


def copy_of(module: GraphModule) -> GraphModule:
    """With a graph of its own, and the same submodules, constants and notes from Dynamo."""
    twin = GraphModule(module, copy.deepcopy(module.graph))
    vars(twin).update({name: value for name, value in vars(module).items() if name not in vars(twin)})
    twin.meta = dict(module.meta)
    for old, new in zip(module.graph.nodes, twin.graph.nodes, strict=True):
        vars(new).update({name: value for name, value in vars(old).items() if name.startswith("_dynamo")})
    return twin


def _short_name(placeholder: str) -> str:
    """`q_proj_weight` for Dynamo's `l_self_modules_layers_modules_0_modules_q_proj_parameters_weight_`."""
    last = placeholder.lower().rpartition("_modules_")[2]
    name = re.sub(r"^[lg]_+(self_|module_|k?w?args_)?|(parameters|buffers)_", "", last).strip("_")
    return name if name.isidentifier() else f"input_{name}" if name.isdigit() else f"layer_{name}"


def described_arguments(module: GraphModule) -> str:
    """Its inputs' shapes, each once, without the weights."""
    shapes: dict[str, list[str]] = defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        value = node.meta.get("example_value")
        if isinstance(value, torch.Tensor) and not re.search("_(parameters|buffers)_", node.name):
            shapes[f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"].append(node.name)
    return ", ".join(f"{_short_name(names[0])} as {shape}" for shape, names in shapes.items())

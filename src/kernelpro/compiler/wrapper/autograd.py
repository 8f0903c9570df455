"""A forward with its backward pass, as a `torch.autograd.Function`."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass

from torch.utils._pytree import tree_map_only

from kernelpro.compiler.ir.expr import Tensor
from kernelpro.compiler.passes.dependencies import reads
from kernelpro.compiler.wrapper.forward import Forward
from kernelpro.compiler.wrapper.text import call_lines, indented, unbracketed
from kernelpro.problem.graph import Value
from kernelpro.problem.source import parse

PASSES_ON = '"""Returns the outputs, and the tensors and the numbers that the backward pass needs."""'
FIRST_ORDER_ONLY = [
    "if torch.is_grad_enabled():",
    '    raise RuntimeError("The kernels give no second derivatives: for create_graph=True, use the original model.")',
]


@dataclass(frozen=True)
class Training:
    definitions: list[str]  # the two passes, and the class
    body: list[str]  # of the function that applies it


class _Name(str):
    """Stands in a result for the variable that holds a tensor."""

    def __repr__(self) -> str:
        return str(self)


def write_training(forward: Forward, name_for: Callable[[str], str], is_cached: bool) -> Training:
    """The Function gets as an argument each tensor and number that it reads from the call or from the module."""
    class_name, forward_pass, backward_pass = map(name_for, ("Kernels", "forward_pass", "backward_pass"))
    text, program, graph = forward.text, forward.program, forward.program.graph
    read: dict[str, str] = {}
    text.parameters = read
    forward.write_forward_pass()
    first, text.lines = text.lines, []
    text.begin_backward(first)
    returned = [_returned(forward, tensor) for tensor in program.outputs.values()]

    used = {x.base for x in program.gradients.values()} | {x for step in forward.steps.backward for x in reads(step)}
    handed = {value: text.name(x) for value, x in program.cotangents.items()}
    text.lines += [f"{handed[v]} = {handed[v]}.contiguous()" for v, x in program.cotangents.items() if x in used]
    forward.write_steps(forward.steps.backward)
    gradients = {source: text.name(tensor) for source, tensor in program.gradients.items()}

    sources = text.sources()
    parameters = {source: text.parameter(source) for source in sources if source in read or source in graph.gradients}
    text.parameters = text.earlier = None
    second = text.lines + _returning([gradients.get(source, "None") for source in parameters])
    carried = _read_before_written(second, {*parameters.values(), *_written(first)})
    tensors = {*text.variables.values(), *text.dense.values(), *(parameters.get(x.text) for x in forward.externals)}
    saved, others = [x for x in carried if x in tensors], [x for x in carried if x not in tensors]
    first += _returning([f"[{', '.join(names)}]" for names in (returned, saved, others)])
    grads = [handed.get(value) or f"_{number}" for number, value in enumerate(program.outputs)]

    def calling(function: str, arguments: str) -> str:
        return f"cached_call({function}, {arguments})" if is_cached else f"{function}({arguments})"

    constant = [f"outputs[{number}]" for number, value in enumerate(program.outputs) if _is_constant(forward, value)]
    forward_method = [
        f"outputs, saved, ctx.numbers = {calling(forward_pass, '*inputs')}",
        "ctx.save_for_backward(*saved)",
        *(call_lines("ctx.mark_non_differentiable(", constant, indent=8) if constant else []),
        "return outputs[0]" if len(returned) == 1 else "return tuple(outputs)",
    ]
    backward_method = [
        *FIRST_ORDER_ONLY,
        f"with without_autocast(grads[{list(program.outputs).index(next(iter(handed)))}]):",
        f"    return {calling(backward_pass, '*grads, *ctx.saved_tensors, *ctx.numbers')}",
    ]
    methods = [
        *_static_method("forward", ["*inputs"], forward_method),
        "",
        *_static_method("backward", ["*grads"], backward_method),
    ]
    definitions = [
        [*call_lines(f"def {forward_pass}(", list(parameters.values()), "):", 0), *indented([PASSES_ON, *first])],
        [*call_lines(f"def {backward_pass}(", [*grads, *saved, *others], "):", 0), *indented(second)],
        [f"class {class_name}(torch.autograd.Function):", *indented(methods)],
    ]
    return Training(list(map("\n".join, definitions)), _applying(forward, class_name, list(parameters)))


def _is_constant(forward: Forward, output: Value) -> bool:
    return output.dtype.is_floating_point and output not in forward.program.cotangents


def _returned(forward: Forward, tensor: Tensor) -> str:
    """Autograd forbids changing a view that a Function returns, though nobody else can see this one's base."""
    return forward.text.name(tensor) + ".detach()" * (tensor.is_view and not tensor.base.text)


def _names(statement: ast.AST, use: type[ast.expr_context]) -> list[str]:
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)]


def _written(lines: list[str]) -> list[str]:
    return _names(parse("\n".join(lines)), ast.Store)


def _read_before_written(lines: list[str], known: set[str]) -> list[str]:
    read, outer = [], set(known)
    for statement in parse("\n".join(lines)).body:
        read += [name for name in _names(statement, ast.Load) if name in outer]
        outer.difference_update(_names(statement, ast.Store))
    return list(dict.fromkeys(read))


def _returning(values: list[str]) -> list[str]:
    line = f"return {', '.join(values)}"
    return [line] if len(line) < 110 else call_lines("return (", values, indent=120)


def _static_method(name: str, parameters: list[str], body: list[str]) -> list[str]:
    return ["@staticmethod", *call_lines(f"def {name}(", ["ctx", *parameters], "):"), *indented(body)]


def _applying(forward: Forward, class_name: str, sources: list[str]) -> list[str]:
    program = forward.program
    names = {x: _Name(forward.text.names.fresh("output")) for x in program.outputs}
    result = unbracketed(forward.text.result(tree_map_only(Value, names.__getitem__, program.graph.result)))
    if result == (flat := ", ".join(names.values())):
        return call_lines(f"return {class_name}.apply(", sources)
    return [*call_lines(f"{flat} = {class_name}.apply(", sources), f"return {result}"]

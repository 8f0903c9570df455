"""An op as the line of PyTorch that runs it."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Call, Scalar, Tensor
from kernelpro.compiler.ir.index import Poly
from kernelpro.compiler.lower.context import Context
from kernelpro.problem.scalars import Term, value_of

# A stored tensor may have another layout than in the original, where `view` was allowed.
SPELLINGS = {
    "view": "reshape",
    "_unsafe_view": "reshape",
    "numpy_T": "T",
    "matrix_H": "H",
}
SHAPED_AS = {"expand_as": "expand", "view_as": "reshape", "reshape_as": "reshape"}  # the other may never be stored
PROPERTIES = {"T", "H", "mT", "mH"}


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, list | tuple):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return "device" if isinstance(value, torch.device) else repr(value)


def library_call(c: Context, arguments: dict[str, Any]) -> Call:
    """`arguments` are the op's, with tensors of the IR in place of captured ones."""
    operands: list[Tensor | Poly | Scalar] = []

    def show(argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"[{', '.join(map(show, argument))}]"
        if isinstance(argument, Tensor | Poly | Term):
            operands.append(c.host(argument) if isinstance(argument, Term) else argument)
            return "{}"
        return literal(argument).replace("{", "{{").replace("}", "}}")

    if c.op.name == "module":
        state = arguments["hx"]
        first = show(arguments["input"])
        given = "" if not state else f", {show(state[0])}" if len(state) == 1 else f", ({show(state)[1:-1]})"
        targets = "{}, {}" if len(c.op.results) == 2 else "{}, ({}, {})"
        name = "lstm" if len(c.op.results) == 3 else "rnn"
        return Call(name, f"{arguments['layer']}({first}{given})", tuple(operands), targets=targets)
    if c.op.name == "tensor":
        return Call("tensor", f"torch.tensor({show(arguments['data'])}, dtype={arguments['dtype']}, device=device)", ())
    if c.op.name in SHAPED_AS:
        template = f"{show(arguments['self'])}.{SHAPED_AS[c.op.name]}({show(arguments['other'].shape)})"
        return Call(c.op.name, template, tuple(operands))
    if c.op.name == "slice":
        tensor, dim = show(arguments["self"]), arguments["dim"] % len(arguments["self"].shape)
        ends = ("" if arguments[end] is None else show(arguments[end]) for end in ("start", "end"))
        step = "" if arguments["step"] == 1 else f":{show(arguments['step'])}"
        return Call("slice", f"{tensor}[{':, ' * dim}{':'.join(ends)}{step}]", tuple(operands))
    schema = c.op.overload._schema.arguments
    given_ones = [a for a in schema if not (a.has_default_value() and _is_default(arguments[a.name], a.default_value))]
    last = max((schema.index(a) for a in given_ones if not a.kwarg_only), default=-1)
    tape = [show(arguments[name]) for name in ("<tape>", "<gradients>") if name in arguments]
    shown = [show(arguments[a.name]) for a in schema[: last + 1]]
    shown += [f"{a.name}={show(arguments[a.name])}" for a in given_ones if a.kwarg_only]
    count = len(c.op.results) + len(c.op.absent)
    if c.op.taped:
        given = ", ".join([*tape, f"torch.ops.{c.op.overload}", str(list(c.op.taped)), *shown])
        template = f"{'gradients_from_tape' if tape else 'with_tape'}({given})"
        return Call(c.op.name, template, tuple(operands), targets=_targets(len(c.op.results), ()))
    name = c.op.name if "dtype" in arguments else SPELLINGS.get(c.op.name, c.op.name)
    template = _spelled(name, shown, isinstance(next(iter(arguments.values()), None), Tensor))
    return Call(c.op.name, template, tuple(operands), targets=_targets(count, c.op.absent) * c.op.returns_sequence)


def _targets(count: int, absent: tuple[int, ...]) -> str:
    return ", ".join("_" if place in absent else "{}" for place in range(count)) + "," * (count == 1)


def _is_default(argument: Any, default: Any) -> bool:
    plain = not isinstance(argument, Term) and not (isinstance(argument, tuple) and argument != value_of(argument))
    return plain and argument == (tuple(default) if isinstance(default, list) else default)


def _spelled(name: str, shown: list[str], on_tensor: bool) -> str:
    """Only bindings generated from the schema are sure to take its arguments in its order."""
    if name in PROPERTIES:
        return f"{shown[0]}.{name}"
    if on_tensor and name != "where" and inspect.ismethoddescriptor(getattr(torch.Tensor, name, None)):
        return f"{shown[0]}.{name}({', '.join(shown[1:])})"
    for module, prefix in ((torch, "torch"), (torch.nn.functional, "torch.nn.functional")):
        if inspect.isbuiltin(getattr(module, name, None)):
            return f"{prefix}.{name}({', '.join(shown)})"
    return f"torch.ops.{name if '.' in name else 'aten.' + name}({', '.join(shown)})"

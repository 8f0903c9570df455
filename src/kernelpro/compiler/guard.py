"""The test that an emitted file makes before each call: are the kernels right for these arguments and this model?"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import torch

from kernelpro.compiler.forward import NARROW_LIMIT, Forward
from kernelpro.compiler.host import HostText
from kernelpro.compiler.index import Poly
from kernelpro.compiler.ir import Call, Scalar
from kernelpro.compiler.lower.library import literal
from kernelpro.compiler.naming import call_lines
from kernelpro.compiler.sizes import Condition
from kernelpro.problem.capture import attribute_text
from kernelpro.problem.graph import Graph

# In float32, autocast changes only these. Ops that come from a decomposition might hide one, so the list is generous.
NARROWED_BY_AUTOCAST = re.compile(r"conv|linear|mm|mv|matmul|dot|einsum|attention|prelu|addr|cell|outer|inner|chain")


@dataclass(frozen=True)
class Guard:
    lines: list[str]
    settings: list[str]  # the rows of the table of layers, and of the attributes that must keep their values


def write_guard(forward: Forward, pins: dict[Any, Any], table: str) -> Guard:
    """For a forward whose body has been written. `pins` are numbers that may have one value only."""
    graph = forward.program.graph
    text = HostText(forward.program, forward.size_name)
    text.texts = forward.text.texts
    mismatches = {f"not has_settings(self, {table})": "a layer, a hook, a setting or the mode is another"}
    for mismatch, reason in (mismatches | _other_arguments(graph)).items():
        text.lines += [f"if {mismatch}:", f"    return {json.dumps(reason)}"]
    text.lines += call_lines("tensors = [", [f"({x.text}, {x.dtype}, {len(x.shape)})" for x in forward.externals], "]")
    text.lines += [*call_lines("if reason := launch_obstacle(", _launch_terms(forward), "):"), "    return reason"]

    unread = [x for x in forward.externals if not text.read_shape(x.text, x) and x.shape]
    clauses, conditions = _about_symbols(text)
    conditions += [*forward.program.sizes.conditions, *((number, "==", value) for number, value in pins.items())]
    conditions += [(size, "<=", most) for size, most in _limits(forward) if not size.is_constant]
    pinned = {}
    for condition in (x for x in conditions if not forward.program.sizes.origins(x)):
        if attribute := _pinned_attribute(condition, graph):
            pinned[attribute] = graph.sources[attribute].value
        else:
            clauses.append(text.condition(condition).replace(str(NARROW_LIMIT), "2**31 - 2**22"))
    clauses += [f"{x.text}.shape == {text.sizes(x.shape)}" for x in unread]
    return Guard(text.lines + _all_of(clauses), _settings(graph, pinned))


def _launch_terms(forward: Forward) -> list[str]:
    graph, terms = forward.program.graph, ["tensors"]
    if graph.gradients or not graph.tracks_gradients:
        floats = [x.text for x in forward.externals if x.dtype.is_floating_point and graph.tracks_gradients]
        terms.append(f"constants=[{', '.join(text for text in floats if text not in graph.gradients)}]")
    in_full = all(value.dtype not in (torch.float16, torch.bfloat16) for op in graph.ops for value in op.tensors())
    is_ours = not any(isinstance(step, Call) and step.name not in ("copy_", "randint") for step in forward.steps.order)
    if in_full and is_ours and not any(NARROWED_BY_AUTOCAST.search(op.name) for op in graph.ops):
        terms.append("under_autocast=True")
    return terms


def _other_arguments(graph: Graph) -> dict[str, str]:
    """Tests, each with what it finds."""
    tests = {
        f"{given} {'is not' if value is None or isinstance(value, bool) else '!='} {literal(value)}": (
            f"{given} is not {literal(value)}"
        )
        for given, value in graph.fixed.items()
    }
    for given, term in graph.sources.items():
        if not given.startswith("self.") and given.partition("[")[0] in re.findall(r"\w+", graph.parameters):
            test = "not in (int, float)" if isinstance(term.value, float) else "is not int"
            tests[f"type({given}) {test}"] = f"{given} is not a Python {type(term.value).__name__}"
    return tests


def _about_symbols(text: HostText) -> tuple[list[str], list[Condition]]:
    """Symbols are positive, and those that lowering wrote in terms of others still agree with them."""
    sizes, sources = text.program.sizes, text.program.graph.sources
    clauses: list[str] = []
    conditions: list[Condition] = []
    for symbol in (symbol for symbol in sizes.symbols.values() if not symbol.origin):
        is_dimension = re.fullmatch(r".*\.shape\[\d+\]", symbol.text)  # those are checked as whole shapes
        if symbol.text in sources and (value := sizes.resolve(symbol.poly)).is_constant:
            conditions.append((Scalar(symbol.name, symbol.text, (), torch.int64), "==", value.hint))
        elif symbol in sizes.bindings and not is_dimension:
            clauses.append(f"{text.reading(symbol)} == {text.size(symbol.poly)}")
        elif symbol.text in sources or (symbol.operands and symbol.name != "shares"):
            clauses.append(f"{text.size(symbol.poly)} > 0")
    return clauses, conditions


def _limits(forward: Forward) -> list[tuple[Poly, int]]:
    """Those of the schedules, and 32 bits for a few large tensors that between them grow with every size."""
    sizes = forward.program.sizes
    narrow: list[tuple[Poly, int]] = []
    covered = {*forward.text.texts, *forward.compiled_in}
    for size in sorted(forward.narrow, key=lambda size: (-size.hint, len(size.atoms))):
        if not sizes.origins((size, "<=", NARROW_LIMIT)) and not (narrow and covered.issuperset(sizes.needs(size))):
            covered.update(sizes.needs(size))
            narrow.append((size, NARROW_LIMIT))
    return [*forward.limits.items(), *narrow]


def _pinned_attribute(condition: Condition, graph: Graph) -> str | None:
    left, op, right = condition
    if not isinstance(left, Scalar) or isinstance(right, Poly | Scalar) or left.template not in graph.sources:
        return None
    is_attribute = left.template.startswith("self.") and not left.template.endswith("]")
    return left.template if is_attribute and (op == "==" or type(graph.sources[left.template].value) is bool) else None


def _all_of(clauses: list[str]) -> list[str]:
    if not clauses:
        return ["return None"]
    first, *others = dict.fromkeys(clauses)
    lines = ["fits = (", f"    {first}", *(f"    and {clause}" for clause in others), ")"]
    line = " and ".join([f"fits = {first}", *others])
    return [
        *([line] if len(line) < 100 else lines),
        'return None if fits else "a size or a scalar is out of their range"',
    ]


def _settings(graph: Graph, pinned: dict[str, Any]) -> list[str]:
    rows = {path: dict(layer.attributes) for path, layer in graph.settings.items()}
    prefixes = sorted(((attribute_text(path) + ".", path) for path in rows), key=lambda pair: -len(pair[0]))
    for text, value in pinned.items():
        prefix, path = next(pair for pair in prefixes if text.startswith(pair[0]))
        rows[path][text.removeprefix(prefix)] = value
    lines = []
    for path, layer in graph.settings.items():
        items = [f'"{name}": {literal(value)}' for name, value in rows[path].items()]
        lines += call_lines(f'"{path}": ("{layer.kind}", {layer.hooks}, {{', items, "}),")
    return lines

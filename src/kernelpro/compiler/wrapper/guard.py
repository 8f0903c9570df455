"""The test that an emitted file makes before each call: are the kernels right for these arguments and this model?"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.compiler.ir.expr import Call, Scalar
from kernelpro.compiler.ir.index import Poly
from kernelpro.compiler.ir.sizes import Condition
from kernelpro.compiler.loops.offsets import NARROW_LIMIT
from kernelpro.compiler.lower.library import literal
from kernelpro.compiler.wrapper.forward import Forward
from kernelpro.compiler.wrapper.host import HostText, variables_of
from kernelpro.compiler.wrapper.text import call_lines
from kernelpro.problem.graph import Free, Graph, Op
from kernelpro.problem.scalars import Term

# In float32, autocast changes only these. Ops that come from a decomposition might hide one, so the list is generous.
NARROWED_BY_AUTOCAST = re.compile(r"conv|linear|mm|mv|matmul|dot|einsum|attention|prelu|addr|cell|outer|inner|chain")


@dataclass(frozen=True)
class Guard:
    lines: list[str]
    settings: dict[Any, Any]  # as `problem.matching` reads them


def write_guard(forward: Forward, pins: dict[Any, Any], table: str) -> Guard:
    """For a forward whose body has been written. `pins` are numbers that may have one value only."""
    graph = forward.program.graph
    text = HostText(forward.program, forward.size_name)
    text.texts = forward.text.texts
    text.lines += [
        f"if setting := changed_setting(self, {json.dumps(table)}):",
        '    return f"self{setting} is not as it was"',
    ]
    for mismatch, reason in (_modes(graph) | _other_arguments(graph)).items():
        text.lines += [f"if {mismatch}:", f"    return {json.dumps(reason)}"]
    text.lines += call_lines("tensors = [", [f"({x.text}, {x.dtype}, {len(x.shape)})" for x in forward.externals], "]")
    text.lines += [*call_lines("if reason := launch_obstacle(", _launch_terms(forward), "):"), "    return reason"]

    unread = [x for x in forward.externals if not text.read_shape(x.text, x) and x.shape]
    clauses, conditions = _about_symbols(text)
    conditions += [*forward.program.sizes.conditions, *((number, "==", value) for number, value in pins.items())]
    conditions += [(size, "<=", most) for size, most in forward.limits.items() if not size.is_constant]
    pinned = {}
    for condition in (x for x in conditions if not forward.program.sizes.origins(x)):
        if attribute := _pinned_attribute(condition, graph):
            pinned[attribute] = graph.sources[attribute].value
        else:
            clauses.append(text.condition(condition).replace(str(NARROW_LIMIT), "2**31 - 2**22"))
    clauses += [f"{x.text}.shape == {text.sizes(x.shape)}" for x in unread]
    for clause in dict.fromkeys(graph.clauses):
        reason = "two of its tensors are one" if clause.startswith("len(") else f"they need `{clause}`"
        text.lines += [f"if not ({clause}):", f"    return {json.dumps(reason)}"]
    return Guard(text.lines + _all_of(clauses, forward), _settings(forward, pinned))


def _launch_terms(forward: Forward) -> list[str]:
    graph, terms = forward.program.graph, ["tensors"]
    if graph.gradients or not graph.tracks_gradients:
        floats = [x.text for x in forward.externals if x.dtype.is_floating_point and graph.tracks_gradients]
        terms.append(f"constants=[{', '.join(text for text in floats if text not in graph.gradients)}]")
    in_full = all(value.dtype not in (torch.float16, torch.bfloat16) for op in graph.ops for value in op.tensors())
    is_ours = not any(isinstance(step, Call) and step.name not in ("copy_", "randint") for step in forward.steps.order)
    if (
        in_full
        and is_ours
        and not graph.asks_for_autocast
        and not any(NARROWED_BY_AUTOCAST.search(op.name) for op in graph.ops)
    ):
        terms.append("under_autocast=True")
    return terms


def _modes(graph: Graph) -> dict[str, str]:
    tests = {"has_global_hooks()": "there are hooks for all modules"} if "'hooks()'" in repr(graph.settings) else {}
    if any(x.dtype == graph.default_dtype for op in graph.ops if _takes_default_dtype(op) for x in op.results):
        tests[f"torch.get_default_dtype() != {graph.default_dtype}"] = "the default dtype is another"
    return tests


def _takes_default_dtype(op: Op) -> bool:
    return op.name == "tensor" or not (
        op.arguments.get("dtype") or any(x.dtype.is_floating_point for x in op.tensors())
    )


def _takes_ints_for_floats(graph: Graph) -> bool:
    """An int in place of a float gives the same result, unless it meets an integer tensor or decides a type."""
    scaled = [
        op for op in graph.ops if any(isinstance(x, Term) and type(x.value) is float for x in op.arguments.values())
    ]
    are_floats = all(op.tensors() and all(x.dtype.is_floating_point for x in op.tensors()) for op in scaled)
    return are_floats and not graph.asks_for_types and not any(isinstance(x, Term) for x in tree_leaves(graph.result))


def _other_arguments(graph: Graph) -> dict[str, str]:
    """Tests, each with what it finds."""
    tests = {
        f"{given} {'is not' if value is None or isinstance(value, bool) else '!='} {literal(value)}": (
            f"{given} is not {literal(value)}"
        )
        for given, value in graph.fixed.items()
    }
    for given, term in graph.sources.items():
        if not given.startswith("self.") and given.partition("[")[0] in variables_of(graph):
            test = f"type({given}) is not int"
            if isinstance(term.value, float):
                test = f"not isinstance({given}, float)" + f" and {test}" * _takes_ints_for_floats(graph)
            tests[test] = f"{given} is not a Python {type(term.value).__name__}"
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


def _pinned_attribute(condition: Condition, graph: Graph) -> str | None:
    left, op, right = condition
    if not isinstance(left, Scalar) or isinstance(right, Scalar) or left.template not in graph.sources:
        return None
    if isinstance(right, Poly) and not right.is_constant:
        return None
    is_pinned = op == "==" or type(graph.sources[left.template].value) is bool
    return left.template if left.template.startswith("self.") and is_pinned else None


def _all_of(clauses: list[str], forward: Forward) -> list[str]:
    written = [x.text for x in forward.written]
    opening = call_lines("if overlaps([", written, "], [row[0] for row in tensors]):")
    ending = [*opening, '    return "a tensor that it writes shares memory"'] * bool(written) + ["return None"]
    if not clauses:
        return ending
    first, *others = dict.fromkeys(clauses)
    lines = ["fits = (", f"    {first}", *(f"    and {clause}" for clause in others), ")"]
    line = " and ".join([f"fits = {first}", *others])
    return [
        *([line] if len(line) < 100 else lines),
        "if not fits:",
        '    return "a size or a scalar is out of their range"',
        *ending,
    ]


def _settings(forward: Forward, pinned: dict[str, Any]) -> dict[Any, Any]:
    graph = forward.program.graph
    kinds = {"<float>": "<number>"} if _takes_ints_for_floats(graph) else {}
    settings = tree_map_only(Free, lambda x: pinned.get(x.source, kinds.get(x.kind, x.kind)), graph.settings)
    return settings | ({"frozen": "<any>"} if forward.steps.precomputed else {})

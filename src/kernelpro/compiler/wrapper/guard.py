"""The test that an emitted file makes before each call: are the kernels right for these arguments and this model?"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.compiler.ir.expr import Scalar, Tensor
from kernelpro.compiler.ir.index import Poly, Symbol, poly
from kernelpro.compiler.ir.sizes import Condition
from kernelpro.compiler.lower.library import literal
from kernelpro.compiler.wrapper.forward import Forward
from kernelpro.compiler.wrapper.host import ModuleText, variables_of
from kernelpro.compiler.wrapper.text import call_lines, indented
from kernelpro.problem.autocast import DEVICES, DTYPES, has_rule
from kernelpro.problem.graph import Free, Graph, Op
from kernelpro.problem.scalars import Term

LIMITS_SHOWN = 4


@dataclass(frozen=True)
class Guard:
    lines: list[str]
    settings: dict[Any, Any]  # as `problem.matching` reads them
    covers: str  # the calls that it lets through, for people


def write_guard(forward: Forward, pins: dict[Any, Any], table: str) -> Guard:
    """For a forward whose body has been written. `pins` are numbers that may have one value only."""
    graph = forward.program.graph
    text = ModuleText(
        forward.program, forward.new_names(variables_of(forward.program.graph)), forward.tile_counts, forward.meaning
    )
    shapes, clauses = _shapes(forward, text)
    more, conditions = _about_symbols(text)
    conditions += [*forward.program.sizes.conditions, *((number, "==", value) for number, value in pins.items())]
    conditions += [(size, "<=", most) for size, most in forward.limits.items() if not size.is_constant]
    conditions = [x for x in conditions if not any(_implies(other, x) for other in conditions)]
    pinned, limits = {}, []
    for condition in (x for x in conditions if not forward.program.sizes.origins(x)):
        if attribute := _pinned_attribute(condition, graph):
            pinned[attribute] = graph.sources[attribute].value
        else:
            limits.append(text.condition(condition))

    lines = [
        f"if setting := changed_setting(self, {json.dumps(table)}):",
        '    return f"self{setting} is not as it was"',
    ]
    for mismatch, reason in (_modes(graph) | _other_arguments(graph)).items():
        lines += [f"if {mismatch}:", f"    return {json.dumps(reason)}"]
    rows = [f"({x.text}, {x.dtype}, {json.dumps(shapes[x])})," for x in forward.externals]
    terms = _launch_terms(forward)
    lines += [
        "tensors = [",
        *indented(rows),
        "]",
        *_autocast_lines(graph),
        *call_lines("if reason := check_tensors(", terms, "):"),
        "    return reason",
    ]
    for clause in dict.fromkeys(graph.clauses):
        reason = "two of its tensors are one" if clause.startswith("len(") else f"they need `{clause}`"
        lines += [f"if not ({clause}):", f"    return {json.dumps(reason)}"]
    lines += [*text.lines, *_all_of([*clauses, *more, *limits], forward)]
    return Guard(lines, _settings(forward, pinned), _covered(forward, shapes, [*limits, *graph.clauses]))


def _implies(condition: Condition, other: Condition) -> bool:
    """Whether it is a tighter limit on the same size."""
    is_alike = condition[0] is other[0] and condition[1] == other[1] == "<="
    limits = [poly(x[2]) for x in (condition, other) if is_alike and isinstance(x[2], int | Poly)]
    return len(limits) == 2 and (limits[1] - limits[0] - 1).never_negative()


def _shapes(forward: Forward, text: ModuleText) -> tuple[dict[Tensor, list[int | str]], list[str]]:
    """For `check_tensors`, which requires dimensions with one label to be equal; and clauses for what labels say."""
    labels: dict[Poly, int | str] = {}
    clauses = []
    for tensor in forward.externals:
        for dim, size in ((dim, size) for dim, size in enumerate(tensor.shape) if size not in labels):
            if isinstance(symbol := size.atom, Symbol) and symbol.dimension_of and not symbol.operands:
                labels[size] = text.size_name(symbol)
            else:
                labels[size] = size.hint if size.is_constant else text.size(size)
                clauses += [] if size.is_constant else [f"{tensor.text}.shape[{dim}] == {labels[size]}"]
    return {tensor: [labels[size] for size in tensor.shape] for tensor in forward.externals}, clauses


def _covered(forward: Forward, shapes: dict[Tensor, list[int | str]], limits: list[str]) -> str:
    graph = forward.program.graph
    tensors = [
        f"{x.text} as {str(x.dtype).removeprefix('torch.')} [{', '.join(map(str, shapes[x]))}]"
        for x in forward.externals
        if x.text in graph.inputs
    ]
    fixed = [f"{name}={literal(value)}" for name, value in graph.fixed.items()]
    limits, known = list(dict.fromkeys(limits)), _words([*tensors, *variables_of(graph)])
    shown = [x for x in limits if _words([x]) <= known and not x.endswith(" != 1")][:LIMITS_SHOWN]
    sizes = f"any sizes with {' and '.join(shown)}" if shown else "any sizes"
    sizes += " (`guard` has further conditions)" * (len(shown) < len(limits))
    gradients = "with gradients" if graph.gradients else "no gradients" if graph.tracks_gradients else ""
    return "; ".join(filter(None, [", ".join([*tensors, *fixed]), sizes, gradients, _autocasts(graph)]))


def _autocasts(graph: Graph) -> str:
    """Nothing if any will do."""
    devices: dict[str, list[str]] = {}
    for device, dtype in filter(None, graph.autocasts):
        devices.setdefault(device, []).append(str(dtype).removeprefix("torch."))
    kinds = " and ".join(f"{' or '.join(dtypes)} on {device}" for device, dtypes in devices.items())
    if None not in graph.autocasts:
        return f"only under autocast to {kinds}"
    if len(graph.autocasts) > len(DEVICES) * len(DTYPES):
        return ""
    return f"no autocast but to {kinds}" if kinds else "no autocast"


def _words(texts: list[str]) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", " ".join(texts)))


def _launch_terms(forward: Forward) -> list[str]:
    graph, terms = forward.program.graph, ["tensors"]
    if graph.gradients or not graph.tracks_gradients:
        floats = [x.text for x in forward.externals if x.dtype.is_floating_point and graph.tracks_gradients]
        terms.append(f"constants=[{', '.join(text for text in floats if text not in graph.gradients)}]")
    return terms + ["autocasts=autocasts", "rules=rules"] * any(graph.autocasts)


def _autocast_lines(graph: Graph) -> list[str]:
    """Releases differ: from 2.11 to 2.13, CUDA's autocast got a rule for `rms_norm`."""
    if not any(graph.autocasts):
        return []
    forward = takewhile(lambda op: op.name != "cotangent", graph.ops)
    ops = dict.fromkeys(op.overload for op in forward if op.overload and not op.overload.is_view)
    rules = [f'"{op.name()}": {json.dumps([x for x in DEVICES if has_rule(op, x)])}' for op in ops]
    states = [f'("{state[0]}", {state[1]})' if state else "None" for state in graph.autocasts]
    return [*call_lines("autocasts = [", states, "]"), *call_lines("rules = {", rules, "}")]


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


def _about_symbols(text: ModuleText) -> tuple[list[str], list[Condition]]:
    """Symbols are positive, and those that lowering wrote in terms of others still agree with them."""
    sizes, sources = text.program.sizes, text.program.graph.sources
    clauses: list[str] = []
    conditions: list[Condition] = []
    for symbol in (symbol for symbol in sizes.symbols.values() if not symbol.origin):
        is_dimension = symbol.dimension_of and not symbol.operands  # those are checked as whole shapes
        if symbol.text in sources and (value := sizes.resolve(symbol.poly)).is_constant:
            conditions.append((Scalar(symbol.name, symbol.text, (), torch.int64), "==", value.hint))
        elif symbol in sizes.bindings and not is_dimension:
            clauses.append(f"{text.reading(symbol)} == {text.size(symbol.poly)}")
        elif symbol.text in sources or (symbol.operands and not symbol.is_positive):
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
    line = f"if not ({' and '.join([first, *others])}):"
    test = (
        [line] if len(line) < 110 else ["if not (", f"    {first}", *(f"    and {clause}" for clause in others), "):"]
    )
    return [*test, '    return "a size or a scalar is out of their range"', *ending]


def _settings(forward: Forward, pinned: dict[str, Any]) -> dict[Any, Any]:
    graph = forward.program.graph
    kinds = {"<float>": "<number>"} if _takes_ints_for_floats(graph) else {}
    settings = tree_map_only(Free, lambda x: pinned.get(x.source, kinds.get(x.kind, x.kind)), graph.settings)
    return settings | ({"frozen": "<any>"} if forward.steps.precomputed else {})

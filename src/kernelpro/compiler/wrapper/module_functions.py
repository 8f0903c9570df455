"""One module's functions in the kernel file: the one that runs its kernels, its guard, and its new forward."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from kernelpro.compiler.wrapper.autograd import write_training
from kernelpro.compiler.wrapper.forward import Forward
from kernelpro.compiler.wrapper.guard import Guard, write_guard
from kernelpro.compiler.wrapper.host import parameter_names, variables_of
from kernelpro.compiler.wrapper.text import Names, indented
from kernelpro.problem.graph import Graph, variable_for
from kernelpro.problem.source import renamed

NameFor = Callable[[str], str]  # the file's name for one of a module's globals, such as "guard"
GUARD_DOCSTRING = '"""Why the kernels were not made for a call like this, or None if they were."""'


@dataclass(frozen=True)
class ModuleCode:
    running: list[str]  # definitions
    forward: list[str]  # lines: a method of `ModelNew`, or a function for a submodule
    guard_source: str
    guard: Guard


def module_code(forward: Forward, pins: dict[Any, Any], name_for: NameFor, record: str, replays: bool) -> ModuleCode:
    """`record` names the function that makes a replay of the forward, if any. With `replays`, both passes get one."""
    parameters = _parameters(forward.program.graph)
    training = write_training(forward, name_for, replays) if forward.program.gradients else None
    body = training.body if training else forward.body()
    guard = write_guard(forward, pins, name_for("SETTINGS"))
    running = "\n".join([f"def {name_for('run_kernels')}({parameters}):", *indented(body)])
    guard_source = "\n".join([f"def {name_for('guard')}({parameters}):", *indented([GUARD_DOCSTRING, *guard.lines])])
    definitions = [*(training.definitions if training else []), running]
    return ModuleCode(definitions, _entry(forward, name_for, record), guard_source, guard)


def _parameters(graph: Graph) -> str:
    return ", ".join(["self", *variables_of(graph)])


def _passed_on(parameter: Parameter) -> str:
    stars = "*" * (parameter.kind == Parameter.VAR_POSITIONAL) + "**" * (parameter.kind == Parameter.VAR_KEYWORD)
    return f"{parameter.name}=" * (parameter.kind == Parameter.KEYWORD_ONLY) + stars + variable_for(parameter.name)


def _entry(forward: Forward, name_for: NameFor, record: str) -> list[str]:
    graph = forward.program.graph
    variables, parameters = variables_of(graph), parameter_names(graph.parameters)
    passed = list(map(_passed_on, parameters))
    original = (
        f"type(self).forward({', '.join(['self', *passed])})" if graph.path else f"super().forward({', '.join(passed)})"
    )
    running = [
        name_for("run_kernels"),
        forward.externals[0].text,
        *([record] if record and not graph.gradients else []),
    ]
    check = f"call.check({name_for('guard')}{', writes=True' * bool(forward.written)})"
    if any(re.match(r"(not )?(hasattr|isinstance)\(", x) for x in graph.clauses):  # no part of a call's signature
        check = f"{name_for('guard')}({_parameters(graph)})"
    body = [
        f"call = Call({', '.join(['self', name_for('SETTINGS'), *variables])})",
        f"if reason := {check}:",
        "    warn_uncovered(reason)",
        f"    return {original}",
    ]
    run = f"return call.run({', '.join(running)})"
    if forward.text.expects_sizes and not (forward.written or forward.program.effects):
        body += [
            "try:",
            f"    {run}",
            "except UnexpectedSize:",
            "    warn_uncovered(UNEXPECTED_SIZE)",
            f"    return {original}",
        ]
    else:
        body.append(run)
    names = [parameter.name for parameter in parameters]
    this, signature = Names(names).fresh("self_") if "self" in names else "self", graph.parameters
    signature = renamed(signature, {x: f"math.{x}" for x in ("inf", "nan") if x not in names})
    header = f"def {name_for('forward') if graph.path else 'forward'}({', '.join(filter(None, [this, signature]))}):"
    if names == variables:
        return [header, *indented(body)]
    inner = name_for("forward_renamed")
    call = f"{inner}({', '.join([this, *names])})" if graph.path else f"{this}.{inner}({', '.join(names)})"
    return [header, f"    return {call}", "", f"def {inner}({_parameters(graph)}):", *indented(body)]

"""Assemble the kernel file: kernels and launchers, forwards, the original model, `ModelNew`, guards, support code."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from kernelpro.compiler.backends.base import Backend
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper import support_code
from kernelpro.compiler.wrapper.functions import Functions
from kernelpro.compiler.wrapper.host import variables_of
from kernelpro.compiler.wrapper.imports import IMPORTS, import_order
from kernelpro.compiler.wrapper.module_functions import ModuleCode, NameFor, module_code
from kernelpro.compiler.wrapper.naming import SizeMeanings
from kernelpro.compiler.wrapper.settings_table import settings_table, title_of
from kernelpro.compiler.wrapper.text import LINE, Names, indented
from kernelpro.problem import Problem
from kernelpro.problem.carry import CarriedSource, carried_source
from kernelpro.problem.graph import Graph
from kernelpro.problem.source import globals_read, renamed

FREEZING = """frozen = None  # what the kernels have worked out from the weights

def _apply(self, *args, **kwargs):
    self.frozen = None
    return super()._apply(*args, **kwargs)

def _load_from_state_dict(self, *args, **kwargs):
    self.frozen = None
    return super()._load_from_state_dict(*args, **kwargs)
"""


@dataclass(frozen=True)
class Emitted:
    source: str
    functions: dict[Kernel, str]
    covers: str


def emit(
    problem: Problem,
    parts: list[Steps],
    schedule_of: Callable[[Kernel], Schedule],
    pins: dict[str, dict[Any, Any]],
    graphed: bool,
    backend: Backend,
) -> Emitted:
    carried = carried_source(problem)
    constants = {name: value for name, value in vars(problem.module()).items() if type(value) is int}
    ours = {
        *(x.name for x in IMPORTS),
        *support_code.definitions(backend.support(Functions(Names()))),
        *backend.reserved,
    }
    arguments = (name for steps in parts for name in variables_of(steps.program.graph))
    functions = Functions(Names([*carried.names, *ours, *arguments]))
    record = "record_graph" if graphed else "record_launches" * backend.replays_launches
    launched: dict[Kernel, str] = {}
    modules: dict[str, ModuleCode] = {}  # by the prefix of their names. Layers whose code is the same share one.
    patches = []

    def names_with(prefix: str) -> NameFor:
        def name_for(name: str) -> str:
            start = prefix.upper() if name.isupper() else prefix.title().replace("_", "") if name.istitle() else prefix
            return functions.names.of((prefix, name), start + name)

        return name_for

    for steps in parts:
        graph, is_one_step = steps.program.graph, len(steps.order) - len(steps.backward) == 1
        is_whole_op = is_one_step and not graph.path and re.fullmatch(r"[a-z][a-z0-9_]{2,}", problem.name)
        meaning, title = SizeMeanings(steps.program, constants), problem.name if is_whole_op else ""
        for prefix in _prefixes(graph):
            forward = backend.forward(steps, meaning, ours, functions, schedule_of, title)
            code = module_code(forward, pins[graph.path], names_with(prefix), record, backend.replays_launches)
            if modules.setdefault(prefix, code) == code:
                break
        launched |= forward.launched
        if graph.path:
            kind, function = graph.settings["original()"]["is"], names_with(prefix)("forward")
            patches.append(f'replace_forward(self, "{graph.path}", "{kind}", {function})')

    code_blocks = [*backend.device_code(functions), *(x for module in modules.values() for x in module.running)]
    if patches:
        code_blocks += ["\n".join(module.forward) for module in modules.values()]
        methods = [
            "def __init__(self, /, *args, **kwargs):",
            *indented(["super().__init__(*args, **kwargs)", *patches]),
        ]
        covers = f"calls of {len(patches)} of its layers, as their guards say; the rest of the forward runs as written"
    else:
        methods = [*(FREEZING.split("\n") if parts[0].precomputed else []), *modules[""].forward]
        covers = modules[""].guard.covers
    after = ["\n".join(["class ModelNew(Model):", *indented(methods)])]
    for prefix, module in modules.items():
        after += [
            module.guard_source,
            settings_table(names_with(prefix)("SETTINGS"), module.guard.settings, functions.names),
        ]
    header = _header(problem, backend, covers)
    return Emitted(_linked(header, code_blocks, carried, after, backend, functions), launched, covers)


def _prefixes(graph: Graph) -> Iterator[str]:
    """For the names of a module's functions, until one is free or has the same code."""
    title = graph.path and title_of(graph.settings["original()"])
    yield f"{title}_" if title else ""
    yield from (f"{title}_{number}_" for number in count(2))


def _linked(
    header: str, before: list[str], carried: CarriedSource, after: list[str], backend: Backend, functions: Functions
) -> str:
    """Adds the support code and the imports that our code reads. Ours give way to the op's own names."""
    first, last = "\n\n\n".join(before), "\n\n\n".join(after)
    read = globals_read(f"{first}\n{last}")
    definitions = support_code.needed(read, backend.support(functions))
    support = "\n\n\n".join(definitions.values())
    supporting = globals_read(support)
    imports = {x.name: x for x in (*IMPORTS, *backend.imports) if x.name in read | supporting}
    others = {name for name, x in imports.items() if not carried.binds_as(name, x.statement())}
    new_names = {name: f"{name}_" for name in carried.names & {*definitions, *backend.globals, *others}}
    first, last, support = (renamed(text, new_names) for text in (first, last, support))
    lines = {name: x.statement(new_names.get(name)) for name, x in imports.items()}
    opening = sorted({*(lines[name] for name in read & lines.keys()), *carried.imports}, key=import_order)
    later = sorted((lines[name] for name in supporting & lines.keys()), key=import_order)
    blocks = ["\n".join([header, "", *opening]), first, *carried.definitions, last]
    return "\n\n\n".join([*blocks, "\n".join([support_code.HEADING, *later]), support]) + "\n"


def _header(problem: Problem, backend: Backend, covers: str) -> str:
    name, plain = re.sub(r"[^\w. -]", "_", problem.path.name), covers.replace("\\", "\\\\").replace('"', "'")
    about = textwrap.fill(f"The kernels cover: {plain}.", LINE, break_long_words=False)
    others = "`ModelNew` stands in for `Model`. Any other call goes to the original forward, with a warning."
    return f'"""{backend.title} kernels for {name}, written by kernelpro.\n\n{about}\n{others}\n"""'

"""Assemble the kernel file: kernels, forwards, the original model, and `ModelNew`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from kernelpro.compiler.backends.triton.ops import HELPERS
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper import support_code
from kernelpro.compiler.wrapper.autograd import write_training
from kernelpro.compiler.wrapper.docstrings import formula
from kernelpro.compiler.wrapper.forward import Forward, Functions
from kernelpro.compiler.wrapper.guard import write_guard
from kernelpro.compiler.wrapper.host import SizeNames, parameter_names, variables_of
from kernelpro.compiler.wrapper.settings_table import settings_table
from kernelpro.compiler.wrapper.text import Names, indented
from kernelpro.problem import Problem
from kernelpro.problem.carry import carried_source
from kernelpro.problem.graph import Graph, variable_for
from kernelpro.problem.source import globals_read, renamed

MODULES = "contextlib ctypes cupy enum functools hashlib inspect itertools math numpy operator os pathlib re sys torch"
IMPORTS = {
    **{name: f"import {name}" for name in (*MODULES.split(), "triton", "types", "warnings", "weakref")},
    "collections": "import collections.abc",
    "importlib": "import importlib.metadata",
    "find_nvidia_header_directory": "from cuda.pathfinder import find_nvidia_header_directory",
    "tree_leaves": "from torch.utils._pytree import tree_leaves",
    "tree_map_only": "from torch.utils._pytree import tree_map_only",
    "WeakIdKeyDictionary": "from torch.utils.weak import WeakIdKeyDictionary",
    "TensorDescriptor": "from triton.tools.tensor_descriptor import TensorDescriptor",
    "tl": "import triton.language as tl",
    "libdevice": "from triton.language.extra import libdevice",
}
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


def _with_helpers(text: str) -> str:
    """Adds the device functions that Triton kernels call."""
    kernels = "\n".join(block for block in text.split("\n\n\n") if block.startswith("@triton.jit"))
    helpers = [helper for name, helper in HELPERS.items() if re.search(rf"(?<![.\w]){name}\b", kernels)]
    return "\n\n\n".join([*helpers, text])


@dataclass(frozen=True)
class Language:
    name: str = "Triton"
    forward: type[Forward] = Forward
    words: tuple[str, ...] = ()  # the names that its launch code takes
    completed: Callable[[str], str] = _with_helpers  # adds the definitions that the file's code needs
    respelled: Callable[[str, str], str] = lambda support, code: support  # the support code, for a file with this code
    imports: Mapping[str, str] = field(default_factory=dict)  # in place of those in `IMPORTS`
    launches_directly: bool = True  # its launches can be recorded, and replayed through Triton's compiled launcher


TRITON = Language()


def emit(
    problem: Problem,
    parts: list[Steps],
    schedule_of: Callable[[Kernel], Schedule],
    pins: dict[str, dict[Any, Any]],
    graphed: bool,
    language: Language = TRITON,
) -> Emitted:
    carried = carried_source(problem)
    known = {name: value for name, value in vars(problem.module()).items() if type(value) is int}
    functions = Functions(
        {
            *carried.names,
            *support_code.definitions(),
            *(x for steps in parts for x in variables_of(steps.program.graph)),
        }
    )
    launched: dict[Kernel, str] = {}
    blocks, methods, patches = [], [], []
    for steps in parts:
        graph = steps.program.graph
        taken = [*graph.sources, *IMPORTS, *support_code.definitions(), *HELPERS, *language.words]
        size_name = SizeNames(steps.program, known, taken)
        forward = language.forward(steps, size_name, functions, schedule_of, formula)
        if (
            len(steps.order) - len(steps.backward) == 1
            and not graph.path
            and re.fullmatch(r"[a-z][a-z0-9_]{2,}", problem.name)
        ):
            forward.title = problem.name
        blocks += _functions(forward, pins[graph.path], language)
        launched |= forward.launched
        entry = _entry(forward, "record_graph" if graphed else "record_launches" * language.launches_directly)
        if graph.path:
            blocks.append("\n".join(entry))
            kind = graph.settings["original()"]["is"]
            patches.append(f'replace_forward(self, "{graph.path}", "{kind}", {_prefix(graph)}forward)')
        else:
            methods = [*(FREEZING.split("\n") if steps.precomputed else []), *entry]
    if patches:
        methods = [
            "def __init__(self, /, *args, **kwargs):",
            "    super().__init__(*args, **kwargs)",
            *indented(patches),
        ]
    last = "\n".join(["class ModelNew(Model):", *indented(methods)])
    ours = language.completed("\n\n\n".join([*functions.sources, *blocks]))
    read = globals_read(f"{ours}\n{last}")
    support = language.respelled("\n\n\n".join(support_code.needed(read)), ours)
    supporting = globals_read(support)
    imports = {name: language.imports.get(name, line) for name, line in IMPORTS.items() if name in read | supporting}
    defined = set(re.findall(r"^(?:def |class )?(\w+)(?:[(:]| =)", f"{ours}\n{support}", re.MULTILINE))
    others = {name for name, line in imports.items() if not carried.binds_as(name, line)}
    new_names = {name: f"{name}_" for name in carried.names & (defined | others)}
    ours, last, support = (renamed(text, new_names) for text in (ours, last, support))
    lines = {name: _imported_as(line, name, new_names.get(name)) for name, line in imports.items()}
    first = sorted({*(lines[name] for name in read & lines.keys()), *carried.imports}, key=_import_order)
    later = sorted((lines[name] for name in supporting & lines.keys()), key=_import_order)
    opening, closing = "\n".join([_header(problem, language), "", *first]), "\n".join([support_code.HEADING, *later])
    return Emitted("\n\n\n".join([opening, ours, *carried.definitions, last, closing, support]) + "\n", launched)


def _imported_as(line: str, name: str, new_name: str | None) -> str:
    if not new_name:
        return line
    if line.startswith(f"import {name}."):
        return f"import {name} as {new_name}"
    return re.sub(
        rf"(?<!from) {name}$", f" {new_name}" if " as " in line else f" {name} as {new_name}", line, flags=re.M
    )


def _import_order(line: str) -> tuple[bool, bool, bool, str]:
    module = line.removeprefix("try:").split()[1]
    return (
        module != "__future__",
        module.partition(".")[0] not in sys.stdlib_module_names,
        line.startswith("from"),
        module,
    )


def _header(problem: Problem, language: Language) -> str:
    name = re.sub(r"[^\w. -]", "_", problem.path.name)
    return (
        f'"""{language.name} kernels for {name}, written by kernelpro.\n\n`ModelNew` stands in for `Model`. '
        'A call that the kernels do not cover goes to the original forward, with a warning.\n"""'
    )


def _prefix(graph: Graph) -> str:
    """Of the functions for a submodule."""
    name = re.sub(r"\W", "_", graph.path)
    return f"{'layer_' * name[0].isdigit()}{name}_" if name else ""


def _parameters(graph: Graph) -> str:
    return ", ".join(["self", *variables_of(graph)])


def _functions(forward: Forward, pins: dict[Any, Any], language: Language) -> list[str]:
    prefix, names = _prefix(forward.program.graph), _parameters(forward.program.graph)
    table = f"{prefix.upper()}SETTINGS"
    training = write_training(forward, prefix, language.launches_directly) if forward.program.gradients else None
    body = training.body if training else forward.body()
    guard = write_guard(forward, pins, table)
    docstring = '"""Why the kernels were not made for a call like this, or None if they were."""'
    return [
        *(training.definitions if training else []),
        "\n".join([f"def {prefix}run_kernels({names}):", *indented(body)]),
        *settings_table(table, guard.settings),
        "\n".join([f"def {prefix}obstacle({names}):", *indented([docstring, *guard.lines])]),
    ]


def _passed_on(parameter: Parameter) -> str:
    stars = "*" * (parameter.kind == Parameter.VAR_POSITIONAL) + "**" * (parameter.kind == Parameter.VAR_KEYWORD)
    return f"{parameter.name}=" * (parameter.kind == Parameter.KEYWORD_ONLY) + stars + variable_for(parameter.name)


def _entry(forward: Forward, record: str) -> list[str]:
    """`record` names the function that makes a replay, if any."""
    graph = forward.program.graph
    prefix, variables, parameters = _prefix(graph), variables_of(graph), parameter_names(graph.parameters)
    passed = list(map(_passed_on, parameters))
    original = (
        f"type(self).forward({', '.join(['self', *passed])})" if graph.path else f"super().forward({', '.join(passed)})"
    )
    running = [f"{prefix}run_kernels", forward.externals[0].text, *([record] if record and not graph.gradients else [])]
    check = f"call.check({prefix}obstacle{', writes=True' * bool(forward.written)})"
    if any(re.match(r"(not )?(hasattr|isinstance)\(", x) for x in graph.clauses):  # no part of a call's signature
        check = f"{prefix}obstacle({_parameters(graph)})"
    body = [
        f"call = Call({', '.join(['self', f'{prefix.upper()}SETTINGS', *variables])})",
        f"if reason := {check}:",
        "    warn_uncovered(reason)",
        f"    return {original}",
        f"return call.run({', '.join(running)})",
    ]
    names = [parameter.name for parameter in parameters]
    this, signature = Names(names).fresh("self_") if "self" in names else "self", graph.parameters
    signature = renamed(signature, {x: f"math.{x}" for x in ("inf", "nan") if x not in names})
    header = f"def {prefix}forward({', '.join(filter(None, [this, signature]))}):"
    if names == variables:
        return [header, *indented(body)]
    inner = f"{prefix}forward_renamed"
    call = f"{inner}({', '.join([this, *names])})" if graph.path else f"{this}.{inner}({', '.join(names)})"
    return [header, f"    return {call}", "", f"def {inner}({_parameters(graph)}):", *indented(body)]

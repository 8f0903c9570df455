"""Assemble the kernel file: kernels, forwards, the original model, and `ModelNew`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from inspect import Parameter
from typing import Any

from kernelpro.compiler.describe import formula
from kernelpro.compiler.forward import Forward, Functions
from kernelpro.compiler.guard import write_guard
from kernelpro.compiler.host import SizeNames, parameter_names
from kernelpro.compiler.naming import indented
from kernelpro.compiler.plan import Schedule
from kernelpro.compiler.steps import Steps
from kernelpro.compiler.tiling import Kernel
from kernelpro.compiler.training import write_training
from kernelpro.compiler.triton_ops import HELPERS
from kernelpro.problem import Problem
from kernelpro.problem.capture import attribute_text
from kernelpro.problem.carry import carried_source
from kernelpro.problem.graph import Graph

IMPORTS = {
    **{f"{x}.": f"import {x}" for x in ("ctypes", "cupy", "hashlib", "importlib.metadata", "numpy", "os", "pathlib")},
    **{"re.search(": "import re", "types.SimpleNamespace(": "import types"},
    "find_nvidia_header_directory,": "from cuda.pathfinder import find_nvidia_header_directory",
    "functools.": "import functools",
    "itertools.": "import itertools",
    "weakref.": "import weakref",
    "Hashable)": "from collections.abc import Hashable",
    "tree_map_only(": "from torch.utils._pytree import tree_map_only",
    "TensorDescriptor(": "from triton.tools.tensor_descriptor import TensorDescriptor",
    "math.": "import math",
    "contextlib.": "import contextlib",
    "warnings.": "import warnings",
    "torch.": "import torch",
    "triton.": "import triton",
    "tl.": "import triton.language as tl",
    "libdevice.": "from triton.language.extra import libdevice",
}
LOCALS = ("grid", "rows", "cols", "tasks", "tensors", "reason", "fits", "ctx")
FREEZING = """frozen = None  # what the kernels have worked out from the weights

def _apply(self, *args, **kwargs):
    self.frozen = None
    return super()._apply(*args, **kwargs)

def _load_from_state_dict(self, *args, **kwargs):
    self.frozen = None
    return super()._load_from_state_dict(*args, **kwargs)
"""


def _runtime() -> dict[str, str]:
    """The definitions of `runtime.py.txt`, by name."""
    text = files(__package__).joinpath("runtime.py.txt").read_text()
    return {re.findall(r"(?:def|class) (\w+)", block)[0]: block.strip() for block in text.split("\n\n\n")}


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
    imports: Mapping[str, str] = field(default_factory=dict)  # in place of those in `IMPORTS`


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
    functions = Functions(set(carried.names))
    launched: dict[Kernel, str] = {}
    blocks, methods, patches = [], [], []
    for steps in parts:
        graph = steps.program.graph
        size_name = SizeNames(steps.program, known, [*graph.sources, *LOCALS, *_runtime(), *HELPERS, *language.words])
        forward = language.forward(steps, size_name, functions, schedule_of, formula)
        if (
            len(steps.order) - len(steps.backward) == 1
            and not graph.path
            and re.fullmatch(r"[a-z][a-z0-9_]{2,}", problem.name)
        ):
            forward.title = problem.name
        blocks += _functions(forward, pins[graph.path])
        launched |= forward.launched
        entry = _entry(graph, forward.externals[0].text, graphed)
        if graph.path:
            blocks.append("\n".join(entry))
            layer = attribute_text(graph.path)
            patches.append(f"{layer}.forward = functools.partial({_prefix(graph)}forward, {layer})")
        else:
            methods = [*(FREEZING.split("\n") if steps.once else []), *entry]
    if patches:
        methods = ["def __init__(self, *args, **kwargs):", "    super().__init__(*args, **kwargs)", *indented(patches)]
    last = "\n".join(["class ModelNew(Model):", *indented(methods)])
    used = "\n".join([*blocks, last])
    runtime = [text for name, text in _runtime().items() if re.search(rf"(?<![.\w]){name}[(.]", used)]
    ours = language.completed("\n\n\n".join([*functions.sources, *blocks, *runtime]))
    for clash in carried.names & set(re.findall(r"^(?:def |class )?(\w+)(?:[(:]| =)", ours, re.MULTILINE)):
        ours, last = (re.sub(rf"(?<![.\w]){clash}\b", f"{clash}_", text) for text in (ours, last))
    imports = [line for use, line in IMPORTS.items() if re.search(rf"(?<![.\w]){re.escape(use)}", ours + last)]
    imports = sorted(dict.fromkeys(imports + carried.imports), key=_import_order)
    others = {IMPORTS[use]: line for use, line in language.imports.items()}
    imports = [others.get(line, line) for line in imports]
    source = (
        "\n\n\n".join([f"{_header(problem, language)}\n\n" + "\n".join(imports), ours, *carried.definitions, last])
        + "\n"
    )
    return Emitted(source, launched)


def _import_order(line: str) -> tuple[bool, bool, bool, str]:
    module = line.split()[1]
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
    return ", ".join(["self", *(parameter.name for parameter in parameter_names(graph.parameters))])


def _functions(forward: Forward, pins: dict[Any, Any]) -> list[str]:
    prefix, names = _prefix(forward.program.graph), _parameters(forward.program.graph)
    class_name, table = f"{prefix.title().replace('_', '')}Kernels", f"{prefix.upper()}SETTINGS"
    training = write_training(forward, class_name) if forward.program.gradients else None
    body = training.body if training else forward.body()
    guard = write_guard(forward, pins, table)
    docstring = '"""Why the kernels were not made for a call like this, or None if they were."""'
    return [
        *([training.function] if training else []),
        "\n".join([f"def {prefix}run_kernels({names}):", *indented(body)]),
        "\n".join([f"{table} = {{", *indented(guard.settings), "}"]),
        "\n".join([f"def {prefix}obstacle({names}):", *indented([docstring, *guard.lines])]),
    ]


def _passed_on(parameter: Parameter) -> str:
    stars = "*" * (parameter.kind == Parameter.VAR_POSITIONAL) + "**" * (parameter.kind == Parameter.VAR_KEYWORD)
    return f"{parameter.name}={parameter.name}" if parameter.kind == Parameter.KEYWORD_ONLY else stars + parameter.name


def _entry(graph: Graph, tensor: str, graphed: bool) -> list[str]:
    prefix, names = _prefix(graph), _parameters(graph)
    passed = list(map(_passed_on, parameter_names(graph.parameters)))
    original = (
        f"type(self).forward({', '.join(['self', *passed])})" if graph.path else f"super().forward({', '.join(passed)})"
    )
    inputs = f"[{names.partition(', ')[2]}]"
    replay = [f"    if replay := Replay.find(self, {inputs}):", f"        return replay({inputs})"]
    record = [f"result = run_kernels({names})", f"Replay.record(run_kernels, self, {inputs})", "return result"]
    parameters = re.sub(r"(?<![\w'])(inf|nan)\b", r"math.\1", graph.parameters)
    return [
        f"def {prefix}forward({', '.join(filter(None, ['self', parameters]))}):",
        *(replay if graphed else []),
        f"    if reason := {prefix}obstacle({names}):",
        "        warn_uncovered(reason)",
        f"        return {original}",
        f"    with on_device({tensor}):",
        *indented(record if graphed else [f"return {prefix}run_kernels({names})"], 2),
    ]

"""Write a definition at one workload as an ordinary op file.

The reference is the only code that is taken from the definition. It comes first, so that it keeps its line numbers.
Names become identifiers or string literals, expressions are checked to be arithmetic, and descriptions are left out.
"""

from __future__ import annotations

import ast
import builtins
import hashlib
import keyword
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import safetensors.torch
import torch

from kernelpro.definitions import arithmetic, constraints
from kernelpro.definitions.choosing import MADE_UP
from kernelpro.definitions.random_inputs import as_tuple, random_input
from kernelpro.definitions.reading import Benchmark
from kernelpro.definitions.schema import Number, Workload
from kernelpro.definitions.stand_ins import stand_in
from kernelpro.definitions.stored import read_tensors
from kernelpro.problem.source import GENERATORS, globals_read, names_bound, parse, renamed
from kernelpro.records import InputError
from kernelpro.report.files import write_bytes, write_text, writing

_EXAMPLES = files(__package__).joinpath("examples.py.txt").read_text().strip().split("\n\n\n")
HELPERS = {name: text for text in _EXAMPLES for name in names_bound(parse(text).body[0])}
OWN_NAMES = ("Model", "ModelNew", *GENERATORS, *HELPERS)
LOCALS = ("self", "torch", "custom", "stored", "is_declared")
LONGEST_NAME = 120


@dataclass(frozen=True)
class Translation:
    name: str  # fit for a file
    source: str
    data: Mapping[str, bytes]  # the files that it reads from beside it

    def write(self, folder: Path) -> Path:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self.write_data(folder)
        write_text(path := folder / f"{self.name}.py", self.source)
        return path

    def write_data(self, folder: Path) -> None:
        for name, content in self.data.items():
            write_bytes(folder / name, content)


def translate(benchmark: Benchmark, workload: Workload, shapes_only: bool = False) -> Translation:
    """With `shapes_only`, no tensor file is read, and the inputs' values need not be valid."""
    tensors = {} if shapes_only else read_tensors(benchmark, workload)
    writer = _Writer(benchmark, workload, tensors, shapes_only)
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", benchmark.definition.name)[:LONGEST_NAME].strip("_-") or "definition"
    return Translation(name, writer.source(), writer.data)


def free_names(wanted: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
    """A different identifier for each, as near to it as can be."""
    used, found = {*taken, *keyword.kwlist}, {}
    for text in wanted:
        name = re.sub(r"^(?=\d|$)", "n", re.sub(r"[^A-Za-z0-9_]", "_", text).lstrip("_"))
        while name in used:
            name += "_"
        used.add(name)
        found[text] = name
    return found


def _literal(value: Number) -> str:
    return repr(value) if isinstance(value, int) or math.isfinite(value) else f'float("{value}")'


class _Writer:
    def __init__(
        self, benchmark: Benchmark, workload: Workload, tensors: dict[str, torch.Tensor], shapes_only: bool
    ) -> None:
        self.benchmark, self.workload, self.tensors, self.shapes_only = benchmark, workload, tensors, shapes_only
        self.definition = definition = benchmark.definition
        self.sizes = definition.sizes(workload.axes)
        bound = {name for statement in parse(definition.reference).body for name in names_bound(statement)}
        taken = {*bound, *globals_read(definition.reference), *OWN_NAMES, *LOCALS, *dir(builtins)}
        self.moved = free_names([name for name in OWN_NAMES if name in bound], taken)
        self.scalars = self._scalars()
        self.axes = free_names(definition.axes, {*taken, *self.moved.values()})
        self.scalar_names = free_names(self.scalars, {*taken, *self.moved.values(), *self.axes.values()})
        numbers = {axis for spec in definition.inputs.values() for axis in spec.shape or () if axis not in self.axes}
        self.variables = self.axes | {number: str(int(number)) for number in numbers}
        content = safetensors.torch.save(tensors) if tensors else None
        self.data = {f"inputs-{hashlib.sha256(content).hexdigest()[:12]}.safetensors": content} if content else {}

    def _scalars(self) -> dict[str, Number]:
        """One that the workload leaves open gets a fixed value, which the verifier varies."""
        given, found = self.workload.inputs, self.workload.scalars
        for name, spec in self.definition.inputs.items():
            if spec.shape is None and (name not in given or given[name].type == "random"):
                found[name] = True if spec.dtype == "bool" else 1 if spec.is_integer else 0.125
        return found

    def source(self) -> str:
        names = free_names(self.definition.inputs, ("self", "run", "super", "torch"))
        views = {name: ".view(torch.float4_e2m1fn_x2)" * x.is_packed for name, x in self.definition.inputs.items()}
        parameters, arguments = (
            ", ".join(names.values()),
            ", ".join(names[x] + views[x] for x in self.definition.arguments),
        )
        inputs = self._get_inputs()
        parts = [
            renamed(self.definition.reference, self.moved).rstrip(),
            "# Above is the definition's reference. kernelpro wrote the rest.\nimport torch\n\n" + self._assignments(),
            f"class Model(torch.nn.Module):\n    def forward(self, {parameters}):\n        return run({arguments})",
            *(text for name, text in HELPERS.items() if f"{name}(" in inputs),
            inputs,
        ]
        return "\n\n\n".join(parts) + "\n"

    @property
    def _comparisons(self) -> list[ast.Compare]:
        """The constraints that other sizes must meet too."""
        holding = [node for node, holds in constraints.on_axes(self.definition, self.sizes).items() if holds]
        return [node for node in holding if arithmetic.names_in(node)]

    def _assignments(self) -> str:
        formulas = constraints.derived_axes(self.definition, self._comparisons) | self.definition.expressions
        values = {self.axes[axis]: str(self.sizes[axis]) for axis in self.definition.axes if axis not in formulas}
        for axis, formula in formulas.items():
            text = arithmetic.as_python(formula, self.axes)
            values[self.axes[axis]] = text if type(arithmetic.evaluate(formula, self.sizes)) is int else f"int({text})"
        values |= {self.scalar_names[name]: _literal(value) for name, value in self.scalars.items()}
        return "\n".join(f"{name} = {value}" for name, value in values.items())

    def _get_inputs(self) -> str:
        texts = [arithmetic.as_python(node, self.axes) for node in self._comparisons]
        lines = [f"assert {text}, {text!r}" for text in texts]
        if any(given.type == "custom" for given in self.workload.inputs.values()):
            entry = self.definition.custom_inputs_entrypoint or ""
            known = self.axes | {name: self.scalar_names[name] for name in self.workload.scalars}
            table = ", ".join(f"{name!a}: {variable}" for name, variable in known.items())
            lines.append(f"custom = {self.moved.get(entry, entry)}({{{table}}}, torch.get_default_device())")
        for file in self.data:
            # As text, since the verifier resizes an op by changing the integers in its file.
            now, declared = (" ".join(f"{{{name}}}" for name in self.axes.values()), map(self.sizes.get, self.axes))
            lines.append(f'is_declared = f"{now}" == "{" ".join(map(str, declared))}"')
            lines.append(f"stored = example_tensors({file!r})")
        lines += ["return [", *(f"    {self._input(name)}," for name in self.definition.inputs), "]"]
        return "def get_inputs():\n" + "\n".join(f"    {line}" for line in lines)

    def _input(self, name: str) -> str:
        spec, given = self.definition.inputs[name], self.workload.inputs.get(name)
        sizes = [self.variables[axis] for axis in spec.shape or ()]
        if name in self.scalars:
            return self.scalar_names[name]
        if given and given.type == "custom":
            return f"custom[{name!a}]" + ".view(torch.uint8)" * spec.is_packed
        is_recorded = name in self.workload.stored
        valid = (
            stand_in(self.definition, name, self.variables) if is_recorded or self.workload.uuid == MADE_UP else None
        )
        if name in self.tensors:
            resized = f"example_resized(stored[{name!a}], {as_tuple(sizes)})"
            return f"stored[{name!a}] if is_declared else {valid}" if valid else resized
        if is_recorded and not valid and spec.dtype in ("int32", "int64") and not self.shapes_only:
            raise InputError(
                f"workload {self.workload.uuid} keeps {name!r} in {self.workload.stored[name].path}, which is not "
                "there, and kernelpro cannot tell which integers are valid for it: download that file"
            )
        return valid or random_input(self.benchmark, name, sizes)

"""The Python around the kernels: reading sizes, allocating, launching, and calling PyTorch for the rest."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Call, Scalar, Tensor
from kernelpro.compiler.ir.index import ONE, Atom, Div, Mod, Named, Poly, Symbol
from kernelpro.compiler.ir.program import Program
from kernelpro.compiler.ir.sizes import Condition
from kernelpro.compiler.lower.library import literal
from kernelpro.compiler.wrapper.text import Names, bracketed, call_lines, division_text, sum_text, unbracketed
from kernelpro.problem.graph import RESERVED, Graph, variable_for


def parameter_names(parameters: str) -> list[inspect.Parameter]:
    return list(
        inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch, "inf": 0, "nan": 0})).parameters.values()
    )


def variables_of(graph: Graph) -> list[str]:
    """Those that hold the forward's arguments."""
    return [variable_for(parameter.name) for parameter in parameter_names(graph.parameters)]


def _is_read_by_name(tensor: Tensor) -> bool:
    """A library result whose name is in the text of its size symbols."""
    return bool(tensor.call and tensor.body is None and not tensor.replaces and re.search(r"_\d+$", tensor.name))


class SizeNames:
    """Sizes take the names that the op file has for their values, where it has any."""

    def __init__(self, program: Program, known: dict[str, int], taken: Iterable[str]) -> None:
        self.names = Names([*taken, *variables_of(program.graph), *RESERVED])
        self.names.taken.update(x.name for x in program.tensors if _is_read_by_name(x))
        self.free = {name: value for name, value in known.items() if name not in self.names.taken}
        self.wishes: dict[Atom, str] = {}
        for tensor in program.tensors:
            for dim, size in enumerate(tensor.shape):
                if isinstance(size.atom, Named):
                    spatial = len(tensor.shape) - dim if len(tensor.shape) > 2 and dim > 1 else 0
                    self.wishes.setdefault(
                        size.atom, ("size", "out_w", "out_h", "out_d")[spatial if spatial < 4 else 0]
                    )
                for symbol in program.sizes.needs(size) if tensor.text else ():
                    self(symbol)

    def __call__(self, atom: Atom) -> str:
        if atom not in self.names.given and isinstance(atom, Symbol):
            is_dimension = ".shape[" in atom.text
            parts = atom.operands[-1].hint if is_dimension and atom.operands else 1
            name = next((n for n, value in self.free.items() if value == atom.hint * parts and is_dimension), atom.name)
            if self.free.pop(name, None) and parts > 1:
                name = f"half_{name}" if parts == 2 else f"{name}_part"
            self.names.given[atom] = atom.text if atom.text.isidentifier() else self.names.fresh(name)
        return self.names.of(atom, self.wishes.get(atom, "size"))


class HostText:
    """The lines of one function. Sizes are read the first time that they are needed."""

    def __init__(self, program: Program, size_name: SizeNames) -> None:
        self.program, self.size_name = program, size_name
        self.lines: list[str] = []
        self.defined: set[Atom | Tensor] = set()
        self.texts: dict[Atom, str] = {}  # of the symbols that a schedule decides

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Div | Mod):
            return f"({division_text(atom, self.size)})"
        if atom in self.texts:
            return self.texts[atom]
        name = self.size_name(atom)
        if atom not in self.defined:
            self.defined.add(atom)
            assert isinstance(atom, Symbol | Named)
            text = self.size(atom.definition) if isinstance(atom, Named) else self.reading(atom)
            self.lines += [] if text == name else [f"{name} = {text}"]
        return name

    def reading(self, symbol: Symbol) -> str:
        return symbol.text.format(*(bracketed(self.size(operand)) for operand in symbol.operands))

    def size(self, size: Poly) -> str:
        return unbracketed(sum_text(self.program.sizes.resolve(size).terms, self.atom))

    def sizes(self, shape: Iterable[Poly]) -> str:
        shown = list(map(self.size, shape))
        return f"({', '.join(shown)}{',' * (len(shown) == 1)})"

    def number(self, number: Any) -> str:
        if isinstance(number, Scalar):
            return unbracketed(number.template.format(*(bracketed(self.number(part)) for part in number.parts)))
        return self.size(number) if isinstance(number, Poly) else literal(number)

    def condition(self, condition: Condition) -> str:
        left, op, right = condition
        return f"{self.number(left)} {op} {self.number(right)}"

    def read_strides(self, reader: str, tensor: Tensor) -> None:
        atoms = [stride.atom for stride in tensor.strides or ()]
        if atoms and all(atom and atom not in self.defined for atom in atoms):
            self.lines.append(
                f"{', '.join(self.size_name(a) for a in atoms if a)}{',' * (len(atoms) == 1)} = {reader}.stride()"
            )
            self.defined.update(filter(None, atoms))

    def read_shape(self, reader: str, tensor: Tensor) -> bool:
        """Unpack a shape whose sizes are all new symbols read from it; False if there are others."""
        self.read_strides(reader, tensor)
        atoms = [size.atom for size in tensor.shape]
        fresh = [
            isinstance(a, Symbol) and a.text == f"{reader}.shape[{dim}]" and a not in self.defined
            for dim, a in enumerate(atoms)
        ]
        if not (atoms and all(fresh)):
            return False
        self.lines.append(
            f"{', '.join(self.size_name(a) for a in atoms if a)}{',' * (len(atoms) == 1)} = {reader}.shape"
        )
        self.defined.update(filter(None, atoms))
        return True


class ForwardText(HostText):
    def __init__(self, program: Program, size_name: SizeNames, dtype_of: Callable[[Tensor], torch.dtype]) -> None:
        super().__init__(program, size_name)
        self.dtype_of = dtype_of
        self.dense: dict[str, str] = {}  # for each argument or weight: the variable that kernels are given
        self.variables: dict[Tensor, str] = {}

    def name(self, tensor: Tensor) -> str:
        if tensor.replaces:
            return self.name(tensor.replaces)
        if tensor.text:
            return self.dense.get(tensor.text, tensor.text)
        if tensor.call and tensor.is_view:
            return self.call_text(tensor.call) + (
                f"[{tensor.call.results.index(tensor)}]" if tensor.call.targets else ""
            )
        if tensor not in self.variables:
            self.variables[tensor] = (
                tensor.name if _is_read_by_name(tensor) else self.size_name.names.fresh(tensor.name)
            )
        return self.variables[tensor]

    def pointer(self, tensor: Tensor) -> str:
        """A tensor laid out as the kernels expect."""
        if tensor.replaces:
            return self.pointer(tensor.replaces)
        name = self.name(tensor)
        if (
            tensor.body is not None
            or tensor.strides is not None
            or tensor.numel is ONE
            or not (tensor.text or tensor.call)
        ):
            return name
        if tensor.text and tensor.text not in self.dense:
            is_argument = tensor.text.isidentifier()
            self.dense[tensor.text] = self.size_name.names.fresh(f"{tensor.name}_dense" if is_argument else tensor.name)
            self.lines.append(f"{self.dense[tensor.text]} = {name}.contiguous()")
        elif not tensor.text and tensor not in self.defined:
            self.defined.add(tensor)
            is_plain = list(tensor.order) == sorted(tensor.order)
            layout = "" if is_plain else f"memory_format=torch.channels_last{'_3d' * (len(tensor.shape) == 5)}"
            self.lines.append(f"{name} = {name}.contiguous({layout})")
        return self.name(tensor)

    def allocate(self, tensor: Tensor) -> None:
        shape, options = self.sizes(tensor.shape), [f"dtype={self.dtype_of(tensor)}", "device=device"]
        spanning = [dim for dim in tensor.order if tensor.shape[dim] is not ONE]
        layout = [] if spanning == sorted(spanning) else [str(tensor.order)]
        self.lines += call_lines(
            f"{self.name(tensor)} = torch.empty{'_permuted' * bool(layout)}(", [shape, *layout, *options]
        )

    def call_text(self, call: Call) -> str:
        return call.template.format(*(self.name(x) if isinstance(x, Tensor) else self.number(x) for x in call.operands))

    def call(self, call: Call) -> None:
        text = self.call_text(call)
        if call.has_effect:
            self.lines.append(text)
            return
        self.lines.append(f"{(call.targets or '{}').format(*map(self.name, call.results))} = {text}")
        for result in call.results:
            is_learnt = any(symbol.origin == result.name for symbol in self.program.sizes.symbols.values())
            if is_learnt and not self.read_shape(result.name, result):
                self.lines.append(f"assert {result.name}.shape == {self.sizes(result.shape)}")
            for stride in result.strides or ():
                self.size(stride)

    def result(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self.name(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self.result(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.result, value))
            if hasattr(value, "_fields"):
                return f"{type(value).__name__}({items})"
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        return self.number(value)

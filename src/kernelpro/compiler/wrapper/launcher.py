"""The function that allocates one kernel's outputs and launches it. It reads its sizes from the tensors it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from kernelpro.compiler.ir.expr import Scalar, Tensor
from kernelpro.compiler.ir.index import ONE, Atom, Named, Poly, Symbol
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper.host import FunctionText
from kernelpro.compiler.wrapper.text import Names, bracketed, call_lines, indented

Given = Tensor | Atom | Scalar
NameOf = Callable[[Given], str]


def _is_permuted(tensor: Tensor) -> bool:
    spanning = [dim for dim in tensor.order if tensor.shape[dim] is not ONE]
    return spanning != sorted(spanning)


def allocate(text: FunctionText, name: str, tensor: Tensor, dtype: torch.dtype, device: str) -> None:
    layout = [str(tensor.order)] * _is_permuted(tensor)
    arguments = [text.sizes(tensor.shape), *layout, f"dtype={dtype}", f"device={device}"]
    text.lines += call_lines(f"{name} = torch.empty{'_permuted' * bool(layout)}(", arguments)


class Launcher(FunctionText):
    def __init__(
        self, kernel: Kernel, steps: Steps, names: Names, name_of: NameOf, tile_counts: Mapping[Poly, Poly]
    ) -> None:
        super().__init__(steps.program, names, tile_counts)
        self.steps, self.name_of = steps, name_of
        allocated = loop.whole if (loop := steps.loop_of(kernel)) else ()
        self.outputs = [tensor for tensor in kernel.outputs if tensor not in steps.in_place and tensor not in allocated]
        self.inputs = [tensor for tensor in steps.memories(kernel) if tensor not in self.outputs]
        self.parameters: dict[Given, str] = {tensor: self._name(tensor) for tensor in self.inputs}
        self._copies: dict[Tensor, str] = {}  # of those that it writes: the contiguous copy, if one has to be made
        written = set(map(steps.memory_of, kernel.outputs))
        for tensor in (x for x in self.inputs if x.strides is None and x.numel is not ONE):
            # Another kernel's output is contiguous already. Saying so all the same lets a first layer share this code.
            if not tensor.text and (tensor.call or tensor in written or _is_permuted(tensor)):
                continue
            if tensor in written:
                self._copies[tensor] = names.fresh(f"{self._name(tensor)}_dense")
            self.lines.append(f"{self.pointer(tensor)} = {self._name(tensor)}.contiguous()")
        for tensor in self.outputs:
            self._allocate(tensor)

    def _name(self, thing: Given) -> str:
        return self.names.of(thing, self.name_of(thing))

    def pointer(self, tensor: Tensor) -> str:
        memory = self.steps.memory_of(tensor)
        return self._copies.get(memory) or self._name(memory)

    def scalar(self, scalar: Scalar) -> str:
        if scalar.template == "{}" and isinstance(size := scalar.parts[0], Poly):
            return self.size(size)
        return self.parameters.setdefault(scalar, self._name(scalar))

    def define(self, atom: Symbol | Named) -> str:
        for tensor in self.inputs:
            for sizes, access in ((tensor.shape, "{}.shape"), (tensor.strides or (), "{}.stride()")):
                if atom.poly in sizes:
                    return self._unpack(sizes, access.format(self.pointer(tensor)), atom)
        text = self.definition(atom) if isinstance(atom, Named) else self._as_factor(atom)
        if text is None:
            return self.parameters.setdefault(atom, self._name(atom))
        self.lines.append(f"{self._name(atom)} = {text}")
        return self._name(atom)

    def _unpack(self, sizes: tuple[Poly, ...], text: str, wanted: Atom) -> str:
        targets = []
        for atom in (size.atom for size in sizes):
            is_new = isinstance(atom, Symbol | Named) and atom not in self.defined
            targets.append(self.defined.setdefault(atom, self._name(atom)) if atom and is_new else "_")
        name = self._name(wanted)
        is_alone = targets.count("_") == len(targets) - 1
        self.lines.append(f"{name} = {text}[{targets.index(name)}]" if is_alone else f"{', '.join(targets)} = {text}")
        return name

    def _as_factor(self, symbol: Symbol) -> str | None:
        """Of a dimension whose other factors are at hand."""
        at_hand = {size.atom for tensor in self.inputs for size in tensor.shape} | self.defined.keys()
        for tensor in self.inputs:
            for dim, size in enumerate(tensor.shape):
                if (rest := size.divided(symbol.poly)) and len(rest.terms) == 1 and set(rest.terms[0][0]) <= at_hand:
                    return f"{self.pointer(tensor)}.shape[{dim}] // {bracketed(self.size(rest))}"
        return None

    def _allocate(self, tensor: Tensor) -> None:
        device = f"{self.pointer(self.inputs[0])}.device" if self.inputs else "device"
        allocate(self, self.pointer(tensor), tensor, self.steps.stored_type(tensor), device)

    def source(self, name: str) -> str:
        """With no input to take its device from, that is its last parameter."""
        header = call_lines(f"def {name}(", [*self.parameters.values(), *["device"] * (not self.inputs)], "):", 0)
        ending = [f"copy_back({self._name(tensor)}, {copy})" for tensor, copy in self._copies.items()]
        results = list(map(self.pointer, self.outputs))
        wrapped = call_lines("return (", results)
        ending += wrapped if len(wrapped) > 1 else [f"return {', '.join(results)}"] * bool(results)
        return "\n".join([*header, *indented([*self.lines, *ending])])

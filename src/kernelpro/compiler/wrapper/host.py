"""Python functions of the kernel file as they are being written, with the sizes and scalars that they work out."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Call, Scalar, Tensor
from kernelpro.compiler.ir.index import ONE, Atom, Div, Mod, Named, Poly, Symbol
from kernelpro.compiler.ir.program import Program
from kernelpro.compiler.ir.sizes import Condition
from kernelpro.compiler.lower.library import literal
from kernelpro.compiler.wrapper.naming import SizeMeanings
from kernelpro.compiler.wrapper.text import Names, bracketed, division_text, sum_text, unbracketed
from kernelpro.problem.graph import Graph, name_of, variable_for

NEEDS_GRADIENTS = "torch.is_grad_enabled()"


def parameter_names(parameters: str) -> list[inspect.Parameter]:
    return list(
        inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch, "inf": 0, "nan": 0})).parameters.values()
    )


@lru_cache(maxsize=1 << 14)
def _parsed(expression: str) -> str:
    return ast.dump(ast.parse(expression, mode="eval").body)


def variables_of(graph: Graph) -> list[str]:
    """Those that hold the forward's arguments."""
    return [variable_for(parameter.name) for parameter in parameter_names(graph.parameters)]


class FunctionText:
    """The lines of one function. A size is defined the first time that it is needed."""

    def __init__(self, program: Program, names: Names, tile_counts: Mapping[Poly, Poly]) -> None:
        """`tile_counts` has the definitions of the numbers of row tiles, which the schedules decide."""
        self.program, self.names, self.tile_counts = program, names, tile_counts
        self.lines: list[str] = []
        self.defined: dict[Atom, str] = {}

    def definition(self, atom: Named) -> str:
        return self.size(self.tile_counts.get(self.program.sizes.resolve(atom.poly), atom.definition))

    def define(self, atom: Symbol | Named) -> str:
        raise NotImplementedError

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Div | Mod):
            return f"({division_text(atom, self.size)})"
        if atom not in self.defined:
            assert isinstance(atom, Symbol | Named)
            self.defined[atom] = self.define(atom)
        return self.defined[atom]

    def size(self, size: Poly) -> str:
        return unbracketed(sum_text(self.program.sizes.resolve(size).terms, self.atom))

    def sizes(self, shape: Iterable[Poly]) -> str:
        shown = list(map(self.size, shape))
        return f"({', '.join(shown)}{',' * (len(shown) == 1)})"


class ModuleText(FunctionText):
    """A function of `self` and the forward's arguments."""

    def __init__(self, program: Program, names: Names, tile_counts: Mapping[Poly, Poly], meaning: SizeMeanings) -> None:
        super().__init__(program, names, tile_counts)
        self.meaning = meaning
        self.results: dict[str, str] = {}  # the variable of each library result, by its origin
        self.earlier: list[str] | None = None  # the lines of a function before it, which passes sizes on
        self.parameters: dict[str, str] | None = None  # if it is passed what it reads: the variable for each source

    def read(self, expression: str) -> str:
        """Python that the forward could evaluate, such as `self.norm.weight.shape[0]`, as this function must."""
        if self.parameters is None:
            return expression
        sources, parameter = self._parsed_sources, self.parameter

        class Substitution(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                source = sources.get(ast.dump(node))
                return ast.Name(parameter(source)) if source else self.generic_visit(node)

        return ast.unparse(Substitution().visit(ast.parse(expression, mode="eval")))

    def sources(self) -> list[str]:
        graph = self.program.graph
        return [*graph.inputs, *graph.weights, *graph.sources, *[NEEDS_GRADIENTS] * bool(self.program.early)]

    @cached_property
    def _parsed_sources(self) -> dict[str, str]:
        return {_parsed(source): source for source in self.sources()}

    def parameter(self, source: str) -> str:
        assert self.parameters is not None
        if source not in self.parameters:
            self.parameters[source] = source if source.isidentifier() else self.names.fresh(name_of(source))
        return self.parameters[source]

    def size_name(self, atom: Atom) -> str:
        return self.names.of(atom, *self.meaning.wishes(atom))

    def define(self, atom: Symbol | Named) -> str:
        text = self.definition(atom) if isinstance(atom, Named) else self.reading(atom)
        if text.isidentifier():
            return text
        is_known_early = not any(symbol.origin for symbol in self.program.sizes.needs(atom.poly))
        (self.earlier if self.earlier is not None and is_known_early else self.lines).append(
            f"{self.size_name(atom)} = {text}"
        )
        return self.size_name(atom)

    def reading(self, symbol: Symbol) -> str:
        operands = (bracketed(self.size(operand)) for operand in symbol.operands)
        return self.read(symbol.text.format(*operands, result=self.results.get(symbol.origin)))

    def number(self, number: Any) -> str:
        if isinstance(number, Scalar):
            return unbracketed(self.read(number.template.format(*(bracketed(self.number(x)) for x in number.parts))))
        return self.size(number) if isinstance(number, Poly) else literal(number)

    def condition(self, condition: Condition) -> str:
        left, op, right = condition
        return f"{self.number(left)} {op} {self.number(right)}"


class ForwardText(ModuleText):
    """With the tensors of a forward. A variable whose tensor is no longer needed is used again, as people do."""

    def __init__(self, program: Program, names: Names, tile_counts: Mapping[Poly, Poly], meaning: SizeMeanings) -> None:
        super().__init__(program, names, tile_counts, meaning)
        self.dense: dict[str, str] = {}  # for each argument or weight that `make_dense` has copied: the copy's variable
        self.variables: dict[Tensor, str] = {}
        self.expects_sizes = False
        self._laid_out: set[Tensor] = set()
        self._free: dict[str, list[str]] = {}  # by the name of the tensors that they held

    def name(self, tensor: Tensor) -> str:
        if tensor.replaces:
            return self.name(tensor.replaces)
        if tensor.text:
            return self.dense.get(tensor.text) or self.read(tensor.text)
        if tensor.call and tensor.is_view:
            return self.call_text(tensor.call) + f"[{tensor.call.results.index(tensor)}]" * bool(tensor.call.targets)
        if tensor not in self.variables:
            self.variables[tensor] = self.variable(tensor)
        return self.variables[tensor]

    def variable(self, tensor: Tensor) -> str:
        free = self._free.get(tensor.name)
        return free.pop() if free else self.names.fresh(tensor.name, f"new_{tensor.name}")

    def release(self, tensor: Tensor) -> None:
        if not tensor.origin:  # sizes may yet be read from one that has
            self._free.setdefault(tensor.name, []).append(self.variables[tensor])

    def begin_backward(self, forward_pass: list[str]) -> None:
        """Sizes are still read in the forward pass, so that no tensor is saved for its shape alone."""
        self.earlier = forward_pass
        self._free.clear()

    def make_dense(self, tensor: Tensor) -> None:
        """For an argument or a weight that is written, and that PyTorch's views must see in its layout at capture."""
        if tensor.replaces:
            self.make_dense(tensor.replaces)
        elif tensor.strides is None and tensor.numel is not ONE and tensor.text not in self.dense:
            self.lines.append(
                f"{(dense := self.names.fresh(f'{tensor.name}_dense'))} = {self.name(tensor)}.contiguous()"
            )
            self.dense[tensor.text] = dense

    def pointer(self, tensor: Tensor) -> str:
        """If it is a library's result, laid out as the kernels expect."""
        if tensor.replaces:
            return self.pointer(tensor.replaces)
        name, has_any_layout = self.name(tensor), tensor.strides is not None or tensor.numel is ONE
        if tensor.call and tensor.body is None and not has_any_layout and tensor not in self._laid_out:
            self._laid_out.add(tensor)
            is_plain = list(tensor.order) == sorted(tensor.order)
            layout = "" if is_plain else f"memory_format=torch.channels_last{'_3d' * (len(tensor.shape) == 5)}"
            self.lines.append(f"{name} = {name}.contiguous({layout})")
        return name

    def call_text(self, call: Call) -> str:
        return call.template.format(*(self.name(x) if isinstance(x, Tensor) else self.number(x) for x in call.operands))

    def call(self, call: Call) -> None:
        text = self.call_text(call)
        if call.has_effect:
            self.lines.append(text)
            return
        self.lines.append(f"{(call.targets or '{}').format(*map(self.name, call.results))} = {text}")
        for result in (result for result in call.results if result.origin):
            name = self.results[result.origin] = self.name(result)
            own = [
                size.atom
                for size in result.shape
                if isinstance(size.atom, Symbol) and size.atom.origin == result.origin
            ]
            fresh = [atom for atom in dict.fromkeys(own) if atom not in self.defined and not atom.operands]
            if fresh and len(fresh) == len(result.shape):
                self.defined |= {atom: self.size_name(atom) for atom in fresh}
                self.lines.append(f"{', '.join(map(self.size_name, fresh))}{',' * (len(fresh) == 1)} = {name}.shape")
            elif result in self.program.checked or any(
                x.origin == result.origin and ".stride(" not in x.text for x in self.program.sizes.symbols.values()
            ):
                self.expect_size(f"{name}.shape == {self.sizes(result.shape)}")

    def expect_size(self, condition: str) -> None:
        """For what the guard cannot check, since it concerns a result of PyTorch's."""
        self.lines.append(f"expect_size({condition})")
        self.expects_sizes = True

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

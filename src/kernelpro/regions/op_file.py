"""A region as an op file, so that it takes the path that every op takes."""

from __future__ import annotations

import builtins
import hashlib
import keyword
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import sympy
import torch
from sympy import Expr, Symbol
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from kernelpro.compiler.lower.library import literal
from kernelpro.problem.graph import RESERVED
from kernelpro.regions import nodes
from kernelpro.regions.cut import Region
from kernelpro.regions.examples import drawing
from kernelpro.regions.nodes import name_of, value_of
from kernelpro.regions.sizes import Sizes

TEMPLATE = '''"""{title}"""

import torch

aten = torch.ops.aten


class Model(torch.nn.Module):
    def forward({parameters}):
        {body}


def get_inputs():
    {sizes}
    return [
        {inputs},
    ]
'''
# A tensor may have another layout here than in the graph, where `view` was allowed.
SPELLINGS = {
    "view": "aten.reshape.default",
    "_unsafe_view": "aten.reshape.default",
    nodes.ATTENTION: "aten.scaled_dot_product_attention.default",
}
STATISTICS = {"mean", "rstd", "save_mean", "save_invstd"}  # the kernels of a norm's gradient ignore their strides
SIZE_NAMES = {3: ("batch", "seq_len", "width"), 4: ("batch", "seq_len", "heads", "head_dim")}  # by rank


@dataclass(frozen=True)
class OpFile:
    source: str
    family: str  # a digest of what it computes, without its names and sizes
    sizes: tuple[int, ...]  # the free ones, in the example
    numbers: tuple[Expr, ...]  # its arguments after the tensors, in the graph's own symbols
    shapes: tuple[tuple[int, ...], ...]  # of its tensors, in the example
    is_dynamic: bool  # in other calls of this graph, some of its sizes are others


def signature(region: Region) -> tuple[Any, ...]:
    """Equal for regions of one graph that have the same op file, but for its names."""
    places = {node: place for place, node in enumerate((*region.inputs, *region.body))}
    tensors = [(x.dtype, x.shape, x.stride()) for x in map(value_of, region.inputs)]
    ops = [
        (x.target, map_arg((x.args, x.kwargs), lambda y: (places.get(y), y in places or value_of(y))))
        for x in region.body
    ]
    return str(tensors), str(ops), tuple(places[x] for x in region.outputs)


def op_file(region: Region, title: str, arguments: Mapping[Node, str]) -> OpFile:
    """`arguments` has the names of the graph's own arguments."""
    sizes, numbers = Sizes(region), count()
    plain = _Writer(region, sizes, lambda node: f"t{next(numbers)}")
    named = _Writer(region, sizes, lambda node: arguments.get(node) or _variable_for(node))
    hints = _hints(region)

    def example(formula: Expr) -> int:
        return int(sizes.actual(formula).xreplace(hints))

    free = tuple(map(example, named.free))
    return OpFile(
        named.source(title, free),
        hashlib.sha256(plain.source("", ()).encode()).hexdigest(),
        free,
        tuple(map(sizes.actual, named.parameters)),
        tuple(tuple(map(example, sizes.shape(x))) for x in region.inputs),
        any(not sizes.actual(symbol).is_number for symbol in named.free),
    )


def _hints(region: Region) -> dict[Expr, Expr]:
    values = [value_of(x) for node in region.body for x in (node, *node.all_input_nodes)]
    numbers = [size for x in tree_leaves(values) for size in getattr(x, "shape", [x]) if isinstance(size, torch.SymInt)]
    known = numbers[0].node.shape_env.backed_var_to_val if numbers else {}
    return {symbol: value for symbol, value in known.items() if value.is_Integer}


def _variable_for(node: Node) -> str:
    """The layer whose matmul it is, else the model's own variable, else the op."""
    is_gradient = "nn_module_stack" not in node.meta
    layer = nodes.module_of(node)[0].rpartition(".")[2]
    origin = node.meta["from_node"][0].name if node.meta.get("from_node") and not is_gradient else node.name
    if name_of(node) in nodes.MATMULS and layer.isidentifier():
        origin = f"grad_{layer}" if is_gradient else layer
    elif nodes.is_view(node) and origin.startswith("linear"):
        origin = "matrix" if value_of(node).ndim == 2 else layer
    elif nodes.is_item(node) and is_gradient:
        origin = name_of(node.all_input_nodes[0]) if node.all_input_nodes else "saved"
    return re.sub(r"(_+\d*)+$", "", origin).strip("_").replace("tangents", "grad_output")


class _Writer:
    def __init__(self, region: Region, sizes: Sizes, wish: Callable[[Node], str]) -> None:
        self.sizes, self.wish = sizes, wish
        self.names: dict[Node, str] = {}
        self.taken = {*RESERVED, *vars(builtins), "aten", "Model"}
        self.dimensions: dict[Expr, str] = {}  # the sizes that can be read from a tensor so far
        self.parameters: dict[Symbol, str] = {}
        self.free: dict[Symbol, str] = {}
        self.tensors = list(map(self._define, region.inputs))
        reshapes = any(name_of(node) in ("view", "_unsafe_view") for node in region.body)
        self.lines = [line for node in region.inputs if reshapes and (line := self._ties(node))]
        self.lines += [self._statement(node, set(region.body)) for node in region.body if not nodes.is_item(node)]
        self.lines.append(f"return [{', '.join(map(self.names.__getitem__, region.outputs))}]")
        self.inputs = [drawing(x, region, sizes, self._in_example) for x in region.inputs]
        self.inputs += map(self._in_example, self.parameters)

    def source(self, title: str, values: tuple[int, ...]) -> str:
        return TEMPLATE.format(
            title=title,
            parameters=", ".join(["self", *self.tensors, *self.parameters.values()]),
            body="\n        ".join(self.lines),
            sizes=f"[{', '.join(self.free.values())}] = {list(values)}",
            inputs=",\n        ".join(self.inputs),
        )

    def _fresh(self, wish: str) -> str:
        wish = f"{wish}_out" if wish in vars(builtins) else wish
        wish = wish if wish.isidentifier() and not keyword.iskeyword(wish) else "x"
        self.taken.add(name := next(x for n in count(1) if (x := wish + f"_{n}" * (n > 1)) not in self.taken))
        return name

    def _define(self, node: Node) -> str:
        self.names[node] = name = self._fresh(self.wish(node))
        for dim, size in enumerate(self.sizes.shape(node)):
            self.dimensions.setdefault(size, f"{name}.shape[{dim}]")
        return name

    def _ties(self, node: Node) -> str:
        """A reshape tells the compiler only that two products are equal, which would leave it to pin their factors."""
        readings = {
            f"{self.names[node]}.shape[{dim}]": x for dim, x in enumerate(self.sizes.shape(node)) if not x.is_number
        }
        ties = [f"{own} == {self.dimensions[x]}" for own, x in readings.items() if self.dimensions[x] != own]
        return f"assert {' and '.join(ties)}" if ties else ""

    def _statement(self, node: Node, body: set[Node]) -> str:
        schema, given = node.target._schema.arguments, self.sizes.arguments(node)  # type: ignore[union-attr]
        shown = [self._argument(given[x.name], x.name) for x in schema[: len(node.args)]]
        shown += [f"{x}={self._argument(given[x], x)}" for x in node.kwargs if x not in ("layout", "pin_memory")]
        call = f"{SPELLINGS.get(name_of(node), node.target)}({', '.join(shown)})"
        if not isinstance(value_of(node), list | tuple):
            return f"{self._define(node)} = {call}{self._naming_heads(node)}"
        targets = ["_"] * len(value_of(node))
        for item in sorted(x for x in node.users if x in body):
            place: Any = item.args[1]
            targets[place] = (
                self._define(item) if targets[place] == "_" else self.names.setdefault(item, targets[place])
            )
        return f"[{', '.join(targets)}] = {call}"

    def _naming_heads(self, node: Node) -> str:
        """After a reshape into heads, a line that names their sizes. The kernels take their names from it."""
        source, shape = node.all_input_nodes[:1], self.sizes.shape(node)
        if name_of(node) not in nodes.RESHAPES or len(shape) != 4 or self.sizes.shape(source[0])[:-1] != shape[:2]:
            return ""
        targets = []
        for size, role in zip(shape, SIZE_NAMES[4], strict=True):
            if is_new := not (size.is_number or self.dimensions[size].isidentifier()):
                prefix = self.names[nodes.base_of(node)].partition("_")[0] if nodes.base_of(node) in self.names else ""
                self.dimensions[size] = self._fresh(f"{prefix}_{role}" if role in self.taken else role)
            targets.append(self.dimensions[size] if is_new else "_")
        return f"\n        {', '.join(targets)} = {self.names[node]}.shape" if set(targets) != {"_"} else ""

    def _argument(self, given: Any, name: str) -> str:
        if isinstance(given, list | tuple):
            roles = SIZE_NAMES.get(len(given), ()) if name in ("size", "shape") else ()
            return f"[{', '.join(map(self._argument, given, roles or [name] * len(given)))}]"
        if isinstance(given, Expr):
            return self._size(self.sizes.resolved(given), name)
        if isinstance(given, torch.device):
            return f"{self.tensors[0]}.device"
        return self.names[given] + ".contiguous()" * (name in STATISTICS) if isinstance(given, Node) else literal(given)

    def _size(self, formula: Expr, role: str) -> str:
        """Read from the tensors' shapes. A factor that they do not show becomes an argument, named `role`."""
        if formula.is_number:
            return str(formula)
        for symbol in sorted(formula.free_symbols, key=str) if formula not in self.dimensions else ():
            if not self._can_read(symbol):
                self.dimensions[symbol] = self.parameters[symbol] = self._fresh("count" if role == "other" else role)
        return self.dimensions.get(formula) or self._spelled(formula, self.dimensions)

    def _can_read(self, wanted: Symbol) -> bool:
        """Works out every symbol that is the only unknown one in some tensor's size."""
        while wanted not in self.dimensions:
            known = {x for x in self.dimensions if x.is_Symbol}
            open_ones = [(x, *unknown) for x in self.dimensions if len(unknown := x.free_symbols - known) == 1]
            if not (linear := [(x, symbol) for x, symbol in open_ones if sympy.degree(x, symbol) == 1]):
                return False
            whole, symbol = linear[0]
            factor, rest = whole.coeff(symbol, 1), whole.coeff(symbol, 0)
            text = self.dimensions[whole]
            text = f"({text} - {self._operand(rest)})" if rest != 0 else text
            self.dimensions[symbol] = f"({text} // {self._operand(factor)})" if factor != 1 else text
        return True

    def _operand(self, formula: Expr) -> str:
        text = self.dimensions.get(formula) or self._spelled(formula, self.dimensions)
        return text if formula in self.dimensions or (formula.is_number and formula > 0) else f"({text})"

    def _in_example(self, formula: Expr) -> str:
        for symbol in sorted(formula.free_symbols, key=str):
            self.free.setdefault(symbol, f"n{len(self.free)}")
        return self._spelled(formula, self.free)

    @staticmethod
    def _spelled(formula: Expr, texts: Mapping[Any, str]) -> str:
        by_name = {str(symbol): texts[symbol] for symbol in formula.free_symbols}
        return re.sub(r"n\d{5}", lambda found: by_name[found[0]], re.sub(r"(?<!\*)\*(?!\*)", " * ", str(formula)))

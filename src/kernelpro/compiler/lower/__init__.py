"""From a captured graph to the IR: by rule, else through torch's decomposition, else as a PyTorch call."""

from __future__ import annotations

import inspect
import logging
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from kernelpro.compiler.ir.expr import Call, Index, Tensor
from kernelpro.compiler.ir.index import ONE, Poly, Symbol, poly
from kernelpro.compiler.ir.plan import Fusions, Structure
from kernelpro.compiler.ir.program import CannotLower, Program
from kernelpro.compiler.ir.sizes import Sizes
from kernelpro.compiler.lower import (  # noqa: F401
    complex_numbers,
    convolution,
    convolution_gradients,
    gradients,
    grouped_matmul,
    images,
    indexing,
    matmul,
    norms,
    pointwise,
    recurrent_layers,
    reductions,
    scaled_attention,
    scaled_matmul,
    scatter,
    selection,
    sort_users,
    sorting,
    views,
    windows,
)
from kernelpro.compiler.lower.attention import store_before_logsumexps
from kernelpro.compiler.lower.context import RULES, Context, Unsupported, memory_order, supported
from kernelpro.compiler.lower.dimensions import note_meanings
from kernelpro.compiler.lower.library import library_call
from kernelpro.compiler.lower.rounding import round_before_steps
from kernelpro.compiler.lower.scans import RolledLoop
from kernelpro.hardware.features import Features
from kernelpro.problem.capture import expand
from kernelpro.problem.graph import SMALLEST_SIZE, Graph, Op, Value, functional_twin, name_of
from kernelpro.problem.liveness import live_ids
from kernelpro.problem.logsumexps import logsumexps_of_softmaxes
from kernelpro.problem.scalars import Term
from kernelpro.records import Terms

# Arguments that a rule need not name: the captured result already says all that they do.
IMPLIED = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "copy",
    "implicit",
    "half_to_float",
}
IMPLIED |= {"cudnn_enable", "cudnn_enabled", "sparse_grad", "padding_idx", "scale_grad_by_freq", "sparse"}
KEEPS_SHAPE = ("sort", "argsort", "cummax", "cummin", "logcumsumexp")  # so the guard can check what follows them
CHECKED_BY_GUARD = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}
# PyTorch asserts that these arguments are in [0, 1], and its decompositions do not.
PROBABILITIES = {"binary_cross_entropy": ("self", "target")}
DEEPEST_DECOMPOSITION = 4
DEEPEST_VIEW = 32  # a longer chain of views is cut by a copy, since each is followed by recursion
LOG = logging.getLogger(__name__)


def lower(
    graph: Graph, sizes: Sizes, terms: Terms, structure: Structure, fusions: Fusions, features: Features
) -> Program:
    while True:
        sizes.restart()
        program = _Lowering(Program(graph, sizes, features, fusions), terms, structure).run()
        if not sizes.learnt:
            round_before_steps(program)
            return program


class _Lowering(Context):
    """Writes in place become new definitions. A view is worked out again once the memory it shows has changed."""

    def run(self) -> Program:
        graph = self.program.graph
        self.live, self.logsumexps = live_ids(graph), logsumexps_of_softmaxes(graph)
        self.viewing: dict[int, Op] = {}
        self.loops: dict[Value, RolledLoop] = {}  # by their first result
        self.made_from: dict[int, Tensor] = {}  # for a view: the state of its memory when it was lowered
        self.external = {
            value.id: self._external(text, value) for text, value in (graph.inputs | graph.weights).items()
        }
        self.current.update(self.external)
        first_backward = next((number for number, op in enumerate(graph.ops) if op.name == "cotangent"), len(graph.ops))
        for op in graph.ops[:first_backward]:
            self._lower(op, depth=0)
        for memory in self.external:
            self._flush(memory)
        self.program.result = tree_map(self._returned, graph.result)
        self.program.outputs = {x: self._get(x) for x in tree_leaves(graph.result) if isinstance(x, Value)}
        self.program.assigned = {text: self._returned(value) for text, value in graph.assigned.items()}
        store_before_logsumexps(self)
        for op in graph.ops[first_backward:]:
            self._lower(op, depth=0)
        for text, value in graph.gradients.items():
            if value:
                self.program.gradients[text] = self._returned(value, f"grad_{name_of(text)}")
        for (value_id, dim), name in graph.size_names.items():
            if value_id in self.current and (size := self.current[value_id].shape[dim]).atom:
                self.program.size_variables.setdefault(size.atom, name)
            elif value_id in self.current:
                self.program.meanings = {size: name} | self.program.meanings | {size: name}
        for branch in graph.branches:
            self._require(branch)
        return self.program

    def _require(self, branch: Term) -> None:
        left, right = (self._host(side, as_size=branch.op != "==" or _is_size(side)) for side in branch.operands)
        if branch.op == "==" and isinstance(right, Poly) and not isinstance(left, Poly):
            left, right = right, left
        self.sizes.require(left, branch.op, right)

    def _returned(self, leaf: Any, name: str | None = None) -> Any:
        if not isinstance(leaf, Value):
            return self.host(leaf) if isinstance(leaf, Term) else leaf
        tensor = self._get(leaf)
        if (tensor.body is not None and not tensor.is_view) or tensor.made_from:
            tensor.order = memory_order(leaf)
            is_alone = sum(isinstance(x, Value) for x in tree_leaves(self.program.graph.result)) <= 1
            tensor.name = name or self.program.graph.names.get(leaf.id, "out" if is_alone else f"{tensor.label}_out")
        elif name and tensor.base.body is not None:
            tensor.base.name = name
        return tensor

    def _external(self, text: str, value: Value) -> Tensor:
        return self._memory(name_of(text), value, text, text in self.program.graph.weights, None)

    def _memory(
        self,
        name: str,
        value: Value,
        text: str,
        is_weight: bool,
        call: Call | None,
        shape: Index = (),
        has_any_layout: bool = False,
    ) -> Tensor:
        """Contiguous memory is made so again on every call. Any other keeps its strides, which kernels are passed."""
        reader, origin = ("{result}", f"result {value.id}") if call else (text, "")
        shape = shape or tuple(
            poly(size)
            if size <= 1 or (is_weight and size < SMALLEST_SIZE)
            else self.sizes.symbol(Symbol("size", size, f"{reader}.shape[{dim}]", (), origin, dimension_of=text))
            for dim, size in enumerate(value.shape)
        )
        tensor = Tensor(name, shape, value.dtype, memory_order(value), call=call, text=text, label=name, origin=origin)
        if has_any_layout or not torch.empty_strided(value.shape, value.strides, device="meta").is_contiguous():
            tensor.strides = tuple(
                ONE
                if size is ONE
                else self.sizes.symbol(Symbol(f"{name}_stride_{dim}", stride, f"{reader}.stride({dim})", (), origin))
                for dim, (size, stride) in enumerate(zip(shape, value.strides, strict=True))
            )
        return self.add(tensor)

    def _root(self, value_id: int) -> int:
        while value_id in self.viewing:
            value_id = self.viewing[value_id].shares or 0
        return value_id

    def _get(self, value: Value) -> Tensor:
        if value.id in self.viewing and self.made_from[value.id] is not self.current[self._root(value.id)]:
            outer = self.op
            self._lower(self.viewing[value.id], depth=0)
            self.op = outer
        return self.current[value.id]

    def _arguments(self, op: Op) -> dict[str, Any]:
        def convert(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(convert, argument))
            return self._get(argument) if isinstance(argument, Value) else argument

        self.op = op
        return {name: convert(argument) for name, argument in op.arguments.items()}

    def _lower(self, op: Op, depth: int) -> None:
        if op.writes:
            self._write(op, depth)
            return
        arguments = self._arguments(op)
        if not op.results:
            if op.name not in CHECKED_BY_GUARD:
                supported(depth == 0)
                self._keep(library_call(self, arguments))
            return
        if op.name.startswith("scan_"):
            results = self._in_scan(op, arguments)
        elif op.taped:
            results = self._taped(op, arguments)
        elif op.shares is not None and _same_view(op):
            results = [self.current[op.shares]]
        else:
            results = self._defined(op, arguments, depth) or self._in_pytorch(op, arguments, depth)
            if op.shares is not None and (results[0].body is None or op.name in complex_numbers.VIEWS):
                if self._has_writes():  # without them, a copy serves as well as a view
                    raise CannotLower(f"{op.line}: the compiler cannot follow writes through a view by {op.name}")
                op = replace(op, shares=None)
            elif (
                op.shares is not None
                and _views_below(self.current[op.shares]) >= DEEPEST_VIEW
                and not self._has_writes()
            ):
                op = replace(op, shares=None)
            elif op.shares is not None:
                call = library_call(self, arguments)
                for result in results:
                    result.call = call
                call.results += results
        note_meanings(self.program, op.name, arguments, results)
        for value, result in zip(op.results, results, strict=True):
            self.current[value.id] = result
            if op.shares is not None:
                self.viewing[value.id] = op
                self.made_from[value.id] = self.current[self._root(value.id)]
        while self.updates:
            self._assign(*self.updates.pop(0))

    def _in_scan(self, op: Op, arguments: dict[str, Any]) -> list[Tensor]:
        if op.name == "scan_begin":
            self.open_loop = RolledLoop(self, *arguments.values())
            return list(self.open_loop.firsts)
        if op.name == "scan_end":
            finals = self.open_loop.end(*arguments.values())
            self.loops[op.results[0]] = self.open_loop
            return finals
        return [self.loops[op.arguments["self"]].stack(*list(arguments.values())[1:])]

    def _keep(self, call: Call) -> None:
        call.has_effect = True
        call.results.append(self.add(Tensor(f"effect_{len(self.program.effects)}", (), torch.bool, (), call=call)))
        self.program.effects.update(call.results)

    def _has_writes(self) -> bool:
        return any(op.writes for op in self.program.graph.ops)

    def _defined(self, op: Op, arguments: dict[str, Any], depth: int) -> list[Tensor] | None:
        self.op = op
        try:
            with self.attempt():
                return self._by_rule_or_parts(op, arguments, depth)
        except Exception:
            LOG.debug("the rule for %s failed, so it stays a PyTorch call", op.name, exc_info=True)
        return None

    def _by_rule_or_parts(self, op: Op, arguments: dict[str, Any], depth: int) -> list[Tensor]:
        values = *op.tensors(), *op.results
        supported(all(value.numel for value in values))
        if any(value.dtype.is_complex for value in values):
            supported(depth == 0 and not self._has_writes())
            return [complex_numbers.lowered(self, arguments)]
        supported(self.has_types(values))
        results = tree_leaves(self._by_rule(op, arguments) if op.name in RULES else self._decomposed(op, depth))
        supported(
            [(tuple(s.hint for s in x.shape), x.dtype) for x in results] == [(v.shape, v.dtype) for v in op.results]
        )
        for value, result in zip(op.results, results, strict=True):
            if result.body is not None:
                result.order = memory_order(value)
                result.name = self.program.graph.names.get(value.id, result.name) if depth == 0 else result.name
        return results

    def _by_rule(self, op: Op, arguments: dict[str, Any]) -> Any:
        if (result := sort_users.without_sort(self, arguments)) is not None:
            return result
        rule = RULES[op.name]
        if rule in (pointwise.pointwise, scatter.scatter_into_copy):
            return rule(self, arguments)
        first, *others = arguments
        wanted = _parameter_names(rule)
        defaults = {a.name: a.default_value for a in op.overload._schema.arguments} if op.overload else {}
        for name in others:
            default = tuple(defaults[name]) if isinstance(defaults.get(name), list) else defaults.get(name)
            supported(name in wanted or name in IMPLIED or arguments[name] == default)
        return rule(self, arguments[first], **{name: arguments[name] for name in others if name in wanted})

    def _decomposed(self, op: Op, depth: int) -> list[Tensor]:
        """Safe only if the decomposition is the same at other sizes: it may have read them."""
        supported(op.overload and depth < DEEPEST_DECOMPOSITION and op.shares is None)
        # For integers these truncate their ends first, which their decompositions do not.
        supported(op.name not in ("linspace", "logspace") or op.results[0].dtype.is_floating_point)
        parts = expand(op)
        if parts is None or parts != expand(op, scale=2) or any(part.name == op.name for part in parts.ops):
            raise Unsupported
        inner = _Lowering(self.program, self.terms, self.structure)
        inner.viewing, inner.made_from, inner.external = {}, {}, {}
        inner.current = {value.id: self.current[int(outer)] for outer, value in parts.inputs.items()}
        count = len(self.program.tensors)
        for name in PROBABILITIES.get(op.name, ()):
            given = parts.inputs[str(op.arguments[name].id)].id
            inner.current[given] = indexing.checked_probabilities(self, inner.current[given])
        for part in parts.ops:
            inner._lower(part, depth + 1)
        self.fixed(tuple(x for x in op.arguments.values() if isinstance(x, Term | tuple)))
        for tensor in self.program.tensors[count:]:
            tensor.label, tensor.layer, tensor.function = op.name.strip("_"), op.layer, op.function
        return [views.copy(self, inner._get(value), value.dtype) for value in parts.result]

    def _in_pytorch(self, op: Op, arguments: dict[str, Any], depth: int) -> list[Tensor]:
        supported(depth == 0)
        if op.name == "kernelpro.grouped_matmul":
            raise CannotLower(f"{op.line}: the loop needs a grouped matmul, and there is none for these operands here")
        if op.name == "kernelpro.softmax_with_sink":
            raise CannotLower(f"{op.line}: there is no kernel for this softmax")
        if op.name in gradients.ONLY_OURS:
            raise CannotLower(f"{op.line}: the compiler has no gradient for this view, or for this type")
        call = library_call(self, arguments)
        stem = call.name.strip("_").replace(".", "_")
        shape = arguments["self"].shape if op.name in KEEPS_SHAPE else ()
        call.results += [
            self._memory(self.program.graph.names.get(x.id, stem), x, "", False, call, shape) for x in op.results
        ]
        for value, result in zip(op.results, call.results, strict=True):
            result.layer = op.layer
            # Lowering takes a size of 0 or 1 for a constant, so nothing else may show that the result is needed.
            if value.shape and not shape and value.id in self.live and not self.program.cotangents:
                self.program.checked.add(result)
        if op.name in ("sort", "argsort"):
            sort_users.note_sort(self, arguments, call.results)
        return call.results

    def _taped(self, op: Op, arguments: dict[str, Any]) -> list[Tensor]:
        """Either pass of an op whose gradients autograd gives. Each kernel for attention has layouts of its own."""
        if gradients_of := "<tape>" in arguments and self.tapes.get(arguments["<tape>"]):
            terms = gradients_of(*arguments["<gradients>"])
            for value, term in zip(op.results, terms, strict=True):
                term.order = memory_order(value)
            return terms
        if op.name == "scaled_dot_product_attention" and (defined := self._defined(op, arguments, depth=0)):
            return defined
        call, names = library_call(self, arguments), self.program.graph.names
        self.fixed(arguments.get("dropout_p"))
        if "<tape>" in arguments:
            sources = (self._get(op.tensors()[place]) for place in op.taped)
            known = [(f"grad_{source.base.name}", source.shape) for source in sources]
        else:
            shape = gradients.taped_attention(self, arguments) if op.name == "scaled_dot_product_attention" else ()
            known = [(op.name.rpartition(".")[2].strip("_"), shape)] * (len(op.results) - 1) + [("tape", ())]
        for value, (name, shape) in zip(op.results, known, strict=True):
            result = self._memory(names.get(value.id, name), value, "", False, call, shape, has_any_layout=True)
            result.layer = op.layer
            call.results.append(result)
        return call.results

    def _write(self, op: Op, depth: int) -> None:
        """An op that changes its argument: its functional twin and an assignment, or else PyTorch does it in place."""
        target = next(value for value in op.tensors() if value.id == op.writes[0])
        arguments = self._arguments(op)
        is_scatter = scatter.is_scatter(op.name, arguments) and not sort_users.undone_sort(self, arguments)
        twin = None if is_scatter else functional_twin(op, target)
        results = twin and self._defined(twin, {k: v for k, v in arguments.items() if k != "out"}, depth)
        self.op = op
        if results and len(op.writes) == 1:
            self._assign(target, results[0])
        else:
            supported(depth == 0)
            if len(op.results) > 1 or (op.results and op.shares is None) or torch.Tag.inplace_view in op.overload.tags:
                raise CannotLower(
                    f"{op.line}: {op.name} changes its arguments in a way that the compiler cannot follow"
                )
            roots = list(dict.fromkeys(map(self._root, op.writes)))
            for root in roots:
                self._own(root)
            arguments = self._arguments(op)
            self._effect(scatter.scatter_in_place(self, arguments) or library_call(self, arguments), roots)
        if (earlier := self.viewing.get(target.id)) and earlier.name == "alias":  # so that no chain of them grows
            target = earlier.arguments["self"]
        for value in op.results:
            self._lower(Op("alias", {"self": target}, (value,), shares=target.id), depth)

    def _own(self, root: int) -> None:
        """Give a value memory that PyTorch may change."""
        if root in self.external:
            self._flush(root)
        elif self.current[root].body is not None:
            self.program.stored.add(self.current[root])

    def _effect(self, call: Call, roots: list[int]) -> None:
        call.has_effect, call.targets = True, ""
        for root in roots:
            before = self.current[root]
            self.current[root] = self.add(replace(before, axes=(), body=None, call=call, replaces=before))
            call.results.append(self.current[root])
            if root in self.external:
                self.external[root] = self.current[root]

    def _flush(self, root: int) -> None:
        new, memory = self.current[root], self.external[root]
        if new is not memory:
            self.current[root] = memory
            self._effect(Call("copy_", "{}.copy_({})", (memory, new)), [root])

    def _assign(self, target: Value, new: Tensor) -> None:
        root, old = self._root(target.id), self._get(target)
        if root in self.external and old.numel is not self.external[root].numel:  # rewriting the rest would be waste
            self._flush(root)
            self._effect(Call("copy_", "{}.copy_({})", (self._get(target), new)), [root])
            return
        while target.id in self.viewing:
            op = self.viewing[target.id]
            view = self._get(target)
            target = next(value for value in op.tensors() if value.id == op.shares)
            if view is not (whole := self._get(target)):
                try:
                    new = views.written_through(self, whole, view, new)
                except Unsupported:
                    raise CannotLower(f"{self.op.line}: it writes through a view ({op.name}) that overlaps") from None
        new.order = self.current[root].order
        self.current[root] = new


def _views_below(tensor: Tensor) -> int:
    return 1 + _views_below(tensor.call.tensors[0]) if tensor.call and tensor.is_view else 0


def _is_size(side: Any) -> bool:
    """An equality that only pins a scalar needs no symbol for it."""
    return not isinstance(side, Term) or side.op != "source" or side.value >= SMALLEST_SIZE


def _same_view(op: Op) -> bool:
    source = next(value for value in op.tensors() if value.id == op.shares)
    unchanged = ("alias", "detach", "detach_", "contiguous", "to", "type_as", "resolve_conj", "resolve_neg", "positive")
    is_unchanged = op.name in (*unchanged, "real", "conj", "atleast_1d", "atleast_2d", "atleast_3d")
    return is_unchanged and [(x.dtype, len(x.shape)) for x in op.results] == [(source.dtype, len(source.shape))]


@cache
def _parameter_names(rule: Any) -> set[str]:
    return set(list(inspect.signature(rule).parameters)[2:])

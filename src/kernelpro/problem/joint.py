"""The joint graph: a captured forward, followed by the ops that give its gradients.

Tracing torch's autograd over the whole forward would turn every size into a literal. So the graph is walked backwards
here, and autograd is asked about one op at a time, when the sizes that its formula can mention are known.
Where its formula cannot be recorded, the op stays a PyTorch call, and autograd runs on that one op in each call.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from kernelpro.problem.derivatives import DERIVATIVES, summed_to
from kernelpro.problem.functional import note_active, without_writes
from kernelpro.problem.graph import SMALLEST_SIZE, Graph, Op, Uncapturable, Value
from kernelpro.problem.liveness import needed_for
from kernelpro.problem.recorder import Recorder, recording
from kernelpro.problem.scalars import Term, following, traced, value_of

PARTS = {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind"}  # views of a part of a tensor
Pairs = list[tuple[Value, torch.Tensor]]  # tensors, each with a term of its gradient


def with_gradients(
    graph: Graph, wanted: Collection[str], first_id: int, device: torch.device, like: Graph | None
) -> Graph:
    """`wanted` names the inputs and weights to differentiate by. Values from `first_id` on are free.

    The ops that `like` leaves to autograd are left to it here too, whichever of these sizes happen to be equal.
    """
    left = {op.results[0] for op in like.ops if op.taped} if like else set()
    if graph.assigned or not all(isinstance(leaf, Value | None) for leaf in tree_leaves(graph.result)):
        raise Uncapturable("with gradients, the forward must return only tensors and assign no attribute")
    sources = {text: value for text, value in (graph.inputs | graph.weights).items() if text in wanted}
    graph = without_writes(graph, set(sources.values()), free_ids := itertools.count(first_id))
    tape, outputs = _Tape(next(free_ids), device), dict.fromkeys(tree_leaves(graph.result))
    with following(tape.branches, ()):
        forward = [part for op in graph.ops for part in tape.with_mask_apart(op)]
        active = set(sources.values())
        for op in forward:
            note_active(op, active)
        tape.ops = []
        for output in (leaf for leaf in outputs if leaf in active):
            tape.gradients[output] = tape.made("cotangent", output, self=output)
        seeds = {tape.value(gradient) for gradient in tape.gradients.values()}
        for op in reversed(forward):
            tape.pull_back(op, active, left)
    gradients = {text: tape.value(tape.gradients[x]) for text, x in sources.items() if x in tape.gradients}
    if not gradients:
        raise Uncapturable("no output depends on a floating-point input or parameter, so there is no gradient")
    backward = needed_for([gradients, *seeds], tape.ops)
    branches = [*tape.branches, *(x for op in backward for value in op.results for x in tape.assumed.get(value, ()))]
    named = {tape.value(x).id: f"grad_{graph.names[v.id]}" for v, x in tape.gradients.items() if v.id in graph.names}
    return replace(
        graph,
        ops=(*(tape.taped.get(op.results, op) for op in forward), *backward),
        branches=tuple(dict.fromkeys((*graph.branches, *branches))),
        gradients=dict.fromkeys(sources) | gradients,
        names=named | graph.names,
    )


def _is_seeded(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.overload.tags


def _ties_axes(branch: Term) -> bool:
    """A number in a formula was equal to two that have nothing to do with each other, such as a height and a width."""
    return len({x.operands[1] if isinstance(x, Term) and x.op == "dim" else None for x in branch.operands}) > 1


class _Tape(Recorder):
    def __init__(self, first_id: int, device: torch.device) -> None:
        super().__init__(FakeTensorMode(allow_non_fake_inputs=True))
        self.count, self.device = first_id, device
        self.gradients: dict[Value, torch.Tensor] = {}
        self.branches: list[Term] = []
        self.assumed: dict[Value, list[Term]] = {}  # what must hold for the op that makes each value
        self.taped: dict[tuple[Value, ...], Op] = {}  # what replaces the forward op with these results
        self.repeated: Op | None = None  # the forward op that autograd is running again
        self.source_line = ""

    def line(self) -> str:
        return self.source_line

    def stand_in(self, value: Value, requires_grad: bool = False) -> torch.Tensor:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), self.fake_mode:
            tensor = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=self.device)
            tensor.requires_grad_(requires_grad)
        self.values[id(tensor)] = tensor, value
        return tensor

    def made(self, name: str, like: Value, /, **arguments: Value) -> torch.Tensor:
        """The result of an op that only the compiler knows."""
        with self.fake_mode:
            tensor = torch.empty(like.shape, dtype=like.dtype, device=self.device)
        self.ops.append(Op(name, arguments, (self.declare(tensor),), line=self.source_line))
        return tensor

    def with_mask_apart(self, op: Op) -> list[Op]:
        """Dropout as a product with its mask, which the gradient then shares."""
        if op.name != "dropout":
            return [op]
        self.ops, self.source_line = [], op.line
        with recording(self):
            x = self.stand_in(op.arguments["input"])
            wide = torch.ones_like(x, dtype=x.dtype if x.dtype == torch.float64 else torch.float32)
            (x * torch.dropout(wide, 0.5, True)).to(x.dtype, copy=True)
        ones, mask, product, cast = self.ops[0], *self.ops[-3:]
        mask = replace(mask, arguments=op.arguments | {"input": ones.results[0]}, is_tracked=False)
        product = replace(product, is_tracked=op.is_tracked)
        return [replace(ones, is_tracked=False), mask, product, replace(cast, results=op.results)]

    def pull_back(self, op: Op, active: set[Value], left: set[Value]) -> None:
        if not any(value in self.gradients for value in op.results):
            return
        self.source_line = op.line
        if op.name in PARTS:
            pairs = self._through_parts(op)
        elif (found := self._by_rule(op, active)) is not None:
            pairs = found
        else:
            found = None if op.results[0] in left else self._by_formula(op, active)
            pairs = self._in_pytorch(op, active) if found is None else found
        with recording(self):
            for value, term in (pair for pair in pairs if pair[0] in active):
                term = summed_to(term, self.stand_in(value))
                term = term if term.dtype == value.dtype else term.to(value.dtype)
                self.gradients[value] = self.gradients[value] + term if value in self.gradients else term

    def _through_parts(self, op: Op) -> Pairs:
        whole, parts = op.arguments["self"], [part for part in op.results if part in self.gradients]
        return [
            (whole, self.made("put_back", whole, self=self.value(self.gradients[part]), part=part, whole=whole))
            for part in parts
        ]

    def _by_rule(self, op: Op, active: set[Value]) -> Pairs | None:
        if op.name not in DERIVATIVES:
            return None

        def given(leaf: Any) -> Any:
            return self.stand_in(leaf) if isinstance(leaf, Value) else traced(leaf) if isinstance(leaf, Term) else leaf

        rule, (first, *_) = DERIVATIVES[op.name], op.arguments
        with recording(self):
            known = tree_map(given, {**op.arguments, "result": op.results[0], "name": op.name})
            known["wanted"] = {name for name, x in op.arguments.items() if isinstance(x, Value) and x in active}
            named = {name: known[name] for name in list(inspect.signature(rule).parameters)[2:] if name in known}
            found = rule(self.gradients[op.results[0]], known[first], **named)
        if found is None:
            return None
        pairs: Pairs = []
        for name, terms in found.items():
            values = tree_leaves(op.arguments[first if name == "x" else name])
            pairs += [pair for pair in zip(values, tree_leaves(terms), strict=True) if pair[0] in active]
        return pairs

    def _in_pytorch(self, op: Op, active: set[Value]) -> Pairs:
        """The backward pass may run the op again, so it must draw no random numbers."""
        if op.overload is None or op.shares is not None:
            name = "a recurrent layer" if op.name == "module" else op.name
            raise Uncapturable(f"{op.line}: the compiler has no gradient for {name}")
        if _is_seeded(op) and value_of(op.arguments.get("dropout_p")) != 0:
            raise Uncapturable(f"{op.line}: the compiler has no gradient for {op.name} with random numbers")
        places, sources = zip(*((place, x) for place, x in enumerate(op.tensors()) if x in active), strict=True)
        with self.fake_mode:
            tape = self.declare(torch.empty((), dtype=sources[0].dtype, device=self.device))
            terms = [torch.empty(x.shape, dtype=x.dtype, device=self.device) for x in sources]
        self.taped[op.results] = replace(op, results=(*op.results, tape), taped=places)
        seeds = tuple(self.value(self.gradients[x]) if x in self.gradients else None for x in op.results)
        arguments = op.arguments | {"<tape>": tape, "<gradients>": seeds}
        results = tuple(map(self.declare, terms))
        self.ops.append(replace(op, name=f"{op.name}_backward", arguments=arguments, results=results, taped=places))
        return list(zip(sources, terms, strict=True))

    def _by_formula(self, op: Op, active: set[Value]) -> Pairs | None:
        """Autograd's. That of a custom op is Python, which could read what no guard checks."""
        if op.overload is None or op.overload.namespace != "aten" or _is_seeded(op):
            return None
        count, first_id, self.guesses = len(self.ops), self.count, []
        with suppress(RuntimeError, Uncapturable):
            pairs = self._by_autograd(op, active)
            needed = needed_for([self.value(term) for _, term in pairs], self.ops[count:])
            assumed = (x for part in needed for value in part.results for x in self.assumed.get(value, ()))
            if not self.guesses and (op.shares is not None or not any(map(_ties_axes, assumed))):
                return pairs
        del self.ops[count:]
        self.count, self.assumed = first_id, {x: terms for x, terms in self.assumed.items() if x.id < first_id}
        return None

    def _by_autograd(self, op: Op, active: set[Value]) -> Pairs:
        tensors = {value: self.stand_in(value, value in active) for value in op.tensors()}
        given = tree_map(lambda x: tensors[x] if isinstance(x, Value) else value_of(x), op.arguments)
        keywords = {x.name: given.pop(x.name) for x in op.overload._schema.arguments if x.kwarg_only}
        values = [value for value in tensors if value in active]
        with self._repeating(op):
            results = zip(op.results, tree_leaves(op.overload(*given.values(), **keywords)), strict=True)
            reached = [(x, self.stand_in(self.value(self.gradients[v]))) for v, x in results if v in self.gradients]
            if not (reached := [pair for pair in reached if pair[0].requires_grad]):
                return []
            outputs, seeds = zip(*reached, strict=True)
            terms = torch.autograd.grad(outputs, [tensors[x] for x in values], seeds, allow_unused=True)
        pairs = zip(values, terms, strict=True)
        return [(value, self.stand_in(self.value(term))) for value, term in pairs if term is not None]

    @contextmanager
    def _repeating(self, op: Op) -> Iterator[None]:
        """A number in autograd's formula is taken for that argument or size of the op which has its value."""
        shapes = [
            tuple(Term("dim", (value.id, axis), size) for axis, size in enumerate(value.shape))
            for value in (*op.tensors(), *op.results)
        ]
        own = [x for name, x in op.arguments.items() if not name.startswith("dim")]
        self.passed = [*shapes, *(x for x in own if any(isinstance(leaf, Term) for leaf in tree_leaves(x)))]
        self.repeated = op
        try:
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), self.fake_mode, self:
                yield
        finally:
            self.passed, self.repeated = [], None

    def _argument(self, name: str, argument: Any) -> Any:
        """A small number equals a size by coincidence, as the 2 in the slope of a square does a batch of 2."""
        if not self.repeated or type(argument) not in (int, float) or abs(argument) >= SMALLEST_SIZE:
            return super()._argument(name, argument)
        own = self.repeated.arguments
        numbers = tree_leaves(own.get(name) if type(argument) is int else own)
        equal = [x for x in numbers if isinstance(x, Term) and x.value == argument]
        return self._place(equal[:1] if type(argument) is int else equal) if equal else argument

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.repeated and func is self.repeated.overload and torch.is_grad_enabled():
            result = func(*args, **kwargs or {})
            self.values.update((id(x), (x, v)) for x, v in zip(tree_leaves(result), self.repeated.results, strict=True))
            return result
        ops, branches = len(self.ops), len(self.branches)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.repeated:  # an op that turns out not to be needed must not tie sizes together
            self.assumed.update({value: self.branches[branches:] for op in self.ops[ops:] for value in op.results})
            del self.branches[branches:]
        return result

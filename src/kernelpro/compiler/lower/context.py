"""What a lowering rule works with: the op at hand, the symbols, and ways to define tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from kernelpro.compiler.ir.expr import (
    DTYPES,
    Call,
    Expr,
    Index,
    Scalar,
    Tensor,
    axes_for,
    cast,
    compute_type,
    constant,
    position,
)
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, Poly, named, poly
from kernelpro.compiler.ir.plan import Structure
from kernelpro.compiler.ir.program import Program
from kernelpro.problem.graph import SMALLEST_SIZE, Op, Value
from kernelpro.problem.scalars import Term, value_of
from kernelpro.records import Terms

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


class Unsupported(Exception):
    """A rule does not cover these arguments, so the op stays a PyTorch call."""


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule. It gets the context, the op's first argument, and those others that it names."""

    def register(rule: Rule) -> Rule:
        if taken := RULES.keys() & names:
            raise ValueError(f"there is already a rule for {', '.join(sorted(taken))}")
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def supported(condition: Any) -> None:
    if not condition:
        raise Unsupported


def memory_order(value: Value) -> tuple[int, ...]:
    """Outermost first. Dimensions of size 1 and broadcast ones keep their place."""
    movable = [dim for dim, size in enumerate(value.shape) if size > 1 and value.strides[dim]]
    by_stride = iter(sorted(movable, key=lambda dim: -value.strides[dim]))
    return tuple(next(by_stride) if dim in movable else dim for dim in range(len(value.shape)))


@dataclass(frozen=True)
class Sort:
    """One that is left to PyTorch. An `argsort` has no values."""

    x: Tensor
    dim: int
    descending: bool
    values: Tensor | None
    order: Tensor

    @property
    def results(self) -> list[Tensor]:
        return [self.values, self.order] if self.values else [self.order]


@dataclass(frozen=True)
class TopK:
    """The largest, in order."""

    x: Tensor
    dim: int
    values: Tensor
    places: Tensor

    @property
    def count(self) -> Poly:
        return self.values.shape[self.dim]


class Context:
    op: Op

    def __init__(self, program: Program, terms: Terms, structure: Structure) -> None:
        self.program, self.sizes, self.terms, self.structure = program, program.sizes, terms, structure
        self.fusions = program.fusions
        self.current: dict[int, Tensor] = {}  # by captured value
        self.updates: list[tuple[Value, Tensor]] = []  # for rules whose op changes arguments without saying so
        self.copies: dict[Any, Tensor] = {}
        self.ranges: dict[Tensor, Poly] = {}  # of tensors of places: the size of the dimension that they point into
        self.sorts: dict[Tensor, Sort] = {}  # by each result
        self.top_ks: dict[Tensor, TopK] = {}  # by their values
        self.masked_sorts: dict[Sort, Any] = {}  # the `MaskedSort` of each that has one
        self.loops_behind: dict[Tensor, frozenset[Tensor]] = {}
        self.saved: dict[Tensor, Tensor] = {}  # for a reduction of attention's scores: what has it without them
        self.attention: dict[Tensor, Tensor] = {}  # the result that each softmax leads to, by its maximum
        self.logsumexps: dict[Value, Value] = {}  # the weights of the softmax that goes with each
        self.from_attention: dict[Tensor, Tensor] = {}  # the result of the kernel that each logsumexp comes from
        self.tapes: dict[Tensor, Callable[..., list[Tensor]]] = {}  # give the gradients of an op, in autograd's place

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises, what it has defined is dropped. `Unsupported` ends here."""
        program, count = self.program, len(self.program.tensors)
        stored, updates = set(program.stored), list(self.updates)
        try:
            yield
        except Exception as error:
            dropped = set(program.tensors[count:])
            del program.tensors[count:]
            self.copies = {key: x for key, x in self.copies.items() if x not in dropped}
            self.saved = {key: x for key, x in self.saved.items() if x not in dropped}
            self.attention = {key: x for key, x in self.attention.items() if x not in dropped}
            program.stored, self.updates = stored, updates
            if not isinstance(error, Unsupported):
                raise

    def chip_has(self, feature: str) -> bool:
        """Ask only for an op that needs it, since the user is told what was lacking."""
        if not (present := getattr(self.program.features, feature)):
            self.program.lacking.add(feature)
        return bool(present)

    def has_types(self, values: Iterable[Value]) -> bool:
        """Whether a kernel can load and store them."""
        types = {value.dtype for value in values}
        has_fp8 = any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in types)
        return types <= DTYPES and (not has_fp8 or self.chip_has("fp8"))

    def add(self, tensor: Tensor) -> Tensor:
        self.program.tensors.append(tensor)
        return tensor

    def define(
        self,
        shape: Iterable[Poly],
        element: Callable[[Index], Number | Expr],
        dtype: torch.dtype | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Without `dtype`, the tensor has the type of the op's result."""
        axes = axes_for(shape)
        value = element(tuple(map(position, axes)))
        body = value.expr if isinstance(value, Number) else value
        dtype = dtype or self.op.results[0].dtype
        body = body if body.dtype == dtype else cast(body, compute_type(dtype))
        label = self.op.name.strip("_").rpartition(".")[2]
        sizes, order = tuple(axis.extent for axis in axes), tuple(range(len(axes)))
        return self.add(
            Tensor(
                name or label,
                sizes,
                dtype,
                order,
                axes,
                body,
                label=label,
                op=self.op.name,
                layer=self.op.layer,
                function=self.op.function,
            )
        )

    def call(self, call: Call, shape: Iterable[Poly], dtype: torch.dtype, name: str) -> Tensor:
        """A PyTorch call whose result has a known shape."""
        sizes = tuple(shape)
        call.results.append(
            self.add(Tensor(name, sizes, dtype, tuple(range(len(sizes))), call=call, label=name, layer=self.op.layer))
        )
        return call.results[-1]

    def _host(self, argument: Any, as_size: bool) -> Any:
        return self.sizes.number(argument, lambda value, dim: self.current[value].shape[dim], as_size)

    def host(self, argument: Any) -> Any:
        """A captured number as the host works it out."""
        return self._host(argument, as_size=True)

    def size(self, argument: Any) -> Poly:
        number = self.host(argument)
        return number if isinstance(number, Poly) else poly(self.fixed(argument))

    def fixed(self, argument: Any) -> Any:
        """The plain value; the kernels will then serve no other. So not of a size, which verification will change."""
        if isinstance(argument, tuple):
            return tuple(map(self.fixed, argument))
        if isinstance(argument, Term):
            number = self._host(argument, as_size=False)
            is_size = isinstance(number, Scalar) and type(argument.value) is int and argument.value >= SMALLEST_SIZE
            supported(not is_size and not self.sizes.needs(number))
            self.sizes.require(number, "==", argument.value)
        return value_of(argument)

    def scalar(self, argument: Any, dtype: torch.dtype) -> Number:
        supported(not isinstance(value_of(argument), complex))
        if not isinstance(argument, Term):
            return Number(constant(argument, dtype))
        number = self._host(argument, as_size=False)
        if isinstance(number, Poly):
            return Number(Number(constant(0, dtype)).like(number))
        passed_as = dtype if dtype.is_floating_point else number.type
        return Number(cast(Scalar(number.name, number.template, number.parts, passed_as), dtype))

    def element_of(self, argument: Any, dtype: torch.dtype) -> Number:
        """A number as a tensor of `dtype` would hold it: -10000.0 is -9984 in bfloat16."""
        if (wide := compute_type(dtype)) != dtype and isinstance(argument, int | float):
            argument = torch.tensor(float(argument), dtype=torch.float64).to(dtype).item()
            return self.scalar(argument, wide)
        return self.scalar(argument, wide).to(dtype).to(wide)

    def broadcast(self, tensors: Sequence[Tensor]) -> Index:
        return self.broadcast_shapes([tensor.shape for tensor in tensors])

    def broadcast_shapes(self, shapes: Sequence[Index]) -> Index:
        rank = max(map(len, shapes), default=0)
        result = [ONE] * rank
        for shape in shapes:
            for dim, size in enumerate(shape, rank - len(shape)):
                if size is not ONE:
                    result[dim] = size if result[dim] is ONE else self.sizes.equate(result[dim], size)
        return tuple(result)

    def extent(self, size: Poly) -> Poly:
        """`size` fit to be a dimension: one that is 1 here is 1 always, since broadcasting will count on it."""
        supported(size.hint > 0)
        if size.hint == 1:
            self.sizes.require(size, "==", 1)
            return ONE
        self.sizes.require(size, ">", 0)
        return named(size)


def at(tensor: Tensor, index: Sequence[Poly]) -> Number:
    """An element, broadcasting as PyTorch does."""
    aligned = index[len(index) - len(tensor.shape) :]
    return Number(tensor[(ZERO if size is ONE else i for i, size in zip(aligned, tensor.shape, strict=True))])


def replaced(index: Sequence[Poly], dim: int, *values: Poly) -> Index:
    return (*index[:dim], *values, *index[dim + 1 :])


def wrap(dim: int, rank: int) -> int:
    return dim % max(rank, 1)

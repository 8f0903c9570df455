"""The loop IR: what one program does to its tiles, as a graph of values, effects and loops.

It extends the tensor IR's expressions, so pointwise arithmetic is the same, and a pass is a rule for `rewrite`. A value
has no place in the graph. It depends on the axes that blocks bind, and `hoist` puts it in the outermost that has them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import torch

from kernelpro.compiler.ir.expr import INDEX, Alias, Apply, Constant, Expr, Guards, Index, Position, Tensor, substitute
from kernelpro.compiler.ir.formula import PREDICATES
from kernelpro.compiler.ir.index import ONE, Axis, Poly
from kernelpro.compiler.ir.traversal import find

Integer = Expr | Poly | Axis | int
TRUE = Constant("True", torch.bool)


@dataclass(frozen=True, eq=False)
class TileExpr(Expr):
    """Its operands are the expressions among its fields, and its indices the polynomials. Give every field."""

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.init}

    def _parts(self, kind: type) -> Iterator[Any]:
        for value in self._fields.values():
            yield from (part for part in (value if isinstance(value, tuple) else [value]) if isinstance(part, kind))

    def _type(self) -> torch.dtype:
        return torch.bool  # an effect has no value

    def operands(self) -> tuple[Expr, ...]:
        return tuple(self._parts(Expr))

    def indices(self) -> Index:
        return tuple(self._parts(Poly))

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Self:
        exprs, polys = iter(operands), iter(indices)

        def swapped(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(swapped, value))
            return next(exprs) if isinstance(value, Expr) else next(polys) if isinstance(value, Poly) else value

        return type(self)(*map(swapped, self._fields.values()))

    def replace(self, **changes: Any) -> Self:
        return type(self)(*(self._fields | changes).values())


@dataclass(frozen=True, eq=False)
class Builtin(TileExpr):
    """An integer that the launch provides: a block size, or where this program or thread is in the grid."""

    name: str

    def _type(self) -> torch.dtype:
        return INDEX


BLOCK, BLOCK_M, BLOCK_N, BLOCK_K = map(Builtin, ("BLOCK", "BLOCK_M", "BLOCK_N", "BLOCK_K"))
PROGRAM_ID, NUM_PROGRAMS = Builtin("pid"), Builtin("num_programs")
LAUNCH = Builtin("launch")  # counts the launches of a kernel that the host repeats


@dataclass(frozen=True, eq=False)
class Constexpr(TileExpr):
    """A named integer that is known when the kernel is compiled, as a tile's size must be."""

    name: str
    value: Expr

    def _type(self) -> torch.dtype:
        return INDEX


@dataclass(frozen=True, eq=False)
class Lanes(TileExpr):
    """`size` integers from `start` on: down a tile's rows (`dim` 0), across its columns (1), or in a flat tile."""

    start: Expr | None
    size: Expr
    dim: int | None

    def _type(self) -> torch.dtype:
        return INDEX


@dataclass(frozen=True, eq=False)
class Full(TileExpr):
    shape: tuple[Expr, ...]
    value: Expr

    def _type(self) -> torch.dtype:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class Mask(TileExpr):
    """True where the guards hold, and where the bindings of the axes in `bounded` have a true mask, if any."""

    bounded: Index
    guards: Guards


@dataclass(frozen=True, eq=False)
class Address(TileExpr):
    """A tensor's pointer plus `terms`. At first there is one, the `Position` of the whole offset."""

    tensor: Tensor
    element: torch.dtype
    terms: tuple[Expr, ...]

    def _type(self) -> torch.dtype:
        return self.element

    @property
    def offset(self) -> Poly | None:
        return self.terms[0].index if len(self.terms) == 1 and isinstance(self.terms[0], Position) else None


@dataclass(frozen=True, eq=False)
class TileLoad(TileExpr):
    address: Address
    mask: Expr
    other: Expr | None  # the value where the mask is false; without it, any

    def _type(self) -> torch.dtype:
        return self.address.element


@dataclass(frozen=True)
class Descriptor:
    """A tensor as TMA sees it, copied in tiles of `block`. Its first dimension is as large as the tensor allows."""

    tensor: Tensor
    sizes: Index  # of the others
    strides: Index
    block: tuple[Expr, ...]
    remainders: Index = ()  # a call in which one of them is not 0 goes by pointer


@dataclass(frozen=True, eq=False)
class DescriptorLoad(TileLoad):
    """Through TMA. The load by pointer is the fallback, for a call whose matrix is not aligned."""

    descriptor: Descriptor
    origin: tuple[Expr, ...]
    shape: tuple[Expr, ...]  # of the tile, if the block has more dimensions
    transposed: bool


@dataclass(frozen=True, eq=False)
class TileDot(TileExpr):
    left: Expr
    right: Expr
    accumulator: Expr | None
    precision: str  # of fp32 operands

    def _type(self) -> torch.dtype:
        return torch.float32


@dataclass(frozen=True, eq=False)
class TileReduce(TileExpr):
    """Along `dim`, which is kept with size 1, or over the whole tile."""

    kind: str  # sum, prod, max or min, in which a NaN wins; or fmax, which ignores NaN
    value: Expr
    dim: int | None

    def _type(self) -> torch.dtype:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class TileScan(TileExpr):
    """The running sum or product across the tile's columns."""

    kind: str
    value: Expr

    def _type(self) -> torch.dtype:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class ScanDown(TileScan):
    """The same down its rows."""


@dataclass(frozen=True, eq=False)
class TileStore(TileExpr):
    address: Expr
    value: Expr
    mask: Expr
    adds: bool


@dataclass(frozen=True, eq=False)
class Barrier(TileExpr):
    reason: str


@dataclass(frozen=True, eq=False)
class Assert(TileExpr):
    """Its value is `value`, after a device-side assertion that `condition` holds wherever the mask does."""

    value: Expr
    condition: Expr
    mask: Expr
    message: str

    def _type(self) -> torch.dtype:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class Binding(TileExpr):
    """Gives an axis its value in a block, and the mask of the lanes that are in range."""

    target: Poly
    value: Expr
    mask: Expr | None

    @property
    def axis(self) -> Axis:
        (axis,) = self.target.axes
        return axis


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Carried(TileExpr):
    """A variable's value at the start of an iteration of the block with this `scope`."""

    variable: Variable
    scope: Poly

    def _type(self) -> torch.dtype:
        return self.variable.dtype


@dataclass(frozen=True, eq=False)
class Carry(TileExpr):
    """A variable is `first` before its block, and `next` after each iteration."""

    variable: Variable
    first: Expr
    next: Expr


@dataclass(frozen=True, eq=False)
class Block(TileExpr):
    """Effects, in order. By itself it is a whole program. `scope` is an axis that only its `Carried` values use."""

    scope: Poly
    bindings: tuple[Binding, ...]
    carries: tuple[Carry, ...]
    effects: tuple[Expr, ...]

    def bound(self) -> tuple[Axis, ...]:
        return (*self.scope.axes, *(binding.axis for binding in self.bindings))


@dataclass(frozen=True, eq=False)
class Loop(Block):
    """Its bounds are any values, so they may be loaded from memory. `unroll` is True, or a number of iterations."""

    counter: Poly
    start: Expr
    stop: Expr
    step: Expr
    unroll: bool | Expr
    comment: str
    is_pipelined: bool

    def bound(self) -> tuple[Axis, ...]:
        return (*super().bound(), *self.counter.axes)


@dataclass(frozen=True, eq=False)
class Branch(Block):
    """It runs once or not at all. What must not be hoisted out of it has to depend on an axis that it binds."""

    condition: Expr


@dataclass(frozen=True, eq=False)
class Final(TileExpr):
    """A variable's value after its block."""

    block: Block
    variable: Variable

    def _type(self) -> torch.dtype:
        return self.variable.dtype


def integer(value: Integer) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, int):
        return Constant(repr(value), INDEX)
    return Position(value.poly if isinstance(value, Axis) else value)


def op(name: str, *arguments: Integer) -> Expr:
    """Arithmetic on indices, which have 32 or 64 bits as their operands do."""
    return Apply(name, tuple(map(integer, arguments)), torch.bool if name in (*PREDICATES, "and", "or") else INDEX)


def digits_of(number: Expr, counts: Mapping[Axis, Expr]) -> dict[Axis, Expr]:
    """The value of each axis, innermost first, where `number` counts through all of them."""
    digits = {}
    for place, (axis, count) in reversed(list(enumerate(counts.items()))):
        digits[axis] = op("rem", number, count) if place else number
        number = op("quot", number, count)
        number = named("rest", number) if place > 1 else number
    return digits


def named(name: str, value: Expr) -> Expr:
    return value if isinstance(value, Alias) else Alias(name, "", value)


def select(mask: Expr, value: Expr, other: Expr) -> Expr:
    return Apply("where", (mask, value, other), value.dtype)


def mask_of(axes: Iterable[Axis], guards: Guards = ()) -> Mask:
    return Mask(tuple(axis.poly for axis in sorted(axes, key=lambda axis: axis.age)), guards)


def bind(axis: Axis, value: Integer, masked: bool = False) -> Binding:
    return Binding(axis.poly, integer(value), op("lt", axis, axis.extent) if masked else None)


def lanes_of(program: Block) -> dict[Axis, Lanes]:
    return {binding.axis: binding.value for binding in find(Binding, program) if isinstance(binding.value, Lanes)}


def new_scope() -> Poly:
    return Axis("scope", ONE).poly


def loop_over(
    counter: Axis,
    start: Integer,
    stop: Integer,
    step: Integer = 1,
    *,
    scope: Poly | None = None,
    bindings: Iterable[Binding] = (),
    carries: Iterable[Carry] = (),
    effects: Iterable[Expr] = (),
    unroll: bool | Expr = False,
    comment: str = "",
) -> Loop:
    block = scope or new_scope(), tuple(bindings), tuple(carries), tuple(effects)
    return Loop(*block, counter.poly, integer(start), integer(stop), integer(step), unroll, comment, True)


def nested(outer: Block, *inners: Block, finish: Callable[[Block], Block] = lambda block: block) -> Block:
    """`outer` with its work moved into the last of `inners`, to which `finish` is then applied.

    Each is inside the one before, and carries that one's variables through.
    """
    if not inners:
        return finish(outer)
    inner, moved = inners[0], dict.fromkeys(outer.scope.axes, inners[0].scope)
    carries = (Carry(x.variable, Carried(x.variable, outer.scope), substitute(x.next, moved)) for x in outer.carries)
    effects = tuple(substitute(effect, moved) for effect in outer.effects)
    inner = nested(inner.replace(carries=(*inner.carries, *carries), effects=effects), *inners[1:], finish=finish)
    passed = tuple(carry.replace(next=Final(inner, carry.variable)) for carry in outer.carries)
    return outer.replace(carries=passed, effects=(inner,))


def transpose(tile: Expr) -> Expr:
    return Apply("trans", (tile,), tile.dtype)

"""The tensor IR: tensors defined element by element, by expressions over symbolic indices.

Inlining a definition into the loads of it is the one mechanism of fusion. Views, broadcasts, pooling windows,
reductions and the prologues and epilogues of matmuls all fuse that way.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy
import torch

from kernelpro.compiler.ir.index import ONE, ZERO, Atom, Axis, Interned, Poly, flatten, product, total

Index = tuple[Poly, ...]
Guards = tuple[Poly, ...]  # each must be at least 0
Kind = Literal["sum", "prod", "max", "min", "argmax", "argmin", "softmax", "moments", "sort"]
INDEX = torch.int32  # the type of an index used as a value
DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_FLOAT = torch.finfo(torch.float32)


@dataclass(eq=False)
class Tensor:
    """Either memory that exists anyway (`body` is None), or a definition that may or may not be stored."""

    name: str
    shape: Index
    dtype: torch.dtype
    order: tuple[int, ...]  # its dimensions in memory, outermost first
    axes: tuple[Axis, ...] = ()
    body: Expr | None = None
    call: Call | None = None  # how PyTorch makes it; with a body too, it is a view
    strides: Index | None = None  # only for memory that is not dense in `order`
    label: str = ""  # what kernels that compute it are named after
    text: str = ""  # for an argument or a weight: how the forward reads it
    replaces: Tensor | None = None  # the same memory before `call` changed it
    op: str = ""  # the ATen op whose rule defined it
    layer: str = ""  # how the forward reads the innermost layer in which that op ran
    function: str = ""  # the user's function that ran it, or the class whose forward did, unless that is the model
    origin: str = ""  # for a library result whose sizes are read from it: what its symbols know it by
    made_from: tuple[Tensor, ...] = ()  # for a result of a scan, which has no definition: what its kernel reads
    is_partial: bool = False  # it holds the first stage of a split reduction or matmul

    @property
    def numel(self) -> Poly:
        return product(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel.hint * self.dtype.itemsize

    @property
    def is_view(self) -> bool:
        return self.body is not None and self.call is not None

    @property
    def base(self) -> Tensor:
        return self.call.tensors[0].base if self.call and self.is_view else self

    def offset(self, index: Index) -> Poly:
        if self.strides is not None:
            return total(place * stride for place, stride in zip(index, self.strides, strict=True))
        return flatten((index[dim] for dim in self.order), (self.shape[dim] for dim in self.order))

    @property
    def index(self) -> Index:
        return tuple(map(position, self.axes))

    def __getitem__(self, index: Iterable[Poly]) -> Expr:
        """An element, in the type that arithmetic on it is done in."""
        return cast(Load(self, tuple(index), ()), compute_type(self.dtype))


@dataclass(eq=False, repr=False)
class Call:
    """A line of PyTorch. `template` has a pair of braces for each operand."""

    name: str
    template: str
    operands: tuple[Tensor | Poly | Scalar, ...]
    results: list[Tensor] = field(default_factory=list)
    has_effect: bool = False
    targets: str = ""  # how the results are unpacked, with braces for each, if not as a plain name

    @property
    def tensors(self) -> list[Tensor]:
        return [operand for operand in self.operands if isinstance(operand, Tensor)]


def position(axis: Axis) -> Poly:
    return ZERO if axis.extent is ONE else axis.poly


def axes_for(shape: Iterable[Poly], name: str = Axis.UNNAMED) -> tuple[Axis, ...]:
    return tuple(Axis(name, size) for size in shape)


def taps_for(shape: Iterable[Poly]) -> tuple[Axis, ...]:
    """The axes of a window over one to three dimensions of an image."""
    sizes = list(shape)
    return tuple(map(Axis, ("kd", "kh", "kw")[3 - len(sizes) :], sizes))


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


@dataclass(frozen=True, eq=False)
class Expr(metaclass=Interned):
    dtype: torch.dtype = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self._type())

    def _type(self) -> torch.dtype:
        raise NotImplementedError

    def operands(self) -> tuple[Expr, ...]:
        return ()

    def indices(self) -> Index:
        return ()

    def bound(self) -> tuple[Axis, ...]:
        return ()

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return self

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        lookups = {atom for index in self.indices() for atom in index.atoms if isinstance(atom, Lookup)}
        return self.operands() + tuple(atom.value for atom in sorted(lookups, key=lambda atom: atom.age))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """Its free axes."""
        inside: frozenset[Axis] = frozenset().union(
            *(x.axes for x in self.operands()), *(x.axes for x in self.indices())
        )
        return inside - set(self.bound())

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children), default=0)

    @cached_property
    def has_loop(self) -> bool:
        return bool(self.bound()) or any(child.has_loop for child in self.children)


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    text: str  # so that 0.0 and -0.0 are two constants, and NaN is one
    type: torch.dtype

    def _type(self) -> torch.dtype:
        return self.type


@dataclass(frozen=True, eq=False)
class Scalar(Expr):
    """A number that the host works out. `template` has a pair of braces for each of its parts."""

    name: str
    template: str
    parts: tuple[Poly | Scalar, ...]
    type: torch.dtype

    def _type(self) -> torch.dtype:
        return self.type


@dataclass(frozen=True, eq=False)
class Position(Expr):
    index: Poly

    def _type(self) -> torch.dtype:
        return INDEX

    def indices(self) -> Index:
        return (self.index,)

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return Position(*indices)


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A pointwise operation; each backend's `ops` module lists them."""

    name: str
    arguments: tuple[Expr, ...]
    type: torch.dtype

    def _type(self) -> torch.dtype:
        return self.type

    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return cast(operands[0], self.type) if self.name == "cast" else Apply(self.name, operands, self.type)


@dataclass(frozen=True, eq=False)
class Alias(Expr):
    """An inlined tensor's element under that tensor's name, so that a kernel has one line for each PyTorch op."""

    name: str
    label: str
    value: Expr

    def _type(self) -> torch.dtype:
        return self.value.dtype

    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return Alias(self.name, self.label, operands[0])


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """Where a guard fails no memory is read, and the value is for an enclosing `Within` or `Reduce` to discard."""

    tensor: Tensor
    index: Index
    guards: Guards

    def _type(self) -> torch.dtype:
        return self.tensor.dtype

    def indices(self) -> Index:
        return self.index + self.guards

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return Load(self.tensor, indices[: len(self.index)], open_guards(indices[len(self.index) :]))


@dataclass(frozen=True, eq=False)
class Within(Expr):
    guards: Guards
    inside: Expr
    outside: Expr

    def _type(self) -> torch.dtype:
        return self.inside.dtype

    def operands(self) -> tuple[Expr, ...]:
        return self.inside, self.outside

    def indices(self) -> Index:
        return self.guards

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        if any((guard * -1 - 1).never_negative() for guard in indices):
            return operands[1]
        return Within(guards, *operands) if (guards := open_guards(indices)) else operands[0]


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """One field of a reduction over the points where the guards hold; `reduction_kinds.FIELDS` lists the kinds.

    `how` is "window" for a few taps taken one after another, "across" for the columns of a tile, and "down" for its
    rows; "along_k" is a sum in the loop of a matmul. `size` is how many results the op has, to tell when inlining
    would compute them more than once.
    """

    kind: Kind
    field: int
    over: tuple[Axis, ...]
    body: Expr
    guards: Guards
    how: Literal["window", "across", "down", "along_k"]
    size: int

    def _type(self) -> torch.dtype:
        return INDEX if self.kind in ("argmax", "argmin") and self.field else self.body.dtype

    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    def indices(self) -> Index:
        return self.guards

    def bound(self) -> tuple[Axis, ...]:
        return self.over

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        guards = open_guards(indices)
        return Reduce(self.kind, self.field, self.over, operands[0], guards, self.how, self.size)

    def with_field(self, number: int) -> Reduce:
        return Reduce(self.kind, number, self.over, self.body, self.guards, self.how, self.size)

    def along(self, axis: Axis, how: Literal["across", "down"] = "across") -> Reduce:
        """With `axis` in place of its one axis."""
        values = dict.fromkeys(self.over, axis.poly)
        guards = tuple(guard.substitute(values) for guard in self.guards)
        return Reduce(self.kind, self.field, (axis,), substitute(self.body, values), guards, how, self.size)


@dataclass(frozen=True, eq=False)
class Scan(Expr):
    """The running sum or product along `over`, up to and including `at`; for "sort", the `at`-th largest."""

    kind: Kind
    over: Axis
    body: Expr
    at: Poly
    size: int

    def _type(self) -> torch.dtype:
        return self.body.dtype

    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    def indices(self) -> Index:
        return (self.at,)

    def bound(self) -> tuple[Axis, ...]:
        return (self.over,)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.body.axes - {self.over} | self.at.axes

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return Scan(self.kind, self.over, operands[0], indices[0], self.size)


@dataclass(frozen=True, eq=False)
class Dot(Expr):
    """The sum of left * right on tensor cores: over `taps` one at a time, and over `inner` a block at a time.

    `counts` says how many of each tap to take, which in a strided transposed convolution depends on the output.
    """

    taps: tuple[Axis, ...]
    counts: Index
    inner: Axis
    left: Expr
    right: Expr
    operand_type: torch.dtype
    precision: str  # of fp32 operands: tf32, tf32x3 or ieee
    size: int

    @property
    def is_tf32x3(self) -> bool:
        return self.operand_type == torch.float32 and self.precision == "tf32x3"

    def _type(self) -> torch.dtype:
        return torch.float32

    def operands(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def indices(self) -> Index:
        return self.counts

    def bound(self) -> tuple[Axis, ...]:
        return (*self.taps, self.inner)

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        left, right = operands
        return Dot(self.taps, indices, self.inner, left, right, self.operand_type, self.precision, self.size)


@dataclass(frozen=True, eq=False)
class Put(Expr):
    """A tensor that is `memory` with `value` written at, or added to, `index` for each point of its axes."""

    memory: Tensor
    index: Index
    value: Expr
    adds: bool

    def _type(self) -> torch.dtype:
        return self.value.dtype

    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def indices(self) -> Index:
        return self.index

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return Put(self.memory, indices, operands[0], self.adds)


@dataclass(frozen=True, eq=False)
class Checked(Expr):
    """`value`, after a device-side assertion that it is in [0, size) wherever the guards hold."""

    value: Expr
    size: Poly
    guards: Guards
    message: str

    def _type(self) -> torch.dtype:
        return self.value.dtype

    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def indices(self) -> Index:
        return self.size, *self.guards

    def rebuild(self, operands: tuple[Expr, ...], indices: Index) -> Expr:
        return Checked(operands[0], indices[0], open_guards(indices[1:]), self.message)


@dataclass(frozen=True, eq=False)
class Lookup(Atom, metaclass=Interned):
    """An index read from a tensor. It is clamped into [0, size), since a masked lane may hold anything."""

    value: Expr
    size: Poly

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.value.axes

    def parts(self) -> tuple[Poly, ...]:
        return (self.size,)

    def evaluate(self, values: Mapping[Atom, int]) -> int:
        return 0

    def substitute(self, values: Mapping[Atom, Poly]) -> Poly:
        return Lookup(substitute(self.value, values), self.size).poly

    def largest(self) -> Poly | None:
        return self.size - 1


def open_guards(guards: Iterable[Poly]) -> Guards:
    """Those that cannot be shown to hold anyway."""
    return tuple(guard for guard in dict.fromkeys(guards) if not guard.never_negative())


def in_range(index: Poly, size: Poly) -> Guards:
    return open_guards([index, size - 1 - index])


def constant(value: float, dtype: torch.dtype) -> Expr:
    """As PyTorch converts a Python number: an integer wraps, and a float outside its type's range is 0 or infinite."""
    if dtype == torch.bool:
        return Constant(repr(bool(value)), dtype)
    if not dtype.is_floating_point:
        lowest = torch.iinfo(dtype).min
        return Constant(repr((int(value) - lowest) % 2 ** (8 * dtype.itemsize) + lowest), dtype)
    if dtype == torch.float32 and not _FLOAT.tiny <= abs(value) <= _FLOAT.max:
        with numpy.errstate(over="ignore"):
            value = float(numpy.float32(value))
    return Constant(repr(float(value)), dtype)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    if value.dtype == dtype:
        return value
    is_widened = isinstance(value, Apply) and value.name == "cast" and value.type == compute_type(dtype)
    if is_widened and value.children[0].dtype == dtype:
        return value.children[0]
    if isinstance(value, Constant) and dtype == compute_type(dtype) and not value.dtype.is_floating_point:
        return constant(int(value.text == "True" if value.dtype == torch.bool else value.text), dtype)
    return Apply("cast", (value,), dtype)


def substitute(root: Expr, values: Mapping[Any, Poly], done: dict[Expr, Expr] | None = None) -> Expr:
    """Replace free axes."""
    done = {} if done is None else done
    if root.axes.isdisjoint(values):
        return root
    if root not in done:
        inner = values
        if shadowed := values.keys() & root.bound():
            inner = {axis: value for axis, value in values.items() if axis not in shadowed}
        operands = tuple(substitute(operand, inner, None if shadowed else done) for operand in root.operands())
        outer = values if isinstance(root, Scan) else inner
        done[root] = root.rebuild(operands, tuple(index.substitute(outer) for index in root.indices()))
    return done[root]

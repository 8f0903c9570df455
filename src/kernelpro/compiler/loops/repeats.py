"""Load each element of a tile once.

A packed word holds several weights, and a scale serves a group of them. Such a load takes one lane for each run of
lanes with the same address, and its result is repeated in registers.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kernelpro.compiler.ir.expr import INDEX, Alias, Apply, Expr, Position, Tensor, substitute
from kernelpro.compiler.ir.index import Axis, Mod, Poly
from kernelpro.compiler.ir.runs import coefficients, run_sizes
from kernelpro.compiler.ir.traversal import find, rewrite, walk
from kernelpro.compiler.loops.divisors import Divisor, essential
from kernelpro.compiler.loops.ir import (
    Binding,
    Block,
    Builtin,
    DescriptorLoad,
    Full,
    Lanes,
    Loop,
    Mask,
    TileDot,
    TileExpr,
    TileLoad,
    TileStore,
    bind,
    integer,
    named,
    op,
)

SMALLEST_BLOCK = 16  # of a matmul; a reduction's may be too small for a whole word
RESHAPES = ("trans", "join", "unsqueeze")


@dataclass(frozen=True, eq=False)
class Repeat(TileExpr):
    """Each row (`dim` 0) or column of `value`, `times` over."""

    value: Expr
    times: Expr
    dim: int

    def _type(self) -> torch.dtype:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class Places(TileExpr):
    """Each of `size` lanes modulo `length`, in a form that lets a matmul's operand stay in registers."""

    size: Expr
    length: Expr
    dim: int
    memory: Tensor  # any; it is not read

    def _type(self) -> torch.dtype:
        return INDEX


def load_once(program: Block) -> Block:
    narrowing = _Narrowing(program)
    changed = rewrite(program, narrowing.rule)
    assert isinstance(changed, Block)
    lanes = {axis.poly: own for axis, (own, _) in narrowing.lanes.items()}
    return _with_places(changed, lanes) if narrowing.has_matmul else changed


def _is_aligned(lanes: Lanes, block: Block) -> bool:
    """Whether they start at a multiple of their number."""
    if isinstance(block, Loop) and lanes.start is Position(block.counter):
        return block.start is integer(0) and block.step is lanes.size
    return lanes.start is None or (
        isinstance(lanes.start, Apply) and lanes.start.name == "mul" and lanes.size in lanes.start.arguments
    )


class _Narrowing:
    def __init__(self, program: Block) -> None:
        self.lanes = {
            x.axis: (x.value, x.mask)
            for block in find(Block, program)
            for x in block.bindings
            if isinstance(x.value, Lanes) and x.value.dim is not None and _is_aligned(x.value, block)
        }
        self.has_matmul = bool(find(TileDot, program))
        self.added: dict[tuple[Axis, Expr], Binding] = {}  # by the axis that each stands in for, and its run

    def rule(self, expr: Expr) -> Expr:
        if isinstance(expr, Block):
            added = [x for (axis, _), x in self.added.items() if axis in expr.bound()]
            return expr.replace(bindings=(*expr.bindings, *added))
        if isinstance(expr, TileLoad) and not isinstance(expr, DescriptorLoad):
            return self._narrowed(expr)
        return self._before_repeat(expr)

    def _narrowed(self, load: TileLoad) -> Expr:
        if (offset := load.address.offset) is None or not isinstance(load.mask, Mask) or find(Repeat, load):
            return load
        for axis in sorted(load.axes & self.lanes.keys(), key=lambda axis: -axis.age):
            lanes, mask = self.lanes[axis]
            if (runs := run_sizes([offset, *load.mask.guards], axis)) is None or not isinstance(lanes.size, Builtin):
                continue
            if mask and load.other and load.dtype.is_floating_point:  # it must be `other` in every masked lane
                ends = [x.index for x in find(Position, mask) if axis not in x.axes]
                runs += [size for end in ends for size in coefficients(end)]
            if not (sizes := essential(runs)) or any(size.hint % 2 for size in sizes):
                continue
            if self.has_matmul and len(sizes) == 1 and _is_word(sizes[0]):
                times, first = integer(sizes[0].hint), self._words(axis, sizes[0]).poly * sizes[0]
            else:
                times = Divisor("RUN", lanes.size.name, sizes)
                first = self._runs(axis, times).poly
            narrow = substitute(load, {axis: first})
            assert isinstance(narrow, TileLoad) and lanes.dim is not None
            return Repeat(self._narrowed(narrow), times, lanes.dim)
        return load

    def _words(self, axis: Axis, length: Poly) -> Axis:
        """Numbers the runs, so that Triton sees neighbouring lanes load neighbouring words."""
        (lanes, mask), times = self.lanes[axis], integer(length.hint)
        if (axis, times) not in self.added:
            word = Axis(f"{axis.name}_word", axis.extent.divided(length) or axis.extent.ceil_div(length))
            narrow = Lanes(lanes.start and op("quot", lanes.start, times), op("quot", lanes.size, times), lanes.dim)
            is_plain = isinstance(mask, Apply) and mask.name == "lt" and mask.arguments[0] is integer(axis)
            end = _in_words(mask.children[1], length) if mask and is_plain else None
            own = op("lt", word, end) if end else mask and substitute(mask, {axis: word.poly * length})
            self.added[axis, times] = Binding(word.poly, narrow, own)
        return self.added[axis, times].axis

    def _runs(self, axis: Axis, times: Expr) -> Axis:
        """The first lane of each."""
        lanes, mask = self.lanes[axis]
        if (axis, times) not in self.added:
            first = Axis(f"{axis.name}_run", axis.extent)
            steps = op("mul", Lanes(None, op("quot", lanes.size, times), lanes.dim), times)
            value = op("add", lanes.start, steps) if lanes.start else steps
            self.added[axis, times] = Binding(first.poly, value, mask and substitute(mask, {axis: first.poly}))
        return self.added[axis, times].axis

    def _before_repeat(self, expr: Expr) -> Expr:
        """Arithmetic on repeated values alone is done before they are repeated."""
        first = next((x for x in expr.operands() if isinstance(x, Repeat)), None)
        if not first or not isinstance(expr, Apply | Alias) or (isinstance(expr, Apply) and expr.name in RESHAPES):
            return expr
        crosswise = {axis for axis, (lanes, _) in self.lanes.items() if lanes.dim != first.dim}
        operands = []
        for x in expr.operands():
            if isinstance(x, Repeat) and (x.times, x.dim) == (first.times, first.dim):
                operands.append(x.value)
            elif x.axes <= crosswise and not any(isinstance(y, Full | Lanes | Block | Repeat) for y in walk(x)):
                operands.append(x)
            else:
                return expr
        return first.replace(value=self._before_repeat(expr.rebuild(tuple(operands), ())))


def _with_places(program: Block, lanes: dict[Poly, Lanes]) -> Block:
    """A value's place within its word depends on the lane alone, so it is worked out before any loop."""
    accesses = [*find(TileLoad, program), *(store.address for store in find(TileStore, program))]
    memory = find(TileLoad, program)[0].address.tensor
    bindings: dict[Mod, Binding] = {}

    def by_lane(index: Poly) -> Poly:
        for atom in sorted(index.atoms, key=lambda atom: atom.age):
            if isinstance(atom, Mod) and _is_word(atom.bottom) and (own := lanes.get(atom.top)):
                places = Places(own.size, integer(atom.bottom.hint), own.dim or 0, memory)
                bindings.setdefault(atom, bind(Axis("place", atom.bottom), places))
        return index.substitute({atom: binding.target for atom, binding in bindings.items()})

    def rule(expr: Expr) -> Expr:
        return expr.rebuild((), tuple(map(by_lane, expr.indices()))) if isinstance(expr, Position | Mask) else expr

    changed = rewrite(program, rule, {access: access for access in accesses})
    assert isinstance(changed, Block)
    return changed.replace(bindings=(*changed.bindings, *bindings.values()))


def _in_words(end: Expr, length: Poly) -> Expr | None:
    """Rounded up, term by term: Triton vectorises a masked load only if it can see what divides the mask's bound."""
    match end:
        case Position(index):
            return Position(index.divided(length) or index.ceil_div(length))
        case Alias(name, _, value) if words := _in_words(value, length):
            return named(f"{name}_word", words)
        case Apply("minimum", [first, second]) if (a := _in_words(first, length)) and (b := _in_words(second, length)):
            return op("minimum", a, b)
    return None


def _is_word(length: Poly) -> bool:
    return length.is_constant and SMALLEST_BLOCK % length.hint == 0

"""A chain's scores, with their definitions inlined down to the matmuls that they are made from."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce
from operator import mul

import torch

from kernelpro.compiler.ir.chains import NO_FACTOR, Attend
from kernelpro.compiler.ir.expr import Apply, Dot, Expr, Load, Reduce, Tensor, cast, constant, substitute
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, Axis
from kernelpro.compiler.ir.program import sources
from kernelpro.compiler.ir.traversal import element, find, rewrite, tensors_read, uncast
from kernelpro.compiler.lower.context import Context, Unsupported, supported
from kernelpro.compiler.lower.views import seen_through

WEIGHT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
MOST_FACTORS = 3


def as_product(expr: Expr, wanted: Collection[Tensor], most: int = MOST_FACTORS) -> tuple[Load, list[Expr]] | None:
    """An element of one of the `wanted` tensors, and what it is multiplied by to give `expr`.

    A boolean factor selects: where it is false, even a NaN becomes 0.
    """
    if not isinstance(load := uncast(expr), Load):
        return None
    load = seen_through(load, lambda tensor, _: tensor not in wanted and tensor.dtype in WEIGHT_TYPES)
    if load.tensor in wanted:
        return load, []
    if (body := load.tensor.body) is None or body.has_loop or load.tensor.dtype not in WEIGHT_TYPES or not most:
        return None
    whole = uncast(element(load.tensor, body, load))
    for part, factor in _factorings(whole):
        if found := as_product(part, wanted, most - 1):
            return found[0], [*found[1], factor]
    return None


def _factorings(expr: Expr) -> list[tuple[Expr, Expr]]:
    match expr:
        case Apply("mul", (left, right)):
            return [(left, right), (right, left)]
        case Apply("where", (test, chosen, other)) if _is_zero(other):
            return [(chosen, test)]
        case Apply("where", (test, chosen, other)) if _is_zero(chosen):
            return [(other, (~Number(test)).expr)]
    return []


def _is_zero(expr: Expr) -> bool:
    """A number, or a tensor that is filled with it."""
    value = uncast(expr)
    value = value.tensor.body or value if isinstance(value, Load) and not value.guards else value
    return value is constant(0, value.dtype)


def product_of(factors: Sequence[Expr]) -> Expr:
    return reduce(mul, (Number(cast(x, torch.float32)) for x in factors)).expr if factors else NO_FACTOR


def without_copies(c: Context, expr: Expr, unpacks: bool = False) -> Expr:
    """Heads that were repeated by copying turn out to be one head, which a tile then reads once for all."""
    overwritten = {tensor.replaces for tensor in c.program.tensors}

    def is_copy(tensor: Tensor, source: Tensor) -> bool:
        is_same = unpacks if tensor in c.program.packed else tensor.dtype == source.dtype
        return is_same and source not in overwritten

    return rewrite(expr, lambda part: seen_through(part, is_copy) if isinstance(part, Load) else part)


def _loops_behind(c: Context, tensor: Tensor) -> frozenset[Tensor]:
    """The matmuls and reductions of which it is a pointwise function."""
    pending = [tensor]
    while pending:  # by recursion, a long chain of pointwise ops would overflow the stack
        if (last := pending[-1]) in c.loops_behind:
            pending.pop()
        elif last in c.program.contractions or last.body is None or last.body.has_loop:
            c.loops_behind[last] = frozenset([last] if last.body else [])
        elif unknown := [x for x in tensors_read(last.body) if x not in c.loops_behind]:
            pending += unknown
        else:
            c.loops_behind[last] = frozenset().union(*map(c.loops_behind.__getitem__, tensors_read(last.body)))
    return c.loops_behind[tensor]


def loops_of(c: Context, value: Expr) -> frozenset[Tensor]:
    return frozenset().union(*(_loops_behind(c, x) for x in tensors_read(value)))


class Scores:
    """Raises `Unsupported` unless `value` is made from matmuls."""

    def __init__(self, c: Context, value: Expr, key: Axis) -> None:
        self.c, self.key, self.reads_statistics = c, key, False
        matmuls = loops_of(c, value) & c.program.contractions.keys()
        supported(matmuls)
        # A smaller one is a bias, such as that of relative positions.
        self.size = max(x.numel.hint for x in matmuls)
        self.matmuls = {x for x in matmuls if x.numel.hint == self.size}
        supported(not self.reads_what_was_overwritten(value))
        self.value = rewrite(value, self._opened)

    def reads_what_was_overwritten(self, value: Expr) -> bool:
        """Since the matmuls were first done, and so could not be done again now."""
        tensors = self.c.program.tensors
        overwritten = {later.replaces for later in tensors[min(map(tensors.index, self.matmuls)) :] if later.replaces}
        needed = set(tensors_read(value))
        for tensor in reversed(tensors) if overwritten else ():
            needed.update(sources(tensor) if tensor in needed and tensor.body is not None else ())
        return not overwritten.isdisjoint(needed)

    def _opened(self, part: Expr) -> Expr:
        """Down to loads of the matmuls."""
        if not isinstance(part, Load) or part.tensor in self.matmuls or part.tensor.body is None:
            return part
        if self.matmuls.isdisjoint(_loops_behind(self.c, part.tensor)):
            return part
        return rewrite(element(part.tensor, part.tensor.body, part), self._opened)

    def may_be_chained(self) -> bool:
        """Not if a reduction needs the matmuls whole anyway. Those that attention has worked out are replaced first."""
        self.value = rewrite(rewrite(self.value, self._from_attention), self._unrounded)
        reductions = (x.body for x in loops_of(self.c, self.value) if isinstance(x.body, Reduce))
        return all(self.matmuls.isdisjoint(loops_of(self.c, body)) for body in reductions)

    def _from_attention(self, part: Expr) -> Expr:
        if not isinstance(part, Load) or not self.c.program.cotangents:
            return part
        load = seen_through(part, lambda tensor, source: tensor not in self.c.saved and tensor.dtype == source.dtype)
        if isinstance(load.tensor.body, Reduce) and load.tensor not in self.c.saved:
            self._save_weighted_sum(load.tensor, load.tensor.body)
        if load.tensor not in self.c.saved:
            return part
        self.reads_statistics = True
        return Load(self.c.saved[load.tensor], load.index, load.guards)

    def _unrounded(self, part: Expr) -> Expr:
        """A gradient stays in float32 between two matmuls. Else it would not cancel the sum that is taken from it."""
        match part:
            case Apply("cast", (Apply("cast", (inner,)) as narrow,)) if self.reads_statistics:
                tensors, first = self.c.program.tensors, next(iter(self.c.program.cotangents.values()))
                gradients = self.matmuls.intersection(tensors[tensors.index(first) :])
                is_round_trip = inner.dtype == part.dtype == torch.float32 and narrow.dtype in WEIGHT_TYPES
                return inner if is_round_trip and not gradients.isdisjoint(tensors_read(inner)) else part
        return part

    def _save_weighted_sum(self, tensor: Tensor, total: Reduce) -> None:
        """The gradient of a softmax needs sum(weights * (grad @ values.T)), which is sum(grad * attended).

        If the weights have factors, those stand on both sides.
        """
        c, product = self.c, total.body
        if total.kind != "sum" or len(total.over) != 1 or total.guards:
            return
        while isinstance(load := uncast(product), Load) and load.tensor.body and not load.tensor.body.has_loop:
            product = element(load.tensor, load.tensor.body, load)
        if not (isinstance(product, Apply) and product.name == "mul"):
            return
        left, right = product.arguments
        slopes, shares = as_product(left, c.program.contractions), as_product(right, c.program.softmaxes)
        if not slopes or not shares or shares[1]:
            return
        (grad, factors), (weights, _) = slopes, shares
        softmax = c.program.softmaxes[weights.tensor]
        if grad.tensor not in self.matmuls or not (result := c.attention.get(softmax.peak)):
            return
        assert result.body
        (key,), (attend,) = total.over, find(Attend, result.body)
        dot = uncast(c.program.contractions[grad.tensor](grad.index, key))
        # The result's index for this row: its axes are those of the softmax's rows, and one of channels.
        places = {place.atom: given for place, given in zip(attend.place, weights.index, strict=True) if place.axes}
        channels = [axis for axis in result.axes if axis not in places and axis.extent is not ONE]
        if not isinstance(dot, Dot) or weights.index[softmax.dim] is not key.poly or len(channels) != 1:
            return
        rows, values = sorted(dot.operands(), key=lambda side: key in side.axes)
        places |= {channels[0]: dot.inner.poly, attend.over: key.poly}
        ours, theirs = (uncast(without_copies(c, x, unpacks=True)) for x in (substitute(attend.value, places), values))
        if ours is not theirs or substitute(attend.factor, places) is not product_of(factors[::-1]):
            return
        over = Axis("r", dot.inner.extent)
        term = substitute(
            (Number(rows) * result[(places.get(x, ZERO) for x in result.axes)]).expr, {dot.inner: over.poly}
        )

        tensor.name, tensor.body = "delta", Reduce("sum", 0, (over,), term, (), "across", total.size)
        c.saved[tensor] = tensor
        c.program.stored.add(tensor)

    def inlined(self) -> Expr:
        """With the matmuls themselves, however they would have been done on their own."""

        def matmul(part: Expr) -> Expr:
            if not isinstance(part, Load) or part.tensor not in self.matmuls:
                return part
            supported(not part.guards)
            return rewrite(self.c.program.contractions[part.tensor](part.index, self.key), self._oriented)

        return rewrite(self.value, matmul)

    def _oriented(self, part: Expr) -> Expr:
        if not isinstance(part, Dot):
            return part
        rows, keys = sorted((without_copies(self.c, x) for x in part.operands()), key=lambda x: self.key in x.axes)
        if self.key not in keys.axes - rows.axes:
            raise Unsupported
        return part.rebuild((rows, keys), part.indices())
